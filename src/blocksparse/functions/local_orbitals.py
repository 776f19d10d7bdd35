"""The occupied subspace as sparse orbitals, which Newton's method updates for a new H or S.

The columns of C are a tight frame of that subspace: C^T S C is a projector, and the density matrix is C C^T.
There are far fewer of them than basis functions, and S^-1/2 is not needed. Matrices are real.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from ..errors import ConvergenceError
from ..matrix import BlockMatrix
from ..multiply.dense_operand import Operator
from .iteration import IterationContext, IterationOptions
from .orbital_preconditioner import OCCUPIED_LEVEL, OrbitalPreconditioner
from .orthogonal import OrthogonalBasis
from .residuals import estimate_spectral_radius
from .spectrum import Interval, find_lowest_eigenvalue, iterate_lanczos
from .trial_orbitals import select_trial_orbitals

LIVE_FACTORS = 5  # C, S C, H C, the residual, and the preconditioner
MAX_NEWTON_STEPS = 6
MAX_CG_ITERATIONS = 40
MAX_ORTHONORMALISATION_STEPS = 12
MAX_OVERLAP_ERROR = 0.4  # of |s - s^2| over the eigenvalues of C^T S C; a step causes its squared tangent
NEWTON_SCHULZ_THRESHOLD = 0.1  # of the error; above it, a step that amplifies the null space is faster
MIN_TOLERANCE = 5.0  # of a block column, in units of eps: the filter's noise
JACOBIAN_ERROR = 0.003  # relative, from the coarse H and S
GRAM_EPS_SCALE = 0.03  # a dropped error of C^T S C would enter the energy to first order
STAGNATION_RATIO = 0.25  # of consecutive squared residuals
DEFAULT_REDUCTION = 0.05
GAP_RESOLUTION = 0.2  # of the gap: LOBPCG can stagnate at a cluster that far above the lowest empty state
STEP_EPS_FRACTION = 0.02  # the filter of a Newton step, relative to the tolerance of a block column


def extrapolate_orbitals(
    terms: Sequence[tuple[float, BlockMatrix]],
    overlap: BlockMatrix,
    eps: float,
    **options: Unpack[IterationOptions],
) -> BlockMatrix:
    """Project the first coefficients in `terms` onto the range of their weighted sum.

    The sum itself would extrapolate rotations among the orbitals, which no update corrects.
    """
    context, (weight, newest) = IterationContext(overlap, eps, **options), terms[0]
    if len(terms) == 1:
        return newest
    total = newest * weight
    for weight, coefficients in terms[1:]:
        total = context.add(total, coefficients, 1.0, weight)
    return context.multiply(
        total, context.multiply(total, context.multiply(overlap, newest), transpose_a=True)
    )


class LocalOrbitals:
    """Each method that does not converge raises `ConvergenceError`, and leaves the object unusable."""

    gap: Interval | None = None  # of the last `estimate_gap`
    _covariant: BlockMatrix  # S C
    _projector: BlockMatrix  # C^T S C
    _energies: BlockMatrix  # C^T H C, with the mean occupied eigenvalue in the frame's null space
    _coarse_hamiltonian: BlockMatrix
    _coarse_overlap: BlockMatrix | None = None

    def __init__(
        self,
        coefficients: BlockMatrix,
        overlap: BlockMatrix,
        count: int,
        eps: float,
        preconditioner: OrbitalPreconditioner | None = None,
        **options: Unpack[IterationOptions],
    ) -> None:
        """`coefficients` have the rank `count`, and singular values near 1 in the metric `overlap`."""
        self.coefficients, self._overlap, self.count, self._options = coefficients, overlap, count, options
        self.preconditioner = preconditioner
        del coefficients
        self._orthonormalise(IterationContext(overlap, eps, **options))

    @classmethod
    def from_projector(
        cls,
        projector: BlockMatrix,
        basis: OrthogonalBasis,
        overlap: BlockMatrix,
        eps: float,
        **options: Unpack[IterationOptions],
    ) -> LocalOrbitals:
        """`projector` is the density matrix in `basis`. Both may have errors of a few per cent."""
        context = IterationContext(projector, eps, **options)
        coefficients = context.multiply(projector, select_trial_orbitals(projector))
        for factor in filter(None, (basis.root, basis.blocks)):
            coefficients = context.multiply(factor, coefficients)
        return cls(coefficients, overlap, round(projector.trace()), eps, **options)

    def estimate_bytes(self) -> float:
        """Return this rank's peak matrix bytes in an update. H and P count as one overlap matrix each."""
        return LIVE_FACTORS * self.coefficients.nbytes + 3 * self._overlap.nbytes

    def _orthonormalise(self, context: IterationContext) -> float:
        """Round the eigenvalues of C^T S C to 0 and 1. Return their maximum initial deviation."""
        self._covariant = context.multiply(self._overlap, self.coefficients)
        self._eps = context.eps
        errors: list[float] = []
        while len(errors) < MAX_ORTHONORMALISATION_STEPS:
            gram = context.multiply(
                self.coefficients, self._covariant, GRAM_EPS_SCALE, transpose_a=True, symmetric=True
            )
            # With the shift, the filter drops no diagonal block.
            error = context.multiply_commuting(gram, gram, GRAM_EPS_SCALE, beta=-1.0, c=gram, shift=1.0)
            error = error.shift(-1.0)
            errors.append(estimate_spectral_radius(error))
            if not errors[-1] < MAX_OVERLAP_ERROR:
                break
            excess = gram.shift(-1.0) if errors[-1] > NEWTON_SCHULZ_THRESHOLD else error
            self.coefficients = context.multiply(self.coefficients, excess, alpha=-0.5, c=self.coefficients)
            self._covariant = context.multiply(self._covariant, excess, alpha=-0.5, c=self._covariant)
            # The remaining error has one sign, so its mean enters the energy to first order.
            if errors[-1] ** 2 < context.error_floor and error.norm() ** 2 < context.tolerance * self.count:
                self._projector = context.add(gram, error, 1.0, -1.0)
                if abs(gram.trace() + error.trace() - 2 * gram.dot(error) - self.count) < 0.5:
                    return errors[0]
                break
        raise ConvergenceError(f"the orbitals do not span {self.count} states")

    def update_coefficients(self, hamiltonian: BlockMatrix, eps: float, tolerance: float | None) -> None:
        """Rotate C to an invariant subspace of H, until tr P H is within about `tolerance`^2 of its value.

        None takes one Newton step, which reduces the error by `DEFAULT_REDUCTION`.
        """
        context = IterationContext(hamiltonian, eps, **self._options)
        noise = MIN_TOLERANCE * len(self.coefficients.col_sizes) ** 0.5
        reduction = DEFAULT_REDUCTION if tolerance is None else JACOBIAN_ERROR / 2
        tolerance = max(tolerance or 0.0, noise * max(eps, 1e-12))
        if noise * self._eps > tolerance:  # S C has the errors of a much looser filter
            self._orthonormalise(context)
        for _ in range(MAX_NEWTON_STEPS):
            product = context.multiply(hamiltonian, self.coefficients)
            energies = context.multiply(self.coefficients, product, transpose_a=True, symmetric=True)
            mean_energy = energies.trace() / self.count
            self._energies = context.add(energies, self._projector, 1.0, -mean_energy).shift(mean_energy)
            # In a list, so that only the solver references it.
            residuals = [context.multiply(self._covariant, self._energies, beta=-1.0, c=product)]
            del product, energies
            if self.preconditioner is None or self.preconditioner.is_stale:
                self.preconditioner = None
                self.preconditioner = OrbitalPreconditioner(
                    hamiltonian, self._overlap, self._covariant, self._energies, self._options
                )
                self._coarse_overlap = None
            self._coarse_hamiltonian = self.preconditioner.coarsen_matrix(hamiltonian)
            self._coarse_overlap = self._coarse_overlap or self.preconditioner.coarsen_matrix(self._overlap)
            step, decrease = self._solve_newton_equation(residuals.pop(), tolerance, reduction)
            if step is None:
                return
            self.coefficients = context.add(self.coefficients, step, 1.0, 1.0)
            del step, self._covariant
            # The error of the linearisation is cubic in the step.
            relative_error = self._orthonormalise(context) + JACOBIAN_ERROR
            if relative_error < reduction or relative_error * decrease**0.5 < tolerance:
                return
        raise ConvergenceError(f"the orbitals did not converge in {MAX_NEWTON_STEPS} Newton steps")

    def _solve_newton_equation(
        self, residual: BlockMatrix, tolerance: float, reduction: float
    ) -> tuple[BlockMatrix | None, float]:
        """Solve H X - S X (C^T H C) = `residual` with C^T S X = 0. Return X and its decrease of tr P H."""
        preconditioner, hamiltonian, overlap = (
            self.preconditioner,
            self._coarse_hamiltonian,
            self._coarse_overlap,
        )
        assert preconditioner and overlap
        eps = STEP_EPS_FRACTION * tolerance / len(residual.col_sizes) ** 0.5
        context, dual = IterationContext(residual, eps, **self._options), self._covariant.T
        step = direction = None
        squares: list[float] = []
        decrease = 0.0
        while len(squares) < MAX_CG_ITERATIONS:
            estimate = preconditioner.apply_to_orbitals(context, residual)
            # Without the projection, the square is slightly too large, which often suffices.
            if (square := abs(estimate.dot(residual))) >= tolerance**2:
                occupied_part = context.multiply(dual, estimate)
                estimate = context.multiply(self.coefficients, occupied_part, alpha=-1.0, c=estimate)
                square = abs(estimate.dot(residual))
            if squares and square > STAGNATION_RATIO * squares[-1]:  # the filter's noise may be the cause
                context.restart(max(context.eps / 3, eps / 30))
            squares.append(square)
            if len(squares) == 1 and (factor := reduction * square**0.5 / tolerance) > 1:
                eps, tolerance = factor * eps, factor * tolerance
                context.restart(eps)
            if square < tolerance**2:
                preconditioner.record_convergence(squares)
                return step, decrease
            direction = (
                context.add(estimate, direction, 1.0, squares[-1] / squares[-2]) if direction else estimate
            )
            product = context.multiply(overlap, context.multiply(direction, self._energies))
            product = context.multiply(hamiltonian, direction, beta=-1.0, c=product)
            if not (curvature := direction.dot(product)) > 0:
                raise ConvergenceError("an empty state lies below an occupied one")
            length = direction.dot(residual) / curvature
            step = context.add(step, direction, 1.0, length) if step else direction * length
            residual = context.add(residual, product, 1.0, -length)
            decrease += length**2 * curvature
        raise ConvergenceError(f"the Newton step did not converge in {MAX_CG_ITERATIONS} iterations")

    def estimate_gap(
        self, tolerance: float, min_gap: float, is_bound: bool = True, is_resolved: bool = True
    ) -> Interval:
        """After an update, return the highest occupied and the lowest empty eigenvalue.

        Their residuals are at most `tolerance` of the gap, and with `is_bound` narrow it. An update follows
        its states even if they cross, so only a gap above `min_gap` shows that they are still the lowest.
        Without `is_resolved` it shows only that, in half the time, and the upper edge may be too high.
        """
        preconditioner = self.preconditioner
        assert preconditioner and self._coarse_overlap
        hamiltonian, overlap = Operator(self._coarse_hamiltonian), Operator(self._coarse_overlap)
        spectra = iterate_lanczos(self._energies, 30)
        ritz = next(spectra)
        covariant, dual = Operator(self._covariant), Operator(self._covariant.T)
        shift = ritz.width + OCCUPIED_LEVEL
        lowest, residual = find_lowest_eigenvalue(
            self._overlap,
            lambda x: hamiltonian(x) + shift * covariant(dual(x)),
            overlap,
            preconditioner.make_operator(),
            ritz.values[-1],
            tolerance,
            min_gap,
            GAP_RESOLUTION if is_resolved else 1.0,
        )
        residual = max(residual, is_resolved * GAP_RESOLUTION * float(lowest - ritz.values[-1]))
        while ritz.residuals[-1] > tolerance * (lowest - ritz.values[-1]) > tolerance * min_gap:
            ritz = next(spectra)
        low, high = ritz.get_enclosure(0.0)[1], lowest - residual
        if not high - low > min_gap:
            raise ConvergenceError(f"the gap above the orbitals is {high - low:.1e}, under {min_gap:.1e}")
        self.gap = (low, high) if is_bound else (float(ritz.values[-1]), lowest)
        return self.gap

    def compute_density(
        self, eps: float, pattern: BlockMatrix | None, hamiltonian: BlockMatrix | None = None
    ) -> BlockMatrix:
        """Return the blocks in `pattern` of P, or with a `hamiltonian` those of P H P. None gives all."""
        context, left = IterationContext(self._overlap, eps, **self._options), self.coefficients
        if hamiltonian is not None:
            product = context.multiply(hamiltonian, left)
            left = context.multiply(left, context.multiply(left, product, transpose_a=True, symmetric=True))
        keep_pattern = pattern is not None
        return context.multiply(
            left,
            self.coefficients,
            transpose_b=True,
            symmetric=True,
            c=pattern,
            beta=0.0,
            keep_pattern=keep_pattern,
        )
