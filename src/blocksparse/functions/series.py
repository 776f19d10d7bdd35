"""Chebyshev series of a Hermitian matrix, in about 2 sqrt(degree) products.

T(jm + i) = 2 T(jm) T(i) - T(jm - i), so a series is a short one in T(m) whose coefficients are sums of the
first m polynomials (Paterson and Stockmeyer 1973; Liang et al. 2003).
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, Unpack

import numpy as np

from ..errors import ConvergenceError
from ..matrix import BlockMatrix
from ..operations import arithmetic
from .error_control import MAX_AMPLIFICATION
from .iteration import (
    DEFAULT_EPS,
    TRUNCATION_FRACTION,
    IterationContext,
    IterationOptions,
    validate_hermiticity,
)
from .spectrum import Interval, spectral_bounds

STAGE = "Chebyshev series"
MAX_STORED_POLYNOMIALS = 16  # each takes the memory of a matrix
MAX_DEGREE = 4096
MARGIN, FINE_MARGIN = 1e-3, 1e-7  # of a range around the spectrum, as fractions of its width
# Computing only one triangle of a product amplifies earlier errors, by up to 50% per step.
MAX_TRIANGULAR_STEPS = 5


def get_chebyshev_nodes(count: int) -> np.ndarray:
    """Return the zeros of T(count), in descending order."""
    return np.cos(np.pi * (np.arange(count) + 0.5) / count)


def compute_coefficients(function: Callable[[np.ndarray], Any], tolerance: float) -> np.ndarray | None:
    """Return the Chebyshev coefficients of `function` on [-1, 1], or None if over MAX_DEGREE are needed.

    The series is truncated where the remainder is under `tolerance` times the function's maximum.
    """
    from scipy.fft import dct

    # Always use the finest grid, since a coarse one can miss a narrow peak.
    values = function(get_chebyshev_nodes(2 * MAX_DEGREE))
    terms = dct(values) / len(values)
    terms[0] /= 2
    max_value = abs(values).max()
    # The last terms measure the rounding error in the function's values.
    error_floor = np.clip(3 * abs(terms[-MAX_DEGREE // 2 :]).max(), 2e-16 * max_value, 1e-11 * max_value)
    magnitudes = np.where(abs(terms) > error_floor, abs(terms), 0.0)
    length = max(1, int((np.cumsum(magnitudes[::-1]) > tolerance * max_value).sum()))
    return terms[:length] if length <= MAX_DEGREE else None


def compute_quadrature_weights(moments: np.ndarray) -> np.ndarray:
    """Return the weights at the Chebyshev nodes that integrate a function's values to its trace."""
    from scipy.fft import dct

    return dct(moments, type=3) / len(moments)


def iterate_recurrence(
    context: IterationContext, x: BlockMatrix, previous: BlockMatrix, first: BlockMatrix
) -> Iterator[BlockMatrix]:
    """Yield T(1) V, T(2) V, ... of the matrix `x`, given `previous` = V and `first` = X V."""
    for step in itertools.count():
        yield first
        previous, first = first, _multiply_step(context, x, first, step, alpha=2.0, beta=-1.0, c=previous)
        context.report_iteration(STAGE, 1.0, first)


def _multiply_step(
    context: IterationContext, x: BlockMatrix, other: BlockMatrix, step: int, **keywords: Any
) -> BlockMatrix:
    if step < MAX_TRIANGULAR_STEPS or not other.hermitian:
        return context.multiply_commuting(x, other, **keywords)
    return context.take_hermitian_part(context.multiply(x, other, **keywords), keywords.get("eps_scale", 1.0))


