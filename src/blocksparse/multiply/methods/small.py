"""The product of small real matrices on one CPU rank, where index arrays would cost more than the flops."""

from __future__ import annotations

import numpy as np

from ...backend import DeviceArray, kernel, unsigned
from ...storage import Blocks, Symmetry

type Operand = tuple[Blocks, Symmetry]  # packed

TRANSPOSE_SIGNS = {Symmetry.GENERAL: 0.0, Symmetry.SYMMETRIC: 1.0, Symmetry.ANTISYMMETRIC: -1.0}
MAX_SCALE = 2.0**600  # keeps the square of any entry from underflowing


def multiply_small_matrices(a: Operand, b: Operand, alpha: float, min_norm: float, is_upper: bool) -> Blocks:
    """Return the nonzero blocks of alpha A B with norm >= `min_norm`, in the upper triangle if `is_upper`."""
    right = _to_dense(*b)
    dense = (right if a[0] is b[0] else _to_dense(*a)) @ right
    if alpha != 1:
        dense *= alpha
    rows, cols = a[0].row_blocking, b[0].col_blocking
    index, totals = np.empty((4, rows.count * cols.count), np.int64), np.empty(2, np.int64)
    data, (scale, min_squares) = np.empty(dense.size, dense.dtype), scale_filter_threshold(min_norm)
    _pack_significant_blocks(
        rows.device, 1, rows.offsets, cols.offsets, dense, is_upper, scale, min_squares, index, data, totals
    )
    count, size = totals.tolist()
    block_rows, block_cols, offsets, strides = index[:, :count]
    data = data if size == len(data) else data[:size].copy()
    return Blocks(rows, cols, block_rows, block_cols, offsets, strides, data)


def scale_filter_threshold(min_norm: float) -> tuple[float, float]:
    """Return a scale for entries, and the sum of their scaled squares below which a block is dropped."""
    scale = 1 / max(min_norm, 1 / MAX_SCALE)
    return scale, max((min_norm * scale) ** 2, 5e-324)


def _to_dense(local: Blocks, symmetry: Symmetry) -> np.ndarray:
    dense = np.zeros((local.row_blocking.length, local.col_blocking.length), local.data.dtype)
    geometry = local.row_blocking.offsets, local.col_blocking.offsets, local.rows, local.cols, local.offsets
    _scatter_blocks(local.device, len(local), *geometry, local.data, TRANSPOSE_SIGNS[symmetry], dense)
    return dense


@kernel(lanes=1, grain=1 << 30)
def _scatter_blocks(
    block: int,
    lane: int,
    row_offsets: DeviceArray,
    col_offsets: DeviceArray,
    rows: DeviceArray,
    cols: DeviceArray,
    offsets: DeviceArray,
    data: DeviceArray,
    transpose_sign: float,
    dense: DeviceArray,
) -> None:
    row_offset, col_offset = row_offsets[rows[block]], col_offsets[cols[block]]
    height, width = row_offsets[rows[block] + 1] - row_offset, col_offsets[cols[block] + 1] - col_offset
    for row in range(height):
        start = offsets[block] + row * width
        for col in range(width):
            dense[unsigned(row_offset + row), unsigned(col_offset + col)] = data[unsigned(start + col)]
        if transpose_sign != 0.0 and row_offset != col_offset:
            for col in range(width):
                dense[unsigned(col_offset + col), unsigned(row_offset + row)] = (
                    transpose_sign * data[unsigned(start + col)]
                )


@kernel(lanes=1)
def _pack_significant_blocks(
    team: int,
    lane: int,
    row_offsets: DeviceArray,
    col_offsets: DeviceArray,
    dense: DeviceArray,
    is_upper: bool,
    scale: float,
    min_squares: float,
    index: DeviceArray,
    data: DeviceArray,
    totals: DeviceArray,
) -> None:
    """Pack each block, and overwrite it with the next if its scaled sum of squares is under `min_squares`."""
    count, size = 0, 0
    for i in range(len(row_offsets) - 1):
        row_offset, height = row_offsets[i], row_offsets[i + 1] - row_offsets[i]
        for j in range(i if is_upper else 0, len(col_offsets) - 1):
            col_offset, width, squares = col_offsets[j], col_offsets[j + 1] - col_offsets[j], 0.0
            for row in range(height):
                for col in range(width):
                    data[unsigned(size + row * width + col)] = dense[
                        unsigned(row_offset + row), unsigned(col_offset + col)
                    ]
            for position in range(size, size + height * width):
                entry = scale * data[unsigned(position)]
                squares += entry * entry
            if not squares < min_squares:
                index[0, count], index[1, count], index[2, count], index[3, count] = i, j, size, width
                count, size = count + 1, size + height * width
    totals[0], totals[1] = count, size
