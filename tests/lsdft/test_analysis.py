"""Projected DOS, orbitals, Molden files, potentials and charges, against PySCF and sum rules."""

import copy
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
from ase import Atoms
from ase.build import bulk
from ase.io.cube import read_cube_data
from ase.units import Bohr, Hartree
from scipy.special import erf

from lsdft import LSDFT, InputError
from lsdft.discretization.orbital_values import sample_orbital
from lsdft.integrals.one_electron.analytic import compute_overlap_matrix
from lsdft.integrals.shell_pairs import PrimitivePairList
from lsdft.io.molden import iterate_molden_text
from lsdft.properties import dos
from lsdft.scf import solvers
from lsdft.settings.options import Settings
from lsdft.system.localisation import make_pro_atoms
from lsdft.system.structure import System

FAST = {"xc": "lda", "basis": "SZV-GTH", "cutoff": 150}
FAST_OPTIONS = ["--xc", "lda", "--basis", "SZV-GTH", "--cutoff", "150"]
WATER = Atoms("OH2", [[5.1, 0.2, -3.3], [5.87, 0.25, -2.71], [4.34, 0.1, -2.7]])


def list_points(field):
    """Return the points of a field in bohr."""
    return (field.origin + np.indices(field.shape).reshape(3, -1).T / field.shape @ field.cell) / Bohr


def load_molden(path):
    """Return PySCF's molecule, and the energies, coefficients and occupations of each spin channel."""
    molecule, *arrays = pytest.importorskip("pyscf.tools.molden").load(str(path))[:4]
    return molecule, list(zip(*arrays, strict=True)) if isinstance(arrays[0], tuple) else [arrays]


def make_polar_slab(periodic=False):
    """One layer of upright LiH molecules."""
    return Atoms("LiH", [[0, 0, 3], [0.4, 0.3, 4.6]], cell=[3.5, 3.5, 14], pbc=[True, True, periodic])


@pytest.fixture(
    scope="module", params=[pytest.param(x, marks=pytest.mark.slow) for x in ("gpw", "all-electron")]
)
def cation(request, small_basis, tmp_path_factory):
    """The calculator of H2O+, and PySCF's molecule, orbitals and density matrices from its Molden file."""
    settings = FAST | {"cutoff": 300} if request.param == "gpw" else small_basis | {"xc": "lda"}
    calculator, path = (
        LSDFT(**settings, charge=1, multiplicity=2, eps_scf=1e-12),
        tmp_path_factory.mktemp("m") / "a.molden",
    )
    calculator.write_molden(path, WATER)
    molecule, channels = load_molden(path)
    return calculator, molecule, channels, np.array([(c * n) @ c.T for _, c, n in channels])


@pytest.mark.parametrize(
    ("pbc", "kpoint"), [(True, [0, 0, 0]), (True, [0.5, 0, 0.5]), (True, [0.25, -0.3, 0]), (False, [0, 0, 0])]
)
def test_orbital_values_match_pyscf(make_skewed_system, make_pyscf_cell, cpu, pbc, kpoint):
    system, shape, rng = make_skewed_system("OH", pbc=pbc), (7, 10, 9), np.random.default_rng(0)
    coefficients = rng.normal(size=(18, 2)) @ ([1, 1j] if kpoint[1] else [1, 0])
    points, cell = np.indices(shape).reshape(3, -1).T / shape @ system.cell, make_pyscf_cell(system)
    if pbc:
        functions = cell.pbc_eval_gto("GTOval_sph", points, kpt=np.array(kpoint) @ cell.reciprocal_vectors())
    else:
        functions = cell.to_mol().eval_gto("GTOval_sph", points)
    actual = sample_orbital(cpu, system, coefficients, shape, np.array(kpoint))
    np.testing.assert_allclose(actual.ravel(), functions @ coefficients, atol=2e-8)
    assert np.iscomplexobj(actual) == bool(kpoint[1])


@pytest.mark.slow
def test_molden_functions_up_to_g_have_the_overlap_that_pyscf_finds(cpu, tmp_path):
    system = System.from_atoms(WATER, Settings(basis="cc-pVQZ"))
    pair_list = PrimitivePairList(cpu, system, 1e-16)
    overlap = pair_list.pattern.to_dense(compute_overlap_matrix(pair_list))
    orbitals, zeros = np.linalg.inv(np.linalg.cholesky(overlap)).T, np.zeros(len(overlap))
    (tmp_path / "a").write_text("".join(iterate_molden_text(system, [(zeros, zeros, orbitals)])))
    molecule, ((_, actual, _),) = load_molden(tmp_path / "a")
    assert max(map(molecule.bas_angular, range(molecule.nbas))) == 4
    np.testing.assert_allclose(actual.T @ molecule.intor("int1e_ovlp") @ actual, np.eye(115), atol=1e-8)


