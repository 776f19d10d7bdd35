"""The search path for files that a CP2K input names."""

import os
import shutil
from pathlib import Path

from lsdft.errors import InputError

EXECUTABLES = ("cp2k", "cp2k.psmp", "cp2k.ssmp")
DATA_DIRECTORIES = ("share/cp2k/data", "share/cp2k")  # below the prefixes of conda and of Debian


def _list_data_directories() -> list[Path]:
    if directory := os.environ.get("CP2K_DATA_DIR"):
        return [Path(directory)]
    prefixes = [Path(path).parent.parent for path in map(shutil.which, EXECUTABLES) if path]
    return [prefix / directory for prefix in prefixes for directory in DATA_DIRECTORIES]


def locate_file(name: str, input_path: Path) -> Path:
    """Search beside `input_path`, in the working directory and in CP2K's data. The file may not exist."""
    if "\0" in name or len(name.encode()) > 255:
        raise InputError(f"{input_path}: the file name {name[:40]!r} has a NUL character or over 255 bytes.")
    candidates = [directory / name for directory in (input_path.parent, Path(), *_list_data_directories())]
    return next(filter(Path.is_file, candidates), candidates[0])
