"""Times the analyses of a large cell of liquid water, after an SCF with LDA and 300 Ry.

    python benchmarks/frontier_orbitals.py [--device cpu|gpu] [--repeat A B C] [--count N] [--check]

The default repeats 32 molecules to 9,600 atoms. The atoms are displaced at random, so that the copies of an
orbital are not degenerate. Each analysis runs on a small cell first, to fill the compile cache. --check
compares the energies with those of a dense diagonalisation, which takes cubic time.
"""

import argparse
import time
from pathlib import Path
from unittest.mock import patch

import ase.io
import numpy as np
from ase.units import Bohr

from lsdft import LSDFT
from lsdft.scf import solvers
from lsdft.settings.options import DEVICES, Settings

WATER = Path(__file__).parents[1] / "examples" / "water32.xyz"
DISPLACEMENT = 0.01  # Angstrom


def run_analyses(atoms, arguments, echo):
    settings = {"xc": "lda", "cutoff": 300, "solver": "sign", "kpoints": 1}
    calculator = LSDFT(**settings, basis=arguments.basis, device=arguments.device)

    def measure_call(name, function, *values):
        start = time.perf_counter()
        result = function(*values)
        calculator.calculation.device.synchronize()
        peak = calculator.calculation.device.budget.get_peak_bytes() / 1e9
        echo(f"{name:<20}{time.perf_counter() - start:9.2f} s, peak so far {peak:.1f} GB", flush=True)
        return result

    echo(f"{len(atoms):,} atoms")
    measure_call("SCF", calculator.get_potential_energy, atoms)
    with patch.object(solvers, "MAX_DENSE_FUNCTIONS", 0):
        orbitals = measure_call("frontier orbitals", calculator.get_frontier_orbitals, atoms, arguments.count)
        for orbital in orbitals:
            field = measure_call(f"{orbital.label} on a grid", orbital.sample_values)
            norm = np.mean(field.to_array() ** 2) * atoms.get_volume() / Bohr**3
            echo(f"  {orbital.energy:.5f} eV, norm {norm:.5f}")
        measure_call("Hirshfeld charges", calculator.get_hirshfeld_charges)
        measure_call("projected DOS", calculator.get_density_of_states, atoms, 0.3, True)
    if arguments.check:
        with patch.object(solvers, "MAX_DENSE_FUNCTIONS", np.inf):
            pairs = zip(orbitals, calculator.get_frontier_orbitals(atoms, arguments.count), strict=True)
        echo(f"largest energy error {max(abs(x.energy - y.energy) for x, y in pairs):.1e} eV")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=DEVICES, default="auto")
    parser.add_argument("--basis", default=Settings.basis)
    parser.add_argument("--repeat", type=int, nargs=3, default=[4, 5, 5])
    parser.add_argument("--count", type=int, default=1)
    parser.add_argument("--check", action="store_true")
    arguments, cell = parser.parse_args(), ase.io.read(WATER)
    run_analyses(cell, arguments, lambda *values, **keywords: None)
    atoms = cell.repeat(arguments.repeat)
    atoms.rattle(DISPLACEMENT)
    run_analyses(atoms, arguments, print)


if __name__ == "__main__":
    main()
