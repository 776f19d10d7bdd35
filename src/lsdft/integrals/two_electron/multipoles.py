"""Multipole and local expansions of the potential of Hermite Gaussians, and their translations.

A multipole expansion has the coefficients of the Cartesian derivatives of 1/r at a box's center, and a local
one the derivatives of the potential there. Laplace's equation eliminates second derivatives along z, so both
have only the (order + 1)^2 *reduced* coefficients whose power of z is 0 or 1.
"""

from functools import cache
from itertools import product
from math import comb
from typing import Any, NamedTuple

import numpy as np
from scipy.special import factorial

from blocksparse.backend import (
    LANES,
    SIMD_WIDTH,
    Device,
    DeviceArray,
    HostArray,
    device_function,
    kernel,
    simd_add,
    simd_array,
    simd_gather,
    simd_iota,
    simd_load,
    simd_sum,
    simd_where,
    sqrt,
    team_sum,
    unsigned,
)
from lsdft.integrals.harmonics import count_monomials, list_monomials
from lsdft.integrals.two_electron.octree import Level, decode_cells
from lsdft.integrals.two_electron.pairs import GPU_TILE_WIDTH, X, Y, Z
from lsdft.integrals.two_electron.potential import CHARGES, MAX_PAIR_DEGREE, SortedCharges, Targets
from lsdft.integrals.two_electron.tensor import count_hermites

MAX_ORDER = 20
ORDER_COUNT = MAX_ORDER + 1
REDUCED_SIZE = ORDER_COUNT**2
FULL_SIZE = count_monomials(MAX_ORDER)

# The powers x^k / k! of one axis follow zeros for negative k, which derivatives shift into range.
POWERS_STRIDE = MAX_PAIR_DEGREE + ORDER_COUNT
POWERS_SIZE = 3 * POWERS_STRIDE
DEGREE_COUNT = MAX_PAIR_DEGREE + 1
HERMITE_COUNT = count_monomials(MAX_PAIR_DEGREE)

# The derivative (a, b, c) of 1/r is at [c, a + b, b] of a table, so that the indices of a product add.
VECTOR_WIDTH = 8  # consecutive values of b that one SIMD operation or one subgroup of lanes translates
TABLE_SIZE = 3 * REDUCED_SIZE + VECTOR_WIDTH
SPLIT_COUNTS = {"cpu": 1, "gpu": 16}  # teams that divide the moments or the interactions of one box


class Interactions(NamedTuple):
    """Box t gets the expansions of `sources[offsets[t]:offsets[t + 1]]`, with `order_counts` orders each.

    `displacements` are the octree keys of the vectors from source to target.
    """

    offsets: DeviceArray
    sources: DeviceArray
    order_counts: DeviceArray
    displacements: DeviceArray


class _Tables(NamedTuple):
    hermites: DeviceArray  # the three powers of each Hermite Gaussian
    table_indices: DeviceArray  # of each reduced coefficient
    vector_indices: DeviceArray  # the table index and the order of each vector of a local expansion
    vector_orders: DeviceArray
    vector_slots: DeviceArray  # the index of each reduced coefficient in those vectors
    reduction: DeviceArray  # turns a row of all moments into a row of reduced ones


def _list_full_powers() -> HostArray:
    return np.array([x for x in product(range(ORDER_COUNT), repeat=3) if sum(x) <= MAX_ORDER])


def _list_reduced_powers() -> HostArray:
    return np.array(
        [(n - c - b, b, c) for n in range(ORDER_COUNT) for c in (0, 1) for b in range(n - c + 1)], np.int64
    )


