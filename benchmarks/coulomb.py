"""Times one Coulomb matrix by the direct sum and by multipoles, and fits the exponents of their scaling.

    python benchmarks/coulomb.py [--device cpu|gpu] [--basis NAME] [--basis-file FILE]
                                 [--direct-limit SECONDS] SYSTEM:SIZE,SIZE,... ...

Systems, and what their size counts: water (molecules of a spherical cluster), diamond (atoms of a spherical
cluster), helix (alanine residues) and alkane (carbon atoms). A block of the model density matrix has the
elements 0.1 exp(-0.7 r), with the distance r in bohr. The error is the largest between the two matrices.
"""

import argparse
import time
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.build import bulk
from multiply import print_row
from structures import make_alanine_helix, make_water_cluster

from blocksparse.backend import get_device
from lsdft.discretization.all_electron import PAIR_THRESHOLD
from lsdft.integrals.matrix import AOMatrix
from lsdft.integrals.shell_pairs import PrimitivePairList
from lsdft.integrals.two_electron.coulomb_engine import (
    CoulombEngine,
    estimate_far_fraction,
    is_multipole_faster,
)
from lsdft.integrals.two_electron.pairs import ShellPairs
from lsdft.settings.options import Settings
from lsdft.system.structure import System
from lsdft.terms.coulomb import THRESHOLD

WATER = Path(__file__).parents[1] / "examples" / "water32.xyz"
HEADINGS = "system", "atoms", "products", "far", "default", "direct, s", "multipoles, s", "set-up, s", "error"


def make_diamond_cluster(count):
    crystal = bulk("C", cubic=True).repeat(int((count / 4) ** (1 / 3)) + 2)
    distances = np.linalg.norm(crystal.positions - crystal.positions.mean(axis=0), axis=1)
    return Atoms(f"C{count}", crystal.positions[np.argsort(distances)[:count]])


def make_alkane(count):
    unit = np.array([[0, 0.42, 0], [0, 1.07, 0.88], [0, 1.07, -0.88]])
    positions = np.concatenate([unit * (-1) ** k + [1.27 * k, 0, 0] for k in range(count)])
    ends = positions[[0, -3]] * [1, -0.5, 1] + [[-0.89, 0, 0], [0.89, 0, 0]]
    return Atoms("CH2" * count + "H2", np.vstack([positions, ends]))


STRUCTURES = {
    "water": lambda count: make_water_cluster(ase.io.read(WATER), count),
    "diamond": make_diamond_cluster,
    "helix": make_alanine_helix,
    "alkane": make_alkane,
}


def make_model(device, atoms, options):
    """Return the shell pairs, and a packed density matrix."""
    settings = Settings(xc="hf", basis=options.basis, basis_file=options.basis_file)
    system, xp = System.from_atoms(atoms, settings), device.xp
    pattern, positions = (
        PrimitivePairList(device, system, PAIR_THRESHOLD).pattern,
        device.asarray(system.positions),
    )
    distances = xp.linalg.norm(positions[pattern.rows] - positions[pattern.cols], axis=1)
    blocks = xp.searchsorted(pattern.offsets, xp.arange(pattern.size), "right") - 1
    return ShellPairs(device, system), AOMatrix(pattern, 0.1 * xp.exp(-0.7 * distances)[blocks])


def time_build(pairs, density, use_multipoles):
    """Return the packed matrix, the seconds of its build, and those of the set-up for the geometry."""
    clock = [time.perf_counter()]
    engine = CoulombEngine(pairs, density.pattern, False, use_multipoles)
    pairs.device.synchronize()
    clock.append(time.perf_counter())
    matrix = engine.compute_matrix(engine.expand_density(density), THRESHOLD).to_packed()
    pairs.device.synchronize()
    return matrix, time.perf_counter() - clock[1], clock[1] - clock[0]


def run_series(device, name, sizes, options):
    warm_up = make_model(device, STRUCTURES[name](2), options)
    for use_multipoles in (False, True):
        time_build(*warm_up, use_multipoles)
    seconds, expected_seconds = {"direct sum": [], "multipoles": []}, 0.0
    for size, next_size in zip(sizes, [*sizes[1:], 0], strict=True):
        pairs, density = make_model(device, STRUCTURES[name](size), options)
        matrix, multipole_seconds, setup_seconds = time_build(pairs, density, True)
        seconds["multipoles"].append((size, multipole_seconds))
        direct_cell = error_cell = ""
        if expected_seconds <= options.direct_limit:
            expected, direct_seconds, _ = time_build(pairs, density, False)
            seconds["direct sum"].append((size, direct_seconds))
            direct_cell, error_cell = f"{direct_seconds:.3f}", f"{float(abs(matrix - expected).max()):.0e}"
            expected_seconds = direct_seconds * (next_size / size) ** 2
        print_row(
            f"{name} {size}",
            pairs.system.n_atoms,
            sum(len(x.records) for x in pairs.classes),
            f"{estimate_far_fraction(device, pairs.system):.2f}",
            "multipoles" if is_multipole_faster(pairs) else "direct",
            *(direct_cell, f"{multipole_seconds:.3f}", f"{setup_seconds:.3f}", error_cell),
        )
    for method, points in seconds.items():
        if len(points) > 1:
            size_ratio, time_ratio = np.divide(points[-1], points[-2])
            exponent = np.log(time_ratio) / np.log(size_ratio)
            yield f"{name}, {method}: N^{exponent:.2f} from {points[-2][0]} to {points[-1][0]}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("series", nargs="+")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--basis", default="6-31G")
    parser.add_argument("--basis-file", type=Path)
    parser.add_argument("--direct-limit", type=float, default=20.0, help="longer direct sums are skipped")
    arguments, exponents = parser.parse_args(), []
    print_row(*HEADINGS)
    print_row(*["---"] * len(HEADINGS))
    for series in arguments.series:
        name, sizes = series.split(":")
        exponents += run_series(
            get_device(arguments.device), name, list(map(int, sizes.split(","))), arguments
        )
    print("", *exponents, sep="\n")
