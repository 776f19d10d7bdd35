"""Measures and plans work on several ranks. Start it without mpiexec.

python benchmarks/ranks.py [multiply] [bound] [scf] [diag] [memory] [traffic] [shared_gpu]
"""

import contextlib
import os
import subprocess
import sys
import time

import ase.io
import numpy as np
from multiply import measure_min_seconds, measure_peak_bytes, print_row, square
from programs import BASIS, EPS_SCF, get_launcher, run_lsdft
from scf import WATER
from scipy.spatial import KDTree

from blocksparse import Distribution
from blocksparse.backend import get_device
from blocksparse.multiply.panel_source import list_row_requests
from blocksparse.parallel import Communicator, get_communicator, launched_comm
from blocksparse.parallel.partition import choose_grid, partition_points
from blocksparse.workloads import make_lattice_matrix
from lsdft.calculation import Calculation
from lsdft.settings.options import Settings

VOLUME_PER_WATER = 9.8528**3 / 32  # cubic Angstrom
BLOCKS_PER_ROW = 1100  # of the fullest iterate at eps 1e-6
BLOCK_BYTES = 23 * 23 * 8


def run_product_worker(measure, n, size):
    """One rank's part. Prints the slowest rank's seconds, or the largest rank's bytes."""
    ranks, device = get_communicator(launched_comm()), get_device("cpu")
    comm = None if measure == "apart" else launched_comm()
    square(make_lattice_matrix(5, int(size), device=device, comm=comm), method="tiles")
    a = make_lattice_matrix(int(n), int(size), device=device, comm=comm)

    def run_product():
        square(a, method="tiles")
        ranks.sum(0)

    result = ranks.max(
        a.nbytes + measure_peak_bytes(device, run_product)
        if measure == "memory"
        else measure_min_seconds(device, run_product, 2)
    )
    if ranks.rank == 0:
        print(result)


def run_scf_worker(repeat, device="gpu"):
    """One rank's part of two SCF steps. Prints each phase that takes a while, as it ends."""
    atoms, comm = ase.io.read(WATER, parallel=False).repeat(int(repeat)), launched_comm()
    options = {"solver": "sign", "eps_scf": EPS_SCF, "max_scf": 2, "allow_unconverged": True}
    calculation = Calculation(
        atoms, Settings(xc="lda", basis=BASIS, cutoff=300, device=device, **options), comm
    )
    timings, is_root = calculation.timings, get_communicator(comm).rank == 0
    time_phase = timings.measure_phase

    @contextlib.contextmanager
    def phase(name):
        start = timings.get_elapsed_seconds()
        with time_phase(name):
            yield
        if is_root and timings.get_elapsed_seconds() > start + 0.1:
            print(f"  {name}: {start:.2f} to {timings.get_elapsed_seconds():.2f} s", flush=True)

    timings.measure_phase = phase
    result = calculation.run()
    if is_root:
        print(f"  {result.energy / len(atoms):.10f} Ha per atom, {result.peak_memory / 1e9:.1f} GB per rank")


def launch_product_workers(ranks, *arguments):
    command = [*get_launcher(ranks), sys.executable, __file__, "run_product_worker", *map(str, arguments)]
    return float(subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}))


def measure_multiply():
    one, two = (launch_product_workers(ranks, "time", 10, 23) for ranks in (1, 2))
    print_row(
        "multiply, b = 23, n = 10",
        "s on 1 and 2 ranks",
        one,
        two,
        f"{one / two / 2:.0%} efficient",
    )


def measure_contention():
    """Cores share caches and memory, so even processes that exchange nothing slow each other down."""
    one, two = (launch_product_workers(ranks, "apart", 6, 23) for ranks in (1, 2))
    print_row("multiply, b = 23, n = 6", "s alone and beside another", one, two, f"{one / two:.0%} efficient")


def measure_scf():
    atoms = ase.io.read(WATER).repeat(2)
    one, two = (run_lsdft(atoms, "cpu", 1, ranks, 1).details["steps"][0]["seconds"] for ranks in (1, 2))
    print_row("SCF step, 256 waters", "s on 1 and 2 ranks", one, two, f"{one / two / 2:.0%} efficient")


