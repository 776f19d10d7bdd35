"""Time the dispersion energy with forces and stress on liquid water, against the atom count.

    python benchmarks/dispersion.py --repeat 1 --repeat 2 --repeat 5 --repeat 10 --device gpu

It also runs under mpirun. An untimed run compiles the kernels first. The energy per cell must not depend
on the size. `--library` also times the dftd3 package, which needs quadratic memory.
"""

import time
from pathlib import Path
from typing import Annotated

import ase.io
import typer

from blocksparse.backend import get_device
from blocksparse.parallel import get_communicator
from blocksparse.parallel.job import launched_comm
from lsdft.settings.options import Settings
from lsdft.system.derivatives import Derivatives
from lsdft.system.structure import System
from lsdft.terms.dispersion import Dispersion

WATER = Path(__file__).parents[1] / "examples" / "water32.xyz"
HEADINGS = ["Atoms", "Ha per cell", "Seconds", "ms per atom", "Peak GB", "dftd3, seconds"]


def time_library(system: System, variant: str) -> float:
    from dftd3 import interface

    start = time.perf_counter()
    damping = interface.RationalDampingParam if "bj" in variant else interface.ZeroDampingParam
    model = interface.DispersionModel(system.numbers, system.positions, system.cell, system.periodic)
    model.get_dispersion(damping(method="pbe", atm="atm" in variant), grad=True)
    return time.perf_counter() - start


def run_benchmark(
    repeat: Annotated[list[int], typer.Option(help="Cells along each axis. Repeatable.")],
    dispersion: str = "d3bj",
    device: str = "auto",
    library: bool = False,
) -> None:
    ranks, compute_device = get_communicator(launched_comm()), get_device(device)
    echo = print if ranks.rank == 0 else lambda *_, **__: None
    echo(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
    for index, count in enumerate([1, *repeat]):
        system = System.from_atoms(ase.io.read(WATER).repeat(count), Settings(kpoints=1), ranks)
        start, derivatives = time.perf_counter(), Derivatives(compute_device, system, True)
        energy = Dispersion(system, "pbe", dispersion).compute_energy(compute_device, derivatives)
        derivatives.compute_forces()
        seconds, peak_bytes = time.perf_counter() - start, compute_device.budget.get_peak_bytes()
        if index:
            library_seconds = f"{time_library(system, dispersion):.3g}" if library else ""
            echo(
                f"| {system.n_atoms} | {energy / count**3:.12f} | {seconds:.3g} | "
                f"{1e3 * seconds / system.n_atoms:.3g} | {peak_bytes / 1e9:.2f} | {library_seconds} |",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(run_benchmark)
