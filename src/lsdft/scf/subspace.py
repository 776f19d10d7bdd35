"""The update of the occupied orbitals from one SCF step to the next, across a gap.

Orbitals are rows here. The occupied ones, their residual and their orthonormality are in double precision.
The empty ones only span and precondition the corrections, in single. See docs/theory/diagonalisation.md.
"""

from typing import Any

import numpy as np

from blocksparse.backend import DeviceArray, get_array_device
from blocksparse.parallel import Communicator
from lsdft.discretization.dense_algebra import (
    factorise_cholesky,
    invert_triangle,
    map_rows,
    multiply_matrices,
)
from lsdft.runtime.spillable import spillable

MIN_UPDATE_GAP = 0.02  # Hartree
# The relative residuals of a correction before its last preconditioned step, which lowers them tenfold.
RELATIVE_TOLERANCE, EARLY_RELATIVE_TOLERANCE = 0.02, 0.1
MAX_ITERATIONS, MAX_CORRECTIONS = 8, 3  # more would cost about as much as a diagonalisation
MAX_SQUARED_ANGLE = 0.05  # the relative error of the linearisation; a larger one needs another correction
FRONTIER_COUNT, MAX_FRONTIER_ITERATIONS = 8, 40
# The residual norms of the lowest empty orbital, in Hartree. The error of its eigenvalue is quadratic.
LUMO_TOLERANCE, EARLY_LUMO_TOLERANCE = 1e-4, 1e-3
MARGIN_PER_TOLERANCE = 10


class UpdateError(ArithmeticError):
    """The update has failed and the subspace is invalid. All ranks raise it."""


