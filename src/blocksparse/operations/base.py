"""A matrix's storage, symmetry and distribution. Operations take and return any subclass."""

from __future__ import annotations

import copy
import functools
from typing import Any, Self

import numpy as np

from ..backend import Device, DeviceArray
from ..parallel import Communicator, Distribution
from ..storage import Blocking, Blocks, PanelStore, SparsityPattern, Symmetry, merge_stored_blocks
from ..storage.packed_rows import NO_OFFSETS, PackedRows

type SymmetryName = bool | str | Symmetry


class StoredMatrix:
    """This rank's `SparsityPattern` and `PanelStore`. Both are immutable, so copies share them."""

    def __init__(
        self,
        local: Blocks,
        symmetry: Symmetry,
        distribution: Distribution,
        template: StoredMatrix | None = None,
    ) -> None:
        """`local` is sorted, and packed or encoded. The pattern of `template` is shared if it matches."""
        index = *local.blockings, local.rows, local.cols
        self.pattern: SparsityPattern = (
            template.pattern
            if template is not None and template.pattern.is_source_of(*index)
            else SparsityPattern(*index)
        )
        self.store, self.symmetry, self.distribution = PanelStore(local), symmetry, distribution

    def with_blocks(self, local: Blocks, symmetry: Symmetry | None = None) -> Self:
        """Wrap `local`, which must be sorted, packed or encoded, and in this matrix's distribution."""
        return type(self)(local, self.symmetry if symmetry is None else symmetry, self.distribution, self)

    @classmethod
    def assemble_blocks(cls, blocks: Blocks, symmetry: Symmetry, distribution: Distribution) -> Self:
        """Build a matrix from `blocks` in any order, on any rank, and in either triangle."""
        return cls(collect_blocks(blocks, symmetry, distribution), symmetry, distribution)

    @classmethod
    def from_packed_rows(
        cls,
        packed: PackedRows,
        rows: Blocking,
        cols: Blocking,
        symmetry: Symmetry,
        distribution: Distribution,
    ) -> Self:
        matrix, unused = cls.__new__(cls), packed.indices
        matrix.pattern = SparsityPattern.from_csr(rows, cols, packed.indptr, packed.indices)
        offsets: Any = packed.offsets if len(packed.offsets) else None
        matrix.store = PanelStore(Blocks(rows, cols, unused, unused, offsets, unused, packed.data))
        matrix.symmetry, matrix.distribution = symmetry, distribution
        return matrix

    def find_blocks(self, rows: DeviceArray, cols: DeviceArray) -> tuple[Blocks, DeviceArray]:
        """Return a view of the blocks (`rows`, `cols`) that this rank stores, and their indices in `rows`."""
        indices = self.pattern.find_blocks(rows, cols)
        matches = self.device.xp.flatnonzero(indices >= 0)
        return self.store.take_blocks(self.pattern, rows[matches], cols[matches], indices[matches]), matches

    def get_packed_rows(self) -> PackedRows | None:
        """Return a view of this rank's blocks if they are on the CPU in one flat panel, else None."""
        pattern, store = self.pattern, self.store
        rows, cols = pattern.row_blocking, pattern.col_blocking
        if rows.device.is_gpu or not store.is_flat:
            return None
        (indptr, indices), data = pattern.get_csr(), store.panels.arrays[0].get_view()
        offsets = NO_OFFSETS if rows.is_uniform and cols.is_uniform else store.offsets
        return PackedRows(rows.offsets, cols.offsets, indptr, indices, offsets, data)

    def copy(self) -> Self:
        result = copy.copy(self)
        # A filter may return a copy on some ranks only, and all must then count their blocks again.
        result.__dict__.pop("_totals", None)
        return result

    @property
    def local(self) -> Blocks:
        """A view of this rank's sorted blocks. Its `decode` method returns them packed."""
        return self.store.get_blocks(self.pattern)

    @property
    def blockings(self) -> tuple[Blocking, Blocking]:
        return self.pattern.row_blocking, self.pattern.col_blocking

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.row_blocking.length, self.pattern.col_blocking.length

    @property
    def row_sizes(self) -> np.ndarray:
        return self.pattern.row_blocking.host_sizes

    @property
    def col_sizes(self) -> np.ndarray:
        return self.pattern.col_blocking.host_sizes

    @property
    def dtype(self) -> np.dtype:
        return self.store.panels.dtype

    @property
    def device(self) -> Device:
        return self.pattern.row_blocking.device

    @property
    def ranks(self) -> Communicator:
        return self.distribution.ranks

    @property
    def symmetric(self) -> bool:
        """Whether the matrix is stored as equal to its transpose."""
        return self.symmetry is Symmetry.SYMMETRIC

    @property
    def hermitian(self) -> bool:
        """Whether the matrix is stored as equal to its adjoint."""
        return self.symmetry is Symmetry.parse("hermitian", self.dtype)

    @functools.cached_property
    def _totals(self) -> tuple[int, int]:
        blocks, store = self.pattern.block_count, self.store
        entries = store.panels.nbytes // self.dtype.itemsize if store.is_flat else self.local.count_entries()
        if self.symmetry:
            rows, cols = self.pattern.get_coordinates()
            sizes = self.pattern.row_blocking.sizes[rows[rows == cols]]
            blocks, entries = 2 * blocks - len(sizes), 2 * entries - int((sizes * sizes).sum())
        return self.ranks.sum(blocks), self.ranks.sum(entries)

    @property
    def nblocks(self) -> int:
        """The number of blocks on all ranks, counting both triangles."""
        return self._totals[0]

    @property
    def nnz(self) -> int:
        """The number of entries in all blocks, counting both triangles."""
        return self._totals[1]

    @property
    def occupancy(self) -> float:
        return self.nnz / max(self.shape[0] * self.shape[1], 1)

    @property
    def nbytes(self) -> int:
        """The size in bytes of this rank's blocks, on the device or spilled."""
        return self.pattern.nbytes + self.store.nbytes


def collect_blocks(blocks: Blocks, symmetry: Symmetry, distribution: Distribution) -> Blocks:
    """Send `blocks` to their owner ranks, and return the local ones in storage format. Collective."""
    parts = distribution.route_to_owners(symmetry.to_upper_triangle(blocks), bool(symmetry))
    return merge_stored_blocks(parts)
