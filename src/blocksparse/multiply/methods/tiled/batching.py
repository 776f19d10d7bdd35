"""Batches of a product whose packed operands fit the workspace.

Packed tiles take up to 12 bytes an entry, for both triangles, so they can be 15 times the stored matrix. If
they do not all fit, B is packed a panel of columns at a time. For each batch of rows, A then packs only the
tiles that the batch multiplies, in only the formats that it needs.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from ....backend import get_array_device
from ...panel_source import prefetch_blocks
from ...workspace import Workspace
from .packing import Packed, Selection, TiledOperand
from .screening import Schedule, ScheduleBuilder, Totals

B_FRACTION = 0.75  # of the operands' part of the workspace; each panel of B packs a part of A again

type Batch = tuple[Schedule, int]  # with its number of tiles
type Request = Callable[[], Packed]  # waits for the blocks, and packs them
type Screen = Callable[[TiledOperand, TiledOperand], list[ScheduleBuilder]]


class PackedBatches:
    """Splits the product of `left` with successive right operands into batches that fit `workspace`."""

    def __init__(
        self,
        left: TiledOperand,
        workspace: Workspace,
        screen: Screen,
        record_totals: Callable[[Totals], None],
    ) -> None:
        self.left, self._workspace, self._screen, self._record_totals = left, workspace, screen, record_totals
        self._packed_left: Packed | None = None  # with all its tiles

    def iterate_batches(
        self, right: TiledOperand, is_only_operand: bool
    ) -> Iterator[tuple[Schedule, int, Packed, Packed]]:
        builders = self._screen(self.left, right)
        if not builders:
            return
        if is_only_operand and len(builders) == 1:
            right, builders = self._restrict_operands(right, *builders[0]())
        left = self.left
        if self._resize_batches(right):
            packed_left = self._pack_left_operand()
            packed_right = packed_left if right is left else _pack_all_tiles(right)
            yield from ((*batch, packed_left, packed_right) for batch in self._build_batches(builders))
            return
        del builders
        self._packed_left = None
        for panel, left_limit in self._split_columns(right):
            packed_right = _request_tiles(panel, panel.all_tiles, fits=left_limit > 0)()
            if left.count_bytes(left.all_tiles) <= left_limit:
                packed_left = self._pack_left_operand()
                batches = self._build_batches(self._screen(left, panel))
                yield from ((*batch, packed_left, packed_right) for batch in batches)
                del packed_left
            else:
                self._packed_left = None
                for batch, request in self._prefetch_requests(self._request_batches(panel, left_limit)):
                    yield *batch, request(), packed_right
                    del batch, request
            del packed_right

    def _resize_batches(self, right: TiledOperand) -> bool:
        """Give the batches the workspace that the packed operands leave, and return whether those fit."""
        left_bytes = self.left.count_bytes(self.left.all_tiles)
        right_bytes = 0.0 if right is self.left else right.count_bytes(right.all_tiles)
        packed_bytes = left_bytes * (self._packed_left is not None)
        free_bytes = self._workspace.get_operand_bytes(packed_bytes, 1.0) - left_bytes - right_bytes
        self._workspace.resize_batches(max(free_bytes, 0.0))
        return bool(free_bytes >= 0)

    def _restrict_operands(
        self, right: TiledOperand, schedule: Schedule, totals: Totals
    ) -> tuple[TiledOperand, list[ScheduleBuilder]]:
        """Keep only the tiles that the complete `schedule` multiplies, in the formats that it needs."""
        is_shared, left_masks = right is self.left, self.left.make_empty_masks()
        right_masks = left_masks if is_shared else right.make_empty_masks()
        schedule.mark_tiles(left_masks, right_masks)
        self.left = self.left.restrict_tiles(left_masks)
        return self.left if is_shared else right.restrict_tiles(right_masks), [lambda: (schedule, totals)]

    def _build_batches(self, builders: list[ScheduleBuilder]) -> Iterator[Batch]:
        for build_schedule in builders:
            schedule, totals = build_schedule()
            self._record_totals(totals)
            if totals.tiles:
                yield schedule, totals.tiles
            del schedule

    def _pack_left_operand(self) -> Packed:
        if self._packed_left is None:
            self._packed_left = _pack_all_tiles(self.left)
        return self._packed_left

    def _split_columns(self, right: TiledOperand) -> Iterator[tuple[TiledOperand, float]]:
        """Yield column panels of `right`, each with the remaining byte limit for A. The last columns come
        first: they hold most of a triangular result, and the workspace shrinks as the result grows.
        """
        workspace, column_bytes = self._workspace, right.count_bytes_by_column()[::-1]
        offsets = np.append(0, np.cumsum(column_bytes))
        start, entries_before = 0, workspace.stored_entries
        while offsets[start] < offsets[-1]:
            packed_bytes = self.left.count_bytes(self.left.all_tiles) * (self._packed_left is not None)
            sizes = offsets[start + 1 :] - offsets[start]
            fractions = workspace.compute_max_output_fraction(sizes / offsets[-1])
            limits = workspace.get_operand_bytes(packed_bytes, fractions)
            width = max(1, int((sizes <= B_FRACTION * limits).sum()))
            if width < len(sizes) and right.blocks.device.is_gpu:  # equalise the panel sizes
                even_size = sizes[-1] / np.ceil(sizes[-1] / max(sizes[width - 1], 1))
                width = min(width, 1 + int(np.searchsorted(sizes, even_size)))
            stop = len(column_bytes) - start
            yield right.select_columns(stop - width, stop), limits[width - 1] - sizes[width - 1]
            start += width
            entry_count = workspace.stored_entries - entries_before
            workspace.extrapolate_entry_count(entry_count, offsets[start] / offsets[-1])

    def _request_batches(self, right: TiledOperand, byte_limit: float) -> Iterator[tuple[Batch, Request]]:
        left, schedules = self.left, self._build_batches(self._screen(self.left, right))
        stack: list[Batch] = []
        while batch := stack.pop() if stack else next(schedules, None):
            batch[0].mark_tiles(masks := left.make_empty_masks())
            selection = Selection.from_masks(*masks.reshape(2, -1))
            byte_count = left.count_bytes(selection)
            parts = _split_rows(batch[0], byte_count / max(byte_limit, 1)) if byte_count > byte_limit else []
            if len(parts) > 1:
                stack += reversed(parts)
                continue
            request = _request_tiles(left, selection, fits=byte_count <= byte_limit)
            yield batch, request
            del batch, request, selection

    def _prefetch_requests[T](self, requests: Iterator[T]) -> Iterator[T]:
        """Yield `requests`, starting each one batch early while A has spilled panels."""
        pending: deque[T] = deque()
        for request in requests:
            pending.append(request)
            del request
            while len(pending) > self.left.blocks.data.is_spilled:
                yield pending.popleft()
        while pending:
            yield pending.popleft()


def _request_tiles(operand: TiledOperand, selection: Selection, fits: bool = True) -> Request:
    """Return a function that packs `selection`.

    Unless that `fits` the workspace, spilled blocks are read in place, and the tiles may be spilled too.
    """
    if not fits:
        budget, byte_count = operand.blocks.device.budget, operand.count_bytes(selection, is_staged=False)
        should_spill = budget.get_available_bytes() / 2 < byte_count < budget.get_spill_bytes()
        allocate = budget.spill_storage.allocate if should_spill else budget.allocate
        return functools.partial(operand.pack_tiles, selection, operand.blocks, allocate)
    wait_for_blocks = prefetch_blocks(operand.blocks, functools.partial(operand.find_blocks, selection))
    return lambda: operand.pack_tiles(selection, wait_for_blocks(), operand.blocks.device.allocate)


def _pack_all_tiles(operand: TiledOperand) -> Packed:
    return _request_tiles(operand, operand.all_tiles)()


def _split_rows(schedule: Schedule, size_ratio: float) -> list[Batch]:
    """Split `schedule` into row ranges of equal product count. A is `size_ratio` times its byte limit."""
    device = get_array_device(schedule.rows)
    rows, lengths, counts = map(device.to_host, (schedule.rows, schedule.lengths, schedule.tile_counts))
    weights = np.bincount(rows, lengths.sum(axis=1) + 1)
    part_count = min(1.2 * size_ratio + 1, len(weights))
    labels = ((np.cumsum(weights) - weights / 2) * int(part_count) / weights.sum()).astype(np.int64)[rows]
    indices = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    return [
        (schedule.select_supertiles(device.asarray(index)), int(counts[index].sum())) for index in indices
    ]
