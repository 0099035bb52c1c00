import numpy as np
import pytest
import torch

from sb3_dreamer import Dreamer, DreamerError
from sb3_dreamer.maths.redundancy import redundancy
from tests.helpers import same, tiny, weights, with_batch
from tests.tasks import PixelCorridor
from tests.test_learning import trained_return


@pytest.mark.parametrize(("rows", "columns"), [(20, 5), (5, 20)])
def test_the_loss_is_that_of_the_full_correlation_matrix(rows, columns):
    x, y = np.random.default_rng(0).normal(2, 3, (2, rows, columns))
    correlation = np.corrcoef(x.T, y.T)[:columns, columns:] * (rows - 1) / rows
    diagonal = np.eye(columns, dtype=bool)
    expected = ((correlation[diagonal] - 1) ** 2).sum() + 5e-4 * (correlation[~diagonal] ** 2).sum()
    assert redundancy(torch.tensor(x), torch.tensor(y)).item() == pytest.approx(expected, rel=1e-6)


def test_a_constant_column_has_a_finite_gradient():
    x = torch.randn(8, 3).index_fill(1, torch.tensor(0), 1.0).requires_grad_()
    redundancy(x, torch.randn(8, 3).index_fill(1, torch.tensor(1), 0.0)).backward()
    assert x.grad.isfinite().all()


def test_the_encoder_learns_through_the_state_and_not_as_the_target():
    learner, batch, noise = with_batch(
        env=PixelCorridor(), representation="decoder_free", policy_kwargs=dict(read_maps=False)
    )
    model = learner.policy.world_model
    _, _, metrics, results = learner.evaluate(batch, noise)
    scaled, states, *_ = results["world_model"]
    first_layer = next(model.encoder.parameters())
    assert torch.autograd.grad(metrics["redundancy_loss"], first_layer)[0].any()
    constant = states._make(part.detach() for part in states)
    loss = model.decoder.loss(constant, scaled.observation, model.encoder(scaled.observation))
    assert torch.autograd.grad(loss, first_layer, allow_unused=True) == (None,)


def test_it_is_saved_and_cannot_be_changed_by_load(tmp_path):
    model = tiny(representation="decoder_free").learn(20)
    model.save(tmp_path / "agent")
    assert same(weights(Dreamer.load(tmp_path / "agent", representation="decoder_free")), weights(model))
    with pytest.raises(DreamerError, match="saved networks have representation='decoder_free'"):
        Dreamer.load(tmp_path / "agent", representation="decoder")


def test_a_task_is_learned_from_pixels():
    assert trained_return("dmc-vision", PixelCorridor, 2400, representation="decoder_free") == 1
