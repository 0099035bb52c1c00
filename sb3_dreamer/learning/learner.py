"""One update of the world model, the actor and the critic."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sb3_dreamer.config.settings import Settings
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.learning.components import components_of
from sb3_dreamer.learning.focus import chooser
from sb3_dreamer.learning.objective import Evaluation, Noise, Objective
from sb3_dreamer.learning.optimizers import Optimizers
from sb3_dreamer.learning.replaced_weights import WeightWatch
from sb3_dreamer.learning.survey.deadline import at_deadline, find_deadline, with_deadline
from sb3_dreamer.learning.survey.effort import judge_charges
from sb3_dreamer.learning.survey.formula.upkeep import Upkeep
from sb3_dreamer.learning.survey.maps import survey_map
from sb3_dreamer.learning.survey.statistics import refit
from sb3_dreamer.learning.survey.steps import latest_steps
from sb3_dreamer.maths.records import Batch, Metrics
from sb3_dreamer.models.deadline import Deadline
from sb3_dreamer.models.maps.rssm import MapRSSM
from sb3_dreamer.models.user_modules import in_training_mode
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.replay.buffer import SequenceReplayBuffer, Windows
from sb3_dreamer.replay.goals import Hindsight
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.runtime.distributed import Ranks
from sb3_dreamer.runtime.fast_path import FastPath
from sb3_dreamer.runtime.randomness import as_global_torch_generator
from sb3_dreamer.runtime.stopwatch import Stopwatch
from sb3_dreamer.spaces.transfer import to_device

SURVEY_INTERVAL = 20  # updates

_MOST_SKIPPED_IN_A_ROW = 50  # more than float16 needs to find its loss scale


class UpdateRequest(NamedTuple):
    """Updates to run, with all that they take from the agent's present state."""

    updates: int
    batch_size: int  # all ranks together
    rates: Mapping[str, float]  # of the world model, the actor and the critic
    explores: bool
    normalization: Normalization
    generator: torch.Generator
    hindsight: Hindsight | None = None
    has_acted: bool = True  # False if replay holds only what others did


class UpdateResult(NamedTuple):
    """What came of a request."""

    updates: int
    postponed: int  # requested, but cut short
    rows: int  # replayed
    log: dict[str, float]  # of the last update


