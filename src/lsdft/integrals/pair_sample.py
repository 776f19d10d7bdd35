"""Counts of atom pairs within a distance, estimated from a sample before any neighbor list exists."""

import numpy as np
from numpy.typing import NDArray

from lsdft.system.structure import System

MIN_SAMPLED_ATOMS, MAX_SAMPLED_ATOMS = 4, 64
MAX_SAMPLED_PAIRS = 1_000_000


class PairSample:
    """The distances from a few atoms to the nearest image of every atom, identical on all ranks."""

    def __init__(self, system: System) -> None:
        self._system, kinds, kind_count = system, system.kind_of_atom, len(system.kinds)
        sample_size = int(np.clip(MAX_SAMPLED_PAIRS // system.n_atoms, MIN_SAMPLED_ATOMS, MAX_SAMPLED_ATOMS))
        sample_size = min(sample_size, system.n_atoms)
        # The sample is stratified by kind, and random within a kind.
        order = np.lexsort((np.random.default_rng(0).random(system.n_atoms), kinds))
        atoms = order[((np.arange(sample_size) + 0.5) * system.n_atoms / sample_size).astype(np.int64)]
        fractional = system.positions @ np.linalg.inv(system.cell)
        offsets = fractional - fractional[atoms, None]
        offsets -= offsets.round() * system.periodic
        distances = np.linalg.norm(offsets @ system.cell, axis=2)
        # One sorted array holds the distances of each pair of kinds in a separate interval.
        self._interval = float(distances.max()) + 2.0
        self._keys = np.sort(
            (kinds[atoms, None] * kind_count + kinds) * self._interval + distances, axis=None
        )
        self._weight = system.n_atoms / sample_size / system.ranks.size

    def count_nearest_images(self, radii: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the ordered pairs per rank within each of `radii[first kind, second kind, ...]`."""
        kind_count = len(self._system.kinds)
        min_keys = self._interval * np.arange(kind_count**2)[:, None]
        max_keys = min_keys + np.minimum(radii.reshape(kind_count**2, -1), self._interval - 1.0)
        counts = self._keys.searchsorted(max_keys) - self._keys.searchsorted(min_keys)
        return self._weight * counts.reshape(radii.shape)

    def count_all_images(self, radii: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the pairs per rank with all images, from the mean density where `radii` exceed the cell."""
        system, counts = self._system, self.count_nearest_images(radii)
        if not system.periodic.all():
            return counts
        atom_counts = np.bincount(system.kind_of_atom, minlength=len(system.kinds)).astype(float)
        pairs = np.outer(atom_counts, atom_counts).reshape(radii.shape[:2] + (1,) * (radii.ndim - 2))
        return np.maximum(counts, pairs * (4 * np.pi / 3) * radii**3 / (system.volume * system.ranks.size))

    def count_entries(self, radii: NDArray[np.float64], column_sizes: NDArray[np.int64]) -> float:
        """Return the entries per rank of a general matrix with a block for each pair within `radii`."""
        row_sizes = np.array([kind.n_functions for kind in self._system.kinds])
        return float(row_sizes @ self.count_nearest_images(radii) @ column_sizes)
