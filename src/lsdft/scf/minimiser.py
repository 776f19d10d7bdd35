"""Direct minimisation of the free energy by preconditioned L-BFGS in a trust region."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from blocksparse.backend import DeviceArray
from lsdft.discretization.base import Discretization
from lsdft.hamiltonian import Evaluation, Hamiltonian
from lsdft.integrals.matrix import AOMatrix
from lsdft.scf.extrapolation import subtract_free_atoms
from lsdft.scf.fock_algebra import compute_mcweeny_correction
from lsdft.scf.loop import Step, StepResult, get_gradient_bound
from lsdft.scf.manifold import Point, Vector
from lsdft.scf.orbitals import DensePoint, Determinant, Ensemble
from lsdft.scf.projectors import Projectors
from lsdft.scf.solvers import Purification, Solver, can_diagonalise
from lsdft.settings.options import Settings
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives

MAX_DEPTH, MAX_SPARSE_DEPTH, MIN_DEPTH = 40, 8, 2
WORKING_MATRICES = 14  # per channel: two points, with their gradients and preconditioners, and temporaries
MAX_STEP_SIZE = 0.5
MIN_CURVATURE_RATIO = 0.2  # of Powell's damping, so a step in a flat direction grows by at most its inverse
ENERGY_ERROR_FLOOR = 1e-9  # Hartree per atom, without a filter
MAX_ACCEPTED_INCREASE = 1e-12  # Hartree per atom
RESIDUAL_PER_FILTER = 20.0  # a residual under this multiple of the filter is truncation error
BOUND_DIVISOR = 3  # the preconditioner underestimates the energy that remains in soft modes


def count_dense_matrices(solver: Solver, depth: int) -> float:
    """Return the matrices per channel. An L-BFGS pair takes 3 with smearing, and otherwise 0.5."""
    return WORKING_MATRICES + depth * (3.0 if solver.temperature else 0.5)


def get_history_depth(discretization: Discretization, solver: Solver, is_dense: bool = False) -> int:
    """Collective. The L-BFGS pairs that fit in half of the free memory, or 0 if the minimiser does not."""
    budget, depths = discretization.device.budget, range(MIN_DEPTH, MAX_DEPTH + 1)
    free_bytes = budget.get_available_bytes()
    if isinstance(solver, Purification) and not (is_dense or solver.temperature):
        matrix_bytes, free_bytes = solver.estimate_iterate_bytes(), free_bytes + budget.get_spill_bytes()
        counts = {depth: WORKING_MATRICES + 2.0 * depth for depth in depths if depth <= MAX_SPARSE_DEPTH}
    elif solver.is_dense or can_diagonalise(discretization):
        matrix_bytes = 8.0 * discretization.function_count**2
        counts = {depth: count_dense_matrices(solver, depth) for depth in depths}
    else:
        return 0
    max_count = min(discretization.ranks.allgather(free_bytes)) / (
        2 * discretization.spin_count * matrix_bytes
    )
    return max((depth for depth, count in counts.items() if count <= max_count), default=0)


def make_point(
    discretization: Discretization, solver: Solver, build_matrix: Callable[[int], AOMatrix]
) -> Point:
    """Return the ground state of the given Kohn-Sham matrices."""
    if isinstance(solver, Purification) and not solver.temperature:
        return Projectors.from_matrices(discretization, solver, build_matrix)
    matrices = list(map(build_matrix, range(discretization.spin_count)))
    return make_dense_point(discretization, solver.temperature, matrices)


def make_dense_point(
    discretization: Discretization, temperature: float, matrices: Sequence[AOMatrix]
) -> DensePoint:
    if temperature:
        return Ensemble.from_matrices(discretization, temperature, matrices)
    return Determinant.from_matrices(discretization, matrices)


def evaluate_point(
    hamiltonian: Hamiltonian, point: Point, state: ElectronicState
) -> tuple[Evaluation, list[AOMatrix]]:
    """Store `point` in `state`, and compute its gradient. Return its energies and its Kohn-Sham matrices."""
    timings = hamiltonian.discretization.timings
    state.release_arrays()
    state.loose_screening = state.is_gap_closed = False
    with timings.measure_phase("density_matrix"):
        state.density_matrices, state.entropy_term = point.build_density_matrices(), point.entropy_term
    evaluation = hamiltonian.evaluate_energy(state)
    matrices = [hamiltonian.build_matrix(evaluation, spin) for spin in range(state.spin_count)]
    with timings.measure_phase("density_matrix"):
        point.compute_gradient(matrices)
    if point.eps and state.discretization.is_long_ranged:
        evaluation.energies["filtering"] = compute_mcweeny_correction(state, matrices.__getitem__, point.eps)
    return replace(evaluation, matrices=[]), matrices


class Minimiser:
    """Each step evaluates a trial point, and keeps it only if its energy is lower, so it cannot diverge.

    `descent` is a direction of negative curvature at `point`, which the first trials follow.
    """

    name = "minimiser"
    _evaluation: Evaluation  # of the last trial, as are the matrices
    _matrices: list[AOMatrix]

    def __init__(
        self, hamiltonian: Hamiltonian, point: Point, depth: int, descent: Vector | None = None
    ) -> None:
        self._hamiltonian, self._discretization = hamiltonian, hamiltonian.discretization
        self.point = self._trial = point
        self._descent = descent
        self._energy: float | None = None  # of `point`
        self._history: deque[tuple[Vector, Vector, float]] = deque(maxlen=depth)
        self._radius, self._rejection_count = MAX_STEP_SIZE, 0

    def get_residual_bound(self, eps_scf: float, for_forces: bool) -> float:
        truncation_error = RESIDUAL_PER_FILTER * self.point.eps
        bound = get_gradient_bound(eps_scf / BOUND_DIVISOR**2, False, truncation_error)
        return min(bound, get_gradient_bound(eps_scf, for_forces, truncation_error))

    def run_step(
        self, state: ElectronicState, steps: Sequence[Step], settings: Settings, residual_bound: float
    ) -> StepResult:
        timings, origin = self._discretization.timings, self.point
        self._trial, self._matrices = origin, []
        if self._energy is None:
            self._energy = energy = self._evaluate_trial(state)
            change, is_accepted = energy - steps[-1].energy if steps else 0.0, False
        else:
            with timings.measure_phase("mixing"):
                direction = self._descent or self._compute_direction()
                size = origin.get_step_size(direction)
                scale = self._radius / size if self._descent or size > self._radius else 1.0
                # In an ensemble, a step of a small size can still change occupations that were saturated.
                scale = min(scale, 0.25 ** (self._rejection_count - 1)) if not self._descent else scale
                self._trial, step = origin.take_step(direction * -scale)
                del direction
            energy = self._evaluate_trial(state)
            with timings.measure_phase("mixing"):
                change = self._compute_change(energy - self._energy, step)
                is_accepted = change <= MAX_ACCEPTED_INCREASE * self._discretization.system.n_atoms
                if not self._descent:
                    self._append_history(step, scale)
            if is_accepted:
                self.point, self._energy, self._descent = self._trial, energy, None
                self._radius, self._rejection_count = min(2 * self._radius, MAX_STEP_SIZE), 0
            else:
                self._radius, self._rejection_count = scale * size / 2, self._rejection_count + 1
        trial = self._trial
        with timings.measure_phase("mixing"):
            residual_energy = max(trial.compute_residual_energy(), 0.0)
        return StepResult(energy, change, residual_energy, not is_accepted, trial.eps, trial.occupancy)

    def _evaluate_trial(self, state: ElectronicState) -> float:
        self._evaluation, self._matrices = evaluate_point(self._hamiltonian, self._trial, state)
        energy = sum(self._evaluation.energies.values()) + state.entropy_term
        return float(self._discretization.ranks.max(energy))

    def _compute_change(self, difference: float, step: Vector) -> float:
        """Return the trapezoid estimate of the energy change if it matches `difference`, or else that."""
        origin, trial = self.point, self._trial
        estimate = (origin.dot(step, origin.gradient) + origin.dot(step, trial.gradient)) / 2
        error_floor = (ENERGY_ERROR_FLOOR + origin.eps) * self._discretization.system.n_atoms
        return estimate if abs(estimate - difference) < error_floor else difference

    def _append_history(self, step: Vector, scale: float) -> None:
        """Store an L-BFGS pair, with Powell's damping to keep the model positive definite."""
        origin = self.point
        change = self._trial.gradient - origin.gradient
        curvature, model_curvature = origin.dot(step, change), -scale * origin.dot(step, origin.gradient)
        if curvature < MIN_CURVATURE_RATIO * model_curvature and model_curvature > 0:
            weight = (1 - MIN_CURVATURE_RATIO) * model_curvature / (model_curvature - curvature)
            change = change * weight - origin.gradient * ((1 - weight) * scale)
            curvature = MIN_CURVATURE_RATIO * model_curvature
        if curvature > 0:
            self._history.append((step, change, curvature))

    def _compute_direction(self) -> Vector:
        """Return the model's inverse Hessian times the gradient, by the two-loop recursion (Nocedal 1980)."""
        point, gradient, weights = self.point, self.point.gradient, []
        for step, change, curvature in reversed(self._history):
            weights.append(point.dot(step, gradient) / curvature)
            gradient = gradient - change * weights[-1]
        direction = point.precondition_gradient(gradient)
        for step, change, curvature in self._history:
            direction = direction + step * (weights.pop() - point.dot(direction, change) / curvature)
        if self._history and (self._rejection_count > 2 or not point.dot(direction, point.gradient) > 0):
            self._history.clear()
            return point.precondition_gradient(point.gradient)
        return direction

    def complete_state(self, state: ElectronicState, for_forces: bool, is_converged: bool) -> None:
        self._trial.store_spectrum(state)
        state.is_gap_lower_bound = False

    def compute_energies(self, state: ElectronicState, derivatives: Derivatives | None) -> dict[str, float]:
        if derivatives:
            with self._discretization.timings.measure_phase("forces"):
                state.energy_weighted = self._trial.compute_energy_weighted_density(self._matrices)
                self._hamiltonian.add_derivatives(state, self._evaluation, derivatives)
        return dict(self._evaluation.energies)

    def build_final_matrix(self, spin: int) -> AOMatrix:
        return self._matrices[spin]

    def compute_deformation(self, state: ElectronicState) -> DeviceArray:
        return subtract_free_atoms(state)
