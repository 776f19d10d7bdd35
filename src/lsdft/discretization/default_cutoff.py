"""The default grid, derived from the free atom of each element in its basis set.

The cutoff resolves the density. That is not enough for the exchange-correlation energy: the valence density
has a minimum at the nucleus, where the functional varies much faster than any basis function. The error of a
sum over grid points is the integrand's Fourier transform at twice the highest wavenumber, which for an atom
is a radial integral. It determines the depth and the radius of the grid refinements around each nucleus.
"""

from functools import lru_cache

import numpy as np

from blocksparse.backend import DeviceArray
from lsdft.grids.uniform.patches import Refinement
from lsdft.system.free_atom import compute_atomic_density_matrix
from lsdft.system.kinds import Kind
from lsdft.system.structure import System
from lsdft.xc.functionals import MIN_DENSITY, Functional

# Rydberg per bohr^-2 of the largest exponent
CUTOFF_PER_BASIS_EXPONENT = 50.0
CUTOFF_PER_CORE_EXPONENT = 30.0
MIN_CUTOFF = 200.0
MAX_TRUNCATED_DENSITY = 5e-3  # bohr^-3, summed over the Fourier components beyond the cutoff

MAX_ALIASING_FORCE = 1e-4  # Hartree/bohr, from any one aliased Fourier component
MAX_REFINEMENT_DEPTH = 3
WEIGHT_WIDTH = 5.0  # times the inverse of the highest wavenumber
WEIGHT_ORDERS = (4, 6, 8, 12, 16, 20)

RADIAL_STEP = 0.002
RADII = np.arange(1, 3000, dtype=np.float64) * RADIAL_STEP
WINDOW = np.exp(-((RADII / 4.0) ** 8))  # a sharp truncation would add high-frequency components


def choose_default_cutoff(system: System) -> float:
    """Return the cutoff in Rydberg that every element needs, for errors up to 1e-5 Hartree per atom."""
    return 50.0 * float(np.ceil(max(map(_compute_kind_cutoff, system.kinds)) / 50.0))


@lru_cache
def _compute_kind_cutoff(kind: Kind) -> float:
    step, subsample = 0.25, slice(4, None, 5)
    wavenumbers, radii = np.arange(300, 0, -1) * step, RADII[subsample]
    radial = (_compute_atomic_density(kind) * WINDOW * RADII)[subsample]
    coefficients = 4 * np.pi * radii[0] * np.sin(np.outer(wavenumbers, radii)) @ radial
    tail_sums = np.cumsum(abs(coefficients) * wavenumbers) * step / (2 * np.pi**2)
    return max(
        wavenumbers[tail_sums < MAX_TRUNCATED_DENSITY].min(initial=wavenumbers[0]) ** 2,
        CUTOFF_PER_BASIS_EXPONENT * max(max(shell.exponents) for shell in kind.shells),
        CUTOFF_PER_CORE_EXPONENT * kind.pseudopotential.core_exponent,
        MIN_CUTOFF,
    )


def _compute_atomic_density(kind: Kind) -> DeviceArray:
    kind = kind.real_kind or kind  # grid errors cancel in a counterpoise correction only on equal grids
    radial = np.array([shell.evaluate_radial_part(RADII) for shell in kind.shells for _ in range(shell.size)])
    return ((compute_atomic_density_matrix(kind) @ radial) * radial).sum(axis=0) / (4 * np.pi)


def _compute_atomic_tau(kind: Kind) -> np.ndarray:
    """Return the kinetic-energy density of the spherical atom."""
    kind = kind.real_kind or kind
    shells = [shell for shell in kind.shells for _ in range(shell.size)]
    radial = np.array([shell.evaluate_radial_part(RADII) for shell in shells])
    centrifugal = np.sqrt([shell.angular_momentum * (shell.angular_momentum + 1) for shell in shells])
    gradients = np.array([np.gradient(radial, RADIAL_STEP, axis=1), radial * centrifugal[:, None] / RADII])
    return np.sum((compute_atomic_density_matrix(kind) @ gradients) * gradients, axis=(0, 1)) / (8 * np.pi)


@lru_cache
def choose_xc_refinements(kind: Kind, functional: Functional, cutoff: float) -> list[Refinement]:
    """The minimal refinements that keep the aliasing force on a free atom under `MAX_ALIASING_FORCE`."""
    density = _compute_atomic_density(kind)
    sigma = np.gradient(density, RADIAL_STEP) ** 2
    taus = [_compute_atomic_tau(kind)] if functional.uses_tau else []
    integrand = functional.evaluate_xc(np, [np.maximum(density, MIN_DENSITY)], [sigma], taus)[0] * WINDOW
    refinements, limit = [], MAX_ALIASING_FORCE / functional.grid_error_factor
    for depth in range(MAX_REFINEMENT_DEPTH):
        wavenumber = 2**depth * cutoff**0.5
        if _estimate_aliasing_force(integrand, wavenumber) < limit:
            break
        for order in WEIGHT_ORDERS:
            refinement = Refinement(depth, WEIGHT_WIDTH / wavenumber, order)
            remainder = integrand * (1 - refinement.compute_weight(np, RADII**2))
            if _estimate_aliasing_force(remainder, wavenumber) < limit / 2:
                break
        refinements.append(refinement)
    return refinements


def _estimate_aliasing_force(integrand: DeviceArray, wavenumber: float) -> float:
    """Return the maximum over the lowest aliased frequencies of a grid that resolves `wavenumber`."""
    sines = np.sin(np.outer(2 * wavenumber * np.linspace(1, 1.42, 12), RADII))
    return float(np.abs(8 * np.pi * RADIAL_STEP * sines @ (integrand * RADII)).max())
