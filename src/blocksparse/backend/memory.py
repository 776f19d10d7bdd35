"""The memory budget of a device, and the arrays that it may spill."""

from __future__ import annotations

import functools
import itertools
import numbers
import resource
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

import numpy as np

from . import host_memory
from .spill import FileStorage, PinnedStorage, SpillStorage

WORKSPACE_FRACTION = 0.3  # of the available bytes, for the temporaries of one operation
GPU_MARGIN_BYTES = 3 << 29  # for the driver's own allocations: code, stacks and library handles
CUDA_ERROR_MEMORY_ALLOCATION = 2
SPILL_STEP_COUNT = 4  # in which the size of a failed allocation is spilled

gpu_rank_count = 1  # number of ranks that share this process's GPU
_limit: int | None = None
_clock = itertools.count()


def set_memory_limit(byte_count: float | None) -> None:
    """Use at most `byte_count` bytes on the compute device, in this process. None means all free memory."""
    global _limit
    if byte_count is not None and not (isinstance(byte_count, numbers.Real) and 1 <= byte_count < np.inf):
        raise ValueError(f"the memory limit must be a positive number of bytes or None, not {byte_count!r}")
    _limit = None if byte_count is None else int(byte_count)


def get_memory_limit() -> int | None:
    return _limit


def get_address(array: Any) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


class MemoryBudget(ABC):
    """Counts the large allocations on one device, and spills the least recently used arrays to admit more."""

    MIN_TRACKED_BYTES: int  # smaller allocations are neither counted nor spilled
    MAX_BATCH_BYTES: int

    def __init__(self, xp: Any, spill_storage: SpillStorage) -> None:
        self.xp, self.spill_storage = xp, spill_storage
        self.used_bytes = self.peak_bytes = 0
        self.spilled_bytes = 0  # written to the spill storage so far
        self._resident: weakref.WeakSet[SpillableArray] = weakref.WeakSet()
        self._lock = threading.RLock()

    @abstractmethod
    def get_free_bytes(self) -> int:
        """Return the number of bytes that can be allocated without spilling."""

    @abstractmethod
    def get_peak_bytes(self) -> int:
        """Return this process's peak memory use on the device."""

    @property
    def can_spill(self) -> bool:
        return True

    def get_available_bytes(self) -> int:
        """Return the number of bytes that can be allocated if every spillable array is spilled."""
        return max(0, self.get_free_bytes() + self.count_spillable_bytes())

    def get_spill_bytes(self) -> int:
        """Return the remaining capacity of the spill storage."""
        return self.spill_storage.get_free_bytes() if self.can_spill else 0

    def get_workspace_bytes(self) -> int:
        """Return the size limit for the temporaries of one operation."""
        return int(WORKSPACE_FRACTION * self.get_available_bytes())

    def get_batch_bytes(self) -> int:
        """Return the size of the buffer through which an operation streams decoded blocks."""
        return min(self.MAX_BATCH_BYTES, self.get_workspace_bytes() // 4)

    def leaves_workspace_free(self, byte_count: int) -> bool:
        """Return whether a full workspace would remain free after allocating `byte_count` bytes."""
        free_bytes = self.get_free_bytes()
        available_bytes = free_bytes + self.count_spillable_bytes()
        return free_bytes - byte_count > 1.2 * WORKSPACE_FRACTION * available_bytes

    def reserve_bytes(self, byte_count: int) -> None:
        """Spill until `byte_count` bytes are free, or raise `MemoryError`."""
        with self._lock:
            free_bytes = self.get_free_bytes()
            if byte_count > free_bytes and byte_count <= free_bytes + self.count_spillable_bytes():
                self._spill_arrays(byte_count - free_bytes)
                free_bytes = self.get_free_bytes()
            if byte_count > free_bytes:
                hint = "" if _limit is None else f" under the memory limit of {_limit:,}"
                max_bytes = max(0, free_bytes + self.count_spillable_bytes())
                raise MemoryError(f"cannot allocate {byte_count:,} bytes: {max_bytes:,} are available{hint}")

    def allocate(self, length: int, dtype: Any, zeroed: bool = False) -> Any:
        """Allocate a 1-D array in device memory."""
        return (self.xp.zeros if zeroed else self.xp.empty)(length, dtype)

    def allocate_or_spill(self, length: int, dtype: Any) -> Any:
        """Allocate a 1-D array in device memory, or in the spill storage if the device is full."""
        try:
            return self.allocate(length, dtype)
        except MemoryError:
            if length * np.dtype(dtype).itemsize > self.get_spill_bytes():
                raise
        self.spilled_bytes += length * np.dtype(dtype).itemsize
        return self.spill_storage.allocate(length, dtype)

    def register_array(self, array: SpillableArray) -> None:
        with self._lock:
            self._resident.add(array)

    def copy_bytes(self, target: Any, source: Any) -> None:
        np.copyto(target, source)

    def __reduce__(self) -> tuple[Any, ...]:
        """An unpickled or copied matrix uses the budget of the process that loads it."""
        return get_budget, (self.xp is not np,)

    def count_spillable_bytes(self) -> int:
        with self._lock:
            return sum(array.nbytes for array in self._resident) if self.can_spill else 0

    def _count_allocation(self, byte_count: int) -> None:
        self.used_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)

    def _spill_arrays(self, byte_count: int) -> None:
        """Spill until `used_bytes` falls by `byte_count`. An array with other references frees nothing."""
        target_bytes, failure = self.used_bytes - byte_count, ""
        for array in sorted(self._resident, key=lambda array: array.last_use):
            if self.used_bytes <= target_bytes:
                break
            try:
                array.move_to_storage()
            except MemoryError as error:  # smaller arrays may still fit the free extents
                failure = str(error)
                continue
            self._resident.discard(array)
            self.spilled_bytes += array.nbytes
        if failure and self.used_bytes > target_bytes:
            raise MemoryError(failure)


