import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet

import blocksparse as bs
from lsdft import LSDFT
from lsdft.calculation import Calculation
from lsdft.scf import orbital_update
from lsdft.scf.plan import Plan
from lsdft.settings.options import Settings

OPTIONS = {"xc": "lda", "cutoff": 150, "kpoints": 1, "solver": "sign", "forces": True}


@pytest.fixture
def purifications(monkeypatch):
    """The filter of each purification."""
    filters, compute_sign = [], bs.DensitySolver._compute_sign

    def record_filter(solver, context, *arguments):
        filters.append(context.eps)
        return compute_sign(solver, context, *arguments)

    monkeypatch.setattr(bs.DensitySolver, "_compute_sign", record_filter)
    return filters


@pytest.fixture
def dimer(water):
    atoms = water.repeat((1, 2, 1))
    atoms.rattle(0.03, seed=1)
    return atoms


def check_against_diagonalisation(atoms, options):
    actual = Calculation(atoms, Settings(**options)).run()
    expected = Calculation(atoms, Settings(**options | {"solver": "diag"})).run()
    assert actual.energy == pytest.approx(expected.energy, abs=1e-8 * len(atoms))
    np.testing.assert_allclose(actual.forces, expected.forces, rtol=0, atol=5e-5)
    assert 0.7 * expected.gap < actual.gap < expected.gap + 1e-3


def test_one_loose_purification_gives_the_energy_of_diagonalisation(dimer, purifications, device):
    check_against_diagonalisation(dimer, OPTIONS | {"device": device.name})
    assert purifications == [pytest.approx(1e-4)]


@pytest.mark.slow
def test_a_covalent_solid_gives_the_energy_of_diagonalisation(purifications, device):
    atoms = bulk("C", cubic=True).repeat((2, 1, 1))
    atoms.rattle(0.02, seed=1)
    check_against_diagonalisation(atoms, OPTIONS | {"device": device.name})
    assert purifications == [pytest.approx(1e-4)]


def test_a_run_that_is_short_of_memory_has_the_same_terms_and_forces(water, monkeypatch, device):
    settings = Settings(**OPTIONS, device=device.name)
    expected = Calculation(water, settings).run()
    monkeypatch.setattr(Plan, "merges_core_terms", True)
    calculation = Calculation(water, settings)
    actual = calculation.run()
    assert len(calculation.hamiltonian.terms) == len(actual.energies) - 2
    assert list(actual.energies) == list(expected.energies)
    assert actual.energies == pytest.approx(expected.energies, abs=1e-6)
    np.testing.assert_allclose(actual.forces, expected.forces, rtol=0, atol=1e-6)


def test_without_the_update_each_step_purifies(water, purifications):
    result = Calculation(water, Settings(**OPTIONS | {"forces": False}, orbital_update=False)).run()
    assert len(purifications) == result.scf_steps and purifications[-1] == 1e-6


def test_failed_updates_fall_back_to_purification(water, purifications, monkeypatch):
    def fail_check(*arguments, **options):
        raise bs.ConvergenceError("the gap above the orbitals is negative")

    monkeypatch.setattr(bs.LocalOrbitals, "estimate_gap", fail_check)
    check_against_diagonalisation(water, OPTIONS)
    assert purifications[-1] == 1e-6


@pytest.mark.parametrize(("max_growth", "purification_count"), [(1.4, 1), (0.5, 4)])
def test_a_trajectory_purifies_only_if_the_orbitals_spread(
    water, purifications, monkeypatch, device, max_growth, purification_count
):
    monkeypatch.setattr(orbital_update, "MAX_BLOCK_GROWTH", max_growth)
    options = OPTIONS | {"device": device.name, "eps_scf": 1e-10}
    water.set_velocities(0.05 * np.random.default_rng(0).normal(size=(3, 3)))
    water.calc = LSDFT(**options)
    VelocityVerlet(water, 0.5 * units.fs).run(3)
    assert len(purifications) == purification_count
    expected = LSDFT(**options | {"solver": "diag"}).get_forces(water)
    np.testing.assert_allclose(water.get_forces(), expected, rtol=0, atol=1e-5 * units.Hartree / units.Bohr)
