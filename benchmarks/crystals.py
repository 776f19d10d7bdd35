"""Times `lsdft run` on crystals with k-points, and compares it with CP2K and with published energies.

    python benchmarks/crystals.py [--device cpu|gpu] [PART ...]

Each run is a fresh process, timed from start to exit, after an untimed one that fills the compile cache.
The parts are published, defaults, errors, hybrids, hybrid-errors and hybrid-silicon; on the CPU, cp2k; and
on a GPU, hybrid-supercell.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
from pathlib import Path

from ase.build import bulk, graphene
from ase.units import Hartree
from multiply import print_row
from programs import get_cp2k_command, time_command

# GPU4PySCF's energies for primitive silicon on a mesh of 5, in Hartree, with the UZH sets and potentials.
PUBLISHED = {"pbe": ("TZVP-MOLOPT-PBE-GTH", -7.86893), "r2scan": ("TZVP-MOLOPT-SCAN-GTH", -7.87811)}
SILICON, MAGNESIA = bulk("Si", a=5.4673), bulk("MgO", "rocksalt", 4.2530)
HYBRID_BASIS = "TZVP-MOLOPT-HYB-GTH"
PAIRED_RUNS = 5

CP2K_INPUT = """\
&FORCE_EVAL
  &DFT
    BASIS_SET_FILE_NAME BASIS_MOLOPT
    POTENTIAL_FILE_NAME GTH_POTENTIALS
    &MGRID
      CUTOFF 200
    &END
    &KPOINTS
      SCHEME MONKHORST-PACK 4 4 4
      PARALLEL_GROUP_SIZE -1
    &END
    &SCF
      EPS_SCF 1e-4
      &MIXING
        METHOD BROYDEN_MIXING
        ALPHA 0.8
      &END
    &END
    &XC
      &XC_FUNCTIONAL PBE
      &END
    &END
  &END
  &SUBSYS
    &CELL
      ABC 5.43 5.43 5.43
    &END
    &TOPOLOGY
      COORD_FILE_FORMAT XYZ
      COORD_FILE_NAME input.xyz
    &END
    &KIND Si
      BASIS_SET DZVP-MOLOPT-SR-GTH
      POTENTIAL GTH-PBE
    &END
  &END
&END
"""


def make_crystals():
    """Return each structure with its options, and a converged mesh."""
    rattled = bulk("Si", cubic=True)
    rattled.rattle(0.05, seed=0)
    return {
        "Si": (bulk("Si"), {}, 16),
        "Si8, rattled": (rattled, {}, 8),
        "Si64": (bulk("Si", cubic=True).repeat(2), {}, 5),
        "MgO": (bulk("MgO", "rocksalt", 4.25), {}, 10),
        "GaAs": (bulk("GaAs", "zincblende", 5.75), {}, 20),
        "graphene": (graphene(vacuum=6), {}, 42),
        "Al, 1000 K": (bulk("Al"), {"temperature": 1000}, 32),
        "Fe, 1000 K": (bulk("Fe"), {"temperature": 1000}, 26),
    }


def run_lsdft(atoms, device, run_count=2, **options):
    """Return the seconds and the result of the last of `run_count` runs."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "lsdft", "run", "input.xyz", f"--device={device}", "--json=result.json"]
    with tempfile.TemporaryDirectory() as directory:
        atoms.write(Path(directory, "input.xyz"))
        for _ in range(run_count):
            seconds = time_command([*command, *flags], directory, {})[0]
        return seconds, json.loads(Path(directory, "result.json").read_text())


def run_published(device):
    print_row("Si, 5 x 5 x 5", "s", "steps", "energy", "minus published")
    for xc, (basis, expected) in PUBLISHED.items():
        seconds, result = run_lsdft(SILICON, device, xc=xc, basis=basis, kpoints=5)
        print_row(xc, seconds, result["scf_steps"], f"{result['energy']:.6f}", result["energy"] - expected)
        print_timings(result)


def print_timings(result):
    print(", ".join(f"{name} {value:.2f}" for name, value in result["timings"].items()), flush=True)


def print_hybrid(name, expected, seconds, result):
    """With PBE0, the published energies have Ewald's correction and its error, not a truncated operator."""
    energy = result["energy"]
    print_row(name, seconds, result["scf_steps"], f"{energy:.6f}", energy - expected, result["gap"] * Hartree)
    print_timings(result)


