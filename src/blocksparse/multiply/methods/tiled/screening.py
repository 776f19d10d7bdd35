"""Selects the tile products to compute, and their precision, on either device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....backend import (
    LANES,
    ON_GPU,
    DeviceArray,
    atomic_add,
    atomic_or,
    device_function,
    get_array_device,
    kernel,
    local_array,
    popcount,
    shared_array,
    sync,
    team_ballot,
    team_shuffle,
    team_sum,
    unsigned,
)
from ....storage.indexing import exclusive_scan, find_run_offsets, split_by_weight
from ....storage.kernels import find_sorted_index
from ....storage.symmetry import is_in_checkerboard
from .parameters import SIDE
from .tile_index import FIRST_COLUMN, TileNorms, TilePattern, count_lower_bits

NO_BAND = 1 << 40
FP64, LOW_PRECISION, SPLIT = range(3)  # the lists of a schedule
LEVEL_COUNT = 6  # the limit on a product's rounding error is up to 2^LEVEL_COUNT thresholds
LIMIT_COUNT = 2 * SIDE
MIN_EXACT_SQUARES = 1e-280  # a smaller sum of squares may have underflowed


class ScreeningParameters(NamedTuple):
    thresholds: DeviceArray  # for each row of tiles
    max_error: float  # of a tile of C; with 0, each product's rounding error stays under the threshold
    min_norm: float  # a tile of C whose products cannot add up to this is not computed
    roundings: DeviceArray  # of each low-precision list: the relative error and both floors; see `Rounding`
    band: int  # 0 for a general result; else see `is_supertile_computed`
    keep_pattern: bool  # compute only the tiles of the addend
    patch: int
    col_count: int  # of supertiles
    # The supertiles of the addend, whose tiles are computed regardless of `min_norm`.
    addend_indptr: DeviceArray
    addend_cols: DeviceArray
    addend_masks: DeviceArray


class Schedule(NamedTuple):
    """The work for some supertiles of C. Bit SIDE i + j of a mask represents tile (i, j).

    An *outer product* multiplies tile column k of A's supertile `left` with tile row k of B's supertile
    `right`. It is two numbers: the mask of its tile products, and (SIDE left + k) << 32 | right. Supertile s
    sums the first `lengths[s, f]` of `lists[f, list_offsets[s] :]`, for f in FP64, LOW_PRECISION and SPLIT.
    In a split product each entry is taken as two low-precision numbers.
    """

    lists: DeviceArray
    list_offsets: DeviceArray
    lengths: DeviceArray
    rows: DeviceArray
    cols: DeviceArray
    masks: DeviceArray  # the tiles to compute
    fp64_masks: DeviceArray  # those that have float64 products
    addend_masks: DeviceArray  # the tiles to which blocks of C will be added
    tile_counts: DeviceArray

    def select_supertiles(self, index: DeviceArray | slice) -> Schedule:
        return Schedule(self.lists, *(array[index] for array in self[1:]))

    def mark_tiles(self, left_masks: DeviceArray, right_masks: DeviceArray | None = None) -> None:
        """Set the bits of the tiles in use. Each array has the float64 masks, then the low-precision ones."""
        device, has_right = get_array_device(self.rows), right_masks is not None
        _mark_tiles(
            device, len(self.rows), self, left_masks, right_masks if has_right else left_masks, has_right
        )


class Totals(NamedTuple):
    """The counts of a schedule's output tiles and products."""

    tiles: int
    fp64: int
    low_precision: int


type ScheduleBuilder = Callable[[], tuple[Schedule, Totals]]


