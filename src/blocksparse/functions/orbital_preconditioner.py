"""An approximate inverse of the orbital Hessian. Energies are in Hartree."""

from math import log

from ..matrix import BlockMatrix
from ..multiply.dense_operand import Operator
from ..operations.arithmetic import round_matrix
from .iteration import IterationContext, IterationOptions
from .roots import compute_inverse_root
from .spectrum import iterate_lanczos

# 1 / (e_a - e_i) is approximated by SCALE / [(e_a - homo + LEFT_SHIFT) (homo + RIGHT_SHIFT - e_i)].
LEFT_SHIFT, RIGHT_SHIFT = 0.3, 0.5
SCALE = LEFT_SHIFT + RIGHT_SHIFT
OCCUPIED_LEVEL = 1.0  # the lowest eigenvalue of the occupied states in the left factor's inverse
LEFT_EPS, RIGHT_EPS = 1e-4, 1e-3
INVERSE_TOLERANCE = 0.05  # relative, of each factor's eigenvalues
MIN_LEFT_NORM = 2e-3
MAX_PENCIL_ERROR = 1e-2  # of a dropped block of H or S, times the left factor's norm
BUILD_COST = 15  # in iterations of conjugate gradients


def _invert_coarsely(context: IterationContext, a: BlockMatrix) -> tuple[BlockMatrix, float, float]:
    context.tolerance = INVERSE_TOLERANCE
    return compute_inverse_root(context, a, 1, name="the orbital Hessian")


class OrbitalPreconditioner:
    """R -> L R M. It stays useful for nearby matrices H and S, if the orbitals keep their gauge.

    `covariant` is S C, and `energies` is C^T H C.
    """

    def __init__(
        self,
        hamiltonian: BlockMatrix,
        overlap: BlockMatrix,
        covariant: BlockMatrix,
        energies: BlockMatrix,
        options: IterationOptions,
    ) -> None:
        lowest, highest = next(iterate_lanczos(energies, 30)).get_enclosure(0.0)
        context = IterationContext(energies, RIGHT_EPS, **options)
        self._right = _invert_coarsely(context, (-energies).shift(highest + RIGHT_SHIFT))[0] * SCALE
        context, origin = IterationContext(overlap, LEFT_EPS, **options), highest - LEFT_SHIFT
        shifted = context.multiply(
            covariant,
            covariant,
            0.1,
            alpha=origin - lowest + OCCUPIED_LEVEL,
            c=context.add(hamiltonian, overlap, 1.0, -origin, 0.1),
            transpose_b=True,
            symmetric=True,
        )
        left, low, _ = _invert_coarsely(context, shifted)
        self._left, self._threshold = left.filter(MIN_LEFT_NORM), MAX_PENCIL_ERROR * min(low, 0.01)
        self._best_rate = self._wasted_iterations = 0.0

    @property
    def is_stale(self) -> bool:
        """Whether a new one would have saved as many iterations as it costs."""
        return self._wasted_iterations > BUILD_COST

    def record_convergence(self, squares: list[float]) -> None:
        """`squares` are the preconditioned squared residuals of one solution."""
        if iteration_count := len(squares) - 1:
            gain = log(squares[0] / max(squares[-1], 1e-6 * squares[0]))
            self._best_rate = self._best_rate or gain / iteration_count
            self._wasted_iterations += iteration_count - gain / self._best_rate
            self._wasted_iterations = max(self._wasted_iterations, 0.0)

    def coarsen_matrix(self, matrix: BlockMatrix) -> BlockMatrix:
        """Return H or S with only the accuracy that a Newton step needs."""
        return round_matrix(matrix.filter(self._threshold), self._threshold / 4)

    def apply_to_orbitals(self, context: IterationContext, residual: BlockMatrix) -> BlockMatrix:
        return context.multiply(context.multiply(self._left, residual), self._right)

    def make_operator(self) -> Operator:
        """Return the left factor, for vectors."""
        return Operator(self._left)
