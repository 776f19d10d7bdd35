"""Numba's disk cache, in the directory that `cache` selects."""

from collections.abc import Callable
from typing import Any

import numba
from numba.core import caching
from numba.core.ccallback import CFunc
from numba.core.runtime import rtsys
from numba.core.sigutils import normalize_signature

from .cache import PACKAGES, find_cache_directory


class _CacheLocator(caching.InTreeCacheLocator):
    """Numba's own locators raise an error if neither the installation nor the home directory is writable."""

    def get_cache_path(self) -> str:
        directory = find_cache_directory("NUMBA_CACHE_DIR")
        if directory == PACKAGES:
            return super().get_cache_path()
        return str(directory / self.get_suitable_cache_subpath(self._py_file))


class _FunctionCache(caching.FunctionCache):
    class _impl_class(caching.CompileResultCacheImpl):
        _locator_classes = (_CacheLocator, *caching.CompileResultCacheImpl._locator_classes)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Unlike the base class, import none of the implementations that only the compiler needs."""
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def create_dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    dispatcher = numba.njit(function, no_cfunc_wrapper=True, **options)
    dispatcher._cache = _FunctionCache(function)
    return dispatcher


def compile_c_function(function: Callable[..., Any], signature: str) -> Any:
    """Return `numba.cfunc(signature, cache=True)(function)`, with this module's cache."""
    c_function: Any = CFunc(function, normalize_signature(signature), locals={}, options={})
    c_function._cache = _FunctionCache(function)
    c_function.compile()
    return c_function
