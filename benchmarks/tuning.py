"""Measures the autotuner.

    python benchmarks/tuning.py campaign [--budget 600] [--db FILE] [--device cpu|gpu] [--blocks 23 5,13]
    python benchmarks/tuning.py search [--budget 600] [--db FILE] [--device cpu|gpu] [--blocks 23 5,13]

campaign: tunes for --budget seconds without the shipped table, and prints the gain over the default
          parameters on matrices that it did not time: the lattices of multiply.py, and a liquid.
search:   times random parameter sets for --budget seconds, replays searches over those times, and prints the
          trials that each strategy needs to come within 2% of the best. --budget 0 only replays --db.
"""

import argparse
import tempfile
import time
from collections import defaultdict, deque
from pathlib import Path

import numpy as np

import blocksparse as bs
from autotune import Budget, database, tune
from autotune.measure import measure_seconds
from autotune.product import make_product_task
from autotune.records import Problem
from autotune.runner import MAX_LOOKAHEAD
from autotune.search import Search
from autotune.shapes import make_blockings
from blocksparse.backend import get_device
from blocksparse.multiply import tuning_table
from blocksparse.multiply.methods.tiled.parameters import CpuParameters, GpuParameters
from blocksparse.workloads import DECAY_LENGTH, count_filtered_flops, drop_cached_norms, make_lattice_matrix

BLOCKS = ["23", "32", "13", "9", "5", "1,4,5,9,13,17,26"]
LATTICE_EDGES = {"23": 12, "32": 12, "13": 16, "9": 16, "5": 20}  # on the GPU; 14 for other blocks
CPU_EDGE = 9
LIQUID_ROWS = {"cpu": 3000, "gpu": 36000}
EPS = {"cpu": 1e-4, "gpu": 1e-6}
UNLIMITED_TRIALS = 10**6
REPLAY_COUNTS = {"tpe": 20, "random": 200}
TOLERANCE = 0.02


def parse_sizes(text):
    return [int(size) for size in text.split(",")]


def make_tasks(device, blocks):
    return [make_product_task(device, make_blockings(*[parse_sizes(text)] * 3)) for text in blocks]


def make_liquid_matrix(device, sizes):
    """Return a matrix of sites at random positions in a periodic box, with decaying blocks."""
    count, xp = int(LIQUID_ROWS[device.name] / np.mean(sizes)), device.xp
    edge, sizes = np.cbrt(count), device.asarray(np.resize(sizes, count))
    positions = device.asarray(np.random.default_rng(0).uniform(0, edge, (count, 3)))
    offsets = abs(positions[:, None] - positions)
    norms = xp.exp(-xp.sqrt((xp.minimum(offsets, edge - offsets) ** 2).sum(axis=2)) / DECAY_LENGTH)
    rows, cols = xp.nonzero(norms > EPS[device.name])
    entry_counts = sizes[rows] * sizes[cols]
    block_of_entry = xp.zeros(int(entry_counts.sum()), np.int32)
    block_of_entry[entry_counts.cumsum()[:-1]] = 1
    values = (norms[rows, cols] / xp.sqrt(entry_counts))[block_of_entry.cumsum(dtype=np.int32)]
    values *= xp.random.default_rng(0).standard_normal(len(values))
    return bs.BlockMatrix.from_packed(rows, cols, values, sizes, device=device)


def measure_gflops(a, parameter_sets):
    """Return the rate of A A with each set, from interleaved runs."""
    eps, vector = EPS[a.device.name], np.random.default_rng(0).normal(size=a.shape[1])

    def compute_square(parameters):
        operand = drop_cached_norms(a)
        return bs.multiply(operand, operand, eps, method="tiles", parameters=parameters)

    expected = a @ (a @ vector)
    for parameters in parameter_sets:
        result = compute_square(parameters)
        assert np.linalg.norm(result @ vector - expected) < 2 * eps * np.sqrt(result.nblocks)
        del result
    times = [[measure_seconds(a.device, compute_square, x) for x in parameter_sets] for _ in range(5)]
    return count_filtered_flops(a, a, eps) / np.min(times, axis=0) / 1e9


