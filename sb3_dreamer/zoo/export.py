"""Write a trained Dreamer's deterministic acting step as one ONNX file."""

import argparse
from contextlib import closing
from pathlib import Path

from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.export import export_onnx
from sb3_dreamer.zoo.flags import Parser
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.run_folder import RunFolder
from sb3_dreamer.zoo.trained_run import adopt_flags, find_agent, rebuild_env, run_parser


def parser() -> Parser:
    """Build a parser with those flags of the zoo's ``enjoy`` that choose an agent."""
    parser = run_parser("export", __doc__)
    parser.remove("--num-threads", "--norm-reward", "--reward-log", "--custom-objects", "--progress", "--no-render")
    parser.remove("--n-timesteps", "--n-envs", "--seed", "--device", "--deterministic", "--stochastic")
    (positional,) = parser._get_positional_actions()
    positional.help = "A run folder or an agent's .zip, in place of --env, -f and --exp-id"
    parser.add_argument("-o", "--output", type=Path, help="An .onnx file, or a folder (default: beside the agent)")
    return parser


def run(args: argparse.Namespace) -> None:
    """Export, with the run's normalisation if the agent is in a run folder."""
    if args.run and (args.run.suffix == ".zip" or args.run.is_file()) and not args.run.is_dir():
        folder, model_file = _run_around(args), args.run
    else:
        folder, model_file = find_agent(args)
    if args.algo != "dreamer":
        raise DreamerError(f"{model_file} was trained by {args.algo}, and only Dreamer agents can be exported.")
    path = args.output or model_file.parent
    if path.is_dir() or not path.suffix:
        path /= f"{model_file.stem}.onnx"
    if path.suffix.lower() != ".onnx":
        raise DreamerError(f"-o takes an .onnx file, or a folder, not {str(path)!r}.")
    if folder is None:
        _export(model_file, None, path)
        print("The agent is in no run folder, so if it was trained under VecNormalize, the file does not normalise.")
    else:
        with closing(rebuild_env(folder, args)) as env:
            _export(model_file, env, path)
    print(f"Wrote {path}")


def _run_around(args: argparse.Namespace) -> RunFolder | None:
    """Find the run that holds the named file, if any, and complete ``args`` as for that run."""
    if not args.run.is_file():
        raise DreamerError(f"There is no file {str(args.run)!r}. Name a saved agent, or a run folder.")
    if args.load_best or args.load_last_checkpoint or args.load_checkpoint is not None:
        raise DreamerError(f"The --load flags choose among a run's agents, but {args.run} is one. Name its folder.")
    if (folder := RunFolder.at(args.run.parent)) is not None:
        adopt_flags(folder, args)
    return folder


def _export(model_file: Path, env: VecEnv | None, path: Path) -> None:
    with blaming(str(model_file)):
        model = Dreamer.load(model_file, env, device="cpu")
    export_onnx(model, path)
