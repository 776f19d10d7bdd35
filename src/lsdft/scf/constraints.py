"""The Lagrange multipliers of constraints, found within each SCF step.

For a fixed input matrix, the band energy is concave in the multipliers, and its gradient is the error of the
populations. It is maximised by BFGS with a line search, as populations jump where orbitals cross.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import sqrt

import numpy as np
from numpy.typing import NDArray

from lsdft.errors import SCFError
from lsdft.integrals.matrix import AOMatrix
from lsdft.scf.solvers import NoGapError, Solution
from lsdft.settings.options import Settings
from lsdft.state import ElectronicState
from lsdft.terms.constraints import Constraints

Floats = NDArray[np.float64]
SolveChannels = Callable[[Callable[[int], AOMatrix]], list[Solution]]

# Tolerances of a population, in electrons.
DEFAULT_TOLERANCE = 1e-5
MAX_TOLERANCE = 1e-2
TOLERANCE_PER_RESIDUAL = 0.02
TOLERANCE_PER_FILTER = 5.0
# Differences of a constraint's potential between atoms, in Hartree.
POTENTIAL_PER_ELECTRON = 0.4  # the first estimate of the inverse response
MAX_POTENTIAL_STEP = 0.2
MAX_POTENTIAL = 20.0

SLOPE_REDUCTION = 0.4  # ends a line search
MAX_SOLVES = 25  # in one step
MAX_FAILED_STEPS = 10  # that miss their tolerance or need a perturbation
MAX_PERTURBATIONS = 3  # in one trial
PERTURBATION_SIZE = 0.02  # Hartree


@dataclass(frozen=True)
class ConstraintResult:
    """`multiplier` is in Hartree per unit of `population`, and equals minus the energy's derivative by it."""

    constraint: str
    population: float
    multiplier: float


class MultiplierSearch:
    """Sets `constraints.multipliers`. All ranks take the same decisions, from the errors of rank 0."""

    def __init__(self, constraints: Constraints, guess: ElectronicState, settings: Settings) -> None:
        self._constraints, self._ranks = constraints, guess.discretization.ranks
        self._final_tolerance = settings.cdft_tolerance or min(DEFAULT_TOLERANCE, sqrt(settings.eps_scf) / 10)
        self._failed_steps = 0
        if constraints.inverse_response is None:
            # At zero multipliers, the frontier orbitals of equivalent fragments would be degenerate.
            constraints.inverse_response = np.diag(POTENTIAL_PER_ELECTRON / constraints.potential_ranges**2)
            constraints.multipliers = self._propose_step(self._compute_errors(guess.density_matrices))

    def _compute_errors(self, density_matrices: list[AOMatrix]) -> Floats:
        errors = self._constraints.compute_populations(density_matrices) - self._constraints.targets
        return np.asarray(self._ranks.allgather(errors)[0])

    def _get_max_potential(self, multipliers: Floats) -> float:
        return float(abs(multipliers * self._constraints.potential_ranges).max())

    def _propose_step(self, errors: Floats) -> Floats:
        step = np.asarray(self._constraints.inverse_response) @ errors
        return step / max(1.0, self._get_max_potential(step) / MAX_POTENTIAL_STEP)

    def _update_inverse_response(self, step: Floats, error_change: Floats) -> None:
        if (curvature := -step @ error_change) > 1e-3 * np.linalg.norm(step) * np.linalg.norm(error_change):
            projector = np.eye(len(step)) + np.outer(step, error_change) / curvature
            inverse_response = projector @ np.asarray(self._constraints.inverse_response) @ projector.T
            self._constraints.inverse_response = inverse_response + np.outer(step, step) / curvature

    def solve_step(
        self, matrices: list[AOMatrix], solve_channels: SolveChannels, previous_residual: float | None
    ) -> tuple[list[Solution], bool]:
        """Return the solutions for the input `matrices`, and whether the step may count as converged."""
        trials = _Trials(self._constraints, matrices, solve_channels, self._compute_errors)
        tolerance = min(MAX_TOLERANCE, TOLERANCE_PER_RESIDUAL * (previous_residual or np.inf))
        tolerance = max(tolerance, self._final_tolerance)
        trials.solve_trial(self._constraints.multipliers)
        while not trials.is_finished(tolerance):
            self._run_line_search(trials, tolerance)
        is_failure = not trials.meets_tolerance(tolerance)
        self._failed_steps += is_failure or trials.is_perturbed
        if is_failure:  # the last trial may be on the far side of a jump
            trials.solve_trial(trials.best_multipliers)
        if self._failed_steps > MAX_FAILED_STEPS:
            reason = "the population jumps where two orbitals cross" if is_failure else "there is no gap"
            raise SCFError(trials.describe_failure(reason))
        return trials.solutions, trials.meets_tolerance(self._final_tolerance) and not trials.is_perturbed

    def _run_line_search(self, trials: "_Trials", tolerance: float) -> None:
        origin, step = self._constraints.multipliers, self._propose_step(trials.errors)
        points, length = [(0.0, float(trials.errors @ step))], 1.0
        while not trials.is_finished(tolerance):
            previous_multipliers, previous_errors = self._constraints.multipliers, trials.errors
            if self._get_max_potential(origin + length * step) > MAX_POTENTIAL:
                raise SCFError(trials.describe_failure(f"a potential exceeds {MAX_POTENTIAL:g} Ha"))
            trials.solve_trial(origin + length * step)
            change = self._constraints.multipliers - previous_multipliers
            self._update_inverse_response(change, trials.errors - previous_errors)
            points.append((length, float(trials.errors @ step)))
            if abs(points[-1][1]) < SLOPE_REDUCTION * points[0][1]:
                return
            length = _estimate_step_length(points)


