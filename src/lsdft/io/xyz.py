"""Plain and extended XYZ files.

ASE's reader accepts no labels, blank lines or Fortran exponents, and is slow to import.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from ase import Atoms

from lsdft.errors import InputError
from lsdft.io.text import MAX_ATOMS, build_atoms, fix_coordinates, parse_float, parse_species
from lsdft.system.charge_spin import select_charge_spin_entries

DEFAULT_PROPERTIES = "species:S:1:pos:R:3"
COLUMN_WIDTHS = {
    "pos": (3,),
    "momenta": (3,),
    "masses": (1,),
    "move_mask": (1, 3),
    "kind": (1,),
    "initial_charges": (1,),
    "initial_magmoms": (1,),
}
COLUMN_ALIASES = {"z": "species", "numbers": "species", "symbols": "species", "positions": "pos"}
KEY_VALUE = re.compile(
    r"""(?<![^\s,;])["']?([^\s=,;"']+)["']?\s*=\s*"""
    r"""(?:"((?:\\.|[^"\\])*)"|'([^']*)'|(\[[-+\w\s.,\[\]]*\]|\{[^}]*\}|(?!\w+=)\S+))"""
)
BOOLEANS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}
CELL_PATTERN = re.compile(r"(?<!\bno )\b(cell|box|lattice|abc)\b", re.IGNORECASE)
CHARGE_SPIN_PATTERN = re.compile(
    r"^[-+]?\d[\s,]+[1-9]$|\b(charge|mult|multiplicity)[\s:]+[-+]?\d|\b(spin|uhf)[\s:]+\d", re.IGNORECASE
)
OTHER_UNITS = re.compile(r"(?<!/)\b(bohrs?|nm|fractional|scaled)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Frame:
    """The last structure of a file. `line_number` is that of its comment line; `vectors` are VEC rows."""

    comment: str
    line_number: int
    rows: list[tuple[int, list[str]]]
    frame_count: int
    vectors: list[list[str]]

    @cached_property
    def _entries(self) -> list[tuple[str, str]]:
        return [(key, "".join(value)) for key, *value in KEY_VALUE.findall(self.comment)]

    def get_value(self, key: str) -> str | None:
        return next((value for name, value in self._entries if name.lower() == key.lower()), None)

    def get_tokens(self, key: str) -> list[str] | None:
        value = self.get_value(key)
        return None if value is None else re.findall(r"[^\s,\[\]{}]+", value)

    @property
    def mentions_cell(self) -> bool:
        """Whether the comment appears to specify a cell in a non-standard form."""
        if self.get_value("pbc") is not None:
            return False
        is_numeric = re.fullmatch(r"[-+\d\s.,;eEdD]*", self.comment) and len(self.comment.split()) >= 3
        return bool(is_numeric or (CELL_PATTERN.search(self.comment) and re.search(r"\b\d", self.comment)))

    @property
    def charge_spin_entries(self) -> dict[str, str]:
        """The entries for the charge and the spin. The last of a repeated key is used, as by ASE's reader."""
        return select_charge_spin_entries(dict(self._entries))

    @property
    def mentions_charge_spin(self) -> bool:
        return bool(CHARGE_SPIN_PATTERN.search(self.comment)) and self.comment.split() != ["0", "1"]


def read_last_frame(path: Path) -> Frame:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return _parse_last_frame(enumerate(file, start=1))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f"Cannot read {path}: {error}.") from error


def _parse_last_frame(lines: Iterator[tuple[int, str]]) -> Frame:
    nonblank_lines, frame_count = (row for row in lines if row[1].strip()), 0
    vectors: list[list[str]] = []
    for start, header in nonblank_lines:
        token = header.split()[0]
        if frame_count and token.upper().startswith("VEC"):
            if token[3:] != str(len(vectors) + 1) or len(vectors) == 3 or len(header.split()) != 4:
                raise ValueError(f"line {start}: expected VEC1, VEC2 and VEC3 in order, each with 3 numbers")
            vectors.append(header.split()[1:])
            continue
        if not (token.isdecimal() and len(token) < 20 and (len(header.split()) < 4 or not frame_count)):
            raise ValueError(
                f"line {start} should give the number of atoms"
                + ", or the previous atom count is too small" * bool(frame_count)
            )
        if int(token) > MAX_ATOMS:
            raise ValueError(f"line {start} declares {token} atoms, and the limit is {MAX_ATOMS:,}")
        comment = next(lines, (0, ""))[1]
        rows, frame_count = list(islice(nonblank_lines, int(token))), frame_count + 1
        if len(rows) < int(token):
            raise ValueError(
                f"line {start} declares {token} atoms, and {len(rows)} follow the comment line. "
                "The file is truncated, or lacks that line"
            )
        frame, vectors = (comment.strip(), start + 1, rows), []
    if not frame_count:
        raise ValueError("the file contains no structure")
    comment, comment_line, rows = frame
    return Frame(comment, comment_line, [(index, text.split()) for index, text in rows], frame_count, vectors)


