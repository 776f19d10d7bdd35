"""The Fermi function of a Hermitian matrix, at a cost that grows as the logarithm of 1 / temperature.

SP2 steps stretch the spectrum around mu monotonically, until the Fermi function is smooth in the
transformed variable. A short Chebyshev series in that variable then gives the occupations, and its moments
give the count and the entropy at any mu nearby, so that mu is found without further products.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..errors import ConvergenceError
from ..matrix import BlockMatrix
from .expansion import PolynomialIterate
from .iteration import IterationContext
from .newton_schulz import run_newton_schulz
from .series import (
    MAX_STORED_POLYNOMIALS,
    ChebyshevBasis,
    compute_coefficients,
    compute_quadrature_weights,
    get_chebyshev_nodes,
)
from .spectrum import Interval, estimate_bounds

# SP2 stops when occupations fall from 3/4 to 1/4 within this fraction of kT log(1 / tolerance).
TRANSITION_WIDTH = 0.7
MAX_SERIES_LENGTH = 500
LIVE_ITERATES = MAX_STORED_POLYNOMIALS + 5  # with the operand, and the terms of Clenshaw's recurrence


@dataclass(frozen=True)
class OccupationResult:
    """Occupations as a matrix. `gap` is known only if none of them is fractional."""

    matrix: BlockMatrix
    mu: float
    count: float
    entropy: float = 0.0
    gap: Interval | None = None
    spectrum: tuple[np.ndarray, np.ndarray] | None = None


def compute_fermi_operator(
    context: IterationContext, a: BlockMatrix, temperature: float, count: float | None, mu: float | None
) -> OccupationResult:
    """Return the occupations that add up to `count`, or those at `mu`."""
    low, high = estimate_bounds(a, 0.02 * a.norm() / a.shape[0] ** 0.5, 60)
    margin = temperature + 1e3 * context.machine_epsilon * max(abs(low), abs(high))
    width = TRANSITION_WIDTH
    while True:
        result = _Sp2Preconditioner(
            PolynomialIterate(context, a, low - margin, high + margin), temperature
        ).compute_operator(count, mu, width)
        if isinstance(result, OccupationResult):
            return result
        # Rarely, mu is far from the centre of the stretched range. Recentre, with fewer SP2 steps.
        mu, width = result, 1.5 * width
        context.report_iteration("magnify", 1.0)


class _Sp2Preconditioner:
    """X decreases from 1 at the lowest eigenvalue to 0 at the highest."""

    def __init__(self, x: PolynomialIterate, temperature: float) -> None:
        self.x, self.context, self.temperature = x, x.context, temperature
        self.size = x.matrix.shape[0]
        self.tolerance = min(x.context.tolerance, 1e-4)
        self._branches: list[bool] = []
        x.apply_affine(x.high, -1 / (x.high - x.low))

    def compute_energies(self, nodes: np.ndarray) -> np.ndarray:
        """Return the energies at which 2 X - 1 equals `nodes`."""
        particle, hole = (1 + nodes) / 2, (1 - nodes) / 2
        for is_square in reversed(self._branches):
            root = np.sqrt(particle if is_square else hole)
            particle, hole = (root, hole / (1 + root)) if is_square else (particle / (1 + root), root)
        return self.x.low + (self.x.high - self.x.low) * hole

    def compute_occupations(self, energies: np.ndarray, mu: float) -> np.ndarray:
        return np.exp(-np.logaddexp(0, (energies - mu) / self.temperature))

    def compute_entropies(self, energies: np.ndarray, mu: float) -> np.ndarray:
        distance = abs(energies - mu) / self.temperature
        return np.logaddexp(0, -distance) + distance * np.exp(-np.logaddexp(0, distance))

    def compute_operator(
        self, count: float | None, mu: float | None, width: float
    ) -> OccupationResult | float:
        """Return the result, or a better mu for a retry. With a `count`, `mu` is only an initial guess."""
        x, target = self.x, None if count is None else self._choose_target_trace(count)
        while True:
            lower, centre, upper = self.compute_energies(np.array([0.5, 0.0, -0.5])).tolist()
            if upper - lower < width * self.temperature * -np.log(self.tolerance):
                return self._sum_series(count, centre if mu is None else mu)
            trace = x.matrix.trace()
            idempotency_error = abs(trace - x.matrix.norm() ** 2)
            self.context.report_iteration("magnify", idempotency_error, x.matrix)
            if projector := self._find_projector(trace, idempotency_error, target, mu):
                return projector
            if upper - lower < x.min_gap:
                raise ConvergenceError(
                    f"the temperature {self.temperature:g} is too low for eps={self.context.eps:g} to "
                    f"resolve the eigenvalues near {centre:.6g}: lower eps, or raise the temperature"
                )
            if mu is not None or target is None:
                self._branches.append(mu is not None and mu < centre)
            elif abs(trace - target) > self._count_error or not self._branches:
                self._branches.append(trace > target)
            else:
                self._branches.append(not self._branches[-1])
            x.apply_quadratic(*((0.0, 1.0) if self._branches[-1] else (2.0, -1.0)))

    def _choose_target_trace(self, count: float) -> float:
        """Return the target trace. A state with a small occupation must stay in the stretched range."""
        if abs(count - round(count)) < self._count_error / 10:
            return round(count)
        return int(count) + float(np.clip(count % 1, 0.3, 0.7))

    @property
    def _count_error(self) -> float:
        return self.context.error_floor * self.size**0.5 + self.tolerance * self.size

    def _find_projector(
        self, trace: float, idempotency_error: float, count: float | None, mu: float | None
    ) -> OccupationResult | None:
        """The projector, if the gap is so wide that this temperature leaves all occupations integer."""
        error_bound = idempotency_error + self._count_error  # no eigenvalue has a larger x (1 - x)
        if error_bound > 0.1 or (count is not None and count != round(trace)):
            return None
        min_magnitude = (1 - 4 * error_bound) ** 0.5
        lower, upper = self.compute_energies(np.array([min_magnitude, -min_magnitude])).tolist()
        mu = (lower + upper) / 2 if mu is None else mu
        lower_gap = mu - lower if round(trace) > 0 else np.inf
        upper_gap = upper - mu if round(trace) < self.size else np.inf
        if min(lower_gap, upper_gap) < self.temperature * -np.log(self.tolerance / 10):
            return None
        self.x.apply_affine(0.5, 2.0)
        if not run_newton_schulz(self.x, min_magnitude):
            raise self.x.make_no_gap_error(mu)
        gap = min(lower, mu), max(upper, mu)
        return OccupationResult((self.x.matrix * 0.5).shift(0.5), mu, round(trace), gap=gap)

    def _fit_series(self, mu: float) -> tuple[np.ndarray, int] | None:
        """Return the coefficients of the occupation, and the moments that it and the entropy need."""
        # The offsets make the tolerance absolute, also if all states are nearly empty.
        signs = compute_coefficients(
            lambda nodes: 1 - 2 * self.compute_occupations(self.compute_energies(nodes), mu), self.tolerance
        )
        entropy = compute_coefficients(
            lambda nodes: 1 + self.compute_entropies(self.compute_energies(nodes), mu), 10 * self.tolerance
        )
        if signs is None or entropy is None or len(signs) > MAX_SERIES_LENGTH:
            return None
        signs[0] -= 1
        return signs / -2, max(len(signs), len(entropy))

    def _sum_series(self, count: float | None, mu: float) -> OccupationResult | float:
        if not (series := self._fit_series(mu)):
            return mu
        self.x.apply_affine(0.5, 2.0)
        powers = ChebyshevBasis(self.context, self.x.matrix, 2 * series[1])
        moment_count = 0
        while series[1] > moment_count:
            moment_count = (
                int(1.1 * min(series[1], 2 * moment_count or series[1])) + 2
            )  # mu will still change
            energies, weights = (
                self.compute_energies(get_chebyshev_nodes(moment_count)),
                compute_quadrature_weights(powers.compute_moments(moment_count)),
            )
            if count is not None:
                mu = self._find_mu(energies, weights, count, mu)
                if not (series := self._fit_series(mu)):
                    return mu
        entropy = max(float(weights @ self.compute_entropies(energies, mu)), 0.0)
        count = float(weights @ self.compute_occupations(energies, mu)) if count is None else count
        return OccupationResult(powers.sum_terms(series[0]), mu, count, entropy, spectrum=(energies, weights))

    def _find_mu(self, energies: np.ndarray, weights: np.ndarray, count: float, start: float) -> float:
        """Return the mu nearest to `start` that gives `count`. The quadrature is accurate only nearby."""
        from scipy.optimize import brentq

        def compute_excess(mu: float) -> float:
            return float(weights @ self.compute_occupations(energies, mu)) - count

        direction = -np.sign(compute_excess(start))
        mu_a, step = start, self.temperature
        for _ in range(100):
            mu_b = mu_a + direction * step
            if direction * compute_excess(mu_b) >= 0:
                return (
                    brentq(compute_excess, mu_a, mu_b, xtol=1e-14 * self.temperature) if direction else mu_a
                )
            if max(abs(compute_excess(mu_a)), abs(compute_excess(mu_b))) < self._count_error:
                return float(mu_a)
            mu_a, step = mu_b, 1.1 * step
        raise ConvergenceError(f"no mu gives the count {count:g}: lower eps, which is {self.context.eps:g}")
