"""Finding the sensors that span decades, and those with stray values: glitches, or a code such as -999 for no reading.

Standardised as they are, the first show only their largest values, and the second little but the strays. Each value
counts once however often it occurs, so a code is a stray even where it is most of the readings.
"""

import numpy as np
import torch

from sb3_dreamer.models.blocks.warp import Warp

_FEWEST_VALUES_FOR_DECADES, _FEWEST_ROWS_PER_HELD_VALUE = 10, 10
# A closeness or a probability also comes ever nearer to 0, but what matters is near its top. It spans more decades than
# any instrument, or half of its values are in the last few.
_LEAST_RATIO, _MOST_RATIO = 300.0, 1e8  # of a sensor's upper tenth to its lower
_LEAST_ABOVE_MEDIAN = 0.2  # of those decades
_FEWEST_VALUES_FOR_STRAYS = 5
# These are in units of the range that holds a sensor's middle eight tenths, which is about 2.6 standard deviations.
_MOAT, _FAR = 1.5, 4.0  # beyond that range
_MARGIN, _ROOM_FOR_STRAYS, _TOLERANCE = 0.4, 0.4, 0.2
_STRAYS_PER_MOAT = 3  # a long tail has as many values in the moat as beyond it


def find_decades(warp: Warp, values: np.ndarray, is_first_fit: bool) -> np.ndarray:
    """Choose the logarithmic sensors from rows (n, S), and flag those that were linear until now.

    After the first rows, any error that dies away would pass for one. So only a sensor that holds each value for long,
    as a target does, is judged again: the first rows show too few of its values.
    """
    distinct, counts = _distinct(np.where(values > 0, values, np.nan))
    low, high = _middle(distinct, counts)
    ratio, median = high / low, np.take_along_axis(distinct, counts[None] // 2, 0)[0]
    spans_decades = (values >= 0).all(0) & (counts >= _FEWEST_VALUES_FOR_DECADES)
    spans_decades &= (ratio > _LEAST_RATIO) & (ratio < _MOST_RATIO) & (high / median > ratio**_LEAST_ABOVE_MEDIAN)
    knee = warp.knee.cpu().numpy()
    is_new = spans_decades & (knee == 0) & (is_first_fit | (counts * _FEWEST_ROWS_PER_HELD_VALUE <= len(values)))
    warp.knee.copy_(torch.as_tensor(np.where(is_new, low, knee)))
    warp.forget_strays(torch.as_tensor(is_new, device=warp.knee.device))
    return is_new


def find_strays(warp: Warp, values: np.ndarray) -> np.ndarray:
    """Move the edges to suit rows (n, S) that are already ``by_decades``. Flag the sensors that gain one.

    Rare strays are not in every sample, so an edge is never taken away. It moves out past all values that are usual.
    """
    distinct, counts = _distinct(values)
    middle = _middle(distinct, counts)
    width = np.where(counts >= _FEWEST_VALUES_FOR_STRAYS, middle[1] - middle[0], np.nan)
    edges, slopes, gaps = (each.cpu().numpy().copy() for each in (warp.edges, warp.slopes, warp.gaps))
    had_edge = slopes < 1
    for side, sign in enumerate((-1, 1)):
        beyond = sign * (distinct - middle[side]) / width  # (n, S), NaN where there is no value or no width
        for sensor in np.flatnonzero((beyond > _FAR).any(0) | (had_edge[side] & (width > 0))):
            tail, unit = np.sort(beyond[beyond[:, sensor] >= 0, sensor]), width[sensor]
            reach = _usual_reach(tail)
            if reach < tail[-1]:
                slope = _ROOM_FOR_STRAYS / max(tail[-1] - reach, 1)
                if not 0.5 < slope / slopes[side, sensor] < 2:
                    slopes[side, sensor] = slope
                gaps[side, sensor] = unit * max((tail[tail > reach][0] - reach) / 2 - _MARGIN, 0)
            edge = middle[side, sensor] + sign * unit * (reach + _MARGIN)
            if not had_edge[side, sensor] or abs(edge - edges[side, sensor]) > _TOLERANCE * unit:
                edges[side, sensor] = edge
    has_edge = slopes < 1
    edges = np.where(has_edge, edges, np.where(has_edge[::-1], edges[::-1], 0))  # an unused one must not cross its twin
    warp.edges.copy_(torch.as_tensor(edges))
    warp.slopes.copy_(torch.as_tensor(slopes))
    warp.gaps.copy_(torch.as_tensor(gaps))
    warp.ceiling.copy_(torch.as_tensor(np.maximum(values.max(0) + 1, warp.ceiling.cpu().numpy())))
    return np.any(has_edge & ~had_edge, axis=0)


def _usual_reach(tail: np.ndarray) -> float:
    """Give the last value that is no stray, of those beyond a sensor's middle, which rise from 0."""
    if (tail > _FAR).sum() > _STRAYS_PER_MOAT * ((tail > _MOAT) & (tail <= _FAR)).sum():
        return tail[tail <= _MOAT][-1]
    before_gaps = tail[:-1][tail[1:] > _FAR * (tail[:-1] + 1)]
    return before_gaps[0] if len(before_gaps) else tail[-1]


def _distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each column's distinct values (n, S), in order and followed by NaN, and their numbers (S,)."""
    ordered = np.sort(values, 0)
    ordered[1:][ordered[1:] == ordered[:-1]] = np.nan
    return np.sort(ordered, 0), (~np.isnan(ordered)).sum(0)


def _middle(distinct: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Give the least and the greatest value (2, S) once a tenth, rounded up, is left out at each end."""
    left_out = np.minimum(-(-counts // 10), (counts - 1) // 2)
    return np.take_along_axis(distinct, np.stack([left_out, counts - 1 - left_out]), 0)
