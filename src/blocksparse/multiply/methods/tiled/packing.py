"""An operand as supertiles of zero-padded tiles, in the layouts that the kernels read."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ....backend import (
    LANES,
    Device,
    DeviceArray,
    Kernel,
    get_array_device,
    kernel,
    popcount,
    shared_array,
    sync,
    team_ballot,
    unsigned,
)
from ....backend.memory import get_address
from ....storage import EncodedBlocks
from ....storage.codec import BlockSource, decode_block
from ....storage.indexing import exclusive_scan
from .parameters import SIDE
from .tile_index import CELLS, TileMembers, TilePattern, count_lower_bits, get_tile_index
from .tiling import Tiling

type Allocator = Callable[[int, Any], DeviceArray]


class Layout(NamedTuple):
    """The first `height` rows of a tile, in panels of `panel` columns."""

    height: int
    panel: int
    interleave: int = 1  # the number of interleaved rows

    def compute_cell_order(self, size: int) -> np.ndarray:
        """Return the row-major index of each packed entry of a `size` x `size` tile."""
        row, col = np.divmod(np.arange(self.height * size), size)
        panel, col = np.divmod(col, self.panel)
        group, row = np.divmod(row, self.interleave)
        return np.lexsort((row, col, group, panel)).astype(np.int32)


class Rounding(NamedTuple):
    """The error of a product of tiles is under `relative` times the product of their norms.

    To cover underflow, `floor` times its operand's largest norm is added to each norm first.
    """

    relative: float
    floor: float


class Formats(NamedTuple):
    """The tile layouts that a device's kernel reads, and its rounding errors."""

    fp64: Layout
    low_precision: Layout
    low_precision_dtype: Any
    max_exponent: int  # low-precision entries are scaled to below 2^max_exponent
    rounding: Rounding
    split_rounding: Rounding | None  # if the kernel can also take each entry as two low-precision numbers


class Selection(NamedTuple):
    """The tiles to pack in each format.

    `offsets` has the number of float64 tiles before each supertile, + 2^32 x that of low-precision tiles.
    """

    fp64_masks: DeviceArray
    low_precision_masks: DeviceArray
    offsets: DeviceArray
    fp64_count: int
    low_precision_count: int

    @classmethod
    def from_masks(cls, fp64_masks: DeviceArray, low_precision_masks: DeviceArray) -> Selection:
        device = get_array_device(fp64_masks)
        counts = device.xp.empty_like(fp64_masks)
        _count_tiles(device, len(counts), fp64_masks, low_precision_masks, counts)
        offsets = exclusive_scan(counts)
        low_precision_count, fp64_count = divmod(int(offsets[-1]), 1 << 32)
        return cls(fp64_masks, low_precision_masks, offsets, fp64_count, low_precision_count)


class Packed(NamedTuple):
    """The masks and offsets of a `Selection`, and its tiles."""

    fp64_masks: DeviceArray
    low_precision_masks: DeviceArray
    offsets: DeviceArray
    fp64: DeviceArray
    low_precision: DeviceArray  # empty when the product is in full precision
    remainders: DeviceArray  # the rounding error of each `low_precision` entry, for split products


