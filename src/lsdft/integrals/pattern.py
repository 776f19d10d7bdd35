"""Matrices with one block for each pair of atoms whose functions overlap.

The values of such a matrix are *packed*: its row-major blocks, concatenated in one flat device array.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from blocksparse import Blocking, BlockMatrix, Blocks, Distribution, Symmetry, collect_blocks
from blocksparse.backend import LANES, Device, DeviceArray, atomic_add, kernel, team_sum
from lsdft.runtime.memory import Footprint, split_into_batches
from lsdft.runtime.spillable import spillable


def estimate_pattern_bytes(block_count: float) -> Footprint:
    """Return the size of the rows, columns and offsets, and of the 64-bit arrays of `_layout`."""
    return Footprint(resident=3 * 8 * block_count, spillable=(4 + 4 + 8) * block_count)


@kernel(lanes=16, grain=1 << 60)  # serial on the CPU, for a reproducible order of the sums
def _add_atom_traces(
    block: int,
    lane: int,
    rows: DeviceArray,
    cols: DeviceArray,
    offsets: DeviceArray,
    left: DeviceArray,
    right: DeviceArray,
    traces: DeviceArray,
) -> None:
    total = 0.0
    for index in range(offsets[block] + lane, offsets[block + 1], LANES):
        total += left[index] * right[index]
    total = team_sum(total)
    if lane == 0:
        atomic_add(traces, rows[block], total)
        if cols[block] != rows[block]:
            atomic_add(traces, cols[block], total)


@spillable("rows", "cols", "offsets")
@dataclass(frozen=True)
class BlockPattern:
    """This rank's block k is (rows[k], cols[k]), and starts at offsets[k].

    A symmetric pattern has either block (i, j) or block (j, i), but not both. With k-points, a pair of atoms
    has several blocks: the column atom of block k is displaced by `translations[cells[k]]`, of which the
    first is zero. All those of an atom with itself are stored.
    """

    device: Device
    rows: DeviceArray
    cols: DeviceArray
    offsets: DeviceArray
    row_sizes: NDArray[np.int64]
    col_sizes: NDArray[np.int64]
    symmetric: bool
    distribution: Distribution
    cells: DeviceArray | None = None
    translations: NDArray[np.int64] = field(default_factory=lambda: np.zeros((1, 3), np.int64))
    lattice: NDArray[np.float64] = field(default_factory=lambda: np.eye(3))  # the basis of `translations`

    @cached_property
    def size(self) -> int:
        return int(self.offsets[-1])

    def zeros(self) -> DeviceArray:
        return self.device.allocate(self.size, np.float64, zeroed=True)

    def _select_diagonal_blocks(self) -> DeviceArray:
        return (self.rows == self.cols) & (True if self.cells is None else self.cells == 0)

    @cached_property
    def diagonal_atoms(self) -> NDArray[np.int64]:
        return self.device.to_host(self.rows[self._select_diagonal_blocks()])

    @cached_property
    def diagonal_indices(self) -> DeviceArray:
        """The packed indices of the entries of the diagonal blocks, in the order of `diagonal_atoms`."""
        return self._list_square_entries(self._select_diagonal_blocks())

    @cached_property
    def _self_indices(self) -> DeviceArray:
        """The packed indices of the blocks of an atom with itself or its images."""
        return (
            self.diagonal_indices if self.cells is None else self._list_square_entries(self.rows == self.cols)
        )

    def _list_square_entries(self, block_mask: DeviceArray) -> DeviceArray:
        offsets = self.device.to_host(self.offsets[:-1][block_mask])
        lengths = self.row_sizes[self.device.to_host(self.rows[block_mask])] ** 2
        shifts = np.repeat(offsets - (np.cumsum(lengths) - lengths), lengths)
        return self.device.asarray(shifts + np.arange(lengths.sum()))

    def pack_block_diagonal(self, atom_blocks: Sequence[NDArray[np.float64]]) -> DeviceArray:
        packed, local_blocks = self.zeros(), [atom_blocks[atom].ravel() for atom in self.diagonal_atoms]
        packed[self.diagonal_indices] = self.device.asarray(np.concatenate([np.empty(0), *local_blocks]))
        return packed

    def double_off_diagonal(self, packed: DeviceArray) -> DeviceArray:
        """Return a copy with the off-diagonal blocks doubled, so that its sum covers both triangles."""
        result = 2 * packed
        result[self._self_indices] = packed[self._self_indices]
        return result

    def compute_product_trace(self, left: DeviceArray, right: DeviceArray) -> float:
        """Return tr(left right) of two symmetric matrices."""
        # CuPy's `dot` makes a temporary as large as its arguments.
        batches = split_into_batches(self.device, self.size, 8 * self.size)
        first, *others = (left[entries].dot(right[entries]) for entries in batches)
        local_trace = 2 * sum(others, first) - left[self._self_indices].dot(right[self._self_indices])
        return self.distribution.ranks.sum(float(local_trace))

    def compute_atom_traces(self, left: DeviceArray, right: DeviceArray) -> NDArray[np.float64]:
        """Return each atom's contribution to tr(left right), on the host."""
        traces, rows = self.device.xp.zeros(len(self.row_sizes)), self.rows
        _add_atom_traces(self.device, len(rows), rows, self.cols, self.offsets, left, right, traces)
        return self.distribution.ranks.sum(self.device.to_host(traces))

    def to_matrix(self, packed: DeviceArray) -> BlockMatrix:
        self._check_gamma_point()
        symmetry = Symmetry.parse(self.symmetric, packed.dtype)
        blocks = collect_blocks(self._layout.with_data(packed), symmetry, self.distribution)
        return BlockMatrix(symmetry.symmetrise_diagonal(blocks), symmetry, self.distribution)

    def from_matrix(self, matrix: BlockMatrix) -> DeviceArray:
        return matrix.packed(self.rows, self.cols)

    def to_dense(self, packed: DeviceArray) -> DeviceArray:
        """Return the symmetric matrix `packed` as a square array, replicated on every rank."""
        self._check_gamma_point()
        triangle = self.to_stack(packed)
        return triangle + triangle.T

    def to_stack(self, packed: DeviceArray) -> DeviceArray:
        """Collective. Return the dense matrices of all `translations`, one below the other.

        For a symmetric pattern, it is the part that gives the matrix when its transpose is added.
        """
        values = 0.5 * self.double_off_diagonal(packed) if self.symmetric else packed
        return self.distribution.ranks.sum(self._layout.with_data(values).to_dense())

    def _check_gamma_point(self) -> None:
        if self.cells is not None:
            raise ValueError("A matrix that is stored by lattice vector has no single square form.")

    def from_dense(self, array: DeviceArray) -> DeviceArray:
        """Return this rank's blocks of the square `array`, or of one for each translation, packed."""
        packed = self.device.xp.empty(self.size)
        self._layout.view_dense(self.device.asarray(array)).copy_to(self._layout.with_data(packed))
        return packed

    @cached_property
    def _layout(self) -> Blocks:
        """The blocks without entries. The public constructors would validate the indices at every call."""
        heights = Blocking(np.tile(self.row_sizes, len(self.translations)), self.device)
        widths = Blocking(self.col_sizes, self.device)
        rows, cols = self.rows.astype(np.int64), self.cols.astype(np.int64)
        if self.cells is not None:
            rows += self.cells * len(self.row_sizes)
        return Blocks(heights, widths, rows, cols, self.offsets[:-1], widths.sizes[cols], None)
