"""Random access to the elements of a symmetric matrix, for kernels that can need any of them on any rank."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from blocksparse import exclusive_scan
from blocksparse.backend import Device, DeviceArray, HostArray, device_function, kernel, unsigned
from blocksparse.parallel import Communicator
from lsdft.integrals.matrix import AOMatrix
from lsdft.integrals.pattern import BlockPattern
from lsdft.system.structure import System

ABSENT = -1


class TableArrays(NamedTuple):
    """Both triangles of a pattern in CSR form, by atoms. With no `cols`, the matrix is dense.

    Element (i, j) of the matrix, if it is in block k, is at `bases[k] + i * row_strides[k] + j *
    col_strides[k]`. `atoms` has the atom of each function.
    """

    atoms: DeviceArray
    indptr: DeviceArray
    cols: DeviceArray
    bases: DeviceArray
    row_strides: DeviceArray
    col_strides: DeviceArray


@device_function
def find_entry(table: TableArrays, row: int, column: int, hint: int) -> tuple[int, int]:
    """Return an element's index or `ABSENT`, and the `hint` for the next one in `row`: at first `ABSENT`."""
    if len(table.cols) == 0:
        return int(row * len(table.atoms) + column), int(hint)
    row_atom, atom = table.atoms[unsigned(row)], table.atoms[unsigned(column)]
    low, high, block = int(table.indptr[row_atom]), int(table.indptr[row_atom + 1]), int(hint)
    if block < low or table.cols[unsigned(block)] != atom:
        while high - low > 1:
            middle = (low + high) >> 1
            if table.cols[unsigned(middle)] <= atom:
                low = middle
            else:
                high = middle
        block = low
    k = unsigned(block)
    entry = table.bases[k] + row * table.row_strides[k] + column * table.col_strides[k]
    return int(entry if table.cols[k] == atom else ABSENT), block


@kernel(lanes=1, grain=4096)
def _find_entries(
    team: int, lane: int, table: TableArrays, rows: DeviceArray, columns: DeviceArray, entries: DeviceArray
) -> None:
    entry, _ = find_entry(table, int(rows[team]), int(columns[team]), int(ABSENT))
    entries[team] = entry


class BlockTable:
    """The layout of a flat array of `size` elements, with `sizes[atom]` functions on each atom.

    It has the blocks of all ranks of `pattern` and a last element for `ABSENT`, which is zero in a gathered
    matrix. With no `pattern` it is the square matrix. The constructor is collective.
    """

    def __init__(
        self, device: Device, ranks: Communicator, sizes: HostArray, pattern: BlockPattern | None
    ) -> None:
        self.device, self._ranks, self._sizes, self._pattern = device, ranks, sizes, pattern
        self.is_dense, self.function_count = pattern is None, int(sizes.sum())
        parts = [np.empty((2, 0))]
        if pattern is not None:
            parts = ranks.allgather(np.stack([device.to_host(x) for x in (pattern.rows, pattern.cols)]))
        self.rows, self.cols = np.concatenate(parts, axis=1).astype(np.int64)
        self.offsets = exclusive_scan(sizes[self.rows] * sizes[self.cols])
        self.size = self.function_count**2 if self.is_dense else int(self.offsets[-1]) + 1
        start, stop = (sum(x.shape[1] for x in parts[:k]) for k in (ranks.rank, ranks.rank + 1))
        self._local_entries = slice(int(self.offsets[start]), int(self.offsets[stop]))

    @cached_property
    def arrays(self) -> TableArrays:
        sizes, first_functions = self._sizes, exclusive_scan(self._sizes)
        is_mirrored, widths = self.rows != self.cols, sizes[self.cols]
        bases = self.offsets[:-1] - first_functions[self.rows] * widths - first_functions[self.cols]
        stored = np.stack([self.rows, self.cols, bases, widths, np.ones_like(widths)])
        blocks = np.concatenate([stored, stored[[1, 0, 2, 4, 3]][:, is_mirrored]], axis=1)
        rows, *fields = blocks[:, np.lexsort(blocks[1::-1])]
        atoms, indptr = np.repeat(np.arange(len(sizes)), sizes), rows.searchsorted(np.arange(len(sizes) + 1))
        return TableArrays(*map(self.device.asarray, (atoms, indptr, *fields)))

    def find_entries(self, rows: DeviceArray, columns: DeviceArray) -> DeviceArray:
        """Return the indices of the elements at the functions `rows` and `columns`, of equal shape."""
        if self.is_dense:
            return rows.astype(np.int64) * self.function_count + columns
        entries = self.device.xp.empty(rows.shape, np.int64)
        _find_entries(self.device, entries.size, self.arrays, rows.ravel(), columns.ravel(), entries.ravel())
        return entries % self.size

    def gather_matrix(self, matrix: AOMatrix) -> DeviceArray:
        """Collective. Return the flat array of `matrix`, read-only."""
        if self.is_dense:
            return self.device.asarray(matrix.to_dense()).ravel()
        values = self.device.xp.zeros(self.size)
        values[self._local_entries] = matrix.to_packed()
        return self._ranks.sum(values, overwrite=True)

    def reduce_matrix(self, values: DeviceArray) -> DeviceArray:
        """Collective. Return M + M^T, dense or packed, where M is the sum of the ranks' `values`.

        `values` may be modified.
        """
        total, pattern = self._ranks.sum(values, overwrite=True), self._pattern
        if pattern is None:
            square = total.reshape(self.function_count, -1)
            return square + square.T
        packed, diagonal = total[self._local_entries].copy(), pattern.diagonal_indices
        sizes = self._sizes[pattern.diagonal_atoms]
        block = np.repeat(np.arange(len(sizes)), sizes**2)
        starts = exclusive_scan(sizes**2)[block]
        rows, columns = np.divmod(np.arange(len(block)) - starts, sizes[block])
        packed[diagonal] += packed[diagonal[self.device.asarray(starts + columns * sizes[block] + rows)]]
        return packed


def make_block_table(device: Device, system: System, matrix: AOMatrix) -> BlockTable:
    """Collective. Return the table of a dense `matrix`, or else of its blocks within the overlap's range."""
    return BlockTable(device, system.ranks, system.block_sizes, None if matrix.is_dense else matrix.pattern)
