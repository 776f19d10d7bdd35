"""Basis set and pseudopotential files in CP2K's format."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ase.data import chemical_symbols

from lsdft.errors import InputError
from lsdft.io.text import parse_float, parse_int, read_text
from lsdft.settings.kind_choices import InlineFile
from lsdft.system.basis_set import ExponentSet
from lsdft.system.pseudopotential import Pseudopotential

MAX_LOCAL_COEFFICIENTS = 4
MAX_ANGULAR_MOMENTUM = 7
MIN_EXPONENT, MAX_EXPONENT = 1e-5, 1e12
MAX_COUNT = 1000  # of sets, exponents, contractions, projectors or electrons

type EntryPredicate = Callable[[str, list[str]], bool]  # of an entry's element and names


@dataclass(frozen=True)
class Entry[Parameters]:
    """One element's parameters, under a name and its aliases."""

    element: str
    names: list[str]
    parameters: Parameters


class _EntryReader:
    """The lines of one entry, read one at a time."""

    def __init__(self, header_line: int) -> None:
        self.line_number = header_line
        self.unread_lines: list[tuple[int, list[str]]] = []

    def read_tokens(self, count: int) -> list[str]:
        if not self.unread_lines:
            raise ValueError("the entry is truncated")
        self.line_number, tokens = self.unread_lines.pop(0)
        if len(tokens) < count:
            raise ValueError(f"expected {count} numbers, found {len(tokens)}")
        return tokens

    def check_end_of_entry(self) -> None:
        # Remaining numbers mean a wrong count, which would silently drop functions.
        if self.unread_lines and self.unread_lines[0][1][0][-1].isdigit():
            self.line_number = self.unread_lines[0][0]
            raise ValueError("the entry has more lines than its counts declare")


def _parse_floats(tokens: list[str], count: int) -> list[float]:
    if len(tokens) != count:
        raise ValueError(f"expected {count} values, found {len(tokens)}")
    return list(map(parse_float, tokens))


def _parse_count(token: str, minimum: int = 0) -> int:
    return parse_int(token, minimum, MAX_COUNT)


def _parse_basis(reader: _EntryReader) -> list[ExponentSet]:
    exponent_sets = []
    for _ in range(_parse_count(reader.read_tokens(1)[0], 1)):
        header = reader.read_tokens(5)
        l_min = parse_int(header[1], 0, MAX_ANGULAR_MOMENTUM)
        l_count = parse_int(header[2], l_min, MAX_ANGULAR_MOMENTUM) - l_min + 1
        exponent_count = _parse_count(header[3], 1)
        _parse_floats(header[4 : 4 + l_count], l_count)  # orbital labels may follow
        counts = list(map(_parse_count, header[4 : 4 + l_count]))
        if not any(counts):
            raise ValueError(f"the set '{' '.join(header)[:40]}' has no contraction")
        angular_momenta = [l_min + k for k, count in enumerate(counts) for _ in range(count)]
        width = 1 + len(angular_momenta)  # the format allows unused columns, and the standard files have some
        table = [_parse_floats(reader.read_tokens(1)[:width], width) for _ in range(exponent_count)]
        exponents, *contractions = map(list, zip(*table, strict=True))
        if min(exponents) <= 0 or not all(map(any, contractions)):
            raise ValueError("exponents must be positive, and no contraction may be all zeros")
        if min(exponents) < MIN_EXPONENT or max(exponents) > MAX_EXPONENT:
            raise ValueError(f"exponents must lie between {MIN_EXPONENT:g} and {MAX_EXPONENT:g}")
        exponent_sets.append(ExponentSet(exponents, angular_momenta, contractions))
    return exponent_sets


def _parse_pseudopotential(reader: _EntryReader) -> Pseudopotential:
    electrons = list(map(_parse_count, reader.read_tokens(1)))
    fields = reader.read_tokens(2)
    radius, coefficients = _parse_floats(fields[:1], 1)[0], _parse_floats(fields[2:], _parse_count(fields[1]))
    if radius <= 0 or len(coefficients) > MAX_LOCAL_COEFFICIENTS:
        raise ValueError(
            f"the local part has the radius {radius:g} and {len(coefficients)} coefficients, and needs a "
            f"positive radius and at most {MAX_LOCAL_COEFFICIENTS}"
        )
    channel_count, *flags = reader.read_tokens(1)
    has_spin_orbit = [flag.upper() for flag in flags[:1]] == ["SOC"]
    if channel_count.upper() == "NLCC":
        raise ValueError("non-linear core corrections are not supported")
    radii, couplings = [], []
    for angular_momentum in range(parse_int(channel_count, 0, MAX_ANGULAR_MOMENTUM + 1)):
        first = reader.read_tokens(2)
        size = _parse_count(first[1])
        upper_rows = [_parse_floats(reader.read_tokens(1) if i else first[2:], size - i) for i in range(size)]
        radii.append(_parse_floats(first[:1], 1)[0])
        if size and radii[-1] <= 0:
            raise ValueError(f"a projector has the radius {radii[-1]:g}, and needs a positive one")
        if has_spin_orbit and angular_momentum:  # these coefficients do not enter CP2K's SCF either
            for i in range(size):
                _parse_floats(reader.read_tokens(1), size - i)
        couplings.append([[upper_rows[min(i, j)][abs(i - j)] for j in range(size)] for i in range(size)])
    return Pseudopotential(electrons, radius, coefficients, radii, couplings)


def _read_entries[Parameters](
    path: Path | InlineFile, parse: Callable[[_EntryReader], Parameters], predicate: EntryPredicate
) -> list[Entry[Parameters]]:
    raw_entries: list[tuple[str, list[str], _EntryReader]] = []
    text = path.text if isinstance(path, InlineFile) else read_text(path)
    for line_number, line in enumerate(text.splitlines(), start=1):
        tokens = line.partition("#")[0].partition("!")[0].split()
        if len(tokens) > 1 and tokens[0].capitalize() in chemical_symbols:
            names = [token.upper() for token in tokens[1:]]
            raw_entries.append((tokens[0].capitalize(), names, _EntryReader(line_number)))
        elif tokens and raw_entries:
            raw_entries[-1][2].unread_lines.append((line_number, tokens))
    entries = []
    for element, names, reader in raw_entries:
        if predicate(element, names):
            try:
                entries.append(Entry(element, names, parse(reader)))
                reader.check_end_of_entry()
            except ValueError as error:
                raise InputError(
                    f"{path}, line {reader.line_number}, in {element} {names[0]}: {error}. "
                    "Correct the entry; the file must be in CP2K's format."
                ) from error
    return entries


def read_basis_sets(path: Path | InlineFile, predicate: EntryPredicate) -> list[Entry[list[ExponentSet]]]:
    """Return the basis sets of a file that satisfy `predicate`."""
    return _read_entries(path, _parse_basis, predicate)


def read_pseudopotentials(path: Path | InlineFile, predicate: EntryPredicate) -> list[Entry[Pseudopotential]]:
    """Return the pseudopotentials of a file that satisfy `predicate`."""
    return _read_entries(path, _parse_pseudopotential, predicate)
