"""Wall time by phase."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from blocksparse.backend import Device


class Timings:
    """Accumulates the seconds spent in named phases, with the device's queued work included."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._start = time.perf_counter()
        self.seconds: dict[str, float] = {}

    def get_elapsed_seconds(self) -> float:
        self._device.synchronize()
        return time.perf_counter() - self._start

    @contextmanager
    def measure_phase(self, name: str) -> Iterator[None]:
        start = self.get_elapsed_seconds()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + self.get_elapsed_seconds() - start
