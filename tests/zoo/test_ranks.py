"""``torchrun train.py``, on loopback."""

import json

import numpy as np
import pytest

from sb3_dreamer import Dreamer
from sb3_dreamer.zoo.cli import main
from tests.runtime.ranks import ROOT, TORCHRUN, launched
from tests.zoo.test_resume import ENV, flags, run_in


def torchrun(*arguments, mishap=""):
    with launched([*TORCHRUN, ROOT / "train.py", *arguments], MISHAP=mishap, MISHAP_RANK="1") as job:
        return job.communicate(timeout=300)[0], job.returncode


def newest_state(run):
    return json.loads((max((run / "checkpoints").glob("0*")) / "state.json").read_text())


def rows_held(run):
    state = newest_state(run)
    return [shard["written"][0] for shard in (state["replay"], *state["replay_of_other_ranks"])]


@pytest.mark.slow
def test_a_job_survives_a_signal_to_one_rank_and_then_its_death(tmp_path):
    run = run_in(tmp_path)
    output, _ = torchrun(*flags(tmp_path, "--save-freq", 12, "--save-replay-buffer"), mishap="sigterm 8")
    assert output.count("Stopped at 16 agent steps") == 1, output
    assert rows_held(run) == [10, 10]  # 8 steps of 2 episodes each

    output, status = torchrun("--resume", run, mishap="die 7")
    assert (status, "Resuming at 16 of 60" in output) == (1, True), output
    assert rows_held(run) == [15, 15]  # from step 24

    with pytest.raises(SystemExit, match=r"replay of 2 rank\(s\), and this job has 1"):
        main(["train", "--resume", str(run)])

    output, status = torchrun("--resume", run)
    assert (status, "Resuming at 24 of 60" in output) == (0, True), output
    model = Dreamer.load(run / f"{ENV}.zip")
    assert (model.num_timesteps, model._n_updates) == (60, (60 - 10) // 8)
    assert rows_held(run) == [37, 37]  # 18 more steps, of 4 episodes
    assert np.load(run / "evaluations.npz")["timesteps"].tolist() == list(range(10, 61, 10))
    assert [path.name for path in run.parent.iterdir()] == [run.name]
    assert {"0.monitor.csv", "1.monitor.csv", "replay_buffer.pkl", "replay_buffer.rank1.pkl"} < {
        path.name for path in run.iterdir()
    }
