"""Lookup of the kernel parameters that `autotune` measured as fastest."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..backend import Device
from ..parallel.communicator import SERIAL, Communicator
from ..storage import Blocking
from .methods.tiled.parameters import (
    MAX_TILE_SIZE,
    Parameters,
    choose_default_tile,
    get_default_parameters,
    get_parameter_class,
)
from .tuning_records import (
    COST_MODEL,
    PRODUCT,
    Shape,
    Target,
    TunedParameters,
    TuningFileError,
    get_database_path,
    read_database,
    read_table,
    translate_file_errors,
)
from .tuning_records import DATABASE_VARIABLE as DATABASE_VARIABLE
from .tuning_task import TuningTask as TuningTask
from .tuning_task import Workload as Workload

SHIPPED_TABLE_PATH = Path(__file__).with_name("tuning_table.json")
MAX_SHAPE_DISTANCE = 1.2  # a factor of 1.5 in all three sizes; beyond it, the default is the better guess

_overrides: dict[str, Any] = {}


@contextlib.contextmanager
def override_parameters(kernel: str, parameters: Any) -> Iterator[None]:
    """Make `Table.select_parameters` return `parameters` for `kernel`, in all threads."""
    _overrides[kernel] = parameters
    try:
        yield
    finally:
        del _overrides[kernel]


def get_filled_shape(shape: Shape, tile: int) -> Shape:
    """Return the extents that blocks of `shape` occupy in a tile of size `tile`."""
    m, n, k = (tile // size * size for size in shape)
    return m, n, k


def compute_shape_distance(first: Sequence[float], second: Sequence[float]) -> float:
    return float(np.abs(np.log(np.divide(first, second))).sum())


def compute_key_distance(entry: TunedParameters, shape: Shape, mean_size: int) -> float:
    """Return the distance of the shapes, plus that of the mean block sizes."""
    first, second = (
        (*x, size or np.cbrt(np.prod(x))) for x, size in [(entry.shape, entry.mean_size), (shape, mean_size)]
    )
    return compute_shape_distance(first, second)


class Table:
    """The tuned parameters of one device. Of equally near `entries`, the last is used."""

    def __init__(self, device: Device, entries: Iterable[TunedParameters]) -> None:
        self.device, self.entries = device, list(entries)[::-1]
        self.select_product_parameters = functools.cache(self._select_product_parameters)
        self._find_parameters = functools.cache(self._find_nearest_parameters)
        version = get_parameter_class(device).VERSION
        self.rates = next(
            (x.parameters for x in self.entries if (x.kernel, x.kernel_version) == (COST_MODEL, version)), {}
        )

    def list_usable_sets(self, kernel: str, parameter_type: Any) -> list[tuple[TunedParameters, Any]]:
        """Return the entries for the current version of `kernel` that fit the device, with their sets."""
        pairs = [
            (entry, parameter_type(**entry.parameters))
            for entry in self.entries
            if (entry.kernel, entry.kernel_version) == (kernel, parameter_type.VERSION)
            and entry.is_in_choices(parameter_type.CHOICES)
        ]
        return [(entry, parameters) for entry, parameters in pairs if parameters.fits_device(self.device)]

    def select_parameters[P](self, kernel: str, default: P, shape: Shape = (1, 1, 1)) -> P:
        """Return the parameters that were tuned for the nearest `shape` of a `TuningTask`, or `default`."""
        return _overrides.get(kernel) or self._find_parameters(kernel, default, shape)

    def _find_nearest_parameters(self, kernel: str, default: Any, shape: Shape) -> Any:
        pairs = self.list_usable_sets(kernel, type(default))
        return min(pairs, key=lambda x: compute_shape_distance(x[0].shape, shape))[1] if pairs else default

    def _select_product_parameters(
        self, precision: str, shape: Shape, mean_size: int, tile: int
    ) -> tuple[Parameters, bool]:
        def compute_distances(entry: TunedParameters) -> tuple[bool, float, float]:
            filled_shapes = (get_filled_shape(x, tile) for x in (entry.shape, shape))
            filled_distance = compute_shape_distance(*filled_shapes)
            return entry.shape != shape, filled_distance, compute_key_distance(entry, shape, mean_size)

        # The best tile size depends on the padding, so another shape's entry must have this `tile`.
        pairs = [
            (entry, parameters)
            for entry, parameters in self.list_usable_sets(PRODUCT, get_parameter_class(self.device))
            if entry.precision == precision
            and (entry.shape == shape or parameters.tile == tile)
            and compute_shape_distance(entry.shape, shape) < MAX_SHAPE_DISTANCE
        ]
        if not pairs:
            return get_default_parameters(self.device, tile), False
        entry, parameters = min(pairs, key=lambda pair: compute_distances(pair[0]))
        return parameters, entry.shape == shape


def _load_entries(device: Device) -> list[TunedParameters]:
    entries, target = [], Target.from_device(device)
    for path, read in (SHIPPED_TABLE_PATH, read_table), (get_database_path(), read_database):
        try:
            with translate_file_errors(path):
                entries += read(path) if path.exists() else []
        except TuningFileError as error:
            warnings.warn(f"multiplying without its tuned kernels: {error}", RuntimeWarning, stacklevel=2)
    return [entry for entry in entries if entry[:2] == target[:2]]


@functools.cache
def _load_local_table(device: Device) -> Table:
    return Table(device, _load_entries(device))


@functools.cache
def _load_shared_table(device: Device, ranks: Communicator) -> Table:
    targets, entries = zip(
        *ranks.allgather((Target.from_device(device), None if ranks.rank else _load_entries(device))),
        strict=True,
    )
    return Table(device, entries[0] if len(set(targets)) == 1 else [])


def get_table(device: Device, ranks: Communicator = SERIAL) -> Table:
    """Return the table of rank 0, or an empty one if the devices differ. The first call is collective."""
    return _load_local_table(device) if ranks.size == 1 else _load_shared_table(device, ranks)


def reload_table() -> None:
    """Clear the cached table, so that this process's next serial product reads the database again."""
    _load_local_table.cache_clear()


