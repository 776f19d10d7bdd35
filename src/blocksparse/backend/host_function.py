"""Host code that Numba compiles. Numba is imported at the first call, so most GPU runs do without it."""

import functools
from collections.abc import Callable
from typing import Any


class HostFunction:
    """A Numba dispatcher that is created on first use."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self.py_func, self._options = function, options

    @functools.cached_property
    def dispatcher(self) -> Any:
        from .numba_cache import create_dispatcher

        return create_dispatcher(self.py_func, **self._options)

    @property
    def _numba_type_(self) -> Any:
        """Numba reads this when compiled code calls the function."""
        return self.dispatcher._numba_type_

    def __call__(self, *arguments: Any) -> Any:
        return self.dispatcher(*arguments)


def jit_cached(**options: Any) -> Callable[[Callable[..., Any]], HostFunction]:
    """Return `numba.njit(cache=True, **options)`, with support for read-only installations."""
    return lambda function: HostFunction(function, options)
