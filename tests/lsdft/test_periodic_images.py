"""Vacuum in files that cannot state open boundaries, and the Madelung energy."""

import json
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, graphene, molecule, mx2, nanotube
from ase.units import Bohr

from lsdft.io.inputs import read_job
from lsdft.properties.madelung import compute_madelung_energy
from lsdft.settings.options import Settings
from lsdft.system.structure import System
from lsdft.system.vacuum import find_vacuum_axes, measure_vacuum

POLAR_SLAB = Path(__file__).parent / "data" / "ground_state" / "polar_slab.xyz"
SMALL = ["--xc", "lda", "--basis", "SZV-GTH", "--cutoff", 60]


def put_in_cell(atoms, cell):
    """Return a crystal whose cell's faces split `atoms`."""
    crystal = Atoms(atoms, cell=cell, pbc=True)
    crystal.translate(-crystal.positions.mean(axis=0))
    crystal.wrap()
    return crystal


def make_ammonium():
    corners = 1.03 / np.sqrt(3) * np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    return Atoms("NH4", [[0, 0, 0], *corners])


def make_tilted_slab():
    slab = ase.io.read(POLAR_SLAB)
    return put_in_cell(slab, [*slab.cell[:2], slab.cell[2] + [11.3, -7.2, 0]])


def make_nanotube_array():
    """The tubes are 6 Angstrom apart in a hexagonal cell, whose empty layers are narrower."""
    tube = nanotube(12, 12)
    spacing = np.ptp(tube.positions[:, 0]) + 7.5
    return put_in_cell(tube, [spacing, spacing, tube.cell[2, 2], 90, 90, 120])


def make_framework():
    """Chains along all three axes, around pores of 15 Angstrom."""
    positions = [[0, 0, 0], *(1.3 * n * axis for axis in np.eye(3) for n in range(1, 12))]
    return Atoms("C34", positions, cell=[15.6] * 3, pbc=True)


def make_layered_solid(layer, height):
    return put_in_cell(layer, [*layer.cell[:2], [0, 0, height]])


@pytest.fixture
def read_file(tmp_path):
    def read_written_job(atoms, name="POSCAR", task="run", **options):
        ase.io.write(tmp_path / name, atoms)
        return read_job(tmp_path / name, None, task, options)

    return read_written_job


def test_vacuum_is_measured_between_covalent_spheres():
    np.testing.assert_allclose(measure_vacuum(make_tilted_slab()), [0, 0, 13.7 - 3.7 - 0.84 - 0.57])
    np.testing.assert_allclose(measure_vacuum(put_in_cell(Atoms("C"), [4, 5, 1.4])), [2.48, 3.48, 0])
    assert not measure_vacuum(ase.io.read(POLAR_SLAB)).any()


@pytest.mark.parametrize(
    ("atoms", "expected"),
    [
        (put_in_cell(molecule("H2O"), [7, 7, 7]), "xyz"),
        (put_in_cell(molecule("C6H6"), [10, 10, 10]), "xyz"),
        (put_in_cell(molecule("H2O"), [9, 9, 9, 60, 60, 60]), "xyz"),
        (put_in_cell(molecule("H2O"), [3, 12, 3]), "y"),
        (make_nanotube_array(), "xy"),
        (make_tilted_slab(), "z"),
        (make_layered_solid(graphene(), 10), "z"),
        (make_layered_solid(graphene(), 3.35), ""),
        (make_layered_solid(mx2(), 6.2), ""),
        (make_layered_solid(mx2(), 9.5), ""),  # expanded, as by an intercalant
        (make_framework(), ""),
        (bulk("Cs"), ""),
        (bulk("Ne"), ""),
        (bulk("Si"), ""),
    ],
)
def test_only_vacuum_between_images_is_found(atoms, expected):
    assert find_vacuum_axes(atoms).tolist() == [axis in expected for axis in "xyz"]


@pytest.mark.parametrize("name", ["POSCAR", "in.cif", "in.gro"])
def test_a_split_ion_is_joined_and_isolated(read_file, name):
    job = read_file(put_in_cell(make_ammonium(), [10, 10, 10]), name, settings={"charge": 1})
    assert not job.atoms.pbc.any()
    np.testing.assert_allclose(job.atoms.get_distances(0, range(1, 5)), 1.03, atol=0.02)
    np.testing.assert_allclose(job.atoms.cell, 10 * np.eye(3))
    assert "molecule in vacuum, whose charge" in job.notes[0]


@pytest.mark.parametrize("options", [{}, {"periodic": "xy"}])
def test_a_split_slab_with_a_tilted_vacuum_keeps_its_cell(read_file, options):
    crystal, slab = make_tilted_slab(), ase.io.read(POLAR_SLAB)
    job = read_file(crystal, cell=options)
    assert job.atoms.pbc.tolist() == [True, True, False]
    np.testing.assert_allclose(job.atoms.cell, crystal.cell)
    np.testing.assert_allclose(
        job.atoms.get_all_distances(mic=True), slab.get_all_distances(mic=True), atol=1e-9
    )
    assert len(job.notes) == (not options)
    assert len(read_file(crystal, cell=options | {"repeat": 2}).atoms) == 4 * len(slab)


