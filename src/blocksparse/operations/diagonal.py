"""The diagonal and the block diagonal."""

from typing import Any

import numpy as np

from ..backend import DeviceArray, has_any
from ..storage import Blocks, EncodedBlocks, Symmetry, merge_stored_blocks
from ..storage.elementwise import apply_ufunc, copy_onto_pattern
from ..storage.indexing import expand_counts
from . import arithmetic
from .base import StoredMatrix


def _locate_diagonal(blocks: Blocks) -> tuple[DeviceArray, DeviceArray]:
    """Return the matrix row and the data offset of each diagonal entry of packed `blocks`."""
    if blocks.row_blocking != blocks.col_blocking:
        raise ValueError(
            f"the operation needs a square matrix with square diagonal blocks, but the block sizes are "
            f"{blocks.row_blocking} and {blocks.col_blocking}"
        )
    diagonal = blocks.where(blocks.rows == blocks.cols)
    block, step = expand_counts(diagonal.strides)
    rows = blocks.row_blocking.offsets[diagonal.rows[block]] + step
    return rows, diagonal.offsets[block] + step * (diagonal.strides[block] + 1)


def _find_diagonal_blocks(a: StoredMatrix) -> Blocks:
    index = a.device.xp.arange(min(len(a.row_sizes), len(a.col_sizes)))
    return a.find_blocks(index, index)[0]


def _get_diagonal_entries(a: StoredMatrix) -> tuple[DeviceArray, DeviceArray]:
    """Return the rows and the values of this rank's diagonal entries."""
    blocks = _find_diagonal_blocks(a).decode()
    rows, offsets = _locate_diagonal(blocks)
    return rows, blocks.data[offsets]


def extract_diagonal(a: StoredMatrix) -> DeviceArray:
    rows, entries = _get_diagonal_entries(a)
    values = a.device.xp.zeros(a.shape[0], a.dtype)
    values[rows] = entries
    return a.ranks.sum(values)


def compute_trace(a: StoredMatrix) -> Any:
    total = _get_diagonal_entries(a)[1].sum(dtype=np.result_type(a.dtype, np.float64)).item()
    return a.ranks.sum(total.real if a.hermitian else total)


def extract_block_diagonal[M: StoredMatrix](a: M) -> M:
    return a.with_blocks(_find_diagonal_blocks(a).pack())


def _get_local_diagonal_indices(a: StoredMatrix) -> np.ndarray:
    """Return the indices of the diagonal blocks that this rank owns, stored or not."""
    index = np.arange(min(len(a.row_sizes), len(a.col_sizes)))
    return index if a.ranks.size == 1 else index[a.distribution.get_owner_ranks(index, index) == a.ranks.rank]


def _copy_local_diagonal_blocks(a: StoredMatrix) -> Blocks:
    """Copy the diagonal blocks that this rank owns. Absent ones are zeros."""
    index = a.device.asarray(_get_local_diagonal_indices(a))
    return copy_onto_pattern(_find_diagonal_blocks(a), index, index)


def make_scaled_identity[M: StoredMatrix](a: M, value: complex) -> M:
    blocks = _copy_local_diagonal_blocks(a)
    data = a.device.xp.zeros(len(blocks.data), arithmetic.promote_dtype(a.dtype, value))
    data[_locate_diagonal(blocks)[1]] = value
    hermitian = not value.imag and a.symmetry is not Symmetry.SYMMETRIC
    return a.with_blocks(
        blocks.with_data(data), Symmetry.parse("hermitian" if hermitian else True, data.dtype)
    )


def shift_diagonal[M: StoredMatrix](a: M, value: complex) -> M:
    """Return A + `value` I. An encoded matrix shares its off-diagonal blocks with the result."""
    changes_dtype = arithmetic.promote_dtype(a.dtype, value) != a.dtype
    if changes_dtype or value.imag or a.symmetry is Symmetry.ANTISYMMETRIC:
        return arithmetic.add(a, make_scaled_identity(a, value))
    local = a.local
    if not isinstance(local, EncodedBlocks):
        rows, offsets = _locate_diagonal(local)
        if len(rows) == a.row_sizes[_get_local_diagonal_indices(a)].sum():
            data = apply_ufunc("positive", a.dtype, local.data)
            data[offsets] += a.dtype.type(value)
            return a.with_blocks(local.with_data(data))
    blocks = _copy_local_diagonal_blocks(a)
    blocks.data[_locate_diagonal(blocks)[1]] += a.dtype.type(value.real)
    return _replace_diagonal_blocks(a, blocks)


def replace_diagonal[M: StoredMatrix](a: M, values: Any) -> M:
    values = a.device.asarray(values)
    if values.shape not in ((), (a.shape[0],)):
        raise ValueError(
            f"the diagonal has {a.shape[0]} entries, but the values have the shape {values.shape}"
        )
    if values.dtype.kind == "c" and a.dtype.kind != "c":
        raise TypeError("cannot assign complex values to a real matrix: use `astype` first")
    values = values.astype(a.dtype)
    if has_any(a.symmetry.reflect_entries(values) != values) and not has_any(a.device.xp.isnan(values)):
        raise ValueError(
            f"with this diagonal the matrix would not be {a.symmetry.value}: use `to_general` first"
        )
    blocks = _copy_local_diagonal_blocks(a)
    rows, offsets = _locate_diagonal(blocks)
    blocks.data[offsets] = values[rows] if values.ndim else values
    return _replace_diagonal_blocks(a, blocks)


def replace_block_diagonal[M: StoredMatrix](a: M, other: M) -> M:
    current, replacement = arithmetic.align_operands(extract_block_diagonal(a), extract_block_diagonal(other))
    if (current.symmetry, current.dtype) != (a.symmetry, a.dtype):
        raise ValueError(
            f"a {a.symmetry.value} {a.dtype} matrix cannot be assigned blocks of a {other.symmetry.value} "
            f"{other.dtype} one: convert either with `symmetrised`, `to_general` or `astype`"
        )
    return _replace_diagonal_blocks(a, replacement.local)


def _replace_diagonal_blocks[M: StoredMatrix](a: M, blocks: Blocks) -> M:
    local = a.local
    return a.with_blocks(merge_stored_blocks([local.where(local.rows != local.cols), blocks]))
