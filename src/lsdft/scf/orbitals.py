"""Dense points for direct minimisation: rotations of orbitals, and with smearing, ensembles."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from blocksparse.backend import DeviceArray
from lsdft.discretization.base import Discretization
from lsdft.discretization.dense_algebra import diagonalise_matrices
from lsdft.integrals.matrix import AOMatrix
from lsdft.scf.manifold import Point, Vector
from lsdft.scf.occupations import Floats, compute_entropy, compute_fermi_occupations, find_gap_edges
from lsdft.state import Eigenstates, ElectronicState

MIN_EXCITATION_ENERGY = 0.05  # Hartree, in the preconditioner: the interaction stiffens lower excitations
LEVEL_SHIFT = 0.02  # Hartree per electron; small clusters of Fe and Ni take the fewest steps near this
DEGENERACY_TOLERANCE = 1e-8  # Hartree


class DensePoint(Point):
    """Orbitals, as columns in the atomic-orbital basis, and occupations from 0 to 1, for each channel."""

    eps, occupancy, entropy_term = 0.0, 1.0, 0.0
    _orbitals: list[DeviceArray]
    _occupations: list[Floats]

    def __init__(self, discretization: Discretization) -> None:
        self._discretization, self._device = discretization, discretization.device
        self._xp, self._capacity = discretization.device.xp, 2 / discretization.spin_count

    def duplicate_channel(self, discretization: Discretization) -> Self:
        """Return the same restricted state in a `discretization` with two channels."""
        raise NotImplementedError

    def _build_density(self, spin: int) -> DeviceArray:
        count = int(np.count_nonzero(occupations := self._occupations[spin]))
        factor = self._orbitals[spin][:, :count] * self._device.asarray(occupations[:count] ** 0.5)
        return self._capacity * (factor @ factor.T)

    def build_density_matrices(self) -> list[AOMatrix]:
        return [self._discretization.from_dense(self._build_density(s)) for s in range(len(self._orbitals))]

    def dot(self, step: Vector, gradient: Vector) -> float:
        products = (float((a * b).sum()) for a, b in zip(step.parts, gradient.parts, strict=False))
        return float(self._discretization.ranks.max(sum(products)))

    def compute_energy_weighted_density(self, matrices: Sequence[AOMatrix]) -> AOMatrix:
        compute, is_smeared = self._discretization.compute_energy_weighted_density, isinstance(self, Ensemble)
        total: Any = sum(
            compute(self._build_density(s), x.to_dense(), is_smeared) for s, x in enumerate(matrices)
        )
        return self._discretization.from_dense(total)

    def _set_spectrum(
        self, state: ElectronicState, eigenvalues: Sequence[Floats], orbitals: Sequence[DeviceArray]
    ) -> None:
        state.gap_edges = list(map(find_gap_edges, eigenvalues, self._occupations))
        state.eigenstates = []
        for values, occupations, vectors in zip(eigenvalues, self._occupations, orbitals, strict=True):
            order = np.argsort(values, kind="stable")
            vectors = vectors[:, self._device.asarray(order)]
            state.eigenstates.append(Eigenstates(values[order], self._capacity * occupations[order], vectors))


class Determinant(DensePoint):
    """The first orbitals are occupied. A vector has the angles between empty and occupied orbitals.

    The orbitals move along geodesics and are never canonicalised, which transports vectors in parallel.
    """

    def __init__(self, discretization: Discretization, orbitals: Sequence[DeviceArray]) -> None:
        super().__init__(discretization)
        self._orbitals, self._counts = list(orbitals), list(map(round, discretization.state_counts))
        self._occupations = [1.0 * (np.arange(orbitals[0].shape[1]) < count) for count in self._counts]

    @classmethod
    def from_matrices(cls, discretization: Discretization, matrices: Sequence[AOMatrix]) -> Self:
        """Return the lowest eigenstates of each matrix."""
        basis = discretization.orthonormal_basis
        return cls(discretization, [basis.solve(x.to_dense(), len(basis))[1] for x in matrices])

    def duplicate_channel(self, discretization: Discretization) -> Self:
        return type(self)(discretization, 2 * self._orbitals)

    def compute_gradient(self, matrices: Sequence[AOMatrix]) -> None:
        self._blocks, gradients = [], []
        vars(self).pop("_canonical", None)
        for orbitals, count, matrix in zip(self._orbitals, self._counts, matrices, strict=True):
            fock = orbitals.T @ matrix.to_dense() @ orbitals
            self._blocks.append((fock[:count, :count], fock[count:, count:]))
            gradients.append(2 * self._capacity * fock[count:, :count])
        self.gradient = Vector(gradients)

    @cached_property
    def _canonical(self) -> list[tuple[Any, Any]]:
        """For each channel, the eigenvalues and eigenvectors of the occupied and of the empty block."""
        ranks = self._discretization.ranks
        occupied, empty = (diagonalise_matrices(ranks, blocks) for blocks in zip(*self._blocks, strict=True))
        return list(zip(occupied, empty, strict=True))

    def precondition_gradient(self, gradient: Vector) -> Vector:
        steps = []
        for part, ((lower, occupied), (upper, empty)) in zip(gradient.parts, self._canonical, strict=True):
            excitations = self._xp.maximum(upper[:, None] - lower, MIN_EXCITATION_ENERGY)
            steps.append(
                empty @ (empty.T @ part @ occupied / (2 * self._capacity * excitations)) @ occupied.T
            )
        return Vector(steps)

    def get_step_size(self, step: Vector) -> float:
        squares = (float(self._xp.linalg.eigvalsh(x.T @ x)[-1]) for x in step.parts if x.size)
        return float(self._discretization.ranks.max(max(squares, default=0.0))) ** 0.5

    def take_step(self, step: Vector) -> tuple[Self, Vector]:
        xp, new_orbitals = self._xp, []
        for orbitals, count, part in zip(self._orbitals, self._counts, step.parts, strict=True):
            if part.size:
                left, angles, right = xp.linalg.svd(part, full_matrices=False)
                occupied, empty = orbitals[:, :count] @ right.T, orbitals[:, count:] @ left
                cosines, sines = xp.cos(angles) - 1, xp.sin(angles)
                changes = (
                    (occupied * cosines + empty * sines) @ right,
                    (empty * cosines - occupied * sines) @ left.T,
                )
                orbitals = orbitals + xp.hstack(changes)
            new_orbitals.append(orbitals)
        return type(self)(self._discretization, new_orbitals), step

    def store_spectrum(self, state: ElectronicState) -> None:
        eigenvalues, canonical = [], []
        for orbitals, count, (occupied, empty) in zip(
            self._orbitals, self._counts, self._canonical, strict=True
        ):
            eigenvalues.append(self._device.to_host(self._xp.concatenate([occupied[0], empty[0]])))
            canonical.append(
                self._xp.hstack([orbitals[:, :count] @ occupied[1], orbitals[:, count:] @ empty[1]])
            )
        self._set_spectrum(state, eigenvalues, canonical)
        state.mu = float(np.mean([x for x in state.gap_edges[0] or () if np.isfinite(x)]))


class Ensemble(DensePoint):
    """The occupations f(H) of a free matrix H, held as X = H - `LEVEL_SHIFT` P in the orthonormal basis.

    Occupations change with H on the scale of kT, but with X only on the scale of the level shift. A gradient
    is the derivative with respect to f, and a step has the changes of f and then those of X.
    """

    def __init__(
        self, discretization: Discretization, temperature: float, x_parts: Sequence[DeviceArray]
    ) -> None:
        super().__init__(discretization)
        self._temperature, self._x_parts = temperature, list(x_parts)
        self._shift = LEVEL_SHIFT * self._capacity
        eigenvalues, self._vectors = zip(*diagonalise_matrices(discretization.ranks, x_parts), strict=True)
        self._eigenvalues = list(map(self._device.to_host, eigenvalues))
        self._occupations, self._mu = _compute_occupations(
            discretization, self._eigenvalues, temperature, self._shift
        )
        self.entropy_term = -temperature * self._capacity * sum(map(compute_entropy, self._occupations))
        self._occupation_matrices = [
            vectors * self._device.asarray(occupations) @ vectors.T
            for vectors, occupations in zip(self._vectors, self._occupations, strict=True)
        ]

    @classmethod
    def from_matrices(
        cls, discretization: Discretization, temperature: float, matrices: Sequence[AOMatrix]
    ) -> Self:
        """Return the Fermi function of each matrix."""
        device, basis = discretization.device, discretization.orthonormal_basis.vectors
        solutions = diagonalise_matrices(
            discretization.ranks, [basis @ x.to_dense() @ basis.T for x in matrices]
        )
        eigenvalues = [device.to_host(values) for values, _ in solutions]
        shift = LEVEL_SHIFT * 2 / len(matrices)
        channels = zip(
            solutions, _compute_occupations(discretization, eigenvalues, temperature, 0.0)[0], strict=True
        )
        x_parts = [
            vectors * (values - shift * device.asarray(f)) @ vectors.T for (values, vectors), f in channels
        ]
        return cls(discretization, temperature, x_parts)

    def duplicate_channel(self, discretization: Discretization) -> Self:
        x_parts = self._x_parts[0] + LEVEL_SHIFT * self._occupation_matrices[0]
        return type(self)(discretization, self._temperature, [x_parts, x_parts])

    @cached_property
    def _orbitals(self) -> list[DeviceArray]:  # type: ignore[override]
        return [self._discretization.orthonormal_basis.vectors.T @ vectors for vectors in self._vectors]

    def compute_gradient(self, matrices: Sequence[AOMatrix]) -> None:
        basis = self._discretization.orthonormal_basis.vectors
        channels = zip(matrices, self._x_parts, self._occupation_matrices, strict=True)
        residuals = [basis @ fock.to_dense() @ basis.T - x - self._shift * f for fock, x, f in channels]
        self.gradient = Vector(residuals) * self._capacity

    def _compute_response(self, spin: int) -> DeviceArray:
        """Return the divided differences of the occupations with respect to the eigenvalues of X, negated."""
        values, f = map(self._device.asarray, (self._eigenvalues[spin], self._occupations[spin]))
        derivatives = f * (1 - f) / (self._temperature + self._shift * f * (1 - f))
        differences = values[:, None] - values
        is_degenerate = abs(differences) < DEGENERACY_TOLERANCE
        return self._xp.where(is_degenerate, derivatives, (f - f[:, None]) / (differences + is_degenerate))

    def precondition_gradient(self, gradient: Vector) -> Vector:
        xp, residuals = self._xp, (gradient * (1 / self._capacity)).parts
        responses = list(map(self._compute_response, range(len(residuals))))
        changes = [r * (v.T @ x @ v) for r, v, x in zip(responses, self._vectors, residuals, strict=True)]
        for spins in _group_channels(self._discretization):  # mu moves so that the trace is constant
            if (total := sum(float(responses[spin].trace()) for spin in spins)) > 0:
                mu_change = sum(float(changes[spin].trace()) for spin in spins) / total
                for spin in spins:
                    changes[spin] -= mu_change * xp.diag(responses[spin].diagonal())
        changes = [v @ change @ v.T for v, change in zip(self._vectors, changes, strict=True)]
        return Vector([*changes, *(-residual for residual in residuals)])

    def compute_residual_energy(self) -> float:
        """Use a finite step too, which detects a full or an empty state on the wrong side of mu."""
        gradient = self.gradient
        step = self._add_to_shifted((gradient * (1 / self._capacity)).parts)[1]
        return max(-self.dot(step, gradient), super().compute_residual_energy())

    def get_step_size(self, step: Vector) -> float:
        changes = step.parts[: len(self._x_parts)]
        size = max(float(abs(self._xp.linalg.eigvalsh(change)).max()) for change in changes)
        return float(self._discretization.ranks.max(size))

    def take_step(self, step: Vector) -> tuple[Self, Vector]:
        return self._add_to_shifted(step.parts[len(self._x_parts) :])

    def _add_to_shifted(self, changes: Sequence[DeviceArray]) -> tuple[Self, Vector]:
        point = type(self)(
            self._discretization, self._temperature, (Vector(self._x_parts) + Vector(changes)).parts
        )
        difference = Vector(point._occupation_matrices) - Vector(self._occupation_matrices)
        return point, Vector([*difference.parts, *changes])

    def store_spectrum(self, state: ElectronicState) -> None:
        """The eigenvalues are the diagonal of the Kohn-Sham matrix."""
        eigenvalues = []
        for spin, (vectors, gradient) in enumerate(zip(self._vectors, self.gradient.parts, strict=True)):
            correction = self._device.to_host((vectors * (gradient @ vectors)).sum(axis=0)) / self._capacity
            eigenvalues.append(self._eigenvalues[spin] + self._shift * self._occupations[spin] + correction)
        self._set_spectrum(state, eigenvalues, self._orbitals)
        state.mu = _compute_occupations(
            self._discretization, list(map(np.sort, eigenvalues)), self._temperature, 0.0
        )[1]


def _group_channels(discretization: Discretization) -> list[list[int]]:
    """Return the channels that share a chemical potential."""
    spins = list(range(discretization.spin_count))
    return [spins] if discretization.system.is_moment_relaxed else [[spin] for spin in spins]


def _compute_occupations(
    discretization: Discretization, eigenvalues: Sequence[Floats], temperature: float, level_shift: float
) -> tuple[list[Floats], float]:
    """Return the occupations of all channels, and the chemical potential of the first."""
    occupations, potentials = [], []
    for spins in _group_channels(discretization):
        values = np.concatenate([eigenvalues[spin] for spin in spins])
        order, count = np.argsort(values), sum(discretization.state_counts[spin] for spin in spins)
        sorted_occupations, mu = compute_fermi_occupations(values[order], count, temperature, level_shift)
        occupations += np.split(sorted_occupations[np.argsort(order)], len(spins))
        potentials.append(mu)
    return occupations, potentials[0]
