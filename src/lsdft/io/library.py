"""Basis set and pseudopotential lookup: in a user file, the built-in tables or the Basis Set Exchange."""

import difflib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from lsdft.errors import InputError
from lsdft.io.basis_exchange import check_hamiltonian, find_bse_name, load_bse_basis, load_bse_roles
from lsdft.io.cp2k.parameter_files import Entry, read_basis_sets, read_pseudopotentials
from lsdft.settings.kind_choices import InlineFile
from lsdft.system.basis_set import ExponentSet
from lsdft.system.pseudopotential import Pseudopotential

VALENCE_SUFFIX = re.compile(r"-Q(\d+)$")
BASIS_SET_FILE_NAMES = re.compile(r"-(GTH|ALL)-(PADE|BLYP|PBE)\b|-ALL(ELECTRON)?$")  # such as DZVP-GTH-PADE
UZH_BASIS_NAME = re.compile(r"-MOLOPT-(PBE|GGA|SCAN|MGGA|PBE0|HYB)-")
ADMM_BASIS_NAME = re.compile(r"(AUG-)?(C?P?FIT\d|ADMM-)")
UZH_POTENTIAL_NAME = re.compile(r"GTH-(GGA|SCAN|MGGA|PBE0|HYB)\b")


@dataclass(frozen=True)
class BasisSet:
    """`valence` is the set's electron count. It and `all_electron` are None unless the name gives them."""

    element: str
    name: str
    exponent_sets: list[ExponentSet]
    valence: int | None
    all_electron: bool | None
    is_uzh: bool = False  # built in, from the file BASIS_MOLOPT_UZH


@cache
def _load_table(name: str) -> Any:
    return json.loads((files("lsdft") / "data" / name).read_bytes())["entries"]


def load_builtin_basis_sets(
    element: str, is_uzh: bool = False, is_admm: bool = False
) -> list[Entry[list[ExponentSet]]]:
    table = "basis_sets_admm.json" if is_admm else "basis_sets_uzh.json" if is_uzh else "basis_sets.json"
    return [
        Entry(element, entry["names"], [ExponentSet(**group) for group in entry["parameters"]])
        for entry in _load_table(table)
        if entry["element"] == element
    ]


def matches_name(names: list[str], name: str) -> bool:
    """Return whether `name` is among `names`, with or without their valence suffix."""
    return any(name in (alias, VALENCE_SUFFIX.sub("", alias)) for alias in names)


def _select_entry[T](entries: list[Entry[T]], name: str) -> Entry[T]:
    """Prefer an exact match of `name` to one without the valence suffix. Raise `InputError` if ambiguous."""
    exact_matches = [entry for entry in entries if name in entry.names]
    candidates = exact_matches or entries
    if any(entry.parameters != candidates[0].parameters for entry in candidates):
        choices = ", ".join(entry.names[0] for entry in candidates)
        raise InputError(
            f"{name} is ambiguous for {entries[0].element}: it could be {choices}. "
            f"Give just one of them the name {name} in its file."
        )
    return candidates[0]


