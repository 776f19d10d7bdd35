"""The syntax of CP2K's input: its sections, keywords and units."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lsdft.errors import InputError
from lsdft.io.cp2k.preprocessor import MAX_DEPTH, Preprocessor
from lsdft.io.text import MAX_ATOMS, has_decimal_commas, parse_float, parse_int

TOKEN = re.compile(r""""([^"]*)"|'([^']*)'|(\[[^\[\]]*\]|[^\s,;=]+)""")
TRUE, FALSE = ("T", "TRUE", ".TRUE.", "Y", "YES", "ON", "1"), ("F", "FALSE", ".FALSE.", "N", "NO", "OFF", "0")


def parse_expression(token: str) -> float:
    """Parse a number, or products and quotients such as 2*4.05/3, from left to right."""
    first, *rest = re.split("([*/])", token)
    value = parse_float(first)
    for operator, operand in zip(rest[::2], map(parse_float, rest[1::2]), strict=True):
        if operator == "/" and not operand:
            raise ValueError(f"'{token[:40]}' divides by zero")
        value = value * operand if operator == "*" else value / operand
    if not math.isfinite(value):
        raise ValueError(f"'{token[:40]}' is not a finite number")
    return value


def parse_atom_range(token: str, atom_count: int) -> slice:
    """Return the indices of an atom number, or of a range such as 1..6."""
    first, separator, last = token.partition("..")
    start = parse_int(first, 1, atom_count)
    return slice(start - 1, parse_int(last, start, atom_count) if separator else start)


@dataclass
class Line:
    """A keyword and its values, or the heading of a section. Reading one marks it as used."""

    location: str
    tokens: list[str]
    is_used: bool = False

    @property
    def name(self) -> str:
        return self.tokens[0].upper()

    @property
    def values(self) -> list[str]:
        return self.tokens[1:]

    def make_error(self, message: str) -> InputError:
        return InputError(f"{self.location}: {message}.")

    def parse_values[T](self, convert: Callable[[str], T], count: int = 1, start: int = 1) -> list[T]:
        tokens = self.tokens[start:]
        try:
            if len(tokens) != count:
                raise ValueError(f"expected {count} value{'s' * (count > 1)}, found {len(tokens)}")
            return list(map(convert, tokens))
        except ValueError as error:
            raise self.make_error(f"in {self.name[:40]}, {error}") from error

    def parse_str(self) -> str:
        return self.parse_values(str)[0]

    def parse_int(self, minimum: int = -MAX_ATOMS) -> int:
        return self.parse_values(lambda token: parse_int(token, minimum))[0]

    def parse_bool(self) -> bool:
        """A keyword without a value is true."""
        return not self.values or self.parse_choice(dict.fromkeys(TRUE, True) | dict.fromkeys(FALSE, False))

    def parse_choice[T](self, choices: Mapping[str, T]) -> T:
        token = self.parse_str().upper()
        if token not in choices:
            raise self.make_error(
                f"{self.name} {token[:40]} is not supported. Choose from: {', '.join(choices)}"
            )
        return choices[token]

    def parse_floats(self, count: int, units: Mapping[str, float] | None = None) -> list[float]:
        """The first of `units` is the default. A unit in brackets applies to the values that follow it."""
        units = units or {"": 1.0}
        factor, factors, tokens = next(iter(units.values())), [], [self.name]
        for token in self.values:
            if not token.startswith("["):
                tokens.append(token)
                factors.append(factor)
            elif (unit := token.strip("[] ").upper()) in units:
                factor = units[unit]
            else:
                raise self.make_error(f"the unit [{unit[:40]}] is not supported in {self.name}")
        values = Line(self.location, tokens).parse_values(parse_expression, count)
        return [value * factor for value, factor in zip(values, factors, strict=True)]

    def parse_float(self, units: Mapping[str, float] | None = None) -> float:
        return self.parse_floats(1, units)[0]


@dataclass
class Section:
    heading: Line
    lines: list[Line] = field(default_factory=list)
    sections: list["Section"] = field(default_factory=list)

    def __bool__(self) -> bool:
        """Return whether the input has this section."""
        return bool(self.heading.location)

    @property
    def is_enabled(self) -> bool:
        return bool(self) and not (self.heading.values and self.heading.values[0].upper() in FALSE)

    def get_sections(self, name: str) -> list["Section"]:
        matches = [section for section in self.sections if section.heading.name == name]
        for section in matches:
            section.heading.is_used = True
        return matches

    def __getitem__(self, name: str) -> "Section":
        """Return the unique subsection `name`, or an empty section."""
        matches = self.get_sections(name)
        if len(matches) > 1:
            raise matches[1].heading.make_error(f"&{name} is given twice")
        return matches[0] if matches else Section(Line("", [name]))

    def drop_sections(self, *names: str) -> None:
        """Remove subsections that have no effect, so that their content is not checked."""
        self.sections = [section for section in self.sections if section.heading.name not in names]

    def get_keywords(self, *aliases: str) -> list[Line]:
        matches = [line for line in self.lines if line.name in aliases]
        for line in matches:
            line.is_used = True
        return matches

    def get_keyword(self, *aliases: str) -> Line | None:
        matches = self.get_keywords(*aliases)
        if len(matches) > 1:
            raise matches[1].make_error(f"{aliases[0]} is given twice")
        return matches[0] if matches else None

    def parse_bool(self, *aliases: str) -> bool:
        line = self.get_keyword(*aliases)
        return line is not None and line.parse_bool()

    def read_rows(self) -> list[Line]:
        """Return the lines that have not been read as keywords, and mark them as used."""
        rows = [line for line in self.lines if not line.is_used]
        for line in rows:
            line.is_used = True
        return rows


def parse_input(path: Path) -> tuple[Section, list[Path]]:
    """Return the input as an unnamed root section, and the files that were read."""
    preprocessor, stack = Preprocessor(), [Section(Line(str(path), [""], is_used=True))]
    for location, text in preprocessor.expand_file(path):
        tokens = ["".join(groups) for groups in TOKEN.findall(text)]
        if not tokens:
            continue
        line = Line(location, tokens)
        if has_decimal_commas(text):
            raise line.make_error(f"'{text[:40]}' may have decimal commas. Use decimal points and spaces")
        if line.name == "&END":
            if len(stack) == 1:
                raise line.make_error("&END closes no section")
            if line.values and line.values[0].upper() != stack[-1].heading.name:
                raise line.make_error(
                    f"&END {line.values[0][:40]} is where &{stack[-1].heading.name[:40]} should end"
                )
            stack.pop()
        elif line.name.startswith("&"):
            if len(stack) > MAX_DEPTH:
                raise line.make_error(f"sections are nested over {MAX_DEPTH} deep")
            stack.append(Section(Line(location, [tokens[0][1:], *line.values])))
            stack[-2].sections.append(stack[-1])
        else:
            stack[-1].lines.append(line)
    if len(stack) > 1:
        raise stack[-1].heading.make_error(f"&{stack[-1].heading.name[:40]} has no &END")
    return stack[0], preprocessor.files
