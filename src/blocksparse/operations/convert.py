"""Conversions of dtype, device, symmetry and distribution, and transposition."""

from typing import Any

import numpy as np

from ..backend import Device, get_memory_limit
from ..parallel.distribution import broadcast_blocks
from ..parallel.partition import choose_distribution
from ..storage import Blocking, Blocks, EncodedBlocks, Symmetry, merge_blocks
from ..storage.elementwise import apply_ufunc
from ..storage.packed_rows import PackedRows, copy_range
from . import construct
from .base import StoredMatrix

MAX_SERIAL_ENTRIES, MAX_SERIAL_BLOCK_SIZE = 1 << 19, 4  # beyond both, threads gain more than indices cost
MIN_SHARED_BYTES = 1 << 22  # a smaller matrix is copied faster than its index is rebuilt


def change_dtype[M: StoredMatrix](a: M, dtype: Any) -> M:
    dtype = construct.validate_dtype(dtype)
    if dtype == a.dtype:
        return a.copy()
    if a.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError("a real dtype would discard the imaginary part: use `.real` first")
    local = a.local
    if isinstance(local, EncodedBlocks):
        return a.with_blocks(local.pack(dtype=dtype))
    return a.with_blocks(local.with_data(apply_ufunc("positive", dtype, local.data)))


def move_to_device[M: StoredMatrix](a: M, device: Device) -> M:
    if device == a.device:
        return a.copy()
    local, blockings = a.local, (Blocking(a.row_sizes, device), Blocking(a.col_sizes, device))
    rows, cols = device.asarray(local.rows), device.asarray(local.cols)
    if not isinstance(local, EncodedBlocks):
        return a.with_blocks(Blocks.from_packed(*blockings, rows, cols, device.asarray(local.data)))
    panels = local.data.copy_to_device(device)
    locations, strides, scales = map(device.asarray, (local.offsets, local.strides, local.scales))
    return a.with_blocks(EncodedBlocks(*blockings, rows, cols, locations, strides, panels, scales))


def share_panels[M: StoredMatrix](a: M) -> M:
    """Return `a` such that, if it is large and real, its multiples and shifts share its memory."""
    if a.dtype.kind != "f" or a.store.panels.nbytes < MIN_SHARED_BYTES:
        return a.copy()
    return a.with_blocks(a.store.get_encoded_blocks(a.pattern))


def get_copyable_rows(a: StoredMatrix, row_count: int, needs_transposes: bool) -> PackedRows | None:
    """Return the rows of `a` if `copy_range` is the fastest way to copy `row_count` of them.

    It runs on one thread, and does not reflect entries, communicate or spill.
    """
    if (needs_transposes and not a.symmetric) or a.ranks.size > 1 or get_memory_limit() is not None:
        return None
    source, blocking = a.get_packed_rows(), a.pattern.row_blocking
    is_small = source and len(source.data) * row_count <= MAX_SERIAL_ENTRIES * blocking.length
    return source if is_small or blocking.mean <= MAX_SERIAL_BLOCK_SIZE else None


def make_general[M: StoredMatrix](a: M) -> M:
    if not a.symmetry:
        return a.copy()
    if source := get_copyable_rows(a, a.shape[0], True):
        blocking, entries = a.blockings[0], range(a.shape[0])
        rows = copy_range(source, a.pattern, True, [entries] * 2, [blocking.crop(entries)] * 2)
        return a.from_packed_rows(rows, blocking, blocking, Symmetry.GENERAL, a.distribution)
    return a.assemble_blocks(a.symmetry.expand_triangle(a.local), Symmetry.GENERAL, a.distribution)


def redistribute[M: StoredMatrix](a: M, comm: Any) -> M:
    if construct.resolve_communicator(comm) is not a.ranks:
        raise ValueError("a matrix can only be redistributed among its own ranks")
    local = a.local
    distribution = choose_distribution(local, a.symmetry, comm)
    return a.copy() if distribution == a.distribution else a.assemble_blocks(local, a.symmetry, distribution)


def gather_matrix[M: StoredMatrix](a: M, root: int | None = None) -> M | None:
    if root is not None and not 0 <= root < a.ranks.size:
        raise ValueError(f"there is no rank {root}: root must be less than {a.ranks.size}")
    if a.ranks.size == 1:
        return a.copy()
    receivers = range(a.ranks.size) if root is None else range(root, root + 1)
    blocks = merge_blocks(broadcast_blocks(a.ranks, a.local, receivers))
    if a.ranks.rank not in receivers:
        return None
    return type(a)(blocks, a.symmetry, choose_distribution(blocks, a.symmetry, None))


def transpose_matrix[M: StoredMatrix](a: M) -> M:
    if a.symmetry is Symmetry.SYMMETRIC:
        return a.copy()
    local, width = a.local, len(a.col_sizes)
    if a.symmetry and isinstance(local, EncodedBlocks):
        return a.with_blocks(local.scale(-1.0))
    if a.symmetry:
        return a.with_blocks(local.with_data(a.symmetry.reflect_entries(local.data)))
    distribution = a.distribution if len(a.row_sizes) == width else a.distribution.T
    # The rows are in order already, and short integers get a radix sort. The GPU compiles for each type.
    index_type = np.int32 if a.device.is_gpu else np.min_scalar_type(width)
    order = a.device.xp.argsort(local.cols.astype(index_type), kind="stable")
    return a.assemble_blocks(local.take(order).T, a.symmetry, distribution)


def conjugate_matrix[M: StoredMatrix](a: M) -> M:
    if a.dtype.kind != "c":
        return a.copy()
    local = a.local
    return a.with_blocks(
        local.with_data(apply_ufunc("conjugate", a.dtype, local.data)).copy_norms_from(local)
    )


def take_adjoint[M: StoredMatrix](a: M) -> M:
    return a.copy() if a.hermitian else conjugate_matrix(transpose_matrix(a))


def take_real_part[M: StoredMatrix](a: M) -> M:
    if a.dtype.kind != "c":
        return a.copy()
    local = a.local
    data = apply_ufunc("positive", local.data.real.dtype, local.data.real)
    return a.with_blocks(local.with_data(data), Symmetry.parse(a.symmetry, data.dtype))
