"""Analytic matrix elements of potentials that are Gaussians times polynomials in r^2.

The overlap, the kinetic energy and the short-range local pseudopotential are all of this form.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import factorial
from typing import Any, NamedTuple

import numpy as np

from blocksparse.backend import (
    LANES,
    DeviceArray,
    Kernel,
    atomic_add,
    device_function,
    exp,
    kernel,
    local_array,
    sqrt,
    unsigned,
)
from lsdft.integrals.harmonics import LOWERED, POWERS, RAISED, count_monomials, tabulate_adjacent_monomials
from lsdft.integrals.one_electron.derivatives import PairDensityGradient
from lsdft.integrals.one_electron.expansion import Factor, PairDensityTransform
from lsdft.integrals.shell_pairs import BatchArrays, PrimitivePairBatch, PrimitivePairList
from lsdft.system.derivatives import Derivatives

MAX_TERMS = 4  # of a polynomial in r^2
MIN_COMPILED_DEGREE = 8
PI = np.pi


@dataclass(frozen=True)
class GaussianPotential:
    """A sum of source terms exp(-exponent r^2) sum_k polynomial[k] r^(2k) on several centers.

    The sources `start_offsets[n]:stop_offsets[n]` act on atom pair n. They lie at `vectors` from the
    pair's first atom, and their entry of `kinds` selects the exponent and the polynomial.
    """

    start_offsets: DeviceArray
    stop_offsets: DeviceArray
    vectors: DeviceArray
    kinds: DeviceArray
    exponents: Sequence[float]
    polynomials: Sequence[Sequence[float]]


class _ProductArrays(NamedTuple):
    pair_vectors: DeviceArray
    exponents: DeviceArray  # of the primitives
    radii: DeviceArray  # empty if no source is screened


class _SourceArrays(NamedTuple):
    start_offsets: DeviceArray
    stop_offsets: DeviceArray
    vectors: DeviceArray
    kinds: DeviceArray
    exponents: DeviceArray
    term_counts: DeviceArray
    polynomials: DeviceArray


class _GradientArrays(NamedTuple):
    adjacent: DeviceArray  # from `tabulate_adjacent_monomials`
    coefficients: DeviceArray  # of the products' polynomials
    output: DeviceArray


@device_function
def _compute_axis_moments(
    table: DeviceArray,
    start: int,
    work: DeviceArray,
    degree: int,
    term_count: int,
    mean: float,
    variance: float,
    center: float,
) -> None:
    """Set table[start + a * MAX_TERMS + m] to E[(x - center)^a x^(2m) / m!] for normally distributed x."""
    max_power = degree + 2 * term_count - 2
    work[0] = 1.0
    work[1] = mean
    for n in range(1, max_power):
        work[unsigned(n + 1)] = mean * work[unsigned(n)] + n * variance * work[unsigned(n - 1)]
    for a in range(degree + 1):
        for m in range(MAX_TERMS):
            value = work[2 * m] if m < term_count else 0.0
            table[unsigned(start + a * MAX_TERMS + m)] = value * (1.0 / max(1, m * (m - 1)))
        for n in range(max_power - a):
            work[unsigned(n)] = work[unsigned(n + 1)] - center * work[unsigned(n)]


@cache
def _make_moments_kernel(max_degree: int, with_gradient: bool) -> Kernel:
    """Return the moment kernel. `with_gradient` adds the gradient with respect to source positions."""
    derivatives_size = 3 * count_monomials(max_degree) if with_gradient else 1
    axis_size = (max_degree + 1) * MAX_TERMS
    table_size, work_size = 3 * axis_size, max_degree + 2 * MAX_TERMS

    @kernel(lanes=64)
    def compute_moments(
        team: int,
        lane: int,
        batch: BatchArrays,
        gaussians: _ProductArrays,
        sources: _SourceArrays,
        degree: int,
        moments: DeviceArray,
        gradient: _GradientArrays,
    ) -> None:
        derivatives = local_array(derivatives_size, np.float64)  # the polynomials of the product's gradient
        table = local_array(table_size, np.float64)
        work = local_array(work_size, np.float64)
        weights = local_array(MAX_TERMS, np.float64)
        for product in range(batch.team_offsets[team] + lane, batch.team_offsets[team + 1], LANES):
            pair, right_exponent = batch.pairs[product], gaussians.exponents[batch.right[product]]
            p = gaussians.exponents[batch.left[product]] + right_exponent
            fraction = right_exponent / p
            is_screened = len(gaussians.radii) > 0
            max_decay = p * gaussians.radii[product] * gaussians.radii[product] if is_screened else 0.0
            px = fraction * gaussians.pair_vectors[pair, 0]
            py = fraction * gaussians.pair_vectors[pair, 1]
            pz = fraction * gaussians.pair_vectors[pair, 2]
            if with_gradient:
                for m in range(((degree + 1) * (degree + 2) * (degree + 3)) >> 1):
                    derivatives[m] = 0.0
                for m in range(gradient.coefficients.shape[1]):
                    coefficient = gradient.coefficients[product, m]
                    for axis in range(3):
                        power = gradient.adjacent[m, POWERS + axis]
                        derivatives[3 * gradient.adjacent[m, LOWERED + axis] + axis] += power * coefficient
                        derivatives[3 * gradient.adjacent[m, RAISED + axis] + axis] -= 2 * p * coefficient
            for index in range(sources.start_offsets[pair], sources.stop_offsets[pair]):
                source = unsigned(index)
                x, y = px - sources.vectors[source, 0], py - sources.vectors[source, 1]
                z = pz - sources.vectors[source, 2]
                kind = unsigned(sources.kinds[source])
                q = p + sources.exponents[kind]
                decay = p * sources.exponents[kind] * (x * x + y * y + z * z)
                if decay > q * max_decay:
                    continue
                term_count = sources.term_counts[kind]
                _compute_axis_moments(table, 0, work, degree, term_count, x * p / q, 0.5 / q, x)
                _compute_axis_moments(table, axis_size, work, degree, term_count, y * p / q, 0.5 / q, y)
                _compute_axis_moments(table, 2 * axis_size, work, degree, term_count, z * p / q, 0.5 / q, z)
                scale = exp(-decay / q) * (PI / q) * sqrt(PI / q)
                gradient_x, gradient_y, gradient_z = 0.0, 0.0, 0.0
                # The multinomial theorem splits (x^2 + y^2 + z^2)^k among the axes.
                for yz_degree in range(degree + 1):
                    for c in range(yz_degree + 1):
                        y_offset = axis_size + (yz_degree - c) * MAX_TERMS
                        z_offset = 2 * axis_size + c * MAX_TERMS
                        for i in range(MAX_TERMS):
                            weight = 0.0
                            for j in range(MAX_TERMS - i):
                                for k in range(MAX_TERMS - i - j):
                                    yz = table[unsigned(y_offset + j)] * table[unsigned(z_offset + k)]
                                    weight += sources.polynomials[kind, i + j + k] * yz
                            weights[i] = scale * weight
                        monomial = (yz_degree * (yz_degree + 1) * (yz_degree + 5)) // 6 + c
                        for a in range(degree - yz_degree + 1):
                            moment = 0.0
                            for i in range(MAX_TERMS):
                                moment += weights[i] * table[unsigned(a * MAX_TERMS + i)]
                            moments[product, unsigned(monomial)] += moment
                            if with_gradient:
                                gradient_x += moment * derivatives[unsigned(3 * monomial)]
                                gradient_y += moment * derivatives[unsigned(3 * monomial + 1)]
                                gradient_z += moment * derivatives[unsigned(3 * monomial + 2)]
                            monomial += ((yz_degree + a + 1) * (yz_degree + a + 2)) >> 1
                if with_gradient:
                    atomic_add(gradient.output, 3 * index, gradient_x)
                    atomic_add(gradient.output, 3 * index + 1, gradient_y)
                    atomic_add(gradient.output, 3 * index + 2, gradient_z)

    return compute_moments


class PotentialMoments:
    """The moments of a potential over products, and the gradient with respect to each source's vector."""

    def __init__(
        self, pair_list: PrimitivePairList, potential: GaussianPotential, with_gradient: bool = False
    ) -> None:
        self._pair_list, self._with_gradient, device = pair_list, with_gradient, pair_list.device
        polynomials = np.zeros((len(potential.polynomials), MAX_TERMS))
        for row, polynomial in zip(polynomials, potential.polynomials, strict=True):
            row[: len(polynomial)] = [c * factorial(k) for k, c in enumerate(polynomial)]
        self._vectors, self._distances = pair_list.vectors, pair_list.distances
        self._has_infinite_range = not any(potential.exponents)
        self._sources = _SourceArrays(
            *(potential.start_offsets, potential.stop_offsets, potential.vectors, potential.kinds),
            device.upload_constant(potential.exponents, np.float64),
            device.upload_constant(
                [max(1, len(polynomial)) for polynomial in potential.polynomials], np.int64
            ),
            device.upload_constant(polynomials),
        )
        max_degree = 2 * int(pair_list.primitives.degrees.max()) * with_gradient
        self._adjacent = device.upload_constant(tabulate_adjacent_monomials(max_degree))
        self.source_gradients = device.xp.zeros((len(potential.vectors) * with_gradient, 3))

    def __call__(
        self,
        batch: PrimitivePairBatch,
        degree: int,
        radii: DeviceArray | None = None,
        polynomials: DeviceArray | None = None,
    ) -> DeviceArray:
        """Return the moments up to `degree`, without sources beyond `radii`. Gradients need `polynomials`."""
        pair_list, device = self._pair_list, self._pair_list.device
        if radii is None and not self._has_infinite_range:
            radii = pair_list.get_bounds(batch).compute_radii(self._distances[batch.pairs], pair_list.eps)
        cutoffs: Any = device.xp.empty(0) if self._has_infinite_range else radii
        gaussians = _ProductArrays(
            self._vectors, device.upload_constant(pair_list.primitives.exponents), cutoffs
        )
        moments = device.xp.zeros((len(batch), count_monomials(degree)))
        coefficients = moments if polynomials is None else polynomials
        gradient = _GradientArrays(self._adjacent, coefficients, self.source_gradients.ravel())
        arguments = batch.load_arrays(), gaussians, self._sources, degree, moments, gradient
        compute_moments = _make_moments_kernel(max(degree, MIN_COMPILED_DEGREE), self._with_gradient)
        compute_moments(device, batch.team_count, *arguments)
        return moments


