"""Kernels on the GPU: their cached source, their compilation in background threads, and their launch."""

import functools
import hashlib
import os
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from cupy._core import core

from .cache import find_cache_directory, log_compilation_notice
from .kernel_source import DeviceFunction, Signature, hash_file
from .thread_pool import get_available_cores

OPTIONS = ("--std=c++17",)
GENERATOR_FILES = [str(Path(__file__).with_name(name)) for name in ("cupy_binding.py", "kernel_header.cuh")]


def get_signature(arguments: tuple[Any, ...]) -> Signature:
    return tuple(
        (x.dtype, x.ndim) if isinstance(x, np.ndarray | cupy.ndarray) else (np.dtype(type(x)), -1)
        for x in arguments
    )


@functools.cache
def _get_compiler_pool(process_id: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(len(get_available_cores()), thread_name_prefix="nvrtc")


def _load_function(source: str, name: str, device_id: int) -> Any:
    with cupy.cuda.Device(device_id):
        return core.compile_with_cache(source=source, options=OPTIONS).get_function(name)


class GpuKernel:
    def __init__(self, function: DeviceFunction, lanes: int, block_size: int, max_registers: int) -> None:
        self.function, self.launch_shape = function, (lanes, block_size, max_registers)
        self._functions: dict[tuple[Signature, int], Future[Any]] = {}  # by signature and device ID

    def generate_source(self, signature: Signature) -> str:
        from .cupy_binding import generate_source

        return generate_source(self.function, signature, *self.launch_shape)

    def _load_source(self, signature: Signature) -> str:
        """Cache the source on disk too: transpiling takes much longer than loading the compiled kernel."""
        versions = cupy.__version__, *map(hash_file, GENERATOR_FILES)
        key = repr(
            (
                self.function.function.__name__,
                self.function.fingerprint,
                signature,
                self.launch_shape,
                versions,
            )
        )
        path = find_cache_directory("CUPY_CACHE_DIR") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.cu"
        if path.exists():
            return path.read_text()
        log_compilation_notice()
        source = self.generate_source(signature)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(source)
        os.replace(file.name, path)
        return source

    def request_function(self, arguments: tuple[Any, ...]) -> Future[Any]:
        """Start to load or compile the kernel for the types of `arguments`."""
        signature, device_id = key = get_signature(arguments), cupy.cuda.get_device_id()
        if key not in self._functions:
            source, name = self._load_source(signature), f"{self.function.function.__name__}_teams"
            self._functions[key] = _get_compiler_pool(os.getpid()).submit(
                _load_function, source, name, device_id
            )
        return self._functions[key]

    def launch_teams(self, team_count: int, arguments: tuple[Any, ...]) -> None:
        for argument in arguments:
            if isinstance(argument, np.ndarray) or not getattr(argument, "_c_contiguous", True):
                raise ValueError("the arrays of a GPU kernel must be C-contiguous CuPy arrays")
        lanes, block_size, _ = self.launch_shape
        block_count = -(-team_count * lanes // block_size)
        self.request_function(arguments).result()((block_count,), (block_size,), (team_count, *arguments))
