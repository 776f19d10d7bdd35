"""The repulsion between the point nuclei of a molecule."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.system.structure import System
from lsdft.terms.term import Contribution, Term

PAIRS_PER_BATCH = 1 << 20


class NuclearRepulsion(Term):
    """A direct sum, divided among the ranks: it has a million times fewer terms than the Coulomb matrix."""

    name = "nuclei"

    def __init__(self, system: System) -> None:
        self._charges, self._positions = system.valences, system.positions - system.positions.mean(axis=0)
        self._ranks = system.ranks
        self._energy = self._ranks.sum(sum(float(x.sum()) for _, x in self._divide_charge_products(1)) / 2)

    def evaluate_energy(self, state: ElectronicState) -> Contribution:
        return Contribution(self._energy)

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        positions, gradient = self._positions, np.zeros(self._positions.shape)
        for atoms, weights in self._divide_charge_products(3):
            gradient[atoms] = weights @ positions - weights.sum(axis=1)[:, None] * positions[atoms]
        derivatives.add_per_atom(gradient)

    def _divide_charge_products(self, power: int) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float64]]]:
        """Yield batches of this rank's atoms i, and their rows of Z_i Z_j / r_ij^power, with 0 for j = i."""
        atom_count = len(self._positions)
        local_atoms = np.arange(self._ranks.rank, atom_count, self._ranks.size)
        for atoms in np.array_split(local_atoms, 1 + len(local_atoms) * atom_count // PAIRS_PER_BATCH):
            distances = cdist(self._positions[atoms], self._positions)
            distances[np.arange(len(atoms)), atoms] = np.inf
            yield atoms, np.outer(self._charges[atoms], self._charges) / distances**power