def measure_diagonalisation():
    atoms = ase.io.read(WATER).repeat((2, 1, 1))
    cases = {
        "closed shell, converged": {},
        "smeared, 2 steps": {"steps": 2, "temperature": 3000},
        "smeared triplet, 2 steps": {"steps": 2, "temperature": 3000, "multiplicity": 3},
    }
    for name, options in cases.items():
        runs = [run_lsdft(atoms, "cpu", ranks=ranks, threads=1, solver="diag", **options) for ranks in (1, 2)]
        one, two = (run.details["timings"]["density_matrix"] for run in runs)
        efficiency = f"{one / two / 2:.0%} efficient"
        difference = f"{abs(runs[0].energy - runs[1].energy) / len(atoms):.0e} Ha per atom apart"
        print_row(f"diag, 64 waters, {name}", "s on 1 and 2 ranks", one, two, efficiency, difference)


def measure_memory():
    one, eight = (launch_product_workers(ranks, "memory", 14, 13) / 1e9 for ranks in (1, 8))
    print_row("multiply, b = 13, n = 14", "peak GB on 1 and 8 ranks", one, eight, eight / one)


def measure_shared_gpu():
    """Time complete processes, after a small run that compiles the kernels."""

    def time_run(ranks, repeat):
        print(f"{32 * repeat**3} waters on {ranks} rank{'s' * (ranks > 1)}", flush=True)
        command = [
            *(get_launcher(ranks) if ranks > 1 else []),
            sys.executable,
            __file__,
            "run_scf_worker",
            str(repeat),
        ]
        start = time.perf_counter()
        subprocess.check_call(command)
        return time.perf_counter() - start

    _, one, four = (time_run(*run) for run in ((4, 2), (1, 4), (4, 4)))
    print_row("two steps, 2,048 waters", "s on 1 and 4 ranks", one, four, four / one)


def estimate_traffic():
    """Estimate the bytes requested in one product, for 1,000 molecules per rank at random positions."""
    print_row("ranks", "grid", "GB received, largest of 4 ranks", "GB by Cannon's algorithm")
    cutoff_radius = (3 * BLOCKS_PER_ROW * VOLUME_PER_WATER / (4 * np.pi)) ** (1 / 3)
    for size in (64, 256, 1024, 4096):
        side = (1000 * size * VOLUME_PER_WATER) ** (1 / 3)
        positions = np.random.default_rng(0).uniform(0, side, (1000 * size, 3))
        domains, tree = partition_points(positions, size), KDTree(positions, boxsize=side)
        sampled = np.linspace(0, size - 1, 4).astype(int)
        columns = [
            np.concatenate(tree.query_ball_point(positions[domains == rank], cutoff_radius))
            for rank in sampled
        ]
        grid = choose_grid(size, max(len(np.unique(x)) for x in columns) / 1000)
        assert grid[1] == 1, "a wider grid would move blocks of A too"
        planned = Communicator()
        planned.size = size
        b_distribution = Distribution(planned, domains, grid=grid)
        rows = max(
            (list_row_requests(b_distribution, rank, x)[1] != rank).sum()
            for rank, x in zip(sampled, columns, strict=True)
        )
        row_bytes = BLOCKS_PER_ROW * BLOCK_BYTES / 1e9
        print_row(size, f"{grid[0]} x {grid[1]}", rows * row_bytes, 2 * (size**0.5 - 1) * 1000 * row_bytes)


if __name__ == "__main__":
    if sys.argv[1:2] in (["run_product_worker"], ["run_scf_worker"]):
        globals()[sys.argv[1]](*sys.argv[2:])
    else:
        parts = {
            "multiply": measure_multiply,
            "bound": measure_contention,
            "scf": measure_scf,
            "diag": measure_diagonalisation,
            "memory": measure_memory,
            "traffic": estimate_traffic,
            "shared_gpu": measure_shared_gpu,
        }
        for name in sys.argv[1:] or [name for name in parts if name != "shared_gpu" or get_device().is_gpu]:
            parts[name]()
