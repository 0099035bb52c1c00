import csv
import os
import sys
from pathlib import Path

import optuna
import pytest
import yaml
from optuna.trial import TrialState

from sb3_dreamer import Dreamer, DreamerError
from sb3_dreamer.config.presets import PRESETS
from sb3_dreamer.zoo import sample_dreamer_params
from sb3_dreamer.zoo.search_space import convert_dreamer_params, params_within_space
from sb3_dreamer.zoo.storage import open_storage, without_password
from sb3_dreamer.zoo.study import StudyManager
from tests.zoo.commands import CLOCK, TINY, dry_run, finish, refusal, run, start

pytestmark = pytest.mark.filterwarnings("ignore:Fixed parameter")

FOLDER = Path("logs/dreamer/study_Clock-v0")
STUDY = f"train {CLOCK} -optimize -n 36 --eval-episodes 1 --seed 0 {TINY}"
MISHAPS = f"{STUDY} callback:tests.zoo.commands.Mishap"


def study_at(address=str(FOLDER / "journal.log"), *queued):
    storage = open_storage(address, create=True)
    study = optuna.create_study(storage=storage, study_name="Clock-v0", direction="maximize", load_if_exists=True)
    for params in queued:
        study.enqueue_trial(params)
    return study


def queue(*params):
    return study_at(str(FOLDER / "journal.log"), *params)


def test_two_processes_share_a_study_in_which_one_trial_diverges():
    study = study_at("sqlite:///shared.db", {"learning_rate": 1e30})
    command = f"{STUDY} train_ratio:96 horizon:3 -n 40 --n-trials 2 --storage shared.db"
    for worker in [start(command), start(command)]:
        finish(worker)
    assert [trial.state for trial in study.trials] == [TrialState.PRUNED] + [TrialState.COMPLETE] * 3
    assert "finite" in study.trials[0].user_attrs["ended_by"]
    assert len({trial.params["ent_coef"] for trial in study.trials}) == 4, "one --seed must not give equal draws"
    assert [list(trial.intermediate_values) for trial in study.trials[1:]] == [[4, 5, 6]] * 3
    assert os.listdir("logs/dreamer") == [FOLDER.name]


def test_a_study_resumes_and_its_trials_can_be_trained():
    run(f"{STUDY} gamma:0.9 --n-trials 2")
    output = run(f"{STUDY} gamma:0.9 --max-total-trials 3")
    study = queue()
    assert [trial.state for trial in study.trials] == [TrialState.COMPLETE] * 3
    assert study.trials[0].params["learning_rate"] == PRESETS["MlpPolicy"].settings["learning_rate"]
    assert len({trial.params["learning_rate"] for trial in study.trials}) == 3
    assert all("one_minus_gamma" not in trial.params for trial in study.trials)
    with (FOLDER / "trials.csv").open() as file:
        assert [float(row["value"]) for row in csv.DictReader(file)] == [trial.value for trial in study.trials]

    run(output.partition("sb3-dreamer ")[2])
    model, best = Dreamer.load("logs/dreamer/Clock-v0_1/Clock-v0.zip"), convert_dreamer_params(study.best_params)
    assert {name: getattr(model, name) for name in best} == best
    assert (model.gamma, model.policy_kwargs["width"]) == (0.9, 32)
    for number in (0, 2):
        settings = dry_run(f"{CLOCK} --trial-id {number} -params horizon:2")
        assert (settings["gamma"], settings["horizon"]) == (0.9, 2)
        assert settings["ent_coef"] == study.trials[number].params["ent_coef"]

    assert "has 3 trials" in refusal(f"train {CLOCK} --trial-id 3")
    assert "Did you mean 'Clock-v0'" in refusal(
        f"train {CLOCK} --trial-id 0 --storage {FOLDER}/journal.log --study-name Clok"
    )
    assert "begun with gamma 0.9, not 0.8" in refusal(f"{STUDY} gamma:0.8")


def test_a_trial_that_runs_out_of_memory_ends_alone_but_a_bug_ends_the_study():
    study = queue({"horizon": 101}, {"horizon": 102}, {}, {"horizon": 103})
    with pytest.raises(RuntimeError, match="KeyError: 'a bug'"):
        run(f"{MISHAPS} --n-trials 5")
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "PRUNED", "COMPLETE", "FAIL"]
    assert "allocate memory" in study.trials[0].user_attrs["ended_by"]
    assert "exit code -9" in study.trials[1].user_attrs["ended_by"]
    assert "Trial 2 of" in (FOLDER / "best.yml").read_text()


def test_ctrl_c_ends_a_study_cleanly_and_it_goes_on_later():
    study = queue({}, {"horizon": 104})
    output, errors = start(f"{MISHAPS} --n-trials 5").communicate()
    assert "Trial 0 of 2 is the best" in output
    assert "Traceback" not in errors
    run(f"{MISHAPS} --max-total-trials 2")
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "FAIL", "COMPLETE"]


