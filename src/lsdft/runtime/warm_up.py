"""Compiles CuPy's own kernels in background threads, during the first run on a GPU.

CuPy compiles a kernel for each combination of operation, dtypes and memory layout, and an SCF uses about 150.
One that is missing here is compiled at its first use; `benchmarks/startup.py kernels` lists those.
"""

import atexit
import functools
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from blocksparse.backend import Device, get_available_cores, get_cache_directories

MAX_THREAD_COUNT = 4  # NVRTC's front end is serial, so more threads gain nothing
LENGTH = 2048  # more than one thread block of a scan


def list_operations(device: Device) -> list[Callable[[], object]]:
    """Return groups of array operations, in the order in which an SCF first needs their kernels."""
    xp = device.xp

    def make_array(dtype: Any, *shape: int) -> Any:
        return device.asarray(np.ones(shape or LENGTH, dtype))

    # The names give the kind and the bytes of the dtype.
    b1, u2, u4, i4, i8, f4, f8, c16 = map(make_array, ("b1", "u2", "u4", "i4", "i8", "f4", "f8", "c16"))
    matrix, cube, large_mask = (
        make_array("f8", 8, 8),
        make_array("c16", 4, 4, 4),
        make_array("b1", 1024, 1024),
    )
    column, block, box = matrix[:, :1], matrix[:4, :4], cube[:2, :2, :2]
    indices, square, single = make_array("i8", 4, 4, 4), make_array("c16", 4, 4), make_array("f4", 8, 8)
    corner = np.s_[:4, :4]
    real, number = f8[0, ...], c16[0, ...]  # with zero dimensions

    def assign_items(target: Any, index: Any, value: Any) -> Any:
        result = target.copy()
        result[index] = value
        return result

    return [
        lambda: (i8.copy(), i8[::2].copy(), i8 - 1, i8[i4]),
        lambda: (i8 * 2, i8 + i8, i4[i8], matrix[i8]),
        lambda: (i8[i8], f8 * f8, xp.sqrt(f8), xp.ones(2, bool), i8 != i8),
        lambda: (i4[b1], i4[i4]),
        lambda: (i8 * i8, b1.astype("i8"), column < matrix, i8[i8[::2]]),
        lambda: (large_mask.nonzero(), make_array("u2", 2, 2)[i8[:1024], i8[::2]]),
        lambda: (i8[::2] + 1, i8.astype("u4"), xp.arange(2), xp.minimum(i8, 1)),
        lambda: (f8[u4], i4[u4], matrix[i4]),
        lambda: (f8[u2], f8 + f8, f8 / f8, matrix[u4]),
        lambda: (column * matrix, 2.0 * f8, -f8, xp.searchsorted(f8, f8), i8.astype("u1")),
        lambda: (i4.astype("i8"), i8 > i8, xp.full(2, 1), i8 < 0, i8 >= 0, b1 | b1),
        lambda: (xp.flatnonzero(b1[:2]), i8 + 1, xp.ones(2), xp.searchsorted(i8, i8)),
        lambda: (divmod(i8, 2), f8 < 1.0, ~b1, xp.flatnonzero(b1), f8[i8], -i8, i4.copy()),
        lambda: (
            block.copy(),
            assign_items(matrix, corner, make_array("f8", 4, 4)),
            i8 <= i8,
            i8 == i8,
        ),
        lambda: (abs(i8), i8 << i8, i8 & 1, i8 >> i8, i8 << 1, xp.isnan(f8)),
        lambda: (i8 != 0, xp.where(b1, i8, i8), i8.astype("i4"), i4 < 0, i4 >= 0),
        lambda: (xp.minimum(i8, i8), xp.maximum(i8, i8), xp.where(b1, i8, 0), i8[b1]),
        lambda: (matrix.copy()[:4, :4].__iadd__(make_array("f8", 4, 4)), c16 / 2j, f8**2, 1.0 + f8),
        lambda: (column + column.T, f8 > 0.0, xp.maximum(f8, 1.0), 1.0 / f8, xp.where(b1, f8, 0.0)),
        lambda: (matrix.copy()[:4, :4].fill(1.0), i4 == i4, b1 & True, assign_items(f8, i8, f8)),
        lambda: (
            matrix + matrix.T,
            f8.copy(),
            f8[::2].copy(),
            xp.tril(matrix),
            xp.eye(2),
            xp.sqrt(real),
            f8 / real,
        ),
        lambda: (real.copy(), 2 * real, real - real, f8 * 2.0, xp.where(b1, 1.0, 0.0)),
        lambda: (
            b1[:8, None] & b1[:8],
            b1 * b1,
            b1 & b1,
            2 * i8,
            2.0 * b1,
            f8 / 2.0,
            f8**1.5,
            xp.exp(f8),
            f8 + b1,
        ),
        lambda: (cube.copy()[:2, :2, :2].__iadd__(box), c16 - c16, f8 * c16, c16.conj(), c16 * c16),
        lambda: (number.copy(), 2 * number, cube[:2, :2, 0].conj(), c16[::2].copy(), 0 + number),
        lambda: (number + number, number - number, c16 + c16, c16.copy(), f8 * b1),
        lambda: [xp.multiply(x, 2.0, out=matrix.copy()[:4, :4]) for x in (block.copy(), block)],
        lambda: (assign_items(cube, np.s_[:2, :2, :2], box), block * column[:4], c16[::2].conj(), 2 * c16),
        lambda: (f8 - f8, f8.astype("f4"), f4 * f4, f4[0, ...].copy(), 2.0 * f4, 0 + f4, f8 - f4, f4 + f4),
        # A GGA, with refinements around the nuclei
        lambda: (indices[:, :1] + indices[:1], cube.real[:, :1] + cube.real[:1], f8 + 1.0, f8 - 1.0),
        lambda: (assign_items(matrix, i8[:8], matrix), xp.add.at(f8.copy(), i8, f8), 2j * f8, f4[i8]),
        lambda: (square * square[:1], cube * cube[:, :1], matrix.T[:4].copy()),
        # The single-precision steps of the dense solver, in larger systems
        lambda: (
            matrix.T[:, :4].astype("f4"),
            single[:4, :4].copy(),
            assign_items(single, corner, f4[:16].reshape(4, 4)),
        ),
        lambda: (f4.copy(), xp.eye(2, dtype="f4"), f4.astype("f8"), f4 + 1.0, xp.maximum(f4, 1.0), -f4),
        lambda: (single[:, :1] - single[0], f4 / f4, f4 - f4, f8 + f4, f4 - f4[0, ...], f4 * 2.0),
        lambda: (single[:, :1] * single, single / single[:, :1], xp.sqrt(f4[0, ...]), f4[0, ...] < 1.0),
    ]


@functools.cache
def start_warm_up(device: Device) -> None:
    """Start the threads, unless an earlier run has finished the same operations with this cache."""
    if not device.is_gpu:
        return
    cuda = device.xp.cuda
    versions = device.xp.__version__, cuda.nvrtc.getVersion(), cuda.Device().compute_capability
    key = hashlib.sha256(Path(__file__).read_bytes() + repr(versions).encode()).hexdigest()[:16]
    marker = get_cache_directories()["CUPY_CACHE_DIR"] / f"lsdft-{key}"
    if marker.exists():
        return
    device_id, allocate = cuda.get_device_id(), cuda.MemoryPool().malloc  # outside the memory budget
    with cuda.using_allocator(allocate):
        pending = [*list_operations(device), marker.touch]
    iterator = iter(pending)

    def run_operations() -> None:
        with cuda.Device(device_id), cuda.using_allocator(allocate):
            for operation in iterator:
                operation()

    for _ in range(min(MAX_THREAD_COUNT, len(get_available_cores()) - 1)):
        thread = threading.Thread(target=run_operations, daemon=True)
        thread.start()
        atexit.register(thread.join)
    atexit.register(pending.clear)  # it runs first, so a short job waits only for the current groups