@spillable("_occupied", "_duals", "_empty")
class OccupiedSubspace:
    """It starts from all `orbitals` of a single-precision diagonalisation. All methods are collective."""

    def __init__(
        self,
        ranks: Communicator,
        overlap: DeviceArray,
        eigenvalues: np.ndarray,
        orbitals: DeviceArray,
        count: int,
    ) -> None:
        self._ranks, self._device = ranks, get_array_device(orbitals)
        self._xp = xp = self._device.xp
        self._empty = orbitals[count:].copy()
        self._empty_eigenvalues = self._device.asarray(eigenvalues[count:], np.float32)
        self._frontier = xp.eye(FRONTIER_COUNT, len(orbitals) - count, dtype=np.float32)
        self._orthonormalise(
            overlap, orbitals[:count].astype(float), self._device.asarray(np.diag(eigenvalues[:count]))
        )

    def compute_states(
        self, hamiltonian: DeviceArray, overlap: DeviceArray
    ) -> tuple[np.ndarray, DeviceArray]:
        """Return the eigenvalues, on the host, and the orbitals of the occupied states and one more."""
        eigenvalue, orbital = self._ranks.run_on_root(self._compute_lumo, hamiltonian, overlap)
        return np.r_[self._device.to_host(self._eigenvalues), eigenvalue], self._xp.vstack(
            [self._occupied, orbital]
        )

    def update_orbitals(self, hamiltonian: DeviceArray, overlap: DeviceArray, is_early_step: bool) -> None:
        """Follow the occupied subspace to `hamiltonian`, and prove that it has the lowest eigenvalues."""
        single = hamiltonian.astype(np.float32)
        arguments = (
            hamiltonian,
            overlap,
            single,
            EARLY_RELATIVE_TOLERANCE if is_early_step else RELATIVE_TOLERANCE,
        )
        if not any(self._correct_orbitals(*arguments) for _ in range(MAX_CORRECTIONS)):
            raise UpdateError(f"the subspace is still rotating after {MAX_CORRECTIONS} corrections")
        tolerance = EARLY_LUMO_TOLERANCE if is_early_step else LUMO_TOLERANCE
        self._frontier = self._ranks.run_on_root(self._check_gap, single, overlap, tolerance)

    def _correct_orbitals(
        self, hamiltonian: DeviceArray, overlap: DeviceArray, single: DeviceArray, tolerance: float
    ) -> bool:
        """Take one Newton step. Return whether it was small enough for its linearisation."""
        ranks, xp, occupied, empty = self._ranks, self._xp, self._occupied, self._empty

        def project_hamiltonian(rows: DeviceArray) -> DeviceArray:
            product = rows @ hamiltonian
            block = product @ occupied.T
            product -= block @ self._transform @ self._duals
            return xp.hstack([block, product.astype(np.float32) @ empty.T])

        blocks = map_rows(ranks, project_hamiltonian, occupied)
        block, coupling = blocks[:, : len(occupied)].copy(), blocks[:, len(occupied) :].astype(np.float32)
        del blocks
        self._empty_eigenvalues += float(self._device.to_host(block.diagonal() - self._eigenvalues).mean())
        angles = self._solve_sylvester(single, block.astype(np.float32), coupling, tolerance)
        rotated = occupied + multiply_matrices(ranks, angles, empty)
        block += multiply_matrices(ranks, angles, coupling.T)
        first, second, squared_angle = self._orthonormalise(overlap, rotated, block)
        # A block Householder reflection keeps the empty orbitals orthonormal and orthogonal to the new ones.
        pivots = occupied.astype(np.float32) + multiply_matrices(ranks, first, rotated.astype(np.float32))
        del rotated
        change = multiply_matrices(ranks, angles.T, multiply_matrices(ranks, second, pivots))
        self._empty = xp.subtract(empty, change, out=change)
        return squared_angle < MAX_SQUARED_ANGLE

    def _solve_sylvester(
        self, single: DeviceArray, block: DeviceArray, coupling: DeviceArray, tolerance: float
    ) -> DeviceArray:
        """Solve X H_empty - `block` X = -`coupling` by preconditioned conjugate gradients."""
        ranks, xp, empty = self._ranks, self._xp, self._empty

        def dot(left: DeviceArray, right: DeviceArray) -> float:
            return ranks.max(float(left.ravel().dot(right.ravel())))

        excitations = xp.maximum(self._empty_eigenvalues - block.diagonal()[:, None], MIN_UPDATE_GAP)
        angles, residual = xp.zeros_like(coupling), -coupling
        direction = step = residual / excitations
        norm = initial_norm = dot(step, residual)
        for _ in range(MAX_ITERATIONS):
            if norm <= tolerance**2 * initial_norm:
                return angles + step
            product = map_rows(ranks, lambda rows: rows @ empty @ single @ empty.T, direction)
            product -= multiply_matrices(ranks, block, direction)
            if not (curvature := dot(direction, product)) > 0:
                break
            angles += norm / curvature * direction
            residual -= norm / curvature * product
            step = residual / excitations
            previous_norm, norm = norm, dot(step, residual)
            direction = step + norm / previous_norm * direction
        raise UpdateError("the conjugate gradients have not converged")

    def _orthonormalise(
        self, overlap: DeviceArray, rows: DeviceArray, block: DeviceArray
    ) -> tuple[DeviceArray, DeviceArray, float]:
        """Store the canonical orbitals in the span of `rows`, for which `rows` H = `block` `rows` S.

        With L L^T their overlap, return L^-1, (1 + L)^-T and the weighted mean of the squared angles.
        """
        ranks, xp = self._ranks, self._xp
        self._duals = duals = multiply_matrices(ranks, rows, overlap)
        metric = multiply_matrices(ranks, duals, rows.T)

        def diagonalise_block() -> tuple[Any, ...]:
            if (factor := factorise_cholesky(metric)) is None:
                raise UpdateError("the occupied orbitals are linearly dependent")
            inverse, identity = invert_triangle(factor), xp.eye(len(metric))
            operator = inverse @ block @ factor
            eigenvalues, vectors = xp.linalg.eigh((operator + operator.T) / 2)
            squares = metric - identity
            trace = abs(self._device.to_host(squares.diagonal())).sum()
            squared_angle = float(squares.ravel().dot(squares.ravel())) / max(trace, 1e-9)
            factors = (x.astype(np.float32) for x in (inverse, invert_triangle(factor + identity).T))
            return eigenvalues, vectors.T @ inverse, *factors, squared_angle

        # `_transform` @ `_duals` is `_occupied` @ S.
        self._eigenvalues, self._transform, first, second, squared_angle = ranks.run_on_root(
            diagonalise_block
        )
        self._occupied = multiply_matrices(ranks, self._transform, rows)
        return first, second, squared_angle

    def _check_gap(self, single: DeviceArray, overlap: DeviceArray, tolerance: float) -> DeviceArray:
        """Return the lowest empty states. Raise unless only the occupied eigenvalues lie below them.

        If H - bound S plus a matrix of rank n is positive definite, at most n eigenvalues are lower.
        """
        lumo, frontier = self._find_frontier(single, tolerance)
        bound, homo = lumo - MARGIN_PER_TOLERANCE * tolerance, float(self._eigenvalues[-1])
        if not (lumo - homo > MIN_UPDATE_GAP and bound > homo):
            raise UpdateError(f"the gap is only {lumo - homo:.1e} Ha")
        factor = self._duals.astype(np.float32) * (1 + bound - float(self._eigenvalues[0])) ** 0.5
        matrix = self._xp.multiply(overlap, -bound, dtype=np.float32)
        matrix += single
        matrix += factor.T @ factor
        if factorise_cholesky(matrix, overwrite=True) is None:
            raise UpdateError(f"another state has moved below {bound:.4f} Ha")
        return frontier

    def _find_frontier(self, single: DeviceArray, tolerance: float) -> tuple[float, DeviceArray]:
        """Return the lowest empty eigenvalue and the lowest states in `_empty`, by Davidson's method."""
        xp, empty, new = self._xp, self._empty, self._frontier
        basis = products = new[:0]
        excitations = self._empty_eigenvalues - self._empty_eigenvalues[0] + MIN_UPDATE_GAP
        for _ in range(MAX_FRONTIER_ITERATIONS):
            for _ in range(2):  # the second pass removes the rounding errors of the first
                new = xp.linalg.qr((new - new @ basis.T @ basis).T)[0].T
            basis, products = xp.vstack([basis, new]), xp.vstack([products, new @ empty @ single @ empty.T])
            values, vectors = xp.linalg.eigh(products @ basis.T)
            weights = vectors[:, :FRONTIER_COUNT].T
            frontier = weights @ basis
            residuals = weights @ products - values[:FRONTIER_COUNT, None] * frontier
            if xp.linalg.norm(residuals[0]) < tolerance:
                return float(values[0]), frontier
            new = residuals / excitations
        raise UpdateError("the lowest empty state has not converged")

    def _compute_lumo(self, hamiltonian: DeviceArray, overlap: DeviceArray) -> tuple[float, DeviceArray]:
        orbital = (self._frontier[0] @ self._empty).astype(float)
        orbital -= self._transform @ (self._duals @ orbital) @ self._occupied
        orbital /= (orbital @ overlap @ orbital) ** 0.5
        return float(orbital @ hamiltonian @ orbital), orbital
