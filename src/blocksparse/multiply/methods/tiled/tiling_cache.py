"""Reuse of tilings on one rank, since computing one is serial host code.

A square matrix's pattern keeps the tiling of its neighbour graph. The blockings of a product carry the
tilings that it was computed in, and pass them on to sums and transposes. Neither is ever replaced, so a
repeated product has the same tiling, and the same result.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import NamedTuple

from ....storage import Blocking, Blocks, SparsityPattern
from .tile_index import get_tile_index
from .tiling import Tiling, get_sequential_tiling

MAX_GROWTH = 2.0  # of the block count, after which a matrix has better information on its neighbours
MAX_SCATTER = 2.0  # of the supertile count, after which rows have other neighbours, as in a permuted matrix
MIN_MEAN_TILE_COUNT = 4  # of a supertile; a diagonal matrix has 8


class AxisTiling(NamedTuple):
    """A tiling, with the counts of the matrix that it was made for."""

    tiling: Tiling
    block_count: int = 0
    supertile_count: int = 0


class Operand(NamedTuple):
    pattern: SparsityPattern
    blocks: Blocks  # sorted, with both triangles


_computed_tilings: weakref.WeakKeyDictionary[SparsityPattern, dict[int, AxisTiling]]
_computed_tilings = weakref.WeakKeyDictionary()


def find_axis_tilings(
    a: Operand, b: Operand, size: int, compute_tiling: Callable[[Operand], Tiling]
) -> list[AxisTiling]:
    """Return the tilings of the rows, the inner index and the columns. Equal blockings share one."""
    blockings = *a.blocks.blockings, *b.blocks.blockings
    tilings: list[AxisTiling] = []
    for blocking in blockings:
        is_equal = [blocking == other for other in blockings]
        if (first := is_equal.index(True)) < len(tilings):
            tilings.append(tilings[first])
            continue
        hints = [vars(x).get("tiling") for x, flag in zip(blockings, is_equal, strict=True) if flag]
        inherited = max((x for x in hints if x and x.tiling.size == size), key=lambda x: x[1], default=None)
        squares = [x for x, flags in ((a, is_equal[:2]), (b, is_equal[2:])) if all(flags)]
        square = max(squares, key=lambda x: len(x.blocks), default=None)
        if square and not (inherited and _suits_operand(inherited, square.blocks)):
            by_size = _computed_tilings.setdefault(square.pattern, {})
            if size not in by_size:
                tiling = compute_tiling(square)
                count = get_tile_index(square.blocks, tiling, tiling).supertile_count
                by_size[size] = AxisTiling(tiling, len(square.blocks), count)
            inherited = by_size[size]
        tilings.append(inherited or AxisTiling(get_sequential_tiling(blocking, size)))
    return [tilings[0], tilings[1], tilings[3]]


def _suits_operand(inherited: AxisTiling, blocks: Blocks) -> bool:
    tiling, block_count, supertile_count = inherited
    if len(blocks) > MAX_GROWTH * block_count:
        return False
    limit = MAX_SCATTER * supertile_count * max(len(blocks) / block_count, 1.0)
    index = get_tile_index(blocks, tiling, tiling)
    return index.supertile_count <= min(limit, index.tile_count / MIN_MEAN_TILE_COUNT)


def attach_tiling(blocking: Blocking, tiling: AxisTiling) -> Blocking:
    """Return a copy of `blocking` that carries `tiling`."""
    result = copy.copy(blocking)
    vars(result)["tiling"] = tiling
    return result
