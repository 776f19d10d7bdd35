"""A matrix iterate, with the composition of polynomials that produced it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import ConvergenceError
from ..matrix import BlockMatrix
from ..operations.convert import share_panels
from .iteration import IterationContext

MIN_GAP = 10  # in units of the error floor; a narrower gap may be an artefact of the filter


class PolynomialIterate:
    """X = f(A), where f is known, so that bounds on X map back to the spectrum of A.

    Only this object holds X, so that each iterate is freed as soon as the next one exists.
    """

    def __init__(self, context: IterationContext, matrix: BlockMatrix, low: float, high: float) -> None:
        self.context = context
        self.matrix = share_panels(matrix)
        self.low, self.high = low, high  # of A's spectrum
        self._steps: list[Callable[[Any], Any]] = []

    def __call__(self, x: Any) -> Any:
        for step in self._steps:
            x = step(x)
        return x

    @property
    def min_gap(self) -> float:
        return MIN_GAP * self.context.error_floor * (self.high - self.low) / 2

    def record_step(self, matrix: BlockMatrix, step: Callable[[Any], Any]) -> None:
        self.matrix = matrix
        self._steps.append(step)

    def apply_affine(self, origin: float, factor: float) -> None:
        """X = factor (X - origin)."""
        product = self.matrix * factor
        self.record_step(product, lambda x: factor * (x - origin))
        if origin:
            self.matrix = product.shift(-factor * origin)

    def apply_quadratic(self, linear: float, square: float) -> None:
        """X = linear X + square X^2."""
        vertex = -linear / (2 * square)
        self.matrix = self.matrix.shift(-vertex)
        self.matrix = self.context.multiply_commuting(self.matrix, self.matrix, alpha=square)
        self.record_step(self.matrix.shift(-square * vertex**2), lambda x: x * (linear + square * x))

    def find_crossing(self, value: float, low: float, high: float) -> float:
        """Return the argument at which f equals `value`. f must be monotonic from `low` to `high`."""
        is_increasing = self(low) < self(high)
        for _ in range(9):
            grid = np.linspace(low, high, 65)
            has_crossed = (self(grid[1:-1]) > value) == is_increasing
            index = int(np.append(has_crossed, True).argmax())
            low, high = grid[index], grid[index + 1]
        return float(low + high) / 2

    def find_empty_range(self, zero: float, min_magnitude: float) -> tuple[float, float]:
        """Return the interval around `zero` without eigenvalues of A, given |X| >= `min_magnitude`."""
        distances = (self.high - self.low) * np.geomspace(1e-17, 1, 2000)
        edges = []
        for side in (-1, 1):
            grid = np.clip(zero + side * distances, min(self.low, zero), max(self.high, zero))
            is_outside = np.append(abs(self(grid[1:])) >= min_magnitude, True)
            edges.append(float(grid[is_outside.argmax()]))
        return edges[0], edges[1]

    def make_no_gap_error(self, energy: float) -> ConvergenceError:
        return ConvergenceError(
            f"the spectrum has no gap near {energy:.6g} that is wider than {self.min_gap:.1e}, "
            f"the smallest that eps={self.context.eps:g} can resolve"
        )
