"""Meshes of k-points: H. J. Monkhorst and J. D. Pack, Phys. Rev. B 13, 5188 (1976)."""

from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from lsdft.settings.kpoints import NO_SHIFT, MeshShift, MeshSizes

Floats = NDArray[np.float64]
MESH_TOLERANCE = 1e-2  # in steps of the mesh


@dataclass(frozen=True)
class KMesh:
    """The points (index + `shift`) / `sizes`, in the reciprocal basis of the rows of `lattice`, in bohr.

    Without `uses_point_group`, only time reversal reduces the mesh.
    """

    lattice: Floats
    sizes: MeshSizes
    shift: MeshShift = NO_SHIFT
    uses_point_group: bool = True

    def __len__(self) -> int:
        return prod(self.sizes)

    def __str__(self) -> str:
        return "shifted " * any(self.shift) + " x ".join(map(str, self.sizes))

    @property
    def is_gamma(self) -> bool:
        return bool(self.period.prod() == 1)

    @property
    def period(self) -> NDArray[np.int64]:
        """The size of the supercell in which every Bloch function of the mesh is periodic."""
        return np.array(self.sizes) * np.where(self.shift, 2, 1)

    @property
    def _steps(self) -> Floats:
        return 2 * np.pi * np.linalg.inv(self.lattice).T / np.array(self.sizes)[:, None]

    def list_points(self) -> Floats:
        """Return all points, in Cartesian coordinates."""
        return (np.indices(self.sizes).reshape(3, -1).T + self.shift) @ self._steps

    def reduce_points(self, rotations: Floats | None = None) -> "ReducedMesh":
        """Reduce by time reversal, and by those Cartesian `rotations` that map the mesh onto itself."""
        rotations = np.eye(3)[None] if rotations is None else rotations
        indices, points = np.arange(len(self)), self.list_points()
        opposites = self.find_indices(-points)
        assert opposites is not None
        indices = indices[indices <= opposites]
        sources, operations = indices.copy(), np.full(len(indices), _find_identity(rotations))
        for operation, rotation in enumerate(rotations):
            if (preimages := self.find_indices(points[indices] @ rotation)) is None:
                continue
            preimages = np.minimum(preimages, opposites[preimages])
            is_lower = preimages < sources
            sources[is_lower], operations[is_lower] = preimages[is_lower], operation
        irreducible, sources = np.unique(sources, return_inverse=True)
        return ReducedMesh(points[irreducible], sources, operations, 1 + (opposites[indices] != indices))

    def find_indices(self, points: Floats) -> NDArray[np.int64] | None:
        """Return the mesh index of each of `points`, or None unless all are on the mesh."""
        coordinates = points @ np.linalg.inv(self._steps) - self.shift
        if abs(coordinates - coordinates.round()).max() > MESH_TOLERANCE:
            return None
        return np.ravel_multi_index(tuple(coordinates.round().astype(np.int64).T), self.sizes, "wrap")


@dataclass(frozen=True)
class ReducedMesh:
    """Irreducible `points`, and their stars without the pairs of time reversal.

    Member m of the stars is `points[sources[m]]`, rotated by `operations[m]`. It counts `counts[m]` times.
    """

    points: Floats
    sources: NDArray[np.int64]
    operations: NDArray[np.int64]
    counts: NDArray[np.int64]

    @property
    def multiplicities(self) -> Floats:
        """The number of mesh points that each irreducible one represents."""
        return np.bincount(self.sources, self.counts).astype(float)

    @property
    def weights(self) -> Floats:
        return self.multiplicities / self.counts.sum()


def _find_identity(rotations: Floats) -> int:
    return int(np.trace(rotations, axis1=1, axis2=2).argmax())
