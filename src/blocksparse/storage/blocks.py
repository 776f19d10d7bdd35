"""A list of blocks that views an array of entries."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..backend import Device, DeviceArray, has_all
from .blocking import Blocking
from .codec import CodecKernels, get_codec_kernels
from .indexing import compute_indptr, exclusive_scan, expand_counts, sort_unique
from .kernels import BlockKernels, get_block_kernels


@dataclass(frozen=True, eq=False)
class Blocks:
    """Entry (r, c) of block b is `data[offsets[b] + r * strides[b] + c]`.

    With a negative stride it is `data[offsets[b] + r - c * strides[b]]`, so selecting, sorting, splitting
    and transposing copy no entries. A matrix keeps its blocks sorted by (row, column) and packed: row-major
    and contiguous. Arrays are never changed once they are shared. All indices are int64.
    """

    row_blocking: Blocking
    col_blocking: Blocking
    rows: DeviceArray
    cols: DeviceArray
    offsets: DeviceArray
    strides: DeviceArray
    data: Any  # a `DeviceArray`, or the `Panels` of `EncodedBlocks`

    @classmethod
    def allocate(
        cls, row_blocking: Blocking, col_blocking: Blocking, rows: DeviceArray, cols: DeviceArray, dtype: Any
    ) -> Blocks:
        """Allocate uninitialised packed blocks, in the spill storage if the device is full."""
        offsets, widths, length = _compute_packed_layout(row_blocking, col_blocking, rows, cols)
        data = row_blocking.device.budget.allocate_or_spill(length, dtype)
        return cls(row_blocking, col_blocking, rows, cols, offsets, widths, data)

    @classmethod
    def allocate_for_keys(
        cls, row_blocking: Blocking, col_blocking: Blocking, keys: DeviceArray, dtype: Any
    ) -> Blocks:
        """Like `allocate`, with the block positions given as `keys`."""
        rows, cols = row_blocking.device.xp.divmod(keys, max(col_blocking.count, 1))
        return cls.allocate(row_blocking, col_blocking, rows, cols, dtype)

    @classmethod
    def from_packed(
        cls,
        row_blocking: Blocking,
        col_blocking: Blocking,
        rows: DeviceArray,
        cols: DeviceArray,
        data: DeviceArray,
    ) -> Blocks:
        offsets, widths, length = _compute_packed_layout(row_blocking, col_blocking, rows, cols)
        if length != len(data):
            raise ValueError(f"the blocks require {length} entries, but data has {len(data)}")
        return cls(row_blocking, col_blocking, rows, cols, offsets, widths, data)

    @classmethod
    def from_dense(cls, row_blocking: Blocking, col_blocking: Blocking, array: DeviceArray) -> Blocks:
        """View every block of a C-contiguous `array`."""
        xp = row_blocking.device.xp
        rows, cols = xp.divmod(xp.arange(row_blocking.count * col_blocking.count), max(col_blocking.count, 1))
        return cls(row_blocking, col_blocking, rows, cols, rows, rows, array).view_dense(array)

    @classmethod
    def make_empty(cls, row_blocking: Blocking, col_blocking: Blocking, dtype: Any) -> Blocks:
        no_indices = row_blocking.device.xp.empty(0, np.int64)
        return cls.allocate(row_blocking, col_blocking, no_indices, no_indices, dtype)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def device(self) -> Device:
        return self.row_blocking.device

    @property
    def blockings(self) -> tuple[Blocking, Blocking]:
        return self.row_blocking, self.col_blocking

    @property
    def kernels(self) -> BlockKernels:
        return get_block_kernels(self.row_blocking.mean * self.col_blocking.mean)

    @property
    def codec(self) -> CodecKernels:
        return get_codec_kernels(self.row_blocking.mean * self.col_blocking.mean)

    @property
    def geometry(self) -> tuple[DeviceArray, ...]:
        """The kernel arguments that locate a block."""
        sizes = self.row_blocking.sizes, self.col_blocking.sizes
        return *sizes, self.rows, self.cols, self.offsets, self.strides

    @property
    def reals(self) -> DeviceArray:
        """The data, with a complex entry as two reals."""
        return self.data.view(self.data.real.dtype)

    @property
    def sizes(self) -> DeviceArray:
        return self.row_blocking.get_sizes(self.rows) * self.col_blocking.get_sizes(self.cols)

    def count_entries(self) -> int:
        if self.row_blocking.is_uniform and self.col_blocking.is_uniform:
            return len(self) * self.row_blocking.max_size * self.col_blocking.max_size
        return int(self.sizes.sum())

    def count_entries_before(self, positions: np.ndarray) -> np.ndarray:
        """Return the number of entries before each block index in `positions`. Both are host arrays."""
        if self.row_blocking.is_uniform and self.col_blocking.is_uniform:
            return positions * self.row_blocking.max_size * self.col_blocking.max_size
        return self.device.to_host(exclusive_scan(self.sizes)[self.device.asarray(positions)])

    @property
    def keys(self) -> DeviceArray:
        """One integer per block, ordered like (row, column)."""
        return self.rows * self.col_blocking.count + self.cols

    @functools.cached_property
    def indptr(self) -> DeviceArray:
        """The index of each block row's first block. The blocks must be sorted."""
        return compute_indptr(self.rows, self.row_blocking.count)

    @functools.cached_property
    def host_indptr(self) -> np.ndarray:
        return self.device.to_host(self.indptr)

    @functools.cached_property
    def norms(self) -> DeviceArray:
        """Frobenius norms, in float64."""
        norms = self.compute_norms()
        if store := self.__dict__.get("_store"):
            store.norms = norms
        return norms

    @property
    def has_norms(self) -> bool:
        return "norms" in self.__dict__

    def cache_norms_in(self, store: Any) -> Self:
        """Save the norms as `store.norms` when they are computed, so that they outlive this view."""
        self.__dict__["_store"] = store
        return self

    def compute_norms(self) -> DeviceArray:
        norms = self.device.xp.empty(len(self))
        parts = 2 if self.data.dtype.kind == "c" else 1
        self.kernels.norms(self.device, len(self), *self.geometry, self.reals, parts, norms)
        return norms

    def with_norms(self, norms: DeviceArray) -> Self:
        self.__dict__["norms"] = norms
        return self

    def copy_norms_from(self, other: Blocks, index: Any = slice(None)) -> Self:
        """Reuse the norms of `other[index]`, the same blocks, if they have been computed."""
        return self.with_norms(other.norms[index]) if other.has_norms else self

    @property
    def T(self) -> Self:
        index = self.col_blocking, self.row_blocking, self.cols, self.rows, self.offsets, -self.strides
        return type(self)(*index, *self._take_values(slice(None))).copy_norms_from(self)

    def take(self, index: Any) -> Self:
        """Return a view of the blocks at `index`, an integer array or a slice."""
        arrays = self.rows[index], self.cols[index], self.offsets[index], self.strides[index]
        return type(self)(*self.blockings, *arrays, *self._take_values(index)).copy_norms_from(self, index)

    def _take_values(self, index: Any) -> tuple[Any, ...]:
        return (self.data,)

    def where(self, mask: DeviceArray) -> Self:
        index = self.device.xp.flatnonzero(mask)
        return self if len(index) == len(self) else self.take(index)

    def is_above(self, eps: float) -> DeviceArray:
        """Return a mask that is False for zero blocks and norms under `eps`, and True for NaN."""
        return ~(self.norms < max(eps, 5e-324))

    def filter_by_norm(self, eps: float) -> Self:
        return self.where(self.is_above(eps))

    def sort_by_key(self) -> Self:
        keys = self.keys
        return self if has_all(keys[1:] > keys[:-1]) else self.take(keys.argsort())

    def view_dense(self, array: DeviceArray) -> Blocks:
        """Return the same block positions as a view of a dense C-contiguous `array`."""
        stride = self.col_blocking.length
        offsets = self.row_blocking.offsets[self.rows] * stride + self.col_blocking.offsets[self.cols]
        strides = self.device.xp.full(len(self), stride, np.int64)
        return Blocks(*self.blockings, self.rows, self.cols, offsets, strides, array.reshape(-1))

    def copy_to(self, target: Blocks, scale: complex = 1.0) -> None:
        """Copy each block, times `scale`, to the corresponding block of `target`, which is not transposed."""
        factor = complex(scale) if target.data.dtype.kind == "c" else float(scale.real)
        output = target.offsets, target.strides, target.data
        self.kernels.copy(self.device, len(self), *self.geometry, self.data, *output, factor)

    def pack(self, scale: complex = 1.0, dtype: Any = None) -> Blocks:
        """Return a packed copy, in the same order."""
        copy = Blocks.allocate(*self.blockings, self.rows, self.cols, dtype or self.data.dtype)
        self.copy_to(copy, scale)
        return copy.copy_norms_from(self) if scale == 1.0 and copy.data.dtype == self.data.dtype else copy

    def decode(self) -> Blocks:
        """Return the blocks as a view of one array of entries."""
        return self

    def with_data(self, data: DeviceArray) -> Blocks:
        return replace(self, data=data)

    def to_dense(self) -> DeviceArray:
        array = self.device.xp.zeros((self.row_blocking.length, self.col_blocking.length), self.data.dtype)
        self.copy_to(self.view_dense(array))
        return array

    def locate_entries(self, rows: DeviceArray, cols: DeviceArray) -> DeviceArray:
        """Return the offset of the matrix's entry (`rows[i]`, `cols[i]`), which lies in block i."""
        row_offset = rows - self.row_blocking.offsets[self.rows]
        col_offset = cols - self.col_blocking.offsets[self.cols]
        return self.offsets + self.device.xp.where(
            self.strides > 0, row_offset * self.strides + col_offset, row_offset - col_offset * self.strides
        )

    def view_sub_blocks(
        self, row_blocking: Blocking, col_blocking: Blocking, rows: DeviceArray, cols: DeviceArray
    ) -> Blocks:
        """View the sub-block (`rows[i]`, `cols[i]`) of a finer blocking within each block i."""
        offsets = self.locate_entries(row_blocking.offsets[rows], col_blocking.offsets[cols])
        index = row_blocking, col_blocking, rows, cols, offsets, self.strides
        return type(self)(*index, *self._take_values(slice(None)))

    def refine_blocking(self, row_blocking: Blocking, col_blocking: Blocking) -> Blocks:
        """Return the same entries in a finer blocking, unsorted."""
        first_rows = row_blocking.find_blocks(self.row_blocking.offsets)
        first_cols = col_blocking.find_blocks(self.col_blocking.offsets)
        heights = (first_rows[1:] - first_rows[:-1])[self.rows]
        widths = (first_cols[1:] - first_cols[:-1])[self.cols]
        parents, sub_indices = expand_counts(heights * widths)
        row_offset, col_offset = self.device.xp.divmod(sub_indices, widths[parents])
        parent_blocks = self.take(parents)
        rows, cols = first_rows[parent_blocks.rows] + row_offset, first_cols[parent_blocks.cols] + col_offset
        return parent_blocks.view_sub_blocks(row_blocking, col_blocking, rows, cols)

    def coarsen_blocking(self, row_blocking: Blocking, col_blocking: Blocking) -> Blocks:
        """Return the same entries in a coarser blocking, sorted and packed."""
        xp = self.device.xp
        rows = row_blocking.find_blocks(self.row_blocking.offsets)[self.rows]
        cols = col_blocking.find_blocks(self.col_blocking.offsets)[self.cols]
        keys = rows * col_blocking.count + cols
        unique_keys = sort_unique(keys)
        result = Blocks.allocate_for_keys(row_blocking, col_blocking, unique_keys, self.data.dtype)
        result.data.fill(0)
        parents = result.take(xp.searchsorted(unique_keys, keys))
        self.copy_to(parents.view_sub_blocks(*self.blockings, self.rows, self.cols))
        return result


