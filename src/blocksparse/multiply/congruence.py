"""Z A Z for Hermitian matrices, without storing Z A."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..operations.base import StoredMatrix
from ..storage import Symmetry
from .execute import choose_method, compute_product, estimate_costs, execute_plan, fits_tiles
from .methods.tiled.parameters import SIDE
from .options import ROUNDING_FRACTION, MultiplyOptions
from .plan import MultiplyPlan

# Z A has both triangles, and more blocks than either factor.
INTERMEDIATE_GROWTH = 3.0
MIN_STREAMED_BYTES = 1 << 26  # with enough memory, smaller intermediates are not split into panels


def compute_congruence[M: StoredMatrix](outer: M, inner: M, options: MultiplyOptions) -> M:
    """Return Z A Z for Z = `outer` and A = `inner`. `options` also set the first product's filter.

    Each panel of rows of Z A is multiplied by Z as soon as it is finished. All panels use one tiling, so that
    they compute the same triangle of the result.
    """
    eps = options.max_skipped
    first_options = replace(
        options,
        min_norm=eps,
        storage_tolerance=ROUNDING_FRACTION * eps * options.allow_low_precision,
        symmetry=Symmetry.GENERAL,
        addend=None,
        keep_pattern=False,
    )
    panel_count = _count_panels(outer, inner)
    costs = estimate_costs(outer, inner, first_options)
    if panel_count == 1 or choose_method(costs, first_options) != "tiles":
        return compute_product(compute_product(outer, inner, first_options), outer, options)
    za_plan = MultiplyPlan(outer, inner, first_options, costs, "tiles")
    if za_plan.method != "tiles":
        intermediate = execute_plan(za_plan, type(outer))
        del za_plan
        return compute_product(intermediate, outer, options)

    assert za_plan.layout
    panels = _assign_panels(
        za_plan.layout.tilings[0].host_tiles // SIDE, outer.distribution.row_domains, panel_count
    )
    zaz_plan = epilogue = None
    for panel in range(panel_count):
        with za_plan.workspace.exclude_output():
            rows_epilogue = za_plan.make_epilogue()
            za_plan.run_batches(rows_epilogue, panels == panel)
            rows = za_plan.finish_product(rows_epilogue, type(outer))
        if rows.nblocks or (panel == panel_count - 1 and epilogue is None):
            zaz_plan = MultiplyPlan(
                rows, outer, options, estimate_costs(rows, outer, options), "tiles", za_plan
            )
            epilogue = epilogue or zaz_plan.make_epilogue()
            zaz_plan.run_batches(epilogue)
            zaz_plan.release_operands()
        del rows
    assert zaz_plan and epilogue
    options.statistics.methods["tiles"] += 2
    return zaz_plan.finish_product(epilogue, type(outer))


def _count_panels(outer: StoredMatrix, inner: StoredMatrix) -> int:
    """Return the panel count: 1 if Z A is small, or rows and columns cannot share a tiling. Collective."""
    distribution = outer.distribution
    is_square = distribution.grid[1] == 1 and np.array_equal(
        distribution.row_domains, distribution.col_domains
    )
    if not (
        is_square and outer.dtype.kind == "f" and fits_tiles(outer, inner) and outer.nblocks and inner.nblocks
    ):
        return 1
    byte_count = INTERMEDIATE_GROWTH * max(outer.nbytes, inner.nbytes)
    panel_bytes = outer.device.budget.get_workspace_bytes() / 2
    if not outer.device.is_gpu:  # the CPU's workspace is proportional to the result's size
        panel_bytes = min(panel_bytes, max(MIN_STREAMED_BYTES, byte_count / 4))
    return min(int(outer.ranks.max(np.ceil(byte_count / max(panel_bytes, 1)))), len(outer.row_sizes))


def _assign_panels(supertiles: np.ndarray, domains: np.ndarray, panel_count: int) -> np.ndarray:
    """Return each block row's panel index, dividing each domain's consecutive `supertiles` equally."""
    minima, maxima = np.full(domains.max() + 1, supertiles.max()), np.zeros(domains.max() + 1, np.int64)
    np.minimum.at(minima, domains, supertiles)
    np.maximum.at(maxima, domains, supertiles)
    return (supertiles - minima[domains]) * panel_count // (maxima - minima + 1)[domains]
