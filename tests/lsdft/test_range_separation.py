"""Range-separated and meta-GGA hybrids, against PySCF and finite differences."""

import numpy as np
import pytest

from lsdft import LSDFT

from .test_fock_scf import MINIMAL_GPW, distort_molecule, make_calculation, run_pyscf

pytestmark = pytest.mark.slow
CASES = [(xc, name) for xc in ("camb3lyp", "wb97x", "hse06", "tpssh") for name in ("H2O", "NH2")]
CASES += [("hyb_mgga_x_mn12_sx+mgga_c_mn12_sx", "H2O")]


@pytest.mark.parametrize("xc, name", CASES)
def test_molecules_match_pyscf(device, name, xc):
    pytest.importorskip("basis_set_exchange")
    pytest.importorskip("pyscf")
    calculation = make_calculation(distort_molecule(name), device, basis="def2-SVP", xc=xc, forces=True)
    oracle, result = run_pyscf(calculation), calculation.run()
    expected_forces = -oracle.nuc_grad_method().kernel()
    assert result.energy == pytest.approx(oracle.e_tot, abs=1e-5)
    np.testing.assert_allclose(result.forces, expected_forces, rtol=0, atol=5e-5)


@pytest.mark.parametrize("xc, charge", [("camb3lyp", 1), ("wb97x", 0), ("hse06", 0), ("tpssh", 1)])
def test_forces_are_the_derivative_of_the_energy(device, small_basis, xc, charge):
    atoms, energies = distort_molecule("H2O"), []
    atoms.calc = LSDFT(device=device.name, xc=xc, charge=charge, eps_scf=1e-11, **small_basis)
    forces, direction = atoms.get_forces(), np.random.default_rng(0).normal(size=(3, 3)) / 3
    for step in (5e-4, -1e-3):
        atoms.positions += step * direction
        energies.append(atoms.get_potential_energy())
    assert (energies[1] - energies[0]) / 1e-3 == pytest.approx(
        np.vdot(forces, direction), abs=5e-5
    )  # eV/Angstrom


@pytest.mark.parametrize("xc, radius", [("hse06", None), ("camb3lyp", 1.7)])
def test_periodic_forces_and_stress_are_derivatives_of_the_energy(device, water, monkeypatch, xc, radius):
    monkeypatch.setattr("lsdft.calculation.is_reciprocal_cheaper", lambda *arguments: False)
    water.pbc = True
    water.calc = LSDFT(device=device.name, xc=xc, truncation_radius=radius, eps_scf=1e-11, **MINIMAL_GPW)
    stress, forces, cell = water.get_stress(voigt=False), water.get_forces(), water.cell.array.copy()
    rng, positions, energies = np.random.default_rng(0), water.get_positions(), []
    strain, displacement = 5e-4 * rng.normal(size=(2, 3, 3))
    strain = (strain + strain.T) / 2
    expected = water.get_volume() * np.vdot(stress, strain) - np.vdot(forces, displacement)
    for sign in (1, -1):
        water.cell, water.positions = cell, positions + sign * displacement
        water.set_cell(cell @ (np.eye(3) + sign * strain), scale_atoms=True)
        energies.append(water.get_potential_energy())
    assert (energies[0] - energies[1]) / 2 == pytest.approx(expected, abs=5e-7)