def convert_frame(frame: Frame, path: Path) -> Atoms:
    line_number = frame.line_number
    try:
        cell, pbc = _parse_cell(frame)
        columns = _parse_properties(frame.get_value("Properties") or DEFAULT_PROPERTIES)
        width = max(column.stop for column in columns.values())
        table: dict[str, list] = {name: [] for name in columns}
        for line_number, tokens in frame.rows:  # noqa: B007
            if len(tokens) < width:
                raise ValueError(f"expected {width} columns, found {len(tokens)}")
            for name, column in columns.items():
                table[name].append([CONVERTERS.get(name, parse_float)(token) for token in tokens[column]])
    except ValueError as error:
        raise InputError(f"Cannot read {path}, line {line_number}: {error}.") from error
    species = [row[0] for row in table["species"]]
    atoms = build_atoms(species, table["pos"], cell=cell, pbc=pbc)
    atoms.info |= frame.charge_spin_entries
    if table.get("masses"):
        atoms.set_masses(np.ravel(table["masses"]))
    if table.get("momenta"):
        atoms.set_momenta(table["momenta"])
    labels = np.ravel(table.get("kind") or [tokens[columns["species"].start] for _, tokens in frame.rows])
    if [label.capitalize() for label in labels] != atoms.get_chemical_symbols():
        atoms.new_array("kind", labels)
    for name in ("initial_charges", "initial_magmoms"):
        if table.get(name):
            atoms.new_array(name, np.ravel(table[name]))
    if table.get("move_mask"):
        fix_coordinates(atoms, ~np.array(table["move_mask"]))
    return atoms


def _parse_bool(token: str) -> bool:
    if token.lower() not in BOOLEANS:
        raise ValueError(f"'{token[:40]}' is neither T nor F")
    return BOOLEANS[token.lower()]


CONVERTERS = {"species": parse_species, "move_mask": _parse_bool, "kind": str}


def _parse_cell(frame: Frame) -> tuple[np.ndarray | None, list[bool]]:
    unit_name = frame.get_value("units") or frame.get_value("unit") or frame.get_value("length_unit") or ""
    if unit := OTHER_UNITS.search(unit_name if "=" in frame.comment else frame.comment):
        raise ValueError(
            f"the comment has '{unit[0]}', and XYZ files are in Angstrom. Convert the coordinates, or edit "
            "the comment"
        )
    lattice, pbc = frame.get_tokens("Lattice"), frame.get_tokens("pbc")
    if lattice is not None and len(lattice) != 9:
        raise ValueError(f"Lattice needs nine numbers within straight quotes, and has {len(lattice)}")
    if pbc is not None and len(pbc) not in (1, 3):
        raise ValueError('pbc needs one value, or three within straight quotes, such as "T T T"')
    cell = None if lattice is None else np.reshape(list(map(parse_float, lattice)), (3, 3))
    periodic_count = 0 if cell is None else 3
    if frame.vectors:
        periodic_count = len(frame.vectors)
        vectors = [list(map(parse_float, row)) for row in frame.vectors]
        if cell is None:
            cell = np.pad(vectors, ((0, 3 - periodic_count), (0, 0)))
        elif not np.allclose(cell[:periodic_count], vectors, atol=1e-4):
            raise ValueError("Lattice differs from the VEC rows. Remove one of them")
    if pbc is None:
        return cell, [axis < periodic_count for axis in range(3)]
    return cell, list(map(_parse_bool, pbc)) * (3 // len(pbc))


def _parse_properties(properties: str) -> dict[str, slice]:
    """Return the token range of each supported column."""
    tokens, columns, start = properties.lower().split(":"), {}, 0
    if len(tokens) % 3 or not all(width.isdecimal() and len(width) < 6 for width in tokens[2::3]):
        raise ValueError(f"Properties is '{properties[:80]}', and should have the form {DEFAULT_PROPERTIES}")
    for name, width in zip(tokens[::3], map(int, tokens[2::3]), strict=True):
        name = COLUMN_ALIASES.get(name, name)
        if name == "species" and width == 1:
            columns["species"] = slice(start, start + 1)
        elif name in COLUMN_WIDTHS:
            if width not in COLUMN_WIDTHS[name]:
                raise ValueError(f"Properties gives {name} {width} columns")
            columns[name] = slice(start, start + width)
        start += width
    if not {"species", "pos"} <= columns.keys():
        raise ValueError(f"Properties is '{properties[:80]}', and must name species and pos")
    return columns
