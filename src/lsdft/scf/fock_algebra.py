"""The matrix products and the DIIS vectors of Fock mixing, for dense and for long-ranged matrices."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Protocol

import numpy as np

import blocksparse as bs
from blocksparse.backend import DeviceArray
from blocksparse.parallel import SERIAL
from lsdft.discretization.base import Discretization
from lsdft.discretization.orthonormal_basis import POWER_ITERATIONS
from lsdft.integrals.matrix import AOMatrix, SparseChannels
from lsdft.scf.mixing import PulayMixer
from lsdft.scf.solvers import Purification
from lsdft.state import ElectronicState

COARSE_FILTER = 1e-4  # of products that are needed to a few digits, relative to a block row of order 1
IDEMPOTENCY_FILTER_SCALE = 0.02  # of the solver's filter, for the products that measure its error


class FockAlgebra(Protocol):
    """All methods are collective. A vector has all spin channels."""

    diis: PulayMixer

    def to_vector(self, matrices: Sequence[AOMatrix]) -> Any: ...

    def from_vector(self, vector: Any) -> list[AOMatrix]: ...

    def to_block_matrix(self, matrix: AOMatrix) -> bs.BlockMatrix:
        """Return `matrix` in the blocking that multiplies fastest."""
        return matrix.to_block_matrix()

    def compute_errors(self, get_change: Callable[[int], AOMatrix], state: ElectronicState) -> Any:
        """Return the commutators of F and P in the orthonormal basis, with the norm of one triangle.

        P commutes with the input, so taking the change of F only removes the solver's truncation error.
        Smeared occupations can be wrong while F and P commute, which the anticommutator detects.
        """
        ...

    def compute_energy_weighted_density(self, density: AOMatrix, fock: AOMatrix) -> DeviceArray:
        """Return one spin channel's P F P, or with smearing P F S^-1, packed."""
        ...


class DenseAlgebra(FockAlgebra):
    """A vector is the concatenation of lower triangles."""

    def __init__(self, discretization: Discretization, is_smeared: bool) -> None:
        self._discretization, self._is_smeared = discretization, is_smeared
        self._xp, self._basis = discretization.device.xp, discretization.orthonormal_basis
        self._lower_mask = self._xp.tri(discretization.function_count, dtype=bool)
        self.diis = PulayMixer(SERIAL)  # the matrices are replicated

    def to_vector(self, matrices: Sequence[AOMatrix]) -> DeviceArray:
        return self._xp.concatenate([matrix.to_dense()[self._lower_mask] for matrix in matrices])

    def from_vector(self, vector: DeviceArray) -> list[AOMatrix]:
        matrices = []
        for triangle in vector.reshape(self._discretization.spin_count, -1):
            array = self._xp.zeros(self._lower_mask.shape)
            array[self._lower_mask] = triangle
            array += self._xp.tril(array, -1).T
            matrices.append(self._discretization.from_dense(array))
        return matrices

    def compute_errors(self, get_change: Callable[[int], AOMatrix], state: ElectronicState) -> DeviceArray:
        basis, errors = self._basis.vectors, []
        for spin, density in enumerate(state.density_matrices):
            product = basis @ get_change(spin).to_dense()
            product = product @ density.to_dense()
            product = product @ self._discretization.overlap.to_dense()
            product = product @ basis.T
            product = product + product.T if self._is_smeared else product - product.T
            errors.append(product[self._lower_mask[: len(basis), : len(basis)]])
        return self._xp.concatenate(errors)

    def compute_energy_weighted_density(self, density: AOMatrix, fock: AOMatrix) -> DeviceArray:
        compute = self._discretization.compute_energy_weighted_density
        return density.pattern.from_dense(compute(density.to_dense(), fock.to_dense(), self._is_smeared))