def screen_products(
    a: TilePattern, b: TilePattern, parameters: ScreeningParameters, pair_limit: int
) -> list[ScheduleBuilder]:
    """Split `a` times `b` into row batches of about `pair_limit` significant pairs of supertiles."""
    device = get_array_device(a.indptr)
    xp, left, right = device.xp, a.tile_norms, b.tile_norms
    counts, no_pairs = xp.empty(len(left.rows), np.int64), xp.empty((2, 0), np.int64)
    _list_pairs(device, len(counts), 0, 0, left, b.indptr, right, parameters, counts, no_pairs)
    pair_offsets = exclusive_scan(counts)
    # A batch has complete row patches, and is limited so that a sort key and a pair index fit 63 bits.
    patch, row_count = parameters.patch, len(a.indptr) - 1
    rows = np.append(np.arange(0, row_count, patch), row_count)
    a_offsets, pair_totals = device.to_host(a.indptr)[rows], device.to_host(pair_offsets[a.indptr])[rows]
    row_weight = pair_limit * patch * (parameters.col_count + patch) / 2.0**35

    def build_schedule(first: int, last: int) -> tuple[Schedule, Totals]:
        start, stop = a_offsets[[first, last]].tolist()
        pairs = xp.empty((2, int(pair_totals[last] - pair_totals[first])), np.int64)
        operands = left, b.indptr, right, parameters
        _list_pairs(device, stop - start, start, first * patch, *operands, pair_offsets, pairs)
        return _build_schedule(a, b, parameters, pairs)

    spans = split_by_weight(pair_totals + row_weight * np.arange(len(rows)), pair_limit)
    return [functools.partial(build_schedule, x, y) for x, y in spans if pair_totals[y] > pair_totals[x]]


def _build_schedule(
    a: TilePattern, b: TilePattern, parameters: ScreeningParameters, pairs: DeviceArray
) -> tuple[Schedule, Totals]:
    device = get_array_device(pairs)
    xp, (keys, factors) = device.xp, pairs
    keys.sort()
    pair_offsets = find_run_offsets(keys >> len(keys).bit_length())
    factors = factors[keys & (1 << len(keys).bit_length()) - 1]
    count, totals = len(pair_offsets) - 1, xp.zeros(3, np.int64)
    list_count = 1 + len(parameters.roundings)
    lists = device.allocate(list_count * SIDE * len(keys) * 2, np.int64).reshape(list_count, -1, 2)
    list_offsets, *columns = xp.empty((7, count), np.int64)
    schedule = Schedule(lists, list_offsets, xp.empty((count, 3), np.int64), *columns)
    operands = a.tile_norms, a.row_tile_counts, b.tile_norms
    _schedule_supertile(device, count, pair_offsets, factors, *operands, parameters, schedule, totals)
    return schedule, Totals(*totals.tolist())


_is_in_checkerboard = device_function(is_in_checkerboard)


