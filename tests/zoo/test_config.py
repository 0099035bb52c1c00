from pathlib import Path

import gymnasium as gym
import pytest
import yaml
from rl_zoo3 import ALGOS

from sb3_dreamer import make_env
from sb3_dreamer.config.presets import PRESETS
from sb3_dreamer.zoo import register
from sb3_dreamer.zoo.commands import train
from sb3_dreamer.zoo.config.entry import checked, constructor_arguments
from sb3_dreamer.zoo.config.files import SHIPPED, ZOOS
from sb3_dreamer.zoo.config.yaml_text import Placed, parse_yaml, read_yaml, to_yaml
from tests.zoo.commands import dry_run, forked, refusal, run

MINE = "--env Pendulum-v1 -conf mine.yml"
CLEAN = """\
Pendulum-v1:
  policy: dmc-walker
  n_timesteps: 1000000
  learning_rate: 0.0003
  horizon: 10
  scale_returns: true
  slow_critic: none
  policy_kwargs:
    width: 100
  env_kwargs:
    action_repeat: 2
    g: 5.0
"""
ANCHORED = CLEAN.replace("Pendulum-v1:", "base: &base").replace("horizon: 10", "horizon: 3")
ANCHORED += "Pendulum-v1:\n  <<: *base\n  horizon: 10\n"


def text_of(content, flags=""):
    Path("mine.yml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return run(f"train --dry-run {MINE} {flags}")


def test_a_dry_run_shows_the_files_values_over_the_presets():
    text = text_of(CLEAN)
    settings = yaml.safe_load(text)["Pendulum-v1"]
    assert "agent steps of 2 frames each" in text
    assert (settings["n_timesteps"], settings["learning_rate"], settings["horizon"]) == (1_000_000, 3e-4, 10)
    assert settings["actor_learning_rate"] == pytest.approx(3e-4 / 5)  # the recipe's ratio on a few sensors
    assert settings["gamma"] == PRESETS["dmc-walker"].settings["gamma"]
    assert (settings["policy_kwargs"]["width"], settings["env_kwargs"]["g"]) == (100, 5)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.0003", "3e-4"),
        ("0.0003", "'3e-4'"),
        ("0.0003", "!!float 3E-4"),
        ("0.0003", ".0003  # tuned"),
        ("1000000", "1e6"),
        ("1000000", "1.0e+6"),
        ("1000000", "!!float 1e6"),
        ("1000000", "1_000_000"),
        ("1000000", '"1000000"'),
        ("horizon: 10", "horizon: 010"),
        ("horizon: 10", "horizon: 10.0"),
        ("width: 100", "width: '1e2'"),
        ("repeat: 2", "repeat: '2'"),
        ("5.0", "'5'"),
        ("true", "True"),
        ("true", "yes"),
        ("true", "'TRUE'"),
        ("none", "None"),
        ("dmc-walker", "DMC-Walker"),
        ("Pendulum-v1", "pendulum-v1"),
        ("Pendulum-v1", "default"),
        ("Pendulum-v1:", "default: {gamma: 0.1}\nPendulum:"),
        (CLEAN, "horizon: &steps 10\n" + CLEAN.replace("horizon: 10", "horizon: *steps")),
        ("5.0", "5.000"),
        ("\n    width: 100", ' "dict(width=100)"'),
        ("  horizon", "  gamma:\n  horizon"),
        ("\n", "\r\n"),
        ("Pendulum", "\ufeffPendulum"),
        (CLEAN, ANCHORED),
    ],
)
def test_yaml_as_people_type_it_reads_like_a_clean_file(old, new):
    assert text_of(CLEAN.replace(old, new)) == text_of(CLEAN)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_reads_like_a_clean_file(encoding):
    assert text_of(f"\ufeff# é\r\n{CLEAN}".encode(encoding)) == text_of(CLEAN)


