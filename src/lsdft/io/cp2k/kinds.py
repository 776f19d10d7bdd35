"""The &KIND sections of a CP2K input: each atom's element, mass, moment, parameters and Hubbard U."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.data import atomic_masses, atomic_numbers, chemical_symbols

from lsdft.errors import InputError
from lsdft.io.core_potential_files import read_core_potentials
from lsdft.io.cp2k.ignored_keywords import check_unread_entries
from lsdft.io.cp2k.inline_parameters import (
    INLINE_NAME,
    prepend_exponent_sets,
    read_inline_basis,
    read_inline_potential,
)
from lsdft.io.cp2k.parameter_files import read_basis_sets, read_pseudopotentials
from lsdft.io.cp2k.search_path import locate_file
from lsdft.io.cp2k.syntax import Section
from lsdft.io.cp2k.units import ENERGIES, MASSES
from lsdft.io.library import find_basis, find_pseudopotential, matches_name
from lsdft.io.text import parse_int, parse_species
from lsdft.settings.kind_choices import KindChoice
from lsdft.settings.localisation import SHELL_LETTERS
from lsdft.system.core_treatment import ALL_ELECTRON_NAMES

# CP2K's standard data files, whose common entries are in the built-in tables or the Basis Set Exchange.
# The first of each is CP2K's default.
STANDARD_BASIS_FILES = (
    "BASIS_SET",
    "BASIS_MOLOPT",
    "BASIS_MOLOPT_UCL",
    "BASIS_MOLOPT_UZH",
    "GTH_BASIS_SETS",
    "EMSL_BASIS_SETS",
    "BASIS_ADMM",
    "BASIS_ADMM_MOLOPT",
    "BASIS_ADMM_UZH",
    "BASIS_ADMM_AE",
)
STANDARD_POTENTIAL_FILES = (
    "POTENTIAL",
    "GTH_POTENTIALS",
    "GTH_SOC_POTENTIALS",
    "ALL_POTENTIALS",
    "POTENTIAL_UZH",
    "ECP_POTENTIALS",
)
ELEMENT_KEYWORDS = ("ELEMENT", "ELEMENT_SYMBOL")
ADMM_BASIS_KEYWORDS = ("AUX_FIT_BASIS_SET", "AUXILIARY_FIT_BASIS_SET", "AUX_FIT_BASIS")
POTENTIAL_KEYWORDS = ("POTENTIAL", "POT")
MASS_KEYWORDS = ("MASS", "ATOMIC_MASS", "ATOMIC_WEIGHT", "WEIGHT")

type DataFiles = list[Path | None]  # None stands for the built-in tables


def read_data_files(dft: Section, path: Path) -> tuple[DataFiles, DataFiles]:
    """Return the files of basis sets and of pseudopotentials."""
    return (
        _locate_data_files(dft, "BASIS_SET_FILE_NAME", STANDARD_BASIS_FILES, path),
        _locate_data_files(dft, "POTENTIAL_FILE_NAME", STANDARD_POTENTIAL_FILES, path),
    )


def _locate_data_files(dft: Section, keyword: str, standard_names: tuple[str, ...], path: Path) -> DataFiles:
    files: DataFiles = []
    for line in dft.get_keywords(keyword):
        file = locate_file(line.parse_str(), path)
        if not (file.is_file() or file.name.upper() in standard_names):
            raise line.make_error(f"there is no file {file}. Copy it there, or set CP2K_DATA_DIR")
        files.append(file if file.is_file() else None)
    default = locate_file(standard_names[0], path)
    return files or ([default, None] if default.is_file() else [None])


def rename_uzh_potentials(dft: Section, subsys: Section, potential_files: DataFiles) -> None:
    """The built-in GTH-PBE is that of GTH_POTENTIALS. POTENTIAL_UZH's differs, and has the alias GTH-GGA."""
    names = [Path(line.parse_str()).name.upper() for line in dft.get_keywords("POTENTIAL_FILE_NAME")]
    if names == ["POTENTIAL_UZH"] and potential_files == [None]:
        for kind in subsys.get_sections("KIND"):
            for line in (x for x in kind.lines if x.name in POTENTIAL_KEYWORDS):
                line.tokens[-1] = re.sub(r"(?i)^GTH-PBE(?=-Q|$)", "GTH-GGA", line.tokens[-1])


