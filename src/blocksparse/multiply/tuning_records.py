"""The records of tuned parameters, and the reading of tuning databases and exported tables."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..backend import get_cpu_model
from .methods.tiled.parameters import CpuParameters, GpuParameters, get_parameter_class

FORMAT = 2  # of the database and of exported tables
FORMAT_2_FIELDS = ("kernel", "mean_size", "workload")  # a record of format 1 has their defaults
APPLICATION_ID = 0x62737475  # "bstu" in the SQLite header
DATABASE_VARIABLE = "BLOCKSPARSE_TUNING_DB"
LOCK_TIMEOUT = 3.0
PRODUCT, COST_MODEL = "product", "cost_model"  # blocksparse's own values of `kernel`

Shape = tuple[int, int, int]  # for the product, blocks of m x k times blocks of k x n


class TuningFileError(RuntimeError):
    """A tuning database or table cannot be used. The file is unchanged."""


class Target(NamedTuple):
    """The device and kernel version for which a timing is valid."""

    device: str
    model: str
    kernel_version: int

    @classmethod
    def from_device(cls, device: Any, kernel_version: int | None = None) -> Target:
        """The default `kernel_version` is that of the product."""
        model = device.properties["name"].decode() if device.is_gpu else get_cpu_model()
        return cls(device.name, model, kernel_version or get_parameter_class(device).VERSION)


class TunedParameters(NamedTuple):
    device: str
    model: str
    kernel_version: int
    precision: str
    m: int
    n: int
    k: int
    parameters: dict[str, Any]
    gflops: float  # this and the next three fields are measured on the tuning workload
    default_gflops: float
    arithmetic_roof: float
    memory_roof: float
    trials: int
    kernel: str = PRODUCT
    mean_size: int = 0  # of blocks of mixed sizes, or 0
    workload: str = ""  # the structure that was timed, or "" for a lattice

    @property
    def target(self) -> Target:
        return Target(*self[:3])

    @property
    def shape(self) -> Shape:
        return self.m, self.n, self.k

    def validate_fields(self) -> TunedParameters:
        field_types = str, str, int, str, int, int, int, dict, float, float, float, float, int, str, int, str
        if not (
            all(map(isinstance, self, field_types))
            and all(0 < x < math.inf for x in (*self.shape, self.gflops, self.default_gflops, self.trials))
            and all(0 <= x < math.inf for x in (self.arithmetic_roof, self.memory_roof, self.mean_size))
            and (self.kernel != COST_MODEL or all(0 < x < math.inf for x in self.parameters.values()))
        ):
            raise ValueError(f"invalid tuning record: {tuple(self)}")
        parameter_type: Any = {"cpu": CpuParameters, "gpu": GpuParameters}.get(self.device)
        if (
            parameter_type
            and (self.kernel, self.kernel_version) == (PRODUCT, parameter_type.VERSION)
            and not (
                self.is_in_choices(parameter_type.CHOICES) and self.parameters["tile"] >= max(self.shape)
            )
        ):
            raise ValueError(f"the shape {self.shape} cannot run with {self.parameters}")
        return self

    def is_in_choices(self, choices: dict[str, tuple[int, ...]]) -> bool:
        return self.parameters.keys() == choices.keys() and all(
            isinstance(x, int) and x in choices[name] for name, x in self.parameters.items()
        )


def get_database_path() -> Path:
    """Return the path of the user's tuning database."""
    home = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return Path(os.path.expanduser(os.environ.get(DATABASE_VARIABLE) or f"{home}/blocksparse/tuning.sqlite"))


@contextlib.contextmanager
def translate_file_errors(path: Path) -> Iterator[None]:
    """Raise `TuningFileError`, with the cause and a remedy, for any error in reading or writing `path`."""
    try:
        yield
    except OSError as error:
        raise TuningFileError(f"cannot use {path}: {error.strerror or error}. Name another file") from error
    except (sqlite3.Error, ValueError, TypeError, KeyError) as error:
        code = getattr(error, "sqlite_errorcode", 0) & 255
        reason = {
            sqlite3.SQLITE_BUSY: "is locked by another program. Try again when that has finished",
            sqlite3.SQLITE_READONLY: "or its directory is read-only. Use a copy that can be written",
            sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check the path and its permissions",
            sqlite3.SQLITE_FULL: "cannot grow: the disk is full",
            sqlite3.SQLITE_IOERR: f"cannot be read or written ({error})",
        }.get(code, f"is damaged, or is not a tuning file ({error}). Move it away, or name another")
        raise TuningFileError(f"{path} {reason}") from error


def connect_database(path: Path) -> sqlite3.Connection:
    # Read-write, so that SQLite can roll back an interrupted transaction. This mode creates no file.
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", timeout=LOCK_TIMEOUT, uri=True)


def read_format(connection: sqlite3.Connection, path: Path) -> int:
    """Return the format, or 0 if there are no tables. Raise if it or the application ID is unsupported."""
    query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    application, version, table_count = connection.execute(query).fetchone()
    if application != APPLICATION_ID and (application or table_count):
        raise ValueError("it is another program's database")
    _check_format(version, path)
    return max(version, 1) if table_count else 0


def _check_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise TuningFileError(
            f"{path} has format {version}, newer than the {FORMAT} that this release reads. "
            "Upgrade lsdft, or name another file"
        )


def list_columns(record_type: Any, version: int) -> list[str]:
    return [name for name in record_type._fields if version > 1 or name not in FORMAT_2_FIELDS]


def read_rows(path: Path, table: str, record_type: Any) -> list[Any]:
    """Return the rows of `table`, in the order in which they were written."""
    with translate_file_errors(path), contextlib.closing(connect_database(path)) as connection:
        if not (version := read_format(connection, path)):
            return []
        query = f"SELECT {', '.join(list_columns(record_type, version))} FROM {table} ORDER BY rowid"
        records = [record_type(*row) for row in connection.execute(query)]
        return [record._replace(parameters=json.loads(str(record.parameters))) for record in records]


def read_database(path: Path) -> list[TunedParameters]:
    with translate_file_errors(path):
        return [entry.validate_fields() for entry in read_rows(path, "winners", TunedParameters)]


def read_table(path: Path) -> list[TunedParameters]:
    """Return the tuned parameters in the JSON file `path`, which `autotune export` wrote."""
    with translate_file_errors(path):
        table = json.loads(path.read_bytes())
        _check_format(table["format"], path)
        return [TunedParameters(**entry).validate_fields() for entry in table["winners"]]
