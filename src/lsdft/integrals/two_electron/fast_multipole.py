"""The continuous fast multipole method: the potential of Hermite Gaussians in linear time.

C. A. White, B. G. Johnson, P. M. W. Gill and M. Head-Gordon, Chem. Phys. Lett. 230, 8 (1994).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from blocksparse import exclusive_scan
from blocksparse.backend import Device, DeviceArray
from lsdft.integrals.harmonics import list_monomials
from lsdft.integrals.two_electron import multipoles
from lsdft.integrals.two_electron.interaction_lists import Magnitudes, find_interactions, summarize_boxes
from lsdft.integrals.two_electron.octree import Octree
from lsdft.integrals.two_electron.pairs import BOUND, TILE_WIDTHS, ShellPairs, Z, pack_tiles
from lsdft.integrals.two_electron.potential import (
    CHARGES,
    HermiteCharges,
    SortedCharges,
    Targets,
    compute_near_potentials,
    flatten_tiles,
    sort_charges,
)

# The error bound of a pair of boxes over the screening threshold, which is for one pair of Gaussians. With
# it, the multipoles change a matrix about as much as the screening does.
TOLERANCE_FACTOR = 100.0


@dataclass(frozen=True)
class TargetSet:
    """Groups of Gaussians in tiles, the tile index of each, and the `summaries` of each level's boxes."""

    groups: list[Targets]
    tile_indices: list[DeviceArray]
    summaries: list[DeviceArray]


@cache
def get_degree_map(device: Device, degree: int) -> DeviceArray:
    """Return the matrix that sums a row of Hermite Gaussians by degree."""
    return device.asarray(np.eye(degree + 1)[np.sum(list_monomials(degree), axis=1)])


class FastMultipole:
    """For sources and targets at the products and the nuclei of `pairs`. Ranks divide the leaves."""

    def __init__(self, pairs: ShellPairs, leaf_edge: float) -> None:
        self._pairs, device, ranks = pairs, pairs.device, pairs.system.ranks
        points = device.xp.concatenate([pairs.positions, *(x.records[:, : Z + 1] for x in pairs.classes)])
        self._tree = Octree(device, points, leaf_edge)
        self._leaf_count = len(self._tree.levels[0])
        leaves = device.xp.sort(self._tree.find_leaves(points))
        first_leaves = device.to_host(leaves[device.xp.arange(ranks.size) * len(leaves) // ranks.size])
        self._leaves = slice(*[*first_leaves.tolist(), self._leaf_count][ranks.rank : ranks.rank + 2])

    def _center_records(self, records: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        """Return a copy of `records` with positions relative to the centers of their leaves, and those."""
        records, leaves = records.copy(), self._tree.find_leaves(records[:, : Z + 1])
        records[:, : Z + 1] -= self._tree.levels[0].centers[leaves]
        return records, leaves

    def make_targets(self, gaussians: Sequence[tuple[DeviceArray, DeviceArray]]) -> TargetSet:
        """Each group has rows of center, inverse exponent and bound, and its absolute charges by degree."""
        device, xp = self._pairs.device, self._pairs.device.xp
        width, groups, tile_indices, magnitudes = TILE_WIDTHS[device.name], [], [], []
        for headers, weights in gaussians:
            headers, leaves = self._center_records(headers)
            order = xp.lexsort(xp.stack([-headers[:, BOUND], leaves]))
            offsets = xp.searchsorted(leaves[order], xp.arange(self._leaf_count + 1))
            tile_offsets = exclusive_scan((xp.diff(offsets) + width - 1) // width)
            indices = xp.empty_like(order)
            indices[order] = xp.arange(len(order)) + (width * tile_offsets - offsets)[leaves[order]]
            tiles = pack_tiles(headers, indices, int(tile_offsets[-1]))
            tile_leaves = xp.searchsorted(tile_offsets, xp.arange(len(tiles)), "right") - 1
            local = slice(int(tile_offsets[self._leaves.start]), int(tile_offsets[self._leaves.stop]))
            groups.append(Targets(weights.shape[1] - 1, tiles, tile_leaves, local))
            tile_indices.append(indices)
            magnitudes.append(Magnitudes(xp.hstack([headers[:, :CHARGES], weights])[order], offsets))
        return TargetSet(groups, tile_indices, summarize_boxes(device, self._tree, magnitudes, is_sum=False))

    def compute_potentials(
        self, targets: TargetSet, sources: Sequence[HermiteCharges], threshold: float, extra_degree: int = 0
    ) -> list[DeviceArray]:
        """Collective. Return the potential [Gaussian, Hermite Gaussian] of each group; 0 at other ranks'."""
        device, tree, charges = self._pairs.device, self._tree, []
        for source in sources:
            records, leaves = self._center_records(source.records)
            charges.append(sort_charges(device, replace(source, records=records), leaves, self._leaf_count))
        summaries = targets.summaries, summarize_boxes(device, tree, self._list_magnitudes(charges), True)
        tolerance = TOLERANCE_FACTOR * threshold
        far_pairs, neighbors = find_interactions(device, tree, self._leaves, summaries, tolerance)
        expansions = self._compute_local_expansions(charges, far_pairs)
        del far_pairs
        groups = [replace(x, degree=x.degree + extra_degree) for x in targets.groups]
        results = compute_near_potentials(self._pairs, groups, charges, neighbors, threshold)
        multipoles.add_local_potentials(device, expansions, self._leaves, groups, results)
        return [flatten_tiles(x)[indices] for x, indices in zip(results, targets.tile_indices, strict=True)]

    def _list_magnitudes(self, charges: Sequence[SortedCharges]) -> list[Magnitudes]:
        device, magnitudes = self._pairs.device, []
        for x in charges:
            weights = abs(x.records[:, CHARGES:]) @ get_degree_map(device, x.degree)
            magnitudes.append(Magnitudes(device.xp.hstack([x.records[:, :CHARGES], weights]), x.leaf_offsets))
        return magnitudes

    def _compute_local_expansions(
        self, charges: list[SortedCharges], far_pairs: Sequence[multipoles.Interactions]
    ) -> DeviceArray:
        """Collective. Return the expansions of the leaves, which are complete for this rank's."""
        device, levels = self._pairs.device, self._tree.levels
        moments = device.xp.zeros((self._leaf_count, multipoles.REDUCED_SIZE))
        moments[self._leaves] = multipoles.compute_leaf_moments(device, charges, self._leaves)
        moments, expansions = self._pairs.system.ranks.sum(moments, overwrite=True), []
        for k, (level, pairs) in enumerate(zip(levels, far_pairs, strict=True)):
            if k:
                moments = multipoles.shift_to_parents(device, moments, levels[k - 1], len(level))
            expansions.append(multipoles.translate_moments(device, moments, level, pairs))
        for k in reversed(range(len(levels) - 1)):
            expansions[k] += multipoles.shift_to_children(device, expansions[k + 1], levels[k])
        return expansions[0]
