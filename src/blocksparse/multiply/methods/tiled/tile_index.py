"""An operand's blocks sorted by supertile and tile, with the norms of the tiles."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ....backend import (
    LANES,
    DeviceArray,
    atomic_add,
    device_function,
    kernel,
    popcount,
    shared_array,
    sqrt,
    sync,
    team_ballot,
    unsigned,
)
from ....storage import Blocks
from ....storage.indexing import compute_indptr
from .parameters import SIDE
from .tiling import Tiling

CELLS = SIDE * SIDE
FIRST_COLUMN = 0x0101010101010101  # of a supertile's mask
MIN_TILE_NORM = 1e-300  # not 0, so that the product with an infinite norm is infinite


class TileNorms(NamedTuple):
    """Supertiles, sorted. An absent tile has the norm NaN, so that none of its products reaches a threshold.

    A tile that contains a NaN has an infinite norm.
    """

    rows: DeviceArray
    cols: DeviceArray
    norms: DeviceArray  # (supertiles, CELLS)
    maxima: DeviceArray  # (supertiles, 2 SIDE): of each row of norms, and then of each column
    max_norms: DeviceArray


class TileMembers(NamedTuple):
    """The tiles of each supertile, and the blocks of each tile. Bit SIDE i + j of a mask is tile (i, j)."""

    masks: DeviceArray
    first_tiles: DeviceArray
    tile_offsets: DeviceArray  # each tile's offset in `order`
    order: DeviceArray  # the block indices, sorted by tile


@dataclass(frozen=True)
class TilePattern:
    tile_norms: TileNorms
    members: TileMembers
    row_tile_counts: DeviceArray  # the number of tiles in each row of tiles
    col_tile_counts: DeviceArray

    @property
    def tile_count(self) -> int:
        return len(self.members.tile_offsets) - 1

    @functools.cached_property
    def indptr(self) -> DeviceArray:
        return compute_indptr(self.tile_norms.rows, len(self.row_tile_counts) // SIDE)

    def select_supertiles(self, index: DeviceArray) -> TilePattern:
        """Return a view of the supertiles at `index`, with the tile counts of the complete pattern."""
        masks, first_tiles = self.members.masks[index], self.members.first_tiles[index]
        tile_norms = TileNorms(*(array[index] for array in self.tile_norms))
        return replace(
            self, tile_norms=tile_norms, members=self.members._replace(masks=masks, first_tiles=first_tiles)
        )


class TileIndex:
    """Counts the tiles first, since the `pattern` of a scattered matrix would be many times its size."""

    def __init__(self, blocks: Blocks, rows: Tiling, cols: Tiling) -> None:
        device, xp, count = blocks.device, blocks.device.xp, len(blocks)
        self.tilings, self._block_norms = (rows, cols), blocks.norms
        keys, ends = xp.empty(count, np.int64), xp.empty(count, np.int64)
        _compute_key(device, count, blocks.rows, blocks.cols, rows.tiles, cols.tiles, cols.supertiles, keys)
        order = keys.argsort()
        _flag_run_starts(device, count, keys, order, ends)
        total = int(xp.cumsum(ends, out=ends)[-1]) if count else 0
        self.supertile_count, self.tile_count = divmod(total, 1 << 32)
        lengths = self.supertile_count, self.supertile_count + 1, self.tile_count + 1, self.tile_count
        masks, first_tiles, tile_offsets, self._tile_keys = (xp.empty(x, np.int64) for x in lengths)
        self._members = TileMembers(masks, first_tiles, tile_offsets, order)
        _list_runs(device, count + 1, keys, ends, self._members, self._tile_keys)

    @functools.cached_property
    def pattern(self) -> TilePattern:
        device, count = self.tilings[0].blocking.device, self.supertile_count
        xp = device.xp
        norms = xp.empty((count, CELLS)), xp.empty((count, 2 * SIDE)), xp.empty(count)
        tile_norms = TileNorms(xp.empty(count, np.int64), xp.empty(count, np.int64), *norms)
        tile_counts = [xp.zeros(SIDE * tiling.supertiles, np.int64) for tiling in self.tilings]
        inputs = self._tile_keys, self._block_norms, self._members
        _summarise_supertile(device, count, *inputs, tile_norms, *tile_counts)
        return TilePattern(tile_norms, self._members, *tile_counts)


def get_tile_index(blocks: Blocks, rows: Tiling, cols: Tiling) -> TileIndex:
    """Return the index for these tilings. `blocks` keeps the latest."""
    index = vars(blocks).get("tile_index")
    if index is None or index.tilings != (rows, cols):
        index = vars(blocks)["tile_index"] = TileIndex(blocks, rows, cols)
    return index


@kernel(lanes=1, grain=100_000)
def _compute_key(
    block: int,
    lane: int,
    rows: DeviceArray,
    cols: DeviceArray,
    row_tiles: DeviceArray,
    col_tiles: DeviceArray,
    col_count: int,
    keys: DeviceArray,
) -> None:
    row, col = row_tiles[unsigned(rows[block])], col_tiles[unsigned(cols[block])]
    keys[block] = ((row >> 3) * col_count + (col >> 3)) * CELLS + (row & 7) * SIDE + (col & 7)


@kernel(lanes=1, grain=100_000)
def _flag_run_starts(
    position: int, lane: int, keys: DeviceArray, order: DeviceArray, flags: DeviceArray
) -> None:
    """Write 1 for the first block of a tile, plus 2^32 for that of a supertile."""
    key, previous = keys[order[position]], keys[order[position - 1]] if position > 0 else -1
    flags[position] = int(key != previous) + (int(key >> 6 != previous >> 6) << 32)


@kernel(lanes=1, grain=100_000)
def _list_runs(
    position: int,
    lane: int,
    keys: DeviceArray,
    ends: DeviceArray,
    members: TileMembers,
    tile_keys: DeviceArray,
) -> None:
    """`ends` is the cumulative sum of the flags. The position after the last block ends both lists."""
    start = ends[position - 1] if position > 0 else 0
    is_last, tile = position == len(keys), start & 0xFFFFFFFF
    if is_last or ends[position] != start:
        members.tile_offsets[tile] = position
        if not is_last:
            tile_keys[tile] = keys[members.order[position]]
        if is_last or ends[position] >> 32 != start >> 32:
            members.first_tiles[start >> 32] = tile


@device_function
def count_lower_bits(mask: int, bit: int) -> int:
    return popcount(mask & ~(-1 << bit))


@device_function
def _find_max_norm(norms: DeviceArray, first: int, step: int, count: int) -> float:
    """Return the maximum of `count` norms, or NaN if all are NaN."""
    max_norm = 0.0
    for i in range(count):
        max_norm = norms[first + i * step] if norms[first + i * step] > max_norm else max_norm
    return max_norm if max_norm > 0.0 else np.nan


@kernel(lanes=32, grain=200)
def _summarise_supertile(
    supertile: int,
    lane: int,
    tile_keys: DeviceArray,
    block_norms: DeviceArray,
    members: TileMembers,
    output: TileNorms,
    row_tile_counts: DeviceArray,
    col_tile_counts: DeviceArray,
) -> None:
    norms, first_tile = shared_array(CELLS, np.float64), members.first_tiles[supertile]
    key, col_count = tile_keys[first_tile] // CELLS, len(col_tile_counts) // SIDE
    row, col = key // col_count, key % col_count
    for cell in range(lane, CELLS, LANES):
        norms[cell] = np.nan
    sync()
    for tile in range(first_tile + lane, members.first_tiles[supertile + 1], LANES):
        total, squares = 0.0, 0.0
        for position in range(members.tile_offsets[tile], members.tile_offsets[tile + 1]):
            block_norm = block_norms[members.order[position]]
            total, squares = total + block_norm, squares + block_norm * block_norm
        # Where squares may leave the range of float64, the sum of norms is an upper bound.
        norm = sqrt(squares) if total > 1e-140 and total < 1e140 else total
        norms[tile_keys[tile] & (CELLS - 1)] = max(norm, MIN_TILE_NORM) if norm <= 1.7e308 else np.inf
    sync()
    mask = 0
    for cell in range(lane, CELLS, LANES):
        output.norms[supertile, cell] = norms[cell]
        mask |= team_ballot(norms[cell] > 0.0) << cell - lane
    for i in range(lane, SIDE, LANES):
        output.maxima[supertile, i] = _find_max_norm(norms, SIDE * i, 1, SIDE)
        output.maxima[supertile, SIDE + i] = _find_max_norm(norms, i, SIDE, SIDE)
        atomic_add(row_tile_counts, SIDE * row + i, popcount(mask >> SIDE * i & 255))
        atomic_add(col_tile_counts, SIDE * col + i, popcount(mask >> i & FIRST_COLUMN))
    if lane == 0:
        output.rows[supertile], output.cols[supertile] = row, col
        output.max_norms[supertile] = _find_max_norm(norms, 0, 1, CELLS)
        members.masks[supertile] = mask
