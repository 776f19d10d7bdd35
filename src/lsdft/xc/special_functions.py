"""The error function and the exponential integral, in the forms that range-separated exchange needs.

They are polynomial fits on either side of `SPLIT`, so they need no instruction of their own.
"""

from collections.abc import Callable
from functools import cache
from math import factorial, pi
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx, roots_genlaguerre

from lsdft.xc.expression import Value, evaluate_polynomial, exp, log, select, sqrt

SPLIT = 2.5
LAST_ORDER = 8


def _fit_polynomial(function: Callable[[Any], Any], degree: int) -> tuple[float, ...]:
    """Return the coefficients for arguments from -1 to 1."""
    return tuple(Chebyshev.interpolate(function, degree).convert(kind=Polynomial).coef.tolist())


@cache
def _fit_small_arguments() -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return erfcx in the square root of x, and the entire function E1(x) + log(x) in x."""
    series = Polynomial([-np.euler_gamma, *((-1) ** (k + 1) / (k * factorial(k)) for k in range(1, 30))])
    return (
        _fit_polynomial(lambda u: erfcx(SPLIT**0.5 * (u + 1) / 2), 19),
        _fit_polynomial(lambda u: series(SPLIT * (u + 1) / 2), 13),
    )


@cache
def _fit_large_arguments(order: int) -> tuple[float, ...]:
    """Return the average of `order` in u = 8 SPLIT / (x + 3 SPLIT) - 1."""
    nodes, weights = roots_genlaguerre(150, order / 2 - 1)

    def average(u: Any) -> Any:
        return 1 / (1 + np.outer((u + 1) / (SPLIT * (5 - 3 * u)), nodes)) @ weights / weights.sum()

    return _fit_polynomial(average, 19)


def compute_erfcx(root: Value) -> Value:
    """The square of `root` must be below `SPLIT`."""
    return evaluate_polynomial(_fit_small_arguments()[0], 2 / SPLIT**0.5 * root - 1)


def _average_at_small_argument(x: Value) -> dict[int, Value]:
    averages = {
        1: sqrt(pi * x) * compute_erfcx(sqrt(x)),
        2: x * exp(x) * (evaluate_polynomial(_fit_small_arguments()[1], 2 / SPLIT * x - 1) - log(x)),
    }
    for order in range(1, LAST_ORDER - 1):
        averages[order + 2] = 2 / order * x * (1 - averages[order])
    return averages


def _average_at_large_argument(x: Value) -> dict[int, Value]:
    u = 8 * SPLIT / (x + 3 * SPLIT) - 1
    averages = {k: evaluate_polynomial(_fit_large_arguments(k), u) for k in (LAST_ORDER - 1, LAST_ORDER)}
    for order in range(LAST_ORDER - 2, 0, -1):
        averages[order] = 1 - order / 2 / x * averages[order + 2]
    return averages


def average_lorentzian(x: Value, is_small: bool = False) -> dict[int, Value]:
    """Return by order k the mean of 1 / (1 + y^2 / x) for the weight y^(k-1) exp(-y^2) on y > 0.

    Order 1 is sqrt(pi x) erfcx(sqrt(x)), and order 2 is x exp(x) E1(x). Each range of x has the recursion
    that is stable in it. `is_small` states that x is below `SPLIT`.
    """
    if is_small:
        return _average_at_small_argument(x)
    small = _average_at_small_argument(select(x - SPLIT, SPLIT, x))
    large = _average_at_large_argument(select(x - SPLIT, x, SPLIT))
    return {order: select(x - SPLIT, large[order], small[order]) for order in small}


def compute_attenuation(x: Value) -> Value:
    """Return the fraction of the uniform gas's exchange that is left by erfc, for x = (k_F / omega)^2.

    Gill, Adamson and Pople, Mol. Phys. 88, 1005 (1996). The closed form cancels at small x.
    """
    small, large = select(x - SPLIT, SPLIT, x), select(x - SPLIT, x, SPLIT)
    series = [0.0, *(-2 * (-1) ** k / ((2 * k + 1) * factorial(k + 2)) for k in range(1, 22))]
    inverse = 1 / large
    decaying = exp(-large) * (_average_at_large_argument(large)[1] - 1 + inverse / 2)
    closed_form = 1 - 4 / 3 * (sqrt(pi * inverse) + inverse * (inverse / 2 - 1.5 - decaying))
    return select(x - SPLIT, closed_form, evaluate_polynomial(series, small))