@pytest.mark.parametrize("kwargs", ["'policy_kwargs:dict(width=100)'", "'policy_kwargs:{width: 1e2}'"])
def test_flags_and_python_configs_read_like_the_file(kwargs):
    pairs = f"policy:dmc-walker learning_rate:3e-4 horizon:2*5 -params scale_returns:yes slow_critic:none {kwargs}"
    flags = f"--env Pendulum-v1 --algo Dreamer -n 1e6 -params {pairs} --env-kwargs g:5 action_repeat:2"
    Path("mine.py").write_text(f"hyperparams = {yaml.safe_load(CLEAN)}")
    assert run(f"train --dry-run {flags}") == text_of(CLEAN) == run("train --dry-run --env Pendulum-v1 -conf mine.py")


def test_flags_add_to_env_kwargs_and_replace_the_schedule():
    text_of(CLEAN + "  train_ratio: 8\n")
    settings = dry_run(f"{MINE} --env-kwargs g:1 -params gradient_steps:2 size:\"'1M'\"")
    assert (settings["env_kwargs"]["action_repeat"], settings["env_kwargs"]["g"]) == (2, 1)
    assert (settings["gradient_steps"], "train_ratio" in settings) == (2, False)
    assert settings["policy_kwargs"]["recurrent_size"] == 512


def test_a_flags_value_is_read_as_it_is_meant():
    flags = (
        "--truncate-last-trajectory False --env-kwargs start:2024-10-15 end:10/15/2025 level:1-1 rate:1-0.25 part:1/4"
    )
    args = train.parser().parse(flags.split())
    assert args.env_kwargs == {"start": "2024-10-15", "end": "10/15/2025", "level": "1-1", "rate": 0.75, "part": 0.25}
    assert args.truncate_last_trajectory is False


