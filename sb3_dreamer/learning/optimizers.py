"""Adam and LaProp with their clipping, as a function of tensors.

torch.optim has no LaProp, and its loss scaler waits for the device to learn whether to skip a step. Here the rates,
the step count and the decision to skip are all tensors, and each group's gradient is one flat vector.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sb3_dreamer.config.settings import OptimizerSettings
from sb3_dreamer.learning.averaging import WeightAverage
from sb3_dreamer.maths.records import Metrics
from sb3_dreamer.models.blocks.layers import SparseLinear

_BETA1, _BETA2 = 0.9, 0.999
_LAPROP_EPS = 1e-20
_SMALLEST_CLIPPED_NORM = 1e-3  # lets a tensor that starts at zero move
_FIRST_LOSS_SCALE = 2.0**12
_LOSS_SCALE_PATIENCE = 1000  # updates between doublings


class ParameterGroup(nn.Module):
    """The optimiser's state for parameters that share a learning rate and a global norm.

    The moments are flat vectors in memory. In a state dict they go by the parameters' names, so their order is free.
    Parameters that are frozen from the start have none, since a pretrained network may dwarf all the rest.
    """

    momentum: Tensor
    variance: Tensor
    learning_rate: Tensor

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.names: list[str] = []
        self.weights: list[Tensor] = []
        self.bind(module)

    def bind(self, module: nn.Module) -> None:
        """Optimise the parameters that ``module`` has now. Those that it had before keep their moments."""
        earlier = dict(zip(self.names, self.weights, strict=True))
        moments = self._moments("") if earlier else {}
        every = dict(module.named_parameters())
        chosen = {name: weight for name, weight in every.items() if weight.requires_grad or name in earlier} or every
        self.names, self.weights, self._left_out = list(chosen), list(chosen.values()), every.keys() - chosen.keys()
        self._sparse = [layer for layer in module.modules() if isinstance(layer, SparseLinear)]
        self.sizes = [weight.numel() for weight in self.weights]
        for name, size in (("momentum", (sum(self.sizes),)), ("variance", (sum(self.sizes),)), ("learning_rate", ())):
            self.register_buffer(name, self.weights[0].new_zeros(size), persistent=False)
        for key, moment in self._moments("").items():
            if chosen[name := key.partition(".")[2]] is earlier.get(name):
                moment.copy_(moments[key])

    def take_gradient(self) -> Tensor:
        """Move the gradients into one flat vector."""
        pieces = [
            (torch.zeros_like(weight) if weight.grad is None else weight.grad).flatten() for weight in self.weights
        ]
        self.forget_gradient()
        return torch.cat(pieces)

    def forget_gradient(self) -> None:
        """Drop the gradients."""
        for weight in self.weights:
            weight.grad = None

    def by_weight(self, flat: Tensor) -> list[Tensor]:
        """View a flat vector as one tensor for each parameter."""
        return [piece.view_as(weight) for piece, weight in zip(flat.split(self.sizes), self.weights, strict=True)]

    def _moments(self, prefix: str) -> dict[str, Tensor]:
        return {
            f"{prefix}{moment}.{name}": piece
            for moment in ("momentum", "variance")
            for name, piece in zip(self.names, self.by_weight(getattr(self, moment)), strict=True)
        }

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination.update(self._moments(prefix))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        *_, missing, unexpected, errors = arguments
        moments = self._moments(prefix)
        unused = {f"{prefix}{moment}.{name}" for moment in ("momentum", "variance") for name in self._left_out}
        unexpected += [key for key in state if key not in moments and key not in unused]
        for key, moment in moments.items():
            if key not in state:
                missing.append(key)
            elif state[key].shape != moment.shape:
                errors.append(f"size mismatch for {key}: {tuple(state[key].shape)} against {tuple(moment.shape)}")
            else:
                moment.copy_(state[key])

    def clip(self, gradient: Tensor, norm: Tensor, settings: OptimizerSettings) -> None:
        """Limit the global norm, and then each tensor's norm relative to its weights', in place."""
        if settings.max_grad_norm:
            gradient.div_((norm / settings.max_grad_norm).clamp(min=1))
        if settings.adaptive_clip:
            pieces = gradient.split(self.sizes)
            weight_norms = torch.stack(torch._foreach_norm(self.weights)).clamp(min=_SMALLEST_CLIPPED_NORM)
            excess = torch.stack(torch._foreach_norm(pieces)) / (settings.adaptive_clip * weight_norms)
            torch._foreach_div_(pieces, excess.clamp(min=1).unbind())

    def step(self, gradient: Tensor, count: Tensor, apply: Tensor, settings: OptimizerSettings) -> None:
        """Make update number ``count``, from 1, if ``apply`` is 1. If it is 0, change nothing."""
        self.variance.lerp_(gradient.square(), apply * (1 - _BETA2))
        spread = (self.variance / (1 - _BETA2**count)).sqrt_()
        rate = apply * self.learning_rate / (1 - _BETA1**count)
        if settings.warmup_updates:
            rate = rate * ((count - 1) / settings.warmup_updates).clamp(max=1)
        # Adam averages gradients and then normalises. LaProp normalises and then averages.
        if settings.optimizer == "adam":
            self.momentum.lerp_(gradient, apply * (1 - _BETA1))
            change = (self.momentum / spread.add_(settings.adam_eps)).mul_(rate)
        else:
            self.momentum.lerp_(gradient.div_(spread.add_(_LAPROP_EPS)), apply * (1 - _BETA1))
            change = self.momentum * rate
        # A frozen weight must not move by its old momentum, or decay.
        if free := [pair for pair in zip(self.weights, self.by_weight(change), strict=True) if pair[0].requires_grad]:
            weights, changes = zip(*free, strict=True)
            if settings.weight_decay:
                torch._foreach_mul_(weights, 1 - apply * settings.weight_decay)
            torch._foreach_sub_(weights, changes)
        for layer in self._sparse:
            # Outside the normalised step, so a weight stays only if its gradient keeps to one sign.
            if layer.weight.requires_grad:
                limit = apply * self.learning_rate * layer.shrinkage
                layer.weight.sub_(layer.weight.maximum(-limit).minimum(limit))


class Optimizers(nn.Module):
    """Steps several groups from one loss. An update with a gradient that is not finite is skipped and counted."""

    applied: Tensor
    skipped: Tensor
    skipped_in_a_row: Tensor
    was_laprop: Tensor
    loss_scale: Tensor

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.groups = {name: ParameterGroup(module) for name, module in modules.items()}
        for name, group in self.groups.items():
            self.add_module(name, group)
        self.average = WeightAverage(self.groups)
        device = next(self.buffers()).device
        self.register_buffer("applied", torch.zeros((), dtype=torch.int64, device=device))
        self.register_buffer("skipped", torch.zeros_like(self.applied))
        self.register_buffer("skipped_in_a_row", torch.zeros_like(self.applied))
        self.register_buffer("was_laprop", torch.zeros((), dtype=torch.bool, device=device))
        self.register_buffer("loss_scale", torch.full((), _FIRST_LOSS_SCALE, device=device))

    @property
    def updates(self) -> int:
        """Count the steps so far, skipped ones included."""
        return int(self.applied + self.skipped)

    def set_learning_rates(self, rates: Mapping[str, float]) -> None:
        """Set each named group's rate."""
        for name, rate in rates.items():
            self.groups[name].learning_rate.fill_(rate)

    def minimize(
        self,
        loss: Tensor,
        settings: OptimizerSettings,
        scale_loss: bool = False,
        average: Callable[[list[Tensor]], None] = lambda gradients: None,
    ) -> Metrics:
        """Take one step.

        :param scale_loss: Keep small float16 gradients from rounding to zero
        :param average: Turns the gradients into those of the whole batch, where ``loss`` is only of a share
        """
        for group in self.groups.values():
            group.forget_gradient()  # an update that raised, or a failed capture, may have left one
        (loss * self.loss_scale if scale_loss else loss).backward()
        with torch.no_grad():
            gradients = {name: group.take_gradient() for name, group in self.groups.items()}
            average(list(gradients.values()))
            if scale_loss:
                torch._foreach_div_(list(gradients.values()), self.loss_scale)
            norms = {name: gradient.dot(gradient).sqrt() for name, gradient in gradients.items()}
            finite = torch.stack(list(norms.values())).isfinite().all()
            count, apply = (self.applied + 1).float(), finite.float()
            # The two keep momentum in different units, so one must not inherit the other's from a saved agent.
            same_optimizer = self.was_laprop == (settings.optimizer == "laprop")
            self.was_laprop.fill_(settings.optimizer == "laprop")
            for name, group in self.groups.items():
                group.momentum.mul_(same_optimizer)
                group.clip(gradients[name], norms[name], settings)
                group.step(gradients[name].nan_to_num_(0, 0, 0).mul_(apply), count, apply, settings)
            self.applied += finite
            self.skipped += ~finite
            self.skipped_in_a_row.add_(1).mul_(~finite)
            if scale_loss:
                growth = 1.0 + (self.applied % _LOSS_SCALE_PATIENCE == 0)
                self.loss_scale.mul_(growth.where(finite, 0.5)).clamp_(2.0**-10, 2.0**24)
        return {f"{name}_grad_norm": norm for name, norm in norms.items()} | {"skipped_updates": self.skipped.float()}
