"""The pairs of boxes that interact through multipoles, and to which order, from bounds of the errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log as host_log
from math import pi
from typing import NamedTuple

import numpy as np

from blocksparse import exclusive_scan
from blocksparse.backend import (
    LANES,
    Device,
    DeviceArray,
    device_function,
    kernel,
    local_array,
    log,
    sqrt,
    team_shuffle,
    team_sum,
)
from lsdft.integrals.two_electron.multipoles import ORDER_COUNT, Interactions
from lsdft.integrals.two_electron.octree import Level, Octree
from lsdft.integrals.two_electron.pairs import INVERSE_EXPONENT, X, Y, Z
from lsdft.integrals.two_electron.potential import CHARGES, Neighbors

# The summary of a box has its absolute moments up to the first order that no expansion has, and its extents.
MOMENT_COUNT = ORDER_COUNT + 1
EXTENT_COUNT = 8
SUMMARY_SIZE = MOMENT_COUNT + EXTENT_COUNT
# Extent k splits sqrt(x y) <= (x / s + s y) / 2 between two boxes, with s = MIN_SCALE SCALE_RATIO^k.
MIN_SCALE, SCALE_RATIO = 0.25, 2**0.5
EMPTY_EXTENT = -1e30
MIN_INVERSE_EXPONENT = 0.1  # a wider Gaussian has a larger tail, so it bounds that of a point charge
TAIL_EXPONENT = 20.0  # the typical t in the prefactors of a tail exp(-t)
MAX_OPENING = 0.75  # the sum of two boxes' radii over their distance
REJECTED = -1


@dataclass(frozen=True)
class Magnitudes:
    """Gaussians sorted by leaf: rows of center, inverse exponent, and absolute charges summed by degree."""

    rows: DeviceArray
    leaf_offsets: DeviceArray


class _Boxes(NamedTuple):
    edge: float
    keys: DeviceArray
    centers: DeviceArray
    targets: DeviceArray  # summaries
    sources: DeviceArray


class _Candidates(NamedTuple):
    """Box t is paired with `sources[starts[t]:]`, which fill its range of the output."""

    starts: DeviceArray
    sources: DeviceArray


@device_function
def _reduce_maximum(value: float, lane: int) -> float:
    step = LANES // 2
    while step > 0:
        value = max(value, team_shuffle(value, lane ^ step))
        step //= 2
    return value


@kernel(lanes=32)
def _update_summary(
    team: int,
    lane: int,
    rows: DeviceArray,
    leaf_offsets: DeviceArray,
    shifts: DeviceArray,
    is_sum: bool,
    summaries: DeviceArray,
) -> None:
    """Include the Gaussians of one leaf in its summary about the point that is `-shifts[team]` from it."""
    totals, powers = local_array(SUMMARY_SIZE, np.float64), local_array(MOMENT_COUNT, np.float64)
    leaf, degree_count = team % (len(leaf_offsets) - 1), rows.shape[1] - CHARGES
    for k in range(SUMMARY_SIZE):
        totals[k] = 0.0 if k < MOMENT_COUNT else EMPTY_EXTENT
    for row in range(leaf_offsets[leaf] + lane, leaf_offsets[leaf + 1], LANES):
        x, y, z = (
            rows[row, X] + shifts[team, X],
            rows[row, Y] + shifts[team, Y],
            rows[row, Z] + shifts[team, Z],
        )
        radius = sqrt(x * x + y * y + z * z)
        for k in range(MOMENT_COUNT):
            powers[k] = powers[k - 1] * radius / k if k > 0 else 1.0
            moment = 0.0
            for n in range(min(k + 1, degree_count)):
                moment += rows[row, CHARGES + n] * powers[k - n]
            totals[k] = totals[k] + moment if is_sum else max(totals[k], moment)
        width = max(rows[row, INVERSE_EXPONENT], MIN_INVERSE_EXPONENT)
        # Each derivative multiplies a Gaussian tail by at most `growth`.
        amplitude, growth = 0.0, sqrt(4.0 * TAIL_EXPONENT / width)
        for n in range(degree_count):
            amplitude = amplitude * growth + rows[row, CHARGES + degree_count - 1 - n]
        logarithm, scale = log(amplitude / sqrt(sqrt(width)) + 1e-300), MIN_SCALE
        for k in range(MOMENT_COUNT, SUMMARY_SIZE):
            totals[k] = max(totals[k], radius + 0.5 * (width / scale + scale * logarithm))
            scale *= SCALE_RATIO
    for k in range(SUMMARY_SIZE):
        if is_sum and k < MOMENT_COUNT:
            total = summaries[team, k] + team_sum(totals[k])
        else:
            total = max(summaries[team, k], _reduce_maximum(totals[k], lane))
        if lane == 0:
            summaries[team, k] = total


@device_function
def _count_orders(boxes: _Boxes, target: int, source: int, tolerance: float, log_tolerance: float) -> int:
    """Return the orders that keep the truncation error of a pair under `tolerance`, or `REJECTED`."""
    r2 = 0.0
    for axis in range(3):
        x = boxes.centers[target, axis] - boxes.centers[source, axis]
        r2 += x * x
    distance = sqrt(r2)
    if sqrt(3.0) * boxes.edge > MAX_OPENING * distance:
        return int(REJECTED)
    is_separated, scale = False, MIN_SCALE
    for k in range(MOMENT_COUNT, SUMMARY_SIZE):
        if boxes.targets[target, k] + boxes.sources[source, k] - 0.5 * scale * log_tolerance < distance:
            is_separated = True
        scale *= SCALE_RATIO
    if not is_separated:
        return int(REJECTED)
    derivative, error = 1.0 / distance, 0.0  # n! / r^(n + 1) bounds the derivatives of order n of 1/r
    for n in range(1, MOMENT_COUNT):
        derivative *= n / distance
    order_count = 0
    for step in range(MOMENT_COUNT):
        order, moment = ORDER_COUNT - step, 0.0
        for k in range(order + 1):
            moment += boxes.targets[target, k] * boxes.sources[source, order - k]
        error += moment * derivative
        if step == 0:
            error /= 1.0 - sqrt(3.0) * boxes.edge / distance  # the geometric series of all higher orders
        if error > tolerance:
            order_count = order + 1 if step > 0 else REJECTED
            break
        derivative *= distance / max(order, 1)
    return int(order_count)


@kernel(lanes=32)
def _classify_pairs(
    team: int,
    lane: int,
    boxes: _Boxes,
    candidates: _Candidates,
    tolerance: float,
    log_tolerance: float,
    pairs: Interactions,
) -> None:
    for pair in range(pairs.offsets[team] + lane, pairs.offsets[team + 1], LANES):
        source = candidates.sources[candidates.starts[team] + pair - pairs.offsets[team]]
        pairs.sources[pair] = source
        pairs.order_counts[pair] = _count_orders(boxes, team, source, tolerance, log_tolerance)
        pairs.displacements[pair] = boxes.keys[team] - boxes.keys[source]


def summarize_boxes(
    device: Device, tree: Octree, groups: Sequence[Magnitudes], is_sum: bool
) -> list[DeviceArray]:
    """Return the summaries of each level. The moments are sums over a box's Gaussians, or else maxima."""
    xp, leaves = device.xp, tree.levels[0]
    empty = device.upload_constant([0.0] * MOMENT_COUNT + [EMPTY_EXTENT] * EXTENT_COUNT)
    shifts = xp.concatenate([leaves.centers - level.centers[level.leaf_boxes] for level in tree.levels])
    leaf_summaries, results = xp.tile(empty, (len(shifts), 1)), []
    for group in groups:
        _update_summary(device, len(shifts), group.rows, group.leaf_offsets, shifts, is_sum, leaf_summaries)
    for level, parts in zip(tree.levels, leaf_summaries.reshape(-1, len(leaves), SUMMARY_SIZE), strict=True):
        maxima, sums = xp.tile(empty, (len(level), 1)), xp.zeros((len(level), SUMMARY_SIZE))
        xp.maximum.at(maxima, level.leaf_boxes, parts)
        if is_sum:
            xp.add.at(sums, level.leaf_boxes, parts)
            maxima[:, :MOMENT_COUNT] = sums[:, :MOMENT_COUNT]
        results.append(maxima)
    return results


