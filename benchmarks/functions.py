"""Matrix functions on liquid water: times, products, errors, and the comparison with NTPoly.

    python benchmarks/functions.py [times] [products] [errors] [ntpoly] [--repeat 2,2,1] [--ntpoly PREFIX]

An error is the Frobenius norm of the difference from dense linear algebra, relative to that of the result.
"""

import argparse
import copy
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from multiply import measure_min_seconds, print_row
from water_matrices import EPS, build_water_matrices

import blocksparse as bs
from blocksparse.backend import get_device, get_thread_count

TEMPERATURE = 0.01  # Hartree; enough to put electrons across the gap
NTPOLY_SOLVERS = ["InverseSquareRoot", "TRS2", "TRS4", "ScaleAndFold"]
NTPOLY_HEADER = np.dtype("i4,i4,i4,i8")  # of its binary files: rows, columns, whether complex, entries
NTPOLY_ENTRY = np.dtype([("col", "i4"), ("row", "i4"), ("value", "f8")])


class Water:
    """H and S, and their functions by dense linear algebra."""

    def __init__(self, repeat, device, cache):
        self.device, self.xp, self.occupied = device, device.xp, 128 * int(np.prod(repeat))
        self.cache, self.label = cache, "x".join(map(str, repeat))
        paths = [Path(cache or "", f"{name}-{self.label}.h5") for name in "HS"]
        if cache and paths[1].exists():
            self.h, self.s = (bs.load(path, device) for path in paths)
        else:
            matrices = build_water_matrices(repeat, device)
            self.h, self.s = matrices["hamiltonian"], matrices["overlap"]
            for path, matrix in zip(paths, (self.h, self.s), strict=True) if cache else ():
                bs.save(path, matrix)

    def _load_or_compute(self, name, compute):
        """Load the arrays `name` from the cache, or compute and cache them."""
        path = Path(self.cache or "", f"{name}-{self.label}.npz")
        if self.cache and path.exists():
            return [self.device.asarray(array) for array in np.load(path).values()]
        arrays = compute()
        if self.cache:
            np.savez(path, *map(self.device.to_host, arrays))
        return arrays

    @functools.cached_property
    def overlap_eigenpairs(self):
        return self._load_or_compute("overlap-states", lambda: self.xp.linalg.eigh(self.s.to_dense()))

    def apply_to_overlap(self, function):
        values, eigenvectors = self.overlap_eigenpairs
        return (eigenvectors * function(values)) @ eigenvectors.T

    @functools.cached_property
    def root(self):
        return self.apply_to_overlap(lambda x: x**-0.5)

    @functools.cached_property
    def eigenpairs(self):
        return self._load_or_compute(
            "states", lambda: self.xp.linalg.eigh(self.root @ self.h.to_dense() @ self.root)
        )

    @property
    def gap(self):
        return tuple(self.eigenpairs[0][self.occupied - 1 : self.occupied + 1].tolist())

    @functools.cached_property
    def density(self):
        orbitals = self.root @ self.eigenpairs[1][:, : self.occupied]
        return orbitals @ orbitals.T

    @functools.cached_property
    def shifted(self):
        """H - mu in the orthonormal basis."""
        dense = self.root @ self.h.to_dense() @ self.root
        matrix = bs.BlockMatrix.from_dense(dense, self.h.row_sizes, True, 1e-12, self.device)
        return matrix.shift(-sum(self.gap) / 2)

    def apply_to_shifted(self, function):
        values, eigenvectors = self.eigenpairs
        return (eigenvectors * function(values - sum(self.gap) / 2)) @ eigenvectors.T

    def compute_error(self, actual, exact):
        actual = actual.to_dense() if isinstance(actual, bs.BlockMatrix) else actual
        return float(self.xp.linalg.norm(actual - exact) / self.xp.linalg.norm(exact))


