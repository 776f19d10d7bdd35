"""Detects differences between A[i, j] and A[j, i] that exceed rounding error."""

from collections.abc import Iterator

import numpy as np

from ..backend import DeviceArray
from ..parallel import Communicator
from ..storage import Blocks
from ..storage.elementwise import add_scaled_blocks, copy_onto_pattern
from ..storage.indexing import expand_counts

BATCH_ENTRIES = 1 << 20


def find_asymmetry(entries: Blocks, transposed: Blocks, all_blocks: Blocks, ranks: Communicator) -> str:
    """Describe an entry of `entries` that differs from that of `transposed`, or return "". Collective.

    Both are sorted and packed. `all_blocks` covers at least one triangle. The tolerance of an entry is
    relative to its own row and column, so that a large entry elsewhere does not mask a difference.
    """
    xp, machine_epsilon = entries.device.xp, float(np.finfo(entries.data.dtype).eps)
    max_norm = ranks.max(float(all_blocks.norms.max()) if len(all_blocks) else 0.0)
    # For entries that no relative test separates from rounding.
    max_absolute_error = machine_epsilon ** (1 / 3)
    # A row that should be zero contains only rounding errors from other rows, so it sets no scale.
    error_floor = min(32 * machine_epsilon * max_norm, max_absolute_error)
    difference = add_scaled_blocks(1.0, entries, -1.0, transposed)
    difference = difference.where(difference.norms > error_floor)
    if not ranks.max(float(len(difference))):
        return ""
    root_scales = xp.sqrt(ranks.sum(_sum_magnitudes(all_blocks)))
    description = ""
    for batch, rows, cols in _iterate_entry_batches(difference):
        error, scale = abs(batch.data), root_scales[rows] * root_scales[cols]
        magnitude = abs(copy_onto_pattern(entries, batch.rows, batch.cols).data)
        tolerance = machine_epsilon ** (2 / 3) * xp.minimum(scale, max_norm)
        # For two large rows that is too loose, so the entries must also agree in their leading digits.
        pair_tolerance = xp.maximum(250 * machine_epsilon * scale + 1e-3 * magnitude, max_absolute_error)
        violations = xp.flatnonzero(error > xp.maximum(xp.minimum(tolerance, pair_tolerance), error_floor))
        if len(violations):
            index = int(violations[error[violations].argmax()])
            row, col = int(rows[index]), int(cols[index])
            description = f"entries ({row}, {col}) and ({col}, {row}) disagree by {float(error[index]):.3g}"
            break
    return max(ranks.allgather(description))


def _sum_magnitudes(blocks: Blocks) -> DeviceArray:
    """Return, for each index, the sum of the absolute values in its row and in its column."""
    xp, size = blocks.device.xp, blocks.row_blocking.length
    sums = xp.zeros(size)
    for batch, rows, cols in _iterate_entry_batches(blocks):
        magnitudes = abs(batch.data).astype(np.float64)
        sums += xp.bincount(rows, magnitudes, size) + xp.bincount(cols, magnitudes, size)
    return sums


def _iterate_entry_batches(blocks: Blocks) -> Iterator[tuple[Blocks, DeviceArray, DeviceArray]]:
    """Yield packed batches, with the row and the column index of each entry."""
    step = max(1, BATCH_ENTRIES * len(blocks) // max(blocks.count_entries(), 1))
    for start in range(0, len(blocks), step):
        batch = blocks.take(slice(start, start + step)).pack()
        index, offset = expand_counts(batch.sizes)
        rows, cols = blocks.device.xp.divmod(offset, batch.strides[index])
        rows += batch.row_blocking.offsets[batch.rows[index]]
        cols += batch.col_blocking.offsets[batch.cols[index]]
        yield batch, rows, cols