def test_text_that_looks_like_a_number_stays_text_when_written():
    values = ["1e6", "1:30", "010", 1e-5, 1e22]
    assert parse_yaml(to_yaml(values), "test") == yaml.safe_load(to_yaml(values)) == values


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("horizon", "horizn", "mine.yml:5: Unknown dreamer setting 'horizn'. Did you mean 'horizon'?"),
        ("width", "widht", "mine.yml:9: Unknown policy_kwargs key 'widht'. Did you mean 'width'?"),
        (
            "action_repeat",
            "action_repaet",
            "mine.yml:11: Unknown argument for Pendulum-v1 'action_repaet'. Did you mean 'action_repeat'?",
        ),
        ("dmc-walker", "dmc-waker", "mine.yml:2: Unknown preset 'dmc-waker'. Did you mean 'dmc-walker'?"),
        ("dmc-walker", "dmc-walker.", "mine.yml:2: Unknown preset 'dmc-walker.'. Did you mean 'dmc-walker'?"),
        ("none", "bootstrp", "mine.yml:7: Unknown slow_critic 'bootstrp'. Did you mean 'bootstrap'?"),
        (
            "Pendulum-v1:",
            "default: {}\nPendlum-v1:",
            "mine.yml:2: Unknown env id 'Pendlum-v1'. Did you mean 'Pendulum-v1'",
        ),
        ("Pendulum-v1", "CartPole-v1", "no entry for 'Pendulum-v1' and no `default`. The nearest is 'CartPole-v1'"),
        ("scale_returns", "horizon", 'mine.yml:6: found duplicate key "horizon"'),
        ("  horizon", "\thorizon", "mine.yml:5: found character '\\t'"),
        ("horizon: 10", "horizon:\xa010", "lines that plain spaces indent"),
        ("  horizon", "   horizon", "mine.yml:5: mapping values are not allowed"),
        ("horizon: 10", "horizon: ten", "mine.yml:5: horizon must be a whole number, not 'ten'"),
        ("horizon: 10", "horizon: 2.5", "mine.yml:5: horizon must be a whole number, not 2.5"),
        ("horizon: 10", "horizon: yes", "mine.yml:5: horizon must be a whole number, not True"),
        ("horizon: 10", "horizon: 1:30", "mine.yml:5: horizon must be a whole number, not '1:30'"),
        ("horizon: 10", "horizon: [10]", "mine.yml:5: horizon must be a whole number, not [10]"),
        ("horizon: 10", "horizon: 0", "mine.yml:5: horizon must be a whole number of at least 1"),
        ("horizon: 10", "horizon: !!float ten", "mine.yml: could not convert string to float: 'ten'"),
        ("horizon: 10", "seed: 10", "mine.yml:5: seed is not set in a config. Use the flag --seed"),
        ("horizon: 10", "env_wrapper: no.such.Wrapper", "mine.yml:5: ModuleNotFoundError"),
        ("horizon: 10", "callback: sb3_dreamer.VideoCalback", "mine.yml:5: AttributeError"),
        ("width: 100", "width: 0", "mine.yml:9: width must be a whole number of at least 1"),
        ("repeat: 2", "repeat: 0", "mine.yml:11: action_repeat must be a whole number of at least 1"),
        ("0.0003", "0,0003", "mine.yml:4: learning_rate must be a number, not '0,0003'"),
        ("1000000", "1,000,000", "mine.yml:3: n_timesteps must be a whole number, not '1,000,000'"),
        (CLEAN, "", "mine.yml holds no entries"),
        (CLEAN, "Pendulum-v1:\npolicy: dmc", "mine.yml:2: 'policy' is no entry"),
        (CLEAN, "Pendulum-v1:", "mine.yml:1: the entry 'Pendulum-v1' must be indented"),
        (CLEAN, CLEAN + "gama: 0.5", "mine.yml:13: 'gama' is no entry"),
        (CLEAN, CLEAN + "\xa0\xa0gamma: 0.5", "mine.yml:13: '\\xa0\\xa0gamma' is no entry"),
        (CLEAN, CLEAN + "policy_kwargs:\n  width: 8", "mine.yml:13: 'policy_kwargs' is no entry"),
        (
            CLEAN,
            "default:\n  policy: dmc\nAcrobot-v1:\n  Pendulum-v1: {}",
            "mine.yml:4: the entry 'Pendulum-v1' is ind",
        ),
        ("5.0", "9,81", "mine.yml:12: g must be a number, not '9,81'"),
        ("g: 5.0", "max_episode_steps: 1.000", "may mean 1000"),
        ("\n    width: 100", " dict(width=2^7)", "Python would misread dict(width=2^7)"),
        ("1000000", "100.000", "mine.yml:3: n_timesteps is a count, and 100.000 may mean 100000"),
        ("1000000", "'100.000'", "may mean 100000"),
        ("repeat: 2", "repeat: 2.000", "may mean 2000"),
        ("1000000", "10^6", "must be a whole number, not '10^6'"),
        ("0.0003", "lin_-1", "mine.yml:4: What follows lin_ in learning_rate must be a number of at least 0"),
        ("horizon: 10", "horizon: !mine 10", "has a tag"),
        (CLEAN, "a: &a [*a]", "mine.yml"),
        pytest.param(CLEAN, "[" * 2000, "depth", id="deep"),
        pytest.param(CLEAN, CLEAN + "#" * 1_000_000, "mine.yml is over 1 MB", id="large"),
        pytest.param(
            CLEAN,
            "a0: &a0 {k: x}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30)),
            "over 100,000 values",
            id="aliases",
        ),
    ],
)
def test_a_bad_file_ends_in_one_line_with_its_place(old, new, message):
    Path("mine.yml").write_text(CLEAN.replace(old, new))
    assert message in refusal(f"train {MINE}")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean 'train'"),
        (
            "train --env dm_control/walker-wak-v0",
            "--env: Unknown env id 'dm_control/walker-wak-v0'. Did you mean 'dm_c",
        ),
        ("train --env ../../outside", "--env: Unknown env id"),
        ("train --algo dreamr", "Did you mean 'dreamer'"),
        ("train --n-timestesp 5", "Did you mean '--n-timesteps'"),
        ("train -n 2.5", "must be a whole number"),
        ("train -n 0", "-n: n_timesteps must be a whole number of at least 1"),
        ("train -params horizn:3", "-params: Unknown dreamer setting 'horizn'. Did you mean 'horizon'"),
        ("train -params learning_starts:10^3", "Python would misread 10^3"),
        ("train --env Pendulum-v1 --env-kwargs g:1,000", "Python would misread 1,000"),
        ("train -params learning_starts:2*10^3", "Python would misread 2*10^3"),
        ("train -params learning_starts:10-3", "must be a whole number, not '10-3'"),
        ("train --checkpoint-seconds nan", "must be a number"),
        ("train -n 100.000", "may mean 100000"),
        ("train -params horizon=3", "takes name:value"),
        ("train -params 'policy_kwargs:dict(width=wide)'", "-params policy_kwargs: NameError"),
        ("train -params gamma:2", "-params: gamma must be a number of at least 0 and at most 1"),
        ("train -params train_freq:0", "train_freq"),
        ("train --algo sac --env Pendulum-v1 -params use_sd:True", "Did you mean 'use_sde'"),
        ("train --algo redq --env Pendulum-v1 -params gama:0.9", "Did you mean 'gamma'"),
        ("train --algo dqn --env Pendulum-v1", "dqn on Pendulum-v1: AssertionError: The algorithm only supports"),
        ("train -conf dreamer_pixel.yml", "no config file 'dreamer_pixel.yml'. Did you mean 'dreamer_pixels.yml'"),
        ("train -conf mine", "mine is no config file"),
        ("train --gym-packages nowhere", "--gym-packages nowhere: ModuleNotFoundError"),
        ("train -i agent.zip", "'agent.zip' is no saved agent's file"),
        ("train -i agent.zip -params policy:dmc", "an agent from -i keeps its policy"),
        ("train --device gpu", "device"),
        ("train --eval-episodes 0", "--eval-episodes must be at least 1"),
    ],
)
def test_bad_flags_end_in_one_line(command, message):
    assert message in refusal(command)


