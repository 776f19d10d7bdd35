"""Extended XYZ trajectories, which a restart truncates to its checkpoint."""

import io
import os
import shutil
import zlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

import ase.io
from ase import Atoms

from blocksparse import is_same_file, write_atomically
from lsdft.io.output_files import OutputFiles

CHECKSUM_BYTES = 4096  # at the end of the file; a restart identifies the file by their checksum


def format_xyz(atoms: Atoms) -> str:
    text = io.StringIO()
    ase.io.write(text, atoms, format="extxyz", parallel=False)
    return text.getvalue()


class Trajectory:
    """`end_marker` holds the byte length of the complete frames, and a checksum of their last bytes.

    Rank 0 keeps the file open, so it can restore the frames if `path` is renamed, deleted or replaced.
    `write_lock` is held while a frame is incomplete.
    """

    def __init__(self, path: Path, files: OutputFiles, write_lock: AbstractContextManager[object]) -> None:
        self.path, self.end_marker, self._files = path, (0, 0), files
        self._write_lock = write_lock
        self._file: IO[bytes] | None = None
        self._has_later_frames = self._backs_up_later_frames = False

    def resume_writing(self, end_marker: tuple[int, int], is_finished: bool) -> None:
        """Continue after a checkpoint's `end_marker`. The frames after it are dropped at the first write.

        If the checkpoint `is_finished`, those may be another job's, so the file is backed up first.
        """
        with self._files.ranks.propagate_errors():
            if self._files.ranks.rank == 0 and end_marker[0]:
                if self.path.is_file():
                    self._open_file()
                if self._file and self._compute_end_marker(end_marker[0]) == end_marker:
                    self.end_marker, self._backs_up_later_frames = end_marker, is_finished
                    self._has_later_frames = self._get_size() > end_marker[0]
                else:
                    self._files.echo(
                        f"{self.path} does not match the checkpoint, so a new trajectory begins."
                    )
                    self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _open_file(self) -> None:
        self.close()
        self._file = self.path.open("a+b", buffering=0)

    def _get_descriptor(self) -> int:
        assert self._file
        return self._file.fileno()

    def _get_size(self) -> int:
        return os.fstat(self._get_descriptor()).st_size

    def _compute_end_marker(self, length: int) -> tuple[int, int]:
        offset = max(0, length - CHECKSUM_BYTES)
        return length, zlib.crc32(os.pread(self._get_descriptor(), length - offset, offset))

    def _restore_file(self) -> None:
        """Make `path` name the open file, truncated at `end_marker`. No other content is overwritten."""
        length = self.end_marker[0]
        if self._file is None:
            with write_atomically(
                self.path
            ) as temporary:  # a new inode, since the old one may be open elsewhere
                temporary.touch()
                self._files.back_up_unless_overwriting(self.path)
            self._open_file()
            return
        is_intact = self._compute_end_marker(length) == self.end_marker
        is_at_path = is_same_file(self.path, self._get_descriptor())
        is_resuming, self._has_later_frames = self._has_later_frames, False
        if is_intact and is_at_path and is_resuming and not self._backs_up_later_frames:
            os.ftruncate(self._get_descriptor(), length)
        if is_intact and is_at_path and self._get_size() == length:
            return
        with write_atomically(self.path) as temporary, temporary.open("wb") as copy:
            if is_intact:
                self._file.seek(0)
                shutil.copyfileobj(self._file, copy)
                copy.truncate(length)
            copy.flush()
            self._files.back_up(self.path)
        self._open_file()
        if not is_intact:
            self.end_marker = 0, 0
            self._files.echo(f"{self.path} was modified by another program, so a new trajectory begins.")
        elif not is_resuming:
            self._files.echo(f"{self.path} was moved or modified, and is restored with all its frames.")

    def append_frame(self, atoms: Atoms) -> None:
        with self._files.ranks.propagate_errors():
            if self._files.ranks.rank == 0:
                frame = format_xyz(atoms).encode()
                self._restore_file()
                with self._write_lock:
                    try:
                        with open(self._get_descriptor(), "ab", closefd=False) as file:
                            file.write(frame)
                    except BaseException:
                        os.ftruncate(self._get_descriptor(), self.end_marker[0])
                        raise
                self.end_marker = self._compute_end_marker(self.end_marker[0] + len(frame))

    def sync_frames(self) -> None:
        """Flush the frames to disk before a checkpoint refers to them, and drop any later frames."""
        with self._files.ranks.propagate_errors():
            if self._file:
                self._restore_file()
                os.fsync(self._get_descriptor())
