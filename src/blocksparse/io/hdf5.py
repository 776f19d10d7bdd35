"""The library's own format: a matrix as an HDF5 group, which any number of ranks can read."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backend import Device, get_device
from ..matrix import BlockMatrix
from ..operations import construct
from ..parallel.distribution import send_blocks
from ..storage import Symmetry
from ..storage.indexing import exclusive_scan, split_by_weight
from .atomic import PathLike, write_atomically

if TYPE_CHECKING:
    import h5py

FORMAT, VERSION = "blocksparse", 1
MAX_BATCH_ENTRIES = 1 << 24  # limits what rank 0 buffers for another rank
CHUNK_ENTRIES = 1 << 16  # each chunk has a checksum
CORRUPTION_ERRORS = AttributeError, KeyError, OSError, RuntimeError, TypeError, ValueError  # raised by h5py


def save(path: PathLike, a: BlockMatrix) -> None:
    """Write a matrix to an HDF5 file. An existing file at `path` is replaced atomically."""
    if not isinstance(a, BlockMatrix):
        raise TypeError(f"save takes a path and then a BlockMatrix, not {type(a).__name__}")
    with writing(path, a.distribution) as file:
        write_matrix(file, a)


def load(path: PathLike, device: str | Device = "auto", comm: Any = None) -> BlockMatrix:
    """Read a file that `save` wrote, on any device and any number of ranks."""
    with reading(path, comm) as file:
        return read_matrix(file, device, comm)


@contextlib.contextmanager
def _translate_os_errors(path: PathLike) -> Iterator[None]:
    """Raise a plain `OSError` for an errno that HDF5 embeds in an `OSError` or `RuntimeError` message."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if match := re.search(r"errno = (\d+)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1])), os.fspath(path)) from None
        raise


@contextlib.contextmanager
def writing(path: PathLike, comm: Any = None) -> Iterator[h5py.File | None]:
    """Yield a new HDF5 file on rank 0, and None on other ranks. It replaces `path` when complete."""
    import h5py

    ranks, file = construct.resolve_communicator(comm), None
    with _translate_os_errors(path), contextlib.ExitStack() as stack:
        with ranks.propagate_errors():
            if ranks.rank == 0:
                temporary = stack.enter_context(write_atomically(path))
                # From this version of HDF5 on, metadata has checksums too. Without a chunk cache,
                # a full disk is an error; with one, HDF5 crashes when it cannot flush them.
                file = stack.enter_context(h5py.File(temporary, "x", libver=("v110", "v110"), rdcc_nbytes=0))
        yield file
        with ranks.propagate_errors():
            stack.close()


@contextlib.contextmanager
def reading(path: PathLike, comm: Any = None) -> Iterator[h5py.File]:
    """Yield the HDF5 file at `path`, opened for reading on every rank."""
    import h5py

    with contextlib.ExitStack() as stack:
        with construct.resolve_communicator(comm).propagate_errors():
            try:
                with _translate_os_errors(path):
                    file = stack.enter_context(h5py.File(path, "r"))
            except OSError as error:
                if error.errno:
                    raise
                raise ValueError(f"{path} is truncated, or not an HDF5 file: {error}") from None
        yield file


