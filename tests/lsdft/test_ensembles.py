"""Nose-Hoover and NPT dynamics, and relaxations under pressure. Most use ASE's EMT potential, for speed."""

import json
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms

from lsdft.settings.job import DynamicsOptions, RelaxationOptions
from lsdft.workflows.initial_velocities import initialise_velocities
from lsdft.workflows.integrators import CentredAtoms, NoseHooverIntegrator
from lsdft.workflows.relax import DescendingLBFGS, make_cell_filter

FAST_OPTIONS = ["in.xyz", "--xc", "lda", "--basis", "SZV-GTH", "--cutoff", 120, "--kpoints", 1]
ENSEMBLES = {
    "nvt": ["--ensemble", "nvt", "--thermostat", "nose-hoover"],
    "isotropic": ["--ensemble", "npt"],
    "flexible": ["--ensemble", "npt", "--barostat", "flexible", "--electronic-temperature", 20000],
}


def write_hydrogen(**keywords):
    Atoms("H2", [[0, 0, 0], [0.3, 0.4, 0.7]], cell=[3, 3, 3], **{"pbc": True} | keywords).write("in.xyz")


@pytest.mark.parametrize("ensemble", ENSEMBLES)
def test_dynamics_conserves_its_energy_and_restarts_exactly(lsdft, device, ensemble):
    write_hydrogen()
    options = [*FAST_OPTIONS, *ENSEMBLES[ensemble], "--device", device.name, "--json", "out.json"]
    options += ["--timestep", 0.05, "--time-constant", 1, "--temperature", 500, "--eps-scf", 1e-12]
    options += ["--pressure", 3, "--barostat-time-constant", 40]
    logs = []
    for extra_options in (["--steps", 6, "--name", "reference"], ["--steps", 3], ["--steps", 6, "--restart"]):
        assert lsdft("md", *options, *extra_options) == 0
        logs.append(json.loads(Path("out.json").read_text())["md"]["log"])
    expected, _, actual = logs
    assert expected["T/K"][0] == pytest.approx(500)
    total_energies = np.add(expected["energy/Ha"], expected["kinetic/Ha"])
    assert np.ptp(expected["conserved/Ha"]) < 0.02 * np.ptp(total_energies)
    for name in expected.keys() - {"SCF", "time/s"}:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-6, atol=1e-8)
    frame = ase.io.read("in.md.xyz")
    np.testing.assert_allclose(frame.get_momenta().sum(axis=0), 0, atol=1e-7)
    if ensemble != "nvt":
        assert frame.get_volume() == pytest.approx(actual["volume/A^3"][-1]) != 27
        assert (abs(frame.cell[1, 2]) > 1e-6) == (ensemble == "flexible")


def sample_copper(barostat, timestep, step_count):
    """Return the kinetic energy, (P - P_external) V and the conserved energy of each step, in eV."""
    time_constants = {"time_constant": 60, "barostat_time_constant": 600}
    options = DynamicsOptions("npt", barostat=barostat, timestep=timestep, pressure=2, **time_constants)
    initial_atoms = initialise_velocities(bulk("Cu", cubic=True), options)
    atoms = CentredAtoms(initial_atoms.numbers, initial_atoms.positions, cell=initial_atoms.cell, pbc=True)
    atoms.set_momenta(initial_atoms.get_momenta())
    atoms.calc, samples = EMT(), []
    integrator = NoseHooverIntegrator(atoms, options, {})
    for step_number in range(step_count):
        integrator.advance_atoms(step_number)
        work = -(atoms.get_stress(include_ideal_gas=True)[:3].mean() + 2 * units.GPa) * atoms.get_volume()
        samples.append((atoms.get_kinetic_energy(), work, integrator.compute_conserved_energy()))
    return np.transpose(samples)


