"""Runs a schedule on the GPU's tensor cores: float64, and float16 for the low-precision products."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

import numpy as np

from ....backend import DeviceArray
from ....backend.device import GPU
from .packing import Formats, Layout, Packed, Rounding
from .parameters import RECTANGLES, SIDE, GpuParameters, GpuVariant, has_register_reallocation
from .screening import MIN_EXACT_SQUARES, Schedule

SERIES_STRIDE = 64  # schedule stride between the tasks of one thread block
MIN_WAVE_COUNT = 16  # of thread blocks, below which a series would leave multiprocessors idle at the end


def generate_source(device: Any, variant: GpuVariant, extent: int) -> str:
    """Return the CUDA source of `variant`, for `extent` inner indices in float64, or rows in float16."""
    producer_count, producer_registers, consumer_registers = variant.allocate_warps(device)
    constants = {
        "TILE": variant.tile,
        "FP64_STEPS": extent // 4 * variant.is_fp64,
        "HEIGHT": variant.tile if variant.is_fp64 else extent,
        "BLOCK_ROWS": RECTANGLES[variant.block_tiles][0],
        "BLOCK_COLS": RECTANGLES[variant.block_tiles][1],
        "WARP_ROWS": RECTANGLES[variant.warp_tiles][0],
        "WARP_COLS": RECTANGLES[variant.warp_tiles][1],
        "PRODUCERS": producer_count,
        "PRODUCER_REGISTERS": producer_registers,
        "CONSUMER_REGISTERS": consumer_registers,
        "SHARED_BYTES": variant.count_shared_bytes(device),
        "RESIDENT": variant.resident,
        "DEPTH": variant.depth,
        "BULK_COPY": int(variant.bulk_copy),
        "SERIES_STRIDE": SERIES_STRIDE,
        "MIN_EXACT_SQUARES": MIN_EXACT_SQUARES,
    }
    lines = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    files = (resources.files(__package__).joinpath(name) for name in ("tile_ring.cu", "tile_product.cu"))
    return lines + "".join(file.read_text() for file in files)


def get_compiler_options(device: Any) -> tuple[str, ...]:
    # NVRTC takes the first of several targets, and CuPy appends its own.
    return ("--std=c++17", *["-arch=sm_90a"] * has_register_reallocation(device))


@functools.cache
def _compile_kernel(variant: GpuVariant, extent: int) -> Any:
    source = generate_source(GPU, variant, extent)
    kernel = GPU.xp.RawKernel(source, "tile_product", options=get_compiler_options(GPU))
    kernel.max_dynamic_shared_size_bytes = variant.count_shared_bytes(GPU)
    return kernel


class GpuTileKernel:
    def __init__(self, parameters: GpuParameters, extents: tuple[int, int, int]) -> None:
        if not parameters.fits_device(GPU):
            raise ValueError(f"this GPU has too few registers or too little shared memory for {parameters}")
        self.generation, self.parameters = GPU.properties["major"], parameters
        # The rows of a float16 tile that are stored. Copies read more unless tiles are aligned to 32 bytes.
        self.height = max(extents[:2]) + max(extents[:2]) * parameters.tile % 16 // 8
        self.inner_extent = -(-extents[1] // 4) * 4
        self.flops = 2 * parameters.tile**3

    def compile_kernel(self, is_fp64: bool) -> Any:
        return _compile_kernel(
            self.parameters.get_variant(is_fp64), self.inner_extent if is_fp64 else self.height
        )

    def get_formats(self, max_row_length: int) -> Formats:
        """Return the tile formats. Operands round by 2^-11, and instructions truncate terms and sums.

        sm_80 adds 8 terms at a time with one guard bit, and sm_90 adds 16 with two (Fasi et al., PeerJ
        Computer Science 7, e330; Khattak and Mikaitis, arXiv:2512.07004).
        """
        tile = self.parameters.tile
        ulp_count = tile // 16 * 5.25 + tile % 16 / 8 * 3.25 if self.generation == 9 else tile / 8 * 5.5
        rounding = 1.01 * (2.0**-10 + max_row_length * ulp_count * 2.0**-23)
        # A split product has an error of 2^-22 per operand and for the product of the remainders. Two of its
        # three steps truncate a sum of its size, and it is then added to the others with rounding.
        split_rounding = 1.01 * ((6 + 2 * ulp_count) * 2.0**-23 + max_row_length * 2.0**-24)
        # An entry under 2^-14 rounds by up to 2^-25, of a largest entry scaled to at least 2^14.
        underflow = tile * 2.0 ** (-25 - 14)
        low_precision, split = (
            Rounding(rounding, underflow * 2.0**11),
            Rounding(split_rounding, 2 * underflow / split_rounding),
        )
        return Formats(Layout(tile, 4), Layout(self.height, 8), np.float16, 15, low_precision, split)

    def __call__(
        self,
        schedule: Schedule,
        slots: DeviceArray,
        a: Packed,
        b: Packed,
        inverse_scale: float,
        alpha: float,
        min_norm: float,
        c: DeviceArray,
        squares: DeviceArray,
    ) -> None:
        lists = schedule.lists, np.int64(schedule.lists.shape[1]), schedule.list_offsets, schedule.lengths
        arrays = *lists, schedule.masks, schedule.fp64_masks, slots, c, squares
        # Both are listed first, since each list waits for the stream.
        has_fp64 = len(a.fp64) and len(b.fp64)
        fp64_tasks = (
            _list_tasks(schedule.fp64_masks, self.parameters.fp64_block_tiles) if has_fp64 else slots[:0]
        )
        if inverse_scale:
            names = "low_precision_masks", "offsets", "low_precision", "remainders"
            operands = [getattr(operand, name) for name in names for operand in (a, b)]
            min_square = np.float64(0.99 * min_norm * min_norm)  # the margin covers float32 sums
            arguments = np.float64(alpha * inverse_scale), *operands
            tasks = _list_tasks(schedule.masks, self.parameters.block_tiles)
            self._launch_kernel(False, tasks, *arrays, *arguments, schedule.addend_masks, min_square)
        operands = [
            getattr(operand, name) for name in ("fp64_masks", "offsets", "fp64") for operand in (a, b)
        ]
        self._launch_kernel(True, fp64_tasks, *arrays, np.float64(alpha), *operands, np.bool_(inverse_scale))

    def _launch_kernel(self, is_fp64: bool, tasks: DeviceArray, *arguments: Any) -> None:
        if not len(tasks):
            return
        variant = self.parameters.get_variant(is_fp64)
        wave_size = GPU.properties["multiProcessorCount"] * variant.resident
        series = min(max(len(tasks) // (MIN_WAVE_COUNT * wave_size), 1), self.parameters.series)
        self.compile_kernel(is_fp64)(
            (-(-len(tasks) // (SERIES_STRIDE * series)) * SERIES_STRIDE,),
            (32 * (variant.consumer_count + variant.allocate_warps(GPU)[0]),),
            (tasks, np.uint32(len(tasks)), np.uint32(series), *arguments),
            shared_mem=variant.count_shared_bytes(GPU),
        )


def _list_tasks(masks: DeviceArray, block_tiles: int) -> DeviceArray:
    """Return the indices of the rectangles of `block_tiles` tiles that intersect the supertiles' `masks`."""
    return GPU.xp.flatnonzero(masks[:, None] & GPU.upload_constant(_list_rectangles(block_tiles)))


@functools.cache
def _list_rectangles(block_tiles: int) -> np.ndarray:
    height, width = RECTANGLES[block_tiles]
    bits = np.uint64(1) << np.arange(SIDE * SIDE, dtype=np.uint64)
    return bits.reshape(-1, height, SIDE // width, width).sum(axis=(1, 3)).ravel().view(np.int64)
