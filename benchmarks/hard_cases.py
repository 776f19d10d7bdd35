"""Runs the default SCF on hard cases, and compares its energy with PySCF's lowest stable solution.

    python benchmarks/hard_cases.py run [--device cpu|gpu] [--jobs N] [--basis-file FILE] [SELECTOR ...]
    python benchmarks/hard_cases.py reference [SELECTOR ...]
    python benchmarks/hard_cases.py export-basis FILE

A selector is a group, a case or a glob pattern such as '*-hf'. `run` needs neither PySCF nor, with the
file from `export-basis`, basis_set_exchange. Its exit status is 1 if a case fails. `reference` runs PySCF,
and updates the files in data/. The columns are, with energies in Hartree:

    steps         all SCF steps, those for other spin states included
    2S+1          lsdft's multiplicity, then PySCF's
    excess        lsdft's free energy minus that of PySCF's stable solution. A case fails above 1e-5.
    grid error    lsdft's energy for PySCF's density matrix, minus PySCF's. It is not part of the excess,
                  which thus compares two states on one grid. Hartree-Fock needs no such correction.
    default       PySCF's default solver at the right multiplicity: whether it converged, and its excess
    restarts      how far below its stable solution PySCF gets from other starts (Hartree-Fock only)
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
from ase.units import Hartree
from hard_case_list import CASES
from multiply import print_row

from lsdft import LSDFT, InputError, SCFError
from lsdft.calculation import Calculation
from lsdft.io.library import find_basis
from lsdft.state import ElectronicState

RECORDS_PATH = Path(__file__).parent / "data" / "hard_cases.json"
FACTORS_PATH = RECORDS_PATH.with_suffix(".npz")
MAX_EXCESS = 1e-5
# A larger difference between the two programs' energies for one density matrix is no grid error.
MAX_GRID_ERROR_PER_ATOM = 3e-4


@dataclass
class Outcome:
    """One run of lsdft. `error` is the message if it did not converge."""

    step_count: int = 0
    seconds: float = 0.0
    error: str | None = None
    energy: float | None = None
    multiplicity: float | None = None
    excess: float | None = None
    grid_error: float | None = None


def select_cases(selectors):
    def is_match(case, selector):
        return selector == case.group or fnmatchcase(case.name, selector)

    for selector in selectors:
        if not any(is_match(case, selector) for case in CASES):
            sys.exit(f"No case or group matches '{selector}'. See hard_case_list.py.")
    return [case for case in CASES if any(is_match(case, selector) for selector in selectors or ["*"])]


def evaluate_energy(calculator, atoms, factors):
    """lsdft's energy for the density matrices L L^T, with one of the `factors` L for each spin."""
    hamiltonian = calculator.calculation.hamiltonian
    if hamiltonian.discretization.spin_count == 1:
        settings = replace(calculator.calculation.settings, spin="unrestricted")
        hamiltonian = Calculation(atoms, settings).build_hamiltonian()
    discretization = hamiltonian.discretization
    matrices = [discretization.from_dense(discretization.device.asarray(f @ f.T)) for f in factors]
    return sum(hamiltonian.evaluate_energy(ElectronicState(discretization, matrices)).energies.values())


def run_case(case, options):
    outcome, start_time = Outcome(), time.perf_counter()

    def record_step(step):
        outcome.step_count += 1
        if options.verbose:
            print(f"{case.name} {step.number:4d} {step.energy:16.8f} {step.residual:9.1e}", file=sys.stderr)

    atoms, basis_file = case.atoms.copy(), options.basis_file if case.is_all_electron else None
    try:
        atoms.calc = LSDFT(
            **case.keywords, kpts=1, basis_file=basis_file, device=options.device, on_step=record_step
        )
        outcome.energy = atoms.get_potential_energy(force_consistent=True) / Hartree
        outcome.multiplicity = 1 + abs(atoms.get_magnetic_moment())
    except (InputError, SCFError) as error:
        outcome.error = str(error)
    outcome.seconds = time.perf_counter() - start_time
    record = json.loads(RECORDS_PATH.read_text()).get(case.name)
    if record and not outcome.error:
        expected = record["energy"]
        if case.keywords["xc"] != "hf":
            with np.load(FACTORS_PATH) as factors:
                expected = evaluate_energy(atoms.calc, atoms, factors[case.name]) + record["entropy_term"]
            outcome.grid_error = expected - record["energy"]
        outcome.excess = outcome.energy - expected
    return outcome


def classify_outcome(case, outcome):
    if outcome.error:
        return "NOT CONVERGED"
    if outcome.excess is None:
        return "converged"
    if abs(outcome.grid_error or 0) > MAX_GRID_ERROR_PER_ATOM * len(case.atoms):
        return "GRID ERROR"
    return "HIGHER" if outcome.excess > MAX_EXCESS else "lower" if outcome.excess < -MAX_EXCESS else "equal"


