"""Blocks from compressed sparse rows."""

import numpy as np

from ..backend import LANES, DeviceArray, kernel, unsigned
from .blocking import Blocking
from .blocks import Blocks
from .indexing import expand_counts, sort_unique


def convert_csr_to_blocks(
    rows: Blocking, cols: Blocking, indptr: DeviceArray, columns: DeviceArray, values: DeviceArray
) -> Blocks:
    """Convert to sorted, packed blocks, which may share `values`.

    Indices are computed per run: the entries of one row in one block.
    """
    device, xp = rows.device, rows.device.xp
    if rows.max_size == cols.max_size == 1:
        entry_rows = expand_counts(xp.diff(indptr), len(values))[0]
        return Blocks.from_packed(rows, cols, entry_rows, columns.astype(np.int64), values)
    block_cols = expand_counts(cols.sizes)[0].astype(np.int32)[columns]
    is_run_start = xp.ones(len(columns) + 1, bool)
    is_run_start[1:-1] = block_cols[1:] != block_cols[:-1]
    is_run_start[indptr] = True
    run_offsets = xp.flatnonzero(is_run_start)
    entry_rows = expand_counts(xp.diff(xp.searchsorted(run_offsets, indptr)))[0]
    run_rows, run_cols = expand_counts(rows.sizes)[0][entry_rows], block_cols[run_offsets[:-1]]
    keys = run_rows * cols.count + run_cols
    unique_keys = sort_unique(keys)
    blocks = Blocks.allocate_for_keys(rows, cols, unique_keys, values.dtype)
    blocks.data.fill(0)
    origins = blocks.offsets[xp.searchsorted(unique_keys, keys)] - cols.offsets[run_cols]
    origins += (entry_rows - rows.offsets[run_rows]) * cols.sizes[run_cols]
    _scatter_runs(device, len(keys), run_offsets, origins, columns, values, blocks.data)
    return blocks


@kernel(lanes=8, grain=5000)
def _scatter_runs(
    run: int,
    lane: int,
    run_offsets: DeviceArray,
    origins: DeviceArray,
    columns: DeviceArray,
    values: DeviceArray,
    data: DeviceArray,
) -> None:
    for entry in range(run_offsets[run] + lane, run_offsets[run + 1], LANES):
        data[unsigned(origins[run] + columns[unsigned(entry)])] = values[unsigned(entry)]
