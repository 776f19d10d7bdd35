"""The execution state that the operations of one process share on one device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .device import Device


class ExecutionContext:
    """A device with its memory budget and its transfer stream.

    The communicator belongs to a matrix's distribution instead, since one process can use several.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.budget = device, device.budget

    @functools.cached_property
    def _transfer_stream(self) -> Any:
        return self.device.xp.cuda.Stream(non_blocking=True, priority=-1)

    def start_transfer(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Run `launch` on the transfer stream after the queued work. Return a function that joins it.

        `launch` must not allocate, and its arrays must live until the join.
        """
        if not self.device.is_gpu:
            launch()
            return lambda: None
        main, stream = self.device.xp.cuda.get_current_stream(), self._transfer_stream
        stream.wait_event(main.record())
        with stream:
            launch()
        return functools.partial(main.wait_event, stream.record())


@functools.cache
def get_context(device: Device) -> ExecutionContext:
    """Return this process's default context for `device`."""
    return ExecutionContext(device)
