"""Each command gets the env and the settings that the run really had, and no secret is stored."""

import glob
import os
import pickle
import shlex
import shutil
import socket
import subprocess
import tempfile
import warnings
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import rl_zoo3.enjoy
import rl_zoo3.train
import yaml
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_dreamer import Dreamer, make_env
from sb3_dreamer.files.migrations import FORMAT_1_POLICY_KWARGS, FORMAT_1_SETTINGS
from sb3_dreamer.zoo import register
from sb3_dreamer.zoo.config.secrets import scrubbed
from sb3_dreamer.zoo.runs.agents import SavedAgent
from tests.zoo.commands import CLOCK, TINY, Clock, dry_run, forked, refusal, run

RUN = Path("logs/dreamer/Clock-v0_1")


def holders(secret):
    """List the files that hold it, also inside an archive."""
    found = []
    for path in filter(Path.is_file, Path().rglob("*")):
        contents = [path.read_bytes()]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                contents += map(archive.read, archive.namelist())
        found += [str(path)] * any(secret.encode() in content for content in contents)
    return found


@pytest.fixture(autouse=True)
def _own_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


def test_each_saved_agent_has_the_statistics_of_its_own_moment():
    run(f"train {CLOCK} -n 30 --eval-freq 10 --save-freq 20 --env-kwargs pay:0 {TINY} normalize:True")
    agents = [SavedAgent.at(RUN / name) for name in ("best_model.zip", "rl_model_20_steps.zip", "Clock-v0.zip")]
    assert [round(agent.statistics().obs_rms.count) for agent in agents] == [11, 21, 31]  # each step, and a reset


@pytest.mark.parametrize(
    ("agent", "flags", "steps"),
    [
        ("Clock-v0.zip", "", 40),
        ("checkpoints/000002/agent.zip", "-params n_envs:2", 40),
        ("Clock-v0.zip", "--env-kwargs pay:-1", 10),
    ],
    ids=["last agent", "checkpoint, more envs", "another task"],
)
def test_a_continued_agent_finds_its_env_and_the_replay_of_the_same_task(agent, flags, steps):
    run(f"train {CLOCK} -n 30 --env-kwargs length:5 {TINY}")
    run(f"train -i {RUN}/{agent} -n 10 --save-replay-buffer {flags}")
    replay = np.load("logs/dreamer/Clock-v0_2/replay_buffer.pkl")
    assert ((~replay["is_first"]).sum(), replay["observation0"].max()) == (steps, 5)


def test_an_agent_that_a_script_has_saved_gets_its_own_preprocessing():
    env = DummyVecEnv([lambda: make_env("Clock-v0", action_repeat=2, normalize_steps=7)])
    Dreamer("MlpPolicy", VecFrameStack(VecNormalize(env), 2), size="tiny").save("lossy")
    assert "could not keep" in refusal("evaluate lossy.zip --env Clock-v0")
    env = VecNormalize(VecFrameStack(env, 2))
    (model := Dreamer("MlpPolicy", env, size="tiny", seed=0).learn(12)).save("mine")
    env.training = env.norm_reward = False
    expected = evaluate_policy(model, env, 1, warn=False)[0]
    run("evaluate mine.zip --env Clock-v0 --episodes 1")
    assert float(Path("evaluation.csv").read_text().splitlines()[1].split(",")[3]) == pytest.approx(expected, abs=1e-5)
    with warnings.catch_warnings(action="error"):  # `load` warns of any difference
        assert "4 agent steps (8 frames)" in run("train -i mine.zip --env Clock-v0 -n 4")


def test_a_python_config_with_a_lambda_resumes():
    Path("mine.py").write_text("hyperparams = {'default': {'learning_rate': lambda left: 1e-3 * left + 1e-5}}")
    run(f"train {CLOCK} -conf mine.py -n 10 {TINY}")
    Path("mine.py").unlink()
    run(f"train --resume {RUN} -n 12")
    assert Dreamer.load(RUN / "Clock-v0.zip").lr_schedule(0) == 1e-5


def test_a_run_of_the_zoos_own_script_keeps_its_env_without_an_action_repeat(monkeypatch):
    env = "dm_control/cartpole-swingup-v0"
    assert dry_run(f"--env {env}")  # registers it
    flags = f"--algo dreamer --env {env} -n 4 --eval-freq -1 -params size:'tiny'"
    monkeypatch.setattr("sys.argv", ["train.py", *flags.split()])
    rl_zoo3.train.train()
    (folder,) = Path("logs/dreamer").iterdir()
    assert "Episode Length 1000" in run(f"enjoy {folder} --no-render")
    assert "4 agent steps (4 frames)" in run(f"train -i {next(folder.glob('*.zip'))}")


def test_the_zoos_own_enjoy_and_plots_read_our_runs(monkeypatch, capsys):
    run(f"train {CLOCK} -n 20 --env-kwargs length:4 {TINY} normalize:True")
    register()
    flags = "--algo dreamer --env Clock-v0 -f logs -n 4 --no-render"
    monkeypatch.setattr("sys.argv", ["enjoy.py", *flags.split()])
    rl_zoo3.enjoy.enjoy()
    assert "Episode Length 4" in capsys.readouterr().out
    assert (RUN / "0.monitor.csv").read_text().splitlines()[1] == "r,l,t"


