"""The product of small blocks on one CPU rank, row by row in a dense accumulator (Gustavson 1978).

Index arrays with an entry for each block product would cost more than its flops.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from ...backend import DeviceArray, Kernel, device_function, get_thread_count, kernel, popcount, unsigned
from ...operations.base import StoredMatrix
from ...operations.convert import make_general
from ...storage.packed_rows import (
    MAX_UNROLLED_SIZE,
    PackedRows,
    get_block_offset,
    get_unrolled_size,
    locate_block,
    set_block,
)
from ..cost_model import Costs
from ..options import MultiplyOptions
from ..panel_source import get_product_distribution
from .small import scale_filter_threshold

# Times on an EPYC core: of this method, and of the work on each block that `Costs` omits for the others.
CALL_SECONDS, PAIR_SECONDS, MIXED_PAIR_SECONDS, FLOP_SECONDS = 1e-4, 3e-9, 2e-8, 3e-10
DENSE_BLOCK_SECONDS, TILE_BLOCK_SECONDS = 5e-8, 5e-7
TILE_FILL = 0.4
MIN_PART_BLOCKS = 5000  # of A; less work does not amortise waking a thread


class Scratch(NamedTuple):
    """Arrays with a row for each team. `bits` is a three-level bitmap that sorts the columns of a row."""

    row_bounds: DeviceArray
    markers: DeviceArray
    columns: DeviceArray
    bits: DeviceArray
    sums: DeviceArray


def multiply_rows_if_fastest[M: StoredMatrix](a: M, b: M, options: MultiplyOptions, costs: Costs) -> M | None:
    """Return the product without its addend, or None if another method is faster or this one does not fit."""
    if (
        a.device.is_gpu
        or a.ranks.size > 1
        or max(x.max_size for x in (*a.blockings, *b.blockings)) > MAX_UNROLLED_SIZE
    ):
        return None
    pair_seconds = PAIR_SECONDS if get_unrolled_size(*a.blockings, b.blockings[1]) else MIXED_PAIR_SECONDS
    seconds = CALL_SECONDS + pair_seconds * costs.pair_count + FLOP_SECONDS * costs.flops
    block_count = 2 * (a.nblocks + b.nblocks)  # with those of the result
    if seconds > costs.estimate_dense_time() + DENSE_BLOCK_SECONDS * block_count:
        return None
    # A filter needs a sample of the norms, which takes a pass over the operands.
    if seconds > TILE_BLOCK_SECONDS * block_count and (
        seconds > TILE_BLOCK_SECONDS * block_count + costs.estimate_tiled_time(TILE_FILL, TILE_FILL)
    ):
        return None
    try:
        return multiply_rows(a, b, options.drop_addend())
    except MemoryError:  # the other methods work in batches
        return None


def multiply_rows[M: StoredMatrix](a: M, b: M, options: MultiplyOptions) -> M:
    """Return alpha A B without the blocks under `options.min_norm`. No block product is skipped."""
    left, symmetry = _pack_rows(a), options.symmetry
    right = left if b is a else _pack_rows(b)
    (rows, inner), cols, device = a.blockings, b.blockings[1], a.device
    count_blocks, compute_blocks = _make_kernels(get_unrolled_size(rows, inner, cols))
    team_count = max(1, min(get_thread_count(), len(left.indices) // MIN_PART_BLOCKS))
    row_bounds = left.indptr.searchsorted(np.arange(team_count + 1) * len(left.indices) // team_count)
    row_bounds[-1] = rows.count
    layouts = (
        (cols.count, np.int32),
        (cols.count, np.int32),
        (sum((cols.count >> shift) + 1 for shift in (6, 12, 18)), np.int64),
        (rows.max_size * cols.length, a.dtype),
    )
    scratch = Scratch(
        row_bounds, *(device.allocate(team_count * n, x, True).reshape(team_count, n) for n, x in layouts)
    )
    counts = np.zeros((team_count + 1, 4), np.int64)  # of blocks, entries, block products and terms
    count_blocks(device, team_count, left, right, bool(symmetry), scratch, counts[1:])
    starts = counts.cumsum(axis=0)
    block_count, entry_count, pair_count, term_count = starts[-1].tolist()
    c = PackedRows.allocate(rows, cols, block_count, entry_count, a.dtype)
    factors, stops = (options.alpha, *scale_filter_threshold(options.min_norm)), starts[:-1].copy()
    compute_blocks(device, team_count, left, right, bool(symmetry), scratch, *factors, c, stops)
    del scratch, left, right
    if (stops[:, :2] < starts[1:, :2]).any():
        c = _remove_gaps(c, starts, stops)
    c.indptr[0] = 0
    c.indptr.cumsum(out=c.indptr)
    flops = (8 if a.dtype.kind == "c" else 2) * term_count
    options.statistics.add_products(pair_count, flops)
    options.statistics.methods["direct"] += 1
    options.statistics.shapes[rows.dominant_size, cols.dominant_size, inner.dominant_size] += flops
    result = a.from_packed_rows(c, rows, cols, symmetry, get_product_distribution(a, b, bool(symmetry)))
    return result.with_blocks(symmetry.symmetrise_diagonal(result.local)) if symmetry else result


def _pack_rows(a: StoredMatrix) -> PackedRows:
    a = make_general(a) if a.symmetry else a
    rows = a.get_packed_rows() or a.with_blocks(a.local.decode()).get_packed_rows()
    assert rows is not None
    return rows


def _remove_gaps(c: PackedRows, starts: np.ndarray, stops: np.ndarray) -> PackedRows:
    """Join the ranges of blocks and entries that the teams have filled."""
    parts, length = [], 0
    for (first, start, *_), (last, stop, *_) in zip(starts[:-1].tolist(), stops.tolist(), strict=True):
        parts.append((c.indices[first:last], c.offsets[first:last] + (length - start), c.data[start:stop]))
        length += stop - start
    arrays: list[Any] = [np.concatenate(x) for x in zip(*parts, strict=True)]
    return PackedRows(*c[:3], *arrays)


@device_function
def _find_first_block(b: PackedRows, inner: int, is_upper: bool, row: int) -> int:
    """Return the first block in row `inner` of B that contributes to the computed part of `row`."""
    first = b.indptr[unsigned(inner)]
    if is_upper:
        while first < b.indptr[unsigned(inner + 1)] and b.indices[unsigned(first)] < row:
            first += 1
    return first


@device_function
def _find_lowest_bit(bits: int) -> int:
    return popcount((bits & -bits) - 1)


@device_function
def _take_word(team: int, scratch: Scratch, index: int) -> int:
    bits = scratch.bits[team, unsigned(index)]
    scratch.bits[team, unsigned(index)] = 0
    return bits


@device_function
def _sort_columns(team: int, scratch: Scratch, count: int) -> None:
    """Sort the team's first `count` columns through its bitmap, which is empty before and afterwards."""
    col_count = scratch.columns.shape[1]
    middle = (col_count >> 6) + 1  # the offsets of the bitmap's upper levels
    top = middle + (col_count >> 12) + 1
    for position in range(count):
        col = int(scratch.columns[team, unsigned(position)])
        scratch.bits[team, unsigned(col >> 6)] |= 1 << (col & 63)
        scratch.bits[team, unsigned(middle + (col >> 12))] |= 1 << (col >> 6 & 63)
        scratch.bits[team, unsigned(top + (col >> 18))] |= 1 << (col >> 12 & 63)
    length = 0
    for top_index in range((col_count >> 18) + 1):
        top_bits = _take_word(team, scratch, top + top_index)
        while top_bits != 0:
            middle_index = top_index * 64 + _find_lowest_bit(top_bits)
            middle_bits, top_bits = (
                _take_word(team, scratch, middle + middle_index),
                top_bits & (top_bits - 1),
            )
            while middle_bits != 0:
                index = middle_index * 64 + _find_lowest_bit(middle_bits)
                bits, middle_bits = _take_word(team, scratch, index), middle_bits & (middle_bits - 1)
                while bits != 0:
                    scratch.columns[team, unsigned(length)] = index * 64 + _find_lowest_bit(bits)
                    length, bits = length + 1, bits & (bits - 1)


