"""Times each feature through the command, the library and the ASE calculator, at two sizes.

    python benchmarks/interfaces.py [--device cpu|gpu] [--scale N] [--cold] [FEATURE ...]

Each figure is a fresh process, timed from start to exit, with the compile cache filled by an untimed run.
The larger system has ten times the atoms. The energies of the three interfaces must agree. `--scale`
multiplies both sizes, and `--cold` times the smaller system's command with an empty compile cache instead.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from ase import Atoms

INTERFACES = ("command", "library", "calculator")
SIZE_RATIO = 10
GRID = {"cutoff": 300.0}  # of the liquid, as in the water benchmark
STEPS = 1  # of a relaxation or of dynamics
ENERGY_TOLERANCE = 1e-7  # Hartree per atom


def make_liquid(copies):
    """Return two waters per copy at the liquid's density, with random displacements."""
    molecule = np.array([[0, 0, 0], [0.76, 0.59, 0], [-0.76, 0.59, 0]])
    rotations = np.linalg.qr(np.random.default_rng(0).normal(size=(2, 3, 3)))[0]
    sites = 3.91 * np.array([[0, 0, 0], [0.5, 0.5, 0.5]])
    atoms = Atoms(
        "OHH" * 2, (molecule @ rotations + sites[:, None]).reshape(-1, 3), cell=[3.91] * 3, pbc=True
    )
    return _repeat_and_rattle(atoms, copies)


def make_dissolved_oxygen(copies):
    """Return the liquid with one water replaced by O2."""
    atoms = make_liquid(copies)
    bond = np.outer([0.605, -0.605], [1, 0, 0])
    return atoms[3:] + Atoms("O2", atoms.positions[0] + bond)


def make_metal(copies):
    sites = 4.05 * np.array([[0, 0, 0], [0.5, 0.5, 0], [0.5, 0, 0.5], [0, 0.5, 0.5]])
    return _repeat_and_rattle(Atoms("Al4", sites, cell=[4.05] * 3, pbc=True), copies)


