"""Device-to-device messages: NCCL between GPUs, and CUDA IPC between ranks that share one."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backend import AnyArray, DeviceArray, get_array_device
from ..backend.device import GPU, DeviceError
from ..backend.memory import get_address
from . import job

TRANSPORT_VARIABLE = "BLOCKSPARSE_TRANSPORT"
BUFFER_MEMORY_FRACTION = 1 / 128  # for each rank's IPC buffer
MIN_SHARED_GPU_NCCL_VERSION = 23000
NCCL_SUM_TYPES = "float32", "float64", "int32", "int64"


class TransportError(DeviceError):
    """A transport cannot be used. All ranks raise it."""


def import_cuda() -> Any:
    import cupy.cuda.nccl

    return cupy.cuda


def select_transport(comm: Any) -> NcclTransport | CudaIpcTransport | None:
    """Collective. Return the transport of GPU arrays, or None for MPI's messages."""
    # Launchers may pass the environment only to the ranks of the first node.
    name = comm.bcast(os.environ.get(TRANSPORT_VARIABLE) or "auto")
    choices: dict[str, list[Any]] = {
        "auto": [NcclTransport, CudaIpcTransport],
        "nccl": [NcclTransport],
        "ipc": [CudaIpcTransport],
        "mpi": [],
    }
    if name not in choices:
        raise TransportError(f"{TRANSPORT_VARIABLE} must be one of {', '.join(choices)}, not {name!r}")
    for transport_type in choices[name]:
        try:
            return transport_type.create(comm)
        except TransportError as error:
            if name != "auto":
                raise TransportError(f"{TRANSPORT_VARIABLE}={name} cannot be used: {error}") from None
    return None


def _check_all_ranks(comm: Any, error_reason: str | None) -> None:
    """Raise the first `error_reason` of any rank on all ranks."""
    for rank, reason in enumerate(comm.allgather(error_reason)):
        if reason:
            raise TransportError(f"on rank {rank}, {reason}")


class NcclTransport:
    """All operations run on one separate stream, in the same order on every rank."""

    name = "NCCL"

    def __init__(self, cuda: Any, nccl_comm: Any) -> None:
        self._cuda, self._nccl, self.nccl_comm = cuda, cuda.nccl, nccl_comm
        # The priority lets a transfer start while a product fills the GPU.
        self._stream = cuda.Stream(non_blocking=True, priority=-1)

    @classmethod
    def create(cls, comm: Any) -> NcclTransport:
        """Collective. Preconditions are checked first: if one rank fails inside NCCL, the others block."""
        cuda = import_cuda()
        nccl = cuda.nccl
        _check_all_ranks(comm, None if nccl.available else "NCCL is not installed")
        # NCCL_HOSTID replaces the host name in NCCL's own test for a shared GPU.
        host = os.environ.get("NCCL_HOSTID") or job.import_mpi().Get_processor_name()
        gpu, version = (host, cuda.Device().pci_bus_id), nccl.get_version()
        gpus, versions = zip(*comm.allgather((gpu, version)), strict=True)
        if len(set(versions)) > 1:
            raise TransportError(f"the ranks have different NCCL versions: {sorted(set(versions))}")
        is_allowed = gpus.count(gpu) == 1 or (
            version >= MIN_SHARED_GPU_NCCL_VERSION and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        )
        reason = "the GPU is shared, which needs NCCL 2.30 or later and NCCL_MULTI_RANK_GPU_ENABLE=1"
        _check_all_ranks(comm, None if is_allowed else reason)

        def call_on_all_ranks(function: Callable[[], Any]) -> Any:
            try:
                result, reason = function(), None
            except nccl.NcclError as error:
                result, reason = None, f"NCCL failed to start ({error}); NCCL_DEBUG=WARN prints the cause"
            _check_all_ranks(comm, reason)
            return result

        unique_id = comm.bcast(call_on_all_ranks(lambda: None if comm.rank else nccl.get_unique_id()))
        return cls(cuda, call_on_all_ranks(lambda: nccl.NcclCommunicator(comm.size, unique_id, comm.rank)))

    def _enqueue_group(self, operations: Sequence[Callable[[int], None]]) -> Callable[[], None]:
        """Run `operations` after the current stream's work. The returned function makes it wait for them."""
        self._stream.wait_event(self._cuda.get_current_stream().record())
        self._nccl.groupStart()
        for operation in operations:
            operation(self._stream.ptr)
        self._nccl.groupEnd()
        event = self._stream.record()
        return lambda: self._cuda.get_current_stream().wait_event(event)

    def sum_in_place(self, total: AnyArray) -> AnyArray:
        """Sum the contiguous `total` over the ranks. Its real type must be in `NCCL_SUM_TYPES`."""
        if total.size:
            dtype, address = total.real.dtype, get_address(total)
            arguments = total.nbytes // dtype.itemsize, getattr(self._nccl, f"NCCL_{dtype.name.upper()}")
            reduce = functools.partial(
                self.nccl_comm.allReduce, address, address, *arguments, self._nccl.NCCL_SUM
            )
            self._enqueue_group([reduce])()
        return total

    def start_alltoallv(
        self, arrays: Sequence[AnyArray], outgoing_counts: np.ndarray, incoming_counts: np.ndarray
    ) -> Callable[[], list[DeviceArray]]:
        """Start sending the bytes of `arrays`, with counts by rank and array. Call the result to wait."""
        xp = get_array_device(arrays[0]).xp
        sendbufs = [xp.ascontiguousarray(array) for array in arrays]
        recvbufs = [xp.empty(int(n), x.dtype) for n, x in zip(incoming_counts.sum(0), arrays, strict=True)]
        operations = []
        for post, buffers, counts in (
            (self.nccl_comm.send, sendbufs, outgoing_counts),
            (self.nccl_comm.recv, recvbufs, incoming_counts),
        ):
            for buffer, lengths in zip(buffers, counts.T, strict=True):
                sizes = lengths * buffer.itemsize
                addresses = get_address(buffer) + sizes.cumsum() - sizes
                operations += [
                    functools.partial(post, int(addresses[r]), int(sizes[r]), self._nccl.NCCL_UINT8, r)
                    for r in np.flatnonzero(sizes).tolist()
                ]
        wait = self._enqueue_group(operations)

        def finish() -> list[DeviceArray]:
            wait()
            sendbufs.clear()  # only now may the current stream reuse their memory
            return recvbufs

        return finish


