"""The matrix sign, and the polar factor."""

from typing import Unpack

from ..errors import ConvergenceError
from ..matrix import BlockMatrix
from .error_control import control_errors, control_filter_error
from .expansion import PolynomialIterate
from .iteration import DEFAULT_EPS, IterationContext, IterationOptions, validate_entries, validate_operand
from .newton_schulz import run_newton_schulz
from .nonnormal import compute_general_sign
from .projector import compute_sign_at_mu
from .roots import estimate_positive_bounds
from .spectrum import iterate_lanczos

ORDERS = (2, 3, 4)


def sign(
    a: BlockMatrix,
    eps: float = DEFAULT_EPS,
    *,
    order: int = 3,
    scaled: bool = True,
    **options: Unpack[IterationOptions],
) -> BlockMatrix:
    """Compute the matrix with A's eigenvectors, and the signs of the real parts of its eigenvalues.

    A Newton-Schulz step of convergence `order` takes that many products. `scaled=False` gives the classical
    steps, which do not use the spectral bounds. A matrix that is not Hermitian takes steps of order 2.
    """
    context = IterationContext(a, eps, **options)
    _check_order(order)
    a = validate_operand(a)
    if not a.hermitian:
        return control_errors(context, a, compute_general_sign)
    ritz = next(iterate_lanczos(a, 60))
    low, high = ritz.get_enclosure(0.01)
    min_magnitude, radius = float(abs(ritz.values).min()), 1.001 * max(-low, high)

    def compute_sign(context: IterationContext, a: BlockMatrix) -> tuple[BlockMatrix, float]:
        x = PolynomialIterate(context, a, min(low, 0.0), max(high, 0.0))
        if radius and scaled:
            if result := compute_sign_at_mu(x, 0.0, min_magnitude, degree=order - 1):
                return result.sign, radius / (result.gap[1] - result.gap[0])
        elif radius:
            x.apply_affine(0.0, 1 / radius)
            if min_value := run_newton_schulz(x, max(min_magnitude, x.min_gap) / radius, order - 1, scaled):
                return x.matrix, _compute_amplification(x, min_value, radius)
        raise x.make_no_gap_error(0.0)

    return control_filter_error(context, a, compute_sign, _estimate_amplification(min_magnitude, radius))[0]


def polar_factor(
    a: BlockMatrix,
    eps: float = DEFAULT_EPS,
    *,
    order: int = 2,
    scaled: bool = True,
    **options: Unpack[IterationOptions],
) -> BlockMatrix:
    """Compute U of A = U P: the nearest matrix with orthonormal columns, or rows if A has fewer rows."""
    context = IterationContext(a, eps, **options)
    _check_order(order)
    if a.shape[0] < a.shape[1]:
        return polar_factor(a.H, eps, order=order, scaled=scaled, **options).H
    low = high = 0.0
    if norm := validate_entries(a):
        a = a / (norm / a.shape[1] ** 0.5)
        low, high = estimate_positive_bounds(
            context.multiply(a, a, transpose_a="adjoint", symmetric="hermitian")
        )
    radius = (1.001 * high) ** 0.5
    min_magnitude = max(low, 1e-8 * radius**2) ** 0.5

    def compute_factor(context: IterationContext, a: BlockMatrix) -> tuple[BlockMatrix, float]:
        if radius:
            x = PolynomialIterate(context, a, -1.0, 1.0)
            x.apply_affine(0.0, 1 / radius)
            if min_value := run_newton_schulz(x, min_magnitude / radius, order - 1, scaled):
                return x.matrix, _compute_amplification(x, min_value, radius)
        raise ConvergenceError(
            f"the matrix has no unique polar factor: it is numerically singular at eps={context.eps:g}"
        )

    return control_filter_error(context, a, compute_factor, _estimate_amplification(min_magnitude, radius))[0]


def _estimate_amplification(min_magnitude: float, radius: float) -> float:
    """Estimate the error amplification from the smallest Ritz value, capped since that may be spurious."""
    return radius / max(2 * min_magnitude, 1e-3 * radius) if radius else 1.0


def _compute_amplification(x: PolynomialIterate, min_value: float, radius: float) -> float:
    """Return the spectral radius over the width of the gap at zero, given that |X| >= `min_value`."""
    low, high = x.find_empty_range(0.0, min_value)
    return radius / max(high - low, x.context.machine_epsilon * radius)


def _check_order(order: int) -> None:
    if order not in ORDERS:
        raise ValueError(f"order must be one of {ORDERS}, not {order!r}")
