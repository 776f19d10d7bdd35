"""Kernels on the CPU, through Numba."""

import functools
import hashlib
import math
import types
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from . import numba_pipeline, simd
from .cache import log_compilation_notice
from .kernel_source import DeviceFunction, hash_file
from .language import FLOAT_FUNCTIONS
from .numba_cache import create_dispatcher
from .numba_pipeline import InlineCompiler, KernelCompiler
from .thread_pool import parallel_for

FASTMATH_FLAGS = {"contract", "reassoc", "nsz", "arcp"}  # without those that assume no NaN or infinity


def _make_array(context: Any, builder: Any, array_type: Any, data: Any, length: int) -> Any:
    from numba.np.arrayobj import populate_array  # slow to import, and unused with a warm cache

    array = context.make_array(array_type)(context, builder)
    itemsize = context.get_constant(numba.intp, context.get_abi_sizeof(data.type.pointee))
    shape = [context.get_constant(numba.intp, length)]
    populate_array(array, data=data, shape=shape, strides=[itemsize], itemsize=itemsize, meminfo=None)
    return array._getvalue()


@intrinsic(prefer_literal=True)
def _allocate_stack_array(typing: Any, size: Any, dtype: Any) -> Any:
    if not isinstance(size, numba.types.IntegerLiteral):
        return None
    array_type = numba.types.Array(dtype.dtype, 1, "C")

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element = context.get_data_type(array_type.dtype)
        data = cgutils.alloca_once(builder, element, size=size.literal_value)
        data.align = 64
        return _make_array(context, builder, array_type, data, size.literal_value)

    return array_type(size, dtype), emit_ir


def _make_atomic_intrinsic(name: str) -> Any:
    @intrinsic
    def update_element(typing: Any, array: Any, index: Any, value: Any) -> Any:
        def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data = context.make_array(array)(context, builder, arguments[0]).data
            operation = f"f{name}" if isinstance(array.dtype, numba.types.Float) else name
            return builder.atomic_rmw(operation, builder.gep(data, [arguments[1]]), arguments[2], "monotonic")

        return array.dtype(array, numba.intp, array.dtype), emit_ir

    return update_element


@intrinsic
def _view_memory(typing: Any, address: Any, dtype: Any) -> Any:
    array_type = numba.types.Array(dtype.dtype, 1, "C")

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = builder.inttoptr(arguments[0], context.get_data_type(array_type.dtype).as_pointer())
        return _make_array(context, builder, array_type, data, 0)

    return array_type(numba.int64, dtype), emit_ir


@intrinsic
def popcount(typing: Any, bits: Any) -> Any:
    return numba.int64(numba.int64), lambda context, builder, signature, values: builder.ctpop(values[0])


@intrinsic
def _sync_team(typing: Any) -> Any:
    return numba.void(), lambda context, builder, signature, values: context.get_dummy_value()


@numba.njit(inline="always")
def _make_unrolled_range(count: int, flag: bool) -> range:
    return range(count)


@numba.njit(inline="always")
def _shuffle_single_lane(value: Any, lane: int) -> Any:
    return value


INTRINSICS = {
    "unrolled": _make_unrolled_range,
    "LANES": 1,
    "ON_GPU": False,
    "sync": _sync_team,
    "team_sum": np.float64,
    "team_ballot": np.int64,
    "team_shuffle": _shuffle_single_lane,
    "atomic_add": _make_atomic_intrinsic("add"),
    "atomic_or": _make_atomic_intrinsic("or"),
    "atomic_max": _make_atomic_intrinsic("max"),
    "view_memory": _view_memory,
    "round_even": np.rint,
    "shared_array": _allocate_stack_array,
    "local_array": _allocate_stack_array,
    "unsigned": np.uint64,
    "opaque": np.int64,
    "popcount": popcount,
    **simd.INTRINSICS,
    **{name: getattr(math, name) for name in (*FLOAT_FUNCTIONS, "floor", "ceil")},
}


def _get_options(function: DeviceFunction) -> dict[str, Any]:
    # Without reference counting, passing arrays to device functions has no cost.
    fastmath = FASTMATH_FLAGS if function.fastmath else False
    return {"nogil": True, "error_model": "numpy", "fastmath": fastmath, "_nrt": False}


@functools.cache
def bind_function(function: DeviceFunction, for_python: bool = False) -> Any:
    """Return the Numba dispatcher. Only `for_python` adds the wrapper that a call from Python needs."""
    bound_function = function.substitute_references(INTRINSICS, bind_function)
    # Numba links by name, so the specializations of one factory need distinct names.
    bound_function.__qualname__ = f"{bound_function.__name__}_{_compute_fingerprint(function)}"
    wrappers = {"no_cpython_wrapper": not for_python, "no_cfunc_wrapper": True}  # slow to compile
    options = _get_options(function) | {"pipeline_class": KernelCompiler if for_python else InlineCompiler}
    return numba.njit(bound_function, forceinline=True, **wrappers, **options)


def add_fingerprint[F: Callable[..., Any]](function: F) -> F:
    """Decorate a function under `jit_cached` that uses intrinsics or constants of other files."""
    function.__qualname__ += f"_{_compute_fingerprint(DeviceFunction(function))}"
    return function


def _compute_fingerprint(function: DeviceFunction) -> str:
    """Hash all inputs of the machine code. Numba's cache checks only one file's modification time."""
    files = map(hash_file, (__file__, simd.__file__, numba_pipeline.__file__))  # intrinsics and options
    return hashlib.sha256(repr((function.fingerprint, *files)).encode()).hexdigest()[:16]


body: Any = None  # each kernel's copy of `_run_teams` has its own value


def _run_teams(start: int, stop: int, *arguments: Any) -> None:
    for team in range(start, stop):
        body(team, 0, *arguments)


class CpuKernel:
    def __init__(self, function: DeviceFunction, grain: int) -> None:
        # The loop gets the kernel's file name, so that Numba caches it beside the kernel's source.
        source = function.function
        code = _run_teams.__code__.replace(co_filename=source.__code__.co_filename, co_firstlineno=1)
        loop = types.FunctionType(code, {**source.__globals__, "body": bind_function(function)})
        loop.__qualname__ = f"{source.__name__}_teams_{_compute_fingerprint(function)}"
        self.loop = create_dispatcher(loop, pipeline_class=KernelCompiler, **_get_options(function))
        self.grain = grain

    def launch_teams(self, team_count: int, arguments: tuple[Any, ...]) -> None:
        for argument in arguments:
            if isinstance(argument, np.ndarray) and not argument.flags.c_contiguous:
                raise ValueError(
                    f"kernel arrays must be C-contiguous, but one has strides {argument.strides}"
                )
        parallel_for(team_count, lambda start, stop: self.loop(start, stop, *arguments), self.grain)
        if self.loop.stats.cache_misses:
            log_compilation_notice()

    def list_signatures(self) -> list[tuple[tuple[np.dtype, int], ...]]:
        """Return (dtype, ndim) of each argument, for each compiled signature. Scalars have ndim -1."""
        variants = (
            tuple(
                (as_dtype(getattr(numba_type, "dtype", numba_type)), getattr(numba_type, "ndim", -1))
                for numba_type in numba_types
            )
            for _, _, numba_types in self.loop.signatures
        )
        return list(dict.fromkeys(variants))
