"""Repeats a matrix function until its filtering and rounding errors are within the documented bound."""

from collections.abc import Callable

import numpy as np

from ..errors import ConvergenceError
from ..matrix import BlockMatrix
from .iteration import IterationContext

MAX_AMPLIFICATION = 30.0  # of the filter's error in the result, in units of the caller's eps
NONNORMAL_AMPLIFICATION = 1e3  # the initial estimate, which saves most matrices a second pass
# By floating-point width. These are 1/20 of the documented bounds, since they limit a random sample.
MAX_ROUNDING_ERROR = {32: 5e-4, 64: 5e-8}

# Returns f(A), and an upper estimate of its relative error per unit of eps.
type Evaluation = Callable[[IterationContext, BlockMatrix], tuple[BlockMatrix, float]]


def control_filter_error(
    context: IterationContext, a: BlockMatrix, evaluate: Evaluation, amplification: float = 1.0
) -> tuple[BlockMatrix, float]:
    """Evaluate f(A), lowering eps to offset the error amplification, initially `amplification`."""
    budget = MAX_AMPLIFICATION * context.eps
    while True:
        context.restart(min(context.eps, budget / (2 * amplification)))
        result, amplification = evaluate(context, a)
        if not context.eps * amplification > budget:
            return result, amplification
        del result


def control_errors(
    context: IterationContext,
    a: BlockMatrix,
    evaluate: Evaluation,
    amplification: float = NONNORMAL_AMPLIFICATION,
) -> BlockMatrix:
    """Like `control_filter_error`, but also measure the rounding error, where it has no a priori bound."""
    tolerance = max(10 * context.eps, MAX_ROUNDING_ERROR[np.finfo(a.dtype).bits])

    def compute_checked_result() -> BlockMatrix:
        result, sensitivity = control_filter_error(context, a, evaluate, amplification)
        predicted_error = sensitivity * context.machine_epsilon
        if predicted_error > tolerance / 1e3:
            # Several samples where rounding may decide on which side of a branch cut an eigenvalue lies.
            for seed in range(3 if predicted_error > 1e-3 else 1):
                error = _sample_error(context, a, evaluate, result, seed)
                if not error <= tolerance:
                    raise ConvergenceError(
                        f"the function is too ill-conditioned at this matrix for {a.dtype}: rounding "
                        f"changes the result by {error:.1e} of its largest entry, over {tolerance:.0e}"
                    )
        return result

    return retry_without_filter(context, compute_checked_result)


def retry_without_filter(context: IterationContext, compute: Callable[[], BlockMatrix]) -> BlockMatrix:
    """Call `compute`, and retry with eps = 0 on a `ConvergenceError`, which filtering may have caused."""
    try:
        return compute()
    except ConvergenceError:
        if not context.eps or context.is_exhausted:
            raise
    context.restart(0.0)
    return compute()


def _sample_error(
    context: IterationContext, a: BlockMatrix, evaluate: Evaluation, result: BlockMatrix, seed: int
) -> float:
    """Return the relative difference between `result` and D^-1 f(D A D^-1) D for a random diagonal D."""
    # The similarity transform changes every rounding error, but not the exact result.
    factors = np.random.default_rng(seed).uniform(0.8, 1.25, a.shape[0])
    context.restart(context.eps)
    sample_result = evaluate(context, a.scale_rows(factors).scale_columns(1 / factors))[0]
    difference = sample_result.scale_rows(1 / factors).scale_columns(factors) - result
    return difference.norm("max") / max(result.norm("max"), float(np.finfo(a.dtype).tiny))
