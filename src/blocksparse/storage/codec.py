"""The formats in which panels store real blocks, and the kernels that write and read them.

A block is `scale` times its stored numbers. Its *location* is one int64: the index of its panel, its format
code, and the offset of its first number in units of that format. The code is the base-2 logarithm of the
item size: 0 is int8, 1 is int16, 2 is float32 and 3 is float64.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from ..backend import (
    LANES,
    DeviceArray,
    Kernel,
    atomic_or,
    device_function,
    kernel,
    local_array,
    round_even,
    sqrt,
    team_sum,
    unsigned,
    view_memory,
)
from .kernels import ENTRIES_PER_THREAD, copy_block, get_lane_grid, make_block_copier

FORMAT_SHIFT = 40
PANEL_SHIFT = 42
OFFSET_MASK = (1 << FORMAT_SHIFT) - 1
BLOCK_ALIGNMENT = 8  # bytes
COUNT_SHIFT = 34  # a panel has under 2^COUNT_SHIFT units of BLOCK_ALIGNMENT bytes
MOVE_LANES = 1024
INT8_MAX, INT16_MAX = 127.0, 32767.0
FLOAT32_ROUNDING = 2.0**-24
# Scaling a rounded block back to its norm adds up to 1% to its error.
TOLERANCE_FRACTION = 0.98


class BlockSource(NamedTuple):
    """Encoded blocks as a kernel argument, with the `addresses` of their panels."""

    row_sizes: DeviceArray
    col_sizes: DeviceArray
    rows: DeviceArray
    cols: DeviceArray
    locations: DeviceArray
    strides: DeviceArray
    scales: DeviceArray
    addresses: DeviceArray


class BlockFormats(NamedTuple):
    """How blocks will be encoded.

    `ends[i + 1]` is 2^COUNT_SHIFT plus the size of block i, or 0 if it is dropped, and then their cumulative
    sum. The last element is set if a norm is NaN.
    """

    native_code: int
    norms: DeviceArray
    bounds: DeviceArray
    codes: DeviceArray
    ends: DeviceArray


class EncodedIndex(NamedTuple):
    """The blocks that are stored."""

    rows: DeviceArray
    cols: DeviceArray
    locations: DeviceArray
    strides: DeviceArray
    scales: DeviceArray
    norms: DeviceArray


class CodecKernels(NamedTuple):
    choose_formats: Kernel
    encode: Kernel
    decode: Kernel
    accumulate: Kernel


def get_codec_kernels(entry_count: float) -> CodecKernels:
    """Return the kernels whose team size suits blocks of `entry_count` entries."""
    return _make_kernels(*((8, 25) if entry_count < 100 else (32, 500)))


@functools.cache
def _make_kernels(lanes: int, typical_entry_count: int) -> CodecKernels:
    bodies = _choose_formats, _encode_block, _decode_block_to_target, _accumulate_block
    return CodecKernels(*(kernel(lanes, ENTRIES_PER_THREAD // typical_entry_count)(body) for body in bodies))


def get_format_code(dtype: Any) -> int:
    return np.dtype(dtype).itemsize.bit_length() - 1


def estimate_entry_bytes(norms: np.ndarray) -> float:
    """Estimate the mean item size of Gaussian blocks whose `norms` are in units of the tolerance."""
    limits = INT8_MAX / 2, INT16_MAX / 2, 1 / FLOAT32_ROUNDING
    return float(np.mean(1 << np.searchsorted(limits, norms))) if len(norms) else 8.0


@device_function
def resolve_location(addresses: DeviceArray, location: int) -> tuple[int, int]:
    """Return a block's address and format code."""
    code = (location >> FORMAT_SHIFT) & 3
    return addresses[location >> PANEL_SHIFT] + ((location & OFFSET_MASK) << code), code


