"""Hirshfeld weights on the uniform grid: F. L. Hirshfeld, Theor. Chim. Acta 44, 129 (1977).

The weight of atoms with the coefficients c_A is sum_A c_A rho_A / sum_A rho_A, for pro-atom densities rho_A.
"""

from collections.abc import Sequence
from copy import copy

import numpy as np

from blocksparse.backend import DeviceArray, HostArray
from lsdft.grids.uniform.collocation import Collocator, Gaussians, compute_strain_derivative
from lsdft.grids.uniform.hierarchy import GridHierarchy
from lsdft.system.derivatives import Derivatives
from lsdft.system.localisation import DENSITY_FLOOR, ProAtom
from lsdft.system.structure import System

# Weights are ratios of tails, so Gaussians are truncated far below the floor, in real and reciprocal space.
TRUNCATED_DENSITY = 1e-3 * DENSITY_FLOOR


class UniformHirshfeldWeights:
    """All methods are collective. Fields are passed as Fourier coefficients on the finest grid."""

    def __init__(self, hierarchy: GridHierarchy, system: System, pro_atoms: Sequence[ProAtom]) -> None:
        densities = [pro_atoms[atom] for atom in system.local_atoms]
        self._atoms = np.repeat(system.local_atoms, [len(x.exponents) for x in densities]).astype(np.int64)
        self._amplitudes = np.concatenate([np.zeros(0), *(x.amplitudes for x in densities)])
        self._exponents = np.concatenate([np.zeros(0), *(x.exponents for x in densities)])
        decays = np.log(np.maximum(abs(self._amplitudes) / TRUNCATED_DENSITY, 1.0))
        self._radii, self._centers = np.sqrt(decays / self._exponents), system.coordinates[self._atoms]
        wavenumbers = 2 * self._exponents * self._radii
        self._levels = np.searchsorted(-hierarchy.max_wavenumbers[1:], -wavenumbers).astype(np.uint8)
        self._hierarchy, self._grid, self._ones = copy(hierarchy), hierarchy.finest, np.ones(system.n_atoms)
        if system.ranks.size > 1:  # pro-atoms need wider halos than the basis does
            halos = np.zeros(len(hierarchy.grids))
            np.maximum.at(halos, self._levels, self._radii)
            widths = np.outer(halos, np.linalg.norm(np.linalg.inv(hierarchy.axes), axis=0))
            centers = self._centers if densities else np.zeros((1, 3))
            self._hierarchy.set_region_bounds(centers.min(axis=0) - widths, centers.max(axis=0) + widths)
        self._collocator = Collocator(self._hierarchy)

    def _select_gaussians(
        self, coefficients: HostArray, degree: int
    ) -> tuple[Gaussians, DeviceArray, DeviceArray, DeviceArray]:
        """The Gaussians of local atoms with a nonzero coefficient, and their radii, amplitudes and atoms."""
        amplitudes = coefficients[self._atoms] * self._amplitudes
        arrays = self._centers, self._exponents, self._levels, self._radii, amplitudes[:, None], self._atoms
        centers, exponents, levels, radii, amplitudes, atoms = (
            self._grid.device.asarray(x[amplitudes != 0]) for x in arrays
        )
        return Gaussians(degree, centers, exponents, levels), radii, amplitudes, atoms

    def _collocate_field(self, coefficients: HostArray) -> DeviceArray:
        buffer = self._hierarchy.allocate_buffer()
        self._collocator.add_gaussians(*self._select_gaussians(coefficients, 0)[:3], buffer)
        return self._grid.to_real_space(self._hierarchy.sum_levels(buffer))

    def _compute_denominator(self) -> DeviceArray:
        denominator = self._collocate_field(self._ones)
        denominator += DENSITY_FLOOR
        return denominator

    def compute_weight(self, coefficients: HostArray) -> DeviceArray:
        weight = self._collocate_field(coefficients)
        weight /= self._compute_denominator()
        return self._grid.to_reciprocal_space(weight)

    def _integrate_moments(self, gaussians: Gaussians, radii: DeviceArray, field: DeviceArray) -> DeviceArray:
        buffer = self._hierarchy.project_to_levels(self._grid.to_reciprocal_space(field))
        return self._collocator.compute_moments(gaussians, radii, buffer)

    def compute_populations(self, densities: DeviceArray) -> HostArray:
        """Return the integral of each atom's weight times each of the `densities`."""
        grid, denominator = self._grid, self._compute_denominator()
        gaussians, radii, amplitudes, atoms = self._select_gaussians(self._ones, 0)
        indices, populations = grid.device.to_host(atoms), []
        for density in densities:
            moments = self._integrate_moments(gaussians, radii, grid.to_real_space(density) / denominator)
            weights = grid.device.to_host(amplitudes * moments)[:, 0]
            populations.append(np.bincount(indices, weights, len(self._ones)))
        return grid.ranks.sum(np.array(populations, float))

    def add_derivatives(
        self, coefficients: HostArray, density: DeviceArray, derivatives: Derivatives
    ) -> DeviceArray:
        """Return the weight, and add the derivatives of its product with `density`, fixed at the points."""
        grid, axes = self._grid, self._hierarchy.axes
        denominator, weight = self._compute_denominator(), self._collocate_field(coefficients)
        weight /= denominator
        field = grid.to_real_space(density) / denominator
        del denominator
        for factors in (coefficients, -self._ones):
            gaussians, radii, amplitudes, atoms = self._select_gaussians(factors, 1 + derivatives.with_strain)
            moments = self._integrate_moments(gaussians, radii, field)
            gradient = 2 * gaussians.exponents[:, None] * amplitudes * moments[:, 1:4]
            derivatives.add(atoms, gradient @ grid.device.upload_constant(axes))
            if derivatives.with_strain and len(radii):
                derivatives.strain += compute_strain_derivative(gaussians, amplitudes, moments, axes)
            field *= weight
        weight = grid.to_reciprocal_space(weight)
        derivatives.add_replicated(grid.integrate_product(weight, density) * np.eye(3))
        return weight
