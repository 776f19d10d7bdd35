"""Files of effective core potentials in CP2K's format: NWChem's entries, between `NAME` and `END`."""

from pathlib import Path

from lsdft.errors import InputError
from lsdft.io.cp2k.parameter_files import MAX_EXPONENT, MIN_EXPONENT
from lsdft.io.text import parse_float, parse_int, read_text
from lsdft.settings.kind_choices import InlineFile
from lsdft.system.core_potential import LOCAL_CHANNEL, MAX_CHANNEL, MAX_POWER, CorePotential

CHANNELS = {"UL": LOCAL_CHANNEL} | {x: index for index, x in enumerate("SPDFGHI"[: MAX_CHANNEL + 1])}
MAX_CORE_ELECTRON_COUNT = 118


def read_core_potentials(path: Path | InlineFile, name: str) -> dict[str, CorePotential] | None:
    """Return the potentials of the upper-case set `name` by element, or None if the file has no such set."""
    text = path.text if isinstance(path, InlineFile) else read_text(path)
    lines = [line.partition("#")[0].upper().split() for line in text.splitlines()]
    if [name] not in lines:
        return None
    entries: dict[str, tuple[int, dict[int, list[tuple[int, float, float]]]]] = {}
    rows, start = None, lines.index([name]) + 1
    for line_number, tokens in enumerate(lines[start:], start + 1):
        try:
            match tokens:
                case []:
                    pass
                case ["END", *_]:
                    return {x.capitalize(): CorePotential.from_rows(*entry) for x, entry in entries.items()}
                case [element, "NELEC", count] if element not in entries:
                    entries[element], rows = (parse_int(count, 0, MAX_CORE_ELECTRON_COUNT), {}), None
                case [element, letter] if element in entries and letter in CHANNELS:
                    if CHANNELS[letter] in entries[element][1]:
                        raise ValueError(f"the channel {letter} is given twice")
                    rows = entries[element][1][CHANNELS[letter]] = []
                case [power, exponent, coefficient] if rows is not None and power.isdigit():
                    if not MIN_EXPONENT <= parse_float(exponent) <= MAX_EXPONENT:
                        raise ValueError(f"exponents must lie between {MIN_EXPONENT:g} and {MAX_EXPONENT:g}")
                    rows.append(
                        (parse_int(power, 0, MAX_POWER + 2), parse_float(exponent), parse_float(coefficient))
                    )
                case _:
                    raise ValueError(
                        f"expected a new element and nelec, its channel ({', '.join(CHANNELS)}), or a "
                        f"power, an exponent and a coefficient, and found '{' '.join(tokens)[:60]}'"
                    )
        except ValueError as error:
            raise InputError(f"{path}, line {line_number}, in {name}: {error}. Correct the entry.") from error
    raise InputError(f"{path}: the set {name} has no line END, so it may be truncated.")
