"""Elementwise arithmetic on sorted blocks of equal blockings and types."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..backend import LANES, DeviceArray, get_array_device, has_all, kernel, parallel_for, unsigned
from .blocks import Blocks
from .encoded import EncodedBlocks, split_into_batches, to_encoded
from .indexing import find_indices
from .kernels import ENTRIES_PER_THREAD

ENTRIES_PER_TEAM = 1 << 15


def apply_ufunc(name: str, dtype: Any, *arrays: DeviceArray) -> DeviceArray:
    """Apply the ufunc `name` to 1-D `arrays` on all cores, and return a new array of `dtype`."""
    device = get_array_device(arrays[0])
    ufunc, result = getattr(device.xp, name), device.allocate(len(arrays[0]), dtype)

    def apply_range(start: int, stop: int) -> None:
        ufunc(*(array[start:stop] for array in arrays), out=result[start:stop])

    # Each thread's range spans several huge pages, so that no two threads fault on the same one.
    parallel_for(len(result), apply_range, len(result) + 1 if device.is_gpu else 20 * ENTRIES_PER_THREAD)
    return result


def find_max_magnitude(reals: DeviceArray) -> float:
    """Return max |x| of a non-empty 1-D array. Unsigned floats sort like their bits, with NaN last."""
    device, integer = get_array_device(reals), np.dtype(f"i{reals.itemsize}")
    team_count = -(-len(reals) // ENTRIES_PER_TEAM)
    maxima = device.xp.empty(team_count * (_find_max_bits.lanes if device.is_gpu else 1), integer)
    _find_max_bits(device, team_count, reals.view(integer), np.iinfo(integer).max, maxima)
    return float(device.to_host(maxima.max()).view(reals.dtype))


@kernel(lanes=128, grain=4)
def _find_max_bits(team: int, lane: int, bits: DeviceArray, mask: int, maxima: DeviceArray) -> None:
    lane_max, start = 0, team * ENTRIES_PER_TEAM
    for i in range(lane, min(ENTRIES_PER_TEAM, len(bits) - start), LANES):
        lane_max = max(lane_max, bits[unsigned(start + i)] & mask)
    maxima[team * LANES + lane] = lane_max


def has_same_pattern(a: Blocks, b: Blocks) -> bool:
    if a.rows is b.rows and a.cols is b.cols:
        return True
    return len(a) == len(b) and bool(has_all((a.rows == b.rows) & (a.cols == b.cols)))


def add_scaled_blocks(alpha: complex, a: Blocks, beta: complex, b: Blocks) -> Blocks:
    """Return alpha a + beta b for packed blocks, on the union of their patterns."""
    xp = a.device.xp
    if has_same_pattern(a, b):
        total = a.with_data(a.device.budget.allocate_or_spill(len(a.data), a.data.dtype))
        a_offsets, b_offsets = a.offsets, b.offsets
    elif len(a) < len(b):
        return add_scaled_blocks(beta, b, alpha, a)
    elif has_all((indices := find_indices(a.keys, b.keys)) >= 0):
        total = a.with_data(a.device.budget.allocate_or_spill(len(a.data), a.data.dtype))
        a_offsets, b_offsets = a.offsets, xp.full(len(a), -1, np.int64)
        b_offsets[indices] = b.offsets
    else:
        keys = xp.sort(xp.concatenate([a.keys, b.keys[indices < 0]]), kind="stable")
        total = Blocks.allocate_for_keys(*a.blockings, keys, a.data.dtype)
        a_offsets, b_offsets = xp.full((2, len(keys)), -1, np.int64)
        a_offsets[xp.searchsorted(keys, a.keys)] = a.offsets
        b_offsets[xp.searchsorted(keys, b.keys)] = b.offsets
    offsets = xp.concatenate([total.offsets, xp.full(1, len(total.data), np.int64)])
    scalar_type = a.data.dtype.type
    terms = scalar_type(alpha), a_offsets, a.data, scalar_type(beta), b_offsets, b.data
    total.kernels.combine(a.device, len(total), offsets, total.data, *terms)
    return total


def iterate_sum_batches(alpha: float, a: Blocks, beta: float, b: Blocks) -> Iterator[Blocks]:
    """Like `add_scaled_blocks`, for real blocks that may be encoded. Yield consecutive packed batches."""
    xp, terms = a.device.xp, [(alpha, to_encoded(a), a.keys), (beta, to_encoded(b), b.keys)]
    a_keys, b_keys = terms[0][2], terms[1][2]
    keys = xp.sort(xp.concatenate([a_keys, b_keys[find_indices(a_keys, b_keys) < 0]]), kind="stable")
    rows, cols = xp.divmod(keys, max(a.col_blocking.count, 1))
    for span in split_into_batches(Blocks(*a.blockings, rows, cols, rows, rows, None)) or [slice(0)]:
        total = Blocks.allocate(*a.blockings, rows[span], cols[span], a.data.dtype)
        total.data.fill(0)
        for factor, blocks, term_keys in terms:
            blocks.add_to(total, factor, find_indices(term_keys, keys[span]))
        yield total
        del total


def intersect_blocks(a: Blocks, b: Blocks) -> tuple[Blocks, Blocks]:
    """Return views of `a` and `b` on the intersection of their patterns."""
    if has_same_pattern(a, b):
        return a, b
    indices = find_indices(b.keys, a.keys)
    return a.where(indices >= 0), b.take(indices[indices >= 0])


def compute_real_dots(a: Blocks, b: Blocks) -> DeviceArray:
    """Return the real part of the sum of conj(a) b for each pair of corresponding blocks."""
    parts = 2 if a.data.dtype.kind == "c" else 1
    dots = a.device.xp.empty(len(a))
    if isinstance(a, EncodedBlocks) or isinstance(b, EncodedBlocks):
        for span in split_into_batches(a):
            dots[span] = compute_real_dots(a.take(span).decode(), b.take(span).decode())
        return dots
    a.kernels.dots(
        a.device, len(a), a.sizes * parts, a.offsets * parts, a.reals, b.offsets * parts, b.reals, dots
    )
    return dots


def copy_onto_pattern(blocks: Blocks, rows: DeviceArray, cols: DeviceArray) -> Blocks:
    """Return packed copies of the blocks at (`rows`, `cols`), in that order. Absent ones are zeros."""
    indices = find_indices(blocks.keys, rows * blocks.col_blocking.count + cols)
    result = Blocks.allocate(*blocks.blockings, rows, cols, blocks.data.dtype)
    target_blocks = result.where(indices >= 0)
    if target_blocks is not result:
        result.data.fill(0)
    blocks.take(indices[indices >= 0]).copy_to(target_blocks)
    return result
