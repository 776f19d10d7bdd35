"""Geometry optimisation with ASE's L-BFGS."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.filters import FrechetCellFilter
from ase.optimize import LBFGS

from blocksparse.backend import HostArray
from blocksparse.parallel import Communicator
from lsdft.errors import InputError, RelaxationError
from lsdft.io.trajectory import format_xyz
from lsdft.settings.job import CELL_STRAINS, STRAIN_COMPONENTS, Job, RelaxationOptions
from lsdft.workflows.runner import TrajectoryRunner, open_runner

HISTORY_SIZE = 50  # steps
FMAX_COLUMN = "fmax/(eV/A)"


class DescendingLBFGS(LBFGS):
    """Flips the sign of a negative curvature, with which ASE's L-BFGS steps uphill and can reach a saddle."""

    def update(self, pos: HostArray, forces: HostArray, r0: HostArray, f0: HostArray) -> None:
        if r0 is not None and (curvature := np.vdot(step := pos - r0, f0 - forces)) < 0:
            f0 = f0 - 2 * curvature / np.vdot(step, step) * step
        super().update(pos, forces, r0, f0)


def make_cell_filter(atoms: Atoms, options: RelaxationOptions) -> FrechetCellFilter:
    strain = options.cell_strain
    return FrechetCellFilter(
        atoms,
        mask=[strain in CELL_STRAINS or name in strain.split(",") for name in STRAIN_COMPONENTS],
        hydrostatic_strain=strain == "isotropic",
        constant_volume=strain == "isochoric",
        scalar_pressure=options.pressure * units.GPa,
    )


def _check_cell_options(options: RelaxationOptions, atoms: Atoms) -> None:
    if not options.relax_cell and (options.pressure or options.cell_strain != "full"):
        raise InputError("pressure and cell_strain need a variable cell. Give --relax-cell.")
    if not atoms.pbc.all() and (options.pressure or options.cell_strain == "isochoric"):
        raise InputError(
            f"A pressure or a constant volume needs three periodic axes, and pbc is {atoms.pbc}. "
            "Give --pressure 0 and another --cell-strain than isochoric."
        )


def run_relaxation(job: Job, ranks: Communicator, echo: Callable[[str], None]) -> TrajectoryRunner:
    relaxed_path = Path(f"{job.name}.relaxed.xyz")
    _check_cell_options(job.relaxation, job.atoms)
    if job.relaxation.relax_cell:
        job = replace(job, settings=replace(job.settings, stress=True))
    with open_runner(job, ranks, echo, {FMAX_COLUMN: "12.5f"}, HISTORY_SIZE + 1, [relaxed_path]) as runner:
        return _run_optimiser(runner, relaxed_path)


def _run_optimiser(runner: TrajectoryRunner, relaxed_path: Path) -> TrajectoryRunner:
    job, options, atoms, session = runner.job, runner.job.relaxation, runner.atoms, runner.session
    atoms.set_array("momenta", None)
    target = make_cell_filter(atoms, options) if options.relax_cell else atoms
    optimiser = DescendingLBFGS(target, logfile=None, memory=HISTORY_SIZE)

    def compute_max_force() -> list[float]:
        return [float(np.linalg.norm(target.get_forces(), axis=1).max())]

    def describe_residual() -> str | None:
        """Return the first convergence criterion that is not met."""
        if (max_force := compute_max_force()[0]) >= options.fmax:
            return f"The largest force is still {max_force:.3g} eV/Angstrom"
        max_stress = abs(target.stress).max() / units.GPa if options.relax_cell else 0.0
        if options.stress_tolerance and max_stress >= options.stress_tolerance:
            return f"The largest residual stress is still {max_stress:.3g} GPa"
        return None

    # Replaying the stored steps rebuilds the L-BFGS history.
    for index, geometry in enumerate(runner.geometries):
        if index:
            optimiser.step()
        geometry.restore_atoms(atoms)
    if not runner.log:
        runner.record_step(compute_max_force)
    while (residual := describe_residual()) and runner.step < options.steps:
        optimiser.step()
        runner.record_step(compute_max_force)
    is_relaxed = residual is None
    runner.finish_job({"fmax": compute_max_force()[0]}, is_relaxed)
    if not (is_relaxed or job.settings.allow_unconverged):
        raise RelaxationError(
            f"{residual} after {runner.step} steps. Continue with --restart and more --steps."
        )
    session.files.write_text(relaxed_path, lambda: format_xyz(runner.build_frame()))
    status = "Relaxed in" if is_relaxed else "NOT RELAXED after"
    session.echo(f"\n{status} {runner.step} steps: {relaxed_path}")
    return runner
