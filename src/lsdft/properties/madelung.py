"""The interaction of a cell's net charge with its periodic images."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import erfc

from lsdft.system.structure import System

EWALD_RANGE = 6.0  # both sums are truncated where their terms have decayed by exp(-EWALD_RANGE^2)


def compute_madelung_energy(system: System) -> float | None:
    """Return the Ewald energy of one point charge per cell in a uniform background, or None if neutral."""
    if not (system.charge and system.periodic.all()):
        return None
    volume = system.volume
    split = np.sqrt(np.pi) / volume ** (1 / 3)
    distances = _list_lattice_norms(system.cell, EWALD_RANGE / split)
    wavenumbers = _list_lattice_norms(2 * np.pi * np.linalg.inv(system.cell).T, 2 * split * EWALD_RANGE)
    potential = (erfc(split * distances) / distances).sum()
    potential += 4 * np.pi / volume * (np.exp(-((wavenumbers / (2 * split)) ** 2)) / wavenumbers**2).sum()
    potential -= 2 * split / np.sqrt(np.pi) + np.pi / (split**2 * volume)
    return float(system.charge**2 * potential / 2)


def _list_lattice_norms(lattice: NDArray[np.float64], radius: float) -> NDArray[np.float64]:
    """Return the lengths of the non-zero lattice vectors, including all up to `radius`."""
    spans = (radius * np.linalg.norm(np.linalg.inv(lattice), axis=0)).astype(np.int64)
    norms = np.linalg.norm((np.indices((2 * spans + 1).tolist()).reshape(3, -1).T - spans) @ lattice, axis=1)
    return norms[norms > 0]
