"""Times `bs.multiply` on the lattice workload.

    python benchmarks/multiply.py [--device cpu|gpu] [rates] [latency] [untuned] [scaling] [water]

A rate is the flops that DBCSR's filter would spend, over the best wall time of the whole call, on operands
whose norms are not yet known. Each result is checked on random vectors before it is timed. Calls after
the first reuse the tiling of the pattern, except in the row "new pattern".
"""

import argparse
import time
import tracemalloc

import numpy as np
import scipy.sparse

import blocksparse as bs
from blocksparse.backend import get_device
from blocksparse.workloads import count_filtered_flops, drop_cached_norms, make_lattice_matrix

EPS = 1e-6

# (block size, lattice side n)
GPU_LATTICES = [(23, 12), (32, 12), (13, 16), (5, 20)]
CPU_LATTICES = [(23, 10), (13, 12), (5, 12)]

# (block sizes, shuffled rows, n on the GPU, n on the CPU)
UNTUNED = [
    (4, False, 20, 10),
    (6, False, 20, 10),
    (9, False, 16, 10),
    (16, False, 14, 8),
    (26, False, 12, 7),
    (23, True, 12, 7),
    ([1, 4, 5, 9, 13, 17, 26], False, 14, 8),
    (64, False, 8, 5),
    (300, False, 4, 3),
]


def print_row(*cells):
    texts = (
        f"{x:.{0 if x >= 100 else 3}{'f' if x >= 100 else 'g'}}" if isinstance(x, float) else str(x)
        for x in cells
    )
    print("|", " | ".join(texts), "|")


def measure_min_seconds(device, work, repeats):
    times = []
    for _ in range(repeats):
        device.synchronize()
        start = time.perf_counter()
        work()
        device.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_dgemm_rate(device):
    size = 8192 if device.is_gpu else 3072
    x = device.xp.random.default_rng(0).standard_normal((size, size))
    return 2 * size**3 / measure_min_seconds(device, lambda: x @ x, 4)


def square(a, **options):
    a = drop_cached_norms(a)
    return bs.multiply(a, a, EPS, **options)


def time_square(a, **options):
    vector = np.random.default_rng(0).normal(size=a.shape[1])
    start = time.perf_counter()
    result = square(a, **options)
    first = time.perf_counter() - start
    # Blocks within 2 eps bound the error on a random vector by about 2 eps sqrt(blocks).
    error = np.linalg.norm(result @ vector - a @ (a @ vector))
    assert error < 2 * EPS * np.sqrt(result.nblocks), f"wrong product: error {error}"
    del result
    return measure_min_seconds(
        a.device, lambda: square(a, **options), 4 if a.device.is_gpu or first < 1 else 2
    )


def time_rates(device):
    print("| b, n | precision | ms | TFLOP/s | x DGEMM |")
    for size, n in GPU_LATTICES if device.is_gpu else CPU_LATTICES:
        a = make_lattice_matrix(n, size, device=device)
        flops, dgemm = count_filtered_flops(a, a, EPS), measure_dgemm_rate(device)
        for precision in "full", "auto":
            seconds = time_square(a, precision=precision)
            rate = flops / seconds
            print_row(f"{size}, {n}", precision, seconds * 1e3, rate / 1e12, rate / dgemm)
        if device.is_gpu:
            copies = [bs.BlockMatrix(a.local, a.symmetry, a.distribution) for _ in range(3)]
            seconds = measure_min_seconds(device, lambda copies=copies: square(copies.pop()), len(copies))
            print_row(f"{size}, {n}", "new pattern", seconds * 1e3, flops / seconds / 1e12, "")
            host = a.to_device("cpu")
            seconds = measure_min_seconds(
                device, lambda host=host: square(host.to_device("gpu")).to_device("cpu"), 2
            )
            print_row(f"{size}, {n}", "host to host", seconds * 1e3, flops / seconds / 1e12, "")
    print(f"DGEMM: {dgemm / 1e12:.3g} TFLOP/s")