def _select_pairs(device: Device, pairs: Interactions, mask: DeviceArray) -> Interactions:
    indices = device.xp.flatnonzero(mask)
    return Interactions(device.xp.searchsorted(indices, pairs.offsets), *(x[indices] for x in pairs[1:]))


def _list_children(device: Device, level: Level, parent_pairs: Interactions) -> tuple[DeviceArray, ...]:
    """Return the offsets by parent, and the children of the sources of `parent_pairs`."""
    children = device.xp.full((len(parent_pairs.offsets) - 1, 8), -1, np.int32)
    children[level.parents, level.octants] = device.xp.arange(len(level), dtype=np.int32)
    sources = children[parent_pairs.sources].ravel()
    indices = device.xp.flatnonzero(sources >= 0)
    return device.xp.searchsorted(indices, 8 * parent_pairs.offsets), sources[indices]


def find_interactions(
    device: Device,
    tree: Octree,
    leaves: slice,
    summaries: tuple[Sequence[DeviceArray], Sequence[DeviceArray]],
    tolerance: float,
) -> tuple[list[Interactions], Neighbors]:
    """Return each level's multipole interactions, and the remaining pairs of leaves, for targets in `leaves`.

    `summaries` are those of the targets and of the sources. `tolerance` bounds the truncation error of a pair
    of boxes, and the error of treating any two of their Gaussians as points.
    """
    xp, far_pairs = device.xp, []
    log_tolerance = host_log(tolerance * TAIL_EXPONENT * (2 * pi) ** 0.5)
    root = xp.zeros(1, np.int32)
    near = Interactions(xp.arange(2), root, root, root)
    for level, targets, sources in reversed(list(zip(tree.levels, *summaries, strict=True))):
        parent_offsets, children = _list_children(device, level, near)
        local_boxes, counts = level.leaf_boxes[leaves], xp.zeros(len(level), np.int64)
        counts[local_boxes] = xp.diff(parent_offsets)[level.parents[local_boxes]]
        offsets = exclusive_scan(counts)
        pair_count = int(offsets[-1])
        pairs = Interactions(offsets, *(xp.empty(pair_count, x) for x in (np.int32, np.int32, np.int64)))
        boxes = _Boxes(level.edge, level.keys, level.centers, targets, sources)
        candidates = _Candidates(parent_offsets[level.parents], children)
        _classify_pairs(device, len(level), boxes, candidates, tolerance, log_tolerance, pairs)
        far_pairs.append(_select_pairs(device, pairs, pairs.order_counts > 0))
        near = _select_pairs(device, pairs, pairs.order_counts == REJECTED)
    return far_pairs[::-1], Neighbors(near.offsets, near.sources, tree.levels[0].centers.ravel())
