"""Steps that solve a mixer's input, and the policy for a closed gap and for stalled mixing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import inf, sqrt

from blocksparse.backend import DeviceArray
from lsdft.hamiltonian import Hamiltonian
from lsdft.integrals.matrix import AOMatrix, sum_matrices
from lsdft.scf.constraints import MultiplierSearch
from lsdft.scf.guess import make_guess
from lsdft.scf.loop import Method, Step, StepResult
from lsdft.scf.metals import check_gap_can_open, is_extended
from lsdft.scf.minimiser import Minimiser, get_history_depth, make_point
from lsdft.scf.mixing import Mixer
from lsdft.scf.occupations import split_electrons
from lsdft.scf.solvers import NoGapError, Solution, Solver, SolverRequest
from lsdft.settings.options import Settings
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives

FILTER_PER_RESIDUAL = 1e-3  # a filter of this fraction of the last residual does not slow the convergence
ERROR_PER_RESIDUAL = 0.02  # the same for the error of an orbital update
ERROR_PER_BOUND = 0.04  # its error in a step that may converge
# Per spin channel. A gap that stays closed for longer is not caused by an unconverged density.
MAX_SMEARED_STEPS = 10
MIN_CONSTRAINED_GAP = 1e-6  # Hartree; the search for multipliers passes through narrow gaps

# Mixing has stalled if a window of steps has not reduced the lowest residual by this factor.
STALL_FACTOR = 0.5
STALL_WINDOW = 6
EXTENDED_STALL_WINDOW = 15  # a solid has long-wavelength modes that the mixer needs several steps to resolve
MIN_DIVERGED_RESIDUAL = 0.3
MIN_STALLED_RESIDUAL = 1e-6  # below it, the cause is rounding error

# An approximate spectrum is computed again while the common chemical potential moves this many electrons.
MAX_MOMENT_CHANGE = 0.05
MAX_MOMENT_ITERATIONS = 8


class FixedPointIteration:
    """No frame references a large array while the solver runs, so that all of them can spill."""

    name = "mixing"

    def __init__(self, hamiltonian: Hamiltonian, solver: Solver, mixer: Mixer) -> None:
        self._hamiltonian, self._solver, self._mixer = hamiltonian, solver, mixer
        self._discretization = discretization = hamiltonian.discretization
        self._counts = discretization.state_counts
        self._closed_gap_counts = [0] * discretization.spin_count
        self._final_error = 0.0
        self._multiplier_search: MultiplierSearch | None = None

    def get_residual_bound(self, eps_scf: float, for_forces: bool) -> float:
        return self._mixer.get_residual_bound(eps_scf, for_forces)

    def compute_energies(self, state: ElectronicState, derivatives: Derivatives | None) -> dict[str, float]:
        return self._mixer.compute_energies(state, derivatives)

    def build_final_matrix(self, spin: int) -> AOMatrix:
        return self._mixer.build_final_matrix(spin)

    def compute_deformation(self, state: ElectronicState) -> DeviceArray:
        return self._mixer.compute_deformation(state)

    def run_step(
        self, state: ElectronicState, steps: Sequence[Step], settings: Settings, residual_bound: float
    ) -> StepResult | Method:
        mixer, solver, previous = self._mixer, self._solver, steps[-1] if steps else None
        if previous is None and (constraints := self._hamiltonian.constraints):
            self._multiplier_search = MultiplierSearch(constraints, state, settings)
        mixer.begin_step(state, previous)
        if self._has_stalled(steps) and (minimiser := self._start_minimiser(steps, False)):
            return minimiser
        # The energy-weighted density matrix is a by-product, so steps that may be the last compute it.
        may_converge = previous is not None and not previous.is_approximate
        may_converge = may_converge and steps[-1].residual < 4 * sqrt(settings.eps_scf)
        with_weights = may_converge and mixer.uses_solver_weights and (settings.forces or settings.stress)
        max_filter = 0.0 if state.is_warm_start else _get_max_filter(previous, settings.eps_scf)
        self._final_error = ERROR_PER_BOUND * residual_bound
        max_error = self._final_error if previous else None
        if previous and previous.residual > 10 * residual_bound:
            max_error = ERROR_PER_RESIDUAL * previous.residual
        request = SolverRequest(0, max_filter, with_weights, not state.is_warm_start, max_error=max_error)
        try:
            solutions, meets_constraints = self._solve_step(request, previous)
        except NoGapError:
            if minimiser := self._start_minimiser(steps, True):
                return minimiser
            raise
        state.density_matrices = [solution.density_matrix for solution in solutions]
        state.eigenstates = [solution.eigenstates for solution in solutions if solution.eigenstates]
        state.energy_weighted = _sum_energy_weighted_densities(solutions)
        state.mu, state.gap_edges = solutions[0].mu, [solution.gap for solution in solutions]
        state.entropy_term = -solver.temperature * sum(solution.entropy for solution in solutions)
        state.is_gap_closed = any(solution.is_gap_closed for solution in solutions)
        state.is_gap_lower_bound = not solver.is_dense
        if previous is None and (solver.is_dense or state.is_gap_closed):
            state.guess_gap_edges = [(x.mu, x.mu) if x.is_gap_closed else x.gap for x in solutions]
        eps, occupancy = max(solution.eps for solution in solutions), solutions[0].occupancy
        del solutions
        result = mixer.end_step(state, previous, residual_bound)
        is_approximate = (
            result.is_approximate or eps > solver.eps or state.is_gap_closed or not meets_constraints
        )
        return replace(result, is_approximate=is_approximate, eps_filter=eps, occupancy=occupancy)

    def complete_state(self, state: ElectronicState, for_forces: bool, is_converged: bool) -> None:
        if state.is_gap_lower_bound and is_converged:
            edges = [self._solver.compute_gap_edges(spin) for spin in range(state.spin_count)]
            if all(edges):
                state.gap_edges, state.is_gap_lower_bound = edges, False
        if for_forces and self._mixer.uses_solver_weights and state.energy_weighted is None:
            build_matrix, request = (
                self._mixer.build_final_matrix,
                SolverRequest(0, with_weights=True, min_gap=0.0, max_error=self._final_error),
            )
            state.energy_weighted = _sum_energy_weighted_densities(
                self._solve_channels(build_matrix, request)
            )

    def _solve_step(self, request: SolverRequest, previous: Step | None) -> tuple[list[Solution], bool]:
        """Return the solutions for the mixer's input, and whether they meet the constraints."""
        build_matrix, spins = self._mixer.build_input_matrix, range(self._discretization.spin_count)
        if search := self._multiplier_search:
            request = replace(request, min_gap=MIN_CONSTRAINED_GAP)
            return search.solve_step(
                list(map(build_matrix, spins)),
                lambda build_constrained: self._solve_channels(build_constrained, request),
                previous.residual if previous else None,
            )
        if self._solver.temperature:
            return self._solve_channels(build_matrix, request), True
        # A closed gap at zero temperature is smeared, or with Fock mixing split, in a few early steps.
        may_close = [count < MAX_SMEARED_STEPS for count in self._closed_gap_counts]
        requests = [
            replace(request, count=self._counts[s], may_smear=may_close[s] and request.max_filter > 0)
            for s in spins
        ]
        if self._discretization.is_long_ranged:
            solutions = [self._solve_dense_channel(s, requests[s], may_close[s]) for s in spins]
        else:
            solutions = self._solver.solve_channels(build_matrix, requests)
        for spin, solution in enumerate(solutions):
            self._closed_gap_counts[spin] += solution.is_gap_closed
        return solutions, True

    def _solve_channels(
        self, build_matrix: Callable[[int], AOMatrix], request: SolverRequest
    ) -> list[Solution]:
        """Solve each spin channel, with `request.count` replaced by that channel's state count."""
        if self._discretization.system.is_moment_relaxed:
            self._relax_moment(build_matrix, request.max_filter)
        return self._solver.solve_channels(build_matrix, [replace(request, count=x) for x in self._counts])

    def _solve_dense_channel(self, spin: int, request: SolverRequest, may_close: bool) -> Solution:
        """Exact exchange opens a gap once the symmetry is broken, whereas smearing would keep it."""
        build_matrix, request = self._mixer.build_input_matrix, replace(request, may_smear=False)
        try:
            return self._solver.solve(build_matrix(spin), spin, request)
        except NoGapError:
            if not may_close:
                raise
        self._mixer.perturb_input(spin)
        return replace(self._solver.solve(build_matrix(spin), spin, request), is_gap_closed=True)

    def _relax_moment(self, build_matrix: Callable[[int], AOMatrix], max_filter: float) -> None:
        """Set the electron counts at which both channels have the same chemical potential."""
        solver = self._solver
        for _ in range(MAX_MOMENT_ITERATIONS):
            previous = self._counts
            spectra = solver.compute_spectra(build_matrix, [SolverRequest(x, max_filter) for x in previous])
            counts = split_electrons(spectra, self._discretization.system.n_electrons, solver.temperature)
            self._counts = self._discretization.ranks.allgather(counts)[0]
            if solver.is_dense or abs(self._counts[0] - previous[0]) < MAX_MOMENT_CHANGE:
                return

    def _has_stalled(self, steps: Sequence[Step]) -> bool:
        def is_stalled_for(window: int) -> bool:
            if len(steps) <= window:
                return False
            new_min, old_min = (min(step.residual for step in x) for x in (steps[-window:], steps[:-window]))
            return new_min > max(STALL_FACTOR * old_min, steps[-1].residual_bound, MIN_STALLED_RESIDUAL)

        if not is_stalled_for(STALL_WINDOW):
            return False
        is_small = self._solver.is_dense and not is_extended(self._discretization)
        return is_small or is_stalled_for(EXTENDED_STALL_WINDOW)

    def _start_minimiser(self, steps: Sequence[Step], is_gap_closed: bool) -> Minimiser | None:
        """A minimiser that starts from the current input, or None where there is none, or no memory."""
        if self._multiplier_search or self._discretization.system.kmesh:
            return None
        build_matrix: Callable[[int], AOMatrix] = self._mixer.build_input_matrix
        solver = self._solver
        is_diverging = len(steps) > 1 and steps[-1].residual > max(steps[0].residual, MIN_DIVERGED_RESIDUAL)
        if is_gap_closed or (not is_diverging and any(x.is_gap_closed for x in steps[-STALL_WINDOW:])):
            check_gap_can_open(self._discretization, build_matrix)
        if not (depth := get_history_depth(self._discretization, solver)):
            return None
        # The output of a density that is sloshing can be hundreds of Hartree above that of free atoms.
        if is_diverging and not self._discretization.is_long_ranged:
            build_matrix = self._prepare_guess_matrices()
        return Minimiser(self._hamiltonian, make_point(self._discretization, solver, build_matrix), depth)

    def _prepare_guess_matrices(self) -> Callable[[int], AOMatrix]:
        evaluation = self._hamiltonian.evaluate_energy(make_guess(self._discretization))
        return partial(self._hamiltonian.build_matrix, evaluation)


def _sum_energy_weighted_densities(solutions: list[Solution]) -> AOMatrix | None:
    matrices = [solution.energy_weighted for solution in solutions if solution.energy_weighted]
    return sum_matrices(matrices) if matrices else None


def _get_max_filter(previous: Step | None, eps_scf: float) -> float:
    """Return the next step's maximum filter: 0 once its energy may enter the convergence test."""
    if previous is None:
        return inf
    return FILTER_PER_RESIDUAL * previous.residual if previous.residual > 10 * sqrt(eps_scf) else 0.0
