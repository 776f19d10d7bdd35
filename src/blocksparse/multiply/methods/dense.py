"""The product of nearly full matrices, by dense BLAS."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...backend import DeviceArray
from ...storage import Blocking, Blocks
from ...storage.indexing import find_indices, sort_unique, split_by_weight
from ..options import LocalProduct
from ..workspace import BATCH_FRACTION

STRIP_ROWS = 512  # enough for BLAS to reach its peak rate
STRIP_COUNT = 8  # of a large symmetric result, which then costs 56% of a general one


class Axis(NamedTuple):
    """A subset of block rows or columns: their ascending `indices` on the host, and their `blocking`."""

    indices: np.ndarray
    blocking: Blocking

    def select_blocks(self, index: np.ndarray | slice) -> Axis:
        indices = self.indices[index]
        if len(indices) == len(self.indices):
            return self
        return Axis(indices, Blocking(self.blocking.host_sizes[index], self.blocking.device))


def multiply_dense_panels(task: LocalProduct, b: Blocks) -> Iterator[Blocks]:
    """Yield `task.a` times `b`: in one batch if A, B and C fit the workspace, else panel by panel."""
    a, device, workspace, itemsize = task.a, b.device, task.workspace, b.data.dtype.itemsize
    rows, inner, cols = (Axis(np.arange(x.count), x) for x in (*a.blockings, b.col_blocking))
    if task.is_distributed:  # a rank has only some rows and columns
        used_indices = a.rows, device.xp.concatenate([a.cols, b.rows]), b.cols
        rows, inner, cols = (
            x.select_blocks(device.to_host(sort_unique(y)))
            for x, y in zip((rows, inner, cols), used_indices, strict=True)
        )
    height, depth, width = (axis.blocking.length for axis in (rows, inner, cols))
    is_upper = task.is_symmetric and not task.is_distributed
    output_entries = height * width // (1 + task.is_symmetric)
    entry_count = (height * (a is not b) + width) * depth + height * width
    if itemsize * entry_count <= workspace.get_byte_limit(0, 1.0):
        right = _to_dense(b, inner, cols)
        left = right if a is b else _to_dense(a, rows, inner)
        yield _multiply_arrays(task, left, right, rows, cols, is_upper, b.col_blocking)
        return
    _check_result_fits(task, output_entries * itemsize)
    first_col = 0
    while first_col < len(cols.indices):
        column_offsets = cols.blocking.host_offsets[first_col:]
        entry_limit = workspace.get_byte_limit() / itemsize
        panel_width = (1 - BATCH_FRACTION) * entry_limit / (depth + height)  # with its part of the result
        block_count = split_by_weight(column_offsets, panel_width)[0][1]
        panel = cols.select_blocks(slice(first_col, first_col + block_count))
        first_col += len(panel.indices)
        right = _to_dense(b, inner, panel)
        strip_height = BATCH_FRACTION * entry_limit / (depth + panel.blocking.length)
        for first, last in split_by_weight(
            rows.blocking.host_offsets, min(strip_height, STRIP_ROWS * (1 + 7 * device.is_gpu))
        ):
            if not (is_upper and rows.indices[first] > panel.indices[-1]):
                strip = rows.select_blocks(slice(first, last))
                yield _multiply_arrays(
                    task, _to_dense(a, strip, inner), right, strip, panel, is_upper, b.col_blocking
                )
        del right


def _check_result_fits(task: LocalProduct, byte_count: int) -> None:
    """Raise `MemoryError` if an unfiltered result of `byte_count` bytes exceeds the available memory."""
    budget = task.a.device.budget
    capacity = budget.get_available_bytes() + budget.get_spill_bytes()
    if byte_count > capacity and not (task.options.min_norm or task.options.keep_pattern):
        raise MemoryError(f"the result needs {byte_count:,} bytes, and {capacity:,} are available")


def _multiply_arrays(
    task: LocalProduct,
    left: DeviceArray,
    right: DeviceArray,
    rows: Axis,
    cols: Axis,
    is_upper: bool,
    col_blocking: Blocking,
) -> Blocks:
    device, height, width = col_blocking.device, len(left), right.shape[1]
    result = device.allocate(height * width, left.dtype).reshape(height, width)
    strip_height = max(STRIP_ROWS, height // STRIP_COUNT + rows.blocking.max_size) if is_upper else height
    for first, last in split_by_weight(rows.blocking.host_offsets, strip_height):
        row_start, row_stop = rows.blocking.host_offsets[[first, last]]
        start = (
            cols.blocking.host_offsets[np.searchsorted(cols.indices, rows.indices[first])] if is_upper else 0
        )
        submatrix = result[row_start:row_stop, start:]
        if submatrix.size:
            device.xp.matmul(left[row_start:row_stop], right[:, start:], out=submatrix)
        if task.options.alpha != 1:
            submatrix *= task.options.alpha
        task.options.statistics.add_products(
            1, (8 if left.dtype.kind == "c" else 2) * submatrix.size * len(right)
        )
    blocks = Blocks.from_dense(rows.blocking, cols.blocking, result)
    if rows.blocking is not task.a.row_blocking or cols.blocking is not col_blocking:
        index = device.asarray(rows.indices)[blocks.rows], device.asarray(cols.indices)[blocks.cols]
        blocks = Blocks(
            task.a.row_blocking, col_blocking, *index, blocks.offsets, blocks.strides, blocks.data
        )
    return blocks.where(task.is_in_stored_triangle(blocks.rows, blocks.cols)) if task.is_symmetric else blocks


def _to_dense(blocks: Blocks, rows: Axis, cols: Axis) -> DeviceArray:
    if (rows.blocking.count, cols.blocking.count) != (blocks.row_blocking.count, blocks.col_blocking.count):
        new_rows = find_indices(blocks.device.asarray(rows.indices), blocks.rows)
        new_cols = find_indices(blocks.device.asarray(cols.indices), blocks.cols)
        blocks = replace(
            blocks, row_blocking=rows.blocking, col_blocking=cols.blocking, rows=new_rows, cols=new_cols
        )
        blocks = blocks.where((new_rows >= 0) & (new_cols >= 0))
    array = blocks.device.allocate(
        rows.blocking.length * cols.blocking.length, blocks.data.dtype, zeroed=True
    )
    blocks.copy_to(blocks.view_dense(array))
    return array.reshape(rows.blocking.length, cols.blocking.length)
