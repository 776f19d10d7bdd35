"""An orthonormal basis, and the solutions of H C = S C E in it, for dense matrices."""

from collections.abc import Callable

import numpy as np

from blocksparse.backend import Device, DeviceArray
from blocksparse.parallel import SERIAL, Communicator
from lsdft.discretization.dense_algebra import (
    apply_reflectors,
    compute_congruence,
    diagonalise_partially,
    factorise_cholesky,
    invert_triangle,
    map_rows,
    multiply_by_triangle,
)
from lsdft.runtime.memory import Footprint

POWER_ITERATIONS = 8


def estimate_eigensolver_bytes(size: int) -> Footprint:
    """`vectors` is resident. `solve` has H, its reduced form, the eigenvectors and two work matrices."""
    matrix_bytes = 8.0 * size**2
    return Footprint(resident=matrix_bytes) + Footprint.for_operation(0.0, 5 * matrix_bytes)


class OrthonormalBasis:
    """The rows of `vectors` span the basis. If S is singular, `min_overlap_eigenvalue` is NaN.

    With `eps_overlap`, they span only the eigenvectors of S whose eigenvalues exceed it. All methods are
    collective, and give identical results on all ranks, also for degenerate eigenvalues.
    """

    def __init__(
        self,
        device: Device,
        overlap: DeviceArray,
        eps_overlap: float | None = None,
        ranks: Communicator = SERIAL,
    ) -> None:
        self._device, self._ranks = device, ranks
        self.vectors, self.min_overlap_eigenvalue, self.is_triangular = ranks.run_on_root(
            lambda: self._orthonormalise(overlap, eps_overlap)
        )

    def __len__(self) -> int:
        return len(self.vectors)

    def _orthonormalise(
        self, overlap: DeviceArray, eps_overlap: float | None
    ) -> tuple[DeviceArray, float, bool]:
        device, xp = self._device, self._device.xp
        vectors, min_eigenvalue = xp.empty((0, len(overlap))), np.nan
        if (factor := factorise_cholesky(overlap)) is not None:
            vectors = invert_triangle(factor)
            iterate = device.asarray(np.random.default_rng(0).normal(size=len(factor)))
            for _ in range(POWER_ITERATIONS):
                iterate = vectors.T @ (vectors @ (iterate / xp.linalg.norm(iterate)))
            min_eigenvalue = 1 / float(xp.linalg.norm(iterate))  # an upper bound
        if eps_overlap is None or min_eigenvalue > 10 * eps_overlap:
            return vectors, min_eigenvalue, True
        values, vectors = xp.linalg.eigh(overlap)
        dropped_count = int((device.to_host(values) <= eps_overlap).sum())
        vectors = device.asarray((vectors[:, dropped_count:] / values[dropped_count:] ** 0.5).T)
        return vectors, float(values[dropped_count]), False

    def compute_eigenvalues(self, hamiltonian: DeviceArray, ranks: Communicator | None = None) -> DeviceArray:
        ranks = ranks or self._ranks
        operator = compute_congruence(ranks, self.vectors, hamiltonian, self.is_triangular)
        return ranks.run_on_root(lambda: self._device.xp.linalg.eigvalsh(operator))

    def solve(self, hamiltonian: DeviceArray, count: int) -> tuple[DeviceArray, DeviceArray]:
        """Return the lowest `count` eigenvalues, and their orbitals as columns."""
        eigenvalues, orbitals = self.diagonalise(hamiltonian, lambda eigenvalues: count, self._ranks)
        return self._device.asarray(eigenvalues[:count]), orbitals.T

    def diagonalise(
        self, hamiltonian: DeviceArray, count_orbitals: Callable[[np.ndarray], int], ranks: Communicator
    ) -> tuple[np.ndarray, DeviceArray]:
        """Return all eigenvalues on the host, and the lowest `count_orbitals(eigenvalues)` orbitals as rows.

        It works in the precision of `hamiltonian`. One of `ranks` solves the standard eigenproblem, and all
        share the transformations before and after it.
        """
        basis = self.vectors.astype(hamiltonian.dtype, copy=False)
        operator = compute_congruence(ranks, basis, hamiltonian, self.is_triangular)
        eigenvalues, vectors, reflectors = ranks.run_on_root(diagonalise_partially, operator, count_orbitals)
        del operator

        def transform_back(rows: DeviceArray) -> DeviceArray:
            rows = apply_reflectors(rows, *reflectors) if reflectors else rows
            return multiply_by_triangle(rows, basis) if self.is_triangular else rows @ basis

        return eigenvalues, map_rows(ranks, transform_back, vectors)
