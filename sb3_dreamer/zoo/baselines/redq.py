"""REDQ, the sample-efficient model-free baseline."""

from typing import Any, Self

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, ReplayBufferSamples
from stable_baselines3.common.utils import polyak_update
from stable_baselines3.sac.policies import SACPolicy

from sb3_dreamer.config.validation import Number


class REDQ(SAC):
    """Randomized Ensembled Double Q-learning (Chen et al. 2021, https://arxiv.org/abs/2101.05982).

    SAC with an ensemble of critics, whose target is the minimum of a few drawn at random. The actor maximises the
    mean of all.

    :param policy: As in SAC
    :param env: As in SAC
    :param critic_updates: Updates of the critics for each update of the actor
    :param n_target_critics: Critics drawn for each target
    :param gradient_steps: Updates of the actor after each rollout; -1 for one a step
    :param policy_kwargs: SAC's, with ``n_critics`` at 10 unless given
    :param kwargs: SAC's other arguments
    """

    def __init__(
        self,
        policy: str | type[SACPolicy],
        env: GymEnv | str,
        *,
        critic_updates: int = 20,
        n_target_critics: int = 2,
        gradient_steps: int = -1,
        policy_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        policy_kwargs = {"n_critics": 10, **(policy_kwargs or {})}
        self.critic_updates = Number(1, whole=True).check("critic_updates", critic_updates)
        drawable = Number(1, policy_kwargs["n_critics"], whole=True)
        self.n_target_critics = drawable.check("n_target_critics", n_target_critics)
        super().__init__(policy, env, gradient_steps=gradient_steps, policy_kwargs=policy_kwargs, **kwargs)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Run ``gradient_steps`` rounds: several updates of the critics, then one of the actor on the last batch."""
        assert self.replay_buffer is not None
        self.policy.set_training_mode(True)
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        self._update_learning_rate([optimizer for optimizer in optimizers if optimizer is not None])
        for _ in range(gradient_steps):
            ent_coef = self.ent_coef_tensor if self.log_ent_coef is None else self.log_ent_coef.detach().exp()
            for _ in range(self.critic_updates):
                batch = self.replay_buffer.sample(batch_size, env=self._vec_normalize_env)
                critic_loss = self._update_critics(batch, ent_coef)
            actor_loss = self._update_actor(batch, ent_coef)
            for name, value in (("critic_loss", critic_loss), ("actor_loss", actor_loss), ("ent_coef", ent_coef)):
                self.logger.record_mean(f"train/{name}", value.item())
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "REDQ",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train, as SAC does, under this algorithm's own name in TensorBoard."""
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    @torch.no_grad()
    def _target(self, batch: ReplayBufferSamples, ent_coef: torch.Tensor) -> torch.Tensor:
        if self.use_sde:
            self.actor.reset_noise()
        actions, log_prob = self.actor.action_log_prob(batch.next_observations)
        critics = self.critic_target
        inputs = torch.cat([critics.extract_features(batch.next_observations, critics.features_extractor), actions], 1)
        drawn = torch.randperm(critics.n_critics)[: self.n_target_critics].tolist()
        value = torch.stack([critics.q_networks[index](inputs) for index in drawn]).amin(0)
        discount = self.gamma if batch.discounts is None else batch.discounts
        return batch.rewards + (1 - batch.dones) * discount * (value - ent_coef * log_prob[:, None])

    def _update_critics(self, batch: ReplayBufferSamples, ent_coef: torch.Tensor) -> torch.Tensor:
        target = self._target(batch, ent_coef)
        errors = torch.cat(self.critic(batch.observations, batch.actions), 1) - target
        loss = 0.5 * errors.square().mean(0).sum()
        _descend(self.critic.optimizer, loss)
        if self._n_updates % self.target_update_interval == 0:
            polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)
            polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)
        self._n_updates += 1
        return loss

    def _update_actor(self, batch: ReplayBufferSamples, ent_coef: torch.Tensor) -> torch.Tensor:
        if self.use_sde:
            self.actor.reset_noise()  # the target's noise was drawn without a gradient
        actions, log_prob = self.actor.action_log_prob(batch.observations)
        loss = (ent_coef * log_prob - torch.cat(self.critic(batch.observations, actions), 1).mean(1)).mean()
        _descend(self.actor.optimizer, loss)
        if self.ent_coef_optimizer is not None and self.log_ent_coef is not None:
            shortfall = log_prob.detach().mean() + float(self.target_entropy)
            _descend(self.ent_coef_optimizer, -(self.log_ent_coef * shortfall).sum())
        return loss


def _descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