def check_dataset_complete(dataset: h5py.Dataset) -> None:
    """Raise `ValueError` unless all of `dataset` is stored: HDF5 reads any missing data as zeros."""
    if dataset.chunks:
        expected_chunks = math.prod(
            -(-n // chunk) for n, chunk in zip(dataset.shape, dataset.chunks, strict=True)
        )
        is_complete = dataset.id.get_num_chunks() == expected_chunks
    else:
        is_complete = dataset.id.get_storage_size() >= dataset.nbytes and not dataset.external
    if not is_complete:
        raise ValueError(f"{dataset.name} declares {dataset.size} entries, but stores fewer")


def write_matrix(group: h5py.Group | None, a: BlockMatrix) -> None:
    """Write `a` to an empty `group`. Collective; only rank 0 needs the group."""
    local, ranks = a.local, a.ranks
    batch_ranges = split_by_weight(a.device.to_host(exclusive_scan(local.sizes)), MAX_BATCH_ENTRIES)
    block_count = ranks.sum(len(local))
    lengths = {"rows": block_count, "cols": block_count, "data": ranks.sum(local.count_entries())}
    root: Any = group if ranks.rank == 0 else None
    with ranks.propagate_errors():
        if ranks.rank == 0:
            root.attrs.update(format=FORMAT, version=VERSION, symmetry=np.bytes_(a.symmetry.value))
            for name, sizes in (("row_sizes", a.row_sizes), ("col_sizes", a.col_sizes)):
                _create_dataset(root, name, len(sizes), np.int64)[:] = sizes
            for name, length in lengths.items():
                _create_dataset(root, name, length, a.dtype if name == "data" else np.int64)
    offsets = dict.fromkeys(lengths, 0)
    for sender, count in enumerate(ranks.allgather(len(batch_ranges))):
        for index in range(count):
            batch = local.take(slice(*batch_ranges[index]) if ranks.rank == sender else slice(0)).pack()
            if sender:
                batch = send_blocks(ranks, batch, a.device.xp.zeros(len(batch), np.int64)).wait()[1]
            with ranks.propagate_errors():
                for name in offsets if ranks.rank == 0 else ():
                    values = a.device.to_host(getattr(batch, name))
                    root[name][offsets[name] : offsets[name] + len(values)] = values
                    offsets[name] += len(values)


def _create_dataset(group: h5py.Group, name: str, length: int, dtype: Any) -> h5py.Dataset:
    checksum_options = {"chunks": (min(length, CHUNK_ENTRIES),), "fletcher32": True} if length else {}
    return group.create_dataset(name, (length,), dtype, **checksum_options)


@contextlib.contextmanager
def _report_corruption(name: str) -> Iterator[None]:
    try:
        yield
    except CORRUPTION_ERRORS as error:
        raise ValueError(f"{name} is corrupt: {error}") from None


def read_matrix(group: h5py.Group, device: str | Device = "auto", comm: Any = None) -> BlockMatrix:
    """Read a matrix that `write_matrix` stored. Collective; each rank reads a part of the open `group`."""
    ranks, name = construct.resolve_communicator(comm), group.file.filename
    with ranks.propagate_errors():
        with _report_corruption(name):
            # The text of `format` has no checksum, and one adjacent flipped bit can make HDF5 hang.
            is_matrix = "format" in group.attrs and "symmetry" in group.attrs
            version = int(group.attrs.get("version", 0))
        if not is_matrix:
            raise ValueError(f"{name} contains no blocksparse matrix at {group.name}")
        if version > VERSION:
            raise ValueError(
                f"{name} has format version {version}, and this release reads {VERSION}: upgrade"
            )
        with _report_corruption(name):
            for part in ("row_sizes", "col_sizes", "rows", "cols", "data"):
                check_dataset_complete(group[part])
            construct.validate_dtype(group["data"].dtype)
            symmetry = Symmetry(np.bytes_(group.attrs["symmetry"]).decode())
            sizes = group["row_sizes"][:], group["col_sizes"][:]
            local_part = _read_local_part(group, sizes, ranks.rank, ranks.size)
    return BlockMatrix.from_packed(*local_part, sizes, symmetry, device=device, comm=comm)


def _read_local_part(group: h5py.Group, sizes: Any, rank: int, rank_count: int) -> tuple[Any, Any, Any]:
    """Read part `rank` of `rank_count` contiguous block ranges with about equal numbers of entries."""
    blockings = construct.make_blockings(sizes, get_device("cpu"))
    rows, cols = construct.validate_indices(group["rows"][:], group["cols"][:], blockings)
    offsets = exclusive_scan(sizes[0][rows] * sizes[1][cols])
    if group["data"].shape != (offsets[-1],):
        raise ValueError(f"the blocks need {offsets[-1]} entries, but 'data' has {group['data'].size}")
    first, last = np.searchsorted(offsets, offsets[-1] * np.array([rank, rank + 1]) // rank_count)
    return rows[first:last], cols[first:last], group["data"][offsets[first] : offsets[last]]