def test_a_molden_file_has_orthonormal_orbitals_and_the_scf_density(cation):
    calculator, molecule, channels, matrices = cation
    overlap, system = molecule.intor("int1e_ovlp"), calculator.calculation.system
    np.testing.assert_allclose(molecule.atom_coords() * Bohr, WATER.positions, atol=1e-9)
    for _, orbitals, _ in channels:
        np.testing.assert_allclose(orbitals.T @ overlap @ orbitals, np.eye(len(overlap)), atol=1e-8)
    populations = np.add.reduceat(
        np.einsum("sij,ji->si", matrices, overlap), molecule.aoslice_by_atom()[:, 2], 1
    )
    np.testing.assert_allclose(
        system.valences - populations.sum(axis=0), calculator.result.mulliken, atol=1e-5
    )
    np.testing.assert_allclose(populations[0] - populations[1], calculator.result.spins, atol=1e-5)


def test_frontier_orbitals_and_the_fermi_level_are_those_of_the_molden_file(cation):
    calculator, molecule, channels, _ = cation
    orbitals = {(x.spin, x.label): x for x in calculator.get_frontier_orbitals(count=2)}
    assert len(orbitals) == 8
    for spin, (energies, coefficients, occupations) in zip(("up", "down"), channels, strict=True):
        for label, offset in {"homo-1": -2, "lumo": 0}.items():
            orbital, index = orbitals[spin, label], round(occupations.sum()) + offset
            assert orbital.energy == pytest.approx(energies[index] * Hartree, abs=1e-7)
            field = orbital.sample_values(0.4)
            expected = molecule.eval_gto("GTOval_sph", list_points(field)) @ coefficients[:, index]
            actual = field.to_array().ravel()
            np.testing.assert_allclose(actual * np.sign(actual @ expected), expected, atol=1e-7)
    edges = max(orbitals[x, "homo"].energy for x in ("up", "down")), orbitals["down", "lumo"].energy
    assert calculator.result.fermi_level * Hartree == pytest.approx(np.mean(edges), abs=1e-4)


def test_the_potential_of_a_molecule_matches_analytic_integrals_up_to_the_faces(cation):
    calculator, molecule, _, matrices = cation
    field, system = calculator.get_electrostatic_potential(spacing=0.6), calculator.calculation.system
    points = list_points(field)
    distances = np.linalg.norm(points[:, None] - molecule.atom_coords(), axis=2)
    ions = erf(np.sqrt(system.core_exponents) * distances) / distances @ system.valences
    expected = ions - np.einsum("pij,sij->p", molecule.intor("int1e_grids", grids=points), matrices)
    errors, is_outside = abs(field.to_array().ravel() - expected), distances.min(axis=1) > 1.5
    assert errors[is_outside].max() < 1e-5
    assert errors.max() < (1e-5 if system.is_all_electron else 1e-3)


def test_hirshfeld_charges_match_a_quadrature_by_pyscf(cation):
    calculator, molecule, _, matrices = cation
    system, grid = calculator.calculation.system, pytest.importorskip("pyscf.dft").Grids(molecule).build()
    functions = molecule.eval_gto("GTOval_sph", grid.coords)
    densities = np.einsum("pi,sij,pj->sp", functions, matrices, functions, optimize=True)
    squares = ((grid.coords - molecule.atom_coords()[:, None]) ** 2).sum(axis=2)
    pro_atoms = zip(make_pro_atoms(system), squares, strict=True)
    weights = np.array([np.exp(-np.outer(r2, x.exponents)) @ x.amplitudes for x, r2 in pro_atoms])
    up, down = densities * grid.weights @ (weights / (weights.sum(axis=0) + 1e-30)).T
    np.testing.assert_allclose(calculator.get_hirshfeld_charges(), system.valences - up - down, atol=5e-5)
    np.testing.assert_allclose(calculator.get_hirshfeld_moments(), up - down, atol=5e-5)


