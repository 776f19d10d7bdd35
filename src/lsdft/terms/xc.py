"""The exchange-correlation energy, integrated on a uniform grid that is refined near nuclei."""

from collections.abc import Sequence
from math import prod
from threading import Lock

import numpy as np

from blocksparse.backend import Device, DeviceArray, get_thread_count
from lsdft.grids.uniform.fft import Grid
from lsdft.grids.uniform.halo import HaloRegion
from lsdft.grids.uniform.hierarchy import HierarchySizes
from lsdft.grids.uniform.patches import Patches, Refinement
from lsdft.runtime.memory import MIN_BATCH_BYTES, Footprint, get_batch_bytes
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.system.structure import System
from lsdft.terms.term import Contribution, Quantity, Term
from lsdft.xc.driver import XCDriver
from lsdft.xc.functionals import Functional

# A functional's temporaries stay in the CPU's cache, and are bounded on the GPU.
POINTS_PER_CHUNK = {"cpu": 1 << 15, "gpu": 1 << 23}
CHUNK_TEMPORARIES = (8, 18, 24)  # arrays per spin channel, of an LDA, a GGA and a meta-GGA


def _get_chunk_size(device: Device, field_bytes: float) -> int:
    batch_bytes = int(get_batch_bytes(device, max(field_bytes, MIN_BATCH_BYTES)))
    return max(1, min(POINTS_PER_CHUNK[device.name], batch_bytes // 8))


def estimate_xc_bytes(
    device: Device, functional: Functional, grid_sizes: HierarchySizes, spin_count: int, is_refined: bool
) -> Footprint:
    """Return the footprint with the density, the total potential, the fields and one FFT result."""
    field_bytes, thread_count = grid_sizes.coefficient_bytes, 1 if device.is_gpu else get_thread_count()
    channel_count = spin_count * (1 + functional.uses_tau)
    fields = (channel_count * (1 + is_refined) + 3 * spin_count * functional.uses_gradient) * field_bytes
    chunk = min(8 * _get_chunk_size(device, field_bytes) * thread_count, field_bytes)
    chunks = spin_count * CHUNK_TEMPORARIES[functional.uses_gradient + functional.uses_tau] * chunk
    temporary = channel_count * field_bytes + fields + max(field_bytes, chunks) + grid_sizes.transform_bytes
    return Footprint.for_operation(channel_count * field_bytes, temporary)


class UniformGridXC(Term):
    """The semilocal part of a functional. `refinements` has a list for each kind of atom, or is empty."""

    name = "xc"

    def __init__(
        self, grid: Grid, functional: Functional, system: System, refinements: Sequence[Sequence[Refinement]]
    ) -> None:
        self._grid, self._driver = grid, XCDriver(grid.device, functional)
        self.needs = frozenset(
            {Quantity.DENSITY, Quantity.TAU} if functional.uses_tau else {Quantity.DENSITY}
        )
        self._chunk_size = _get_chunk_size(grid.device, 8 * prod(grid.field_shape))
        self._batches: list[tuple[Patches, slice]] = []
        for kind, kind_refinements in enumerate(refinements):
            atoms = system.local_atoms[system.kind_of_atom[system.local_atoms] == kind]
            for refinement in kind_refinements:
                patches = Patches(grid, system.cell, refinement, atoms, system.positions[atoms])
                size = max(1, self._chunk_size // patches.box_size)
                self._batches += [(patches, slice(i, i + size)) for i in range(0, len(atoms), size)]
        self._halo = None
        if any(refinements):
            corners = [x[batch] for patches, batch in self._batches for x in (patches.first, patches.last)]
            indices = np.concatenate(corners or [np.zeros((1, 3), np.int64)])
            self._halo = HaloRegion(grid, indices.min(axis=0), indices.max(axis=0))

    def evaluate_energy(self, state: ElectronicState) -> Contribution:
        grid, density = self._grid, state.density
        fields = self._make_fields(state)
        refinement_energy, corrections = self._integrate_refinements(fields)
        energy, fluxes = self._integrate_grid(density, fields)
        potentials = []
        for flux in fluxes + [[]] * (len(fields) - len(fluxes)):
            if corrections:
                fields[0] += corrections.pop(0)
            # Each field is freed as it is transformed, so the potential takes no additional memory.
            potential = grid.to_reciprocal_space(fields.pop(0))
            for axis, component in enumerate(flux):
                potential -= grid.get_derivative(grid.to_reciprocal_space(component), axis, in_place=True)
            potentials.append(potential)
        energy, spin_count = grid.ranks.sum(energy + refinement_energy), state.spin_count
        return Contribution(energy, potentials[:spin_count], tau_potentials=potentials[spin_count:])

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        if not (self._halo or derivatives.with_strain):
            return
        grid, density = self._grid, state.density
        fields = self._make_fields(state)
        refinement_energy, _ = self._integrate_refinements(fields, derivatives)
        if derivatives.with_strain:
            energy, fluxes = self._integrate_grid(density, fields)
            strain = grid.ranks.sum(energy + refinement_energy) * np.eye(3)
            for channel, flux in zip(density, fluxes, strict=True):
                for a, component in enumerate(map(grid.to_reciprocal_space, flux)):
                    for b in range(3):
                        strain[a, b] -= grid.integrate_product(component, grid.get_derivative(channel, b))
            derivatives.add_replicated(strain)

    def _make_fields(self, state: ElectronicState) -> list[DeviceArray]:
        """Return each channel's density at the grid points, followed for a meta-GGA by each channel's tau."""
        fields = list(map(self._to_real_space, state.density))
        return fields + list(map(self._to_real_space, state.tau)) if self._driver.uses_tau else fields

    def _to_real_space(self, coefficients: DeviceArray) -> DeviceArray:
        """The result is contiguous, so that chunks of it can be overwritten."""
        return self._grid.device.asarray(self._grid.to_real_space(coefficients))

    def _integrate_grid(
        self, density: DeviceArray, fields: list[DeviceArray]
    ) -> tuple[float, list[list[DeviceArray]]]:
        """Return this rank's energy and each flux dE/d(grad density). vrho and vtau overwrite `fields`."""
        grid, driver, size = self._grid, self._driver, self._chunk_size
        gradients = [
            [self._to_real_space(grid.get_derivative(channel, axis)) for axis in range(driver.gradient_size)]
            for channel in density
        ]

        def integrate_chunk(index: int) -> DeviceArray:
            chunk = slice(index * size, (index + 1) * size)
            views = [[field.reshape(-1)[chunk] for field in group] for group in (fields, *gradients)]
            return driver.evaluate_sum(views[0][: len(density)], views[1:], views[0][len(density) :])

        return grid.point_volume * driver.sum_chunks(-(-fields[0].size // size), integrate_chunk), gradients

    def _integrate_refinements(
        self, fields: list[DeviceArray], derivatives: Derivatives | None = None
    ) -> tuple[float, list[DeviceArray]]:
        """Return the local patches' energy and potentials; with `derivatives`, add to that instead."""
        if not (halo := self._halo):
            return 0.0, []
        device, xp, driver, lock = self._grid.device, self._grid.device.xp, self._driver, Lock()
        sources, volume = (
            [halo.gather_from_slabs(field).reshape(-1) for field in fields],
            self._grid.point_volume,
        )
        spin_count = len(fields) // (1 + driver.uses_tau)
        targets = [] if derivatives else [xp.zeros_like(source) for source in sources]

        def integrate_batch(index: int) -> DeviceArray:
            patches, batch = self._batches[index]
            indices, vectors = patches.get_flat_indices(batch, halo.shape), patches.get_vectors(batch)
            interpolated = [
                patches.interpolate_field(
                    source.take(indices), index < spin_count and driver.gradient_size > 0
                )
                for index, source in enumerate(sources)
            ]
            values, fluxes = map(list, zip(*interpolated, strict=True))
            gradients = [xp.stack(x) for x in fluxes if x and derivatives and derivatives.with_strain]
            energies = driver.evaluate_points(values[:spin_count], fluxes[:spin_count], values[spin_count:])
            squares = (vectors * vectors).sum(axis=0)
            weights = patches.quadrature * patches.refinement.compute_weight(xp, squares)
            for target, potential, flux in zip(targets, values, fluxes, strict=False):
                contribution = patches.restrict_field(weights * potential, [weights * x for x in flux])
                with lock:
                    xp.add.at(target, indices, contribution)
            if derivatives:
                radial = (
                    2
                    * volume
                    * patches.quadrature
                    * energies
                    * patches.refinement.differentiate_weight(xp, squares)
                )
                weight_gradients = radial * vectors
                with lock:
                    derivatives.add(device.asarray(patches.atoms[batch]), -weight_gradients.sum(axis=1).T)
                    derivatives.add_strain(vectors.reshape(3, -1).T, weight_gradients.reshape(3, -1).T)
                    for gradient, flux in zip(gradients, fluxes, strict=False):
                        weighted_flux = -volume * weights * xp.stack(flux)
                        derivatives.add_strain(gradient.reshape(3, -1).T, weighted_flux.reshape(3, -1).T)
            return (weights * energies).sum()

        energy = volume * driver.sum_chunks(len(self._batches), integrate_batch)
        return energy, [halo.reduce_to_slab(target.reshape(halo.shape)) for target in targets]
