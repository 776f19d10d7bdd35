"""Mixing of Fock matrices by DIIS: P. Pulay, J. Comput. Chem. 3, 556 (1982)."""

from dataclasses import replace

from lsdft.hamiltonian import Evaluation, Hamiltonian
from lsdft.integrals.matrix import AOMatrix, sum_matrices
from lsdft.runtime.memory import Footprint
from lsdft.scf.extrapolation import subtract_free_atoms
from lsdft.scf.fock_algebra import DenseAlgebra, FockAlgebra, SparseAlgebra, compute_mcweeny_correction
from lsdft.scf.loop import Deformation, Step, StepResult, get_gradient_bound
from lsdft.scf.mixing import DEPTH, estimate_pulay_bytes
from lsdft.scf.solvers import Purification, Solver
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.terms.constraints import Constraints

# Screening is loose above this residual, unless a small overlap eigenvalue would amplify its errors.
MIN_LOOSE_RESIDUAL = 2e-3
MIN_LOOSE_OVERLAP_EIGENVALUE = 3e-4
MAX_LOOSE_STEPS = 15

RESIDUAL_PER_FILTER = 2.0  # a residual under this multiple of the filter is truncation error

FIRST_STEP_DAMPING = 0.55  # the first output overshoots, and with no history yet, could close the gap
PERTURBATION_SIZE = 0.05  # Hartree, of the random diagonal that splits degenerate eigenvalues


def estimate_fock_bytes(size: int, spin_count: int) -> Footprint:
    """The dense matrices of a `FockMixer` and of its Hamiltonian, which are replicated on every rank."""
    matrix_bytes = 8.0 * size**2
    # S, its inverse factor and the nuclear attraction; and for each spin P, the input and the output.
    resident = (3 + 4 * spin_count) * matrix_bytes
    triangle_bytes = spin_count * matrix_bytes / 2
    history = estimate_pulay_bytes(triangle_bytes, triangle_bytes, DEPTH).spillable
    return Footprint(resident, history) + Footprint.for_operation(0.0, (4 + spin_count / 2) * matrix_bytes)


def estimate_sparse_fock_bytes(entry_count: float, spin_count: int) -> Footprint:
    """The same for long-ranged matrices, of which a rank has `entry_count` entries in both triangles."""
    matrix_bytes = 4 * entry_count
    # P, the input and the output; the history has two bytes per entry of F, and coarse errors.
    spillable = spin_count * (2.5 + DEPTH / 3) * matrix_bytes
    return Footprint(spillable=spillable) + Footprint.for_operation(matrix_bytes, 3 * matrix_bytes)


