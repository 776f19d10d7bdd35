"""Linear systems, by conjugate gradients with the diagonal blocks as the preconditioner."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import numpy as np

from ..backend import LANES, DeviceArray, has_all, kernel, sqrt, sync, unsigned
from ..errors import ConvergenceError
from ..matrix import BlockMatrix
from ..multiply.dense_operand import Operator, copy_to_device_of, validate_columns
from ..operations import arithmetic
from ..storage import Symmetry
from .iteration import DEFAULT_EPS, IterationContext, IterationOptions, validate_entries, validate_hermiticity
from .residuals import estimate_two_norm
from .spectrum import make_random_vector

NOT_DEFINITE = "the matrix is singular, or not positive definite"
STAGE = "conjugate gradients"


def solve(a: BlockMatrix, b: Any, eps: float = DEFAULT_EPS, **options: Unpack[IterationOptions]) -> Any:
    """Solve A X = B for a Hermitian positive definite A, to a relative residual of `eps`.

    B is a BlockMatrix, or a dense vector or panel that is replicated on all ranks. X has the same type.
    """
    context = IterationContext(a, eps, **options)
    context.max_iterations = options.get("max_iterations", max(2000, 10 * a.shape[0]))
    if isinstance(b, BlockMatrix):
        arithmetic.check_same_device_and_ranks(a, b)
        a = validate_hermiticity(a)
        scale = estimate_two_norm(a) or 1.0
        rhs_norm = validate_entries(b, "the right-hand side") / max(b.shape[1], 1) ** 0.5 or 1.0
        b = b.to_general().astype(np.result_type(a.dtype, b.dtype)) / rhs_norm
        x = _solve_with_restarts(context, _make_sparse_system(context, a / scale), b)
        return x.filter(context.eps / 10) * (rhs_norm / scale)
    if not a.shape[0] or a.blockings[0] != a.blockings[1]:
        validate_hermiticity(a)  # raises
    block_diagonal = a.block_diagonal()
    diagonal = block_diagonal.diagonal().real.astype(float)
    if not _is_hermitian(context, a, diagonal):
        a = validate_hermiticity(a)
        block_diagonal = a.block_diagonal()
    rhs, dtype = validate_columns(a, b, "the right-hand side")
    column_norms, scale = abs(rhs).max(axis=0), float(abs(diagonal).max()) or 1.0
    column_norms = a.device.xp.where(column_norms > 0, column_norms, 1.0)
    x = _solve_with_restarts(
        context, _make_dense_system(context, a, block_diagonal, scale), rhs / column_norms
    )
    return copy_to_device_of(b, (x * (column_norms / scale)).astype(dtype, copy=False))


def _is_hermitian(context: IterationContext, a: BlockMatrix, diagonal: DeviceArray) -> bool:
    """Return whether A is finite, has a positive `diagonal`, and acts on a random vector as its adjoint does.

    This takes two products with a vector, and `validate_hermiticity` the time of a hundred.
    """
    if not has_all(diagonal > 0):
        return False
    with np.errstate(all="ignore"):
        roots = diagonal**0.5  # no entry of a positive definite matrix exceeds roots[i] roots[j]
        x = make_random_vector(a) * len(roots) ** 0.5 / roots
        product = Operator(a)(x)
        adjoint_product = product if a.hermitian else Operator(a, transpose=True)(x).conj()
        return (
            a.ranks.max(float((abs(product - adjoint_product) / roots).max())) < 100 * context.machine_epsilon
        )


def _invert_diagonal_blocks(a: BlockMatrix, scale: float) -> BlockMatrix:
    """Return the inverse of A / `scale` in double precision, for a block-diagonal A."""
    blocks = a.local.pack(1 / scale, np.result_type(a.dtype, float))
    blocks = blocks.with_data(blocks.data)  # discards the norms
    arguments = blocks.offsets, blocks.strides, blocks.data, blocks.reals, blocks.data.itemsize // 8
    _invert_block(a.device, len(blocks), *arguments)
    is_finite = bool(has_all(a.device.xp.isfinite(blocks.data)))
    if a.ranks.sum(len(blocks) * is_finite) < len(a.row_sizes):
        raise ConvergenceError(NOT_DEFINITE)
    return a.with_blocks(blocks, Symmetry.GENERAL)


@kernel(lanes=128, grain=50)
def _invert_block(
    block: int,
    lane: int,
    offsets: DeviceArray,
    sizes: DeviceArray,
    data: DeviceArray,
    reals: DeviceArray,
    component_count: int,
) -> None:
    """Invert in place by symmetric sweeps. A pivot that is not positive leaves a NaN or an infinity.

    The inverse is accumulated as a sum of positive semidefinite terms, so it is definite however inaccurate.
    """
    start, size = offsets[block], sizes[block]
    for k in range(size):
        pivot_row = start + k * size
        factor = 1.0 / sqrt(reals[(pivot_row + k) * component_count])
        sync()
        for j in range(lane, size, LANES):
            data[pivot_row + j] *= factor * (j != k)
            data[start + j * size + k] *= factor
        sync()
        for i in range(size):
            multiplier = data[start + i * size + k]
            for j in range(lane, size, LANES):
                data[unsigned(start + i * size + j)] -= multiplier * data[unsigned(pivot_row + j)]
        sync()
        for j in range(lane, size, LANES):
            data[pivot_row + j] *= factor
            data[start + j * size + k] *= factor
            if j == k:
                data[pivot_row + k] -= factor * factor
        sync()
    for i in range(lane, size * size, LANES):
        data[start + i] = -data[start + i]


class _System(NamedTuple):
    """The operations of conjugate gradients, on `BlockMatrix` or on dense operands."""

    apply_matrix: Callable[[Any, float], Any]  # the second argument is `eps_scale`
    apply_preconditioner: Callable[[Any], Any]  # returns a new array
    compute_dot: Callable[[Any, Any], float]
    estimate_norm: Callable[[], float]


def _make_sparse_system(context: IterationContext, a: BlockMatrix) -> _System:
    """`a` has a norm near 1."""
    preconditioner = _invert_diagonal_blocks(a.block_diagonal(), 1.0).astype(a.dtype)
    return _System(
        functools.partial(context.multiply, a.to_general()),
        lambda x: context.multiply(preconditioner, x, 0.0),
        lambda x, y: x.dot(y).real,
        lambda: 1.0,
    )


def _make_dense_system(
    context: IterationContext, a: BlockMatrix, block_diagonal: BlockMatrix, scale: float
) -> _System:
    """Return the system of A / `scale`."""
    operator, preconditioner = Operator(a), _invert_diagonal_blocks(block_diagonal, scale)
    vdot, take_max = a.device.xp.vdot, a.ranks.max

    def apply_matrix(x: DeviceArray, eps_scale: float) -> DeviceArray:
        product = operator(x, context.statistics)
        product *= 1 / scale
        return product

    apply_preconditioner: Callable[[Any], Any] = Operator(preconditioner)
    if a.blockings[0].max_size == 1:
        factors = preconditioner.diagonal()
        apply_preconditioner = lambda x: (x.T * factors).T  # noqa: E731
    return _System(
        apply_matrix,
        apply_preconditioner,
        lambda x, y: take_max(float(vdot(x, y).real)),  # bitwise identical on all ranks
        lambda: max(estimate_two_norm(a) / scale, 1.0),
    )


def _solve_with_restarts(context: IterationContext, system: _System, b: Any) -> Any:
    """Restart from the true residual, from which the recursive one drifts through filtering and rounding."""
    rhs_norm = system.compute_dot(b, b) ** 0.5
    x, residual, error = 0.0 * b, b, rhs_norm
    while error > context.error_floor * rhs_norm:
        x = x + _run_conjugate_gradients(context, system, residual, rhs_norm)
        residual = b - system.apply_matrix(x, 0.01)
        previous_error, error = error, system.compute_dot(residual, residual) ** 0.5
        if error > previous_error / 2:
            solution_norm = system.estimate_norm() * system.compute_dot(x, x) ** 0.5
            if error > min(10 * context.error_floor * (rhs_norm + solution_norm), 0.05 * rhs_norm):
                raise ConvergenceError(
                    f"{STAGE} stalled at the residual {error / rhs_norm:.1e}: the matrix is nearly singular"
                )
            break
    return x


def _run_conjugate_gradients(
    context: IterationContext, system: _System, residual: Any, rhs_norm: float
) -> Any:
    """Solve for `residual`, treating all columns as one vector with a common step length."""
    x, residual, direction = 0.0 * residual, residual.copy(), system.apply_preconditioner(residual)
    residual_product, eps_scale = system.compute_dot(residual, direction), 0.01
    while True:
        applied_direction = system.apply_matrix(direction, eps_scale)
        curvature = system.compute_dot(direction, applied_direction)
        if curvature <= context.machine_epsilon * system.compute_dot(direction, direction):
            if eps_scale:  # the filter may be the cause
                eps_scale = 0.0
                continue
            raise ConvergenceError(NOT_DEFINITE)
        step = residual_product / curvature
        eps_scale = min(eps_scale, 0.01 / step)
        x += step * direction
        applied_direction *= step
        residual -= applied_direction
        error = system.compute_dot(residual, residual) ** 0.5 / rhs_norm
        context.report_iteration(STAGE, error, x if isinstance(x, BlockMatrix) else None)
        if error < context.error_floor / 2:
            return x
        z = system.apply_preconditioner(residual)
        last_product, residual_product = residual_product, system.compute_dot(residual, z)
        direction *= residual_product / last_product
        direction += z
