"""The atoms that Hubbard corrections and constraints apply to, and the free atoms of Hirshfeld weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from ase.data import chemical_symbols
from ase.units import Bohr, Hartree
from numpy.typing import NDArray

from lsdft.errors import InputError
from lsdft.settings.localisation import SHELL_LETTERS, Constraint, GaussianRadius, HubbardU
from lsdft.settings.options import Settings
from lsdft.system.basis_set import Shell
from lsdft.system.free_atom import compute_radial_density
from lsdft.system.kinds import Kind
from lsdft.system.structure import System

DENSITY_FLOOR = 1e-12  # added to the sum of pro-atoms, so that weights vanish in a vacuum
EXPONENT_RATIO = 2.0
MIN_ORBITAL_EXPONENT = 0.02
MAX_PSEUDO_EXPONENT = 50.0  # for all electrons, times the square of the atomic number
# Gaussians that are more diffuse than this get no negative amplitude, which keeps the tail positive.
MIN_SIGNED_EXPONENT = 0.5
FIT_DENSITY_FLOOR = 1e-6  # the fit minimises the relative error above this density


@dataclass(frozen=True)
class HubbardShell:
    """An atom's functions of one angular momentum, by index in its block. `energy` is in Hartree."""

    atom: int
    functions: NDArray[np.int64]
    angular_size: int  # 2 l + 1
    energy: float


@dataclass(frozen=True)
class ProAtom:
    """The spherical density sum_i amplitudes[i] exp(-exponents[i] r^2)."""

    amplitudes: NDArray[np.float64]
    exponents: NDArray[np.float64]


def check_localisation(system: System, settings: Settings) -> None:
    """Raise `InputError` if an entry of the settings does not apply to the system."""
    select_hubbard_shells(system, settings.hubbard_u)
    for constraint in map(Constraint.parse, settings.cdft):
        get_atom_coefficients(system, constraint)
    if settings.cdft_radii:
        make_pro_atoms(system, settings.cdft_radii)


def _get_entry_names(system: System, option: str, names: Iterable[str]) -> list[str]:
    """Return the name under which each atom takes its entries: its label if listed, or else its element."""
    elements, names = [chemical_symbols[number] for number in system.numbers], set(names)
    labels = elements if system.labels is None else np.char.capitalize(system.labels).tolist()
    for name in sorted(names - {*elements, *labels} - {*chemical_symbols[1:]}):
        raise InputError(f"In {option}, {name[:40]} is neither an element nor an atom's label.")
    return [label if label in names else element for label, element in zip(labels, elements, strict=True)]


def select_hubbard_shells(system: System, entries: Sequence[str]) -> list[HubbardShell]:
    if not entries:
        return []
    corrections, shells = list(map(HubbardU.parse, entries)), []
    names = np.array(_get_entry_names(system, "hubbard_u", (x.name for x in corrections)))
    for correction in filter(lambda x: x.energy, corrections):
        atoms = np.flatnonzero((names == correction.name) & ~system.is_ghost)
        for index in np.unique(system.kind_of_atom[atoms]):
            kind = system.kinds[index]
            l_values = np.repeat([x.angular_momentum for x in kind.shells], [x.size for x in kind.shells])
            functions = np.flatnonzero(l_values == correction.angular_momentum)
            if not len(functions):
                raise InputError(
                    f"hubbard_u is {correction}, and the basis set of {kind.element} has no "
                    f"{SHELL_LETTERS[correction.angular_momentum]} functions."
                )
            kind_atoms = atoms[system.kind_of_atom[atoms] == index].tolist()
            angular_size, energy = 2 * correction.angular_momentum + 1, correction.energy / Hartree
            shells += [HubbardShell(atom, functions, angular_size, energy) for atom in kind_atoms]
    return shells


def get_atom_coefficients(system: System, constraint: Constraint) -> NDArray[np.float64]:
    coefficients = np.zeros(system.n_atoms)
    for coefficient, first, last in constraint.ranges:
        if last > system.n_atoms:
            raise InputError(f"cdft {constraint} names atom {last}, and there are {system.n_atoms} atoms.")
        coefficients[first - 1 : last] = coefficient
    if not np.ptp(coefficients):
        raise InputError(
            f"cdft {constraint} has the same coefficient for all atoms, so it constrains a total. Use "
            "--charge or --multiplicity for that."
        )
    return coefficients


def make_pro_atoms(system: System, radius_entries: Sequence[str] = ()) -> list[ProAtom]:
    """Return each atom's free-atom density or, with `radius_entries`, a Gaussian with its valence charge."""
    if not radius_entries:
        pro_atoms = list(map(_fit_free_atom, system.kinds))
        return [pro_atoms[kind] for kind in system.kind_of_atom]
    radii = {x.name: x.radius / Bohr for x in map(GaussianRadius.parse, radius_entries)}
    names = _get_entry_names(system, "cdft_radii", radii)
    if missing := sorted(set(names) - radii.keys()):
        raise InputError(f"cdft_radii has no radius for {', '.join(missing)}. Give one for each element.")
    exponents = np.array([[0.5 / radii[name] ** 2] for name in names])
    return list(map(ProAtom, system.valences[:, None] * (exponents / np.pi) ** 1.5, exponents))


@lru_cache
def _fit_free_atom(kind: Kind) -> ProAtom:
    """The atom is solved in an even-tempered basis, so that weights do not depend on the orbital basis."""
    from scipy.optimize import lsq_linear

    potential = kind.pseudopotential
    if not potential.valence:  # a ghost has no weight
        return ProAtom(np.zeros(0), np.zeros(0))
    max_exponent = MAX_PSEUDO_EXPONENT * (potential.valence**2 if potential.is_all_electron else 1)
    exponents = np.exp(np.arange(*np.log([MIN_ORBITAL_EXPONENT, max_exponent, EXPONENT_RATIO])))
    shells = tuple(
        Shell.from_contraction(angular_momentum, [exponent], [1.0])
        for angular_momentum in np.flatnonzero(potential.electrons).tolist()
        for exponent in exponents.tolist()
    )
    radii, density = compute_radial_density(replace(kind, shells=shells))
    exponents = 2 * exponents
    weights = np.minimum(radii, 1.0) / (density + FIT_DENSITY_FLOOR)
    functions = weights[:, None] * np.exp(-np.outer(radii**2, exponents))
    norms = np.linalg.norm(functions, axis=0)
    bounds = np.where(exponents < MIN_SIGNED_EXPONENT, 0.0, -np.inf), np.inf
    amplitudes = lsq_linear(functions / norms, weights * density, bounds, method="bvls").x / norms
    return ProAtom(amplitudes[amplitudes != 0], exponents[amplitudes != 0])
