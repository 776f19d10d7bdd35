"""The dense solver at the Gamma point."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

import blocksparse as bs
from blocksparse.backend import DeviceArray
from blocksparse.parallel import Communicator
from lsdft.discretization.base import Discretization
from lsdft.discretization.bloch_basis import MIN_OVERLAP_EIGENVALUE
from lsdft.discretization.dense_algebra import sum_projectors
from lsdft.errors import SCFError
from lsdft.integrals.matrix import AOMatrix
from lsdft.runtime.spillable import spillable
from lsdft.scf.occupations import Floats, Spectrum, compute_entropy, compute_fermi_occupations, find_gap_edges
from lsdft.scf.solvers import (
    EARLY_TEMPERATURE,
    MIN_OCCUPATION,
    NO_GAP,
    SINGULAR_OVERLAP,
    NoGapError,
    Solution,
    Solver,
    SolverRequest,
)
from lsdft.scf.subspace import MIN_UPDATE_GAP, OccupiedSubspace, UpdateError
from lsdft.state import Eigenstates

EARLY_ADDED_STATES = 32

# The limits within which updating the occupied subspace is faster than diagonalising.
MIN_UPDATE_FUNCTIONS = {"cpu": 600, "gpu": 2500}
MAX_OCCUPIED_FRACTION = 0.3
MIN_UPDATE_OVERLAP_EIGENVALUE = 1e-5  # its inverse amplifies the rounding errors of single precision
MAX_FAILED_UPDATES = 3
SUBSPACE_MATRIX_COUNT = 2  # the overlap, and what an `OccupiedSubspace` keeps


@dataclass
class _History:
    """What the previous steps of one spin channel have left."""

    subspace: OccupiedSubspace | None = None
    gap: float = np.inf
    failure_count: int = 0


@spillable("_overlap")
class Diagonalisation(Solver):
    """The dense generalised eigenproblem, at cubic cost. All ranks hold the matrices and share the work."""

    is_dense = True

    def __init__(
        self, discretization: Discretization, temperature: float = 0.0, added_states: int | None = None
    ) -> None:
        self._discretization, self._basis = discretization, discretization.orthonormal_basis
        self._added_states, self.temperature = added_states, temperature
        self.eps, self.statistics = 0.0, bs.Statistics()
        basis, device = self._basis, discretization.device
        if not basis.min_overlap_eigenvalue >= MIN_OVERLAP_EIGENVALUE:
            raise SCFError(SINGULAR_OVERLAP.format(f"it has an eigenvalue under {MIN_OVERLAP_EIGENVALUE}"))
        # Orbitals and subspaces are not in the memory estimate, so they must fit in the workspace.
        workspace_bytes = min(discretization.ranks.allgather(device.budget.get_workspace_bytes()))
        self._max_orbital_bytes = workspace_bytes / discretization.spin_count
        self._may_update = (
            not (temperature or discretization.is_dense)
            and len(basis) == discretization.function_count >= MIN_UPDATE_FUNCTIONS[device.name]
            and basis.min_overlap_eigenvalue >= MIN_UPDATE_OVERLAP_EIGENVALUE
            and max(discretization.state_counts) <= MAX_OCCUPIED_FRACTION * len(basis)
            and SUBSPACE_MATRIX_COUNT * basis.vectors.nbytes < self._max_orbital_bytes
        )
        if self._may_update:
            self._overlap = discretization.overlap.to_dense()
        self._histories: dict[tuple[int, Communicator], _History] = {}

    def compute_spectrum(self, matrix: AOMatrix, spin: int, request: SolverRequest) -> Spectrum:
        with self._discretization.timings.measure_phase("density_matrix"):
            return self._compute_spectrum(matrix.to_dense(), spin, request, self._discretization.ranks)

    def solve(self, matrix: AOMatrix, spin: int, request: SolverRequest) -> Solution:
        self._check_state_count(request.count)
        with self._discretization.timings.measure_phase("density_matrix"):
            states = self._find_states(matrix.to_dense(), spin, request, self._discretization.ranks)
            return self._build_solution(*states, request)

    def compute_spectra(
        self, build_matrix: Callable[[int], AOMatrix], requests: Sequence[SolverRequest]
    ) -> list[Spectrum]:
        if min(len(requests), self._discretization.ranks.size) == 1:
            return super().compute_spectra(build_matrix, requests)
        return self._map_channels(self._compute_spectrum, build_matrix, requests)

    def solve_channels(
        self, build_matrix: Callable[[int], AOMatrix], requests: Sequence[SolverRequest]
    ) -> list[Solution]:
        if min(len(requests), self._discretization.ranks.size) == 1:
            return super().solve_channels(build_matrix, requests)
        self._check_state_count(max(request.count for request in requests))
        states = self._map_channels(self._find_states, build_matrix, requests)
        with self._discretization.timings.measure_phase("density_matrix"):
            return [self._build_solution(*states.pop(0), request) for request in requests]

    def _check_state_count(self, count: float) -> None:
        if count > (size := len(self._basis)):
            raise SCFError(
                f"The basis is linearly dependent: only {size} functions are left for {count:g} states."
            )

    def _map_channels[T](
        self,
        function: Callable[[DeviceArray, int, SolverRequest, Communicator], T],
        build_matrix: Callable[[int], AOMatrix],
        requests: Sequence[SolverRequest],
    ) -> list[T]:
        """Even ranks work on the first spin channel and odd ranks on the second. All get both results."""
        ranks, matrices = self._discretization.ranks, [build_matrix(0), build_matrix(1)]
        spin = ranks.rank % 2
        with self._discretization.timings.measure_phase("density_matrix"):
            hamiltonian = [matrix.to_dense() for matrix in matrices][spin]
            result = function(hamiltonian, spin, requests[spin], ranks.parity_group)
            return ranks.map_items(lambda spin: result, range(2))

    def _compute_spectrum(
        self, hamiltonian: DeviceArray, spin: int, request: SolverRequest, ranks: Communicator
    ) -> Spectrum:
        eigenvalues = self._discretization.device.to_host(self._basis.compute_eigenvalues(hamiltonian, ranks))
        return eigenvalues, np.ones(len(eigenvalues))

    def _find_states(
        self, hamiltonian: DeviceArray, spin: int, request: SolverRequest, ranks: Communicator
    ) -> tuple[Floats, DeviceArray]:
        """Return the lowest eigenvalues, and as rows the occupied orbitals and the lowest unoccupied one."""
        count = round(request.count)
        history = self._histories.setdefault((spin, ranks), _History())
        is_updatable = self._may_update and count > 0
        # After a failed update, a new subspace gets one attempt.
        for _ in range(is_updatable * (2 if history.subspace else 1)):
            if history.gap > MIN_UPDATE_GAP and history.failure_count < MAX_FAILED_UPDATES:
                with suppress(UpdateError):
                    return self._update_states(hamiltonian, history, request, ranks)
                history.subspace, history.failure_count = None, history.failure_count + 1

        def count_orbitals(eigenvalues: Floats) -> int:
            return int((self._compute_occupations(eigenvalues, request)[0] > MIN_OCCUPATION).sum()) + 1

        eigenvalues, orbitals = self._basis.diagonalise(hamiltonian, count_orbitals, ranks)
        homo, lumo = _get_frontier_eigenvalues(eigenvalues, count)
        history.gap = lumo - homo
        return eigenvalues, orbitals

    def _update_states(
        self, hamiltonian: DeviceArray, history: _History, request: SolverRequest, ranks: Communicator
    ) -> tuple[Floats, DeviceArray]:
        """Like `_find_states`, by an update of `history.subspace`. Raises `UpdateError`."""
        count, is_early_step = round(request.count), request.max_filter > 0
        is_current = False
        if history.subspace is None:

            def count_orbitals(eigenvalues: Floats) -> int:
                return len(eigenvalues) if eigenvalues[count] - eigenvalues[count - 1] > MIN_UPDATE_GAP else 1

            single = hamiltonian.astype(np.float32)
            eigenvalues, orbitals = self._basis.diagonalise(single, count_orbitals, ranks)
            if len(orbitals) < len(eigenvalues):
                raise UpdateError(f"the gap is under {MIN_UPDATE_GAP} Ha")
            history.subspace = OccupiedSubspace(ranks, self._overlap, eigenvalues, orbitals, count)
            is_current = is_early_step  # which tolerates the errors of single precision
            del single, orbitals
        if not is_current:
            history.subspace.update_orbitals(hamiltonian, self._overlap, is_early_step)
        return history.subspace.compute_states(hamiltonian, self._overlap)

    def _compute_occupations(self, eigenvalues: Floats, request: SolverRequest) -> tuple[Floats, float, bool]:
        """Return the occupations of the lowest states, from 0 to 1, mu, and whether the gap is closed."""
        count, size = round(request.count), len(self._basis)
        homo, lumo = _get_frontier_eigenvalues(eigenvalues, count)
        is_gap_closed = not self.temperature and lumo - homo < request.min_gap
        if is_gap_closed or (self.temperature and 0 < request.count < size):
            added_count = EARLY_ADDED_STATES if is_gap_closed else self._added_states or size
            lowest = eigenvalues[: int(np.ceil(request.count)) + added_count]
            temperature = self.temperature or EARLY_TEMPERATURE
            return *compute_fermi_occupations(lowest, request.count, temperature), is_gap_closed
        return 1.0 * (np.arange(min(count + 1, size)) < count), (homo + lumo) / 2, False

    def _build_solution(self, eigenvalues: Floats, orbitals: DeviceArray, request: SolverRequest) -> Solution:
        discretization, capacity = self._discretization, 2 / self._discretization.spin_count
        occupations, mu, is_gap_closed = self._compute_occupations(eigenvalues, request)
        if is_gap_closed and not request.may_smear:
            homo, lumo = _get_frontier_eigenvalues(eigenvalues, round(request.count))
            raise NoGapError(NO_GAP.format(f"they are {lumo - homo:.1e} Ha apart"))
        count = min(len(orbitals), len(occupations))
        eigenvalues, occupations, orbitals = eigenvalues[:count], occupations[:count], orbitals[:count].T
        gap, entropy = find_gap_edges(eigenvalues, occupations), capacity * compute_entropy(occupations)
        weights = capacity * occupations[occupations > MIN_OCCUPATION]

        def build_matrix(weights: Floats) -> AOMatrix:
            return discretization.from_dense(sum_projectors(discretization.ranks, orbitals, weights))

        energy_weighted = (
            build_matrix(weights * eigenvalues[: len(weights)]) if request.with_weights else None
        )
        keeps_orbitals = orbitals.nbytes < self._max_orbital_bytes
        eigenstates = Eigenstates(eigenvalues, capacity * occupations, orbitals if keeps_orbitals else None)
        return Solution(
            build_matrix(weights), mu, gap, entropy, energy_weighted, eigenstates, is_gap_closed=is_gap_closed
        )


def _get_frontier_eigenvalues(eigenvalues: Floats, count: int) -> list[float]:
    """Return the highest occupied and the lowest empty eigenvalue, or one a Hartree beyond the spectrum."""
    return np.r_[eigenvalues[0] - 1, eigenvalues, eigenvalues[-1] + 1][count : count + 2].tolist()