@device_function
def is_supertile_computed(row: int, col: int, band: int) -> bool:
    """Select the upper triangle of a symmetric result within a band, and a checkerboard between bands."""
    is_computed = band == 0 or row <= col
    if band > 0 and band < NO_BAND and row // band != col // band:
        is_computed = _is_in_checkerboard(row // band, col // band)
    return is_computed


@kernel(lanes=32, grain=50)
def _list_pairs(
    team: int,
    lane: int,
    first_left: int,
    first_row: int,
    a: TileNorms,
    b_indptr: DeviceArray,
    b: TileNorms,
    parameters: ScreeningParameters,
    offsets: DeviceArray,
    pairs: DeviceArray,
) -> None:
    """List the pairs of one supertile of A that may have significant products: a sort key, and both indices.

    If `pairs` is empty, only write their count to `offsets`.
    """
    left, patch = first_left + team, parameters.patch
    row, inner, count = a.rows[left], a.cols[left], 0
    threshold, col_maxima = parameters.thresholds[SIDE * row], local_array(SIDE, np.float64)
    for k in range(SIDE):
        threshold = min(threshold, parameters.thresholds[SIDE * row + k])
        col_maxima[k] = a.maxima[left, SIDE + k]
    shift = 0
    while pairs.shape[1] >> shift != 0:
        shift += 1
    for start in range(b_indptr[inner], b_indptr[inner + 1], LANES):
        right, is_significant = min(start + lane, b_indptr[inner + 1] - 1), False
        col = b.cols[right]
        limit = 0.0 if row == col else threshold
        if a.max_norms[left] * b.max_norms[right] >= limit and is_supertile_computed(
            row, col, parameters.band
        ):
            for k in range(SIDE):
                is_significant = is_significant | (col_maxima[k] * b.maxima[right, k] >= limit)
        lanes = team_ballot(is_significant and right == start + lane)
        if shift > 0 and (lanes >> lane) & 1 == 1:
            pair = offsets[left] - offsets[first_left] + count + count_lower_bits(lanes, lane)
            patch_index = (row - first_row) // patch * (parameters.col_count // patch + 1) + col // patch
            pairs[0, pair] = ((patch_index * patch + row % patch) * patch + col % patch) << shift | pair
            pairs[1, pair] = left << 32 | right
        count += popcount(lanes)
    if shift == 0 and lane == 0:
        offsets[left] = count


@device_function
def _find_addend_mask(parameters: ScreeningParameters, row: int, col: int) -> int:
    indptr = parameters.addend_indptr
    index = find_sorted_index(parameters.addend_cols, indptr[row], indptr[row + 1], col)
    return parameters.addend_masks[index] if index >= 0 else 0


@device_function
def _bound_rounding_error(roundings: DeviceArray, index: int, a_norm: float, b_norm: float) -> float:
    """Return the error bound of a tile product in the list `index`."""
    row = index - LOW_PRECISION
    return roundings[row, 0] * (a_norm + roundings[row, 1]) * (b_norm + roundings[row, 2])


@device_function
def _sum_over_pairs(value: float, lane: int) -> float:
    """Return the sum over the lanes that have the same row of tiles, and different pairs."""
    if ON_GPU:
        value += team_shuffle(value, lane ^ 8)
        value += team_shuffle(value, lane ^ 16)
    return value


@device_function
def _screen_tile_row(
    lane: int,
    factors: DeviceArray,
    first: int,
    last: int,
    a: TileNorms,
    b: TileNorms,
    roundings: DeviceArray,
    i: int,
    threshold: float,
    diagonal_col: int,
    spare_error: float,
    bounds: DeviceArray,
) -> float:
    """Write to `bounds` the sum of the significant products' norms for each tile in row `i` of a supertile.

    Return the row's limit on the rounding error of one product. An error of `threshold` for each tile of A
    leaves `spare_error`. The limit is raised as far as the bounds of the errors in these pairs allow.
    """
    level_errors, skipped = local_array(LEVEL_COUNT, np.float64), local_array(SIDE, np.float64)
    for level in range(LEVEL_COUNT):
        level_errors[level] = 0.0
    for j in range(SIDE):
        bounds[j], skipped[j] = 0.0, 0.0
    unused_error = 0.0
    for pair in range(first + (lane >> 3), last, max(LANES >> 3, 1)):
        left, right = unsigned(factors[pair] >> 32), unsigned(factors[pair] & 0xFFFFFFFF)
        for k in range(SIDE):
            a_norm, b_norm = a.norms[left, unsigned(SIDE * i + k)], b.maxima[right, k]
            error = a_norm * b_norm
            if error >= threshold or (diagonal_col >= 0 and error >= 0.0):
                for j in range(SIDE):
                    term = a_norm * b.norms[right, SIDE * k + j]
                    if term >= threshold:
                        bounds[j] += term
                    if term < threshold:
                        skipped[j] += term
                if len(roundings) > 0:
                    error = _bound_rounding_error(roundings, LOW_PRECISION, a_norm, b_norm)
                if error > threshold:
                    for level in range(LEVEL_COUNT):
                        level_errors[level] += min(error, threshold * (2 << level))
                    error = 0.0
            if a_norm > 0.0:
                unused_error += threshold - error if error > 0.0 else threshold
    error_limit, max_skipped = threshold, 0.0
    spare_error += _sum_over_pairs(unused_error, lane)
    for j in range(SIDE):
        bounds[j], skipped[j] = _sum_over_pairs(bounds[j], lane), _sum_over_pairs(skipped[j], lane)
        bounds[j] += skipped[j] if j == diagonal_col else 0.0
        max_skipped = max(max_skipped, skipped[j])
    for level in range(LEVEL_COUNT):
        if max_skipped + _sum_over_pairs(level_errors[level], lane) <= spare_error:
            error_limit = threshold * (2 << level)
    return error_limit


@device_function
def _classify_products(
    a: TileNorms,
    left: int,
    b: TileNorms,
    right: int,
    k: int,
    roundings: DeviceArray,
    limits: DeviceArray,
    is_diagonal: bool,
) -> tuple[int, int, int]:
    """Return the masks of an outer product in the lists FP64, LOW_PRECISION and SPLIT."""
    b_norms, b_max_norm = local_array(SIDE, np.float64), b.maxima[right, k]
    for j in range(SIDE):
        b_norms[j] = b.norms[right, SIDE * k + j]
    significant, low_precision, split = 0, 0, 0
    for i in range(SIDE):
        a_norm, threshold, error_limit = a.norms[left, SIDE * i + k], limits[i], limits[SIDE + i]
        # On the diagonal nothing is skipped: there the small products have one sign, and add up in traces.
        if is_diagonal:
            significant |= int(a_norm * b.norms[right, SIDE * k + i] >= 0.0) << (SIDE + 1) * i
        elif not a_norm * b_max_norm >= threshold:
            continue
        row_bits = 0
        for j in range(SIDE):
            row_bits |= int(a_norm * b_norms[j] >= threshold) << j
        significant |= row_bits << SIDE * i
        if len(roundings) == 0:
            continue
        low_bits, split_bits = 255, 0
        if not _bound_rounding_error(roundings, LOW_PRECISION, a_norm, b_max_norm) < error_limit:
            low_bits = 0
            for j in range(SIDE):
                error = _bound_rounding_error(roundings, LOW_PRECISION, a_norm, b_norms[j])
                low_bits |= int(error < error_limit) << j
            if len(roundings) > 1:
                for j in range(SIDE):
                    error = _bound_rounding_error(roundings, SPLIT, a_norm, b_norms[j])
                    split_bits |= int(error < error_limit) << j
        low_precision, split = low_precision | low_bits << SIDE * i, split | split_bits << SIDE * i
    return (
        significant & ~(low_precision | split),
        significant & low_precision,
        significant & split & ~low_precision,
    )


@device_function
def _append_outer_product(
    lists: DeviceArray, index: int, end: int, lane: int, mask: int, factors: int
) -> int:
    """Append to the list `index` from each lane whose `mask` is not empty, and return the list's new end."""
    lanes = team_ballot(mask != 0)
    if mask != 0:
        offset = end + count_lower_bits(lanes, lane)
        lists[index, offset, 0], lists[index, offset, 1] = mask, factors
    return end + popcount(lanes)


@kernel(lanes=32, grain=10, fastmath=False)
def _schedule_supertile(
    supertile: int,
    lane: int,
    pair_offsets: DeviceArray,
    factors: DeviceArray,
    a: TileNorms,
    a_tile_counts: DeviceArray,
    b: TileNorms,
    parameters: ScreeningParameters,
    schedule: Schedule,
    totals: DeviceArray,
) -> None:
    """Keep the tiles of C that have products and may reach `min_norm` or have an addend, and list them."""
    first, last = pair_offsets[supertile], pair_offsets[supertile + 1]
    row, col = a.rows[factors[first] >> 32], b.cols[factors[first] & 0xFFFFFFFF]
    addend_mask, roundings = _find_addend_mask(parameters, row, col), parameters.roundings
    bounds, lane_masks = local_array(SIDE, np.float64), shared_array(32, np.int64)
    limits = shared_array(LIMIT_COUNT, np.float64)  # each row's threshold, and then its rounding limit
    for i in range(lane & 7, SIDE, LANES):
        threshold, diagonal_col = parameters.thresholds[SIDE * row + i], i if row == col else -1
        spare_error = parameters.max_error - a_tile_counts[SIDE * row + i] * threshold
        error_limit = _screen_tile_row(
            lane, factors, first, last, a, b, roundings, i, threshold, diagonal_col, spare_error, bounds
        )
        limits[i], limits[SIDE + i] = threshold, error_limit if row != col else threshold
        bits = 0
        for j in range(SIDE):
            has_addend = (addend_mask >> SIDE * i + j) & 1 == 1
            is_needed = has_addend or (bounds[j] >= parameters.min_norm and not parameters.keep_pattern)
            bits |= int(is_needed and bounds[j] > 0.0 and (parameters.band == 0 or j >= diagonal_col)) << j
        lane_masks[i] = bits << SIDE * i
    sync()
    mask, min_threshold = 0, limits[0]
    for i in range(SIDE):
        mask, min_threshold = mask | lane_masks[i], min(min_threshold, limits[i])
    sync()

    start, fp64_mask, fp64_count, low_precision_count = SIDE * first, 0, 0, 0
    fp64_end, low_precision_end, split_end = start, start, start
    for batch in range(start, SIDE * last if mask != 0 else start, LANES):
        pair, k = min((batch + lane) >> 3, last - 1), (batch + lane) & 7
        left, right = factors[pair] >> 32, factors[pair] & 0xFFFFFFFF
        fp64, low, split, indices = 0, 0, 0, (SIDE * left + k) << 32 | right
        limit = 0.0 if row == col else min_threshold
        if batch + lane < SIDE * last and a.maxima[left, SIDE + k] * b.maxima[right, k] >= limit:
            fp64, low, split = _classify_products(a, left, b, right, k, roundings, limits, row == col)
        fp64, low, split = fp64 & mask, low & mask, split & mask
        fp64_end = _append_outer_product(schedule.lists, FP64, fp64_end, lane, fp64, indices)
        low_precision_end = _append_outer_product(
            schedule.lists, LOW_PRECISION, low_precision_end, lane, low, indices
        )
        split_end = _append_outer_product(schedule.lists, SPLIT, split_end, lane, split, indices)
        fp64_mask |= fp64
        fp64_count += popcount(fp64)
        low_precision_count += popcount(low | split)
    lane_masks[lane] = fp64_mask
    fp64_count, low_precision_count = int(team_sum(fp64_count)), int(team_sum(low_precision_count))
    sync()
    if lane == 0:
        for i in range(LANES):
            fp64_mask |= lane_masks[i]
        schedule.list_offsets[supertile], schedule.lengths[supertile, FP64] = start, fp64_end - start
        schedule.lengths[supertile, LOW_PRECISION] = low_precision_end - start
        schedule.lengths[supertile, SPLIT] = split_end - start
        schedule.rows[supertile], schedule.cols[supertile] = row, col
        schedule.masks[supertile], schedule.fp64_masks[supertile] = mask, fp64_mask
        schedule.addend_masks[supertile], schedule.tile_counts[supertile] = addend_mask, popcount(mask)
        atomic_add(totals, 0, popcount(mask))
        atomic_add(totals, 1, fp64_count)
        atomic_add(totals, 2, low_precision_count)


@device_function
def _set_bits(masks: DeviceArray, offset: int, supertile: int, bits: int) -> None:
    if bits & ~masks[offset + supertile] != 0:
        atomic_or(masks, offset + supertile, bits)


@kernel(lanes=32, grain=50)
def _mark_tiles(
    supertile: int, lane: int, schedule: Schedule, a_masks: DeviceArray, b_masks: DeviceArray, has_b: bool
) -> None:
    first = schedule.list_offsets[supertile]
    for index in range(len(schedule.lists)):
        half = min(index, LOW_PRECISION)
        for offset in range(first + lane, first + schedule.lengths[supertile, index], LANES):
            products, indices = schedule.lists[index, offset, 0], schedule.lists[index, offset, 1]
            k, rows, cols = indices >> 32 & 7, products | products >> 4, products | products >> 32
            rows, cols = rows | rows >> 2, cols | cols >> 16
            _set_bits(
                a_masks, half * len(a_masks) >> 1, indices >> 35, ((rows | rows >> 1) & FIRST_COLUMN) << k
            )
            if has_b:
                bits = ((cols | cols >> 8) & 255) << SIDE * k
                _set_bits(b_masks, half * len(b_masks) >> 1, indices & 0xFFFFFFFF, bits)
