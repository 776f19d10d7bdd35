"""PDB files.

ASE's reader drops formal charges. gemmi's stops at the first END of a trajectory, and reads 0,97 as 0.
Both infer elements from atom names.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from ase import Atoms

from lsdft.io.atom_names import infer_element
from lsdft.io.text import Species, build_atoms, parse_float, parse_species

CELL_COLUMNS = ((6, 15), (15, 24), (24, 33), (33, 40), (40, 47), (47, 54))
FORMAL_CHARGE = re.compile(r"(\d?)([-+])|([-+])(\d)")  # the standard is 1-, and some programs write -1


class AtomRecord(NamedTuple):
    name: str
    residue: str
    species: Species
    position: list[float]
    charge: int
    alternate_location: str


def parse_pdb(text: str, has_cell_override: bool) -> Iterator[Atoms]:
    """Yield each model, with the last cell before its end."""
    cell, records = None, []
    for line_number, line in enumerate([*text.split("\n"), "END"], start=1):
        record_name = line[:6].upper()
        try:
            if record_name == "CRYST1":
                cell = _parse_cell(line, has_cell_override)
            elif record_name.startswith(("ATOM", "HETATM")):
                records.append(_parse_atom(line))
            elif re.match(r"\s+(ATOM|HETATM)\s*\d", line, re.IGNORECASE):
                raise ValueError("the record is indented, and PDB has fixed columns. Remove the indentation")
        except ValueError as error:
            raise ValueError(f"line {line_number}: {error}") from error
        if record_name.startswith(("END", "MODEL")) and records:
            yield _build_model(records, cell)
            records = []


def _parse_cell(line: str, has_cell_override: bool) -> list[float] | None:
    parameters = [parse_float(line[start:stop].strip()) for start, stop in CELL_COLUMNS]
    if parameters[:3] in ([1, 1, 1], [0, 0, 0]):  # placeholders for no cell
        return None
    if not has_cell_override and "".join(line[55:66].upper().split()) not in ("", "P1"):
        raise ValueError(
            f"the file contains only the asymmetric unit of the space group {line[55:66].strip()}. Give the "
            "crystal as a CIF, or give --periodic none for a molecule"
        )
    return parameters


def _parse_atom(line: str) -> AtomRecord:
    if "\t" in line.rstrip() or len(line.rstrip()) < 54:
        raise ValueError("the record is truncated or has tabs. PDB needs coordinates in columns 31 to 54")
    name, residue, symbol = line[12:16].strip(), line[17:21].strip(), line[76:78].strip()
    charge = 0
    if match := FORMAL_CHARGE.fullmatch(line[78:].strip()):
        charge = int((match[2] or match[3]) + (match[1] or match[4] or "1"))
    elif re.search(r"[A-Za-z](\d?[-+]|[-+]\d)$", line[66:].rstrip()):
        raise ValueError("the element and charge are misaligned. PDB needs them in columns 77 to 80")
    return AtomRecord(
        name,
        residue,
        parse_species(symbol) if symbol.isalpha() else (infer_element(name, residue), None),
        [parse_float(line[start : start + 8].strip()) for start in (30, 38, 46)],
        charge,
        line[16].strip() if 0 < parse_float(line[54:60].strip() or "1") < 1 else "",
    )


def _build_model(records: list[AtomRecord], cell: list[float] | None) -> Atoms:
    names, residues, species, positions, charges, locations = zip(*records, strict=True)
    if len(set(locations) - {""}) > 1:
        raise ValueError(f"atoms have the alternate locations {sorted(set(locations) - {''})}. Keep one")
    atoms = build_atoms(species, positions, cell=cell, pbc=cell is not None)
    atoms.new_array("atomtypes", np.array(names))
    atoms.new_array("residuenames", np.array(residues))
    if any(charges):
        atoms.set_initial_charges(charges)
    return atoms
