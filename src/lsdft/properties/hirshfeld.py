"""Hirshfeld charges and magnetic moments."""

import numpy as np
from numpy.typing import NDArray

from lsdft.state import ElectronicState
from lsdft.system.localisation import make_pro_atoms
from lsdft.terms.hirshfeld import make_hirshfeld_operator


def compute_hirshfeld_charges(state: ElectronicState) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Collective. Return each atom's net charge and its moment, with the weights of free atoms."""
    system = state.discretization.system
    operator = make_hirshfeld_operator(state.discretization, make_pro_atoms(system))
    populations = operator.compute_populations(state)
    return system.valences - populations.sum(axis=0), populations[0] - populations[-1]
