"""Purification at a loose filter, whose result later steps and later geometries update as sparse orbitals."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import blocksparse as bs
from lsdft.discretization.base import Discretization
from lsdft.integrals.matrix import AOMatrix
from lsdft.scf.groups import PackedBlocking
from lsdft.scf.solvers import Purification, Solution, SolverRequest, get_loose_filter

CHECK_TOLERANCE, EDGE_TOLERANCE = 0.15, 0.01  # of the residuals at the gap's edges, relative to the gap
MAX_BLOCK_GROWTH = 1.4  # along a trajectory, after which the orbitals are localised again

type Gap = tuple[float, float]


@dataclass(frozen=True)
class StoredOrbitals:
    """One spin channel at one geometry. Coefficients with the same `gauge` can be extrapolated."""

    coefficients: bs.BlockMatrix
    preconditioner: bs.OrbitalPreconditioner | None
    gauge: object
    max_block_count: float


@dataclass(frozen=True)
class OrbitalGuess:
    """The channels' newest orbitals, and for each the terms (weight, coefficients) of its prediction."""

    blocking: PackedBlocking
    channels: dict[int, StoredOrbitals]
    terms: dict[int, list[tuple[float, bs.BlockMatrix]]]

    def drop_preconditioners(self) -> "OrbitalGuess":
        return replace(self, channels={s: replace(x, preconditioner=None) for s, x in self.channels.items()})


