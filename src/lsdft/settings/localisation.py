"""The syntax of the options that localise charges: `hubbard_u`, `cdft` and `cdft_radii`; and of `ghost`.

`Settings` holds their entries as strings, which are the same in all interfaces and in checkpoints.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lsdft.errors import InputError

SHELL_LETTERS = "spdf"
MAX_HUBBARD_U = 100.0  # eV
# The factors of the electrons of spin up and spin down in each quantity. A charge also counts the ions.
SPIN_FACTORS = {"charge": (-1, -1), "electrons": (1, 1), "spin": (1, -1), "up": (1, 0), "down": (0, 1)}
ATOM_RANGE = re.compile(r"(?:([^*]+)\*)?(\d{1,9})(?:-(\d{1,9}))?")


@dataclass(frozen=True)
class HubbardU:
    """`name` is an element or an atom label, and `energy` is U - J in eV."""

    name: str
    angular_momentum: int
    energy: float

    @classmethod
    def parse(cls, text: str) -> "HubbardU":
        name, letter, energy = _split_fields(text, 3)
        if letter.lower() not in tuple(SHELL_LETTERS):
            raise ValueError("the shell must be s, p, d or f")
        if not abs(_parse_number(energy)) <= MAX_HUBBARD_U:
            raise ValueError(f"U is over the limit of {MAX_HUBBARD_U:g} eV")
        return cls(name.capitalize(), SHELL_LETTERS.index(letter.lower()), float(energy))

    def __str__(self) -> str:
        return f"{self.name}:{SHELL_LETTERS[self.angular_momentum]}:{self.energy!r}"


@dataclass(frozen=True)
class Constraint:
    """The sum of `quantity` over atoms is `target`. Each range is (coefficient, first, last), from atom 1."""

    quantity: str
    ranges: tuple[tuple[float, int, int], ...]
    target: float

    @classmethod
    def parse(cls, text: str) -> "Constraint":
        quantity, atoms, target = _split_fields(text, 3)
        if quantity.lower() not in SPIN_FACTORS:
            raise ValueError(f"the quantity must be one of {', '.join(SPIN_FACTORS)}")
        return cls(quantity.lower(), parse_atom_ranges(atoms), _parse_number(target))

    @property
    def needs_two_channels(self) -> bool:
        return len(set(SPIN_FACTORS[self.quantity])) == 2

    def __str__(self) -> str:
        ranges = (
            f"{coefficient!r}*" * (coefficient != 1) + str(first) + f"-{last}" * (last > first)
            for coefficient, first, last in self.ranges
        )
        return f"{self.quantity}:{','.join(ranges)}:{self.target!r}"


@dataclass(frozen=True)
class GaussianRadius:
    """The standard deviation, in Angstrom, of the Gaussian that replaces a free atom in Hirshfeld weights."""

    name: str
    radius: float

    @classmethod
    def parse(cls, text: str) -> "GaussianRadius":
        name, radius = _split_fields(text, 2)
        if not 0.05 <= _parse_number(radius) <= 10:
            raise ValueError("the radius must be from 0.05 to 10 Angstrom")
        return cls(name.capitalize(), float(radius))

    def __str__(self) -> str:
        return f"{self.name}:{self.radius!r}"


# The parser of each option's entries, and an example.
ENTRY_SYNTAX: dict[str, tuple[Callable[[str], object], str]] = {
    "hubbard_u": (HubbardU.parse, "Ni:d:6.0"),
    "cdft": (Constraint.parse, "charge:1-6:1 or spin:1-6,-1*7-12:1"),
    "cdft_radii": (GaussianRadius.parse, "C:0.4"),
}


def normalise_entries(option: str, value: Any) -> tuple[str, ...]:
    """Return canonical strings for one entry, a sequence of entries, or a mapping from their first fields.

    An entry is a string, or a sequence of its fields.
    """
    parse, example = ENTRY_SYNTAX[option]
    if isinstance(value, Mapping):
        value = value.items()
    elif isinstance(value, str) or not isinstance(value, Iterable):
        value = [] if value is None else [value]
    entries: dict[str, str] = {}
    for text in map(_join_fields, value):
        try:
            entry = str(parse(text))
        except ValueError as error:
            raise InputError(f"In {option} '{text[:80]}', {error}. Give one such as {example}.") from error
        if entries.setdefault(key := entry.rpartition(":")[0], entry) != entry:
            raise InputError(f"{option} has both {entries[key]} and {entry}. Remove one.")
    return tuple(entries.values())


def _join_fields(entry: Any) -> str:
    return ":".join(map(_join_fields, entry)) if isinstance(entry, list | tuple) else str(entry)


def _split_fields(text: str, count: int) -> list[str]:
    fields = "".join(text.split()).split(":")
    if len(fields) != count or not all(fields):
        raise ValueError(f"there must be {count} fields between colons")
    return fields


def _parse_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"'{text[:40]}' is not a finite number")
    return number


def parse_atom_ranges(text: str) -> tuple[tuple[float, int, int], ...]:
    """Return the sorted (coefficient, first, last) of ranges such as 1-6,-1*7-12, or raise `ValueError`."""
    ranges, previous_last = sorted(map(_parse_range, text.split(",")), key=lambda x: x[1]), 0
    for _, first, last in ranges:
        if first <= previous_last:
            raise ValueError(f"atom {first} is listed twice")
        previous_last = last
    return tuple(ranges)


def normalise_ghost_ranges(value: Any) -> str | None:
    """Only a string is accepted, since a list of integers could as well be counted from 0."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    try:
        if not isinstance(value, str) or "*" in value:
            raise ValueError("expected a string of atom ranges without coefficients")
        ranges = parse_atom_ranges(re.sub(r"\s*([,-])\s*", r"\1", value.strip()))
    except ValueError as error:
        raise InputError(f"In ghost {value!r:.80}, {error}. Give one such as '4-6,9'.") from error
    return ",".join(str(first) + f"-{last}" * (last > first) for _, first, last in ranges)


def _parse_range(text: str) -> tuple[float, int, int]:
    match = ATOM_RANGE.fullmatch(text)
    if not match or not 1 <= int(match[2]) <= int(match[3] or match[2]):
        raise ValueError(f"'{text[:40]}' is not an atom or an ascending range of atoms, counted from 1")
    if not (coefficient := _parse_number(match[1] or "1")):
        raise ValueError(f"the coefficient of '{text[:40]}' is 0")
    return coefficient, int(match[2]), int(match[3] or match[2])
