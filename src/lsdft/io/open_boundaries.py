"""Open boundaries for a molecule, wire or slab in vacuum, from a file that states a periodic cell."""

from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from numpy.typing import NDArray

from lsdft.settings.options import Settings
from lsdft.system.cell import name_geometry
from lsdft.system.charge_spin import get_initial_moments
from lsdft.system.vacuum import (
    MAX_CONTACT_GAP,
    find_vacuum_axes,
    join_fragments,
    measure_image_gaps,
)

SYMMETRY_TOLERANCE = 1e-3  # Angstrom
MAX_SYMMETRY_ATOMS = 2000  # the search takes quadratic time


def infer_boundaries(
    atoms: Atoms, settings: Settings, path: Path, notes: list[str], is_dynamics: bool, needs_lattice: bool
) -> Atoms:
    """Return the crystal `atoms`, or a copy that is open along its vacuum, and append the reason to `notes`.

    A neutral structure whose symmetry forbids a dipole across the vacuum stays periodic, unless dynamics,
    constraints or ghosts may break it. So does a molecule if the job `needs_lattice`, as for a stress.
    """
    axes = find_vacuum_axes(atoms)
    if not axes.any():
        return atoms
    if settings.charge:
        source = "charge"
    elif settings.electric_field:
        source = "induced dipole"
    elif is_dynamics or settings.cdft or settings.ghost or _allows_dipole(atoms, axes):
        source = "dipole"
    else:
        return atoms
    if axes.all() and needs_lattice:
        notes.append(
            f"{path} holds a molecule in vacuum. It stays periodic for the stress or --repeat, so its "
            f"{source} interacts with its images. Give --periodic none for the isolated molecule."
        )
        return atoms
    opened = join_fragments(atoms, axes)
    opened.pbc = ~axes
    periodic = "".join(np.compress(opened.pbc, list("xyz"))) or "none"
    notes.append(
        f"{path} holds a {name_geometry(opened.pbc)} in vacuum, whose {source} would interact with its "
        f"periodic images, so it is solved with open boundaries (--periodic {periodic}). Give --periodic xyz "
        "to keep the images."
    )
    return opened


def join_split_structure(atoms: Atoms) -> Atoms:
    """Return `atoms`, joined where their cell's faces split them along an axis that has been opened."""
    crystal = atoms.copy()
    crystal.pbc = True
    is_split = ~atoms.pbc & find_vacuum_axes(crystal) & (measure_image_gaps(crystal) <= MAX_CONTACT_GAP)
    crystal = join_fragments(crystal, is_split)
    crystal.pbc = atoms.pbc
    return crystal


def _allows_dipole(atoms: Atoms, axes: NDArray[np.bool_]) -> bool:
    """Return whether the point group of the crystal `atoms` leaves a vector across `axes` invariant."""
    if len(atoms) > MAX_SYMMETRY_ATOMS:
        return True
    import spglib

    types = np.unique(np.c_[atoms.numbers, get_initial_moments(atoms)], axis=0, return_inverse=True)[1]
    crystal: Any = atoms.cell.array, atoms.get_scaled_positions(), types
    dataset = spglib.get_symmetry_dataset(crystal, SYMMETRY_TOLERANCE)
    if dataset is None:  # overlapping atoms, which are reported later
        return True
    # The mean rotation projects fractional vectors onto the invariant ones.
    return bool(abs(dataset.rotations.mean(axis=0)[axes]).max() > 1e-6)
