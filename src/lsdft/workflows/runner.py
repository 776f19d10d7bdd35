"""The driver of relaxations and dynamics: atoms with a calculator, a log, a trajectory and checkpoints."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.units import Hartree
from numpy.typing import NDArray

from blocksparse.backend import DeviceArray
from blocksparse.parallel import Communicator
from lsdft.calculation import Result
from lsdft.calculator import LSDFT
from lsdft.errors import InputError
from lsdft.io import report
from lsdft.io.structures import XYZ_SUFFIXES
from lsdft.io.trajectory import Trajectory
from lsdft.scf.loop import DeformationSpace, Step
from lsdft.settings.job import Job
from lsdft.system.ghosts import find_ghost_atoms
from lsdft.workflows.results import write_results
from lsdft.workflows.session import Session, open_session

MOMENT_DECIMALS = 3  # in frames, so that numerical noise does not count as antiparallel moments


@dataclass(frozen=True)
class Geometry:
    """A finished step, in ASE's units. `energy` is the free energy. The stress is zero unless requested."""

    positions: NDArray[np.float64]
    cell: NDArray[np.float64]
    momenta: NDArray[np.float64]
    energy: float
    forces: NDArray[np.float64]
    stress: NDArray[np.float64]

    @classmethod
    def from_atoms(cls, atoms: Atoms) -> "Geometry":
        forces, results = atoms.get_forces(apply_constraint=False), atoms.calc.results
        stress = results.get("stress", np.zeros(6))
        geometry = atoms.get_positions(), atoms.cell.array.copy(), atoms.get_momenta()
        return cls(*geometry, results["free_energy"], forces, stress)

    def restore_atoms(self, atoms: Atoms) -> None:
        """Set the geometry and momenta of `atoms`, and cache these results in their calculator."""
        atoms.cell, atoms.positions = self.cell, self.positions
        atoms.set_momenta(self.momenta, apply_constraint=False)
        atoms.calc.atoms = atoms.copy()
        energies = dict.fromkeys(("energy", "free_energy"), self.energy)
        atoms.calc.results = energies | {"forces": self.forces, "stress": self.stress}


class _RestartCalculator(LSDFT):
    read_stored_guess: Callable[[DeformationSpace], DeviceArray | None] | None = None

    def get_initial_deformation(self, space: DeformationSpace) -> DeviceArray | None:
        read_stored_guess, self.read_stored_guess = self.read_stored_guess, None
        return read_stored_guess(space) if read_stored_guess else super().get_initial_deformation(space)


