"""Latent states of real sequences, and predictions of what follows them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_dreamer.config.settings import Settings
from sb3_dreamer.config.validation import Number
from sb3_dreamer.dream.checks import Given, checked_actions, checked_observations
from sb3_dreamer.dream.units import Units, with_channels_last
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.maths.records import State
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.spaces.composite import nested
from sb3_dreamer.spaces.observations import Entries
from sb3_dreamer.spaces.transfer import float32_by_default, to_device

_SMALLEST_DISCOUNT = 0.1  # to divide by; below it the state is all but terminal, and has no future to value
_NEGLIGIBLE_WEIGHT = 1e-3


@dataclass(frozen=True, eq=False)
class Dream:
    """H imagined steps, each field (H, ...) or (batch, H, ...). Index i holds action i and what it led to."""

    actions: Any  # an array, or a dict or a tuple of them
    rewards: np.ndarray
    continues: np.ndarray  # the probability that this step did not terminate the episode
    values: np.ndarray  # the critic's discounted return from here on, if the episode goes on
    latents: np.ndarray
    _observations: Any = field(repr=False)  # or the error that says why there are none

    @property
    def observations(self) -> Any:
        """An array, or a dict of them. Raises ``DreamerError`` if the agent has no decoder."""
        if isinstance(self._observations, DreamerError):
            raise self._observations.with_traceback(None)
        return self._observations


class Imagination:
    """Runs the world model for one call. It has a random generator of its own, and changes nothing in the agent."""

    def __init__(
        self, policy: DreamerPolicy, settings: Settings, env: VecEnv | None, deterministic: bool, seed: int | None
    ) -> None:
        self.policy, self.units, self._settings = policy, Units(policy, env), settings
        Number(0, 2**63, whole=True, or_none=True).check("seed", seed)
        self._generator = None
        if not deterministic:
            self._generator = torch.Generator(policy.device)
            self._generator.manual_seed(self._generator.seed() if seed is None else int(seed))

    def encode(self, observations: Any, actions: Any) -> np.ndarray:
        """See ``Dreamer.encode``."""
        states, given = self._observe_given(observations, actions)
        latents = np.stack([state.features.cpu().numpy() for state in states], 1)
        return latents if len(given.leading) == 2 else latents[0]

    def imagine(self, observations: Any, actions: Any, future_actions: Any, horizon: int | None) -> Dream:
        """See ``Dreamer.imagine``."""
        if future_actions is not None and horizon is not None:
            raise DreamerError("Give future_actions or horizon, not both: a dream takes one step for each action.")
        horizon = Number(1, whole=True, or_none=True).check("horizon", horizon) or self._settings.behavior.horizon
        (*_, state), given = self._observe_given(observations, actions)
        batch = given.leading[:-1]
        plan: Any = [None] * horizon
        if future_actions is not None:
            space = self.policy.action_space
            array = checked_actions("future_actions", future_actions, space, (-1,), (*(batch or (-1,)), -1))
            plan = self.units.action_to_model(array)
            # One context may meet many plans, and one plan many contexts.
            batch = batch or tuple(plan.shape[:-2])
            plan = plan.expand(*(batch or (1,)), -1, -1).unbind(1)
            state = State(*(part.expand(len(plan[0]), -1) for part in state))

        steps, states = [], []
        for planned in plan:
            action = self.act(state) if planned is None else planned
            states.append(state := self.step(state, action))
            steps.append((self.units.action_to_env(action), *self.outcomes(state), state.features.cpu().numpy()))

        def stacked(arrays: Any) -> np.ndarray:
            return np.stack(arrays, 1) if batch else np.concatenate(arrays)

        values = self.values(State(*map(torch.cat, zip(*states, strict=True)))).reshape(len(states), -1)
        try:
            decoded = [with_channels_last(self.decode(state), given.transposed) for state in states]
            predicted = self.policy.observations.join({k: stacked([each[k] for each in decoded]) for k in decoded[0]})
        except DreamerError as no_decoder:
            predicted = DreamerError(*no_decoder.args)
        taken, rewards, continues, latents = map(stacked, zip(*steps, strict=True))
        return Dream(nested(taken, self.policy.action_space), rewards, continues, stacked(values), latents, predicted)

    def predict_values(self, observation: Any, state: Any, episode_start: Any) -> np.ndarray:
        """See ``Dreamer.predict_values``."""
        _, memory = self.policy.predict(observation, state, episode_start, deterministic=True)
        values = self.values(self.policy.memory_from_arrays(memory, len(memory[0])).state)
        _, is_batch = self.policy.observations.as_batch(observation)
        return values if is_batch else values.squeeze(0)

    @torch.no_grad()
    @float32_by_default
    def observe(self, entries: Entries, actions: np.ndarray, is_first: np.ndarray) -> list[State]:
        """Give the state (B, ...) at each of the rows (T, B, ...), whose ``actions`` led to their ``entries``."""
        model, device = self.policy.world_model, self.policy.device
        states = [model.rssm.initial(is_first.shape[1], device)]
        for row, (action, first) in enumerate(zip(actions, to_device(is_first, device), strict=True)):
            observation = self.units.observation_to_model({key: values[row] for key, values in entries.items()})
            noise = self._noise(model.rssm.latent, len(first))
            states.append(model.observe(states[-1], self.units.action_to_model(action), observation, first, noise))
        return states[1:]

    @torch.no_grad()
    @float32_by_default
    def act(self, state: State) -> Tensor:
        """Give the policy's action (B, A)."""
        behavior = self.policy.actor_critic
        noise = self._noise(behavior.distribution, len(state.recurrent))
        action = behavior.act(state.features, noise, self.legality(state))[0]
        return self.policy.best_known(action) if noise is None else action

    @float32_by_default
    def legality(self, state: State) -> Tensor | None:
        """Predict which actions are legal (B, M), if the agent knows of masks."""
        head = self.policy.mask_head
        return None if head is None else head.legality(state.features, self._noise(head, len(state.recurrent)))

    def masks(self, state: State) -> np.ndarray:
        """Give that as flags (B, M), of which each variable has at least one set."""
        classes = self.policy.actions.classes
        if (legality := self.legality(state)) is None:
            return np.ones((len(state.recurrent), classes.sum()), bool)
        best = np.maximum.reduceat(scores := legality.cpu().numpy(), classes.cumsum() - classes, axis=1)
        return scores >= np.minimum(best, 0).repeat(classes, 1)

    @torch.no_grad()
    @float32_by_default
    def step(self, state: State, action: Tensor) -> State:
        """Predict the next state."""
        model = self.policy.world_model
        return model.imagine_step(state, action, self._noise(model.rssm.latent, len(action)))

    @torch.no_grad()
    @float32_by_default
    def outcomes(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        """Predict the reward on arriving at a state, and the probability that it is not terminal, both (B,)."""
        settings = self._settings.world_model
        # Told that the discount is in it already, the world model gives the continue head's own output.
        undiscounted = replace(settings, discount_in_continue=True)
        reward, goes_on = self.policy.world_model.outcomes(state.features, undiscounted)
        if settings.discount_in_continue:
            goes_on = (goes_on / settings.gamma).clamp(max=1)
        return self.units.reward_to_env(reward, settings.reward_transform), goes_on.cpu().numpy()

    @torch.no_grad()
    @float32_by_default
    def values(self, state: State) -> np.ndarray:
        """Predict the discounted sum (B,) of the rewards that follow a state, given that it is not terminal."""
        model = self.policy.world_model
        value = self.policy.actor_critic.critic.predict(state.features) + self.policy.actor_critic.value_center
        if self._settings.behavior.value_convention != "future":  # the critic also counts the reward on arrival
            reward, discount = model.outcomes(state.features, self._settings.world_model)
            value = (value - model.preprocessor.as_earned(reward)) / discount.clamp(min=_SMALLEST_DISCOUNT)
        if (rewards := model.preprocessor.rewards) is not None:
            # The critic sums rewards less their centre, so the centre is owed once for each step to come.
            value = (0 if rewards.show_no_goal else rewards.divisor) * value.double()  # then it holds only novelty
            if rewards.center and not rewards.living_bonus:
                value += rewards.center * self._discounted_steps(state, int(rewards.terminal_step))
        return self.units.return_to_env(value)

    @torch.no_grad()
    @float32_by_default
    def decode(self, state: State) -> Entries:
        """Predict the observation (B, ...), or raise if there is no decoder. Classes are drawn if latents are."""
        prediction = self.policy.world_model.decode(state)
        if self._generator is not None:
            for name in self.policy.world_model.encoder.learned_groups:  # the Gumbel-max trick
                prediction[name] -= torch.empty_like(prediction[name]).exponential_(generator=self._generator).log()
        return self.units.observation_to_env(prediction)

    @property
    def has_decoder(self) -> bool:
        """Whether there are observations to predict."""
        return self.policy.architecture.representation == "decoder"

    def require_decoder(self) -> None:
        """Say now, if it is so, that there are no observations to predict."""
        self.decode(self.policy.empty_memory(1).state)

    def _discounted_steps(self, state: State, terminal_step: int) -> Tensor | float:
        """Count the steps to come, each discounted, where episodes terminate at ``terminal_step`` or, if 0, never."""
        if not terminal_step:
            return 1 / max(1 - self._settings.behavior.gamma, 1e-6)
        weight = torch.ones_like(state.recurrent[:, 0], dtype=torch.float64)
        steps = torch.zeros_like(weight)
        for _ in range(terminal_step):
            steps += weight
            state = self.step(state, self.act(state))
            weight = weight * self.policy.world_model.outcomes(state.features, self._settings.world_model)[1]
            if weight.max() < _NEGLIGIBLE_WEIGHT:
                break
        return steps

    def _noise(self, distribution: Any, count: int) -> Tensor | None:
        if self._generator is None:
            return None
        return distribution.noise((count,), self.policy.device, self._generator)

    def _observe_given(self, observations: Any, actions: Any) -> tuple[list[State], Given]:
        given = checked_observations("observations", observations, self.policy.observations, 2)
        *batch, length = given.leading or (1,)
        if actions is None and length > 1:
            raise DreamerError(
                f"{length} observations in a row need the {length - 1} actions between them. For a batch of single "
                "observations, give each a time axis: observations[:, None]."
            )
        name = f"actions, of which {length} observation(s) need {length - 1},"
        array = checked_actions(
            name, [] if actions is None else actions, self.policy.action_space, (*batch, length - 1)
        )

        def time_first(values: np.ndarray, steps: int, shape: Any) -> np.ndarray:
            return values.reshape(*(batch or (1,)), steps, *shape).swapaxes(0, 1)

        spaces = self.policy.observations.entries
        entries = {key: time_first(values, length, spaces[key].shape) for key, values in given.entries.items()}
        between = time_first(array, length - 1, self.policy.actions.space.shape)
        unused = np.zeros((1, *between.shape[1:]), between.dtype)  # no action leads to an episode's first row
        is_first = np.zeros((length, between.shape[1]), bool)
        is_first[0] = True
        return self.observe(entries, np.concatenate([unused, between]), is_first), given
