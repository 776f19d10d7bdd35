"""Times every public operation, conversion and file format, on a small and on a large matrix.

    python benchmarks/operations.py [--device cpu|gpu] [--only TEXT ...]

"Fraction" is for elementwise operations on the large matrix: their bytes read and written per second, over
those of a plain copy between two existing arrays, on all cores. Block norms are not cached.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from multiply import measure_min_seconds, print_row

import blocksparse as bs
from blocksparse.backend import get_device, get_thread_count
from blocksparse.workloads import drop_cached_norms, make_lattice_matrix

EPS = 1e-6


def measure_bandwidth(device, entries):
    source, target = device.xp.ones((2, entries))
    edges = np.linspace(0, entries, 2 if device.is_gpu else get_thread_count() + 1).astype(int)

    def copy(part):
        target[edges[part] : edges[part + 1]] = source[edges[part] : edges[part + 1]]

    with ThreadPoolExecutor(len(edges) - 1) as pool:
        map_parts = map if device.is_gpu else pool.map
        return (
            2
            * source.nbytes
            / measure_min_seconds(device, lambda: list(map_parts(copy, range(len(edges) - 1))), 7)
        )


def list_memory_operations(a):
    """Return {name: (call, bytes moved as a multiple of A's, or 0 if it is not elementwise)}."""
    xp, size, device = a.device.xp, a.shape[0], a.device
    median = float(xp.median(a.local.norms))
    b, sparser, symmetric = a * 0.5, a.filter(median), a.symmetrised()
    complex_a, vector, panel = a.astype(complex), xp.ones(size), xp.ones((size, 48))
    operator, host_vector = a.as_linear_operator(), np.ones(size)
    nnz_ratio = sparser.nnz / a.nnz
    diagonal, block = a.block_diagonal(), a.get_block(0, 1)
    pairs = np.diff(np.unique([*np.cumsum([0, *a.row_sizes])[::2], size]))
    return {
        "2.0 * A": (lambda: 2.0 * a, 2),
        "A + B": (lambda: a + b, 3),
        "A + B, other pattern": (lambda: a + sparser, 2 + nnz_ratio),
        "hadamard": (lambda: a.hadamard(b), 3),
        "scale_rows": (lambda: a.scale_rows(vector), 2),
        "scale_columns": (lambda: a.scale_columns(vector), 2),
        "shift": (lambda: a.shift(1.0), 2),
        "filter": (lambda: drop_cached_norms(a).filter(median), 1 + 2 * nnz_ratio),
        "astype": (lambda: a.astype(np.float32), 1.5),
        "conj": (complex_a.conj, 4),
        "real": (lambda: complex_a.real, 3),
        "dot": (lambda: a.dot(b), 2),
        "norm": (lambda: drop_cached_norms(a).norm(), 1),
        "norm, max": (lambda: drop_cached_norms(a).norm("max"), 1),
        "norm, gershgorin": (lambda: a.norm("gershgorin"), 1),
        "A @ vector": (lambda: a @ vector, 1),
        "A.T": (lambda: a.T, 2),
        "A.H": (lambda: complex_a.H, 0),
        "symmetrised": (a.symmetrised, 0),
        "to_general": (symmetric.to_general, 0),
        "A @ vector, symmetric": (lambda: symmetric @ vector, 0),
        "A @ 48 vectors": (lambda: a @ panel, 0),
        "LinearOperator": (lambda: operator @ host_vector, 0),
        "trace": (a.trace, 0),
        "diagonal": (a.diagonal, 0),
        "set_diagonal": (lambda: a.copy().set_diagonal(vector), 0),
        "block_diagonal": (a.block_diagonal, 0),
        "set_block_diagonal": (lambda: a.copy().set_block_diagonal(diagonal), 0),
        "identity_like": (a.identity_like, 0),
        "get_block": (lambda: a.get_block(0, 1), 0),
        "put_block": (lambda: a.copy().put_block(0, 1, block), 0),
        "packed": (lambda: a.packed(a.local.rows, a.local.cols), 0),
        "A[:n // 2, :n // 2]": (lambda: a[: size // 2, : size // 2], 0),
        "reblock": (lambda: a.reblock(pairs), 0),
        "from_packed": (
            lambda: bs.BlockMatrix.from_packed(
                a.local.rows, a.local.cols, a.local.data, a.row_sizes, device=device
            ),
            0,
        ),
        "multiply": (lambda: bs.multiply(drop_cached_norms(a), drop_cached_norms(b), EPS), 0),
    }


def list_conversions(a, directory):
    from matplotlib.figure import Figure

    device, sizes, matrix_type = a.device, a.row_sizes, bs.BlockMatrix
    dense, sparse, host = a.to_dense(), a.to_scipy(), a.to_device("cpu")
    rows, cols, blocks = zip(*host.blocks(), strict=True)
    stacked = device.asarray(np.array(blocks))
    calls = {
        "from_dense": lambda: matrix_type.from_dense(dense, sizes, device=device),
        "to_dense": a.to_dense,
        "toarray": a.toarray,
        "from_scipy": lambda: matrix_type.from_scipy(sparse, sizes, device=device),
        "to_scipy": a.to_scipy,
        "from_blocks, a list": lambda: matrix_type.from_blocks(rows, cols, blocks, sizes, device=device),
        "from_blocks, an array": lambda: matrix_type.from_blocks(rows, cols, stacked, sizes, device=device),
        "blocks": lambda: list(a.blocks()),
        "save": lambda: bs.save(directory / "a.h5", a),
        "load": lambda: bs.load(directory / "a.h5", device),
        "spy": lambda: bs.spy(a, Figure().subplots()),
    }
    if device.is_gpu:
        csr = a.to_cupy()
        calls |= {"to_cupy": a.to_cupy, "from_scipy, of CuPy": lambda: matrix_type.from_scipy(csr, sizes)}
        calls |= {
            "to_device, gpu": lambda: host.to_device("gpu"),
            "to_device, cpu": lambda: a.to_device("cpu"),
        }
    return {name: (call, 0) for name, call in calls.items()}


def list_text_operations(a, directory):
    bs.write_matrix_market(directory / "a.mtx", a)
    with open(directory / "a.mtx") as market:
        (directory / "a.csr").write_text("".join([line for line in market if line[0] != "%"][1:]))
    return {
        "write_matrix_market": (lambda: bs.write_matrix_market(directory / "a.mtx", a), 0),
        "read_matrix_market": (
            lambda: bs.read_matrix_market(directory / "a.mtx", a.row_sizes, device=a.device),
            0,
        ),
        "read_cp2k_csr": (
            lambda: bs.read_cp2k_csr(directory / "a.csr", a.row_sizes, False, device=a.device),
            0,
        ),
    }


def time_call(device, call, budget):
    """Return the minimum time of as many calls as fit `budget` seconds, after a warm-up call."""
    call()
    times = []
    while sum(times) < budget and len(times) < 30:
        times.append(measure_min_seconds(device, call, 1))
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="the operations whose names contain these strings"
    )
    parser.add_argument("--block", type=int, default=13)
    options = parser.parse_args()
    device, block = get_device(options.device), options.block
    tiny = bs.BlockMatrix.from_dense(
        np.random.default_rng(0).normal(size=(10 * block,) * 2), [block] * 10, device=device
    )
    bandwidth = measure_bandwidth(device, 1 << (28 if device.is_gpu else 25))
    print(f"A copy moves {bandwidth / 1e9:.0f} GB/s. Small: {tiny}")
    with tempfile.TemporaryDirectory() as name:
        groups = [
            (list_memory_operations, 16 if device.is_gpu else 8),
            (lambda a: list_conversions(a, Path(name)), 7),
            (lambda a: list_text_operations(a, Path(name)), 5),
        ]
        for operations, n in groups:
            small = {
                name: time_call(device, call, 0.05)
                for name, (call, _) in operations(tiny).items()
                if any(text in name for text in options.only)
            }
            if not small:
                continue
            large = make_lattice_matrix(n, block, device=device)
            print(f"\nLarge: {large}")
            print_row("Operation", "Small, ms", "Large, ms", "Fraction")
            for title, (call, passes) in operations(large).items():
                if title in small:
                    large_seconds = time_call(device, call, 0.6)
                    fraction = (
                        f"{passes * large.local.data.nbytes / large_seconds / bandwidth:.0%}"
                        if passes
                        else ""
                    )
                    print_row(title, 1e3 * small[title], 1e3 * large_seconds, fraction)


if __name__ == "__main__":
    main()