def _compute_packed_layout(
    row_blocking: Blocking, col_blocking: Blocking, rows: DeviceArray, cols: DeviceArray
) -> tuple[DeviceArray, DeviceArray, int]:
    """Return the offsets and strides of packed blocks, and their total number of entries."""
    widths = col_blocking.get_sizes(cols)
    if row_blocking.is_uniform and col_blocking.is_uniform:  # avoids a GPU synchronisation
        size = row_blocking.max_size * col_blocking.max_size
        return row_blocking.device.xp.arange(len(rows)) * size, widths, len(rows) * size
    offsets = exclusive_scan(row_blocking.sizes[rows] * widths)
    return offsets[:-1], widths, int(offsets[-1])


def merge_blocks(parts: Sequence[Blocks]) -> Blocks:
    """Return a sorted and packed copy of the blocks of all `parts`."""
    first = parts[0]
    if len(parts) == 1:
        return first.sort_by_key().pack()
    xp = first.device.xp
    rows, cols = xp.concatenate([p.rows for p in parts]), xp.concatenate([p.cols for p in parts])
    order = (rows * first.col_blocking.count + cols).argsort()
    result = Blocks.allocate(*first.blockings, rows[order], cols[order], first.data.dtype)
    destinations = xp.empty_like(order)
    destinations[order] = xp.arange(len(order))
    start = 0
    for part in parts:
        part.copy_to(result.take(destinations[start : start + len(part)]))
        start += len(part)
    if all(part.has_norms and part.data.dtype == result.data.dtype for part in parts):
        result.with_norms(xp.concatenate([part.norms for part in parts])[order])
    return result
