import csv
import re
import sys
from pathlib import Path

import optuna
import pytest

from docs import arguments
from sb3_dreamer import Dreamer
from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.presets import PRESETS, SIZES
from tests.zoo.commands import TINY, run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def sections(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    learn = Dreamer.learn

    def learn_briefly(model, total_timesteps=None, *args, **kwargs):
        return learn(model, 20 if model.num_timesteps else 1100, *args, **kwargs)  # just past the random steps

    monkeypatch.setattr(Dreamer, "learn", learn_briefly)
    optimize = optuna.Study.optimize
    monkeypatch.setattr(
        optuna.Study, "optimize", lambda study, goal, n_trials, **rest: optimize(study, goal, 1, **rest)
    )
    monkeypatch.setattr(sys, "argv", ["script.py", "--algo", "dreamer"])
    for snippet in blocks(page, "python") if page.name != "walkthrough.md" else ():  # that one has its own test
        exec(snippet, {})
    for file, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        assert (target := page.parent / (file or page.name)).exists()
        assert not section or section in sections(target)


def run_commands(page):
    commands = "".join(blocks(page, "sh")).splitlines()
    assert commands
    for command in commands:
        program, subcommand, flags = command.split(" ", 2)
        brief = "-n 24 --eval-freq 24 --eval-episodes 1 --video-freq -1 --n-trials 1 --n-evaluations 1"
        train = f"{brief} {'' if '--algo' in flags else TINY}"
        smaller = {"train": train, "evaluate": "--episodes 1", "enjoy": "-n 3", "record": "-n 3"}
        assert program == "sb3-dreamer"
        assert run(f"{subcommand} {flags} {smaller.get(subcommand, '')}")


@pytest.mark.parametrize("name", ["zoo.md", "tuning.md", "evaluation.md"])
def test_commands_run_in_order_at_a_tiny_size(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    Path("mine.yml").write_text("".join(blocks(ROOT / "docs" / name, "yaml")))
    run_commands(ROOT / "docs" / name)


def test_the_walkthrough_deploys_the_agent_that_it_has_judged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    env, deployment = blocks(page := ROOT / "docs" / "walkthrough.md", "python")
    Path("tank.py").write_text(env)
    run_commands(page)
    exec(deployment, deployed := {})
    tuned = next(csv.DictReader(Path("evaluation.csv").read_text().splitlines()))
    assert deployed["total"] == pytest.approx(float(tuned["return"]), abs=1e-2)


def test_every_preset_size_and_network_setting_is_described():
    text = (ROOT / "docs" / "settings.md").read_text() + arguments.PAGE.read_text()
    assert [name for name in [*PRESETS, *SIZES, *Architecture.names()] if f"`{name}`" not in text] == []


def test_the_table_of_arguments_is_up_to_date():
    page = arguments.PAGE.read_text()
    assert arguments.with_table(page) == page, "Run python docs/arguments.py"
    assert "| `gamma` | Discount | 0.99 |" in page
