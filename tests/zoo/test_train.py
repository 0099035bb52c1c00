import json
import re
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from rl_zoo3 import ALGOS
from stable_baselines3 import PPO, SAC
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

from sb3_dreamer import Dreamer
from sb3_dreamer.zoo.runs.folder import RunFolder
from tests.helpers import same, weights
from tests.zoo.commands import CLOCK, ROOT, TINY, Clock, dry_run, finish, forked, refusal, run, start

WALKER = "--env dm_control/walker-walk-v0"


def test_train_py_trains_dm_control_from_the_shipped_yaml_in_any_folder():
    flags = f"{WALKER} -n 40 -tb 'my curves' --video-freq -1 --vec-env subproc --eval-freq 40 --eval-episodes 1 {TINY}"
    output = finish(start(flags, [ROOT / "train.py"]))
    folder = Path("logs/dreamer/dm_control-walker-walk-v0_1")
    assert f"Dreamer.load('{folder}/dm_control-walker-walk-v0.zip')" in output
    assert "tensorboard --logdir 'my curves/" in output
    assert "40 agent steps (80 frames)" in output
    assert Dreamer.load(folder / "dm_control-walker-walk-v0.zip")._n_updates == 5
    assert np.load(folder / "evaluations.npz")["ep_lengths"].tolist() == [[500]]
    facts = RunFolder.at(folder).record().facts
    assert (facts["frames_per_step"], facts["versions"]["numpy"]) == (2, np.__version__)


def test_an_env_from_a_module_in_the_current_folder_reaches_workers_and_later_commands():
    Path("my_env.py").write_text("import gymnasium\ngymnasium.register('Mine-v0', 'tests.zoo.commands:Clock')")
    Path("mine.yml").write_text("default: {policy: dmc}\nmy_env:Mine-v0: {policy: dmc, env_kwargs: {length: 7}}")
    flags = f"--env my_env:Mine-v0 -conf mine.yml -n 14 --eval-freq -1 --vec-env subproc {TINY}"
    finish(start(flags, [ROOT / "train.py"]))
    assert "Episode Length 7" in forked("enjoy logs/dreamer/Mine-v0_1 -n 7 --no-render")[1]


def test_env_kwargs_are_make_envs_and_reach_evaluation_too():
    entry = dict(policy="dreamer-v3", n_timesteps=60, n_envs=2, normalize=True, env_kwargs={"action_repeat": 10})
    Path("mine.yml").write_text(yaml.safe_dump({"Pendulum-v1": entry}))
    run(f"train --env Pendulum-v1 -conf mine.yml --eval-freq 60 --eval-episodes 1 --env-kwargs g:5 {TINY}")
    model = Dreamer.load("logs/dreamer/Pendulum-v1_1/Pendulum-v1.zip")
    assert (model.optimizer, model.n_envs) == ("laprop", 2)
    assert [episode["l"] for episode in model.ep_info_buffer] == [20, 20]
    assert np.load("logs/dreamer/Pendulum-v1_1/evaluations.npz")["ep_lengths"].tolist() == [[20]]


def test_a_runs_settings_are_the_dry_runs_text_and_repeat_the_run():
    flags = f"{CLOCK} -n 40 --seed 3 {TINY} learning_rate:lin_2e-3"
    text = run(f"train --dry-run {flags}")
    assert not Path("logs").exists()
    run(f"train {flags}")
    settings = Path("logs/dreamer/Clock-v0_1/Clock-v0/settings.yml")
    assert settings.read_text() == text == run(f"train --dry-run {CLOCK} -conf {settings}")
    run(f"train {CLOCK} --seed 3 -conf {settings}")
    first, second = (weights(Dreamer.load(f"logs/dreamer/Clock-v0_{n}/Clock-v0.zip")) for n in (1, 2))
    assert all(np.allclose(first[name], second[name], atol=1e-6) for name in first)
    assert not same(first, weights(Dreamer("MlpPolicy", "Clock-v0", size="tiny", seed=3)))