def make_cases(water):
    """Return {name: (function of eps and options, function that returns the exact result)}."""
    h, s, xp, count = water.h, water.s, water.xp, water.occupied
    a, apply_to_s, apply_to_a = water.shifted, water.apply_to_overlap, water.apply_to_shifted

    def bind_density(method, **keywords):
        return lambda eps, **options: (
            bs.density_matrix(h, s, method=method, eps=eps, **keywords, **options).density
        )

    def bind(function, *operands, **keywords):
        return functools.partial(function, *operands, **keywords)

    def compute_smeared_density():
        return water.root @ apply_to_a(lambda x: (1 - xp.tanh(x / TEMPERATURE / 2)) / 2) @ water.root

    guess = bs.inverse(s.shift(1e-5), EPS)
    perturbed = bs.density_matrix(h, s, count, eps=1e-10).density * 0.99
    return {
        "inverse_sqrt": (bind(bs.inverse_sqrt, s), lambda: water.root),
        "sqrt": (bind(bs.sqrt, s), lambda: apply_to_s(xp.sqrt)),
        "inverse_root, p = 3": (bind(bs.inverse_root, s, 3), lambda: apply_to_s(lambda x: x ** (-1 / 3))),
        "inverse": (bind(bs.inverse, s), lambda: apply_to_s(xp.reciprocal)),
        "inverse, warm": (bind(bs.inverse, s, guess=guess), lambda: apply_to_s(xp.reciprocal)),
        "inverse, indefinite": (bind(bs.inverse, a), lambda: apply_to_a(xp.reciprocal)),
        "log": (bind(bs.log, s), lambda: apply_to_s(xp.log)),
        "exp": (bind(bs.exp, -a), lambda: apply_to_a(lambda x: xp.exp(-x))),
        "chebyshev, tanh": (bind(bs.chebyshev, a, np.tanh), lambda: apply_to_a(xp.tanh)),
        "sign": (bind(bs.sign, a), lambda: apply_to_a(xp.sign)),
        "sign, order 3": (bind(bs.sign, a, order=3), lambda: apply_to_a(xp.sign)),
        "sign, plain": (bind(bs.sign, a, scaled=False), lambda: apply_to_a(xp.sign)),
        "polar_factor": (bind(bs.polar_factor, a), lambda: apply_to_a(xp.sign)),
        "submatrix, sign": (bind(bs.submatrix, a, np.sign), lambda: apply_to_a(xp.sign)),
        "solve": (bind(bs.solve, s, h), lambda: apply_to_s(xp.reciprocal) @ h.to_dense()),
        "mcweeny": (bind(bs.mcweeny, perturbed, s), lambda: water.density),
        **{
            f"density, {method}": (bind_density(method, n_occupied=count), lambda: water.density)
            for method in ("sign", "sp2", "trs4", "mcweeny")
        },
        "density, fermi": (
            bind_density("fermi", mu=sum(water.gap) / 2, temperature=TEMPERATURE),
            compute_smeared_density,
        ),
    }


def print_times(water, options):
    print_row("Function", "Seconds", "Error")
    for name, (call, exact) in make_cases(water).items():
        if name.split(",")[0] not in options.skip:
            error = water.compute_error(call(EPS), exact())
            print_row(
                name,
                measure_min_seconds(water.device, lambda call=call: call(EPS), options.repeats),
                f"{error:.0e}",
            )


def print_errors(water, options):
    from matplotlib.figure import Figure

    names = ["inverse_sqrt", "inverse", "log", "exp", "sign", "solve", "density, sign", "density, fermi"]
    eps_values, cases = np.logspace(-4, -10, 4), make_cases(water)
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    print_row("Function", *(f"{eps:.0e}" for eps in eps_values))
    for name in names:
        call, exact = cases[name]
        errors = [water.compute_error(call(eps), exact()) for eps in eps_values]
        print_row(name, *(f"{error:.0e}" for error in errors))
        axes.loglog(eps_values, errors, "o-", label=name, markersize=3)
    axes.loglog(eps_values, eps_values, "k:", label="error = eps")
    axes.set(xlabel="eps", ylabel="relative error")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(options.plot, dpi=110)


