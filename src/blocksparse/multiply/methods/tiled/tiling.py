"""Neighbouring blocks grouped into tiles of one size, and neighbouring tiles into supertiles."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....backend import LANES, Device, DeviceArray, kernel, team_sum
from ....parallel import Distribution
from ....parallel.locality import (
    Graph,
    build_neighbour_graph,
    cluster_nodes,
    compute_offsets_in_groups,
    compute_spatial_indices,
)
from ....storage import Blocking, Blocks
from ....storage.indexing import sort_unique
from .parameters import SIDE, Parameters

SAMPLED_SUPERTILES = 4


class TileAxis(NamedTuple):
    """The blocks sorted by tile, each tile's offset in `members`, and each block's offset in its tile."""

    members: DeviceArray
    member_offsets: DeviceArray
    offsets: DeviceArray


class Tiling:
    """Along one axis: block i lies in tile `tiles[i]`, from its row `offsets[i]` on.

    Tiles SIDE s to SIDE (s + 1) - 1 form supertile s; some may be empty. Indices are in spatial order.
    """

    def __init__(self, blocking: Blocking, size: int, graph: Graph, domains: np.ndarray) -> None:
        self.blocking, self.size = Blocking(blocking.host_sizes, blocking.device), size  # see `attach_tiling`
        tiles, tile_graph = cluster_nodes(graph, blocking.host_sizes, size, domains)
        # A supertile is two compact groups of tiles, since a thread block or a warp may compute only a part.
        groups, group_graph, tile_ranks = _cluster_equal_nodes(tile_graph, SIDE // 2, tiles, domains)
        supertiles, supertile_graph, group_ranks = _cluster_equal_nodes(
            group_graph, 2, groups[tiles], domains
        )
        self.supertiles = len(supertile_graph.indptr) - 1
        # Sort by domain first, so that each rank gets complete bands of a symmetric result, and equal load.
        keys = compute_spatial_indices(supertile_graph)[supertiles[groups[tiles]]] + self.supertiles * domains
        cells = (group_ranks[groups] * (SIDE // 2) + tile_ranks)[tiles]
        self.host_tiles = np.searchsorted(sort_unique(keys), keys) * SIDE + cells
        self.host_offsets = compute_offsets_in_groups(tiles, blocking.host_sizes)
        self.extent = int((self.host_offsets + blocking.host_sizes).max())  # rows in use in the fullest tile
        self.max_block_count = int(np.bincount(tiles).max())  # in a tile
        self.grouped = self.max_block_count > 1
        self.tiles = blocking.device.asarray(self.host_tiles)

    @functools.cached_property
    def offsets(self) -> DeviceArray:
        return self.blocking.device.asarray(self.host_offsets)

    @functools.cached_property
    def axis(self) -> TileAxis:
        order = np.argsort(self.host_tiles, kind="stable")
        member_offsets = np.searchsorted(self.host_tiles[order], np.arange(self.supertiles * SIDE + 1))
        return TileAxis(
            self.blocking.device.asarray(order), self.blocking.device.asarray(member_offsets), self.offsets
        )

    def compute_tile_minima(self, values: np.ndarray) -> np.ndarray:
        minima = np.full(self.supertiles * SIDE, np.inf)
        np.minimum.at(minima, self.host_tiles, values)
        return minima


def _cluster_equal_nodes(
    graph: Graph, capacity: int, block_nodes: np.ndarray, block_domains: np.ndarray
) -> tuple[np.ndarray, Graph, np.ndarray]:
    """Group up to `capacity` nodes. Return the labels, the coarse graph, and the indices in the groups."""
    ones = np.ones(len(graph.indptr) - 1, np.int64)
    domains = np.empty_like(ones)
    domains[block_nodes] = block_domains
    labels, coarse_graph = cluster_nodes(graph, ones, capacity, domains)
    return labels, coarse_graph, compute_offsets_in_groups(labels, ones)


class TileLayout(NamedTuple):
    tilings: tuple[Tiling, Tiling, Tiling]  # of the rows, the inner index and the columns
    fills: list[float]  # the fraction of a tile's entries that is in blocks, for A and for B
    parameters: Parameters
    is_tuned: bool


def choose_tilings(
    a: Blocks,
    b: Blocks,
    distribution: Distribution,
    size: int,
    block_counts: tuple[int, int],
    min_norms: list[float],
) -> tuple[tuple[Tiling, Tiling, Tiling], list[float]]:
    """Return the tilings of the rows, inner index and columns, and the tile fill fractions of `a` and `b`.

    Blocks are grouped in index order, or by a square operand's neighbour graph if that gives denser tiles.
    Blocks of A and of B with norms over their `min_norms` count as significant.
    """
    ranks = distribution.ranks
    axes = [
        (a.row_blocking, distribution.row_domains),
        (a.col_blocking, distribution.row_domains),
        (b.col_blocking, distribution.col_domains),
    ]
    if a.row_blocking.count != a.col_blocking.count:
        axes[1] = a.col_blocking, np.zeros(a.col_blocking.count, np.int64)
    square_operands = [x for x in (a, b) if x.row_blocking.count == x.col_blocking.count]
    graphs: list[dict[int, Graph]] = [{}]
    if square_operands:
        densest = max(square_operands, key=lambda x: block_counts[x is not a])
        graphs.append({densest.row_blocking.count: build_neighbour_graph(densest, ranks)})
    candidates, count_readers = [], []
    for graph in graphs:
        tilings: list[Tiling] = []
        for i, (blocking, domains) in enumerate(axes):
            equal_tilings = [
                tilings[j] for j in range(i) if axes[j][0] == blocking and np.array_equal(axes[j][1], domains)
            ]
            if equal_tilings:
                tilings.append(equal_tilings[0])
            elif blocking.count in graph:
                tilings.append(Tiling(blocking, size, graph[blocking.count], domains))
            else:
                tilings.append(get_sequential_tiling(blocking, size, domains))
        candidates.append((tilings[0], tilings[1], tilings[2]))
        count_readers.append(sample_fill(a, tilings[0], tilings[1], min_norms[0]))
        if a is not b:
            count_readers.append(sample_fill(b, tilings[1], tilings[2], min_norms[1]))
    counts = ranks.sum(np.array([read_counts() for read_counts in count_readers])).reshape(len(graphs), -1, 4)
    best_index = int((counts[..., 2] / np.maximum(counts[..., 3], 1)).sum(axis=1).argmax())
    fills = [entries / (tiles * size * size) if tiles else 1.0 for entries, tiles, _, _ in counts[best_index]]
    return candidates[best_index], [fills[0], fills[-1]]


def get_sequential_tiling(blocking: Blocking, size: int, domains: np.ndarray | None = None) -> Tiling:
    """Return the tiling in block index order. It is independent of the entries, so products share it."""
    domains = np.zeros(blocking.count, np.int64) if domains is None else domains.astype(np.int64)
    return _make_sequential_tiling(blocking.device, blocking.host_sizes.tobytes(), domains.tobytes(), size)


@functools.lru_cache(8)
def _make_sequential_tiling(device: Device, block_sizes: bytes, domains: bytes, size: int) -> Tiling:
    blocking = Blocking(np.frombuffer(block_sizes, np.int64), device)
    return Tiling(
        blocking, size, Graph.from_node_count(blocking.count), np.frombuffer(domains, np.int64).copy()
    )


def sample_fill(blocks: Blocks, rows: Tiling, cols: Tiling, min_norm: float) -> Callable[[], np.ndarray]:
    """Start counting [entries, tiles, significant entries, cost] in sampled supertile rows of `blocks`.

    Significant blocks have norms over `min_norm`. The counts of their tiles and tile columns measure the
    quality of an ordering, even in a full matrix. The returned function waits for the counts.
    """
    device = blocks.device
    step = max(1, rows.supertiles // SAMPLED_SUPERTILES)
    supertiles, tiles = np.divmod(rows.host_tiles, SIDE)
    sample = np.flatnonzero(supertiles % step == step // 2)
    tile_rows = supertiles[sample] // step * SIDE + tiles[sample]
    shape = 2, int(tile_rows.max()) // SIDE + 1, SIDE, cols.supertiles * SIDE
    tile_flags, entries = device.xp.zeros(shape, np.bool_), device.xp.empty((len(sample), 2))
    index = (
        device.asarray(np.stack([sample, tile_rows], axis=1)),
        blocks.indptr,
        blocks.cols,
        blocks.norms,
    )
    _mark_tiles(device, len(sample), *index, min_norm, cols.tiles, cols.blocking.sizes, tile_flags, entries)

    def read_counts() -> np.ndarray:
        occupied, significant = device.to_host(tile_flags)
        columns = significant.any(axis=1)  # each is a factor of outer products
        cost = np.count_nonzero(significant) + SIDE * np.count_nonzero(columns)
        total, significant_total = rows.blocking.host_sizes[sample] @ device.to_host(entries)
        return np.array([total, np.count_nonzero(occupied), significant_total, cost])

    return read_counts


@kernel(lanes=128, grain=100)
def _mark_tiles(
    team: int,
    lane: int,
    sample: DeviceArray,
    indptr: DeviceArray,
    cols: DeviceArray,
    norms: DeviceArray,
    min_norm: float,
    tiles: DeviceArray,
    sizes: DeviceArray,
    tile_flags: DeviceArray,
    entries: DeviceArray,
) -> None:
    row, tile_row = sample[team, 0], sample[team, 1]
    width, significant_width = 0, 0
    for block in range(indptr[row] + lane, indptr[row + 1], LANES):
        tile_flags[0, tile_row >> 3, tile_row & 7, tiles[cols[block]]] = True
        width += sizes[cols[block]]
        if norms[block] >= min_norm:
            tile_flags[1, tile_row >> 3, tile_row & 7, tiles[cols[block]]] = True
            significant_width += sizes[cols[block]]
    total, significant_total = team_sum(width), team_sum(significant_width)
    if lane == 0:
        entries[team, 0], entries[team, 1] = total, significant_total
