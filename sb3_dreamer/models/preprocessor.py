"""Between the env's units and the networks', for acting, training, dreams and export alike."""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.maths.records import Observation
from sb3_dreamer.maths.transforms import LINEAR_RANGE, restore_tails, squash_tails, symexp, symlog
from sb3_dreamer.models.blocks.pictures import PictureScaler
from sb3_dreamer.models.blocks.warp import Warp
from sb3_dreamer.models.maps.legend import Legend
from sb3_dreamer.spaces.maps import find_map
from sb3_dreamer.spaces.observations import VECTOR, ObservationCodec

_LARGEST_TANH = 0.999  # nearer to 1, the inverse would only magnify the reward head's error


class Standardizer(nn.Module):
    """(x - center) / scale, in float64 so that a small variation survives a large offset.

    learning/survey/statistics.py fits it. A scale of 0 means that there is nothing to scale by yet, and acts as 1.
    """

    center: Tensor
    scale: Tensor
    rows_seen: Tensor  # the most rows that it has been fitted to

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        for name, its_shape in (("center", shape), ("scale", shape), ("rows_seen", ())):
            self.register_buffer(name, torch.zeros(its_shape, dtype=torch.float64))

    @property
    def divisor(self) -> Tensor:
        """The scale in effect."""
        return self.scale.where(self.scale > 0, 1.0)

    def forward(self, x: Tensor) -> Tensor:
        return (x.double() - self.center) / self.divisor

    def inverse(self, x: Tensor) -> Tensor:
        """Undo the call."""
        return x.double() * self.divisor + self.center


class Charges(IntEnum):
    """What the rewards so far have been. learning/survey/effort.py judges that."""

    MORE = -1  # than mere charges
    UNJUDGED = 0
    ONLY_EFFORT = 1
    ONLY_MISHAPS = 2


class Costs(IntEnum):
    """How far costs have been seen to grow within episodes. learning/survey/runaway.py judges that."""

    STEADY = 0
    RUN_AWAY = 1  # to hundreds of times the usual ones, as a square of an unbounded state does
    PILE_UP = 2  # to several times


# These stand for about 11, a thousand and 3 million standard deviations.
_LARGEST_PREDICTIONS = {Costs.STEADY: 7.0, Costs.PILE_UP: 12.0, Costs.RUN_AWAY: 20.0}


class RewardStandardizer(Standardizer):
    """Also knows how episodes end, since a shift of the reward is harmless only if the agent cannot end one early."""

    terminal_step: Tensor  # the step at which episodes terminate: 0 if none has, and -1 if that varies
    runs_away: Tensor  # one of Costs
    effort_verdict: Tensor  # one of Charges

    def __init__(self, watches_effort: bool) -> None:
        super().__init__(())
        self.watches_effort = watches_effort
        self.register_buffer("effort_verdict", torch.zeros(()), persistent=watches_effort)
        for name in ("terminal_step", "runs_away"):
            self.register_buffer(name, torch.zeros_like(self.center))

    @property
    def living_bonus(self) -> Tensor:
        """The scaled centre, if the agent must be paid it. Where lengths vary, its loss is the cost of an ending."""
        return ((self.terminal_step < 0) * self.center / self.divisor).float()

    @property
    def costs(self) -> Costs:
        """How far they have been seen to grow. Asking waits for the device."""
        return Costs(int(self.runs_away))

    @property
    def costs_explode(self) -> Tensor:
        """Whether costs have been seen to run away."""
        return self.runs_away == Costs.RUN_AWAY.value

    @property
    def only_effort(self) -> Tensor:
        """Whether rewards have only been a charge for effort."""
        return self.effort_verdict == Charges.ONLY_EFFORT.value

    @property
    def only_charges(self) -> Tensor:
        """Whether they have only been that, or penalties for mishaps."""
        return self.effort_verdict > 0

    @property
    def show_no_goal(self) -> Tensor:
        """Whether there have been rewards, and all the same but for such charges."""
        return ((self.rows_seen > 0) & (self.scale == 0)) | self.only_charges


