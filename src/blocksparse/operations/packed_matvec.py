"""The product of packed rows and dense vectors on the CPU, which reads a stored triangle only once."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..backend import (
    DeviceArray,
    Kernel,
    device_function,
    kernel,
    local_array,
    simd_array,
    simd_load,
    simd_store,
    unsigned,
)
from ..storage import SparsityPattern, Symmetry
from ..storage.packed_rows import PackedRows, get_block_offset, get_unrolled_size, locate_block

MIN_PART_ENTRIES = 200_000  # less work does not amortise waking a thread
# The parts do not depend on the thread count, so neither does the rounding of their sum.
MAX_PART_COUNT = 32
MIN_ENTRIES_PER_SUM = 32  # of a part, per entry of its private result
ROWS_PER_PASS = 32
PANEL_STEP = 8  # columns; this is `SIMD_WIDTH` on the CPU


class PackedOperator:
    """Applies this rank's blocks of A, or of its transpose, in double precision."""

    def __init__(
        self, rows: PackedRows, pattern: SparsityPattern, symmetry: Symmetry, transpose: bool
    ) -> None:
        self._rows, self._symmetry, self._transpose = rows, symmetry, transpose
        self._device = pattern.row_blocking.device
        self._size = get_unrolled_size(pattern.row_blocking, pattern.col_blocking)
        self._height = (pattern.col_blocking if transpose else pattern.row_blocking).length
        self._is_real = rows.data.dtype.kind == "f"

    def __call__(self, x: Any) -> Any:
        """Multiply a vector or a panel, which is complex if the matrix is."""
        if x.dtype.kind == "c" and self._is_real:
            panel = np.ascontiguousarray(x[:, None] if x.ndim == 1 else x, complex).view(float)
            return np.ascontiguousarray(self(panel)).view(complex).reshape(self._height, *x.shape[1:])
        if x.ndim == 1:
            return self._apply_symmetry(np.ascontiguousarray(x, float if self._is_real else complex), 1)
        count = x.shape[1]
        if not self._is_real or count < 2:
            columns = [self(column) for column in x.T]
            return np.stack(columns, axis=1) if count else np.empty((self._height, 0), x.dtype)
        width = count + -count % PANEL_STEP
        if width > count:
            x, unpadded = np.zeros((len(x), width)), x
            x[:, :count] = unpadded
        result = self._apply_symmetry(np.ascontiguousarray(x, float).reshape(-1), width)
        return np.ascontiguousarray(result.reshape(self._height, width)[:, :count])

    def _apply_symmetry(self, x: np.ndarray, width: int) -> np.ndarray:
        symmetry = self._symmetry
        if symmetry is Symmetry.GENERAL:
            return self._launch_kernel(x, width, not self._transpose, self._transpose)
        if symmetry is Symmetry.SYMMETRIC:
            return self._launch_kernel(x, width, True, True)
        # The transpose of these is their reflection: conj(A) x = conj(A conj(x)), and (-A) x = -(A x).
        reflected_x = x.conj() if symmetry is Symmetry.HERMITIAN else x
        upper_x, lower_x = (reflected_x, x) if self._transpose else (x, reflected_x)
        upper, lower = (
            self._launch_kernel(upper_x, width, True, False),
            self._launch_kernel(lower_x, width, False, True),
        )
        if self._transpose:
            return symmetry.reflect_entries(upper) + lower
        return upper + symmetry.reflect_entries(lower)

    def _launch_kernel(self, x: np.ndarray, width: int, gathers: bool, scatters: bool) -> np.ndarray:
        """Return the sum of the products with the blocks if `gathers`, and their transposes if `scatters`."""
        entry_count, length = len(self._rows.data), self._height * width
        part_count = min(entry_count * width // MIN_PART_ENTRIES, MAX_PART_COUNT)
        if scatters:
            part_count = min(part_count, entry_count // (MIN_ENTRIES_PER_SUM * self._height + 1))
        part_count = part_count or 1
        y = np.zeros(part_count * length if scatters else length, x.dtype)
        flags = gathers, scatters, self._symmetry is not Symmetry.GENERAL
        multiply_rows = _make_kernel(self._size, width > 1, self._is_real)
        multiply_rows(
            self._device, part_count, part_count, self._rows, *flags, width, x, y, length * scatters
        )
        return y if len(y) == length else y.reshape(part_count, length).sum(axis=0)


@device_function
def _load_scalar(array: DeviceArray, index: int) -> Any:
    return array[unsigned(index)]


@device_function
def _store_scalar(array: DeviceArray, index: int, value: Any) -> None:
    array[unsigned(index)] = value


@functools.cache
def _make_kernel(size: int, is_panel: bool, is_real: bool) -> Kernel:
    """Return the kernel for blocks of `size`, and for a row-major panel of SIMD vectors or one vector."""
    load, store = (simd_load, simd_store) if is_panel else (_load_scalar, _store_scalar)
    make_array, simd_width = (simd_array, PANEL_STEP) if is_panel else (local_array, 1)
    sum_type = np.float64 if is_real else np.complex128

    # Reordering lets LLVM vectorise the loop over small blocks, whose gathers are slower than scalar loads.
    @kernel(lanes=1, fastmath=size == 0)
    def multiply_rows(
        part: int,
        lane: int,
        part_count: int,
        a: PackedRows,
        gathers: bool,
        scatters: bool,
        is_triangle: bool,
        panel_width: int,
        x: DeviceArray,
        y: DeviceArray,
        part_stride: int,
    ) -> None:
        sums = make_array(ROWS_PER_PASS, sum_type)
        factors = make_array(ROWS_PER_PASS, sum_type)
        row_count, stride = len(a.indptr) - 1, 1
        if is_panel:
            stride = panel_width
        for row in range(part * row_count // part_count, (part + 1) * row_count // part_count):
            first, last = a.indptr[unsigned(row)], a.indptr[unsigned(row + 1)]
            row_offset, height = locate_block(size, a.row_offsets, row)
            diagonal = first if is_triangle and first < last and a.indices[unsigned(first)] == row else -1
            for k in range(0, stride, simd_width):
                y_start = part * part_stride + k
                for first_row in range(0, height, ROWS_PER_PASS):
                    pass_height, pass_offset = min(ROWS_PER_PASS, height - first_row), row_offset + first_row
                    for i in range(pass_height):
                        if gathers:
                            sums[i] = load(y, y_start + (pass_offset + i) * stride)
                        if scatters:
                            factors[i] = load(x, (pass_offset + i) * stride + k)
                    for block in range(first, last):
                        col_offset, width = locate_block(size, a.col_offsets, a.indices[unsigned(block)])
                        start = get_block_offset(size, a.offsets, block, height * width) + first_row * width
                        if gathers:
                            for i in range(pass_height):
                                total = sums[unsigned(i)]
                                for j in range(width):
                                    entry = a.data[unsigned(start + i * width + j)]
                                    total += entry * load(x, (col_offset + j) * stride + k)
                                sums[unsigned(i)] = total
                        if scatters and block != diagonal:
                            for j in range(width):
                                total = load(y, y_start + (col_offset + j) * stride)
                                for i in range(pass_height):
                                    total += a.data[unsigned(start + i * width + j)] * factors[unsigned(i)]
                                store(y, y_start + (col_offset + j) * stride, total)
                    if gathers:
                        for i in range(pass_height):
                            store(y, y_start + (pass_offset + i) * stride, sums[i])

    return multiply_rows
