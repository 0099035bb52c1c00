"""One update of the world model, the actor and the critic."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sb3_dreamer.config.settings import Settings
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.learning.optimizers import Optimizers
from sb3_dreamer.maths.records import Batch, Metrics, Noise, State
from sb3_dreamer.models.actor_critic import ActorCritic, Rollout
from sb3_dreamer.models.layers import frozen
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.replay.buffer import SequenceReplayBuffer, Windows
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.runtime.distributed import Ranks
from sb3_dreamer.runtime.fast_path import FastPath
from sb3_dreamer.runtime.stopwatch import Stopwatch

_MOST_SKIPPED_IN_A_ROW = 50  # more than float16 needs to find its loss scale
_TAKES_THE_RATE_OF = {"ensemble": "world_model", "explorer_actor": "actor", "explorer_critic": "critic"}


class Order(NamedTuple):
    """Updates to run, with all that they take from the agent's present state."""

    updates: int
    batch_size: int  # all ranks together
    rates: Mapping[str, float]  # of the world model, the actor and the critic
    explores: bool
    normalization: Normalization
    generator: torch.Generator


class Report(NamedTuple):
    """What came of an order."""

    updates: int
    postponed: int  # ordered, but cut short
    rows: int  # replayed
    log: dict[str, float]  # of the last update


def make_optimizers(policy: DreamerPolicy) -> Optimizers:
    """Make the optimiser state for the parts that learn."""
    behavior, explorer = policy.actor_critic, policy.explorer
    parts: dict[str, nn.Module] = dict(world_model=policy.world_model, actor=behavior.actor, critic=behavior.critic)
    if explorer is not None:
        behavior = explorer.actor_critic
        parts |= dict(ensemble=explorer.ensemble, explorer_actor=behavior.actor, explorer_critic=behavior.critic)
    return Optimizers(parts)


