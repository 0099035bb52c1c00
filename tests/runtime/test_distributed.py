"""Two real ranks, on loopback."""

import sys
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from sb3_dreamer import Dreamer, DreamerError
from sb3_dreamer.runtime.distributed import Ranks
from tests.helpers import same, weights
from tests.runtime.ranks import TORCHRUN, free_port, launched, whole_batches
from tests.tasks import Echo


def test_two_ranks_train_one_agent(tmp_path, subtests):
    whole = whole_batches(tmp_path)
    with launched([*TORCHRUN, "-m", "tests.runtime.ranks", "training", tmp_path]) as job:
        output = job.communicate(timeout=300)[0]
    assert job.returncode == 0, output
    first, second = ranks = [torch.load(tmp_path / f"rank{rank}.pt", weights_only=False) for rank in range(2)]

    with subtests.test("half a batch each matches one process on the whole batch"):
        start = weights(Dreamer.load(tmp_path / "start"))
        for name, value in weights(whole).items():
            moved = (value - start[name]).float()
            assert_close((first["half batches"]["weights"][name] - start[name]).float(), moved, atol=2e-5, rtol=1e-3)
            rests = "slow_critic" in name or name.endswith(("memory_use", "value_center"))  # in V3
            assert moved.abs().max() > 2e-5 or rests, name
        for name, value in whole.optimizers.state_dict().items():
            if ".variance." in name:  # the squared gradients, whose scale the step would hide
                assert_close(first["half batches"]["optimizers"][name], value, atol=1e-5 * value.max(), rtol=1e-3)

    with subtests.test("ranks see different data, yet stay bit-identical through training and a resume"):
        assert not same(first["untrained"], second["untrained"])
        for stage in ("trained", "resumed"):
            assert same(first[stage]["weights"], second[stage]["weights"])
            assert not np.array_equal(first[stage]["rows"]["reward"][:20], second[stage]["rows"]["reward"][:20])
        assert not same(first["trained"]["weights"], first["untrained"])
        assert not same(first["resumed"]["weights"], first["trained"]["weights"])
        assert first["draw"] != second["draw"]
        assert not np.array_equal(first["first observation"], second["first observation"])

    with subtests.test("they find one formula for the reward, and drop it together"):
        for own, other, standing in zip(first["formulas"], second["formulas"], (2, 0), strict=True):
            assert same(own, other)
            assert own["world_model.formula.standing"] == standing

    with subtests.test("counts are of all ranks together, and one rank's stop is everyone's"):
        # Four envs, and an update for every four steps from the sixth, when rank 0 has its first sequence of 7 rows.
        assert first["trained"]["counts"] == second["trained"]["counts"] == (120, 24)
        assert first["resumed"]["counts"] == second["resumed"]["counts"] == (200, 45)

    with subtests.test("each rank gets its own replay back"):
        for seen in ranks:
            assert np.array_equal(seen["loaded"]["rows"]["reward"], seen["trained"]["rows"]["reward"])
        assert (tmp_path / "rl_model_replay_buffer_100_steps.rank1.pkl").exists()

    with subtests.test("rank 0 alone evaluates and logs"):
        assert (first["evaluations"], second["evaluations"]) == (30, 0)
        assert len(list((tmp_path / "board").rglob("events*"))) == 2  # one for each of its calls to learn

    with subtests.test("the agent loads, and trains on, in one process"):
        model = Dreamer.load(tmp_path / "agent", Echo())
        assert same(weights(model), first["trained"]["weights"])
        assert model.learn(40, reset_num_timesteps=False)._n_updates > 24

    with subtests.test("bad input is refused on every rank"):
        for seen in ranks:
            assert "multiple of 2, such as 6" in seen["batch"]
            assert "async_collection=True" in seen["real_time"]
            assert "horizon, but rank 0 has 3 and rank 1 has 4" in seen["disagreement"]
            assert "learning_rate, but rank 0 has 0.0001 and rank 1 has 0.003" in seen["drift"]
            assert torch.cuda.device_count() >= 2 or "runs 2 ranks but has" in seen["gpus"]


@pytest.mark.slow
@pytest.mark.parametrize(("mishap", "timeout"), [("SIGKILL", 600), ("raise", 600), ("SIGSTOP", 15)])
def test_a_lost_rank_ends_the_other_even_with_no_torchrun_to_kill_it(mishap, timeout, tmp_path):
    place = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE="2")
    variables = dict(MISHAP=mishap, SB3_DREAMER_RANK_TIMEOUT=str(timeout), **place)
    command = [sys.executable, "-m", "tests.runtime.ranks", "mishap", tmp_path]
    with ExitStack() as stack:
        first, second = (stack.enter_context(launched(command, RANK=rank, **variables)) for rank in "01")
        assert any("mishap" in line for line in second.stdout)
        output = first.communicate(timeout=120)[0]
    assert (first.returncode, "Another rank has died" in output) == (1, True), output


@pytest.mark.parametrize(
    ("requested", "gpus", "device"),
    [("auto", 2, "cuda:1"), ("cuda", 4, "cuda:1"), ("auto", 0, "auto"), ("cpu", 1, "cpu"), ("auto", 1, None)],
)
def test_each_rank_of_a_machine_gets_its_own_gpu(requested, gpus, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    if device is None:
        with pytest.raises(DreamerError, match="2 ranks but has 1 GPU"):
            Ranks(5, 8).own_device(requested)
    else:
        assert Ranks(5, 8).own_device(requested) == device
