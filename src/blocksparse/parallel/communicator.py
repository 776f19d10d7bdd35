"""Collective operations and non-blocking transfers on an optional mpi4py communicator."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..backend import AnyArray, Device, get_array_device
from . import job
from .transports import NCCL_SUM_TYPES, CudaIpcTransport, NcclTransport, select_transport

MAX_MESSAGE_BYTES = 1 << 30  # MPI counts in 32 bits


@dataclass
class Transfer:
    """Non-blocking messages in progress."""

    finish: Callable[[], Any]
    requests: list[Any] = field(default_factory=list)
    buffers: Any = None  # kept alive until they are sent

    def poll(self) -> None:
        """Drive MPI progress: many implementations move data only during MPI calls."""
        if self.requests:
            type(self.requests[0]).Testall(self.requests)

    def wait(self) -> Any:
        if self.requests:
            type(self.requests[0]).Waitall(self.requests)
        self.buffers = None
        return self.finish()

    def map_result(self, transform: Callable[[Any], Any]) -> Transfer:
        finish = self.finish
        self.finish = lambda: transform(finish())
        return self


class Communicator:
    """The processes of an mpi4py communicator, or a single process. Every call is collective."""

    def __init__(self, comm: Any = None) -> None:
        self.comm = comm
        self.size: int = 1 if comm is None else comm.size
        self.rank: int = 0 if comm is None else comm.rank
        # A duplicate keeps the library's messages separate from the application's.
        self.internal_comm = comm.Dup() if self.size > 1 else None

    def __reduce__(self) -> tuple[Any, ...]:
        """Communicators are compared by identity, so a copied matrix must get the same object."""
        return get_communicator, (self.comm,)

    def allgather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which is pickled and should be small."""
        return [value] if self.internal_comm is None else self.internal_comm.allgather(value)

    def sum(self, value: Any, overwrite: bool = False) -> Any:
        """Return the sum of a number or an array over the ranks, identical on all.

        All ranks must pass arrays on the same kind of device. With `overwrite`, `value` may be modified.
        """
        if self.internal_comm is None:
            return value
        if np.isscalar(value):
            return sum(self.allgather(value))
        device = get_array_device(value)
        transport = self.get_transport(device)
        if isinstance(transport, NcclTransport) and value.real.dtype.name in NCCL_SUM_TYPES:
            return transport.sum_in_place(device.asarray(value) if overwrite else value.copy(order="C"))
        total = np.array(device.to_host(value), order="C", copy=None if overwrite else True)
        mpi = job.import_mpi()
        for chunk in _split_message(total.reshape(-1)):
            self.internal_comm.Allreduce(mpi.IN_PLACE, chunk)
        return device.asarray(total)

    def max(self, value: float) -> float:
        """Return the maximum over the ranks, or NaN if any value is NaN."""
        return value if self.internal_comm is None else float(np.max(self.allgather(value)))

    def map_items[T](self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """Return `function(item)` for each item, from the rank of its index modulo `size`, on all ranks.

        `function` must not communicate, and all ranks raise its exceptions. Results can have any size.
        """
        if self.internal_comm is None:
            return list(map(function, items))
        with self.propagate_errors():
            results = {i: function(items[i]) for i in range(self.rank, len(items), self.size)}
        comm = self.internal_comm
        return [job.broadcast_object(comm, results.pop(i, None), i % self.size) for i in range(len(items))]

    def run_on_root[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Like `map_items`, for one call on rank 0."""
        return self.map_items(lambda _: function(*arguments), [None])[0]

    @functools.cached_property
    def parity_group(self) -> Communicator:
        """The even ranks or the odd ranks, whichever include this one."""
        if self.internal_comm is None:
            return self
        return Communicator(self.internal_comm.Split(self.rank % 2))

    @contextlib.contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise on all ranks any exception from the enclosed code, which must not communicate."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        failures = [error for error in self.allgather(failure) if error is not None]
        if failures:
            raise failure or failures[0]

    @functools.cached_property
    def _gpu_transport(self) -> NcclTransport | CudaIpcTransport | None:
        return select_transport(self.internal_comm)

    def get_transport(self, device: Device) -> NcclTransport | CudaIpcTransport | None:
        """Return the transport of the arrays on `device`, or None for MPI's messages."""
        return self._gpu_transport if device.is_gpu and self.size > 1 else None

    def free(self) -> None:
        """Release the MPI and NCCL communicators that this object created."""
        if isinstance(transport := vars(self).get("_gpu_transport"), NcclTransport):
            transport.nccl_comm.destroy()
        if self.internal_comm is not None:
            if group := vars(self).get("parity_group"):
                group.free()
                group.comm.Free()
            self.internal_comm.Free()

    def alltoall(self, counts: np.ndarray) -> np.ndarray:
        """Send rank r the integers `counts[r]`, and return those received from each rank."""
        outgoing = np.ascontiguousarray(counts, np.int64)
        incoming = outgoing.copy()
        if self.internal_comm is not None:
            self.internal_comm.Alltoall(outgoing, incoming)
        return incoming

    def alltoallv(self, arrays: Sequence[AnyArray], counts: Any, expected: Any = None) -> Transfer:
        """Start sending rank r the next `counts[i][r]` items of each flat `arrays[i]`.

        The transfer returns, for each array, the received items in rank order. Passing the receive counts
        as `expected` avoids a blocking exchange of counts.
        """
        if self.internal_comm is None:
            return Transfer(lambda: list(arrays))
        device = get_array_device(arrays[0])
        outgoing_counts = np.transpose(counts).astype(np.int64)
        transport = self.get_transport(device)
        if isinstance(transport, CudaIpcTransport):
            ipc_received = transport.alltoallv(arrays, outgoing_counts)
            return Transfer(lambda: ipc_received)
        incoming_counts = self.alltoall(outgoing_counts) if expected is None else np.transpose(expected)
        if transport:
            return Transfer(transport.start_alltoallv(arrays, outgoing_counts, incoming_counts))
        is_staged = device.is_gpu and not job.is_cuda_aware()
        requests, sendbufs, recvbufs = [], [], []
        for tag, array in enumerate(arrays):
            length = int(incoming_counts[:, tag].sum())
            sendbufs.append(device.to_pinned(array) if is_staged else array)
            recvbufs.append((device.empty_pinned if is_staged else device.xp.empty)(length, array.dtype))
            device.synchronize()
            requests += _post_messages(self.internal_comm.Irecv, recvbufs[-1], incoming_counts[:, tag], tag)
            requests += _post_messages(self.internal_comm.Isend, sendbufs[-1], outgoing_counts[:, tag], tag)
        return Transfer(lambda: [device.xp.asarray(array) for array in recvbufs], requests, sendbufs)


def _post_messages(post: Any, array: AnyArray, counts: np.ndarray, tag: int) -> list[Any]:
    end_offsets = np.cumsum(counts)
    return [
        post(chunk, int(rank), tag)
        for rank in np.flatnonzero(counts)
        for chunk in _split_message(array[end_offsets[rank] - counts[rank] : end_offsets[rank]])
    ]


def _split_message(array: AnyArray) -> list[AnyArray]:
    chunk_length = MAX_MESSAGE_BYTES // array.itemsize
    return [array[start : start + chunk_length] for start in range(0, len(array), chunk_length)]


SERIAL = Communicator()


def get_communicator(comm: Any) -> Communicator:
    """Return the cached wrapper of the mpi4py communicator `comm`. None means a serial run."""
    if comm is None or isinstance(comm, Communicator):
        return comm or SERIAL
    if not isinstance(comm, job.import_mpi().Intracomm):
        raise TypeError(f"comm must be an mpi4py communicator or None, not {type(comm).__name__}")
    if comm.size == 1:
        return SERIAL
    if comm.Get_attr(_get_attribute_key()) is None:
        job.configure_process(comm)
        comm.Set_attr(_get_attribute_key(), Communicator(comm))
    return comm.Get_attr(_get_attribute_key())


@functools.cache
def _get_attribute_key() -> int:
    return job.import_mpi().Comm.Create_keyval(delete_fn=lambda comm, key, ranks: ranks.free())
