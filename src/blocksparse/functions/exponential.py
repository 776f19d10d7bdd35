"""The exponential by scaling and squaring, and the logarithm by inverse scaling and squaring."""

import math
from itertools import islice
from typing import Any, Unpack

import numpy as np

from ..backend import DeviceArray
from ..matrix import BlockMatrix
from .error_control import control_errors, control_filter_error
from .iteration import DEFAULT_EPS, IterationContext, IterationOptions, validate_operand
from .nonnormal import compute_general_roots
from .residuals import NORM_SAFETY_FACTOR, bound_spectral_radius, estimate_log_norms, estimate_two_norm
from .roots import compute_sqrt
from .series import combine_matrices, fit_series, sum_series
from .spectrum import spectral_bounds

MAX_SERIES_CONDITION = 300  # beyond it, a square root costs less than the terms that it saves
SERIES_RADIUS = 0.5
HERMITIAN_SERIES_RADIUS = 0.05  # beyond it, a Chebyshev series is shorter than the Taylor series
MAX_LOG_TERMS = 64
MAX_POWER_GROWTH = 10  # of the terms of a series over its first, which cancellation would lose


def exp(a: BlockMatrix, eps: float = DEFAULT_EPS, **options: Unpack[IterationOptions]) -> BlockMatrix:
    """Compute the exponential of a square matrix. `eps` is relative to its smallest row or column."""
    context = IterationContext(a, eps, **options)
    return control_errors(context, validate_operand(a), _scale_and_square, 1.0)


def _scale_and_square(context: IterationContext, a: BlockMatrix) -> tuple[BlockMatrix, float]:
    """Return exp(A), and the filter error in its smallest row or column per unit of eps."""
    centre, norm = a.trace() / a.shape[0], estimate_two_norm(a)
    centred_a = a.shift(-centre)
    # A shift that saves little would only round away the small diagonal entries of a stiff matrix.
    a, centre = (centred_a, centre) if estimate_two_norm(centred_a) < norm / 2 else (a, 0.0)
    del centred_a
    norm = NORM_SAFETY_FACTOR * estimate_two_norm(a)
    squaring_count = math.ceil(math.log2(max(norm, 1.0)))
    eps_scale, norm = 0.5**squaring_count, norm * 0.5**squaring_count  # each squaring doubles the error
    terms = [0.0, 1.0]
    while terms[-1] / len(terms) * norm ** len(terms) > max(
        eps_scale * context.tolerance, context.machine_epsilon / 4
    ):
        terms.append(terms[-1] / len(terms))
    x = _sum_power_series(context, a * eps_scale, terms, eps_scale)
    diagonal_minus_one = x.diagonal()
    x = x.shift(1.0)
    with np.errstate(all="ignore"):
        if centre:
            x = _check_overflow(x * np.exp(centre * eps_scale).item())
            diagonal_minus_one = x.diagonal() - 1
        norm, nonnormal_growth = estimate_two_norm(x), 1.0
        for _ in range(squaring_count):
            eps_scale *= 2
            x, diagonal_minus_one = _square_iterate(
                context, x, diagonal_minus_one, min(eps_scale * norm * norm, 1e300)
            )
            previous_norm, norm = norm, estimate_two_norm(_check_overflow(x))
            if norm:  # the factor by which this squaring amplifies a relative error, if A is not normal
                nonnormal_growth *= max(1.0, previous_norm / norm * previous_norm)
            context.report_iteration("squaring", context.tolerance, x)
    row_sums = (y.absolute_row_sums() for y in ((x,) if x.symmetry else (x, x.T)))
    min_norm = x.ranks.max(min(float(sums.min()) for sums in row_sums))
    norm_ratio = max(1.0, norm / max(min_norm, float(np.finfo(x.dtype).tiny)))
    # The last term is for rounding, which doubles with each squaring and must be measured once it is large.
    return x, max(nonnormal_growth * norm_ratio, 2.0**squaring_count / 100)


def _square_iterate(
    context: IterationContext, x: BlockMatrix, diagonal_minus_one: DeviceArray, eps_scale: float
) -> tuple[BlockMatrix, DeviceArray]:
    """Return X^2 and its diagonal minus 1, which retains the digits that entries near 1 lose."""
    xp, diagonal, off_diagonal = x.device.xp, x.diagonal(), x.copy()
    off_diagonal.set_diagonal(0.0)
    coupling = off_diagonal.hadamard(off_diagonal.T) @ xp.ones(x.shape[0], x.dtype)
    del off_diagonal
    diagonal = diagonal * diagonal + coupling
    diagonal_minus_one = diagonal_minus_one * (2 + diagonal_minus_one) + coupling
    is_near_one = abs(diagonal_minus_one) < 0.5
    diagonal = xp.where(is_near_one, 1 + diagonal_minus_one, diagonal)
    square = context.multiply_commuting(x, x, eps_scale)
    square.set_diagonal(diagonal.real if square.hermitian else diagonal)
    return square, xp.where(is_near_one, diagonal_minus_one, diagonal - 1)