class Preprocessor(nn.Module):
    """Gives what the encoder reads and the decoder and the reward head predict, and can undo that."""

    def __init__(self, architecture: Architecture, codec: ObservationCodec) -> None:
        super().__init__()
        self._symlog = architecture.symlog_observations
        shapes = codec.image_shapes
        self.pictures: Any = nn.ModuleDict({name: PictureScaler(architecture, shape) for name, shape in shapes.items()})
        standardizes = architecture.normalize_observations and codec.vector_size
        self.sensors = Standardizer((codec.vector_size,)) if standardizes else None
        self.warp = Warp(codec.vector_size) if standardizes and architecture.warp_sensors else None
        self.discounts_redundancy = architecture.discount_redundant_sensors
        self.rewards = RewardStandardizer(architecture.watch_effort) if architecture.normalize_rewards else None
        may_hold_map = architecture.latent == "mixture" and architecture.features_extractor_class is None
        layout = find_map(codec, architecture.largest_image_side) if architecture.read_maps and may_hold_map else None
        self.legend = None if layout is None else Legend(layout, codec)

    @property
    def costs(self) -> Costs:
        """How far they have been seen to grow. Asking waits for the device."""
        return Costs.STEADY if self.rewards is None else self.rewards.costs

    def forward(self, observation: Observation) -> Observation:
        """Scale an observation to float32. One-hot entries stay as they are."""
        scaled = observation | {name: scaler(observation[name]) for name, scaler in self.pictures.items()}
        if (vector := observation.get(VECTOR)) is not None:
            vector = vector if self.warp is None else self.warp(vector)
            vector = vector if self.sensors is None else squash_tails(self.sensors(vector), LINEAR_RANGE)
            scaled[VECTOR] = symlog(vector.float()) if self._symlog else vector.float()
        return scaled if self.legend is None else self.legend(observation, scaled)

    def inverse(self, scaled: Observation) -> Observation:
        """Undo the call, but for dtypes."""
        observation = scaled | {name: scaler.inverse(scaled[name]) for name, scaler in self.pictures.items()}
        if (vector := scaled.get(VECTOR)) is not None:
            vector = symexp(vector) if self._symlog else vector
            if self.sensors is not None:
                vector = self.sensors.inverse(restore_tails(vector.double(), LINEAR_RANGE))
            observation[VECTOR] = vector if self.warp is None else self.warp.inverse(vector)
        return observation if self.legend is None else self.legend.inverse(observation)

    def bounded(self, predicted: Observation) -> Observation:
        """Cut standardised sensors short, since :meth:`inverse` would magnify a wild prediction exponentially."""
        if self.sensors is None or self._symlog:
            return predicted
        limit = _LARGEST_PREDICTIONS[self.costs]
        return predicted | {VECTOR: predicted[VECTOR].clamp(-limit, limit)}

    def scale_reward(self, reward: Tensor, transform: str) -> Tensor:
        """Apply ``reward_transform``, and then standardise."""
        reward = transformed(reward, transform)
        return reward if self.rewards is None else self.rewards(reward).float()

    def as_earned(self, scaled: Tensor) -> Tensor:
        """Give scaled rewards as returns count them."""
        return scaled if self.rewards is None else scaled + self.rewards.living_bonus

    def unscale_reward(self, scaled: Tensor, transform: str) -> Tensor:
        """Undo :meth:`scale_reward`."""
        reward = scaled if self.rewards is None else self.rewards.inverse(scaled).float()
        return reward.clamp(-_LARGEST_TANH, _LARGEST_TANH).atanh() if transform == "tanh" else reward


def transformed(reward: Tensor, transform: str) -> Tensor:
    """Apply ``reward_transform``."""
    return reward.tanh() if transform == "tanh" else reward
