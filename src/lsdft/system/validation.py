"""Validation of a system, before any computation."""

import numpy as np
from ase.units import Bohr

from blocksparse.backend import Device
from lsdft.errors import InputError
from lsdft.settings.options import Settings
from lsdft.system.cell import name_geometry
from lsdft.system.neighbor_list import find_neighbours
from lsdft.system.structure import System

MIN_DISTANCE = 0.4  # Angstrom
FIELD_TOLERANCE = 1e-6  # the relative component along the lattice that counts as rounding


def check_boundaries(system: System, settings: Settings, volume: float) -> None:
    if settings.stress and not (system.periodic.any() and volume > 0):
        raise InputError(f"The stress needs a periodic cell with a volume; pbc is {system.periodic}.")
    if system.charge and system.periodic.any() and not system.periodic.all():
        raise InputError(
            f"A charged {name_geometry(system.periodic)} (charge {system.charge}) has no finite energy. "
            "Add a counter-ion, or give --periodic xyz for a uniform background charge."
        )
    if settings.electric_field:
        field = np.array(settings.electric_field)
        for axis in np.flatnonzero(system.periodic):
            component = field @ system.cell[axis] / np.linalg.norm(system.cell[axis])
            if abs(component) > FIELD_TOLERANCE * np.linalg.norm(field):
                raise InputError(
                    f"electric_field has a component of {abs(component):.3g} V/Angstrom along a periodic "
                    f"direction of the {name_geometry(system.periodic)}, where its potential is unbounded. "
                    "Give a field perpendicular to the lattice vectors, or open that axis with --periodic."
                )


def check_distances(device: Device, system: System) -> None:
    cutoff_radii = np.full((len(system.kinds),) * 2, MIN_DISTANCE / Bohr)
    pairs = find_neighbours(device, system, cutoff_radii, triangular=True)
    first, second, vectors = map(device.to_host, (pairs.first, pairs.second, pairs.vectors))
    for index in np.flatnonzero(first != second)[:1]:
        i, j = sorted((first[index] + 1, second[index] + 1))
        raise InputError(
            f"Atoms {i} and {j} (counted from 1) overlap: they are "
            f"{np.linalg.norm(vectors[index]) * Bohr:.3f} Angstrom apart. Check that coordinates are in "
            "Angstrom, and that no atom is repeated on the opposite face of the cell."
        )


def check_electrons(system: System, has_smearing: bool) -> None:
    electron_count, basis_size = system.n_electrons, int(system.block_sizes.sum())
    if not 0 < electron_count <= 2 * basis_size:
        raise InputError(f"There are {electron_count} electrons, not 1 to {2 * basis_size}. Check --charge.")
    if system.spin == "restricted" and electron_count % 2 and not has_smearing:
        raise InputError(
            f"spin is restricted, and {electron_count} electrons cannot all be paired. Check --charge, or "
            "give --spin auto or a --temperature."
        )
    multiplicity = system.multiplicity or system.lowest_multiplicity
    max_multiplicity = 1 + min(electron_count, 2 * basis_size - electron_count)
    # With smearing, the odd electron of a metal can be split between both spins.
    is_parity_valid = (electron_count + multiplicity) % 2 or (has_smearing and multiplicity == 1)
    if not is_parity_valid or multiplicity > max_multiplicity:
        raise InputError(
            f"{electron_count} electrons cannot have the multiplicity {multiplicity}: it must be "
            f"{'even' if electron_count % 2 else 'odd'}, and at most {max_multiplicity}. "
            "Check --charge and --multiplicity."
        )
