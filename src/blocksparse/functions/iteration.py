"""The state that iterations share: filtered products, statistics, progress reports and `max_iterations`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

import numpy as np

from ..errors import ConvergenceError
from ..matrix import BlockMatrix
from ..multiply.options import ROUNDING_FRACTION
from ..multiply.product import multiply, multiply_congruence
from ..multiply.statistics import Statistics
from ..operations import arithmetic
from ..operations.asymmetry import find_asymmetry
from ..operations.construct import validate_eps
from ..storage import Symmetry

DEFAULT_EPS = 1e-9
# Truncation errors have one sign and add up in traces, so they must be much smaller than the filter error.
TRUNCATION_FRACTION = 0.002


@dataclass(frozen=True)
class Progress:
    """One iteration. The counts run from the start of the call, and `flops` are this rank's."""

    stage: str
    iteration: int
    residual: float
    multiplications: int
    flops: int
    occupancy: float


class IterationOptions(TypedDict, total=False):
    """The keywords that every function takes."""

    callback: Callable[[Progress], object] | None
    max_iterations: int
    precision: str
    statistics: Statistics | None  # the products are added to it


class IterationContext:
    """One call of a matrix function. `eps` applies to iterates, which are scaled to a norm near 1."""

    def __init__(self, matrix: BlockMatrix, eps: float, **options: Unpack[IterationOptions]) -> None:
        if not isinstance(matrix, BlockMatrix):
            raise TypeError(f"expected a BlockMatrix, not {type(matrix).__name__}: use BlockMatrix.from_*")
        if unknown_keys := options.keys() - IterationOptions.__optional_keys__:
            raise TypeError(f"unknown keyword {min(unknown_keys)!r}")
        self.machine_epsilon = float(np.finfo(matrix.dtype).eps)
        self.callback = options.get("callback")
        self.max_iterations = options.get("max_iterations", 300)
        self.precision = options.get("precision", "auto")
        self.statistics = Statistics()
        self._running_total = options.get("statistics")
        self.iterations = 0
        self.residual = 0.0
        self.restart(validate_eps(eps))

    def restart(self, eps: float) -> None:
        """Start a pass with the filter threshold `eps`, and reset the count for `max_iterations`."""
        self.eps = eps
        self.error_floor = max(eps, 4 * self.machine_epsilon)
        self.tolerance = max(TRUNCATION_FRACTION * self.error_floor, 4 * float(np.finfo(float).eps))
        self._first_iteration = self.iterations

    @property
    def is_exhausted(self) -> bool:
        return self.iterations - self._first_iteration > self.max_iterations

    def multiply(
        self, a: BlockMatrix, b: BlockMatrix, eps_scale: float = 1.0, **keywords: Any
    ) -> BlockMatrix:
        """Return A B, filtered at `eps_scale` times eps."""
        statistics = Statistics()
        product = multiply(
            a, b, eps_scale * self.eps, precision=self.precision, statistics=statistics, **keywords
        )
        self._add_statistics(statistics)
        return product

    def _add_statistics(self, statistics: Statistics) -> None:
        for total in filter(None, (self.statistics, self._running_total)):
            total.add(statistics)

    def _get_storage_tolerance(self, eps_scale: float) -> float:
        return ROUNDING_FRACTION * eps_scale * self.eps * (self.precision == "auto")

    def add(
        self, a: BlockMatrix, b: BlockMatrix, alpha: float, beta: float, eps_scale: float = 1.0
    ) -> BlockMatrix:
        """Return alpha A + beta B, with the storage tolerance of a product."""
        return arithmetic.add_with_rounding(a, b, alpha, beta, self._get_storage_tolerance(eps_scale))

    def take_hermitian_part(self, a: BlockMatrix, eps_scale: float = 1.0) -> BlockMatrix:
        """Return the Hermitian part of A, with the storage tolerance of a product."""
        symmetry = Symmetry.parse("hermitian", a.dtype)
        return arithmetic.take_symmetric_part(a, symmetry, self._get_storage_tolerance(eps_scale))

    def multiply_commuting(
        self, a: BlockMatrix, b: BlockMatrix, eps_scale: float = 1.0, **keywords: Any
    ) -> BlockMatrix:
        """Return A B for commuting `a` and `b`. It is stored as Hermitian if both are."""
        symmetric = "hermitian" if a.hermitian and b.hermitian else False
        return self.multiply(a, b, eps_scale, symmetric=symmetric, **keywords)

    def compute_congruence(
        self,
        outer: BlockMatrix,
        inner: BlockMatrix,
        eps_scale: float = 1.0,
        pattern: BlockMatrix | None = None,
    ) -> BlockMatrix:
        """Return Z A Z for Hermitian Z = `outer` and A = `inner`, restricted to `pattern` if given."""
        statistics = Statistics()
        product = multiply_congruence(outer, inner, eps_scale * self.eps, pattern, self.precision, statistics)
        self._add_statistics(statistics)
        return product

    def report_iteration(self, stage: str, residual: float, iterate: BlockMatrix | None = None) -> None:
        """Count an iteration and call the callback. Raise on divergence or after `max_iterations`."""
        self.iterations += 1
        self.residual = residual = float(residual)
        occupancy = 1.0 if iterate is None else iterate.occupancy  # collective, even without a callback
        if self.callback:
            counts = self.statistics.multiplications, self.statistics.flops
            self.callback(Progress(stage, self.iterations, residual, *counts, occupancy))
        if not np.isfinite(residual):
            raise ConvergenceError(f"{stage} diverged: lower eps, which is {self.eps:g}")
        if self.is_exhausted:
            raise ConvergenceError(
                f"{stage} did not converge in {self.max_iterations} iterations (residual {residual:.1e}): "
                "raise max_iterations"
            )


