"""The sign and the square roots of matrices that are not Hermitian, by Newton-Schulz iteration.

A step x (3 - x^2) / 2 keeps the sign of the real part of x if |x|^2 < 3. Limiting the spectral radius of X^2
to less than that makes the iteration correct for complex eigenvalues too, where the unscaled one may converge
to the wrong sign. Limiting the norm instead would stall it on a non-normal matrix.
"""

from ..errors import ConvergenceError
from ..matrix import BlockMatrix
from .expansion import MIN_GAP
from .iteration import IterationContext
from .residuals import NORM_SAFETY_FACTOR, bound_spectral_radius, estimate_two_norm, is_last_step

STAGE = "Newton-Schulz"
MAX_SQUARE_RADIUS = 1.8
type Iterates = tuple[BlockMatrix, ...]


def compute_general_sign(context: IterationContext, a: BlockMatrix) -> tuple[BlockMatrix, float]:
    """Return sign(A), and the amplification of the filter error."""
    scale = bound_spectral_radius(a)
    if scale and (result := _iterate_newton_schulz(context, a / scale, None)):
        return result[0], result[2]
    raise ConvergenceError(
        "the matrix has no sign: an eigenvalue is on the imaginary axis, "
        f"or rounding the matrix to {a.dtype} could move one there"
    )


def compute_general_roots(
    context: IterationContext, a: BlockMatrix
) -> tuple[BlockMatrix, BlockMatrix, float]:
    """Return the principal square root, its inverse, and the amplification of the filter error.

    The roots are the sign of [[0, A], [I, 0]] (Higham 1997).
    """
    scale = bound_spectral_radius(a)
    if scale and (result := _iterate_newton_schulz(context, a / scale, a.identity_like())):
        return result[0] * scale**0.5, result[1] * scale**-0.5, result[2]
    raise ConvergenceError(
        "the matrix has no principal root: an eigenvalue is zero or negative, "
        f"or rounding the matrix to {a.dtype} could make one so"
    )


def _iterate_newton_schulz(
    context: IterationContext, y: BlockMatrix, z: BlockMatrix | None
) -> tuple[BlockMatrix, BlockMatrix, float] | None:
    """Iterate until Z Y = I, where `z=None` means Z = Y. Return (Y, Z, error amplification), or None."""
    last_residual, growth, angle_growth, max_norm = 1.0, 1.0, 1.0, max(1.0, estimate_two_norm(y))
    # For a root, the error floor applies to the eigenvalues of the square.
    power = 1 if z is None else 2
    limit = (MIN_GAP * context.error_floor) ** (-1 / power)
    while max(growth, angle_growth) < limit:
        square = context.multiply(y if z is None else z, y)
        defect = (-square).shift(1.0)
        residual, damping = estimate_two_norm(defect), 1.0
        if NORM_SAFETY_FACTOR * residual > MAX_SQUARE_RADIUS - 1:
            damping = MAX_SQUARE_RADIUS / max(
                bound_spectral_radius(square, MAX_SQUARE_RADIUS), MAX_SQUARE_RADIUS
            )
            defect = (square * -damping).shift(1.0)
        del square
        factors = {"alpha": damping**0.5 / 2, "beta": damping**0.5}
        old_iterates = (y,) if z is None else (y, z)
        y = context.multiply(y, defect, c=y, **factors)
        z = None if z is None else context.multiply(defect, z, c=z, **factors)
        iterates = (y,) if z is None else (y, z)
        context.report_iteration(STAGE, residual, y)
        max_norm = max(max_norm, *map(estimate_two_norm, iterates))
        is_stationary = damping == 1 and _is_stationary(context, old_iterates, iterates, defect)
        del old_iterates
        if is_stationary or is_last_step(context, STAGE, residual, last_residual):
            amplification = max(growth, angle_growth, max_norm) ** power * max_norm * max_norm
            return y, iterates[-1], amplification
        if residual > 0.9:  # how fast an eigenvalue can leave zero, or the imaginary axis
            growth *= 1.5 * damping**0.5
            angle_growth *= 1.0 if damping == 1 else 1.7
        last_residual = residual
    return None


def _is_stationary(
    context: IterationContext, previous: Iterates, current: Iterates, defect: BlockMatrix
) -> bool:
    """Detect convergence under bad scaling, where I - Z Y has a large norm but a small spectral radius."""
    tolerance = 1e3 * context.machine_epsilon
    return (
        all(
            (x - x0).norm("max") <= tolerance * x.norm("max") for x0, x in zip(previous, current, strict=True)
        )
        and bound_spectral_radius(defect, tolerance**0.5) <= tolerance**0.5
    )
