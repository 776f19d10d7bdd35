"""The low-order polynomials that map a spectrum towards 1 fastest.

The linear one for the square root is the scaled Newton-Schulz step of Chen and Chow (2014).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from ..matrix import BlockMatrix
from .iteration import IterationContext
from .spectrum import Interval, estimate_bounds

# A step fitted to a wider spectrum saves a few products, but it oscillates strongly, so its matrix has
# far more fill-in than the result: in water, twice the blocks and four times the flops.
MAX_RANGE_RATIO = 3.3
MAX_FINAL_DEGREE = 4


def measure_range(context: IterationContext, m: BlockMatrix, low: float, high: float) -> Interval:
    """Estimate the spectral range of `m`, predicted to be [low, high], accurately enough for a last step."""
    return estimate_bounds(m, 0.05 * (high - low) + 30 * context.eps, 16)


def pad_upper_bound(context: IterationContext, low: float, high: float) -> float:
    """Return `high` plus a margin. Eigenvalues beyond a step's range would diverge or change sign."""
    return high * (1 + min(0.01, 0.02 * (high - low)) + 10 * context.error_floor)


@dataclass(frozen=True)
class RootPolynomial:
    """T(x) = sum of coefficients[k] (x - centre)^k, near x^(-1/p) within `radius` of the centre."""

    p: int
    centre: float
    radius: float
    coefficients: np.ndarray

    @classmethod
    def fit_minimax(cls, p: int, low: float, high: float, degree: int) -> RootPolynomial:
        """Fit the polynomial of minimal relative error on [low, high], by the Remez exchange algorithm."""
        low = max(low, high / MAX_RANGE_RATIO)
        centre = float(np.float32((low + high) / 2))  # so that shifting by it rounds no matrix
        width = max((high - centre) / centre, (centre - low) / centre, 1e-12)
        nodes = -np.cos(np.pi * np.arange(degree + 2) / (degree + 1))
        for _ in range(1 if width < 0.2 else 6):
            vandermonde = polynomial.polyvander(nodes, degree) * (1 + width * nodes[:, None]) ** (1 / p)
            system = np.column_stack([vandermonde, (-1.0) ** np.arange(degree + 2)])
            solution = np.linalg.solve(system, np.ones(degree + 2))[:-1]
            coefficients = solution / (centre * width) ** np.arange(degree + 1) * centre ** (-1 / p)
            fit = cls(p, centre, centre * width, coefficients)
            if width >= 0.2:
                nodes[1:-1] = (fit._find_extrema() - centre) / fit.radius
        return fit

    @classmethod
    def from_taylor_series(cls, p: int, radius: float, degree: int) -> RootPolynomial:
        """Return the Taylor polynomial about 1, which gives the classical unscaled iterations."""
        ratios = (-1 / p - np.arange(degree)) / np.arange(1, degree + 1)
        return cls(p, 1.0, radius, np.cumprod([1.0, *ratios]))

    @classmethod
    def fit_final_step(
        cls, p: int, low: float, high: float, tolerance: float, max_degree: int
    ) -> RootPolynomial | None:
        """Return the lowest-degree fit whose relative error is within `tolerance`, or None."""
        width = (high - low) / (high + low)
        for degree in range(1, max_degree + 1):
            next_term = abs(cls.from_taylor_series(p, 0.0, degree + 1).coefficients[-1])
            # Chebyshev's economisation of the next term, and an allowance for those after it.
            if width < 0.5 and 2 * next_term * (width / 2) ** (degree + 1) <= tolerance * (1 - width) ** 2:
                return cls.fit_minimax(p, low, high, degree)
        return None

    @classmethod
    def fit_intermediate_step(
        cls, p: int, low: float, high: float, tolerance: float, degree: int
    ) -> RootPolynomial:
        """Return the minimax fit of `degree`, or the linear fit if one more step then converges.

        The linear fit saves a product and improves accuracy: the filter would remove an error of the order of
        eps before the last step could correct it, and such errors accumulate in traces.
        """
        linear_step = cls.fit_minimax(p, low, high, 1)
        final_step = cls.fit_final_step(p, *linear_step.map_range(low, high), tolerance, MAX_FINAL_DEGREE)
        return linear_step if final_step else cls.fit_minimax(p, low, high, degree)

    def __call__(self, x: Any) -> Any:
        return polynomial.polyval(x - self.centre, self.coefficients)

    def _find_extrema(self) -> np.ndarray:
        """Return the extrema of x T(x)^p, the roots of T + p x T'."""
        orders = np.arange(len(self.coefficients))
        terms = (1 + self.p * orders) * self.coefficients
        terms[:-1] += self.p * self.centre * orders[1:] * self.coefficients[1:]
        return np.sort(polynomial.polyroots(terms).real) + self.centre

    def map_range(self, low: float, high: float) -> tuple[float, float]:
        """Return the range of x T(x)^p on [low, high]."""
        x = np.clip([low, high, *self._find_extrema()], low, high)
        values = x * self(x) ** self.p
        return float(values.min()), float(values.max())

    def evaluate_matrix(
        self, context: IterationContext, m: list[BlockMatrix], is_last: bool, eps_scale: float = 1.0
    ) -> BlockMatrix:
        """Return T(M) / coefficients[0]. M is popped from the list `m`, so that it can be freed early.

        With `is_last`, only exact identities are added, so that rounding to the storage type is unbiased.
        """
        terms = (self.coefficients / self.coefficients[0]).tolist()
        if len(terms) == 3 and not is_last:
            vertex = -terms[1] / (2 * terms[2])
            offset = m.pop().shift(-self.centre - vertex)
            factor = context.multiply_commuting(offset, offset, eps_scale, alpha=terms[2])
            del offset
            return factor.shift(1 - terms[2] * vertex**2)
        offset = m.pop().shift(-self.centre)
        if len(terms) == 5:
            # 1 + t (x - x^2 / root) (1 + u x + v x^2) takes two products, where Horner's rule takes three.
            roots = polynomial.polyroots(terms[1:])
            root = float(roots[abs(roots.imag).argmin()].real)
            u, v = terms[2] / terms[1] + 1 / root, -root * terms[4] / terms[1]
            quadratic = context.multiply_commuting(offset, offset, eps_scale, alpha=-1 / root, c=offset)
            factor = context.add(offset, quadratic, u + v * root, -v * root, eps_scale)
            del offset
            factor = factor.shift(1.0)
            factor = context.multiply_commuting(quadratic, factor, eps_scale, alpha=terms[1])
            del quadratic
            return factor.shift(1.0)
        factor = (offset * (terms[-1] / terms[-2])).shift(1.0)
        for order in range(len(terms) - 2, 0, -1):
            factor = context.multiply_commuting(
                offset, factor, eps_scale, alpha=terms[order] / terms[order - 1]
            )
            factor = factor.shift(1.0)
        return factor