class Learner:
    """Trains a policy from batches. It holds nothing that needs saving."""

    def __init__(
        self, policy: DreamerPolicy, optimizers: Optimizers, settings: Settings, stopwatch: Stopwatch, ranks: Ranks
    ) -> None:
        self.policy = policy
        self.world_model = policy.world_model
        self.actor_critic = policy.actor_critic
        self.optimizers = optimizers
        self.settings = settings
        self.stopwatch = stopwatch
        self._ranks = ranks
        self.fast_path = FastPath(policy, settings.run)
        self._fast_update = self.fast_path.capture(self.update)

    def change_settings(self, settings: Settings) -> None:
        """Train with other settings from now on, keeping whatever was compiled or captured that still applies."""
        before, self.settings = self.settings, settings
        if (before.run.compile, before.run.precision) != (settings.run.compile, settings.run.precision):
            self.fast_path = FastPath(self.policy, settings.run)
        elif before._replace(run=settings.run) == settings:
            return
        self._fast_update = self.fast_path.capture(self.update)

    def update(self, batch: Batch, noise: Noise, explores: bool = False) -> tuple[Tensor, Metrics]:
        """Take one step, and give the batch's new latents (T, B, ...) and the metrics.

        This is a function of tensors: shapes are fixed, nothing waits for the device, and nothing branches on data.
        """
        with torch.enable_grad(), self.fast_path.tensor_cores():
            with self.fast_path.active():
                loss, states, metrics = self.loss(batch, noise, explores)
            with self.stopwatch.phase("gradient_step"):
                scale_loss = self.fast_path.dtype == torch.float16
                metrics |= self.optimizers.minimize(loss, self.settings.optimizer, scale_loss, self._ranks.average)
                self.actor_critic.update_slow_critic(self.settings.behavior)
                if explores and self.policy.explorer is not None:
                    self.policy.explorer.actor_critic.update_slow_critic(self.settings.behavior)
        return self.world_model.rssm.pack(states), {name: value.detach() for name, value in metrics.items()}

    def loss(self, batch: Batch, noise: Noise, explores: bool = False) -> tuple[Tensor, State, Metrics]:
        """Sum all losses. Each reaches only the parameters that it should train."""
        settings, task, explorer = self.settings, self.actor_critic, self.policy.explorer
        if settings.world_model.reward_transform == "tanh":
            batch = batch._replace(reward=batch.reward.tanh())

        with self.stopwatch.phase("world_model"):
            model_loss, states, metrics = self.world_model.loss(batch, noise.posterior, settings.world_model)

        loss, returns, task_metrics = self._behavior_loss(task, lambda _, reward: reward, states, batch, noise)
        if settings.behavior.replay_critic_coef:
            with self.stopwatch.phase("actor_critic"):
                replay_loss = task.replay_loss(states.features, batch, noise.starts, returns, settings.behavior)
            metrics["replay_critic_loss"] = replay_loss
            loss = loss + settings.behavior.replay_critic_coef * replay_loss

        if explores and explorer is not None:
            reward = partial(explorer.reward, settings=settings.exploration)
            explorer_loss, _, its_metrics = self._behavior_loss(explorer.actor_critic, reward, states, batch, noise)
            metrics |= {f"explorer_{name}": value for name, value in its_metrics.items()}
            metrics["ensemble_loss"] = explorer.ensemble_loss(states, batch)
            loss = loss + explorer_loss + metrics["ensemble_loss"]
        return model_loss + loss, states, metrics | task_metrics

    def _behavior_loss(
        self,
        actor_critic: ActorCritic,
        reward_of: Callable[[Rollout, Tensor], Tensor],
        states: State,
        batch: Batch,
        noise: Noise,
    ) -> tuple[Tensor, Tensor, Metrics]:
        """Imagine from replayed states, and learn from what ``reward_of`` makes of the rollout and its task reward."""
        with self.stopwatch.phase("imagination"), frozen(self.world_model):
            start = State(*(part.detach().flatten(0, 1)[noise.starts] for part in states))
            alive = (~batch.is_terminal).flatten()[noise.starts].float()
            rollout = actor_critic.imagine(self.world_model.rssm, start, noise, self.settings.behavior)
            task_reward, discount = self.world_model.outcomes(rollout.features, self.settings.world_model)
            reward = reward_of(rollout, task_reward)
        with self.stopwatch.phase("actor_critic"):
            return actor_critic.loss(rollout, reward, discount, alive, self.settings.behavior, self._ranks.pool)

    def draw_noise(self, batch: Batch, generator: torch.Generator | None) -> Noise:
        """Draw all the randomness that an update on ``batch`` needs."""
        latent, behavior, device = self.world_model.rssm.latent, self.settings.behavior, batch.reward.device
        rows = batch.reward.numel()
        count = max(1, round(behavior.imagination_fraction * rows))
        return Noise(
            posterior=latent.noise(batch.reward.shape, device, generator),
            starts=torch.rand(rows, device=device, generator=generator).argsort()[:count],
            action=self.actor_critic.distribution.noise((behavior.horizon, count), device, generator),
            prior=latent.noise((behavior.horizon, count), device, generator),
        )

    def train(self, replay: SequenceReplayBuffer, order: Order, should_stop: Callable[[], object]) -> Report:
        """Run updates from replay, asking ``should_stop`` before each."""
        rates = {part: order.rates[_TAKES_THE_RATE_OF.get(part, part)] for part in self.optimizers.parts}
        self.optimizers.set_learning_rates(rates)
        unwritten, done = None, 0
        while done < order.updates and not should_stop():
            # On a GPU, this batch is gathered and sent while the update before it is still running.
            with self.stopwatch.phase("sampling"):
                windows = replay.choose(order.batch_size // self._ranks.size)
                batch = replay.read(windows, order.normalization)
                noise = self.draw_noise(batch, order.generator)
            if unwritten is not None:
                self._write_back(replay, *unwritten)
            with self.stopwatch.phase("update"):
                latents, metrics = self._fast_update(batch, noise, order.explores)
            unwritten, done = (windows, latents), done + 1
        if unwritten is None:
            return Report(0, order.updates, 0, {})
        self._write_back(replay, *unwritten)
        log = self._read(metrics) | {f"{part}_learning_rate": rates[part] for part in ("actor", "critic")}
        log = {f"train/{name}": value for name, value in {**log, "learning_rate": rates["world_model"]}.items()}
        return Report(done, order.updates - done, done * order.batch_size * replay.batch_length, log)

    def _read(self, metrics: Metrics) -> dict[str, float]:
        stacked = torch.stack([*metrics.values(), self.optimizers.skipped_in_a_row])
        self._ranks.average([stacked])
        *values, skipped_in_a_row = stacked.tolist()
        if skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise DreamerError(
                f"Training has diverged: the last {skipped_in_a_row:.0f} updates had gradients that were not finite, "
                "and were skipped. Lower learning_rate, use precision='float32', or scale the env's numbers down."
            )
        return dict(zip(metrics, values, strict=True))

    def _write_back(self, replay: SequenceReplayBuffer, windows: Windows, latents: Tensor) -> None:
        if latents.is_cuda:
            with self.stopwatch.phase("update"):  # or the wait for the GPU would count as replay's time
                torch.cuda.current_stream(latents.device).synchronize()
        with self.stopwatch.phase("sampling"):
            replay.refresh_latents(windows, latents)