def read_kinds(
    subsys: Section, atoms: Atoms, data_files: tuple[DataFiles, DataFiles], path: Path, uses_admm: bool
) -> tuple[tuple[KindChoice, ...], list[str]]:
    """Set the atoms' elements, masses, moments and kind names. Return each name's choice, and `hubbard_u`."""
    sections: dict[str, Section] = {}
    for section in subsys.get_sections("KIND"):
        name = section.heading.parse_str().upper() if section.heading.values else "DEFAULT"
        if sections.setdefault(name, section) is not section:
            raise section.heading.make_error(f"&KIND {name} is given twice")
    uses_elements = subsys["TOPOLOGY"].parse_bool("USE_ELEMENT_AS_KIND")
    atom_keys = list(zip(atoms.arrays["kind"].tolist(), atoms.numbers.tolist(), strict=True))
    kinds: dict[str, KindChoice] = {}
    admm_bases: dict[str, tuple[str, Path | None]] = {}
    properties, unused_kinds, moments, hubbard_u = {}, dict(sections), {}, {}
    for label, file_number in sorted(set(atom_keys)):
        element, mass = _read_element(label, file_number, sections.get(label), path)
        # MASS applies only from the section that has the atom's label.
        line = sections[label].get_keyword(*MASS_KEYWORDS) if label in sections else None
        if line and line.parse_float(MASSES) >= 0:
            mass = line.parse_float(MASSES)
        name = label if label in sections and not uses_elements else element.upper()
        atomic_number = atomic_numbers[element]
        mass = atomic_masses[atomic_number] if mass is None else mass
        properties[label, file_number] = name, atomic_number, mass
        section_name = name if name in sections else "DEFAULT"
        if section_name not in sections:
            raise InputError(f"{path} has no &KIND {label}. Add one with its BASIS_SET and POTENTIAL.")
        unused_kinds.pop(section_name, None)
        if name not in kinds:
            moments[name] = _read_moment(sections[section_name])
            hubbard_u[name] = _read_hubbard_u(sections[section_name]["DFT_PLUS_U"])
            if uses_admm:
                admm = _read_admm_basis(sections[section_name], name)
                admm_bases[name] = admm, _select_file(data_files[0], read_basis_sets, element, admm)
            kinds[name] = _read_choice(sections[section_name], name, element, data_files)
    kinds |= {name: replace(kinds[name], admm=x, admm_file=file) for name, (x, file) in admm_bases.items()}
    names, numbers, masses = zip(*(properties[key] for key in atom_keys), strict=True)
    atoms.numbers, atoms.arrays["kind"] = np.array(numbers), np.array(names)
    atoms.set_masses(masses)
    if any(moments.values()):
        atoms.set_initial_magnetic_moments([moments[name] for name in names])
    subsys.sections = [s for s in subsys.sections if not any(s is other for other in unused_kinds.values())]
    # Without its own entry, a kind such as Ni2 would take that of its element.
    inheritors = {
        name for name, number, _ in properties.values() if hubbard_u.get(chemical_symbols[number].upper())
    }
    entries = [f"{name}:{entry or 's:0'}" for name, entry in hubbard_u.items() if entry or name in inheritors]
    # A ghost has no potential, but takes the treatment of the real atoms, and its grid from the default one.
    is_all_electron = any(x.pseudopotential in ALL_ELECTRON_NAMES for x in kinds.values() if not x.ghost)
    ghost_potential = ALL_ELECTRON_NAMES[0] if is_all_electron else None
    choices = tuple(replace(x, pseudopotential=ghost_potential) if x.ghost else x for x in kinds.values())
    return choices, entries


def _read_moment(kind: Section) -> float:
    """&BS overrides MAGNETIZATION. Its NEL is twice the change in the occupation of one spin."""
    line, section = kind.get_keyword("MAGNETIZATION"), kind["BS"]
    if not section.is_enabled:
        section.drop_sections("ALPHA", "BETA")
        return line.parse_float() if line else 0.0
    changes = []
    for channel in (section["ALPHA"], section["BETA"]):
        channel.get_keywords("L", "N")  # the guess chooses the shell by Hund's rule
        line = channel.get_keyword("NEL")
        changes.append(sum(line.parse_values(parse_int, max(len(line.values), 1))) if line else 0)
    return (changes[0] - changes[1]) / 2


def _read_hubbard_u(section: Section) -> str | None:
    """Return the shell and the energy, in the syntax of `Settings.hubbard_u`."""
    if not section.is_enabled:
        section.lines, section.sections = [], []
        return None
    shell, line = section.get_keyword("L"), section.get_keyword("U_MINUS_J", "U_EFF")
    if not (shell and line):
        raise section.heading.make_error("&DFT_PLUS_U needs L and U_MINUS_J; CP2K ignores U and J")
    letter = shell.parse_choice({str(index): letter for index, letter in enumerate(SHELL_LETTERS)})
    return f"{letter}:{energy!r}" if (energy := line.parse_float(ENERGIES)) else None


def _read_element(
    label: str, file_number: int, section: Section | None, path: Path
) -> tuple[str, float | None]:
    """Return the element, and the mass of an isotope or None.

    The precedence is: ELEMENT, a section named as an element, the coordinate file's element, the label.
    """
    line = section.get_keyword(*ELEMENT_KEYWORDS) if section else None
    if not line and file_number and not (section and label.capitalize() in atomic_numbers):
        return chemical_symbols[file_number], None
    try:
        return parse_species(line.parse_str() if line else label)
    except ValueError as error:
        if not section and re.match(r"[HBCNOFPS][A-Z](?![A-Z])", label):  # such as HA or CB2
            return label[0], None
        raise InputError(f"{path}: {error}. Give &KIND {label} the keyword ELEMENT.") from error


