"""Runs a schedule on the CPU: float64, and float32 for the low-precision products."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from ....backend import DeviceArray, get_vector_unit, jit_cached, parallel_for
from ....backend.numba_binding import add_fingerprint, popcount
from .cpu_codegen import Shape, compile_microkernel
from .packing import Formats, Layout, Packed, Rounding
from .parameters import SIDE, CpuParameters
from .screening import FP64, Schedule
from .tile_index import CELLS, FIRST_COLUMN

MAX_CHUNK_LENGTH = 64


class CpuTileKernel:
    def __init__(self, parameters: CpuParameters, extents: tuple[int, int, int]) -> None:
        if not (1 <= parameters.chunk <= MAX_CHUNK_LENGTH and parameters.unroll % 2 == 0):
            raise ValueError(f"the CPU kernel cannot run {parameters}")
        self.parameters = parameters
        lanes, registers = get_vector_unit()
        rows, depth, cols = extents[0], extents[1], -(-extents[2] // lanes) * lanes
        tuning = parameters.vectors, parameters.unroll, int(parameters.prefetch)
        self.shape = Shape(parameters.tile, rows, depth, cols, 0, lanes, registers, *tuning)
        self.flops = 2 * rows * depth * cols

    def compile_kernel(self, is_fp64: bool) -> Any:
        return compile_microkernel(self.shape._replace(low_precision=int(not is_fp64)))

    def get_formats(self, max_row_length: int) -> Formats:
        """Return the tile formats. float32 sums span one chunk, so `max_row_length` has no effect."""
        tile = self.parameters.tile
        rounding = 1.01 * (2 + self.parameters.chunk * tile) * 2.0**-24
        low_precision = Layout(tile, tile, self.shape._replace(low_precision=1).interleave)
        return Formats(Layout(tile, tile), low_precision, np.float32, 30, Rounding(rounding, 2.0**-40), None)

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
        cell_count = self.parameters.tile**2
        passes = [(a.fp64_masks, b.fp64_masks, a.fp64, b.fp64, alpha)]
        if inverse_scale:
            masks = a.low_precision_masks, b.low_precision_masks
            passes.append((*masks, a.low_precision, b.low_precision, alpha * inverse_scale))
        precisions = tuple(
            (
                *masks,
                left.ctypes.data,
                right.ctypes.data,
                cell_count * left.itemsize,
                scale,
                self.compile_kernel(precision == FP64).address,
            )
            for precision, (*masks, left, right, scale) in enumerate(passes)
        )
        arrays = *schedule[:3], schedule.masks, slots, a.offsets, b.offsets
        precision_arguments = (precisions * 2)[:2], len(precisions)  # one type, for one compilation

        def multiply_range(start: int, stop: int) -> None:
            outputs = c.reshape(-1, cell_count), squares
            _multiply_supertiles(start, stop, *arrays, *precision_arguments, self.parameters.chunk, *outputs)

        parallel_for(len(schedule.rows), multiply_range)


@intrinsic
def _call_address(typing: Any, address: Any, products: Any, count: Any, c: Any, scale: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values[1:]])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), values[1:])
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.int64, numba.int64, numba.int64, numba.float64), emit_ir


@numba.njit(inline="always")
def _count_lower_bits(mask: int, bit: int) -> int:
    return popcount(mask & ~(-1 << bit))


@jit_cached(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
@add_fingerprint
def _multiply_supertiles(
    start: int,
    stop: int,
    lists: DeviceArray,
    list_offsets: DeviceArray,
    lengths: DeviceArray,
    c_masks: DeviceArray,
    slots: DeviceArray,
    a_offsets: DeviceArray,
    b_offsets: DeviceArray,
    precisions: Any,
    precision_count: int,
    chunk: int,
    c: DeviceArray,
    squares: DeviceArray,
) -> None:
    # Two chunks are listed at a time: one is multiplied while the tiles of the next are prefetched.
    products = np.empty((2, CELLS, chunk, 3), np.int64)
    counts, addresses = np.zeros((2, CELLS), np.int64), np.empty(2 * SIDE, np.int64)
    tiles = np.empty(2 * SIDE * chunk, np.int64)
    supertile, precision, position, buffer = start, 0, 0, 0
    pending_supertile, pending_precision = start, 0
    c[slots[start] : slots[start + 1]] = 0.0
    while pending_supertile < stop:
        while supertile < stop and position >= lengths[supertile, precision]:
            precision, position = (precision + 1) % precision_count, 0
            supertile += precision == 0
        tile_count = 0
        if supertile < stop:
            a_masks, b_masks, a_base, b_base, tile_bytes, _, _ = precisions[precision]
            first = list_offsets[supertile]
            for offset in range(
                first + position, first + min(position + chunk, lengths[supertile, precision])
            ):
                mask, indices = lists[precision, offset, 0], lists[precision, offset, 1]
                left, k, right = indices >> 35, indices >> 32 & 7, indices & 0xFFFFFFFF
                a_first = a_offsets[left] >> 32 * precision & 0xFFFFFFFF
                b_first = b_offsets[right] >> 32 * precision & 0xFFFFFFFF
                for i in range(SIDE):
                    a_tile = a_first + _count_lower_bits(a_masks[left], SIDE * i + k)
                    b_tile = b_first + _count_lower_bits(b_masks[right], SIDE * k + i)
                    addresses[i] = tiles[tile_count] = a_base + tile_bytes * a_tile
                    tile_count += mask >> SIDE * i & 255 != 0
                    addresses[SIDE + i] = tiles[tile_count] = b_base + tile_bytes * b_tile
                    tile_count += mask >> i & FIRST_COLUMN != 0
                while mask:
                    cell = popcount(~mask & np.int64(np.uint64(mask) - np.uint64(1)))
                    mask ^= 1 << cell
                    count = counts[buffer, cell]
                    products[buffer, cell, count, 0] = addresses[cell >> 3]
                    products[buffer, cell, count, 1] = addresses[SIDE + (cell & 7)]
                    counts[buffer, cell] = count + 1
            position += chunk
        buffer = 1 - buffer
        scale, function = precisions[pending_precision][-2:]
        prefetched_count = 0
        for index in range(CELLS):
            cell = index & 35 | index << 1 & 24 | index >> 2 & 4  # by quadrants, whose tiles fit the cache
            for i in range(counts[buffer, cell]):
                products[buffer, cell, i, 2] = (
                    tiles[prefetched_count] if prefetched_count < tile_count else products[buffer, cell, i, 0]
                )
                prefetched_count += 1
            if counts[buffer, cell]:
                slot = slots[pending_supertile] + _count_lower_bits(c_masks[pending_supertile], cell)
                cell_products = products[buffer, cell].ctypes.data
                _call_address(function, cell_products, counts[buffer, cell], c[slot].ctypes.data, scale)
            counts[buffer, cell] = 0
        if supertile > pending_supertile:
            for slot in range(slots[pending_supertile], slots[pending_supertile + 1]):
                total = 0.0
                for cell in range(c.shape[1]):
                    total += c[slot, cell] * c[slot, cell]
                squares[slot] = total
            if supertile < stop:
                c[slots[supertile] : slots[supertile + 1]] = 0.0
        pending_supertile, pending_precision = supertile, precision
