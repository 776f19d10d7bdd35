"""The Newton-Schulz iteration X = X T(X^H X), which maps all singular values to 1."""

from collections.abc import Callable
from typing import Any

from ..matrix import BlockMatrix
from .expansion import MIN_GAP, PolynomialIterate
from .minimax import MAX_FINAL_DEGREE, RootPolynomial, measure_range, pad_upper_bound

STAGE = "Newton-Schulz"
LIVE_ITERATES = 4  # X, and three matrices in the polynomial of the last step


def run_newton_schulz(
    x: PolynomialIterate,
    min_singular_value: float,
    degree: int = 2,
    scaled: bool = True,
    should_abort: Callable[[BlockMatrix], bool] | None = None,
) -> float:
    """Map the singular values of `x` from (0, 1] to 1. Return their lower bound before the last step.

    `min_singular_value` is an estimate, and a wrong one only costs time: no step changes a sign, and the last
    step is chosen from the measured spectrum. Return 0 if the smallest is below the error floor, or as
    soon as `should_abort(X^H X)`.
    """
    context = x.context
    low, high, growth = min_singular_value**2, 1.0, 1.0
    max_degree = MAX_FINAL_DEGREE if scaled else degree
    while growth * MIN_GAP * context.error_floor < 4:
        if x.matrix.hermitian:
            square = context.multiply_commuting(x.matrix, x.matrix)
        else:
            square = context.multiply(x.matrix, x.matrix, transpose_a="adjoint", symmetric="hermitian")
        if should_abort and should_abort(square):
            break
        final_step = RootPolynomial.fit_final_step(2, low, high, context.tolerance, max_degree)
        if final_step or low > 0.8 * high:
            low, high = measure_range(context, square, low, high)
            final_step = RootPolynomial.fit_final_step(2, low, high, context.tolerance, max_degree)
            low = max(low, 1e-3 * high)
        if final_step or scaled:
            step = final_step or RootPolynomial.fit_intermediate_step(2, low, high, context.tolerance, degree)
        else:
            step = RootPolynomial.from_taylor_series(2, 1 - low, degree)
        owned_operand = [square]
        del square
        _apply_step(
            x, step, step.evaluate_matrix(context, owned_operand, bool(final_step)), record=not final_step
        )
        previous_low = low
        low, high = step.map_range(low, high)
        context.report_iteration(STAGE, (high - low) / (high + low), x.matrix)
        if final_step:
            return previous_low**0.5
        growth *= step(0.0)
        high = pad_upper_bound(context, low, high)
    return 0.0


def _apply_step(x: PolynomialIterate, step: RootPolynomial, factor: BlockMatrix, record: bool) -> None:
    """Multiply `x` by `factor`. Without `record`, omit the scalar map, which is not invertible near 1."""

    def map_scalar(value: Any) -> Any:
        return value * step(value * value) if record else value

    constant = float(step.coefficients[0])
    x.record_step(x.context.multiply_commuting(x.matrix, factor, alpha=constant), map_scalar)
