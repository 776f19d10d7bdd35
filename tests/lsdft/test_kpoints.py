"""k-point meshes, against supercells, CP2K and finite differences."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, graphene
from ase.units import Bohr

from lsdft import LSDFT
from lsdft.calculation import Calculation
from lsdft.discretization import bloch_basis
from lsdft.errors import InputError, SCFError
from lsdft.scf.sampling import make_mesh
from lsdft.settings.options import Settings
from lsdft.system.structure import System
from lsdft.system.symmetry import find_space_group

CP2K = json.loads((Path(__file__).parent / "data" / "kpoints-cp2k.json").read_text())
FAST = {"xc": "lda", "basis": "SZV-GTH", "cutoff": 60}
SLOW = pytest.mark.slow


def run_calculation(atoms, **options):
    return Calculation(atoms, Settings(**options)).run()


def make_skewed_silicon():
    """Neither symmetric nor reduced, with an atom outside the cell."""
    atoms = bulk("Si")
    atoms.set_cell(atoms.cell @ [[1.02, 0.03, 0], [0, 0.99, 0.02], [0.01, 0, 1]], scale_atoms=True)
    atoms.cell[2] += 2 * atoms.cell[0] - atoms.cell[1]
    atoms.positions[1] += [0.05, -0.03, 0.02] - atoms.cell[1]
    return atoms


@pytest.fixture(autouse=True)
def cover_the_path_of_large_matrices(monkeypatch):
    """Only a primitive cell with a minimal basis set takes the path of small matrices."""
    monkeypatch.setattr(bloch_basis, "MAX_SMALL_FUNCTIONS", 10)


@pytest.mark.parametrize(
    ("atoms", "sizes", "options"),
    [
        (make_skewed_silicon(), (1, 1, 3), {}),
        (Atoms("H", cell=[1.6, 3, 3], pbc=True, magmoms=[0.5]), (4, 1, 1), {"temperature": 8000}),
        pytest.param(make_skewed_silicon(), (2, 2, 2), {"eps_filter": 1e-6}, marks=SLOW),
        pytest.param(make_skewed_silicon(), (3, 3, 3), {}, marks=SLOW),
        pytest.param(bulk("Al"), (3, 3, 3), {"temperature": 3000, "multiplicity": 1}, marks=SLOW),
        pytest.param(bulk("Si"), (3, 3, 3), {"basis": "DZVP-MOLOPT-SR-GTH", "eps_filter": 1e-6}, marks=SLOW),
        pytest.param(bulk("Si"), (2, 2, 1), {"hubbard_u": "Si:p:2.0"}, marks=SLOW),
        pytest.param(graphene("AlP", a=3.9, vacuum=4), (2, 3, 1), {"cutoff": 400}, marks=SLOW),
    ],
)
def test_a_mesh_equals_its_supercell(device, atoms, sizes, options):
    """The two cells have different grids, whose errors `eps_filter` and the default cutoff keep small."""
    common = {"cutoff": None, "eps_filter": 1e-8, "eps_scf": 1e-11, "forces": True, "stress": True}
    options = FAST | common | {"device": device.name} | options
    result = run_calculation(atoms, kpoints=sizes, **options)
    expected = run_calculation(atoms.repeat(sizes), kpoints=1, **options)
    assert result.kpoints == list(sizes)
    assert result.energy / len(atoms) == pytest.approx(expected.energy / expected.n_atoms, abs=1e-8)
    np.testing.assert_allclose(result.forces, expected.forces[: len(atoms)], atol=2e-6)
    np.testing.assert_allclose(result.stress, expected.stress, atol=1e-3)
    np.testing.assert_allclose(result.mulliken, expected.mulliken[: len(atoms)], atol=2e-5)
    assert result.total_moment * np.prod(sizes) == pytest.approx(expected.total_moment, abs=1e-4)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in ("silicon", "aluminium") else SLOW) for name in CP2K]
)
def test_defaults_match_cp2k_at_the_same_mesh(device, name):
    case = CP2K[name]
    atoms = Atoms(**case["atoms"], pbc=True)
    result = run_calculation(atoms, forces=True, stress=True, device=device.name, **case["settings"])
    assert result.energy == pytest.approx(case["energy"], abs=2e-5 * len(atoms))
    np.testing.assert_allclose(result.forces, case["forces"], rtol=0, atol=5e-4)
    np.testing.assert_allclose(result.stress, case["stress"], rtol=0, atol=0.1)


@pytest.mark.parametrize(
    ("atoms", "sizes", "shift"),
    [
        (bulk("SiC", "zincblende", 4.4), (3, 3, 3), (0, 0, 0)),
        (bulk("Si"), (2, 2, 4), (0.5, 0.5, 0)),
        pytest.param(bulk("SiC", "wurtzite", 3.1, 5.05), (4, 4, 3), (0, 0, 0.5), marks=SLOW),
        pytest.param(graphene("SiC", a=3.1, vacuum=4), (5, 5, 1), (0, 0, 0), marks=SLOW),
    ],
)
def test_symmetry_does_not_change_the_result(device, atoms, sizes, shift):
    """The rotation mixes the d functions. The displacement is just enough to hide the symmetry."""
    atoms = atoms.copy()
    atoms.rotate(37, (1, 2, 3), rotate_cell=True)
    displaced = atoms.copy()
    displaced.rattle(2e-5, seed=1)
    options = {"xc": "lda", "cutoff": 120, "forces": True, "device": device.name}
    actual, expected = (
        Calculation(x, Settings(kpoints=sizes, kpoint_shift=shift, **options)) for x in (atoms, displaced)
    )
    results = actual.run(), expected.run()
    assert len(actual.solver.mesh.points) < len(expected.solver.mesh.points)
    work = np.vdot(results[0].forces, displaced.positions - atoms.positions) / Bohr
    assert results[0].energy - work == pytest.approx(results[1].energy, abs=1e-7)
    np.testing.assert_allclose(results[0].forces, results[1].forces, atol=1e-4)


@pytest.mark.parametrize("atoms", [bulk("Si"), bulk("Mg"), bulk("Fe"), bulk("Si", cubic=True)])
def test_irreducible_points_match_spglib(atoms):
    spglib = pytest.importorskip("spglib")
    settings = Settings(kpoints=6)
    system = System.from_atoms(atoms, settings)
    mesh = make_mesh(atoms, system, settings)
    actual = mesh.reduce_points(find_space_group(system, mesh).rotations).multiplicities
    cell = atoms.cell.array, atoms.get_scaled_positions(), atoms.numbers
    expected = np.unique(spglib.get_ir_reciprocal_mesh(mesh.sizes, cell)[0], return_counts=True)[1]
    assert sorted(actual) == sorted(expected)


def test_forces_and_stress_are_derivatives_of_the_free_energy(device):
    atoms = make_skewed_silicon()
    kpts = {"size": (2, 3, 2)}
    atoms.calc = LSDFT(**FAST, kpts=kpts, temperature=4000, eps_scf=1e-13, device=device.name)
    stress, forces = atoms.get_stress(voigt=False), atoms.get_forces()
    assert atoms.calc.result.kpoint_shift == [0.5, 0.0, 0.5]
    generator, energies = np.random.default_rng(0), []
    strain, displacement = 2e-4 * generator.normal(size=(3, 3)), 1e-3 * generator.normal(size=(2, 3))
    for sign in (1, -1):
        moved = atoms.copy()
        moved.positions += sign * displacement
        moved.set_cell(atoms.cell @ (np.eye(3) + sign * strain), scale_atoms=True)
        energies.append(atoms.calc.get_property("free_energy", moved))
    expected = atoms.get_volume() * (stress * strain).sum() - (forces * displacement).sum()
    assert (energies[0] - energies[1]) / 2 == pytest.approx(expected, abs=3e-7)


@pytest.mark.parametrize("rank_count", [3, pytest.param(2, marks=SLOW)])
def test_ranks_share_the_points(mpiexec, tmp_path, device, rank_count):
    """A rank owns no atom, and with the trial mesh's two irreducible points no k-point either."""
    atoms = Atoms("HH", [[0, 0, 0], [1.1, 0, 0]], cell=[2.6, 7, 7], pbc=True)
    atoms.write(tmp_path / "in.xyz")
    flags = [f"--{name}={value}" for name, value in (FAST | {"device": device.name}).items()]
    command = [sys.executable, "-m", "lsdft", "run", tmp_path / "in.xyz", "--stress", "--forces", *flags]
    process = mpiexec(rank_count, *command, "--json", tmp_path / "out.json")
    assert process.returncode == 0, process.stderr[-3000:]
    actual = json.loads((tmp_path / "out.json").read_text())
    expected = run_calculation(atoms, **FAST, forces=True, stress=True, device=device.name)
    assert actual["kpoints"] == expected.kpoints != [1, 1, 1]
    for name in ("energy", "forces", "stress"):
        np.testing.assert_allclose(actual[name], getattr(expected, name), atol=1e-6)


