"""The product of a matrix and a dense vector or panel, which is replicated on every rank."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..backend import AnyArray, Device, DeviceArray, has_all
from ..operations import construct
from ..operations.base import StoredMatrix
from ..operations.matvec import multiply_vectors
from ..operations.packed_matvec import PackedOperator
from ..parallel import Distribution
from ..storage import Blocks, Symmetry, merge_stored_blocks
from .product import multiply
from .statistics import Statistics

MIN_TILED_COLUMNS = 12  # at this width, the tiled product is faster than one product per vector
MAX_SIMD_COLUMNS = 256
MIN_TILED_BLOCK_SIZE = 8
PANEL_BLOCK = 24


def multiply_array(a: StoredMatrix, dense: Any, transpose: bool = False) -> Any:
    """Return A x, or A^T x with `transpose`, for x = `dense`. It is a NumPy array unless x is on the GPU."""
    x = _promote_array(a, dense)
    height, width = a.shape[::-1] if transpose else a.shape
    if x.ndim not in (1, 2) or len(x) != width:
        raise ValueError(
            f"a matrix of the shape {(height, width)} cannot multiply an array of the shape {x.shape}"
        )
    return copy_to_device_of(dense, Operator(a, transpose)(x))


def copy_to_device_of(argument: Any, result: DeviceArray) -> Any:
    """Return `result` as a NumPy array, unless the caller's `argument` is on the GPU."""
    return result if hasattr(argument, "__cuda_array_interface__") else Device.to_host(result)


def validate_columns(a: StoredMatrix, dense: Any, name: str) -> tuple[DeviceArray, np.dtype]:
    """Return a vector or panel in double precision on the device of `a`, and the type of their product."""
    if isinstance(dense, StoredMatrix) or hasattr(dense, "tocoo"):
        raise TypeError(f"{name} must be a dense array, not {type(dense).__name__}")
    x = _promote_array(a, dense)
    if x.ndim not in (1, 2) or len(x) != a.shape[1]:
        raise ValueError(f"{name} has the shape {x.shape}, but the matrix has the shape {a.shape}")
    if not has_all(a.device.xp.isfinite(x)):
        raise ValueError(f"{name} contains a NaN or an infinity")
    return x.astype(np.result_type(x.dtype, np.float64), copy=False), x.dtype


def sum_entries(a: StoredMatrix, axis: int | None) -> Any:
    """Return the sum of all entries, or a device array of the sums along `axis`."""
    if axis not in (None, 0, 1, -1, -2):
        raise ValueError(f"axis must be None, 0, 1, -1 or -2, not {axis!r}")
    transpose = axis in (0, -2)
    sums = Operator(a, transpose)(a.device.xp.ones(a.shape[not transpose], np.result_type(a.dtype, float)))
    return a.dtype.type(sums.sum().item()) if axis is None else sums.astype(a.dtype)


def _promote_array(a: StoredMatrix, dense: Any) -> DeviceArray:
    """Return `dense` on the device of `a`, in the type of their product."""
    x, dtype = a.device.asarray(dense), a.dtype
    return x if x.dtype == dtype else x.astype(construct.validate_dtype(np.result_type(dtype, x.dtype)))


def make_panel_matrix[M: StoredMatrix](a: M, panel: AnyArray) -> M:
    """Return the dense `panel` as a block matrix whose row blocks match the column blocks of `a`."""
    widths, layout = construct.split_length(panel.shape[1], PANEL_BLOCK), a.distribution
    domains = np.arange(len(widths)) % a.ranks.size
    distribution = Distribution(a.ranks, layout.col_domains, domains, layout.grid)
    return type(a)(*construct.from_dense(panel, (a.col_sizes, widths), False, 0.0, a.device, distribution))


def make_linear_operator(a: StoredMatrix) -> Any:
    from scipy.sparse.linalg import LinearOperator

    operator, transposed = Operator(a.copy()), Operator(a.copy(), transpose=True)

    def apply_matrix(x: np.ndarray) -> np.ndarray:
        return a.device.to_host(operator(_promote_array(a, x)))

    def apply_adjoint(x: np.ndarray) -> np.ndarray:
        return a.device.to_host(transposed(_promote_array(a, np.conj(x)))).conj()

    return LinearOperator(a.shape, apply_matrix, apply_adjoint, apply_matrix, a.dtype, apply_adjoint)


class Operator:
    """A matrix, or its transpose, prepared for many products with vectors or panels on its device."""

    def __init__(self, a: StoredMatrix, transpose: bool = False) -> None:
        self._matrix, self._transpose, rows = a, transpose, a.get_packed_rows()
        self._packed = rows and PackedOperator(rows, a.pattern, a.symmetry, transpose)

    def __call__(self, x: DeviceArray, statistics: Statistics | None = None) -> DeviceArray:
        """Return the product in the type of `x`, which must be complex if the matrix is."""
        a = self._matrix
        if statistics:
            statistics.multiplications += 1
            statistics.flops += self._column_flops * (1 if x.ndim == 1 else x.shape[1])
        if self._packed and (x.ndim == 1 or not _prefers_tiles(a, x.shape[1])):
            product = self._packed(x).astype(x.dtype, copy=False)
        elif x.ndim == 1:
            product = multiply_vectors(self._blocks, x[:, None])[:, 0]
        else:
            product = _multiply_panel(self._blocks, x)
        return a.ranks.sum(product)

    @functools.cached_property
    def _column_flops(self) -> int:
        a = self._matrix
        return (8 if a.dtype.kind == "c" else 2) * a.nnz // a.ranks.size

    @functools.cached_property
    def _blocks(self) -> Blocks:
        blocks = self._matrix.symmetry.expand_triangle(self._matrix.local)
        return blocks.T.sort_by_key() if self._transpose else blocks


def _prefers_tiles(a: StoredMatrix, column_count: int) -> bool:
    """Return whether the tiled product is faster than a `PackedOperator`."""
    min_columns = MIN_TILED_COLUMNS if a.dtype.kind == "c" else MAX_SIMD_COLUMNS
    return column_count >= min_columns and a.blockings[1].mean >= MIN_TILED_BLOCK_SIZE


def _multiply_panel(blocks: Blocks, panel: DeviceArray) -> DeviceArray:
    if panel.shape[1] < MIN_TILED_COLUMNS:
        return multiply_vectors(blocks, panel)
    layout = Distribution.make_contiguous(None, blocks.row_blocking.count, blocks.col_blocking.count)
    left = StoredMatrix(merge_stored_blocks([blocks]), Symmetry.GENERAL, layout)
    return multiply(left, make_panel_matrix(left, panel)).local.to_dense()
