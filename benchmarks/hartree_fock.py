"""Times Hartree-Fock and hybrids on molecules, and compares them with PySCF.

    python benchmarks/hartree_fock.py [--device cpu|gpu] [--structure FILE] [--basis-file FILE] PART ...

Parts: clusters, peptide and scaling on the GPU; fock, against PySCF, on the CPU; cold on either. Clusters are
cut from the periodic water in --structure. An untimed run of a small molecule compiles the kernels first.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ase.io
import numpy as np
from multiply import print_row
from structures import make_alanine_helix, make_water_cluster

from lsdft.calculation import Calculation
from lsdft.integrals.two_electron.coulomb_engine import CoulombEngine
from lsdft.integrals.two_electron.pairs import ShellPairs
from lsdft.settings.options import Settings
from lsdft.terms.coulomb import Coulomb
from lsdft.terms.exchange import Exchange

WATER = Path(__file__).parents[1] / "examples" / "water32.xyz"
# Molecules, basis, and the seconds of GPU4PySCF 1.9 on an H100.
CLUSTERS = [
    (56, "6-31G", 3.2),
    (56, "6-31G*", 5.1),
    (150, "6-31G", 16.3),
    (150, "6-31G*", 22.7),
]
CONVERGED = 1e-8  # Hartree, for the total energy
SCF_HEADINGS = "system", "method", "functions", "steps", "energy, Ha", "set-up, s", "SCF, s", "J", "K"


def print_heading(*names):
    print_row(*names)
    print_row(*["---"] * len(names))


def make_calculation(atoms, basis, options, **overrides):
    keywords = {"xc": "hf", "eps_scf": CONVERGED / len(atoms), "device": options.device, **overrides}
    return Calculation(atoms, Settings(basis=basis, basis_file=options.basis_file, **keywords))


def time_scf(name, atoms, basis, options, **overrides):
    """The SCF is timed from the guess on, and the set-up is everything before it."""
    calculation = make_calculation(atoms, basis, options, **overrides)
    result = calculation.run()
    timings, scf = result.timings, sum(step.seconds for step in result.steps)
    setup = timings["total"] - scf - timings.get("forces", 0) - timings["analysis"]
    seconds = [setup, scf, timings["coulomb"], timings["exchange"]]
    cells = [
        name,
        f"{result.xc}/{basis}",
        calculation.system.block_sizes.sum(),
        result.scf_steps,
        f"{result.energy:.7f}",
    ]
    return [*cells, *(f"{value:.2f}" for value in seconds)], calculation


def run_clusters(water, options):
    print_heading(*SCF_HEADINGS, "GPU4PySCF, s")
    for count, basis, gpu4pyscf_seconds in CLUSTERS:
        make_calculation(make_water_cluster(water, 8), basis, options).run()
        print_row(
            *time_scf(f"{count} waters", make_water_cluster(water, count), basis, options)[0],
            gpu4pyscf_seconds,
        )


def run_peptide(water, options):
    print_heading(*SCF_HEADINGS, "XC", "forces, s")
    for xc, basis, forces in (("b3lyp", "6-31G*", True), ("hf", "def2-TZVP", False)):
        keywords = {"xc": xc, "forces": forces, "eps_scf": Settings.eps_scf}
        make_calculation(make_alanine_helix(1), basis, options, **keywords).run()
        cells, calculation = time_scf("Ala17, 173 atoms", make_alanine_helix(17), basis, options, **keywords)
        timings = calculation.timings.seconds
        print_row(*cells, *(f"{timings[name]:.2f}" if name in timings else "" for name in ("xc", "forces")))


def time_full_builds(calculation):
    """The seconds of a Coulomb and of an exchange matrix built non-incrementally, and their sum."""
    device, state = calculation.device, calculation.state
    pairs, matrices, seconds, state.loose_screening = ShellPairs(device, calculation.system), [], [], False
    del calculation._candidate
    mixing = calculation.functional.exchange_mixing
    for term in (
        Coulomb(CoulombEngine(pairs, state.discretization.pattern, state.discretization.is_dense)),
        Exchange(state.discretization, mixing, None, pairs),
    ):
        device.synchronize()
        start = time.perf_counter()
        matrices += term.evaluate_energy(state).matrices[:1]
        device.synchronize()
        seconds.append(time.perf_counter() - start)
    return seconds, matrices[0] + matrices[1]


def run_steps(atoms, basis, options, steps=1):
    calculation = make_calculation(
        atoms, basis, options, max_scf=steps, allow_unconverged=True, solver="diag"
    )
    calculation.run()
    return calculation


def run_scaling(water, options):
    """The cell's dipole must be small, or the field in a large cluster closes the gap."""
    keywords = {"solver": "sign", "eps_scf": Settings.eps_scf}
    time_full_builds(time_scf("", make_water_cluster(water, 8), "6-31G", options, **keywords)[1])
    print_heading(*SCF_HEADINGS, "full J, s", "full K, s")
    seconds = []
    for count in (400, 1600):
        cells, calculation = time_scf(
            f"{count} waters", make_water_cluster(water, count), "6-31G", options, **keywords
        )
        step_seconds = calculation.timings.seconds["exchange"] / len(calculation.steps)
        (coulomb, exchange), _ = time_full_builds(calculation)
        print_row(*cells, f"{coulomb:.3f}", f"{exchange:.3f}")
        seconds.append((exchange, step_seconds))
        del calculation
    full_exponent, step_exponent = np.log(np.divide(seconds[1], seconds[0])) / np.log(4)
    print(f"\nExchange is N^{full_exponent:.2f} in a full build, and N^{step_exponent:.2f} in an SCF step.")


