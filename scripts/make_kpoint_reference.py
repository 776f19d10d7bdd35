"""Compute CP2K's results on k-point meshes, which tests/lsdft/test_kpoints.py compares with.

Run `python scripts/make_kpoint_reference.py [CP2K [NAME ...]]`. The default of `CP2K` is `cp2k.psmp` on the
path. With names, only those cases are replaced.
"""

import json
import sys
from pathlib import Path

from ase import Atoms
from ase.build import bulk, graphene
from cp2k_oracle import run_cp2k

OUTPUT = Path(__file__).parents[1] / "tests" / "lsdft" / "data" / "kpoints-cp2k.json"
GUESS_CUTOFF = 400  # Rydberg; of a first run, whose density saves most steps at the full cutoff
EPS_SCF = 1e-8  # with density mixing, the error of CP2K's energy is of first order
MIXING = "MAX_SCF 100\n&MIXING\nMETHOD BROYDEN_MIXING\nALPHA 0.6\nBETA 0.5\n&END\n"
SMEARING = "ADDED_MOS {}\n&SMEAR\nMETHOD FERMI_DIRAC\nELECTRONIC_TEMPERATURE {}\n&END"


def displace_atom(atoms: Atoms) -> Atoms:
    """Give forces, and keep a mirror plane."""
    atoms.positions[-1] += [0.04, 0.04, 0.02]
    return atoms


def compute_case(
    command: str, atoms: Atoms, sizes: list[int], cutoff: int, temperature: int = 0
) -> dict[str, object]:
    """CP2K's Monkhorst-Pack meshes of even size are shifted."""
    moment = round(atoms.get_initial_magnetic_moments()[0])
    dft = "&KPOINTS\nSCHEME MONKHORST-PACK {} {} {}\nFULL_GRID ON\n&END".format(*sizes)
    dft += f"\nUKS\nMULTIPLICITY {moment + 1}" * bool(moment)
    scf = MIXING + SMEARING.format(12 if moment else -1, temperature) * bool(temperature)
    case = run_cp2k(command, atoms, sorted({GUESS_CUTOFF, cutoff}), "&PBE\n&END", dft, scf, EPS_SCF)
    case["atoms"]["magmoms"] = [moment] * len(atoms)
    shift = [0.5 * (size % 2 == 0) for size in sizes]
    return case | {"settings": {"kpoints": sizes, "kpoint_shift": shift, "temperature": temperature}}


def main(command: str = "cp2k.psmp", *names: str) -> None:
    sheet = graphene(vacuum=5.0)
    sheet.pbc = True
    systems = {
        "silicon": (displace_atom(bulk("Si")), [3, 3, 3], 400),
        "aluminium": (bulk("Al"), [4, 4, 4], 400, 1000),
        "graphene": (displace_atom(sheet), [5, 5, 1], 1000),
        "magnesia": (displace_atom(bulk("MgO", "rocksalt", 4.25)), [3, 3, 3], 4000),
        "iron": (bulk("Fe"), [5, 5, 5], 2000, 1000),
    }
    cases = json.loads(OUTPUT.read_text()) if names else {}
    for name in names or systems:
        cases[name] = compute_case(command, *systems[name])
        lines = (f'"{key}": {json.dumps(case)}' for key, case in cases.items())
        OUTPUT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
