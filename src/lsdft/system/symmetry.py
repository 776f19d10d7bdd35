"""The space group of a system, from spglib."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lsdft.system.kpoints import KMesh
from lsdft.system.structure import System

POSITION_TOLERANCE = 1e-5  # bohr; an asymmetry that is ignored causes force errors of the same order


@dataclass(frozen=True)
class SpaceGroup:
    """One operation for each Cartesian rotation, which acts on column vectors.

    Operation g moves atom a to atom `permutations[g, a]`, displaced by the lattice vector `shifts[g, a]`.
    """

    rotations: NDArray[np.float64]
    permutations: NDArray[np.int64]
    shifts: NDArray[np.float64]


def find_space_group(system: System, mesh: KMesh) -> SpaceGroup:
    """Atoms of one kind and initial moment may be equivalent, if `mesh.uses_point_group`."""
    # The padding keeps open axes from mixing with periodic ones.
    cell = system.get_padded_cell(2 * float(np.linalg.norm(system.cell, axis=1).sum()))
    inverse = np.linalg.inv(cell)
    fractions = system.positions @ inverse
    matrices, translations = np.eye(3)[None], np.zeros((1, 3))
    if mesh.uses_point_group:
        import spglib

        moments = np.zeros(system.n_atoms) if system.initial_moments is None else system.initial_moments
        types = np.unique(np.c_[system.kind_of_atom, moments], axis=0, return_inverse=True)[1]
        structure: Any = cell, fractions, types
        symmetry: Any = spglib.get_symmetry(structure, POSITION_TOLERANCE)
        matrices, indices = np.unique(symmetry["rotations"], axis=0, return_index=True)
        translations = symmetry["translations"][indices]
    permutations, shifts = [], []
    for matrix, translation in zip(matrices, translations, strict=True):
        images = fractions @ matrix.T + translation
        offsets = images[:, None] - fractions
        permutations.append(abs(offsets - offsets.round()).sum(axis=2).argmin(axis=1))
        shifts.append((images - fractions[permutations[-1]]).round() * system.periodic @ cell)
    group = SpaceGroup(cell.T @ matrices @ inverse.T, np.array(permutations), np.array(shifts))
    return system.ranks.allgather(group)[0]
