"""Collocation of a density matrix onto the grid, and integration of a potential into its matrix."""

import numpy as np

from blocksparse.backend import Device, DeviceArray, HostArray, SpillableArray
from lsdft.grids.uniform.collocation import Collocator, Gaussians, compute_strain_derivative, prefetch_kernels
from lsdft.grids.uniform.hierarchy import GridHierarchy, HierarchySizes, get_level_shapes
from lsdft.integrals.one_electron.derivatives import PairDensityGradient
from lsdft.integrals.one_electron.expansion import PairDensityTransform
from lsdft.integrals.one_electron.screening import compute_screened_radii
from lsdft.integrals.shell_pairs import PairCounts, PrimitivePairBatch, PrimitivePairList
from lsdft.runtime.memory import Footprint
from lsdft.settings.tolerances import Tolerances
from lsdft.system.derivatives import Derivatives
from lsdft.system.structure import System

# Every product is assigned a grid on which its Fourier transform has decayed by exp(-MIN_DECAY).
MIN_DECAY = 3.0
CORE_CHARGE_DECAY = 32.0
TAU_COEFFICIENT_RATIO = 3.5  # of the monomials of tau to those of the density, for two p functions
MAX_COEFFICIENT = 1e4  # of a density matrix, for the width of halos


def _get_min_cutoff(system: System) -> float:
    return 8 * min(kind.min_exponent for kind in system.kinds) * MIN_DECAY


def estimate_hierarchy(device: Device, system: System, cutoff: float) -> HierarchySizes:
    shapes = get_level_shapes(system.cell, cutoff, _get_min_cutoff(system))
    return HierarchySizes.from_shapes(device, shapes, system.ranks.size)


def estimate_multigrid_bytes(
    counts: PairCounts, hierarchy: HierarchySizes, spin_count: int, uses_tau: bool = False
) -> Footprint:
    """Return the footprint without the SCF's arrays: density matrices, densities and potentials."""
    packed_bytes, density_bytes = counts.packed_bytes, hierarchy.coefficient_bytes
    gaussian_bytes = (3 * 8 + 8 + 1 + 8) * counts.product_count  # center, exponent, level and radius
    collocation_bytes = hierarchy.buffer_bytes + packed_bytes + counts.expansion_bytes
    # The matrix of the density's potential exists while that of vtau is integrated.
    collocation_bytes += uses_tau * (
        packed_bytes + (TAU_COEFFICIENT_RATIO - 1) * 8 * counts.batch_coefficients
    )
    peak_bytes = max(collocation_bytes, hierarchy.transfer_bytes) + (spin_count - 1) * density_bytes
    # The SCF frees its output density before collocation and before integration.
    return Footprint(
        spillable=gaussian_bytes,
        temporary=peak_bytes - spin_count * density_bytes,
        working=spin_count * max(packed_bytes, density_bytes) + peak_bytes,
    )


