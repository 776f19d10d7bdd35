"""The CUDA source of kernels. This is the only module that touches `cupyx.jit`, which is experimental."""

import functools
import hashlib
import warnings
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from cupy.cuda import nvrtc
from cupyx.jit import _compile, _cuda_types, _interface
from cupyx.jit._internal_types import BuiltinFunc, Constant, Data, Range

from .kernel_source import DeviceFunction, Signature
from .language import FLOAT_FUNCTIONS

REGISTER_COUNT = 1 << 16  # of a multiprocessor

# All kernels start with the same directives, so that they share one precompiled header.
INCLUDES = """
#include <cupy/complex.cuh>
#include <cupy/carray.cuh>
#include <cupy/atomics.cuh>
#include <cupy/math_constants.h>
#include <cupy/float16.cuh>
"""

PREAMBLE = Path(__file__).with_name("kernel_header.cuh").read_text()

ENTRY = """
extern "C" __global__ void __launch_bounds__({bounds}) {name}_teams(long long teams, {parameters}) {{
    long long team = (long long)blockIdx.x * ({block} / TEAM_LANES) + threadIdx.x / TEAM_LANES;
    if (team < teams) {name}(team, threadIdx.x % TEAM_LANES, {arguments});
}}
"""


class _Expression(BuiltinFunc):
    """An intrinsic that expands to a C++ expression of its arguments.

    The default `result` type is that of the first argument, or of that array's elements. None means void.
    """

    def __init__(self, template: str, result: Any = ...) -> None:
        self.template, self.result = template, result

    def call(self, env: Any, *arguments: Any) -> Any:
        values = [Data.init(x, env) for x in arguments]
        if self.result is ...:
            ctype = getattr(values[0].ctype, "child_type", values[0].ctype)
        else:
            ctype = _cuda_types.void if self.result is None else _cuda_types.Scalar(self.result)
        return Data(self.template.format(*(value.code for value in values)), ctype)


class _Unrolled(BuiltinFunc):
    def call(self, env: Any, count: Any, flag: Any) -> Any:
        start, stop, step = (Data.init(x, env) for x in (Constant(0), count, Constant(1)))
        return Range(start, stop, step, start.ctype, True, unroll=True if flag.obj else 1)


def _get_table_name(table: np.ndarray) -> str:
    return f"table_{table.dtype}_{hashlib.sha256(table.tobytes()).hexdigest()[:16]}"


def _bind_table(table: np.ndarray) -> Any:
    return Data(_get_table_name(table), _cuda_types.Ptr(_cuda_types.Scalar(table.dtype)))


def _define_tables(function: DeviceFunction) -> str:
    tables = {
        _get_table_name(table): table
        for table in function.iterate_constants()
        if isinstance(table, np.ndarray)
    }
    return "".join(
        f"__device__ const {_cuda_types.Scalar(table.dtype)} {name}[] = {{{str(table.tolist())[1:-1]}}};\n"
        for name, table in tables.items()
    )


class _Declaration(_cuda_types.TypeBase):
    def __init__(self, template: str) -> None:
        self.template = template

    def __str__(self) -> str:
        return self.template

    def declvar(self, name: str, initial: Any) -> str:
        return self.template.format(name)


class _FixedArray(BuiltinFunc):
    """`shared_array`, with a part for each team of a block, or `local_array` if `team_count` is 0."""

    def __init__(self, team_count: int) -> None:
        self.team_count = team_count

    def call_const(self, env: Any, size: int, dtype: Any) -> Any:
        name = env.get_fresh_variable_name(prefix="_array")
        element = _cuda_types.Scalar(dtype)
        if self.team_count:
            declaration = f"__shared__ {element} {{}}[{self.team_count * size}]"
            start = f"({name} + threadIdx.x / TEAM_LANES * {size})" if self.team_count > 1 else name
        else:
            declaration, start = f"{element} {{}}[{size}]", name
        env.decls[name] = env.locals[name] = Data(name, _Declaration(declaration))
        return Data(start, _cuda_types.Ptr(element))


class _AtomicAdd(BuiltinFunc):
    def call(self, env: Any, array: Any, index: Any, value: Any) -> Any:
        target = _compile._indexing(array, index, env)
        ctype = "unsigned long long" if target.ctype.dtype == np.int64 else target.ctype
        code = f"atomicAdd(({ctype}*)&{target.code}, ({ctype})({Data.init(value, env).code}))"
        return Data(f"(({target.ctype}){code})", target.ctype)


class _ViewMemory(BuiltinFunc):
    def call(self, env: Any, address: Any, dtype: Any) -> Any:
        element = _cuda_types.Scalar(dtype.obj)
        return Data(f"(({element}*)({address.code}))", _cuda_types.Ptr(element))


class _Absolute(BuiltinFunc):
    def call(self, env: Any, value: Any) -> Any:
        if isinstance(value, Constant):
            return Constant(abs(value.obj))
        return Data(f"abs({value.code})", _cuda_types.Scalar(abs(value.ctype.dtype.type()).dtype))


