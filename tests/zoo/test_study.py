import csv
import os
import re
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import optuna
import psutil
import pytest
import yaml
from optuna.trial import TrialState

from sb3_dreamer import Dreamer
from sb3_dreamer.config.presets import PRESETS
from sb3_dreamer.zoo import sample_dreamer_params
from sb3_dreamer.zoo.tuning.search_space import convert_dreamer_params, params_within_space
from sb3_dreamer.zoo.tuning.storage import open_storage
from tests.zoo.commands import CLOCK, TINY, dry_run, finish, forked, refusal, run, start
from tests.zoo.tasks import prize

pytestmark = pytest.mark.filterwarnings("ignore:Fixed parameter")

FOLDER = Path("logs/dreamer/study_Clock-v0")
STUDY = f"train {CLOCK} -optimize -n 36 --eval-episodes 1 --seed 0 {TINY}"
LOTTERY = f"train --env tests.zoo.tasks:Lottery-v0 --study-name Clock-v0 -optimize -n 24 --n-trials 1 {TINY}"
MISHAPS = f"{STUDY} callback:tests.zoo.commands.Mishap"


def study_at(address=str(FOLDER / "journal.log"), *queued):
    storage = open_storage(address)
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
    assert re.search("finite|nan", study.trials[0].user_attrs["ended_by"])
    assert len({trial.params["ent_coef"] for trial in study.trials}) == 4, "one --seed must not give equal draws"
    assert [list(trial.intermediate_values) for trial in study.trials[1:]] == [[4, 5, 6]] * 3
    assert os.listdir("logs/dreamer") == [FOLDER.name]


@pytest.mark.parametrize("address", ["sqlite:///shared.db", "shared.log"])
def test_workers_that_ask_at_the_same_moment_never_get_the_same_queued_trial(address):
    study_at(address, *({"horizon": horizon} for horizon in range(40)))
    together = threading.Barrier(2, timeout=60)

    def take(study):
        return [(together.wait(), study.ask().number)[1] for _ in range(20)]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(take, [study_at(address), study_at(address)])
    assert sorted(first + second) == list(range(40))


def test_a_trial_that_is_ended_from_outside_stops_and_the_study_goes_on():
    study = queue({"horizon": 106})
    assert "Trial 0 was ended from outside" in run(f"{MISHAPS} --n-trials 2")
    assert [trial.state for trial in study.trials] == [TrialState.FAIL, TrialState.COMPLETE]


@pytest.mark.parametrize(("clock_moved_by", "state"), [(2, TrialState.RUNNING), (3600, TrialState.FAIL)])
def test_only_a_trial_whose_process_is_gone_is_taken_for_abandoned(clock_moved_by, state):
    study, process = queue(), psutil.Process()
    study.ask().set_user_attr("worker", [socket.gethostname(), process.pid, process.create_time() - clock_moved_by])
    run(f"{STUDY} --n-trials 1")
    assert study.trials[0].state == state


def test_a_study_resumes_and_its_trials_can_be_trained():
    assert "1 more trial, about 0:0" in run(f"{STUDY} gamma:0.9 --n-trials 2")
    output = run(f"{STUDY} gamma:0.9 --max-total-trials 3")
    study = queue()
    assert [trial.state for trial in study.trials] == [TrialState.COMPLETE] * 3
    assert study.trials[0].params["learning_rate"] == 3e-3  # the recipe's own on a few sensors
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
    with pytest.raises(RuntimeError, match="ValueError: a bug"):
        run(f"{MISHAPS} --n-trials 5")
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "PRUNED", "COMPLETE", "FAIL"]
    assert "allocate memory" in study.trials[0].user_attrs["ended_by"]
    assert "exit code -9" in study.trials[1].user_attrs["ended_by"]
    assert "commands.py" in study.trials[3].user_attrs["ended_by"]
    assert "Trial 2 of" in (FOLDER / "best.yml").read_text()


def test_ctrl_c_ends_a_study_cleanly_and_it_goes_on_later():
    study = queue({}, {"horizon": 104})
    status, output = forked(f"{MISHAPS} --n-trials 5")
    assert (status, "Trial 0 of 2 is the best" in output, "Traceback" in output) == (130, True, False)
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
        ("-optimize -n 500 -params learning_starts:600", "would end before its 600 random ones"),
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


@pytest.mark.parametrize(
    ("number", "status", "state"), [(signal.SIGTERM, 143, "FAIL"), (signal.SIGKILL, -9, "RUNNING")]
)
def test_a_signal_to_a_study_leaves_no_trial_running(number, status, state, monkeypatch):
    study = queue({"horizon": 105})
    monkeypatch.setenv("SIGNAL", str(int(number)))
    assert forked(f"{MISHAPS} --n-trials 5")[0] == status  # it also asserts that no process is left
    assert [trial.state.name for trial in study.trials] == [state]
    run(f"{MISHAPS} --max-total-trials 1")
    assert [trial.state.name for trial in study.trials] == ["FAIL", "COMPLETE"]