class FockMixer:
    """Stores the solver's input and the last state's Fock matrices, for each spin channel."""

    uses_solver_weights = _is_damped = False
    _input: list[AOMatrix]
    _output: list[AOMatrix]
    _previous_density: list[AOMatrix]
    _evaluation: Evaluation  # of the last state, without its matrices

    def __init__(self, hamiltonian: Hamiltonian, algebra: FockAlgebra, solver: Solver) -> None:
        self._hamiltonian, self._discretization = hamiltonian, hamiltonian.discretization
        self._algebra, self._eps_filter, self._is_smeared = algebra, solver.eps, solver.temperature > 0
        self._previous_energy = self._previous_correction = 0.0

    @classmethod
    def for_solver(cls, hamiltonian: Hamiltonian, solver: Solver) -> "FockMixer":
        """Collective."""
        discretization = hamiltonian.discretization
        if isinstance(solver, Purification) and not discretization.is_dense:
            return cls(hamiltonian, SparseAlgebra(discretization, solver), solver)
        return cls(hamiltonian, DenseAlgebra(discretization, solver.temperature > 0), solver)

    def get_residual_bound(self, eps_scf: float, for_forces: bool) -> float:
        return get_gradient_bound(eps_scf, for_forces, RESIDUAL_PER_FILTER * self._eps_filter)

    def begin_step(self, state: ElectronicState, previous: Step | None) -> None:
        if previous is None:
            is_well_conditioned = self._discretization.min_overlap_eigenvalue > MIN_LOOSE_OVERLAP_EIGENVALUE
            state.loose_screening = not state.is_warm_start and is_well_conditioned
            self._build_output(state)
            self._input, self._previous_energy = self._output, sum(self._evaluation.energies.values())
        self._previous_density = state.density_matrices
        del self._evaluation
        state.release_arrays()

    def build_input_matrix(self, spin: int) -> AOMatrix:
        return self._input[spin]

    def build_final_matrix(self, spin: int) -> AOMatrix:
        return self._hamiltonian.add_constraints(self._output[spin], spin)

    def perturb_input(self, spin: int) -> None:
        """Add a random diagonal, which splits the degenerate eigenvalues of a radical such as OH."""
        self._input = [
            x.perturb_diagonal(PERTURBATION_SIZE, 0) if s == spin else x for s, x in enumerate(self._input)
        ]

    def end_step(self, state: ElectronicState, previous: Step | None, residual_bound: float) -> StepResult:
        discretization, algebra, spins = self._discretization, self._algebra, range(state.spin_count)
        min_residual = max(MIN_LOOSE_RESIDUAL, 30 * residual_bound)
        if previous and (previous.residual < min_residual or previous.number >= MAX_LOOSE_STEPS):
            state.loose_screening = False
        # The trapezoid rule is exact for a quadratic energy, and avoids the cancellation of two totals.
        density_changes = [state.density_matrices[s] - self._previous_density[s] for s in spins]
        change = sum(density_changes[s].dot(self._output[s]) for s in spins) / 2
        del self._previous_density, self._output
        self._build_output(state)
        with discretization.timings.measure_phase("mixing"):
            change += sum(density_changes.pop(0).dot(self._output[s]) for s in spins) / 2
            energies, correction = self._evaluation.energies, state.entropy_term
            if self._eps_filter and not (self._is_smeared or state.loose_screening):
                energies["filtering"] = correction = compute_mcweeny_correction(
                    state, self.build_final_matrix, self._eps_filter, algebra.to_block_matrix
                )
            correction += energies.get(Constraints.name, 0.0)  # their potential is not in the output
            energy = sum(energies.values()) + state.entropy_term
            change += correction - self._previous_correction
            errors = algebra.compute_errors(lambda spin: self._output[spin] - self._input[spin], state)
            # All ranks must stop at the same step, even if their libraries round differently.
            residual_energy = discretization.ranks.max(state.spin_count * float(errors.dot(errors)))
            if residual_energy > discretization.system.n_atoms * (10 * residual_bound) ** 2:
                change = energy - self._previous_energy
            self._previous_energy, self._previous_correction = energy, correction
            old_input = self._input if previous is None and not state.is_warm_start else []
            del self._input
            self._input = algebra.from_vector(
                algebra.diis.propose_input(algebra.to_vector(self._output), errors)
            )
            for spin, matrix in enumerate(old_input):
                self._input[spin] = matrix + (self._input[spin] - matrix) * FIRST_STEP_DAMPING
        # If the basis fixes P, even the damped input has no error, but its eigenvalues are wrong.
        is_approximate, self._is_damped = state.loose_screening or self._is_damped, bool(old_input)
        return StepResult(energy, discretization.ranks.max(change), residual_energy, is_approximate)

    def compute_energies(self, state: ElectronicState, derivatives: Derivatives | None) -> dict[str, float]:
        if derivatives:
            with self._discretization.timings.measure_phase("forces"):
                compute = self._algebra.compute_energy_weighted_density
                state.energy_weighted = sum_matrices(
                    [
                        AOMatrix(matrix.pattern, compute(matrix, self.build_final_matrix(spin)))
                        for spin, matrix in enumerate(state.density_matrices)
                    ]
                )
                self._hamiltonian.add_derivatives(state, self._evaluation, derivatives)
        return dict(self._evaluation.energies)

    def compute_deformation(self, state: ElectronicState) -> Deformation:
        return subtract_free_atoms(state)

    def _build_output(self, state: ElectronicState) -> None:
        evaluation = self._hamiltonian.evaluate_energy(state)
        self._output = [self._hamiltonian.build_matrix(evaluation, spin) for spin in range(state.spin_count)]
        self._evaluation = replace(evaluation, matrices=[])
