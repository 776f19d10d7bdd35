"""Products of a block-sparse matrix with dense vectors and panels, which are replicated on all ranks."""

import functools
from typing import Any

import numpy as np

from ..backend import (
    LANES,
    ON_GPU,
    AnyArray,
    DeviceArray,
    Kernel,
    device_function,
    kernel,
    shared_array,
    sync,
    unsigned,
    view_memory,
)
from ..storage import Blocks, EncodedBlocks, Symmetry
from ..storage.codec import resolve_location
from ..storage.kernels import get_lane_grid
from .base import StoredMatrix
from .convert import change_dtype, make_general

ROWS_PER_TEAM = 32
ROW_LANES, LANES_PER_ROW = 256, 4


def multiply_vectors(blocks: Blocks, panel: DeviceArray) -> DeviceArray:
    """Return this rank's contribution to A X, column by column. `blocks` are sorted, with both triangles."""
    device = blocks.device
    if blocks.data.dtype.kind == "c":
        real, imaginary = (blocks.with_data(device.asarray(x)) for x in (blocks.data.real, blocks.data.imag))
        return (multiply_vectors(real, panel) + 1j * multiply_vectors(imaginary, panel)).astype(panel.dtype)
    parts = device.asarray(panel).view(panel.real.dtype)
    sums = _compute_row_sums(blocks, device.asarray(parts.T, np.float64), False)
    return device.asarray(sums.T, parts.dtype).view(panel.dtype)