def _read_choice(
    kind: Section, name: str, element: str, data_files: tuple[DataFiles, DataFiles]
) -> KindChoice:
    for aliases in (ELEMENT_KEYWORDS, MASS_KEYWORDS):
        kind.get_keyword(*aliases)
    basis, potential, is_ghost = _read_basis_name(kind), _read_potential_name(kind), kind.parse_bool("GHOST")
    basis_text = read_inline_basis(kind, element)
    pseudo_text = None if is_ghost else read_inline_potential(kind, element, potential in ALL_ELECTRON_NAMES)
    kind.drop_sections("POTENTIAL")
    check_unread_entries(kind, "FORCE_EVAL/SUBSYS/KIND")  # other input may explain a missing name
    if basis and basis_text:  # CP2K joins the two
        named_basis = find_basis(element, basis, _select_file(data_files[0], read_basis_sets, element, basis))
        basis_text = prepend_exponent_sets(named_basis.exponent_sets, basis_text)
    basis, potential = INLINE_NAME if basis_text else basis, INLINE_NAME if pseudo_text else potential
    if basis is None or (potential is None and not is_ghost):
        raise kind.heading.make_error(f"&KIND {name} needs a {'BASIS_SET' if basis is None else 'POTENTIAL'}")
    basis_file = None if basis_text else _select_file(data_files[0], read_basis_sets, element, basis)
    choice = KindChoice(name, basis, potential, basis_file, None, is_ghost, basis_text, pseudo_text)
    if is_ghost or potential is None or potential in ALL_ELECTRON_NAMES:
        return choice
    if potential in list_core_potential_names([kind]):
        files = [
            file
            for file in data_files[1]
            if file and element in (read_core_potentials(file, potential) or ())
        ]
        return replace(choice, pseudo_file=files[0] if files else None)
    if not pseudo_text:
        choice = replace(
            choice, pseudo_file=_select_file(data_files[1], read_pseudopotentials, element, potential)
        )
    try:
        expected = find_basis(element, basis, choice.basis_source).valence
        valence = find_pseudopotential(element, potential, None, choice.pseudo_source).valence
    except InputError:  # raised again when the kind is loaded, unless an option replaces the name
        return choice
    if expected not in (None, valence):  # else the basis set's valence would select another entry than CP2K's
        raise kind.heading.make_error(
            f"{potential} has {valence} electrons for {element}, and {basis} was made for {expected}. "
            "Choose a basis set and a pseudopotential with the same q"
        )
    return choice


def _read_admm_basis(kind: Section, name: str) -> str:
    for section in kind.get_sections("BASIS"):
        if "".join(section.heading.values).upper() == "AUX_FIT":
            raise section.heading.make_error(
                "&BASIS AUX_FIT is not supported. Put the set in a basis set file"
            )
    line = kind.get_keyword(*ADMM_BASIS_KEYWORDS)
    if basis := _read_basis_name(kind, "AUX_FIT") or (line and line.parse_str().upper()):
        return basis
    raise kind.heading.make_error(f"&KIND {name} needs a BASIS_SET AUX_FIT for ADMM")


def _read_basis_name(kind: Section, basis_type: str = "ORB") -> str | None:
    """BASIS_SET takes [TYPE [FORM]] NAME. Lines of other types stay unread."""
    lines = [
        line
        for line in kind.lines
        if line.name == "BASIS_SET" and (line.values[0].upper() if line.values[1:] else "ORB") == basis_type
    ]
    if not lines:
        return None
    if len(lines) > 1:
        raise lines[1].make_error(
            f"the {'orbital' if basis_type == 'ORB' else basis_type} BASIS_SET is given twice"
        )
    line, values = lines[0], [value.upper() for value in lines[0].values]
    line.is_used = True
    if not values or values[1:-1] not in ([], ["GTO"]):
        raise line.make_error(
            f"BASIS_SET takes a name, which may follow {basis_type} or {basis_type} GTO. STO sets are not "
            "supported"
        )
    return values[-1]


def _read_potential_name(kind: Section) -> str | None:
    """POTENTIAL takes [TYPE] NAME."""
    line = kind.get_keyword(*POTENTIAL_KEYWORDS)
    if line is None or len(line.values) != 2:
        return line.parse_str().upper() if line else None
    potential_type, name = (value.upper() for value in line.values)
    if potential_type not in ("GTH", "ECP", "ALL"):
        raise line.make_error(
            f"the potential type {potential_type[:40]} is not supported. Use GTH, ECP or ALL"
        )
    return "ALL" if potential_type == "ALL" else name


def list_core_potential_names(kinds: list[Section]) -> list[str]:
    """Return the name of each POTENTIAL of the type ECP."""
    lines = [line for kind in kinds for line in kind.lines if line.name in POTENTIAL_KEYWORDS]
    return [x.values[1].upper() for x in lines if len(x.values) == 2 and x.values[0].upper() == "ECP"]


def _select_file(files: DataFiles, read_entries: Callable[..., list], element: str, name: str) -> Path | None:
    """Return the first user file that has the entry, or else None if `files` includes the built-in tables."""
    for file in files:
        if file and read_entries(file, lambda other, names: other == element and matches_name(names, name)):
            return file
    return None if None in files else files[0]
