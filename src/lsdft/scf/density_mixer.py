"""Mixing of the density on the grid, with tau and populations, for terms that need no density matrix."""

from copy import copy
from math import sqrt

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import DeviceArray
from lsdft.grids.uniform.fft import release_transform_plans
from lsdft.hamiltonian import Evaluation, Hamiltonian
from lsdft.integrals.matrix import AOMatrix
from lsdft.scf.extrapolation import subtract_free_atoms
from lsdft.scf.guess import superpose_atoms
from lsdft.scf.loop import Step, StepResult
from lsdft.scf.mixing import DensityMixer, Mixer
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives

# The kernel of a meta-GGA is stiff at low densities, where the residual underestimates the energy's error.
TAU_BOUND_DIVISOR = 5


class GridDensityMixer(Mixer):
    """A step's energy is that of Harris and Foulkes: the input's, plus its first-order change."""

    uses_solver_weights = True
    _input: ElectronicState  # without density matrices; after `end_step`, that of the next step
    _evaluation: Evaluation  # of the input that the solver last had

    def __init__(self, hamiltonian: Hamiltonian, is_metallic: bool) -> None:
        self._hamiltonian, self._discretization = hamiltonian, hamiltonian.discretization
        hierarchy = self._discretization.get_multigrid().hierarchy
        spin_count, system = self._discretization.spin_count, self._discretization.system
        self._mixer = DensityMixer(
            hierarchy, spin_count, is_metallic, system.is_moment_relaxed, hamiltonian.uses_tau
        )
        self._guess_energy = 0.0
        self._evaluated_populations: dict[str, NDArray[np.float64]] = {}

    def get_residual_bound(self, eps_scf: float, for_forces: bool) -> float:
        return sqrt(eps_scf) / (TAU_BOUND_DIVISOR if self._hamiltonian.uses_tau else 1)

    def begin_step(self, state: ElectronicState, previous: Step | None) -> None:
        if previous is None:
            self._input = self._hamiltonian.extract_input(state)
        else:
            del self._evaluation
        guess_matrices = [] if previous else state.density_matrices
        state.release_arrays()
        self._evaluation = self._hamiltonian.evaluate_energy(self._input)
        self._evaluated_populations = self._input.populations
        if guess_matrices:
            self._guess_energy = self._compute_energy(guess_matrices)

    def _compute_energy(self, density_matrices: list[AOMatrix]) -> float:
        """Return the energy of the input density, plus the first-order energy of `density_matrices`."""
        channels = zip(density_matrices, self._evaluation.matrices, strict=True)
        linear_energy = sum(density.dot(matrix) for density, matrices in channels for matrix in matrices)
        for name, gradient in self._evaluation.population_gradients.items():
            linear_energy -= float(np.vdot(gradient, self._evaluated_populations[name]))
        return linear_energy + sum(self._evaluation.energies.values())

    def build_input_matrix(self, spin: int) -> AOMatrix:
        matrix = self._hamiltonian.build_matrix(self._evaluation, spin)
        release_transform_plans(self._discretization.device)  # the solver needs their work areas
        return matrix

    def build_final_matrix(self, spin: int) -> AOMatrix:
        return self._hamiltonian.add_constraints(self.build_input_matrix(spin), spin)

    def end_step(self, state: ElectronicState, previous: Step | None, residual_bound: float) -> StepResult:
        discretization, uses_tau = self._discretization, self._hamiltonian.uses_tau
        fields_out = state.join_fields(uses_tau)
        with discretization.timings.measure_phase("mixing"):
            energy = self._compute_energy(state.density_matrices) + state.entropy_term
            if constraints := self._hamiltonian.constraints:
                energy += constraints.evaluate_energy(state).energy
            fields_in, integrate = self._input.join_fields(uses_tau), discretization.grid.integrate_product
            density, tau = slice(state.spin_count), slice(state.spin_count, None)
            energy += integrate(self._evaluation.potential, fields_out[density], fields_in[density])
            if uses_tau:
                energy += integrate(self._evaluation.tau_potential, fields_out[tau], fields_in[tau])
            populations = self._pack_populations(self._input), self._pack_populations(state)
            del self._input
            fields_next, populations_next, residual_energy = self._mixer.mix_densities(
                fields_in, fields_out, *populations, state.is_gap_closed
            )
            del fields_in, fields_out
            self._input = ElectronicState.from_fields(discretization, fields_next)
            self._input.populations = self._unpack_populations(populations_next)
        previous_energy = previous.energy if previous else self._guess_energy
        return StepResult(energy, energy - previous_energy, residual_energy)

    def _pack_populations(self, state: ElectronicState) -> NDArray[np.float64]:
        """Return one vector, scaled so that the square of a change is its energy."""
        terms = self._hamiltonian.population_terms
        components = [sqrt(term.curvature / 2) * term.get_populations(state).ravel() for term in terms]
        return np.concatenate([np.zeros(0), *components])

    def _unpack_populations(self, vector: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
        populations = {}
        for term in self._hamiltonian.population_terms:
            previous = self._evaluated_populations[term.name]
            components, vector = np.split(vector, [previous.size])
            populations[term.name] = components.reshape(previous.shape) / sqrt(term.curvature / 2)
        return populations

    def compute_energies(self, state: ElectronicState, derivatives: Derivatives | None) -> dict[str, float]:
        discretization, output = self._discretization, self._hamiltonian.evaluate_energy(state)
        if derivatives:
            with discretization.timings.measure_phase("forces"):
                harris_state = copy(state)
                harris_state.populations = self._evaluated_populations
                self._hamiltonian.add_derivatives(harris_state, self._evaluation, derivatives)
                # The residual potential acts on the density, whose motion is close to that of free atoms.
                residual = output.potential - self._evaluation.potential
                atoms = superpose_atoms(discretization)
                discretization.add_density_derivatives(atoms, residual, derivatives, on_site=True)
                if self._hamiltonian.uses_tau:
                    residual = output.tau_potential - self._evaluation.tau_potential
                    discretization.add_density_derivatives(
                        atoms, residual, derivatives, on_site=True, for_tau=True
                    )
        return output.energies

    def compute_deformation(self, state: ElectronicState) -> DeviceArray:
        return subtract_free_atoms(self._input)
