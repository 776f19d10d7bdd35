"""The &BASIS and &POTENTIAL sections of a CP2K &KIND, as entries of parameter files."""

from collections.abc import Callable

from lsdft.io.cp2k.parameter_files import read_basis_sets, read_pseudopotentials
from lsdft.io.cp2k.syntax import Section
from lsdft.settings.kind_choices import InlineFile
from lsdft.system.basis_set import ExponentSet

INLINE_NAME = "INLINE"


def read_inline_basis(kind: Section, element: str) -> str | None:
    """Return the text of the orbital basis set. Sections of other types are dropped."""
    sections = kind.get_sections("BASIS")
    kind.drop_sections("BASIS")
    for heading in (x.heading for x in sections if "".join(x.heading.values).upper() == "ORBITAL"):
        raise heading.make_error("CP2K ignores &BASIS ORBITAL. Write &BASIS ORB, or remove the section")
    sections = [x for x in sections if "".join(x.heading.values).upper() in ("", "ORB")]
    if len(sections) > 1:
        raise sections[1].heading.make_error("the orbital &BASIS is given twice")
    return _read_entry(sections[0], element, read_basis_sets) if sections else None


def prepend_exponent_sets(exponent_sets: list[ExponentSet], basis_text: str) -> str:
    """Return the text from `read_inline_basis` with further functions, as one set for each contraction."""
    header, count, *rows = basis_text.splitlines()
    new_sets = [
        f"1 {angular_momentum} {angular_momentum} {len(group.exponents)} 1\n"
        + "\n".join(f"{a!r} {c!r}" for a, c in zip(group.exponents, contraction, strict=True))
        for group in exponent_sets
        for angular_momentum, contraction in zip(group.angular_momenta, group.contractions, strict=True)
    ]
    return "\n".join([header, str(int(count.split()[0]) + len(new_sets)), *new_sets, *rows])


def read_inline_potential(kind: Section, element: str, is_all_electron: bool) -> str | None:
    """For all electrons, the section holds only the guess's occupations and a radius for GAPW."""
    section = kind["POTENTIAL"]
    return _read_entry(section, element, read_pseudopotentials) if section and not is_all_electron else None


def _read_entry(section: Section, element: str, read_entries: Callable[..., list]) -> str:
    """Return the rows below a header line, after checking that they parse."""
    heading, rows = section.heading, section.read_rows()
    if section.sections or not rows or not rows[0].tokens[0].isdigit():
        raise heading.make_error(f"&{heading.name} must hold only the numbers of an entry, without its names")
    text = "\n".join([f"{element} {INLINE_NAME}", *(" ".join(row.tokens) for row in rows)])
    read_entries(InlineFile(text, f"{heading.location}: &{heading.name}"), lambda *_: True)
    return text