def test_the_projected_dos_has_the_loewdin_weights(cation):
    calculator, molecule, channels, _ = cation
    result, root = (
        calculator.get_density_of_states(projected=True),
        scipy.linalg.sqrtm(molecule.intor("int1e_ovlp")),
    )
    names = np.array([f"{symbol[0]} {shell[-1]}" for _, symbol, shell, _ in molecule.ao_labels(fmt=False)])
    assert list(result.projections) == ["H s", "O s", "O p"]
    for spin, (energies, orbitals, _) in enumerate(channels):
        gaussians = np.exp(-0.5 * ((result.energies - energies[:, None] * Hartree) / 0.3) ** 2)
        for name, states in result.projections.items():
            weights = ((root @ orbitals)[names == name] ** 2).sum(axis=0)
            np.testing.assert_allclose(
                states[spin], weights @ gaussians / (0.3 * (2 * np.pi) ** 0.5), atol=1e-6
            )
    np.testing.assert_allclose(
        sum(result.projections.values()), calculator.get_density_of_states().states, atol=1e-9
    )


def test_a_copy_of_a_calculator_repeats_the_scf_and_a_molecule_has_no_work_function(cation):
    with pytest.raises(InputError, match="no calculation"):
        LSDFT().get_hirshfeld_charges()
    with pytest.raises(InputError, match="needs a slab"):
        cation[0].get_work_function()
    atoms = Atoms("H2", [[0, 0, 0], [0, 0, 0.75]], calculator=LSDFT(**FAST | {"cutoff": 100}))
    atoms.get_potential_energy()
    np.testing.assert_allclose(copy.deepcopy(atoms.calc).get_hirshfeld_charges(), 0, atol=1e-3)