@device_function
def decode_block(
    lane: int,
    lanes: int,
    source: BlockSource,
    block: int,
    target: DeviceArray,
    start: int,
    target_stride: int,
    factor: Any,
) -> None:
    """Like `copy_block`, reading from a panel."""
    height, width = source.row_sizes[source.rows[block]], source.col_sizes[source.cols[block]]
    stride, scale = source.strides[block], factor * source.scales[block]
    address, code = resolve_location(source.addresses, source.locations[block])
    if code == 0:
        int8s = view_memory(address, np.int8)
        copy_block(lane, lanes, height, width, int8s, 0, stride, target, start, target_stride, scale)
    elif code == 1:
        int16s = view_memory(address, np.int16)
        copy_block(lane, lanes, height, width, int16s, 0, stride, target, start, target_stride, scale)
    elif code == 2:
        singles = view_memory(address, np.float32)
        copy_block(lane, lanes, height, width, singles, 0, stride, target, start, target_stride, scale)
    else:
        doubles = view_memory(address, np.float64)
        copy_block(lane, lanes, height, width, doubles, 0, stride, target, start, target_stride, scale)


@device_function
def _load_number(address: int, code: int, index: int) -> float:
    number = 0.0
    if code == 0:
        number += view_memory(address, np.int8)[unsigned(index)]
    elif code == 1:
        number += view_memory(address, np.int16)[unsigned(index)]
    elif code == 2:
        number += view_memory(address, np.float32)[unsigned(index)]
    else:
        number += view_memory(address, np.float64)[unsigned(index)]
    return number


def _decode_block_to_target(
    block: int,
    lane: int,
    source: BlockSource,
    target_offsets: DeviceArray,
    target_strides: DeviceArray,
    target: DeviceArray,
    factor: Any,
) -> None:
    decode_block(lane, LANES, source, block, target, target_offsets[block], target_strides[block], factor)


def _accumulate_block(
    target_block: int,
    lane: int,
    source: BlockSource,
    target_offsets: DeviceArray,
    target_strides: DeviceArray,
    target: DeviceArray,
    factor: float,
    indices: DeviceArray,
) -> None:
    block = indices[target_block]
    if block < 0:
        return
    height, width = source.row_sizes[source.rows[block]], source.col_sizes[source.cols[block]]
    address, code = resolve_location(source.addresses, source.locations[block])
    row_stride, col_stride = max(source.strides[block], 1), max(-source.strides[block], 1)
    scale = factor * source.scales[block]
    first_row, row_step, first_col, col_step = get_lane_grid(lane, height)
    for row in range(first_row, height, row_step):
        start = target_offsets[target_block] + row * target_strides[target_block]
        for col in range(first_col, width, col_step):
            number = _load_number(address, code, row * row_stride + col * col_stride)
            target[unsigned(start + col)] += scale * number


@device_function
def _add_eighth_power(powers: DeviceArray, index: int, entry: float) -> float:
    square = entry * entry
    powers[0] += (square * square) * (square * square)
    return square


_sum_powers = make_block_copier(_add_eighth_power)


def _choose_formats(
    block: int,
    lane: int,
    row_sizes: DeviceArray,
    col_sizes: DeviceArray,
    rows: DeviceArray,
    cols: DeviceArray,
    offsets: DeviceArray,
    strides: DeviceArray,
    data: DeviceArray,
    tolerance: float,
    min_norm: float,
    formats: BlockFormats,
) -> None:
    """Find each block's norm, a bound on its entries, and the smallest format that is within `tolerance`.

    The bound is the 8-norm: unlike the maximum it is a sum, which vectorises, and it is seldom 20% larger.
    Sums are in units of `tolerance`. Where they leave the range of float64, the norm is NaN.
    """
    height, width = row_sizes[rows[block]], col_sizes[cols[block]]
    start, stride, powers = offsets[block], strides[block], local_array(1, np.float64)
    powers[0] = 0.0
    squares = _sum_powers(lane, LANES, height, width, data, start, stride, powers, 0, width, 1.0 / tolerance)
    norm, bound = sqrt(team_sum(squares)), sqrt(sqrt(sqrt(team_sum(powers[0])))) * (1 + 1e-12)
    code, max_error = formats.native_code, 0.5 * bound * sqrt(1.0 * height * width)
    # Diagonal blocks stay exact, so that traces and shifts do.
    if rows[block] != cols[block] and norm > 1e-30:
        if max_error < TOLERANCE_FRACTION * INT8_MAX:
            code = 0
        elif max_error < TOLERANCE_FRACTION * INT16_MAX:
            code = 1
        elif norm * FLOAT32_ROUNDING < TOLERANCE_FRACTION:
            code = 2
    if lane == 0:
        formats.norms[block] = norm * tolerance if norm < 1e150 else np.nan
        formats.bounds[block], formats.codes[block] = bound * tolerance, code
        if not formats.norms[block] < min_norm:
            size = ((height * width << code) + BLOCK_ALIGNMENT - 1) // BLOCK_ALIGNMENT
            formats.ends[block + 1] = (1 << COUNT_SHIFT) + size
        if not norm < 1e150:
            atomic_or(formats.ends, len(formats.ends) - 1, 1)


