"""The screened list of primitive pairs, each of which is one Gaussian product on one atom pair.

`PrimitivePairTable` enumerates and screens them for the one-electron, grid and two-electron code alike.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksparse import Distribution, exclusive_scan
from blocksparse.backend import Device, DeviceArray, HostArray, SpillableArray, get_array_device
from lsdft.integrals.harmonics import count_monomials
from lsdft.integrals.pair_bounds import PairBounds
from lsdft.integrals.pair_sample import PairSample
from lsdft.integrals.pattern import BlockPattern, estimate_pattern_bytes
from lsdft.integrals.primitives import Primitives, get_primitives
from lsdft.runtime.memory import Footprint
from lsdft.runtime.spillable import spillable
from lsdft.system.basis_set import Shell
from lsdft.system.neighbor_list import BYTES_PER_NEIGHBOUR, Neighbours, find_neighbours
from lsdft.system.structure import System

# Temporary arrays scale with these batch sizes instead of with the system size.
PAIRS_PER_BATCH = {"cpu": 1 << 15, "gpu": 1 << 19}
PRODUCTS_PER_TEAM = {"cpu": 256, "gpu": 64}


class BatchArrays(NamedTuple):
    """A batch as a kernel argument. Team t processes the products `team_offsets[t]:team_offsets[t + 1]`."""

    team_offsets: DeviceArray
    pairs: DeviceArray
    left: DeviceArray
    right: DeviceArray


@spillable("pairs", "left", "right")
@dataclass(frozen=True)
class PrimitivePairBatch:
    """Products of one polynomial degree. Each has an atom pair index and two primitive indices."""

    degree: int
    pairs: DeviceArray
    left: DeviceArray
    right: DeviceArray
    block_offsets: SpillableArray  # for each atom pair

    def __len__(self) -> int:
        return len(self.pairs)

    @cached_property
    def team_offsets(self) -> DeviceArray:
        """Each team's first product. CPU kernels use no atomics, so their teams share no matrix block."""
        device = get_array_device(self.pairs)
        team_size = PRODUCTS_PER_TEAM[device.name]
        offsets = device.xp.minimum(device.xp.arange(0, len(self) + team_size, team_size), len(self))
        if not device.is_gpu:
            blocks = self.block_offsets.get_view()[self.pairs]
            offsets[:-1] = blocks.searchsorted(blocks[::team_size])
        return offsets

    @property
    def team_count(self) -> int:
        return len(self.team_offsets) - 1

    def load_arrays(self) -> BatchArrays:
        return BatchArrays(self.team_offsets, self.pairs, self.left, self.right)

    def select_products(self, indices: DeviceArray) -> "PrimitivePairBatch":
        """Return the products at `indices`, which must be in ascending order."""
        return PrimitivePairBatch(
            self.degree, self.pairs[indices], self.left[indices], self.right[indices], self.block_offsets
        )


@dataclass(frozen=True)
class PrimitivePairTable:
    """For each pair of kinds, a row of primitive pairs and their cutoff distances, padded with zeros."""

    primitives: Primitives
    kind_count: int
    left: NDArray[np.uint16]
    right: NDArray[np.uint16]
    cutoffs: NDArray[np.float64]

    @property
    def degrees(self) -> NDArray[np.int64]:
        return self.primitives.degrees[self.left] + self.primitives.degrees[self.right]

    @property
    def kind_cutoffs(self) -> NDArray[np.float64]:
        return self.cutoffs.max(axis=1).reshape(self.kind_count, -1)

    def select_pairs(
        self, device: Device, mask: HostArray, kind_pairs: DeviceArray, distances: DeviceArray
    ) -> tuple[DeviceArray, ...]:
        """Return the atom pair indices and the two primitives of the entries in `mask` within their cutoffs.

        Atom pair k uses row `kind_pairs[k]`, and has the distance `distances[k]`.
        """
        mask = mask & (self.cutoffs > 0)
        # Dropping the columns that no row needs keeps the comparison array small.
        columns = np.argsort(~mask, axis=1, kind="stable")[:, : mask.sum(axis=1).max()]
        cutoffs, left, right = (
            device.upload_constant(np.take_along_axis(x, columns, axis=1))
            for x in (self.cutoffs * mask, self.left, self.right)
        )
        pairs, columns = device.xp.nonzero(distances[:, None] < cutoffs[kind_pairs])
        rows = kind_pairs[pairs]
        return pairs, left[rows, columns], right[rows, columns]


