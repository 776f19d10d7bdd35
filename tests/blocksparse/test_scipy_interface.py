"""Indexing, operators and functions have the meaning that they have for SciPy's sparse arrays."""

import functools
import operator

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse

import blocksparse as bs
from blocksparse.backend import Device
from blocksparse.multiply.methods import rowwise
from blocksparse.operations import packed_matvec
from blocksparse.storage import SparsityPattern

SLICES = np.s_[2:20, 2:20], np.s_[10:20, :], np.s_[:, 7:8], np.s_[5:-3, :11], np.s_[20:, 3:30], np.s_[9:4, :]


def assert_close(actual, expected, tolerance=0.0):
    actual = actual.toarray() if isinstance(actual, bs.BlockMatrix) else Device.to_host(actual)
    expected = expected.toarray() if scipy.sparse.issparse(expected) else expected
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=1))


def check_indexing(a, x, tolerance=0.0):
    rows, cols = np.ogrid[-len(x) : len(x) : 3, : len(x)]
    for key in (*SLICES, (rows, cols), ([0, -1], [5, 2]), 3, np.s_[-2, 4:], np.s_[:, 9], np.s_[2:3, 2]):
        assert_close(a[key], x[key], tolerance)
    for key in (0, 0), (10, 3), (3, 10), (-1, np.int32(-12)):
        assert isinstance(a[key], a.dtype.type)
        assert_close(a[key], x[key], tolerance)


@pytest.mark.parametrize("sizes", [(3, 1, 5, 13, 2, 4, 5, 1), (4,) * 9])
def test_indexing_matches_numpy(make_pair, sizes):
    check_indexing(*make_pair(0, sizes))


def test_sums_along_axes_match_scipy(make_pair):
    a, x = make_pair(1)
    for axis in None, 0, 1, -1, -2:
        assert_close(a.sum(axis), scipy.sparse.csr_array(x).sum(axis), make_pair.tolerance)
        assert np.sum(a, axis=axis).dtype == x.dtype


def test_powers_and_products_are_elementwise(make_pair):
    (a, x), (b, y) = make_pair(2), make_pair(3)
    sparse = scipy.sparse.csr_array(x)
    assert_close(a * b, sparse * scipy.sparse.csr_array(y), make_pair.tolerance)
    for exponent in 1, 2, np.int64(3), 4.0:
        assert_close(a**exponent, sparse**exponent, make_pair.tolerance)
        assert (a**exponent).dtype == x.dtype
    assert_close((a * a.conj()).real ** 0.5, abs(x), make_pair.tolerance)
    for exponent in 0, 1, 5:
        assert_close(bs.matrix_power(a, exponent), np.linalg.matrix_power(x, exponent), make_pair.tolerance)


@pytest.mark.parametrize(
    "make_sparse", [scipy.sparse.csr_array, scipy.sparse.dia_array, scipy.sparse.coo_array]
)
def test_scipy_operands_work_on_either_side(make_pair, make_sparse):
    a, x = make_pair(4)
    y = np.triu(np.tril(np.random.default_rng(0).normal(size=x.shape), 7), -3)
    for function in operator.add, operator.sub, operator.mul, operator.matmul:
        for actual, expected in (
            (function(a, make_sparse(y)), function(x, y)),
            (function(make_sparse(y), a), function(y, x)),
        ):
            assert actual.blockings == a.blockings
            assert_close(actual, expected, make_pair.tolerance)
    assert_close((a @ make_sparse(y[:, :20])).toarray(), x @ y[:, :20], make_pair.tolerance)
    assert_close((make_sparse(y[:3]) @ a).toarray(), y[:3] @ x, make_pair.tolerance)
    assert_close(sum([a, a]), 2 * x)


@pytest.mark.parametrize("is_spilled", [False, True])
def test_operations_read_encoded_and_spilled_panels(factory, is_spilled):
    h = factory.make_chain(12)[0][0]
    a = bs.multiply(h, h, 1e-4, symmetric=True, method="tiles")
    assert not a.store.is_flat
    x = a.toarray()
    if is_spilled:
        for panel in a.store.panels.arrays:
            panel.move_to_storage()
        bs.set_memory_limit(a.device.budget.used_bytes + (1 << 26))
    try:
        check_indexing(a, x)
        assert_close(a.get_block(2, 1), x[8:12, 4:8])
        assert_close(a.sum(0), x.sum(0), 1e-14)
        assert_close(a**2 - scipy.sparse.csr_array(x) * a, 0 * x, 1e-14)
        assert_close(bs.expm_multiply(a, x[0]), scipy.linalg.expm(x) @ x[0], 1e-9)
        assert_close(bs.solve(a.shift(1.0), x[0]), np.linalg.solve(x + np.eye(48), x[0]), 1e-8)
    finally:
        bs.set_memory_limit(None)


