"""The symbolic phase of a product: its method, its distribution, its tilings and this rank's operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..backend import DeviceArray
from ..operations.base import StoredMatrix
from ..storage import Blocks
from ..storage.codec import estimate_entry_bytes
from ..storage.encoded import concatenate_blocks, join_views
from . import panel_source, tuning_table
from .cost_model import Costs
from .epilogue import Epilogue
from .methods.blockwise import multiply_block_pairs
from .methods.dense import multiply_dense_panels
from .methods.tiled.parameters import SIDE
from .methods.tiled.product import SHARED_BAND, TiledProduct, is_in_computed_triangle
from .methods.tiled.tile_index import get_tile_index
from .methods.tiled.tiling import TileLayout, Tiling, choose_tilings
from .methods.tiled.tiling_cache import AxisTiling, Operand, attach_tiling, find_axis_tilings
from .operand_cache import evict_operands, get_operand_blocks
from .options import LocalProduct, MultiplyOptions
from .workspace import Workspace


class MultiplyPlan:
    """Construction is collective. The method "tiles" requires real blocks of at most `MAX_TILE_SIZE`.

    A plan with a `template` reuses that plan's tilings and workspace.
    """

    def __init__(
        self,
        a: StoredMatrix,
        b: StoredMatrix,
        options: MultiplyOptions,
        costs: Costs,
        method: str,
        template: MultiplyPlan | None = None,
    ) -> None:
        self.options, self.method = options, method
        self.dtype, self._b_symmetry, self._costs = a.dtype, b.symmetry, costs
        self.distribution = distribution = panel_source.get_product_distribution(a, b, bool(options.symmetry))
        self._b_distribution = (
            distribution if a.ranks.size == 1 else panel_source.get_b_distribution(a, distribution)
        )
        addend = options.addend
        self._addend: Blocks | None
        if a.ranks.size == 1 and method == "tiles":
            self.left, self._right = get_operand_blocks(a), get_operand_blocks(b)
            self._addend = None if addend is None else get_operand_blocks(addend)
        else:
            self.left, self._right = panel_source.gather_operands(a, b, distribution, options.statistics)
            self._addend = None if addend is None else panel_source.get_general_blocks(addend, distribution)
        self.workspace: Workspace = template.workspace if template else _make_workspace(a, b, options, costs)
        evict_operands(self.workspace.budget_bytes)
        self.layout: TileLayout | None = template.layout if template else None
        self._axis_tilings: list[AxisTiling] = template._axis_tilings if template else []
        if method == "tiles" and not template:
            self.layout = self._choose_layout()
            if options.method == "auto":
                self.method = costs.find_fastest_method(*self.layout.fills)

    def make_epilogue(self) -> Epilogue:
        blockings = self.left.row_blocking, self._right.col_blocking
        return Epilogue(self.options, blockings, self.dtype, self._addend, self.workspace)

    def run_batches(self, epilogue: Epilogue, row_mask: np.ndarray | None = None) -> None:
        """Write the product, or its block rows in `row_mask`, to `epilogue` in batches. Collective."""
        statistics, task = self.options.statistics, self._make_task(row_mask)
        flops_before = statistics.flops
        multiply_panel, groups = self._prepare_method(task)
        is_filtered = bool(self.options.max_skipped) and self.method != "dense"
        arguments = self._right, self._b_symmetry, self.distribution, self._b_distribution, groups
        for batch in panel_source.multiply_panels(task, *arguments, multiply_panel, is_filtered):
            epilogue.write_batch(batch)
            del batch
        flops = statistics.flops - flops_before
        statistics.shapes[get_product_shape(self.left, self._right)] += flops
        if self.method == "tiles" and self.layout and self.layout.is_tuned:
            statistics.tuned_flops += flops

    def finish_product[M: StoredMatrix](self, epilogue: Epilogue, matrix_class: type[M]) -> M:
        """Return the result as a `matrix_class`, after all rows are written to `epilogue`. Collective."""
        task = self._make_task(None)
        is_computed_here: Callable[[DeviceArray, DeviceArray], DeviceArray] = task.is_in_stored_triangle
        # Tiles compute a triangle in their own numbering, and the other methods the stored triangle.
        is_triangle_by_tiles = self.method == "tiles" and task.is_symmetric
        if is_triangle_by_tiles and self.layout:
            is_computed_here = functools.partial(is_in_computed_triangle, self.layout.tilings[0], task)
        blocks = epilogue.finish_product(
            self.distribution, is_computed_here, is_triangle_by_tiles and task.is_distributed
        )
        if self._axis_tilings:
            rows, cols = map(attach_tiling, blocks.blockings, self._axis_tilings[::2])
            blocks = replace(blocks, row_blocking=rows, col_blocking=cols).copy_norms_from(blocks)
        return matrix_class(blocks, self.options.symmetry, self.distribution)

    def release_operands(self) -> None:
        """Drop the references to A and B. Only `finish_product` may be called afterwards."""
        self.left = self._right = Blocks.make_empty(*self.left.blockings, self.dtype)
        del self._costs

    def _make_task(self, row_mask: np.ndarray | None) -> LocalProduct:
        left, options = self.left, self.options
        if row_mask is not None:
            left = left.where(left.device.asarray(row_mask)[left.rows])
        counts = np.diff(left.host_indptr)
        thresholds = np.where(
            counts > 0, options.max_skipped / abs(options.alpha) / np.maximum(counts, 1), np.inf
        )
        return LocalProduct(
            left, thresholds, options, self._addend, self.distribution.ranks.size > 1, self.workspace
        )

    def _prepare_method(self, task: LocalProduct) -> tuple[Callable[..., Iterator[Blocks]], np.ndarray]:
        """Return the function that multiplies a panel of B, and the column groups that no panel splits."""
        if self.method == "tiles" and self.layout:
            samples = (
                self._costs.samples if self.options.allow_low_precision and self.options.max_skipped else None
            )
            product = TiledProduct(task, self.layout, samples)
            groups = self.layout.tilings[2].host_tiles // (SIDE * SHARED_BAND * 2)
            return lambda *parts: product(concatenate_blocks(parts)), groups
        multiply = functools.partial(multiply_block_pairs, use_blas=self.method == "blas")
        method = multiply_dense_panels if self.method == "dense" else multiply
        groups = np.arange(self._right.col_blocking.count)
        return lambda *parts: method(task, join_views(parts) if parts[1:] else parts[0]), groups

    def _choose_layout(self) -> TileLayout:
        a, b, options = self.left, self._right, self.options
        blockings = a.row_blocking, b.col_blocking, a.col_blocking
        parameters, is_tuned = options.parameters, False
        if parameters is None:
            precision = "auto" if options.allow_low_precision and options.max_skipped else "full"
            parameters, is_tuned = tuning_table.choose_parameters(
                *blockings, precision, self.distribution.ranks
            )
        elif parameters.tile < (max_size := max(blocking.max_size for blocking in blockings)):
            raise ValueError(f"the block size {max_size} exceeds parameters.tile={parameters.tile}")
        costs, size, distribution = self._costs, parameters.tile, self.distribution

        def get_min_norm(index: int) -> float:
            norms = costs.samples[index].norms
            return float(np.sort(norms)[len(norms) * 2 // 3])

        def compute_tiling(operand: Operand) -> Tiling:
            blocks, is_b = operand.blocks, operand.blocks is not a
            square_distribution, min_norms = (costs.b if is_b else costs.a).distribution, [get_min_norm(is_b)]
            return choose_tilings(blocks, blocks, square_distribution, size, (0, 0), min_norms)[0][0]

        # Ranks could disagree on what is cached, and a cached tiling is for equal row and column sizes.
        if distribution.ranks.size > 1 or any(
            x.count == y.count and x != y for x, y in (a.blockings, b.blockings)
        ):
            counts, min_norms = (costs.a.nblocks, costs.b.nblocks), [get_min_norm(0), get_min_norm(1)]
            return TileLayout(
                *choose_tilings(a, b, distribution, size, counts, min_norms), parameters, is_tuned
            )
        operands = Operand(costs.a.pattern, a), Operand(costs.b.pattern, b)
        self._axis_tilings = find_axis_tilings(*operands, size, compute_tiling)
        rows, inner, cols = (x.tiling for x in self._axis_tilings)
        fills = [
            costs.a.nnz / (size**2 * get_tile_index(a, rows, inner).tile_count or 1),
            costs.b.nnz / (size**2 * get_tile_index(b, inner, cols).tile_count or 1),
        ]
        return TileLayout((rows, inner, cols), fills, parameters, is_tuned)


def get_product_shape(a: Blocks, b: Blocks) -> tuple[int, int, int]:
    return tuning_table.get_lookup_shape(a.row_blocking, b.col_blocking, a.col_blocking)


def _make_workspace(a: StoredMatrix, b: StoredMatrix, options: MultiplyOptions, costs: Costs) -> Workspace:
    """Return a workspace for a result with the occupancy and norms of the denser operand. Collective."""
    occupancy = (
        options.addend.occupancy if options.keep_pattern and options.addend else max(a.occupancy, b.occupancy)
    )
    entry_count = occupancy * a.shape[0] * b.shape[1] / a.ranks.size / (2 if options.symmetry else 1)
    entry_bytes = 8.0
    if options.storage_tolerance and not a.device.is_gpu:
        left, right = costs.samples
        with np.errstate(all="ignore"):
            norms = left.norms * right.max_norm if a.nnz >= b.nnz else right.norms * left.max_norm
            entry_bytes = estimate_entry_bytes(norms * abs(options.alpha) / options.storage_tolerance)
    return Workspace(a.device, entry_count, entry_bytes, bool(options.symmetry))
