"""Write a trained Dreamer's deterministic acting step as one ONNX file, with the normalisation that it learnt under."""

import argparse
from pathlib import Path

from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.export import export_onnx
from sb3_dreamer.zoo.commands.agent_flags import agent_parser, experiment_of, find_agent, loaded
from sb3_dreamer.zoo.commands.flags import Parser, output_file


def parser() -> Parser:
    """Build a parser with those flags of the zoo's ``enjoy`` that choose an agent."""
    parser = agent_parser("export", __doc__, plays=False)
    parser.flag("-o --output", None, "An .onnx file, or a folder (default: beside the agent)", type=Path)
    return parser


def run(args: argparse.Namespace) -> None:
    """Export."""
    agent = find_agent(args, args.run)
    if agent.algo != "dreamer":
        raise DreamerError(f"{agent.file} was trained by {agent.algo}, and only Dreamer agents can be exported.")
    path = output_file(args.output, agent.file.with_suffix(".onnx"), ".onnx")
    if agent.record:
        with loaded(agent, experiment_of(agent, args), args) as model:
            export_onnx(model, path)  # type: ignore[arg-type]
    else:
        export_onnx(Dreamer.load(agent.file, device="cpu"), path)
    print(f"Wrote {path}")
