"""Born-Oppenheimer dynamics."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from ase import units

from blocksparse.parallel import Communicator
from lsdft.errors import InputError
from lsdft.settings.job import Job
from lsdft.workflows.initial_velocities import initialise_velocities
from lsdft.workflows.integrators import CentredAtoms, Integrator, NoseHooverIntegrator, VerletIntegrator
from lsdft.workflows.runner import TrajectoryRunner, open_runner

COLUMNS = {"t/fs": "10.2f", "kinetic/Ha": "14.10f", "conserved/Ha": "18.10f", "T/K": "8.1f"}
BAROSTAT_COLUMNS = {"volume/A^3": "12.4f", "P/GPa": "9.4f"}


def run_dynamics(job: Job, ranks: Communicator, echo: Callable[[str], None]) -> TrajectoryRunner:
    columns = COLUMNS
    if job.dynamics.ensemble == "npt":
        if not job.atoms.pbc.all():
            raise InputError(f"The ensemble npt needs three periodic axes, and pbc is {job.atoms.pbc}.")
        if job.atoms.constraints:
            raise InputError("The ensemble npt does not support fixed atoms. Free them, or use nvt.")
        job, columns = replace(job, settings=replace(job.settings, stress=True)), COLUMNS | BAROSTAT_COLUMNS
    with open_runner(job, ranks, echo, columns) as runner:
        return _integrate_trajectory(job, runner)


def _start_integrator(job: Job, runner: TrajectoryRunner) -> Integrator:
    """Give `runner.atoms` their initial or restored state, and return their integrator."""
    options, atoms, bath_energy = job.dynamics, runner.atoms, 0.0
    initial_atoms = initialise_velocities(job.atoms, options)
    if options.ensemble == "npt":
        calculator, atoms = atoms.calc, CentredAtoms.fromdict(atoms.todict())
        runner.atoms, atoms.calc = atoms, calculator
    else:
        atoms.constraints = initial_atoms.constraints
    atoms.set_momenta(initial_atoms.get_momenta(), apply_constraint=False)
    if runner.log:
        runner.geometries[-1].restore_atoms(atoms)
        total_energies = runner.get_log_column("energy/Ha") + runner.get_log_column("kinetic/Ha")
        bath_energy = (total_energies - runner.get_log_column("conserved/Ha"))[-1] * units.Hartree
    if options.is_nose_hoover:
        return NoseHooverIntegrator(atoms, options, runner.integrator_state)
    return VerletIntegrator(atoms, options, bath_energy)


def _integrate_trajectory(job: Job, runner: TrajectoryRunner) -> TrajectoryRunner:
    options, integrator = job.dynamics, _start_integrator(job, runner)
    atoms = runner.atoms

    def compute_log_values() -> list[float]:
        kinetic, conserved = atoms.get_kinetic_energy(), integrator.compute_conserved_energy()
        time = len(runner.log) * options.timestep
        values = [time, kinetic / units.Hartree, conserved / units.Hartree, atoms.get_temperature()]
        if options.ensemble == "npt":
            values += [atoms.get_volume(), -atoms.get_stress(include_ideal_gas=True)[:3].mean() / units.GPa]
        return values

    if not runner.log:
        runner.record_step(compute_log_values, integrator.export_state())
    while runner.step < options.steps:
        integrator.advance_atoms(runner.step + 1)
        runner.record_step(compute_log_values, integrator.export_state())
    drift = compute_drift(runner) if runner.step else 0.0
    runner.finish_job({"drift": drift})
    runner.session.echo(
        f"\n{runner.step} steps, {runner.step * options.timestep:g} fs. "
        f"The conserved energy drifts by {drift:.1e} Ha per atom per ps."
    )
    return runner


def compute_drift(runner: TrajectoryRunner) -> float:
    """Return the slope of a linear fit to the conserved energy, in Hartree per atom per picosecond."""
    times, conserved = runner.get_log_column("t/fs"), runner.get_log_column("conserved/Ha")
    return float(np.polyfit(times / 1000, conserved - conserved[0], 1)[0] / len(runner.atoms))
