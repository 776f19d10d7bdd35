"""Behaviour specific to several ranks. `test_mpi.py` runs this file, and others, under mpiexec."""

import copy
import pickle

import numpy as np
import pytest

import blocksparse as bs
from blocksparse.parallel import communicator
from blocksparse.parallel.partition import choose_grid, partition_points
from blocksparse.workloads import make_lattice_matrix


@pytest.fixture
def rank_count(comm):
    return 1 if comm is None else comm.size


def list_grids(rank_count):
    return [(rank_count // width, width) for width in range(1, rank_count + 1) if rank_count % width == 0]


@pytest.mark.parametrize("method", ["tiles", "dense", "direct"])
def test_products_support_any_grid(device, comm, rank_count, make_array, method, monkeypatch):
    monkeypatch.setattr(communicator, "MAX_MESSAGE_BYTES", 4096)
    rng = np.random.default_rng(0)
    sizes = rng.choice([5, 13], 50)
    x = make_array(rng, sizes, fill=0.15, symmetric=True)
    for grid in list_grids(rank_count):
        a_distribution, b_distribution = (
            bs.Distribution(comm, *rng.integers(rank_count, size=(2, 50)), grid) for _ in range(2)
        )
        a = bs.BlockMatrix.from_dense(x, sizes, True, device=device, comm=a_distribution)
        b = bs.BlockMatrix.from_dense(x, sizes, device=device, comm=b_distribution)
        for symmetric in (False, True):
            result = bs.multiply(a, b, symmetric=symmetric, method=method)
            np.testing.assert_allclose((result + b).toarray(), x @ x + x, rtol=0, atol=1e-11)
            owner_ranks = result.distribution.get_owner_ranks(result.local.rows, result.local.cols, symmetric)
            assert (owner_ranks == result.ranks.rank).all()


def test_products_allow_ranks_without_blocks(device, comm, make_array):
    x = make_array(np.random.default_rng(1), [4] * 9)
    a = bs.BlockMatrix.from_dense(x, [4] * 9, device=device, comm=bs.Distribution(comm, [0] * 9))
    assert (len(a.local) > 0) == (a.ranks.rank == 0)
    for method in ("tiles", "dense", "direct"):
        np.testing.assert_allclose(bs.multiply(a, a.T, 1e-14, method=method).toarray(), x @ x.T, atol=1e-12)
    balanced_matrix = a.redistribute(comm)
    assert len(balanced_matrix.local) > 0
    np.testing.assert_array_equal(balanced_matrix.toarray(), x)


def test_a_shuffled_chain_fetches_only_its_halo(device, comm, rank_count):
    permutation = np.random.default_rng(2).permutation(600)
    pairs = [(i, j) for i in range(600) for j in range(max(i - 3, 0), min(i + 4, 600))]
    rows, cols = np.array(pairs[comm.rank :: rank_count] if comm else pairs).T
    blocks = np.ones((len(rows), 2, 2)) * 0.1 ** abs(rows - cols)[:, None, None]
    a = bs.BlockMatrix.from_blocks(
        permutation[rows], permutation[cols], blocks, [2] * 600, device=device, comm=comm
    )
    statistics = bs.Statistics()
    bs.multiply(a, a, statistics=statistics)
    assert a.distribution.grid == (rank_count, 1)
    assert abs(len(a.local) * rank_count / len(pairs) - 1) < 0.05
    assert statistics.received_bytes < 0.5 * a.store.panels.nbytes


def test_a_dense_matrix_transfers_no_more_than_cannons_algorithm(device, comm, rank_count):
    a, statistics = make_lattice_matrix(4, 3, device=device, comm=comm), bs.Statistics()
    bs.multiply(a, a, statistics=statistics)
    height, width = a.distribution.grid
    assert (height, width) == choose_grid(rank_count, rank_count)
    assert statistics.received_bytes <= 1.2 * (height + width - 2) * a.nnz * 8 / rank_count


def test_blocks_below_the_filter_are_not_transferred(device, comm, rank_count):
    distances = abs(np.subtract.outer(np.arange(120), np.arange(120)))
    x = np.kron(0.5**distances * (distances < 20), np.ones((2, 2)))
    a = bs.BlockMatrix.from_dense(
        x, [2] * 120, device=device, comm=bs.Distribution.make_contiguous(comm, 120, 120)
    )
    received_bytes = []
    for eps in (0.0, 1e-4):
        statistics = bs.Statistics()
        error = bs.multiply(a, a, eps, method="direct", statistics=statistics).toarray() - x @ x
        assert np.linalg.norm(error.reshape(120, 2, 120, 2), axis=(1, 3)).max() <= 2 * eps + 1e-13
        assert abs(np.diagonal(error)).max() < 1e-13
        received_bytes.append(a.ranks.sum(statistics.received_bytes))
    assert received_bytes[1] <= 0.9 * received_bytes[0]


def test_the_halo_filter_handles_operands_of_different_scales(device, comm):
    distances = abs(np.subtract.outer(np.arange(60), np.arange(60)))
    x, distribution = 0.5**distances * (distances < 20), bs.Distribution.make_contiguous(comm, 60, 60)
    for unit in (1e-100, 1e100):
        a, b = (
            bs.BlockMatrix.from_dense(y, [1] * 60, device=device, comm=distribution)
            for y in (x * unit, x / unit)
        )
        assert abs(bs.multiply(a, b, 1e-4, method="direct").toarray() - x @ x).max() <= 2e-4


@pytest.mark.parametrize("method", ["tiles", "dense", "direct"])
def test_local_blocks_of_a_symmetric_operand_are_transposed_locally(device, comm, make_array, method):
    x = make_array(np.random.default_rng(4), [3] * 24, fill=1.0, symmetric=True)
    distribution, statistics = bs.Distribution.make_contiguous(comm, 24, 24), bs.Statistics()
    a = bs.BlockMatrix.from_dense(x, [3] * 24, True, device=device, comm=distribution)
    result = bs.multiply(a, a, method=method, statistics=statistics)
    np.testing.assert_allclose(result.toarray(), x @ x, rtol=0, atol=1e-11)
    remote_size = 3 * np.count_nonzero(distribution.row_domains != a.ranks.rank)
    assert statistics.received_bytes == 8 * remote_size**2


def test_a_copied_matrix_keeps_its_communicator(device, comm, make_array):
    x = make_array(np.random.default_rng(5), [3] * 6)
    a = bs.BlockMatrix.from_dense(x, [3] * 6, device=device, comm=comm)
    for duplicate in pickle.loads(pickle.dumps(a)), copy.deepcopy(a):
        np.testing.assert_array_equal((duplicate + a).toarray(), 2 * x)


def test_invalid_input_on_one_rank_raises_on_all(device, comm, rank_count):
    is_last_rank = comm is None or comm.rank == rank_count - 1
    with pytest.raises(ValueError, match="between 0 and 0"):
        bs.BlockMatrix.from_blocks(
            [5] * is_last_rank,
            [0] * is_last_rank,
            [np.ones((1, 1))] * is_last_rank,
            [1],
            device=device,
            comm=comm,
        )
    if comm is not None:
        serial, distributed = (
            bs.BlockMatrix.from_dense(np.eye(2), [2], device=device, comm=c) for c in (None, comm)
        )
        with pytest.raises(ValueError, match="different communicators"):
            serial @ distributed


def test_sub_communicators_are_independent(device, comm):
    sub_comm = comm and comm.Split(comm.rank % 2)
    value = 2.0 + (comm.rank % 2 if comm else 0)
    a = bs.BlockMatrix.from_dense(value * np.eye(12), [3] * 4, device=device, comm=sub_comm)
    assert (a @ a).trace() == 12 * value**2


def test_spatial_domains_are_balanced_boxes():
    points = np.random.default_rng(3).random((6000, 3)) * [3, 2, 1]
    domains = partition_points(points, 6)
    assert np.bincount(domains).tolist() == [1000] * 6
    assert sum(np.ptp(points[domains == d], axis=0).prod() for d in range(6)) < 6.01
    assert (choose_grid(64, 9), choose_grid(64, 40), choose_grid(7, 7)) == ((64, 1), (8, 8), (7, 1))
