"""Constraints on Hirshfeld populations: Q. Wu and T. Van Voorhis, Phys. Rev. A 72, 024502 (2005)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lsdft.discretization.base import Discretization
from lsdft.integrals.matrix import AOMatrix
from lsdft.settings.localisation import SPIN_FACTORS, Constraint
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.system.localisation import get_atom_coefficients, make_pro_atoms
from lsdft.terms.hirshfeld import make_hirshfeld_operator
from lsdft.terms.term import Contribution, Term


class Constraints(Term):
    """The energy `multipliers` . (populations - `targets`), which is zero once the constraints hold.

    The multipliers change within an SCF step, so `evaluate_energy` returns no matrices for mixers.
    They are applied by `add_potential`.
    """

    name = "constraints"

    def __init__(
        self, discretization: Discretization, entries: Sequence[str], radius_entries: Sequence[str] = ()
    ) -> None:
        system, constraints = discretization.system, list(map(Constraint.parse, entries))
        self.entries, self.targets = list(entries), np.array([x.target for x in constraints])
        self.multipliers = np.zeros(len(entries))
        # An estimate of minus d multipliers / d populations, or None until the multipliers have a guess.
        self.inverse_response: NDArray[np.float64] | None = None
        self._coefficients = np.array([get_atom_coefficients(system, x) for x in constraints])
        self._spin_factors = np.array(
            [SPIN_FACTORS[x.quantity][: discretization.spin_count] for x in constraints]
        )
        self._ion_charges = (
            self._coefficients @ system.valences * [x.quantity == "charge" for x in constraints]
        )
        with discretization.timings.measure_phase(self.name):
            self._operator = make_hirshfeld_operator(discretization, make_pro_atoms(system, radius_entries))
            self._weights = list(map(self._operator.compute_matrix, self._coefficients))

    @property
    def potential_ranges(self) -> NDArray[np.float64]:
        """For each constraint, the largest difference of its potential between atoms, per unit multiplier."""
        return np.ptp(self._coefficients, axis=1)

    def compute_populations(self, density_matrices: Sequence[AOMatrix]) -> NDArray[np.float64]:
        """Collective. Return the population of each constraint."""
        traces = [[matrix.dot(weight) for matrix in density_matrices] for weight in self._weights]
        return self._ion_charges + (self._spin_factors * traces).sum(axis=1)

    def add_potential(self, matrix: AOMatrix, spin: int) -> AOMatrix:
        """Return the sum of `matrix` and the potential of the constraints."""
        for factor, weight in zip(self.multipliers * self._spin_factors[:, spin], self._weights, strict=True):
            matrix = matrix + weight * factor
        return matrix

    def evaluate_energy(self, state: ElectronicState) -> Contribution:
        if not state.density_matrices:  # the input of density mixing
            return Contribution(0.0)
        errors = self.compute_populations(state.density_matrices) - self.targets
        return Contribution(float(self.multipliers @ errors))

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        coefficients = (self.multipliers * self._spin_factors.T) @ self._coefficients
        self._operator.add_derivatives(state, coefficients, derivatives)
