"""Compute CP2K's meta-GGA energies, forces and stress, which tests/lsdft/test_meta_gga.py compares with.

Run `python scripts/make_meta_gga_reference.py [CP2K]`. The default of `CP2K` is `cp2k.psmp` on the path.
It computes only the cases that the file lacks.
"""

import json
import sys
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.build import bulk
from cp2k_oracle import run_cp2k

OUTPUT = Path(__file__).parents[1] / "tests" / "lsdft" / "data" / "meta-gga-cp2k.json"
CELL = [[4.1, 0.2, -0.3], [1.5, 3.9, 0.4], [-1.2, 1.0, 4.4]]
POSITIONS = [[0.1, 0.2, 0.3], [0.87, 0.25, 0.89], [-0.66, 0.1, 0.9]]
GUESS_CUTOFF = 400  # Rydberg; of a first run, whose orbitals save most steps at the full cutoff


def compute_case(command: str, atoms: Atoms, xc: str, multiplicity: int, cutoff: int) -> dict[str, object]:
    functional = f"&MGGA_X_{xc.upper()}\n&END\n&MGGA_C_{xc.upper()}\n&END"
    dft = f"UKS {multiplicity > 1}\nMULTIPLICITY {multiplicity}"
    case = run_cp2k(command, atoms, sorted({GUESS_CUTOFF, cutoff}), functional, dft, "EPS_DIIS 1.0")
    return case | {"settings": {"xc": xc, "multiplicity": multiplicity}}


def main(command: str = "cp2k.psmp") -> None:
    silicon = bulk("Si", cubic=True)
    silicon.positions = (silicon.positions + np.random.default_rng(0).normal(0, 0.05, (8, 3))).round(4)
    water = Atoms("OH2", POSITIONS, cell=CELL)
    cases = {  # the arguments of `compute_case`
        "water-tpss": (water, "tpss", 1, 2400),
        "water-r2scan": (water, "r2scan", 1, 2400),
        "amidogen-tpss": (Atoms("NH2", POSITIONS, cell=CELL), "tpss", 2, 2000),
        "si8-r2scan": (silicon, "r2scan", 1, 400),
        "si8-tpss": (silicon, "tpss", 1, 400),
    }
    results = json.loads(OUTPUT.read_text()) if OUTPUT.exists() else {}
    for name in [name for name in cases if name not in results]:
        results[name] = compute_case(command, *cases[name])
        lines = [f'"{key}": {json.dumps(result)}' for key, result in results.items()]
        OUTPUT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
