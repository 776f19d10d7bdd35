"""The problems of a tuning campaign, and their trial records."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from blocksparse.backend import Device
from blocksparse.multiply.tuning_records import COST_MODEL, PRODUCT, Shape, Target, TunedParameters
from blocksparse.multiply.tuning_task import TuningTask

PRECISIONS = ("auto", "full")


class TuningError(RuntimeError):
    """A campaign has invalid options or cannot run. The message gives the cause."""


class Problem(NamedTuple):
    """The database key of one search. A record starts with seven of its fields, and ends with the rest."""

    device: str
    model: str
    kernel_version: int
    precision: str
    m: int
    n: int
    k: int
    kernel: str = PRODUCT
    mean_size: int = 0
    workload: str = ""

    @classmethod
    def from_record(cls, record: Trial | TunedParameters) -> Problem:
        return cls(*record[:7], *record[-3:])

    @classmethod
    def from_task(cls, device: Device, task: TuningTask) -> Problem:
        target = Target.from_device(device, task.default.VERSION)
        return cls(*target, task.precision, *task.shape, task.kernel, task.mean_size, task.workload)

    def make_record[R](self, record_type: Callable[..., R], *values: Any) -> R:
        return record_type(*self[:7], *values, *self[7:])

    @property
    def target(self) -> Target:
        return Target(*self[:3])

    @property
    def shape(self) -> Shape:
        return self.m, self.n, self.k

    def __str__(self) -> str:
        if self.kernel == COST_MODEL:
            return self.kernel
        subject = (
            f"{self.m} x {self.n} x {self.k}, {self.precision}" if self.kernel == PRODUCT else self.kernel
        )
        mixture = f", mixed blocks of mean size {self.mean_size}" * bool(self.mean_size)
        return subject + mixture + f", on {self.workload}" * bool(self.workload)


class Trial(NamedTuple):
    device: str
    model: str
    kernel_version: int
    precision: str
    m: int
    n: int
    k: int
    parameters: dict[str, int]
    status: str  # "timed", "slow" (stopped early), "wrong", "compile error", "crashed" or "hung"
    gflops: float = 0.0  # 0 unless the result was correct
    kernel_seconds: float = 0.0  # of one run of the workload
    detail: str = ""
    kernel: str = PRODUCT
    mean_size: int = 0  # of blocks of mixed sizes, or 0
    workload: str = ""  # the structure that was timed, or "" for a lattice
