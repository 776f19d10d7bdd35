"""Gaussian input files. ASE's reader ignores Units, and drops the charge, multiplicity and isotopes."""

import re
from collections.abc import Iterator

import numpy as np
from ase import Atoms, units
from ase.io.zmatrix import parse_zmatrix

from lsdft.io.text import Species, build_atoms, fix_coordinates, get_isotope_mass, parse_float, parse_species

UNITS_KEYWORD = re.compile(r"(?<![^\s,#/])UNITS?\s*(?:=?\s*\(([^)]*)\)|=\s*(\w+))")
CHARGE_LINE = re.compile(r"([-+]?\d+)[\s,]+(\d+)([\s,]+[-+]?\d+)*")  # further pairs are of fragments
CARTESIAN_ROW = re.compile(r"\w\S*([\s,]+-?\d)?([\s,]+[-+]?\d*\.\S*){3}")
VARIABLE = re.compile(r"([A-Z]\w*)[\s=,]+([-+]?[\d.][^\s,]*)(?:[\s,]+[A-Z]\b.*)?")
VARIABLE_HEADING = re.compile(r"(VARIABLES|CONSTANTS):?")
FREEZE_CODES = ("0", "-1")


def parse_gaussian(text: str) -> Iterator[Atoms]:
    """Yield the molecule of each job that has one."""
    for job in re.split(r"(?m)^\s*--LINK1--.*", text.upper()):
        job = re.sub(r"!.*", "", re.sub(r"(?m)^[ \t]*!.*\n", "", job))
        blocks = re.split(r"\n\s*\n", job.strip())
        sections = [[line.strip() for line in block.split("\n")] for block in blocks]
        route = re.search(r"(?ms)^[ \t]*#.*?(?=\n\s*\n|\Z)", job)
        for index, (first, *rows) in enumerate(sections):
            if rows and (match := CHARGE_LINE.fullmatch(first)):
                atoms = _parse_molecule(rows, sections[index + 1 :], route[0] if route else "")
                atoms.info |= {"charge": int(match[1]), "multiplicity": int(match[2])}
                yield atoms
                break
        else:
            if job.strip() and not (route and re.search(r"CHECK|CHK", route[0])):
                raise ValueError("expected a blank line, then the charge and multiplicity, then the atoms")


def _parse_units(route: str) -> tuple[float, str]:
    """Return the unit of length in Angstrom, and the unit of angles."""
    length_unit, angle_unit = 1.0, "degrees"
    for option in re.findall(r"\w+", " ".join(map("".join, UNITS_KEYWORD.findall(route)))):
        if option in ("AU", "BOHR", "BOHRS"):
            length_unit = units.Bohr
        elif option.startswith("RAD"):
            angle_unit = "radians"
        elif not option.startswith(("ANG", "DEG")):
            raise ValueError(f"Units={option[:20]} is unknown. Choose from: Ang, AU, Bohr, Deg, Rad")
    return length_unit, angle_unit


def _parse_molecule(lines: list[str], later_sections: list[list[str]], route: str) -> Atoms:
    if later_sections and CARTESIAN_ROW.fullmatch(later_sections[0][0]):
        raise ValueError(f"a blank line ends the molecule before '{later_sections[0][0][:80]}'. Remove it")
    end = next((i for i, line in enumerate(lines) if VARIABLE_HEADING.fullmatch(line)), len(lines))
    definitions = lines[end:] + [line for section in later_sections[:2] for line in section]
    # The first definition takes precedence: a later basis set has lines such as C 0.
    variables = {match[1]: match[2] for line in definitions[::-1] if (match := VARIABLE.fullmatch(line))}
    labels, species, rows = zip(*map(_parse_atom_row, lines[:end]), strict=True)
    length_unit, angle_unit = _parse_units(route)
    is_fixed = np.array([len(row) == 4 and row[0] == "-1" for row in rows])
    positions = length_unit * _compute_positions(labels, rows, variables, angle_unit)
    vectors = positions[[label == "TV" for label in labels]]
    mask = np.array([entry is not None for entry in species])
    atoms = build_atoms(
        list(filter(None, species)),
        positions[mask],
        cell=np.pad(vectors, ((0, 3 - len(vectors)), (0, 0))),
        pbc=np.arange(3) < len(vectors),
    )
    fix_coordinates(atoms, is_fixed[mask, None])
    return atoms


def _parse_atom_row(line: str) -> tuple[str, Species | None, list[str]]:
    """Return the label, the species (None for a dummy atom or a cell vector) and the other fields."""
    label, *fields = re.findall(r"[^\s,]+", re.sub(r"\(.*?\)", " ", line))
    if "." not in line and re.search(r"\d,\d", line) and re.search(r"\s-?[\d,]*\d\s+-?\d", line):
        raise ValueError(f"'{line[:80]}' may have decimal commas. Write decimal points")
    if re.search(r"(^|-)BQ|\bZNUC\b", line):
        raise ValueError(
            f"ghost atoms and nuclear charges, as in '{line[:80]}', are not supported. Remove them"
        )
    if re.fullmatch(r"X\d*|-1|TV", label):
        return label, None, fields
    element, mass = parse_species(label.partition("-")[0])
    if isotope := re.search(r"\bISO\s*=\s*([\d.]+)", line):
        mass = get_isotope_mass(element, parse_float(isotope[1]))
    return label, (element, mass), fields


def _compute_positions(
    labels: tuple[str, ...], rows: tuple[list[str], ...], variables: dict[str, str], angle_unit: str
) -> np.ndarray:
    """Return positions in the file's unit of length, from Cartesian rows or a Z-matrix."""

    def evaluate_token(token: str) -> float:
        if (name := token.lstrip("+-")) in variables:
            return parse_float(variables[name]) * (-1 if token[0] == "-" else 1)
        return parse_float(token)

    if rows[0]:
        coordinates = [row[1:] if len(row) == 4 and row[0] in FREEZE_CODES else row for row in rows]
        for label, row in zip(labels, coordinates, strict=True):
            if len(row) != 3:
                raise ValueError(
                    f"expected x, y and z after {label[:20]}, found '{' '.join(row)[:80]}'. "
                    "ONIOM layers and Z-matrix rows among Cartesian rows are not supported"
                )
        return np.array([list(map(evaluate_token, row)) for row in coordinates])
    zmatrix = []
    for index, (label, row) in enumerate(zip(labels, rows, strict=True)):
        if label == "TV" or len(row := row[:6] if row[6:] == ["0"] else row) != 2 * min(index, 3):
            raise ValueError(f"row {index + 1} of the Z-matrix needs {min(index, 3)} pairs of atom and value")
        references = [labels.index(x) + 1 if not x.isdecimal() and x in labels else x for x in row[::2]]
        pairs = (f"{atom} {evaluate_token(value)}" for atom, value in zip(references, row[1::2], strict=True))
        zmatrix.append(" ".join(["X", *pairs]))
    return parse_zmatrix(zmatrix, angle_units=angle_unit).positions