def compute_potential_matrix(
    pair_list: PrimitivePairList,
    potential: GaussianPotential,
    transform: PairDensityTransform,
    matrix: DeviceArray | None = None,
) -> DeviceArray:
    """Return the packed matrix of `potential`, or add it in place to `matrix` if that is passed.

    Sources that would contribute less than `pair_list.eps` are skipped.
    """
    moments = PotentialMoments(pair_list, potential)
    matrix = pair_list.pattern.zeros() if matrix is None else matrix
    for batch in pair_list.batches:
        transform.contract_batch(batch, moments(batch, batch.degree), matrix)
    return matrix


def differentiate_two_center(
    pair_list: PrimitivePairList,
    polynomial: Sequence[float],
    matrix: DeviceArray,
    derivatives: Derivatives,
    right_factor: Factor | None = None,
) -> None:
    """Add the derivatives of the packed `matrix` dotted with the matrix of `make_polynomial_potential`."""
    moments = PotentialMoments(pair_list, make_polynomial_potential(pair_list, polynomial))
    gradient = PairDensityGradient(pair_list, None, right_factor)
    for batch in pair_list.batches:
        gradient.add_batch(batch, matrix, moments(batch, batch.degree + 1))
    derivatives.add_pairs(pair_list.first, pair_list.second, pair_list.vectors, -gradient.get_gradients()[0])


def make_polynomial_potential(pair_list: PrimitivePairList, polynomial: Sequence[float]) -> GaussianPotential:
    """Return the potential sum_k polynomial[k] |r - B|^(2k), where B is the second atom of each pair."""
    xp, vectors = pair_list.device.xp, pair_list.vectors
    offsets, kinds = xp.arange(len(vectors) + 1), xp.zeros(len(vectors), np.int64)
    return GaussianPotential(offsets[:-1], offsets[1:], vectors, kinds, [0.0], [polynomial])


def compute_overlap_matrix(pair_list: PrimitivePairList) -> DeviceArray:
    potential = make_polynomial_potential(pair_list, [1.0])
    return compute_potential_matrix(pair_list, potential, PairDensityTransform(pair_list))