class TiledOperand:
    """`scale` multiplies the low-precision copy (0: none). Tiles under `min_fp64_norm` omit float64."""

    def __init__(
        self,
        blocks: EncodedBlocks,
        rows: Tiling,
        cols: Tiling,
        formats: Formats,
        scale: float,
        min_fp64_norm: float,
    ) -> None:
        self.blocks, self._rows, self._cols, self._formats, self._scale = blocks, rows, cols, formats, scale
        self.pattern, self._min_fp64_norm = get_tile_index(blocks, rows, cols).pattern, min_fp64_norm

    @functools.cached_property
    def _masks(self) -> tuple[Any, ...]:
        device, masks = self.blocks.device, self.pattern.members.masks
        fp64_masks = device.xp.empty_like(masks)
        _find_large_tiles(device, len(masks), self.pattern.tile_norms.norms, self._min_fp64_norm, fp64_masks)
        return fp64_masks, masks * bool(self._scale)

    @functools.cached_property
    def all_tiles(self) -> Selection:
        """The tiles that any batch may need."""
        return Selection.from_masks(*self._masks)

    def make_empty_masks(self) -> DeviceArray:
        """Return the argument of `Schedule.mark_tiles`."""
        return self.blocks.device.xp.zeros(2 * len(self.pattern.members.masks), np.int64)

    def restrict_tiles(self, masks: DeviceArray) -> TiledOperand:
        """Return a view whose `all_tiles` are those marked in `masks`."""
        return self._make_view(self.pattern, tuple(masks.reshape(2, -1)))

    def select_columns(self, first: int, last: int) -> TiledOperand:
        """Return a view of the supertile columns in `range(first, last)`."""
        cols = self.pattern.tile_norms.cols
        index = self.blocks.device.xp.flatnonzero((cols >= first) & (cols < last))
        return self._make_view(self.pattern.select_supertiles(index), tuple(x[index] for x in self._masks))

    def _make_view(self, pattern: TilePattern, masks: tuple[Any, ...]) -> TiledOperand:
        view = copy.copy(self)
        view.pattern, view._masks = pattern, masks
        vars(view).pop("all_tiles", None)
        return view

    def count_bytes_by_column(self) -> np.ndarray:
        """Return the `count_bytes` of all tiles in each supertile column."""
        device, cols = self.blocks.device, self.pattern.tile_norms.cols
        counts = device.xp.diff(self.all_tiles.offsets)
        low_precision_counts, fp64_counts = (
            device.to_host(device.xp.bincount(cols, part.astype(np.float64), self._cols.supertiles))
            for part in (counts >> 32, counts & 0xFFFFFFFF)
        )
        return self._count_tile_bytes(low_precision_counts, fp64_counts)

    def count_bytes(self, selection: Selection, is_staged: bool = True) -> float:
        """Return the packed size of `selection`, plus staging panels if spilled blocks are staged."""
        return float(self._count_tile_bytes(selection.low_precision_count, selection.fp64_count, is_staged))

    def _count_tile_bytes(self, low_precision_count: Any, fp64_count: Any, is_staged: bool = True) -> Any:
        size, formats, panels = self._rows.size, self._formats, self.blocks.data
        low_precision_bytes = (
            formats.low_precision.height * size * np.dtype(formats.low_precision_dtype).itemsize
        )
        low_precision_bytes *= 2 if formats.split_rounding else 1
        stored_bytes = min(8 * size**2, 2 * panels.nbytes / max(self.pattern.tile_count, 1))  # both triangles
        staged_bytes = (
            2 * (is_staged and panels.is_spilled) * stored_bytes * np.maximum(low_precision_count, fp64_count)
        )
        return low_precision_count * low_precision_bytes + fp64_count * 8 * size**2 + staged_bytes

    def find_blocks(self, selection: Selection) -> DeviceArray:
        """Return the mask of the blocks that lie in the tiles of `selection`."""
        mask = self.blocks.device.xp.zeros(len(self.blocks), np.bool_)
        tile_masks = selection.fp64_masks | selection.low_precision_masks
        _mark_blocks(self.blocks.device, len(tile_masks), tile_masks, self.pattern.members, mask)
        return mask

    def pack_tiles(self, selection: Selection, blocks: EncodedBlocks, allocate: Allocator) -> Packed:
        """Pack the tiles of `selection` from `blocks`, which is `self.blocks` or a prefetched view."""
        device, size, formats, pattern = blocks.device, self._rows.size, self._formats, self.pattern
        tables = (
            _upload_cell_order(device, formats.fp64, size),
            _upload_cell_order(device, formats.low_precision, size),
        )
        fp64 = _allocate_tiles(allocate, selection.fp64_count * size**2, np.float64)
        low_precision = _allocate_tiles(
            allocate, selection.low_precision_count * len(tables[1]), formats.low_precision_dtype
        )
        remainders = _allocate_tiles(
            allocate, len(low_precision) if formats.split_rounding else 0, formats.low_precision_dtype
        )
        gather_tiles = make_gather_kernel(size)
        # One subgroup of at least 8 lanes decodes each block of a tile.
        subgroup_count = min(
            1 << (-(-len(blocks) // max(pattern.tile_count, 1)) - 1).bit_length(), gather_tiles.lanes // 8
        )
        packed = Packed(*selection[:3], fp64, low_precision, remainders)
        is_row_major = formats.low_precision == Layout(size, size) and not formats.split_rounding
        offsets = self._rows.offsets, self._cols.offsets
        layout = PackingLayout(*offsets, *tables, is_row_major, subgroup_count, self._scale)
        with blocks.map_source() as source:
            gather_tiles(device, SIDE * len(selection.fp64_masks), source, pattern.members, layout, packed)
        return packed


def _allocate_tiles(allocate: Allocator, length: int, dtype: Any) -> DeviceArray:
    # The CPU's vector loads that straddle cache lines run at half the rate.
    padded = allocate(length + 32, dtype)
    start = -get_address(padded) % 64 // padded.itemsize
    return padded[start : start + length]


@functools.cache
def _upload_cell_order(device: Device, layout: Layout, size: int) -> DeviceArray:
    return device.asarray(layout.compute_cell_order(size))


@kernel(lanes=32, grain=2000)
def _find_large_tiles(
    supertile: int, lane: int, norms: DeviceArray, min_norm: float, masks: DeviceArray
) -> None:
    mask = 0
    for cell in range(lane, CELLS, LANES):
        mask |= team_ballot(norms[supertile, cell] >= min_norm) << cell - lane
    if lane == 0:
        masks[supertile] = mask


@kernel(lanes=1, grain=20000)
def _count_tiles(
    supertile: int, lane: int, fp64_masks: DeviceArray, low_precision_masks: DeviceArray, counts: DeviceArray
) -> None:
    counts[supertile] = popcount(fp64_masks[supertile]) + (popcount(low_precision_masks[supertile]) << 32)


@kernel(lanes=32, grain=500)
def _mark_blocks(
    supertile: int, lane: int, masks: DeviceArray, members: TileMembers, is_needed: DeviceArray
) -> None:
    for cell in range(lane, CELLS, LANES):
        if (masks[supertile] >> cell) & 1:
            tile = members.first_tiles[supertile] + count_lower_bits(members.masks[supertile], cell)
            for member in range(members.tile_offsets[tile], members.tile_offsets[tile + 1]):
                is_needed[members.order[member]] = True


class PackingLayout(NamedTuple):
    """Each block row's and column's offset in its tile, and the cell orders of both formats."""

    row_offsets: DeviceArray
    col_offsets: DeviceArray
    fp64_cells: DeviceArray
    low_precision_cells: DeviceArray
    is_row_major: bool  # the low-precision format, which then has no remainders
    subgroup_count: int
    scale: float


@functools.cache
def make_gather_kernel(size: int) -> Kernel:
    """Return the kernel that packs tiles of `size`. It decodes in shared memory, to coalesce its stores."""
    cell_count = size * size

    def gather_tiles(
        team: int, lane: int, source: BlockSource, members: TileMembers, layout: PackingLayout, packed: Packed
    ) -> None:
        tile, supertile = shared_array(cell_count, np.float64), team >> 3
        fp64_mask, low_precision_mask = packed.fp64_masks[supertile], packed.low_precision_masks[supertile]
        low_precision_size = len(layout.low_precision_cells)
        shift = popcount(max(LANES >> popcount(layout.subgroup_count - 1), 1) - 1)
        pending_mask = (fp64_mask | low_precision_mask) >> SIDE * (team & 7) & 255
        while pending_mask != 0:
            cell = SIDE * (team & 7) + popcount((pending_mask - 1) & ~pending_mask)
            pending_mask &= pending_mask - 1
            tile_index = members.first_tiles[supertile] + count_lower_bits(members.masks[supertile], cell)
            member = members.tile_offsets[tile_index] + (lane >> shift)
            for i in range(lane, cell_count, LANES):
                tile[unsigned(i)] = 0.0
            sync()
            while member < members.tile_offsets[tile_index + 1]:
                block = members.order[member]
                offset = (
                    layout.row_offsets[source.rows[block]] * size + layout.col_offsets[source.cols[block]]
                )
                decode_block(lane & (1 << shift) - 1, 1 << shift, source, block, tile, offset, size, 1.0)
                member += LANES >> shift
            sync()
            if (low_precision_mask >> cell) & 1:
                first = (packed.offsets[supertile] >> 32) + count_lower_bits(low_precision_mask, cell)
                first *= low_precision_size
                if layout.is_row_major:  # which vectorises
                    for i in range(lane, cell_count, LANES):
                        packed.low_precision[unsigned(first + i)] = layout.scale * tile[unsigned(i)]
                else:
                    for i in range(lane, low_precision_size, LANES):
                        index = unsigned(first + i)
                        entry = layout.scale * tile[unsigned(layout.low_precision_cells[unsigned(i)])]
                        packed.low_precision[index] = entry
                        if len(packed.remainders) > 0:
                            packed.remainders[index] = entry - packed.low_precision[index]
            if (fp64_mask >> cell) & 1:
                first = (packed.offsets[supertile] & 0xFFFFFFFF) + count_lower_bits(fp64_mask, cell)
                for i in range(lane, cell_count, LANES):
                    packed.fp64[unsigned(first * cell_count + i)] = tile[
                        unsigned(layout.fp64_cells[unsigned(i)])
                    ]
            sync()

    return kernel(32 if size == 16 else 64, grain=8)(gather_tiles)
