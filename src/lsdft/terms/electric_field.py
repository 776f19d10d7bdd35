"""The energy -F . dipole of electrons and ions in a uniform field F along the open axes."""

from dataclasses import replace

import numpy as np
from ase.units import Bohr, Hartree
from numpy.typing import ArrayLike

from lsdft.integrals.matrix import AOMatrix
from lsdft.integrals.one_electron.derivatives import PairDensityGradient
from lsdft.integrals.one_electron.expansion import PairDensityTransform
from lsdft.integrals.one_electron.linear_potential import compute_linear_moments
from lsdft.integrals.shell_pairs import PrimitivePairList
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.terms.term import Contribution, LinearTerm


class ElectricField(LinearTerm):
    """The potential is zero at the origin of the input's frame. Its matrix needs no grid."""

    name = "electric_field"

    def __init__(self, pair_list: PrimitivePairList, field: ArrayLike) -> None:
        """`field` is in V/Angstrom."""
        self._pair_list, system = pair_list, pair_list.system
        self.field = np.asarray(field, float) * Bohr / Hartree  # in atomic units
        matrix, transform = pair_list.pattern.zeros(), PairDensityTransform(pair_list)
        for batch in pair_list.batches:
            moments = compute_linear_moments(pair_list, batch, batch.degree, self.field)
            transform.contract_batch(batch, moments, matrix)
        self.matrix = AOMatrix(pair_list.pattern, matrix)
        self._ion_energy = -float(system.valences @ (system.positions + system.origin) @ self.field)

    def evaluate_energy(self, state: ElectronicState) -> Contribution:
        electrons = super().evaluate_energy(state)
        return replace(electrons, energy=electrons.energy + self._ion_energy)

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        pair_list = self._pair_list
        matrix = pair_list.pattern.double_off_diagonal(state.sum_density_matrices().to_packed())
        gradient = PairDensityGradient(pair_list)
        for batch in pair_list.batches:
            moments = compute_linear_moments(pair_list, batch, batch.degree + 1, self.field)
            gradient.add_batch(batch, matrix, moments)
        d_first, d_second, _ = gradient.get_gradients()
        derivatives.add(pair_list.first, d_first)
        derivatives.add(pair_list.second, d_second)
        derivatives.add_strain(pair_list.vectors, d_second)  # the potential is constant along the lattice
        derivatives.add_replicated(0.0, -np.outer(pair_list.system.valences, self.field))
