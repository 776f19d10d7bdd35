"""Finds the fastest parameters of kernels, and stores them for blocksparse and lsdft to use."""

from blocksparse.multiply.tuning_records import TunedParameters, TuningFileError
from blocksparse.multiply.tuning_task import TuningTask, Workload

from .campaign import Budget, tune
from .records import Trial, TuningError
from .shapes import list_block_shapes, list_run_shapes, list_structure_shapes

__all__ = [
    "Budget",
    "Trial",
    "TunedParameters",
    "TuningError",
    "TuningFileError",
    "TuningTask",
    "Workload",
    "list_block_shapes",
    "list_run_shapes",
    "list_structure_shapes",
    "tune",
]
