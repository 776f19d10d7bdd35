"""The charge and the spin from a structure's metadata, if the settings do not specify them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from ase import Atoms
from numpy.typing import NDArray

from lsdft.errors import InputError
from lsdft.io.text import parse_float, parse_int
from lsdft.settings.kind_choices import assign_kind_choices
from lsdft.settings.options import Settings
from lsdft.system.core_potential import LANTHANIDES
from lsdft.system.ghosts import count_real_copies, find_ghost_atoms
from lsdft.system.kinds import load_kinds

# The quantity that each key of `atoms.info` specifies. Keys are case-insensitive.
QUANTITY_BY_KEY = {
    **dict.fromkeys(("charge", "total_charge"), "charge"),
    **dict.fromkeys(("multiplicity", "mult"), "multiplicity"),
    **dict.fromkeys(("spin", "total_spin", "uhf"), "spin"),
    "relax_multiplicity": "relax_multiplicity",  # if nonzero, the initial moments are only a guess
}
CHARGE_TOLERANCE = 0.1  # between the sum of partial charges and an integer
MOMENT_TOLERANCE = 1e-3


def resolve_charge_spin(atoms: Atoms, settings: Settings, copy_count: int = 1) -> Settings:
    """Return `settings` with the charge, and any stated multiplicity, of `copy_count` copies of `atoms`.

    `settings` take precedence over `atoms.info`, and that over the sums of initial charges and moments.
    The moments fix the multiplicity only without smearing, and only if their sum is a possible total moment.
    Ghost atoms count in neither sum.
    """
    if settings.charge is None:
        settings = replace(settings, charge=_infer_charge(atoms, settings, copy_count))
    elif _get_charge_change(atoms, settings, copy_count):
        return settings  # the structure's spin is valid only for the structure's charge
    if settings.multiplicity is None:
        settings = replace(settings, multiplicity=_infer_multiplicity(atoms, settings, copy_count))
    return settings


def get_initial_moments(atoms: Atoms) -> NDArray[np.float64]:
    """Return each atom's moment. Collinear vectors are projected on their common axis."""
    moments = np.asarray(atoms.get_initial_magnetic_moments(), float)
    if not np.isfinite(moments).all():
        raise InputError("An initial magnetic moment is not a finite number. Check the file.")
    if moments.ndim == 1 or not moments.any():
        return moments.reshape(len(atoms), -1)[:, 0].copy()
    max_moment = moments[np.argmax(np.linalg.norm(moments, axis=1))]
    axis = max_moment / np.linalg.norm(max_moment) * np.sign(max_moment[np.argmax(abs(max_moment))])
    if abs(moments - np.outer(moments @ axis, axis)).max() > MOMENT_TOLERANCE:
        raise InputError("The initial magnetic moments are not collinear. Give one number for each atom.")
    return moments @ axis


def get_real_moments(atoms: Atoms, settings: Settings) -> NDArray[np.float64]:
    """Return the initial moments, with zeros for ghost atoms."""
    return np.where(find_ghost_atoms(atoms, settings), 0.0, get_initial_moments(atoms))


def estimate_total_moment(atoms: Atoms, settings: Settings) -> float:
    """Return the sum of the initial moments, less one for each electron that `settings` add or remove."""
    total = float(get_real_moments(atoms, settings).sum())
    return float(np.sign(total)) * max(abs(total) - abs(_get_charge_change(atoms, settings, 1)), 0.0)


def describe_inferred_charge_spin(atoms: Atoms, requested: Settings, resolved: Settings) -> list[str]:
    """Return notes on a non-default charge or multiplicity from the structure, and on unused moments."""
    notes = [
        f"The {name} is {value}, as the structure says."
        for name, default in (("charge", 0), ("multiplicity", 1))
        if getattr(requested, name) is None and (value := getattr(resolved, name)) not in (None, default)
    ]
    moments = get_initial_moments(atoms)
    is_paired = (
        resolved.spin == "auto" and resolved.multiplicity == 1 and not moments.min() < 0 < moments.max()
    )
    if moments.any() and (resolved.spin == "restricted" or (is_paired and not resolved.has_spin_constraint)):
        reason = "they are parallel and the multiplicity is 1" if is_paired else "spin is restricted"
        notes.append(f"The initial magnetic moments are not used, because {reason}.")
    return notes


def get_charge_spin_entries(atoms: Atoms) -> dict[str, str]:
    return select_charge_spin_entries(atoms.info)


