"""Runs one rank's searches: compiles ahead, times kernels, and selects the fastest parameters."""

import contextlib
import math
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from blocksparse.backend import Device, get_thread_count, set_thread_count
from blocksparse.multiply.tuning_records import TunedParameters
from blocksparse.multiply.tuning_task import TuningTask

from . import measure
from .rates import measure_rates
from .records import Problem, Trial, TuningError
from .search import Search
from .worker import POLL_SECONDS, Worker, WorkerError

MAX_COMPILER_COUNT = 14
MAX_LOOKAHEAD = 8  # a model that proposes further ahead than this learns too little from its results
PREPARE_TIMEOUT = 900.0  # with cold caches, the whole library is compiled in this time
RETIMED_SET_COUNT, ROUND_COUNT = 4, 9  # winning eight rounds of nine by chance has p = 0.02
MIN_SPEEDUP = 1.005
MIN_TRIAL_SECONDS = 3.0  # for all trials of a search


class SearchLimits(NamedTuple):
    trial_count: int
    search_deadline: float  # extended if building the workload leaves less than MIN_TRIAL_SECONDS
    deadline: float  # of the campaign


def find_fastest_set(seconds: np.ndarray, baseline_count: int = 1) -> int:
    """Return the index of the fastest baseline, or of a set that beats it in all rounds but one."""
    medians = np.median(seconds, axis=0)
    baseline = int(medians[:baseline_count].argmin())
    loss_counts = (seconds * MIN_SPEEDUP >= seconds[:, baseline, None]).sum(axis=0)
    indices = np.flatnonzero(loss_counts <= measure.MAX_LOSS_COUNT)
    return int(indices[medians[indices].argmin()]) if len(indices) else baseline