def make_pyscf_method(system):
    """PySCF's direct SCF, with the same exponents and coefficients."""
    from pyscf import gto, scf
    from pyscf_system import convert_system

    arguments, order = convert_system(system)
    return scf.RHF(gto.M(**arguments, max_memory=0)), order


def run_fock(water, options):
    """PySCF runs at its own threshold, 1e-13, and at 1e-8, where its matrix has about lsdft's error."""
    print_heading("system", "basis", "functions", "s", "error", "PySCF, s", "at 1e-8, s", "error", "speed-up")
    cases = [
        ("16 waters", make_water_cluster(water, 16), "6-31G*"),
        ("4 waters", make_water_cluster(water, 4), "cc-pVTZ"),
    ]
    for name, atoms, basis in [*cases, ("Ala3", make_alanine_helix(3), "def2-SVP")]:
        time_full_builds(run_steps(make_water_cluster(water, 2), basis, options))
        calculation = run_steps(atoms, basis, options, 2)
        method, order = make_pyscf_method(calculation.system)
        density = calculation.state.density_matrices[0].to_dense()[np.ix_(order, order)]
        (seconds, actual), pyscf_runs = time_full_builds(calculation), []
        for method.direct_scf_tol in (1e-13, 1e-8):
            start = time.perf_counter()
            pyscf_runs.append((method.reset().get_veff(dm=density), time.perf_counter() - start))
        errors = [
            f"{abs(matrix - pyscf_runs[0][0]).max():.0e}"
            for matrix in (actual.to_dense()[np.ix_(order, order)], pyscf_runs[1][0])
        ]
        times = [f"{value:.2f}" for value in (sum(seconds), pyscf_runs[0][1], pyscf_runs[1][1])]
        print_row(
            name,
            basis,
            len(order),
            times[0],
            errors[0],
            *times[1:],
            errors[1],
            f"{pyscf_runs[1][1] / sum(seconds):.1f}",
        )


def run_cold(water, options):
    with tempfile.TemporaryDirectory() as directory:
        make_water_cluster(water, 2).write(f"{directory}/dimer.xyz")
        command = [sys.executable, "-m", "lsdft", "run", "dimer.xyz", "--xc", "hf", "--basis", "6-31G*"]
        command += ["--device", options.device]
        command += ["--basis-file", str(options.basis_file.resolve())] if options.basis_file else []
        environment = {**os.environ, "NUMBA_CACHE_DIR": directory, "CUPY_CACHE_DIR": directory}
        for name in ("first", "second"):
            start = time.perf_counter()
            subprocess.run(command, cwd=directory, env=environment, check=True, stdout=subprocess.DEVNULL)
            print(f"The {name} 6-31G* run of a water dimer took {time.perf_counter() - start:.1f} s.")


if __name__ == "__main__":
    parts = {
        part.__name__.removeprefix("run_"): part
        for part in (run_clusters, run_peptide, run_scaling, run_fock, run_cold)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--structure", type=Path, default=WATER)
    parser.add_argument("--basis-file", type=Path)
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](ase.io.read(arguments.structure), arguments)
        print()
