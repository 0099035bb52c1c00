"""Finding in replay whether an entry is a map, its codes, which of them mark single things, and the agent."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_dreamer.learning.survey.steps import Steps
from sb3_dreamer.maths.records import Observation
from sb3_dreamer.models.maps.legend import Legend
from sb3_dreamer.models.maps.markers import Markers
from sb3_dreamer.models.maps.rssm import MapRSSM
from sb3_dreamer.replay.buffer import SequenceReplayBuffer, Windows
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.runtime.distributed import Ranks
from sb3_dreamer.spaces.observations import VECTOR

_DRAWN_STEPS, _LATEST_STEPS = 384, 128
_ENOUGH_STEPS = 200  # from then on the verdict stands, unless the codes come to outnumber the planes
_LARGEST_CODE = 2**24  # float32 would merge larger ones
_LEAST_PRESENCE = 0.9  # the share of maps that the agent must be on
_WORTH_OF_MOVING = 0.1  # beside that of moving as the action says
_LEAST_WALKING, _LEAST_ALONG_AXIS = 0.9, 0.1  # shares of the agent's moves


class Sample(NamedTuple):
    """Some steps, as the codec's raw tensors."""

    observation: Observation  # (2, n, ...), before and after
    action: Tensor  # (n, A)


def survey_map(
    rssm: MapRSSM,
    replay: SequenceReplayBuffer,
    steps: Steps,
    normalization: Normalization,
    ranks: Ranks,
    changes_goals: bool,
) -> None:
    """Bring the legend, the single planes and the agent up to date with some steps from all ranks' replay."""
    legend = rssm.latent.legend
    if changes_goals and not legend.is_map:  # hindsight would move codes to where replay never has them
        legend.steps_seen.fill_(_ENOUGH_STEPS)
    if not legend.is_map and legend.steps_seen >= _ENOUGH_STEPS:
        return
    names = [legend.layout.source, *([VECTOR] if legend.markers else [])]
    shares = ranks.collect_in_update(_some_steps(replay, steps, normalization, names))
    *values, action = (
        torch.from_numpy(np.concatenate(each, 1)).to(replay.device) for each in zip(*shares, strict=True)
    )
    if action.shape[1]:
        follow_map(rssm, Sample(dict(zip(names, values, strict=True)), action[1]))


def follow_map(rssm: MapRSSM, sample: Sample) -> None:
    """Take in a sample. What is only guessed to have cells is a map only if something walks about on it."""
    legend = rssm.latent.legend
    if legend.steps_seen >= _ENOUGH_STEPS:
        _read(rssm, sample, seeks_agent=False)
        return
    legend.steps_seen.fill_(len(sample.action))
    for order in range(len(legend.layout.places)):
        legend.order.fill_(order)
        planes = _read_afresh(rssm, sample)
        if legend.markers is not None and rssm.view.has_no_agent:
            _draw_markers(legend.markers, sample.observation[VECTOR], planes)
            if not _walks(rssm, _read(rssm, sample)):  # they are two counts, say
                _read_afresh(rssm, sample)
        if legend.is_map and (not legend.layout.is_guess or _walks(rssm, planes)):
            return
    legend.is_map.zero_()


def _read_afresh(rssm: MapRSSM, sample: Sample) -> Tensor:
    legend = rssm.latent.legend
    for buffer, value in ((legend.is_map, 1), (legend.channel, 0), (rssm.rules.is_single, 1)):
        buffer.fill_(value)
    if legend.markers is not None:
        legend.markers.is_drawn.zero_()
    return _read(rssm, sample)


def _read(rssm: MapRSSM, sample: Sample, seeks_agent: bool = True) -> Tensor:
    """Add what a sample shows, and give its planes (2, n, planes, cells)."""
    _learn_codes(rssm.latent.legend, sample.observation)
    if (markers := rssm.latent.legend.markers) is not None:  # a position that is no cell would be lost
        rssm.latent.legend.is_map.mul_((markers(sample.observation[VECTOR]).sum(-1) == markers.is_drawn).all())
    planes = rssm.latent.legend.planes(sample.observation)
    is_single = rssm.rules.is_single.mul_(planes.sum(-1).amax((0, 1)) <= 1)
    if seeks_agent or (rssm.view.agent > is_single).any():  # another view would undo what has been learned
        rssm.view.agent.copy_(_likeliest_agent(planes * is_single.unsqueeze(-1), rssm.view.coordinates, sample.action))
    return planes


