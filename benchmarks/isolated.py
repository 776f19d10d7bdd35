"""Time a cluster of waters as an isolated molecule, and in periodic cells with more and more vacuum.

    python benchmarks/isolated.py --waters 4 --device cpu

All settings are the defaults. An untimed run of one molecule loads the kernels first.
"""

from pathlib import Path
from typing import Annotated

import ase.io
import numpy as np
import typer
from ase.units import Bohr
from structures import make_water_cluster

from lsdft.calculation import Calculation
from lsdft.settings.options import Settings

WATER = Path(__file__).parents[1] / "examples" / "water32.xyz"
HEADINGS = ["Boundaries", "Box in Angstrom", "Steps", "Ha", "Seconds", "Isolated / this"]


def main(
    waters: int = 4,
    vacuum: Annotated[list[float], typer.Option(help="Angstrom on each side; repeatable.")] = [3.0, 4.0],  # noqa: B006
    device: str = "auto",
) -> None:
    """Print a Markdown table."""
    liquid, settings = ase.io.read(WATER), Settings(device=device, kpoints=1)
    Calculation(make_water_cluster(liquid, 1), settings).run()
    print("| " + " | ".join(HEADINGS) + " |\n" + "|---" * len(HEADINGS) + "|")
    times = []
    for width in (None, *vacuum):
        atoms = make_water_cluster(liquid, waters)
        if width is not None:
            atoms.center(vacuum=width)
            atoms.pbc = True
        calculation = Calculation(atoms, settings)
        result = calculation.run()
        times.append(result.timings["total"])
        box = " x ".join(f"{x:.1f}" for x in np.linalg.norm(calculation.system.cell, axis=1) * Bohr)
        cells = "open" if width is None else "periodic", box, result.scf_steps, f"{result.energy:.6f}"
        print(f"| {' | '.join(map(str, cells))} | {times[-1]:.3g} | {times[0] / times[-1]:.2f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
