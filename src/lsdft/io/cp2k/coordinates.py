"""The coordinates of a CP2K input: rows of &COORD, or an XYZ, PDB or CIF file."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from ase import Atoms
from numpy.typing import NDArray

from lsdft.errors import InputError
from lsdft.io import cif, xyz
from lsdft.io.cp2k.syntax import Line, parse_expression
from lsdft.io.structures import note_frame_count, read_structure
from lsdft.io.text import check_file, read_text


@dataclass
class Coordinates:
    """`labels` select kinds, and `elements` are those that a file states besides.

    A CIF that symmetry expands has its `site_labels` and `cell` here. Its atoms are not in CP2K's order.
    """

    labels: list[str]
    positions: NDArray[np.float64]
    elements: list[str] | None = None
    site_labels: list[str] = field(default_factory=list)
    cell: NDArray[np.float64] | None = None


def parse_rows(rows: list[Line]) -> Coordinates:
    """The name and number of a molecule may follow the position."""
    positions = [Line(row.location, row.tokens[:4]).parse_values(parse_expression, 3) for row in rows]
    return Coordinates([row.tokens[0] for row in rows], np.reshape(positions, (-1, 3)))


def read_xyz(file: Path, notes: list[str]) -> Coordinates:
    check_file(file)
    frame = xyz.read_last_frame(file)
    note_frame_count(file, frame.frame_count, notes)
    return parse_rows([Line(f"{file}, line {line_number}", tokens) for line_number, tokens in frame.rows])


def read_single_structure(file: Path) -> Atoms:
    frame_notes: list[str] = []
    atoms = read_structure(file, frame_notes, has_cell_override=True)
    if frame_notes:
        raise InputError(f"{frame_notes[0]} CP2K would take the first, or merge them. Keep only one.")
    return atoms


def read_pdb(file: Path, _notes: list[str]) -> Coordinates:
    atoms = read_single_structure(file)
    if not atoms.has("atomtypes"):
        raise InputError(f"{file} is not a PDB file. Check COORD_FILE_FORMAT and the file's extension.")
    elements = atoms.get_chemical_symbols()
    labels = [name or element for name, element in zip(atoms.arrays["atomtypes"], elements, strict=True)]
    return Coordinates(labels, atoms.positions, elements)


def read_cif(file: Path, _notes: list[str]) -> Coordinates:
    """CP2K names kinds by type symbols, or else by site labels, and does not wrap sites into the cell."""
    atoms = read_single_structure(file)
    elements = atoms.get_chemical_symbols()
    blocks = (block for block in cif.parse_blocks(read_text(file)) if "_atom_site_fract_x" in block)
    block = next(blocks, {})
    labels = block.get("_atom_site_type_symbol") or block.get("_atom_site_label")
    if not labels:
        raise InputError(f"{file} needs a loop of atom sites with labels and fractional coordinates.")
    tags = [f"_atom_site_fract_{axis}" for axis in "xyz"]
    sites = np.array([[cif.parse_cif_number(value, tag) for value in block[tag]] for tag in tags]).T
    if len(labels) != len(atoms):
        return Coordinates(elements, atoms.positions, elements, labels, atoms.cell.array)
    shifts = (sites - atoms.get_scaled_positions(wrap=False)).round()
    return Coordinates(labels, atoms.positions + shifts @ atoms.cell.array, elements)


READERS = {"XYZ": read_xyz, "PDB": read_pdb, "CIF": read_cif, "OFF": None}  # by COORD_FILE_FORMAT
