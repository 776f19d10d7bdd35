"""The device choice, and kernels that are written once in Python and run on either device."""

# ruff: noqa: F401
# The name "kernel" is the decorator here, and shadows its module.
from .arrays import AnyArray, DeviceArray, HostArray, has_all, has_any
from .cache import PACKAGES, get_cache_directories
from .context import ExecutionContext, get_context
from .device import Device, DeviceError, get_array_device, get_device
from .host_cpu import get_cpu_model, get_vector_unit
from .host_function import jit_cached
from .kernel import Kernel, device_function, kernel, launch_kernels
from .language import (
    LANES,
    ON_GPU,
    SIMD_WIDTH,
    atomic_add,
    atomic_max,
    atomic_or,
    ceil,
    exp,
    floor,
    hypot,
    local_array,
    log,
    opaque,
    popcount,
    round_even,
    shared_array,
    simd_add,
    simd_any,
    simd_array,
    simd_exp,
    simd_gather,
    simd_iota,
    simd_load,
    simd_maximum,
    simd_round,
    simd_rsqrt,
    simd_scatter,
    simd_store,
    simd_sum,
    simd_where,
    sqrt,
    sync,
    team_ballot,
    team_shuffle,
    team_sum,
    unrolled,
    unsigned,
    view_memory,
)
from .memory import MemoryBudget, SpillableArray, get_memory_limit, set_memory_limit
from .thread_pool import get_available_cores, get_thread_count, parallel_for, set_thread_count
