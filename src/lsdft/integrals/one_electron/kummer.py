"""Kummer's function M, in which the integrals of effective core potentials are expressed."""

import numpy as np
from scipy.special import gamma

from blocksparse.backend import device_function, exp, log

MIN_ASYMPTOTIC_ARGUMENT = 70.0  # for b up to 13
SERIES_TOLERANCE = 1e-16
HALF_INTEGER_GAMMAS = gamma(np.arange(1, 33) / 2)


@device_function
def evaluate_kummer(twice_a: int, twice_b: int, x: float) -> float:
    """Return exp(-x) M(a, b, x) Gamma(a) / Gamma(b), for x >= 0 and integer or half-integer a, b > 0."""
    a, b = 0.5 * twice_a, 0.5 * twice_b
    term, total, k = 1.0, 1.0, 0.0
    if x > MIN_ASYMPTOTIC_ARGUMENT:
        while abs(term) > SERIES_TOLERANCE:
            term *= (b - a + k) * (1.0 - a + k) / ((k + 1.0) * x)
            total += term
            k += 1.0
        return total * exp((a - b) * log(x))
    while term > SERIES_TOLERANCE * total:
        term *= (a + k) * x / ((b + k) * (k + 1.0))
        total += term
        k += 1.0
    return total * exp(-x) * HALF_INTEGER_GAMMAS[twice_a - 1] / HALF_INTEGER_GAMMAS[twice_b - 1]
