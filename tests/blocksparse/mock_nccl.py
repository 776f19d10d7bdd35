"""A mock of `cupy.cuda` and its NCCL binding, for host arrays, on top of MPI.

As on a GPU, operations are only enqueued. They run when the current stream waits for their event, so a
missing wait or a buffer that was released too early gives wrong data.
"""

import ctypes
from types import SimpleNamespace

import numpy as np


class NcclError(RuntimeError):
    pass


def view_memory(address, count, dtype):
    return np.frombuffer((ctypes.c_byte * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


def make_mock_cuda(comm, bus_id, version=22809, available=True, fails_to_start=False):
    from mpi4py import MPI

    comm, groups, calls = comm.Dup(), [], []

    class NcclCommunicator:
        def __init__(self, size, unique_id, rank):
            assert (size, unique_id, rank) == (comm.size, b"id of rank 0", comm.rank)
            calls.append("init")
            if fails_to_start:
                raise NcclError("NCCL_ERROR_SYSTEM_ERROR")

        def send(self, address, count, dtype, peer, stream):
            calls.append("send")
            groups[-1].append(lambda: comm.Isend(view_memory(address, count, dtype), peer))

        def recv(self, address, count, dtype, peer, stream):
            groups[-1].append(lambda: comm.Irecv(view_memory(address, count, dtype), peer))

        def allReduce(self, source, target, count, dtype, operation, stream):
            assert source == target
            calls.append("allReduce")
            buffer = view_memory(target, count, dtype)
            groups[-1].append(lambda: comm.Iallreduce(MPI.IN_PLACE, buffer, operation))

        def destroy(self):
            calls.append("destroy")

    def run_groups(group_count):
        for group in groups[:group_count]:
            MPI.Request.Waitall([start() for start in group])
            group.clear()

    nccl = SimpleNamespace(
        available=available,
        get_version=lambda: version,
        get_unique_id=lambda: f"id of rank {comm.rank}".encode(),
        groupStart=lambda: groups.append([]),
        groupEnd=lambda: None,
        NcclCommunicator=NcclCommunicator,
        NcclError=NcclError,
        NCCL_SUM=MPI.SUM,
        **{f"NCCL_{name.upper()}": name for name in ("uint8", "int32", "int64", "float32", "float64")},
    )
    nccl_stream = SimpleNamespace(ptr=1, record=lambda: len(groups), wait_event=lambda event: None)
    return SimpleNamespace(
        nccl=nccl,
        calls=calls,
        Device=lambda: SimpleNamespace(pci_bus_id=bus_id),
        Stream=lambda non_blocking, priority: nccl_stream,
        get_current_stream=lambda: SimpleNamespace(record=lambda: None, wait_event=run_groups),
    )
