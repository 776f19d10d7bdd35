"""What a kernel gives to `autotune`: its parameters, their key in the tuning table, and a workload."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .tuning_records import Shape


class Workload(NamedTuple):
    run: Callable[[Any], Any]  # takes a parameter set, and is timed
    compute_error: Callable[[Any], float]  # of a result of `run`, as a fraction of the tolerance
    flops: float = 1e9  # of one run; with this default, a rate in GFLOP/s is the runs per second
    byte_count: float = 0.0  # that one run must transfer, for the roofline


@dataclass(frozen=True)
class TuningTask:
    """One search. It is pickled for the worker processes, which call `build_workload`.

    `default` is a frozen dataclass of integers. Its class has `CHOICES`, the ordered values of each field,
    a `VERSION` to raise with every change of the kernel, and the method `fits_device(device)`.
    """

    kernel: str
    default: Any
    build_workload: Callable[[], Workload]
    shape: Shape = (1, 1, 1)  # the key: results carry over to the workloads with the nearest numbers
    precision: str = "auto"
    mean_size: int = 0
    workload: str = ""  # names the input, since the trials of two inputs are not comparable
    is_feasible: Callable[[Any], bool] | None = None  # excludes parameter sets for this workload
    compile_kernels: Callable[[Any], None] | None = None  # fills the disk cache for a set, ahead of its trial