def test_a_metal_needs_a_temperature_and_a_semimetal_does_not():
    with pytest.raises(SCFError, match="Give a --temperature"):
        run_calculation(bulk("Al", cubic=True), kpoints=3, **FAST)
    result = run_calculation(graphene(vacuum=3), kpoints=6, **FAST | {"cutoff": 150})
    assert result.gap == pytest.approx(0, abs=1e-4)
    assert "entropy" not in result.energies


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        *(({"kpoints": value}, "kpoints is") for value in (0, -2, 1.5, "2 2", "dense", [1, 2, None], "nan")),
        ({"kpoints": 1000}, "more than 1,000,000"),
        ({"kpoints": (2, 2, 2)}, "Axis 3 is not periodic"),
        ({"kpoints": 2, "kpoint_shift": "0.3 0 0"}, "each 0 or 0.5"),
        ({"kpoint_shift": "0.5 0 0"}, "Give a mesh"),
        ({"kpoints": 2, "solver": "sign"}, "--solver diag or --kpoints 1"),
        ({"kpoints": 2, "xc": "pbe0", "truncation_radius": 3}, "finer mesh"),
        ({"kpoints": 300, "memory_limit": 0.3}, "coarser mesh"),
        ({"kpts": {"density": 3}}, "needs a size"),
    ],
)
def test_an_invalid_mesh_is_refused(keywords, message):
    atoms = graphene(vacuum=4)
    atoms.pbc[2] = keywords.get("kpoints") == 1000
    with pytest.raises(InputError, match=message):
        LSDFT(**keywords).get_potential_energy(atoms)
