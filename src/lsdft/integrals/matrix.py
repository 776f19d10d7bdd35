"""The matrix type that terms, states, mixers and solvers exchange."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blocksparse import Blocking, BlockMatrix, Distribution, round_matrix
from blocksparse.backend import DeviceArray, HostArray
from lsdft.integrals.pair_sample import PairSample
from lsdft.integrals.pattern import BlockPattern
from lsdft.runtime.spillable import spillable
from lsdft.system.structure import System

# At the default filter, a density matrix extends to where the most diffuse functions overlap by exp(-this).
DENSITY_DECAY = 70.0
SINGLE_PRECISION = 1e-6  # relative to the norm of a block row


@spillable("_packed")
class AOMatrix:
    """An immutable symmetric matrix in the atomic-orbital basis, in the storage that its kernels use.

    A flat array of `values` is packed in `pattern`: it is distributed over the ranks, and can spill while
    nothing else references it. A square array is dense: it is replicated, and stays on the device.
    A symmetric `BlockMatrix` with a block for each pair of atoms is long-ranged: it has its own pattern.
    A sum has the storage of the operand with the longer range.
    """

    def __init__(self, pattern: BlockPattern, values: DeviceArray | BlockMatrix) -> None:
        self.pattern, dimension_count = pattern, 0 if isinstance(values, BlockMatrix) else values.ndim
        self.is_packed, self.is_dense = dimension_count == 1, dimension_count == 2
        self._unpacked: Any = None if self.is_packed else values
        self._packed: Any = values if self.is_packed else None

    def to_packed(self) -> DeviceArray:
        """Return this rank's blocks of `pattern`, read-only. Collective for a long-ranged matrix."""
        if self.is_dense:
            return self.pattern.from_dense(self._unpacked)
        if (packed := self._packed) is None:
            self._packed = packed = self.pattern.from_matrix(self._unpacked)
        return packed

    def to_dense(self) -> DeviceArray:
        """Collective. Return the square array on every rank, read-only if the matrix `is_dense`."""
        if self.is_packed:
            return self.pattern.to_dense(self._packed)
        return self._unpacked if self.is_dense else self._unpacked.to_dense()

    def to_block_matrix(self) -> BlockMatrix:
        """Collective. Return the matrix with one block for each pair of atoms."""
        pattern = self.pattern
        if self.is_packed:
            return pattern.to_matrix(self._packed)
        if not self.is_dense:
            return self._unpacked.copy()
        placement: Any = {"device": pattern.device, "comm": pattern.distribution}
        return BlockMatrix.from_dense(self._unpacked, pattern.row_sizes, True, **placement)

    def _convert_operands(self, other: "AOMatrix") -> tuple[Any, Any]:
        if self.is_packed and other.is_packed:
            return self._packed, other._packed
        if self.is_dense or other.is_dense:
            return self.to_dense(), other.to_dense()
        return self.to_block_matrix(), other.to_block_matrix()

    def __add__(self, other: "AOMatrix") -> "AOMatrix":
        left, right = self._convert_operands(other)
        return AOMatrix(self.pattern, left + right)

    def __sub__(self, other: "AOMatrix") -> "AOMatrix":
        left, right = self._convert_operands(other)
        return AOMatrix(self.pattern, left - right)

    def __mul__(self, factor: float) -> "AOMatrix":
        return AOMatrix(self.pattern, (self._packed if self.is_packed else self._unpacked) * float(factor))

    def perturb_diagonal(self, size: float, seed: int) -> "AOMatrix":
        """Return a copy with random numbers up to `size` added to the diagonal."""
        sizes = self.pattern.row_sizes
        shifts = np.random.default_rng(seed).uniform(-size, size, sizes.sum())
        blocks = list(map(np.diag, np.split(shifts, np.cumsum(sizes)[:-1])))
        return self + AOMatrix(self.pattern, self.pattern.pack_block_diagonal(blocks))

    def dot(self, other: "AOMatrix") -> float:
        """Collective. Return tr(self other)."""
        if self.is_packed or other.is_packed:
            return self.pattern.compute_product_trace(self.to_packed(), other.to_packed())
        left, right = self._convert_operands(other)
        return float(left.dot(right) if isinstance(left, BlockMatrix) else left.ravel().dot(right.ravel()))

    def dot_by_atom(self, other: "AOMatrix") -> NDArray[np.float64]:
        """Collective. Return each atom's contribution to tr(self other), on the host.

        Unless both are dense, one of them must be zero outside `pattern`.
        """
        pattern = self.pattern
        if not (self.is_dense and other.is_dense):
            return pattern.compute_atom_traces(self.to_packed(), other.to_packed())
        diagonal = pattern.device.to_host((self._unpacked * other._unpacked).sum(axis=1))
        return np.add.reduceat(diagonal, np.cumsum(pattern.row_sizes) - pattern.row_sizes)


