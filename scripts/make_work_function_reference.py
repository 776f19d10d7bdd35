"""Writes CP2K's work function of an aluminium slab to tests/lsdft/data/analysis/aluminium.json.

python scripts/make_work_function_reference.py CP2K_EXECUTABLE
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from ase import Atoms
from ase.io.cube import read_cube_data
from ase.units import Hartree

OUTPUT = Path(__file__).parents[1] / "tests" / "lsdft" / "data" / "analysis" / "aluminium.json"
STRUCTURE = {"symbols": "Al2", "positions": [[0, 0, 0], [1.43, 1.43, 2.0]], "cell": [2.86, 2.86, 18.0]}
SETTINGS = {
    "xc": "lda",
    "basis": "DZVP-MOLOPT-SR-GTH",
    "cutoff": 200,
    "temperature": 3000,
    "kpoints": [5, 5, 1],
}
TEMPLATE = """\
&GLOBAL
  PROJECT slab
&END
&FORCE_EVAL
  &DFT
    BASIS_SET_FILE_NAME BASIS_MOLOPT
    POTENTIAL_FILE_NAME GTH_POTENTIALS
    &MGRID
      CUTOFF {cutoff}
      REL_CUTOFF 80
    &END
    &QS
      EPS_DEFAULT 1e-14
    &END
    &KPOINTS
      SCHEME MONKHORST-PACK {kpoints[0]} {kpoints[1]} {kpoints[2]}
    &END
    &SCF
      EPS_SCF 1e-7
      MAX_SCF 200
      ADDED_MOS 16
      &SMEAR
        METHOD FERMI_DIRAC
        ELECTRONIC_TEMPERATURE {temperature}
      &END
      &MIXING
        METHOD BROYDEN_MIXING
      &END
    &END
    &XC
      &XC_FUNCTIONAL PADE
      &END
    &END
    &PRINT
      &V_HARTREE_CUBE
        STRIDE 1
      &END
    &END
  &END
  &SUBSYS
    &CELL
      ABC {cell[0]} {cell[1]} {cell[2]}
    &END
    &COORD
{coordinates}
    &END
    &KIND Al
      BASIS_SET {basis}
      POTENTIAL GTH-PADE-q3
    &END
  &END
&END
"""


def main():
    atoms = Atoms(**STRUCTURE)
    coordinates = "\n".join(f"Al {x} {y} {z}" for x, y, z in atoms.positions)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "in.inp").write_text(
            TEMPLATE.format(coordinates=coordinates, **STRUCTURE, **SETTINGS)
        )
        log = subprocess.check_output([sys.argv[1], "-i", "in.inp"], cwd=directory, text=True)
        potential, _ = read_cube_data(next(Path(directory).glob("*.cube")))
    if "SCF run converged" not in log:
        sys.exit(log)
    fermi_level = float(re.findall(r"Fermi energy:\s+(\S+)", log)[-1]) * Hartree
    profile = potential.mean(axis=(0, 1)) * Hartree
    middle = round((atoms.get_center_of_mass(scaled=True)[2] + 0.5) * len(profile))
    values = {"fermi_level": fermi_level, "work_function": profile[middle] - fermi_level}
    version = re.search(r"CP2K version \S+", log)[0]
    reference = {"program": version, "structure": STRUCTURE, "settings": SETTINGS, "values_ev": values}
    OUTPUT.write_text(json.dumps(reference) + "\n")


if __name__ == "__main__":
    main()