class OrbitalUpdate(Purification):
    """A channel whose update fails is purified again. Each failure doubles the steps before the next try."""

    def __init__(
        self, discretization: Discretization, method: str, eps: float, guess: OrbitalGuess | None = None
    ) -> None:
        blocking = guess.blocking.with_pattern(discretization.pattern) if guess else None
        super().__init__(discretization, method, eps, blocking=blocking)
        self._loose_eps = get_loose_filter(eps)
        self._orbitals: dict[int, bs.LocalOrbitals] = {}
        self._origins = dict(guess.channels) if guess else {}
        self._failure_counts, self._delays = [0] * discretization.spin_count, [0] * discretization.spin_count
        for spin, terms in guess.terms.items() if guess else ():
            with suppress(bs.ConvergenceError):
                self._orbitals[spin] = self._predict_orbitals(spin, terms)

    def _predict_orbitals(self, spin: int, terms: Sequence[tuple[float, bs.BlockMatrix]]) -> bs.LocalOrbitals:
        stored, count = self._origins[spin], round(self._discretization.state_counts[spin])
        coefficients = bs.extrapolate_orbitals(terms, self._overlap, self.eps, **self._options)
        return bs.LocalOrbitals(
            coefficients, self._overlap, count, self.eps, stored.preconditioner, **self._options
        )

    @cached_property
    def _loose_solvers(self) -> list[bs.DensitySolver]:
        return self._make_solvers(self._loose_eps) if self._loose_eps > self.eps else self._solvers

    def _get_purifier(self) -> bs.DensitySolver:
        return self._loose_solvers[0]

    def estimate_bytes(self) -> float:
        if self._orbitals:
            return self._discretization.ranks.max(sum(x.estimate_bytes() for x in self._orbitals.values()))
        return self._discretization.ranks.max(self._loose_solvers[0].estimate_bytes())

    def solve(self, matrix: AOMatrix, spin: int, request: SolverRequest) -> Solution:
        with self._discretization.timings.measure_phase("density_matrix"):
            owned_operand = [matrix]  # so that it is freed after the first of its copies
            del matrix
            hamiltonian = self._blocking.to_block_matrix(owned_operand.pop())
            for attempt in (self._update_orbitals, self._create_orbitals):
                with suppress(bs.ConvergenceError):
                    if outcome := attempt(hamiltonian, spin, request):
                        break
                if self._orbitals.pop(spin, None):
                    self._record_failure(spin)
                self._origins.pop(spin, None)
            else:
                if self._choose_filter(request) == self._loose_eps:  # which has just failed
                    request = replace(request, max_filter=0.0)
                return self._solve_block_matrix(hamiltonian, spin, request)
            if isinstance(outcome, Solution):
                return outcome
            orbitals, eps, weighted = self._orbitals[spin], self._choose_filter(request), None
            if self._is_memory_short(orbitals):  # only a failed update needs S^-1/2 again
                self.__dict__.pop("_loose_solvers", None)
            if request.with_weights:
                weighted = self._convert_density(orbitals.compute_density(eps, self._overlap, hamiltonian))
            del hamiltonian
            density = self._convert_density(orbitals.compute_density(eps, self._density_pattern))
        occupancy = orbitals.coefficients.occupancy
        return Solution(density, sum(outcome) / 2, outcome, 0.0, weighted, None, eps, occupancy)

    def _record_failure(self, spin: int) -> None:
        self._delays[spin] = 2 ** self._failure_counts[spin] - 1
        self._failure_counts[spin] += 1

    def _is_memory_short(self, orbitals: bs.LocalOrbitals) -> bool:
        workspace_bytes = self._discretization.device.budget.get_workspace_bytes()
        return self._discretization.ranks.max(orbitals.estimate_bytes() - workspace_bytes) > 0

    def _update_orbitals(self, hamiltonian: bs.BlockMatrix, spin: int, request: SolverRequest) -> Gap | None:
        """Return the gap above the updated orbitals, if the channel has any."""
        if not (orbitals := self._orbitals.get(spin)):
            return None
        tolerance = request.max_error and request.max_error * self._discretization.system.n_atoms**0.5
        orbitals.update_coefficients(hamiltonian, eps := self._choose_filter(request), tolerance)
        return orbitals.estimate_gap(CHECK_TOLERANCE, request.min_gap, is_resolved=eps == self.eps)

    def _create_orbitals(
        self, hamiltonian: bs.BlockMatrix, spin: int, request: SolverRequest
    ) -> Gap | Solution | None:
        """Purify at the loose filter. Return the gap above new orbitals, or else a solution without them.

        None means that only a tighter purification can serve `request`.
        """
        count, eps, requested_eps = round(request.count), self._loose_eps, self._choose_filter(request)
        is_loose = requested_eps == eps > self.eps
        is_updatable = not self._delays[spin] and 0 < count < hamiltonian.shape[0]
        self._delays[spin] = max(self._delays[spin] - 1, 0)
        if not (is_updatable or is_loose):
            return None
        solver = self._loose_solvers[spin]
        result = solver.compute_projector(hamiltonian, count, request.may_smear and requested_eps > self.eps)
        if is_updatable and result.gap:
            try:
                self._orbitals[spin] = bs.LocalOrbitals.from_projector(
                    result.matrix, solver.basis, self._overlap, eps, **self._options
                )
            except bs.ConvergenceError:
                self._record_failure(spin)
        if result.gap and not is_loose:
            del result, solver
            return self._update_orbitals(hamiltonian, spin, request)
        if spin in self._orbitals:
            return result.gap
        density = self._convert_density(solver.back_transform_density(result.matrix, self._density_pattern))
        gap = self._get_gap(result)
        return Solution(density, result.mu, gap, 0.0, None, None, eps, self._occupancy, is_gap_closed=not gap)

    def compute_gap_edges(self, spin: int) -> Gap | None:
        if not (orbitals := self._orbitals.get(spin)):
            return super().compute_gap_edges(spin)
        if not (self._origins or orbitals.gap is None) and self._needs_edges(orbitals.gap):
            with self._discretization.timings.measure_phase("analysis"), suppress(bs.ConvergenceError):
                return orbitals.estimate_gap(EDGE_TOLERANCE, 0.0, is_bound=False)
        return None

    def export_orbitals(self) -> OrbitalGuess | None:
        channels = {}
        for spin, orbitals in self._orbitals.items():
            coefficients, origin = orbitals.coefficients, self._origins.get(spin)
            max_count = origin.max_block_count if origin else MAX_BLOCK_GROWTH * coefficients.nblocks
            if coefficients.nblocks > max_count:
                return None
            gauge = origin.gauge if origin else object()
            channels[spin] = StoredOrbitals(coefficients, orbitals.preconditioner, gauge, max_count)
        assert isinstance(self._blocking, PackedBlocking)
        return OrbitalGuess(self._blocking.with_pattern(None), channels, {}) if channels else None
