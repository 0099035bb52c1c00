"""Checking the model's formula against every new reward, and searching for another when it fails."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sb3_dreamer.learning.survey.formula.search import find_formula
from sb3_dreamer.learning.survey.formula.terms import NONE, Formula, Kind, Sample
from sb3_dreamer.learning.survey.steps import Steps, of_all, spread
from sb3_dreamer.models.plain.formula import RewardFormula, Standing
from sb3_dreamer.models.world_model import WorldModel
from sb3_dreamer.replay.buffer import SequenceReplayBuffer, Windows
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.runtime.distributed import Ranks

_FEWEST_ROWS, _ROWS_PER_VARIABLE = 300, 3
_SAMPLE, _WORST, _SPOT_CHECKS, _CHUNK = 704, 64, 64, 8192  # rows
_LARGE_REWARD = 3.0  # in the networks' units, as are the errors. Beyond it they count relative to the reward
_EXACT_ERROR, _CLOSE_ERROR = 0.03, 0.3  # the largest of an exact formula, and the usual one of a close formula
_OUTLIER = 5.0  # times the usual error
_GROWTH = {Standing.NONE: 2.0, Standing.CLOSE: 1.5, Standing.EXACT: 1.1}  # of replay, until the next search


@dataclass
class Upkeep:
    """One survey's work on the formula. Every rank takes the same decisions, from the rows of all."""

    model: WorldModel
    formula: RewardFormula
    action_units: np.ndarray  # (2, A), as the codec gives them
    replay: SequenceReplayBuffer
    normalization: Normalization
    transform: str
    ranks: Ranks

    @torch.no_grad()
    def run(self, steps: Steps) -> None:
        """Bring it up to date with this rank's latest ``steps``."""
        formula, streams = self.formula, self.replay.streams
        is_scored = (steps.row > streams.oldest[steps.stream]) & ~(steps.is_terminal & self.model.pays_endings_apart)
        steps = Steps(*(column[is_scored] for column in steps))
        written, rows = np.sum(self.ranks.collect_in_update((streams.written.sum(), len(steps.row))), 0).tolist()
        if written < formula.rows_checked:  # it is another replay
            formula.forget()
        added = written - formula.rows_checked.item()
        formula.rows_checked.fill_(written)
        if rows < max(_FEWEST_ROWS, _ROWS_PER_VARIABLE * formula.lines.shape[1]):
            formula.forget()
            return
        self._set_limits(steps)
        if formula.standing:
            is_new = streams.written[steps.stream] - steps.row <= added
            picked = np.union1d(np.flatnonzero(is_new), spread(len(is_new), _SPOT_CHECKS))
            formula.standing.clamp_(max=self._judged(self._errors(steps, picked)))
        rewards_vary = formula.limits[0] < formula.limits[1]
        if formula.standing < Standing.EXACT and written >= formula.next_search and rewards_vary:
            formula.lead.mul_(formula.standing > 0)  # only one that still held passes its record on
            formula.standing.fill_(standing := self._search(steps))
            formula.next_search.fill_(written * _GROWTH[standing])

    def _search(self, steps: Steps) -> Standing:
        """Fit a sample. If that is explained exactly but other rows are not, try again with the worst of them."""
        self.formula.take_units(self.model.preprocessor)
        picked, everything = spread(len(steps.row), _SAMPLE // self.ranks.size), np.arange(len(steps.row))
        for _ in range(2):
            sample = self._sample(steps, picked)
            if (found := self.ranks.collect_in_update(find_formula(sample))[0]).fragility(sample) > _CLOSE_ERROR:
                return Standing.NONE
            self._adopt(found)
            self.formula.is_distance.fill_(float(found.share_of_distances(sample) > 0.5))
            errors = self._errors(steps, picked)
            self.formula.usual_error.fill_(np.sqrt(np.mean(of_all(self.ranks, errors)[0] ** 2)))
            if (on_sample := self._judged(errors)) == Standing.NONE:
                return on_sample
            standing = self._judged(errors := self._errors(steps, everything))
            if on_sample != Standing.EXACT or standing == Standing.EXACT:
                break
            picked = np.union1d(picked, np.argsort(errors)[-_WORST:])
        return standing

    def _judged(self, errors: np.ndarray) -> Standing:
        """One outlier rules a formula out, since a rare prize or fine may be the whole task."""
        worst, usual = np.max(self.ranks.collect_in_update((errors.max(initial=0), self.formula.usual_error.item())), 0)
        if worst <= _EXACT_ERROR:
            return Standing.EXACT
        is_close = usual <= _CLOSE_ERROR and worst <= max(_CLOSE_ERROR, _OUTLIER * usual)
        return Standing.CLOSE if is_close else Standing.NONE

    def _set_limits(self, steps: Steps) -> None:
        """Let rewards pass those seen by as much as they span."""
        (ends,) = of_all(self.ranks, np.array([steps.reward.min(), steps.reward.max()] if len(steps.reward) else []))
        seen = torch.as_tensor(self.normalization.apply_to_reward(ends), device=self.replay.device)
        low, high = self.model.preprocessor.scale_reward(seen, self.transform).aminmax()
        self.formula.limits.copy_(torch.stack([2 * low - high, 2 * high - low]))

    def _read(self, steps: Steps, picked: np.ndarray) -> tuple[Tensor, Tensor]:
        """Give the variables (n, U) and the scaled rewards (n,) of some steps, as the model sees them."""
        model, rows = self.model, steps.row[picked]
        windows = Windows(steps.stream[picked], np.stack([rows - 1, rows]))
        batch = self.replay.as_batch(self.replay.read_rows(windows, with_latents=False), self.normalization)
        state = model.rssm.initial(len(rows), batch.reward.device)
        for row in range(2):
            observation = {name: each[row] for name, each in batch.observation.items()}
            state = model.observe(state, batch.action[row], observation, batch.is_first[row], None)
        return model.step_variables(state.features), model.preprocessor.scale_reward(batch.reward[1], self.transform)

    def _errors(self, steps: Steps, picked: np.ndarray) -> np.ndarray:
        found = [np.zeros(0)]
        for start in range(0, len(picked), _CHUNK):
            variables, reward = self._read(steps, picked[start : start + _CHUNK])
            errors = self.formula.errors(variables, self.model.preprocessor, reward)
            found.append((errors * _weight(reward)).cpu().numpy())
        return np.concatenate(found)

    def _sample(self, steps: Steps, picked: np.ndarray) -> Sample:
        variables, reward = self._read(steps, picked)
        own = self.formula.variables(variables, self.model.preprocessor), reward, _weight(reward)
        values, rewards, weight = of_all(self.ranks, *(each.double().cpu().numpy() for each in own))
        sensors: Any = self.model.preprocessor.sensors
        of_sensors = np.stack([each.cpu().numpy() for each in (sensors.divisor, sensors.center)])
        units, values = np.hstack([of_sensors, of_sensors, self.action_units]), np.pad(values, [(0, 0), (0, 1)])
        scale, center = np.hstack([units, np.repeat([[1], [0]], values.shape[1] - units.shape[1], 1)])
        return Sample(values, rewards, weight, scale, center, of_sensors.shape[1], self.action_units.shape[1])

    def _adopt(self, found: Formula) -> None:
        for name, values in _as_matrices(found, *self.formula.members.shape).items():
            self.formula.get_buffer(name).copy_(torch.as_tensor(values))


def _weight(reward: Tensor) -> Tensor:
    return (reward.abs() / _LARGE_REWARD).clamp(min=1).reciprocal()


def _as_matrices(found: Formula, most_lines: int, most_terms: int) -> dict[str, np.ndarray]:
    """Give the buffers of a ``RewardFormula``."""
    lines, members = np.zeros((most_lines + 1, len(found.linear))), np.zeros((most_lines, most_terms))
    of_squares, (knots, of_distances, of_steps), start = np.zeros(most_lines), np.zeros((3, most_terms)), 0
    for index, (term, weight) in enumerate(zip(found.terms, found.weights, strict=True)):
        own, start = np.arange(start, start + len(term.columns)), start + len(term.columns)
        np.add.at(lines, (own[:, None], term.columns), term.factors[:, :2])
        lines[own, NONE] = term.factors[:, 2]
        if term.kind == Kind.PRODUCT:  # 4 a b = (a + b)² - (a - b)²
            lines[own], of_squares[own] = [[1, 1], [1, -1]] @ lines[own], (weight / 4, -weight / 4)
        elif term.kind == Kind.SQUARE:
            of_squares[own] = weight
        else:
            members[own, index], knots[index] = 1, term.knot
            (of_steps if term.kind == Kind.STEP else of_distances)[index] = weight
    lines[-1] = found.linear
    of_terms = dict(members=members, knots=knots, of_squares=of_squares, of_distances=of_distances, of_steps=of_steps)
    return dict(lines=lines[:, :NONE], offsets=lines[:, NONE], **of_terms)
