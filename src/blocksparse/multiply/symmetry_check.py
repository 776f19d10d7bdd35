"""The public product, which verifies the `symmetric` argument with random vectors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ..operations import arithmetic, convert, matvec
from ..operations.base import StoredMatrix
from ..storage import Symmetry
from . import product
from .dense_operand import multiply_array

SEED = 19770401
RETEST_VECTOR_COUNT = 4
OPERAND_ERROR = 30  # the error of an operand's block, in units of eps, typical of the matrix functions
MAX_ERROR_FRACTION = 0.05  # the largest fraction of a result row that is attributed to operand error
# By floating-point width, relative to a row of the result. Operands may commute only approximately.
RELATIVE_TOLERANCE = {32: 1e-3, 64: 1e-5}


def _copy_interface[F: Callable[..., Any]](template: F) -> Callable[[Callable[..., Any]], F]:
    """Give a function the signature and docstring of `template`, for type checkers too."""
    return cast(Any, functools.wraps(template, assigned=("__doc__",)))


@_copy_interface(product.multiply)
def multiply(a: StoredMatrix, b: StoredMatrix, eps: float = 0.0, **options: Any) -> StoredMatrix:
    result = product.multiply(a, b, eps, **options)  # first, since it validates the arguments
    if not result.symmetry or not result.shape[0]:
        return result
    operands = (a, options.get("transpose_a", False)), (b, options.get("transpose_b", False))
    terms = [_Term(options.get("alpha", 1.0), operands), _Term(options.get("shift", 0.0), ())]
    symmetric, beta, c = options.pop("symmetric"), options.get("beta"), options.get("c")
    if c is not None:
        terms.append(_Term(1.0 if beta is None else beta, ((c, False),)))
    if asymmetry := _measure_asymmetry(terms, result, eps):
        raise ValueError(
            f"symmetric={symmetric!r} is false: a row of the exact result differs from its "
            f"{result.symmetry.value} counterpart by {asymmetry:.1e} of their norms. Omit `symmetric`, and "
            "call `symmetrised` if that part is what you need"
        )
    if c is not None and c.symmetry is not result.symmetry and _measure_asymmetry(terms[:1], result, eps):
        # Only the sum is symmetric, as in A B + (A B)^T, so half of the product does not determine it.
        return arithmetic.take_symmetric_part(product.multiply(a, b, eps, **options), result.symmetry)
    return result


@dataclass(frozen=True)
class _Term:
    """A coefficient times a product of matrices, each with its `transpose` argument."""

    coefficient: complex
    factors: tuple[tuple[StoredMatrix, bool | str], ...]

    def apply_to_vectors(self, x: np.ndarray, transposed: bool) -> np.ndarray:
        for matrix, transpose in self.factors if transposed else self.factors[::-1]:
            conjugate = np.conj if transpose == "adjoint" else np.asarray
            x = conjugate(multiply_array(matrix, conjugate(x), bool(transpose) != transposed))
        return self.coefficient * x

    def bound_row_sums(self, size: int, transposed: bool) -> np.ndarray:
        """Return the row sums of the product of absolute values, which bound the rounding errors."""
        sums = None
        for matrix, transpose in self.factors if transposed else self.factors[::-1]:
            operand = convert.transpose_matrix(matrix) if bool(transpose) != transposed else matrix
            sums = matrix.device.to_host(matvec.compute_absolute_row_sums(operand, sums))
        return abs(self.coefficient) * (np.ones(size) if sums is None else sums)


def _measure_asymmetry(terms: list[_Term], result: StoredMatrix, eps: float) -> float:
    """Return the largest relative row asymmetry that exceeds the numerical error, or 0. Collective.

    Each row has its own tolerance, so that a large entry does not mask an asymmetry in other rows.
    """
    terms, size = [term for term in terms if term.coefficient], result.shape[0]
    matrices = [result, *(matrix for term in terms for matrix, _ in term.factors)]
    limits = min((np.finfo(matrix.dtype) for matrix in matrices), key=lambda limits: limits.bits)
    row_error = eps * (max(matrix.nblocks for matrix in matrices) / len(result.row_sizes)) ** 0.5
    with np.errstate(all="ignore"):
        # Nearly all symmetric results pass with one vector.
        difference, scale = _sample_rows(terms, result.symmetry, size, 1)
        relative = RELATIVE_TOLERANCE[limits.bits]
        if not result.ranks.max(float((difference > relative * scale + row_error).any())):
            return 0.0
        difference, scale = _sample_rows(terms, result.symmetry, size, RETEST_VECTOR_COUNT)
        magnitude = sum(term.bound_row_sums(size, flag) for term in terms for flag in (False, True))
        gain = sum(
            abs(term.coefficient)
            * np.prod([1 + arithmetic.compute_norm(x, "gershgorin") for x, _ in term.factors])
            for term in terms
        )
        operand_error = np.minimum(OPERAND_ERROR * row_error * gain, MAX_ERROR_FRACTION * scale)
        tolerance = relative * scale + 4 * row_error + operand_error + 16 * float(limits.eps) * magnitude
        return result.ranks.max(float(np.where(difference > tolerance, difference / scale, 0.0).max()))


def _sample_rows(
    terms: list[_Term], symmetry: Symmetry, size: int, vector_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate each row's asymmetry norm, and the larger of its norm and the median row norm."""
    x = np.random.default_rng([SEED, vector_count]).standard_normal((size, vector_count))
    direct, transposed = (sum((y.apply_to_vectors(x, flag) for y in terms), 0 * x) for flag in (False, True))
    scale = (abs(direct) + abs(transposed)).mean(axis=1)
    return abs(direct - symmetry.reflect_entries(transposed)).mean(axis=1), np.maximum(
        scale, np.median(scale)
    )
