"""Systems that are periodic along one axis."""

import numpy as np
import pytest
from ase import Atoms
from ase.units import Bohr, GPa, Hartree
from scipy.special import erf

from lsdft.calculation import Calculation
from lsdft.grids.uniform.fft import Grid
from lsdft.grids.uniform.hierarchy import compute_grid_shape
from lsdft.grids.uniform.poisson import OpenPoisson
from lsdft.settings.options import Settings
from lsdft.system.structure import System

SMALL = {"xc": "lda", "cutoff": 80, "basis": "SZV-GTH", "kpoints": 1}
LATTICE_VECTOR = np.array([1.0, 3.2, -1.5])


def make_wire(axis=1):
    atoms = Atoms("HCl", [[0, 0, 0], [1.1, 0.3, 0.6]], cell=[9, 9, 9], pbc=np.arange(3) == axis)
    atoms.cell[axis] = LATTICE_VECTOR
    return atoms


def run_calculation(atoms, device, **options):
    return Calculation(atoms, Settings(device=device.name, **SMALL | options)).run()


def sum_chain_energy(separation, period, image_count=4000):
    """The energy per period of a chain of pairs of opposite unit Gaussians with the exponent 1."""

    def sum_images(count):
        translations = np.arange(-count, count + 1)[:, None] * period
        like, unlike = (np.linalg.norm(translations + x, axis=1) + 1e-30 for x in (0, separation))
        return (erf(like / np.sqrt(2)) / like - erf(unlike / np.sqrt(2)) / unlike).sum()

    return (4 * sum_images(2 * image_count) - sum_images(image_count)) / 3  # the tail falls as 1 / count^2


@pytest.mark.parametrize("axis", range(3))
def test_the_poisson_solver_matches_a_direct_sum_over_a_chain(device, axis):
    system = System.from_atoms(make_wire(axis), Settings(**SMALL))
    grid, period = (
        Grid(device, system.ranks, system.cell, compute_grid_shape(system.cell, 100)),
        system.cell[axis],
    )
    points = np.moveaxis(np.indices(grid.shape), 0, -1) / grid.shape @ system.cell
    first, second = (
        sum(np.exp(-((points - center - image * period) ** 2).sum(axis=-1)) for image in (-1, 0, 1))
        for center in system.positions
    )
    charge = grid.to_reciprocal_space(device.asarray((first - second) / np.pi**1.5))
    periodic, solver = grid.tabulate_kernel(lambda g2: 4 * np.pi / g2) * charge, OpenPoisson(grid, system)
    potential, separation = periodic.copy(), system.positions[1] - system.positions[0]
    solver.correct_potential(charge, potential)
    energy = 0.5 * grid.integrate_product(charge, potential)
    assert energy == pytest.approx(sum_chain_energy(separation, period), abs=1e-9)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"xc": "pbe", "dispersion": "d3bj"}, marks=pytest.mark.slow)]
)
def test_forces_and_stress_of_a_wire_are_derivatives_of_its_energy(device, options):
    if options:
        pytest.importorskip("dftd3")
    wire, step, options = make_wire(), 1e-4, options | {"eps_scf": 1e-12, "eps_filter": 1e-9}
    result = run_calculation(wire, device, forces=True, stress=True, **options)
    direction = LATTICE_VECTOR / np.linalg.norm(LATTICE_VECTOR)
    strain, displacements = np.outer(direction, direction), np.array([[0.3, -0.5, 0.2], [0.1, 0.4, -0.3]])

    def compute_energy(t):
        atoms = wire.copy()
        atoms.positions += t * displacements
        atoms.set_cell(atoms.cell @ (np.eye(3) + t * strain), scale_atoms=True)
        return run_calculation(atoms, device, **options).energy

    assert abs(result.dipole @ direction) < 1e-12
    axial_stress = np.vdot(result.stress, strain)
    np.testing.assert_allclose(result.stress, axial_stress * strain, atol=1e-9)
    expected = axial_stress * GPa * wire.get_volume() / Hartree - np.vdot(result.forces, displacements) / Bohr
    assert (compute_energy(step) - compute_energy(-step)) / (2 * step) == pytest.approx(expected, abs=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"xc": "pbe", "dispersion": "d3"}, {"xc": "pbe0"}])
def test_a_wire_is_the_limit_of_a_crystal_minus_its_dipole_energy(device, options):
    """A square lattice of lines of dipoles has the energy -pi dipole^2 / volume per cell."""
    if "dispersion" in options:
        pytest.importorskip("dftd3")
    wire = Atoms("HCl", [[0, 0, 0], [0.8, 0.8, 0.6]], cell=[0, 0, 4.2], pbc=[False, False, True])
    box = System.from_atoms(wire, Settings(**SMALL))
    options = options | {"cutoff": (99.9 * np.pi / box.cell[0, 0]) ** 2, "eps_scf": 1e-10}  # 100 points
    result, errors = run_calculation(wire, device, **options), []
    assert np.linalg.norm(result.dipole) > 0.3
    for factor in (1, 2):  # multiples of the wire's box have the same grid points
        crystal = Atoms(wire, cell=box.cell * Bohr * [factor, factor, 1], pbc=True)
        crystal.translate(-box.origin * Bohr)
        image_energy = np.pi * np.vdot(result.dipole, result.dipole) / (crystal.get_volume() / Bohr**3)
        errors.append(run_calculation(crystal, device, **options).energy + image_energy - result.energy)
    assert abs(errors[1]) < min(abs(errors[0]) / 8, 0.05 * image_energy)


@pytest.mark.slow
def test_a_mesh_along_a_wire_equals_its_supercell(device):
    wire, options = make_wire(), {"eps_scf": 1e-11, "eps_filter": 1e-8}
    sampled = run_calculation(wire, device, kpoints=3, forces=True, **options)
    supercell = run_calculation(wire.repeat((1, 3, 1)), device, forces=True, **options)
    assert sampled.energy == pytest.approx(supercell.energy / 3, abs=2e-8)
    np.testing.assert_allclose(sampled.forces, supercell.forces[:2], atol=1e-5)
