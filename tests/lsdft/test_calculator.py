import copy
import json
import pickle
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.calculators.fd import calculate_numerical_forces
from ase.md.verlet import VelocityVerlet

from blocksparse.parallel import SERIAL
from lsdft import LSDFT, InputError
from lsdft.grids.uniform.fft import Grid
from lsdft.scf.extrapolation import (
    ReciprocalDensity,
    compute_extrapolation_weights,
    compute_fourth_order_weights,
    compute_reversible_weights,
)
from lsdft.settings.kind_choices import KindChoice

FAST_SETTINGS = {"xc": "lda", "basis": "SZV-GTH", "cutoff": 150, "kpoints": 1}


def test_forces_and_stress_are_in_ases_units(water, device):
    water.calc = LSDFT(**FAST_SETTINGS, eps_scf=1e-12, device=device.name)
    forces, stress, volume = water.get_forces(), water.get_stress(), water.get_volume()
    numerical = calculate_numerical_forces(water, 1e-3, iatoms=[1], icarts=[0])
    assert forces[1, 0] == pytest.approx(numerical.item(), abs=1e-3)
    cell, energies = water.cell.array.copy(), []
    for strain in (1e-3, -1e-3):
        water.set_cell(cell @ [[1, strain / 2, 0], [strain / 2, 1, 0], [0, 0, 1]], scale_atoms=True)
        energies.append(water.get_potential_energy())
    assert stress[5] == pytest.approx((energies[0] - energies[1]) / 2e-3 / volume, abs=2e-5)


@pytest.mark.parametrize(
    "options", [FAST_SETTINGS, {**FAST_SETTINGS, "solver": "sign"}, {"xc": "hf", "basis": "sto-3g"}]
)
def test_derivatives_are_computed_lazily_from_the_same_scf(water, device, options):
    if options["basis"] == "sto-3g":
        pytest.importorskip("basis_set_exchange")
    steps, water.pbc = [], "cutoff" in options
    lazy = LSDFT(**options, device=device.name, on_step=steps.append)
    eager = LSDFT(**options, device=device.name, forces=True, stress=bool(water.pbc.any()))
    lazy.get_potential_energy(water)
    assert lazy.result.forces is None
    np.testing.assert_allclose(lazy.get_forces(water), eager.get_forces(water), atol=1e-6)
    if water.pbc.any():
        np.testing.assert_allclose(lazy.get_stress(water), eager.get_stress(water), atol=1e-8)
    assert len(steps) == eager.result.scf_steps
    water.positions[0, 0] += 0.05
    assert lazy.get_potential_energy(water) == pytest.approx(eager.get_potential_energy(water), abs=1e-6)
    assert lazy.result.forces is not None


def test_extrapolation_saves_steps_and_keeps_the_result(water, device):
    water.calc = calculator = LSDFT(**FAST_SETTINGS, eps_scf=1e-10, device=device.name)
    VelocityVerlet(water, 0.5 * units.fs).run(7)
    reference = water.copy()
    reference.calc = LSDFT(**FAST_SETTINGS, eps_scf=1e-10, device=device.name)
    assert water.get_potential_energy() == pytest.approx(reference.get_potential_energy(), abs=1e-7)
    np.testing.assert_allclose(water.get_forces(), reference.get_forces(), atol=2e-3)
    assert calculator.result.steps[0].residual < 0.01 * reference.calc.result.steps[0].residual
    assert calculator.result.scf_steps < reference.calc.result.scf_steps - 1


def test_one_calculator_can_be_reused_for_different_systems(water, device):
    reused_calc = LSDFT(**FAST_SETTINGS, device=device.name)
    atom = Atoms("H", cell=water.cell, pbc=True)
    molecule, translated_molecule = (Atoms("H2", [[x, 0, 0], [x + 0.75, 0, 0]]) for x in (0, 7))
    for atoms in (water, atom, molecule, translated_molecule):
        new_calc = LSDFT(**FAST_SETTINGS, device=device.name)
        assert reused_calc.get_potential_energy(atoms) == pytest.approx(
            new_calc.get_potential_energy(atoms), abs=1e-6
        )
        assert reused_calc.get_magnetic_moment(atoms) == pytest.approx(float(atoms is atom))