@pytest.mark.parametrize("is_all_electron", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_analyses_of_a_hydrogen_atom_from_a_settings_file_obey_their_sum_rules(
    lsdft, device, small_basis, is_all_electron
):
    Path("in.xyz").write_text("1\n\nH 0.3 0.2 0.1\n")
    basis = (
        f"basis = 'small'\nbasis_file = '{small_basis['basis_file']}'"
        if is_all_electron
        else "basis = 'DZV-GTH'\ncutoff = 120"
    )
    Path("in.toml").write_text(
        f"structure = 'in.xyz'\nxc = 'lda'\n{basis}\n[output]\njson = 'out.json'\nhirshfeld = true\n"
        "pdos = 'p.dat'\norbitals = 'a'\norbital_count = 3\npotential = 'v.cube'\nmolden = 'a.molden'\n"
    )
    assert lsdft("run", "in.toml", "--cube-spacing", 0.25, "--device", device.name) == 0
    result, table = json.loads(Path("out.json").read_text()), np.loadtxt("p.dat")
    np.testing.assert_allclose(result["hirshfeld"] + result["hirshfeld_spins"], [0, 1], atol=1e-4)
    energies = {f"{x['spin']}.{x['label']}": x["energy"] for x in result["orbitals"]}
    assert list(energies) == ["up.homo", "up.lumo", "down.lumo", "down.lumo+1"]
    assert result["fermi_level"] == pytest.approx((energies["up.homo"] + energies["down.lumo"]) / 2, abs=1e-4)
    np.testing.assert_allclose(np.trapezoid(table[:, 1:], table[:, 0], axis=0), 2, atol=1e-5)
    values, atoms = read_cube_data("a.up.homo.cube")
    assert np.mean(values**2) * atoms.get_volume() / Bohr**3 == pytest.approx(1, abs=1e-3)
    potential = read_cube_data("v.cube")[0]
    # A neutral sphere has no field outside. At this cutoff, the ion's potential rings along the grid's axes.
    assert np.median(abs(potential[0])) < 1e-5 < 1 < potential.max()
    molden = Path("a.molden").read_text()
    np.testing.assert_allclose(
        np.array(re.findall(r"Ene= (\S+)", molden), float), [*energies.values()], atol=1e-9
    )


@pytest.mark.parametrize("charge", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_sparse_analyses_match_dense_ones(monkeypatch, water, device, charge):
    atoms = water.repeat((2, 1, 1))
    atoms.set_cell(atoms.cell * 1.3)
    atoms.positions[3:] += [0.5, 0.3, 0.2]
    atoms.rattle(0.05)
    atoms = atoms[: 6 - charge]
    calculator = LSDFT(**FAST, solver="sign", kpoints=1, device=device.name)
    expected, exact_dos = (
        calculator.get_frontier_orbitals(atoms, 3),
        calculator.get_density_of_states(None, 1, True),
    )
    monkeypatch.setattr(solvers, "MAX_DENSE_FUNCTIONS", 0)
    monkeypatch.setattr(dos, "SAMPLE_COUNT", 12 * 100)
    for actual, reference in zip(calculator.get_frontier_orbitals(count=3), expected, strict=True):
        assert (actual.label, actual.spin) == (reference.label, reference.spin)
        assert actual.energy == pytest.approx(reference.energy, abs=1e-4)
        np.testing.assert_allclose(actual.coefficients, reference.coefficients, atol=2e-3)
    sampled_dos = calculator.get_density_of_states(None, 1, True)
    for name, states in sampled_dos.projections.items():
        assert states.min() >= 0
        populations = [
            np.trapezoid(x.projections[name] * (x.energies < x.fermi_level), x.energies)
            for x in (sampled_dos, exact_dos)
        ]
        np.testing.assert_allclose(*populations, atol=0.15)


@pytest.mark.slow
def test_the_vacuum_levels_of_a_polar_slab_differ_by_its_dipole_density(lsdft, device):
    make_polar_slab().write("in.xyz")
    options = ["--work-function", "--planar-average", "v.dat", "--orbitals", "a", "--json", "out.json"]
    assert (
        lsdft(
            "run",
            "in.xyz",
            *FAST_OPTIONS,
            *options,
            "--cutoff",
            400,
            "--eps-scf",
            1e-11,
            "--device",
            device.name,
        )
        == 0
    )
    result, table = json.loads(Path("out.json").read_text()), np.loadtxt("v.dat")
    step = -2 * np.pi * result["dipole"][2] / (3.5 / Bohr) ** 2
    np.testing.assert_allclose(result["vacuum_levels"], [-step, step], atol=1e-5)
    np.testing.assert_allclose(table[[0, -1], 1] / Hartree, [-step, step], atol=1e-5)
    homo = result["orbitals"][0]["energy"]
    np.testing.assert_allclose(result["work_functions"], [-step - homo, step - homo], atol=1e-5)
    assert Path("v.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_periodic_polar_slab_has_no_work_function_but_keeps_its_other_results(lsdft):
    make_polar_slab(periodic=True).write("in.xyz")
    options = ["--periodic", "xyz", "--work-function", "--planar-average", "v.dat", "--json", "out.json"]
    assert "has an electric field" in lsdft("run", "in.xyz", *FAST_OPTIONS, *options)
    assert "work_functions" not in json.loads(Path("out.json").read_text())
    assert abs(np.loadtxt("v.dat")[:, 1].mean()) < 1e-5


@pytest.mark.slow
def test_the_work_function_of_a_metal_is_independent_of_the_boundaries_and_the_orientation():
    settings = {
        "xc": "lda",
        "basis": "SZV-MOLOPT-SR-GTH",
        "cutoff": 100,
        "temperature": 3000,
        "eps_scf": 1e-11,
    }
    atoms = Atoms("Al2", [[0, 0, 0], [1.43, 1.43, 2.0]], cell=[2.86, 2.86, 18], pbc=[True, True, False])
    expected = LSDFT(**settings).get_work_function(atoms)
    assert expected[0] == pytest.approx(expected[1], abs=1e-3)
    atoms = Atoms("Al2", atoms.positions[:, ::-1], cell=[[-18, 1, 0], [0, 2.86, 0], [0, 0, 2.86]], pbc=True)
    np.testing.assert_allclose(LSDFT(**settings).get_work_function(atoms), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--molden", "a"], "Molden files are for molecules"),
        (["--work-function"], "no layer of 8 Angstrom"),
        (["--orbitals", "a", "--cube", "a.homo.cube"], "Two outputs have the path"),
        (["--orbitals", "a", "--orbital-count", 0], "orbital_count"),
        (["--planar-axis", "w"], "planar_axis"),
    ],
)
def test_impossible_analyses_are_refused_before_the_scf(lsdft, water, capsys, options, message):
    water.write("in.xyz")
    assert message in lsdft("run", "in.xyz", *FAST_OPTIONS, *options)
    assert "Converged" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("is_all_electron", [False, True])
def test_ranks_and_devices_write_the_analyses_of_one_cpu_process(
    mpiexec, lsdft, device, small_basis, is_all_electron
):
    WATER.write("in.xyz")
    basis = ["--xc", "lda", "--basis", "small", "--basis-file", str(small_basis["basis_file"])]
    options = [
        *(basis if is_all_electron else FAST_OPTIONS),
        *("--charge", "1", "--eps-scf", "1e-12", "--forces", "--json", "out.json", "--hirshfeld"),
        *("--pdos", "p.dat", "--orbitals", "a", "--molden", "a.molden", "--potential", "v.cube"),
        *("--electric-field", "0.1 0 0.2"),
        *("--planar-average", "v.dat", "--planar-axis", "x", "--cube-spacing", "0.3"),
    ]
    process = mpiexec(3, sys.executable, "-m", "lsdft", "run", "in.xyz", *options, "--device", device.name)
    assert process.returncode == 0, process.stderr[-3000:]
    assert lsdft("run", "in.xyz", *options, "--device", "cpu") == 0
    for name in ("v", "a.up.homo", "a.down.lumo"):
        actual, expected = (read_cube_data(f"{name}{x}.cube")[0] for x in (".1", ""))
        np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-4)
    for name in ("p", "v"):
        np.testing.assert_allclose(np.loadtxt(f"{name}.1.dat"), np.loadtxt(f"{name}.dat"), atol=1e-3)
    actual, expected = (json.loads(Path(f"out{x}.json").read_text()) for x in (".1", ""))
    for key in ("hirshfeld", "hirshfeld_spins", "fermi_level", "net_force"):
        np.testing.assert_allclose(actual[key], expected[key], atol=1e-5)
    np.testing.assert_allclose(actual["net_force"], np.sum(actual["forces"], axis=0), atol=1e-12)
    assert sum(actual["hirshfeld"]) == pytest.approx(1, abs=1e-4)
    assert ("[Pseudo]\nO      1   6\n" in Path("a.1.molden").read_text()) != is_all_electron


@pytest.mark.slow
def test_the_planar_average_of_a_slab_in_a_field_has_its_slope_and_no_vacuum_level():
    calculator = LSDFT(**FAST, kpoints=1, electric_field=(0, 0, 0.1))
    average = calculator.get_planar_average(make_polar_slab())
    step = -2 * np.pi * calculator.result.dipole[2] / (3.5 / Bohr) ** 2 * Hartree
    expected = 0.1 * average.positions[[0, -1]] + [-step, step]
    np.testing.assert_allclose(average.energies[[0, -1]], expected, atol=1e-3)
    with pytest.raises(InputError, match="has an electric field"):
        calculator.get_work_function()


@pytest.mark.slow
def test_a_wire_has_the_dos_of_a_mesh_a_potential_that_vanishes_outside_and_uncharged_ghosts():
    atoms = Atoms("H3", [[0, 0, 0], [0, 0, 0.8], [1.5, 0, 0]], cell=[0, 0, 2.2], pbc=[False, False, True])
    calculator = LSDFT(**FAST, ghost="3")
    result = calculator.get_density_of_states(atoms, projected=True)
    assert result.mesh.sizes[:2] == (1, 1)
    assert np.trapezoid(
        result.states[0] * (result.energies < result.fermi_level), result.energies
    ) == pytest.approx(2)
    charges = calculator.get_hirshfeld_charges()
    assert charges[2] == 0
    assert charges.sum() == pytest.approx(0, abs=1e-4)
    assert abs(calculator.get_electrostatic_potential().to_array()[0, 0]).max() < 2e-3


def make_dimerised_crystal():
    """H2 molecules in a skewed cell that is not reduced. The band edges are not at the Gamma point."""
    return Atoms(
        "H2", [[0, 0, 0], [0.8, 0.1, 0.2]], cell=[[2.3, 0, 0], [2.7, 2.6, 0], [0.3, 0.2, 2.8]], pbc=True
    )


def test_band_edges_are_bloch_orbitals_of_pyscf_at_their_kpoints(make_pyscf_cell, device):
    calculator, atoms = LSDFT(**FAST, kpoints=3, device=device.name), make_dimerised_crystal()
    homo, lumo = calculator.get_frontier_orbitals(atoms)
    system, hamiltonian = calculator.calculation.system, calculator.calculation.build_bloch_hamiltonian()
    bands = hamiltonian.compute_eigenvalues(np.random.default_rng(0).normal(size=(200, 3)))[0] * Hartree
    assert bands[:, 0].max() - 0.01 < homo.energy < lumo.energy < bands[:, 1].min() + 0.01
    assert homo.kpoint.any()
    for orbital in (homo, lumo):
        field = orbital.sample_values(0.1)
        assert np.mean(abs(field.to_array()) ** 2) * system.volume == pytest.approx(1, abs=1e-6)
        kpoint = 2 * np.pi * Bohr * orbital.kpoint @ atoms.cell.reciprocal()
        cell = make_pyscf_cell(system, "gth-szv", "gth-pade")
        functions = cell.pbc_eval_gto("GTOval_sph", list_points(field)[::97], kpt=kpoint)
        np.testing.assert_allclose(
            field.to_array().ravel()[::97], functions @ orbital.coefficients, atol=1e-6
        )


@pytest.mark.slow
def test_the_analyses_of_a_mesh_equal_those_of_the_supercell(monkeypatch, device):
    monkeypatch.setattr(dos, "PERIOD_TIMES_RESOLUTION", {3: 0.1})
    atoms = bulk("SiC", "zincblende", a=4.36)
    settings = FAST | {"cutoff": 370, "eps_scf": 1e-11, "device": device.name}  # the grids are commensurate
    mesh, supercell = LSDFT(**settings, kpoints=3), LSDFT(**settings, kpoints=1)
    actual = mesh.get_density_of_states(atoms, projected=True)
    expected = supercell.get_density_of_states(atoms.repeat(3), projected=True)
    for name, (states,) in expected.projections.items():
        values = np.interp(expected.energies, actual.energies, actual.projections[name][0])
        np.testing.assert_allclose(values, states / 27, atol=1e-3)
    np.testing.assert_allclose(mesh.get_hirshfeld_charges(), supercell.get_hirshfeld_charges()[:2], atol=1e-4)


@pytest.mark.slow
def test_the_default_dos_of_a_metal_is_converged_in_the_mesh(monkeypatch, device):
    calculator = LSDFT(xc="lda", cutoff=100, temperature=1000, kpoints=8, device=device.name)
    actual = calculator.get_density_of_states(bulk("Al"))
    monkeypatch.setattr(dos, "PERIOD_TIMES_RESOLUTION", {3: 1.6 * dos.PERIOD_TIMES_RESOLUTION[3]})
    expected, mask = calculator.get_density_of_states(), actual.energies < actual.fermi_level + 5
    assert len(expected.mesh) > 3 * len(actual.mesh)
    values = np.interp(actual.energies[mask], expected.energies, expected.states.sum(axis=0))
    np.testing.assert_allclose(actual.states.sum(axis=0)[mask], values, atol=0.01 * values.max())
    assert np.trapezoid(actual.states.sum(axis=0), actual.energies) == pytest.approx(26, abs=1e-6)


@pytest.mark.slow
def test_the_work_function_of_a_metal_matches_cp2k(device):
    reference = json.loads((Path(__file__).parent / "data" / "analysis" / "aluminium.json").read_text())
    calculator, expected = (
        LSDFT(**reference["settings"], eps_scf=1e-11, device=device.name),
        reference["values_ev"],
    )
    for pbc in (True, [True, True, False]):
        actual = calculator.get_work_function(Atoms(**reference["structure"], pbc=pbc))
        np.testing.assert_allclose(actual, expected["work_function"], atol=2e-3)


@pytest.mark.slow
def test_ranks_write_the_analyses_of_a_slab_with_a_mesh_as_one_process(mpiexec, lsdft, device):
    make_polar_slab().write("in.xyz")
    options = [*FAST_OPTIONS, "--kpoints", "3", "--eps-scf", "1e-12", "--json", "out.json", "--work-function"]
    options += ["--pdos", "p.dat", "--orbitals", "a", "--potential", "v.cube", "--cube-spacing", "0.3"]
    process = mpiexec(2, sys.executable, "-m", "lsdft", "run", "in.xyz", *options, "--device", device.name)
    assert process.returncode == 0, process.stderr[-3000:]
    assert lsdft("run", "in.xyz", *options, "--device", "cpu") == 0
    for name in ("v", "a.homo", "a.lumo"):
        actual, expected = (read_cube_data(f"{name}{x}.cube")[0] for x in (".1", ""))
        np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-4)
    np.testing.assert_allclose(np.loadtxt("p.1.dat"), np.loadtxt("p.dat"), atol=1e-3)
    actual, expected = (json.loads(Path(f"out{x}.json").read_text())["work_functions"] for x in (".1", ""))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
