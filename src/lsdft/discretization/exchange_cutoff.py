"""The plane-wave cutoff of exact exchange, from the orbitals of each element's free atom.

The truncation of the orbitals costs about one Hartree for each electron above the cutoff. Pair densities
decay more slowly, and their Coulomb energy above the cutoff is lost too.
"""

from functools import lru_cache

import numpy as np

from lsdft.discretization.plane_waves import Floats
from lsdft.system.free_atom import compute_atomic_density_matrix
from lsdft.system.kinds import Kind
from lsdft.system.structure import System

WAVENUMBER_STEP, RADIAL_STEP = 0.1, 0.02
WAVENUMBERS = np.arange(800, 20, -1) * WAVENUMBER_STEP  # 1/bohr, descending
RADII = np.arange(1, 400, dtype=np.float64) * RADIAL_STEP
WINDOW = np.exp(-((RADII / 5.0) ** 8))  # a sharp truncation would add high-frequency components
POLARISATION_OCCUPATION = 2e-3  # of each basis function, for those that the free atom leaves empty


@lru_cache
def _estimate_errors(kind: Kind) -> Floats:
    """Return the error of the atom's exchange energy with each of `WAVENUMBERS` as the cutoff."""
    kind = kind.real_kind or kind
    shells, transforms = [shell for shell in kind.shells for _ in range(shell.size)], []
    for shell in shells:
        exponents, degree = np.array(shell.exponents), shell.angular_momentum
        factors = np.array(shell.coefficients) / (2 * exponents) ** (degree + 1.5)
        transforms.append(
            WAVENUMBERS**degree * (factors @ np.exp(-np.outer(0.25 / exponents, WAVENUMBERS**2)))
        )
    density_matrix = compute_atomic_density_matrix(kind) + POLARISATION_OCCUPATION * np.eye(len(shells))
    electrons = (density_matrix @ transforms * transforms).sum(axis=0) * WAVENUMBERS**2
    # The tails of the angular momenta can cancel in the density, but not in the pairs.
    radial = np.array([shell.evaluate_radial_part(RADII) for shell in shells])
    degrees = np.array([shell.angular_momentum for shell in shells])
    densities = (degrees == np.unique(degrees)[:, None]) @ (density_matrix @ radial * radial)
    sines = np.sin(np.outer(RADII, WAVENUMBERS)) * RADIAL_STEP / WAVENUMBERS
    pair_energies = abs(densities * WINDOW * RADII @ sines).sum(axis=0) ** 2 / (2 * np.pi)
    return np.cumsum(electrons + pair_energies) * WAVENUMBER_STEP


def choose_max_wavenumber(system: System, tolerance: float) -> float:
    """Return the wavenumber in 1/bohr that gives each kind an error under `tolerance` Hartree."""
    errors = np.max([_estimate_errors(kind) for kind in system.kinds], axis=0)
    return float(WAVENUMBERS[errors < tolerance].min(initial=WAVENUMBERS[0]))