@cache
def _get_tables(device: Device) -> _Tables:
    a, b, c = _list_reduced_powers().T
    table_indices, orders = (c * ORDER_COUNT + a + b) * ORDER_COUNT + b, a + b + c
    is_first = b % VECTOR_WIDTH == 0
    slots = (np.cumsum(is_first) - 1) * VECTOR_WIDTH + b % VECTOR_WIDTH
    reduction = np.zeros((FULL_SIZE, REDUCED_SIZE))
    for row, (t, u, v) in enumerate(_list_full_powers().tolist()):
        # d^2/dz^2 = -d^2/dx^2 - d^2/dy^2
        order, pair_count = t + u + v, v // 2
        for k in range(pair_count + 1):
            column = order**2 + v % 2 * (order + 1) + u + 2 * k
            reduction[row, column] = (-1) ** pair_count * comb(pair_count, k)
    hermites = np.ravel(list_monomials(MAX_PAIR_DEGREE))
    arrays = hermites, table_indices, table_indices[is_first], orders[is_first], slots, reduction
    return _Tables(*map(device.asarray, arrays))


@cache
def _get_shift_matrices(device: Device) -> DeviceArray:
    """Return for each octant the matrix that shifts a row of moments from a child of edge 1 to its parent."""
    full, reduced = _list_full_powers(), _list_reduced_powers()
    steps, orders = full - reduced[:, None], np.arange(ORDER_COUNT)
    factors = (0.5**orders / factorial(orders))[steps].prod(axis=2) * (steps >= 0).all(axis=2)
    matrix = device.asarray(factors) @ _get_tables(device).reduction
    signs = device.asarray((-1.0) ** (np.array(list(product((0, 1), repeat=3))) @ reduced.T))
    return signs[:, :, None] * matrix * signs[:, None]


@device_function
def _tabulate_powers(x: Any, axis: int, powers: Any) -> None:
    first = axis * POWERS_STRIDE + MAX_PAIR_DEGREE
    for k in range(MAX_PAIR_DEGREE):
        powers[first - 1 - k] = 0.0 * x
    powers[first] = 0.0 * x + 1.0
    for k in range(1, ORDER_COUNT):
        powers[first + k] = powers[first + k - 1] * x * (1.0 / k)


@kernel(lanes=GPU_TILE_WIDTH)
def _add_moments(
    team: int,
    lane: int,
    split_count: int,
    degree: int,
    records: DeviceArray,
    offsets: DeviceArray,
    hermites: DeviceArray,
    moments: DeviceArray,
) -> None:
    """Add the moments of the `records` of a leaf, relative to its center. Teams divide the powers of x."""
    powers, charges = simd_array(POWERS_SIZE, np.float64), simd_array(HERMITE_COUNT, np.float64)
    columns, charge_count = simd_array(DEGREE_COUNT, np.float64), count_hermites(degree)
    leaf = team // split_count
    for start in range(offsets[leaf], offsets[leaf + 1], LANES * SIMD_WIDTH):
        indices = simd_iota() + lane
        is_valid = (offsets[leaf + 1] - start) - indices
        rows = simd_where(is_valid, indices, 0.0 * indices) * (CHARGES + charge_count)
        record = start * (CHARGES + charge_count)
        for axis in range(3):
            _tabulate_powers(-1.0 * simd_gather(records, record + X + axis, rows), axis, powers)
        for h in range(charge_count):
            charges[h] = simd_where(is_valid, simd_gather(records, record + CHARGES + h, rows), 0.0 * rows)
        for a in range(team % split_count, ORDER_COUNT, split_count):
            index = (int(leaf) + 1) * FULL_SIZE - count_hermites(MAX_ORDER - a)
            for b in range(ORDER_COUNT - a):
                for v in range(degree + 1):
                    columns[v] = 0.0 * rows
                for h in range(charge_count):
                    factor = powers[MAX_PAIR_DEGREE + a - hermites[3 * h + X]]
                    factor *= powers[POWERS_STRIDE + MAX_PAIR_DEGREE + b - hermites[3 * h + Y]]
                    columns[hermites[3 * h + Z]] += charges[h] * factor
                for c in range(ORDER_COUNT - a - b):
                    total = columns[0] * powers[2 * POWERS_STRIDE + MAX_PAIR_DEGREE + c]
                    for v in range(1, degree + 1):
                        total += columns[v] * powers[2 * POWERS_STRIDE + MAX_PAIR_DEGREE + c - v]
                    moment = team_sum(simd_sum(total))
                    if lane == 0:
                        moments[unsigned(index)] += moment
                    index += 1


