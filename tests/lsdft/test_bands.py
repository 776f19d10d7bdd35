"""Band structures, and ASE's methods for eigenvalues."""

import json

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, graphene
from ase.calculators.calculator import PropertyNotPresent
from ase.dft.bandgap import bandgap
from ase.spectrum.band_structure import calculate_band_structure
from ase.units import Hartree

from lsdft import LSDFT
from lsdft.system.primitive_cell import reduce_to_primitive_cell

FAST = {"xc": "lda", "basis": "SZV-GTH", "cutoff": 60}
FAST_OPTIONS = [f"--{name}={value}" for name, value in FAST.items()]


@pytest.mark.parametrize("options", [{}, pytest.param({"xc": "r2scan"}, marks=pytest.mark.slow)])
def test_bands_pass_through_the_eigenvalues_of_the_mesh(device, options):
    atoms = bulk("Si")
    atoms.cell[2] += atoms.cell[0]
    atoms.calc = calculator = LSDFT(**FAST | options, kpts=(1, 2, 3), eps_scf=1e-12, device=device.name)
    with pytest.raises(PropertyNotPresent):
        calculator.get_eigenvalues()
    atoms.get_potential_energy()
    points, result = calculator.get_ibz_k_points(), calculator.result
    assert calculator.get_k_point_weights() @ np.ones(len(points)) == pytest.approx(1)
    assert bandgap(calculator)[0] == pytest.approx(result.gap * Hartree, abs=1e-9)
    path = type(atoms.cell.bandpath())(atoms.cell, points)
    bands = calculate_band_structure(atoms, path)
    assert calculator.result is result
    expected = [calculator.get_eigenvalues(index) for index in range(len(points))]
    np.testing.assert_allclose(bands.energies[0], expected, atol=1e-4)
    assert bands.reference == calculator.get_fermi_level()


def test_bands_between_the_mesh_points_fold_into_the_supercell(device):
    """The mesh of 3 has the supercell's potential, and the supercell's 1/4 unfolds to (1/4 + n) / 3."""
    atoms = Atoms("HH", [[0, 0, 0], [0.9, 0.3, 0]], cell=[2.4, 4, 4], pbc=True)
    energies = []
    for repeat, fractions in ((1, [1 / 12, 5 / 12, 9 / 12]), (3, [1 / 4])):
        cell = atoms.repeat((repeat, 1, 1))
        cell.calc = LSDFT(
            **FAST | {"cutoff": 200}, kpts=(3 // repeat, 1, 1), eps_scf=1e-12, device=device.name
        )
        cell.get_potential_energy()
        path = type(cell.cell.bandpath())(cell.cell, [[x, 0, 0] for x in fractions])
        energies.append(np.sort(cell.calc.band_structure(path).energies, axis=None))
    np.testing.assert_allclose(*energies, atol=1e-3)


@pytest.mark.slow
def test_graphene_has_a_dirac_point_at_the_fermi_level(device):
    atoms = graphene(vacuum=5)
    atoms.calc = LSDFT(device=device.name)
    atoms.get_potential_energy()
    bands = atoms.calc.band_structure("GK")
    np.testing.assert_allclose(bands.energies[0, -1, 3:5], bands.reference, atol=2e-3)


def test_a_molecule_has_eigenvalues_after_purification(device):
    atoms = Atoms("H2", [[0, 0, 0], [0, 0, 0.75]])
    gaps = []
    for solver in ("sign", "diag"):
        atoms.calc = LSDFT(**FAST, solver=solver, device=device.name)
        atoms.get_potential_energy()
        gaps.append(bandgap(atoms.calc)[0])
    np.testing.assert_allclose(gaps, atoms.calc.result.gap * Hartree, atol=1e-3)


def test_the_command_goes_from_a_cif_file_to_a_plot(lsdft, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    bulk("Si", cubic=True).write("si.cif")
    assert not lsdft("bands", "si.cif", "--primitive", "--kpoints", 3, *FAST_OPTIONS, "--json", "si.json")
    result = json.loads((tmp_path / "si.json").read_text())
    assert (result["n_atoms"], result["bands"]["path"]) == (2, "GXWKGLUWLK,UX")
    table = np.loadtxt("si.bands.dat")
    np.testing.assert_allclose(table[:, 4:], result["bands"]["eigenvalues_ev"][0], atol=1e-6)
    assert result["bands"]["gap_ev"] == pytest.approx(table[:, 8].min() - table[:, 7].max(), abs=1e-5)
    assert "eV, from G to" in capsys.readouterr().out
    assert (tmp_path / "si.bands.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--band-path", "GQ"], "unknown point"),
        (["--band-path", "G"], "no segment"),
        (["--band-points", 1], "band_points"),
        (["--xc", "pbe0", "--repeat", 2], "with exact exchange, a mesh"),
        (["--periodic", "none"], "not periodic"),
    ],
)
def test_impossible_bands_are_refused_before_the_scf(lsdft, capsys, options, message):
    bulk("Si").write("si.xyz")
    assert message in lsdft("bands", "si.xyz", "--kpoints", 1, *options)
    assert "energy/Ha" not in capsys.readouterr().out


def test_the_primitive_cell_keeps_the_magnetic_order():
    atoms = bulk("Cr", cubic=True).repeat((2, 1, 1))
    assert len(reduce_to_primitive_cell(atoms)) == 1
    atoms.set_initial_magnetic_moments([1, -1, 1, -1])
    primitive = reduce_to_primitive_cell(atoms)
    assert primitive.get_initial_magnetic_moments().tolist() == [1, -1]
    assert primitive.get_volume() == pytest.approx(atoms.get_volume() / 2)
