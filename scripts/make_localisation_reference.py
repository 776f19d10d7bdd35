"""Compute tests/lsdft/data/localisation/cp2k.json with CP2K.

Run `python scripts/make_localisation_reference.py CP2K_EXECUTABLE WORK_DIRECTORY`. Outputs that are already
in the work directory are reused.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

DATA_DIRECTORY = Path(__file__).parents[1] / "tests" / "lsdft" / "data" / "localisation"
# Each replaces the first in water_weights.inp.
WEIGHT_KEYWORDS = [
    "SHAPE_FUNCTION DENSITY",
    "SHAPE_FUNCTION GAUSSIAN",
    "USE_BOHR",
    "GAUSSIAN_SHAPE COVALENT",
    "GAUSSIAN_SHAPE COVALENT;USE_BOHR",
    "GAUSSIAN_SHAPE VDW",
    "GAUSSIAN_SHAPE SINGLE;GAUSSIAN_RADIUS 0.6",
    "GAUSSIAN_SHAPE USER;ATOMIC_RADII 0.7 0.4;USE_BOHR",
]
PATTERNS = {
    "energy": r"ENERGY\| Total FORCE_EVAL.*? (\S+)\n",
    "hubbard": r"DFT\+U energy: +(\S+)",
    "multiplier": r"Strength of constraint +: +(\S+)",
    "population": r"Current value of constraint +: +(\S+)",
}


def run_cp2k(executable: str, directory: Path, name: str, text: str) -> dict[str, object]:
    if not (output_path := directory / f"{name}.out").exists():
        (directory / f"{name}.inp").write_text(text)
        subprocess.run([executable, "-i", f"{name}.inp", "-o", output_path.name], cwd=directory, check=True)
    output = output_path.read_text()
    values: dict[str, object] = {
        key: float(matches[-1])
        for key, pattern in PATTERNS.items()
        if (matches := re.findall(pattern, output))
    }
    if rows := re.findall(r"FORCES\| +\d+ +(\S+) +(\S+) +(\S+)", output):
        values["forces"] = [list(map(float, row)) for row in rows]
    return values


def main(executable: str, directory: Path) -> None:
    results = {
        name: run_cp2k(executable, directory, name, (DATA_DIRECTORY / f"{name}.inp").read_text())
        for name in ("water_hubbard", "nickel_oxide", "ethylene_dimer")
    }
    # Without the outer loop, CP2K prints the population of the unconstrained ground state.
    template = (DATA_DIRECTORY / "water_weights.inp").read_text().replace("MAX_SCF 50", "MAX_SCF 0")
    results["water_weights"] = {}
    for index, keywords in enumerate(WEIGHT_KEYWORDS):
        text = template.replace(WEIGHT_KEYWORDS[0], keywords.replace(";", "\n"))
        values = run_cp2k(executable, directory, f"water_weights{index}", text)
        results["water_weights"][keywords] = values["population"]
    (DATA_DIRECTORY / "cp2k.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
