"""What an analysis takes from a converged calculation, and the orbitals of its dense matrices."""

from typing import Protocol

import numpy as np
from ase import Atoms

from lsdft.hamiltonian import Hamiltonian
from lsdft.scf.bloch_hamiltonian import BlochHamiltonian
from lsdft.scf.loop import Method
from lsdft.scf.occupations import compute_fermi_occupations
from lsdft.scf.solvers import Solver, can_diagonalise
from lsdft.settings.options import Settings
from lsdft.state import Eigenstates, ElectronicState


class ConvergedCalculation(Protocol):
    atoms: Atoms
    settings: Settings

    @property
    def hamiltonian(self) -> Hamiltonian: ...

    @property
    def solver(self) -> Solver: ...

    @property
    def mixer(self) -> Method: ...

    @property
    def state(self) -> ElectronicState: ...

    def build_bloch_hamiltonian(self) -> BlochHamiltonian: ...


def count_occupied_states(state: ElectronicState, spin: int) -> float:
    """Collective. Return the occupied states per cell of one spin channel."""
    return state.density_matrices[spin].dot(state.discretization.overlap) * state.spin_count / 2


def is_diagonalisable(calculation: ConvergedCalculation) -> bool:
    """Collective. Whether the SCF has had dense matrices, or they are small."""
    discretization = calculation.state.discretization
    return calculation.solver.is_dense or discretization.is_dense or can_diagonalise(discretization)


def compute_eigenstates(calculation: ConvergedCalculation, spin: int) -> Eigenstates:
    """Collective. Return all orbitals of one spin channel at the Gamma point, at cubic cost."""
    state, temperature = calculation.state, calculation.solver.temperature
    discretization, capacity = state.discretization, 2 / state.spin_count
    basis, matrix = discretization.orthonormal_basis, calculation.mixer.build_final_matrix(spin)
    values, coefficients = basis.solve(matrix.to_dense(), len(basis))
    eigenvalues = discretization.device.to_host(values)
    if state.eigenstates:  # a minimum may have an empty state below an occupied one
        occupations = state.eigenstates[spin].occupations
        return Eigenstates(eigenvalues, np.pad(occupations, (0, len(basis) - len(occupations))), coefficients)
    count = count_occupied_states(state, spin)
    occupations = 1.0 * (np.arange(len(basis)) < round(count))
    if temperature:
        occupations = compute_fermi_occupations(eigenvalues, count, temperature)[0]
    return Eigenstates(eigenvalues, capacity * occupations, coefficients)
