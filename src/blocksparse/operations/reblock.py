"""Changes a matrix's blocking, or replaces a block."""

from typing import Any

import numpy as np

from ..backend import AnyArray
from ..parallel import Distribution
from ..parallel.distribution import send_blocks
from ..storage import Blocking, Blocks, Symmetry, merge_blocks, merge_stored_blocks
from ..storage.encoded import concatenate_blocks, encode_blocks
from ..storage.indexing import compute_indptr, split_by_weight
from . import construct
from .arithmetic import filter_matrix
from .base import StoredMatrix
from .convert import change_dtype

MAX_FILL_RATIO = 2  # the expected entries of coarser blocks, over those of their stored parts


def reblock_matrix[M: StoredMatrix](a: M, block_sizes: Any, tolerance: float = 0.0) -> M:
    new, old = construct.make_blockings(block_sizes, a.device, a.shape), a.blockings
    symmetry, blocks = a.symmetry if new[0] == new[1] else Symmetry.GENERAL, a.local
    if a.symmetry:
        is_needed = blocks.rows != blocks.cols
        if symmetry:  # of the lower triangle, only what overlaps a new diagonal block
            first, last = (new[0].find_blocks(x) for x in (old[0].offsets[:-1], old[0].offsets[1:] - 1))
            is_needed &= first[blocks.cols] <= last[blocks.rows]
        blocks = a.symmetry.append_transposes(blocks, is_needed)
    sub_blocks = blocks.refine_blocking(old[0].refine_with(new[0]), old[1].refine_with(new[1]))
    del blocks
    rows = new[0].find_blocks(sub_blocks.row_blocking.offsets)[sub_blocks.rows]
    cols = new[1].find_blocks(sub_blocks.col_blocking.offsets)[sub_blocks.cols]
    if symmetry:
        is_stored = rows <= cols
        sub_blocks, rows, cols = sub_blocks.where(is_stored), rows[is_stored], cols[is_stored]
    parents = [
        np.searchsorted(old[i].host_offsets, new[i].host_offsets[:-1], side="right") - 1 for i in (0, 1)
    ]
    source = a.distribution
    domains = source.row_domains[parents[0]], source.col_domains[parents[1]]
    distribution = Distribution(a.ranks, *domains, source.grid)
    if a.ranks.size > 1:
        sub_blocks = merge_blocks(
            send_blocks(a.ranks, sub_blocks, distribution.get_owner_ranks(rows, cols, bool(symmetry))).wait()
        )
    if tolerance and a.dtype.kind == "f" and len(sub_blocks):
        return type(a)(_coarsen_and_round(sub_blocks, new, tolerance), symmetry, distribution)
    return filter_matrix(type(a)(sub_blocks.coarsen_blocking(*new), symmetry, distribution), 0.0)


def _coarsen_and_round(blocks: Blocks, blockings: tuple[Blocking, Blocking], tolerance: float) -> Blocks:
    """Work in batches of rows, so that the result is never held in full precision."""
    device, row_blocking = blocks.device, blockings[0]
    rows = row_blocking.find_blocks(blocks.row_blocking.offsets)[blocks.rows]
    order = rows.argsort()
    offsets = device.to_host(compute_indptr(rows[order], row_blocking.count))
    max_count = device.budget.get_batch_bytes() * len(blocks) / (8 * MAX_FILL_RATIO * blocks.count_entries())
    parts = (blocks.take(order[offsets[i] : offsets[j]]) for i, j in split_by_weight(offsets, max_count))
    return concatenate_blocks(
        [encode_blocks(x.coarsen_blocking(*blockings), tolerance, 0.0) for x in parts if len(x)]
    )


def replace_block[M: StoredMatrix](a: M, row: int, col: int, block: AnyArray) -> M:
    def make_block(entries: AnyArray, symmetry: Symmetry) -> Blocks:
        sizes = a.row_sizes, a.col_sizes
        return construct.from_blocks([row], [col], [entries], sizes, symmetry, 0.0, a.device, None)[0]

    typed_block = change_dtype(a.with_blocks(make_block(block, Symmetry.GENERAL)), a.dtype).local.decode()
    new_block, local = make_block(typed_block.data.reshape(np.shape(block)), a.symmetry), a.local
    other_blocks = local.where(local.keys != new_block.keys[0])
    local_block = a.distribution.select_local_blocks(new_block, bool(a.symmetry))
    return a.with_blocks(merge_stored_blocks([other_blocks, local_block]))