def run_hybrids(device):
    print_row("5 x 5 x 5", "s", "steps", "energy", "minus published", "gap, eV")
    for name, atoms, xc, expected in (
        ("Si", SILICON, "hse06", -7.88355),
        ("MgO", MAGNESIA, "pbe0", -79.53552),
    ):
        print_hybrid(
            f"{name}, {xc}", expected, *run_lsdft(atoms, device, xc=xc, basis=HYBRID_BASIS, kpoints=5)
        )


def run_hybrid_supercell(device):
    """The primitive cell on a mesh fills the compile cache, and gives the same energy per formula unit."""
    options = {"xc": "pbe0", "basis": HYBRID_BASIS}
    print_row("MgO, pbe0", "s", "steps", "energy", "minus published", "gap, eV")
    print_hybrid("4 x 4 x 4", -5090.29263 / 64, *run_lsdft(MAGNESIA, device, 1, **options, kpoints=4))
    print_hybrid("(MgO)64", -5090.29263, *run_lsdft(MAGNESIA.repeat(4), device, 1, **options, kpoints=1))


def run_hybrid_errors(device):
    print_row("crystal", "mesh", "finer mesh", "error, Ha/atom", "gap, eV", "s")
    for name, atoms in {"Si": SILICON, "MgO": MAGNESIA}.items():
        for xc in ("hse06", "pbe0"):
            seconds, default = run_lsdft(atoms, device, 1, xc=xc)
            finer = run_lsdft(atoms, device, 1, xc=xc, kpoints=(size := default["kpoints"][0] + 2))[1]
            error = (default["energy"] - finer["energy"]) / len(atoms)
            print_row(f"{name}, {xc}", size - 2, size, error, default["gap"] * Hartree, seconds)


def run_defaults(device):
    print_row("crystal", "mesh", "s", "of which for the mesh", "steps")
    for name, (atoms, options, _) in make_crystals().items():
        seconds, result = run_lsdft(atoms, device, **options)
        print_row(name, str(result["kpoints"]), seconds, result["timings"]["kpoints"], result["scf_steps"])


def run_errors(device):
    print_row("crystal", "mesh", "converged mesh", "error, Ha/atom")
    for name, (atoms, options, mesh) in make_crystals().items():
        default, converged = (run_lsdft(atoms, device, 1, **options, kpoints=x)[1] for x in ("auto", mesh))
        print_row(name, str(default["kpoints"]), mesh, (default["energy"] - converged["energy"]) / len(atoms))


def run_cp2k(device):
    """Si8 on CP2K's shifted mesh of 4. The symmetry reduction of CP2K 2026.1 crashes on this input."""
    atoms, rows = bulk("Si", cubic=True), {}
    for index in range(PAIRED_RUNS):
        options = {"cutoff": 200, "kpoints": 4, "kpoint_shift": "0.5 0.5 0.5"}
        seconds, result = run_lsdft(atoms, device, 1 if index else 2, **options)
        rows.setdefault("lsdft", []).append((seconds, result["energy"]))
        with tempfile.TemporaryDirectory() as directory:
            atoms.write(Path(directory, "input.xyz"))
            Path(directory, "input.inp").write_text(CP2K_INPUT)
            command = [*get_cp2k_command(), "-i", "input.inp"]
            seconds, _, log = time_command(command, directory, {"OMP_NUM_THREADS": "1"})
        energy = float(re.findall(r"(?m)ENERGY\| Total FORCE_EVAL.* (\S+)$", log)[-1])
        rows.setdefault("CP2K", []).append((seconds, energy))
    print_row("Si8, 4 x 4 x 4", "median s", "energy")
    for name, runs in rows.items():
        print_row(name, statistics.median(seconds for seconds, _ in runs), f"{runs[-1][1]:.7f}")


def run_hybrid_silicon(device):
    """Si8 with PBE0, at the Gamma point and on a mesh."""
    print_row("Si8, pbe0, mesh", "s", "steps", "energy")
    for size in (1, 4):
        options = {"xc": "pbe0", "basis": "DZVP-GTH", "kpoints": size}
        seconds, result = run_lsdft(bulk("Si", cubic=True), device, 2 if size == 1 else 1, **options)
        print_row(size, seconds, result["scf_steps"], f"{result['energy']:.6f}")
        print_timings(result)


PARTS = {"published": run_published, "defaults": run_defaults, "errors": run_errors, "cp2k": run_cp2k}
PARTS |= {"hybrids": run_hybrids, "hybrid-errors": run_hybrid_errors}
PARTS |= {"hybrid-silicon": run_hybrid_silicon, "hybrid-supercell": run_hybrid_supercell}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    for part in arguments.parts or ("published", "defaults"):
        PARTS[part](arguments.device)
