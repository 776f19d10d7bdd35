"""The product by tiles: screen, pack what a batch needs, run the kernel, and find the result's blocks."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ....backend import LANES, Device, DeviceArray, has_all, kernel, sqrt
from ....storage import Blocks, EncodedBlocks
from ....storage.encoded import to_encoded
from ....storage.indexing import exclusive_scan, split_by_weight
from ...cost_model import NormSample
from ...options import LocalProduct
from .batching import PackedBatches
from .packing import Packed, TiledOperand
from .parameters import SIDE, Parameters
from .screening import (
    MIN_EXACT_SQUARES,
    NO_BAND,
    Schedule,
    ScheduleBuilder,
    ScreeningParameters,
    Totals,
    is_supertile_computed,
    screen_products,
)
from .tile_index import CELLS, count_lower_bits, get_tile_index
from .tiling import TileAxis, TileLayout, Tiling

SHARED_BAND = 2  # supertiles; see `is_supertile_computed`
MAX_NORM_EXPONENT = 400  # of an operand's largest norm, within which its low-precision scale is safe


class OutputTiles(NamedTuple):
    """The position of each tile of a batch, and the offset of its blocks, which are none if it is small."""

    rows: DeviceArray
    cols: DeviceArray
    block_offsets: DeviceArray


class TiledProduct:
    """The product of one rank's A with successive panels of B."""

    def __init__(
        self, task: LocalProduct, layout: TileLayout, samples: tuple[NormSample, NormSample] | None
    ) -> None:
        """`samples` are the norm samples of A and of B, or None for full precision."""
        self.task, self.device, options = task, task.a.device, task.options
        self.rows, self.inner, self.cols = layout.tilings
        self.kernel = _make_kernel(
            self.device, layout.parameters, tuple(tiling.extent for tiling in layout.tilings)
        )
        self.formats = self.kernel.get_formats(self._count_max_row_tiles())
        thresholds = self.rows.compute_tile_minima(task.thresholds)
        roundings, self.scales, self.min_fp64_norms = np.empty((0, 3)), [0.0, 0.0], [0.0, 0.0]
        if samples and all(2.0**-MAX_NORM_EXPONENT < x.max_norm < 2.0**MAX_NORM_EXPONENT for x in samples):
            max_norms = np.array([sample.max_norm for sample in samples])
            self.scales = [2.0 ** (self.formats.max_exponent - math.frexp(x)[1]) for x in max_norms]
            formats = filter(None, (self.formats.rounding, self.formats.split_rounding))
            roundings = np.array([(rounding.relative, *(rounding.floor * max_norms)) for rounding in formats])
            if all(sample.is_finite for sample in samples):
                self.min_fp64_norms = self._compute_min_fp64_norms(roundings[-1], max_norms, thresholds.min())
        self.screening = ScreeningParameters(
            self.device.asarray(thresholds),
            # Other ranks omit blocks of B, whose errors the screening does not see.
            -np.inf if task.is_distributed else options.max_skipped / abs(options.alpha),
            options.min_norm / abs(options.alpha),
            self.device.asarray(roundings),
            _get_band(task),
            options.keep_pattern,
            layout.parameters.patch,
            self.cols.supertiles,
            *self._index_addend(),
        )
        self._batches: PackedBatches | None = None

    def _index_addend(self) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        """Return the row offsets, the columns and the masks of the addend's supertiles."""
        if self.task.addend is None:
            zeros = self.device.xp.zeros(self.rows.supertiles + 1, np.int64)
            return zeros, zeros, zeros
        pattern = get_tile_index(self.task.addend, self.rows, self.cols).pattern
        return pattern.indptr, pattern.tile_norms.cols, pattern.members.masks

    def _compute_min_fp64_norms(
        self, rounding: np.ndarray, max_norms: np.ndarray, threshold: float
    ) -> list[float]:
        """Return the tile norms of A and B below which no product needs float64."""
        relative, floors = 1.01 * rounding[0], rounding[1:]
        counts = self.inner.max_block_count * np.array([self.rows.max_block_count, self.cols.max_block_count])
        with np.errstate(over="ignore"):
            return (threshold / (relative * (max_norms * np.sqrt(counts) + floors))[::-1] - floors).tolist()

    def _count_max_row_tiles(self) -> int:
        block_count = int(np.diff(self.task.a.host_indptr).max())
        # A row of tiles has no more tiles than its block rows have blocks.
        return min(block_count * self.rows.max_block_count, self.inner.supertiles * SIDE)

    def __call__(self, b: EncodedBlocks) -> Iterator[Blocks]:
        if self._batches is None:
            a, rounding = to_encoded(self.task.a), (self.scales[0], self.min_fp64_norms[0])
            left = TiledOperand(a, self.rows, self.inner, self.formats, *rounding)
            self._batches = self._make_batches(left)
        right = self._batches.left
        if not (b is self.task.a and self.rows is self.inner is self.cols):
            right = TiledOperand(
                b, self.inner, self.cols, self.formats, self.scales[1], self.min_fp64_norms[1]
            )
        counts = self._batches.left.pattern.col_tile_counts, right.pattern.row_tile_counts
        # `record_totals` subtracts the products that are computed.
        self.task.options.statistics.skipped_products += int(np.dot(*map(self.device.to_host, counts)))
        for schedule, tile_count, *operands in self._batches.iterate_batches(
            right, not self.task.is_distributed
        ):
            yield from self._run_schedule(schedule, tile_count, *operands)
            del schedule, operands

    def _make_batches(self, left: TiledOperand) -> PackedBatches:
        xp, parameters, workspace = self.device.xp, self.screening, self.task.workspace
        statistics, tile_flops = self.task.options.statistics, self.kernel.flops
        # With several blocks in a tile, a row has fewer tile products than block products to share the error.
        thresholds = parameters.max_error / xp.maximum(left.pattern.row_tile_counts, 1)
        parameters = parameters._replace(thresholds=xp.maximum(parameters.thresholds, thresholds))

        def screen_operands(a: TiledOperand, b: TiledOperand) -> list[ScheduleBuilder]:
            return screen_products(a.pattern, b.pattern, parameters, workspace.pair_limit)

        def record_totals(totals: Totals) -> None:
            _, fp64, low_precision = totals
            statistics.add_products(fp64, fp64 * tile_flops, skipped=-fp64 - low_precision)
            statistics.add_products(low_precision, low_precision * tile_flops, low_precision=True)

        return PackedBatches(left, workspace, screen_operands, record_totals)

    def _run_schedule(
        self, schedule: Schedule, tile_count: int, left: Packed, right: Packed
    ) -> Iterator[Blocks]:
        size, options = self.rows.size, self.task.options
        inverse_scale = 1 / (self.scales[0] * self.scales[1]) if self.scales[0] else 0.0
        slots, spans = exclusive_scan(schedule.tile_counts), [(0, len(schedule.rows))]
        if tile_count > (limit := self.task.workspace.batch_bytes // (8 * size * size)):
            spans = split_by_weight(self.device.to_host(slots), limit)
        for first, last in spans:
            part, part_slots, count = schedule, slots, tile_count
            if len(spans) > 1:
                part = schedule.select_supertiles(slice(first, last))
                part_slots = slots[first : last + 1] - slots[first]
                count = int(part_slots[-1])
            data, squares = self.device.allocate(count * size * size, np.float64), self.device.xp.empty(count)
            self.kernel(
                part, part_slots, left, right, inverse_scale, options.alpha, options.min_norm, data, squares
            )
            yield self._extract_blocks(part, part_slots, data, squares)
            del data

    def _extract_blocks(
        self, schedule: Schedule, slots: DeviceArray, data: DeviceArray, squares: DeviceArray
    ) -> Blocks:
        """Return the significant blocks of C's row-major tiles in `data`, with squared norms `squares`."""
        device, xp, options = self.device, self.device.xp, self.task.options
        tile_rows, tile_cols = xp.empty((2, len(squares)), np.int64)
        tiles = OutputTiles(tile_rows, tile_cols, xp.zeros(len(squares) + 1, np.int64))
        axes = self.rows.axis, self.cols.axis, self.task.is_symmetric
        _list_tiles(device, len(schedule.rows), schedule, slots, squares, options.min_norm, *axes, tiles)
        count = int(xp.cumsum(tiles.block_offsets, out=tiles.block_offsets)[-1])
        rows, cols, offsets, strides = (xp.empty(count, np.int64) for _ in range(4))
        _list_blocks(device, len(squares), tiles, *axes, self.rows.size, rows, cols, offsets, strides)
        blocks = Blocks(self.rows.blocking, self.cols.blocking, rows, cols, offsets, strides, data)
        # Encoding finds the norms anyway, and an addend changes them.
        if not (options.storage_tolerance or options.beta or self.rows.grouped or self.cols.grouped):
            squares = squares[offsets // self.rows.size**2]
            if has_all((squares > MIN_EXACT_SQUARES) & (squares < 1 / MIN_EXACT_SQUARES)):
                blocks.with_norms(xp.sqrt(squares))
        return blocks


@functools.cache
def _make_kernel(device: Device, parameters: Any, extents: tuple[int, int, int]) -> Any:
    if device.is_gpu:
        from .gpu import GpuTileKernel

        return GpuTileKernel(parameters, extents)
    from .cpu import CpuTileKernel

    return CpuTileKernel(parameters, extents)


def compile_kernels(
    device: Device, parameters: Parameters, extents: tuple[int, int, int], precision: str
) -> None:
    """Fill the disk cache for tiles whose rows, inner indices and columns in use are `extents`."""
    for is_fp64 in [True] if precision == "full" else [True, False]:
        _make_kernel(device, parameters, extents).compile_kernel(is_fp64)


def _get_band(task: LocalProduct) -> int:
    return (SHARED_BAND if task.is_distributed else NO_BAND) if task.is_symmetric else 0


def is_in_computed_triangle(
    tiling: Tiling, task: LocalProduct, rows: DeviceArray, cols: DeviceArray
) -> DeviceArray:
    """Return a mask of the blocks (`rows`, `cols`) of a symmetric result that the tile kernel computes."""
    mask = tiling.blocking.device.xp.empty(len(rows), np.bool_)
    _select_triangle(tiling.blocking.device, len(rows), rows, cols, tiling.tiles, _get_band(task), mask)
    return mask


@kernel(lanes=1, grain=20000)
def _select_triangle(
    block: int,
    lane: int,
    rows: DeviceArray,
    cols: DeviceArray,
    tiles: DeviceArray,
    band: int,
    mask: DeviceArray,
) -> None:
    row_tile, col_tile = tiles[rows[block]], tiles[cols[block]]
    if row_tile == col_tile:
        mask[block] = rows[block] <= cols[block]
    elif row_tile >> 3 == col_tile >> 3:
        mask[block] = row_tile < col_tile
    else:
        mask[block] = is_supertile_computed(row_tile >> 3, col_tile >> 3, band)


@kernel(lanes=32, grain=1000)
def _list_tiles(
    supertile: int,
    lane: int,
    schedule: Schedule,
    slots: DeviceArray,
    squares: DeviceArray,
    min_norm: float,
    rows: TileAxis,
    cols: TileAxis,
    is_symmetric: bool,
    tiles: OutputTiles,
) -> None:
    """Write each tile's position, and its block count to the next of `tiles.block_offsets`."""
    for cell in range(lane, CELLS, LANES):
        if (schedule.masks[supertile] >> cell) & 1:
            slot = slots[supertile] + count_lower_bits(schedule.masks[supertile], cell)
            row, col = (
                schedule.rows[supertile] * SIDE + (cell >> 3),
                schedule.cols[supertile] * SIDE + (cell & 7),
            )
            tiles.rows[slot], tiles.cols[slot] = row, col
            is_small = squares[slot] > MIN_EXACT_SQUARES and sqrt(squares[slot]) < min_norm
            if not is_small or (schedule.addend_masks[supertile] >> cell) & 1 == 1:
                height = rows.member_offsets[row + 1] - rows.member_offsets[row]
                count = height * (cols.member_offsets[col + 1] - cols.member_offsets[col])
                tiles.block_offsets[slot + 1] = (
                    (count + height) >> 1 if is_symmetric and row == col else count
                )


@kernel(lanes=4, grain=5000)
def _list_blocks(
    slot: int,
    lane: int,
    tiles: OutputTiles,
    rows: TileAxis,
    cols: TileAxis,
    is_symmetric: bool,
    size: int,
    block_rows: DeviceArray,
    block_cols: DeviceArray,
    offsets: DeviceArray,
    strides: DeviceArray,
) -> None:
    """Write the position and data offset of each block of a tile; in a symmetric tile, of the upper ones."""
    block, last = tiles.block_offsets[slot], tiles.block_offsets[slot + 1]
    member, is_triangle = (
        rows.member_offsets[tiles.rows[slot]],
        is_symmetric and tiles.rows[slot] == tiles.cols[slot],
    )
    first_col, last_col = cols.member_offsets[tiles.cols[slot]], cols.member_offsets[tiles.cols[slot] + 1]
    while block < last:
        row = rows.members[member]
        for index in range(lane, last_col - first_col, LANES):
            col = cols.members[first_col + index]
            block_rows[block + index], block_cols[block + index], strides[block + index] = row, col, size
            offsets[block + index] = (slot * size + rows.offsets[row]) * size + cols.offsets[col]
        block, member, first_col = block + last_col - first_col, member + 1, first_col + int(is_triangle)
