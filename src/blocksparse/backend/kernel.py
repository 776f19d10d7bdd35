"""Kernels: one plain Python function for a team of lanes, bound to Numba or to CuPy at its first launch.

    @kernel(lanes=32)
    def sum_rows(team: int, lane: int, matrix: DeviceArray, sums: DeviceArray) -> None:
        total = 0.0
        for column in range(lane, matrix.shape[1], LANES):
            total += matrix[team, column]
        total = team_sum(total)
        if lane == 0:
            sums[team] = total

    sum_rows(device, len(matrix), matrix, sums)

On the CPU a team has one lane, and threads divide the teams. On the GPU a team of more than 32 lanes
is a thread block, and smaller teams share a block of 128 threads and its 48 kB of shared memory.

Arguments are scalars, C-contiguous device arrays, and records of those: parameters annotated with a
`NamedTuple`. `language` lists the intrinsics, and docs/developing/writing-a-kernel.md the restrictions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from .cache import configure_cupy_cache
from .device import Device
from .kernel_source import DeviceFunction

if TYPE_CHECKING:
    from .numba_binding import CpuKernel


class CallableDeviceFunction(DeviceFunction):
    """A device function that Python can also call, on the CPU."""

    def __call__(self, *arguments: Any) -> Any:
        from .numba_binding import bind_function

        return bind_function(self, for_python=True)(*self.flatten_records(arguments))


class Kernel:
    """A launchable kernel: `kernel(device, team_count, *arguments)`."""

    launched_on_cpu: ClassVar[list[Kernel]] = []

    def __init__(
        self,
        function: Callable[..., None],
        lanes: int,
        grain: int,
        fastmath: bool,
        block_size: int = 128,
        max_registers: int = 255,
    ) -> None:
        if not (lanes in (1, 2, 4, 8, 16) or (0 < lanes <= 1024 and lanes % 32 == 0)):
            raise ValueError(f"lanes must be a power of two or a multiple of 32, up to 1024, but is {lanes}")
        self.body = DeviceFunction(function, fastmath)
        self.name = f"{function.__module__}.{function.__qualname__}"
        self.lanes = lanes
        self.grain = grain
        self.block_size, self.max_registers = lanes if lanes > 32 else block_size, max_registers

    def __call__(self, device: Device, team_count: int, *arguments: Any) -> None:
        if team_count > 0:
            binding = self.gpu_binding if device.name == "gpu" else self.cpu_binding
            binding.launch_teams(int(team_count), self.body.flatten_records(arguments, 2))

    def prefetch_variant(self, device: Device, *examples: Any) -> None:
        """On a GPU, start to compile in the background for arguments that have the types of `examples`."""
        if device.is_gpu:
            self.gpu_binding.request_function(self.body.flatten_records(examples, 2))

    def compile_for_gpu(self, *examples: Any, architecture: int = 90) -> int:
        """Compile without a GPU, and return the number of signatures.

        The signature is that of the NumPy `examples` or, without any, that of each CPU launch so far.
        """
        binding = self.gpu_binding
        from .cupy_binding import compile_cubin
        from .gpu_kernel import get_signature

        if examples:
            signatures = [get_signature(self.body.flatten_records(examples, 2))]
        else:
            signatures = self.cpu_binding.list_signatures()
        for signature in signatures:
            compile_cubin(binding.generate_source(signature), architecture)
        return len(signatures)

    @functools.cached_property
    def cpu_binding(self) -> CpuKernel:
        from .numba_binding import CpuKernel

        Kernel.launched_on_cpu.append(self)
        return CpuKernel(self.body, self.grain)

    @functools.cached_property
    def gpu_binding(self) -> Any:
        configure_cupy_cache()
        from .gpu_kernel import GpuKernel

        return GpuKernel(self.body, self.lanes, self.block_size, self.max_registers)


def launch_kernels(device: Device, launches: Iterable[tuple[Any, ...]]) -> None:
    """Run each `(kernel, team_count, *arguments)` in order. New GPU kernels are compiled in parallel."""
    launches = [launch for launch in launches if launch[1] > 0]
    for kernel, _, *arguments in launches:
        kernel.prefetch_variant(device, *arguments)
    for kernel, *arguments in launches:
        kernel(device, *arguments)


def kernel(
    lanes: int, grain: int = 1, fastmath: bool = True, block_size: int = 128, max_registers: int = 255
) -> Callable[[Callable[..., None]], Kernel]:
    """Mark `function(team, lane, *arguments)` as a kernel with `lanes` lanes per team on the GPU.

    A CPU thread runs at least `grain` teams. `fastmath` lets the CPU reorder and fuse arithmetic;
    NaN and infinity keep their semantics. On the GPU, teams of up to 32 lanes share a block of
    `block_size` threads, and a thread has at most `max_registers`.
    """
    return lambda function: Kernel(function, lanes, grain, fastmath, block_size, max_registers)


def device_function(function: Callable[..., Any]) -> CallableDeviceFunction:
    """Mark a function that kernels call."""
    return CallableDeviceFunction(function)
