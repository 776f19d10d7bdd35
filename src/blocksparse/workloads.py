"""A model matrix for benchmarks, and the flop count of a filtered product."""

from typing import Any

import numpy as np

from .backend import LANES, Device, DeviceArray, get_device, kernel, team_sum, unsigned
from .matrix import BlockMatrix
from .storage import Blocking, Blocks

DECAY_LENGTH = 0.35
MIN_BLOCK_NORM = 1e-6


def make_lattice_matrix(
    n: int,
    block_sizes: Any,
    seed: int = 0,
    shuffled: bool = False,
    device: str | Device = "auto",
    comm: Any = None,
) -> BlockMatrix:
    """Return a matrix on a periodic n^3 cubic lattice, with random blocks of norm ~ exp(-distance / 0.35).

    Norms under 1e-6 are dropped, leaving 461 blocks per row for n >= 10. `block_sizes` is one size, a list
    that repeats along the sites, or a pair of such for rows and columns. `shuffled` numbers the sites at
    random. With `comm`, each rank generates a range of rows with its own random seed.
    """
    device = get_device(device)
    xp, count = device.xp, n**3
    rank, rank_count = (0, 1) if comm is None else (comm.rank, comm.size)
    points = np.stack(np.unravel_index(np.arange(count), (n, n, n)), axis=1)
    decay = np.exp(-np.linalg.norm(np.minimum(points, n - points), axis=1) / DECAY_LENGTH)
    is_near = decay >= MIN_BLOCK_NORM
    local_points = points[count * rank // rank_count : count * (rank + 1) // rank_count]
    site_indices = np.random.default_rng(seed).permutation(count) if shuffled else np.arange(count)
    steps = np.array([n * n, n, 1])
    rows = device.asarray(site_indices[local_points @ steps].repeat(is_near.sum()))
    cols = device.asarray(site_indices[(local_points[:, None] + points[is_near]) % n @ steps].ravel())
    pair = block_sizes if isinstance(block_sizes, tuple) else (block_sizes, block_sizes)
    row_sizes, col_sizes = (
        device.asarray(np.resize(sizes, count)[np.argsort(site_indices)]) for sizes in pair
    )
    entry_counts = row_sizes[rows] * col_sizes[cols]
    scales = device.asarray(np.tile(decay[is_near], len(local_points))) / xp.sqrt(entry_counts)
    data = xp.random.default_rng(seed * rank_count + rank).standard_normal(int(entry_counts.sum()))
    blocks = Blocks.from_packed(Blocking(row_sizes, device), Blocking(col_sizes, device), rows, cols, data)
    _scale_block(device, len(rows), blocks.offsets, entry_counts, scales, data)
    return BlockMatrix.from_packed(rows, cols, data, (row_sizes, col_sizes), device=device, comm=comm)


def drop_cached_norms(matrix: BlockMatrix) -> BlockMatrix:
    """Return the same matrix without the block norms that earlier products cached."""
    copy = matrix.with_blocks(matrix.local)
    copy.store.norms = None
    return copy


def count_filtered_flops(a: BlockMatrix, b: BlockMatrix, eps: float) -> int:
    """Count the flops that pass DBCSR's filter, |A_ik| |B_kj| >= eps / (blocks in row i)."""
    left, right = (x.symmetry.expand_triangle(x.local) for x in (a.gather() or a, b.gather() or b))
    counts = left.indptr[1:] - left.indptr[:-1]
    widths, totals = right.col_blocking.sizes[right.cols], a.device.xp.empty(len(left))
    thresholds = eps / counts[left.rows]
    _sum_unfiltered_widths(
        a.device, len(left), left.cols, left.norms, thresholds, right.indptr, right.norms, widths, totals
    )
    return int(2 * (totals * left.sizes).sum())


@kernel(lanes=32, grain=200)
def _scale_block(
    block: int, lane: int, offsets: DeviceArray, sizes: DeviceArray, scales: DeviceArray, data: DeviceArray
) -> None:
    for i in range(lane, sizes[block], LANES):
        data[unsigned(offsets[block] + i)] *= scales[block]


@kernel(lanes=32, grain=200)
def _sum_unfiltered_widths(
    block: int,
    lane: int,
    cols: DeviceArray,
    norms: DeviceArray,
    thresholds: DeviceArray,
    b_indptr: DeviceArray,
    b_norms: DeviceArray,
    widths: DeviceArray,
    totals: DeviceArray,
) -> None:
    width = 0
    for other in range(b_indptr[cols[block]] + lane, b_indptr[cols[block] + 1], LANES):
        width += widths[unsigned(other)] * int(norms[block] * b_norms[unsigned(other)] >= thresholds[block])
    total = team_sum(width)
    if lane == 0:
        totals[block] = total