class SpillableArray:
    """An immutable C-contiguous array that its budget may move to the spill storage.

    Its memory is freed only while nothing else references it: keep this object, not what `load` returns.
    """

    __slots__ = "__weakref__", "_array", "_budget", "dtype", "is_spilled", "last_use", "nbytes", "shape"

    def __init__(self, budget: MemoryBudget, array: Any, can_spill: bool = True) -> None:
        self._budget, self._array = budget, array
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, array.nbytes
        self.is_spilled, self.last_use = False, next(_clock)
        if self.nbytes >= budget.MIN_TRACKED_BYTES:
            if not array.flags.c_contiguous:
                raise ValueError("a spillable array must be C-contiguous")
            self.is_spilled = budget.spill_storage.contains_address(get_address(array))
            if can_spill and not self.is_spilled:
                budget.register_array(self)

    def load(self) -> Any:
        """Return the array in device memory, as a temporary copy if it must remain spilled."""
        return self.get_view() if self.restore_residency() else self._copy_to(self._budget.allocate)

    def get_view(self) -> Any:
        """Return the array without moving it. Kernels can read spilled arrays too, but slowly."""
        self.last_use = next(_clock)
        return self._array

    def restore_residency(self) -> bool:
        """Move the array back if the device has surplus memory. Return whether it is on the device."""
        if self.is_spilled and self._budget.leaves_workspace_free(self.nbytes):
            self._array, self.is_spilled = self._copy_to(self._budget.allocate), False
            self._budget.register_array(self)
        return not self.is_spilled

    def move_to_storage(self) -> None:
        self._array, self.is_spilled = self._copy_to(self._budget.spill_storage.allocate), True

    def _copy_to(self, allocate: Any) -> Any:
        copy = allocate(self._array.size, self.dtype).reshape(self.shape)
        self._budget.copy_bytes(copy, self._array)
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return SpillableArray, (self._budget, self.load())