def _compute_row_sums(blocks: Blocks, vectors: DeviceArray, use_abs: bool) -> DeviceArray:
    rows, cols = blocks.blockings
    sums = blocks.device.xp.zeros((len(vectors), rows.length))
    index = rows.offsets, cols.offsets, blocks.indptr, blocks.cols, blocks.offsets, blocks.strides
    chunk_count = -(-rows.max_size // ROWS_PER_TEAM)
    teams, operands = (blocks.device, rows.count * chunk_count, chunk_count), (use_abs, vectors, sums)
    if isinstance(blocks, EncodedBlocks):
        with blocks.data.map_addresses() as addresses:
            _get_row_kernel(True)(*teams, *index, addresses, blocks.scales, *operands)
    else:
        _get_row_kernel(False)(*teams, *index, blocks.data, sums, *operands)
    return sums


def compute_absolute_row_sums(a: StoredMatrix, column_weights: AnyArray | None = None) -> DeviceArray:
    weights = a.device.xp.ones(a.shape[1]) if column_weights is None else a.device.asarray(column_weights)
    local = a.local
    local = local.with_data(abs(local.data)) if a.dtype.kind == "c" else local
    blocks = Symmetry.SYMMETRIC.expand_triangle(local) if a.symmetry else local
    return a.ranks.sum(_compute_row_sums(blocks, weights.reshape(1, a.shape[1]), True)[0])


def scale_rows_and_columns[M: StoredMatrix](a: M, row_factors: Any, col_factors: Any) -> M:
    xp = a.device.xp
    factors = []
    for argument, length in zip((row_factors, col_factors), a.shape, strict=True):
        factors.append(xp.ones(length, a.dtype) if argument is None else a.device.asarray(argument))
        if factors[-1].shape != (length,):
            raise ValueError(f"expected {length} factors, not an array of the shape {factors[-1].shape}")
    dtype = np.result_type(a.dtype, np.complex64) if any(f.dtype.kind == "c" for f in factors) else a.dtype
    a = change_dtype(make_general(a), dtype)
    local = a.local.decode()
    result = a.device.budget.allocate_or_spill(len(local.data), dtype)
    index = local.row_blocking.offsets, local.col_blocking.offsets, local.rows, local.cols, local.offsets
    _scale_blocks(a.device, len(local), *index, *(f.astype(dtype) for f in factors), local.data, result)
    return a.with_blocks(local.with_data(result))


@device_function
def _multiply_entry(entry: float, use_abs: bool, factor: float) -> float:
    return (abs(entry) if use_abs else entry) * factor


@device_function
def _apply_block(
    data: DeviceArray,
    start: int,
    stride: int,
    scale: float,
    first_row: int,
    height: int,
    col0: int,
    width: int,
    lane: int,
    use_abs: bool,
    vectors: DeviceArray,
    vector: int,
    accum: DeviceArray,
) -> float:
    """On the GPU, return a lane's partial sum for `first_row`. On the CPU, add `height` rows to `accum`."""
    total = 0.0
    if ON_GPU:
        first, step = start + first_row * max(stride, 1), max(-stride, 1)
        for base in range(lane & (LANES_PER_ROW - 1), width, 4 * LANES_PER_ROW):
            for unroll in range(4):  # loads with no branch between them are in flight together
                col = min(base + unroll * LANES_PER_ROW, width - 1)
                term = _multiply_entry(1.0 * data[first + col * step], use_abs, vectors[vector, col0 + col])
                total += term if col == base + unroll * LANES_PER_ROW else 0.0
    elif stride > 0:  # each block is read in memory order
        for row in range(height):
            first, row_sum = start + (first_row + row) * stride, 0.0
            for col in range(width):
                entry = 1.0 * data[unsigned(first + col)]
                row_sum += _multiply_entry(entry, use_abs, vectors[vector, unsigned(col0 + col)])
            accum[unsigned(row)] += scale * row_sum
    else:
        for col in range(width):
            first, factor = start + first_row - col * stride, scale * vectors[vector, col0 + col]
            for row in range(height):
                accum[unsigned(row)] += _multiply_entry(1.0 * data[unsigned(first + row)], use_abs, factor)
    return scale * total


@device_function
def _apply_encoded_block(
    addresses: DeviceArray,
    location: int,
    stride: int,
    factor: float,
    row: int,
    height: int,
    col0: int,
    width: int,
    lane: int,
    use_abs: bool,
    x: DeviceArray,
    k: int,
    accum: DeviceArray,
) -> float:
    address, code = resolve_location(addresses, location)
    scale, total = abs(factor) if use_abs else factor, 0.0
    if code == 0:
        int8s = view_memory(address, np.int8)
        total = _apply_block(int8s, 0, stride, scale, row, height, col0, width, lane, use_abs, x, k, accum)
    elif code == 1:
        int16s = view_memory(address, np.int16)
        total = _apply_block(int16s, 0, stride, scale, row, height, col0, width, lane, use_abs, x, k, accum)
    elif code == 2:
        floats = view_memory(address, np.float32)
        total = _apply_block(floats, 0, stride, scale, row, height, col0, width, lane, use_abs, x, k, accum)
    else:
        reals = view_memory(address, np.float64)
        total = _apply_block(reals, 0, stride, scale, row, height, col0, width, lane, use_abs, x, k, accum)
    return total


@functools.cache
def _get_row_kernel(is_encoded: bool) -> Kernel:
    @kernel(lanes=ROW_LANES, grain=4)
    def multiply_rows(
        team: int,
        lane: int,
        chunk_count: int,
        row_offsets: DeviceArray,
        col_offsets: DeviceArray,
        indptr: DeviceArray,
        cols: DeviceArray,
        offsets: DeviceArray,
        strides: DeviceArray,
        data: DeviceArray,
        scales: DeviceArray,
        use_abs: bool,
        x: DeviceArray,
        sums: DeviceArray,
    ) -> None:
        accum = shared_array(ROW_LANES, np.float64)
        block_row, first_row = team // chunk_count, team % chunk_count * ROWS_PER_TEAM
        row_offset = row_offsets[block_row] + first_row
        height = min(ROWS_PER_TEAM, row_offsets[block_row + 1] - row_offset)
        if height <= 0:
            return
        first, last, row = indptr[block_row], indptr[block_row + 1], first_row
        step, per_block = 1, height * LANES_PER_ROW
        if ON_GPU:
            # Each lane handles one row, and the team reads as many blocks at once as its lanes cover.
            step, row = LANES // per_block, first_row + lane % per_block // LANES_PER_ROW
            first = first + lane // per_block if lane < step * per_block else last
        for k in range(x.shape[0]):
            total = 0.0
            if not ON_GPU:
                for i in range(height):
                    accum[i] = 0.0
            for block in range(first, last, step):
                col0, start, stride = col_offsets[cols[block]], offsets[block], strides[block]
                width = col_offsets[cols[block] + 1] - col0
                if is_encoded:
                    scale = scales[block]
                    total += _apply_encoded_block(
                        data, start, stride, scale, row, height, col0, width, lane, use_abs, x, k, accum
                    )
                else:
                    total += _apply_block(
                        data, start, stride, 1.0, row, height, col0, width, lane, use_abs, x, k, accum
                    )
            if ON_GPU:
                accum[lane] = total
                sync()
                if lane < height:
                    total = 0.0
                    for start in range(lane * LANES_PER_ROW, step * per_block, per_block):
                        for part in range(LANES_PER_ROW):
                            total += accum[start + part]
                    sums[k, row_offset + lane] = total
                sync()
            else:
                for i in range(height):
                    sums[k, row_offset + i] = accum[i]

    return multiply_rows


@kernel(lanes=32, grain=200)
def _scale_blocks(
    block: int,
    lane: int,
    row_offsets: DeviceArray,
    col_offsets: DeviceArray,
    rows: DeviceArray,
    cols: DeviceArray,
    offsets: DeviceArray,
    row_factors: DeviceArray,
    col_factors: DeviceArray,
    data: DeviceArray,
    result: DeviceArray,
) -> None:
    row_offset, col_offset = row_offsets[rows[block]], col_offsets[cols[block]]
    width = col_offsets[cols[block] + 1] - col_offset
    height = row_offsets[rows[block] + 1] - row_offset
    first_row, row_step, first_col, col_step = get_lane_grid(lane, height)
    for row in range(first_row, height, row_step):
        start, factor = offsets[block] + row * width, row_factors[row_offset + row]
        for col in range(first_col, width, col_step):
            result[unsigned(start + col)] = (
                factor * col_factors[unsigned(col_offset + col)] * data[unsigned(start + col)]
            )
