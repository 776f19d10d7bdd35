"""Spill storage: memory outside the budget that the device's kernels can still address."""

from __future__ import annotations

import mmap
import os
import shutil
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import host_memory

ALIGNMENT = 512
MIN_SLAB_BYTES = 1 << 26
MAX_SLAB_BYTES = 1 << 32
HOST_MARGIN = 0.05  # fraction of the host's memory that is never pinned


@dataclass
class Slab:
    """One mapping, with its unused (offset, size) extents in ascending order."""

    memory: Any
    address: int
    size: int
    free_extents: list[tuple[int, int]]

    def allocate_extent(self, size: int) -> int | None:
        """Reserve `size` bytes in the first extent that fits. Return their offset, or None."""
        for index, (offset, length) in enumerate(self.free_extents):
            if length >= size:
                self.free_extents[index : index + 1] = [(offset + size, length - size)] * (length > size)
                return offset
        return None

    def free_extent(self, offset: int, size: int) -> None:
        extents: list[tuple[int, int]] = []
        for start, length in sorted([*self.free_extents, (offset, size)]):
            if extents and sum(extents[-1]) == start:
                extents[-1] = extents[-1][0], extents[-1][1] + length
            else:
                extents.append((start, length))
        self.free_extents = extents


class SpillStorage(ABC):
    """Arrays in slabs that are reused, because pinning or mapping memory is slower than filling it."""

    def __init__(self) -> None:
        self._slabs: list[Slab] = []
        # Finalizers can run at any allocation, also inside `allocate`, so they only append here.
        self._released: list[tuple[Slab, int, int]] = []
        self._lock = threading.RLock()

    def allocate(self, length: int, dtype: Any) -> Any:
        """Allocate an uninitialised 1-D array of the device's array type."""
        size = -(-max(length, 1) * np.dtype(dtype).itemsize // ALIGNMENT) * ALIGNMENT
        with self._lock:
            self._collect_extents()
            for slab in self._slabs:
                if (offset := slab.allocate_extent(size)) is not None:
                    break
            else:
                slab = self._add_slab(size)
                offset = slab.allocate_extent(size) or 0
        array, owner = self._wrap_extent(slab, offset, length, dtype)
        weakref.finalize(owner, self._released.append, (slab, offset, size))
        return array

    @property
    def mapped_bytes(self) -> int:
        return sum(slab.size for slab in self._slabs)

    def contains_address(self, address: int) -> bool:
        return any(0 <= address - slab.address < slab.size for slab in self._slabs)

    def get_free_bytes(self) -> int:
        with self._lock:
            self._collect_extents()
            unused_bytes = sum(size for slab in self._slabs for _, size in slab.free_extents)
        return unused_bytes + self._get_unmapped_bytes()

    def release_unused_slabs(self) -> None:
        with self._lock:
            self._collect_extents()
            self._slabs = [slab for slab in self._slabs if slab.free_extents != [(0, slab.size)]]

    def _collect_extents(self) -> None:
        while self._released:
            slab, offset, size = self._released.pop()
            slab.free_extent(offset, size)

    def _add_slab(self, min_size: int) -> Slab:
        mapped_bytes = self.mapped_bytes
        self.release_unused_slabs()
        free_bytes = self._get_unmapped_bytes() // ALIGNMENT * ALIGNMENT
        if min_size > free_bytes:
            raise MemoryError(f"cannot spill {min_size:,} bytes: {free_bytes:,} are free in {self}")
        size = min(max(min_size, MIN_SLAB_BYTES, min(mapped_bytes, MAX_SLAB_BYTES)), free_bytes)
        self._slabs.append(Slab(*self._map_memory(size), size, [(0, size)]))
        return self._slabs[-1]

    @abstractmethod
    def _get_unmapped_bytes(self) -> int: ...

    @abstractmethod
    def _map_memory(self, size: int) -> tuple[Any, int]:
        """Map `size` bytes. Return the object that owns the mapping, and its address."""

    @abstractmethod
    def _wrap_extent(self, slab: Slab, offset: int, length: int, dtype: Any) -> tuple[Any, Any]:
        """Return an array over the extent, and an object that lives as long as any view of it."""


class FileStorage(SpillStorage):
    """For the CPU: unlinked temporary files, whose pages the operating system can reclaim."""

    def _get_unmapped_bytes(self) -> int:
        return shutil.disk_usage(tempfile.gettempdir()).free

    def _map_memory(self, size: int) -> tuple[Any, int]:
        with tempfile.TemporaryFile() as file:
            # A write to a sparse file on a full disk would end the process with SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
            memory = mmap.mmap(file.fileno(), size)
        return memory, np.frombuffer(memory, np.uint8).ctypes.data

    def _wrap_extent(self, slab: Slab, offset: int, length: int, dtype: Any) -> tuple[Any, Any]:
        array = np.frombuffer(slab.memory, dtype, length, offset)
        return array, array

    def __str__(self) -> str:
        return tempfile.gettempdir()


@dataclass(eq=False)
class _ExtentOwner:
    slab: Slab


class PinnedStorage(SpillStorage):
    """For the GPU: pinned host memory, which unified addressing maps into the GPU's address space."""

    def _get_unmapped_bytes(self) -> int:
        return max(0, host_memory.get_free_bytes() - int(HOST_MARGIN * host_memory.get_total_bytes()))

    def _map_memory(self, size: int) -> tuple[Any, int]:
        import cupy

        memory = cupy.cuda.PinnedMemory(size, cupy.cuda.runtime.hostAllocMapped)
        return memory, memory.ptr

    def _wrap_extent(self, slab: Slab, offset: int, length: int, dtype: Any) -> tuple[Any, Any]:
        import cupy

        owner, size = _ExtentOwner(slab), length * np.dtype(dtype).itemsize
        memory = cupy.cuda.UnownedMemory(slab.address + offset, size, owner, cupy.cuda.get_device_id())
        return cupy.ndarray(length, dtype, cupy.cuda.MemoryPointer(memory, 0)), owner

    def __str__(self) -> str:
        return "host memory"
