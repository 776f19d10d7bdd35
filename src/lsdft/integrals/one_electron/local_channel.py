"""Analytic matrix elements of the local channels of effective core potentials, r^k exp(-exponent r^2).

The integral over a product's Gaussian is a Kummer function of its distance from the core. Its derivatives are
the integrals over Hermite Gaussians, from which the moments follow.
"""

from collections.abc import Iterator
from functools import cache
from math import factorial
from typing import NamedTuple

import numpy as np

from blocksparse.backend import (
    LANES,
    DeviceArray,
    HostArray,
    atomic_add,
    device_function,
    exp,
    kernel,
    local_array,
    sqrt,
    unsigned,
)
from lsdft.integrals.harmonics import (
    LOWERED,
    POWERS,
    RAISED,
    count_monomials,
    list_monomials,
    tabulate_adjacent_monomials,
)
from lsdft.integrals.one_electron.derivatives import PairDensityGradient
from lsdft.integrals.one_electron.expansion import PairDensityTransform
from lsdft.integrals.one_electron.kummer import evaluate_kummer
from lsdft.integrals.shell_pairs import BatchArrays, PrimitivePairBatch, PrimitivePairList
from lsdft.system.derivatives import Derivatives
from lsdft.system.kinds import MAX_ERI_ANGULAR_MOMENTUM
from lsdft.system.neighbor_list import find_neighbours

TAIL_CHARGE = 1e-12  # of a product, outside the radius up to which cores act on it
MAX_DEGREE = 2 * MAX_ERI_ANGULAR_MOMENTUM + 1
SERIES_SIZE, HERMITE_SIZE = MAX_DEGREE + 2, count_monomials(MAX_DEGREE)
PI = np.pi


class _CoreArrays(NamedTuple):
    """Cores `offsets[i]:offsets[i + 1]` lie at `vectors` from atom i. Each kind has a range of terms."""

    offsets: DeviceArray
    vectors: DeviceArray
    kinds: DeviceArray
    variances: DeviceArray  # the maximum inverse exponent of each kind
    term_offsets: DeviceArray
    terms: DeviceArray  # rows of `RadialTerm`


class _ProductArrays(NamedTuple):
    first_atoms: DeviceArray  # of the atom pairs
    pair_vectors: DeviceArray
    exponents: DeviceArray
    fractions: DeviceArray
    radii: DeviceArray
    coefficients: DeviceArray  # over Hermite Gaussians; without columns if no gradient is needed


@cache
def _tabulate_recursion(degree: int) -> HostArray:
    """Return each monomial's axis of highest power, that power less 1, and it lowered once and twice."""
    adjacent = tabulate_adjacent_monomials(degree)
    indices, axes = np.arange(len(adjacent)), adjacent[:, :3].argmax(axis=1)
    lowered = adjacent[indices, LOWERED + axes]
    return np.column_stack(
        [axes, adjacent[indices, POWERS + axes] - 1, lowered, adjacent[lowered, LOWERED + axes]]
    )


