"""Interior eigenpairs of a Hermitian matrix, by subspace iteration with its sparse inverse.

The eigenvalues next to a shift are the extreme ones of G = (A - shift)^-1, which is sparse if the shift lies
in a gap. A Chebyshev polynomial of G amplifies them. Its recurrence acts on residuals, as in the Chebyshev
filtering of Kodali et al., so that the filter error of G does not limit the accuracy.
"""

from dataclasses import dataclass
from typing import Unpack

import numpy as np

from ..backend import DeviceArray
from ..matrix import BlockMatrix
from ..multiply.dense_operand import PANEL_BLOCK, Operator
from .iteration import DEFAULT_EPS, IterationContext, IterationOptions, validate_hermiticity
from .orthogonal import OrthogonalBasis
from .residuals import estimate_two_norm
from .roots import compute_inverse_root
from .sign import sign as compute_sign
from .spectrum import SEED, Interval, spectral_bounds

STAGE = "Subspace iteration"
MAX_ITERATIONS = 60  # the default, for both sides together
MAX_DEGREE = 80
# Of a polynomial: at the last requested eigenvalue, and at the first unconverged one.
MIN_AMPLIFICATION, MAX_AMPLIFICATION = 30.0, 1e6


@dataclass(frozen=True)
class Eigenpairs:
    """Ascending `values`, and their `vectors` as the columns of an array on the device, on all ranks."""

    values: np.ndarray
    vectors: DeviceArray


def interior_eigenpairs(
    a: BlockMatrix,
    shift: float,
    counts: tuple[int, int] = (1, 1),
    eps: float = DEFAULT_EPS,
    *,
    overlap: BlockMatrix | None = None,
    tolerance: float = 1e-6,
    **options: Unpack[IterationOptions],
) -> Eigenpairs:
    """Compute the `counts` eigenpairs next below and next above `shift`, of A or of A C = S C E.

    In an orthonormal basis, which is computed with the filter `eps`, each residual norm is at most
    `tolerance`. The cost is linear if `shift` lies well inside a gap.
    """
    if len(counts) != 2 or not all(isinstance(x, int | np.integer) and x >= 0 for x in counts):
        raise ValueError(f"counts must be two non-negative integers, not {counts}")
    if not (np.isfinite(shift) and tolerance > 0):
        raise ValueError(f"shift must be finite and tolerance positive, not {shift} and {tolerance}")
    context, a = IterationContext(a, eps, **options), validate_hermiticity(a)
    if not 0 < sum(counts) <= a.shape[0]:
        raise ValueError(f"counts={counts} must add up to between 1 and the size {a.shape[0]}")
    context.max_iterations = options.get("max_iterations", MAX_ITERATIONS)
    basis = OrthogonalBasis(overlap, eps, options)
    shifted = basis.transform_operator(context, a).shift(-shift)
    del a, overlap
    resolvent = _compute_resolvent(shifted, max(eps, min(10 * eps, tolerance)), options)
    iteration = _SubspaceIteration(context, shifted, resolvent, tolerance)
    del shifted, resolvent
    sides = [
        iteration.find_vectors(sign, count) for sign, count in zip((-1, 1), counts, strict=True) if count
    ]
    values, vectors = iteration.compute_ritz_pairs(sides)
    return Eigenpairs(values + shift, basis.back_transform_vectors(vectors))


def _compute_resolvent(a: BlockMatrix, eps: float, options: IterationOptions) -> BlockMatrix:
    """Return sign(A) |A|^-1. The iterates of `inverse` would fill in for an indefinite matrix."""
    context, signs = IterationContext(a, eps, **options), compute_sign(a, eps, **options)
    magnitudes = context.multiply_commuting(signs, a, min(1.0, a.norm("max")))
    magnitudes = compute_inverse_root(context, magnitudes, 1, name="|A - shift|")[0]
    return context.multiply_commuting(signs, magnitudes, estimate_two_norm(magnitudes))


