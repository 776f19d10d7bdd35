"""A kernel of another package, each of whose variants has one fault."""

import ctypes
import time
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from autotune import TuningTask, Workload

VARIANTS = ("default", "wrong", "crashed", "compile error", "hung", "slow", "fast")


@dataclass(frozen=True)
class FaultyParameters:
    variant: int = 0

    VERSION: ClassVar = 7
    CHOICES: ClassVar = {"variant": tuple(range(len(VARIANTS)))}

    def fits_device(self, device):
        return True


def compile_kernel(parameters):
    if VARIANTS[parameters.variant] == "compile error":
        raise RuntimeError("injected")


def run_kernel(parameters):
    variant = VARIANTS[parameters.variant]
    if variant == "crashed":
        ctypes.string_at(0)
    time.sleep({"hung": 1000, "slow": 0.3, "fast": 0.001}.get(variant, 0.05))
    return float("nan") if variant == "wrong" else 0.0


def is_among(variants, parameters):
    return VARIANTS[parameters.variant] in variants


def make_task(variants):
    return TuningTask(
        "faulty",
        FaultyParameters(),
        partial(Workload, run_kernel, abs),
        is_feasible=partial(is_among, variants),
        compile_kernels=compile_kernel,
    )
