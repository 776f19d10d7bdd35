"""Infers the spatial proximity of block rows from the block norms of a square matrix."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..backend import LANES, DeviceArray, HostArray, jit_cached, kernel, shared_array, sync
from ..storage import Blocks
from .communicator import Communicator

MAX_NEIGHBOURS = 18  # two shells of a cubic lattice
BUCKET_COUNT = 32  # a row's blocks go round-robin into buckets, whose two largest are candidates
CANDIDATE_COUNT = 2 * BUCKET_COUNT
MIN_WEIGHT = 1e-30  # clustering needs positive weights, also in float32
BRANCHING_FACTOR = 4
TOTAL_WEIGHT_FACTOR = 0.1  # weight of a node's edges to all groups, relative to the current group


class Graph(NamedTuple):
    """A weighted graph in CSR format, on the host."""

    indptr: HostArray
    targets: HostArray
    weights: HostArray

    @classmethod
    def from_node_count(cls, node_count: int) -> Graph:
        return cls(np.zeros(node_count + 1, np.int64), np.empty(0, np.int32), np.empty(0, np.float32))


def build_neighbour_graph(blocks: Blocks, ranks: Communicator) -> Graph:
    """Connect each row to the columns of its largest `blocks`, which are sorted. Collective."""
    device, count = blocks.device, blocks.row_blocking.count
    xp = device.xp
    rows = np.flatnonzero(np.diff(blocks.host_indptr))
    edges = [xp.empty((len(rows), MAX_NEIGHBOURS), dtype) for dtype in (np.int32, np.float32)]
    arguments = device.asarray(rows), blocks.indptr, blocks.cols, blocks.norms
    _select_largest_blocks(device, len(rows), *arguments, *edges)
    targets, weights = map(device.to_host, edges)
    if ranks.size > 1:
        rows, targets, weights = map(
            np.concatenate, zip(*ranks.allgather((rows, targets, weights)), strict=True)
        )
        order = np.argsort(rows, kind="stable")
        rows, targets, weights = rows[order], targets[order], weights[order]
    return Graph(
        MAX_NEIGHBOURS * np.searchsorted(rows, np.arange(count + 1)), targets.ravel(), weights.ravel()
    )


def cluster_nodes(
    graph: Graph, sizes: HostArray, capacity: int, domains: HostArray
) -> tuple[HostArray, Graph]:
    """Group neighbours of one domain up to a total size of `capacity`. Return labels and the coarse graph."""
    if len(sizes) and 2 * sizes.min() > capacity:
        return np.arange(len(sizes)), graph
    # A read-only array would compile another specialisation.
    labels = _grow_groups(*graph, sizes.copy(), capacity, domains)
    return labels, Graph(*_coarsen_graph(*graph, labels))


def compute_spatial_indices(graph: Graph) -> HostArray:
    """Return each node's index in an order whose contiguous ranges are spatially compact at every scale."""
    count = len(graph.indptr) - 1
    if count <= BRANCHING_FACTOR or not len(graph.targets):
        return np.arange(count)
    labels, coarse = cluster_nodes(
        graph, np.ones(count, np.int64), BRANCHING_FACTOR, np.zeros(count, np.int64)
    )
    return np.argsort(np.argsort(compute_spatial_indices(coarse)[labels], kind="stable"))


@jit_cached()
def compute_offsets_in_groups(labels: HostArray, sizes: HostArray) -> HostArray:
    """Return, for each node, the total size of the earlier nodes of its group."""
    group_sizes, offsets = np.zeros(len(labels), np.int64), np.empty(len(labels), np.int64)
    for node in range(len(labels)):
        offsets[node] = group_sizes[labels[node]]
        group_sizes[labels[node]] += sizes[node]
    return offsets


@kernel(lanes=32, grain=100)
def _select_largest_blocks(
    team: int,
    lane: int,
    rows: DeviceArray,
    indptr: DeviceArray,
    cols: DeviceArray,
    norms: DeviceArray,
    targets: DeviceArray,
    weights: DeviceArray,
) -> None:
    row = rows[team]
    top_norms, top_cols = shared_array(CANDIDATE_COUNT, np.float64), shared_array(CANDIDATE_COUNT, np.int64)
    for bucket in range(lane, BUCKET_COUNT, LANES):
        first, second, first_col, second_col = 0.0, 0.0, row, row
        for block in range(indptr[row] + bucket, indptr[row + 1], BUCKET_COUNT):
            col, norm = cols[block], min(norms[block], 1e300)
            if col != row and norm > first:
                first, second, first_col, second_col = norm, first, col, first_col
            elif col != row and norm > second:
                second, second_col = norm, col
        top_norms[bucket], top_norms[bucket + BUCKET_COUNT] = first, second
        top_cols[bucket], top_cols[bucket + BUCKET_COUNT] = first_col, second_col
    sync()
    max_norm = 5e-324
    for bucket in range(BUCKET_COUNT):
        max_norm = max(max_norm, top_norms[bucket])
    for candidate in range(lane, CANDIDATE_COUNT, LANES):
        index, norm = 0, top_norms[candidate]
        for other in range(CANDIDATE_COUNT):
            index += int(top_norms[other] > norm) | (int(top_norms[other] == norm) & int(other < candidate))
        if index < MAX_NEIGHBOURS:  # a missing neighbour is an edge to the row itself
            targets[team, index] = top_cols[candidate]
            weights[team, index] = max(norm / max_norm, MIN_WEIGHT)


