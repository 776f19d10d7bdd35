"""Times PBE0 with ADMM on liquid water, against CP2K and against the size, and measures ADMM's errors.

    python benchmarks/admm.py [--device cpu|gpu] [--structure FILE] [--basis BASIS] [PART ...]

Each timed run is a fresh process, timed from start to exit, after a small one that fills the compile cache.
The parts are cp2k, for which both programs read the same input; scaling; and errors.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

import ase.io
from ase.build import molecule
from ase.data import s22
from ase.units import Hartree, kcal, mol
from multiply import print_row
from programs import get_cp2k_command, time_command

from lsdft.calculation import Calculation
from lsdft.settings.options import ADMM_METHODS, Settings

# CP2K stores its integrals in memory, and its thresholds are as loose as the agreement allows.
CP2K_INPUT = """\
&GLOBAL
  RUN_TYPE ENERGY
&END
&FORCE_EVAL
  &DFT
    BASIS_SET_FILE_NAME BASIS_MOLOPT
    BASIS_SET_FILE_NAME BASIS_ADMM
    BASIS_SET_FILE_NAME BASIS_ADMM_UZH
    POTENTIAL_FILE_NAME GTH_POTENTIALS
    &AUXILIARY_DENSITY_MATRIX_METHOD
      ADMM_TYPE ADMM2
      EXCH_CORRECTION_FUNC PBEX
    &END
    &QS
      MIN_PAIR_LIST_RADIUS -1
    &END
    &MGRID
      CUTOFF {cutoff}
      REL_CUTOFF 60
    &END
    &SCF
      EPS_SCF 1e-5
      &OT
        MINIMIZER DIIS
        PRECONDITIONER FULL_ALL
      &END
    &END
    &XC
      &XC_FUNCTIONAL
        &PBE
          SCALE_X 0.75
        &END
      &END
      &HF
        FRACTION 0.25
        &INTERACTION_POTENTIAL
          POTENTIAL_TYPE TRUNCATED
          CUTOFF_RADIUS {radius}
        &END
        &SCREENING
          EPS_SCHWARZ 1e-6
        &END
        &MEMORY
          MAX_MEMORY 4000
        &END
      &END
    &END
  &END
  &SUBSYS
    &CELL
      ABC {lengths}
    &END
    &TOPOLOGY
      COORD_FILE_FORMAT XYZ
      COORD_FILE_NAME input.xyz
    &END
    &KIND O
      BASIS_SET DZVP-MOLOPT-SR-GTH
      BASIS_SET AUX_FIT {oxygen_basis}
      POTENTIAL GTH-PBE
    &END
    &KIND H
      BASIS_SET DZVP-MOLOPT-SR-GTH
      BASIS_SET AUX_FIT {hydrogen_basis}
      POTENTIAL GTH-PBE
    &END
  &END
&END
"""


def write_input(directory, atoms, arguments):
    """The radius is the largest that fits the unrepeated cell, to 0.1 Angstrom."""
    has_valence = arguments.basis.lower().startswith("admm-")
    text = CP2K_INPUT.format(
        cutoff=arguments.cutoff,
        radius=int(5 * arguments.water.cell.lengths().min() - 0.1) / 10,
        lengths=" ".join(map(str, atoms.cell.lengths())),
        oxygen_basis=arguments.basis + "-q6" * has_valence,
        hydrogen_basis=arguments.basis + "-q1" * has_valence,
    )
    atoms.write(Path(directory, "input.xyz"))
    Path(directory, "input.inp").write_text(text)


def run_lsdft(atoms, arguments, *flags):
    with tempfile.TemporaryDirectory() as directory:
        write_input(directory, atoms, arguments)
        command = [sys.executable, "-m", "lsdft", "run", "input.inp", f"--device={arguments.device}"]
        seconds = time_command([*command, "--eps-scf=1e-8", "--json=result.json", *flags], directory, {})[0]
        return seconds, json.loads(Path(directory, "result.json").read_text())


def format_timings(result):
    return ", ".join(f"{name} {value:.1f}" for name, value in result["timings"].items())


def run_cp2k(arguments):
    water = arguments.water
    run_lsdft(water[:3], arguments)
    seconds, result = run_lsdft(water, arguments)
    print_row(f"{len(water)} atoms", "s", "steps", "energy", "minus lsdft, Ha/atom")
    print_row("lsdft", seconds, result["scf_steps"], f"{result['energy']:.7f}")
    print(format_timings(result), flush=True)
    if command := get_cp2k_command():
        with tempfile.TemporaryDirectory() as directory:
            write_input(directory, water, arguments)
            seconds, _, log = time_command([*command, "-i", "input.inp"], directory, {"OMP_NUM_THREADS": "1"})
        energy = float(re.findall(r"(?m)ENERGY\| Total FORCE_EVAL.* (\S+)$", log)[-1])
        step_count = len(re.findall(r"(?m)^ +\d+ OT ", log))
        print_row("CP2K", seconds, step_count, f"{energy:.7f}", (energy - result["energy"]) / len(water))


def run_scaling(arguments):
    """The solver is sparse at all sizes."""
    run_lsdft(arguments.water[:3], arguments, "--solver=sign")
    print_row("atoms", "s", "ms per atom", "steps", "GB", "Ha per atom")
    for repeat in arguments.repeats:
        atoms = arguments.water.repeat(repeat)
        seconds, result = run_lsdft(atoms, arguments, "--solver=sign")
        per_atom = 1e3 * seconds / len(atoms), result["scf_steps"], result["peak_memory"] / 1e9
        print_row(len(atoms), seconds, *per_atom, f"{result['energy'] / len(atoms):.7f}")
        print(format_timings(result), flush=True)


def run_errors(arguments):
    """Isolated molecules, with PBE0 in the default basis set. The first row has values, the others errors."""
    dimer = s22.create_s22_system("Water_dimer")

    def compute_properties(**options):
        settings = Settings(xc="pbe0", device=arguments.device, **options)
        results = [Calculation(x, settings).run() for x in (dimer, dimer[:3], dimer[3:], molecule("H2O"))]
        binding = (results[0].energy - results[1].energy - results[2].energy) * Hartree / (kcal / mol)
        return results[3].energy, results[3].gap * Hartree, binding

    print_row("", "water, Ha", "its gap, eV", "dimer, kcal/mol")
    expected = compute_properties()
    print_row("off", *(f"{x:.4f}" for x in expected))
    variants = [(arguments.basis, method) for method in ADMM_METHODS]
    for basis, method in [*variants, ("cFIT3", "admm2"), ("admm-tzp", "admm2")]:
        actual = compute_properties(admm=basis, admm_method=method)
        print_row(f"{method}, {basis}", *(f"{a - b:+.4f}" for a, b in zip(actual, expected, strict=True)))


PARTS = {"cp2k": run_cp2k, "scaling": run_scaling, "errors": run_errors}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS))
    parser.add_argument("--device", default="cpu")
    default_structure = str(Path(__file__).parents[1] / "examples" / "water32.xyz")
    parser.add_argument("--structure", dest="water", type=ase.io.read, default=default_structure)
    parser.add_argument("--basis", default="admm-dzp", help="the auxiliary basis set")
    parser.add_argument("--cutoff", type=float, default=400)
    parser.add_argument(
        "--repeats", type=int, nargs="+", default=[2, 3, 4], help="along each axis, for scaling"
    )
    options = parser.parse_args()
    for part in options.parts or ("cp2k",):
        PARTS[part](options)
