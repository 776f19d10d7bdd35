"""The sign of H - mu for a Hermitian H, at a given mu or with a given count of eigenvalues below mu."""

from __future__ import annotations

from dataclasses import dataclass

from ..matrix import BlockMatrix
from .expansion import PolynomialIterate
from .newton_schulz import run_newton_schulz
from .spectrum import Interval


@dataclass(frozen=True)
class SignResult:
    """The sign matrix, and a range around its step that holds no eigenvalue. It is empty if unresolved."""

    sign: BlockMatrix
    gap: Interval


def compute_sign_at_mu(
    x: PolynomialIterate,
    mu: float,
    half_gap: float,
    method: str = "sign",
    count: int | None = None,
    degree: int = 2,
) -> SignResult | None:
    """Return sign(A - `mu`), or None without a gap at `mu` or without `count` eigenvalues below it.

    `half_gap` is an estimate, and affects only the speed: every step preserves the sign of every eigenvalue.
    """
    half_gap = max(half_gap, x.min_gap)
    lower, upper = max(mu - x.low, 2 * half_gap), max(x.high - mu, 2 * half_gap)
    scale = max(lower, upper)
    x.apply_affine(mu, 1 / scale)
    edges = _fold_spectrum(x, [-lower / scale, -half_gap / scale, half_gap / scale, upper / scale], method)
    size = x.matrix.shape[0]

    def has_wrong_count(square: BlockMatrix) -> bool:
        # An eigenvalue x is at most |1 - x^2| away from its sign.
        trace_error_bound = (size * max(size - 2 * square.trace() + square.norm() ** 2, 0.0)) ** 0.5
        return count is not None and abs(size - 2 * count - x.matrix.trace()) > trace_error_bound + 1.5

    should_abort = None if count is None else has_wrong_count
    scaled = method != "mcweeny"
    min_magnitude = run_newton_schulz(
        x, min(-edges[1], edges[2]), degree if scaled else 1, scaled, should_abort
    )
    if not min_magnitude or (count is not None and abs(size - 2 * count - x.matrix.trace()) > 1):
        return None
    gap = x.find_empty_range(mu, min_magnitude)
    return SignResult(x.matrix, gap) if gap[1] - gap[0] > x.min_gap else None


def _fold_spectrum(x: PolynomialIterate, edges: list[float], method: str) -> list[float]:
    """Fold the longer side of the spectrum onto itself, which widens the gap for one product.

    This is Rubensson's scale-and-fold (2011), written so that zero stays where it is. `edges` are the ends
    of the spectrum and of the gap, in order. SP2 keeps folding; the sign iteration only balances the sides.
    """
    while True:
        lowest, gap_low, gap_high, highest = edges
        max_width, min_width = max(highest, -lowest), min(highest, -lowest)
        relative_gap = min(gap_high, -gap_low) / max_width
        if relative_gap > 0.4 or method == "mcweeny" or (method != "sp2" and max_width < 2 * min_width):
            return edges
        # Mapping the extreme eigenvalue onto the gap edge would make the matrix much less sparse.
        root = max_width + max(gap_high if highest == max_width else -gap_low, 0.4 * max_width)
        root = root if highest == max_width else -root
        images = [edge * (1 - edge / root) for edge in edges]
        images[3 if root > 0 else 0] = root / 4
        scale = 1.002 * max(-images[0], images[3])
        x.apply_quadratic(1 / scale, -1 / (root * scale))
        edges = [1.002 * images[0] / scale, images[1] / scale, images[2] / scale, 1.002 * images[3] / scale]
        x.context.report_iteration("scale and fold", 1 - relative_gap, x.matrix)