def find_basis(element: str, name: str, file: Path | InlineFile | None) -> BasisSet:
    name = name.upper()
    is_uzh = file is None and bool(UZH_BASIS_NAME.search(name))
    if file is None:
        matches = [x for x in load_builtin_basis_sets(element, is_uzh) if matches_name(x.names, name)]
    else:
        matches = read_basis_sets(file, lambda e, names: e == element and matches_name(names, name))
    if matches:
        entry = _select_entry(matches, name)
        valences = [int(match[1]) for n in entry.names if (match := VALENCE_SUFFIX.search(n))]
        is_gth = bool(valences) or any("GTH" in alias for alias in entry.names)
        for alias in () if is_gth else entry.names:
            check_hamiltonian(alias)
        valence = valences[0] if valences else None
        return BasisSet(element, name, entry.parameters, valence, False if is_gth else None, is_uzh)
    if file is not None:
        raise InputError(f"{file} has no basis set {name} for {element}. Check --basis.")
    if bse_name := find_bse_name(name):
        return BasisSet(element, bse_name, load_bse_basis(element, bse_name), None, True)
    if BASIS_SET_FILE_NAMES.search(name):
        raise InputError(
            f"{name} is not in the built-in tables, which lack CP2K's file BASIS_SET. Give that file with "
            "--basis-file. For a CP2K input, put it beside the input, or set CP2K_DATA_DIR to its directory."
        )
    if not (load_bse_roles() or "GTH" in name):
        raise InputError(
            f"{name} is not a GTH basis set, and all-electron sets need the package basis_set_exchange. "
            "Install it, or give the set with --basis-file."
        )
    builtin_entries = load_builtin_basis_sets(element) + load_builtin_basis_sets(element, is_uzh=True)
    if not builtin_entries and "GTH" in name:
        raise InputError(
            f"There is no basis set for the element {element}. "
            "Check the symbol, or give a set with --basis-file."
        )
    known_names = sorted({VALENCE_SUFFIX.sub("", entry.names[0]) for entry in builtin_entries})
    if "GTH" not in name:
        known_names += [candidate for candidate, role in load_bse_roles().items() if role == "orbital"]
    suggestions = ", ".join(difflib.get_close_matches(name, known_names, n=4, cutoff=0))
    raise InputError(f"There is no basis set {name} for {element}. Try --basis with: {suggestions}.")


def find_admm_basis(
    element: str, name: str, valence: int, file: Path | None = None
) -> list[ExponentSet] | None:
    """Return the auxiliary set `name`, or else its variant for `valence` electrons, or None."""
    names = name.upper(), f"{name.upper()}-Q{valence}"
    if file:
        entries = read_basis_sets(
            file, lambda other, aliases: other == element and bool({*names} & {*aliases})
        )
    else:
        entries = load_builtin_basis_sets(element, is_admm=True)
    for alias in names:
        if matches := [entry for entry in entries if alias in entry.names]:
            return _select_entry(matches, alias).parameters
    return None


def _load_pseudopotentials(
    element: str, family: str, file: Path | InlineFile | None
) -> list[Entry[Pseudopotential]]:
    if file is not None:
        return read_pseudopotentials(file, lambda e, names: e == element and matches_name(names, family))
    table = "pseudopotentials_uzh.json" if UZH_POTENTIAL_NAME.match(family) else "pseudopotentials.json"
    return [
        Entry(element, entry["names"], Pseudopotential(**entry["parameters"]))
        for entry in _load_table(table)
        if entry["element"] == element and matches_name(entry["names"], family)
    ]


def select_family(basis: BasisSet, families: Sequence[str], file: Path | InlineFile | None) -> str:
    """Return the first of `families` that has a pseudopotential for `basis`, or else the last."""
    for family in families[:-1]:
        entries = _load_pseudopotentials(basis.element, family, file)
        if any(basis.valence in (None, entry.parameters.valence) for entry in entries):
            return family
    return families[-1]


def find_pseudopotential(
    element: str, family: str, valence: int | None, file: Path | InlineFile | None
) -> Pseudopotential:
    """Return the pseudopotential of `element` in a `family` such as GTH-PBE, with `valence` electrons."""
    family = family.upper()
    name = family if valence is None or VALENCE_SUFFIX.search(family) else f"{family}-Q{valence}"
    entries = _load_pseudopotentials(element, family, file)
    matches = [entry for entry in entries if valence in (None, entry.parameters.valence)]
    if entries and not matches and VALENCE_SUFFIX.search(family):
        raise InputError(
            f"The basis set of {element} is for {valence} electrons, and is incompatible with {name}. "
            "Choose a basis set and a pseudopotential with the same q."
        )
    if not matches:
        raise InputError(
            f"There is no pseudopotential {name} for {element} in {file or 'the tables'}. "
            "Choose another --xc or --basis, or give one of that name with --pseudo-file."
        )
    return _select_entry(matches, name).parameters