class _Blockings(tuple[Blocking, ...]):
    def __hash__(self) -> int:
        return hash(tuple(blocking.length for blocking in self))


@functools.lru_cache(64)
def _compute_key(blockings: _Blockings) -> tuple[Shape, int, int]:
    m, n, k = (blocking.dominant_size for blocking in blockings)
    if max(blocking.max_size for blocking in blockings) > MAX_TILE_SIZE:
        return (m, n, k), 0, MAX_TILE_SIZE
    tile = choose_default_tile(list(blockings))
    if all(blocking.is_uniform for blocking in blockings):
        return (m, n, k), 0, tile
    m, n, k = (_find_max_group_size(np.unique(x.host_sizes).tolist(), tile) for x in blockings)
    return (m, n, k), round(sum(blocking.mean for blocking in blockings) / 3), tile


def _find_max_group_size(sizes: list[int], tile: int) -> int:
    sums = {0}
    for total in range(1, tile + 1):
        if any(total - size in sums for size in sizes):
            sums.add(total)
    return max(sums)


def compute_product_key(rows: Blocking, cols: Blocking, inner: Blocking) -> tuple[Shape, int, int]:
    """Return the shape, the mean block size if the sizes are mixed, and the default tile size."""
    return _compute_key(_Blockings((rows, cols, inner)))


def get_lookup_shape(rows: Blocking, cols: Blocking, inner: Blocking) -> Shape:
    """Return (m, n, k). Mixed block sizes count as their largest group in a tile: 23 for 13 and 5."""
    return compute_product_key(rows, cols, inner)[0]


def choose_parameters(
    rows: Blocking, cols: Blocking, inner: Blocking, precision: str, ranks: Communicator
) -> tuple[Parameters, bool]:
    """Return the parameters, and whether they were tuned for this shape. The first call is collective."""
    key = compute_product_key(rows, cols, inner)
    return get_table(rows.device, ranks).select_product_parameters(precision, *key)
