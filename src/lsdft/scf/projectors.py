"""Sparse points for direct minimisation at linear cost: projectors in the orthonormal basis."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from typing import Any, Self

import numpy as np

import blocksparse as bs
from lsdft.discretization.base import Discretization
from lsdft.integrals.matrix import AOMatrix, sum_matrices
from lsdft.scf.manifold import Point, Vector
from lsdft.scf.solvers import NO_GAP, NoGapError, Purification
from lsdft.state import ElectronicState

PERTURBATION_SIZES = (0.01, 0.05, 0.25)  # Hartree, of the random diagonal that splits degenerate eigenvalues
EXCITATION_SHIFT = 0.05  # Hartree; it keeps the preconditioner positive without a gap
CG_TOLERANCE = 0.1  # relative
MAX_CG_ITERATIONS = 30
GAP_TOLERANCE = 1e-6  # relative to the width of the spectrum


class Projectors(Point):
    """A vector has, for each channel, a symmetric matrix X = P X Q + Q X P, where Q = 1 - P.

    `mu` is near each channel's gap. It keeps the preconditioner positive on the filter's errors.
    """

    entropy_term = 0.0

    def __init__(
        self,
        discretization: Discretization,
        solver: Purification,
        projectors: Sequence[bs.BlockMatrix],
        mu: Sequence[float],
    ) -> None:
        self._discretization, self._solver, self._projectors, self._mu = (
            discretization,
            solver,
            projectors,
            mu,
        )
        self.eps, self.occupancy = solver.eps, projectors[0].occupancy
        self._capacity = 2 / discretization.spin_count

    @classmethod
    def from_matrices(
        cls, discretization: Discretization, solver: Purification, build_matrix: Callable[[int], AOMatrix]
    ) -> Self:
        """Return the lowest eigenstates of each matrix, after a perturbation."""
        results = [
            _purify_with_perturbation(solver, solver.transform_operator(build_matrix(spin)), round(count))
            for spin, count in enumerate(discretization.state_counts)
        ]
        return cls(discretization, solver, [x.density for x in results], [x.mu for x in results])

    def _multiply_filtered(self, a: bs.BlockMatrix, b: bs.BlockMatrix, **options: Any) -> bs.BlockMatrix:
        return bs.multiply_unchecked(a, b, self.eps, statistics=self._solver.statistics, **options)

    def _project_matrix(self, spin: int, matrix: bs.BlockMatrix) -> tuple[bs.BlockMatrix, bs.BlockMatrix]:
        """P M Q + Q M P, and the symmetric part of P M."""
        projector = self._projectors[spin]
        product = self._multiply_filtered(projector, matrix)
        occupied = self._multiply_filtered(product, projector, symmetric="hermitian")
        product = product.symmetrised()
        return (product - occupied) * 2.0, product

    def build_density_matrices(self) -> list[AOMatrix]:
        return list(map(self._solver.back_transform_density, self._projectors))

    def build_dense_projectors(self) -> list[AOMatrix]:
        """-S P S for each channel, whose lowest eigenstates are the occupied ones."""
        overlap = self._discretization.overlap
        dense = overlap.to_dense()
        matrices = map(self._solver.back_transform_to_dense, self._projectors)
        return [AOMatrix(overlap.pattern, -dense @ matrix @ dense) for matrix in matrices]

    def compute_gradient(self, matrices: Sequence[AOMatrix]) -> None:
        self._distances, gradients = [], []  # |F - mu| in the occupied and in the empty block
        for spin, matrix in enumerate(matrices):
            fock = self._solver.transform_operator(matrix).shift(-self._mu[spin])
            gradient, product = self._project_matrix(spin, fock)
            gradients.append(gradient * self._capacity)
            self._distances.append(fock - product * 2.0)
        self.gradient = Vector(gradients)

    def dot(self, step: Vector, gradient: Vector) -> float:
        return float(sum(a.dot(b) for a, b in zip(step.parts, gradient.parts, strict=True)))

    def precondition_gradient(self, gradient: Vector) -> Vector:
        steps = (
            self._solve_sylvester(s, self._project_matrix(s, x)[0]) for s, x in enumerate(gradient.parts)
        )
        return Vector([step / self._capacity for step in steps])

    def _solve_sylvester(self, spin: int, residual: bs.BlockMatrix) -> bs.BlockMatrix:
        """Solve A X + X A + shift X = `residual` by conjugate gradients, with A = |F - mu|."""
        square = initial_square = residual.dot(residual)
        solution, direction = residual * 0.0, residual
        for iteration in range(MAX_CG_ITERATIONS):
            if square <= CG_TOLERANCE**2 * initial_square:
                break
            product = self._multiply_filtered(self._distances[spin], direction, alpha=2.0).symmetrised()
            product = product + direction * EXCITATION_SHIFT
            if not (curvature := direction.dot(product)) > 0:  # an occupied state is far above an empty one
                return solution if iteration else direction
            solution = solution + direction * (square / curvature)
            residual = residual - product * (square / curvature)
            previous_square, square = square, residual.dot(residual)
            direction = residual + direction * (square / previous_square)
        return solution

    def get_step_size(self, step: Vector) -> float:
        return max((max(map(abs, bs.spectral_bounds(x, 0.1))) for x in step.parts if x.norm()), default=0.0)

    def take_step(self, step: Vector) -> tuple[Self, Vector]:
        """McWeeny's iteration rounds P + X to the nearest projector."""
        projectors = [
            bs.mcweeny(
                p + self._project_matrix(spin, x)[0], None, self.eps, statistics=self._solver.statistics
            )
            if p.norm() > 0.5
            else p
            for spin, (p, x) in enumerate(zip(self._projectors, step.parts, strict=True))
        ]
        point = type(self)(self._discretization, self._solver, projectors, self._mu)
        return point, Vector(projectors) - Vector(self._projectors)

    def store_spectrum(self, state: ElectronicState) -> None:
        """Set the gap edges. Each is a lowest eigenvalue, after the other block is shifted up by 1."""
        state.gap_edges = []
        for projector, distance, mu in zip(self._projectors, self._distances, self._mu, strict=True):
            count = round(projector.trace())
            lower_gap = (
                bs.spectral_bounds((distance - projector).shift(1.0), GAP_TOLERANCE)[0] if count else inf
            )
            has_empty = count < projector.shape[0]
            upper_gap = bs.spectral_bounds(distance + projector, GAP_TOLERANCE)[0] if has_empty else inf
            state.gap_edges.append((mu - lower_gap, mu + upper_gap))
        state.mu = float(np.mean([x for x in state.gap_edges[0] or () if np.isfinite(x)]))

    def compute_energy_weighted_density(self, matrices: Sequence[AOMatrix]) -> AOMatrix:
        channels = []
        for projector, matrix in zip(self._projectors, matrices, strict=True):
            product = self._multiply_filtered(projector, self._solver.transform_operator(matrix))
            product = self._multiply_filtered(product, projector, symmetric="hermitian")
            channels.append(self._solver.back_transform_density(product))
        return sum_matrices(channels)


def _purify_with_perturbation(solver: Purification, matrix: bs.BlockMatrix, count: int) -> bs.DensityResult:
    diagonal = matrix.device.asarray(np.random.default_rng(0).uniform(-1, 1, matrix.shape[0]))
    for size in PERTURBATION_SIZES:
        perturbation = matrix.identity_like()
        perturbation.set_diagonal(size * diagonal)
        with suppress(bs.ConvergenceError):
            purification = bs.DensitySolver(None, solver.eps, statistics=solver.statistics)
            return purification.solve(matrix + perturbation, count)
    raise NoGapError(NO_GAP.format("even after a perturbation"))
