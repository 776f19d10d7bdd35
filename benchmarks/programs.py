"""Runs lsdft and CP2K as whole processes, with the settings of CP2K's H2O-dft-ls benchmark."""

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from blocksparse.backend import get_thread_count
from lsdft.settings.options import Settings
from lsdft.system.kinds import Kind

BASIS = "DZVP-MOLOPT-SR-GTH"
EPS_SCF = 2.5e-6  # Hartree per atom; CP2K's EPS_SCF is per electron
MAX_STEPS = 60

CP2K_INPUT = """\
&GLOBAL
  PROJECT benchmark
  RUN_TYPE ENERGY
  &TIMINGS
    THRESHOLD 0.001
  &END
&END
&FORCE_EVAL
  &DFT
    BASIS_SET_FILE_NAME BASIS_MOLOPT
    POTENTIAL_FILE_NAME GTH_POTENTIALS
    &QS
      LS_SCF T
    &END
    &MGRID
      CUTOFF 300
    &END
    &LS_SCF
      PURIFICATION_METHOD TRS4
      EPS_FILTER 1e-6
      EPS_SCF {eps_scf}
      MAX_SCF {steps}
      S_PRECONDITIONER {blocks}
      MATRIX_CLUSTER_TYPE {blocks}
    &END
    &XC
      &XC_FUNCTIONAL PADE
      &END
    &END
  &END
  &SUBSYS
    &CELL
{cell}
    &END
    &COORD
{coordinates}
    &END
{kinds}
  &END
&END
"""


@dataclass
class Run:
    seconds: float
    memory: float  # GB; on the CPU, of all processes together
    energy: float
    steps: int
    converged: bool
    collocate: float  # seconds for one Kohn-Sham build
    integrate: float
    details: dict


def time_command(command, directory, environment, stream_log=False):
    """Return the wall time, the peak resident memory in GB and the output, which `stream_log` prints live."""
    log, peak = Path(directory) / "log", 0
    with log.open("w") as output, log.open(errors="replace") as reader:

        def print_new_output():
            if stream_log:
                print(reader.read(), end="", flush=True)

        start = time.perf_counter()
        process = psutil.Popen(
            command, cwd=directory, stdout=output, stderr=output, env=os.environ | environment
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(x.memory_info().rss for x in [process, *process.children(True)]))
                process.wait(0.25)
            print_new_output()
        seconds = time.perf_counter() - start
        print_new_output()
    if process.wait():
        details = "" if stream_log else f":\n{log.read_text()[-2000:]}"
        raise RuntimeError(f"{shlex.join(command)} failed with exit status {process.returncode}{details}")
    return seconds, peak / 1e9, log.read_text()


def get_launcher(ranks):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return [shutil.which("mpiexec", path=path), "-n", str(ranks)]


def run_lsdft(atoms, device, steps=MAX_STEPS, ranks=1, threads=None, stream_log=False, **options):
    options = {"solver": "sign", "eps_filter": 1e-6, "eps_scf": EPS_SCF, **options}
    options |= {"xc": "lda", "basis": BASIS, "cutoff": 300, "max_scf": steps, "device": device, "kpoints": 1}
    command = [*(get_launcher(ranks) if ranks > 1 else []), sys.executable, "-m", "lsdft", "run", "input.xyz"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command += ["--allow-unconverged", "--json", "result.json"]
    environment = {"PYTHONUNBUFFERED": "1"} | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with tempfile.TemporaryDirectory() as directory:
        atoms.write(Path(directory) / "input.xyz")
        seconds, memory, _ = time_command(command, directory, environment, stream_log)
        result = json.loads((Path(directory) / "result.json").read_text())
    steps, timings = result["scf_steps"], result["timings"]
    memory = result["peak_memory"] / 1e9 if result["device"] == "gpu" else memory
    builds = timings["collocate"] / (steps + 1), timings["integrate"] / steps  # the guess is collocated too
    return Run(seconds, memory, result["energy"], steps, result["converged"], *builds, result)


def get_cp2k_command():
    """Return $CP2K_COMMAND, or cp2k.psmp with one rank per core, or None."""
    if "CP2K_COMMAND" in os.environ:
        return shlex.split(os.environ["CP2K_COMMAND"])
    program = shutil.which("cp2k.psmp")
    return program and ["mpirun", "-np", str(get_thread_count()), program]


def format_cp2k_input(atoms, steps=MAX_STEPS, molecular=True):
    """Return a CP2K input. `molecular` requires the atoms of each molecule to be consecutive."""
    symbols = atoms.get_chemical_symbols()
    valences = {name: Kind.load(name, Settings(xc="lda")).pseudopotential.valence for name in set(symbols)}
    return CP2K_INPUT.format(
        eps_scf=EPS_SCF * len(atoms) / sum(valences[name] for name in symbols),
        steps=steps,
        blocks="MOLECULAR" if molecular else "ATOMIC",
        cell="\n".join(f"{name} {x} {y} {z}" for name, (x, y, z) in zip("ABC", atoms.cell, strict=True)),
        coordinates="\n".join(f"{atom.symbol} {atom.x} {atom.y} {atom.z}" for atom in atoms),
        kinds="\n".join(
            f"&KIND {name}\nBASIS_SET {BASIS}\nPOTENTIAL GTH-PADE-q{valence}\n&END"
            for name, valence in valences.items()
        ),
    )


def run_cp2k(atoms, steps=MAX_STEPS, molecular=True):
    """Run CP2K, or return None if it is not installed."""
    if not get_cp2k_command():
        return None
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "input.inp").write_text(format_cp2k_input(atoms, steps, molecular))
        seconds, memory, log = time_command(
            [*get_cp2k_command(), "-i", "input.inp"], directory, {"OMP_NUM_THREADS": "1"}
        )

    def get_seconds_per_call(routine):
        calls, *_, slowest = re.search(rf"^ {routine} (.*)$", log, re.MULTILINE)[1].split()
        return float(slowest) / int(calls)

    # LS_SCF ends without an error when it has not converged, so the steps are counted.
    step_count = len(re.findall(r"^ SCF +\d+ ", log, re.MULTILINE))
    energy = float(
        re.findall(r"ENERGY\| Total FORCE_EVAL.* (\S+)$", log, re.MULTILINE)[-1].replace("*", "") or "nan"
    )
    builds = get_seconds_per_call("calculate_rho_elec"), get_seconds_per_call("integrate_v_rspace")
    return Run(seconds, memory, energy, step_count, step_count < steps, *builds, {})