def test_initial_charges_give_the_net_charge(water, device):
    water.calc = LSDFT(**FAST_SETTINGS, device=device.name)
    for charges, total in (([-0.8, 0.4, 0.4], 0), ([0.2, 0.4, 0.4], 1)):
        water.set_initial_charges(charges)
        assert water.get_charges().sum() == pytest.approx(total, abs=1e-6)
    water.calc.set(charge=0)
    assert water.get_charges().sum() == pytest.approx(0, abs=1e-6)
    water.set_initial_charges([0.6, 0, 0])
    with pytest.raises(InputError, match="initial charges"):
        LSDFT(**FAST_SETTINGS).get_potential_energy(water)


def test_charge_and_multiplicity_are_read_from_atoms_info(water, device):
    water.calc = LSDFT(**FAST_SETTINGS, device=device.name)
    for info, charge, moment in (({"charge": 1}, 1, 1), ({"charge": 0, "multiplicity": 3}, 0, 2)):
        water.info = info
        assert water.get_charges().sum() == pytest.approx(charge, abs=1e-6)
        assert water.get_magnetic_moment() == pytest.approx(moment, abs=1e-6)


def test_the_error_of_the_reversible_predictor_is_even_in_time():
    assert compute_reversible_weights(3).tolist() == [2.5, -2, 0.5]
    weights, times = compute_reversible_weights(6), -np.arange(1.0, 7)
    assert [weights @ times**power for power in (0, 1, 3, 5, 7, 9)] == pytest.approx(
        [1, 0, 0, 0, 0, 0], abs=1e-8
    )


def test_a_smooth_trajectory_selects_the_fourth_order_predictor():
    weights, times = compute_fourth_order_weights(8), -np.arange(1.0, 9)
    moments = [weights @ (times / 8) ** power for power in (0, 1, 2, 3, 5, 7, 9, 11)]
    assert moments == pytest.approx([1, 0, 0, 0, 0, 0, 0, 0], abs=1e-12)
    path = np.cos(0.35 * times[:, None] + np.arange(6)) - np.cos(np.arange(6))
    np.testing.assert_array_equal(compute_extrapolation_weights(path, is_moving=True), weights)
    noisy_path = path + 0.005 * np.random.default_rng(0).normal(size=path.shape)
    np.testing.assert_array_equal(
        compute_extrapolation_weights(noisy_path, is_moving=True), compute_reversible_weights(6)
    )


def test_a_tight_eps_scf_tightens_the_screening_of_forces(water, device):
    default, exact = (
        LSDFT(**FAST_SETTINGS, eps_scf=1e-13, eps_filter=eps, device=device.name).get_forces(water)
        for eps in (1e-6, 1e-9)
    )
    assert abs(default - exact).max() < 3e-7 * units.Hartree / units.Bohr


def test_weights_without_velocities_are_fitted_to_the_positions():
    history = np.random.default_rng(0).normal(size=(3, 12))
    weights = compute_extrapolation_weights(history - [1.3, -0.5, 0.2] @ history, is_moving=False)
    assert weights == pytest.approx([1.3, -0.5, 0.2], abs=0.01)
    assert compute_extrapolation_weights(history - history[0], is_moving=False).tolist() == [1]


def test_fourier_coefficients_transfer_between_grids(device):
    coarse, fine = (Grid(device, SERIAL, np.eye(3), shape) for shape in ((6, 5, 8), (9, 12, 5)))

    def sample_function(grid):
        x, y, z = 2 * np.pi * np.indices(grid.shape) / np.reshape(grid.shape, (3, 1, 1, 1))
        return grid.to_reciprocal_space(device.asarray(np.sin(2 * x - y) + np.cos(x - 2 * y + 2 * z)))[None]

    actual = ReciprocalDensity(sample_function(coarse), coarse.frequencies).to_grid(fine)
    np.testing.assert_allclose(device.to_host(actual), device.to_host(sample_function(fine)), atol=1e-14)


@pytest.fixture
def hydrogen():
    return Atoms("H2", [[0, 0, 0], [0.3, 0.4, 0.7]], cell=[3, 3, 3], pbc=True)


