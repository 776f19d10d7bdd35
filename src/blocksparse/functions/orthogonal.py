"""Transformations between the original basis and an orthonormal one."""

from ..backend import DeviceArray
from ..matrix import BlockMatrix
from ..operations import arithmetic
from .iteration import IterationContext, IterationOptions, validate_hermiticity
from .roots import MAX_UNSCALED_CONDITION, compute_inverse_root, estimate_positive_bounds

NAME = "the overlap matrix"
BLOCK_EPS_SCALE = 1e-4


class OrthogonalBasis:
    """The columns of D Z, where D orthonormalises each block, and Z is the inverse square root of D S D.

    D lowers the condition number, and is omitted if the blocks are nearly orthonormal, as those of atoms
    are. The two are stored separately, since their product would take twice the memory.
    """

    def __init__(self, overlap: BlockMatrix | None, eps: float, options: IterationOptions) -> None:
        self.blocks: BlockMatrix | None = None
        self.root: BlockMatrix | None = None
        self.eps, self.condition = eps, 1.0
        self.multiplications = self.flops = 0
        if overlap is None:
            return
        context = IterationContext(overlap, eps, **options)
        overlap = validate_hermiticity(overlap, NAME)
        # Rounding errors in the energy grow with the condition number, and reach 1e-6 here.
        limit = context.machine_epsilon ** (-2 / 3)
        diagonal = overlap.block_diagonal()
        low, high = estimate_positive_bounds(diagonal)
        self._max_block_eigenvalue = high
        if low < 0.3 or high > 3:
            self.blocks = compute_inverse_root(IterationContext(overlap, 1e-4), diagonal, 2, limit, NAME)[0]
        self.root, low, high = compute_inverse_root(
            context, self._apply_block_factors(context, overlap, BLOCK_EPS_SCALE), 2, limit, NAME
        )
        self.condition = high / low
        self.multiplications, self.flops = context.statistics.multiplications, context.statistics.flops

    def _apply_block_factors(
        self, context: IterationContext, matrix: BlockMatrix, eps_scale: float = 0.0
    ) -> BlockMatrix:
        """Return D A D. Block-diagonal products are cheap, so they are filtered only to save memory."""
        return matrix if self.blocks is None else context.compute_congruence(self.blocks, matrix, eps_scale)

    @property
    def _eps_scale(self) -> float:
        return min(1.0, 5 * MAX_UNSCALED_CONDITION / self.condition)

    def _get_filtered_root(self, context: IterationContext) -> BlockMatrix:
        assert self.root is not None
        return self.root.filter(self._eps_scale * context.eps) if context.eps > self.eps else self.root

    def transform_operator(self, context: IterationContext, operator: BlockMatrix) -> BlockMatrix:
        """Return Z D H D Z for H = `operator`."""
        if self.root is None:
            return operator
        arithmetic.check_same_blocks(operator, self.root)
        # eps applies to entries of order 1, so it is scaled down for a Hamiltonian in small units.
        eps_scale = BLOCK_EPS_SCALE * min(1.0, operator.norm("max") / self._max_block_eigenvalue)
        operator = self._apply_block_factors(context, operator, eps_scale)
        eps_scale = self._eps_scale * min(1.0, operator.norm("max"))
        return context.compute_congruence(self._get_filtered_root(context), operator, eps_scale)

    def back_transform_vectors(self, vectors: DeviceArray) -> DeviceArray:
        """Return D Z X for the columns X = `vectors`."""
        for factor in (self.root, self.blocks):
            vectors = vectors if factor is None else factor @ vectors
        return vectors

    def back_transform_density(
        self, context: IterationContext, density: BlockMatrix, pattern: BlockMatrix | None
    ) -> BlockMatrix:
        """Return D Z P Z D for P = `density`, restricted to `pattern` if given."""
        if self.root is None:
            return density if pattern is None else arithmetic.restrict_to_pattern(density, pattern)
        return self._apply_block_factors(
            context,
            context.compute_congruence(self._get_filtered_root(context), density, self._eps_scale, pattern),
        )