def _repeat_and_rattle(unit, copies):
    shapes = [(a, b, copies // (a * b)) for a, b in np.ndindex(30, 30) if a * b and copies % (a * b) == 0]
    atoms = unit.repeat(min(shapes, key=sum))
    atoms.rattle(0.02, seed=1)
    return atoms


def make_cluster(copies):
    """Return a cluster of one water per copy."""
    from ase.io import read
    from structures import make_water_cluster

    return make_water_cluster(read(Path(__file__).parents[1] / "examples" / "water32.xyz"), copies)


@dataclass(frozen=True)
class Feature:
    """`options` are in the groups of a settings file. The calculator has no restart and writes no files."""

    structure: Callable[[int], Atoms] = make_liquid
    settings: dict = field(default_factory=GRID.copy)
    task: str = "run"
    options: dict = field(default_factory=dict)
    outputs: dict = field(default_factory=dict)
    input_file: str = "input.xyz"


FEATURES = {
    "energy": Feature(),
    "forces": Feature(settings=GRID | {"forces": True}),
    "stress": Feature(settings=GRID | {"forces": True, "stress": True}),
    "purification": Feature(settings=GRID | {"solver": "sign"}),
    "spin": Feature(make_dissolved_oxygen, GRID | {"multiplicity": 3, "xc": "lda"}),
    "smearing": Feature(make_metal, {"temperature": 3000.0}),
    "molecule": Feature(make_cluster, {}),
    "d3": Feature(settings=GRID | {"dispersion": "d3bj"}),
    "hartree-fock": Feature(make_cluster, {"xc": "hf", "basis": "6-31G*"}),
    "hybrid": Feature(make_cluster, {"xc": "b3lyp", "basis": "6-31G*"}),
    "relax": Feature(make_liquid, GRID | {"allow_unconverged": True}, "relax", {"steps": STEPS}),
    "md": Feature(make_liquid, GRID | {"eps_scf": 1e-10}, "md", {"steps": STEPS, "temperature": 0.0}),
    "restart": Feature(outputs={"restart": True, "checkpoint": Path("state.h5")}),
    "cube": Feature(outputs={"cube": Path("density.cube")}),
    "dos": Feature(outputs={"dos": Path("dos.dat")}),
    "cp2k": Feature(settings={}, input_file="input.inp"),
}


def build_command(feature, device):
    options = feature.settings | feature.options | feature.outputs | {"device": device, "json": "result.json"}
    flags = [f"--{name.replace('_', '-')}" + f"={x}" * (x is not True) for name, x in options.items()]
    return [sys.executable, "-m", "lsdft", feature.task, feature.input_file, "--overwrite", *flags]


def _read_feature_job(feature, device):
    from lsdft.io.inputs import read_job

    options = {
        "settings": feature.settings | {"device": device},
        "output": feature.outputs | {"overwrite": True},
    }
    options |= {feature.task: feature.options} if feature.options else {}
    return read_job(Path(feature.input_file), None, feature.task, options)


def run_library(feature, device):
    """Return the energy in Hartree."""
    from blocksparse.parallel import SERIAL
    from lsdft.calculation import Calculation

    job, discard_log = _read_feature_job(feature, device), lambda text: None
    if feature.task == "relax":
        from lsdft.workflows.relax import run_relaxation

        return run_relaxation(job, SERIAL, discard_log).column("energy/Ha")[-1]
    if feature.task == "md":
        from lsdft.workflows.md import run_dynamics

        return run_dynamics(job, SERIAL, discard_log).column("energy/Ha")[-1]
    if feature.outputs:
        from lsdft.workflows.single_point import run_single_point

        return run_single_point(job, SERIAL, discard_log).energy
    return Calculation(job.atoms, job.settings).run().energy


def run_calculator(feature, device):
    """Request one property after another, as a script would, without the keywords that announce them."""
    from ase import units

    from lsdft import LSDFT

    job = _read_feature_job(feature, device)
    atoms, keywords = job.atoms, asdict(job.settings) | {"kinds": job.settings.kinds}
    needs_forces, needs_stress = keywords.pop("forces"), keywords.pop("stress")
    atoms.calc = LSDFT(**keywords)
    if feature.task == "relax":
        from ase.optimize import LBFGS

        LBFGS(atoms, logfile=None).run(job.relaxation.fmax, STEPS)
    elif feature.task == "md":
        from ase.constraints import FixCom
        from ase.md.verlet import VelocityVerlet

        atoms.set_constraint(FixCom())
        VelocityVerlet(atoms, job.dynamics.timestep * units.fs).run(STEPS)
    energy = atoms.get_potential_energy(force_consistent=True)
    if needs_forces:
        atoms.get_forces()
    if needs_stress:
        atoms.get_stress()
    return energy / units.Hartree


def time_command(command, directory, environment=None):
    """Return the wall seconds, the CPU seconds, and the energy that the process wrote to result.json."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    environment = os.environ | (environment or {})
    subprocess.run(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL, check=True)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return wall, cpu, json.loads((directory / "result.json").read_text())["energy"]


def write_input(feature, atoms, directory):
    from programs import format_cp2k_input

    if feature.input_file.endswith(".inp"):
        (directory / feature.input_file).write_text(format_cp2k_input(atoms))
    else:
        atoms.write(directory / feature.input_file)


def measure_feature(name, copies, arguments, is_first):
    """Print one row: wall and CPU seconds through each interface."""
    feature, cells, energies = FEATURES[name], [], []
    atoms, command = feature.structure(copies), build_command(feature, arguments.device)
    script = [sys.executable, Path(__file__).resolve(), name, "--device", arguments.device, "--through"]
    with tempfile.TemporaryDirectory() as path:
        write_input(feature, atoms, directory := Path(path))
        if arguments.cold:
            caches = {f"{library}_CACHE_DIR": f"{path}/{library}" for library in ("NUMBA", "CUPY")}
            print(
                "| {} | {} | {:.1f} ({:.1f}) |".format(
                    name, len(atoms), *time_command(command, directory, caches)
                )
            )
            return
        if is_first or feature.outputs.get("restart"):
            time_command(command, directory)
        for interface in INTERFACES:
            if interface == "calculator" and feature.outputs:
                cells.append("")
                continue
            wall, cpu, energy = time_command(
                command if interface == "command" else [*script, interface], directory
            )
            cells.append(f"{wall:.1f} ({cpu:.1f})")
            energies.append(energy)
    print(f"| {name} | {len(atoms)} | {' | '.join(cells)} |", flush=True)
    assert np.ptp(energies) < ENERGY_TOLERANCE * len(atoms), f"the energies differ: {energies}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=", ".join(FEATURES))
    parser.add_argument("--device", default="cpu", choices=["cpu", "gpu"])
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--through", choices=INTERFACES[1:], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.features) - FEATURES.keys():
        parser.error(f"unknown features: {', '.join(unknown)}")
    if arguments.through:
        run = run_library if arguments.through == "library" else run_calculator
        energy = run(FEATURES[arguments.features[0]], arguments.device)
        Path("result.json").write_text(json.dumps({"energy": energy}))
        return
    columns = INTERFACES[:1] if arguments.cold else INTERFACES
    print(f"| Feature | Atoms | {' | '.join(f'{name.capitalize()}, s (CPU s)' for name in columns)} |")
    for name in arguments.features or FEATURES:
        measure_feature(name, arguments.scale, arguments, is_first=True)
        if not arguments.cold:
            measure_feature(name, SIZE_RATIO * arguments.scale, arguments, is_first=False)


if __name__ == "__main__":
    main()
