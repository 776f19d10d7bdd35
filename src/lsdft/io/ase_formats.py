"""ASE's structure readers, with checks and additions where they infer or discard information."""

import io
import re
from collections.abc import Iterator
from typing import Any

import ase.io
from ase import Atoms

from lsdft.io.atom_names import infer_element
from lsdft.io.espresso import parse_output_charge_spin
from lsdft.io.text import normalise_exponents, parse_float, parse_int

# ASE drops the charge and the multiplicity of these formats.
ELECTRON_PATTERNS = {
    "gaussian-out": r"(?m)^ Charge = *(?P<charge>-?\d+) Multiplicity = *(?P<multiplicity>\d+)"
    r"(?! in fragment)\b",
    "nwchem-in": r"(?im)^[ \t]*charge[ \t]+(?P<charge>\S+)",
}
# ASE assumes Angstrom.
NWCHEM_UNITS = re.compile(r"(?im)^[ \t]*(?:geometry|system)\b.*\bunits[ \t]+(?!an)(\w+)")


def read_ase_frames(name: str, format_name: str, text: str | None) -> Iterator[Atoms]:
    """Read `text`, or the file `name` if `text` is None."""
    source: str | io.StringIO = name
    charge_spin: dict[str, Any] = {}
    if text is not None:
        source = io.StringIO(_normalise_poscar(text) if format_name == "vasp" else text)
        source.name = name
        charge_spin = _parse_charge_spin(text, format_name)
        if format_name == "nwchem-in" and (unit := NWCHEM_UNITS.search(text)):
            raise ValueError(f"'units {unit[1][:20]}' is not supported. Convert the geometry to Angstrom")
    for atoms in ase.io.iread(source, ":", format_name, parallel=False, do_not_split_by_at_sign=True):
        if format_name == "gromacs":
            velocities = atoms.get_velocities()
            atoms.symbols = list(map(infer_element, atoms.arrays["atomtypes"], atoms.arrays["residuenames"]))
            if velocities.any():
                atoms.set_velocities(velocities)
        elif format_name.startswith("lammps") and not atoms.has("masses"):
            if (atoms.numbers == atoms.arrays.get("type")).all():
                raise ValueError("the file has atom types and no elements. Add their masses or elements")
        atoms.info |= charge_spin
        atoms.calc = None
        yield atoms


def _parse_charge_spin(text: str, format_name: str) -> dict[str, Any]:
    if format_name == "espresso-out":
        return parse_output_charge_spin(text)
    matches = list(re.finditer(pattern, text)) if (pattern := ELECTRON_PATTERNS.get(format_name)) else []
    return matches[-1].groupdict() if matches else {}


def _normalise_poscar(text: str) -> str:
    """Remove blank lines, except after the positions, where one starts the velocity block."""
    title, *lines = normalise_exponents(text).split("\n")
    indices = [index for index, line in enumerate(lines) if line.strip()]
    header = [lines[index].partition("!")[0].split() for index in indices[:7]]
    if len(header) < 7:
        raise ValueError("POSCAR is truncated before its positions")
    counts_row = 4 if header[4][:1] and header[4][0].isdecimal() else 5
    atom_count = sum(parse_int(token, 0) for token in header[counts_row])
    if counts_row == 5 and len(header[4]) < len(header[5]):
        raise ValueError(f"POSCAR has {len(header[4])} element symbols for {len(header[5])} atom counts")
    end = counts_row + 2 + lines[indices[counts_row + 1]].strip().lower().startswith("s") + atom_count
    if end > len(indices):
        raise ValueError(
            f"POSCAR declares {atom_count} atoms but has {atom_count + len(indices) - end} position lines"
        )
    for index in indices[1:4] + indices[end - atom_count : end]:
        if len([parse_float(token) for token in lines[index].split()[:3]]) < 3:
            raise ValueError(f"line {index + 2}: expected 3 coordinates, found '{lines[index][:80]}'")
    # Element symbols and the flags T and F must be capitalised.
    body = [lines[index].title() for index in indices[:end]]
    return "\n".join([title, *body, *lines[indices[end - 1] + 1 :], ""])
