"""Atomic file replacement and locking, against failed writes and concurrent writers."""

import contextlib
import errno
import fcntl
import glob
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

MAX_PREFIX_LENGTH = 50  # characters of up to 4 bytes, in a file name of at most 255 bytes
LOCKING_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

_temporary_paths: set[Path] = set()


def _get_hidden_prefix(target: Path) -> str:
    """Return the name prefix of the temporary files and the lock file of `target`."""
    if len(target.name) <= MAX_PREFIX_LENGTH:
        return f".{target.name}"
    return f".{target.name[:MAX_PREFIX_LENGTH]}.{zlib.crc32(os.fsencode(target.name)):08x}"


@contextlib.contextmanager
def _delete_on_exit(path: Path) -> Iterator[None]:
    _temporary_paths.add(path)
    try:
        yield
    finally:
        _temporary_paths.discard(path)
        path.unlink(missing_ok=True)


def remove_temporary_files() -> None:
    """Delete this process's incomplete files and lock files, before it exits without unwinding."""
    for path in _temporary_paths.copy():
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` unless an exception is raised."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no directory {target.parent}")
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise PermissionError(f"cannot write {path}: it is read-only, or not a regular file")
    temporary = target.with_name(f"{_get_hidden_prefix(target)}.{uuid.uuid4().hex}.part")
    with _delete_on_exit(temporary):
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)


def remove_stale_temporaries(path: PathLike) -> None:
    """Delete the temporary files of `path` that terminated processes left."""
    target = Path(path).resolve()
    for stale_path in target.parent.glob(f"{glob.escape(_get_hidden_prefix(target))}.{'?' * 32}.part"):
        stale_path.unlink(missing_ok=True)


def is_same_file(path: Path, descriptor: int) -> bool:
    """Return whether `path` still refers to the open file `descriptor`."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def lock_path(path: PathLike, blocking: bool = True) -> Iterator[None]:
    """Hold an exclusive advisory lock on the name `path`, which need not exist.

    Unless `blocking`, raises `BlockingIOError` if the lock is held. A process that dies releases it.
    """
    target = Path(path).resolve()
    lock_file_path = target.with_name(f"{_get_hidden_prefix(target)}.lock")
    while True:
        with lock_file_path.open("a") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
            except OSError as error:
                if error.errno not in LOCKING_UNSUPPORTED:
                    raise
            # The previous holder may have deleted the lock file after it was opened here.
            if is_same_file(lock_file_path, lock_file.fileno()):
                with _delete_on_exit(lock_file_path):
                    yield
                return


def back_up_file(path: Path) -> Path | None:
    """Rename a non-empty out.json to the first unused name of out.1.json, out.2.json and so on."""
    if not (path.is_file() and path.stat().st_size):
        return None
    target, index = path.resolve(), 1
    extension = target.suffix if target.suffix[1:2].isalpha() else ""  # ".5" in dos_0.5 is no extension
    stem = target.name.removesuffix(extension)
    while os.path.lexists(backup := target.with_name(f"{stem}.{index}{extension}")):
        index += 1
    return target.rename(backup)
