"""Index arithmetic on either device."""

import numpy as np

from ..backend import LANES, AnyArray, DeviceArray, get_array_device, kernel


def exclusive_scan[A: AnyArray](counts: A) -> A:
    """Return 0 followed by the cumulative sums of `counts`: item i covers [result[i], result[i + 1])."""
    xp = get_array_device(counts).xp
    result = xp.zeros(len(counts) + 1, np.int64)
    if len(counts):
        xp.cumsum(counts, out=result[1:])
    return result


def expand_counts[A: AnyArray](counts: A, total: int | None = None) -> tuple[A, A]:
    """Return repeat(arange(len(counts)), counts), and each element's index within its repetition.

    Passing `total`, the sum of `counts`, avoids a GPU synchronisation.
    """
    device = get_array_device(counts)
    offsets = exclusive_scan(counts)
    items, sub_indices = device.xp.empty((2, int(offsets[-1]) if total is None else total), np.int64)
    _expand_item(device, len(counts), offsets, items, sub_indices)
    return items, sub_indices


def find_run_offsets[A: AnyArray](sorted_values: A) -> A:
    """Return the offset of each run of equal values, followed by the array's length."""
    xp = get_array_device(sorted_values).xp
    is_run_start = xp.ones(len(sorted_values) + 1, bool)
    is_run_start[1:-1] = sorted_values[1:] != sorted_values[:-1]
    return xp.flatnonzero(is_run_start)


def compute_indptr[A: AnyArray](sorted_values: A, count: int) -> A:
    """Return the offset in `sorted_values` of each of the values 0 to `count`."""
    xp = get_array_device(sorted_values).xp
    return xp.searchsorted(sorted_values, xp.arange(count + 1))


def find_indices[A: AnyArray](sorted_values: A, queries: A) -> A:
    """Return the index in `sorted_values` of each of `queries`, or -1 if it is absent."""
    xp = get_array_device(sorted_values).xp
    if not (len(sorted_values) and len(queries)):
        return xp.full(len(queries), -1, np.int64)
    indices = xp.minimum(xp.searchsorted(sorted_values, queries), len(sorted_values) - 1)
    return xp.where(sorted_values[indices] == queries, indices, -1)


def sort_unique[A: AnyArray](values: A) -> A:
    """Return the sorted unique values. Much faster than `numpy.unique`, which hashes."""
    sorted_values = get_array_device(values).xp.sort(values)
    return sorted_values[find_run_offsets(sorted_values)[:-1]]


def split_by_weight(offsets: np.ndarray, limit: float) -> list[tuple[int, int]]:
    """Split items with cumulative weights `offsets` into ranges of weight <= `limit`, or of one item."""
    ranges, first = [], 0
    while first < len(offsets) - 1:
        last = max(first + 1, int(np.searchsorted(offsets, offsets[first] + limit, side="right")) - 1)
        ranges.append((first, last))
        first = last
    return ranges


@kernel(lanes=4, grain=20000)
def _expand_item(
    item: int, lane: int, offsets: DeviceArray, items: DeviceArray, sub_indices: DeviceArray
) -> None:
    first = offsets[item]
    for sub_index in range(lane, offsets[item + 1] - first, LANES):
        items[first + sub_index] = item
        sub_indices[first + sub_index] = sub_index
