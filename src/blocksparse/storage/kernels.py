"""Kernels with one team per block. A negative stride marks a block that is stored transposed."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from ..backend import (
    LANES,
    ON_GPU,
    DeviceArray,
    Kernel,
    device_function,
    kernel,
    popcount,
    sqrt,
    team_sum,
    unsigned,
)

ENTRIES_PER_THREAD = 50_000  # less work does not amortise waking a CPU thread


class BlockKernels(NamedTuple):
    copy: Kernel
    norms: Kernel
    combine: Kernel
    dots: Kernel


def get_block_kernels(entry_count: float) -> BlockKernels:
    """Return the kernels whose team size suits blocks of `entry_count` entries."""
    lanes, typical_size = (8, 25) if entry_count < 100 else (32, 500) if entry_count < 4000 else (256, 10_000)
    return _make_kernels(lanes, ENTRIES_PER_THREAD // typical_size)


@functools.cache
def _make_kernels(lanes: int, grain: int) -> BlockKernels:
    bodies = _copy_block_to_target, _compute_norm, _add_scaled_block, _compute_dot
    return BlockKernels(*(kernel(lanes, grain)(body) for body in bodies))


@device_function
def find_sorted_index(values: DeviceArray, low: int, high: int, query: int) -> int:
    """Return the index of `query` in the sorted `values[low:high]`, or -1."""
    index = -1
    while low < high:
        middle = (low + high) >> 1
        index = middle if values[middle] == query else index
        if values[middle] <= query:
            low = middle + 1
        else:
            high = middle
    return index


@device_function
def get_lane_grid(lane: int, height: int) -> tuple[int, int, int, int]:
    """Return a lane's first row, row step, first column and column step in a block of `height` rows."""
    first_row, row_step, first_col, col_step = 0, 1, lane, LANES
    if LANES > 8 and height > 1:
        first_row, row_step, first_col, col_step = lane >> 3, LANES >> 3, lane & 7, 8
    return first_row, row_step, first_col, col_step


@device_function
def _store_entry(target: DeviceArray, index: int, entry: Any) -> float:
    target[unsigned(index)] = entry
    return 0.0


def make_block_copier(store: Any) -> Any:
    """Return a device function that calls `store(target, index, entry)` per entry, and sums its results."""

    @device_function
    def copy_block(
        lane: int,
        lanes: int,
        height: int,
        width: int,
        data: DeviceArray,
        start: int,
        stride: int,
        target: DeviceArray,
        target_start: int,
        target_stride: int,
        scale: Any,
    ) -> float:
        """Copy a block, times `scale`, to an untransposed `target`. `lanes` is a power of two."""
        row_stride, col_stride, total = max(stride, 1), max(-stride, 1), 0.0
        if stride == width and target_stride == width:
            height, width = 1, height * width
        if ON_GPU:
            if height == 1:
                height, width, row_stride, target_stride = width, 1, col_stride, 1
            # Each lane moves down a column, with four loads in flight to hide the memory latency.
            shift = popcount(lanes - 1)
            while (1 << shift) >= 2 * width:
                shift -= 1
            row_step, col = lanes >> shift, lane & (1 << shift) - 1
            step, target_step = row_step * row_stride, row_step * target_stride
            while col < width:
                source = start + (lane >> shift) * row_stride + col * col_stride
                index, rows_left = (
                    target_start + (lane >> shift) * target_stride + col,
                    height - (lane >> shift),
                )
                while rows_left > 0:
                    entry0 = data[source]
                    entry1 = data[source + step] if rows_left > row_step else entry0
                    entry2 = data[source + 2 * step] if rows_left > 2 * row_step else entry0
                    entry3 = data[source + 3 * step] if rows_left > 3 * row_step else entry0
                    total += store(target, index, scale * entry0)
                    if rows_left > row_step:
                        total += store(target, index + target_step, scale * entry1)
                    if rows_left > 2 * row_step:
                        total += store(target, index + 2 * target_step, scale * entry2)
                    if rows_left > 3 * row_step:
                        total += store(target, index + 3 * target_step, scale * entry3)
                    source, index, rows_left = (
                        source + 4 * step,
                        index + 4 * target_step,
                        rows_left - 4 * row_step,
                    )
                col += 1 << shift
        else:
            # Reading in memory order enables hardware prefetching.
            if stride > 0:
                for row in range(height):
                    source, index = start + row * row_stride, target_start + row * target_stride
                    for col in range(width):
                        total += store(target, index + col, scale * data[unsigned(source + col)])
            else:
                for col in range(width):
                    source, index = start + col * col_stride, target_start + col
                    for row in range(height):
                        total += store(
                            target, index + row * target_stride, scale * data[unsigned(source + row)]
                        )
        return total

    return copy_block