def test_a_continued_agent_counts_on_with_its_settings_and_no_second_warm_up():
    run(f"train {CLOCK} -n 40 --save-replay-buffer -tb tb --env-kwargs length:4 {TINY} gamma:0.9")
    run("train -n 8 -i logs/dreamer/Clock-v0_1/Clock-v0.zip -tb tb --eval-freq 8 -params horizon:4")
    folder = RunFolder.at(Path("logs/dreamer/Clock-v0_2"))
    model = Dreamer.load(folder.model())
    assert (model.num_timesteps, model._n_updates, model.gamma, model.horizon) == (48, 5 + 2, 0.9, 4)
    evaluations = np.load(folder.path / "evaluations.npz")
    assert (evaluations["timesteps"].tolist(), evaluations["ep_lengths"].max()) == ([48], 4)
    assert (folder.record().facts["first_step"], folder.record().facts["continues"]) == (40, "Clock-v0_1")
    assert sorted(path.name for path in Path("tb/Clock-v0").iterdir()) == ["Dreamer_1", "Dreamer_2"]


def test_the_settings_of_a_continued_agent_are_its_own_not_the_presets():
    Dreamer("dreamer-v1", "CartPole-v1", size="tiny", gamma=0.5).save("agent")
    settings = dry_run("-i agent.zip")
    assert (settings["gamma"], settings["free_nats"], settings["policy_kwargs"]["cell"]) == (0.5, 3, "gru")


@pytest.mark.parametrize("flags", [TINY, "--algo sac -params learning_starts:20 batch_size:4"], ids=["dreamer", "sac"])
def test_the_time_left_is_printed_by_the_pace_since_the_first_update(flags, monkeypatch):
    clock, step = SimpleNamespace(now=0), Clock.step
    seconds = SimpleNamespace(monotonic=lambda: clock.now, perf_counter=lambda: clock.now)
    for module in ("zoo.runs.logs", "runtime.stopwatch"):
        monkeypatch.setattr(f"sb3_dreamer.{module}.time", seconds)

    def slow_step(env, action):
        clock.now += 5
        return step(env, action)

    monkeypatch.setattr(Clock, "step", slow_step)
    output = run(f"train {CLOCK} -n 50 --eval-freq -1 --log-interval -2 {flags}")
    lines = re.findall(r"(\d+) of 50 agent steps, about 0:(\d+):(\d+) left", output)
    assert [60 * int(minutes) + int(rest) for _, minutes, rest in lines] == [5 * (50 - int(at)) for at, *_ in lines]
    assert len(lines) >= 2
    assert np.diff([int(at) for at, *_ in lines]).tolist() == [12] * (len(lines) - 1)  # a minute apart


def test_tensorboard_gets_the_hyperparameters_and_a_video():
    run(f"train {CLOCK} -n 30 -tb tb --video-freq 20 {TINY} gamma:0.9")
    events = EventAccumulator("tb/Clock-v0/Dreamer_1").Reload()
    assert [event.step for event in events.Images("eval/video")] == [20, 30]
    table = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG]).hparams
    assert (table["gamma"].number_value, table["policy_kwargs.cell"].string_value) == (
        0.9,
        dry_run(CLOCK)["policy_kwargs"]["cell"],
    )


def test_runs_never_share_a_folder_whatever_its_name():
    for flags in ("", "-uuid", ""):
        run(f"train {CLOCK} -n 1 -f 'my [logs] $HOME' {flags} {TINY}")
    runs = RunFolder.all(Path("my [logs] $HOME/dreamer"), "Clock-v0")
    assert [(each.number, each.model().exists()) for each in runs] == [(1, True), (2, True), (3, True)]


def test_a_failure_while_setting_up_leaves_no_run_folder():
    assert "--eval-env-kwargs: Unknown argument for Clock-v0 'lenght'" in refusal(
        f"train {CLOCK} --eval-env-kwargs lenght:3"
    )
    Path("agent.zip").write_text("not a zip")
    assert "so it is no saved agent" in refusal("train -i agent.zip")
    Dreamer("MlpPolicy", "CartPole-v1", size="tiny").save("agent")
    assert "spaces do not match" in refusal("train -i agent.zip --env Pendulum-v1")


