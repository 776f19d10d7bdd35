import numpy as np
import pytest
import scipy.sparse.linalg

import blocksparse as bs


def assert_close(actual, expected, make_pair):
    actual = actual.toarray() if isinstance(actual, bs.BlockMatrix) else bs.backend.Device.to_host(actual)
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=make_pair.tolerance * max(np.abs(expected).max(), 1)
    )


def test_sums_and_scalings_match_numpy(make_pair):
    (a, x), (b, y) = make_pair(0), make_pair(1)
    assert_close(a + b, x + y, make_pair)
    assert_close(a - a / 4, 0.75 * x, make_pair)
    assert_close(np.float64(2.0) * -a, -2 * x, make_pair)
    assert_close(bs.add(a, b, 0.5j, -3), 0.5j * x - 3 * y, make_pair)
    assert_close(a * 1j, x * 1j, make_pair)
    assert_close(a + b.to_general(), x + y, make_pair)
    assert_close(a.hadamard(b), x * y, make_pair)
    assert (a + 2.0 * b).symmetry is a.symmetry
    assert (np.float64(2.0) * a).dtype == a.dtype


def test_transposes_and_symmetric_parts_match_numpy(make_pair):
    a, x = make_pair(2)
    assert_close(a.T, x.T, make_pair)
    assert_close(a.H, x.conj().T, make_pair)
    assert_close(a.real, x.real, make_pair)
    assert_close(a.symmetrised(), (x + x.conj().T) / 2, make_pair)
    assert_close(a.symmetrised(True), (x + x.T) / 2, make_pair)
    assert_close(a.symmetrised("antisymmetric"), (x - x.T) / 2, make_pair)


def test_reductions_match_numpy(make_pair):
    (a, x), (b, y) = make_pair(3), make_pair(4)
    assert_close(a.trace(), x.trace(), make_pair)
    assert_close(a.dot(b) / 30, np.vdot(x, y) / 30, make_pair)
    assert_close(a.dot(a), np.vdot(x, x), make_pair)
    assert_close(a.norm(), np.linalg.norm(x), make_pair)
    assert_close(a.norm("max"), abs(x).max(), make_pair)
    assert_close(a.norm("gershgorin"), np.linalg.norm(x, np.inf), make_pair)


@pytest.mark.parametrize("symmetric", [False, True])
def test_reductions_and_vector_products_of_large_blocks_match_numpy(device, comm, make_array, symmetric):
    rng, sizes = np.random.default_rng(0), [70, 33, 1, 32, 129]
    x = make_array(rng, sizes, fill=0.7, symmetric=symmetric)
    x[-1, -1], vectors = -50.0, rng.normal(size=(len(x), 3))
    a = bs.BlockMatrix.from_dense(x, sizes, symmetric, device=device, comm=comm)
    np.testing.assert_allclose(a @ vectors, x @ vectors, atol=1e-12, rtol=0)
    assert a.norm("gershgorin") == pytest.approx(np.linalg.norm(x, np.inf), rel=1e-14)
    assert a.norm("max") == 50


@pytest.mark.parametrize("non_finite", [np.nan, -np.nan, -np.inf])
def test_the_max_norm_propagates_non_finite_entries(device, comm, dtype, non_finite):
    x = np.ones((4, 4), dtype)
    x[1, 2] = non_finite
    a = bs.BlockMatrix.from_dense(x, [2, 2], device=device, comm=comm)
    assert not np.isfinite(a.norm("max"))


def test_diagonal_operations_match_numpy(make_pair):
    (a, x), (b, y) = make_pair(5), make_pair(6, fill=1.0)
    assert_close(a.diagonal(), x.diagonal(), make_pair)
    assert_close(a.shift(2.5), x + 2.5 * np.eye(len(x)), make_pair)
    assert_close(a.shift(1j), x + 1j * np.eye(len(x)), make_pair)
    assert a.shift(1.0).hermitian == a.hermitian
    is_diagonal_block = np.equal.outer(*[np.repeat(np.arange(8), a.row_sizes)] * 2)
    assert_close(a.block_diagonal(), x * is_diagonal_block, make_pair)
    a.set_diagonal(y.diagonal())
    np.fill_diagonal(x, y.diagonal())
    assert_close(a, x, make_pair)
    a.set_block_diagonal(b)
    assert_close(a, np.where(is_diagonal_block, y, x), make_pair)


def test_a_diagonal_that_breaks_the_symmetry_is_rejected(device):
    a = bs.BlockMatrix.from_dense(np.zeros((2, 2)), [2], "antisymmetric", device=device)
    with pytest.raises(ValueError, match="would not be antisymmetric"):
        a.set_diagonal(1.0)


@pytest.mark.parametrize("shape", [(), (3,), (30,)])
def test_products_with_dense_operands_match_numpy(make_pair, shape):
    a, x = make_pair(7, sizes=(3, 40, 5, 1))
    rng = np.random.default_rng(0)
    for panel in (rng.normal(size=(49, *shape)), rng.normal(size=(49, *shape)) * (1 + 2j)):
        assert_close(a @ panel, x @ panel, make_pair)
        assert_close(panel.T @ a, panel.T @ x, make_pair)


def test_diagonal_scaling_and_linear_operator_match_numpy(make_pair):
    a, x = make_pair(8)
    factors = np.linspace(-1, 2, len(x))
    assert_close(a.scale_rows(factors), factors[:, None] * x, make_pair)
    assert_close(a.scale_columns(factors * 1j), x * factors * 1j, make_pair)
    operator = a.as_linear_operator()
    assert isinstance(operator, scipy.sparse.linalg.LinearOperator)
    assert_close(operator.H @ factors, x.conj().T @ factors, make_pair)


def test_operations_on_a_rectangular_matrix_match_numpy(make_array, device, comm):
    x = make_array(np.random.default_rng(9), [2, 5, 1], [4, 3])
    a = bs.BlockMatrix.from_dense(x, ([2, 5, 1], [4, 3]), device=device, comm=comm)
    np.testing.assert_array_equal((a.T + a.T).toarray(), 2 * x.T)
    np.testing.assert_allclose(a @ np.ones(7), x.sum(1), atol=1e-14)
    with pytest.raises(ValueError, match="square"):
        a.trace()


def test_sums_of_nested_patterns_match_numpy(make_pair):
    (full, x), (sparse, y) = make_pair(10, fill=1.0), make_pair(11, fill=0.2)
    assert_close(bs.add(full, sparse, 2, -3), 2 * x - 3 * y, make_pair)
    assert_close(bs.add(sparse, full, 2, -3), 2 * y - 3 * x, make_pair)
    assert_close(full.shift(-2), x - 2 * np.eye(len(x)), make_pair)
    assert_close(full, x, make_pair)
    assert full.shift(np.float64(2)).dtype == full.dtype