@lru_cache(maxsize=8)
def tabulate_primitive_pairs(
    device: Device,
    primitives: Primitives,
    set_counts: tuple[int, ...],
    eps: float,
    exponent_power: float = 0.0,
) -> PrimitivePairTable:
    """Tabulate the distances beyond which charge * exponent^`exponent_power` of a product is below `eps`.

    Kind k has `set_counts[k]` consecutive sets: from the first on the left side, up to the last on the right.
    """
    set_offsets = np.cumsum([0, *set_counts])
    left_offsets = primitives.set_offsets[set_offsets]
    right_offsets = primitives.set_offsets[set_offsets + len(primitives.sets) - set_offsets[-1]]
    left_kind, right_kind = np.divmod(np.arange(len(set_counts) ** 2)[:, None], len(set_counts))
    right_counts = np.diff(right_offsets)[right_kind]
    pair_counts = np.diff(left_offsets)[left_kind] * right_counts
    columns = np.arange(pair_counts.max())
    is_valid = columns < pair_counts
    left, right = np.divmod(columns, np.maximum(right_counts, 1))
    left = np.where(is_valid, left_offsets[left_kind] + left, 0).astype(np.uint16)
    right = np.where(is_valid, right_offsets[right_kind] + right, 0).astype(np.uint16)
    bounds = PairBounds(device, primitives, device.asarray(left.ravel()), device.asarray(right.ravel()))
    cutoffs = device.to_host(bounds.compute_cutoff_distances(eps, exponent_power)).reshape(is_valid.shape)
    return PrimitivePairTable(primitives, len(set_counts), left, right, is_valid * cutoffs)


def _get_pair_table(
    device: Device, system: System, eps: float, right_sets: Sequence[Sequence[Shell]]
) -> PrimitivePairTable:
    primitives = get_primitives((*(kind.shells for kind in system.kinds), *map(tuple, right_sets)))
    return tabulate_primitive_pairs(device, primitives, (1,) * len(system.kinds), eps)


def get_max_pair_distance(device: Device, system: System, eps: float) -> float:
    return float(_get_pair_table(device, system, eps, ()).cutoffs.max())


@dataclass(frozen=True)
class PairCounts:
    """The estimated sizes of one rank's pair list. `batch_coefficients` is for its largest batch."""

    pairs: float
    blocks: float
    product_count: float
    entries: float
    batch_coefficients: float

    @classmethod
    def from_sample(
        cls,
        device: Device,
        system: System,
        sample: PairSample,
        eps: float,
        right_sets: Sequence[Sequence[Shell]] = (),
    ) -> "PairCounts":
        table = _get_pair_table(device, system, eps, right_sets)
        cutoffs, fraction = table.kind_cutoffs, 1.0 if right_sets else 0.5
        pairs = fraction * float(sample.count_all_images(cutoffs).sum())
        counts = fraction * sample.count_all_images(table.cutoffs.reshape(*cutoffs.shape, -1))
        degree_counts = np.bincount(table.degrees.ravel(), counts.ravel())
        coefficients = max(
            count * count_monomials(degree) for degree, count in enumerate(degree_counts.tolist())
        )
        blocks = fraction * float(sample.count_nearest_images(cutoffs).sum())
        entries = fraction * sample.count_entries(cutoffs, table.primitives.set_sizes[-table.kind_count :])
        cell_count = min(int(system.kmesh.period.prod()), pairs / blocks) if system.kmesh and blocks else 1
        return cls(
            pairs,
            cell_count * blocks,
            float(counts.sum()),
            cell_count * entries,
            coefficients / max(1.0, pairs / PAIRS_PER_BATCH[device.name]),
        )

    @property
    def packed_bytes(self) -> float:
        return 8 * self.entries

    @property
    def expansion_bytes(self) -> float:
        """A `PairDensityTransform`'s vectors, distances and block offsets, and one batch's polynomials."""
        return 5 * 8 * self.pairs + 8 * self.batch_coefficients

    @property
    def footprint(self) -> Footprint:
        list_bytes = (BYTES_PER_NEIGHBOUR + 2 * 8) * self.pairs + (4 + 2 + 2) * self.product_count
        # Sorting needs the unsorted list, the keys, the permutation and their gathered copies.
        sort_bytes = (BYTES_PER_NEIGHBOUR + 4 * 8) * self.pairs
        persistent = Footprint(spillable=list_bytes) + estimate_pattern_bytes(self.blocks)
        return persistent + Footprint.for_operation(BYTES_PER_NEIGHBOUR * self.pairs, sort_bytes)