def test_reading_a_part_does_not_expand_the_pattern(make_pair, monkeypatch):
    a, x = make_pair(5)
    assert_close(a[:2, :], x[:2])  # builds the index of columns
    get_coordinates = SparsityPattern.get_coordinates
    monkeypatch.setattr(
        SparsityPattern, "get_coordinates", lambda p: pytest.fail() if p is a.pattern else get_coordinates(p)
    )
    assert_close(a[10:20, :], x[10:20])
    assert_close(a.get_block(3, 2), x[9:22, 4:9])
    assert a[10, 5] == x[10, 5]


def test_an_integer_block_size_leaves_a_smaller_last_block(device, comm, tmp_path):
    x = np.arange(70.0).reshape(10, 7)
    scipy.io.mmwrite(tmp_path / "a.mtx", scipy.sparse.coo_array(x))
    for a in (
        bs.BlockMatrix.from_dense(x, 5, device=device, comm=comm),
        bs.BlockMatrix.from_scipy(scipy.sparse.csr_array(x), np.int32(5), device=device, comm=comm),
        bs.BlockMatrix.from_dense(x, 1, device=device, comm=comm).reblock(5),
        bs.read_matrix_market(tmp_path / "a.mtx", 5, device=device, comm=comm),
    ):
        assert (a.row_sizes.tolist(), a.col_sizes.tolist()) == ([5, 5], [5, 2])
        assert_close(a, x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a[4, 0], IndexError, "row index 4"),
        (lambda a: a[0, -5], IndexError, "column index -5"),
        (lambda a: a[0, 0, 0], IndexError, "2 indices"),
        (lambda a: a[1.0, 0], TypeError, "integers"),
        (lambda a: a[np.ones(4, bool)], TypeError, "integers"),
        (lambda a: a[[0, 1], :], TypeError, "combined with a slice"),
        (lambda a: a[::2, :], TypeError, "step 1"),
        (lambda a: a.sum(2), ValueError, "axis"),
        (lambda a: a**0, ValueError, "matrix_power"),
        (lambda a: a**-1, ValueError, "inverse"),
        (lambda a: a + 1, TypeError, "unsupported"),
        (lambda a: a * scipy.sparse.csr_matrix(np.eye(4)), TypeError, "matrix product"),
        (lambda a: scipy.sparse.csr_matrix(np.eye(4)) * a, TypeError, "matrix product"),
        (lambda a: a + scipy.sparse.eye_array(3), ValueError, "shapes"),
        (lambda a: scipy.sparse.eye_array(3) @ a, ValueError, "shapes"),
        (lambda a: bs.matrix_power(a, 0.5), ValueError, "integer"),
        (lambda a: bs.matrix_power(a[:2, :], 1), ValueError, "square"),
        (lambda a: a.reblock(0), ValueError, "positive integer"),
        (lambda a: a.from_blocks([], [], [], 2), ValueError, "shape is unknown"),
        (lambda a: bs.expm_multiply(a, np.ones(3)), ValueError, "shape"),
        (lambda a: bs.expm_multiply(a, a), TypeError, "dense"),
        (lambda a: bs.expm_multiply(a * np.nan, np.ones(4)), ValueError, "NaN"),
        (lambda a: bs.expm_multiply(a, np.ones(4), t=1e9), bs.ConvergenceError, "max_iterations"),
        (lambda a: bs.expm_multiply(a.shift(800), np.ones(4)), OverflowError, "too large"),
    ],
)
def test_unsupported_arguments_are_rejected(factory, call, error, message):
    with pytest.raises(error, match=message):
        call(factory(np.ones((4, 4)), sizes=2))


@pytest.mark.parametrize("t", [0.7, -3j])
def test_expm_multiply_matches_the_dense_exponential(make_pair, t):
    a, x = make_pair(6)
    panel = (np.random.default_rng(0).normal(size=(len(x), 3)) * [1, 1e-20, 0]).astype(x.real.dtype)
    exponential = scipy.linalg.expm(t * x.astype(complex))
    bounds = max(1e-9, make_pair.tolerance) * np.linalg.norm(exponential, 2) * abs(panel).max(axis=0)
    actual = bs.expm_multiply(a, panel, t=t)
    assert actual.dtype == (t * x).dtype
    assert (abs(actual - exponential @ panel) <= bounds).all()
    assert abs(bs.expm_multiply(a, panel[:, 0], t=t) - exponential @ panel[:, 0]).max() <= bounds[0]


