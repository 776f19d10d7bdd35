"""The partition of rows or columns into blocks."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..backend import Device, DeviceArray


class Blocking:
    """Block sizes along one axis. `sizes` and `offsets` are on the device, `host_*` on the host."""

    def __init__(self, sizes: Any, device: Device) -> None:
        size_array = device.to_host(sizes)
        if size_array.ndim != 1 or (
            size_array.size and (size_array.dtype.kind not in "iu" or size_array.min() < 1)
        ):
            raise ValueError("block sizes must be a list of positive integers, or a pair of such lists")
        if len(size_array) >= 2**31:
            raise ValueError(f"there are {len(size_array)} blocks along one axis, but the limit is 2^31 - 1")
        offsets = np.zeros(len(size_array) + 1, np.int64)
        np.cumsum(size_array, out=offsets[1:], dtype=np.int64)
        self._set_offsets(offsets, device)

    def _set_offsets(self, offsets: np.ndarray, device: Device) -> None:
        self.device, self.host_offsets = device, offsets
        self.host_sizes = sizes = offsets[1:] - offsets[:-1]
        sizes.setflags(write=False)
        self.count, self.length = len(sizes), offsets.item(-1)
        self.max_size = sizes.item(sizes.argmax()) if self.count else 1
        self.is_uniform = self.length == self.count * self.max_size
        self.mean = self.length / self.count if self.count else 1.0

    @functools.cached_property
    def sizes(self) -> DeviceArray:
        return self.device.asarray(self.host_sizes.copy())

    @functools.cached_property
    def offsets(self) -> DeviceArray:
        return self.device.asarray(self.host_offsets)

    @functools.cached_property
    def dominant_size(self) -> int:
        """The block size that covers the most rows."""
        return int(np.bincount(self.host_sizes, self.host_sizes).argmax()) if self.count else 1

    def get_sizes(self, indices: DeviceArray) -> DeviceArray:
        if self.is_uniform:
            return self.device.xp.full(len(indices), self.max_size, np.int64)
        return self.sizes[indices]

    def find_blocks(self, indices: DeviceArray) -> DeviceArray:
        return self.device.xp.searchsorted(self.offsets, indices, side="right") - 1

    def crop(self, entries: range) -> tuple[Blocking, slice]:
        """Return the blocking of a range of `entries`, and the blocks of this one that it overlaps."""
        if len(entries) == self.length:
            return self, slice(0, self.count)
        first = last = 0
        if entries:
            first = int(self.host_offsets.searchsorted(entries.start, "right")) - 1
            last = int(self.host_offsets.searchsorted(entries.stop))
        offsets = self.host_offsets[first : last + 1] - entries.start
        offsets[0], offsets[-1] = 0, len(entries)
        result = Blocking.__new__(Blocking)
        result._set_offsets(offsets, self.device)
        return result, slice(first, last)

    def refine_with(self, other: Blocking) -> Blocking:
        """Return the blocking that has the block boundaries of both this one and `other`."""
        return Blocking(np.diff(np.union1d(self.host_offsets, other.host_offsets)), self.device)

    def limit_sizes(self, limit: int) -> Blocking:
        """Split each block larger than `limit` into blocks of that size and a remainder."""
        part_counts = -(-self.host_sizes // limit)
        sizes = np.full(part_counts.sum(), limit)
        sizes[np.cumsum(part_counts) - 1] = self.host_sizes - (part_counts - 1) * limit
        return Blocking(sizes, self.device)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Blocking) and np.array_equal(self.host_sizes, other.host_sizes)
        )

    def __repr__(self) -> str:
        return np.array2string(self.host_sizes, separator=", ", threshold=8, edgeitems=4)
