"""Converts batches of a product to the stored result: adds C, filters, rounds and stores each block."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..backend import DeviceArray, kernel
from ..parallel import Distribution
from ..storage import Blocking, Blocks, EncodedBlocks, merge_blocks, merge_stored_blocks
from ..storage.encoded import concatenate_blocks, encode_blocks, should_encode, split_into_batches
from ..storage.kernels import find_sorted_index
from .options import MultiplyOptions
from .workspace import Workspace

INDEX_BYTES_PER_BLOCK = 48  # row, column, offset, stride, scale and norm


class Epilogue:
    """Accumulates the result. `addend` has both triangles of C's local blocks, encoded if beta != 0."""

    def __init__(
        self,
        options: MultiplyOptions,
        blockings: tuple[Blocking, Blocking],
        dtype: np.dtype,
        addend: Blocks | None,
        workspace: Workspace,
    ) -> None:
        self._options, self._addend, self._workspace = options, addend, workspace
        self._empty = Blocks.make_empty(*blockings, dtype)
        self._is_rounded = dtype.kind == "f" and should_encode(self._empty, options.storage_tolerance)
        self._parts: list[Blocks] = []
        if addend is not None:
            self._is_added = addend.device.xp.zeros(len(addend), bool)

    def write_batch(self, batch: Blocks) -> None:
        """Add beta C to `batch` and store it. Its data may be overwritten, and no block may be transposed."""
        if self._addend is not None:
            addend, indices = self._addend, batch.device.xp.empty(len(batch), np.int64)
            arguments = batch.rows, batch.cols, addend.indptr, addend.cols, indices, self._is_added
            _match_block(batch.device, len(batch), *arguments)
            if self._options.beta:
                assert isinstance(self._addend, EncodedBlocks)
                batch = replace(batch)  # discards the cached norms
                self._addend.add_to(batch, self._options.beta.real, indices)
            if self._options.keep_pattern:
                batch = batch.where(indices >= 0)
        self._store_batch(batch)

    def finish_product(
        self,
        distribution: Distribution,
        is_computed_here: Callable[[DeviceArray, DeviceArray], DeviceArray],
        should_route: bool,
    ) -> Blocks:
        """Return the result's blocks, sent to their owner ranks if `should_route`. Collective."""
        if self._addend is not None:  # the blocks of C to which no product contributes
            addend = self._addend
            pending_blocks = addend.where(is_computed_here(addend.rows, addend.cols) & ~self._is_added)
            for span in split_into_batches(pending_blocks) if len(pending_blocks) else []:
                part = pending_blocks.take(span)
                batch = Blocks.allocate(*part.blockings, part.rows, part.cols, self._empty.data.dtype)
                if self._options.beta:
                    part.copy_to(batch, self._options.beta)
                else:
                    batch.data.fill(0)
                self._store_batch(batch)
        parts, self._parts = self._parts, []
        if self._empty.data.dtype.kind == "c":
            return merge_blocks(parts or [self._empty])
        if should_route:
            blocks = concatenate_blocks(parts or [self._empty.with_norms(self._empty.norms)])
            del parts
            return merge_stored_blocks(distribution.route_to_owners(blocks, True, as_stored=True))
        if len(parts) == 1 and not self._is_rounded:  # operations are fastest on one flat panel
            (part,) = parts
            data = part.data.arrays[0].get_view()
            return Blocks.from_packed(*part.blockings, part.rows, part.cols, data).copy_norms_from(part)
        if not parts:
            return self._empty
        blocks = concatenate_blocks(parts)
        del parts
        return blocks.sort_by_key()

    def _store_batch(self, batch: Blocks) -> None:
        options, dtype = self._options, self._empty.data.dtype
        min_norm = None if options.keep_pattern else options.min_norm
        batch = options.symmetry.symmetrise_diagonal(batch)
        if batch.data.dtype != dtype:
            batch = batch.pack(dtype=dtype)
        to_upper_triangle = options.symmetry.to_upper_triangle
        if self._is_rounded:
            part: Blocks = to_upper_triangle(encode_blocks(batch, options.storage_tolerance, min_norm))
        else:
            batch = batch if min_norm is None else batch.filter_by_norm(min_norm)
            part = merge_blocks([to_upper_triangle(batch)])
            part = encode_blocks(part, 0.0, None, is_packed=True) if dtype.kind == "f" else part
        if len(part):
            self._parts.append(part)
            if not part.device.is_gpu:
                self._workspace.record_output(
                    part.count_entries(), part.data.nbytes + INDEX_BYTES_PER_BLOCK * len(part)
                )


@kernel(lanes=1, grain=10_000)
def _match_block(
    block: int,
    lane: int,
    rows: DeviceArray,
    cols: DeviceArray,
    addend_indptr: DeviceArray,
    addend_cols: DeviceArray,
    indices: DeviceArray,
    is_added: DeviceArray,
) -> None:
    """Write the index of the addend's block at the same position, or -1, and mark that block."""
    indices[block] = find_sorted_index(
        addend_cols, addend_indptr[rows[block]], addend_indptr[rows[block] + 1], cols[block]
    )
    if indices[block] >= 0:
        is_added[indices[block]] = True
