"""The electrostatic potential of electrons, nuclei and any applied field, in Hartree/e."""

from dataclasses import replace

import numpy as np
from scipy.fft import next_fast_len

from blocksparse.backend import DeviceArray, HostArray, get_array_device
from lsdft.grids.uniform.fft import Grid
from lsdft.grids.uniform.halo import HaloRegion
from lsdft.grids.uniform.poisson import OpenPoisson
from lsdft.io.cube import ScalarField, get_sampling_shape
from lsdft.properties.converged import ConvergedCalculation
from lsdft.state import ElectronicState
from lsdft.system.structure import System
from lsdft.terms.electric_field import ElectricField

TITLE = "Electrostatic potential, in Hartree/e"
PADDING = 4.0  # bohr; nearer to an open face, `OpenPoisson` mixes in the potential of the opposite face
NUCLEAR_INVERSE_EXPONENT = 1e-4  # bohr^2; keeps the potential finite, and exact from 0.05 bohr on
INTEGRAL_THRESHOLD = 1e-10
POINTS_PER_BATCH = 1 << 20


def compute_electrostatic_potential(
    calculation: ConvergedCalculation, spacing: float | None = None
) -> ScalarField:
    """Collective. With pseudopotentials, each ion is the Gaussian charge of its long-range potential.

    `spacing`, in Angstrom, selects the points; the values at them do not depend on it.
    """
    state, system = calculation.state, calculation.state.discretization.system
    potential = (_integrate_potential if system.is_all_electron else _solve_poisson)(state, spacing)
    for term in calculation.hamiltonian.terms:
        if isinstance(term, ElectricField):
            _add_uniform_field(potential, term.field)
    return potential


def _add_uniform_field(potential: ScalarField, field: HostArray) -> None:
    """Collective. Subtract `field` . r in place."""
    system, planes = potential.system, potential.planes
    first_plane = sum(system.ranks.allgather(len(planes))[: system.ranks.rank])
    slopes = system.cell @ field / potential.shape
    planes -= float(system.origin @ field + first_plane * slopes[0])
    for slope, indices in zip(slopes, np.indices(planes.shape, sparse=True), strict=True):
        planes -= get_array_device(planes).asarray(slope * indices)


def _solve_poisson(state: ElectronicState, spacing: float | None) -> ScalarField:
    discretization, system = state.discretization, state.discretization.system
    grid, multigrid = discretization.grid, discretization.get_multigrid()
    charge = multigrid.collocate_charges(system.valences, system.core_exponents) - state.density.sum(axis=0)
    offsets = np.zeros(3, int)
    if not system.periodic.all():
        grid, padded_system, charge, offsets = _pad_open_axes(grid, system, charge)
    potential = grid.tabulate_kernel(lambda squares: 4 * np.pi / squares) * charge
    if not system.periodic.all():
        OpenPoisson(grid, padded_system).correct_potential(charge, potential)
    del charge
    fine_shape = discretization.grid.shape
    min_shape = fine_shape if spacing is None else get_sampling_shape(system, spacing)
    a, b, c = (
        next(x for x in range(min(m, n), n + 1) if n % x == 0)
        for m, n in zip(min_shape, fine_shape, strict=True)
    )
    x, y, z = (
        offset + np.arange(0, n, n // count)
        for offset, n, count in zip(offsets, fine_shape, (a, b, c), strict=True)
    )
    x = x[(grid.planes.start <= x) & (x < grid.planes.stop)] - grid.planes.start
    indices = tuple(map(grid.device.asarray, np.ix_(x, y, z)))
    return ScalarField(TITLE, system, (a, b, c), grid.to_real_space(potential)[indices])


def _pad_open_axes(
    grid: Grid, system: System, charge: DeviceArray
) -> tuple[Grid, System, DeviceArray, HostArray]:
    """Return a larger grid with the same points, its system and charge, and the first point's index in it."""
    xp, shape = grid.device.xp, np.array(grid.shape)
    offsets = np.ceil(PADDING * shape / np.linalg.norm(system.cell, axis=1)).astype(int) * ~system.periodic
    a, b, c = (next_fast_len(n, real=True) for n in (shape + 2 * offsets).tolist())
    padded_system = replace(system, cell=system.cell * ((a, b, c) / shape)[:, None])
    padded_grid = Grid(grid.device, grid.ranks, padded_system.cell, (a, b, c))
    first = offsets + np.array([grid.planes.start, 0, 0])
    region = HaloRegion(padded_grid, first, first + grid.field_shape)
    values = xp.zeros(region.shape)  # has a plane even if this rank has none
    values[: grid.field_shape[0]] = grid.to_real_space(charge)
    field = region.reduce_to_slab(xp.roll(values, tuple(first.tolist()), axis=(0, 1, 2)))
    return padded_grid, padded_system, padded_grid.to_reciprocal_space(field), offsets


def _integrate_potential(state: ElectronicState, spacing: float | None) -> ScalarField:
    """Return the potential from analytic integrals, since a uniform grid does not resolve the cores."""
    # Imported on demand, so that a GPW run does not load the two-electron integrals.
    from lsdft.integrals.two_electron.coulomb_engine import CoulombEngine
    from lsdft.integrals.two_electron.pairs import ShellPairs, make_point_tiles
    from lsdft.integrals.two_electron.potential import HermiteCharges, compute_potentials

    device, system = state.discretization.device, state.discretization.system
    xp, pairs, shape = device.xp, ShellPairs(device, system), get_sampling_shape(system, spacing)
    charges = device.asarray(system.valences)
    records = xp.column_stack([pairs.positions, xp.full_like(charges, NUCLEAR_INVERSE_EXPONENT), -charges])
    engine = CoulombEngine(pairs, state.discretization.pattern, state.discretization.is_dense, False)
    sources = engine.expand_density(engine.sum_densities(state.density_matrices))
    sources.append(HermiteCharges(0, records, xp.ones_like(charges)))
    values, steps = xp.empty(int(np.prod(shape))), system.cell / np.array(shape)[:, None]
    for start in range(0, len(values), POINTS_PER_BATCH):
        indices = np.unravel_index(np.arange(start, min(start + POINTS_PER_BATCH, len(values))), shape)
        points = np.column_stack(indices) @ steps + (system.origin - pairs.origin)
        tiles = make_point_tiles(device.asarray(np.pad(points, ((0, 0), (0, 1)))))
        (potential,) = compute_potentials(pairs, [(0, tiles)], sources, INTEGRAL_THRESHOLD)
        values[start : start + len(points)] = -system.ranks.sum(potential[: len(points), 0])
    return ScalarField(TITLE, system, shape, values.reshape(shape)[: shape[0] * (system.ranks.rank == 0)])
