"""A matrix as block CSR arrays, which CPU kernels read without expanding an index entry for each block."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..backend import DeviceArray, device_function, kernel, unsigned
from .blocking import Blocking
from .pattern import SparsityPattern

MAX_UNROLLED_SIZE = 8
MIN_UNROLLED_LENGTH = 200  # of a matrix; a smaller one does not repay a compilation
NO_OFFSETS: Any = np.empty(0, np.int64)


class PackedRows(NamedTuple):
    """Block `b` is in the column `indices[b]`, and its entries follow `offsets[b]` in row-major order.

    If all blocks have one shape, `offsets` is empty.
    """

    row_offsets: DeviceArray
    col_offsets: DeviceArray
    indptr: DeviceArray
    indices: DeviceArray
    offsets: DeviceArray
    data: DeviceArray

    @classmethod
    def allocate(
        cls, rows: Blocking, cols: Blocking, block_count: int, entry_count: int, dtype: np.dtype
    ) -> PackedRows:
        allocate = rows.device.budget.allocate
        indptr, indices = rows.device.xp.empty(rows.count + 1, np.int64), allocate(block_count, np.int32)
        offsets = NO_OFFSETS if rows.is_uniform and cols.is_uniform else allocate(block_count, np.int64)
        return cls(rows.offsets, cols.offsets, indptr, indices, offsets, allocate(entry_count, dtype))


def get_unrolled_size(*blockings: Blocking) -> int:
    """Return the size of all blocks, as a compile-time constant for kernels, or 0 if there is none."""
    size = blockings[0].max_size
    for blocking in blockings:
        if not blocking.is_uniform or blocking.max_size != size:
            return 0
    return size if size <= MAX_UNROLLED_SIZE and blockings[0].length >= MIN_UNROLLED_LENGTH else 0


@device_function
def locate_block(size: int, offsets: DeviceArray, block: int) -> tuple[int, int]:
    """Return the offset and the size of a block along one axis. `size` is from `get_unrolled_size`."""
    offset, length = size * int(block), int(size)
    if size == 0:
        offset = offsets[unsigned(block)]
        length = offsets[unsigned(block + 1)] - offset
    return offset, length


@device_function
def get_block_offset(size: int, offsets: DeviceArray, block: int, entry_count: int) -> int:
    offset = block * entry_count
    if size == 0 and len(offsets) > 0:
        offset = offsets[unsigned(block)]
    return offset


@device_function
def set_block(size: int, target: PackedRows, block: int, col: int, offset: int) -> None:
    target.indices[unsigned(block)] = col
    if size == 0 and len(target.offsets) > 0:
        target.offsets[unsigned(block)] = offset


def copy_range(
    source: PackedRows, pattern: SparsityPattern, is_symmetric: bool, ranges: list[range], crops: list
) -> PackedRows:
    """Copy the entries in the row and column `ranges`. `crops` has the results of `Blocking.crop` for them.

    With `is_symmetric`, `source` is the upper triangle, and both triangles are copied.
    """
    (rows, row_span), (cols, col_span) = crops
    first_row, last_row = row_span.start, row_span.stop
    block_count = source.indptr.item(last_row) - source.indptr.item(first_row)
    csc = source.indptr, source.indices, source.offsets  # not read, but of the same types
    if is_symmetric:
        csc = pattern.csc
        block_count += csc[0].item(last_row) - csc[0].item(first_row)
    # These are upper bounds.
    block_count = min(block_count, rows.count * cols.count)
    entry_count = min(block_count * rows.max_size * cols.max_size, 2 * len(source.data))
    target = PackedRows.allocate(rows, cols, block_count, entry_count, source.data.dtype)
    totals = np.empty(2, np.int64)
    origin = first_row, col_span.start, ranges[0].start, ranges[1].start
    _copy_rows(rows.device, 1, source, is_symmetric, *csc, *origin, target, totals)
    if (counts := totals.tolist()) == [block_count, entry_count]:
        return target
    index = target.indices[: counts[0]].copy(), target.offsets[: counts[0]].copy()
    return PackedRows(*target[:3], *index, target.data[: counts[1]].copy())


@kernel(lanes=1)
def _copy_rows(
    team: int,
    lane: int,
    source: PackedRows,
    is_symmetric: bool,
    col_indptr: DeviceArray,
    csc_rows: DeviceArray,
    csc_order: DeviceArray,
    first_row: int,
    first_col: int,
    row_start: int,
    col_start: int,
    target: PackedRows,
    totals: DeviceArray,
) -> None:
    """For one team. The target's block (0, 0) lies in (`first_row`, `first_col`), at the given entry."""
    count, length = 0, 0
    target.indptr[0] = 0
    for target_row in range(len(target.indptr) - 1):
        row = first_row + target_row
        offset, height = locate_block(0, target.row_offsets, target_row)
        source_offset, source_height = locate_block(0, source.row_offsets, row)
        skipped_rows = row_start + offset - source_offset
        transposed_count = col_indptr[row + 1] - col_indptr[row] if is_symmetric else 0
        # A negative step is a block of the column `row`, which is read transposed.
        for step in range(-transposed_count, source.indptr[row + 1] - source.indptr[row]):
            block, col = source.indptr[row] + step, row
            if step < 0:
                index = unsigned(col_indptr[row + 1] + step)
                block, col = csc_order[index], int(csc_rows[index])
            else:
                col = int(source.indices[unsigned(block)])
            if col < first_col or col - first_col >= len(target.col_offsets) - 1 or (step < 0 and col == row):
                continue
            offset, width = locate_block(0, target.col_offsets, col - first_col)
            source_offset, source_width = locate_block(0, source.col_offsets, col)
            row_stride, col_stride = source_width, 1
            if step < 0:
                row_stride, col_stride = 1, source_height
            start = get_block_offset(0, source.offsets, block, source_height * source_width)
            start += skipped_rows * row_stride + (col_start + offset - source_offset) * col_stride
            set_block(0, target, count, col - first_col, length)
            count += 1
            for i in range(height):
                for j in range(width):
                    entry = source.data[unsigned(start + i * row_stride + j * col_stride)]
                    target.data[unsigned(length + j)] = entry
                length += width
        target.indptr[target_row + 1] = count
    totals[0], totals[1] = count, length
