"""Output files: paths are validated in advance, and an existing file is backed up under a numbered name."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from blocksparse import back_up_file, lock_path, remove_stale_temporaries, write_atomically
from blocksparse.backend import HostArray
from blocksparse.parallel import Communicator
from lsdft.errors import InputError


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()


def get_write_error(path: Path) -> str | None:
    try:
        if not _is_stream(path):
            if path.exists():
                path.open("r+b").close()
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        return error.strerror
    return None


def check_outputs(paths: Sequence[Path], sources: Sequence[Path]) -> None:
    for index, path in enumerate(paths):
        if error_reason := get_write_error(path):
            raise InputError(f"Cannot write {path}: {error_reason}. Name a file in a writable directory.")
        if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
            raise InputError(f"Writing {path} would overwrite an input. Give the output another name.")
        if path.resolve() in map(Path.resolve, paths[:index]):
            raise InputError(f"Two outputs have the path {path}. Give one of them another name.")


@dataclass(frozen=True)
class OutputFiles:
    """Rank 0 writes. Calls are collective, so that an error propagates to all ranks."""

    ranks: Communicator
    overwrite: bool
    echo: Callable[[str], None]

    def back_up(self, path: Path) -> None:
        """Rename the file at `path`, if any, to a numbered name. Only rank 0 calls this."""
        if backup := back_up_file(path):
            self.echo(f"The earlier {path} is kept as {backup.name}.")

    def back_up_unless_overwriting(self, path: Path) -> None:
        """Call `back_up`, unless `overwrite` is set."""
        if not self.overwrite:
            self.back_up(path)

    @contextlib.contextmanager
    def lock_file(self, path: Path) -> Iterator[None]:
        """Wait for other jobs that write `path`, so that each backs up its predecessor's complete file."""
        with contextlib.ExitStack() as stack:
            with self.ranks.propagate_errors():
                if self.ranks.rank == 0 and not _is_stream(path):
                    stack.enter_context(lock_path(path))
                    remove_stale_temporaries(path)
            yield

    def prepare_path(self, path: Path) -> None:
        """Call `back_up_unless_overwriting` collectively, before another writer replaces `path`."""
        with self.ranks.propagate_errors():
            if self.ranks.rank == 0:
                self.back_up_unless_overwriting(path)

    @contextlib.contextmanager
    def create_file(self, path: Path, mode: str = "w") -> Iterator[IO[Any] | None]:
        """Yield an open file on rank 0, and None on the others. It replaces `path` when complete."""
        with contextlib.ExitStack() as stack:
            file, is_root = None, self.ranks.rank == 0
            stack.enter_context(self.lock_file(path))
            with self.ranks.propagate_errors():
                if is_root:
                    temporary = path if _is_stream(path) else stack.enter_context(write_atomically(path))
                    file = stack.enter_context(temporary.open(mode))
            yield file
            with self.ranks.propagate_errors():
                if file:
                    file.close()
                    self.back_up_unless_overwriting(path)
                stack.close()

    def write_text(self, path: Path, format_text: Callable[[], str]) -> None:
        with self.create_file(path) as file, self.ranks.propagate_errors():
            if file:
                file.write(format_text())


def stream_to_root(
    ranks: Communicator, chunk_count: int, get_chunk: Callable[[int], HostArray], empty: HostArray
) -> Iterator[HostArray]:
    """Yield each rank's `chunk_count` flat chunks on rank 0, in order. Other ranks yield empty arrays."""
    for sender, sender_count in enumerate(ranks.allgather(chunk_count)):
        for index in range(sender_count):
            chunk = get_chunk(index) if ranks.rank == sender else empty
            yield ranks.alltoallv([chunk], [[len(chunk)] + [0] * (ranks.size - 1)]).wait()[0]