@functools.cache
def _make_kernels(size: int) -> tuple[Kernel, Kernel]:
    @kernel(lanes=1)
    def count_blocks(
        team: int,
        lane: int,
        a: PackedRows,
        b: PackedRows,
        is_upper: bool,
        scratch: Scratch,
        counts: DeviceArray,
    ) -> None:
        block_count, entry_count, pair_count, term_count = 0, 0, 0, 0
        for row in range(scratch.row_bounds[team], scratch.row_bounds[team + 1]):
            _row_offset, height = locate_block(size, a.row_offsets, row)
            for left in range(a.indptr[row], a.indptr[row + 1]):
                inner = int(a.indices[unsigned(left)])
                _inner_offset, depth = locate_block(size, a.col_offsets, inner)
                first, last = _find_first_block(b, inner, is_upper, row), b.indptr[unsigned(inner + 1)]
                pair_count += last - first
                for right in range(first, last):
                    col = int(b.indices[unsigned(right)])
                    _col_offset, width = locate_block(size, b.col_offsets, col)
                    term_count += height * width * depth
                    if scratch.markers[team, unsigned(col)] != ~row:
                        scratch.markers[team, unsigned(col)] = ~row
                        block_count, entry_count = block_count + 1, entry_count + height * width
        counts[team, 0], counts[team, 1] = block_count, entry_count
        counts[team, 2], counts[team, 3] = pair_count, term_count

    @kernel(lanes=1)
    def compute_blocks(
        team: int,
        lane: int,
        a: PackedRows,
        b: PackedRows,
        is_upper: bool,
        scratch: Scratch,
        alpha: float,
        scale: float,
        min_squares: float,
        c: PackedRows,
        cursors: DeviceArray,
    ) -> None:
        """Write blocks from `cursors`, which are advanced. `c.indptr[1:]` receives the rows' lengths."""
        count, length = cursors[team, 0], cursors[team, 1]
        for row in range(scratch.row_bounds[team], scratch.row_bounds[team + 1]):
            _row_offset, height = locate_block(size, a.row_offsets, row)
            column_count, first_count = 0, count
            for left in range(a.indptr[row], a.indptr[row + 1]):
                inner = int(a.indices[unsigned(left)])
                _inner_offset, depth = locate_block(size, a.col_offsets, inner)
                a_start = get_block_offset(size, a.offsets, left, height * depth)
                first_entry = a.data[unsigned(a_start)]  # loaded once, although the stores may alias it
                for right in range(_find_first_block(b, inner, is_upper, row), b.indptr[unsigned(inner + 1)]):
                    col = int(b.indices[unsigned(right)])
                    if scratch.markers[team, unsigned(col)] != row + 1:
                        scratch.markers[team, unsigned(col)] = row + 1
                        scratch.columns[team, unsigned(column_count)] = col
                        column_count += 1
                    col_offset, width = locate_block(size, b.col_offsets, col)
                    b_start = get_block_offset(size, b.offsets, right, depth * width)
                    for i in range(height):
                        for j in range(width):
                            index = unsigned(height * col_offset + i * width + j)
                            total = scratch.sums[team, index]
                            for k in range(depth):
                                entry = (
                                    a.data[unsigned(a_start + i * depth + k)] if i + k > 0 else first_entry
                                )
                                total += entry * b.data[unsigned(b_start + k * width + j)]
                            scratch.sums[team, index] = total
            _sort_columns(team, scratch, column_count)
            for position in range(column_count):
                col = scratch.columns[team, unsigned(position)]
                col_offset, width = locate_block(size, b.col_offsets, col)
                start, squares = height * col_offset, 0.0
                for i in range(height * width):
                    magnitude = scale * abs(alpha * scratch.sums[team, unsigned(start + i)])
                    squares += magnitude * magnitude
                if not squares < min_squares:
                    set_block(size, c, count, col, length)
                    for i in range(height * width):
                        c.data[unsigned(length + i)] = alpha * scratch.sums[team, unsigned(start + i)]
                    count, length = count + 1, length + height * width
                for i in range(height * width):
                    scratch.sums[team, unsigned(start + i)] = 0.0
            c.indptr[row + 1] = count - first_count
        cursors[team, 0], cursors[team, 1] = count, length

    return count_blocks, compute_blocks