def measure_campaign(device, blocks, seconds, db):
    tasks, gains, start = make_tasks(device, blocks), [], time.perf_counter()
    entries = {
        Problem.from_record(x): x
        for x in tune(tasks, Budget(UNLIMITED_TRIALS, seconds), device=device, database=db)
    }
    print(f"The campaign took {time.perf_counter() - start:.0f} s. Rates are in GFLOP/s.\n")
    print("| Blocks | Trials | Lattice: default | tuned | gain | Liquid: default | tuned | gain | Changed |")
    for text, task in zip(blocks, tasks, strict=True):
        entry, default, sizes = entries.get(Problem.from_task(device, task)), task.default, parse_sizes(text)
        tuned = type(default)(**entry.parameters) if entry else default
        edge, parameter_sets = (
            LATTICE_EDGES.get(text, 14) if device.is_gpu else CPU_EDGE,
            [*{default: 0, tuned: 0}],
        )
        lattice = measure_gflops(make_lattice_matrix(edge, sizes, device=device), parameter_sets)
        liquid = measure_gflops(make_liquid_matrix(device, sizes), parameter_sets)
        gains.append([rates[-1] / rates[0] for rates in (lattice, liquid)])
        cells = " | ".join(f"{x[0]:,.0f} | {x[-1]:,.0f} | {x[-1] / x[0]:.2f}" for x in (lattice, liquid))
        changed = " ".join(f"{name}={x}" for name, x in vars(tuned).items() if x != getattr(default, name))
        print(f"| {text} | {entry.trials if entry else 0} | {cells} | {changed} |", flush=True)
    print(
        "\nGeometric mean of the gain: lattice {:.3f}, liquid {:.3f}".format(
            *np.exp(np.log(gains).mean(axis=0))
        )
    )


def count_trials(rates, strategy, seed):
    """Return the trials until one is within `TOLERANCE`, without seeds. Results lag as on a GPU."""
    search, pending = Search(list(rates), [], strategy, seed), deque()
    for trial_count in range(1, len(rates) + 1):
        pending.append(search.propose_set())
        if rates[pending[-1]] >= (1 - TOLERANCE) * max(rates.values()):
            return trial_count
        if len(pending) == MAX_LOOKAHEAD:
            search.record_rate(pending[0], rates[pending[0]])
            pending.popleft()


def compare_strategies(device, blocks, seconds, db):
    sweeps, ratios = defaultdict(dict), []
    if seconds:
        tune(
            make_tasks(device, blocks),
            Budget(seconds=seconds),
            device=device,
            database=db,
            strategy="exhaustive",
        )
    for trial in database.read_records(db)[0]:
        parameter_type = GpuParameters if trial.device == "gpu" else CpuParameters
        if (trial.kernel, trial.kernel_version) == ("product", parameter_type.VERSION):
            sweeps[Problem.from_record(trial)][parameter_type(**trial.parameters)] = trial.gflops
    print("| Shape | Sets timed | Best over the median | Sets within 2% | Mean trials: tpe | random |")
    for problem, sweep in sweeps.items():
        best = max(sweep.values())
        good_count = sum(rate >= (1 - TOLERANCE) * best for rate in sweep.values())
        counts = [
            np.mean([count_trials(sweep, strategy, seed) for seed in range(replay_count)])
            for strategy, replay_count in REPLAY_COUNTS.items()
        ]
        ratios.append(counts[0] / counts[1])
        cells = f"{problem} | {len(sweep)} | {best / np.median([*sweep.values()]):.2f} | {good_count}"
        print(f"| {cells} | {' | '.join(f'{count:.1f}' for count in counts)} |", flush=True)
    print(f"\nTrials over those of random search, as a geometric mean: {np.exp(np.log(ratios).mean()):.2f}")


if __name__ == "__main__":
    parts = {"campaign": measure_campaign, "search": compare_strategies}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--budget", type=float, default=600.0, help="seconds, for all blocks together")
    parser.add_argument("--blocks", nargs="+", default=BLOCKS)
    parser.add_argument("--db", type=Path, help="keeps the trials, and resumes from them")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        tuning_table.SHIPPED_TABLE_PATH = Path(directory, "empty.json")
        tuning_table.SHIPPED_TABLE_PATH.write_text(database.format_table([]))
        path = arguments.db or Path(directory, "tuning.sqlite")
        parts[arguments.part](get_device(arguments.device), arguments.blocks, arguments.budget, path)