def _draw_markers(markers: Markers, vector: Tensor, planes: Tensor) -> None:
    """Draw the pairs that are always cells, in the order in which what lies under them varies least."""
    verdicts = []
    for column_first in (0, 1):
        markers.is_drawn.fill_(1)
        markers.column_first.fill_(column_first)
        is_drawn = (flags := markers(vector)).any(-1).flatten(0, 1).all(0)
        variation = (flags @ planes.mT).var((0, 1)).sum(-1) @ is_drawn.float()
        verdicts.append((-int(is_drawn.sum()), float(variation), column_first, is_drawn))
    *_, column_first, is_drawn = min(verdicts)
    markers.column_first.fill_(column_first)
    markers.is_drawn.copy_(is_drawn)


def _learn_codes(legend: Legend, observation: Observation) -> None:
    """Give each new code a free plane. If there are too few, this is no map."""
    pairs = zip(legend.channel.tolist(), legend.code.tolist(), strict=True)
    known = [(flags.index(1), code) for flags, code in pairs if any(flags)]
    channels = enumerate(legend.values(observation).unbind(-2))
    seen = {(channel, code) for channel, values in channels for code in values[values != 0].unique().tolist()}
    new = sorted(seen.difference(known))
    if len(known) + len(new) > legend.layout.planes or any(abs(code) >= _LARGEST_CODE for _, code in new):
        legend.is_map.zero_()
        return
    for plane, (channel, code) in enumerate(new, len(known)):
        legend.channel[plane, channel], legend.code[plane] = 1, code


def _likeliest_agent(planes: Tensor, coordinates: Tensor, action: Tensor) -> Tensor:
    """Flag the one of ``planes`` (2, n, planes, cells) whose moves the ``action`` (n, A) best explains, if any."""
    counts = planes.sum(-1)
    directions = ((planes[1] - planes[0]) @ coordinates * counts.prod(0).unsqueeze(-1)).sign().flatten(1)
    explained = action @ (action.pinverse(1e-4) @ (directions - directions.mean(0)))
    scores = (explained.square() + _WORTH_OF_MOVING * directions.abs()).mean(0).view(-1, 2).sum(-1)
    scores = scores * (counts[0].mean(0) >= _LEAST_PRESENCE)
    return (torch.arange(len(scores), device=scores.device) == scores.argmax()) & (scores > 0)


def _walks(rssm: MapRSSM, planes: Tensor) -> bool:
    """Tell whether the agent moves to neighbouring cells, and along both axes."""
    own = (planes * rssm.view.agent.unsqueeze(-1)).sum(-2)
    before, after = own[:, own.any(-1).all(0)].argmax(-1)
    width = rssm.latent.legend.layout.sides[1]
    moves = torch.stack([after // width - before // width, after % width - before % width], -1)[after != before].abs()
    steps = moves[moves.amax(-1) == 1]
    return len(steps) > _LEAST_WALKING * len(moves) and bool((steps.sum(0) > _LEAST_ALONG_AXIS * len(steps)).all())


def _some_steps(
    replay: SequenceReplayBuffer, steps: Steps, normalization: Normalization, names: list[str]
) -> list[np.ndarray]:
    """Give the tensors ``names`` and the action, (2, n, ...), before and after the latest steps and some others."""
    usable = np.flatnonzero(steps.row > replay.streams.oldest[steps.stream] + 1)  # a window follows a stored latent
    age = replay.streams.written[steps.stream[usable]] - steps.row[usable]
    drawn = replay.rng.choice(usable, min(len(usable), _DRAWN_STEPS), replace=False)
    chosen = np.union1d(drawn, usable[np.argsort(age, kind="stable")[:_LATEST_STEPS]])
    batch = replay.read(Windows(steps.stream[chosen], steps.row[chosen] + np.array([[-1], [0]])), normalization)
    return [each.cpu().numpy() for each in (*(batch.observation[name] for name in names), batch.action)]