def time_latency(device):
    """Products with little work, as in an update of orbitals: H X + X for a new X with N / 6 columns."""
    eps, n = 1e-3, 18 if device.is_gpu else 9
    h = make_lattice_matrix(n, [13, 5, 5], device=device).filter(eps / 100).symmetrised()
    columns = scipy.sparse.eye_array(h.shape[0], format="csr")[:, : h.shape[0] // 144 * 144 : 6]
    sizes = h.row_sizes, [24] * (columns.shape[1] // 24)
    x = bs.multiply(h, bs.BlockMatrix.from_scipy(columns, sizes, device=device), eps)
    statistics, copies = bs.Statistics(), [x * 1.0 for _ in range(10)]

    def multiply_next():
        y = copies.pop()
        bs.multiply(h, y, eps, c=y, statistics=statistics)

    seconds = measure_min_seconds(device, multiply_next, len(copies))
    print("| block rows | blocks of H | blocks of X | GFLOP | ms |")
    print_row(n**3, h.nblocks, x.nblocks, statistics.flops / statistics.multiplications / 1e9, seconds * 1e3)


def time_untuned(device):
    dgemm = measure_dgemm_rate(device)
    print("| b | n | method | TFLOP/s, full | TFLOP/s, auto | x DGEMM, auto |")
    for sizes, shuffled, gpu_n, cpu_n in UNTUNED:
        n = gpu_n if device.is_gpu else cpu_n
        a, statistics = make_lattice_matrix(n, sizes, shuffled=shuffled, device=device), bs.Statistics()
        flops = count_filtered_flops(a, a, EPS)
        full, auto = flops / time_square(a, precision="full"), flops / time_square(a, statistics=statistics)
        name = f"{sizes}{', shuffled' * shuffled}"
        print_row(name, n, next(iter(statistics.methods)), full / 1e12, auto / 1e12, auto / dgemm)


def measure_peak_bytes(device, work):
    """Bytes above those in use before."""
    if not device.is_gpu:
        tracemalloc.start()
        work()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak
    budget = device.budget
    before = budget.peak_bytes = budget.used_bytes
    work()
    return budget.peak_bytes - before


def time_scaling(device):
    """From n = 14 on, the product's rows are as long as in an infinite lattice."""
    size = 9 if device.is_gpu else 3
    print(f"| n, with b = {size} | block rows | ns a block of A | peak bytes a block of A |")
    for n in (14, 31):
        a = make_lattice_matrix(n, size, device=device)
        seconds, peak = time_square(a), measure_peak_bytes(device, lambda a=a: square(a))
        print(f"| {n} | {n**3} | {seconds / a.nblocks * 1e9:.1f} | {peak / a.nblocks:.0f} |")


def time_water(device):
    """The density projector and S^-1/2 of liquid water, by molecules and by atoms."""
    from water_matrices import build_water_matrices

    print("| matrix | blocks | blocks a row | ms | TFLOP/s, as molecules |")
    matrices = build_water_matrices(4 if device.is_gpu else 2, device)
    del matrices["overlap"], matrices["hamiltonian"]
    for name in ("projector", "inverse_sqrt"):
        a = matrices.pop(name)
        atom_sizes = a.row_sizes
        a = a.reblock([23] * (a.shape[0] // 23)).filter(EPS).to_general()
        flops = count_filtered_flops(a, a, EPS)
        for blocks in "molecules", "atoms":
            a = a.reblock(atom_sizes).filter(EPS) if blocks == "atoms" else a
            seconds = time_square(a)
            print_row(name, blocks, a.nblocks // len(a.row_sizes), seconds * 1e3, flops / seconds / 1e12)


if __name__ == "__main__":
    parts = {
        part.__name__.removeprefix("time_"): part
        for part in (time_rates, time_latency, time_untuned, time_scaling, time_water)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](get_device(arguments.device))
        print()