@pytest.mark.parametrize("pruner", ["median", "halving"])
def test_a_short_trial_is_pruned_at_its_first_evaluation_after_the_random_steps(pruner):
    study = queue()
    for _ in range(5):
        scores = dict.fromkeys(range(1, 7), 100.0)
        rung = {"completed_rung_0": 100.0}
        study.add_trial(optuna.create_trial(value=100.0, intermediate_values=scores, system_attrs=rung))
    run(f"{STUDY} --n-trials 1 --pruner {pruner}")
    assert (study.trials[-1].state, list(study.trials[-1].intermediate_values)) == (TrialState.PRUNED, [4])


@pytest.mark.parametrize(("algo", "pins"), [("ppo", "n_steps:8 n_epochs:1"), ("td3", "learning_starts:12")])
def test_baselines_are_tuned_into_a_config_that_trains(algo, pins):
    flags = f"--algo {algo} {CLOCK} -optimize -n 16 --eval-episodes 1 --n-trials 2 --n-jobs 2"
    run(run(f"train {flags} -params batch_size:4 {pins}").partition("sb3-dreamer ")[2])
    settings = yaml.safe_load(Path(f"logs/{algo}/Clock-v0_1/Clock-v0/settings.yml").read_text())["Clock-v0"]
    best = study_at(f"logs/{algo}/study_Clock-v0/journal.log").best_params
    assert (settings["batch_size"], settings["learning_rate"]) == (4, best["learning_rate"])


def test_a_studys_name_stays_inside_the_log_folder():
    run(f"{STUDY} --n-trials 1 -f a/logs --study-name '../../../x\ny'")
    assert {path.parent for path in Path().rglob("*") if path.is_file()} == {
        Path("a/logs/dreamer/study_..%2F..%2F..%2Fx%0Ay")
    }
    assert list(yaml.safe_load(next(Path().rglob("best.yml")).read_text())) == ["Clock-v0"]


def test_optuna_dashboard_reads_the_default_storage():
    from optuna_dashboard._storage_url import get_storage

    run(f"{STUDY} --n-trials 1")
    assert optuna.get_all_study_names(get_storage(str(FOLDER / "journal.log"))) == ["Clock-v0"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-optimize -n 500", "would end before its 1000 random ones"),
        ("-optimize --storage trials.txt", "--storage takes a journal"),
        ("-optimize --storage nosuch://", "--storage: NoSuchModuleError"),
        ("-optimize -i agent.zip", "Leave out -i"),
        ("-optimize --algo crossq", "no search space for crossq"),
        (f"-optimize --study-name {'x' * 300}", "too long"),
        ("--trial-id 0", "There is no study at"),
    ],
)
def test_a_bad_study_ends_in_one_line(flags, message):
    assert message in refusal(f"train {CLOCK} {flags}")


def test_a_password_is_never_printed():
    assert without_password("postgresql://me:secret@localhost/db") == "postgresql://me:***@localhost/db"


def test_only_the_storage_of_a_study_is_given_the_password(monkeypatch):
    address, seen = "postgresql://me:secret@localhost/db", []
    monkeypatch.setattr("sys.argv", ["sb3-dreamer", f"--storage={address}"])

    def note_and_stop(manager, address):
        seen.extend([address, manager.args.storage, *sys.argv[1:]])
        raise DreamerError("stopped")

    monkeypatch.setattr(StudyManager, "_join_study", note_and_stop)
    assert "stopped" in refusal(f"{STUDY} --storage {address}")
    assert seen == [address, hidden := address.replace("secret", "***"), f"--storage={hidden}"]


def test_a_password_is_not_written_into_the_run_folder(monkeypatch):
    command = f"train {CLOCK} -n 2 --storage postgresql://me:secret@localhost/db {TINY}"  # unused, so never opened
    monkeypatch.setattr("sys.orig_argv", command.split())
    run(command)
    for name in ("args.yml", "command.txt"):
        assert "me:***@localhost" in Path("logs/dreamer/Clock-v0_1/Clock-v0", name).read_text()


@pytest.mark.parametrize("preset", PRESETS)
def test_the_space_holds_each_preset_and_leaves_its_size_and_cost_alone(preset):
    sampled = sample_dreamer_params(optuna.create_study().ask())
    own = convert_dreamer_params(params_within_space(PRESETS[preset].settings))
    assert own == pytest.approx({name: PRESETS[preset].settings[name] for name in own})
    assert sampled.keys() - own.keys() == ({"ent_coef"} if preset == "dreamer-v1" else set())
    assert not sampled.keys() & {"size", "policy_kwargs", "train_ratio"}
    assert Dreamer(preset, "Pendulum-v1", size="tiny", **sampled).gamma == sampled["gamma"]