def test_bad_input_exits_non_zero_with_no_traceback():
    message = "error: -params: Unknown dreamer setting 'horizn'. Did you mean 'horizon'?\n"
    assert forked("train -params horizn:3") == (1, message)


def test_a_size_from_a_flag_replaces_that_of_settings_written_out():
    Path("mine.yml").write_text(run("train --dry-run --env Pendulum-v1"))
    assert dry_run(f"{MINE} -params size:1m")["policy_kwargs"]["recurrent_size"] == 512


@pytest.mark.parametrize("file", sorted(SHIPPED.glob("*.yml")), ids=lambda file: file.name)
def test_every_shipped_entry_resolves(file):
    register()
    make_env("dm_control/cartpole-swingup-v0").close()
    algo, entries = file.stem.partition("_")[0], read_yaml(file)
    assert "default" in entries
    assert entries == yaml.safe_load(file.read_text()), "the zoo's own reader must see the same values"
    for name, entry in entries.items():
        values = checked(entry, algo, name if name in gym.registry else "Pendulum-v1")
        model = ALGOS[algo](env=None, _init_setup_model=False, **constructor_arguments(values))
        assert values["n_timesteps"] > model.learning_starts, name


def test_every_control_task_has_an_entry_from_state_and_from_pixels():
    make_env("dm_control/cartpole-swingup-v0").close()
    from dm_control import suite

    ids = [f"dm_control/{domain}-{task}-v0" for domain, task in suite.ALL_TASKS]
    state, pixels = read_yaml(SHIPPED / "dreamer.yml"), read_yaml(SHIPPED / "dreamer_pixels.yml")
    assert [name for name in ids if name not in state or not pixels[name]["env_kwargs"]["pixels"]] == []
    assert dry_run("--env CartPole-v1 -conf dreamer_pixels.yml")["env_kwargs"]["pixels"]


@pytest.mark.parametrize("algo", sorted({file.stem for file in ZOOS.glob("*.yml")} & set(ALGOS)))
def test_the_checks_accept_the_zoos_own_entries(algo):
    entries = read_yaml(ZOOS / f"{algo}.yml")
    if algo == "ppo_lstm":
        del entries["default"]  # names a policy that the algorithm does not have
    for name, entry in entries.items():
        own = Placed(entry)
        own.pop("env_wrapper", None)  # some need packages that are not installed
        assert checked(own, algo, "Pendulum-v1")["n_timesteps"] == entry["n_timesteps"], name
