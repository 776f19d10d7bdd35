"""exp(t A) B for dense B, by Taylor series over short steps (Al-Mohy and Higham 2011)."""

import itertools
import math
from typing import Any, Unpack

import numpy as np

from ..backend import DeviceArray, has_all
from ..errors import ConvergenceError
from ..matrix import BlockMatrix
from ..multiply.dense_operand import Operator, copy_to_device_of, validate_columns
from ..storage import Symmetry
from .error_control import MAX_ROUNDING_ERROR
from .iteration import DEFAULT_EPS, IterationContext, IterationOptions

STAGE = "Taylor steps"
MAX_STEP_NORM = 4.0  # longer steps need fewer products, but cancellation grows with the exponential of this
MAX_STEP_COUNT = 100_000


def expm_multiply(
    a: BlockMatrix, b: Any, eps: float = DEFAULT_EPS, *, t: complex = 1.0, **options: Unpack[IterationOptions]
) -> Any:
    """Compute exp(t A) B without forming exp(t A). `t` may be complex.

    B is a dense vector or panel that is replicated on all ranks. The number of products grows in proportion
    to the norm of t A.
    """
    context = IterationContext(a, eps, **options)
    context.max_iterations = options.get("max_iterations", MAX_STEP_COUNT)
    if not (np.isscalar(t) and np.isfinite(t)):
        raise ValueError(f"t must be a finite number, not {t!r}")
    xp, diagonal = a.device.xp, a.diagonal()
    columns, dtype = validate_columns(a, b, "B")
    if np.iscomplexobj(t):
        columns, dtype = columns.astype(complex), np.result_type(dtype, np.complex64)
    if not columns.size:
        return copy_to_device_of(b, columns.astype(dtype))
    # With the mean eigenvalue removed, the exponential has a norm of at least 1.
    centre = diagonal.mean(dtype=np.result_type(a.dtype, float)).item()
    row_sums = a.absolute_row_sums()
    with np.errstate(invalid="ignore"):
        row_sums = row_sums * (1 + 4 * context.machine_epsilon) - abs(diagonal) + abs(diagonal - centre)
    if not math.isfinite(norm := abs(t) * a.ranks.max(float(row_sums.max()))):
        raise ValueError("t A contains a NaN or an infinity")
    step_count = max(1, math.ceil(norm / MAX_STEP_NORM))
    if step_count > context.max_iterations:
        raise ConvergenceError(
            f"t A has the norm {norm:.3g} and needs {step_count:.3g} steps, but max_iterations is "
            f"{context.max_iterations}: raise it, or use `exp`"
        )
    is_normal = a.hermitian or (a.symmetry is Symmetry.ANTISYMMETRIC and a.dtype.kind == "f")
    tolerance = max(eps / step_count / a.shape[0] ** 0.5 * is_normal, np.finfo(float).eps / 2)
    series = _TaylorSeries(context, a, t, centre, norm, tolerance)
    x, log_scales = series.run_steps(columns, step_count)
    if not is_normal:
        # Later steps can amplify an error without limit. Other steps have independent errors.
        context.max_iterations += 1
        sample, sample_scales = series.run_steps(columns, step_count + 1)
        error = a.ranks.max(float(abs(sample * xp.exp(sample_scales - log_scales) - x).max()))
        if not error <= (limit := max(10 * eps, MAX_ROUNDING_ERROR[np.finfo(dtype).bits])):
            raise ConvergenceError(
                f"exp(t A) B is too ill-conditioned: rounding changes a column by {error:.1e} of its "
                f"largest entry, over {limit:.0e}"
            )
    with np.errstate(all="ignore"):
        result = xp.where(x == 0, x, x * xp.exp(log_scales)).astype(dtype)
    if a.ranks.max(float(not has_all(xp.isfinite(result)))):
        raise OverflowError(f"exp(t A) B is too large for {dtype}: shift the matrix")
    return copy_to_device_of(b, result)


class _TaylorSeries:
    """Applies exp(t A). `norm` bounds the infinity norm of t (A - `centre`)."""

    def __init__(
        self,
        context: IterationContext,
        a: BlockMatrix,
        t: complex,
        centre: complex,
        norm: float,
        tolerance: float,
    ) -> None:
        self._context, self._a, self._operator = context, a, Operator(a)
        self._t, self._centre, self._norm, self._tolerance = (
            complex(t) if t.imag else float(t.real),
            centre,
            norm,
            tolerance,
        )

    def run_steps(self, columns: DeviceArray, step_count: int) -> tuple[DeviceArray, DeviceArray]:
        """Return exp(t A) `columns` with a largest entry of 1 in each, and the logarithms of their scales."""
        xp, step = self._a.device.xp, self._t / step_count
        self._context.restart(self._context.eps)
        x, log_scales = columns, xp.zeros(columns.shape[1:])
        for index in range(step_count + 1):
            scales = abs(x).max(axis=0)
            scales = xp.where(scales > 0, scales, 1.0)
            x, log_scales = x / scales, log_scales + xp.log(scales)
            if index < step_count:
                x, log_scales = (
                    self._sum_terms(x, step, self._norm / step_count),
                    log_scales + step * self._centre,
                )
        return x, log_scales

    def _sum_terms(self, x: DeviceArray, step: complex, step_norm: float) -> DeviceArray:
        term = x.copy()
        for order in itertools.count(1):
            term = (self._operator(term, self._context.statistics) - self._centre * term) * (step / order)
            x += term
            if (ratio := step_norm / (order + 1)) < 1:  # the remaining terms are below a geometric series
                remainder = self._a.ranks.max(float(abs(term).max())) * ratio / (1 - ratio)
                if not remainder > self._tolerance:
                    break
        self._context.report_iteration(STAGE, remainder)
        return x
