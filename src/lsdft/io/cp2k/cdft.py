"""The &CDFT section of a CP2K input: Hirshfeld constraints and their weights."""

from typing import Any

from ase import Atoms
from ase.units import Bohr

from lsdft.io.cp2k.syntax import Section, parse_atom_range, parse_expression
from lsdft.io.cp2k.units import LENGTHS

QUANTITIES = {"CHARGE": "electrons", "MAGNETIZATION": "spin", "ALPHA": "up", "BETA": "down"}
GAUSSIAN_SHAPES = {name: name for name in ("DEFAULT", "SINGLE", "VDW", "COVALENT", "USER")}
DEFAULT_GAUSSIAN_RADIUS = 3.0
MAX_TOLERANCE = 1e-3  # electrons
# In Angstrom, from H to Rn, as CP2K prints them with its kinds.
COVALENT_RADII = """
    0.32 0.93 1.23 0.90 0.82 0.77 0.75 0.73 0.72 0.71 1.54 1.36 1.18 1.11 1.06 1.02 0.99 0.98 2.03
    1.74 1.44 1.32 1.22 1.18 1.17 1.17 1.16 1.15 1.17 1.25 1.26 1.22 1.20 1.16 1.14 1.12 2.16 1.91
    1.62 1.45 1.34 1.30 1.27 1.25 1.25 1.28 1.34 1.48 1.44 1.41 1.40 1.36 1.33 1.31 2.35 1.98 1.69
    1.65 1.65 1.64 1.63 1.62 1.85 1.61 1.59 1.59 1.58 1.57 1.56 1.56 1.56 1.44 1.34 1.30 1.28 1.26
    1.27 1.30 1.34 1.49 1.48 1.47 1.46 1.46 1.45 1.50
"""
VAN_DER_WAALS_RADII = """
    1.09 1.40 1.82 1.53 1.92 1.70 1.55 1.52 1.47 1.54 2.27 1.73 1.84 2.10 1.80 1.80 1.75 1.88 2.75
    2.31 2.11 1.76 1.61 1.54 1.52 1.51 1.50 1.63 1.40 1.39 1.87 2.11 1.85 1.90 1.85 2.02 3.03 2.49
    2.16 1.92 1.75 1.67 1.63 1.61 1.61 1.63 1.72 1.58 1.93 2.17 2.06 2.06 1.98 2.16 3.43 2.68 2.24
    2.18 2.19 2.18 2.20 2.16 2.16 2.16 2.13 2.14 2.11 2.11 2.11 2.11 2.09 1.91 1.75 1.67 1.64 1.62
    1.63 1.75 1.66 1.55 1.96 2.02 2.07 1.97 2.02 2.20
"""


def read_cdft(cdft: Section, atoms: Atoms, settings: dict[str, Any]) -> None:
    line = cdft.get_keyword("TYPE_OF_CONSTRAINT")
    if not (line and line.parse_choice({"NONE": False, "HIRSHFELD": True})):
        cdft.lines, cdft.sections = [], []
        return
    outer = cdft["OUTER_SCF"]
    loop_type, max_scf = outer.get_keyword("TYPE"), outer.get_keyword("MAX_SCF")
    is_optimised = outer.is_enabled and loop_type and loop_type.parse_str().upper() == "CDFT_CONSTRAINT"
    if not is_optimised or (max_scf and max_scf.parse_int() < 1):
        raise cdft.heading.make_error(
            "&CDFT with a fixed STRENGTH is not supported. Add &OUTER_SCF ON with TYPE CDFT_CONSTRAINT, and "
            "a MAX_SCF above 0"
        )
    if line := outer.get_keyword("EPS_SCF"):
        settings["cdft_tolerance"] = min(line.parse_float(), MAX_TOLERANCE)
    groups, line = cdft.get_sections("ATOM_GROUP"), cdft.get_keyword("TARGET")
    if not groups:
        raise cdft.heading.make_error("&CDFT needs an &ATOM_GROUP")
    targets = line.parse_floats(len(groups)) if line else [0.0] * len(groups)
    settings["cdft"] = [
        f"{_read_group(x, len(atoms))}:{target!r}" for x, target in zip(groups, targets, strict=True)
    ]
    settings["cdft_radii"] = _read_radii(cdft["HIRSHFELD_CONSTRAINT"], atoms)


def _read_group(group: Section, atom_count: int) -> str:
    """Return the quantity and the atoms of a constraint, in the syntax of `Settings.cdft`."""
    atom_line, line = group.get_keyword("ATOMS"), group.get_keyword("COEFF")
    if not (atom_line and line):
        raise group.heading.make_error("&ATOM_GROUP needs ATOMS and COEFF")
    ranges = atom_line.parse_values(lambda x: parse_atom_range(x, atom_count), max(len(atom_line.values), 1))
    numbers = [index + 1 for indices in ranges for index in range(atom_count)[indices]]
    runs: list[list[Any]] = []
    for number, coefficient in zip(numbers, line.parse_values(parse_expression, len(numbers)), strict=True):
        if runs and runs[-1][0] == coefficient and runs[-1][2] == number - 1:
            runs[-1][2] = number
        else:
            runs.append([coefficient, number, number])
    quantity = (
        line.parse_choice(QUANTITIES) if (line := group.get_keyword("CONSTRAINT_TYPE")) else "electrons"
    )
    return f"{quantity}:" + ",".join(f"{coefficient!r}*{first}-{last}" for coefficient, first, last in runs)


def _read_radii(section: Section, atoms: Atoms) -> list[str]:
    """Unless USE_BOHR is set, CP2K takes the number of a radius in Angstrom as a width in bohr."""
    line = section.get_keyword("SHAPE_FUNCTION")
    if line and line.parse_choice({"GAUSSIAN": False, "DENSITY": True}):
        return []
    shape = (
        line.parse_choice(GAUSSIAN_SHAPES) if (line := section.get_keyword("GAUSSIAN_SHAPE")) else "DEFAULT"
    )
    unit = 1.0 if section.parse_bool("USE_BOHR") and shape != "DEFAULT" else Bohr
    numbers = dict(zip(atoms.arrays["kind"].tolist(), atoms.numbers.tolist(), strict=True))
    if shape == "SINGLE":
        line = section.get_keyword("GAUSSIAN_RADIUS")
        radii = [line.parse_float(LENGTHS) if line else DEFAULT_GAUSSIAN_RADIUS] * len(numbers)
    elif shape == "USER":
        if not (line := section.get_keyword("ATOMIC_RADII")):
            raise section.heading.make_error("GAUSSIAN_SHAPE USER needs ATOMIC_RADII")
        radii = line.parse_floats(len(numbers), LENGTHS)
    else:
        table = (VAN_DER_WAALS_RADII if shape == "VDW" else COVALENT_RADII).split()
        if max(numbers.values()) > len(table):
            raise section.heading.make_error("there are no radii beyond Rn. Give GAUSSIAN_SHAPE USER")
        radii = [max(float(table[number - 1]), float(shape == "DEFAULT")) for number in numbers.values()]
    return [f"{name}:{radius * unit!r}" for name, radius in zip(numbers, radii, strict=True)]
