"""The memory limits for the temporaries of a product."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..backend import Device
from ..backend.memory import WORKSPACE_FRACTION

# On the CPU, temporaries and result together stay under this multiple of the result's size in float64, which
# leaves a tenth for index arrays. The GPU uses the budget's full workspace.
MAX_CPU_PEAK = 1.15
MIN_CPU_BYTES = 32 << 20
# The maximum workspace fractions of an unfiltered result batch, and of the pairs of one screening pass.
BATCH_FRACTION, PAIR_FRACTION = 0.2, 0.1
FREE_FRACTION = 2 / 3  # for a batch; the rest is for its index and its encoded copy
BYTES_PER_PAIR = 440
MAX_PAIRS = {"cpu": 1 << 18, "gpu": 1 << 24}


class Workspace:
    """The bytes available to temporaries, which decrease as the result grows.

    `expected_entries` estimates the result's entries, and `entry_bytes` the bytes that each will take.
    """

    def __init__(
        self, device: Device, expected_entries: float, entry_bytes: float, is_triangular: bool
    ) -> None:
        self._device, self._entry_bytes, self._is_triangular = device, entry_bytes, is_triangular
        self.expected_entries = expected_entries
        self.stored_entries = self._stored_bytes = 0
        self.budget_bytes = device.budget.get_workspace_bytes()  # before the product
        final_bytes = float(self._limit_bytes(self.budget_bytes, 1.0))
        self._base_batch_bytes = min(device.budget.MAX_BATCH_BYTES, int(BATCH_FRACTION * final_bytes))
        self.pair_limit = min(MAX_PAIRS[device.name], int(PAIR_FRACTION * final_bytes / BYTES_PER_PAIR) + 1)
        self.resize_batches(0.0)

    def resize_batches(self, free_bytes: float) -> None:
        """Enlarge batches by the operands' unused `free_bytes`. On the GPU each batch costs about 1 ms."""
        self.batch_bytes = self._base_batch_bytes + int(self._device.is_gpu * FREE_FRACTION * free_bytes)

    def record_output(self, entry_count: int, byte_count: int) -> None:
        self.stored_entries += entry_count
        self._stored_bytes += byte_count

    def compute_max_output_fraction(self, column_fraction: Any) -> Any:
        """Return the largest fraction of the result that `column_fraction` of its columns can hold."""
        return np.minimum(1.0, column_fraction * (2 if self._is_triangular else 1))

    def extrapolate_entry_count(self, entry_count: int, column_fraction: float) -> None:
        """Update `expected_entries`, given `entry_count` entries in `column_fraction` of the columns."""
        output_fraction = self.compute_max_output_fraction(column_fraction)
        self.expected_entries = max(self.expected_entries, entry_count / output_fraction)

    @contextlib.contextmanager
    def exclude_output(self) -> Iterator[None]:
        """Restore the output counters on exit, since the enclosed code stores only an intermediate."""
        saved_counts = self.expected_entries, self.stored_entries, self._stored_bytes
        yield
        self.expected_entries, self.stored_entries, self._stored_bytes = saved_counts

    def get_byte_limit(self, used_bytes: float = 0.0, output_fraction: Any = 0.0) -> Any:
        """Return the size, including `used_bytes`, until `output_fraction` more of the result is stored."""
        budget_bytes = self._device.budget.get_workspace_bytes() + WORKSPACE_FRACTION * used_bytes
        return self._limit_bytes(budget_bytes, output_fraction)

    def _limit_bytes(self, budget_bytes: float, output_fraction: Any) -> Any:
        if self._device.is_gpu:
            return budget_bytes + 0 * output_fraction
        entry_bytes = self._stored_bytes / self.stored_entries if self.stored_entries else self._entry_bytes
        total = max(self.expected_entries, self.stored_entries)
        output_bytes = entry_bytes * np.minimum(total * output_fraction, total - self.stored_entries)
        unused_bytes = MAX_CPU_PEAK * 8 * total - self._stored_bytes - output_bytes
        return np.minimum(budget_bytes, np.maximum(MIN_CPU_BYTES, unused_bytes))

    def get_operand_bytes(self, used_bytes: float, output_fraction: Any) -> Any:
        """Return the part of `get_byte_limit` that is available for copies of the operands."""
        total = self.get_byte_limit(used_bytes, output_fraction)
        return np.maximum(total - self._base_batch_bytes - BYTES_PER_PAIR * self.pair_limit, total / 2)