def compute_sign_at_count(
    x: PolynomialIterate, count: int, method: str, allow_fractional: bool = False
) -> SignResult:
    """Find the gap by steps that drive the trace to `count`, and keep the eigenvalues in order.

    If the gap is too narrow for eps, `allow_fractional` gives a smooth step with that trace and no gap.
    """
    x.apply_affine(x.high, -1 / (x.high - x.low))
    step = apply_trs4_step if method == "trs4" else apply_sp2_step
    step_count = 0
    while not step(x, count):
        step_count += 1
        if step_count > 20 and estimate_transition_width(x) < x.min_gap / 4:
            mu = x.find_crossing(0.5, x.low, x.high)
            if not allow_fractional:
                raise x.make_no_gap_error(mu)
            if _reset_trace(x, count):
                x.apply_affine(0.5, -2.0)
                return SignResult(x.matrix, (mu, mu))
    mu = x.find_crossing(0.5, x.low, x.high)
    x.apply_affine(0.5, -2.0)
    gap = x.find_empty_range(mu, run_newton_schulz(x, 1.0))
    is_resolved = gap[1] - gap[0] > x.min_gap
    if not (is_resolved or allow_fractional) or abs(x.matrix.shape[0] - 2 * count - x.matrix.trace()) > 1:
        raise x.make_no_gap_error(mu)
    return SignResult(x.matrix, gap if is_resolved else (mu, mu))


def _reset_trace(x: PolynomialIterate, count: int) -> bool:
    """Add the multiple of X - X^2 that makes the trace `count`, if it keeps the eigenvalues within [0, 1]."""
    trace = x.matrix.trace()
    deficit, idempotency_error = count - trace, trace - x.matrix.norm() ** 2
    if not abs(deficit) < idempotency_error:
        return False
    weight = deficit / idempotency_error
    # `apply_quadratic` shifts X by about 1 / (2 weight), which is unbounded here.
    x.record_step(
        x.context.multiply_commuting(x.matrix, x.matrix, alpha=-weight, beta=1 + weight, c=x.matrix),
        lambda value: value + weight * value * (1 - value),
    )
    return True


def estimate_transition_width(x: PolynomialIterate) -> float:
    """Return the range of energies over which the occupation falls from 3/4 to 1/4."""
    return x.find_crossing(0.25, x.low, x.high) - x.find_crossing(0.75, x.low, x.high)


def _compute_trace_errors(x: PolynomialIterate, stage: str, count: float) -> tuple[float, float] | None:
    """Return tr X - `count` and tr (X - X^2), or None if the rounded eigenvalues sum to `count`."""
    excess = x.matrix.trace() - count
    idempotency_error = excess + count - x.matrix.norm() ** 2
    x.context.report_iteration(stage, abs(idempotency_error), x.matrix)
    return None if abs(excess) + 2 * abs(idempotency_error) < 0.6 else (excess, idempotency_error)


def apply_sp2_step(x: PolynomialIterate, count: float) -> bool:
    """Apply X^2 or 2 X - X^2 (Niklasson 2002). If X has converged, return True instead."""
    traces = _compute_trace_errors(x, "SP2", count)
    if traces:
        excess, idempotency_error = traces
        x.apply_quadratic(*((0.0, 1.0) if excess * idempotency_error > 0 else (2.0, -1.0)))
    return not traces


def apply_trs4_step(x: PolynomialIterate, count: float) -> bool:
    """Apply the trace-resetting quartic of Niklasson, Tymczak and Challacombe (2003)."""
    if not _compute_trace_errors(x, "TRS4", count):
        return True
    context, matrix = x.context, x.matrix
    square = context.multiply_commuting(matrix, matrix)
    second, third, fourth = square.trace(), square.dot(matrix).real, square.norm() ** 2
    deficit, quartic_trace = count - (4 * third - 3 * fourth), second - 2 * third + fourth
    if deficit <= 0:
        x.record_step(square, lambda x: x * x)
    elif deficit >= 6 * quartic_trace:
        x.record_step(context.add(matrix, square, 2.0, -1.0), lambda x: x * (2 - x))
    else:
        gamma = deficit / quartic_trace
        factor = context.add(matrix, square, 4 - 2 * gamma, gamma - 3)
        next_iterate = context.multiply_commuting(square, factor, beta=gamma, c=square)
        x.record_step(next_iterate, lambda x: x * x * (gamma + x * (4 - 2 * gamma + (gamma - 3) * x)))
    return False