@functools.cache
def _bind_function(function: DeviceFunction, lanes: int, block_size: int) -> Any:
    intrinsics = {
        "LANES": lanes,
        "ON_GPU": True,
        "sync": _Expression("team_sync()", None),
        "team_sum": _Expression("team_total({})", np.float64),
        "team_ballot": _Expression(
            "((long long)(__ballot_sync(team_mask(), {}) >> (threadIdx.x % 32 & -TEAM_LANES)))", np.int64
        ),
        "team_shuffle": _Expression("__shfl_sync(team_mask(), {}, {}, TEAM_LANES)"),
        "atomic_add": _AtomicAdd(),
        "atomic_or": _Expression("atomicOr((unsigned long long*)&{}[{}], (unsigned long long)({}))", None),
        "atomic_max": _Expression("atomicMax((int*)&{}[{}], __float_as_int((float)({})))", None),
        "view_memory": _ViewMemory(),
        "round_even": _Expression("rint({})", np.float64),
        "shared_array": _FixedArray(block_size // lanes),
        "local_array": _FixedArray(0),
        "unsigned": _Expression("((long long)({}))", np.int64),
        "opaque": _Expression('[](long long x) {{ asm volatile("" : "+l"(x)); return x; }}({})', np.int64),
        "popcount": _Expression("((long long)__popcll({}))", np.int64),
        "SIMD_WIDTH": 1,
        "simd_iota": _Expression("0.0", np.float64),
        "simd_load": _Expression("{}[{}]"),
        "simd_array": _FixedArray(0),
        "unrolled": _Unrolled(),
        "simd_rsqrt": _Expression("rsqrt({})"),
        "simd_round": _Expression("rint({})"),
        "simd_maximum": _Expression("fmax({}, {})"),
        "simd_where": _Expression("({} > 0 ? {} : {})"),
        "simd_any": _Expression("(!({} <= 0))", np.bool_),
        "simd_gather": _Expression("{}[{} + (int)({})]"),
        "simd_scatter": _Expression("atomicAdd(&{}[{} + (int)({})], (double)({}))", None),
        "simd_store": _Expression("{}[{}] = {}", None),
        "simd_add": _AtomicAdd(),
        "simd_sum": _Expression("({})", np.float64),
        "simd_exp": _Expression("exp({})", np.float64),
        "floor": _Expression("__double2ll_rd({})", np.int64),
        "ceil": _Expression("__double2ll_ru({})", np.int64),
        "hypot": _Expression("hypot((double)({}), (double)({}))", np.float64),
    }
    float_functions = {name: _Expression(name + "((double)({}))", np.float64) for name in FLOAT_FUNCTIONS}
    bound_function = function.substitute_references(
        float_functions | intrinsics, lambda callee: _bind_function(callee, lanes, block_size), _bind_table
    )
    bound_function.__globals__["abs"] = _Absolute()
    # The default mode would make `x = 0.0` a float32.
    return _interface._JitRawKernel(bound_function, mode="numpy", device=True)


def generate_source(
    function: DeviceFunction, signature: Signature, lanes: int, block_size: int, max_registers: int
) -> str:
    """Return the CUDA source of a kernel, whose entry point has the suffix `_teams`."""
    ctypes = [
        _cuda_types.Scalar(dtype) if ndim < 0 else _cuda_types.CArray(dtype, ndim, True, False)
        for dtype, ndim in signature
    ]
    index = _cuda_types.Scalar(np.int64)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Decorator .* may not supported")
        body = _bind_function(function, lanes, block_size)._func
        result = _compile.transpile(
            body, ["__device__", "__forceinline__"], "numpy", [index, index, *ctypes], _cuda_types.void
        )
    min_block_count = REGISTER_COUNT // (block_size * max_registers)
    entry = ENTRY.format(
        block=block_size,
        bounds=f"{block_size}, {min_block_count}" if max_registers < 255 else block_size,
        name=result.func_name,
        parameters=", ".join(f"{ctype} x{i}" for i, ctype in enumerate(ctypes)),
        arguments=", ".join(f"x{i}" for i in range(len(ctypes))),
    )
    tables = _define_tables(function)
    return f"{INCLUDES}constexpr int TEAM_LANES = {lanes};\n{PREAMBLE}{tables}{result.code}{entry}"


def compile_cubin(source: str, architecture: int, *extra_options: str) -> bytes:
    """Return the cubin of CUDA `source`. This needs NVRTC and the CUDA headers, but no GPU."""
    from cuda.pathfinder import find_nvidia_header_directory

    cupy_include = Path(cupy.__file__).parent / "_core" / "include"
    cccl_directories = [cupy_include / "cupy" / "_cccl" / name for name in ("cub", "thrust", "libcudacxx")]
    include_directories = [cupy_include, *cccl_directories, find_nvidia_header_directory("cudart")]
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    options = ["--std=c++17", *extra_options, "-default-device", f"-arch=sm_{architecture}"]
    options += [f"-I{directory}" for directory in include_directories]
    options += ["--pch"] if nvrtc.getVersion() >= (12, 8) else []
    try:
        nvrtc.compileProgram(program, options)
        return nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)