class Learner:
    """Trains a policy from batches. Only its optimisers hold anything that needs saving."""

    def __init__(self, policy: DreamerPolicy, settings: Settings, stopwatch: Stopwatch, ranks: Ranks) -> None:
        self.policy, self.settings, self.stopwatch, self._ranks = policy, settings, stopwatch, ranks
        self.objective = self._new_objective()
        self.optimizers = Optimizers({name: trained.module for name, trained in self.objective.trains.items()})
        self.fast_path, self._weights = FastPath(policy, settings.run), WeightWatch(policy)
        self._reserve_average()

    def _reserve_average(self) -> None:
        self.optimizers.average.reserve(self.settings.optimizer.averaged_updates > 1)

    def _new_objective(self) -> Objective:
        return Objective(components_of(self.policy, self._ranks.pool), self._ranks.pool)

    def _follow_weights(self) -> None:
        """Train any layers that the user has swapped in or thawed."""
        if self._weights.has_changed():
            self.objective = self._new_objective()
            for name, trained in self.objective.trains.items():
                self.optimizers.groups[name].bind(trained.module)
            self._reserve_average()
            self.fast_path.forget_update()
            self._weights = WeightWatch(self.policy)

    def change_settings(self, settings: Settings) -> None:
        """Train with other settings from now on, keeping whatever was compiled or captured that still applies."""
        before, self.settings = self.settings, settings
        self._reserve_average()
        if (before.run.compile, before.run.precision) != (settings.run.compile, settings.run.precision):
            self.fast_path = FastPath(self.policy, settings.run)
        elif before._replace(run=settings.run) != settings:
            self.fast_path.forget_update()

    def update(self, batch: Batch, noise: Noise, is_long: bool = False) -> tuple[Tensor, Metrics]:
        """Take one step, and give the batch's new latents (T, B, ...) and the metrics.

        This is a function of tensors: shapes are fixed, nothing waits for the device, and nothing branches on data.
        """
        own_weights = self.optimizers.average.set_aside(
            self.settings.optimizer.averaged_updates, self.optimizers.applied
        )
        with own_weights, torch.enable_grad(), self.fast_path.tensor_cores():
            with self.fast_path.autocast(), in_training_mode(self.policy.user_modules):
                evaluation = self.evaluate(batch, noise, is_long)
            with self.stopwatch.phase("gradient_step"):
                scale_loss = self.fast_path.dtype == torch.float16
                norms = self.optimizers.minimize(
                    evaluation.total, self.settings.optimizer, scale_loss, self._ranks.average
                )
                self.objective.after_step(evaluation, self.settings)
        latents = self.policy.world_model.rssm.pack(evaluation.results["world_model"].states)
        return latents, {name: value.detach() for name, value in (evaluation.metrics | norms).items()}

    def evaluate(self, batch: Batch, noise: Noise, is_long: bool = False) -> Evaluation:
        """Compute the objective. Each loss reaches only the parameters that it should train."""
        return self.objective.evaluate(batch, noise, self._settings(is_long), self.stopwatch)

    def draw_noise(
        self, batch: Batch, generator: torch.Generator | None, explores: bool = False, is_long: bool = False
    ) -> Noise:
        """Draw all the randomness that an update on ``batch`` needs."""
        return self.objective.noise(batch, self._settings(is_long), generator, explores)

    def _settings(self, is_long: bool) -> Settings:
        """Give those of an update. ``is_long`` says that ``formula_horizon`` applies."""
        behavior = self.settings.behavior
        return self.settings._replace(behavior=behavior.lengthened() if is_long else behavior)

    def train(
        self, replay: SequenceReplayBuffer, request: UpdateRequest, should_stop: Callable[[], object]
    ) -> UpdateResult:
        """Run updates from replay, asking ``should_stop`` before each."""
        self._follow_weights()
        rates, earlier = request.rates, self.optimizers.updates
        self.optimizers.set_learning_rates({name: rates[each.rate] for name, each in self.objective.trains.items()})
        count, choose = request.batch_size // self._ranks.size, self._chooser(replay, request, earlier)
        model, unwritten, done = self.policy.world_model, None, 0
        deadline, is_long = model.known_deadline(), model.suits_long_dreams()
        while done < request.updates and not should_stop():
            # On a GPU, this batch is gathered and sent while the update before it is still running.
            with self.stopwatch.phase("sampling"):
                first_new = replay.first_new_rows()
                windows = choose(count)
                is_new = to_device(windows.rows >= first_new[windows.streams], replay.device)
                if (earlier + done) % SURVEY_INTERVAL == 0:
                    deadline, is_long = self._survey(replay, request), model.suits_long_dreams()
                    choose = self._chooser(replay, request, earlier + done)
                batch, windows = self._batch(replay, windows, request, deadline)
                batch = batch._replace(is_new=is_new)
                noise = self.draw_noise(batch, request.generator, request.explores, is_long)
            if unwritten is not None:
                self._write_back(replay, *unwritten)
            # The user's networks may draw from the global generator, as dropout does.
            seeded = as_global_torch_generator(replay.rng, replay.device) if self.policy.user_modules else nullcontext()
            with self.stopwatch.phase("update"), seeded:
                latents, metrics = self.fast_path.update(self.update, earlier + done, batch, noise, is_long)
            unwritten, done = (windows, latents), done + 1
        if unwritten is None:
            return UpdateResult(0, request.updates, 0, {})
        self._write_back(replay, *unwritten)
        log = self._read(metrics) | {f"{name}_learning_rate": rates[name] for name in ("actor", "critic")}
        log = {f"train/{name}": value for name, value in {**log, "learning_rate": rates["world_model"]}.items()}
        return UpdateResult(done, request.updates - done, done * request.batch_size * replay.batch_length, log)

    def _survey(self, replay: SequenceReplayBuffer, request: UpdateRequest) -> Deadline | None:
        """Bring what the model knows of the env as a whole up to date, and give the deadline if there is one."""
        model, changes_goals = self.policy.world_model, request.hindsight is not None
        has_map, preprocessor = isinstance(model.rssm, MapRSSM), model.preprocessor
        if not (has_map or model.deadline or preprocessor.rewards or preprocessor.sensors):
            return None
        steps = latest_steps(replay)
        if isinstance(model.rssm, MapRSSM):
            survey_map(model.rssm, replay, steps, request.normalization, self._ranks, changes_goals)
        if model.deadline is not None:
            find_deadline(model.deadline, preprocessor.rewards, replay, steps, self._ranks)
        if (deadline := model.known_deadline()) is not None:
            steps = with_deadline(deadline, replay, steps)
        transform = self.settings.world_model.reward_transform
        refit(preprocessor, replay, steps, request.normalization, transform, self._ranks, changes_goals)
        if (rewards := preprocessor.rewards) is not None:  # hindsight finds goals that the rewards do not show
            may_seek = self.settings.behavior.novelty_coef > 0 and request.has_acted and not changes_goals
            judge_charges(rewards, replay, steps, self._ranks, may_seek)
        if model.formula is not None and changes_goals:  # real steps may not show what a goal pays
            model.formula.forget()
        elif model.formula is not None:
            units = self.policy.actions.units
            Upkeep(model, model.formula, units, replay, request.normalization, transform, self._ranks).run(steps)
        return deadline

    def _batch(
        self, replay: SequenceReplayBuffer, windows: Windows, request: UpdateRequest, deadline: Deadline | None
    ) -> tuple[Batch, Windows]:
        """Read ``windows``. Also give those whose latents are to be written back."""
        if request.hindsight is None:
            batch, to_write = replay.read(windows, request.normalization), windows
        else:
            batch, to_write = request.hindsight.read(replay, windows, request.normalization)
        if deadline is not None:
            is_due = to_device(at_deadline(deadline, replay, *windows), replay.device)
            batch = batch._replace(is_terminal=batch.is_terminal | is_due)
        return batch, to_write

    def _chooser(self, replay: SequenceReplayBuffer, request: UpdateRequest, updates: int) -> Callable[[int], Windows]:
        speed_up = partial(self.fast_path.for_updates, "focus", updates_so_far=updates)
        return chooser(self.policy, self.settings, replay, request.normalization, bool(request.hindsight), speed_up)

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