class _Trials:
    """The solutions of one step's input at successive multipliers. `errors` are those of the last."""

    errors: Floats
    best_multipliers: Floats

    def __init__(
        self,
        constraints: Constraints,
        matrices: list[AOMatrix],
        solve_channels: SolveChannels,
        compute_errors: Callable[[list[AOMatrix]], Floats],
    ) -> None:
        self._constraints, self._matrices = constraints, matrices
        self._solve_channels, self._compute_errors = solve_channels, compute_errors
        self._count, self._best_errors = 0, np.full(len(constraints.targets), np.inf)
        self.solutions: list[Solution] = []
        self.is_perturbed = False

    def solve_trial(self, multipliers: Floats) -> None:
        """Solve at `multipliers`. A closed gap is split by a perturbation, which persists in this step."""
        constraints, self.solutions, self._count = self._constraints, [], self._count + 1
        constraints.multipliers = multipliers
        for attempt in range(MAX_PERTURBATIONS + 1):
            try:
                self.solutions = self._solve_channels(
                    lambda s: constraints.add_potential(self._matrices[s], s)
                )
                break
            except NoGapError as error:
                if attempt == MAX_PERTURBATIONS:
                    raise SCFError(
                        f"With constraints, a perturbation did not open the gap. {error}"
                    ) from error
                self._matrices = [
                    x.perturb_diagonal(PERTURBATION_SIZE, self._count + attempt) for x in self._matrices
                ]
                self.is_perturbed = True
        self.errors = self._compute_errors([solution.density_matrix for solution in self.solutions])
        if abs(self.errors).max() <= abs(self._best_errors).max():
            self.best_multipliers, self._best_errors = multipliers, self.errors

    def meets_tolerance(self, tolerance: float) -> bool:
        error_floor = TOLERANCE_PER_FILTER * max(solution.eps for solution in self.solutions)
        return bool(abs(self.errors).max() <= max(tolerance, error_floor))

    def is_finished(self, tolerance: float) -> bool:
        return self._count >= MAX_SOLVES or self.meets_tolerance(tolerance)

    def describe_failure(self, reason: str) -> str:
        constraints, index = self._constraints, int(np.argmax(abs(self._best_errors)))
        return (
            f"The constraint {constraints.entries[index]} cannot be met ({reason}): the closest population "
            f"was {constraints.targets[index] + self._best_errors[index]:.5f}. If that is close enough, "
            "raise --cdft-tolerance. Otherwise check the targets, --charge and --multiplicity; a fraction "
            "of an electron between distant fragments needs a --temperature."
        )


def _estimate_step_length(points: list[tuple[float, float]]) -> float:
    """Return the next estimate of the root of a decreasing slope, from (length, slope) pairs."""
    positive, negative = sorted(x for x in points if x[1] > 0), sorted(x for x in points if x[1] <= 0)
    (left, left_slope), (right, right_slope) = (positive[-1], negative[0]) if negative else positive[-2:]
    fraction = left_slope / (left_slope - right_slope) if left_slope > right_slope else np.inf
    return left + (right - left) * float(np.clip(fraction, *((0.15, 0.85) if negative else (1.2, 4.0))))


def collect_constraint_results(constraints: Constraints, state: ElectronicState) -> list[ConstraintResult]:
    populations = constraints.compute_populations(state.density_matrices).tolist()
    return list(map(ConstraintResult, constraints.entries, populations, constraints.multipliers.tolist()))