def format_number(value, specification="+.1e"):
    return "" if value is None else format(value, specification)


def print_outcome(case, outcome, record):
    multiplicity, pyscf_cells = format_number(outcome.multiplicity, ".3g"), ["PySCF not run", ""]
    if record:
        multiplicity += f" / {record['multiplicity']:.3g}"
        status = "converged" if record["default_converged"] else "not converged"
        gain = record.get("restart_gain", 0)
        pyscf_cells = [f"{status}, {record['default_excess']:+.1e}", f"{-gain:.1e}" * (gain > MAX_EXCESS)]
    cells = [case.name, classify_outcome(case, outcome), outcome.step_count, f"{outcome.seconds:.1f}"]
    cells += [multiplicity, format_number(outcome.energy, ".6f"), format_number(outcome.excess)]
    print_row(*cells, format_number(outcome.grid_error), *pyscf_cells)
    sys.stdout.flush()


def run_cases(options):
    cases, records = select_cases(options.selectors), json.loads(RECORDS_PATH.read_text())
    headings = "case", "lsdft", "steps", "s", "2S+1", "energy", "excess", "grid error", "default", "restarts"
    print_row(*headings)
    print_row(*["---"] * len(headings))
    # The workers read this when they start. They are spawned, because a CUDA context does not survive a fork.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // options.jobs)))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        cases_by_future = {pool.submit(run_case, case, options): case for case in cases}
        for future in as_completed(cases_by_future):
            case = cases_by_future[future]
            print_outcome(case, future.result(), records.get(case.name))
    return print_summary(cases, [future.result() for future in cases_by_future], records)


def print_summary(cases, outcomes, records):
    """Return whether a case failed."""
    statuses = list(map(classify_outcome, cases, outcomes))
    converged = [outcome for outcome in outcomes if not outcome.error]
    references = [records[case.name] for case in cases if case.name in records]
    defaults = [record for record in references if record["default_converged"]]
    print(
        f"\nlsdft converges in {len(converged)} of {len(cases)} cases, with a median of "
        f"{np.median([outcome.step_count for outcome in outcomes]):.0f} steps. Of the {len(references)} that "
        f"PySCF solves, it matches {statuses.count('equal')} within {MAX_EXCESS:g} Hartree, and is lower in "
        f"{statuses.count('lower')}.\nPySCF's default converges in {len(defaults)} of {len(references)}, and "
        f"matches in {sum(record['default_excess'] <= MAX_EXCESS for record in defaults)}."
    )
    for case, outcome, status in zip(cases, outcomes, statuses, strict=True):
        if status.isupper():
            print(f"{case.name}: {status}: {outcome.error or format_number(outcome.excess)}")
    return any(status.isupper() for status in statuses)


def update_references(options):
    from hard_case_pyscf import compute_reference

    for case in select_cases(options.selectors):
        start_time = time.process_time()
        record, factor = compute_reference(case)
        print(f"{case.name}, {time.process_time() - start_time:.0f} s: {record}", flush=True)
        records = json.loads(RECORDS_PATH.read_text()) | {case.name: record}
        if case.keywords["xc"] != "hf":
            with np.load(FACTORS_PATH) as stored:
                factors = {**stored, case.name: factor}
            np.savez_compressed(FACTORS_PATH, **factors)
        lines = [f' "{c.name}": {json.dumps(records[c.name])}' for c in CASES if c.name in records]
        RECORDS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def export_basis_sets(options):
    """Write the all-electron basis sets of all cases in CP2K's format."""
    cases, lines = [case for case in CASES if case.is_all_electron], []
    for element, name in sorted({(e, case.keywords["basis"]) for case in cases for e in case.atoms.symbols}):
        exponent_sets = find_basis(element, name, None).exponent_sets
        lines += [f"{element} {name}", str(len(exponent_sets))]
        for group in exponent_sets:
            low, high = group.angular_momenta[0], group.angular_momenta[-1]
            counts = [group.angular_momenta.count(value) for value in range(low, high + 1)]
            rows = [[1, low, high, len(group.exponents), *counts]]
            rows += zip(group.exponents, *group.contractions, strict=True)
            lines += [" ".join(map(str, row)) for row in rows]
    options.path.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    run, reference, export = map(commands.add_parser, ("run", "reference", "export-basis"))
    for command, handler in ((run, run_cases), (reference, update_references), (export, export_basis_sets)):
        command.set_defaults(handler=handler)
    for command in (run, reference):
        command.add_argument("selectors", nargs="*")
    run.add_argument("--device", default="auto")
    run.add_argument("--jobs", type=int, default=1, help="the number of processes")
    run.add_argument("--basis-file", type=Path, help="the output of export-basis")
    run.add_argument("--verbose", action="store_true", help="print each step's energy and residual")
    export.add_argument("path", type=Path)
    arguments = parser.parse_args()
    sys.exit(int(bool(arguments.handler(arguments))))