@cache
def _tabulate_hermite_expansion(degree: int) -> HostArray:
    """Return the coefficients of each monomial, in rows, over the products of Hermite polynomials He."""
    table = np.zeros((degree + 1, degree + 1))
    for n in range(degree + 1):
        for k in range(n // 2 + 1):
            table[n, n - 2 * k] = factorial(n) / (factorial(n - 2 * k) * factorial(k) * 2**k)
    powers = np.array(list_monomials(degree))
    return table[powers[:, None], powers].prod(axis=2)


@device_function
def _add_radial_derivatives(
    totals: DeviceArray, work: DeviceArray, degree: int, power: int, x: float, weight: float, scale: float
) -> None:
    """Add to `totals[j]` the derivative (d/dx `weight` + `weight` - 1)^j of `scale` K(power, x)."""
    for j in range(SERIES_SIZE):
        work[j] = 0.0
    # For an even power the function is a polynomial, so that higher derivatives vanish.
    top = degree
    if power >= 0 and power % 2 == 0:
        top = power // 2
        work[top] = 1.0
    else:
        work[top] = evaluate_kummer(power + 3, 2 * top + 3, x)
        work[top + 1] = evaluate_kummer(power + 3, 2 * top + 5, x)
    for j in range(top, 0, -1):
        work[j - 1] = (j + 0.5 + x) * work[j] - x * (j - 0.5 * power) * work[j + 1]
    factor = scale
    for j in range(top + 1):
        work[j] *= factor
        factor *= 0.5 * power - j
    for j in range(degree + 1):
        totals[j] += work[0]
        for i in range(min(top + 1, degree - j)):
            work[i] = weight * work[i + 1] + (weight - 1.0) * work[i]


@kernel(lanes=64)
def _integrate_hermite_gaussians(
    team: int,
    lane: int,
    batch: BatchArrays,
    products: _ProductArrays,
    cores: _CoreArrays,
    degree: int,
    recursion: DeviceArray,
    adjacent: DeviceArray,
    integrals: DeviceArray,
    gradients: DeviceArray,
) -> None:
    """Add to `integrals`, and to the cores' `gradients`. Hermite Gaussians take lengths times sqrt(2p)."""
    totals = local_array(SERIES_SIZE, np.float64)
    work = local_array(SERIES_SIZE, np.float64)
    hermite = local_array(HERMITE_SIZE, np.float64)
    vector = local_array(3, np.float64)
    for product in range(batch.team_offsets[team] + lane, batch.team_offsets[team + 1], LANES):
        pair, p = batch.pairs[product], products.exponents[product]
        atom, inverse_width = products.first_atoms[pair], sqrt(2.0 * p)
        max_decay = p * products.radii[product] * products.radii[product]
        px = products.fractions[product] * products.pair_vectors[pair, 0]
        py = products.fractions[product] * products.pair_vectors[pair, 1]
        pz = products.fractions[product] * products.pair_vectors[pair, 2]
        for core in range(cores.offsets[atom], cores.offsets[atom + 1]):
            row, kind = unsigned(core), unsigned(cores.kinds[unsigned(core)])
            x, y, z = px - cores.vectors[row, 0], py - cores.vectors[row, 1], pz - cores.vectors[row, 2]
            argument = p * (x * x + y * y + z * z)
            if argument >= max_decay * (1.0 + p * cores.variances[kind]):
                continue
            vector[0] = inverse_width * x
            vector[1] = inverse_width * y
            vector[2] = inverse_width * z
            for j in range(degree + 1):
                totals[j] = 0.0
            for term in range(cores.term_offsets[kind], cores.term_offsets[cores.kinds[row] + 1]):
                power, variance = int(cores.terms[term, 0]), 1.0 / (p + cores.terms[term, 1])
                decay = argument * cores.terms[term, 1] * variance
                if decay < max_decay:
                    scale, width = cores.terms[term, 2] * PI * sqrt(PI) * exp(-decay), sqrt(variance)
                    for _ in range(power + 3):
                        scale *= width
                    _add_radial_derivatives(
                        totals, work, degree, power, argument * p * variance, p * variance, scale
                    )
            for j in range(degree + 1):
                for m in range((j + 1) * (j + 2) * (j + 3) // 6 - 1, 0, -1):
                    row = unsigned(m)
                    value = vector[unsigned(recursion[row, 0])] * hermite[unsigned(recursion[row, 2])]
                    hermite[row] = value + recursion[row, 1] * hermite[unsigned(recursion[row, 3])]
                hermite[0] = totals[degree - j]
            for m in range(integrals.shape[1]):
                integrals[product, m] += hermite[m]
            if products.coefficients.shape[1] > 0:
                for axis in range(3):
                    gradient = 0.0
                    for m in range(products.coefficients.shape[1]):
                        gradient -= products.coefficients[product, m] * hermite[adjacent[m, RAISED + axis]]
                    atomic_add(gradients, 3 * core + axis, inverse_width * gradient)


class LocalChannels:
    """The sum of the local channels of all atoms, over the products of `pair_list`."""

    def __init__(self, pair_list: PrimitivePairList) -> None:
        self._pair_list, device, system = pair_list, pair_list.device, pair_list.system
        terms = [kind.core_potential.local if kind.core_potential else () for kind in system.kinds]
        variances = np.array([max((1 / term.exponent for term in x), default=-np.inf) for x in terms])
        sums = np.add.outer([1 / kind.min_exponent for kind in system.kinds], variances)
        self._neighbours = find_neighbours(device, system, np.sqrt(-np.log(TAIL_CHARGE) * sums.clip(0)))
        self._cores = _CoreArrays(
            self._neighbours.offsets,
            self._neighbours.vectors,
            device.asarray(system.kind_of_atom)[self._neighbours.second],
            device.asarray(variances),
            device.asarray(np.cumsum([0, *map(len, terms)])),
            device.asarray(np.array([term for x in terms for term in x], float).reshape(-1, 3)),
        )

    def add_matrix(self, matrix: DeviceArray) -> None:
        """Add to the packed `matrix`."""
        pair_list, xp = self._pair_list, self._pair_list.device.xp
        transform = PairDensityTransform(pair_list)
        for batch, radii in self._screen_batches():
            moments = self._compute_moments(batch, radii, xp.empty((len(batch), 0)), xp.empty(0))
            transform.contract_batch(batch, moments, matrix)

    def add_derivatives(self, weights: DeviceArray, derivatives: Derivatives) -> None:
        """Add the derivatives of the packed matrix dotted with `weights`."""
        pair_list, neighbours = self._pair_list, self._neighbours
        transform, gradients = (
            PairDensityGradient(pair_list),
            pair_list.device.xp.zeros(neighbours.vectors.size),
        )
        for batch, radii in self._screen_batches():
            moments = self._compute_moments(batch, radii, transform.expand_batch(batch, weights), gradients)
            transform.add_batch(batch, weights, moments)
        derivatives.add_pairs(
            pair_list.first, pair_list.second, pair_list.vectors, transform.get_gradients()[1]
        )
        derivatives.add_pairs(
            neighbours.first, neighbours.second, neighbours.vectors, gradients.reshape(-1, 3)
        )

    def _screen_batches(self) -> Iterator[tuple[PrimitivePairBatch, DeviceArray]]:
        pair_list = self._pair_list
        for batch in pair_list.batches if len(self._cores.kinds) else ():
            radii = pair_list.get_bounds(batch).compute_radii(pair_list.distances[batch.pairs], TAIL_CHARGE)
            if len(indices := pair_list.device.xp.flatnonzero(radii)):
                yield batch.select_products(indices), radii[indices]

    def _compute_moments(
        self, batch: PrimitivePairBatch, radii: DeviceArray, polynomials: DeviceArray, gradients: DeviceArray
    ) -> DeviceArray:
        """If `polynomials` has columns, add to the cores' `gradients`, and return one more degree."""
        pair_list, device, size = self._pair_list, self._pair_list.device, polynomials.shape[1]
        bounds, degree = pair_list.get_bounds(batch), batch.degree + (size > 0)
        expansion = device.upload_constant(_tabulate_hermite_expansion(degree))
        degrees = device.upload_constant(np.sum(list_monomials(degree), axis=1))
        scales = ((2 * bounds.exponent[:, None]) ** (-0.5 * device.xp.arange(degree + 1)))[:, degrees]
        if size:
            polynomials = (polynomials * scales[:, :size]) @ expansion[:size, :size]
        products = _ProductArrays(
            pair_list.first, pair_list.vectors, bounds.exponent, bounds.fraction, radii, polynomials
        )
        tables = map(
            device.upload_constant, (_tabulate_recursion(degree), tabulate_adjacent_monomials(degree))
        )
        integrals = device.xp.zeros(scales.shape)
        arguments = batch.load_arrays(), products, self._cores, degree, *tables, integrals, gradients
        _integrate_hermite_gaussians(device, batch.team_count, *arguments)
        moments = integrals @ expansion.T
        moments *= scales
        return moments