def test_a_second_worker_and_a_trial_get_the_studys_env_and_episodes():
    study = "--study-name Clock-v0"
    run(f"{LOTTERY} --eval-episodes 2 --env-kwargs pay:3 --eval-env-kwargs pay:5")
    run(f"train {study} -optimize --n-trials 1 --n-eval-envs 2 --seed 7")
    first, second = queue().trials
    seed = queue().user_attrs["record"]["scoring"]["evaluation_seed"]
    assert first.value == second.value == pytest.approx(5 * (prize(seed) + prize(seed + 1)) / 2, abs=1e-5)
    assert dry_run(f"{study} --trial-id 1")["env_kwargs"]["pay"] == 3
    assert "begun with --eval-episodes 2, not 3" in refusal(f"train {study} -optimize --eval-episodes 3")


def test_a_trial_is_evaluated_with_the_statistics_that_it_trains_with():
    flags = "--env-kwargs normalize_steps:9 --eval-env-kwargs length:3 --optimization-log-path trials"
    run(f"{STUDY} --n-trials 1 --n-evaluations 1 {flags}")
    seed = queue().user_attrs["record"]["scoring"]["evaluation_seed"]
    run(f"evaluate trials/trial_0/best_model.zip --episodes 1 --seed {seed}")
    row = next(csv.DictReader(Path("evaluation.csv").read_text().splitlines()))
    assert (float(row["return"]), row["length"]) == (pytest.approx(queue().trials[0].value, abs=2e-6), "3.0")


def test_a_study_maximises_success_and_lists_the_other_figures():
    run(f"{LOTTERY} --eval-episodes 8 --maximize success")
    seed = queue().user_attrs["record"]["scoring"]["evaluation_seed"]
    (row,) = csv.DictReader((FOLDER / "trials.csv").read_text().splitlines())
    assert float(row["value"]) == float(row["eval/success"]) == sum(prize(seed + k) > 0.5 for k in range(8)) / 8
    assert [float(row[f"eval/{name}"]) for name in ("length", "terminated", "cost:sum")] == [3, 1, 6]


def test_a_trial_that_a_callback_stops_is_scored_and_one_without_a_score_is_never_the_best():
    (study := queue()).add_trial(optuna.create_trial(value=float("inf")))
    stop = "'callback:[{stable_baselines3.common.callbacks.StopTrainingOnMaxEpisodes: {max_episodes: 1}}]'"
    assert "Trial 1 of 2 is the best" in run(f"{STUDY} {stop} --n-trials 1 --n-evaluations 1")
    assert abs(study.trials[1].value) <= 10


@pytest.mark.parametrize("records_after", [0, 2])
def test_a_torn_record_leaves_the_study_readable_also_for_optunas_own_reader(records_after):
    run(f"{STUDY} --n-trials 1")
    lines = (journal := FOLDER / "journal.log").read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines) + lines[-1][:40] + lines[1] * records_after)
    run(f"{STUDY} --n-trials 1")
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(journal)))
    assert [trial.state.name for trial in optuna.load_study(study_name=None, storage=storage).trials] == [
        "COMPLETE"
    ] * 2


def test_a_study_of_the_first_release_goes_on_with_the_recipe_that_it_began_with():
    """Never write this folder again."""
    folder = shutil.copytree(Path(__file__).parent / "released_study", Path("logs/dreamer/study_Pendulum-v1"))
    from_file = dry_run(f"--env Pendulum-v1 -conf {folder}/best.yml")
    assert from_file == dry_run("--env Pendulum-v1 --trial-id 1")
    assert (from_file["free_nats"], from_file["memoryless_fraction"], from_file["horizon"]) == (1, 0, 15)
    networks = from_file["policy_kwargs"]
    assert (networks["latent"], networks["width"], networks["normalize_observations"]) == ("gaussian", 32, False)
    run("train --env Pendulum-v1 -optimize --n-trials 1 --eval-episodes 1 --seed 0")
    assert (folder / "trials.csv").read_text().count("COMPLETE") == 3
    assert dry_run("--env Pendulum-v1 --trial-id 2")["policy_kwargs"] == networks


def test_a_study_of_format_2_goes_on_from_its_record_alone():
    """Never write this folder again."""
    folder = shutil.copytree(Path(__file__).parent / "released_study_2", Path("logs/dreamer/study_Pendulum-v1"))
    run("train --env Pendulum-v1 -optimize --n-trials 1")
    assert (folder / "trials.csv").read_text().count("COMPLETE") == 2
    settings = dry_run("--env Pendulum-v1 --trial-id 1")
    assert settings["env_kwargs"]["time_limit"] == 15
    # The study began before this setting existed, and today's recipe has it on.
    assert not settings["policy_kwargs"]["fit_prior_mean"]
    assert dry_run("--env Pendulum-v1")["policy_kwargs"]["fit_prior_mean"]


@pytest.mark.parametrize("preset", PRESETS)
def test_the_space_holds_each_preset_and_leaves_its_size_and_cost_alone(preset):
    sampled = sample_dreamer_params(optuna.create_study().ask())
    own = convert_dreamer_params(params_within_space(PRESETS[preset].settings))
    assert own == pytest.approx({name: PRESETS[preset].settings[name] for name in own})
    assert sampled.keys() - own.keys() == ({"ent_coef"} if preset == "dreamer-v1" else set())
    assert not sampled.keys() & {"size", "policy_kwargs", "train_ratio"}
    assert Dreamer(preset, "Pendulum-v1", size="tiny", **sampled).gamma == sampled["gamma"]
