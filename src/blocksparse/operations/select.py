"""Reads blocks, entries and slices of a matrix, in a time that does not grow with the rest of it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ..backend import DeviceArray
from ..parallel.distribution import group_by_destination, send_blocks
from ..storage import Blocking, Blocks, Symmetry, merge_blocks
from ..storage.indexing import find_indices, sort_unique
from ..storage.packed_rows import copy_range
from . import construct
from .base import StoredMatrix
from .convert import get_copyable_rows


def index_matrix(a: StoredMatrix, key: Any) -> Any:
    """Return `a[key]`."""
    if not isinstance(key, tuple):
        key = key, slice(None)
    if len(key) != 2:
        raise IndexError(f"a matrix has 2 indices, not {len(key)}")
    rows, cols = key
    if isinstance(rows, slice) and isinstance(cols, slice):
        return slice_matrix(a, rows, cols)
    if not isinstance(rows, slice) and not isinstance(cols, slice):
        return get_entries(a, rows, cols)
    axis = int(isinstance(rows, slice))
    index = _validate_entry_indices(a, key[axis], axis)
    if index.ndim:
        raise TypeError("an index array cannot be combined with a slice: use `to_scipy`")
    line = slice(int(index), int(index) + 1)
    vector = slice_matrix(a, rows, line) if axis else slice_matrix(a, line, cols)
    return a.ranks.sum(vector.symmetry.expand_triangle(vector.local).to_dense()).reshape(-1)


def get_entries(a: StoredMatrix, rows: Any, cols: Any) -> Any:
    """Return the entries at integer `rows` and `cols`, which broadcast: a scalar, or a device array."""
    xp = a.device.xp
    rows, cols = xp.broadcast_arrays(_validate_entry_indices(a, rows, 0), _validate_entry_indices(a, cols, 1))
    shape, rows, cols = rows.shape, rows.ravel(), cols.ravel()
    is_transposed = (rows > cols) & bool(a.symmetry)
    rows, cols = xp.where(is_transposed, cols, rows), xp.where(is_transposed, rows, cols)
    blocks, matches = a.find_blocks(a.blockings[0].find_blocks(rows), a.blockings[1].find_blocks(cols))
    # Each entry is viewed as a block of size 1.
    unit, zeros = Blocking([1], a.device), xp.zeros(len(matches), np.int64)
    offsets = blocks.locate_entries(rows[matches], cols[matches])
    entries = replace(blocks, row_blocking=unit, col_blocking=unit, rows=zeros, cols=zeros, offsets=offsets)
    values = xp.zeros(len(rows), a.dtype)
    values[matches] = entries.pack().data
    values = a.ranks.sum(xp.where(is_transposed, a.symmetry.reflect_entries(values), values))
    return values.reshape(shape) if shape else a.device.to_host(values)[0]


def _validate_entry_indices(a: StoredMatrix, argument: Any, axis: int) -> DeviceArray:
    """Return `argument` as non-negative indices along `axis`."""
    indices, length = a.device.to_host(argument), a.shape[axis]
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, integer arrays or slices, not {argument!r}")
    if (is_invalid := (indices < -length) | (indices >= length)).any():
        name = ("row", "column")[axis]
        raise IndexError(f"the {name} index {indices[is_invalid][0]} is out of range for the shape {a.shape}")
    return a.device.asarray(indices.astype(np.int64) % max(length, 1))


def pack_blocks(a: StoredMatrix, rows: Any, cols: Any, block_sizes: Any = None) -> DeviceArray:
    """Return the concatenated blocks (`rows`, `cols`), which may differ between the ranks."""
    xp, blockings = a.device.xp, a.blockings
    with a.ranks.propagate_errors():
        if block_sizes is not None:
            blockings = construct.make_blockings(block_sizes, a.device, a.shape)
            if any(x.refine_with(y) != x for x, y in zip(blockings, a.blockings, strict=True)):
                raise ValueError(f"the block sizes {blockings} do not subdivide the matrix's {a.blockings}")
        parents = rows, cols = construct.validate_indices(rows, cols, blockings)
    if block_sizes is not None:
        parents = tuple(a.blockings[i].find_blocks(blockings[i].offsets)[parents[i]] for i in (0, 1))
    stored_indices = (xp.minimum(*parents), xp.maximum(*parents)) if a.symmetry else parents
    if a.ranks.size > 1:
        blocks = a.symmetry.expand_triangle(_fetch_blocks(a, *stored_indices))
        indices = find_indices(blocks.keys, parents[0] * blocks.col_blocking.count + parents[1])
        matches = xp.flatnonzero(indices >= 0)
        blocks = blocks.take(indices[matches])
    else:
        blocks, matches = a.find_blocks(*stored_indices)
        if a.symmetry:
            blocks = _transpose_selection(a.symmetry, blocks, blocks.rows != parents[0][matches])
    if block_sizes is not None:
        blocks = blocks.view_sub_blocks(*blockings, rows[matches], cols[matches])
    result = Blocks.allocate(*blockings, rows, cols, a.dtype)
    if len(matches) < len(rows):
        result.data.fill(0)
    blocks.copy_to(result.take(matches))
    return result.data


def _transpose_selection(symmetry: Symmetry, blocks: Blocks, mask: DeviceArray) -> Blocks:
    """Like `Symmetry.transpose_blocks`, which may copy the entire array that `blocks` view."""
    return symmetry.transpose_blocks(blocks if symmetry is Symmetry.SYMMETRIC else blocks.pack(), mask)


def _fetch_blocks(a: StoredMatrix, rows: DeviceArray, cols: DeviceArray) -> Blocks:
    """Fetch the blocks at (`rows`, `cols`) from their owner ranks, skipping absent ones."""
    xp, width = a.device.xp, max(len(a.col_sizes), 1)
    keys = sort_unique(rows * width + cols)
    order, offsets = group_by_destination(
        a.ranks, a.distribution.get_owner_ranks(keys // width, keys % width, bool(a.symmetry))
    )
    local_rank = xp.full(len(keys), a.ranks.rank, np.int64)
    requested_keys, requesting_ranks = a.ranks.alltoallv(
        [keys[order], local_rank], [np.diff(offsets)] * 2
    ).wait()
    blocks, matches = a.find_blocks(requested_keys // width, requested_keys % width)
    return merge_blocks(send_blocks(a.ranks, blocks, requesting_ranks[matches]).wait())


def slice_matrix[M: StoredMatrix](a: M, row_slice: slice, col_slice: slice) -> M:
    row_blocking, col_blocking = a.blockings
    ranges = [range(row_blocking.length)[row_slice], range(col_blocking.length)[col_slice]]
    if ranges[0].step != 1 or ranges[1].step != 1:
        raise TypeError("a slice of a BlockMatrix must have the step 1: use `to_scipy`")
    crops = [row_blocking.crop(ranges[0]), col_blocking.crop(ranges[1])]
    (rows, row_span), (cols, col_span) = crops
    symmetry = a.symmetry if ranges[0] == ranges[1] else Symmetry.GENERAL
    distribution = a.distribution.crop(row_span, col_span)
    needs_transposes = symmetry is not a.symmetry
    if source := get_copyable_rows(a, rows.length, needs_transposes):
        result = copy_range(source, a.pattern, needs_transposes, ranges, crops)
        return a.from_packed_rows(result, rows, cols, symmetry, distribution)
    blocks = a.store.take_blocks(a.pattern, *a.pattern.list_row_blocks(row_span))
    parts = [blocks.where((blocks.cols >= col_span.start) & (blocks.cols < col_span.stop))]
    if needs_transposes:
        blocks = a.store.take_blocks(a.pattern, *a.pattern.list_column_blocks(row_span))
        is_in_range = (blocks.rows >= col_span.start) & (blocks.rows < col_span.stop)
        blocks = blocks.where(is_in_range & (blocks.rows != blocks.cols))
        parts.append(_transpose_selection(a.symmetry, blocks, blocks.rows >= 0))
    for index, part in enumerate(parts):
        new_rows, new_cols = part.rows - row_span.start, part.cols - col_span.start
        offsets = part.locate_entries(
            rows.offsets[new_rows] + ranges[0].start, cols.offsets[new_cols] + ranges[1].start
        )
        parts[index] = replace(
            part, row_blocking=rows, col_blocking=cols, rows=new_rows, cols=new_cols, offsets=offsets
        )
    # The merge packs the blocks, since a stored block must be contiguous.
    blocks = merge_blocks(parts)
    if a.ranks.size == 1:
        return type(a)(blocks, symmetry, distribution)
    return a.assemble_blocks(blocks, symmetry, distribution)