@device_function
def _store_float(numbers: DeviceArray, index: int, number: Any) -> float:
    """Store `number` at `numbers[index]`, and return its square."""
    numbers[unsigned(index)] = number
    return (1.0 * number) * number


@device_function
def _store_integer(numbers: DeviceArray, index: int, number: float) -> float:
    return _store_float(numbers, index, np.int32(round_even(number)))


_write_integers, _write_floats = make_block_copier(_store_integer), make_block_copier(_store_float)


def _encode_block(
    block: int,
    lane: int,
    row_sizes: DeviceArray,
    col_sizes: DeviceArray,
    rows: DeviceArray,
    cols: DeviceArray,
    offsets: DeviceArray,
    strides: DeviceArray,
    data: DeviceArray,
    formats: BlockFormats,
    panel_address: int,
    index: EncodedIndex,
) -> None:
    """Encode one block. Its scale preserves the norm, so rounding biases neither the filter nor tr A^T A."""
    if formats.ends[block + 1] == formats.ends[block]:
        return
    height, width = row_sizes[rows[block]], col_sizes[cols[block]]
    start, stride, bound = offsets[block], strides[block], formats.bounds[block]
    byte_offset = (formats.ends[block] & (1 << COUNT_SHIFT) - 1) * BLOCK_ALIGNMENT
    address, code = panel_address + byte_offset, np.int64(formats.codes[block])
    squares, factor = 0.0, 1.0
    if code == 0:
        int8s, factor = view_memory(address, np.int8), INT8_MAX / bound
        squares = _write_integers(lane, LANES, height, width, data, start, stride, int8s, 0, width, factor)
    elif code == 1:
        int16s, factor = view_memory(address, np.int16), INT16_MAX / bound
        squares = _write_integers(lane, LANES, height, width, data, start, stride, int16s, 0, width, factor)
    elif code == 2:
        singles = view_memory(address, np.float32)
        factor = 1.0 if code == formats.native_code else 1.0 / bound
        squares = _write_floats(lane, LANES, height, width, data, start, stride, singles, 0, width, factor)
    else:
        doubles = view_memory(address, np.float64)
        squares = _write_floats(lane, LANES, height, width, data, start, stride, doubles, 0, width, factor)
    squares = team_sum(squares)
    if lane == 0:
        stored, norm = formats.ends[block] >> COUNT_SHIFT, formats.norms[block]
        index.rows[stored], index.cols[stored], index.strides[stored] = rows[block], cols[block], width
        index.locations[stored], index.norms[stored] = (byte_offset >> code) + (code << FORMAT_SHIFT), norm
        index.scales[stored] = 1.0 if code == formats.native_code else norm / sqrt(squares)


@kernel(lanes=MOVE_LANES)
def move_blocks(
    team: int,
    lane: int,
    blocks_per_team: int,
    addresses: DeviceArray,
    locations: DeviceArray,
    byte_counts: DeviceArray,
    byte_offsets: DeviceArray,
    target: DeviceArray,
) -> None:
    """Copy the stored bytes of contiguous blocks into an array of int32. One warp copies each block."""
    lanes = min(LANES, 32)
    last = min((team + 1) * blocks_per_team, len(locations))
    for block in range(team * blocks_per_team + (lane >> 5), last, max(LANES >> 5, 1)):
        address, _code = resolve_location(addresses, locations[block])
        int32s, count = view_memory(address, np.int32), (byte_counts[block] + 3) >> 2
        copy_block(lane & 31, lanes, 1, count, int32s, 0, count, target, byte_offsets[block] >> 2, count, 1)
