"""Selection between all electrons, effective core potentials and GTH pseudopotentials."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from ase.data import atomic_numbers
from scipy.linalg import block_diag

from lsdft.errors import InputError
from lsdft.io.basis_exchange import find_bse_name, load_bse_core_potential
from lsdft.io.ccecp import CCECP, load_ccecp
from lsdft.io.core_potential_files import read_core_potentials
from lsdft.io.library import BasisSet
from lsdft.settings.kind_choices import InlineFile
from lsdft.system.basis_set import Shell, build_shells
from lsdft.system.core_potential import CorePotential

ALL_ELECTRON_NAMES = ("ALL", "ALLELECTRON")  # potential names that select no pseudopotential
# Fractions of the hydrogen-like 1s energy. From boron on, GTH sets stay under 0.8.
MIN_CORE_FRACTION = 0.85
# STO-2G reaches 0.95. Valence sets reach 0.89 (def2 for lanthanides) and 0.93 (CRENBL for beryllium).
CERTAIN_CORE_FRACTION = 0.94
MAX_CORELESS_NUMBER = 4  # up to beryllium, GTH sets include the 1s shell
# The fraction does not detect these for H and He, or for uncontracted sets: cc-pwCV5Z-PP reaches 0.99.
VALENCE_ONLY_NAME = re.compile(r"ECP|(?<![A-Z])(PAW|BFD|PP)(?![A-Z])", re.IGNORECASE)


@dataclass(frozen=True)
class CoreChoice:
    """A basis set, with its effective core potential or else the name of its pseudopotential, if any."""

    basis: BasisSet
    potential_name: str | None
    core_potential: CorePotential | None
    is_ghost: bool


def select_core(
    basis: BasisSet, name: str | None, file: Path | InlineFile | None, is_ghost: bool
) -> CoreChoice:
    """Resolve the potential `name`, which defaults to the effective core potential of `basis`."""
    element, default = basis.element, None
    if basis.all_electron:  # only built-in sets say so
        is_ccecp = basis.name.startswith(CCECP)
        default = load_ccecp(element) if is_ccecp else load_bse_core_potential(element, basis.name)
    if name is None or (default and is_ghost):
        return CoreChoice(basis, None, default, is_ghost)
    potentials = _find_core_potentials(element, name.upper(), file)
    potential = potentials.get(element) if potentials else None
    if potential and default and file:
        is_compatible = potential.core_electron_count == default.core_electron_count
    elif basis.all_electron or not potential:
        is_compatible = potential == default
    else:
        is_compatible = basis.all_electron is None and not (
            potential.core_electron_count and _has_core(basis)
        )
    if not is_compatible:
        purpose = "GTH pseudopotentials" if basis.all_electron is False else "all electrons"
        if default:
            purpose = f"its own potential, with {default.core_electron_count} core electrons"
        raise InputError(
            f"The basis set {basis.name} of {element} is for {purpose}, and is incompatible with the "
            f"potential {name}. Omit the potential, or choose a --basis that was made for it"
            + (", such as ccECP-cc-pVDZ." if name.upper() == CCECP else ".")
        )
    # Light elements are absent from most sets of potentials.
    return CoreChoice(basis, name if potentials is None else ALL_ELECTRON_NAMES[0], potential, is_ghost)


def _find_core_potentials(
    element: str, name: str, file: Path | InlineFile | None
) -> Mapping[str, CorePotential | None] | None:
    """Return potentials by element, or None if `name` is not a set of effective core potentials."""
    if name in ALL_ELECTRON_NAMES:
        return None
    if file:
        return read_core_potentials(file, name)
    if name == CCECP:
        return {element: load_ccecp(element)}
    bse_name = None if "GTH" in name else find_bse_name(name)
    return {element: load_bse_core_potential(element, bse_name)} if bse_name else None


def _has_core(basis: BasisSet) -> bool:
    fraction = _compute_core_fraction(build_shells(basis.exponent_sets), atomic_numbers[basis.element])
    return fraction > CERTAIN_CORE_FRACTION and not VALENCE_ONLY_NAME.search(basis.name)


def has_point_nuclei(choices: Sequence[CoreChoice], periodic: bool | None) -> bool:
    """Return whether `choices` select all electrons or effective core potentials, and not GTH ones.

    Ambiguous sets take the treatment of the others, or else are all-electron if `periodic` is False.
    """
    if any(x.core_potential for x in choices):
        choices = [x for x in choices if x.core_potential or not x.is_ghost]
    flags = [bool(x.core_potential) or _classify_basis(x.basis, x.potential_name) for x in choices]
    analytic = [x for x, flag in zip(choices, flags, strict=True) if flag]
    valence_only = [x.basis for x, flag in zip(choices, flags, strict=True) if flag is False]
    if not analytic:
        return periodic is False and not valence_only
    example = max(analytic, key=lambda x: bool(x.core_potential))
    basis = example.basis
    description = (
        "a basis set with an effective core potential"
        if example.core_potential
        else "an all-electron basis set"
    )
    if valence_only:
        raise InputError(
            f"{basis.element} has {basis.name}, {description}, but {valence_only[0].element} has "
            f"{valence_only[0].name}, which needs a GTH pseudopotential. Choose sets of one type for all "
            "atoms."
        )
    if periodic:
        raise InputError(
            f"{basis.name} is {description}, which needs an isolated molecule. Choose a GTH set for a "
            "periodic cell, such as DZVP-MOLOPT-SR-GTH, or give --periodic none."
        )
    return True


def _classify_basis(basis: BasisSet, pseudopotential: str | None) -> bool | None:
    """Return whether `basis` is all-electron, or None if it is valid for both treatments."""
    atomic_number = atomic_numbers[basis.element]
    is_requested = None if pseudopotential is None else pseudopotential.upper() in ALL_ELECTRON_NAMES
    if is_requested is False and basis.all_electron:
        raise InputError(
            f"{basis.name} is an all-electron basis set, and is incompatible with the pseudopotential "
            f"{pseudopotential} of {basis.element}. Choose a GTH set, or no pseudopotential (ALL)."
        )
    is_all_electron = basis.all_electron if is_requested is None else is_requested
    if is_all_electron is False:
        return False
    if VALENCE_ONLY_NAME.search(basis.name):
        raise InputError(
            f"{basis.name} is a valence-only basis set, for PAW or a core potential, and cannot be used "
            f"for all electrons of {basis.element}. Choose another --basis"
            + ("." if basis.all_electron else ", or name the kind's pseudopotential.")
        )
    if atomic_number <= 2:  # no core
        return is_all_electron
    fraction = _compute_core_fraction(build_shells(basis.exponent_sets), atomic_number)
    if fraction > (MIN_CORE_FRACTION if is_requested and not basis.all_electron else CERTAIN_CORE_FRACTION):
        return is_all_electron if atomic_number <= MAX_CORELESS_NUMBER else True
    if is_all_electron:
        raise InputError(
            f"The basis set {basis.name} cannot describe the 1s shell of {basis.element}: it requires a "
            "core potential or a relativistic Hamiltonian. Choose another --basis."
        )
    # The default pseudopotentials of Li and Be need the 1s shell too.
    if fraction > MIN_CORE_FRACTION or atomic_number <= MAX_CORELESS_NUMBER:
        raise InputError(
            f"The basis set {basis.name} gives only {fraction:.0%} of the 1s energy of {basis.element}, and "
            "may be valence-only. Name the kind's pseudopotential, or ALL for all electrons."
        )
    return False


@lru_cache
def _compute_core_fraction(shells: tuple[Shell, ...], charge: int) -> float:
    """Return the lowest eigenvalue of the hydrogen-like ion in `shells`, divided by the exact one."""
    shells = tuple(shell for shell in shells if shell.angular_momentum == 0)
    if not shells:
        return 0.0
    exponents = np.concatenate([shell.exponents for shell in shells])
    contractions = block_diag(*(shell.coefficients for shell in shells))
    exponent_sums = np.add.outer(exponents, exponents)
    overlap = np.sqrt(np.pi) / (4 * exponent_sums**1.5)
    hamiltonian = 3 * np.outer(exponents, exponents) / exponent_sums * overlap - charge / (2 * exponent_sums)
    eigenvalues, eigenvectors = np.linalg.eigh(contractions @ overlap @ contractions.T)
    transform = (
        contractions.T @ eigenvectors[:, eigenvalues > 1e-9] / np.sqrt(eigenvalues[eigenvalues > 1e-9])
    )
    return float(np.linalg.eigvalsh(transform.T @ hamiltonian @ transform)[0] / (-0.5 * charge**2))