def iterate_unscaled_roots(water):
    """Yield (products, S^-1/2) for unfiltered coupled Newton-Schulz steps on the eigenvalues."""
    values = water.overlap_eigenpairs[0]
    y, z = values / values[-1], 1.0
    for products in itertools.count(0, 3):  # the first step multiplies by I twice, and the last needs no Y
        step = (3 - z * y) / 2
        y, z = y * step, step * z
        yield products, water.apply_to_overlap(lambda _, z=z: z / values[-1] ** 0.5)


def iterate_unscaled_densities(water):
    """Yield (products, P) for unscaled sign steps, given the gap's centre and the exact spectral width."""
    x = water.eigenpairs[0] - sum(water.gap) / 2
    x = x / abs(x).max()
    for products in itertools.count(6, 2):  # four go to and from the orthonormal basis
        x = x * (3 - x * x) / 2
        if abs(x).min() > 0.9:
            yield products, water.root @ water.apply_to_shifted(lambda _, x=x: (1 - x) / 2) @ water.root


def print_product_counts(water, options):
    print_row("Result", "Error", "Products", "Plain Newton-Schulz", "Ratio")

    def print_comparison(name, actual, product_count, exact, iterate_unscaled):
        error = water.compute_error(actual, exact)
        unscaled_count = next(
            count
            for count, iterate in iterate_unscaled(water)
            if water.compute_error(iterate, exact) <= error
        )
        print_row(
            name, f"{error:.0e}", product_count, unscaled_count, f"{product_count / unscaled_count:.0%}"
        )

    steps = []
    root = bs.inverse_sqrt(water.s, EPS, callback=steps.append)
    print_comparison("S^-1/2", root, steps[-1].multiplications, water.root, iterate_unscaled_roots)
    for method in ("sign", "sp2", "trs4"):
        solver = bs.DensitySolver(water.s, EPS, method)
        for hint in (None, water.gap)[: 1 if method == "trs4" else 2]:
            result = solver.solve(water.h, water.occupied, gap=hint)
            name = f"P by {method}{', given the gap' if hint else ''}"
            print_comparison(
                name, result.density, result.multiplications, water.density, iterate_unscaled_densities
            )


def write_for_ntpoly(path, matrix):
    entries = matrix.to_scipy().tocoo()
    with open(path, "wb") as file:
        np.array((*entries.shape, 0, entries.nnz), NTPOLY_HEADER).tofile(file)
        np.rec.fromarrays([entries.col + 1, entries.row + 1, entries.data], NTPOLY_ENTRY).tofile(file)


def read_from_ntpoly(path, shape):
    with open(path, "rb") as file:  # NTPoly does not truncate an existing file
        entries = np.fromfile(file, NTPOLY_ENTRY, np.fromfile(file, NTPOLY_HEADER, 1)[0][3])
    array = np.zeros(shape)
    array[entries["row"] - 1, entries["col"] - 1] = entries["value"]
    return array


