"""How the networks train: Dreamer's flat arguments, in the slices that their users receive.

A default here turns a mechanism off, or is its authors' value. Presets that do not name the setting get it, and so do
agents that were saved before the setting existed. So a default never changes: our own values go in presets.py.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple, Self

from sb3_dreamer.config.validation import (
    Checked,
    Count,
    CountOrZero,
    Device,
    Folder,
    Fraction,
    NonNegative,
    Number,
    OptionalScheduled,
    Positive,
    PositiveFraction,
    Scheduled,
    Width,
)
from sb3_dreamer.errors import DreamerError

ValueConvention = Literal["future", "arrival", "arrival_after_start"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]

PAIRED_CRITIC_COEF = 3.0  # wherever the recipe uses pairs

_LONGEST_SEQUENCE = 10_000


@dataclass(frozen=True)
class WorldModelSettings(Checked):
    """The world model's loss."""

    gamma: Fraction
    discount_in_continue: bool
    reconstruction_coef: NonNegative
    reward_coef: NonNegative
    continue_coef: NonNegative
    kl_prior_coef: NonNegative
    kl_posterior_coef: NonNegative
    free_nats: NonNegative
    free_nats_per_step: bool
    reward_transform: Literal["none", "tanh"]
    redundancy_coef: NonNegative = 0.05
    fit_first_rows: bool = True


@dataclass(frozen=True)
class BehaviorSettings(Checked):
    """Imagination, and the actor's and critic's losses."""

    gamma: Fraction
    gae_lambda: Fraction
    horizon: Annotated[int, Number(1, _LONGEST_SEQUENCE, whole=True)]
    imagination_fraction: PositiveFraction
    value_convention: ValueConvention
    actor_gradient: Literal["auto", "dynamics", "reinforce"]
    ent_coef: NonNegative
    scale_returns: bool
    slow_critic: Literal["none", "bootstrap", "regularizer"]
    tau: PositiveFraction
    target_update_interval: Count
    replay_critic_coef: NonNegative
    actor_objective: Literal["all_returns", "first_return"] = "all_returns"
    closed_loop_gradient: bool = False
    advantage_lambda: Fraction = 1.0
    saturation_coef: NonNegative = 0.0
    memoryless_fraction: Annotated[float, Number(0, 0.5)] = 0.0
    novelty_coef: NonNegative = 0.0
    center_values: bool = False
    paired_critic_coef: NonNegative = 0.0
    formula_horizon: Annotated[int, Number(0, _LONGEST_SEQUENCE, whole=True)] = 0

    def lengthened(self) -> Self:
        """Give the settings that hold while ``formula_horizon`` applies."""
        if self.formula_horizon <= self.horizon:
            return self
        fraction, coef = self.imagination_fraction / 2, self.paired_critic_coef or PAIRED_CRITIC_COEF
        return replace(self, horizon=self.formula_horizon, imagination_fraction=fraction, paired_critic_coef=coef)

    @property
    def in_pairs(self) -> bool:
        """Whether rollouts come in pairs. In a single step, the critic learns on no state where two would differ."""
        return self.paired_critic_coef > 0 and self.horizon > 1

    @property
    def closes_loop(self) -> bool:
        """Whether ``closed_loop_gradient`` applies. Its gate needs one return that holds every later state's value."""
        return self.closed_loop_gradient and (self.value_convention, self.actor_objective) == ("future", "first_return")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value_convention == "future":
            return
        if self.replay_critic_coef:
            raise DreamerError(
                "The replay critic's targets leave out the reward received on reaching a state. "
                "Use value_convention='future', or set replay_critic_coef=0."
            )
        if self.horizon < 2:
            raise DreamerError(
                f"With value_convention={self.value_convention!r}, one imagined step credits no action. "
                "Set horizon to 2 or more."
            )


@dataclass(frozen=True)
class ExplorationSettings(Checked):
    """The mix of rewards that Plan2Explore's actor and critic learn from."""

    disagreement_coef: NonNegative = 1.0
    task_reward_coef: NonNegative = 0.0


@dataclass(frozen=True)
class OptimizerSettings(Checked):
    """The step from gradients to weights. Zero turns a clip, the decay or the warm-up off."""

    optimizer: Literal["adam", "laprop"]
    adam_eps: Positive
    max_grad_norm: NonNegative
    adaptive_clip: NonNegative
    weight_decay: Fraction
    warmup_updates: CountOrZero
    averaged_updates: Count = 1


@dataclass(frozen=True)
class RunSettings(Checked):
    """All that happens outside one update."""

    buffer_size: Count
    batch_size: Width
    batch_length: Annotated[int, Number(2, _LONGEST_SEQUENCE, whole=True)]
    learning_starts: CountOrZero
    train_ratio: Annotated[float | None, Number(0, or_none=True)]
    gradient_steps: Annotated[int | None, Number(-1, whole=True, or_none=True)]
    learning_rate: Scheduled
    actor_learning_rate: OptionalScheduled
    critic_learning_rate: OptionalScheduled
    exploration_noise: Scheduled
    exploration_steps: Annotated[int | None, Number(0, whole=True, or_none=True)] = None
    pretraining_updates: CountOrZero = 0
    promising_fraction: Fraction = 0.0
    noise_span: Annotated[int, Number(1, _LONGEST_SEQUENCE, whole=True)] = 1
    store_executed_action: bool = False
    goal_relabeling: bool = False
    async_collection: Literal["real_time", True, False] = False
    acting_device: Device = None
    acting_update_interval: Count = 1
    compile: Literal["auto", True, False] = "auto"
    precision: Precision = "auto"


@dataclass(frozen=True)
class ReplaySettings(Checked):
    """What ``replay_buffer_kwargs`` may hold."""

    online_queue: bool
    store_latents: bool
    storage: Literal["auto", "memory", "disk"] = "auto"
    folder: Folder = None


class Settings(NamedTuple):
    """All flat arguments, checked."""

    world_model: WorldModelSettings
    behavior: BehaviorSettings
    exploration: ExplorationSettings
    optimizer: OptimizerSettings
    run: RunSettings

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Build every slice from one flat mapping, which may hold other things too."""
        return cls(*(part.pick(values) for part in cls.__annotations__.values()))

    @classmethod
    def names(cls) -> list[str]:
        """List the flat arguments."""
        return list(dict.fromkeys(name for part in cls.__annotations__.values() for name in part.names()))

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Give the flat arguments that declare a default."""
        return {name: value for part in cls.__annotations__.values() for name, value in part.defaults().items()}

    def flat(self) -> dict[str, Any]:
        """Map each flat argument to its value."""
        return {name: value for part in self for name, value in vars(part).items()}
