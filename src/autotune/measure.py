"""Checks and times the workloads of tuning tasks. All of this runs in worker processes."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from blocksparse.backend import Device
from blocksparse.multiply.tuning_task import TuningTask, Workload

from .records import Problem

REPEAT_COUNT = 3
EARLY_STOP_RATIO = 1.1  # a set that takes this many times the best one's time is not timed again
MAX_LOSS_COUNT = 1  # rounds that a set may lose against the baseline
DENSE_ROWS = {"cpu": 768, "gpu": 4096}  # for the roofline

_workloads: dict[Problem, tuple[Workload, RooflineBounds]] = {}  # the current one


class RooflineBounds(NamedTuple):
    flops: float
    arithmetic_roof: float = 0.0  # GFLOP/s of a dense product in the lowest allowed precision
    memory_roof: float = 0.0  # GFLOP/s if limited by transferring the workload's bytes once


class Timing(NamedTuple):
    status: str
    seconds: float = 0.0
    detail: str = ""


def measure_seconds(device: Device, function: Callable[..., object], *arguments: Any) -> float:
    device.synchronize()
    start = time.perf_counter()
    function(*arguments)
    device.synchronize()
    return time.perf_counter() - start


@functools.cache
def _measure_peak_rates(device: Device, precision: str) -> tuple[float, float]:
    """Return the device's peak flops and bytes per second."""
    xp, row_count = device.xp, DENSE_ROWS[device.name]
    dtype = np.float64 if precision == "full" else np.float16 if device.is_gpu else np.float32
    x = xp.random.default_rng(0).standard_normal((row_count, row_count)).astype(dtype)
    source, copy = xp.ones((2, 8 * row_count * row_count))
    product_seconds, copy_seconds = (
        min(measure_seconds(device, function) for _ in range(3))
        for function in (lambda: x @ x, lambda: xp.copyto(copy, source))
    )
    return 2 * row_count**3 / product_seconds, 2 * source.nbytes / copy_seconds


def prepare_workload(device: Device, problem: Problem, task: TuningTask) -> RooflineBounds:
    """Make the workload of `task` the current one, unless it already is."""
    if problem not in _workloads:
        _workloads.clear()
        workload = task.build_workload()
        # This also compiles what all parameter sets share, which must not count against a trial's timeout.
        if not workload.compute_error(workload.run(task.default)) <= 1:
            raise ArithmeticError("the result of the default parameters exceeds the error bound")
        bounds = RooflineBounds(workload.flops)
        if workload.byte_count:
            peak_flops, bandwidth = _measure_peak_rates(device, task.precision)
            memory_roof = workload.flops / workload.byte_count * bandwidth
            bounds = RooflineBounds(workload.flops, peak_flops / 1e9, memory_roof / 1e9)
        _workloads[problem] = workload, bounds
    return _workloads[problem][1]


def run_trial(device: Device, problem: Problem, parameters: Any, best_seconds: float) -> Timing:
    workload = _workloads[problem][0]
    error = workload.compute_error(workload.run(parameters))
    if not error <= 1:
        return Timing("wrong", detail=f"the error is {error:.3g} times the bound")
    times = [measure_seconds(device, workload.run, parameters)]
    if times[0] > EARLY_STOP_RATIO * best_seconds:
        return Timing("slow", times[0])
    times += [measure_seconds(device, workload.run, parameters) for _ in range(REPEAT_COUNT - 1)]
    return Timing("timed", min(times))


def time_candidates(
    device: Device, problem: Problem, parameter_sets: Sequence[Any], round_count: int, baseline_count: int
) -> np.ndarray:
    """Return seconds, indexed [round, set]. Interleaving cancels drift in the machine's speed.

    The first `baseline_count` sets run in every round. Another set drops out, with infinite times, once it
    has lost too many rounds against the slowest of those.
    """
    run, seconds = _workloads[problem][0].run, np.full((round_count, len(parameter_sets)), np.inf)
    for parameters in parameter_sets:
        run(parameters)
    for round_index, round_seconds in enumerate(seconds):
        past = seconds[:round_index]
        loss_counts = (past > past[:, :baseline_count].max(axis=1, keepdims=True)).sum(axis=0)
        for index in np.flatnonzero(loss_counts <= MAX_LOSS_COUNT).tolist():
            round_seconds[index] = measure_seconds(device, run, parameter_sets[index])
    return seconds
