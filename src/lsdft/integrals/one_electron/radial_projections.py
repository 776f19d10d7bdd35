"""The projections of basis functions onto the spherical harmonics of another atom, on a radial grid.

With the z axis through both atoms, the angular integral is one over v = 1 - cos(theta) of a polynomial times
exp(-2 exponent distance r v), and it vanishes unless both harmonics have the same m.
"""

from collections.abc import Sequence
from functools import cache, reduce
from itertools import product
from math import comb, factorial, lgamma
from typing import NamedTuple

import numpy as np

from blocksparse.backend import (
    LANES,
    AnyArray,
    Device,
    DeviceArray,
    HostArray,
    exp,
    kernel,
    local_array,
    unsigned,
)
from lsdft.integrals.harmonics import compute_solid_harmonics, list_monomials
from lsdft.integrals.one_electron.kummer import HALF_INTEGER_GAMMAS, evaluate_kummer
from lsdft.system.core_potential import MAX_CHANNEL, RadialTerm
from lsdft.system.kinds import MAX_ERI_ANGULAR_MOMENTUM

PANEL_NODES, PANEL_WEIGHTS = np.polynomial.legendre.leggauss(16)
LOG_PANEL_ERROR = np.log(1e-12)
MAX_DECAY = 50.0
MOMENT_COUNT, FACTOR_COUNT = MAX_ERI_ANGULAR_MOMENTUM + MAX_CHANNEL + 2, MAX_ERI_ANGULAR_MOMENTUM + 2
POINTS_PER_TEAM = 64


class ShellArrays(NamedTuple):
    """Shell s has the primitives `offsets[s]:offsets[s + 1]`. `project_shells` uploads the arrays."""

    angular_momenta: AnyArray
    offsets: AnyArray
    exponents: AnyArray
    coefficients: AnyArray


class _AngularTerms(NamedTuple):
    """A shell's terms are `offsets[l]:offsets[l + 1]`. `indices` has the channel, m, and two powers."""

    offsets: DeviceArray
    indices: DeviceArray  # the powers are those of r - distance and of v
    coefficients: DeviceArray


def make_radial_grid(
    terms: Sequence[RadialTerm], exponents: HostArray, distances: HostArray
) -> tuple[HostArray, HostArray]:
    """Return radii, and weights with r^2, that resolve `terms` times primitives at `distances`.

    A Gauss-Legendre panel is bisected until its remainder is negligible for each term and primitive.
    """
    _, term_exponents, coefficients = np.array(terms).T[:, :, None]
    decay_rates = exponents + term_exponents
    centers = exponents * distances / decay_rates
    log_ratios = np.log(abs(coefficients)) - term_exponents * centers * distances - LOG_PANEL_ERROR
    # The square of a primitive is the narrowest function that it appears in.
    log_ratios, centers, decay_rates, curvatures = (
        x[log_ratios > 0] for x in (log_ratios, centers, decay_rates, decay_rates + exponents)
    )
    half_width = 0.5 * np.max(centers + np.sqrt(log_ratios / decay_rates), initial=1.0)
    midpoints, radii, weights, order = np.array([[half_width]]), [], [], len(PANEL_NODES)
    while len(midpoints):
        decays = decay_rates * np.maximum(abs(midpoints - centers) - half_width, 0) ** 2
        log_remainders = order * np.log(curvatures * half_width**2 / 4) - lgamma(order + 1)
        is_coarse = (log_ratios > np.maximum(decays, decays / 2 - log_remainders)).any(axis=1)
        radii += list(midpoints[~is_coarse] + half_width * PANEL_NODES)
        weights += [half_width * PANEL_WEIGHTS] * int((~is_coarse).sum())
        half_width /= 2
        midpoints = (midpoints[is_coarse] + np.array([-half_width, half_width])).reshape(-1, 1)
    return np.ravel(radii), np.ravel(weights) * np.ravel(radii) ** 2


@cache
def _list_meridian_terms(angular_momentum: int, m: int) -> list[tuple[int, int, float]]:
    """Return the powers of x and z, and the coefficients, of the solid harmonic with cos(m phi) at y = 0."""
    row = compute_solid_harmonics(angular_momentum, 0, np.eye(3))[
        2 - 2 * m if angular_momentum == 1 else angular_momentum + m
    ]
    return [
        (a, c, x) for (a, b, c), x in zip(list_monomials(angular_momentum), row, strict=True) if x and not b
    ]