class TrajectoryRunner:
    """`geometries` holds the last `history_size` steps, and `log` one row per step, including restored ones.

    `columns` maps the names of the task-specific log columns to their format specifications.
    `integrator_state` holds further arrays of the last finished step.
    """

    def __init__(
        self, session: Session, trajectory: Trajectory, columns: dict[str, str], history_size: int
    ) -> None:
        job, ranks, state = session.job, session.ranks, session.restored_state
        self.session, self.job, self._trajectory, self._history_size = session, job, trajectory, history_size
        self._columns = {"energy/Ha": "18.10f", **columns, "SCF": "4.0f", "time/s": "7.2f"}
        self.log: list[list[float]] = state["log"].tolist() if state else []
        arrays = [state[field.name] for field in fields(Geometry)] if state else []
        self.geometries = [Geometry(*values) for values in zip(*arrays, strict=True)]
        standard_names = {"log", "trajectory", *(field.name for field in fields(Geometry))}
        self.integrator_state = {name: state[name] for name in state.keys() - standard_names}
        length, checksum = state["trajectory"].tolist() if state else (0, 0)
        trajectory.resume_writing((length, checksum), session.was_finished)
        session.collect_state = self._collect_state
        self._scf_notes: list[str] = []  # of the first geometry, where the spin state is chosen

        self.atoms = job.atoms.copy()
        keywords = {field.name: getattr(job.settings, field.name) for field in fields(job.settings)}
        keywords["forces"] = True
        self.atoms.calc = self._calculator = _RestartCalculator(
            comm=ranks, on_step=self._log_step, **keywords
        )
        self._calculator.read_stored_guess, self._calculator.box = session.read_deformation, session.box
        self._calculator.warm_start, self._calculator.needs_search = session.warm_start, session.needs_search
        self._is_first_step, self._step_start_time = True, time.perf_counter()

    @property
    def step(self) -> int:
        """The number of the last finished step; the input's geometry is step 0."""
        return len(self.log) - 1

    def get_log_column(self, name: str) -> NDArray[np.float64]:
        return np.array(self.log)[:, list(self._columns).index(name)]

    def _log_step(self, step: Step) -> None:
        if self._is_first_step:
            self.session.echo(report.describe_step(step))
        if not step.is_converged(self.job.settings.eps_scf):
            assert self._calculator.calculation
            self.session.poll_checkpoint(self._calculator.calculation)

    def _collect_state(self) -> dict[str, Any]:
        if not self.log:
            return {}
        self._trajectory.sync_frames()
        arrays = {field.name: [getattr(g, field.name) for g in self.geometries] for field in fields(Geometry)}
        return arrays | self.integrator_state | {"log": self.log, "trajectory": self._trajectory.end_marker}

    def record_step(
        self,
        compute_log_values: Callable[[], Sequence[float]],
        integrator_state: dict[str, Any] | None = None,
    ) -> None:
        """Complete a step at the current geometry. `compute_log_values` returns the task's log columns."""
        geometry = Geometry.from_atoms(self.atoms)
        calculation, result = self._calculator.calculation, self._calculator.result
        assert calculation and result
        start, self._step_start_time = self._step_start_time, time.perf_counter()
        self.geometries = [*self.geometries, geometry][-self._history_size :]
        self.integrator_state, seconds = integrator_state or {}, self._step_start_time - start
        self.log.append([geometry.energy / Hartree, *compute_log_values(), result.scf_steps, seconds])
        if self.step % self.job.outputs.trajectory_every == 0:
            self._trajectory.append_frame(self.build_frame())
        if self._is_first_step:
            self._scf_notes = [note for note in result.notes if note not in self.job.notes]
            for note in self._scf_notes:
                self.session.echo(f"Note: {note}")
            widths = (int(spec.partition(".")[0]) for spec in self._columns.values())
            self.session.echo(f"\n{'step':>6} " + " ".join(map(str.rjust, self._columns, widths)))
        self.session.echo(f"{self.step:6d} " + " ".join(map(format, self.log[-1], self._columns.values())))
        self._is_first_step = False
        if not self.session.has_checkpoint:
            self.session.save_checkpoint(calculation)
        self.session.poll_checkpoint(calculation)

    def build_frame(self) -> Atoms:
        """Return the atoms of the last step, with its results."""
        frame, last = self.atoms.copy(), self.geometries[-1]
        frame.constraints, frame.info = self.job.atoms.constraints, {"step": self.step}
        # If the frame is used as an input, these take precedence over the initial charges and moments.
        settings, result = self.job.settings, self._calculator.result
        system = (self._calculator.calculation or self.session.calculation).system
        if settings.charge or frame.has("initial_charges"):
            frame.info["charge"] = settings.charge
        if result and result.spins:
            frame.set_initial_magnetic_moments(None)  # they may be vectors
            frame.set_initial_magnetic_moments(np.round(result.spins, MOMENT_DECIMALS) + 0.0)
        if system.current_multiplicity and (settings.multiplicity or frame.has("initial_magmoms")):
            frame.info["multiplicity"] = system.current_multiplicity
        stress = last.stress if settings.stress else None
        frame.calc = SinglePointCalculator(frame, energy=last.energy, forces=last.forces, stress=stress)
        if self.job.task == "md":
            frame.info["time_fs"] = self.step * self.job.dynamics.timestep
        else:
            frame.set_array("momenta", None)
        return frame

    def finish_job(self, summary: dict[str, Any], is_finished: bool = True) -> Result:
        """Write the checkpoint and the results of the last geometry."""
        calculator, session = self._calculator, self.session
        if calculator.result is None:  # a restart with no remaining step
            calculator.calculate(self.atoms)
        assert calculator.calculation and calculator.result
        session.save_checkpoint(calculator.calculation, finished=is_finished)
        session.echo(report.describe_state(calculator.result))
        if is_finished or self.job.settings.allow_unconverged:
            log = {name: self.get_log_column(name).tolist() for name in self._columns}
            extra = {
                "converged": is_finished and calculator.result.converged,
                "notes": list(dict.fromkeys([*self.job.notes, *self._scf_notes])),
                "positions": self.atoms.positions.tolist(),
                "cell": self.atoms.cell.tolist(),
                self.job.task: {"steps": self.step, **summary, "log": log},
            }
            write_results(session.files, self.job.outputs, calculator.calculation, calculator.result, extra)
        return calculator.result


def _check_ghosts_are_fixed(job: Job) -> None:
    """The forces on a free ghost atom would pull its basis functions onto the real atoms."""
    forces = np.ones((len(job.atoms), 3))
    for constraint in job.atoms.constraints:
        constraint.adjust_forces(job.atoms, forces)
    for index in np.flatnonzero(find_ghost_atoms(job.atoms, job.settings) & forces.any(axis=1))[:1]:
        raise InputError(
            f"Atom {index + 1} (counted from 1) is a ghost, and is free to move in the task {job.task}. "
            "Fix the ghost atoms in the input, or use lsdft run."
        )


@contextlib.contextmanager
def open_runner(
    job: Job,
    ranks: Communicator,
    echo: Callable[[str], None],
    columns: dict[str, str],
    history_size: int = 1,
    final_paths: Sequence[Path] = (),
) -> Iterator[TrajectoryRunner]:
    """Open a session as `open_session` does, and its trajectory."""
    path = job.outputs.trajectory or Path(f"{job.name}.{job.task}.xyz")
    if path.suffix.lower() not in XYZ_SUFFIXES:
        raise InputError(f"The trajectory {path} is written as extended XYZ. Give it the extension .xyz.")
    _check_ghosts_are_fixed(job)
    with (
        open_session(job, ranks, echo, path, final_paths) as session,
        contextlib.closing(Trajectory(path, session.files, session.write_lock)) as trajectory,
    ):
        yield TrajectoryRunner(session, trajectory, columns, history_size)
