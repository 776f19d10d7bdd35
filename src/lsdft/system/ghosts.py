"""Ghost atoms, which have basis functions and no nucleus, potential, electrons or dispersion."""

import numpy as np
from ase import Atoms
from numpy.typing import NDArray

from lsdft.errors import InputError
from lsdft.settings.kind_choices import assign_kind_choices
from lsdft.settings.localisation import parse_atom_ranges
from lsdft.settings.options import Settings


def find_ghost_atoms(atoms: Atoms, settings: Settings, copy_count: int = 1) -> NDArray[np.bool_]:
    """Return the mask of ghosts, by range or by kind, among `copy_count` consecutive copies of `atoms`."""
    is_ghost = np.zeros(copy_count * len(atoms), bool)
    if any(choice.ghost for choice in settings.kinds):
        choices, kind_of_atom = assign_kind_choices(atoms, settings.kinds)
        is_ghost |= np.tile(np.array([choice.ghost for _, choice in choices], bool)[kind_of_atom], copy_count)
    for _, first, last in parse_atom_ranges(settings.ghost) if settings.ghost else ():
        if last > len(is_ghost):
            raise InputError(f"ghost names atom {last}, and there are {len(is_ghost)} atoms.")
        is_ghost[first - 1 : last] = True
    if len(atoms) and is_ghost.all():
        raise InputError(f"All {len(is_ghost)} atoms are ghosts. Check --ghost.")
    return is_ghost


def count_real_copies(atoms: Atoms, settings: Settings, copy_count: int) -> NDArray[np.int64]:
    """Return how many of the `copy_count` copies of each atom are not ghosts."""
    return (~find_ghost_atoms(atoms, settings, copy_count)).reshape(copy_count, -1).sum(axis=0)
