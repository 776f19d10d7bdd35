"""A uniform electric field."""

import json

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.units import Bohr, GPa, Hartree

from lsdft import InputError
from lsdft.calculation import Calculation
from lsdft.settings.options import Settings

SMALL = {"xc": "lda", "cutoff": 80, "basis": "SZV-GTH", "kpoints": 1}
FIELD = np.array([0.5, -0.8, 0.3])  # V/Angstrom
WATER = Atoms("OH2", [[3.1, 0.2, -2.3], [3.87, 0.25, -1.71], [2.34, 0.1, -1.7]])


def run_calculation(atoms, device, **options):
    return Calculation(atoms, Settings(device=device.name, eps_scf=1e-12, **options)).run()


def test_forces_and_the_dipole_of_an_ion_are_derivatives_of_its_energy(device, small_basis):
    hydroxide, options, step = WATER[:2], small_basis | {"xc": "hf", "charge": -1}, 1e-3
    result = run_calculation(hydroxide, device, electric_field=FIELD, forces=True, **options)
    np.testing.assert_allclose(np.sum(result.forces, axis=0), -FIELD * Bohr / Hartree, atol=1e-7)
    displacements, field_change = np.array([[0.3, -0.5, 0.2], [0.1, 0.4, -0.3]]), np.array([5.0, 2.0, -4.0])
    first, second = (
        run_calculation(
            Atoms("OH", hydroxide.positions + t * displacements),
            device,
            electric_field=FIELD + t * field_change,
            **options,
        ).energy
        for t in (step, -step)
    )
    expected = -np.vdot(result.forces, displacements) / Bohr - result.dipole @ field_change * Bohr / Hartree
    assert (first - second) / (2 * step) == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_forces_stress_and_the_dipole_of_a_slab_are_derivatives_of_its_energy(device):
    slab = Atoms("HCl", [[0, 0, 5], [1.1, 0.3, 5.6]], cell=[[4, 0, 0], [1, 4, 0], [0, 0, 9]], pbc=[1, 1, 0])
    options, step = SMALL | {"cutoff": 160, "eps_filter": 1e-9}, 1e-4
    result = run_calculation(slab, device, electric_field=(0, 0, 1), forces=True, stress=True, **options)
    displacements, strain = np.array([[0.3, -0.5, 0.2], [0.1, 0.4, -0.3]]), np.zeros((3, 3))
    strain[:2, :2] = [[0.5, 0.2], [0.2, -0.3]]

    def compute_energy(t):
        atoms = slab.copy()
        atoms.positions += t * displacements
        atoms.set_cell(atoms.cell @ (np.eye(3) + t * strain), scale_atoms=True)
        return run_calculation(atoms, device, electric_field=(0, 0, 1 + 5 * t), **options).energy

    expected = np.vdot(result.stress, strain) * GPa * slab.get_volume() / Hartree
    expected -= np.vdot(result.forces, displacements) / Bohr + 5 * result.dipole[2] * Bohr / Hartree
    assert (compute_energy(step) - compute_energy(-step)) / (2 * step) == pytest.approx(expected, abs=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "pyscf_options", "xc", "tolerance"),
    [
        ({"xc": "hf", "basis": "6-31G"}, {"basis": "6-31g"}, "HF", 1e-7),
        (
            {"xc": "lda", "basis": "DZVP-GTH"},
            {"basis": "gth-dzvp", "pseudo": "gth-pade"},
            "LDA_XC_TETER93",
            2e-5,
        ),
    ],
)
def test_a_molecule_in_a_field_matches_pyscf(cpu, options, pyscf_options, xc, tolerance):
    gto = pytest.importorskip("pyscf.gto")
    molecule = gto.M(atom=list(zip(WATER.symbols, WATER.positions, strict=True)), verbose=0, **pyscf_options)
    oracle, field = molecule.RKS(xc=xc).set(conv_tol=1e-12), FIELD * Bohr / Hartree
    oracle.grids.level = 5
    core = oracle.get_hcore() + np.tensordot(field, molecule.intor("int1e_r"), 1)
    oracle.get_hcore = lambda *arguments: core
    expected = oracle.kernel() - molecule.atom_charges() @ molecule.atom_coords() @ field
    result = run_calculation(WATER, cpu, electric_field=FIELD, **options)
    assert result.energy == pytest.approx(expected, abs=tolerance)
    np.testing.assert_allclose(result.dipole, oracle.dip_moment(unit="AU", verbose=0), atol=10 * tolerance)


def test_the_command_reads_and_reports_the_field(lsdft, tmp_path, small_basis, capsys):
    ase.io.write(tmp_path / "in.xyz", Atoms("H2", [[0, 0, 0], [0, 0, 0.74]]))
    basis = ["--basis", small_basis["basis"], "--basis-file", small_basis["basis_file"], "--xc", "hf"]
    assert lsdft("run", "in.xyz", *basis, "--electric-field", "0 0 -0.5", "--json", "out.json") == 0
    assert "(0.0, 0.0, -0.5) V/Angstrom" in capsys.readouterr().out
    result = json.loads((tmp_path / "out.json").read_text())
    assert result["dipole"][2] < -0.01
    assert result["energies"]["electric_field"] == pytest.approx(0.5 * Bohr / Hartree * result["dipole"][2])


@pytest.mark.parametrize(
    ("pbc", "field", "message"),
    [
        (True, "0 0 1", "along a periodic direction of the crystal"),
        ([1, 1, 0], "0 0 1", "along a periodic direction of the slab"),
        ([0, 0, 1], "1 0 0", "along a periodic direction of the wire"),
        *((False, field, "three components") for field in ("1", "a b c", "0 0 nan", [[0, 0, 1]], {})),
    ],
)
def test_an_invalid_field_is_rejected(cpu, water, pbc, field, message):
    water.pbc = pbc
    with pytest.raises(InputError, match=message):
        run_calculation(water, cpu, electric_field=field)


def test_a_zero_field_is_no_field():
    assert Settings(electric_field="0, 0, 0") == Settings()