@pytest.mark.parametrize("keyword_format", ["keyword", "mapping", "choices"])
def test_paths_in_keywords_are_stored_in_trajectories_and_databases(hydrogen, tmp_path, keyword_format):
    path = tmp_path / "basis"
    path.write_text("H MINE-GTH-q1\n1\n1 0 0 2 1\n2.0 0.5\n0.3 0.75\n")
    basis = {"basis": "MINE-GTH-q1", "basis_file": path}
    keyword_formats = {
        "keyword": basis,
        "mapping": {"kinds": {"H": basis}},
        "choices": {"kinds": [KindChoice("H", **basis)]},
    }
    hydrogen.calc = LSDFT(**FAST_SETTINGS | keyword_formats[keyword_format])
    energy = hydrogen.get_potential_energy()
    for name in ("out.traj", "out.db", "out.json"):
        hydrogen.write(tmp_path / name)
        assert ase.io.read(tmp_path / name).get_potential_energy() == energy
    assert LSDFT(**ase.io.read(tmp_path / "out.traj").calc.parameters).settings == hydrogen.calc.settings


@pytest.mark.parametrize("is_pickled", [True, False])
@pytest.mark.parametrize("is_periodic", [True, False])
def test_a_used_calculator_can_be_pickled_and_copied(hydrogen, device, small_basis, is_pickled, is_periodic):
    steps, hydrogen.pbc = [], is_periodic
    options = FAST_SETTINGS if is_periodic else {"xc": "hf", **small_basis}
    hydrogen.calc = LSDFT(**options, device=device.name, on_step=lambda step: steps.append(step))
    energy = hydrogen.get_potential_energy()
    duplicate = pickle.loads(pickle.dumps(hydrogen)) if is_pickled else copy.deepcopy(hydrogen)
    assert duplicate.calc.get_property("energy", duplicate, allow_calculation=False) == energy
    assert hydrogen.calc.calculation is not None
    steps.clear()
    forces = duplicate.get_forces()
    assert bool(steps) != is_pickled
    np.testing.assert_allclose(forces, hydrogen.get_forces(), atol=1e-5)


def test_the_smeared_energy_is_extrapolated_to_zero_kelvin(hydrogen, lsdft):
    hydrogen.positions[1] = 0.9, 0.9, 0.9
    hydrogen.calc = LSDFT(**FAST_SETTINGS, temperature=10000)
    energy, free_energy = (hydrogen.get_potential_energy(force_consistent=x) for x in (False, True))
    entropy_term = hydrogen.calc.result.energies["entropy"] * units.Hartree
    assert entropy_term < -0.01 and free_energy == hydrogen.calc.result.energy * units.Hartree
    assert energy == pytest.approx(free_energy - entropy_term / 2, abs=1e-10)

    hydrogen.write("in.xyz")
    options = [f"--{name}={value}" for name, value in FAST_SETTINGS.items()]
    assert lsdft("md", "in.xyz", *options, "--electronic-temperature=10000", "--steps=0", "--json=out") == 0
    log = {name: values[0] for name, values in json.loads(Path("out").read_text())["md"]["log"].items()}
    assert log["energy/Ha"] == pytest.approx(free_energy / units.Hartree, abs=1e-6)
    assert log["conserved/Ha"] == pytest.approx(log["energy/Ha"] + log["kinetic/Ha"], abs=1e-12)


def test_the_result_has_every_json_key(hydrogen, lsdft):
    hydrogen.info["charge"] = 1
    hydrogen.write("in.xyz")
    assert (
        lsdft("run", "in.xyz", *(f"--{name}={value}" for name, value in FAST_SETTINGS.items()), "--json=out")
        == 0
    )
    expected = json.loads(Path("out").read_text())
    hydrogen.calc = LSDFT(**FAST_SETTINGS)
    hydrogen.get_potential_energy()
    hydrogen.get_forces()
    assert expected.keys() <= vars(hydrogen.calc.result).keys()
    assert hydrogen.calc.result.notes == expected["notes"] == ["The charge is 1, as the structure says."]
