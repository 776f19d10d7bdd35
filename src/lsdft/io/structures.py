"""Structure input, with the options for the cell and the supercell."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ase import Atoms

from lsdft.errors import InputError
from lsdft.io import xyz
from lsdft.io.text import check_atom_count, check_file

XYZ_SUFFIXES = (".xyz", ".extxyz")


def read_structure(path: Path, notes: list[str], has_cell_override: bool = False) -> Atoms:
    """Read the last structure of a file in any format that ASE reads. Assumptions are appended to `notes`."""
    check_file(path)
    if path.suffix.lower() in XYZ_SUFFIXES:
        frame = xyz.read_last_frame(path)
        atoms, frame_count = xyz.convert_frame(frame, path), frame.frame_count
        has_pbc_key = frame.get_value("pbc") is not None
        if not (atoms.cell.any() or has_cell_override) and frame.mentions_cell:
            raise InputError(
                f'Line {frame.line_number} of {path} appears to specify a cell, but not as Lattice="...". '
                'Give the cell with --cell "A B C", or give --periodic none for a molecule.'
            )
        if frame.mentions_charge_spin:
            notes.append(
                f"Line {frame.line_number} of {path} appears to specify a charge or a spin, but only charge= "
                "and multiplicity= are read there. Use those, or give --charge and --multiplicity."
            )
    else:
        from lsdft.io.formats import read_last_frame

        (atoms, frame_count), has_pbc_key = read_last_frame(path, has_cell_override), False
    note_frame_count(path, frame_count, notes)
    if not (atoms.pbc.any() or has_pbc_key or has_cell_override):
        notes.append(f'{path} is treated as an isolated molecule. If it is periodic, give --cell "A B C".')
    return atoms


def can_state_boundaries(path: Path) -> bool:
    """Return whether the format of a structure file can say that an axis is not periodic."""
    if path.suffix.lower() in XYZ_SUFFIXES:
        return True
    from lsdft.io.formats import is_periodic_format

    return not is_periodic_format(path)


def note_frame_count(path: Path, frame_count: int, notes: list[str]) -> None:
    if frame_count > 1:
        notes.append(f"{path} contains {frame_count} structures, and the last is used.")


def set_cell(atoms: Atoms, cell: Sequence[float] | None, periodic: str | None) -> None:
    """`cell` is 1 or 3 lengths, 3 lengths and 3 angles, or 3 vectors. `periodic` lists axes, such as xy."""
    if cell is not None:
        if len(cell) not in (1, 3, 6, 9):
            raise InputError(f"The cell has {len(cell)} values. Give 1 or 3 lengths, 6 with angles, or 9.")
        if len(cell) < 9 and min(cell) <= 0:
            raise InputError(f"The cell's lengths and angles must be positive, and one is {min(cell):g}.")
        try:
            atoms.cell = np.reshape(cell, (3, 3)) if len(cell) == 9 else np.resize(cell, max(3, len(cell)))
        except (AssertionError, ValueError) as error:
            raise InputError(f"No cell has the three angles {list(cell[3:])}. Check them.") from error
        atoms.pbc = True
    if periodic is not None:
        if not re.fullmatch("none|(?=.)x?y?z?", periodic.lower()):
            raise InputError(f"Unknown periodic '{periodic}'. Choose from: xyz, xy, xz, yz, x, y, z, none.")
        atoms.pbc = [axis in periodic.lower() for axis in "xyz"]


def build_supercell(atoms: Atoms, repeat: int) -> Atoms:
    """Return `atoms` repeated `repeat` times along each periodic direction."""
    if repeat < 1:
        raise InputError(f"repeat is {repeat}. Give an integer from 1 up.")
    if repeat > 1 and not atoms.pbc.any():
        raise InputError('The structure is not periodic, so it cannot be repeated. Give it --cell "A B C".')
    check_atom_count(len(atoms) * repeat ** int(atoms.pbc.sum()))
    return atoms.repeat([repeat if periodic else 1 for periodic in atoms.pbc]) if repeat > 1 else atoms