@kernel(lanes=GPU_TILE_WIDTH)
def _add_local_potential(
    team: int,
    lane: int,
    degree: int,
    tiles: DeviceArray,
    leaves: DeviceArray,
    hermites: DeviceArray,
    derivatives: DeviceArray,
    potential: DeviceArray,
) -> None:
    """Add the potential of all `derivatives` at the center of its leaf to tile `team`."""
    powers, totals = simd_array(POWERS_SIZE, np.float64), simd_array(HERMITE_COUNT, np.float64)
    columns, target_count = simd_array(DEGREE_COUNT, np.float64), count_hermites(degree)
    width, index = LANES * SIMD_WIDTH, leaves[team] * FULL_SIZE
    for axis in range(3):
        _tabulate_powers(simd_load(tiles, (int(team) * CHARGES + X + axis) * width + lane), axis, powers)
    for h in range(target_count):
        totals[h] = powers[0]
    for a in range(ORDER_COUNT):
        for b in range(ORDER_COUNT - a):
            for v in range(degree + 1):
                total = powers[0]
                for c in range(v, ORDER_COUNT - a - b):
                    power = powers[2 * POWERS_STRIDE + MAX_PAIR_DEGREE + c - v]
                    total += derivatives[unsigned(index + c)] * power
                columns[v] = total
            for h in range(target_count):
                factor = powers[MAX_PAIR_DEGREE + a - hermites[3 * h + X]]
                factor *= powers[POWERS_STRIDE + MAX_PAIR_DEGREE + b - hermites[3 * h + Y]]
                totals[h] += columns[hermites[3 * h + Z]] * factor
            index += ORDER_COUNT - a - b
    for h in range(target_count):
        simd_add(potential, (int(team) * target_count + h) * width + lane, totals[h])


@kernel(lanes=1, grain=64)
def _tabulate_derivatives(team: int, lane: int, vectors: DeviceArray, tables: DeviceArray) -> None:
    """Fill a table of the derivatives of 1/r, by the recursion of the Legendre polynomials."""
    x, y, z = vectors[team, X], vectors[team, Y], vectors[team, Z]
    r2, first = x * x + y * y + z * z, int(team) * TABLE_SIZE
    tables[first] = 1.0 / sqrt(r2)
    for n in range(1, ORDER_COUNT):
        for c in range(3 if n > 1 else 2):
            for b in range(n - c + 1):
                a, index = n - c - b, first + (c * ORDER_COUNT + n - c) * ORDER_COUNT + b
                linear, quadratic = 0.0, 0.0
                for axis in range(3):
                    power = a if axis == X else b if axis == Y else c
                    step = ORDER_COUNT + axis if axis < Z else REDUCED_SIZE
                    if power > 0:
                        linear += power * vectors[team, axis] * tables[index - step]
                    if power > 1:
                        quadratic += power * (power - 1) * tables[index - 2 * step]
                tables[index] = ((1 - 2 * n) * linear + (1 - n) * quadratic) / (n * r2)


