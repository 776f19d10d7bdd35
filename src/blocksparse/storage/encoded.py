"""Lists of real blocks that are stored in several panels, with one number format per block."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..backend import Device, DeviceArray, SpillableArray, get_context
from ..backend.memory import get_address
from .blocks import Blocks, merge_blocks
from .codec import (
    BLOCK_ALIGNMENT,
    COUNT_SHIFT,
    FORMAT_SHIFT,
    MOVE_LANES,
    PANEL_SHIFT,
    BlockFormats,
    BlockSource,
    EncodedIndex,
    get_format_code,
    move_blocks,
)
from .indexing import exclusive_scan

MIN_ENCODED_ENTRIES = 16  # in a block, on average; for smaller ones the scale costs what the format saves
MAX_TOLERANCE_EXPONENT = 200  # beyond it, scales could leave the range of float64
MAX_GARBAGE_FRACTION = 0.5  # of the panels' bytes that a matrix keeps alive without using them
# Enough teams to saturate the bus, while most multiprocessors remain free for arithmetic.
TRANSFER_TEAMS = 24


@dataclass(frozen=True, eq=False)
class Panels:
    """The buffers that locations refer to. `dtype` is the type that users see."""

    device: Device
    dtype: np.dtype
    arrays: tuple[SpillableArray, ...]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @property
    def is_spilled(self) -> bool:
        return any(array.is_spilled for array in self.arrays)

    def restore_residency(self) -> None:
        """Move spilled panels back to the device while it has surplus memory."""
        for array in self.arrays:
            if not array.restore_residency():
                break

    def copy_to_device(self, device: Device) -> Panels:
        arrays = (device.make_spillable(device.asarray(array.load())) for array in self.arrays)
        return Panels(device, self.dtype, tuple(arrays))

    @contextlib.contextmanager
    def map_addresses(self) -> Iterator[DeviceArray]:
        """Yield the table of panel addresses, valid for kernels launched inside the `with` block."""
        mapped = [array.get_view() for array in self.arrays]  # a spill cannot free these meanwhile
        yield self.device.upload_constant([get_address(array) for array in mapped], np.int64)


@dataclass(frozen=True, eq=False)
class EncodedBlocks(Blocks):
    """`data` is `Panels`, and `offsets` are locations in them; see `codec`.

    A block's numbers are contiguous, except in the result of `view_sub_blocks` or `refine_blocking`.
    """

    scales: DeviceArray

    @classmethod
    def from_index(cls, index: Blocks, scales: DeviceArray) -> EncodedBlocks:
        blocks = cls(
            *index.blockings, index.rows, index.cols, index.offsets, index.strides, index.data, scales
        )
        return blocks.copy_norms_from(index)

    @property
    def format_codes(self) -> DeviceArray:
        return (self.offsets >> FORMAT_SHIFT) & 3

    def _take_values(self, index: Any) -> tuple[Any, ...]:
        return self.data, self.scales[index]

    def scale(self, factor: float) -> EncodedBlocks:
        """Return `factor` times these blocks, sharing the panels."""
        scaled = replace(self, scales=self.scales * factor)
        return (
            scaled.with_norms(self.norms * abs(factor)) if self.has_norms and np.isfinite(factor) else scaled
        )

    def decode(self) -> Blocks:
        return self.pack()

    def compute_norms(self) -> DeviceArray:
        norms = self.device.xp.empty(len(self))
        for span in split_into_batches(self):
            norms[span] = self.take(span).pack().norms
        return norms

    def copy_to(self, target: Blocks, scale: complex = 1.0) -> None:
        factor = complex(scale) if target.data.dtype.kind == "c" else float(scale.real)
        self._launch_kernel(self.codec.decode, target, factor)

    def add_to(self, target: Blocks, factor: float, indices: DeviceArray) -> None:
        """Add `factor` times block `indices[i]`, unless that is negative, to the untransposed `target[i]`."""
        self._launch_kernel(self.codec.accumulate, target, float(factor), indices)

    @contextlib.contextmanager
    def map_source(self) -> Iterator[BlockSource]:
        with self.data.map_addresses() as addresses:
            yield BlockSource._make((*self.geometry, self.scales, addresses))

    def _launch_kernel(self, kernel: Any, target: Blocks, *arguments: Any) -> None:
        with self.map_source() as source:
            kernel(self.device, len(target), source, target.offsets, target.strides, target.data, *arguments)


def split_into_batches(blocks: Blocks) -> list[slice]:
    """Return slices of `blocks` whose decoded size is about the budget's batch size."""
    step = max(1, blocks.device.budget.get_batch_bytes() * len(blocks) // max(8 * blocks.count_entries(), 1))
    return [slice(start, start + step) for start in range(0, len(blocks), step)]


def to_encoded(blocks: Blocks, panel: SpillableArray | None = None) -> EncodedBlocks:
    """View real `blocks` as one panel. If given, `panel` must hold their data."""
    if isinstance(blocks, EncodedBlocks):
        return blocks
    device, dtype = blocks.device, blocks.data.dtype
    panels = Panels(device, dtype, (panel or SpillableArray(device.budget, blocks.data, can_spill=False),))
    index = replace(blocks, offsets=blocks.offsets + (get_format_code(dtype) << FORMAT_SHIFT), data=panels)
    return EncodedBlocks.from_index(index.copy_norms_from(blocks), device.xp.ones(len(blocks)))


def compute_panel_layout(sizes: DeviceArray, codes: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    """Return the locations of consecutive blocks in panel 0, and their byte offsets followed by the total."""
    byte_offsets = exclusive_scan(((sizes << codes) + (BLOCK_ALIGNMENT - 1)) & -BLOCK_ALIGNMENT)
    return (byte_offsets[:-1] >> codes) + (codes << FORMAT_SHIFT), byte_offsets


def should_encode(blocks: Blocks, tolerance: float) -> bool:
    entry_count = blocks.row_blocking.mean * blocks.col_blocking.mean
    is_in_range = 10.0**-MAX_TOLERANCE_EXPONENT < tolerance < 10.0**MAX_TOLERANCE_EXPONENT
    return is_in_range and entry_count >= MIN_ENCODED_ENTRIES


def encode_blocks(
    blocks: Blocks, tolerance: float, min_norm: float | None, is_packed: bool = False
) -> EncodedBlocks:
    """Copy `blocks` to a new panel, each with an error within `tolerance` in Frobenius norm.

    Transposed blocks need a `tolerance` of 0. Unless `min_norm` is None, blocks that are zero or have a
    smaller norm are dropped. `is_packed` marks packed, unshared data that can be used without a copy.
    """
    device, dtype, xp = blocks.device, blocks.data.dtype, blocks.device.xp
    if not should_encode(blocks, tolerance):
        selected = blocks if min_norm is None else blocks.filter_by_norm(min_norm)
        copy = blocks if is_packed and selected is blocks else selected.pack()
        return to_encoded(copy.with_norms(copy.norms), device.make_spillable(copy.data))
    count, source = len(blocks), (*blocks.geometry, blocks.data)
    ends = xp.zeros(count + 2, np.int64)
    formats = BlockFormats(
        get_format_code(dtype), xp.empty(count), xp.empty(count), xp.empty(count, np.int8), ends
    )
    min_norm = 0.0 if min_norm is None else max(min_norm, 5e-324)
    blocks.codec.choose_formats(device, count, *source, tolerance, min_norm, formats)
    if count:
        xp.cumsum(ends[1:-1], out=ends[1:-1])
    total, has_overflow = ends[-2:].tolist()
    if has_overflow:
        formats.norms[:] = xp.where(xp.isnan(formats.norms), blocks.compute_norms(), formats.norms)
    stored_count, word_count = divmod(total, 1 << COUNT_SHIFT)
    panel = device.budget.allocate_or_spill(word_count * BLOCK_ALIGNMENT // 4, np.int32)
    index = EncodedIndex(*(xp.empty(stored_count, x) for x in [np.int64] * 4 + [np.float64] * 2))
    blocks.codec.encode(device, count, *source, formats, get_address(panel), index)
    panels = Panels(device, dtype, (device.make_spillable(panel),))
    return EncodedBlocks(
        *blocks.blockings, index.rows, index.cols, index.locations, index.strides, panels, index.scales
    ).with_norms(index.norms)


def start_copy(
    blocks: EncodedBlocks, allocate: Any, overlap: bool
) -> tuple[DeviceArray, DeviceArray, Callable[[], None]]:
    """Start to copy the blocks' stored bytes to one new buffer, which is to be panel 0.

    Returns the buffer, the new locations, and a function that must be called before either is used. With
    `overlap`, the copy runs concurrently with the kernels launched until then.
    """
    device, codes, sizes = blocks.device, blocks.format_codes, blocks.sizes
    locations, byte_offsets = compute_panel_layout(sizes, codes)
    buffer, byte_counts = allocate(int(byte_offsets[-1]) // 4, np.int32), sizes << codes
    step = -(-len(blocks) // TRANSFER_TEAMS) if overlap and device.is_gpu else MOVE_LANES // 8
    mapping = contextlib.ExitStack()
    arguments = mapping.enter_context(blocks.data.map_addresses()), blocks.offsets, byte_counts, byte_offsets

    def launch_copy() -> None:
        move_blocks(device, -(-len(blocks) // max(step, 1)), step, *arguments, buffer)

    if overlap:
        join = get_context(device).start_transfer(launch_copy)
        mapping.callback(lambda arrays: join(), (*arguments, buffer))  # they must outlive the transfer
    else:
        launch_copy()
    finish = functools.partial(mapping.close)
    weakref.finalize(finish, mapping.close)  # after an error too, or the copy could overwrite reused memory
    return buffer, locations, finish


def compact_blocks(blocks: EncodedBlocks) -> EncodedBlocks:
    """Copy `blocks` to new panels if most of their current panels' bytes are unused."""
    device = blocks.device
    if int((blocks.sizes << blocks.format_codes).sum()) >= (1 - MAX_GARBAGE_FRACTION) * blocks.data.nbytes:
        return blocks
    parts = []
    for span in split_into_batches(blocks) or [slice(0)]:
        part = blocks.take(span)
        buffer, locations, finish = start_copy(part, device.budget.allocate_or_spill, overlap=False)
        finish()
        panels = Panels(device, blocks.data.dtype, (device.make_spillable(buffer),))
        parts.append(replace(part, offsets=locations, data=panels).copy_norms_from(part))
    return concatenate_blocks(parts)


def concatenate_blocks(parts: Sequence[Blocks]) -> EncodedBlocks:
    """Return one view of the real blocks of all `parts`, in order."""
    encoded = list(map(to_encoded, parts))
    first, xp = encoded[0], encoded[0].device.xp
    if len(encoded) == 1:
        return first
    arrays: list[SpillableArray] = []
    first_panels: dict[Panels, int] = {}
    for part in encoded:
        if part.data not in first_panels:
            first_panels[part.data] = len(arrays)
            arrays += part.data.arrays
    rows, cols, strides, scales = (
        xp.concatenate([getattr(part, name) for part in encoded])
        for name in ("rows", "cols", "strides", "scales")
    )
    locations = xp.concatenate([part.offsets + (first_panels[part.data] << PANEL_SHIFT) for part in encoded])
    panels = replace(first.data, arrays=tuple(arrays))
    blocks = EncodedBlocks(*first.blockings, rows, cols, locations, strides, panels, scales)
    if all(part.has_norms for part in encoded):
        blocks.with_norms(xp.concatenate([part.norms for part in encoded]))
    return blocks


def join_views(parts: Sequence[Blocks]) -> Blocks:
    """Return the sorted union of disjoint `parts`: a temporary view if any is encoded, else a packed copy."""
    is_encoded = any(isinstance(part, EncodedBlocks) for part in parts)
    return concatenate_blocks(parts).sort_by_key() if is_encoded else merge_blocks(parts)


def merge_stored_blocks(parts: Sequence[Blocks]) -> Blocks:
    """Return the sorted union of disjoint `parts` in storage format, sharing the panels of encoded parts."""
    if not any(isinstance(part, EncodedBlocks) for part in parts):
        return merge_blocks(parts)
    parts = [x if isinstance(x, EncodedBlocks) else encode_blocks(x, 0.0, None) for x in parts]
    return compact_blocks(concatenate_blocks(parts).sort_by_key())