class Runner(contextlib.AbstractContextManager["Runner"]):
    """`timeout` limits each compilation and each trial. `on_idle` is called repeatedly while waiting."""

    def __init__(self, device: Device, timeout: float, on_idle: Callable[[], None] = lambda: None) -> None:
        self.device, self.timeout, self.on_idle = device, timeout, on_idle
        core_count = get_thread_count()
        # A CPU kernel is timed on the cores that the compilers do not use.
        compiler_count = max(1, min(MAX_COMPILER_COUNT, core_count - 2 if device.is_gpu else core_count // 8))
        self.timing_worker = Worker(
            device, max(1, core_count - compiler_count * (not device.is_gpu)), on_idle
        )
        self.compilers = [Worker(device, 1) for _ in range(compiler_count)]
        self.free_compilers: queue.LifoQueue[Worker] = queue.LifoQueue()
        for compiler in self.compilers:
            self.free_compilers.put(compiler)
        self.pool = ThreadPoolExecutor(compiler_count)

    def __exit__(self, *error: Any) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)
        for worker in self.timing_worker, *self.compilers:
            worker.close()
        self.pool.shutdown()

    def run_trials(
        self, task: TuningTask, search: Search, limits: SearchLimits, history: Sequence[Trial]
    ) -> Iterator[Trial]:
        """Run and yield more trials, within `limits`."""
        trial_count, search_deadline, deadline = limits
        problem, is_adaptive = Problem.from_task(self.device, task), search.is_adaptive
        lookahead = min(len(self.compilers) + 1, MAX_LOOKAHEAD if is_adaptive else 99)
        best_seconds = min((trial.kernel_seconds for trial in history if trial.gflops), default=math.inf)
        futures: dict[Future[WorkerError | None], Any] = {}
        while time.monotonic() < deadline:
            # Results that are about to arrive improve a proposal, so none is made while a trial is ready.
            while (
                trial_count > 0
                and len(futures) < lookahead
                and not (is_adaptive and any(future.done() for future in futures))
                and (parameters := search.propose_set())
            ):
                futures[self.pool.submit(self._compile_kernels, task, parameters)] = parameters
                trial_count -= 1
            if not futures:
                break
            flops = self.prepare_workload(task).flops
            deadline = min(deadline, max(search_deadline, time.monotonic() + MIN_TRIAL_SECONDS))
            done_futures = wait(futures, POLL_SECONDS, FIRST_COMPLETED).done
            self.on_idle()
            if done_futures:
                future = next(future for future in futures if future in done_futures)
                parameters = futures.pop(future)
                timing = self._time_kernel(problem, parameters, future.result(), best_seconds)
                gflops = timing.seconds and _compute_gflops(flops, timing.seconds)
                best_seconds = min(best_seconds, timing.seconds or math.inf)
                search.record_rate(parameters, gflops)
                yield problem.make_record(
                    Trial, asdict(parameters), timing.status, gflops, timing.seconds, timing.detail
                )
        for future in futures:
            future.cancel()

    def _compile_kernels(self, task: TuningTask, parameters: Any) -> WorkerError | None:
        if task.compile_kernels is None:
            return None
        compiler = self.free_compilers.get()
        try:
            return compiler.call_function(self.timeout, task.compile_kernels, parameters)
        except WorkerError as error:
            return error
        finally:
            self.free_compilers.put(compiler)

    def _time_kernel(
        self, problem: Problem, parameters: Any, compile_error: WorkerError | None, best_seconds: float
    ) -> measure.Timing:
        if compile_error:
            return measure.Timing("compile error", detail=compile_error.detail)
        try:
            return self.timing_worker.call_function(
                self.timeout, measure.run_trial, self.device, problem, parameters, best_seconds
            )
        except WorkerError as error:
            return measure.Timing(error.status, detail=error.detail)

    def _call_trusted(self, subject: object, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self.timing_worker.call_function(PREPARE_TIMEOUT, function, self.device, *arguments)
        except WorkerError as error:
            raise TuningError(f"the workload for {subject} fails with default parameters ({error})") from None

    def prepare_workload(self, task: TuningTask) -> measure.RooflineBounds:
        problem = Problem.from_task(self.device, task)
        return self._call_trusted(problem, measure.prepare_workload, problem, task)

    def measure_rates(self) -> TunedParameters:
        """Use all cores from now on, as BLAS does, since the rates compare it with the kernels."""
        self.timing_worker.call_function(self.timeout, set_thread_count, get_thread_count())
        return self._call_trusted("the cost model", measure_rates)

    def _time_candidates(
        self, task: TuningTask, parameter_sets: list[Any], baseline_count: int
    ) -> np.ndarray:
        self.prepare_workload(task)
        arguments = Problem.from_task(self.device, task), parameter_sets, ROUND_COUNT, baseline_count
        timeout = self.timeout * len(parameter_sets)
        return self.timing_worker.call_function(timeout, measure.time_candidates, self.device, *arguments)

    def select_parameters(self, task: TuningTask, trials: Sequence[Trial], incumbent: Any) -> TunedParameters:
        """Time the best `trials` again, interleaved with the default and the `incumbent`, which is in use."""
        sorted_trials = sorted((trial for trial in trials if trial.gflops), key=lambda trial: -trial.gflops)
        passed_sets = [type(task.default)(**trial.parameters) for trial in sorted_trials]
        baselines = list(dict.fromkeys([task.default, *[incumbent] * (incumbent in passed_sets)]))
        parameter_sets = list(dict.fromkeys(baselines + passed_sets[:RETIMED_SET_COUNT]))
        try:
            seconds = self._time_candidates(task, parameter_sets, len(baselines))
        except WorkerError:  # a kernel that fails intermittently must not be selected
            parameter_sets = [task.default]
            seconds = self._time_candidates(task, parameter_sets, 1)
        set_index = find_fastest_set(seconds, len(baselines))
        flops, *roofs = self.prepare_workload(task)
        rates = [_compute_gflops(flops, float(np.median(seconds[:, index]))) for index in (set_index, 0)]
        metrics = *rates, *(round(roof, 1) for roof in roofs), len(trials)
        problem = Problem.from_task(self.device, task)
        return problem.make_record(TunedParameters, asdict(parameter_sets[set_index]), *metrics)


def _compute_gflops(flops: float, seconds: float) -> float:
    return float(f"{flops / seconds / 1e9:.5g}")
