"""Sums, scalings, inner products and norms."""

from typing import Any

import numpy as np

from ..storage import Blocks, EncodedBlocks, Symmetry
from ..storage.elementwise import (
    add_scaled_blocks,
    apply_ufunc,
    compute_real_dots,
    copy_onto_pattern,
    find_max_magnitude,
    intersect_blocks,
    iterate_sum_batches,
)
from ..storage.encoded import concatenate_blocks, encode_blocks, join_views, split_into_batches
from . import construct
from .base import StoredMatrix
from .convert import change_dtype, make_general, redistribute
from .matvec import compute_absolute_row_sums


def check_same_device_and_ranks(a: StoredMatrix, b: StoredMatrix) -> None:
    for operand in (a, b):
        if not isinstance(operand, StoredMatrix):
            raise TypeError(f"expected a BlockMatrix, not {type(operand).__name__}")
    if a.device != b.device:
        raise ValueError(f"the matrices are on different devices, {a.device} and {b.device}: use `to_device`")
    if a.ranks is not b.ranks:
        raise ValueError("the matrices are on different communicators: build both with the same `comm`")


def check_same_blocks(a: StoredMatrix, b: StoredMatrix) -> None:
    check_same_device_and_ranks(a, b)
    if a.shape != b.shape:
        raise ValueError(f"the shapes {a.shape} and {b.shape} differ")
    for name, a_blocking, b_blocking in zip(("row", "column"), a.blockings, b.blockings, strict=True):
        if a_blocking != b_blocking:
            raise ValueError(f"the {name} block sizes {a_blocking} and {b_blocking} differ: use `reblock`")


def align_operands[M: StoredMatrix](a: M, b: M, dtype: Any = None) -> tuple[M, M]:
    """Convert `a` and `b` to a common dtype, symmetry and distribution."""
    check_same_blocks(a, b)
    symmetry = a.symmetry
    if a.symmetry is not b.symmetry:
        # A real symmetric matrix is Hermitian too.
        symmetry = Symmetry.HERMITIAN if a.hermitian and b.hermitian else Symmetry.GENERAL
    if not symmetry:
        a, b = make_general(a), make_general(b)
    if a.ranks.size > 1:
        b = redistribute(b, a.distribution)
    dtype = dtype or np.result_type(a.dtype, b.dtype)
    a, b = change_dtype(a, dtype), change_dtype(b, dtype)
    a.symmetry = b.symmetry = symmetry  # these are copies
    return a, b


def promote_dtype(dtype: np.dtype, *factors: complex) -> np.dtype:
    """Return `dtype`, made complex if any of `factors` is. The precision is unchanged."""
    is_complex = any(not isinstance(factor, float) and np.iscomplexobj(factor) for factor in factors)
    return np.result_type(dtype, np.complex64) if is_complex else dtype


def add[M: StoredMatrix](a: M, b: M, alpha: complex = 1.0, beta: complex = 1.0, eps: float = 0.0) -> M:
    """Return alpha A + beta B, without the blocks whose norm is under `eps`."""
    total = add_with_rounding(a, b, alpha, beta, 0.0)
    return filter_matrix(total, eps) if eps else total


def add_with_rounding[M: StoredMatrix](a: M, b: M, alpha: complex, beta: complex, tolerance: float) -> M:
    """Return alpha A + beta B. If an operand is encoded, each block may be rounded by `tolerance`."""
    check_same_device_and_ranks(a, b)
    a, b = align_operands(a, b, promote_dtype(np.result_type(a.dtype, b.dtype), alpha, beta))
    if a.symmetry is Symmetry.HERMITIAN and (alpha.imag or beta.imag):
        a, b = make_general(a), make_general(b)
    return a.with_blocks(_combine_blocks(alpha, a.local, beta, b.local, Symmetry.GENERAL, tolerance))


def _combine_blocks(
    alpha: complex, a: Blocks, beta: complex, b: Blocks, symmetry: Symmetry, tolerance: float
) -> Blocks:
    """Return alpha a + beta b, with `symmetry` imposed on the diagonal blocks."""
    if not (isinstance(a, EncodedBlocks) or isinstance(b, EncodedBlocks)):
        return symmetry.symmetrise_diagonal(add_scaled_blocks(alpha, a, beta, b))
    parts = []
    for batch in iterate_sum_batches(alpha.real, a, beta.real, b):
        parts.append(encode_blocks(symmetry.symmetrise_diagonal(batch), tolerance, None, is_packed=True))
        del batch
    return concatenate_blocks(parts)


def filter_matrix[M: StoredMatrix](a: M, eps: float) -> M:
    local = a.local
    selected = construct.filter_blocks(local, eps)
    return a.copy() if selected is local else a.with_blocks(selected)


def round_matrix[M: StoredMatrix](a: M, tolerance: float) -> M:
    """Return the blocks of A, each in the smallest storage format with an error within `tolerance`."""
    local = a.local
    parts = [encode_blocks(local.take(span).decode(), tolerance, None) for span in split_into_batches(local)]
    return a.with_blocks(concatenate_blocks(parts)) if parts else a.copy()


