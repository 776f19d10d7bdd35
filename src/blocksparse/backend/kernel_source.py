"""The device-independent form of a kernel or device function."""

from __future__ import annotations

import functools
import hashlib
import inspect
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .language import Intrinsic
from .record_arguments import find_record_parameters, flatten_parameters

Signature = tuple[tuple[np.dtype, int], ...]  # (dtype, ndim) of each argument; scalars have ndim -1


@functools.cache
def hash_file(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _describe_reference(value: Any) -> Any:
    """Return a value whose `repr` is the same in every process, and changes with `value`."""
    if isinstance(value, DeviceFunction):
        return value.fingerprint
    if isinstance(value, Intrinsic):
        return value.name
    if isinstance(value, np.ndarray):
        return value.dtype, value.tobytes()
    if isinstance(value, types.ModuleType | types.FunctionType):
        return value.__name__
    if function := getattr(value, "py_func", None):  # compiled by Numba
        return DeviceFunction(function).fingerprint
    if type(value).__module__ == "numba.core.extending":  # an intrinsic of Numba
        return hash_file(inspect.getfile(inspect.unwrap(value)))
    return value


class DeviceFunction:
    """A function that kernels can call."""

    def __init__(self, function: Callable[..., Any], fastmath: bool = True) -> None:
        self.function: Any = function
        self.fastmath = fastmath
        self.__doc__ = function.__doc__

    @functools.cached_property
    def flattened(self) -> Any:
        """The function that is compiled, with one parameter for each field of a record."""
        return flatten_parameters(self.function)

    @functools.cached_property
    def _records(self) -> list[tuple[int, str, Any]]:
        """The index, name and type of each record parameter, from the last to the first."""
        names = self.function.__code__.co_varnames
        records = find_record_parameters(self.function).items()
        return sorted(((names.index(name), name, x) for name, x in records if name in names), reverse=True)

    def flatten_records(self, arguments: tuple[Any, ...], first_parameter: int = 0) -> tuple[Any, ...]:
        """Return the arguments of `flattened`. Types are checked because fields are passed by position."""
        if not self._records:
            return arguments
        code = self.function.__code__
        if len(arguments) != code.co_argcount - first_parameter:
            names = ", ".join(code.co_varnames[first_parameter : code.co_argcount])
            raise TypeError(f"{code.co_name} takes the arguments {names}, but got {len(arguments)}")
        for index, name, expected in self._records:
            index -= first_parameter
            if not isinstance(record := arguments[index], expected):
                actual = type(record).__name__
                raise TypeError(
                    f"{code.co_name} needs a {expected.__name__} for {name!r}, but got a {actual}"
                )
            arguments = arguments[:index] + record + arguments[index + 1 :]
        return arguments

    def list_references(self) -> list[tuple[str, Any]]:
        """Return the names and values of the global and closure variables that the function uses."""
        function = self.flattened
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        return sorted((self._find_globals() | {name: cell.cell_contents for name, cell in cells}).items())

    def _find_globals(self) -> dict[str, Any]:
        """Unlike `inspect.getclosurevars`, this does not disassemble the code, which is slow."""
        namespace = self.function.__globals__
        return {name: namespace[name] for name in self.flattened.__code__.co_names if name in namespace}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the function, and of its callees and constants."""
        code = self.flattened.__code__
        parts = [code.co_code, code.co_consts, code.co_names, self.fastmath]
        parts += ((name, _describe_reference(value)) for name, value in self.list_references())
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def iterate_constants(self) -> Iterator[Any]:
        """Yield the values that the function and its callees reference, other than device functions."""
        for _, value in self.list_references():
            yield from value.iterate_constants() if isinstance(value, DeviceFunction) else [value]

    def substitute_references(
        self,
        intrinsics: dict[str, Any],
        bind_function: Callable[[DeviceFunction], Any],
        bind_table: Callable[[np.ndarray], Any] = lambda table: table,
    ) -> Any:
        """Return a copy of `flattened` that references one binding's intrinsics, callees and tables."""

        def translate_value(value: Any) -> Any:
            if isinstance(value, Intrinsic):
                return intrinsics[value.name]
            if isinstance(value, np.ndarray):
                return bind_table(value)
            return bind_function(value) if isinstance(value, DeviceFunction) else value

        function = self.flattened
        names = {name: translate_value(x) for name, x in self._find_globals().items()}
        cells = tuple(types.CellType(translate_value(x.cell_contents)) for x in function.__closure__ or ())
        return types.FunctionType(
            function.__code__, {**function.__globals__, **names}, function.__name__, None, cells
        )
