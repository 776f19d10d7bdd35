"""A tuning campaign: one search per task, distributed over ranks and recorded incrementally."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blocksparse import Statistics
from blocksparse.backend import Device, get_device
from blocksparse.multiply import tuning_table
from blocksparse.multiply.tuning_records import COST_MODEL, PRODUCT, Shape, Target, TunedParameters
from blocksparse.multiply.tuning_task import TuningTask
from blocksparse.parallel.communicator import Communicator, get_communicator

from .database import Database, open_database
from .product import make_product_task
from .records import PRECISIONS, Problem, Trial, TuningError
from .runner import Runner, SearchLimits
from .search import STRATEGIES, Search
from .shapes import list_run_shapes, make_uniform_blockings
from .space import list_candidates
from .worker import POLL_SECONDS

MAX_SEED_COUNT = 4  # tuned parameter sets of similar shapes that a search tries first
RATE_SECONDS = 5.0  # of the time budget, reserved for the cost model

Record = Trial | TunedParameters
RecordCallback = Callable[[Record, int], None]  # receives each new record and the number of remaining trials


@dataclass(frozen=True)
class Budget:
    trials: int = 40  # per shape and precision, including earlier campaigns
    seconds: float = math.inf  # after which no trial starts
    trial_seconds: float = 60.0  # after which a trial counts as hung

    def __post_init__(self) -> None:
        if not (self.trials >= 1 and self.seconds > 0 and self.trial_seconds > 0):
            raise TuningError("trials, seconds and trial_seconds must be positive")


def tune(
    shapes: Iterable[Shape | TuningTask] | Statistics,
    budget: Budget | None = None,
    *,
    precisions: Iterable[str] = ("auto",),
    device: str | Device = "auto",
    database: str | Path | None = None,
    strategy: str = "tpe",
    comm: Any = None,
    callback: RecordCallback | None = None,
    measure_rates: bool = False,
) -> list[TunedParameters]:
    """Tune the product for the `shapes` (m, n, k), and any `TuningTask`s among them, in order.

    Return the results of the searches that ran within `budget`, whose time they share equally.
    `measure_rates` also stores the cost model's rates, if time remains. With `comm`, the call is collective.
    Each rank tunes some shapes, and rank 0 writes and calls `callback`.
    """
    budget, ranks, precisions = budget or Budget(), get_communicator(comm), list(dict.fromkeys(precisions))
    deadline = time.monotonic() + budget.seconds
    with contextlib.ExitStack() as stack:
        with ranks.propagate_errors():
            device = get_device(device)
            _validate_options(precisions, strategy)
            shapes = list_run_shapes(shapes) if isinstance(shapes, Statistics) else shapes
            tasks = list_tasks(device, shapes, precisions)
            path = Path(database or tuning_table.get_database_path())
            trial_log = TrialLog(
                ranks, None if ranks.rank else stack.enter_context(open_database(path)), callback
            )
        stack.callback(tuning_table.reload_table)
        target = Target.from_device(device)
        peer_ranks = [rank for rank, remote in enumerate(ranks.allgather(target)) if remote == target]
        # Assign in snake order, since the problems are sorted by descending cost.
        rank_cycle = peer_ranks + peer_ranks[::-1]
        local_problems = [
            x for index, x in enumerate(tasks) if rank_cycle[index % len(rank_cycle)] == ranks.rank
        ]
        trial_log.load_records()
        max_trials = None if strategy == "exhaustive" else budget.trials
        trial_counts = {
            x: len(list_candidates(device, tasks[x], max_trials)) - len(trial_log.get_trials(x))
            for x in local_problems
        }
        trial_log.remaining_trials = ranks.sum(sum(max(0, count) for count in trial_counts.values()))
        search_count = sum(count > 0 for count in trial_counts.values())
        # The rates depend on the tuned kernels, so they are measured last, and again after new trials.
        has_rates = any((x.kernel, x.target) == (COST_MODEL, target) for x in trial_log.tuned)
        needs_rates = (
            measure_rates and ranks.rank == peer_ranks[0] and (search_count or not (has_rates and tasks))
        )
        with Runner(device, budget.trial_seconds, trial_log.receive_records) as runner:
            for problem, trial_count in trial_counts.items():
                if (now := time.monotonic()) < deadline:
                    seconds = (deadline - now - RATE_SECONDS * bool(needs_rates)) / max(1, search_count)
                    limits = SearchLimits(trial_count, now + seconds, deadline)
                    _run_search(tasks[problem], limits, strategy, runner, trial_log)
                    search_count -= trial_count > 0
            if needs_rates and time.monotonic() < deadline:
                trial_log.add_record(runner.measure_rates())
        trial_log.wait_for_ranks()
    tuned_entries = ranks.allgather(trial_log.tuned)[0]
    return [tuned_entries[problem] for problem in tasks if problem in tuned_entries]


def list_tasks(
    device: Device, items: Iterable[Shape | TuningTask], precisions: Sequence[str]
) -> dict[Problem, TuningTask]:
    """Return the distinct tasks that have more than one candidate. A shape stands for product tasks."""
    tasks: list[TuningTask] = []
    for item in items:
        if isinstance(item, TuningTask):
            tasks.append(item)
        else:
            tasks += [make_product_task(device, make_uniform_blockings(item), x) for x in precisions]
    if not device.has_tile_kernel and any(task.kernel == PRODUCT for task in tasks):
        raise TuningError("this GPU is older than sm_80, and has no tunable product kernel")
    return {
        Problem.from_task(device, task): task
        for task in tasks
        if task.kernel == PRODUCT or len(list_candidates(device, task, 2)) > 1
    }


def _validate_options(precisions: list[str], strategy: str) -> None:
    for name, value, allowed in [("strategy", strategy, STRATEGIES)] + [
        ("precision", precision, PRECISIONS) for precision in precisions
    ]:
        if value not in allowed:
            raise TuningError(f"the {name} must be one of {', '.join(allowed)}, not {value!r}")


def _run_search(
    task: TuningTask, limits: SearchLimits, strategy: str, runner: Runner, trial_log: TrialLog
) -> None:
    problem = Problem.from_task(runner.device, task)
    entries = [*tuning_table.read_table(tuning_table.SHIPPED_TABLE_PATH), *trial_log.tuned.values()]
    seeds = find_seed_parameters(runner.device, task, entries)
    if limits.trial_count > 0:
        # Only the set in use is a seed of a random search, so that the result cannot be slower than that.
        first_sets = [task.default, *seeds[: 1 if strategy == "random" else MAX_SEED_COUNT]]
        search = Search(list_candidates(runner.device, task), first_sets, strategy)
        previous_trials = trial_log.get_trials(problem)
        for trial in previous_trials:
            search.record_rate(type(task.default)(**trial.parameters), trial.gflops)
        for trial in runner.run_trials(task, search, limits, previous_trials):
            trial_log.add_record(trial)
    trials, previous_entry = trial_log.get_trials(problem), trial_log.tuned.get(problem)
    was_searched = len(trials) > 1 or time.monotonic() < limits.deadline  # not stopped after its first trial
    is_outdated = previous_entry is None or previous_entry.trials != len(trials)
    if was_searched and is_outdated and any(trial.gflops for trial in trials):
        trial_log.add_record(runner.select_parameters(task, trials, next(iter(seeds), None)))


def find_seed_parameters(device: Device, task: TuningTask, entries: Iterable[TunedParameters]) -> list[Any]:
    """Return the distinct, feasible parameter sets of `entries`, those of the most similar problems first."""

    def compute_distance(pair: tuple[TunedParameters, Any]) -> float:
        key_distance = tuning_table.compute_key_distance(pair[0], task.shape, task.mean_size)
        return key_distance + (pair[0].precision != task.precision)

    table = tuning_table.Table(device, (x for x in entries if x[:2] == Target.from_device(device)[:2]))
    pairs = sorted(table.list_usable_sets(task.kernel, type(task.default)), key=compute_distance)
    return list(dict.fromkeys(filter(task.is_feasible, (parameters for _, parameters in pairs))))


class TrialLog:
    """The trials and tuned parameters so far. Each rank sends its records to rank 0, the only writer."""

    def __init__(
        self, ranks: Communicator, database: Database | None, callback: RecordCallback | None
    ) -> None:
        self.ranks, self.database, self.callback = ranks, database, callback
        self.remaining_trials, self.active_rank_count = 0, ranks.size - 1
        self.trials: list[Trial] = []
        self.tuned: dict[Problem, TunedParameters] = {}

    def load_records(self) -> None:
        stored_records = self.database and (self.database.trials, self.database.tuned)
        self.trials, entries = self.ranks.allgather(stored_records)[0]
        self.tuned = {Problem.from_record(entry): entry for entry in entries}

    def get_trials(self, problem: Problem) -> list[Trial]:
        return [trial for trial in self.trials if Problem.from_record(trial) == problem]

    def add_record(self, record: Record) -> None:
        if isinstance(record, Trial):
            self.trials.append(record)
            self.remaining_trials -= 1
        else:
            self.tuned[Problem.from_record(record)] = record
        if self.database is None:
            self._send_record(record)
        else:
            self.database.add_records([record])
            if self.callback:
                self.callback(record, self.remaining_trials)

    def _send_record(self, record: Record | None) -> None:
        comm: Any = self.ranks.internal_comm
        request = comm.issend(record, 0)
        while not request.Test():
            time.sleep(0.001)

    def receive_records(self) -> None:
        comm: Any = self.ranks.internal_comm
        while self.database and self.active_rank_count and comm.iprobe():
            record = comm.recv()
            if record is None:
                self.active_rank_count -= 1
            else:
                self.add_record(record)

    def wait_for_ranks(self) -> None:
        """Sleep until all ranks have finished: busy-waiting in MPI would disturb their timings."""
        if self.database is None:
            self._send_record(None)
        while self.database and self.active_rank_count:
            self.receive_records()
            time.sleep(POLL_SECONDS)
        barrier = self.ranks.internal_comm and self.ranks.internal_comm.Ibarrier()
        while barrier and not barrier.Test():
            time.sleep(POLL_SECONDS)