copy_block = make_block_copier(_store_entry)


def _copy_block_to_target(
    block: int,
    lane: int,
    row_sizes: DeviceArray,
    col_sizes: DeviceArray,
    rows: DeviceArray,
    cols: DeviceArray,
    offsets: DeviceArray,
    strides: DeviceArray,
    data: DeviceArray,
    target_offsets: DeviceArray,
    target_strides: DeviceArray,
    target: DeviceArray,
    scale: Any,
) -> None:
    height, width = row_sizes[rows[block]], col_sizes[cols[block]]
    start, stride = offsets[block], strides[block]
    target_offset, target_stride = target_offsets[block], target_strides[block]
    copy_block(lane, LANES, height, width, data, start, stride, target, target_offset, target_stride, scale)


@device_function
def _square_entry(unused: DeviceArray, index: int, entry: float) -> float:
    return entry * entry


_sum_squares = make_block_copier(_square_entry)


def _compute_norm(
    block: int,
    lane: int,
    row_sizes: DeviceArray,
    col_sizes: DeviceArray,
    rows: DeviceArray,
    cols: DeviceArray,
    offsets: DeviceArray,
    strides: DeviceArray,
    reals: DeviceArray,
    component_count: int,
    norms: DeviceArray,
) -> None:
    height, width = row_sizes[rows[block]], col_sizes[cols[block]]
    if strides[block] < 0:
        height, width = width, height
    start, stride = offsets[block] * component_count, abs(strides[block]) * component_count
    width *= component_count
    scale = 1.0
    total = team_sum(_sum_squares(lane, LANES, height, width, reals, start, stride, norms, 0, width, scale))
    if total < 1e-280 or total > 1e280:  # the squares may have left the range of float64
        scale = 2.0**600 if total < 1.0 else 2.0**-600
        total = team_sum(
            _sum_squares(lane, LANES, height, width, reals, start, stride, norms, 0, width, scale)
        )
    if lane == 0:
        norms[block] = sqrt(total) / scale


def _add_scaled_block(
    block: int,
    lane: int,
    offsets: DeviceArray,
    target: DeviceArray,
    alpha: Any,
    a_offsets: DeviceArray,
    a: DeviceArray,
    beta: Any,
    b_offsets: DeviceArray,
    b: DeviceArray,
) -> None:
    target_offset, a_offset, b_offset = offsets[block], a_offsets[block], b_offsets[block]
    size = offsets[block + 1] - target_offset
    if b_offset < 0:
        for i in range(lane, size, LANES):
            target[unsigned(target_offset + i)] = alpha * a[unsigned(a_offset + i)]
    elif a_offset < 0:
        for i in range(lane, size, LANES):
            target[unsigned(target_offset + i)] = beta * b[unsigned(b_offset + i)]
    else:
        for i in range(lane, size, LANES):
            target[unsigned(target_offset + i)] = (
                alpha * a[unsigned(a_offset + i)] + beta * b[unsigned(b_offset + i)]
            )


def _compute_dot(
    block: int,
    lane: int,
    sizes: DeviceArray,
    a_offsets: DeviceArray,
    a: DeviceArray,
    b_offsets: DeviceArray,
    b: DeviceArray,
    dots: DeviceArray,
) -> None:
    a_offset, b_offset = a_offsets[block], b_offsets[block]
    total = 0.0
    for i in range(lane, sizes[block], LANES):
        total += 1.0 * a[unsigned(a_offset + i)] * b[unsigned(b_offset + i)]
    total = team_sum(total)
    if lane == 0:
        dots[block] = total


@kernel(lanes=8, grain=50_000)
def symmetrise_diagonal_block(
    block: int,
    lane: int,
    sizes: DeviceArray,
    rows: DeviceArray,
    cols: DeviceArray,
    offsets: DeviceArray,
    strides: DeviceArray,
    signs: DeviceArray,
    reals: DeviceArray,
) -> None:
    if rows[block] != cols[block]:
        return
    size, stride, component_count = sizes[rows[block]], abs(strides[block]), len(signs)
    for row in range(size):
        for col in range(row + lane, size, LANES):
            for component in range(component_count):
                upper = (offsets[block] + row * stride + col) * component_count + component
                lower = (offsets[block] + col * stride + row) * component_count + component
                mean = 0.5 * reals[upper] + 0.5 * signs[component] * reals[lower]
                reals[upper] = mean
                reals[lower] = signs[component] * mean
