"""Chebyshev moments of a spectrum, and the density of states that they give (Weisse et al. 2006)."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any, Unpack

import numpy as np

from ..matrix import BlockMatrix
from ..multiply.dense_operand import make_panel_matrix
from .iteration import DEFAULT_EPS, IterationContext, IterationOptions, validate_hermiticity
from .orthogonal import OrthogonalBasis
from .series import (
    ChebyshevBasis,
    compute_quadrature_weights,
    get_chebyshev_nodes,
    iterate_recurrence,
    map_from_unit_range,
    map_to_unit_range,
    validate_bounds,
)
from .spectrum import Interval


@dataclass(frozen=True)
class Moments:
    """`values[k]` is the sum of T_k over the eigenvalues, with the range from `low` to `high` as [-1, 1]."""

    values: np.ndarray
    low: float
    high: float

    def trace(self, function: Callable[[np.ndarray], Any]) -> Any:
        """Sum `function` over the eigenvalues. It must be smooth on the scale of `resolution`."""
        energies = map_from_unit_range(get_chebyshev_nodes(len(self.values)), (self.low, self.high))
        return function(energies) @ compute_quadrature_weights(self.values)

    @property
    def resolution(self) -> float:
        """The width of one eigenvalue's peak in `density_of_states`, in the middle of the range."""
        return np.pi * (self.high - self.low) / 2 / len(self.values)

    def density_of_states(self, energies: Any) -> np.ndarray:
        """Return the states per unit energy at `energies`. The Jackson kernel keeps them non-negative."""
        count = len(self.values)
        orders, angle = np.arange(count), np.pi / (count + 1)
        damping = (count + 1 - orders) * np.cos(angle * orders) + np.sin(angle * orders) / np.tan(angle)
        terms = self.values * damping / (count + 1) * np.where(orders, 2, 1)
        x = (2 * np.asarray(energies, float) - self.high - self.low) / (self.high - self.low)
        is_in_range = abs(x) < 1
        x = np.where(is_in_range, x, 0.0)
        weight = np.pi * (self.high - self.low) / 2 * np.sqrt(1 - x * x)
        return is_in_range * np.polynomial.chebyshev.chebval(x, terms) / weight


def chebyshev_moments(
    a: BlockMatrix,
    count: int,
    eps: float = DEFAULT_EPS,
    *,
    overlap: BlockMatrix | None = None,
    bounds: Interval | None = None,
    vectors: int | None = None,
    seed: int = 0,
    **options: Unpack[IterationOptions],
) -> Moments:
    """Compute `count` moments of the eigenvalues of a Hermitian A, or of A C = S C E with an `overlap` S.

    High-degree polynomials fill in. With `vectors`, the traces are estimated from that many random vectors,
    at linear cost; each moment then has a standard error under sqrt(2 size / vectors).
    """
    for name, number in (("count", count), ("vectors", 1 if vectors is None else vectors)):
        if not isinstance(number, int | np.integer) or number < 1:
            raise ValueError(f"{name} must be a positive integer, not {number}")
    context = IterationContext(a, eps, **options)
    context.max_iterations = options.get("max_iterations", count)
    a = OrthogonalBasis(overlap, eps, options).transform_operator(context, validate_hermiticity(a))
    low, high = validate_bounds(a, bounds)
    if bounds is None:  # margin for the broadening of the extreme eigenvalues
        low, high = low - 0.01 * (high - low), high + 0.01 * (high - low)
    x = map_to_unit_range(a, (low, high))
    if vectors is None:
        return Moments(ChebyshevBasis(context, x, count).compute_moments(count), low, high)
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (x.shape[0], vectors))
    return Moments(_sample_moments(context, x, signs, count, BlockMatrix.dot) / vectors, low, high)


def compute_projected_moments(
    a: BlockMatrix, count: int, bounds: Interval, labels: np.ndarray, vectors: int
) -> list[Moments]:
    """Estimate the moments of a Hermitian A, traced over the rows with each of the `labels` 0, 1, ...

    Each label has its own random `vectors`, so that its density of states is non-negative.
    """
    context, masks = IterationContext(a, 0.0, max_iterations=count), np.eye(labels.max() + 1)[labels]
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(labels), 1, vectors)) * masks[:, :, None]

    def dot_columns(left: BlockMatrix, right: BlockMatrix) -> np.ndarray:
        return np.ones(len(labels)) @ left.conj().hadamard(right)

    x = map_to_unit_range(a, bounds)
    columns = _sample_moments(context, x, signs.reshape(len(labels), -1), count, dot_columns)
    return [Moments(values, *bounds) for values in columns.reshape(count, -1, vectors).mean(axis=2).T]


def _sample_moments(
    context: IterationContext,
    x: BlockMatrix,
    vectors: np.ndarray,
    count: int,
    dot: Callable[[BlockMatrix, BlockMatrix], Any],
) -> np.ndarray:
    """Return `count` moments of the columns of `vectors`, two per product: T(j+k) = 2 T(j) T(k) - T(j-k)."""
    panel = make_panel_matrix(x, vectors.astype(x.dtype))
    x, dots = x.to_general(), [dot(panel, panel).real]
    for next_panel in islice(iterate_recurrence(context, x, panel, context.multiply(x, panel)), count // 2):
        dots += [dot(next_panel, panel).real, dot(next_panel, next_panel).real]
        panel = next_panel
    return (2 * np.array(dots) - np.array(dots)[np.arange(len(dots)) % 2])[:count]
