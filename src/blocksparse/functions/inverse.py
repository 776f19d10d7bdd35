"""The inverse, by Hotelling's iteration X = X + X (I - A X)."""

import contextlib
from typing import Unpack

from ..errors import ConvergenceError
from ..matrix import BlockMatrix
from ..operations import arithmetic
from .error_control import retry_without_filter
from .iteration import DEFAULT_EPS, IterationContext, IterationOptions, validate_entries, validate_operand
from .residuals import NORM_SAFETY_FACTOR, estimate_two_norm, is_last_step
from .roots import compute_inverse_root

STAGE = "Hotelling"
MIN_SCALED_EIGENVALUE = 0.02  # a step scaled for a wider spectrum would map its maximum too near zero


def inverse(
    a: BlockMatrix,
    eps: float = DEFAULT_EPS,
    *,
    guess: BlockMatrix | None = None,
    **options: Unpack[IterationOptions],
) -> BlockMatrix:
    """Invert a square matrix. A good `guess`, such as a previous inverse, saves most of the steps."""
    context = IterationContext(a, eps, **options)
    a = validate_operand(a)
    if guess is not None:
        arithmetic.check_same_blocks(a, guess)
        validate_entries(guess, "the guess")
    return retry_without_filter(context, lambda: _compute_inverse(context, a, guess))


def _compute_inverse(context: IterationContext, a: BlockMatrix, guess: BlockMatrix | None) -> BlockMatrix:
    if scale := NORM_SAFETY_FACTOR * estimate_two_norm(a):
        scaled_a = a / scale
        result = None if guess is None else _refine_inverse(context, scaled_a, guess.astype(a.dtype) * scale)
        if result is None and a.hermitian:
            # If it is positive definite, this takes half the steps, and half of each product.
            with contextlib.suppress(ConvergenceError):
                return compute_inverse_root(context, a, 1)[0]
        result = result or _refine_inverse(context, scaled_a, scaled_a.H, is_cold_start=True)
        if result is not None:
            return result.symmetrised(a.symmetry) / scale
    raise ConvergenceError(f"the matrix is numerically singular in {a.dtype}")


def _refine_inverse(
    context: IterationContext, a: BlockMatrix, x: BlockMatrix, is_cold_start: bool = False
) -> BlockMatrix | None:
    """Return the inverse of `a`, or None if the iteration from `x` does not converge.

    With `is_cold_start`, the eigenvalues of A X lie between `min_eigenvalue` and 1, and scaling X before a
    step raises that bound fourfold instead of twofold (Pan and Schreiber 1991).
    """
    min_eigenvalue, last_residual, growth = 1.0, 1.0, 1.0
    while growth * context.error_floor**2 < 1:
        product = context.multiply(a, x)
        residual = estimate_two_norm((-product).shift(1.0))
        if not residual < (2 if is_cold_start else 0.9):
            return None
        if is_cold_start and min_eigenvalue > 0.5:
            min_eigenvalue = max(1 - NORM_SAFETY_FACTOR * residual, MIN_SCALED_EIGENVALUE**2)
        factor = 2 / (1 + max(min_eigenvalue, MIN_SCALED_EIGENVALUE)) if min_eigenvalue <= 0.5 else 1.0
        x = context.multiply(x, (product * -factor).shift(1.0), alpha=factor, beta=factor, c=x)
        context.report_iteration(STAGE, residual, x)
        if factor == 1 and is_last_step(context, STAGE, residual, last_residual):
            return x
        min_eigenvalue = 1 - (1 - factor * min_eigenvalue) ** 2
        last_residual, growth = residual, growth * (2 * factor if residual > 0.9 else 1.0)
    return None
