"""Time a converged energy with forces on liquid water, and compare the forces with a Kohn-Sham build.

    python benchmarks/forces.py --repeat 2 --basis TZV2P-GTH --device gpu

The time runs from the atoms to the result. An untimed run of one cell compiles the kernels first.
"""

from pathlib import Path
from typing import Annotated

import ase.io
import typer

from lsdft.calculation import Calculation, Result
from lsdft.settings.options import Settings

WATER = Path(__file__).parents[1] / "examples" / "water32.xyz"
HEADINGS = [
    "Atoms",
    "Solver",
    "Ry",
    "Steps",
    "Ha per cell",
    "Total",
    "Solver step",
    "Build",
    "Forces",
    "In builds",
]


def format_row(repeat: int, result: Result) -> str:
    timings, steps = result.timings, result.scf_steps
    # The guess takes one more collocation, and the final energy one more potential.
    build = (timings["collocate"] + timings["potentials"]) / (steps + 1) + timings["integrate"] / steps
    seconds = (
        timings["total"],
        timings["density_matrix"] / steps,
        build,
        timings["forces"],
        timings["forces"] / build,
    )
    cells = [result.n_atoms, result.solver, f"{result.cutoff:g}", steps, f"{result.energy / repeat**3:.6f}"]
    return "| " + " | ".join([*map(str, cells), *(f"{value:.3g}" for value in seconds)]) + " |"


def main(
    structure: Annotated[Path, typer.Argument(exists=True)] = WATER,
    repeat: Annotated[list[int], typer.Option(help="Cells along each axis; repeatable.")] = [1],  # noqa: B006
    xc: str = "pbe",
    basis: str = Settings.basis,
    cutoff: float | None = None,
    solver: str = "auto",
    device: str = "auto",
) -> None:
    """Print a Markdown table. Times are in seconds."""
    atoms = ase.io.read(structure)
    settings = Settings(xc=xc, basis=basis, cutoff=cutoff, solver=solver, device=device, forces=True)
    first_seconds = Calculation(atoms, settings).run().timings["total"]
    print(f"The first run, including compilation, took {first_seconds:.1f} s.\n")
    print("| " + " | ".join(HEADINGS) + " |\n" + "|---" * len(HEADINGS) + "|")
    for count in repeat:
        print(format_row(count, Calculation(atoms.repeat(count), settings).run()), flush=True)


if __name__ == "__main__":
    typer.run(main)