@pytest.mark.slow
@pytest.mark.parametrize("barostat", ["isotropic", "flexible"])
def test_npt_reaches_the_temperature_and_pressure_with_few_atoms(barostat):
    """With 3N degrees of freedom in place of 3N - 3, the temperature would be a third too high."""
    kinetic_energies, works, _ = sample_copper(barostat, 4, 2000)
    assert kinetic_energies.mean() == pytest.approx(4.5 * units.kB * 300, rel=0.03)
    # The work virial theorem, <(P - P_external) V> = -kT, in which kT / V is 0.09 GPa.
    assert works.mean() == pytest.approx(-units.kB * 300, rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("barostat", ["isotropic", "flexible"])
def test_error_of_the_conserved_energy_is_quadratic_in_the_timestep(barostat):
    coarse, fine = (sample_copper(barostat, timestep, 200 // timestep)[2].std() for timestep in (4, 2))
    assert coarse / fine == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize("cell_strain", ["full", "isotropic", "isochoric", "zz, xx"])
def test_cell_relaxation_reaches_the_pressure_within_its_constraint(cell_strain):
    atoms = bulk("Cu", cubic=True)
    atoms.set_cell(initial_cell := np.diag([3.5, 3.6, 3.7]), scale_atoms=True)
    atoms.calc = EMT()
    target = make_cell_filter(atoms, RelaxationOptions(pressure=5, cell_strain=cell_strain))
    assert DescendingLBFGS(target, logfile=None).run(fmax=1e-4, steps=50)
    pressures, ratios = -atoms.get_stress()[:3] / units.GPa, atoms.cell.lengths() / initial_cell.diagonal()
    actual, expected = {
        "full": (pressures, 5),
        "isotropic": ([pressures.mean(), np.ptp(ratios)], [5, 0]),
        "isochoric": ([np.ptp(pressures), ratios.prod()], [0, 1]),
        "zz, xx": ([pressures[0], pressures[2], ratios[1]], [5, 5, 1]),
    }[cell_strain]
    np.testing.assert_allclose(actual, expected, atol=3e-3)


@pytest.mark.parametrize(("barostat", "expected"), [("isotropic", 162372.99), ("flexible", 54124.33)])
def test_time_constants_give_the_masses_of_cp2k(barostat, expected):
    """The expected values are from CP2K's restart file, in atomic units."""
    options = DynamicsOptions(
        "npt", temperature=500, time_constant=4, barostat=barostat, barostat_time_constant=100
    )
    dynamics = NoseHooverIntegrator(CentredAtoms("H2", cell=[3, 3, 3], pbc=True), options, {})._dynamics
    masses = np.array([*dynamics._thermostat._Q, dynamics._barostat.W]) / (units.Hartree * units.AUT**2)
    np.testing.assert_allclose(masses, [129.89839, 43.299465, 43.299465, expected], rtol=1e-5)


def test_stress_tolerance_is_a_further_criterion(lsdft):
    write_hydrogen()
    options = [*FAST_OPTIONS, "--relax-cell", "--fmax", 100, "--steps", 0]
    assert "residual stress is still" in lsdft("relax", *options, "--stress-tolerance", 0.01)
    assert lsdft("relax", *options, "--stress-tolerance", 100, "--restart") == 0


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ("md --ensemble npt", {"pbc": [True, True, False]}, "npt needs three periodic axes"),
        ("md --ensemble npt", {"constraint": FixAtoms([0])}, "npt does not support fixed atoms"),
        ("md --ensemble npt --thermostat csvr", {}, "needs the thermostat nose-hoover"),
        ("md --ensemble npt --temperature 0", {}, "--temperature above 0"),
        ("md --chain-length 0", {}, "chain_length is 0"),
        ("md --pressure nan", {}, "pressure is nan"),
        ("md --ghost 2", {}, "Atom 2 (counted from 1) is a ghost"),
        ("relax --pressure 1", {}, "Give --relax-cell"),
        ("relax --relax-cell --pressure 1", {"pbc": [True, True, False]}, "needs three periodic axes"),
        ("relax --cell-strain xw", {}, "Unknown cell_strain 'xw'"),
    ],
)
def test_invalid_options_are_rejected(lsdft, arguments, keywords, message):
    write_hydrogen(**keywords)
    task, *options = arguments.split()
    assert message in lsdft(task, *FAST_OPTIONS, *options)
