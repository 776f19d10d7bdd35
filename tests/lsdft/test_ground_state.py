"""Radicals, magnets and stretched bonds reach their ground state at default settings.

PySCF's energies are those of `benchmarks/hard_cases.py reference`, for the case named beside each.
"""

import json
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.units import Hartree

from lsdft import LSDFT

DATA = Path(__file__).parent / "data" / "ground_state"
GRID_TOLERANCE = 1e-5  # Hartree per atom, at the default cutoff
slow = pytest.mark.slow


@pytest.fixture
def run_file(lsdft):
    """Runs the command on a file in `DATA`, and returns its JSON result."""

    def run_command(name, *options):
        assert lsdft("run", DATA / name, *options, "--json", "out.json") == 0
        result = json.loads(Path("out.json").read_text())
        assert result["converged"]
        return result

    return run_command


@pytest.fixture
def run_all_electron(run_file):
    pytest.importorskip("basis_set_exchange")
    return run_file


def compute_result(atoms, device, **keywords):
    atoms = atoms.copy()
    atoms.calc = LSDFT(device=device.name, **keywords)
    atoms.get_potential_energy()
    return atoms.calc.result


def make_benzene_cation():
    atoms = molecule("C6H6")
    atoms.info["charge"] = 1
    return atoms


@slow
def test_nitric_oxide_matches_cp2k(run_file, device):
    result = run_file("nitric_oxide.inp", "--device", device.name)
    assert result["energy"] == pytest.approx(-25.878918, abs=1e-4)  # CP2K's OT, on its own 400 Ry grid
    assert (result["multiplicity"], result["stability"]) == (2, "stable")


@slow
@pytest.mark.parametrize(
    ("atoms", "multiplicity", "expected"),
    [
        pytest.param(Atoms("OH", [[0, 0, 0], [0, 0, 0.97]]), 2, -16.528349, id="OH-gth"),
        pytest.param(Atoms("Cl"), 2, -14.913782, id="Cl-gth"),
        pytest.param(Atoms("O"), 3, -15.860973, id="O-gth"),
        pytest.param(ase.io.read(DATA / "oxygen.xyz"), 3, -31.927590, id="O2-gth"),
        pytest.param(make_benzene_cation(), 2, -37.347440, id="C6H6+-gth"),
    ],
)
def test_degenerate_shell_matches_pyscf(device, atoms, multiplicity, expected):
    result = compute_result(atoms, device)
    assert (result.multiplicity, result.stability) == (multiplicity, "stable")
    assert result.energy == pytest.approx(expected, abs=GRID_TOLERANCE * len(atoms))


@slow
def test_oxygen_with_a_hybrid_is_a_triplet(run_all_electron):
    result = run_all_electron("oxygen.xyz", "--xc", "b3lyp", "--basis", "def2-SVP")
    assert result["multiplicity"] == 3
    assert result["energy"] == pytest.approx(-150.204644, abs=2e-6)  # O2-b3lyp


@pytest.mark.parametrize("options", [[], ["--multiplicity", "1"]])
def test_antiparallel_moments_give_a_broken_symmetry_singlet(run_all_electron, options):
    result = run_all_electron("hydrogen_stretched.xyz", "--basis", "cc-pVDZ", *options)
    assert result["energy"] == pytest.approx(-0.997788, abs=2e-6)  # H2-3.0-pbe
    np.testing.assert_allclose(result["spins"], [1, -1], atol=0.02)


@slow
@pytest.mark.parametrize("sign", [1, -1])
def test_moments_order_a_hydrogen_chain(device, sign):
    moments = sign * np.array([1, -1, 1])
    result = compute_result(Atoms("H3", np.outer([0, 2.5, 5], [0, 0, 1]), magmoms=moments), device)
    assert result.energy == pytest.approx(-1.405977, abs=3 * GRID_TOLERANCE)  # H3-chain-gth
    expected = sign * np.array([0.95065, -0.90129, 0.95065])  # of PySCF's density matrix
    np.testing.assert_allclose(result.spins, expected, atol=1e-3)


def test_stretched_nitric_oxide_converges_below_its_saddle_point(run_all_electron):
    result = run_all_electron("nitric_oxide_stretched.xyz", "--xc", "hf", "--basis", "cc-pVDZ")
    # NO-1.5-hf, from random starts. There is a saddle point at -129.094967 and a minimum at -129.154230.
    assert result["energy"] == pytest.approx(-129.185438, abs=2e-6)
    assert result["stability"] == "stable"


def test_stretched_lithium_fluoride_converges(run_all_electron):
    options = "lithium_fluoride_stretched.xyz", "--xc", "hf", "--basis", "cc-pVDZ"
    restricted = run_all_electron(*options)
    assert restricted["energy"] == pytest.approx(-106.646099, abs=1e-5)  # LiF-15-rhf
    assert any("--spin unrestricted" in note for note in restricted["notes"])
    # Neutral atoms are lower than any restricted state. The energy is the sum of PySCF's UHF atoms.
    unrestricted = run_all_electron(*options, "--spin", "unrestricted")
    assert unrestricted["energy"] == pytest.approx(-106.807661, abs=1e-5)


@slow
def test_nickel_tricarbonyl_converges(run_all_electron):
    result = run_all_electron("nickel_tricarbonyl.xyz", "--basis", "STO-3G")
    assert result["energy"] < -1826.279911 + 7 * GRID_TOLERANCE  # NiC3O3-pbe, the lowest singlet


@slow
def test_a_jahn_teller_complex_reaches_the_end_of_its_flat_mode(cpu):
    pytest.importorskip("basis_set_exchange")
    complex_ion = Atoms("MnF6", 1.93 * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)]))
    result = compute_result(complex_ion, cpu, xc="hf", basis="6-31G", charge=-3, multiplicity=5)
    assert result.energy == pytest.approx(-1746.063517, abs=2e-6)  # MnF6-hf


@slow
@pytest.mark.parametrize("options", [[], ["--hubbard-u", "Ni:d:6.0"]])
def test_nickel_oxide_is_an_antiferromagnet(run_file, device, options):
    result = run_file("nickel_oxide.xyz", "--device", device.name, *options)
    moment = result["spins"][0]
    assert 1 < moment < 2
    np.testing.assert_allclose(result["spins"], [moment, -moment, 0, 0], atol=0.01)


@slow
def test_moment_of_iron_relaxes(device):
    """ASE's moments add up to 4.6."""
    result = compute_result(bulk("Fe", cubic=True), device, temperature=1000)
    assert result.multiplicity is None
    assert 0.02 < abs(result.total_moment - 4.6) < 0.2
    assert result.spins[0] == pytest.approx(result.spins[1], abs=1e-3)
    assert result.spins[0] > 1


@slow
def test_relaxed_moment_of_iron_is_the_lowest(device):
    atoms = bulk("Fe", cubic=True)
    relaxed = compute_result(atoms, device, temperature=1000)
    for multiplicity in (5, 7):
        fixed = compute_result(
            atoms, device, temperature=1000, multiplicity=multiplicity, kpoints=relaxed.kpoints
        )
        assert relaxed.energy < fixed.energy + 1e-7


@slow
def test_polar_slab_converges(run_file, device):
    result = run_file("polar_slab.xyz", "--device", device.name)
    assert result["multiplicity"] == 1
    assert result["gap"] > 0
    crystal = ase.io.read(DATA / "polar_slab.xyz")
    crystal.pbc = True
    assert compute_result(crystal, device, kpoints=1).gap * Hartree == pytest.approx(1.7, abs=0.05)
