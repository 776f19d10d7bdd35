"""The electric dipole moment."""

import numpy as np

from lsdft.integrals.one_electron.dipole import compute_dipole
from lsdft.state import ElectronicState


def compute_dipole_moment(state: ElectronicState) -> list[float] | None:
    """Return the dipole's components along the open axes in atomic units, or None for a crystal."""
    system = state.discretization.system
    if system.periodic.all():
        return None
    dipole = compute_dipole(state.discretization.pair_list, state.sum_density_matrices().to_packed())
    normals = system.cell[~system.periodic]
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    return (normals @ dipole @ normals).tolist()
