"""Large copies between pageable host memory and the GPU.

The bus is several times faster than one core can copy or fault in pages. So each thread stages chunks through
its own small pinned buffer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .thread_pool import parallel_for

CHUNK_BYTES = 1 << 22
MIN_STAGED_BYTES = 1 << 24  # smaller arrays are copied directly


def upload_array(source: np.ndarray) -> Any:
    import cupy

    target = cupy.empty(source.shape, source.dtype)

    def copy_chunk(host: np.ndarray, buffer: np.ndarray, pointer: Any, stream: Any) -> None:
        buffer[:] = host
        pointer.copy_from_host_async(buffer.ctypes.data, len(buffer), stream)
        stream.synchronize()

    _copy_in_chunks(source, target, copy_chunk)
    return target


def download_array(source: Any) -> np.ndarray:
    target = np.empty(source.shape, source.dtype)

    def copy_chunk(host: np.ndarray, buffer: np.ndarray, pointer: Any, stream: Any) -> None:
        pointer.copy_to_host_async(buffer.ctypes.data, len(buffer), stream)
        stream.synchronize()
        host[:] = buffer

    _copy_in_chunks(target, source, copy_chunk)
    return target


def should_stage(array: Any) -> bool:
    return array.nbytes >= MIN_STAGED_BYTES and array.flags.c_contiguous and array.dtype.kind in "biufc"


def _copy_in_chunks(host_array: np.ndarray, device_array: Any, copy_chunk: Callable[..., None]) -> None:
    import cupy
    import cupyx

    host_bytes = host_array.reshape(-1).view(np.uint8)
    cupy.cuda.get_current_stream().synchronize()

    def copy_range(first: int, last: int) -> None:
        with cupy.cuda.Device(device_array.device.id):
            buffer = cupyx.empty_pinned(CHUNK_BYTES, np.uint8)
            for start in range(first * CHUNK_BYTES, last * CHUNK_BYTES, CHUNK_BYTES):
                chunk = host_bytes[start : start + CHUNK_BYTES]
                copy_chunk(chunk, buffer[: len(chunk)], device_array.data + start, cupy.cuda.Stream.ptds)

    parallel_for(-(-len(host_bytes) // CHUNK_BYTES), copy_range)