def run_ntpoly(water, options, directory, solver, ranks):
    command = [f"{options.ntpoly}/bin/mpirun", "--oversubscribe", "--bind-to", "none", "-n", ranks]
    command += ["--mca", "btl", "self,sm"]
    command += [sys.executable, Path(__file__).with_name("ntpoly.py"), options.ntpoly, directory, solver]
    command += [options.threshold, water.occupied, *water.gap]
    threads = {
        "OMP_NUM_THREADS": str(get_thread_count() // ranks),
        "OPENBLAS_NUM_THREADS": "1",
    }  # it calls BLAS from threads
    process = subprocess.run(
        list(map(str, command)), env=os.environ | threads, stdout=subprocess.PIPE, check=True
    )
    return float(process.stdout.split()[-1]), read_from_ntpoly(f"{directory}/result", water.s.shape)


def time_at_accuracy(water, solver, max_error, threshold):
    """Return the time, error and eps at the largest eps, in factors of 2, that meets `max_error`."""
    # NTPoly is given an exact S^-1/2, so the error of that root is excluded here too.
    density_solver = solver == "InverseSquareRoot" or bs.DensitySolver(water.s, threshold)

    def run_at_eps(eps):
        if solver == "InverseSquareRoot":
            start, actual = time.perf_counter(), bs.inverse_sqrt(water.s, eps)
        else:
            fresh_solver = copy.copy(density_solver)  # without a cached gap
            gap = water.gap if solver == "ScaleAndFold" else None
            start, actual = (
                time.perf_counter(),
                fresh_solver.solve(water.h, water.occupied, eps, gap=gap).density,
            )
        seconds = time.perf_counter() - start
        return (
            seconds,
            water.compute_error(actual, water.root if solver == "InverseSquareRoot" else water.density),
            eps,
        )

    best = run_at_eps(max_error / 16)
    while (
        best[1] <= max_error
        and best[2] < 32 * max_error
        and (looser := run_at_eps(2 * best[2]))[1] <= max_error
    ):
        best = looser
    while best[1] > max_error:
        assert best[2] > 1e-12, f"no eps reaches the error {max_error}"
        best = run_at_eps(best[2] / 2)
    return best[0], f"{best[1]:.1e}", f"{best[2]:.1e}"


def compare_with_ntpoly(water, options):
    """Both get S^-1/2 for free in purification, and with ScaleAndFold both get the exact gap."""
    print_row(
        "NTPoly's solver", "Ranks", "Seconds", "Error", "Our seconds", "Our error", "Our eps", "Speed-up"
    )
    bs.inverse_sqrt(water.s[:1000, :1000], 1e-4)  # loads the kernels
    with tempfile.TemporaryDirectory() as directory:
        root = bs.BlockMatrix.from_dense(water.root, water.s.row_sizes, True, options.threshold / 10)
        for name, matrix in (("overlap", water.s), ("hamiltonian", water.h), ("inverse_sqrt", root)):
            write_for_ntpoly(f"{directory}/{name}", matrix)
        for solver in options.solvers:
            for ranks in options.ranks or (1, get_thread_count()):
                seconds, actual = run_ntpoly(water, options, directory, solver, ranks)
                error = water.compute_error(
                    actual, water.root if solver == "InverseSquareRoot" else water.density
                )
                assert error < 1e-3, f"NTPoly's result is off by {error}"
                measurement = time_at_accuracy(water, solver, error, options.threshold)
                print_row(solver, ranks, seconds, f"{error:.1e}", *measurement, seconds / measurement[0])


def main():
    parts = {
        "times": print_times,
        "products": print_product_counts,
        "errors": print_errors,
        "ntpoly": compare_with_ntpoly,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeat", default="1,1,1", help="copies of the 32 waters along each axis")
    parser.add_argument("--molecules", action="store_true", help="a block for each molecule, not each atom")
    parser.add_argument("--repeats", type=int, default=3, help="timings to take the best of")
    parser.add_argument("--skip", nargs="*", default=[], help="functions to leave out of the times")
    parser.add_argument(
        "--cache", help="a directory that caches the matrices and their eigenvectors between runs"
    )
    parser.add_argument("--plot", default="error-against-eps.png")
    parser.add_argument("--ntpoly", help="the prefix of a conda environment with ntpoly=*=mpi_openmpi*")
    parser.add_argument("--solvers", nargs="+", default=NTPOLY_SOLVERS, choices=NTPOLY_SOLVERS)
    parser.add_argument("--ranks", nargs="+", type=int, help="NTPoly's; threads fill the other cores")
    parser.add_argument("--threshold", type=float, default=1e-7, help="NTPoly's filter, entry by entry")
    options = parser.parse_args()
    if "ntpoly" in options.parts and not options.ntpoly:
        parser.error("the comparison needs --ntpoly PREFIX")
    water = Water(tuple(map(int, options.repeat.split(","))), get_device(options.device), options.cache)
    if options.molecules:
        water.h, water.s = (x.reblock(x.row_sizes.reshape(-1, 3).sum(axis=1)) for x in (water.h, water.s))
    print(f"{water.occupied // 4} waters, {water.s}")
    for part in options.parts:
        parts[part](water, options)


if __name__ == "__main__":
    main()