class ChebyshevBasis:
    """The first Chebyshev polynomials of a matrix whose spectrum lies in [-1, 1]."""

    def __init__(self, context: IterationContext, x: BlockMatrix, product_count: float) -> None:
        """`product_count` is the cost of the series if evaluated term by term."""
        self.context = context
        self.stride = int(np.clip(round(product_count**0.5), 1, MAX_STORED_POLYNOMIALS))
        self.matrices = [x.identity_like()]
        steps = iterate_recurrence(context, x, self.matrices[0], x)
        self.matrices += [next(steps) for _ in range(self.stride)]
        self._moments = [float(power.trace()) for power in self.matrices]
        self._strides = iterate_recurrence(context, self.matrices[-1], self.matrices[0], self.matrices[-1])

    def compute_moments(self, count: int) -> np.ndarray:
        """Return the traces of the first `count` polynomials."""
        traces = self._moments
        while len(traces) < count:
            middle, stride_polynomial = len(traces) - 1, next(self._strides)
            for i in range(1, self.stride + 1):
                traces.append(2 * stride_polynomial.dot(self.matrices[i]).real - traces[middle - i])
        return np.array(traces[:count])

    def sum_terms(self, coefficients: np.ndarray) -> BlockMatrix:
        """Sum the series by Clenshaw's recurrence in T(stride). No more moments can be computed then."""
        self._strides = iter(())
        context, stride_polynomial = self.context, self.matrices[-1]
        table = self._regroup_coefficients(coefficients).tolist()
        previous, current = None, combine_matrices(table[-1], self.matrices)
        for j in range(len(table) - 2, -1, -1):
            addend = combine_matrices(table[j], self.matrices)
            addend = addend if previous is None else addend - previous
            # The filter would drop the small last terms entirely, adding a truncation error.
            eps_scale = float(np.clip(abs(np.array(table[j:])).sum() ** 0.5, TRUNCATION_FRACTION, 1.0))
            next_term = _multiply_step(
                context, stride_polynomial, current, j, eps_scale=eps_scale, alpha=2.0 if j else 1.0, c=addend
            )
            previous, current = current, next_term
            context.report_iteration(STAGE, context.tolerance if j == 0 else j / len(table), current)
        return current

    def _regroup_coefficients(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the table whose entry (j, i) is the coefficient of T(j stride) T(i)."""
        table = np.append(coefficients, np.zeros(-len(coefficients) % self.stride)).reshape(-1, self.stride)
        for j in range(len(table) - 1, 0, -1):
            table[j - 1, :0:-1] -= table[j, 1:]
            table[j, 1:] *= 2
        return table


def combine_matrices(factors: list[Any], matrices: list[BlockMatrix]) -> BlockMatrix:
    """Return the sum of factors[i] matrices[i], ignoring matrices beyond the last factor."""
    total = matrices[0] * factors[0]
    for factor, matrix in zip(factors[1:], matrices[1:], strict=False):
        total = arithmetic.add(total, matrix, 1.0, factor)
    return total


def matrix_power(a: BlockMatrix, exponent: int) -> BlockMatrix:
    """Return the unfiltered product of `exponent` factors A, by repeated squaring. `A**k` is elementwise."""
    context = IterationContext(a, 0.0)
    if not isinstance(exponent, int | np.integer) or exponent < 0:
        raise ValueError(f"the exponent must be an integer of at least 0, not {exponent!r}")
    result = a.identity_like()  # which checks that A is square
    for index, bit in enumerate(f"{exponent:b}"):
        if index:
            result = context.multiply_commuting(result, result)
        if bit == "1":
            result = context.multiply_commuting(result, a) if index else a.copy()
    return result


def map_to_unit_range(a: BlockMatrix, bounds: Interval) -> BlockMatrix:
    low, high = bounds
    return a.shift(-(high + low) / 2) * (2 / (high - low))


def map_from_unit_range(x: np.ndarray, bounds: Interval) -> np.ndarray:
    low, high = bounds
    return (high + low) / 2 + (high - low) / 2 * x


def validate_bounds(a: BlockMatrix, bounds: Interval | None, margin: float = MARGIN) -> Interval:
    """Return `bounds` if they enclose the spectrum, or compute them if None. A series diverges outside."""
    low, high = spectral_bounds(a, margin)
    rounding = 100 * float(np.finfo(a.dtype).eps) * max(abs(low), abs(high))
    if bounds is None:
        padding = max(rounding, 1e-150)
        return low - padding, high + padding
    if not -np.inf < bounds[0] < bounds[1] < np.inf:
        raise ValueError(f"bounds must be a finite range (low, high), not {bounds}")
    if low < bounds[0] or high > bounds[1]:
        low, high = spectral_bounds(a, FINE_MARGIN)
        padding = rounding + 2 * FINE_MARGIN * (high - low)
        if low < bounds[0] - padding or high > bounds[1] + padding:
            raise ValueError(f"the spectrum spans {low:.6g} to {high:.6g}, beyond the bounds {bounds}")
    return float(bounds[0]), float(bounds[1])


def fit_series(
    context: IterationContext, function: Callable[[np.ndarray], Any], bounds: Interval
) -> np.ndarray:
    """Return the Chebyshev coefficients of `function` on `bounds`."""
    low, high = bounds

    def sample_function(x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            values = np.broadcast_to(function(map_from_unit_range(x, bounds)), x.shape)
        if not np.isfinite(values).all():
            raise ValueError(
                f"the function is not finite from {low:.6g} to {high:.6g}, the range around the spectrum"
            )
        return values

    coefficients = compute_coefficients(sample_function, context.tolerance)
    if coefficients is None:
        raise ConvergenceError(
            f"the function is not smooth enough from {low:.6g} to {high:.6g}: its Chebyshev series needs "
            f"more than {MAX_DEGREE} terms at eps={context.eps:g}"
        )
    return coefficients


def sum_series(
    context: IterationContext, a: BlockMatrix, coefficients: np.ndarray, bounds: Interval
) -> BlockMatrix:
    """Return f(A), given its Chebyshev `coefficients` on `bounds`, which enclose the spectrum."""
    scale = float(abs(coefficients).sum()) or 1.0
    powers = ChebyshevBasis(context, map_to_unit_range(a, bounds), len(coefficients))
    return powers.sum_terms(coefficients / scale) * scale


def chebyshev(
    a: BlockMatrix,
    function: Callable[[np.ndarray], Any],
    eps: float = DEFAULT_EPS,
    *,
    bounds: Interval | None = None,
    **options: Unpack[IterationOptions],
) -> BlockMatrix:
    """Compute f(A) of a Hermitian matrix, for a smooth `function` of a NumPy array. `eps` sets the degree.

    `bounds` is a range around the spectrum in which the function is smooth. The default is a little wider
    than the spectrum.
    """
    context = IterationContext(a, eps, **options)
    a = validate_hermiticity(a)
    interval = validate_bounds(a, bounds)
    if bounds is None and _is_large_at_bounds(function, interval):
        interval = validate_bounds(a, None, FINE_MARGIN)
    coefficients = fit_series(context, function, interval)
    # |T(k)'| <= k^2, and the 2-norm of the coefficients is about the magnitude of the function.
    weights = abs(coefficients) / (abs(coefficients).max() or 1.0)
    amplification = weights @ np.arange(len(weights)) ** 2 / (np.linalg.norm(weights) or 1.0)
    context.eps *= MAX_AMPLIFICATION / max(float(amplification), MAX_AMPLIFICATION)
    return sum_series(context, a, coefficients, interval)


def _is_large_at_bounds(function: Callable[[np.ndarray], Any], bounds: Interval) -> bool:
    """Return whether `function`, whose maximum scales eps, is much larger at `bounds` than inside."""
    points = np.append((1 - 2 * MARGIN) * get_chebyshev_nodes(MAX_DEGREE), [-1.0, 1.0])
    with np.errstate(all="ignore"):
        values = abs(np.broadcast_to(function(map_from_unit_range(points, bounds)), points.shape))
        return not values[-2:].max() <= 2 * values[:-2].max()
