"""lsdft's matrices and kernels, for `autotune run --structure`, which finds this package by its name."""

from lsdft.autotune_plugin.kernels import list_tasks
from lsdft.autotune_plugin.structure import read_structure

__all__ = ["list_tasks", "read_structure"]
