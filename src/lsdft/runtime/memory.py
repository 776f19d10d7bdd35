"""The memory limit of a calculation, batch sizes, and memory estimates."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from blocksparse.backend import Device, get_memory_limit, set_memory_limit

GIGABYTE = 10**9
MAX_LIMIT_BYTES = 1 << 62
# Smaller arrays are processed in one batch, without a query of the budget.
MIN_BATCH_BYTES = 1 << 25
MAX_BATCH_BYTES = 1 << 28
BATCHES_PER_WORKSPACE = 32


@dataclass(frozen=True)
class Footprint:
    """The bytes on one rank of one part of a calculation.

    Between its operations the part holds `resident` bytes on the device, and `spillable` ones. Its largest
    operation allocates `temporary` more, and needs `working` on the device at once, operands included.
    Operations run sequentially, so a sum of parts adds the first two and takes the maximum of the others.
    """

    resident: float = 0.0
    spillable: float = 0.0
    temporary: float = 0.0
    working: float = 0.0

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(
            self.resident + other.resident,
            self.spillable + other.spillable,
            max(self.temporary, other.temporary),
            max(self.working, other.working),
        )

    @classmethod
    def for_operation(cls, operands: float, temporary: float) -> "Footprint":
        """Return the footprint of an operation on `operands` spillable bytes that are counted elsewhere."""
        return cls(temporary=temporary, working=operands + temporary)

    @property
    def device_bytes(self) -> float:
        """The peak device memory."""
        return self.resident + self.working

    @property
    def total_bytes(self) -> float:
        """The peak of the device memory and the spill storage together."""
        return max(self.resident + self.spillable + self.temporary, self.device_bytes)


@contextmanager
def limit_memory(gigabytes: float | None) -> Iterator[None]:
    """Lower the process's memory limit to `gigabytes` within the context. None keeps the current limit."""
    if gigabytes is None:
        yield
        return
    previous_limit = get_memory_limit()
    set_memory_limit(max(1, round(min(gigabytes * GIGABYTE, previous_limit or MAX_LIMIT_BYTES))))
    try:
        yield
    finally:
        set_memory_limit(previous_limit)


def get_batch_bytes(device: Device, array_bytes: float) -> float:
    """Return the batch size for an array of `array_bytes`, such that temporaries are negligible."""
    if array_bytes <= MIN_BATCH_BYTES:
        return array_bytes
    available_bytes = device.budget.get_workspace_bytes() // BATCHES_PER_WORKSPACE
    return min(array_bytes, MAX_BATCH_BYTES, max(available_bytes, MIN_BATCH_BYTES))


def split_into_batches(device: Device, length: int, array_bytes: float) -> list[slice]:
    """Return consecutive slices of `range(length)`: at least one, and of at most two sizes."""
    if not length * array_bytes:
        return [slice(0, length)]
    batch_count = int(-(-array_bytes // get_batch_bytes(device, array_bytes)))
    size = -(-length // batch_count)
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]