class CpuBudget(MemoryBudget):
    """NumPy has no allocator hook in Python, so this counts `allocate` and the spillable arrays."""

    MIN_TRACKED_BYTES = 1 << 13
    MAX_BATCH_BYTES = 30 << 20  # stays in the cache and in malloc's heap, so it costs no page faults
    UNCHECKED_BYTES = 1 << 27  # allocated between two queries of the operating system

    def __init__(self) -> None:
        super().__init__(np, FileStorage())
        self._unchecked_bytes = 0
        self._tracked_ids: set[int] = set()

    @property
    def can_spill(self) -> bool:
        """Spilling to disk is enabled only if the user has set a memory limit."""
        return _limit is not None

    def get_free_bytes(self) -> int:
        free_bytes = host_memory.get_free_bytes() - self.UNCHECKED_BYTES
        return free_bytes if _limit is None else min(free_bytes, _limit - self.used_bytes)

    def get_peak_bytes(self) -> int:
        """Return the process's maximum resident set size."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def allocate(self, length: int, dtype: Any, zeroed: bool = False) -> Any:
        size = length * np.dtype(dtype).itemsize
        if size < self.MIN_TRACKED_BYTES:
            return super().allocate(length, dtype, zeroed)
        # Linux overcommits: an oversized allocation succeeds, and the process is killed later.
        self._unchecked_bytes += size
        if self._unchecked_bytes > self.UNCHECKED_BYTES or self.used_bytes + size > (_limit or np.inf):
            self._unchecked_bytes = 0
            self.reserve_bytes(size)
        array = super().allocate(length, dtype, zeroed)
        self._track_array(array)
        return array

    def register_array(self, array: SpillableArray) -> None:
        self._track_array(array.get_view())
        super().register_array(array)
        if _limit is not None and self.used_bytes > _limit:
            with self._lock:
                self._spill_arrays(self.used_bytes - _limit)

    def _track_array(self, array: np.ndarray) -> None:
        owner = array.base if isinstance(array.base, np.ndarray) else array
        with self._lock:
            if id(owner) not in self._tracked_ids:
                self._tracked_ids.add(id(owner))
                self._count_allocation(owner.nbytes)
                weakref.finalize(owner, self._untrack_array, id(owner), owner.nbytes)

    def _untrack_array(self, array_id: int, byte_count: int) -> None:
        self._tracked_ids.discard(array_id)
        self.used_bytes -= byte_count


class GpuBudget(MemoryBudget):
    """Replaces CuPy's allocator, to also count the temporaries of array operations and of cuFFT.

    Large arrays come from the driver's pool, which can coalesce free memory, unless the program has set an
    allocator or a limit for CuPy. The driver's calls take longer than a kernel on an index array, so freed
    arrays of that size are recycled.
    """

    MIN_TRACKED_BYTES = 1 << 16
    MAX_BATCH_BYTES = 6 << 30
    MAX_RECYCLED_BYTES = 1 << 28  # of one array
    RECYCLED_FRACTION = 1 / 32  # of the capacity, for all of them

    def __init__(self, cupy: Any) -> None:
        super().__init__(cupy, PinnedStorage())
        cuda, default_pool = cupy.cuda, cupy.get_default_memory_pool()
        self._runtime = cuda.runtime
        self._driver_pool = cuda.runtime.deviceGetMemPool(cuda.get_device_id())
        self._pointers: dict[int, tuple[Any, tuple[int, int]]] = {}
        self._recycled: defaultdict[tuple[int, int], list[Any]] = defaultdict(list)
        self._capacity = self._recycled_bytes = self._max_recycled_bytes = 0
        allocate_small = self._allocate_large = cuda.get_allocator()
        self._program_pool: Any = getattr(allocate_small, "__self__", None)
        if allocate_small == default_pool.malloc and not default_pool.get_limit():
            default_pool.free_all_blocks()
            self._allocate_large, self._program_pool = cuda.malloc_async, None
            self._max_recycled_bytes = self.MAX_RECYCLED_BYTES
            # Without a threshold, the pool returns its memory to the driver at each synchronisation.
            threshold = cuda.runtime.memGetInfo()[1] // gpu_rank_count - GPU_MARGIN_BYTES
            cuda.runtime.memPoolSetAttribute(
                self._driver_pool, cuda.runtime.cudaMemPoolAttrReleaseThreshold, threshold
            )
        allocate_counted = cuda.PythonFunctionAllocator(self._allocate_memory, self._free_memory).malloc
        cuda.set_allocator(
            lambda size: allocate_small(size) if size < self.MIN_TRACKED_BYTES else allocate_counted(size)
        )

    def get_free_bytes(self) -> int:
        runtime = self._runtime
        free_bytes, total_bytes = runtime.memGetInfo()
        # The driver's count of used bytes lags behind the stream; the budget's own does not.
        pool_bytes = runtime.memPoolGetAttribute(self._driver_pool, runtime.cudaMemPoolAttrReservedMemCurrent)
        if self._allocate_large is not self.xp.cuda.malloc_async:
            pool_bytes = self.used_bytes + getattr(self._program_pool, "free_bytes", int)()
        self._capacity = min(pool_bytes + free_bytes, total_bytes // gpu_rank_count) - GPU_MARGIN_BYTES
        if pool_limit := getattr(self._program_pool, "get_limit", int)():
            self._capacity = min(self._capacity, pool_limit)
        return min(self._capacity, _limit or self._capacity) - self.used_bytes

    def get_peak_bytes(self) -> int:
        return self.peak_bytes

    def copy_bytes(self, target: Any, source: Any) -> None:
        stream, runtime = self.xp.cuda.get_current_stream(), self._runtime
        runtime.memcpyAsync(
            target.data.ptr, source.data.ptr, source.nbytes, runtime.memcpyDefault, stream.ptr
        )

    def _allocate_memory(self, size: int, device_id: int) -> int:
        key = size, self.xp.cuda.get_current_stream().ptr
        capacity = min(self._capacity, _limit or self._capacity)
        if self.used_bytes + size > capacity:
            self.reserve_bytes(size)
        with self._lock:
            if pointers := self._recycled.get(key):
                pointer = pointers.pop()
                self._recycled_bytes -= size
            else:
                free_bytes = capacity - self.used_bytes - size
                if self._recycled_bytes > min(free_bytes, self.RECYCLED_FRACTION * capacity):
                    self._release_recycled_buffers()
                pointer = self._allocate_buffer(size)
        self._pointers[pointer.ptr] = pointer, key
        self._count_allocation(size)
        return pointer.ptr

    def _allocate_buffer(self, size: int) -> Any:
        is_trimmed = False
        while True:
            try:
                return self._allocate_large(size)
            except (MemoryError, self._runtime.CUDARuntimeError) as error:
                if not isinstance(error, MemoryError) and error.status != CUDA_ERROR_MEMORY_ALLOCATION:
                    raise
                # Fragmentation, or another process has allocated since the capacity was read.
                old_bytes = self.used_bytes + self._recycled_bytes
                self._release_recycled_buffers()
                if is_trimmed:
                    self._spill_arrays(size // SPILL_STEP_COUNT + 1)
                    if self.used_bytes == old_bytes:
                        raise MemoryError(
                            f"cannot allocate {size:,} bytes with {old_bytes:,} in use"
                        ) from None
                self._runtime.deviceSynchronize()
                self._runtime.memPoolTrimTo(self._driver_pool, 0)
                is_trimmed = True

    def _release_recycled_buffers(self) -> None:
        self._recycled, self._recycled_bytes = defaultdict(list), 0

    def _free_memory(self, address: int, device_id: int) -> None:
        """Release or recycle the buffer at `address`. It reads no module global, as it also runs at exit."""
        pointer, key = self._pointers.pop(address)
        self.used_bytes -= key[0]
        if key[0] <= self._max_recycled_bytes:
            self._recycled[key].append(pointer)
            self._recycled_bytes += key[0]


@functools.cache
def get_budget(is_gpu: bool) -> MemoryBudget:
    """Return this process's memory budget for the GPU or the CPU."""
    if not is_gpu:
        return CpuBudget()
    import cupy

    return GpuBudget(cupy)
