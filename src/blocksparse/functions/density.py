"""Density matrices from a Hamiltonian and an overlap matrix."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Unpack

import numpy as np

from ..matrix import BlockMatrix
from ..operations import arithmetic
from . import fermi, newton_schulz
from .expansion import PolynomialIterate
from .fermi import OccupationResult, compute_fermi_operator
from .iteration import DEFAULT_EPS, IterationContext, IterationOptions, validate_hermiticity
from .orthogonal import OrthogonalBasis
from .projector import SignResult, compute_sign_at_count, compute_sign_at_mu
from .residuals import estimate_spectral_radius
from .spectrum import Interval, drop_small_blocks, estimate_gap, find_gap_edges, iterate_lanczos

METHODS = ("sign", "sp2", "trs4", "mcweeny", "fermi")
MAX_CACHE_FRACTION = 0.02  # of the free memory, for the matrix of `compute_gap_edges`
MAX_GAP_RATIO = 500  # of the spectral radius to the gap, beyond which `density_matrix` lowers eps


def count_live_iterates(method: str) -> int:
    """Return the peak number of iterate-sized matrices that `method` allocates, including S^-1/2."""
    return 1 + (fermi.LIVE_ITERATES if method == "fermi" else newton_schulz.LIVE_ITERATES)


@dataclass(frozen=True)
class DensityResult:
    """`density` is P, with tr PS = `count`, and `energy` is tr PH. No eigenvalue lies inside `gap`.

    `entropy` is in units of Boltzmann's constant, so the free energy is `energy` - kT `entropy`.
    `gap` is None if states are partly occupied. `energy_weighted`, if requested, is the sum of
    occupation x eigenvalue x c c^H over the states, which is P H P at zero temperature.
    With fractional occupations, `spectrum` has the nodes and weights of a quadrature over the eigenvalues,
    which gives the count at any mu within a few kT.
    """

    density: BlockMatrix
    mu: float
    energy: float
    count: float
    gap: Interval | None
    entropy: float
    iterations: int
    residual: float
    multiplications: int
    flops: int = field(repr=False)
    energy_weighted: BlockMatrix | None = None
    spectrum: tuple[np.ndarray, np.ndarray] | None = field(default=None, repr=False)


class DensitySolver:
    """Density matrices for a series of Hamiltonians with one overlap matrix, as in an SCF loop.

    It keeps the inverse square root of S, and the gap of the last call. `overlap` may be None for an
    orthonormal basis. With a `pattern`, only those blocks of P are computed, which is much cheaper.
    The method "fermi" takes a `temperature`, which is kT in the units of the Hamiltonian.
    """

    def __init__(
        self,
        overlap: BlockMatrix | None,
        eps: float = DEFAULT_EPS,
        method: str = "sign",
        pattern: BlockMatrix | None = None,
        temperature: float = 0.0,
        **options: Unpack[IterationOptions],
    ) -> None:
        if method not in METHODS:
            raise ValueError(f"method must be one of {METHODS}, not {method!r}")
        if not (0 < temperature < np.inf if method == "fermi" else temperature == 0):
            raise ValueError(
                f"method='fermi' needs a positive temperature and the others take none, "
                f"but method={method!r} was given temperature={temperature}"
            )
        self.temperature = temperature
        self.eps, self.method, self.pattern, self.options = eps, method, pattern, options
        self.basis = OrthogonalBasis(overlap, eps, options)
        self.gap: Interval | None = None
        self._is_gap_stable = self._keeps_hamiltonian = False
        self._coarse_hamiltonian: BlockMatrix | None = None

    def estimate_bytes(self) -> float:
        """Return this rank's peak matrix bytes in `solve`, assuming iterates with the fill-in of S^-1/2.

        H, P and their block-orthonormalised forms count as one `pattern` each.
        """
        root_bytes = 0 if self.basis.root is None else self.basis.root.nbytes
        operand_bytes = root_bytes if self.pattern is None else self.pattern.nbytes
        return count_live_iterates(self.method) * root_bytes + 3 * operand_bytes

    def solve(
        self,
        hamiltonian: BlockMatrix,
        n_occupied: float | None = None,
        eps: float | None = None,
        *,
        mu: float | None = None,
        gap: Interval | None = None,
        energy_weighted: bool = False,
        allow_fractional: bool = False,
        keep_hamiltonian: bool = False,
    ) -> DensityResult:
        """Return the density of the lowest `n_occupied` states, or of those below `mu`.

        `gap` estimates the highest occupied and the lowest empty eigenvalue. It affects only the run time.
        With `allow_fractional`, a gap above `n_occupied` that eps cannot resolve is no error: the occupations
        then fall smoothly from 1 to 0 within that resolution, and the result's `gap` is None.
        `keep_hamiltonian` stores the large blocks of the orthogonalised H, if they take little memory,
        for `compute_gap_edges`.
        """
        self._coarse_hamiltonian, self._keeps_hamiltonian = None, keep_hamiltonian
        context = IterationContext(hamiltonian, self.eps if eps is None else eps, **self.options)
        hamiltonian = validate_hermiticity(hamiltonian, "the Hamiltonian")
        size = hamiltonian.shape[0]
        _validate_occupation(size, n_occupied, mu, gap, self.method)
        if self.temperature and n_occupied not in (0, size):
            occupations = compute_fermi_operator(
                context, self.basis.transform_operator(context, hamiltonian), self.temperature, n_occupied, mu
            )
        else:
            occupations = self._compute_projector(context, hamiltonian, n_occupied, mu, gap, allow_fractional)
        density = self.basis.back_transform_density(context, occupations.matrix, self.pattern)
        weighted_density = (
            self._compute_energy_weighted_density(context, hamiltonian, occupations.matrix)
            if energy_weighted
            else None
        )
        return DensityResult(
            density,
            occupations.mu,
            float(density.dot(hamiltonian).real),
            occupations.count,
            occupations.gap,
            occupations.entropy,
            context.iterations,
            context.residual,
            context.statistics.multiplications,
            context.statistics.flops,
            weighted_density,
            occupations.spectrum,
        )

    def compute_projector(
        self, hamiltonian: BlockMatrix, count: int, allow_fractional: bool
    ) -> OccupationResult:
        """Return the first part of `solve`: the occupations in the solver's orthonormal basis."""
        context = IterationContext(hamiltonian, self.eps, **self.options)
        return self._compute_projector(context, hamiltonian, count, None, None, allow_fractional)

    def transform_operator(self, operator: BlockMatrix) -> BlockMatrix:
        """Return `operator` in the solver's orthonormal basis."""
        return self.basis.transform_operator(IterationContext(operator, self.eps, **self.options), operator)

    def back_transform_density(self, density: BlockMatrix, pattern: BlockMatrix | None) -> BlockMatrix:
        """Return `density` in the original basis. With a `pattern`, only those blocks are computed."""
        context = IterationContext(density, self.eps, **self.options)
        return self.basis.back_transform_density(context, density, pattern)

    def compute_gap_edges(self) -> Interval | None:
        """Return the eigenvalues next to the gap of the last `solve`, which needs `keep_hamiltonian`.

        An edge without an eigenvalue is infinite. None means that Lanczos iteration has not found them.
        """
        hamiltonian, self._coarse_hamiltonian = self._coarse_hamiltonian, None
        return None if hamiltonian is None or self.gap is None else find_gap_edges(hamiltonian, self.gap)

    def _compute_projector(
        self,
        context: IterationContext,
        hamiltonian: BlockMatrix,
        count: float | None,
        mu: float | None,
        hint: Interval | None,
        allow_fractional: bool,
    ) -> OccupationResult:
        state_count = None if count is None else round(count)
        sign_result = self._compute_sign(context, hamiltonian, state_count, mu, hint, allow_fractional)
        low, high = sign_result.gap
        self._is_gap_stable = self.gap is not None and low < sum(self.gap) / 2 < high
        self.gap = sign_result.gap if low < high else None
        projector = sign_result.sign * -0.5
        del sign_result
        projector = projector.shift(0.5)
        return OccupationResult(
            projector, (low + high) / 2 if mu is None else mu, round(projector.trace()), gap=self.gap
        )

    def _compute_energy_weighted_density(
        self, context: IterationContext, hamiltonian: BlockMatrix, occupations: BlockMatrix
    ) -> BlockMatrix:
        """Return `occupations` times `hamiltonian`, which is scaled up to entries of order 1 for eps."""
        scale = min(1.0, hamiltonian.norm("max")) or 1.0
        product = context.multiply_commuting(
            occupations, self.basis.transform_operator(context, hamiltonian / scale)
        )
        return self.basis.back_transform_density(context, product, self.pattern) * scale

    def _compute_sign(
        self,
        context: IterationContext,
        hamiltonian: BlockMatrix,
        count: int | None,
        mu: float | None,
        hint: Interval | None,
        allow_fractional: bool,
    ) -> SignResult:
        size = hamiltonian.shape[0]
        operator = self.basis.transform_operator(context, hamiltonian)
        rms_eigenvalue = operator.norm() / size**0.5
        filtered_h, shift_bound = drop_small_blocks(operator, 0.02 * rms_eigenvalue)
        for ritz in iterate_lanczos(filtered_h, 60):
            estimated_gap = estimate_gap(ritz, size, count) if count else None
            if (
                estimated_gap
                or hint
                or not count
                or self.method == "trs4"
                or len(ritz.values) > min(100, size)
            ):
                break
        if self._keeps_hamiltonian:
            excess = filtered_h.nbytes - MAX_CACHE_FRACTION * filtered_h.device.budget.get_available_bytes()
            self._coarse_hamiltonian = None if filtered_h.ranks.max(excess) > 0 else filtered_h
        del filtered_h
        low, high = ritz.get_enclosure(0.01)
        margin = shift_bound + 1e3 * context.machine_epsilon * rms_eigenvalue or 1.0
        x = PolynomialIterate(context, operator, low - margin, high + margin)
        del operator
        if count in (0, size):
            gap = (x.low - (x.high - x.low), x.low) if count == 0 else (x.high, x.high + (x.high - x.low))
            return SignResult(x.matrix.identity_like(1.0 if count == 0 else -1.0), gap)
        if count is None:
            assert mu is not None
            half_gap = min(abs(mu - np.array(hint))) if hint else abs(ritz.values - mu).min()
            if sign_result := compute_sign_at_mu(x, mu, float(half_gap), self.method):
                return sign_result
            raise x.make_no_gap_error(mu)
        hint = hint or self._predict_gap(estimated_gap)
        if hint and self.method != "trs4" and x.low < sum(hint) / 2 < x.high:
            if sign_result := compute_sign_at_mu(
                x, sum(hint) / 2, (hint[1] - hint[0]) / 2, self.method, count
            ):
                return sign_result
            # Recomputing this matrix is rarely needed, whereas caching it would always take memory.
            x = PolynomialIterate(context, self.basis.transform_operator(context, hamiltonian), x.low, x.high)
        return compute_sign_at_count(x, count, self.method, allow_fractional)

    def _predict_gap(self, estimated_gap: Interval | None) -> Interval | None:
        """Return the Lanczos estimate of the gap, unless it is inconsistent with the last call's gap."""
        last = self.gap
        if estimated_gap and (last is None or (estimated_gap[0] < last[1] and last[0] < estimated_gap[1])):
            return _pad_interval(estimated_gap, -0.05)
        # A slightly wider estimate allows tight bounds, so that they do not shrink with each call.
        return _pad_interval(last, 0.03) if last and self._is_gap_stable else None