class _SubspaceIteration:
    """A is the shifted matrix and G its approximate inverse. Panels are replicated on all ranks."""

    def __init__(
        self, context: IterationContext, shifted: BlockMatrix, resolvent: BlockMatrix, tolerance: float
    ) -> None:
        self._context, self._tolerance, self._bounds = context, tolerance, spectral_bounds(resolvent)
        self._device, self._ranks, self._size = shifted.device, shifted.ranks, shifted.shape[0]
        self._dtype = np.result_type(shifted.dtype, np.float64)
        self._apply_matrix, self._apply_resolvent = Operator(shifted), Operator(resolvent)

    def _solve_pencil(
        self, vectors: DeviceArray, products: DeviceArray, metric: DeviceArray
    ) -> tuple[np.ndarray, DeviceArray]:
        """Return rank 0's eigenpairs of the pencil (`vectors`^H `products`, `metric`^H `metric`)."""
        from scipy.linalg import eigh

        pencil = [self._device.to_host(x) for x in (vectors.conj().T @ products, metric.conj().T @ metric)]
        values, rotation = self._ranks.allgather(eigh(*pencil))[0]
        return values, self._device.asarray(rotation)

    def compute_ritz_pairs(self, panels: list[DeviceArray]) -> tuple[np.ndarray, DeviceArray]:
        """Return the eigenvalues of A, and orthonormal eigenvectors, in the span of `panels`."""
        vectors = self._device.xp.concatenate(panels, axis=1)
        values, rotation = self._solve_pencil(vectors, self._apply_matrix(vectors), vectors)
        return values, vectors @ rotation

    def find_vectors(self, sign: int, count: int) -> DeviceArray:
        """Return the eigenvectors of the `count` largest eigenvalues of `sign` G."""
        device, xp = self._device, self._device.xp
        width = min(self._size, PANEL_BLOCK * -(-2 * count // PANEL_BLOCK))
        vectors = device.asarray(np.random.default_rng(SEED).normal(size=(self._size, width)), self._dtype)
        low, high = sorted(sign * x for x in self._bounds)
        while True:
            vectors = device.asarray(xp.linalg.qr(vectors)[0])
            products = sign * self._apply_matrix(vectors)
            # Unlike the Ritz values of A, these harmonic ones cannot fall into the gap.
            values, rotation = self._solve_pencil(vectors, -products, products)
            rotation /= xp.linalg.norm(rotation, axis=0)
            values, vectors, products = -values, vectors @ rotation, products @ rotation
            quotients = (vectors.conj() * products).sum(axis=0).real
            residuals = device.to_host(xp.linalg.norm(products - vectors * quotients, axis=0))[:count]
            residuals = self._ranks.allgather(residuals)[0]
            if residuals.max() <= self._tolerance:
                break
            self._context.report_iteration(STAGE, residuals.max())
            locked_count = int((residuals > self._tolerance).argmax())
            maximum = values[locked_count] if locked_count else high
            degree, interval = _choose_polynomial(low, values[-1], values[count - 1], maximum)
            locked, active = vectors[:, :locked_count], slice(locked_count, None)
            pairs = device.asarray(values[active]), vectors[:, active], products[:, active]
            vectors[:, active] = self._apply_polynomial(sign, degree, interval, locked, *pairs)
        if (side_count := int((values > 0).sum())) < count:
            side = "above" if sign > 0 else "below"
            raise ValueError(f"{count} eigenvalues {side} shift were requested, but there are {side_count}")
        return vectors[:, :count]

    def _apply_polynomial(
        self,
        sign: int,
        degree: int,
        interval: Interval,
        locked: DeviceArray,
        values: DeviceArray,
        vectors: DeviceArray,
        products: DeviceArray,
    ) -> DeviceArray:
        """Return T(`sign` G) `vectors`, deflated by `locked`, for the Chebyshev polynomial on `interval`.

        T(G) x is T(value) x plus a correction that is linear in the residual G (x - value A x).
        """
        centre, radius = (interval[0] + interval[1]) / 2, (interval[1] - interval[0]) / 2

        def apply_deflated(panel: DeviceArray) -> DeviceArray:
            panel = self._apply_resolvent(panel) * (sign / radius)
            return panel - locked @ (locked.conj().T @ panel) if locked.size else panel

        residuals, arguments = apply_deflated(vectors - products * values), (values - centre) / radius
        previous, correction, previous_factors, factors = 0 * residuals, residuals, arguments**0, arguments
        for _ in range(degree - 1):
            step = apply_deflated(correction) - (centre / radius) * correction + factors * residuals
            previous, correction = correction, 2 * step - previous
            previous_factors, factors = factors, 2 * arguments * factors - previous_factors
        return vectors * factors + correction


def _choose_polynomial(low: float, last: float, requested: float, maximum: float) -> tuple[int, Interval]:
    """Return a degree and the interval to damp, which ends at the `last` Ritz value if that is far enough.

    A cluster with more eigenvalues than there are vectors would otherwise stall the iteration.
    """
    for degree in range(MAX_DEGREE, 0, -1):
        argument = np.cosh(np.arccosh(MIN_AMPLIFICATION) / degree)
        width = min(last - low, 2 * (requested - low) / (1 + argument))
        if degree * np.arccosh(max(2 * (maximum - low) / width - 1, 1)) < np.arccosh(MAX_AMPLIFICATION):
            break
    return degree, (float(low), float(low + width))
