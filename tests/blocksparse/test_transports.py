"""The transports of GPU arrays. `test_mpi.py` runs this file under mpiexec. On the CPU, NCCL is a mock."""

import numpy as np
import pytest

import blocksparse as bs
from blocksparse.multiply import panel_source
from blocksparse.parallel import Communicator, get_communicator, job, transports
from blocksparse.parallel.transports import TRANSPORT_VARIABLE, TransportError, select_transport
from blocksparse.workloads import make_lattice_matrix

from .mock_nccl import make_mock_cuda


@pytest.fixture
def comm(comm):
    if comm is None:
        pytest.skip("needs several ranks")
    return comm


@pytest.fixture
def install_mock(comm, monkeypatch):
    for name in TRANSPORT_VARIABLE, "NCCL_MULTI_RANK_GPU_ENABLE", "NCCL_HOSTID":
        monkeypatch.delenv(name, raising=False)

    def install_cuda(bus_id=comm.rank, **options):
        cuda = make_mock_cuda(comm, bus_id, **options)
        monkeypatch.setattr(transports, "import_cuda", lambda: cuda)
        return cuda

    return install_cuda


@pytest.fixture
def ranks(request, comm, device, monkeypatch):
    """On the GPU, a communicator with the transport of the environment. On the CPU, one with the mock."""
    duplicate = comm.Dup()
    ranks = get_communicator(duplicate)
    if not device.is_gpu:
        cuda = request.getfixturevalue("install_mock")()
        monkeypatch.setattr(ranks, "get_transport", lambda device: ranks._gpu_transport)
    yield ranks
    duplicate.Free()
    assert device.is_gpu or (cuda.calls[0], cuda.calls[-1]) == ("init", "destroy")


def make_messages(comm):
    """Return arrays, the counts by array and receiver, and the expected result. Rank 1 sends nothing."""
    rng = np.random.default_rng(comm.rank)
    dtypes = np.int32, np.complex128, np.float64, np.uint8
    counts = rng.integers(12, size=(len(dtypes), comm.size)) * (comm.rank != 1)
    arrays = [(99 * rng.random(n)).astype(dtype) for n, dtype in zip(counts.sum(axis=1), dtypes, strict=True)]
    parts = [np.split(array, n.cumsum()[:-1]) for array, n in zip(arrays, counts, strict=True)]
    return arrays, counts, [np.concatenate(comm.alltoall(x)) for x in parts]


def test_overlapping_transfers_deliver_every_type(comm, device, ranks):
    arrays, counts, expected = make_messages(comm)
    transfers = [ranks.alltoallv([device.asarray(k * x) for x in arrays], counts) for k in (1, 2)]
    # These would reuse the memory of send buffers that were released too early.
    _ = [device.xp.full(len(x), 7, x.dtype) for x in 2 * arrays]
    for factor, transfer in enumerate(transfers, 1):
        for actual, reference in zip(transfer.wait(), expected, strict=True):
            np.testing.assert_array_equal(device.to_host(actual), factor * reference, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128, np.int64, np.int16])
def test_sums_keep_the_type_and_the_operand(comm, device, ranks, dtype):
    for shape in (), (0, 3), (5, 3):
        base = np.random.default_rng(0).integers(99, size=shape) * (
            1 + 2j if np.dtype(dtype).kind == "c" else 1
        )
        operand = device.asarray(base * (comm.rank + 1), dtype).T
        actual = device.to_host(ranks.sum(operand))
        expected = np.array(base.T * (comm.size * (comm.size + 1) // 2), dtype)
        np.testing.assert_array_equal(actual, expected, strict=True)
        np.testing.assert_array_equal(device.to_host(operand), base.T * (comm.rank + 1))


@pytest.mark.parametrize("eps", [0.0, 1e-5])
def test_a_product_in_several_panels_is_within_its_error_bound(device, ranks, eps, monkeypatch):
    monkeypatch.setitem(panel_source.PANEL_BYTES, device.name, 20_000)
    a, statistics = make_lattice_matrix(4, 5, device=device, comm=ranks), bs.Statistics()
    actual = bs.multiply(a, a, eps, statistics=statistics).toarray()
    np.testing.assert_allclose(actual, a.toarray() @ a.toarray(), rtol=0, atol=2 * eps + 1e-12)
    assert statistics.received_bytes > 0


def test_the_ipc_transport_delivers_messages_larger_than_its_buffers(comm):
    # Host shared memory substitutes for GPU memory.
    window = job.import_mpi().Win.Allocate_shared(100, comm=comm)
    buffers = [np.frombuffer(window.Shared_query(rank)[0], np.uint8)[:100] for rank in range(comm.size)]
    arrays, counts, expected = make_messages(comm)
    received = transports.CudaIpcTransport(comm, buffers).alltoallv(arrays, counts.T)
    for actual, reference in zip(received, expected, strict=True):
        np.testing.assert_array_equal(actual, reference, strict=True)
    window.Free()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"available": False}, "on rank 1, NCCL is not installed"),
        ({"version": 23007}, "different NCCL versions"),
        ({"fails_to_start": True}, "on rank 1, NCCL failed to start"),
    ],
)
def test_a_fault_of_nccl_on_one_rank_selects_mpi_on_all(comm, install_mock, monkeypatch, options, message):
    install_mock(**(options if comm.rank == 1 else {}))
    assert select_transport(comm) is None
    monkeypatch.setenv(TRANSPORT_VARIABLE, "nccl")
    with pytest.raises(TransportError, match=message):
        select_transport(comm)


@pytest.mark.parametrize(("version", "enabled"), [(22809, "1"), (23007, "0"), (23007, "1")])
def test_nccl_starts_on_a_shared_gpu_only_if_it_supports_that(
    comm, install_mock, monkeypatch, version, enabled
):
    cuda = install_mock(max(comm.rank, 1), version=version)  # only ranks 0 and 1 share one
    monkeypatch.setenv(TRANSPORT_VARIABLE, "nccl")
    monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", enabled)
    if (version, enabled) == (23007, "1"):
        assert select_transport(comm).name == "NCCL"
    else:
        with pytest.raises(TransportError, match="the GPU is shared"):
            select_transport(comm)
        assert not cuda.calls


def test_the_variable_of_rank_zero_selects_the_transport(comm, install_mock, monkeypatch):
    install_mock()
    assert select_transport(comm).name == "NCCL"
    assert Communicator(comm).get_transport(bs.backend.get_device("cpu")) is None
    monkeypatch.setenv(TRANSPORT_VARIABLE, "nccl" if comm.rank else "mpi")
    assert select_transport(comm) is None
    for name, message in ("ipc", "not all ranks share the GPU"), ("ucx", "one of auto, nccl, ipc, mpi"):
        monkeypatch.setenv(TRANSPORT_VARIABLE, name)
        with pytest.raises(TransportError, match=message):
            select_transport(comm)
