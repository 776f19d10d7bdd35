"""Drift of the energy, and time per step, of `lsdft md` at constant energy.

    python benchmarks/dynamics.py --device gpu

That is 32 waters for 0.5 ps, at the command's defaults. Other options are passed on to `lsdft md`.
With `--keep DIRECTORY`, each step's energy and time go to DIRECTORY/dynamics.log immediately, and
`--keep DIRECTORY --no-run` reports on a run that is in progress or was interrupted.
"""

import json
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path
from typing import Annotated

import ase.io
import numpy as np
import typer
from ase import Atoms, units

WATER = Path(__file__).parents[1] / "examples" / "water32.xyz"
WARM_UP_STEPS = 10  # steps that compile kernels, or have too short a history for extrapolation


def compute_verlet_offsets(frames: list[Atoms], timestep: float) -> np.ndarray:
    """What velocity Verlet conserves, minus the energy, to second order, in Hartree.

    The end frames are left out. It changes as energy flows between fast and slow modes,
    however exact the forces are.
    """
    dt, masses = timestep * units.fs, frames[0].get_masses()[:, None]
    forces = np.array([frame.get_forces() for frame in frames])
    forces -= masses * forces.sum(axis=1, keepdims=True) / masses.sum()  # the centre of mass is fixed
    velocities = np.array([frame.get_velocities() for frame in frames])[1:-1]
    curvature = -(velocities * (forces[2:] - forces[:-2])).sum(axis=(1, 2)) / (2 * dt)
    return dt**2 * (curvature / 12 - (forces[1:-1] ** 2 / masses).sum(axis=(1, 2)) / 24) / units.Hartree


def describe_drift(picoseconds: np.ndarray, energies: np.ndarray) -> str:
    line = np.polyfit(picoseconds, energies - energies[0], 1)
    scatter = np.std(energies - energies[0] - np.polyval(line, picoseconds))
    return f"{line[0]:.1e} Ha per atom per ps, with a scatter of {scatter:.1e} Ha per atom"


def read_log(path: Path) -> dict[str, np.ndarray]:
    """The complete rows of the printed table."""
    lines = [line.split() for line in path.read_text().split("\n")[:-1]]
    start = next(number for number, tokens in enumerate(lines) if "conserved/Ha" in tokens)
    rows = [
        tokens for tokens in lines[start + 1 :] if len(tokens) == len(lines[start]) and tokens[0].isdigit()
    ]
    rows = [tokens for number, tokens in enumerate(rows) if int(tokens[0]) == number]
    return dict(zip(lines[start], np.array(rows, float).T, strict=True))


def print_report(name: Path) -> None:
    log = read_log(Path(f"{name}.log"))
    # A frame is written before its row, and one that has no row may be truncated.
    frames = list(islice(ase.io.iread(f"{name}.md.xyz", ":"), len(log["step"])))
    atom_count = len(frames[0])
    picoseconds, energies = log["t/fs"] / 1000, log["conserved/Ha"] / atom_count
    shadow = energies[1:-1] + compute_verlet_offsets(frames, log["t/fs"][1]) / atom_count
    seconds, scf_steps = log["time/s"][WARM_UP_STEPS:], log["SCF"][WARM_UP_STEPS:].mean()
    deciles = " ".join(f"{part.mean():.3f}" for part in np.array_split(seconds, 10))
    print(
        f"{atom_count} atoms, {len(frames) - 1} steps, {picoseconds[-1]:g} ps at {log['T/K'].mean():.0f} K\n"
        f"drift of the energy          {describe_drift(picoseconds, energies)}\n"
        f"drift of Verlet's invariant  {describe_drift(picoseconds[1:-1], shadow)}\n"
        f"per step                     {seconds.mean():.3f} s, {scf_steps:.2f} SCF steps\n"
        f"per step, by decile          {deciles}"
    )
    if (path := Path(f"{name}.json")).exists():
        result = json.loads(path.read_text())
        phases = ", ".join(f"{name} {seconds:.3f}" for name, seconds in result["timings"].items())
        print(f"the last step, in seconds    {phases}")
        print("{xc}, {basis}, {cutoff:g} Ry, {solver} on the {device}".format(**result))


def main(
    context: typer.Context,
    structure: Annotated[Path, typer.Option(exists=True)] = WATER,
    steps: Annotated[int, typer.Option(min=2 * WARM_UP_STEPS)] = 1000,
    timestep: float = 0.5,
    keep: Annotated[Path | None, typer.Option(help="Leave the run's files in this directory.")] = None,
    run: Annotated[bool, typer.Option(help="Without it, report on the files in --keep.")] = True,
) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        name = (keep or Path(temporary_directory)) / "dynamics"
        if run:
            name.parent.mkdir(parents=True, exist_ok=True)
            Path(f"{name}.json").unlink(missing_ok=True)
            command = [sys.executable, "-u", "-m", "lsdft", "md", structure, "--steps", steps]
            command += ["--timestep", timestep, "--name", name, "--json", f"{name}.json", "--overwrite"]
            with Path(f"{name}.log").open("w") as output:
                if subprocess.run([*map(str, command), *context.args], stdout=output, check=False).returncode:
                    raise typer.Exit(1)
        print_report(name)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(main)
    app()
