"""Exports the entries of a matrix block by block or in CSR format."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..backend import LANES, DeviceArray, get_device, kernel, unsigned
from ..storage import Blocks
from ..storage.encoded import split_into_batches
from ..storage.indexing import exclusive_scan, expand_counts
from .base import StoredMatrix
from .convert import gather_matrix, move_to_device


def iterate_stored_blocks(a: StoredMatrix) -> Iterator[tuple[int, int, DeviceArray]]:
    local = a.local
    for span in split_into_batches(local):
        batch = local.take(span).decode()
        for row, col, start in zip(
            batch.rows.tolist(), batch.cols.tolist(), batch.offsets.tolist(), strict=True
        ):
            height, width = int(a.row_sizes[row]), int(a.col_sizes[col])
            yield row, col, batch.data[start : start + height * width].reshape(height, width).copy()


def to_scipy(a: StoredMatrix) -> Any:
    import scipy.sparse

    arrays = _build_csr_arrays(a)
    csr = scipy.sparse.csr_array(tuple(map(a.device.to_host, arrays)), shape=a.shape)
    if not arrays[0].all():
        csr.eliminate_zeros()
    return csr


def to_cupy(a: StoredMatrix) -> Any:
    import cupyx.scipy.sparse

    if a.nnz >= 2**31:
        raise ValueError(f"CuPy's sparse matrices are limited to 2^31 - 1 entries, but nnz is {a.nnz}")
    return cupyx.scipy.sparse.csr_matrix(
        _build_csr_arrays(move_to_device(a, get_device("gpu"))), shape=a.shape
    )


def _build_csr_arrays(a: StoredMatrix) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    serial_matrix = gather_matrix(a)
    assert serial_matrix is not None
    blocks, xp = a.symmetry.expand_triangle(serial_matrix.local), a.device.xp
    rows, cols = blocks.blockings
    # A block row in CSR is a dense array, whose width is the sum of its blocks' widths.
    block_offsets = exclusive_scan(cols.sizes[blocks.cols])
    row_offsets = block_offsets[blocks.indptr]
    widths = row_offsets[1:] - row_offsets[:-1]
    indptr = exclusive_scan(widths[expand_counts(rows.sizes)[0]])
    offsets = (indptr[rows.offsets] - row_offsets)[blocks.rows] + block_offsets[:-1]
    values = xp.empty(int(indptr[-1]), a.dtype)
    target = Blocks(rows, cols, blocks.rows, blocks.cols, offsets, widths[blocks.rows], values)
    blocks.copy_to(target)
    index_type = np.int32 if max(len(values), *a.shape) < 2**31 else np.int64
    columns = xp.empty(len(values), index_type)
    _write_columns(a.device, len(target), *target.geometry, cols.offsets, columns)
    return values, columns, indptr.astype(index_type)


@kernel(lanes=8, grain=500)
def _write_columns(
    block: int,
    lane: int,
    row_sizes: DeviceArray,
    col_sizes: DeviceArray,
    rows: DeviceArray,
    cols: DeviceArray,
    offsets: DeviceArray,
    strides: DeviceArray,
    col_offsets: DeviceArray,
    columns: DeviceArray,
) -> None:
    col_offset, width = col_offsets[cols[block]], col_sizes[cols[block]]
    for row in range(row_sizes[rows[block]]):
        start = offsets[block] + row * strides[block]
        for col in range(lane, width, LANES):
            columns[unsigned(start + col)] = col_offset + col
