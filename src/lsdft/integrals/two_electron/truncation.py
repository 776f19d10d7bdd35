"""The interaction of two spherical Gaussians through the tail of 1/r, which is its part beyond a radius.

With s and R the distance and the radius in units of sqrt(1/p + 1/q), it is f / r, where
f = 1 - erfc(s - R) / 2 - erfc(s + R) / 2: Guidon, Hutter and VandeVondele, JCTC 5, 3010 (2009).
"""

from functools import cache
from itertools import count
from math import factorial
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

from blocksparse.backend import (
    HostArray,
    device_function,
    simd_any,
    simd_array,
    simd_exp,
    simd_maximum,
    simd_rsqrt,
    simd_where,
    unrolled,
)
from lsdft.integrals.two_electron.operators import ANY, MAX_DEGREE, TWO_BY_ROOT_PI, select_degree

ERFC_SCALE = 3.0
ERFC_DEGREES = {np.float32: 6, np.float64: 14}
PRECISIONS = {np.float32: 1e-7, np.float64: 1e-15}
MAX_ARGUMENT = 9.0  # of a Gaussian, which is then negligible and still a normal float32
MAX_SERIES_LIMIT = 3.0  # the s^2 at which the series and the closed form lose equally many digits


@device_function
def select_minimum(x: Any, y: Any) -> Any:
    """Return `y` if `x` is NaN."""
    return simd_where(y - x, x, y)


@cache
def _fit_scaled_erfc(degree: int) -> HostArray:
    """Return the polynomial in u = (c - x) / (c + x) for exp(x^2) erfc(x), highest power first.

    It minimizes the absolute error of erfc.
    """
    x = np.linspace(0, 6, 600)
    u = (ERFC_SCALE - x) / (ERFC_SCALE + x)
    return Chebyshev.fit(u, erfcx(x), degree, w=np.exp(-x * x)).convert(kind=Polynomial).coef[::-1].copy()


@cache
def _make_closed_form(fixed_degree: int, real: Any) -> Any:
    unroll, size = fixed_degree != ANY, 2 + (MAX_DEGREE if fixed_degree == ANY else fixed_degree)
    fit, max_exponent = _fit_scaled_erfc(ERFC_DEGREES[real]).astype(real), 2 - float(np.log(PRECISIONS[real]))
    fit_size = len(fit)

    @device_function
    def add_closed_form(runtime_degree: int, t: Any, root: Any, radius: Any, weight: Any, out: Any) -> None:
        degree, derivatives = select_degree(fixed_degree, runtime_degree), simd_array(size, real)  # of f
        inverse = simd_rsqrt(t)
        s, decay = t * inverse, real(0) * t
        for k in unrolled(degree, unroll):
            derivatives[k + 1] = decay
        derivatives[0] = decay + real(1)
        x = s - radius
        for _ in unrolled(2, False):
            magnitude = select_minimum(simd_maximum(x, real(-1) * x), real(MAX_ARGUMENT))
            decay = simd_exp(real(-1) * magnitude * magnitude)
            u = simd_rsqrt(magnitude + real(ERFC_SCALE))
            u = u * u * real(2 * ERFC_SCALE) - real(1)
            half_erfc = real(0) * u
            for k in unrolled(fit_size, True):
                half_erfc = half_erfc * u + fit[k]
            half_erfc *= real(0.5) * decay
            derivatives[0] -= simd_where(x, half_erfc, real(1) - half_erfc)
            # The derivatives by -r are Hermite functions.
            x = simd_where(x, magnitude, real(-1) * magnitude)
            previous, hermite = real(0) * x, real(-0.5 * TWO_BY_ROOT_PI) * root * decay
            for k in unrolled(degree, unroll):
                derivatives[k + 1] += hermite
                following = (root + root) * (x * hermite - real(k) * root * previous)
                previous = hermite
                hermite = following
            x = s + radius
            if not simd_any(real(max_exponent + 2 * degree) - x * x):
                break
        # Each level applies (1/r) d/dr to f / r. A recursion in r^2 would be unstable near the radius.
        inverse *= root
        factor = weight * inverse
        for n in unrolled(degree + 1, unroll):
            out[n] += factor * derivatives[0]
            factor *= real(-1) * inverse
            for k in unrolled(degree - n, unroll):
                derivatives[k] = real(2 * n + 1 - k) * inverse * derivatives[k] + derivatives[k + 1]

    return add_closed_form


@cache
def _make_series(fixed_degree: int, real: Any, limit: float) -> Any:
    unroll, size = fixed_degree != ANY, 1 + (MAX_DEGREE if fixed_degree == ANY else fixed_degree)
    term_count = next(k for k in count(1) if limit**k / factorial(k) < PRECISIONS[real])
    reciprocals = (1 / np.arange(1, 2 * (size + term_count))).astype(real)

    @device_function
    def add_series(runtime_degree: int, t: Any, root: Any, radius: Any, weight: Any, out: Any) -> None:
        """The coefficient of (-t)^m / m! is a Laguerre function of R^2, divided by 2m + 1."""
        degree, zero = select_degree(fixed_degree, runtime_degree), real(0) * t
        sums, powers = simd_array(size, real), simd_array(size, real)
        for n in unrolled(degree + 1, unroll):
            sums[n], powers[n] = zero, zero
        powers[0] = zero + real(1)
        previous, laguerre = zero, zero
        laguerre = simd_exp(real(-1) * radius * radius)
        for m in unrolled(degree + term_count, False):
            coefficient = laguerre * reciprocals[2 * m]
            for k in unrolled(degree, unroll):
                sums[degree - k] += coefficient * powers[degree - k]
                powers[degree - k] = powers[degree - k - 1]
            sums[0] += coefficient * powers[0]
            powers[0] *= (zero - t) * reciprocals[m]
            following = (real(4 * m + 1) - real(2) * radius * radius) * laguerre - real(2 * m) * previous
            previous = laguerre
            laguerre = following * reciprocals[2 * m]
        factor = real(TWO_BY_ROOT_PI) * root * weight
        for n in unrolled(degree + 1, unroll):
            out[n] += factor * sums[n]
            factor *= real(-2) * root * root

    return add_series


@cache
def make_tail_operator(fixed_degree: int, real: Any) -> Any:
    """Return the device function that adds `weight` times the auxiliary integrals of the tail to `out`.

    `root` is the square root of the reduced exponent. The tail is negligible for `r2` below `min_r2`.
    """
    limit = MAX_SERIES_LIMIT if fixed_degree == ANY else min(0.25 + fixed_degree / 2, MAX_SERIES_LIMIT)
    add_closed_form, add_series = (
        _make_closed_form(fixed_degree, real),
        _make_series(fixed_degree, real, limit),
    )

    @device_function
    def add_tail(
        degree: int, r2: Any, min_r2: Any, root: Any, radius: float, weight: float, out: Any
    ) -> None:
        t, scaled_radius = root * root * r2, root * radius
        excess, zero = t - real(limit), real(0) * r2
        if simd_any(simd_where(excess, r2 - min_r2, zero)):
            far_weight = simd_where(excess, zero + weight, zero)
            add_closed_form(degree, simd_maximum(t, real(limit)), root, scaled_radius, far_weight, out)
        if simd_any(simd_where(excess, zero, r2 - min_r2)):
            t, scaled_radius = (
                select_minimum(t, real(limit)),
                select_minimum(scaled_radius, real(MAX_ARGUMENT)),
            )
            add_series(degree, t, root, scaled_radius, simd_where(excess, zero, zero + weight), out)

    return add_tail