@pytest.mark.parametrize(
    ("algo", "flags"),
    [
        ("sac", f"{WALKER} -params learning_starts:10 batch_size:8 use_sde:True"),
        ("td3", f"{WALKER} -params learning_starts:10 batch_size:8 policy:MultiInputPolicy"),
        ("ddpg", f"{WALKER} -params learning_starts:10 batch_size:8"),
        ("redq", f"{WALKER} -params learning_starts:15 batch_size:8 critic_updates:2"),
        ("ppo", f"{WALKER} -params n_steps:16 batch_size:8 n_epochs:1"),
        ("a2c", f"{WALKER}"),
        ("dqn", "--env CartPole-v1 -params learning_starts:4 train_freq:4 gradient_steps:1"),
        ("qrdqn", "--env CartPole-v1 -params learning_starts:4 train_freq:4 gradient_steps:1"),
    ],
)
def test_baselines_train_and_play_on_the_same_envs(algo, flags):
    run(f"train --algo {algo} -n 16 --eval-freq -1 {flags}")
    folder = RunFolder.at(next(Path("logs", algo).iterdir()))
    model = ALGOS[algo].load(folder.model())
    assert model._n_updates > 0
    assert model.use_sde == (algo == "sac")
    assert folder.record().facts["frames_per_step"] == (2 if "walker" in flags else 1)
    assert "Episode Reward" in run(f"enjoy {folder.path} --no-render -n 500")


def test_a_baseline_gets_a_cnn_for_pixels_unless_told_otherwise():
    assert dry_run(f"--algo sac {CLOCK} --env-kwargs pixels:yes")["policy"] == "CnnPolicy"
    assert dry_run(f"--algo sac {CLOCK} --env-kwargs pixels:yes -params policy:MlpPolicy")["policy"] == "MlpPolicy"


def test_a_continued_baseline_counts_on_too():
    run(f"train --algo sac {CLOCK} -n 12 --save-replay-buffer -params learning_starts:10 batch_size:4")
    run("train -i logs/sac/Clock-v0_1/Clock-v0.zip -n 3")
    model = SAC.load("logs/sac/Clock-v0_2/Clock-v0.zip")
    assert (model.num_timesteps, model._n_updates) == (15, 5)


def test_python_objects_in_a_baselines_settings_survive_being_written_out():
    Path("mine.yml").write_text(
        run(f"train --dry-run --algo ppo {CLOCK} -params 'policy_kwargs:dict(activation_fn=nn.ELU)' n_steps:2")
    )
    run(f"train --algo ppo {CLOCK} -conf mine.yml -n 2 -params batch_size:2")
    assert PPO.load("logs/ppo/Clock-v0_1/Clock-v0.zip").policy.activation_fn.__name__ == "ELU"


def test_one_call_registers_dreamer_in_a_users_own_script():
    script = "import rl_zoo3.train, sb3_dreamer.zoo; sb3_dreamer.zoo.register(); rl_zoo3.train.train()"
    finish(start("--algo dreamer --env CartPole-v1 -n 20 -params size:\"'tiny'\"", ["-c", script]))
    assert Dreamer.load("logs/dreamer/CartPole-v1_1/CartPole-v1.zip").num_timesteps == 20
    assert "Episode Reward" in run("enjoy --no-render -n 500")


def wandb_records(file):
    """Read W&B's log: 32 kB blocks of chunks, each with a checksum, a length and a kind. 1 and 4 end a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, record = file.read_bytes(), 7, b""
    while position + 7 <= len(data):
        length, kind = struct.unpack_from("<HB", data, position + 4)
        record, position = record + data[position + 7 : position + 7 + length], position + 7 + length
        position += -position % 2**15 if -position % 2**15 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def test_weights_and_biases_records_an_offline_run():
    quiet = {f"WANDB_X_DISABLE_{probe}": "true" for probe in ("STATS", "META", "MACHINE_INFO")}
    offline = dict(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", **quiet)
    folders = {f"WANDB_{kind}_DIR": str(Path(kind).resolve()) for kind in ("CACHE", "CONFIG", "DATA")}
    storage = "--storage postgresql://me:hunter2@localhost/db"  # unused, so never opened
    finish(start(f"train {CLOCK} -n 40 --track {storage} --env-kwargs api_key:hunter2 {TINY}", **offline, **folders))
    assert [file for file in Path("wandb").rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()] == []
    keys, config = set(), {}
    for record in wandb_records(next(Path("wandb").glob("offline-run-*/*.wandb"))):
        keys |= {item.key or "/".join(item.nested_key) for item in record.history.item}
        config |= {item.key: json.loads(item.value_json) for item in [*record.run.config.update, *record.config.update]}
    assert {"train/world_model_loss", "rollout/ep_rew_mean"} <= keys
    assert config["saved_hyperparams"]["batch_length"] == 6