def sum_matrices(matrices: Sequence[AOMatrix]) -> AOMatrix:
    """Return the sum of `matrices`. A single matrix is not copied."""
    first, *others = matrices
    return sum(others, first)


@dataclass(frozen=True)
class SparseChannels:
    """A `BlockMatrix` for each spin channel, with the arithmetic of an array that has a leading spin axis."""

    matrices: Sequence[BlockMatrix]

    def __add__(self, other: Any) -> "SparseChannels":
        if not isinstance(other, SparseChannels):  # the start of the built-in `sum`
            return self
        return SparseChannels([a + b for a, b in zip(self.matrices, other.matrices, strict=True)])

    def __sub__(self, other: "SparseChannels") -> "SparseChannels":
        return SparseChannels([a - b for a, b in zip(self.matrices, other.matrices, strict=True)])

    def __mul__(self, factor: float) -> "SparseChannels":
        return SparseChannels([matrix * factor for matrix in self.matrices])

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, divisor: float) -> "SparseChannels":
        return self * (1 / divisor)

    def dot(self, other: "SparseChannels") -> float:
        """Collective."""
        return sum(a.dot(b) for a, b in zip(self.matrices, other.matrices, strict=True))

    def astype(self, dtype: Any) -> "SparseChannels":
        """Collective. Single precision is relative to the matrix, so small blocks take fewer bytes."""
        if dtype != np.float32:
            return self
        tolerances = (SINGLE_PRECISION * x.norm() / len(x.row_sizes) ** 0.5 for x in self.matrices)
        return SparseChannels(
            [round_matrix(x.filter(eps), eps) for x, eps in zip(self.matrices, tolerances, strict=True)]
        )

    def load(self) -> "SparseChannels":
        """As for a `SpillableArray`. The matrices load their own blocks."""
        return self


def count_long_ranged_entries(system: System, sample: PairSample, sizes: NDArray[np.int64]) -> float:
    """Estimate one rank's entries in both triangles of a density matrix, with `sizes` functions per kind."""
    radius = np.sqrt(2 * DENSITY_DECAY / min(kind.min_exponent for kind in system.kinds))
    return float(sizes @ sample.count_nearest_images(np.full((len(sizes), len(sizes)), radius)) @ sizes)


def permute_blocks(matrix: BlockMatrix, order: HostArray, distribution: Distribution) -> BlockMatrix:
    """Collective. Return the square matrix whose block (i, j) is block (`order[i]`, `order[j]`)."""
    blocks, blocking = matrix.local, Blocking(matrix.row_sizes[order], matrix.device)
    indices = matrix.device.asarray(np.argsort(order))
    rows, cols = indices[blocks.rows], indices[blocks.cols]
    permuted = replace(blocks, row_blocking=blocking, col_blocking=blocking, rows=rows, cols=cols)
    return BlockMatrix.assemble_blocks(permuted.copy_norms_from(blocks), matrix.symmetry, distribution)
