"""Times `lsdft run` on liquid water and on other systems, and compares it with CP2K.

    python benchmarks/scf.py [--device cpu|gpu] [--structure FILE] [PART ...]

Each run is a fresh process, timed from start to exit, after an untimed one that fills the compile cache.
CP2K runs if cp2k.psmp is on the path, or if $CP2K_COMMAND starts it. Parts: small, two_steps, converged,
untuned and crossover on the CPU; scaling, accuracy and crossover on the GPU.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ase.io
import numpy as np
from multiply import print_row
from programs import run_cp2k, run_lsdft
from structures import UNTUNED, make_skewed_water, make_titania_in_water

from blocksparse.backend import get_device

WATER = Path(__file__).parents[1] / "examples" / "water32.xyz"
GRID_AGREEMENT = 1e-5  # Hartree per atom between two codes whose grids have the same cutoff
HEADINGS = "case", "atoms", "steps", "s", "GB", "CP2K: steps", "s", "GB", "speed-up", "difference, Ha/atom"


def compare_programs(name, atoms, steps=None, molecular=True, with_cp2k=True, **options):
    """Print one row, and check that converged energies agree."""
    limit = {"steps": steps} if steps else {}
    lsdft_run = run_lsdft(atoms, "cpu", **limit, **options)
    cp2k_run = run_cp2k(atoms, molecular=molecular, **limit) if with_cp2k else None
    assert steps or lsdft_run.converged, f"{name} did not converge"
    cells = [name, len(atoms), lsdft_run.steps, lsdft_run.seconds, lsdft_run.memory]
    if cp2k_run is None:
        print_row(*cells, "", "", "", "", "")
        return lsdft_run, cp2k_run
    difference = abs(lsdft_run.energy - cp2k_run.energy) / len(atoms)
    agreement = "" if steps else difference if cp2k_run.converged else "CP2K did not converge"
    print_row(
        *cells,
        cp2k_run.steps,
        cp2k_run.seconds,
        cp2k_run.memory,
        cp2k_run.seconds / lsdft_run.seconds,
        agreement,
    )
    if not steps and cp2k_run.converged and difference > GRID_AGREEMENT:
        print(f"The energies differ: {lsdft_run.energy:.6f} Ha, and {cp2k_run.energy:.6f} Ha from CP2K")
    return lsdft_run, cp2k_run


def print_phases(run):
    print(", ".join(f"{name} {seconds:.2f}" for name, seconds in run.details["timings"].items()))


def run_small(water, arguments):
    print_row(*HEADINGS)
    for solver in ("sp2", "sign"):
        pairs = [compare_programs(solver, water, solver=solver) for _ in range(arguments.pairs)]
        lsdft_run, cp2k_run = pairs[-1]
        if cp2k_run:
            medians = np.median([(x.seconds, y.seconds, y.seconds / x.seconds) for x, y in pairs], axis=0)
            print_row(f"{solver}, median", len(water), "", medians[0], "", "", medians[1], "", medians[2], "")
    for name in ("collocate", "integrate") if cp2k_run else ():
        seconds, cp2k_seconds = getattr(lsdft_run, name), getattr(cp2k_run, name)
        print_row(
            f"{name} once", len(water), "", seconds, "", "", cp2k_seconds, "", cp2k_seconds / seconds, ""
        )
    print_phases(lsdft_run)


def run_two_steps(water, arguments):
    print_row(*HEADINGS)
    print_phases(compare_programs("two steps", water.repeat(2), steps=2)[0])


def run_converged(water, arguments):
    print_row(*HEADINGS)
    print_phases(compare_programs("converged, default solver", water.repeat(2), solver="auto")[0])


def run_untuned(water, arguments):
    print_row(*HEADINGS)
    for make in UNTUNED:
        name, atoms = make.__name__.removeprefix("make_").replace("_", " "), make(water)
        if make is make_titania_in_water:  # CP2K's LS_SCF does not converge it
            compare_programs(name, atoms, with_cp2k=False)
            compare_programs(f"{name}, two steps", atoms, steps=2, molecular=False)
        else:
            compare_programs(name, atoms, molecular=make is make_skewed_water)


def run_crossover(water, arguments):
    """Seconds that each solver takes in a converged run."""
    print_row("functions", "diag", "sign")
    for repeat in (
        [(2, 2, 2), (3, 2, 2), (3, 3, 2)] if arguments.device == "gpu" else [(2, 2, 1), (2, 2, 2), (3, 2, 2)]
    ):
        runs = [run_lsdft(water.repeat(repeat), arguments.device, solver=name) for name in ("diag", "sign")]
        timings = [run.details["timings"] for run in runs]
        print_row(736 * int(np.prod(repeat)), *(x["orthogonalise"] + x["density_matrix"] for x in timings))


def run_scaling(water, arguments):
    """Two steps by purification and by diagonalisation, with a plot."""
    print_row("atoms", "solver", "s", "GB", "ms per atom", "MB per atom")
    figure, panels = _make_figure(2)
    for solver, label, repeats in (
        ("sign", "sign iteration", (2, 3, 4, 6)),
        ("diag", "diagonalisation", (2, 3)),
    ):
        counts = [len(water) * repeat**3 for repeat in repeats]
        runs = [run_lsdft(water.repeat(repeat), arguments.device, 2, solver=solver) for repeat in repeats]
        for count, run in zip(counts, runs, strict=True):
            print_row(
                count, solver, run.seconds, run.memory, 1e3 * run.seconds / count, 1e3 * run.memory / count
            )
            print_phases(run)
        panels[0].plot(counts, [run.seconds for run in runs], "o-", label=label)
        panels[1].plot(counts, [run.memory for run in runs], "o-")
    for panel, label in zip(panels, ("total time of two SCF steps / s", "peak memory / GB"), strict=True):
        panel.set(xlabel="atoms", ylabel=label, xlim=0, ylim=0)
    panels[0].legend()
    figure.savefig(arguments.plots / "scaling.png")


def run_accuracy(water, arguments):
    """The converged energy of 27 cells against diagonalisation, by filter, with a plot. Nothing is timed."""
    atoms, filters = water.repeat(3), [1e-5, 3e-6, 1e-6]
    options = [{"solver": "diag"}, *({"eps_filter": eps} for eps in filters)]
    with ThreadPoolExecutor(arguments.parallel_runs) as pool:
        exact, *runs = pool.map(lambda x: run_lsdft(atoms, arguments.device, eps_scf=1e-8, **x), options)
    print_row("eps", "steps", "Ha per cell", "error, Ha per atom")
    print_row("diag", exact.steps, f"{exact.energy / 27:.7f}", "")
    errors = [abs(run.energy - exact.energy) / len(atoms) for run in runs]
    for eps, run, error in zip(filters, runs, errors, strict=True):
        print_row(eps, run.steps, f"{run.energy / 27:.7f}", error)
    assert all(run.converged for run in (exact, *runs))
    assert arguments.reference is None or abs(exact.energy / 27 - arguments.reference) < 3e-4
    figure, (panel,) = _make_figure(1)
    panel.loglog(filters, errors, "o-")
    panel.set(xlabel="--eps-filter", ylabel="energy error / Ha per atom")
    figure.savefig(arguments.plots / "accuracy.png")


def _make_figure(count):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.2 * count, 3.2), dpi=110, layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]


if __name__ == "__main__":
    defaults = {
        "cpu": (run_small, run_two_steps, run_converged, run_untuned, run_crossover),
        "gpu": (run_scaling, run_accuracy, run_crossover),
    }
    parts = {part.__name__.removeprefix("run_"): part for group in defaults.values() for part in group}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="default: all parts for the device")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--structure", default=WATER, help="32 waters, each as O, H, H")
    parser.add_argument("--reference", type=float, help="the converged energy per cell of 3 x 3 x 3 cells")
    parser.add_argument("--plots", type=Path, default=Path(), help="the directory for plots")
    parser.add_argument("--pairs", type=int, default=3, help="of runs of both programs, in the part small")
    parser.add_argument("--parallel-runs", type=int, default=1, help="untimed runs to start together")
    arguments = parser.parse_args()
    arguments.device = get_device(arguments.device).name
    water = ase.io.read(arguments.structure)
    print(
        f"The first run, including compilation, took {run_lsdft(water, arguments.device, 1).seconds:.1f} s.\n"
    )
    for part in [parts[name] for name in arguments.parts] or defaults[arguments.device]:
        part(water, arguments)
        print(flush=True)