class CudaIpcTransport:
    """One byte buffer per rank, which that rank writes and all ranks can read."""

    name = "CUDA IPC"

    def __init__(self, comm: Any, buffers: Sequence[DeviceArray]) -> None:
        self.comm, self.buffers = comm, buffers

    @classmethod
    def create(cls, comm: Any) -> CudaIpcTransport:
        """Collective. All ranks must use one GPU, and be able to map each other's memory."""
        cuda = import_cuda()
        node = comm.Split_type(job.import_mpi().COMM_TYPE_SHARED)
        bus_ids = node.allgather(cuda.Device().pci_bus_id)
        node.Free()
        _check_all_ranks(comm, None if bus_ids == bus_ids[:1] * comm.size else "not all ranks share the GPU")
        reason = None
        try:
            buffer, handle = _allocate_local_buffer()
        except cuda.runtime.CUDARuntimeError as error:
            reason = f"the buffer cannot be exported ({error})"
        _check_all_ranks(comm, reason)
        try:
            buffers = [
                buffer if remote == handle else _map_remote_buffer(remote, len(buffer))
                for remote in comm.allgather(handle)
            ]
        except cuda.runtime.CUDARuntimeError as error:  # containers isolate processes
            reason = f"another rank's buffer cannot be mapped ({error})"
        _check_all_ranks(comm, reason)
        return cls(comm, buffers)

    def alltoallv(self, arrays: Sequence[AnyArray], counts: np.ndarray) -> list[DeviceArray]:
        """Like `Communicator.alltoallv`, but blocking. `counts[r, i]` items of `arrays[i]` go to rank r.

        A rank's concatenated arrays pass through its buffer one window at a time.
        """
        device, rank, size = get_array_device(arrays[0]), self.comm.rank, len(self.buffers[0])
        # By sender, array and receiver.
        lengths = np.array(self.comm.allgather(counts.T * [[array.itemsize] for array in arrays]))
        end_offsets = lengths.reshape(len(lengths), -1).cumsum(axis=1).reshape(lengths.shape)
        offsets, writes, reads, received = end_offsets - lengths, [], [], []
        for i, array in enumerate(arrays):
            writes.append((rank, offsets[rank, i, 0], array.view(np.uint8)[: lengths[rank, i].sum()]))
            incoming = lengths[:, i, rank]
            received.append(device.xp.empty(int(incoming.sum()) // array.itemsize, array.dtype))
            for sender, end in enumerate(incoming.cumsum()):
                part = received[-1].view(np.uint8)[end - incoming[sender] : end]
                reads.append((sender, offsets[sender, i, rank], part))
        for window in range(0, int(end_offsets.max()), size):
            for parts in writes, reads:
                for owner, start, part in parts:
                    first, last = max(start, window), min(start + len(part), window + size)
                    if first < last:
                        local = part[first - start : last - start]
                        shared = self.buffers[owner][first - window : last - window]
                        device.xp.copyto(*((shared, local) if parts is writes else (local, shared)))
                device.synchronize()
                self.comm.Barrier()
        return received


@functools.cache
def _allocate_local_buffer() -> tuple[DeviceArray, bytes]:
    """Allocate outside the pool, which IPC cannot share. The buffer is never freed, as other ranks map it."""
    cuda, size = GPU.xp.cuda, int(GPU.get_total_memory() * BUFFER_MEMORY_FRACTION) >> 21 << 21
    memory = cuda.Memory(size)
    return _as_array(memory), cuda.runtime.ipcGetMemHandle(memory.ptr)


@functools.cache
def _map_remote_buffer(handle: bytes, size: int) -> DeviceArray:
    cuda = GPU.xp.cuda
    return _as_array(cuda.UnownedMemory(cuda.runtime.ipcOpenMemHandle(handle), size, None))


def _as_array(memory: Any) -> DeviceArray:
    return GPU.xp.ndarray(memory.size, np.uint8, GPU.xp.cuda.MemoryPointer(memory, 0))