def scale_matrix[M: StoredMatrix](a: M, factor: complex) -> M:
    if a.symmetry is Symmetry.HERMITIAN and factor.imag:
        a = make_general(a)
    local, dtype = a.local, promote_dtype(a.dtype, factor)
    if isinstance(local, EncodedBlocks) and dtype.kind == "f":
        return a.with_blocks(local.scale(float(factor.real)))
    return a.with_blocks(local.pack(factor, dtype))


def take_symmetric_part[M: StoredMatrix](a: M, symmetry: Symmetry, tolerance: float = 0.0) -> M:
    """Return the part of A with `symmetry`. If A is encoded, each block may be rounded by `tolerance`."""
    if a.symmetry is symmetry or not symmetry:
        return a.copy() if symmetry else make_general(a)
    if a.blockings[0] != a.blockings[1]:
        raise ValueError(f"a {symmetry.value} matrix needs the same block sizes for rows and columns")
    blocks = a.symmetry.expand_triangle(a.local)
    upper, lower = (
        join_views(a.distribution.route_to_owners(symmetry.to_upper_triangle(blocks.where(mask)), True))
        for mask in (blocks.rows <= blocks.cols, blocks.rows >= blocks.cols)
    )
    return a.with_blocks(_combine_blocks(0.5, upper, 0.5, lower, symmetry, tolerance), symmetry)


def multiply_elementwise[M: StoredMatrix](a: M, b: M) -> M:
    a, b = align_operands(a, b)
    left, right = a.local, b.local
    a_blocks, b_blocks = intersect_blocks(left, right)
    a_blocks = a_blocks.decode() if a_blocks is left else a_blocks.pack()
    b_blocks = b_blocks.decode() if b_blocks is right else b_blocks.pack()
    symmetry = Symmetry.SYMMETRIC if a.symmetry is Symmetry.ANTISYMMETRIC else a.symmetry
    return a.with_blocks(
        a_blocks.with_data(apply_ufunc("multiply", a.dtype, a_blocks.data, b_blocks.data)), symmetry
    )


def raise_to_power[M: StoredMatrix](a: M, exponent: Any) -> M:
    """Return each entry to the power `exponent`."""
    if np.iscomplexobj(exponent) or not 0 < exponent < np.inf:
        raise ValueError(
            f"A**k is elementwise, so k must be real and positive to keep A sparse, but it is {exponent}: "
            "see `matrix_power` and `inverse`"
        )
    # A root does not commute with a sign, nor on its branch cut with conjugation.
    a = make_general(a) if exponent % 1 and not a.symmetric else a
    symmetry = Symmetry.SYMMETRIC if a.symmetry is Symmetry.ANTISYMMETRIC and not exponent % 2 else a.symmetry
    local = a.local.decode()
    data = a.device.budget.allocate_or_spill(len(local.data), a.dtype)
    if exponent == 2:
        a.device.xp.square(local.data, out=data)
    else:
        a.device.xp.power(local.data, float(exponent), out=data)
    return a.with_blocks(local.with_data(data), symmetry)


def restrict_to_pattern[M: StoredMatrix](a: M, pattern: M) -> M:
    """Return exactly the blocks that `pattern` has, and their transposes if A is symmetric."""
    check_same_blocks(a, pattern)
    pattern_blocks = redistribute(take_symmetric_part(pattern, a.symmetry), a.distribution).local
    return a.with_blocks(copy_onto_pattern(a.local, pattern_blocks.rows, pattern_blocks.cols))


def compute_inner_product(a: StoredMatrix, b: StoredMatrix) -> float | complex:
    a, b = align_operands(a, b)
    a_blocks, b_blocks = intersect_blocks(a.local, b.local)
    weights = 2 - (a_blocks.rows == a_blocks.cols) if a.symmetry else 1
    total: float | complex = float((compute_real_dots(a_blocks, b_blocks) * weights).sum())
    if a.dtype.kind == "c" and not a.hermitian:
        i_a_blocks = a_blocks.with_data(a_blocks.data * 1j)
        total += 1j * float((compute_real_dots(i_a_blocks, b_blocks) * weights).sum())
    return a.ranks.sum(total)


def compute_norm(a: StoredMatrix, kind: str) -> float:
    local = a.local
    if kind == "gershgorin":
        return float(compute_absolute_row_sums(a).max()) if a.shape[0] else 0.0
    if kind == "max":
        if not len(local):
            return a.ranks.max(0.0)
        if a.dtype.kind != "c" and not isinstance(local, EncodedBlocks):
            return a.ranks.max(find_max_magnitude(local.data))
        # Moduli and decoding are slow. No entry exceeds its block's norm, and one is over norm / size.
        lower_bound = local.norms.max() / (local.row_blocking.max_size * local.col_blocking.max_size) ** 0.5
        candidates = local.where(~(local.norms < 0.99 * lower_bound))
        batches = (candidates.take(span).pack() for span in split_into_batches(candidates))
        return a.ranks.max(float(np.max([find_max_magnitude(abs(batch.data)) for batch in batches])))
    if kind != "frobenius":
        raise ValueError(f"unknown norm {kind!r}: use 'frobenius', 'max' or 'gershgorin'")
    max_norm = a.ranks.max(float(local.norms.max()) if len(local) else 0.0)
    if not 0 < max_norm < np.inf:
        return max_norm
    weights = 2 - (local.rows == local.cols) if a.symmetry else 1
    return max_norm * a.ranks.sum(float(((local.norms / max_norm) ** 2 * weights).sum())) ** 0.5
