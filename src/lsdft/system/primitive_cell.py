"""The primitive cell of a crystal, from spglib."""

from typing import Any

import numpy as np
from ase import Atoms

from lsdft.errors import InputError

POSITION_TOLERANCE = 1e-3  # Angstrom; it covers the rounded coordinates of a CIF file
IGNORED_ARRAYS = ("positions", "spacegroup_kinds")


def reduce_to_primitive_cell(atoms: Atoms) -> Atoms:
    """Atoms are equivalent only if all their properties are equal, such as labels, moments and momenta."""
    import spglib

    if not atoms.pbc.all():
        raise InputError(
            f"--primitive needs a cell that is periodic in three directions; pbc is {atoms.pbc}."
        )
    columns = [
        x.reshape(len(atoms), -1).astype(str)
        for name, x in atoms.arrays.items()
        if name not in IGNORED_ARRAYS
    ]
    types = np.unique(np.hstack(columns), axis=0, return_inverse=True)[1]
    cell: Any = atoms.cell.array, atoms.get_scaled_positions(), types
    dataset = spglib.get_symmetry_dataset(cell, POSITION_TOLERANCE)
    if dataset is None:
        raise InputError("--primitive found no symmetry, because atoms overlap. Check the file.")
    indices = np.unique(dataset.mapping_to_primitive, return_index=True)[1]
    if len(indices) == len(atoms):
        return atoms
    if atoms.constraints or atoms.info.get("charge") or atoms.info.get("multiplicity", 1) != 1:
        raise InputError(
            "--primitive cannot divide the structure's constraints, charge or multiplicity. Omit it."
        )
    primitive = atoms[np.sort(indices)]
    primitive.cell = dataset.primitive_lattice
    primitive.wrap()
    return primitive
