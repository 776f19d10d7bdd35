"""Compute CP2K's energy for the README's example, which tests/test_docs.py compares with.

Run `python scripts/make_example_reference.py` with `cp2k.psmp` on the path. It takes about ten minutes.
"""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import ase.io

ROOT = Path(__file__).parents[1]
STRUCTURE = ROOT / "examples" / "water32.xyz"
OUTPUT = ROOT / "tests" / "data" / "water32-cp2k.json"
GUESS_CUTOFF = 300  # Rydberg; of a first run, whose orbitals save most steps at the full cutoff
CUTOFF = 1560  # Rydberg

CP2K_INPUT = """\
&GLOBAL
  RUN_TYPE ENERGY
&END
&FORCE_EVAL
  &DFT
    BASIS_SET_FILE_NAME BASIS_MOLOPT
    POTENTIAL_FILE_NAME GTH_POTENTIALS
    &QS
      EPS_DEFAULT 1e-12
    &END
    &MGRID
      CUTOFF {cutoff}
      REL_CUTOFF 60
      NGRIDS 5
    &END
    &SCF
      EPS_SCF 1e-5
      SCF_GUESS RESTART
    &END
    &XC
      &XC_FUNCTIONAL PBE
      &END
    &END
  &END
  &SUBSYS
    &CELL
      ABC {lengths}
    &END
    &TOPOLOGY
      COORD_FILE_FORMAT XYZ
      COORD_FILE_NAME {structure}
    &END
    &KIND DEFAULT
      BASIS_SET DZVP-MOLOPT-SR-GTH
      POTENTIAL GTH-PBE
    &END
  &END
&END
"""


def run_cp2k() -> str:
    """Return CP2K's log."""
    lengths = " ".join(map(str, ase.io.read(STRUCTURE).cell.lengths()))
    with tempfile.TemporaryDirectory() as directory:
        for cutoff in (GUESS_CUTOFF, CUTOFF):
            text = CP2K_INPUT.format(cutoff=cutoff, lengths=lengths, structure=STRUCTURE.resolve())
            Path(directory, "input.inp").write_text(text)
            subprocess.run(["cp2k.psmp", "-i", "input.inp", "-o", f"{cutoff}.log"], cwd=directory, check=True)
        return Path(directory, f"{CUTOFF}.log").read_text()


def parse_log(log: str) -> dict[str, object]:
    """Return the settings, and the energy in Hartree."""
    return {
        "source": f"{re.findall(r'CP2K version [0-9.]+', log)[0]}, PBE, DZVP-MOLOPT-SR-GTH, {CUTOFF} Ry",
        "energy": round(float(re.findall(r"(?m)ENERGY\| Total FORCE_EVAL.* (\S+)$", log)[-1]), 6),
    }


if __name__ == "__main__":
    OUTPUT.write_text(json.dumps(parse_log(run_cp2k())) + "\n")