def _pad_interval(gap: Interval, fraction: float) -> Interval:
    return gap[0] - fraction * (gap[1] - gap[0]), gap[1] + fraction * (gap[1] - gap[0])


def _validate_occupation(
    size: int, n_occupied: float | None, mu: float | None, gap: Interval | None, method: str
) -> None:
    if (n_occupied is None) == (mu is None):
        raise ValueError("give either n_occupied or mu")
    if n_occupied is not None and not 0 <= n_occupied <= size:
        raise ValueError(f"n_occupied must lie between 0 and the size {size}, but is {n_occupied}")
    if n_occupied is not None and n_occupied != round(n_occupied) and method != "fermi":
        raise ValueError(f"n_occupied={n_occupied} is not an integer, which needs method='fermi'")
    if mu is not None and not np.isfinite(mu):
        raise ValueError(f"mu must be finite, not {mu}")
    if gap is not None and not -np.inf < gap[0] <= gap[1] < np.inf:
        raise ValueError(f"gap must be (highest occupied, lowest empty eigenvalue), not {gap}")


def density_matrix(
    hamiltonian: BlockMatrix,
    overlap: BlockMatrix | None,
    n_occupied: float | None = None,
    method: str = "sign",
    eps: float = DEFAULT_EPS,
    *,
    mu: float | None = None,
    gap: Interval | None = None,
    temperature: float = 0.0,
    energy_weighted: bool = False,
    **options: Unpack[IterationOptions],
) -> DensityResult:
    """The density matrix P of H C = S C E, with tr PS = `n_occupied` or at the chemical potential `mu`."""
    if overlap is not None:
        arithmetic.check_same_device_and_ranks(hamiltonian, overlap)
    solver = DensitySolver(overlap, eps, method, temperature=temperature, **options)
    result = solver.solve(hamiltonian, n_occupied, mu=mu, gap=gap, energy_weighted=energy_weighted)
    # The filter's error grows with the spectral radius over the range in which the occupation falls.
    transition_width = max(result.gap[1] - result.gap[0] if result.gap else 0.0, 4 * temperature)
    factors = [matrix for matrix in (solver.basis.root, solver.basis.blocks) if matrix is not None]
    ratio = estimate_spectral_radius(*factors, hamiltonian / transition_width, *factors[::-1]) / MAX_GAP_RATIO
    if not (eps and ratio > 2):
        return result
    del result, solver, factors
    solver = DensitySolver(overlap, eps / ratio, method, temperature=temperature, **options)
    return solver.solve(hamiltonian, n_occupied, mu=mu, gap=gap, energy_weighted=energy_weighted)
