"""McWeeny's refinement of a matrix that is nearly a projector."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

from ..backend import DeviceArray
from ..errors import ConvergenceError
from ..matrix import BlockMatrix
from ..operations import arithmetic
from .expansion import MIN_GAP
from .iteration import DEFAULT_EPS, IterationContext, IterationOptions, validate_hermiticity
from .residuals import estimate_spectral_radius, is_last_step

STAGE = "McWeeny"
MAX_DIAGONAL_RATIO = 100  # in the overlap matrix; beyond it, eps is tightened in proportion
MAX_IDEMPOTENCY_ERROR = 0.42  # of |x - x^2|; from 0.5 on, a step takes x to the wrong side of 1/2


def _multiply_arrays(a: DeviceArray, b: DeviceArray, alpha: float = 1.0, c: Any = None) -> DeviceArray:
    """Return A B, or alpha A B + `c` without a temporary array."""
    product = a @ b
    if c is not None:
        product *= alpha
        product += c
    return product


def compute_mcweeny_step[M: (BlockMatrix, DeviceArray)](
    density: M, density_overlap: M, multiply: Callable[..., Any] = _multiply_arrays, as_change: bool = False
) -> tuple[M, M]:
    """Return 3 P S P - 2 P S P S P, minus P if `as_change`, and the idempotency error P S P - P."""
    square = multiply(density_overlap, density)
    error = square - density
    addend = error if as_change else square
    del square
    return multiply(density_overlap, error, alpha=-2.0, c=addend), error


def mcweeny(
    density: BlockMatrix,
    overlap: BlockMatrix | None = None,
    eps: float = DEFAULT_EPS,
    **options: Unpack[IterationOptions],
) -> BlockMatrix:
    """Round the occupations of P to 0 or 1, so that P S P = P, by steps P = 3 P S P - 2 P S P S P."""
    context = IterationContext(density, eps, **options)
    p = validate_hermiticity(density, "the density matrix")
    metric = [] if overlap is None else [validate_hermiticity(overlap, "the overlap matrix")]
    if overlap is not None:
        arithmetic.check_same_blocks(p, overlap)
    # With basis functions of very different norms, significant entries can be under the filter.
    diagonal = abs((metric[0] if metric else p.identity_like()).diagonal())
    metric_eps_scale = min(1.0, MAX_DIAGONAL_RATIO * float(diagonal.min()) / (float(diagonal.max()) or 1.0))
    eps_scale = metric_eps_scale * min(1.0, p.norm("max"))  # eps is relative to entries of order 1
    multiply = functools.partial(context.multiply, eps_scale=eps_scale, symmetric="hermitian")
    last_residual, growth = 1.0, 1.0
    while growth * MIN_GAP * context.error_floor < 1:
        density_overlap = context.multiply(p, metric[0], metric_eps_scale) if metric else p
        p, error = compute_mcweeny_step(p, density_overlap, multiply)
        residual = estimate_spectral_radius(error, *metric)
        if not residual < MAX_IDEMPOTENCY_ERROR:
            raise ValueError(
                "the density matrix is far from a projector: an occupation is outside -0.3 to 1.3"
            )
        context.report_iteration(STAGE, residual, p)
        if is_last_step(context, STAGE, 2 * residual, last_residual):
            return p
        last_residual, growth = 2 * residual, growth * (1.5 if residual > 0.2 else 1.0)
    raise ConvergenceError(f"there is no gap: an occupation is too close to 1/2 for eps={context.eps:g}")
