"""Shared parts of the structure readers: size limits, numbers, atom labels and constraints."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, chemical_symbols
from numpy.typing import ArrayLike

from lsdft.errors import InputError

MAX_ATOMS = 2_000_000
MAX_FILE_BYTES = 1 << 28

FORTRAN_EXPONENT = re.compile(r"""(?<![^\s="'\[,])([+-]?(?:\d+(?:\.\d*)?|\.\d+))[dD](?=[+-]?\d+\b)""")
WATER_LABELS = {"Ow": "O", "Hw": "H"}
HYDROGEN_MASSES: dict[float, float] = {1: 1.00782503, 2: 2.01410178, 3: 3.01604928}  # by mass number
HYDROGEN_ISOTOPES = {"D": HYDROGEN_MASSES[2], "T": HYDROGEN_MASSES[3]}

type Species = tuple[str, float | None]  # the element, and the mass of an isotope


def check_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")


def read_text(path: Path) -> str:
    check_file(path)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MB for this file type.")
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def normalise_exponents(text: str) -> str:
    """Return `text` with Fortran's D exponents replaced by E."""
    return FORTRAN_EXPONENT.sub(r"\1e", text)


def parse_float(token: str) -> float:
    """Raise `ValueError` unless `token` is a finite number."""
    try:
        value = float(token.lower().replace("d", "e"))
    except ValueError:
        raise ValueError(f"'{token[:40]}' is not a number") from None
    if not math.isfinite(value):
        raise ValueError(f"'{token[:40]}' is not a finite number")
    return value


def parse_int(token: str, minimum: int = -MAX_ATOMS, maximum: int = 2**31) -> int:
    value = parse_float(token)
    if value % 1 or not minimum <= value <= maximum:
        raise ValueError(f"'{token[:40]}' is not an integer from {minimum} to {maximum}")
    return int(value)


def has_decimal_commas(text: str) -> bool:
    """Return whether `text` has both a comma between digits and numbers that are separated by spaces."""
    return bool(re.search(r"\d,\d", text) and re.search(r"\d\s+[-+.\d]", text))


def parse_species(label: str) -> Species:
    """Return the element of a label such as O, o, O1, O_a, OW or 8, and the mass if it names an isotope."""
    if label.isdecimal() and 0 < int(label[:4]) < len(chemical_symbols):
        return chemical_symbols[int(label)], None
    letters = re.split(r"[^A-Za-z]", label)[0].capitalize()
    if letters in HYDROGEN_ISOTOPES:
        return "H", HYDROGEN_ISOTOPES[letters]
    element = WATER_LABELS.get(letters, letters)
    if not atomic_numbers.get(element):
        raise ValueError(f"unknown element '{label[:20]}'")
    return element, None


def check_atom_count(count: int) -> None:
    if count > MAX_ATOMS:
        raise InputError(
            f"The system has {count:,} atoms, and the limit is {MAX_ATOMS:,}. Use a smaller one."
        )


def get_isotope_mass(element: str, mass_number: float) -> float:
    """Return the exact mass for hydrogen, and else `mass_number`, which is within 0.3% from lithium on."""
    return HYDROGEN_MASSES.get(mass_number, mass_number) if element == "H" else mass_number


def build_atoms(species: Sequence[Species], positions: ArrayLike, **keywords: Any) -> Atoms:
    """Return `Atoms(..., **keywords)`. Masses are set only if an entry of `species` has one."""
    atoms = Atoms([element for element, _ in species], np.reshape(positions, (-1, 3)), **keywords)
    if any(mass is not None for _, mass in species):
        atoms.set_masses([mass for _, mass in species])
    return atoms


def fix_coordinates(atoms: Atoms, is_fixed: np.ndarray) -> None:
    """Constrain the coordinates for which `is_fixed`, with one row per atom, is true."""
    from ase.constraints import FixAtoms, FixCartesian

    is_fixed = np.broadcast_to(is_fixed, (len(atoms), 3))
    constraints = []
    for mask in np.unique(is_fixed[is_fixed.any(axis=1)], axis=0):
        indices = np.flatnonzero((is_fixed == mask).all(axis=1))
        constraints.append(FixAtoms(indices) if mask.all() else FixCartesian(indices, mask))
    atoms.set_constraint(constraints)