@cache
def _tabulate_angular_terms(max_angular_momentum: int, channel_count: int) -> tuple[HostArray, ...]:
    """Return the fields of `_AngularTerms`, for a shell at x = r sin(theta), z = r - distance - r v."""
    shape = max_angular_momentum + 1, channel_count, channel_count, FACTOR_COUNT, MOMENT_COUNT
    table = np.zeros(shape)
    for angular_momentum, channel in np.ndindex(shape[:2]):
        for m in range(min(angular_momentum, channel) + 1):
            pairs = product(_list_meridian_terms(angular_momentum, m), _list_meridian_terms(channel, m))
            for (a, c, coefficient), (channel_a, channel_c, channel_coefficient) in pairs:
                factors = [[0, 2, -1]] * ((a + channel_a) // 2) + [[1, -1]] * channel_c
                azimuthal = np.pi * (1 if m else 2) * coefficient * channel_coefficient
                polynomial = reduce(np.convolve, factors, np.array([azimuthal]))
                for k in range(c + 1):
                    row = table[angular_momentum, channel, m, k, c - k :]
                    row[: len(polynomial)] += comb(c, k) * (-1) ** (c - k) * polynomial
    table *= [2.0 ** (n + 1) * factorial(n) for n in range(MOMENT_COUNT)]  # from Kummer functions to moments
    indices = np.argwhere(table)
    return indices[:, 0].searchsorted(np.arange(len(table) + 1)), indices[:, 1:].copy(), table[table != 0]


@kernel(lanes=POINTS_PER_TEAM, grain=16)
def _project_shells(
    team: int,
    lane: int,
    shells: ShellArrays,
    indices: DeviceArray,
    distances: DeviceArray,
    radii: DeviceArray,
    terms: _AngularTerms,
    output: DeviceArray,
) -> None:
    moments = local_array(MOMENT_COUNT, np.float64)
    slopes = local_array(MOMENT_COUNT, np.float64)  # the derivatives of `moments` by the distance
    factors = local_array(FACTOR_COUNT, np.float64)
    shell, distance = indices[team], distances[team]
    angular_momentum = shells.angular_momenta[shell]
    top = angular_momentum + output.shape[1]
    for point in range(lane, len(radii), LANES):
        r = radii[point]
        offset = r - distance
        for n in range(top):
            moments[n] = 0.0
            slopes[n] = 0.0
        for primitive in range(shells.offsets[shell], shells.offsets[shell + 1]):
            exponent = shells.exponents[primitive]
            if exponent * offset * offset < MAX_DECAY:
                x = 4.0 * exponent * distance * r
                scale = shells.coefficients[primitive] * exp(-exponent * offset * offset)
                higher, boundary = scale * evaluate_kummer(2, 2 * top + 4, x), scale * exp(-x)
                for n in range(top - 1, -1, -1):
                    moment = x * higher + boundary / HALF_INTEGER_GAMMAS[2 * n + 3]
                    moments[n] += moment
                    slopes[n] += 2.0 * exponent * (offset * moment - 2.0 * (n + 1) * r * higher)
                    higher = moment
        # factors[k + 1] is offset^k r^(angular_momentum - k).
        factors[0] = 0.0
        for k in range(angular_momentum + 1):
            factor = 1.0
            for n in range(angular_momentum):
                factor *= offset if n < k else r
            factors[k + 1] = factor
        for index in range(terms.offsets[angular_momentum], terms.offsets[angular_momentum + 1]):
            term = unsigned(index)
            channel, m = unsigned(terms.indices[term, 0]), unsigned(terms.indices[term, 1])
            power, moment_index = terms.indices[term, 2], unsigned(terms.indices[term, 3])
            factor, coefficient = factors[unsigned(power + 1)], terms.coefficients[term]
            output[0, channel, team, m, point] += coefficient * factor * moments[moment_index]
            if output.shape[0] > 1:
                slope = factor * slopes[moment_index] - power * factors[power] / r * moments[moment_index]
                output[1, channel, team, m, point] += coefficient * slope


def project_shells(
    device: Device,
    shells: ShellArrays,
    indices: HostArray,
    distances: HostArray,
    radii: HostArray,
    channel_count: int,
    with_slopes: bool,
) -> DeviceArray:
    """Return the projections [0, channel, shell, |m|, radius] of the shells `indices` at `distances`.

    `with_slopes` adds their derivatives by the distance, at the first index 1.
    """
    tables = _tabulate_angular_terms(int(shells.angular_momenta.max()), channel_count)
    output = device.xp.zeros((1 + with_slopes, channel_count, len(indices), channel_count, len(radii)))
    _project_shells(
        device,
        len(indices),
        ShellArrays(*map(device.upload_constant, shells)),
        *map(device.asarray, (indices, distances, radii)),
        _AngularTerms(*map(device.upload_constant, tables)),
        output,
    )
    return output