class Multigrid:
    """The products of a basis, each on the coarsest level of a grid hierarchy that resolves it.

    Levels depend only on the geometry, so the density is linear in the density matrix, apart from the
    truncated tails. With `for_tau`, a method works on the kinetic-energy density instead of the density.
    """

    def __init__(self, pair_list: PrimitivePairList, cutoff: float, tolerances: Tolerances) -> None:
        self.device, self.pair_list, self.tolerances = pair_list.device, pair_list, tolerances
        system, device = pair_list.system, pair_list.device
        prefetch_kernels(device, {batch.degree for batch in pair_list.batches})
        self.hierarchy = GridHierarchy(device, system.ranks, system.cell, cutoff, _get_min_cutoff(system))
        self._to_axes = self.device.asarray(np.linalg.inv(self.hierarchy.axes))
        self._positions = self.device.asarray(pair_list.system.positions)
        pairs = pair_list.first, pair_list.vectors, pair_list.distances
        self._batches = [(batch, *self._assign_levels(batch, *pairs)) for batch in pair_list.batches]
        if system.ranks.size > 1:
            self._set_halo_regions()
        self._collocator = Collocator(self.hierarchy)

    def _set_halo_regions(self) -> None:
        """Restrict each level to this rank's domain, plus a halo that contains its Gaussians."""
        pair_list, system, hierarchy, xp = (
            self.pair_list,
            self.pair_list.system,
            self.hierarchy,
            self.device.xp,
        )
        halos = xp.zeros(len(hierarchy.grids))
        halos[0] = np.sqrt(CORE_CHARGE_DECAY / system.core_exponents.min())
        for batch, gaussians, _ in self._batches:
            bounds, distances = pair_list.get_bounds(batch), pair_list.distances[batch.pairs]
            radii = bounds.compute_radii(distances, self.tolerances.collocation / MAX_COEFFICIENT)
            xp.maximum.at(halos, gaussians.levels, bounds.fraction * distances + radii)
        widths = np.outer(self.device.to_host(halos), np.linalg.norm(np.linalg.inv(hierarchy.axes), axis=0))
        coordinates = system.coordinates[system.local_atoms] if len(system.local_atoms) else np.zeros((1, 3))
        hierarchy.set_region_bounds(coordinates.min(axis=0) - widths, coordinates.max(axis=0) + widths)

    def _assign_levels(
        self, batch: PrimitivePairBatch, first: DeviceArray, vectors: DeviceArray, distances: DeviceArray
    ) -> tuple[Gaussians, SpillableArray]:
        """Return a batch's Gaussians and their integration radii. The arrays are those of all atom pairs."""
        bounds, pairs = self.pair_list.get_bounds(batch), batch.pairs
        distances = distances[pairs]
        centers = self._positions[first[pairs]]
        centers += bounds.fraction[:, None] * vectors[pairs]
        # The Fourier transform of a product decays at G = 2 p r as the product itself does at r.
        wavenumbers = bounds.compute_radii(distances, self.tolerances.resolution, MIN_DECAY)
        wavenumbers *= 2 * bounds.exponent
        coarser_limits = self.device.asarray(-self.hierarchy.max_wavenumbers[1:])
        levels = self.device.xp.searchsorted(coarser_limits, -wavenumbers).astype(np.uint8)
        gaussians = Gaussians(batch.degree, centers @ self._to_axes, bounds.exponent, levels)
        radii = bounds.compute_radii(distances, self.tolerances.integration)
        return gaussians, self.device.make_spillable(radii)

    def compute_density(self, density_matrix: DeviceArray, for_tau: bool = False) -> DeviceArray:
        """Return the Fourier coefficients of the density of the packed `density_matrix`."""
        return self.hierarchy.sum_levels(self._collocate_levels(density_matrix, for_tau))

    def _collocate_levels(self, density_matrix: DeviceArray, for_tau: bool) -> DeviceArray:
        matrix = self.pair_list.pattern.double_off_diagonal(density_matrix)
        buffer = self.hierarchy.allocate_buffer()
        transform = PairDensityTransform(self.pair_list, self.hierarchy.axes, for_tau=for_tau)
        eps, extra_degree = self.tolerances.collocation, transform.extra_degree
        for batch, gaussians, _ in self._batches:
            polynomials = transform.expand_batch(batch, matrix)
            radii = compute_screened_radii(
                self.device, batch, polynomials, gaussians.exponents, eps, extra_degree
            )
            self._collocator.add_gaussians(gaussians, radii, polynomials, buffer, extra_degree)
            del polynomials
        return buffer

    def compute_matrix(self, potential: DeviceArray, for_tau: bool = False) -> DeviceArray:
        """Return the packed matrix of the `potential`, which is given by its Fourier coefficients."""
        buffer = self.hierarchy.project_to_levels(potential)
        matrix = self.pair_list.pattern.zeros()
        transform = PairDensityTransform(self.pair_list, self.hierarchy.axes, for_tau=for_tau)
        for batch, gaussians, radii in self._batches:
            moments = self._collocator.compute_moments(
                gaussians, radii.load(), buffer, transform.extra_degree
            )
            transform.contract_batch(batch, moments, matrix)
            del moments
        return matrix

    def add_derivatives(
        self,
        density_matrix: DeviceArray,
        potential: DeviceArray,
        derivatives: Derivatives,
        on_site: bool = False,
        for_tau: bool = False,
    ) -> None:
        """Add the derivatives of the density's energy in a potential that is fixed at the grid points.

        The volume per point is also fixed. `on_site` selects only the products within single atoms.
        """
        pair_list, axes, xp = self.pair_list, self.hierarchy.axes, self.device.xp
        buffer = self.hierarchy.project_to_levels(potential)
        matrix = pair_list.pattern.double_off_diagonal(density_matrix)
        gradient, distances = PairDensityGradient(pair_list, axes, for_tau=for_tau), pair_list.distances
        extra_degree = gradient.extra_degree + 1 + derivatives.with_strain
        for batch, gaussians, _ in self._batches:
            if on_site:
                indices = xp.flatnonzero(distances[batch.pairs] == 0)
                batch, gaussians = batch.select_products(indices), gaussians.select_functions(indices)
            indices, polynomials, radii = gradient.screen_products(
                batch, gaussians.exponents, matrix, self.tolerances.derivative
            )
            if not len(indices):
                continue
            gaussians = gaussians.select_functions(indices, extra_degree)
            moments = self._collocator.compute_moments(gaussians, radii, buffer)
            gradient.add_batch(batch.select_products(indices), matrix, moments)
            if derivatives.with_strain:
                derivatives.strain += compute_strain_derivative(gaussians, polynomials, moments, axes)
        d_first, d_second, d_vector = gradient.get_gradients()
        derivatives.add(pair_list.first, d_first)
        derivatives.add(pair_list.second, d_second)
        derivatives.add_strain(pair_list.vectors, d_vector)

    def collocate_charges(self, charges: HostArray, exponents: HostArray) -> DeviceArray:
        """Return the Fourier coefficients of one spherical Gaussian charge on each atom."""
        buffer = self.hierarchy.allocate_buffer(depth=1)
        self._collocator.add_gaussians(*self._make_atomic_gaussians(charges, exponents, 0), buffer)
        return self.hierarchy.sum_levels(buffer, depth=1)

    def differentiate_charges(
        self, charges: HostArray, exponents: HostArray, potential: DeviceArray, derivatives: Derivatives
    ) -> None:
        """Add the derivatives of the energy of the charges of `collocate_charges` in `potential`."""
        device, axes, degree = self.device, self.hierarchy.axes, 1 + derivatives.with_strain
        gaussians, radii, amplitudes = self._make_atomic_gaussians(charges, exponents, degree)
        moments = self._collocator.compute_moments(
            gaussians, radii, self.hierarchy.project_to_levels(potential, 1)
        )
        gradient = (
            2 * gaussians.exponents[:, None] * amplitudes * moments[:, 1:4] @ device.upload_constant(axes)
        )
        derivatives.add(device.asarray(self.pair_list.system.local_atoms), gradient)
        if derivatives.with_strain and len(radii):
            derivatives.strain += compute_strain_derivative(gaussians, amplitudes, moments, axes)

    def _make_atomic_gaussians(
        self, charges: HostArray, exponents: HostArray, degree: int
    ) -> tuple[Gaussians, DeviceArray, DeviceArray]:
        """Return this rank's Gaussians, their radii and their amplitudes."""
        device, system = self.device, self.pair_list.system
        charges, exponents = charges[system.local_atoms], exponents[system.local_atoms]
        centers, levels = system.coordinates[system.local_atoms], device.xp.zeros(len(charges), np.uint8)
        return (
            Gaussians(degree, device.asarray(centers), device.asarray(exponents), levels),
            device.asarray(np.sqrt(CORE_CHARGE_DECAY / exponents)),
            device.asarray((charges * (exponents / np.pi) ** 1.5)[:, None]),
        )