@kernel(lanes=32)
def _add_translations(
    team: int,
    lane: int,
    split_count: int,
    pairs: Interactions,
    layout: _Tables,
    tables: DeviceArray,
    moments: DeviceArray,
    vectors: DeviceArray,
) -> None:
    """Add multipole expansions to a box's local one. Here `pairs.displacements` index the `tables`."""
    box, vector_count, element = team // split_count, len(layout.vector_orders), lane % VECTOR_WIDTH
    for pair in range(pairs.offsets[box] + team % split_count, pairs.offsets[box + 1], split_count):
        source = pairs.sources[pair] * REDUCED_SIZE
        for vector in range(lane // VECTOR_WIDTH, vector_count, LANES * SIMD_WIDTH // VECTOR_WIDTH):
            order_count = pairs.order_counts[pair] - layout.vector_orders[vector]
            if order_count <= 0:
                break
            table = pairs.displacements[pair] * TABLE_SIZE + layout.vector_indices[vector] + element
            count = order_count * order_count
            # Two sums hide the latency of the additions.
            even = (count & 1) * moments[source] * simd_load(tables, table)
            odd = 0.0 * even
            for k in range(count & 1, count, 2):
                first, second = layout.table_indices[unsigned(k)], layout.table_indices[unsigned(k + 1)]
                even += moments[unsigned(source + k)] * simd_load(tables, table + first)
                odd += moments[unsigned(source + k + 1)] * simd_load(tables, table + second)
            simd_add(vectors, (box * vector_count + vector) * VECTOR_WIDTH + element, even + odd)


def compute_leaf_moments(device: Device, sources: list[SortedCharges], leaves: slice) -> DeviceArray:
    """Return the multipole expansion of each of `leaves`."""
    tables, leaf_count = _get_tables(device), leaves.stop - leaves.start
    moments, split_count = device.xp.zeros((leaf_count, FULL_SIZE)), SPLIT_COUNTS[device.name]
    for x in sources:
        arrays = x.records.ravel(), x.leaf_offsets[leaves.start :], tables.hermites, moments.ravel()
        _add_moments(device, leaf_count * split_count, split_count, x.degree, *arrays)
    return moments @ tables.reduction


def add_local_potentials(
    device: Device, expansions: DeviceArray, leaves: slice, targets: list[Targets], results: list[DeviceArray]
) -> None:
    """Add to `results`, indexed by [tile, Hermite Gaussian, lane], the local `expansions` of `leaves`."""
    tables = _get_tables(device)
    derivatives = (expansions[leaves] @ tables.reduction.T).ravel()
    for x, result in zip(targets, results, strict=True):
        tiles, tile_leaves = device.asarray(x.tiles[x.local, :CHARGES]), x.leaves[x.local] - leaves.start
        arrays = tiles.ravel(), tile_leaves, tables.hermites, derivatives, result[x.local].ravel()
        _add_local_potential(device, len(tiles), x.degree, *arrays)


def _get_order_scales(device: Device, level: Level) -> DeviceArray:
    return device.asarray(level.edge ** np.repeat(np.arange(ORDER_COUNT), 2 * np.arange(ORDER_COUNT) + 1))


def shift_to_parents(device: Device, moments: DeviceArray, level: Level, parent_count: int) -> DeviceArray:
    """Return the multipole expansions of the parents of the boxes of `level`."""
    children, scales = device.xp.zeros((parent_count, 8, REDUCED_SIZE)), _get_order_scales(device, level)
    children[level.parents, level.octants] = moments / scales
    return children.reshape(parent_count, -1) @ _get_shift_matrices(device).reshape(-1, REDUCED_SIZE) * scales


def shift_to_children(device: Device, expansions: DeviceArray, level: Level) -> DeviceArray:
    """Return the local expansions of the boxes of `level`, from those of their parents."""
    scales = _get_order_scales(device, level)
    children = expansions * scales @ _get_shift_matrices(device).reshape(-1, REDUCED_SIZE).T
    # The shift to a child is the transpose of the shift from the opposite one.
    return children.reshape(len(expansions), 8, -1)[level.parents, 7 - level.octants] / scales


def translate_moments(device: Device, moments: DeviceArray, level: Level, pairs: Interactions) -> DeviceArray:
    """Return the local expansions of the boxes of `level` that are due to `pairs`."""
    xp, layout, split_count = device.xp, _get_tables(device), SPLIT_COUNTS[device.name]
    vectors = xp.zeros((len(level), len(layout.vector_orders) * VECTOR_WIDTH))
    if len(pairs.sources):
        keys = xp.unique(pairs.displacements)
        tables = xp.zeros(len(keys) * TABLE_SIZE)
        _tabulate_derivatives(device, len(keys), decode_cells(device, keys) * level.edge, tables)
        pairs = pairs._replace(displacements=xp.searchsorted(keys, pairs.displacements))
        arrays = tables, moments.ravel(), vectors.ravel()
        _add_translations(device, len(level) * split_count, split_count, pairs, layout, *arrays)
    return vectors[:, layout.vector_slots]
