"""Validates a product's arguments and converts them to options. `symmetry_check` verifies `symmetric`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import OutOfMemoryError
from ..operations import arithmetic, construct, convert, diagonal
from ..operations.base import StoredMatrix, SymmetryName
from ..storage import Blocks, Symmetry
from .congruence import compute_congruence
from .execute import apply_addend, compute_product
from .methods.tiled.parameters import Parameters
from .options import METHODS, ROUNDING_FRACTION, MultiplyOptions
from .panel_source import get_product_distribution
from .statistics import Statistics


def multiply[M: StoredMatrix](
    a: M,
    b: M,
    eps: float = 0.0,
    *,
    alpha: complex = 1.0,
    beta: complex | None = None,
    c: M | None = None,
    shift: complex = 0.0,
    transpose_a: bool | str = False,
    transpose_b: bool | str = False,
    symmetric: SymmetryName = False,
    keep_pattern: bool = False,
    precision: str = "auto",
    statistics: Statistics | None = None,
    method: str = "auto",
    parameters: Parameters | None = None,
) -> M:
    """Return alpha op(A) op(B) + beta C + shift I, with an error per block within 2 `eps` in Frobenius norm.

    `transpose_a` and `transpose_b` are False, True or "adjoint". `beta` is 1 if only `c` is given.
    `symmetric` declares the exact result's symmetry, so one triangle is computed; a wrong value raises
    ValueError. `keep_pattern` gives the result exactly the blocks of C. `precision="full"` forbids arithmetic
    and storage in low precision. `method` ("dense", "tiles", "direct" or "blas") and `parameters` override
    the choices of the cost model.
    """
    arithmetic.check_same_device_and_ranks(a, b)
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, not {method!r}")
    if c is None and (beta or keep_pattern):
        raise ValueError("beta and keep_pattern need the matrix c")
    if keep_pattern and shift:
        raise ValueError("keep_pattern cannot be combined with a shift: shift c instead")
    if not np.isfinite(alpha):
        raise ValueError(f"alpha must be finite, not {alpha}")
    options = _make_options(eps, keep_pattern, precision, statistics)
    options.statistics.multiplications += 1

    def compute_result() -> M:
        left, right = _prepare_operands(a, b, transpose_a, transpose_b)
        factor = (0.0 if c is None else 1.0) if beta is None else beta
        dtype = arithmetic.promote_dtype(left.dtype, alpha, factor, shift)
        symmetry = _validate_result_symmetry(left, right, c, symmetric, dtype)
        addend = (
            arithmetic.take_symmetric_part(c, symmetry)
            if c is not None and (factor or keep_pattern)
            else None
        )
        if shift:
            addend, factor = _add_shift(left, right, addend, factor, shift, symmetry), 1.0
        sum_options = replace(options, addend=addend, beta=factor, method=method, parameters=parameters)
        if not alpha.imag:
            real_symmetry = Symmetry.parse(symmetry, left.dtype)
            return compute_product(
                left, right, replace(sum_options, alpha=float(alpha.real), symmetry=real_symmetry)
            )
        # A complex alpha would break a Hermitian symmetry, so its phase is applied afterwards.
        product = compute_product(left, right, replace(sum_options.drop_addend(), alpha=abs(alpha)))
        product = arithmetic.take_symmetric_part(
            arithmetic.scale_matrix(product, alpha / abs(alpha)), symmetry
        )
        return apply_addend(product, sum_options)

    return _report_out_of_memory(compute_result, a, b)


def multiply_congruence[M: StoredMatrix](
    outer: M, inner: M, eps: float, pattern: M | None, precision: str, statistics: Statistics
) -> M:
    """Return Z A Z for Hermitian Z = `outer` and A = `inner`, restricted to `pattern` if given."""
    arithmetic.check_same_blocks(outer, inner)
    outer, inner = _prepare_operands(outer, inner, False, False)
    symmetry = Symmetry.parse("hermitian", outer.dtype)
    if pattern is not None:
        arithmetic.check_same_blocks(outer, pattern)
        pattern = arithmetic.take_symmetric_part(pattern, Symmetry.parse("hermitian", pattern.dtype))
    options = replace(
        _make_options(eps, pattern is not None, precision, statistics), symmetry=symmetry, addend=pattern
    )
    statistics.multiplications += 2
    return _report_out_of_memory(functools.partial(compute_congruence, outer, inner, options), outer, inner)


def _make_options(
    eps: float, keep_pattern: bool, precision: str, statistics: Statistics | None
) -> MultiplyOptions:
    """Return the options of the plain product A B."""
    eps = construct.validate_eps(eps)
    if precision not in ("auto", "full"):
        raise ValueError(f"precision must be 'auto' or 'full', not {precision!r}")
    min_norm = 0.0 if keep_pattern else eps
    return MultiplyOptions(
        max_skipped=eps,
        min_norm=min_norm,
        storage_tolerance=ROUNDING_FRACTION * min_norm * (precision == "auto"),
        alpha=1.0,
        symmetry=Symmetry.GENERAL,
        addend=None,
        beta=0.0,
        keep_pattern=keep_pattern,
        allow_low_precision=precision == "auto",
        method="auto",
        parameters=None,
        statistics=statistics or Statistics(),
    )


def _report_out_of_memory[M: StoredMatrix](compute_result: Callable[[], M], a: M, b: M) -> M:
    try:
        return compute_result()
    except MemoryError as error:
        cause = str(error)
    # Raised outside the handler, so that no traceback keeps the temporaries alive.
    raise OutOfMemoryError(
        f"the product does not fit on the {a.device} ({cause}; the operands take {a.nbytes:,} and "
        f"{b.nbytes:,} bytes). Raise eps or any memory limit, or use more ranks"
    )


def _add_shift[M: StoredMatrix](
    a: M, b: M, c: M | None, beta: complex, shift: complex, symmetry: Symmetry
) -> M:
    """Return `beta` C + `shift` I, with the blocking of A B."""
    if a.blockings[0] != b.blockings[1]:
        raise ValueError("a shift needs a result with the same block sizes for rows and columns")
    if c is None:
        distribution = get_product_distribution(a, b, bool(symmetry))
        c = type(a)(
            Blocks.make_empty(a.blockings[0], a.blockings[0], a.dtype),
            Symmetry.parse(symmetry, a.dtype),
            distribution,
        )
    elif beta != 1:
        c = arithmetic.scale_matrix(c, beta)
    return arithmetic.take_symmetric_part(diagonal.shift_diagonal(c, shift), symmetry)


def _prepare_operands[M: StoredMatrix](a: M, b: M, transpose_a: Any, transpose_b: Any) -> tuple[M, M]:
    def apply_transpose(matrix: M, transpose: Any) -> M:
        if transpose not in (False, True, "adjoint"):
            raise ValueError(f"a transpose must be False, True or 'adjoint', not {transpose!r}")
        if transpose:
            operation = convert.take_adjoint if transpose == "adjoint" else convert.transpose_matrix
            matrix = operation(matrix)
        return matrix if matrix.dtype == dtype else convert.change_dtype(matrix, dtype)

    dtype = np.result_type(a.dtype, b.dtype)
    left, right = apply_transpose(a, transpose_a), apply_transpose(b, transpose_b)
    if left.shape[1] != right.shape[0]:
        raise ValueError(f"the shapes {left.shape} and {right.shape} cannot be multiplied")
    if left.blockings[1] != right.blockings[0]:
        raise ValueError(
            f"the inner block sizes {left.blockings[1]} and {right.blockings[0]} differ: use `reblock`"
        )
    return left, right


def _validate_result_symmetry(
    a: StoredMatrix, b: StoredMatrix, c: StoredMatrix | None, symmetric: Any, dtype: np.dtype
) -> Symmetry:
    rows, cols = a.blockings[0], b.blockings[1]
    if c is not None:
        arithmetic.check_same_device_and_ranks(a, c)
        if c.blockings != (rows, cols):
            raise ValueError(f"c has the block sizes {c.blockings}, but the product has {(rows, cols)}")
        dtype = np.result_type(dtype, c.dtype)
    symmetry = Symmetry.parse(symmetric, dtype)
    if symmetry and rows != cols:
        raise ValueError(f"a {symmetry.value} result needs the same block sizes for rows and columns")
    return symmetry
