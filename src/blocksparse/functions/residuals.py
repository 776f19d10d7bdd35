"""Norm estimates by power iteration, and the stopping criterion for quadratic convergence."""

import math
from collections.abc import Iterator
from itertools import islice

from ..errors import ConvergenceError
from ..matrix import BlockMatrix
from ..multiply.dense_operand import Operator
from .iteration import IterationContext
from .spectrum import make_random_vector

POWER_STEPS = 12
MAX_POWER_STEPS = 200
NORM_SAFETY_FACTOR = 1.15  # compensates for the underestimate after so few steps


def estimate_spectral_radius(*factors: BlockMatrix) -> float:
    """Estimate the spectral radius of the product of `factors`, by `POWER_STEPS` power iterations."""
    operators = [Operator(factor) for factor in reversed(factors)]
    vector, growth = make_random_vector(factors[-1]), []
    for _ in range(POWER_STEPS):
        for operator in operators:
            vector = operator(vector)
        growth.append(factors[0].ranks.max(float((abs(vector) ** 2).sum()) ** 0.5))
        if not growth[-1] > 0:
            return growth[-1]
        vector /= growth[-1]
    return (growth[-1] * growth[-2]) ** 0.5


def estimate_two_norm(a: BlockMatrix) -> float:
    """Return a lower estimate of the largest singular value."""
    scale = a.norm()
    if not 0 < scale < float("inf"):
        return scale
    a = a / scale  # keeps squares within range
    return scale * estimate_spectral_radius(a.H, a) ** 0.5


def estimate_log_norms(a: BlockMatrix) -> Iterator[float]:
    """Yield upper estimates of log |A^k| for k = 1, 2, ..., by applying A to a random vector."""
    operator, vector = Operator(a), make_random_vector(a)
    log_norm = math.log(a.shape[0])  # for the vector's overlap with the dominant direction
    while True:
        vector = operator(vector)
        growth = a.ranks.max(float(abs(vector).max()))
        log_norm += math.log(growth) if growth else -math.inf
        yield log_norm
        vector /= growth or 1.0


def bound_spectral_radius(a: BlockMatrix, target_bound: float = 0.0) -> float:
    """Return an upper estimate |A^k|^(1/k) of the spectral radius, stopping early below `target_bound`."""
    bound = NORM_SAFETY_FACTOR * estimate_two_norm(a)
    if not target_bound < bound < math.inf:
        return bound
    # The powers of a Jordan block grow for as many steps as it has rows.
    step_count = min(60 + 2 * a.shape[0], MAX_POWER_STEPS)
    for step, log_norm in enumerate(islice(estimate_log_norms(a), step_count), 1):
        if step >= POWER_STEPS and (bound := min(bound, math.exp(log_norm / step))) <= target_bound:
            break
    return bound


def is_last_step(context: IterationContext, stage: str, residual: float, last_residual: float) -> bool:
    """Return whether one more step reaches the tolerance, or the residual has reached the error floor."""
    if residual**2 < context.tolerance and residual < 0.05:
        return True
    if last_residual > 0.05 or residual < last_residual / 2:
        return False
    if residual > max(1e-3, 100 * context.error_floor):
        raise ConvergenceError(
            f"{stage} stalled at the residual {residual:.1e}: the matrix is nearly singular"
        )
    return True