def test_the_settings_of_the_first_release_still_say_what_its_run_did():
    file = Path(__file__).parent / "released_checkpoint/Pendulum-v1/settings.yml"
    old, settings = yaml.safe_load(file.read_text())["Pendulum-v1"], dry_run(f"--env Pendulum-v1 -conf {file}")
    assert settings.pop("policy_kwargs") == FORMAT_1_POLICY_KWARGS | old.pop("policy_kwargs")
    with (file.parent / "vecnormalize.pkl").open("rb") as statistics:
        old["normalize"] = {"gamma": pickle.load(statistics).gamma}
    expected = {name: value for name, value in (FORMAT_1_SETTINGS | old).items() if value is not None}
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--env-kwargs \"api_key:os.environ['SIM']\"",
        "-params \"env_kwargs:dict(length=10, api_key=os.getenv('SIM'))\"",
        "--eval-env-kwargs \"api_key:open('../key').read()\"",
        "--env-kwargs api_key:hunter2",
        "-conf ../mine.yml",
        "--storage postgresql://me:p@hunter2@127.0.0.1/db",  # unused, so never opened
        "--storage postgresql://me@127.0.0.1/db?password=hunter2",
    ],
)
def test_a_secret_is_stored_nowhere_and_the_run_resumes(flags, monkeypatch):
    Path("key").write_text("hunter2")
    Path("mine.yml").write_text("default: {env_kwargs: {api_key: hunter2}}")
    Path("work").mkdir()
    monkeypatch.chdir("work")
    os.environ["SIM"], variables = "hunter2", {**os.environ, "SIM": "hunter2"}
    command = f"train {CLOCK} -n 10 --eval-freq 10 -tb tb --video-freq -1 {TINY} {flags}"
    monkeypatch.setattr("sys.orig_argv", command.split())
    output = run(f"{command} --dry-run") + run(command)
    monkeypatch.setattr(os, "environ", variables)  # as in a new shell
    if "api_key:hunter2" in flags:
        assert "SB3_DREAMER_ENV_KWARGS_API_KEY'] is never stored" in refusal(f"train --resume {RUN}")
    output += run(f"train --resume {RUN} -n 12 {flags if 'api_key:hunter2' in flags else ''}")
    assert (holders("hunter2"), "hunter2" in output) == ([], False)


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("db_pwd:x9z", "x9z"),
        ("password:7391846", 7391846),
        (r"authToken:'x9z\\y'", "x9z\\y"),
        ("sim_key:f3a9c1d2e4b5a6978", "f3a9c1d2e4b5a6978"),
    ],
)
def test_a_secret_that_is_short_or_a_number_or_escaped_reaches_the_env_and_nothing_else(typed, value, monkeypatch):
    command = ["train", "--env", "Locked-v0", "-n", "1", *TINY.split(), "--env-kwargs", typed]
    monkeypatch.setattr("sys.orig_argv", command)
    monkeypatch.setattr("sb3_dreamer.zoo.config.secrets.known", set())
    monkeypatch.setitem(gym.registry, "Locked-v0", EnvSpec("Locked-v0", lambda **given: opened(given)))

    def opened(given):
        assert value in given.values()
        return Clock()

    run(shlex.join(command))
    mark = str(value)[:7].partition("\\")[0]
    assert [file for file in holders(mark) if not file.endswith((".zip", ".npz"))] == []  # weights may spell anything
    assert mark not in str(SavedAgent.at(Path("logs/dreamer/Locked-v0_1/Locked-v0.zip")).notes)
    assert mark not in scrubbed(f"It was called with {dict(key=value)}")


def test_a_secret_reaches_no_error_and_no_study():
    os.environ["SIM"] = "hunter3"
    command = f"train {CLOCK} -n 30 --env-kwargs \"api_key:os.environ['SIM']\" {TINY}"
    assert "The server refuses ***" in refusal(command)
    os.environ["PIN"] = "hunter4"
    assert "'***'" in refusal(f"train {CLOCK} --env-kwargs \"api_key:int(os.environ['PIN'])\"")
    status, output = forked(f"{command} --verbose 2")
    assert (status, "Traceback" in output, "hunter3" in output) == (1, True, False)
    os.environ["SIM"] = "hunter2"
    run(f"{command} -optimize --n-trials 1")
    assert holders("hunter2") == []


@pytest.fixture
def postgresql():
    """Start Debian's server on loopback, with the password p@hunter2, and give its port."""
    if not (programs := glob.glob("/usr/lib/postgresql/*/bin")):
        pytest.skip("needs Debian's package postgresql")
    user = "postgres" if os.getuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as free:
        Path(folder, "password").write_text("p@hunter2")
        if user:
            shutil.chown(folder, user)
        port = free.getsockname()[1]
        free.close()

        def call(program, *arguments):
            command = [f"{programs[0]}/{program}", "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        call("initdb", "--username=me", "--pwfile=password", "--auth=scram-sha-256", "--no-sync")
        call("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F")
        try:
            yield port
        finally:
            call("pg_ctl", "stop", "-m", "immediate")


def test_two_workers_share_a_study_in_postgresql_and_store_its_password_nowhere(postgresql):
    address = f"postgresql://me:p@hunter2@127.0.0.1:{postgresql}/postgres"
    command = f"train {CLOCK} -optimize -n 24 --n-trials 1 --eval-episodes 1 {TINY} --storage {address}"
    output = forked(command)[1] + run(f"train --study-name Clock-v0 -optimize --n-trials 1 --storage {address}")
    output += run(f"train {CLOCK} --trial-id 1 --storage {address}")
    assert "Trial 1 finished" in output
    output += refusal(f"train {CLOCK} --trial-id 0 --storage {address.replace('p@', 'q@')}")
    assert (holders("hunter2"), "hunter2" in output, "authentication failed" in output) == ([], False, True)
