"""CP2K's input preprocessor: @SET, @IF, @INCLUDE, @XCTYPE, comments and continued lines."""

import re
from collections.abc import Iterator
from pathlib import Path

from lsdft.errors import InputError
from lsdft.io.cp2k.search_path import locate_file
from lsdft.io.text import MAX_ATOMS, MAX_FILE_BYTES, read_text

MAX_DEPTH = 32
MAX_INCLUDES = 1000
MAX_LINES = 3 * MAX_ATOMS
MAX_LINE_LENGTH = 100_000

VARIABLE = re.compile(r"\$\{(\w+)(?:-([^{}$]*))?\}|\$(\w+)")
UNCOMMENTED = re.compile(r"""(?:"[^"]*"|'[^']*'|[^!#])*""")
# The only section of CP2K's directory xc_section whose functional is implemented.
XC_TYPES = {"PBE": ("&XC", "&XC_FUNCTIONAL PBE", "&END", "&END")}


class Preprocessor:
    """`files` lists the files that were read."""

    def __init__(self) -> None:
        self.files: list[Path] = []
        self._variables: dict[str, str] = {}
        self._line_count = self._character_count = 0

    def expand_file(self, path: Path, parents: tuple[Path, ...] = ()) -> Iterator[tuple[str, str]]:
        """Yield the location and the text of each line. `parents` are the files that include this one."""
        self.files.append(path)
        parents, prefix = (*parents, path.resolve()), ""
        conditions: list[bool] = []
        has_inner_endif = False
        for line_number, raw_line in enumerate(read_text(path).split("\n"), start=1):
            location = f"{path}, line {line_number}"
            self._check_size(location, len(raw_line), line_count=1)
            text = prefix + _strip_comment(raw_line)
            if text.endswith("\\") and len(text) < MAX_LINE_LENGTH:
                prefix = text[:-1] + " "
                continue
            directive, argument = _split_first_token(text)
            # CP2K keeps a trailing comment as part of a value or a condition.
            raw_argument = _split_first_token(prefix + raw_line.strip())[1]
            directive, prefix, is_active = directive.upper(), "", all(conditions[-1:])
            if directive == "@IF":
                conditions.append(
                    is_active and _is_true(self._substitute_variables(raw_argument, location), location)
                )
                has_inner_endif &= not is_active
            elif directive == "@ENDIF":
                if not conditions:
                    raise InputError(f"{location}: @ENDIF has no @IF.")
                conditions.pop()
                has_inner_endif = not all(conditions[-1:])
            elif not text or directive == "@PRINT":
                continue
            elif not is_active:
                if has_inner_endif:
                    raise InputError(
                        f"{location}: CP2K ends a false @IF at the first @ENDIF, so it reads this line "
                        "although the outer @IF is false. Move it before the inner @IF."
                    )
            elif directive == "@SET":
                name, value = _split_first_token(self._substitute_variables(raw_argument, location))
                self._variables[name] = value
            elif directive in ("@INCLUDE", "@XCTYPE"):
                name = self._substitute_variables(argument, location).strip("\"' ")
                yield from self._include_file(directive, name, path, parents, location)
            elif directive.startswith("@"):
                raise InputError(
                    f"{location}: {directive[:40]} is not supported. The directives are @SET, @IF, @ENDIF, "
                    "@INCLUDE, @XCTYPE and @PRINT, with a space before any argument."
                )
            else:
                yield location, _strip_comment(self._substitute_variables(text, location))
        if conditions or prefix:
            raise InputError(f"{path} ends within {'an @IF' if conditions else 'a continued line'}.")

    def _include_file(
        self, directive: str, name: str, path: Path, parents: tuple[Path, ...], location: str
    ) -> Iterator[tuple[str, str]]:
        target = locate_file(f"xc_section/{name}.sec" if directive == "@XCTYPE" else name, path)
        if directive == "@XCTYPE" and not target.is_file():
            if name not in XC_TYPES:
                raise InputError(
                    f"{location}: @XCTYPE {name[:40]} needs the file {target}. "
                    f"Only {', '.join(XC_TYPES)} is built in."
                )
            return ((location, text) for text in XC_TYPES[name])
        if target.resolve() in parents:
            raise InputError(f"{location}: {directive} is recursive, as {target} includes itself.")
        if len(parents) > MAX_DEPTH or len(self.files) > MAX_INCLUDES:
            raise InputError(f"{location}: over {MAX_INCLUDES} @INCLUDEs, or {MAX_DEPTH} deep.")
        return self.expand_file(target, parents)

    def _check_size(self, location: str, character_count: int, line_count: int = 0) -> None:
        self._line_count += line_count
        self._character_count += character_count
        if character_count > MAX_LINE_LENGTH:
            raise InputError(f"{location}: a line is over the limit of {MAX_LINE_LENGTH:,} characters.")
        if self._line_count > MAX_LINES or self._character_count > MAX_FILE_BYTES:
            raise InputError(f"{location}: input is over {MAX_LINES:,} lines or {MAX_FILE_BYTES >> 20} MB.")

    def _substitute_variables(self, text: str, location: str) -> str:
        added_length = 0

        def get_value(match: re.Match[str]) -> str:
            nonlocal added_length
            name = match[1] or match[3]
            value = self._variables.get(name, match[2])
            if value is None:
                raise InputError(
                    f"{location}: the variable {name[:40]} has no @SET before it. Names are case-sensitive."
                )
            added_length += len(value)
            self._check_size(location, added_length)
            return value

        for _ in range(MAX_DEPTH):  # a default may hold another variable
            text, count = VARIABLE.subn(get_value, text)
            if not count:
                break
        return text


def _strip_comment(text: str) -> str:
    return UNCOMMENTED.match(text)[0].strip()  # type: ignore[index]


def _split_first_token(text: str) -> tuple[str, str]:
    tokens = [*text.split(None, 1), "", ""]
    return tokens[0], tokens[1]


def _is_true(condition: str, location: str) -> bool:
    """Parentheses delimit only a comparison, so `(0)` is true, as it is in CP2K."""
    left, *rest = re.split("(==|/=)", condition, maxsplit=1)
    if re.search(r"!=|&&|\|\||\.(AND|OR|NOT)\.|[=/]=.*[=/]=", condition, re.IGNORECASE):
        raise InputError(f"{location}: @IF takes one comparison with == or /=, and no other operator.")
    if not rest:
        return left.strip() not in ("", "0")
    operator, right = rest
    is_equal = left.split("(", 1)[-1].strip() == right.partition(")")[0].strip()
    return is_equal == (operator == "==")
