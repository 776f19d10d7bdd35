"""The positions of the blocks that a rank stores."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import numpy as np

from ..backend import LANES, DeviceArray, kernel, unsigned
from .blocking import Blocking
from .indexing import compute_indptr, exclusive_scan, expand_counts
from .kernels import find_sorted_index

# Up to this count, coordinates take little memory, and expanding them would be much of an operation's time.
MAX_UNCOMPRESSED_BLOCKS = 1 << 18


class SparsityPattern:
    """Sorted block positions, immutable and shared between matrices.

    A large pattern keeps row offsets and 32-bit columns, and expands them while an operation needs them.
    """

    _coordinates: tuple[DeviceArray, ...] = ()
    _csr: tuple[DeviceArray, ...] = ()
    _references: tuple[Any, ...] = ()

    def __init__(
        self, row_blocking: Blocking, col_blocking: Blocking, rows: DeviceArray, cols: DeviceArray
    ) -> None:
        self.row_blocking, self.col_blocking, self.block_count = row_blocking, col_blocking, len(rows)
        if len(rows) > MAX_UNCOMPRESSED_BLOCKS:
            self._compress_coordinates(rows, cols)
        self._keep_coordinates(rows, cols)

    @classmethod
    def from_csr(
        cls, row_blocking: Blocking, col_blocking: Blocking, indptr: DeviceArray, indices: DeviceArray
    ) -> SparsityPattern:
        pattern = cls.__new__(cls)
        pattern.row_blocking, pattern.col_blocking = row_blocking, col_blocking
        pattern.block_count, pattern._csr = len(indices), (indptr, indices)
        return pattern

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._coordinates or self._csr)

    def get_csr(self) -> tuple[DeviceArray, ...]:
        """Return the index of each row's first block, and the column of each block."""
        if not self._csr:
            self._compress_coordinates(*self._coordinates)
        return self._csr

    @functools.cached_property
    def csc(self) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        """The offset of each column, and the row and the index of each block, in column-major order."""
        device, (indptr, cols) = self.row_blocking.device, self.get_csr()
        if device.is_gpu:
            order = cols.argsort()  # stable in CuPy
            rows = self.get_coordinates()[0][order].astype(np.int32)
            return compute_indptr(cols[order], self.col_blocking.count), rows, order
        col_indptr = exclusive_scan(device.xp.bincount(cols, minlength=self.col_blocking.count))
        rows, order = device.allocate(len(cols), np.int32), device.allocate(len(cols), np.int64)
        _sort_by_column(device, 1, indptr, cols, col_indptr.copy(), rows, order)
        return col_indptr, rows, order

    def get_coordinates(self) -> tuple[DeviceArray, DeviceArray]:
        """Return the row and the column of each block, as int64."""
        rows, cols = self._find_coordinates()
        if rows is None or cols is None:
            device = self.row_blocking.device
            rows, cols = (device.allocate(self.block_count, np.int64) for _ in range(2))
            _expand_rows(device, self.row_blocking.count, *self._csr, rows, cols)
            self._keep_coordinates(rows, cols)
        return rows, cols

    def find_blocks(self, rows: DeviceArray, cols: DeviceArray) -> DeviceArray:
        """Return the index of each block (`rows`, `cols`), or -1 if it is absent."""
        device = self.row_blocking.device
        indices = device.xp.empty(len(rows), np.int64)
        _search_row(device, len(rows), *self.get_csr(), rows, cols, indices)
        return indices

    def list_row_blocks(self, span: slice) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        """Return the row, the column and the index of each block in the rows `span`."""
        indptr, cols = self.get_csr()
        rows, indices = _expand_span(indptr, span)
        return rows, cols[indices].astype(np.int64), indices

    def list_column_blocks(self, span: slice) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        """Like `list_row_blocks`, for the columns `span`."""
        col_indptr, rows, order = self.csc
        cols, indices = _expand_span(col_indptr, span)
        return rows[indices].astype(np.int64), cols, order[indices]

    def is_source_of(
        self, row_blocking: Blocking, col_blocking: Blocking, rows: DeviceArray, cols: DeviceArray
    ) -> bool:
        """Return whether the arguments are this pattern's own objects, compared by identity."""
        attributes = self.row_blocking, self.col_blocking, *self._find_coordinates()
        return all(x is y for x, y in zip(attributes, (row_blocking, col_blocking, rows, cols), strict=True))

    def _compress_coordinates(self, rows: DeviceArray, cols: DeviceArray) -> None:
        self._csr = compute_indptr(rows, self.row_blocking.count), cols.astype(np.int32)

    def _keep_coordinates(self, rows: DeviceArray, cols: DeviceArray) -> None:
        if self.block_count > MAX_UNCOMPRESSED_BLOCKS:
            self._references = weakref.ref(rows), weakref.ref(cols)
        else:
            self._coordinates = rows, cols

    def _find_coordinates(self) -> tuple[Any, ...]:
        return self._coordinates or tuple(reference() for reference in self._references) or (None, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return SparsityPattern, (self.row_blocking, self.col_blocking, *self.get_coordinates())


def _expand_span(indptr: DeviceArray, span: slice) -> tuple[DeviceArray, DeviceArray]:
    starts = indptr[span.start : span.stop]
    items, sub_indices = expand_counts(indptr[span.start + 1 : span.stop + 1] - starts)
    return items + span.start, starts[items] + sub_indices


@kernel(lanes=32, grain=100)
def _expand_rows(
    row: int, lane: int, indptr: DeviceArray, indices: DeviceArray, rows: DeviceArray, cols: DeviceArray
) -> None:
    for block in range(indptr[row] + lane, indptr[row + 1], LANES):
        rows[block], cols[block] = row, indices[block]


@kernel(lanes=1, grain=10_000)
def _search_row(
    query: int,
    lane: int,
    indptr: DeviceArray,
    indices: DeviceArray,
    rows: DeviceArray,
    cols: DeviceArray,
    result: DeviceArray,
) -> None:
    result[query] = find_sorted_index(indices, indptr[rows[query]], indptr[rows[query] + 1], cols[query])


@kernel(lanes=1)
def _sort_by_column(
    team: int,
    lane: int,
    indptr: DeviceArray,
    cols: DeviceArray,
    cursors: DeviceArray,
    rows: DeviceArray,
    order: DeviceArray,
) -> None:
    """A counting sort, for one team."""
    for row in range(len(indptr) - 1):
        for block in range(indptr[row], indptr[row + 1]):
            col = unsigned(cols[unsigned(block)])
            index = unsigned(cursors[col])
            rows[index], order[index] = row, block
            cursors[col] += 1