def test_stated_boundaries_are_kept(read_file):
    crystal = make_tilted_slab()
    for job in read_file(crystal, cell={"periodic": "xyz"}), read_file(crystal, "in.xyz"):
        assert job.atoms.pbc.all()
        assert not job.notes


@pytest.mark.parametrize(
    "atoms",
    [
        put_in_cell(molecule("CH4"), [10, 10, 10]),
        make_layered_solid(mx2(), 15),
        make_layered_solid(fcc111("Al", (1, 1, 4)), 20),
        make_nanotube_array(),
    ],
)
def test_a_non_polar_structure_stays_periodic_until_its_symmetry_is_broken(read_file, atoms):
    job = read_file(atoms)
    assert job.atoms.pbc.all()
    assert not job.notes
    assert not read_file(atoms, task="md").atoms.pbc.all()
    assert not read_file(atoms, settings={"electric_field": "0 0 1"}).atoms.pbc.all()
    displaced_atoms = atoms.copy()
    displaced_atoms.rattle(0.02, seed=0)
    assert not read_file(displaced_atoms).atoms.pbc.all()


@pytest.mark.parametrize(
    "options", [{"settings": {"stress": True}}, {"relax": {"relax_cell": True}}, {"cell": {"repeat": 2}}]
)
def test_a_molecule_stays_periodic_if_the_job_needs_its_lattice(read_file, options):
    job = read_file(put_in_cell(molecule("H2O"), [10, 10, 10]), task="relax", **options)
    assert job.atoms.pbc.all()
    assert "stays periodic" in job.notes[0]
    assert not read_file(make_tilted_slab(), task="relax", **options).atoms.pbc.all()


def test_a_charged_slab_in_a_poscar_is_rejected(lsdft):
    ase.io.write("POSCAR", make_tilted_slab())
    assert "charged slab" in lsdft("run", "POSCAR", "--charge", 2)


@pytest.mark.parametrize(
    ("lattice", "constant"),
    [("sc", 0.880059442112), ("bcc", 0.895929255682), ("fcc", 0.895873615195)],
)
def test_the_madelung_energy_is_that_of_a_wigner_crystal(lattice, constant):
    atoms = bulk("Ca", lattice, a=7.0)
    atoms.cell[2] += 3 * atoms.cell[0]
    system = System.from_atoms(atoms, Settings(charge=2))
    radius = (3 * system.volume / (4 * np.pi)) ** (1 / 3)
    assert compute_madelung_energy(system) == pytest.approx(-4 * constant / radius, abs=1e-10)
    assert compute_madelung_energy(System.from_atoms(atoms, Settings())) is None


def test_a_restart_keeps_the_boundaries_of_its_checkpoint(lsdft, capsys):
    ase.io.write("POSCAR", put_in_cell(Atoms("H3", [[0, 0, 0], [0.9, 0, 0], [0.45, 0.78, 0]]), [7, 7, 7]))
    command = ["run", "POSCAR", "--charge", 1, "--checkpoint", "state.h5", *SMALL]
    assert lsdft(*command, "--periodic", "xyz", "--json", "first.json") == 0
    assert "Madelung   -0.1072" in capsys.readouterr().out
    assert lsdft(*command, "--restart", "--json", "second.json") == 0
    first, second = (json.loads(Path(name).read_text()) for name in ("first.json", "second.json"))
    assert second["energy"] == pytest.approx(first["energy"], abs=1e-7)
    assert second["madelung_energy"] == pytest.approx(-2.837297479 / 2 * Bohr / 7)
    assert "still interacts with its images" in second["notes"][0]


@pytest.mark.slow
def test_ammonium_in_a_poscar_is_the_isolated_ion(lsdft):
    ase.io.write("POSCAR", put_in_cell(make_ammonium(), [10, 10, 10]))
    ase.io.write("ion.xyz", make_ammonium())
    results = []
    for arguments in (["POSCAR"], ["ion.xyz"], ["POSCAR", "--periodic", "xyz"]):
        assert lsdft("run", *arguments, "--charge", 1, "--json", "out.json", "--overwrite") == 0
        results.append(json.loads(Path("out.json").read_text()))
    opened, isolated, periodic = results
    assert opened["energy"] == pytest.approx(isolated["energy"], abs=1e-5)
    assert "madelung_energy" not in opened
    # The remainder is the interaction of the ion's quadratic moment with the background.
    assert periodic["energy"] - periodic["madelung_energy"] == pytest.approx(isolated["energy"], abs=4e-3)


@pytest.mark.slow
def test_a_relaxed_wire_keeps_the_cell_across_its_vacuum_and_restarts(lsdft):
    crystal = put_in_cell(Atoms("HCl", [[0, 0, 0], [0.6, 0.3, 1.1]]), [9, 10, 3.4])
    ase.io.write("POSCAR", crystal)
    command = ["relax", "POSCAR", *SMALL, "--relax-cell", "--allow-unconverged", "--fmax", 1e-4]
    assert lsdft(*command, "--steps", 1) == 0
    assert lsdft(*command, "--steps", 2, "--restart") == 0
    frames = ase.io.read("POSCAR.relax.xyz", ":", "extxyz")
    assert [frame.pbc.tolist() for frame in frames] == [[False, False, True]] * 3
    np.testing.assert_allclose(frames[-1].cell[:2], crystal.cell[:2], atol=1e-9)
    assert abs(frames[-1].cell[2, 2] - 3.4) > 1e-3