class SparseAlgebra(FockAlgebra):
    """The errors vanish with the change of F, so they need only a coarse filter relative to that."""

    def __init__(self, discretization: Discretization, solver: Purification) -> None:
        self._discretization, self._solver, self._is_smeared = discretization, solver, solver.temperature > 0
        self._blocking, self._overlap, factors = solver.get_overlap_factors()
        self.diis = PulayMixer(SERIAL, store=lambda vector: vector)  # a `BlockMatrix` spills and sums itself
        factors = [factor.filter(COARSE_FILTER / 10) for factor in factors]
        self._basis = reduce(lambda a, b: self._multiply(a, b, COARSE_FILTER), factors)
        self._dual_basis = self._multiply(self._overlap, self._basis, COARSE_FILTER)
        iterate = discretization.device.asarray(np.random.default_rng(0).normal(size=self._basis.shape[0]))
        transpose = self._basis.T
        for _ in range(POWER_ITERATIONS):
            iterate = self._basis @ (transpose @ (iterate / (iterate * iterate).sum() ** 0.5))
        discretization.min_overlap_eigenvalue = discretization.ranks.max(
            float((iterate * iterate).sum()) ** -0.5
        )

    def _multiply(self, a: bs.BlockMatrix, b: bs.BlockMatrix, eps: float, **options: Any) -> bs.BlockMatrix:
        return bs.multiply_unchecked(a, b, eps, statistics=self._solver.statistics, **options)

    def to_vector(self, matrices: Sequence[AOMatrix]) -> SparseChannels:
        return SparseChannels([matrix.to_block_matrix() for matrix in matrices])

    def from_vector(self, vector: SparseChannels) -> list[AOMatrix]:
        return list(map(self._discretization.from_block_matrix, vector.matrices))

    def to_block_matrix(self, matrix: AOMatrix) -> bs.BlockMatrix:
        return self._blocking.to_block_matrix(matrix)

    def _coarsen_matrix(self, matrix: bs.BlockMatrix) -> bs.BlockMatrix:
        return self.to_block_matrix(AOMatrix(self._discretization.pattern, matrix.filter(COARSE_FILTER / 10)))

    def compute_errors(self, get_change: Callable[[int], AOMatrix], state: ElectronicState) -> SparseChannels:
        errors = []
        for spin, density in enumerate(state.density_matrices):
            product = get_change(spin).to_block_matrix()
            scale = product.norm() / len(product.row_sizes) ** 0.5 or 1.0
            product = self._multiply(
                self._basis, self._coarsen_matrix(product / scale), COARSE_FILTER, transpose_a=True
            )
            occupied = self._multiply(
                self._coarsen_matrix(density.to_block_matrix()), self._dual_basis, COARSE_FILTER
            )
            product = self._multiply(product, occupied, COARSE_FILTER)
            errors.append(product.symmetrised(self._is_smeared or "antisymmetric") * (2**0.5 * scale))
        return SparseChannels(errors)

    def compute_energy_weighted_density(self, density: AOMatrix, fock: AOMatrix) -> DeviceArray:
        eps, matrix = self._solver.eps, self.to_block_matrix(density)
        product, factors = self._multiply(matrix, self.to_block_matrix(fock), eps), [matrix]
        scale = self._discretization.spin_count / 2
        if self._is_smeared:
            factors, scale = self._solver.get_overlap_factors()[2], 1.0
            factors = factors + factors[::-1]
        for factor in factors[:-1]:
            product = self._multiply(product, factor, eps)
        # With smearing it is symmetric only at self-consistency.
        pattern, symmetric = (
            (self._overlap.to_general(), False) if self._is_smeared else (self._overlap, True)
        )
        product = self._multiply(
            product, factors[-1], eps, symmetric=symmetric, c=pattern, beta=0.0, keep_pattern=True
        )
        return self._blocking.to_ao_matrix(product.symmetrised(), self._discretization, scale).to_packed()


def compute_mcweeny_correction(
    state: ElectronicState,
    build_matrix: Callable[[int], AOMatrix],
    eps: float,
    convert: Callable[[AOMatrix], bs.BlockMatrix] = AOMatrix.to_block_matrix,
) -> float:
    """The energy change of one McWeeny step. With it, the energy is quadratic in the filter's error.

    It is tr G (P S P - P) with G = F - 2 F P S, whose small blocks do not matter. `eps` is the filter.
    """
    correction, overlap, eps = 0.0, convert(state.discretization.overlap), IDEMPOTENCY_FILTER_SCALE * eps
    for spin, matrix in enumerate(state.density_matrices):
        density, weights = convert(matrix), convert(build_matrix(spin))
        occupation = bs.multiply_unchecked(density, overlap, eps, alpha=state.spin_count / 2)
        weights = bs.multiply_unchecked(
            weights, occupation, COARSE_FILTER, alpha=-2.0, c=weights
        ).symmetrised()
        square = bs.multiply_unchecked(
            occupation, density, eps, symmetric=True, c=weights, beta=0.0, keep_pattern=True
        )
        correction += square.dot(weights) - density.dot(weights)
    return correction
