"""Run CP2K with tight settings, for the energies, forces and stress that the tests store."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ase import Atoms

CP2K_INPUT = """\
&GLOBAL
  RUN_TYPE ENERGY_FORCE
&END
&FORCE_EVAL
  STRESS_TENSOR ANALYTICAL
  &PRINT
    &FORCES
    &END
    &STRESS_TENSOR
      STRESS_UNIT GPa
    &END
  &END
  &DFT
    BASIS_SET_FILE_NAME BASIS_MOLOPT
    POTENTIAL_FILE_NAME GTH_POTENTIALS
    {dft}
    &QS
      EPS_DEFAULT 1e-12
    &END
    &MGRID
      CUTOFF {cutoff}
      REL_CUTOFF 60
      NGRIDS 5
    &END
    &SCF
      EPS_SCF {eps_scf}
      SCF_GUESS RESTART
      {scf}
    &END
    &XC
      &XC_FUNCTIONAL
        {functional}
      &END
    &END
  &END
  &SUBSYS
    &CELL
      {cell}
    &END
    &COORD
      {coordinates}
    &END
    &KIND DEFAULT
      BASIS_SET DZVP-MOLOPT-SR-GTH
      POTENTIAL GTH-PBE
    &END
  &END
&END
"""


def format_rows(labels: Sequence[str], rows: np.ndarray) -> str:
    return "\n".join(f"{label} {x} {y} {z}" for label, (x, y, z) in zip(labels, rows, strict=True))


def run_cp2k(
    command: str,
    atoms: Atoms,
    cutoffs: Sequence[int],
    functional: str,
    dft: str = "",
    scf: str = "",
    eps_scf: float = 1e-5,
) -> dict[str, object]:
    """Return the structure, the energy in Hartree, the forces in Hartree/bohr, and the stress as in `Result`.

    Each of `cutoffs`, in Rydberg, restarts from the one before. The strings are lines of their sections.
    """
    fields = {"functional": functional, "dft": dft, "scf": scf, "eps_scf": eps_scf}
    fields |= {
        "cell": format_rows("ABC", atoms.cell.array),
        "coordinates": format_rows(atoms.symbols, atoms.positions),
    }
    with tempfile.TemporaryDirectory() as directory:
        for cutoff in cutoffs:
            Path(directory, "input.inp").write_text(CP2K_INPUT.format(cutoff=cutoff, **fields))
            subprocess.run([command, "-i", "input.inp", "-o", f"{cutoff}.log"], cwd=directory, check=True)
        log = Path(directory, f"{cutoff}.log").read_text()
    forces = re.findall(r"(?m)^ FORCES\| +\d+ +(\S+) +(\S+) +(\S+) +\S+$", log)
    stress = re.findall(r"(?m)^ STRESS\| +[xyz] +(-?\d\S+) +(\S+) +(\S+)$", log)[:3]
    return {
        "source": f"{re.findall(r'CP2K version [0-9.]+', log)[0]}, {cutoff} Ry",
        "atoms": {
            "symbols": str(atoms.symbols),
            "positions": atoms.positions.tolist(),
            "cell": atoms.cell.tolist(),
        },
        "energy": round(float(re.findall(r"(?m)ENERGY\| Total FORCE_EVAL.* (\S+)$", log)[-1]), 8),
        "forces": np.array(forces, float).round(7).tolist(),
        "stress": (-np.array(stress, float)).round(4).tolist(),
    }
