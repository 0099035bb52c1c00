"""One update of the world model, the actor and the critic."""

import torch
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_dreamer.config.settings import Settings
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.maths.records import Batch, Metrics, Noise, State
from sb3_dreamer.models.layers import frozen
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.replay.buffer import SequenceReplayBuffer, Windows
from sb3_dreamer.training.fast_path import FastPath
from sb3_dreamer.training.interruptions import pending_signal
from sb3_dreamer.training.optimizers import Optimizers
from sb3_dreamer.training.stopwatch import Stopwatch

_MOST_SKIPPED_IN_A_ROW = 50  # more than float16 needs to find its loss scale


def make_optimizers(policy: DreamerPolicy) -> Optimizers:
    """Make the optimiser state for the three parts that learn."""
    behavior = policy.actor_critic
    return Optimizers({"world_model": policy.world_model, "actor": behavior.actor, "critic": behavior.critic})


class Learner:
    """Trains a policy from batches. It holds nothing that needs saving."""

    def __init__(self, policy: DreamerPolicy, optimizers: Optimizers, settings: Settings, stopwatch: Stopwatch) -> None:
        self._policy = policy
        self.world_model = policy.world_model
        self.actor_critic = policy.actor_critic
        self.optimizers = optimizers
        self.settings = settings
        self.stopwatch = stopwatch
        self.fast_path = FastPath(policy, settings.run)
        self._fast_update = self.fast_path.capture(self.update)

    def change_settings(self, settings: Settings) -> None:
        """Train with other settings from now on, keeping whatever was compiled or captured that still applies."""
        before, self.settings = self.settings, settings
        if (before.run.compile, before.run.precision) != (settings.run.compile, settings.run.precision):
            self.fast_path = FastPath(self._policy, settings.run)
        elif before._replace(run=settings.run) == settings:
            return
        self._fast_update = self.fast_path.capture(self.update)

    def update(self, batch: Batch, noise: Noise) -> tuple[Tensor, Metrics]:
        """Take one step, and give the batch's new latents (T, B, ...) and the metrics.

        This is a function of tensors: shapes are fixed, nothing waits for the device, and nothing branches on data.
        """
        with torch.enable_grad(), self.fast_path.tensor_cores():
            with self.fast_path.active():
                loss, states, metrics = self.loss(batch, noise)
            with self.stopwatch.phase("gradient_step"):
                scale_loss = self.fast_path.dtype == torch.float16
                metrics |= self.optimizers.minimize(loss, self.settings.optimizer, scale_loss)
                self.actor_critic.update_slow_critic(self.settings.behavior)
        return self.world_model.rssm.pack(states), {name: value.detach() for name, value in metrics.items()}

    def loss(self, batch: Batch, noise: Noise) -> tuple[Tensor, State, Metrics]:
        """Sum all losses. Each reaches only the parameters that it should train."""
        world_model, actor_critic, phase = self.world_model, self.actor_critic, self.stopwatch.phase
        model_settings, behavior = self.settings.world_model, self.settings.behavior
        if model_settings.reward_transform == "tanh":
            batch = batch._replace(reward=batch.reward.tanh())

        with phase("world_model"):
            model_loss, states, metrics = world_model.loss(batch, noise.posterior, model_settings)

        with phase("imagination"), frozen(world_model):
            start = State(*(part.detach().flatten(0, 1)[noise.starts] for part in states))
            start_alive = (~batch.is_terminal).flatten()[noise.starts].float()
            rollout = actor_critic.imagine(world_model.rssm, start, noise, behavior)
            reward, discount = world_model.outcomes(rollout.features, model_settings)

        with phase("actor_critic"):
            loss, start_returns, behavior_metrics = actor_critic.loss(rollout, reward, discount, start_alive, behavior)
            if behavior.replay_critic_coef:
                replay_loss = actor_critic.replay_loss(states.features, batch, noise.starts, start_returns, behavior)
                metrics["replay_critic_loss"] = replay_loss
                loss = loss + behavior.replay_critic_coef * replay_loss
        return model_loss + loss, states, metrics | behavior_metrics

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

    def train(
        self,
        replay: SequenceReplayBuffer,
        updates: int,
        batch_size: int,
        env: VecEnv | None,
        generator: torch.Generator,
    ) -> tuple[int, dict[str, float]]:
        """Run one or more updates from replay. Give their number, which a signal cuts short, and the last's metrics."""
        unwritten, done = None, 0
        while done < updates and not (done and pending_signal()):
            # On a GPU, this batch is gathered and sent while the update before it is still running.
            with self.stopwatch.phase("sampling"):
                windows = replay.choose(batch_size)
                batch = replay.read(windows, env)
                noise = self.draw_noise(batch, generator)
            if unwritten is not None:
                self._write_back(replay, *unwritten)
            with self.stopwatch.phase("update"):
                latents, metrics = self._fast_update(batch, noise)
            unwritten, done = (windows, latents), done + 1
        self._write_back(replay, windows, latents)
        *values, skipped_in_a_row = torch.stack([*metrics.values(), self.optimizers.skipped_in_a_row]).tolist()
        if skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise DreamerError(
                f"Training has diverged: the last {skipped_in_a_row:.0f} updates had gradients that were not finite, "
                "and were skipped. Lower learning_rate, use precision='float32', or scale the env's numbers down."
            )
        return done, dict(zip(metrics, values, strict=True))

    def _write_back(self, replay: SequenceReplayBuffer, windows: Windows, latents: Tensor) -> None:
        if latents.is_cuda:
            with self.stopwatch.phase("update"):  # or the wait for the GPU would count as replay's time
                torch.cuda.current_stream(latents.device).synchronize()
        with self.stopwatch.phase("sampling"):
            replay.refresh_latents(windows, latents)