@jit_cached()
def _grow_groups(
    indptr: HostArray,
    targets: HostArray,
    weights: HostArray,
    sizes: HostArray,
    capacity: int,
    domains: HostArray,
) -> HostArray:
    """Return group labels. Each group greedily adds the most strongly connected free node that fits."""
    count = len(sizes)
    labels = np.empty(count, np.int64)
    labels[:] = -1
    affinity, total_weight = np.zeros(count), np.zeros(count)  # edge weights to this group and to all groups
    frontier, min_size = np.empty(count + 1, np.int64), capacity
    for size in sizes:
        min_size = min(min_size, size)
    label = first_free = frontier_size = assigned_count = 0
    while assigned_count < count:
        # Seeding at the frontier node of largest `total_weight` leaves few isolated nodes.
        node, best_seed_score = -1, -1.0
        for neighbour in frontier[:frontier_size]:
            affinity[neighbour] = 0.0
            if labels[neighbour] < 0 and total_weight[neighbour] + 100.0 * sizes[neighbour] > best_seed_score:
                node, best_seed_score = neighbour, total_weight[neighbour] + 100.0 * sizes[neighbour]
        frontier_size, free_capacity, domain = 0, capacity, -1
        while True:
            while first_free < count and labels[first_free] >= 0:
                first_free += 1
            if node < 0:
                node = first_free
                if node == count or (
                    domain >= 0 and (sizes[node] > free_capacity or domains[node] != domain)
                ):
                    break
            labels[node], domain = label, domains[node]
            free_capacity -= sizes[node]
            assigned_count += 1
            for edge in range(indptr[node], indptr[node + 1]):
                neighbour, weight = np.uint64(targets[np.uint64(edge)]), weights[np.uint64(edge)]
                is_free = (labels[neighbour] < 0) & (domains[neighbour] == domain)  # branchless
                frontier[np.uint64(frontier_size)] = neighbour
                frontier_size += is_free & (affinity[neighbour] == 0.0)
                affinity[neighbour] += is_free * weight
                total_weight[neighbour] += is_free * weight
            node, best_score = -1, 0.0
            for i in range(frontier_size if free_capacity >= min_size else 0):
                neighbour = np.uint64(frontier[np.uint64(i)])
                is_eligible = (labels[neighbour] < 0) & (sizes[neighbour] <= free_capacity)
                score = is_eligible * (affinity[neighbour] + TOTAL_WEIGHT_FACTOR * total_weight[neighbour])
                node = frontier[np.uint64(i)] if score > best_score else node
                best_score = max(score, best_score)
        label += 1
    return labels


@jit_cached()
def _coarsen_graph(
    indptr: HostArray, targets: HostArray, weights: HostArray, labels: HostArray
) -> tuple[HostArray, HostArray, HostArray]:
    group_count = 0
    for label in labels:
        group_count = max(group_count, label + 1)
    last_member, previous_member = np.empty(group_count, np.int64), np.empty(len(labels), np.int64)
    last_member[:] = -1
    for node in range(len(labels)):
        previous_member[node], last_member[labels[node]] = last_member[labels[node]], node
    new_indptr, slots = np.zeros(group_count + 1, np.int64), np.zeros(group_count, np.int64)
    new_targets, new_weights = np.empty_like(targets), np.empty_like(weights)
    size = 0
    for label in range(group_count):
        node = last_member[label]
        while node >= 0:
            for edge in range(indptr[node], indptr[node + 1]):
                neighbour = np.uint64(labels[np.uint64(targets[np.uint64(edge)])])
                is_new = slots[neighbour] <= new_indptr[label]  # slots count from 1
                size += is_new
                slots[neighbour] = size if is_new else slots[neighbour]
                slot = np.uint64(slots[neighbour] - 1)
                new_targets[slot] = neighbour
                new_weights[slot] = weights[np.uint64(edge)] + (0.0 if is_new else new_weights[slot])
            node = previous_member[node]
        new_indptr[label + 1] = size
    return new_indptr, new_targets[:size], new_weights[:size]
