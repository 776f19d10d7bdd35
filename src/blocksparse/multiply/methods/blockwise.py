"""The product block by block: for scattered patterns, very large blocks, and GPUs without tensor cores."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ...backend import DeviceArray, Kernel, kernel, unsigned
from ...storage import Blocks, EncodedBlocks
from ...storage.indexing import (
    exclusive_scan,
    expand_counts,
    find_indices,
    find_run_offsets,
    sort_unique,
    split_by_weight,
)
from ...storage.kernels import get_lane_grid
from ..options import LocalProduct

PAIRS_PER_BATCH = 1 << 22
BYTES_PER_PAIR = 160  # of index arrays


class Factors(NamedTuple):
    """The column, offset and stride of one operand's block in each block product, and its data."""

    cols: DeviceArray
    offsets: DeviceArray
    strides: DeviceArray
    data: DeviceArray


def multiply_block_pairs(task: LocalProduct, b: Blocks, use_blas: bool) -> Iterator[Blocks]:
    """Yield batches of `task.a` times `b`. With `use_blas`, each block product is one BLAS call."""
    a, device, options = task.a, b.device, task.options
    xp, itemsize = device.xp, a.data.dtype.itemsize
    available_bytes = task.workspace.get_byte_limit(0, 1.0)
    if itemsize * (a.count_entries() + b.count_entries() * (a is not b)) < available_bytes / 2:
        a, b = (a.decode(),) * 2 if a is b else (a.decode(), b.decode())
    pattern_keys = task.addend.keys if task.addend is not None and options.keep_pattern else None
    pair_counts = (b.indptr[1:] - b.indptr[:-1])[a.cols]
    a_indptr, thresholds = a.host_indptr, device.asarray(task.thresholds)
    pair_bytes = BYTES_PER_PAIR + itemsize * b.col_blocking.mean * (a.row_blocking.mean + b.row_blocking.mean)
    limit = min(PAIRS_PER_BATCH, available_bytes / 2 / pair_bytes)
    for first_row, last_row in split_by_weight(device.to_host(exclusive_scan(pair_counts)[a.indptr]), limit):
        first = int(a_indptr[first_row])
        left, right = expand_counts(pair_counts[first : a_indptr[last_row]])
        left += first
        right += b.indptr[a.cols[left]]
        rows, cols = a.rows[left], b.cols[right]
        # As in `screening`, nothing is skipped on the diagonal.
        below_threshold = (a.norms[left] * b.norms[right] < thresholds[rows]) & (rows != cols)
        mask = ~below_threshold & task.is_in_stored_triangle(rows, cols)
        if pattern_keys is not None:
            mask &= find_indices(pattern_keys, rows * b.col_blocking.count + cols) >= 0
        selected = xp.flatnonzero(mask)
        keys = rows[selected] * b.col_blocking.count + cols[selected]
        order = xp.argsort(keys, kind="stable")
        keys, selected = keys[order], selected[order]
        pair_offsets = find_run_offsets(keys)
        c = Blocks.allocate_for_keys(a.row_blocking, b.col_blocking, keys[pair_offsets[:-1]], a.data.dtype)
        c.data.fill(0)
        a_blocks, b_blocks = _decode_blocks(a, left[selected]), _decode_blocks(b, right[selected])
        if use_blas:
            _multiply_pairs_by_blas(a_blocks, b_blocks, pair_offsets, c)
        else:
            factors = (Factors(x.cols, x.offsets, x.strides, x.data) for x in (a_blocks, b_blocks))
            product = _make_kernel(8 if a.row_blocking.mean * b.col_blocking.mean < 50 else 128)
            product(device, len(c), *c.geometry, c.data, pair_offsets, a.col_blocking.sizes, *factors)
        flops = int((a_blocks.sizes * b.col_blocking.sizes[b_blocks.cols]).sum()) * (
            8 if a.data.dtype.kind == "c" else 2
        )
        options.statistics.add_products(len(selected), flops, len(left) - len(selected))
        yield c if options.alpha == 1 else c.with_data(c.data * options.alpha)


def _decode_blocks(blocks: Blocks, index: DeviceArray) -> Blocks:
    """Return `blocks[index]` decoded. A block that occurs repeatedly in `index` is decoded once."""
    if not isinstance(blocks, EncodedBlocks):
        return blocks.take(index)
    unique_index = sort_unique(index)
    return blocks.take(unique_index).decode().take(blocks.device.xp.searchsorted(unique_index, index))


def _multiply_pairs_by_blas(a_blocks: Blocks, b_blocks: Blocks, pair_offsets: DeviceArray, c: Blocks) -> None:
    factors = zip(_iterate_arrays(a_blocks), _iterate_arrays(b_blocks), strict=True)
    for total, count in zip(_iterate_arrays(c), (pair_offsets[1:] - pair_offsets[:-1]).tolist(), strict=True):
        for _ in range(count):
            left, right = next(factors)
            total += left @ right


def _iterate_arrays(blocks: Blocks) -> Iterator[DeviceArray]:
    """Yield a 2-D view of each of `blocks`, which must be packed or transposes of packed blocks."""
    heights, widths = blocks.row_blocking.sizes[blocks.rows], blocks.col_blocking.sizes[blocks.cols]
    for height, width, start, stride in zip(
        heights.tolist(), widths.tolist(), blocks.offsets.tolist(), blocks.strides.tolist(), strict=True
    ):
        flat = blocks.data[start : start + height * width]
        yield flat.reshape(height, width) if stride > 0 else flat.reshape(width, height).T


@functools.cache
def _make_kernel(lanes: int) -> Kernel:
    return kernel(lanes, grain=50)(_accumulate_block)


def _accumulate_block(
    block: int,
    lane: int,
    row_sizes: DeviceArray,
    col_sizes: DeviceArray,
    rows: DeviceArray,
    cols: DeviceArray,
    offsets: DeviceArray,
    strides: DeviceArray,
    c: DeviceArray,
    pair_offsets: DeviceArray,
    inner_sizes: DeviceArray,
    a: Factors,
    b: Factors,
) -> None:
    height, width = row_sizes[rows[block]], col_sizes[cols[block]]
    first_row, row_step, first_col, col_step = get_lane_grid(lane, height)
    for pair in range(pair_offsets[block], pair_offsets[block + 1]):
        a_row_stride, a_col_stride = max(a.strides[pair], 1), max(-a.strides[pair], 1)
        b_row_stride, b_col_stride = max(b.strides[pair], 1), max(-b.strides[pair], 1)
        depth = inner_sizes[a.cols[pair]]
        for row in range(first_row, height, row_step):
            for col in range(first_col, width, col_step):
                left, right = a.offsets[pair] + row * a_row_stride, b.offsets[pair] + col * b_col_stride
                index = unsigned(offsets[block] + row * strides[block] + col)
                total = c[index]
                for k in range(depth):
                    total += (
                        a.data[unsigned(left + k * a_col_stride)] * b.data[unsigned(right + k * b_row_stride)]
                    )
                c[index] = total
