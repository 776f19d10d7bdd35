"""Roots and inverse roots of positive definite matrices.

M starts as the matrix and Z as the identity. Each step takes a polynomial T near M^(-1/p), and sets
M = M T^p and Z = Z T. So M tends to I independently, errors in Z do not feed back, and all products
are Hermitian (Guo and Higham 2006).
"""

from typing import Unpack

from ..errors import ConvergenceError
from ..matrix import BlockMatrix
from ..operations.convert import share_panels
from .error_control import control_errors, control_filter_error
from .iteration import DEFAULT_EPS, IterationContext, IterationOptions, validate_hermiticity, validate_operand
from .minimax import MAX_FINAL_DEGREE, RootPolynomial, measure_range, pad_upper_bound
from .nonnormal import compute_general_roots
from .spectrum import drop_small_blocks, iterate_lanczos

STAGE = "inverse root"
MAX_UNSCALED_CONDITION = 200  # beyond it, eps is tightened in proportion


def inverse_root(
    a: BlockMatrix, p: int, eps: float = DEFAULT_EPS, **options: Unpack[IterationOptions]
) -> BlockMatrix:
    """Compute A^(-1/p) of a Hermitian positive definite matrix, for p = 1, 2, 3, ..."""
    if p != int(p) or p < 1:
        raise ValueError(f"p must be a positive integer, not {p}")
    return compute_inverse_root(IterationContext(a, eps, **options), validate_hermiticity(a), int(p))[0]


def inverse_sqrt(
    a: BlockMatrix, eps: float = DEFAULT_EPS, **options: Unpack[IterationOptions]
) -> BlockMatrix:
    """Compute the principal A^(-1/2) of a matrix that has no zero or negative eigenvalue."""
    context, a = IterationContext(a, eps, **options), validate_operand(a)
    if a.hermitian:
        return compute_inverse_root(context, a, 2)[0]
    return control_errors(context, a, lambda context, a: compute_general_roots(context, a)[1:])


def sqrt(a: BlockMatrix, eps: float = DEFAULT_EPS, **options: Unpack[IterationOptions]) -> BlockMatrix:
    """Compute the principal A^(1/2) of a matrix that has no zero or negative eigenvalue."""
    context, a = IterationContext(a, eps, **options), validate_operand(a)
    if a.hermitian:
        return control_filter_error(context, a, compute_sqrt)[0]
    return control_errors(context, a, lambda context, a: compute_general_roots(context, a)[::2])


def compute_sqrt(context: IterationContext, a: BlockMatrix) -> tuple[BlockMatrix, float]:
    """Return A A^(-1/2), and the factor by which that product amplifies the filter error."""
    root, low, high = compute_inverse_root(context, a, 2)
    return _multiply_factors(context, a, root, high / low, eps_scale=high**0.5), (high / low) ** 0.5


def estimate_positive_bounds(a: BlockMatrix) -> tuple[float, float]:
    """Return an estimate of the smallest eigenvalue (too high if it is tiny), and an upper spectral bound."""
    filtered_a, shift_bound = drop_small_blocks(a, 1e-3 * a.norm() / a.shape[0] ** 0.5)
    low, high = _estimate_extreme_eigenvalues(filtered_a)
    if low > 10 * shift_bound or filtered_a is a:
        return low - shift_bound, high + shift_bound
    return _estimate_extreme_eigenvalues(a)


def _estimate_extreme_eigenvalues(a: BlockMatrix) -> tuple[float, float]:
    for ritz in iterate_lanczos(a, 30):
        min_eigenvalue = float(ritz.values[0])
        if ritz.residuals[0] < 0.3 * min_eigenvalue or min_eigenvalue <= 0 or len(ritz.values) > 100:
            break
    low = min_eigenvalue - min(float(ritz.residuals[0]), 0.5 * abs(min_eigenvalue))
    return low, ritz.get_enclosure(0.02)[1]


def compute_inverse_root(
    context: IterationContext,
    a: BlockMatrix,
    p: int,
    max_condition: float | None = None,
    name: str = "the matrix",
) -> tuple[BlockMatrix, float, float]:
    """Return A^(-1/p), and estimates of the smallest and the largest eigenvalue of A."""
    max_condition = max_condition or 0.01 / context.machine_epsilon
    low, high = estimate_positive_bounds(a)
    if low < -abs(high) / max_condition:
        raise ConvergenceError(f"{name} is not positive definite: it has an eigenvalue near {low:.2g}")
    while low * max_condition > high > 0:
        root, min_eigenvalue = _iterate_inverse_root(context, a, p, low / high, high)
        if root is not None:
            return root, min_eigenvalue * high, high
        low = min_eigenvalue * high
    raise ConvergenceError(
        f"{name} is nearly singular, or indefinite: its smallest eigenvalue is under "
        f"{1 / max_condition:.0e} of its largest"
    )


def _iterate_inverse_root(
    context: IterationContext, a: BlockMatrix, p: int, min_eigenvalue: float, scale: float
) -> tuple[BlockMatrix | None, float]:
    """Return A^(-1/p), and a refined estimate of `min_eigenvalue`, the smallest eigenvalue of A / `scale`.

    The root is None if `min_eigenvalue` was over 10 times too high.
    """
    m, root = share_panels(a) / scale, None
    low, high = min_eigenvalue, 1.0
    root_scale = scale ** (-1 / p)
    while True:
        final_step = RootPolynomial.fit_final_step(p, low, high, context.tolerance, MAX_FINAL_DEGREE)
        if final_step:
            expected_low = low
            low, high = measure_range(context, m, low, high)
            if low < expected_low / 10:  # eps was too large for an eigenvalue that appears only now
                return None, min_eigenvalue * max(estimate_positive_bounds(m)[0] / expected_low, 1e-4) / 2
            min_eigenvalue *= min(1.0, low / expected_low)
            final_step = RootPolynomial.fit_final_step(p, low, high, context.tolerance, MAX_FINAL_DEGREE)
        step = final_step or RootPolynomial.fit_intermediate_step(p, low, high, context.tolerance, 2)
        eps_scale = min(1.0, MAX_UNSCALED_CONDITION * low / high)
        constant = float(step.coefficients[0])
        owned_operand = [m]
        if final_step:
            del m
        factor = step.evaluate_matrix(context, owned_operand, bool(final_step), eps_scale)
        if root is None:
            root = factor * (constant * root_scale)
        else:
            root = _multiply_factors(
                context, root, factor, 1 / min_eigenvalue, eps_scale * root_scale, alpha=constant
            )
        low, high = step.map_range(low, high)
        context.report_iteration(STAGE, (high - low) / (high + low), root)
        if final_step:
            return root, min_eigenvalue
        for _ in range(p):
            m = context.multiply_commuting(m, factor, eps_scale, alpha=constant)
        del factor
        high = pad_upper_bound(context, low, high)


def _multiply_factors(
    context: IterationContext,
    a: BlockMatrix,
    b: BlockMatrix,
    condition: float,
    eps_scale: float,
    **keywords: object,
) -> BlockMatrix:
    """Return the Hermitian product of the commuting matrices `a` and `b`.

    Ill-conditioned factors commute poorly, and computing only one triangle would spread that error.
    """
    if condition < 5 * MAX_UNSCALED_CONDITION:
        return context.multiply_commuting(a, b, eps_scale, **keywords)
    return context.take_hermitian_part(context.multiply(a, b, eps_scale, **keywords), eps_scale)
