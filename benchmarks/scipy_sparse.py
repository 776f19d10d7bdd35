"""Prints blocksparse's time over that of scipy.sparse on one core, and checks that the results agree.

    python benchmarks/scipy_sparse.py [--size small|large] [--blocks 1 4 23] [--only TEXT ...]

A is positive definite, with a random block for each of the 27 nearest sites of a periodic cubic lattice.
SciPy's time is the smaller of its CSR and BSR times, and includes the conversion to that format for a file.
Each time is the minimum of repeated calls, so it excludes indices that a matrix caches at its first use.
"""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse
import scipy.sparse.linalg
from multiply import print_row

import blocksparse as bs
from blocksparse.backend import set_thread_count

ENTRY_COUNTS = {"small": 3e4, "large": 2e6}
EPS = 1e-9


def make_matrix(block_size, entry_count, radius):
    """Return a CSR array with about `entry_count` entries, for sites within `radius` of each other."""
    steps = [x for x in itertools.product((-1, 0, 1), repeat=3) if np.linalg.norm(x) <= radius]
    side = max(3, round((entry_count / len(steps) / block_size**2) ** (1 / 3)))
    sites = np.arange(side**3).reshape(side, side, side)
    cols = np.stack([np.roll(sites, step, (0, 1, 2)).ravel() for step in steps], axis=1).astype(np.int32)
    blocks = np.random.default_rng(0).random((cols.size, block_size, block_size))
    indptr = np.arange(0, cols.size + 1, len(steps), dtype=np.int32)
    weights = scipy.sparse.bsr_array((blocks, cols.ravel(), indptr)).tocsr()
    weights = weights + weights.T
    # A shifted graph Laplacian. Its diagonal is almost constant, so a preconditioner gains little.
    return (scipy.sparse.diags_array(1.01 * weights.sum(axis=1)) - weights).tocsr().sorted_indices()


def list_operations(csr, block_size, symmetric, path):
    """Return {name: (blocksparse's call, SciPy's calls)}."""
    sizes = [block_size] * (csr.shape[0] // block_size)
    a = bs.BlockMatrix.from_scipy(csr, sizes, symmetric, device="cpu")
    peers = [csr, csr.tobsr((block_size, block_size))] if block_size > 1 else [csr]
    panel = np.random.default_rng(1).normal(size=(csr.shape[0], 16))
    vector = panel[:, 0].copy()

    def pair_calls(call, peer_call=None):
        return lambda: call(a), [lambda x=x: (peer_call or call)(x) for x in peers]

    def read_file():
        if not path.exists():
            bs.write_matrix_market(path, a)
        return bs.read_matrix_market(path, sizes, device="cpu")

    return {
        "A @ A": pair_calls(lambda x: x @ x),
        "A @ x": pair_calls(lambda x: x @ vector),
        "A @ 16 vectors": pair_calls(lambda x: x @ panel),
        "solve, against cg": pair_calls(
            lambda x: bs.solve(x, vector, EPS), lambda x: scipy.sparse.linalg.cg(x, vector, rtol=EPS)[0]
        ),
        "A[10:20, :]": (lambda: a[10:20, :], [lambda: csr[10:20, :]]),  # BSR has no slices
        "read_matrix_market": (read_file, [lambda: scipy.io.mmread(path, spmatrix=False).tocsr()]),
    }


def check_agreement(name, actual, expected):
    actual = actual.to_scipy() if isinstance(actual, bs.BlockMatrix) else actual
    error = abs(actual - expected).max() / abs(expected).max()
    if not error < (1e3 * EPS if name.startswith("solve") else 1e-13):
        raise SystemExit(f"{name} differs from SciPy's result by {error:.1e}")


def measure_call(call, duration=0.02):
    """Return the minimum time of the calls that fit in `duration` seconds."""
    times, deadline = [], time.perf_counter() + duration
    while (start := time.perf_counter()) < deadline:
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def compare_calls(name, call, peer_calls, round_count):
    check_agreement(name, call(), peer_calls[-1]())
    seconds = np.min([[measure_call(x) for x in (call, *peer_calls)] for _ in range(round_count)], axis=0)
    return f"{seconds[0] / seconds[1:].min():.2f} ({1e3 * seconds[0]:.3g})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", nargs="+", choices=ENTRY_COUNTS, default=list(ENTRY_COUNTS))
    parser.add_argument("--blocks", nargs="+", type=int, default=[1, 4, 23])
    parser.add_argument(
        "--only", nargs="+", default=[""], help="operations whose names contain these strings"
    )
    parser.add_argument("--symmetric", action="store_true", help="store one triangle of A")
    parser.add_argument("--radius", type=float, default=2.0, help="1 gives 7 blocks per row instead of 27")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    scipy.io.mminfo  # noqa: B018  (its thread pool can be limited only after it is loaded)
    set_thread_count(1)
    for size in options.size:
        cells, headers = {}, []
        for block_size in options.blocks:
            csr = make_matrix(block_size, ENTRY_COUNTS[size], options.radius)
            headers.append(f"Blocks of {block_size}, {csr.shape[0]:,} rows")
            with tempfile.TemporaryDirectory() as directory:
                operations = list_operations(csr, block_size, options.symmetric, Path(directory) / "a.mtx")
                for name, calls in operations.items():
                    if any(text in name for text in options.only):
                        cells.setdefault(name, []).append(compare_calls(name, *calls, options.rounds))
        print_row(f"{size.capitalize()}: ratio (ms)", *headers)
        for name, row in cells.items():
            print_row(name, *row)
        print(flush=True)


if __name__ == "__main__":
    main()
