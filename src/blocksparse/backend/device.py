"""Compute devices: the host (NumPy) or a CUDA device (CuPy)."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from . import host_memory, memory, staging
from .arrays import AnyArray, DeviceArray
from .cache import configure_cupy_cache
from .memory import MemoryBudget, SpillableArray
from .thread_pool import get_thread_count

FFT_PLAN_CACHE_SIZE = 40


class DeviceError(RuntimeError):
    """The requested device cannot be used."""


@dataclass(frozen=True)
class Device:
    """The host. `xp` is the device's array module."""

    name: str = "cpu"

    @property
    def is_gpu(self) -> bool:
        return self.name == "gpu"

    @property
    def has_tile_kernel(self) -> bool:
        return True

    @property
    def xp(self) -> Any:
        return np

    @property
    def fft(self) -> Any:
        """`rfftn`, `irfftn`, `fftn` and `ifftn`, on all of the device's cores."""
        return _make_threaded_fft()

    def asarray(self, array: Any, dtype: Any = None) -> DeviceArray:
        """Return `array` as a C-contiguous array on this device, copying only if necessary."""
        return cast(DeviceArray, np.asarray(self.to_host(array), dtype, order="C"))

    def upload_constant(self, array: Any, dtype: Any = None) -> DeviceArray:
        """Like `asarray`, for a small read-only table. The GPU caches the most recently used ones."""
        return self.asarray(array, dtype)

    @staticmethod
    def to_host(array: Any) -> np.ndarray:
        if not hasattr(array, "__cuda_array_interface__"):
            return np.asarray(array)
        return staging.download_array(array) if staging.should_stage(array) else array.get()

    def synchronize(self) -> None:
        """Wait for all queued work to complete."""

    def empty_pinned(self, length: int, dtype: Any) -> np.ndarray:
        """Allocate page-locked host memory for transfers to and from this device."""
        return np.empty(length, dtype)

    def to_pinned(self, array: Any) -> np.ndarray:
        return array

    def get_total_memory(self) -> int:
        return host_memory.get_total_bytes()

    @property
    def budget(self) -> MemoryBudget:
        """This process's memory budget on this device."""
        return memory.get_budget(self.is_gpu)

    def avoid_fragmentation(self) -> None:
        """Install the budget as CuPy's allocator now, instead of when the first matrix is created."""
        memory.get_budget(self.is_gpu)

    def allocate(self, length: int, dtype: Any, zeroed: bool = False) -> DeviceArray:
        """Allocate a 1-D array that counts against the budget."""
        return self.budget.allocate(length, dtype, zeroed)

    def make_spillable(self, array: DeviceArray) -> SpillableArray:
        """Let the budget move an array out of the device's memory while it is not in use."""
        return SpillableArray(self.budget, array)

    def __reduce__(self) -> tuple[Any, ...]:
        return get_device, (self.name,)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Gpu(Device):
    """CuPy's current device."""

    name: str = "gpu"

    @property
    def has_tile_kernel(self) -> bool:
        """The tile kernel needs sm_80, for float64 tensor cores and asynchronous copies."""
        return self.properties["major"] >= 8

    @functools.cached_property
    def xp(self) -> Any:
        import cupy

        return cupy

    @property
    def fft(self) -> Any:
        # A multigrid hierarchy cycles through more plans than the 16 that CuPy caches by default.
        plans = self.xp.fft.config.get_plan_cache()
        if 0 <= plans.get_size() < FFT_PLAN_CACHE_SIZE:
            plans.set_size(FFT_PLAN_CACHE_SIZE)
        return self.xp.fft

    def asarray(self, array: Any, dtype: Any = None) -> DeviceArray:
        if isinstance(array, np.ndarray) and array.dtype.isnative and staging.should_stage(array):
            array = staging.upload_array(np.asarray(array))
        return self.xp.asarray(array, dtype, order="C")

    def upload_constant(self, array: Any, dtype: Any = None) -> DeviceArray:
        array = np.asarray(array, dtype)
        return _upload_constant(self.xp.cuda.get_device_id(), array.tobytes(), array.dtype, array.shape)

    def synchronize(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()

    def empty_pinned(self, length: int, dtype: Any) -> np.ndarray:
        import cupyx

        return cupyx.empty_pinned(length, dtype) if length else np.empty(0, dtype)

    def to_pinned(self, array: Any) -> np.ndarray:
        return array.get(out=self.empty_pinned(len(array), array.dtype))

    def get_total_memory(self) -> int:
        return self.properties["totalGlobalMem"]

    @functools.cached_property
    def properties(self) -> dict[str, Any]:
        return self.xp.cuda.runtime.getDeviceProperties(self.xp.cuda.get_device_id())


CPU = Device()
GPU = Gpu()


@functools.lru_cache(maxsize=256)
def _upload_constant(device_id: int, content: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> DeviceArray:
    return GPU.asarray(np.frombuffer(content, dtype).reshape(shape))


def get_device(device: str | Device = "auto") -> Device:
    """Return the device named "cpu" or "gpu". "auto" selects the GPU if one is usable."""
    if isinstance(device, Device):
        return device
    if device not in ("auto", "cpu", "gpu"):
        raise ValueError(f"unknown device {device!r}: use 'auto', 'cpu' or 'gpu'")
    if device == "cpu":
        return CPU
    error_reason = _diagnose_gpu()
    if error_reason and device == "gpu":
        raise DeviceError(f"no usable GPU: {error_reason}; or use the device 'cpu'")
    return CPU if error_reason else GPU


def assign_node_gpus(local_rank: int, allgather: Callable[[Any], list[Any]]) -> None:
    """Assign a node's GPUs to its ranks round-robin. `allgather` is collective over those ranks."""
    bus_id = None
    if not _diagnose_gpu():
        cuda = GPU.xp.cuda
        if cuda.get_device_id() == 0:  # otherwise the program has selected a device itself
            cuda.Device(local_rank % cuda.runtime.getDeviceCount()).use()
        bus_id = cuda.Device().pci_bus_id
    bus_ids = allgather(bus_id)
    # A later communicator may hold only some of the ranks.
    host_memory.node_rank_count = max(host_memory.node_rank_count, len(bus_ids))
    memory.gpu_rank_count = max(memory.gpu_rank_count, bus_ids.count(bus_id))


def get_array_device(array: AnyArray) -> Device:
    return CPU if isinstance(array, np.ndarray) else GPU


@functools.cache
def _diagnose_gpu() -> str:
    # Loading the driver first avoids the slow import of CuPy on machines without one.
    import ctypes

    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver on this machine. Run on one that has a GPU"
    configure_cupy_cache()
    try:
        import cupy
    except ImportError:
        return "CuPy is not installed. Install the extra 'cuda12' or 'cuda13'"
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return f"{error}. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return _diagnose_compiler(cupy.cuda)


def _diagnose_compiler(cuda: Any) -> str:
    """Return why NVRTC cannot compile for the current GPU (such as CUDA 13 for a V100), or ""."""
    properties = cuda.runtime.getDeviceProperties(cuda.get_device_id())
    architecture = 10 * properties["major"] + properties["minor"]
    try:
        version, min_architecture = cuda.nvrtc.getVersion()[0], min(cuda.nvrtc.getSupportedArchs())
    except RuntimeError as error:
        return f"CuPy cannot load NVRTC ({error}). Install the CUDA toolkit"
    if architecture >= min_architecture:
        return ""
    hint = "Install the extra 'cuda12' instead of 'cuda13'" if version > 12 else "Run on a newer GPU"
    return (
        f"the {properties['name'].decode()} is sm_{architecture}, but CUDA {version} compiles for "
        f"sm_{min_architecture} and later. {hint}"
    )


def _make_threaded_fft() -> Any:
    from types import SimpleNamespace

    import scipy.fft

    workers = get_thread_count()

    def irfftn(coefficients: np.ndarray, s: tuple[int, ...], axes: tuple[int, ...], norm: str) -> np.ndarray:
        # SciPy's irfftn allocates the first stage in small pages, whose faults take 40% of its time.
        stage = scipy.fft.ifftn(coefficients, s[:-1], axes[:-1], norm, workers=workers)
        return scipy.fft.irfft(stage, s[-1], axes[-1], norm, workers=workers)

    names = ("rfftn", "fftn", "ifftn")
    return SimpleNamespace(
        irfftn=irfftn,
        **{name: functools.partial(getattr(scipy.fft, name), workers=workers) for name in names},
    )
