"""The cache directories of compiled kernels, with a fallback for a read-only installation and home."""

import functools
import logging
import os
import stat
import sys
import tempfile
from pathlib import Path

PACKAGES = Path(__file__).parents[2]


def _is_writable(directory: Path) -> bool:
    """Return whether files can be created in `directory`, which need not exist yet."""
    return os.access(next(x for x in (directory, *directory.parents) if os.path.exists(x)), os.W_OK | os.X_OK)


@functools.cache
def _make_private_directory(parent: str) -> Path:
    """Create a directory in `parent` that no other user can write to, since caches contain code."""
    directory = Path(parent, f"blocksparse-{os.getuid()}")
    if not os.path.lexists(directory):
        directory.mkdir(0o700, exist_ok=True)
    status = directory.lstat()
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
    return directory if is_private else Path(tempfile.mkdtemp(prefix="blocksparse-", dir=parent))


def find_cache_directory(variable: str) -> Path:
    """Return the first writable cache directory of the library that reads the environment `variable`."""
    home = Path(os.path.expanduser("~"))
    defaults = {
        "NUMBA_CACHE_DIR": [PACKAGES, Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache", "numba")],
        "CUPY_CACHE_DIR": [home / ".cupy" / "kernel_cache"],
    }
    candidates = [Path(os.environ[variable]).absolute()] if os.environ.get(variable) else defaults[variable]
    directory = next(filter(_is_writable, candidates), None)
    return directory or _make_private_directory(tempfile.gettempdir()) / variable.lower()


def get_cache_directories() -> dict[str, Path]:
    """Return the cache directories of Numba and CuPy, by the environment variable that sets each."""
    return {variable: find_cache_directory(variable) for variable in ("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR")}


@functools.cache
def log_compilation_notice() -> None:
    """Log, once per process, that kernels are being compiled, which explains a slow first run."""
    logging.getLogger("blocksparse").info("Compiling kernels. Later runs will find them in the cache.")


def configure_cupy_cache() -> None:
    """Set CuPy's environment variables. CuPy reads them and creates the directory on import."""
    os.environ["CUPY_CACHE_DIR"] = str(find_cache_directory("CUPY_CACHE_DIR"))
    # CuPy's headers take most of a small kernel's compile time, unless they are precompiled.
    if "CUPY_NVRTC_USE_PCH" not in os.environ:
        os.environ["CUPY_NVRTC_USE_PCH"] = "1"
        if compiler := sys.modules.get("cupy.cuda.compiler"):
            vars(compiler)["_use_pch"] = True