def select_charge_spin_entries(info: Mapping[str, Any]) -> dict[str, str]:
    """Return the entries that specify the charge or the spin. ASE sets a key without a value to True."""
    return {
        key: text.rstrip(",;")
        for key, value in info.items()
        if str(key).lower() in QUANTITY_BY_KEY and (text := str(value)).lower() not in ("", "[]", "t", "true")
    }


def _parse_stated_value(atoms: Atoms, name: str) -> float | None:
    entries = {
        key: text
        for key, text in get_charge_spin_entries(atoms).items()
        if QUANTITY_BY_KEY[key.lower()] == name
    }
    description = " and ".join(f"{key}={text[:40]}" for key, text in entries.items())
    remedy = "Give --charge." if name == "charge" else "Give --multiplicity."
    try:
        values = set(map(parse_int if name in ("charge", "multiplicity") else parse_float, entries.values()))
    except ValueError as error:
        raise InputError(f"The structure states {description}, and {error}. {remedy}") from error
    if len(values) > 1:
        raise InputError(f"The structure states both {description}. {remedy}")
    return values.pop() if values else None


def _validate_cell_total(name: str, value: float, default: int, settings: Settings, copy_count: int) -> int:
    """Reject a non-default total in a supercell: it could apply to each copy, or to one defect in all."""
    if value != default and copy_count > 1:
        raise InputError(f"The stated {name} {value:g} is that of one cell. With --repeat, give --{name}.")
    if value != default and settings.ghost:
        raise InputError(f"The stated {name} {value:g} is that of all atoms. With --ghost, give --{name}.")
    return int(value)


def _infer_charge(atoms: Atoms, settings: Settings, copy_count: int) -> int:
    if (value := _parse_stated_value(atoms, "charge")) is not None:
        return _validate_cell_total("charge", value, 0, settings, copy_count)
    counts = count_real_copies(atoms, settings, copy_count)
    common_factor = max(int(np.gcd.reduce(counts)), 1)
    total = (counts // common_factor) @ atoms.get_initial_charges()
    if not abs(total - total.round()) < CHARGE_TOLERANCE:
        raise InputError(
            f"The atoms' initial charges add up to {total:g}, which is not an integer. Give --charge."
        )
    return common_factor * round(total)  # rounded first, so that copies do not add up to a charge


def _get_charge_change(atoms: Atoms, settings: Settings, copy_count: int) -> float:
    """Return the charge of `settings` minus that of the structure, or 0 if the latter is invalid."""
    try:
        value = _parse_stated_value(atoms, "charge")
        structure_charge = _infer_charge(atoms, settings, copy_count) if value is None else value
        return (settings.charge or 0) - structure_charge
    except InputError:
        return 0


def count_electrons_modulo_two(atoms: Atoms, settings: Settings, counts: NDArray[np.int64]) -> int:
    """Return the parity of `counts` copies of the neutral atoms. Only a core with f electrons can be odd."""
    electron_counts = atoms.numbers
    if np.isin(electron_counts, LANTHANIDES).any():
        choices, kind_of_atom = assign_kind_choices(atoms, settings.kinds)
        kinds = load_kinds(choices, settings, bool(atoms.pbc.any()))
        electron_counts = np.array([kind.pseudopotential.valence for kind in kinds])[kind_of_atom]
    return int(counts @ electron_counts) % 2


def _infer_multiplicity(atoms: Atoms, settings: Settings, copy_count: int) -> int | None:
    if (value := _parse_stated_value(atoms, "multiplicity")) is not None:
        return _validate_cell_total("multiplicity", value, 1, settings, copy_count)
    if settings.spin == "restricted" or _parse_stated_value(atoms, "relax_multiplicity"):
        return None
    counts = count_real_copies(atoms, settings, copy_count)
    moments = counts * get_initial_moments(atoms)
    if moments.any():
        total = abs(float(moments.sum()))
        parity = count_electrons_modulo_two(atoms, settings, counts) + int(settings.charge or 0)
        is_possible = abs(total - round(total)) < MOMENT_TOLERANCE and round(total) % 2 == parity % 2
        is_polarised = total > 0.5 or moments.min() < 0 < moments.max()
        return round(total) + 1 if is_possible and is_polarised and not settings.temperature else None
    # A value up to 1 means the lowest multiplicity, whether it is 2S or 2S + 1.
    if abs(spin := _parse_stated_value(atoms, "spin") or 0) > 1:
        raise InputError(
            f"The structure states a spin of {spin:g}, which could be S, 2S or 2S + 1. Give --multiplicity."
        )
    return None