def _check_overflow(x: BlockMatrix) -> BlockMatrix:
    if not math.isfinite(x.norm()):
        raise OverflowError(f"the exponential is too large for {x.dtype}: shift the matrix")
    return x


def log(a: BlockMatrix, eps: float = DEFAULT_EPS, **options: Unpack[IterationOptions]) -> BlockMatrix:
    """Compute the principal logarithm of a matrix that has no zero or negative eigenvalue."""
    context = IterationContext(a, eps, **options)
    a = validate_operand(a)
    # Near the identity the result is small, and scaling would lose its leading digits to cancellation.
    radius = NORM_SAFETY_FACTOR * estimate_two_norm(a.shift(-1.0))
    if radius < (HERMITIAN_SERIES_RADIUS if a.hermitian else SERIES_RADIUS):
        term_count = math.ceil(math.log(min(context.tolerance, 1e-3)) / math.log(max(radius, 1e-9)))
        return _sum_log_series(context, a.shift(-1.0), term_count, radius)
    if a.hermitian:
        return control_filter_error(context, a, _compute_hermitian_log)[0]
    return control_errors(context, a, _compute_general_log)


def _compute_hermitian_log(context: IterationContext, a: BlockMatrix) -> tuple[BlockMatrix, float]:
    scale, factor = estimate_two_norm(a) or 1.0, 1.0
    a = a / scale
    low, high = spectral_bounds(a)
    while not low * MAX_SERIES_CONDITION > high:
        a, factor = compute_sqrt(context, a)[0], 2 * factor
        low, high = spectral_bounds(a)
    bounds = 0.99 * low, 1.01 * high
    series = sum_series(context, a, fit_series(context, np.log, bounds), bounds)
    # The first root has the condition number (high / low)^(factor / 2), by which log amplifies its error.
    amplification = (high / low) ** max(1.0, factor / 2) / max(1.0, math.log(high / low))
    return (series * factor).shift(math.log(scale)), amplification


def _compute_general_log(context: IterationContext, a: BlockMatrix) -> tuple[BlockMatrix, float]:
    scale, factor, amplification = bound_spectral_radius(a) or 1.0, 1.0, 1.0
    a = a / scale
    while not (term_count := _count_log_terms(context, offset := a.shift(-1.0))):
        context.restart(context.eps)
        a, _, root_amplification = compute_general_roots(context, a)
        factor *= 2
        amplification = max(amplification, factor * root_amplification)
    norm = max(1.0, estimate_two_norm(offset))
    series = _sum_log_series(context, offset, term_count, 1.0)
    return (series * factor).shift(math.log(scale)), max(amplification, factor * norm * norm)


def _count_log_terms(context: IterationContext, offset: BlockMatrix) -> int:
    """Return the length of the series of log(I + X), or 0 if the powers of X = `offset` decay too slowly.

    The powers of a non-normal X decay with its spectral radius, however large its norm is.
    """
    log_norms = estimate_log_norms(offset)
    max_log_norm = next(log_norms) + math.log(MAX_POWER_GROWTH)
    for count, log_norm in enumerate(islice(log_norms, MAX_LOG_TERMS), 2):
        if log_norm > max_log_norm:
            break
        if log_norm < math.log(min(context.tolerance, 1e-3)):
            return count
    return 0


def _sum_log_series(
    context: IterationContext, offset: BlockMatrix, term_count: int, eps_scale: float
) -> BlockMatrix:
    """Return log(I + `offset`) from `term_count` terms of its Taylor series."""
    terms = [0.0, *(-((-1) ** k) / k for k in range(1, term_count + 1))]
    return _sum_power_series(context, offset, terms, eps_scale)


def _sum_power_series(
    context: IterationContext, x: BlockMatrix, terms: list[Any], eps_scale: float = 1.0
) -> BlockMatrix:
    """Return the sum of terms[k] X^k, by Horner's rule in a power of X (Paterson and Stockmeyer 1973)."""
    stride = math.ceil(len(terms) ** 0.5)
    powers = [x.identity_like(), x]
    while len(powers) <= stride:
        powers.append(context.multiply_commuting(x, powers[-1], eps_scale))
    group_offsets = range(0, len(terms), stride)
    total = combine_matrices(terms[group_offsets[-1] :], powers)
    for start in reversed(group_offsets[:-1]):
        partial_sum = combine_matrices(terms[start : start + stride], powers)
        total = context.multiply_commuting(powers[-1], total, eps_scale, c=partial_sum)
        context.report_iteration("power series", abs(terms[start]) if start else context.tolerance, total)
    return total
