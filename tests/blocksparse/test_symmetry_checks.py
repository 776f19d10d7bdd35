"""A false `symmetric` argument raises, in products and in constructors, and rounding error does not."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import blocksparse as bs
from blocksparse.multiply import symmetry_check


@pytest.mark.parametrize("eps", [0.0, 1e-4])
@pytest.mark.parametrize("symmetric", [True, "hermitian", "antisymmetric"])
@pytest.mark.parametrize("transpose", [False, True, "adjoint"])
def test_a_product_is_rejected_unless_it_has_the_declared_symmetry(factory, eps, symmetric, transpose):
    z, array = factory.make_hermitian(np.linspace(-1, 2, 40), "complex128")
    expected = (array.T if transpose is True else array) @ array
    transposed = {True: expected.T, "hermitian": expected.conj().T, "antisymmetric": -expected.T}[symmetric]
    if np.allclose(expected, transposed):
        actual = bs.multiply(z, z, eps, transpose_a=transpose, symmetric=symmetric)
        assert factory.get_error(actual, expected) < 2 * eps + 1e-13
    else:
        with pytest.raises(ValueError, match="is false"):
            bs.multiply(z, z, eps, transpose_a=transpose, symmetric=symmetric)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_a_false_symmetry_is_detected_at_any_scale(factory, scale):
    a, b = (factory.make_hermitian(np.linspace(1, 2, 40), seed=seed)[0] for seed in (0, 1))
    for keywords in {"b": b}, {"b": a, "c": a @ b}, {"b": a, "alpha": 1j * scale}:
        with pytest.raises(ValueError, match="is false"):
            bs.multiply(
                a, symmetric="hermitian", **{"alpha": scale} | keywords, beta=scale * ("c" in keywords)
            )


def test_a_large_entry_does_not_mask_an_asymmetric_row(factory):
    a = factory(scipy.linalg.block_diag(1e12, np.eye(37), [[1, 0.5], [0, 1]]))
    with pytest.raises(ValueError, match="is false"):
        bs.multiply(a, a, 1e-9, symmetric=True)


def test_a_sum_may_be_symmetric_where_its_terms_are_not(factory):
    (a, x), (b, y) = (factory.make_hermitian(np.linspace(1, 2, 40), seed=seed) for seed in (0, 1))
    assert factory.get_error(bs.multiply(a, b, c=b @ a, symmetric=True), x @ y + y @ x) < 1e-13
    assert (
        factory.get_error(bs.multiply(a, b, c=b @ a, beta=-1, symmetric="antisymmetric"), x @ y - y @ x)
        < 1e-13
    )


@pytest.mark.parametrize(("filter_eps", "eps"), [(1e-3, 1e-3), (1e-6, 1e-6), (1e-6, 0.0), (1e-6, 1e-9)])
def test_filtered_operands_that_nearly_commute_are_accepted(factory, filter_eps, eps):
    (h, dense_h), (s, dense_s) = factory.make_chain(30)
    z, dense_z = bs.inverse_sqrt(s, filter_eps), np.linalg.inv(scipy.linalg.sqrtm(dense_s))
    assert factory.get_error(bs.multiply(z, s, eps, symmetric=True), dense_z @ dense_s) < 30 * filter_eps
    actual = bs.multiply(bs.multiply(z, h, filter_eps), z, eps, symmetric=True)
    assert factory.get_error(actual, dense_z @ dense_h @ dense_z) < 30 * filter_eps


def test_a_product_that_cancels_is_accepted(factory, dtype):
    projector, _ = factory.make_hermitian(np.resize([0.0, 1.0], 40), dtype)
    complement, _ = factory.make_hermitian(np.resize([3.0, 0.0], 40), dtype)
    assert bs.multiply(projector, complement, symmetric="hermitian").norm("max") < 100 * np.finfo(dtype).eps


def test_only_the_public_product_runs_the_check(factory, monkeypatch):
    calls, multiply_array = [], symmetry_check.multiply_array
    monkeypatch.setattr(symmetry_check, "multiply_array", lambda *x: calls.append(x[1]) or multiply_array(*x))
    a, _ = factory.make_hermitian(np.linspace(1, 2, 40))
    bs.inverse_sqrt(a)
    bs.multiply(a, a)
    assert not calls
    bs.multiply(a, a, symmetric=True)
    assert [vectors.shape for vectors in calls] == [(40, 1)] * 4


@pytest.mark.parametrize("sizes", [[4], [2, 2], [1] * 4])
@pytest.mark.parametrize("diagonal", [[1e12, 1, 1, 1], [1, 1e12, 1, 1], [1e12] * 4, [1e30, 1, 1, 1]], ids=str)
def test_a_large_entry_does_not_mask_an_asymmetric_entry(device, comm, sizes, diagonal):
    array = np.diag(diagonal) + 1.0
    array[1, 3] += 0.5
    with pytest.raises(ValueError, match=r"declared symmetric .* disagree by 0\.5"):
        bs.BlockMatrix.from_dense(array, sizes, True, device=device, comm=comm)
    with pytest.raises(ValueError, match="declared symmetric"):
        bs.BlockMatrix.from_scipy(scipy.sparse.csr_array(array), sizes, True, device=device, comm=comm)
    blocks = [array] if comm is None or comm.rank == 0 else []
    with pytest.raises(ValueError, match="declared symmetric"):
        bs.BlockMatrix.from_blocks(*[[0] * len(blocks)] * 2, blocks, [4], True, device=device, comm=comm)


def test_rounding_errors_are_not_reported_as_asymmetry(factory):
    rotation, factors = factory.make_unitary(40), np.logspace(-8, 8, 40)
    product = (rotation * np.geomspace(1e-4, 1, 40)) @ rotation.T
    zero_rows = rotation.T @ (rotation[:, :3] @ rotation[:, :3].T) @ rotation
    perturbed = np.eye(40) + 1e-12 * rotation
    for array in perturbed, product, np.linalg.inv(product), factors[:, None] * product * factors, zero_rows:
        assert factory.get_error(factory(array, True), array) < 1e-11


def test_numpy_converts_a_matrix_to_its_entries(make_pair):
    matrix, expected = make_pair(0)
    np.testing.assert_array_equal(np.asarray(matrix), expected, strict=True)
    assert np.array(matrix, np.complex128).dtype == np.complex128
    with pytest.raises(ValueError, match="copy=False"):
        np.asarray(matrix, copy=False)