def test_expm_multiply_of_a_non_normal_matrix_is_accurate_or_raises(factory):
    x = 30 * np.eye(40, k=1) - np.diag(np.arange(40.0))
    assert_close(bs.expm_multiply(factory(x), np.ones(40)), scipy.linalg.expm(x) @ np.ones(40), 1e-12)
    # The vector decays, while its rounding errors grow.
    basis = np.random.default_rng(0).normal(size=(40, 40))
    x = basis * np.linspace(-20, 20, 40) @ np.linalg.inv(basis)
    with pytest.raises(bs.ConvergenceError, match="ill-conditioned"):
        bs.expm_multiply(factory(x), basis[:, 0])


@functools.cache
def make_scattered_array(size, seed):
    return scipy.sparse.random_array((size, size), density=3 / size, format="csr", rng=seed)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        (1, "float64"),
        ([1, 4, 2, 3] * 120, "float64"),
        *(pytest.param(x, y, marks=pytest.mark.slow) for x in (1, 3, 4) for y in ("float32", "complex128")),
    ],
)
def test_products_of_small_blocks_match_scipy(device, comm, sizes, dtype, monkeypatch):
    monkeypatch.setattr(rowwise, "MIN_PART_BLOCKS", 100)
    monkeypatch.setattr(rowwise, "get_thread_count", lambda: 3)
    x, y = (make_scattered_array(1200, seed) * (1 + 2j if "complex" in dtype else 1) for seed in (0, 1))
    x, y, tolerance = x.astype(dtype), (y + y.T).astype(dtype), 20 * np.finfo(dtype).eps
    a = bs.BlockMatrix.from_scipy(x, sizes, device=device, comm=comm)
    b = bs.BlockMatrix.from_scipy(y, sizes, True, device=device, comm=comm)
    statistics = bs.Statistics()
    product = bs.multiply(a, b, alpha=-2.0, statistics=statistics)
    assert_close(product, -2 * x @ y, tolerance)
    assert_close(product[100:, 50:] @ np.ones(1150), -2 * (x @ y)[100:, 50:].sum(axis=1), tolerance)
    assert_close(bs.multiply(b, b, c=b, symmetric=True), y @ y + y, tolerance)
    if comm is None and not device.is_gpu:
        assert statistics.methods == {"direct": 1} and statistics.flops >= 2 * (x @ y).nnz
        assert (bs.multiply(a, b, 0.3, alpha=-2.0) - product.filter(0.3)).norm() == 0


def test_products_sort_distant_columns_and_keep_nan(device):
    size, rng = 600_000, np.random.default_rng(0)
    rows, cols = rng.integers(50, size=400), rng.integers(size, size=400)
    x = scipy.sparse.random_array((20, 50), density=0.3, format="csr", rng=0)
    values = rng.normal(size=400)
    values[0] = 1.0 if device.is_gpu else np.nan  # the GPU's dense method would spread it
    y = scipy.sparse.csr_array((values, (rows, cols)), shape=(50, size))
    actual = (bs.BlockMatrix.from_scipy(x, 1, device=device) @ y).to_scipy()
    expected = (x @ y).sorted_indices()
    np.testing.assert_array_equal(actual.indices, expected.indices)
    np.testing.assert_allclose(actual.data, expected.data, rtol=1e-14)


@pytest.mark.parametrize("size", [1, *(pytest.param(x, marks=pytest.mark.slow) for x in (2, 7))])
@pytest.mark.parametrize("symmetric", [False, True, "antisymmetric"])
def test_vector_products_in_several_parts_match_numpy(factory, make_array, symmetric, size, monkeypatch):
    monkeypatch.setattr(packed_matvec, "MIN_PART_ENTRIES", 500)
    monkeypatch.setattr(packed_matvec, "MIN_ENTRIES_PER_SUM", 1)
    rng = np.random.default_rng(0)
    x = make_array(rng, [1] * 210, symmetric=symmetric)
    a = factory(x, symmetric, size)
    for panel in rng.normal(size=210), rng.normal(size=(210, 11)), np.ones((210, 0)):
        assert_close(a @ panel, x @ panel, 1e-14)
        assert_close(panel.T @ a, panel.T @ x, 1e-14)
