"""The auxiliary basis set of a kind, in which ADMM computes exact exchange."""

import difflib
from dataclasses import dataclass
from pathlib import Path

from ase.data import atomic_numbers

from lsdft.errors import InputError
from lsdft.io.library import (
    ADMM_BASIS_NAME,
    VALENCE_SUFFIX,
    find_admm_basis,
    find_basis,
    load_builtin_basis_sets,
)
from lsdft.settings.kind_choices import KindChoice
from lsdft.settings.options import Settings
from lsdft.system.basis_set import Shell, build_shells

ORBITAL_BASIS_NAME = "orbital basis"
MAX_ANGULAR_MOMENTUM = 4  # of the two-electron integrals
# The candidates of `auto`, by ascending size.
GTH_NAMES = ("admm-dz", "admm-dzp", "admm-tzp")
ALL_ELECTRON_NAMES = ("admm-1", "admm-2", "admm-3")


@dataclass(frozen=True)
class AuxiliaryBasis:
    name: str
    shells: tuple[Shell, ...]

    @property
    def function_count(self) -> int:
        return sum(shell.size for shell in self.shells)


def load_auxiliary_basis(
    element: str,
    shells: tuple[Shell, ...],
    valence: int,
    is_gth: bool,
    choice: KindChoice,
    settings: Settings,
) -> AuxiliaryBasis | None:
    """Return the set for the orbital basis `shells` and `valence` electrons, or None without ADMM."""
    if not settings.uses_admm:
        return None
    name, orbital_basis = (choice.admm or settings.admm).lower(), AuxiliaryBasis(ORBITAL_BASIS_NAME, shells)
    if name == "off":
        return orbital_basis
    if name == "auto":
        return _choose_basis(element, orbital_basis, valence, is_gth)
    basis = _load_named_basis(element, name, valence, choice.admm_file or settings.admm_file)
    if (angular_momentum := max(x.angular_momentum for x in basis.shells)) > MAX_ANGULAR_MOMENTUM:
        raise InputError(
            f"The auxiliary basis set {name} has functions of angular momentum {angular_momentum} for "
            f"{element}, and the limit is {MAX_ANGULAR_MOMENTUM}. Choose a smaller set for --admm."
        )
    return basis


def _choose_basis(element: str, orbital_basis: AuxiliaryBasis, valence: int, is_gth: bool) -> AuxiliaryBasis:
    """Without a published set for this core, the kind keeps its orbital basis, which is exact."""
    names = GTH_NAMES if is_gth else ALL_ELECTRON_NAMES if valence == atomic_numbers[element] else ()
    candidates = [
        AuxiliaryBasis(name, build_shells(exponent_sets))
        for name in names
        if (exponent_sets := find_admm_basis(element, name, valence))
    ]
    size = orbital_basis.function_count
    if is_gth and candidates:  # these save primitives rather than functions
        return next((x for x in candidates if x.function_count >= size), candidates[-1])
    return next((x for x in reversed(candidates) if x.function_count <= size), orbital_basis)


def _load_named_basis(element: str, name: str, valence: int, file: Path | None) -> AuxiliaryBasis:
    if not (file or ADMM_BASIS_NAME.match(name.upper())):  # a small orbital basis set can serve too
        try:
            return AuxiliaryBasis(name, build_shells(find_basis(element, name, None).exponent_sets))
        except InputError:
            pass
    if exponent_sets := find_admm_basis(element, name, valence, file):
        return AuxiliaryBasis(name, build_shells(exponent_sets))
    subject = f"auxiliary basis set {name[:80]} for {element} with {valence} electrons"
    if file:
        raise InputError(f"{file} has no {subject}. Check --admm.")
    known_names = {
        VALENCE_SUFFIX.sub("", entry.names[0]).lower()
        for entry in load_builtin_basis_sets(element, is_admm=True)
    }
    suggestions = ", ".join(["auto", *difflib.get_close_matches(name, known_names - {name}, n=4, cutoff=0)])
    raise InputError(
        f"There is no {subject}. Try --admm with: {suggestions}; or give {element} its own admm under "
        f"[kinds.{element}] in a settings file."
    )