def _assign_cells(device: Device, system: System, pairs: Neighbours) -> tuple[DeviceArray, NDArray[np.int64]]:
    """Collective. Return each pair's index into the distinct lattice vectors modulo the mesh, and those."""
    assert system.kmesh
    lattice, period = system.kmesh.lattice, system.kmesh.period
    first, second, vectors = map(device.to_host, (pairs.first, pairs.second, pairs.vectors))
    shifts = (vectors + system.positions[first] - system.positions[second]) @ np.linalg.inv(lattice)
    keys = np.ravel_multi_index(tuple(shifts.round().astype(np.int64).T), tuple(period), "wrap")
    distinct = np.unique(np.concatenate([[0], *system.ranks.allgather(np.unique(keys))]))
    centred = (np.transpose(np.unravel_index(distinct, tuple(period))) + period // 2) % period - period // 2
    return device.asarray(distinct.searchsorted(keys)), centred


@spillable("first", "second", "vectors", "distances")
class PrimitivePairList:
    """Products of basis functions with each other, or with the functions `right_sets` of each kind.

    A product with a charge below `eps` is omitted. The periodic images of an atom pair are separate pairs,
    which are summed in one block of `pattern` if they have the same phase at all k-points. Its block columns
    are the atoms that have functions on the right side.
    """

    def __init__(
        self, device: Device, system: System, eps: float, right_sets: Sequence[Sequence[Shell]] = ()
    ) -> None:
        self.device, self.system, self.eps = device, system, eps
        self._table = _get_pair_table(device, system, eps, right_sets)
        self.primitives = self._table.primitives
        self._list_atom_pairs(symmetric=not right_sets)
        batch_size = PAIRS_PER_BATCH[device.name]
        self.batches = [
            batch
            for start in range(0, len(self.first), batch_size)
            for batch in self._make_batches(start, start + batch_size)
        ]

    def get_bounds(self, batch: PrimitivePairBatch) -> PairBounds:
        return PairBounds(self.device, self.primitives, batch.left, batch.right)

    def _list_atom_pairs(self, symmetric: bool) -> None:
        device, system, xp = self.device, self.system, self.device.xp
        neighbors = find_neighbours(device, system, self._table.kind_cutoffs, triangular=symmetric)
        spatial_order = device.asarray(system.spatial_indices)
        keys = spatial_order[neighbors.first] * system.n_atoms + spatial_order[neighbors.second]
        if system.kmesh:
            cells, translations = _assign_cells(device, system, neighbors)
            keys = keys * len(translations) + cells
        order = xp.argsort(keys, kind="stable")
        first, second, vectors = neighbors.first[order], neighbors.second[order], neighbors.vectors[order]
        keys = keys[order]
        del neighbors, order
        self.first, self.second, self.vectors = first, second, vectors
        self.distances = xp.sqrt((vectors * vectors).sum(axis=1))

        is_block_start = xp.ones(len(keys), bool)
        is_block_start[1:] = keys[1:] != keys[:-1]
        self.pattern = self._make_pattern(first[is_block_start], second[is_block_start], symmetric)
        if system.kmesh:
            cells = keys[is_block_start] % len(translations)
            self.pattern = replace(
                self.pattern, cells=cells, translations=translations, lattice=system.kmesh.lattice
            )
        self.block_offsets = device.make_spillable(self.pattern.offsets[xp.cumsum(is_block_start) - 1])

    def _make_pattern(self, rows: DeviceArray, atoms: DeviceArray, symmetric: bool) -> BlockPattern:
        device, row_sizes = self.device, self.system.block_sizes
        right_sizes = self.primitives.set_sizes[-len(self.system.kinds) :][self.system.kind_of_atom]
        cols = device.asarray(np.cumsum(right_sizes > 0) - 1, np.int32)[atoms]
        offsets = exclusive_scan(device.asarray(row_sizes)[rows] * device.asarray(right_sizes)[atoms])
        domains, has_functions = self.system.domains, right_sizes > 0
        distribution = Distribution(self.system.ranks, domains, domains[has_functions])
        return BlockPattern(
            device, rows, cols, offsets, row_sizes, right_sizes[has_functions], symmetric, distribution
        )

    def _make_batches(self, start: int, stop: int) -> Iterator[PrimitivePairBatch]:
        table, kinds = self._table, self.device.asarray(self.system.kind_of_atom)
        kind_pairs = kinds[self.first[start:stop]] * table.kind_count + kinds[self.second[start:stop]]
        distances = self.distances[start:stop]
        for degree in np.unique(table.degrees[table.cutoffs > 0]).tolist():
            pairs, left, right = table.select_pairs(
                self.device, table.degrees == degree, kind_pairs, distances
            )
            if len(pairs):
                yield PrimitivePairBatch(
                    degree, (pairs + start).astype(np.uint32), left, right, self.block_offsets
                )
