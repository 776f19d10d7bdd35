"""Chooses spatially compact domains, and the process grid that minimises communication."""

import math
from typing import Any

import numpy as np

from ..storage import Blocks, Symmetry
from .communicator import Communicator, get_communicator
from .distribution import Distribution
from .locality import build_neighbour_graph, compute_spatial_indices

SAMPLED_DOMAINS = 4


def choose_distribution(blocks: Blocks, symmetry: Symmetry, comm: Any) -> Distribution:
    """Return `comm` if it is a `Distribution`, else choose one for the `blocks` of all ranks."""
    counts = blocks.row_blocking.count, blocks.col_blocking.count
    if isinstance(comm, Distribution):
        if (len(comm.row_domains), len(comm.col_domains)) != counts:
            raise ValueError(
                f"the distribution is for {len(comm.row_domains)} x {len(comm.col_domains)} blocks, "
                f"but the matrix has {counts[0]} x {counts[1]}"
            )
        return comm
    ranks = get_communicator(comm)
    if ranks.size == 1 or counts[0] != counts[1] or not counts[0]:
        return Distribution.make_contiguous(ranks, *counts)
    blocks = (Symmetry.SYMMETRIC.expand_triangle(blocks) if symmetry else blocks).sort_by_key()
    rows, cols, sizes = (blocks.device.to_host(x) for x in (blocks.rows, blocks.cols, blocks.sizes))
    loads = ranks.sum(np.bincount(rows, sizes, counts[0]).astype(float)) + 1
    orders = np.arange(counts[0]), np.argsort(compute_spatial_indices(build_neighbour_graph(blocks, ranks)))
    candidates = [_partition_order(order, loads, ranks.size) for order in orders]
    column_spans = [_measure_column_span(domains, rows, cols, ranks) for domains in candidates]
    best_index = int(np.argmin(column_spans))
    return Distribution(ranks, candidates[best_index], grid=choose_grid(ranks.size, column_spans[best_index]))


def choose_grid(size: int, column_span: float) -> tuple[int, int]:
    """Return the process grid for `size` ranks that minimises a product's communication volume.

    A domain's blocks cover the columns of `column_span` domains. On P x 1 a rank fetches its halo,
    `column_span` - 1 times its local part. On R x C it fetches at most R + C - 2 local parts, as Cannon's
    algorithm does after its first shift. Only a halo is filtered and streamed in panels of bounded memory, so
    it is preferred even if it is one local part larger.
    """
    width = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
    return (size, 1) if column_span - 1 <= size // width + width - 1 else (size // width, width)


def partition_points(positions: np.ndarray, count: int, loads: np.ndarray | None = None) -> np.ndarray:
    """Assign each point to one of `count` domains of equal load, by recursive coordinate bisection."""
    loads = np.ones(len(positions)) if loads is None else loads
    domains = np.zeros(len(positions), np.int64)
    boxes = [(np.arange(len(positions)), 0, count)]
    while boxes:
        points, first, part_count = boxes.pop()
        if part_count == 1 or not len(points):
            domains[points] = first
            continue
        coordinates = positions[points]
        points = points[np.argsort(coordinates[:, np.ptp(coordinates, axis=0).argmax()], kind="stable")]
        midpoints, lower = np.cumsum(loads[points]) - loads[points] / 2, part_count // 2
        split = np.searchsorted(midpoints, loads[points].sum() * lower / part_count)
        boxes += [(points[:split], first, lower), (points[split:], first + lower, part_count - lower)]
    return domains


def _partition_order(order: np.ndarray, loads: np.ndarray, count: int) -> np.ndarray:
    midpoints = np.cumsum(loads[order]) - loads[order] / 2
    domains = np.empty(len(order), np.int64)
    domains[order] = midpoints * count // loads.sum()
    return domains


def _measure_column_span(
    domains: np.ndarray, rows: np.ndarray, cols: np.ndarray, ranks: Communicator
) -> float:
    """Return the maximum number of columns that a sampled domain's blocks cover, in units of one domain."""
    sampled_domains = np.unique(np.linspace(0, ranks.size - 1, SAMPLED_DOMAINS).astype(int))
    is_covered, row_domains = np.zeros((len(sampled_domains), len(domains)), np.int32), domains[rows]
    for mask, domain in zip(is_covered, sampled_domains, strict=True):
        mask[cols[row_domains == domain]] = 1
    return np.count_nonzero(ranks.sum(is_covered), axis=1).max() * ranks.size / len(domains)
