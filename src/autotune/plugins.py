"""Finds the kernels of other packages: any installed package may have a subpackage `autotune_plugin`.

Its `list_tasks(device, structure)` returns `TuningTask`s, where `structure` is None or the result of a
plugin's optional `read_structure(path, **options)`. That raises ValueError for an invalid input.
"""

import functools
import importlib
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from blocksparse.backend import Device
from blocksparse.multiply.tuning_task import TuningTask

from .records import TuningError

PLUGIN_NAME = "autotune_plugin"


class Structure(Protocol):
    """A physical system. It is pickled for the worker processes."""

    name: str  # differs between inputs
    block_sizes: list[list[int]]  # of its products, followed by any other blockings

    def build_products(self, device: Device) -> Sequence[Any]: ...


@functools.cache
def load_plugins() -> list[Any]:
    # Unlike entry points, this also finds a package that is only on PYTHONPATH.
    return [
        importlib.import_module(f"{name}.{PLUGIN_NAME}")
        for finder, name, is_package in pkgutil.iter_modules()
        if is_package and Path(getattr(finder, "path", ""), name, PLUGIN_NAME, "__init__.py").exists()
    ]


def read_structure(path: Path, **options: Any) -> Structure:
    readers = [plugin.read_structure for plugin in load_plugins() if hasattr(plugin, "read_structure")]
    if not readers:
        raise TuningError(f"no installed package can read the structure {path}: install lsdft")
    try:
        return readers[0](Path(path), **options)
    except ValueError as error:
        raise TuningError(str(error)) from error


def list_plugin_tasks(device: Device, structure: Structure | None) -> list[TuningTask]:
    return [task for plugin in load_plugins() for task in plugin.list_tasks(device, structure)]