def validate_entries(a: BlockMatrix, name: str = "the matrix") -> float:
    """Return the Frobenius norm of `a`, or raise `ValueError` if it is not finite."""
    norm = a.norm()
    if not np.isfinite(norm):
        raise ValueError(f"{name} contains a NaN or an infinity")
    return norm


def validate_operand(a: BlockMatrix, name: str = "the matrix") -> BlockMatrix:
    """Check that `a` is square and finite. Return it, as Hermitian if it is so within rounding error."""
    if not isinstance(a, BlockMatrix):
        raise TypeError(f"{name} must be a BlockMatrix, not {type(a).__name__}")
    if a.shape[0] != a.shape[1] or not a.shape[0]:
        raise ValueError(f"{name} must be square and not empty, but has the shape {a.shape}")
    if a.blockings[0] != a.blockings[1]:
        raise ValueError(f"{name} needs the same block sizes for rows and columns: use `reblock`")
    norm = validate_entries(a, name)
    if a.hermitian:
        return a
    hermitian_part = a.symmetrised()
    is_close = (a - hermitian_part).norm() <= 100 * np.finfo(a.dtype).eps * norm
    return hermitian_part if is_close and not _find_asymmetry(a) else a


def validate_hermiticity(a: BlockMatrix, name: str = "the matrix") -> BlockMatrix:
    a = validate_operand(a, name)
    if a.hermitian:
        return a
    hermitian_part = a.symmetrised()
    error = (a - hermitian_part).norm() / a.norm()
    is_close = error <= np.finfo(a.dtype).eps ** (2 / 3)
    if description := _find_asymmetry(a) if is_close else f"its relative asymmetry is {error:.1e}":
        raise ValueError(
            f"{name} must be symmetric or Hermitian, but {description}. "
            "If this is numerical error, call `symmetrised` first"
        )
    return hermitian_part


def _find_asymmetry(a: BlockMatrix) -> str:
    entries, transposed = (
        x.local.decode() for x in arithmetic.align_operands(a.to_general(), a.H.to_general())
    )
    return find_asymmetry(entries, transposed, entries, a.ranks)
