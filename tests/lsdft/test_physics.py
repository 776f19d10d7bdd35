"""Complete calculations with spin, smearing, dispersion and open boundaries."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.units import Bohr, GPa, Hartree, kB

from lsdft import InputError
from lsdft.calculation import Calculation
from lsdft.grids.uniform.fft import Grid
from lsdft.grids.uniform.hierarchy import compute_grid_shape
from lsdft.grids.uniform.poisson import OpenPoisson
from lsdft.settings.options import Settings
from lsdft.system.structure import System

SMALL = {"xc": "lda", "cutoff": 120, "basis": "DZVP-GTH", "kpoints": 1}


def make_calculation(atoms, device, previous=None, **options):
    return Calculation(atoms, Settings(device=device.name, **SMALL | options), previous=previous)


def run_calculation(atoms, device, **options):
    return make_calculation(atoms, device, **options).run()


@pytest.fixture
def metal():
    atoms = bulk("Al").repeat((3, 1, 1))
    atoms.rattle(0.1, seed=0)
    return atoms


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("water", {"xc": "pbe", "charge": 1, "dispersion": "d3bj"}),
        ("water", {"xc": "blyp", "dispersion": "d3"}),
        ("metal", {"temperature": 3000, "cutoff": 60, "basis": "SZV-MOLOPT-SR-GTH"}),
    ],
)
def test_forces_and_stress_are_derivatives_of_the_free_energy(request, device, name, options):
    if "dispersion" in options:
        pytest.importorskip("dftd3")
    atoms, options = request.getfixturevalue(name), options | {"eps_scf": 1e-13, "eps_filter": 1e-8}
    displacements, strain = np.random.default_rng(0).normal(size=(2, 3, 3))
    strain, step = (strain + strain.T) / 10, 1e-4

    def compute_energy(t):
        displaced_atoms = atoms.copy()
        displaced_atoms.positions += t * displacements * Bohr
        displaced_atoms.set_cell(atoms.cell @ (np.eye(3) + t * strain), scale_atoms=True)
        return run_calculation(displaced_atoms, device, **options).energy

    result = run_calculation(atoms, device, forces=True, stress=True, **options)
    derivative = np.vdot(result.stress, strain) * atoms.get_volume() * GPa / Hartree - np.vdot(
        result.forces, displacements
    )
    assert derivative == pytest.approx((compute_energy(step) - compute_energy(-step)) / (2 * step), abs=3e-6)


def test_dispersion_of_a_distant_pair_is_c6_over_r6(cpu):
    pytest.importorskip("dftd3")
    pair = Atoms("Ar2", [[0, 0, 0], [20 * Bohr, 0, 0]])
    energy = run_calculation(pair, cpu, xc="pbe", cutoff=40, dispersion="d3").energies["dispersion"]
    assert energy == pytest.approx(-64.65 / 20**6, rel=0.08)  # r^-8 adds a few percent


@pytest.mark.parametrize("multiplicity", [1, 4])
def test_the_fermi_solver_agrees_with_diagonalisation(device, metal, multiplicity):
    options = {"temperature": 1500, "cutoff": 60, "basis": "SZV-MOLOPT-SR-GTH", "multiplicity": multiplicity}
    exact, actual = (
        run_calculation(metal, device, solver=name, forces=True, **options) for name in ("diag", "fermi")
    )
    assert actual.energy == pytest.approx(exact.energy, abs=3e-6)
    assert actual.energies["entropy"] == pytest.approx(exact.energies["entropy"], abs=1e-5)
    np.testing.assert_allclose(actual.forces, exact.forces, atol=3e-5)
    assert exact.gap is actual.gap is None


@pytest.mark.slow
def test_magnetic_iron_converges(device):
    """It stalls if the high-frequency components of the d shells are not mixed."""
    iron = bulk("Fe").repeat((2, 2, 1))
    options = {
        "xc": "pbe",
        "basis": "SZV-MOLOPT-SR-GTH",
        "cutoff": 300,
        "multiplicity": 9,
        "temperature": 1000,
    }
    result = run_calculation(iron, device, **options)
    assert result.converged and sum(result.spins) == pytest.approx(8, abs=1e-6)


def test_a_metal_converges_with_a_low_frequency_mixing_history(device, metal, monkeypatch):
    options = {"temperature": 3000, "cutoff": 150, "basis": "SZV-MOLOPT-SR-GTH"}
    expected = run_calculation(metal, device, **options).energy
    monkeypatch.setattr("lsdft.scf.mixing._can_store_full_history", lambda *arguments: False)
    assert run_calculation(metal, device, **options).energy == pytest.approx(expected, abs=1e-7)


def test_a_degenerate_shell_has_the_analytic_entropy(device):
    result = run_calculation(
        Atoms("Si", cell=[6, 6, 6], pbc=True), device, multiplicity=3, temperature=300, cutoff=50
    )
    entropy = -3 * (2 / 3 * np.log(2 / 3) + 1 / 3 * np.log(1 / 3))
    assert result.energies["entropy"] == pytest.approx(-300 * kB / Hartree * entropy, rel=1e-4)
    assert result.spins == pytest.approx([2.0])


@pytest.mark.parametrize("solver", [pytest.param("diag", marks=pytest.mark.slow), "sign"])
def test_a_hydrogen_atom_matches_pyscf(device, solver):
    gto = pytest.importorskip("pyscf.gto")
    result = run_calculation(Atoms("H"), device, solver=solver, cutoff=450)
    oracle = gto.M(atom="H", spin=1, basis="gth-dzvp", pseudo="gth-pade", verbose=0).UKS(xc="LDA_XC_TETER93")
    assert result.energy == pytest.approx(oracle.kernel(), abs=2e-5)
    assert result.spins == pytest.approx([1.0])


@pytest.mark.slow
def test_an_isolated_radical_ion_matches_pyscf(device):
    gto = pytest.importorskip("pyscf.gto")
    ion = Atoms("SH2", [[21.0, -3, 5], [22.3, -2.8, 5.1], [20.8, -1.7, 5.3]])
    result = run_calculation(ion, device, charge=1, forces=True, cutoff=None)
    molecule = gto.M(
        atom=list(zip(ion.symbols, ion.positions, strict=True)),
        charge=1,
        spin=1,
        basis="gth-dzvp",
        pseudo="gth-pade",
        verbose=0,
    )
    oracle = molecule.UKS(xc="LDA_XC_TETER93")
    assert result.energy == pytest.approx(oracle.kernel(), abs=2e-5)
    np.testing.assert_allclose(result.dipole, oracle.dip_moment(unit="AU", verbose=0), rtol=0, atol=5e-4)
    np.testing.assert_allclose(np.sum(result.forces, axis=0), 0, atol=1e-4)
    eigenvalues, is_occupied = np.ravel(oracle.mo_energy), np.ravel(oracle.mo_occ) > 0
    assert result.gap == pytest.approx(
        eigenvalues[~is_occupied].min() - eigenvalues[is_occupied].max(), abs=2e-4
    )


def test_a_slab_is_the_limit_of_a_crystal_minus_its_dipole_energy(device):
    slab = Atoms("HCl", [[0, 0, 0], [1.1, 0.3, 0.6]], cell=[[0, 0, 0], [0, 4, 0], [1, 1.5, 4]], pbc=[0, 1, 1])
    result = run_calculation(slab, device, basis="SZV-GTH", cutoff=None)
    normal = np.cross(*slab.cell[1:])
    assert np.linalg.norm(result.dipole) > 0.2
    np.testing.assert_allclose(np.cross(result.dipole, normal), 0, atol=1e-9)
    slab.cell[0], slab.pbc = 30 * normal / np.linalg.norm(normal), True
    crystal = run_calculation(slab, device, basis="SZV-GTH", cutoff=None)
    image_energy = 2 * np.pi * np.vdot(result.dipole, result.dipole) / (slab.get_volume() / Bohr**3)
    assert crystal.dipole is None
    assert crystal.energy + image_energy == pytest.approx(result.energy, abs=0.05 * image_energy)


def test_open_poisson_gives_the_energy_of_two_gaussians(device):
    system = System.from_atoms(Atoms("H2", [[0, 0, 0], [3, 2, 1]]), Settings())
    grid = Grid(device, system.ranks, system.cell, compute_grid_shape(system.cell, 100))
    points = (np.indices(grid.shape).T / grid.shape @ system.cell).T
    squares = [((points.T - centre).T ** 2).sum(axis=0) for centre in system.positions]
    charge = grid.to_reciprocal_space(
        device.asarray((2 * np.exp(-squares[0]) - np.exp(-squares[1])) / np.pi**1.5)
    )
    potential = grid.tabulate_kernel(lambda g2: 4 * np.pi / g2) * charge
    OpenPoisson(grid, system).correct_potential(charge, potential)
    expected = 5 / np.sqrt(2 * np.pi) - 2 * Bohr / np.sqrt(14)
    assert 0.5 * grid.integrate_product(charge, potential) == pytest.approx(expected, abs=1e-8)


def test_the_box_is_reused_while_the_molecule_fits(cpu, water):
    water.pbc = False
    first = make_calculation(water, cpu).system
    np.testing.assert_allclose(first.positions + first.origin, water.positions / Bohr, atol=1e-12)
    for shift, is_reused in ((0.5, True), (1.5, False)):
        displaced_atoms = water.copy()
        displaced_atoms.translate([shift, -shift, shift])
        second = make_calculation(displaced_atoms, cpu, first).system
        assert np.array_equal([*second.cell, second.origin], [*first.cell, first.origin]) == is_reused


def test_a_deformation_restarts_the_scf_where_it_ended(device, water):
    first = make_calculation(water, device, charge=1, forces=True)
    expected = first.run()
    result = make_calculation(water, device, charge=1, forces=True).run(
        get_deformation=lambda grid: first.compute_deformation()
    )
    assert result.scf_steps == 2
    assert result.energy == pytest.approx(expected.energy, abs=1e-7)
    np.testing.assert_allclose(result.forces, expected.forces, atol=1e-4)


@pytest.mark.parametrize(
    ("pbc", "options", "message"),
    [
        (True, {"multiplicity": 2}, "must be odd"),
        (True, {"multiplicity": 11}, "at most 9"),
        (True, {"solver": "fermi"}, "cannot work at 0 K"),
        (True, {"solver": "sign", "temperature": 300}, "cannot work at 300 K"),
        (True, {"dispersion": "d3"}, "no parameters for LDA"),
        (False, {"stress": True}, "needs a periodic"),
        ([1, 1, 0], {"charge": 1}, "charged slab"),
        ([1, 0, 0], {"charge": 1}, "charged wire"),
    ],
)
def test_invalid_settings_are_rejected(cpu, water, pbc, options, message):
    water.pbc = pbc
    with pytest.raises(InputError, match=message):
        make_calculation(water, cpu, **options)
