"""Meta-GGAs on the uniform grid, through the SCF."""

import json
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk

from lsdft import LSDFT
from lsdft.calculation import Calculation
from lsdft.settings.options import Settings

from .test_minimiser import stall_mixing
from .test_ranks import check_parallel_run

# From scripts/make_meta_gga_reference.py
CASES = json.loads((Path(__file__).parent / "data" / "meta-gga-cp2k.json").read_text())
MINIMAL = {"xc": "r2scan", "basis": "SZV-GTH", "cutoff": 200, "kpoints": 1}


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_defaults_match_cp2k(device, name):
    case = CASES[name]
    atoms = Atoms(**case["atoms"], pbc=True)
    kinds = {element: {"pseudopotential": "GTH-PBE"} for element in atoms.symbols}
    options = {"basis": "DZVP-MOLOPT-SR-GTH", "kinds": kinds, "kpoints": 1, "forces": True, "stress": True}
    result = Calculation(atoms, Settings(device=device.name, **options, **case["settings"])).run()
    assert result.energy == pytest.approx(case["energy"], abs=1e-5 * len(atoms))
    np.testing.assert_allclose(result.forces, case["forces"], rtol=0, atol=3e-4)
    np.testing.assert_allclose(result.stress, case["stress"], rtol=0, atol=0.05)


@pytest.mark.parametrize(
    "options", [{"solver": "sign"}, mark_slow({"charge": 1, "multiplicity": 2, "temperature": 20000})]
)
def test_mixing_reaches_the_minimum_as_fast_as_with_pbe(device, water, monkeypatch, options):
    def run_calculation(**changes):
        settings = Settings(device=device.name, forces=True, stress=True, **MINIMAL | options | changes)
        return Calculation(water, settings).run()

    actual = run_calculation()
    assert {step.method for step in actual.steps} == {"mixing"}
    assert actual.steps[-1].number <= run_calculation(xc="pbe").steps[-1].number + 2
    stall_mixing(monkeypatch)
    expected = run_calculation(solver="diag", eps_scf=1e-10)
    assert expected.steps[-1].method == "minimiser"
    assert actual.energy == pytest.approx(expected.energy, abs=1e-7)
    assert actual.steps[-1].energy == pytest.approx(expected.energy, abs=1e-7)  # that of Harris and Foulkes
    np.testing.assert_allclose(actual.forces, expected.forces, rtol=0, atol=3e-5)
    np.testing.assert_allclose(actual.stress, expected.stress, rtol=0, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"xc": "tpss", "charge": 1, "multiplicity": 2, "temperature": 5000}])
def test_forces_and_stress_with_kpoints_are_derivatives_of_the_energy(device, options):
    atoms = bulk("Si")
    atoms.positions[1] += [0.1, -0.05, 0.02]
    atoms.calc = LSDFT(
        device=device.name,
        eps_scf=1e-12,
        eps_filter=1e-10,
        **MINIMAL | {"kpoints": 2, "cutoff": 130} | options,
    )
    forces, stress = atoms.get_forces(), atoms.get_stress(voigt=False) * atoms.get_volume()
    rng, energies, positions, cell = np.random.default_rng(0), [], atoms.get_positions(), atoms.get_cell()
    displacement, strain = 5e-4 * rng.normal(size=(2, 3)), 2e-4 * rng.normal(size=(3, 3))
    for sign in (1, -1):
        deformation = np.eye(3) + sign * (strain + strain.T) / 2
        atoms.cell, atoms.positions = cell @ deformation, (positions + sign * displacement) @ deformation
        energies.append(atoms.get_potential_energy(force_consistent=True))
    expected = np.vdot(stress, strain) - np.vdot(forces, displacement)
    assert (energies[0] - energies[1]) / 2 == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_tpss_does_not_depend_on_a_grid_point_at_the_centre_of_a_bond(device):
    """There both tau and the density's gradient vanish, and TPSS depends on their ratio."""
    atoms, results = Atoms("H2", [[0, 0, -0.37], [0, 0, 0.37]], cell=[4.5] * 3, pbc=True), []
    for _ in range(2):
        settings = Settings(xc="tpss", kpoints=1, forces=True, max_scf=9, device=device.name)
        results.append(Calculation(atoms, settings).run())
        atoms.translate([0.03, 0.02, 0.045])
    assert results[0].energy == pytest.approx(results[1].energy, abs=5e-7)
    np.testing.assert_allclose(results[0].forces, results[1].forces, rtol=0, atol=5e-5)


@pytest.mark.parametrize("charge", [0, mark_slow(1)])
def test_a_restart_reads_tau(lsdft, water, device, charge):
    ase.io.write("in.xyz", water)
    options = [f"--{name}={value}" for name, value in (MINIMAL | {"charge": charge}).items()]
    options += ["--device", device.name, "--checkpoint", "state.h5", "--json", "out.json"]
    results = []
    for extra_options in ([], ["--restart"]):
        assert lsdft("run", "in.xyz", *options, *extra_options) == 0
        results.append(json.loads(Path("out.json").read_text()))
    assert results[1]["energy"] == pytest.approx(results[0]["energy"], abs=1e-8)
    assert results[1]["steps"][0]["residual"] < 1e-4


@pytest.mark.slow
def test_extrapolation_along_a_trajectory_includes_tau(device, water):
    water.calc, residuals = LSDFT(device=device.name, **MINIMAL), []
    water.calc.on_step = lambda step: step.number == 1 and residuals.append(step.residual)
    for _ in range(4):
        water.positions[1, 0] += 0.003
        water.get_forces()
    assert residuals[-1] < residuals[1] / 10 < residuals[0] / 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("molecule_count", "options"),
    [(3, {"solver": "sign"}), (1, {"charge": 1, "multiplicity": 2, "temperature": 2000})],
)
def test_ranks_give_the_serial_result(mpiexec, water, tmp_path, device, molecule_count, options):
    options = MINIMAL | {"cutoff": 100, "refine_xc": True, "forces": True, "stress": True} | options
    check_parallel_run(mpiexec, 3, water.repeat((1, molecule_count, 1)), tmp_path, device, options)
