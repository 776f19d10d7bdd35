"""Interior eigenpairs and projected moments, against dense algebra."""

import numpy as np
import pytest
import scipy.linalg

import blocksparse as bs


def make_matrix(eigenvalues, device, comm=None, dtype=float):
    rng, shape = np.random.default_rng(1), (len(eigenvalues),) * 2
    entries = rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype is complex else 0)
    vectors = np.linalg.qr(entries)[0]
    array = (vectors * eigenvalues) @ vectors.conj().T
    sizes = [20] * (len(array) // 20)
    return array, bs.BlockMatrix.from_dense(array, sizes, "hermitian", device=device, comm=comm)


SPECTRA = {
    "degenerate": np.r_[np.linspace(-2, -0.5, 37), [-0.3] * 3, [0.2] * 2, np.linspace(0.4, 9, 58)],
    # A defect level, next to a cluster of more eigenvalues than there are vectors.
    "cluster": np.r_[np.linspace(-2, -0.31, 9), -0.3 - 1e-8 * np.arange(50), -0.02, np.linspace(0.2, 9, 40)],
    "few_below": np.r_[-30, -2, -1, np.linspace(0.1, 5, 97)],
}


@pytest.mark.parametrize(("name", "dtype"), [*((name, float) for name in SPECTRA), ("degenerate", complex)])
def test_interior_eigenpairs_are_those_next_to_the_shift(device, comm, name, dtype):
    spectrum = np.sort(SPECTRA[name])
    array, matrix = make_matrix(spectrum, device, comm, dtype)
    result = bs.interior_eigenpairs(matrix, 0.0, (3, 3), eps=1e-7)
    vectors, index = device.to_host(result.vectors), spectrum.searchsorted(0.0)
    np.testing.assert_allclose(result.values, spectrum[index - 3 : index + 3], atol=1e-6)
    np.testing.assert_allclose(vectors.conj().T @ vectors, np.eye(6), atol=1e-12)
    assert np.linalg.norm(array @ vectors - vectors * result.values, axis=0).max() < 2e-6


def test_interior_eigenpairs_of_a_sparse_generalised_problem(device, comm):
    rng, size = np.random.default_rng(2), 240
    bonds = np.diag(np.resize([1.0, 0.3], size - 1) + 0.05 * rng.normal(size=size - 1), 1)
    hamiltonian, overlap = -bonds - bonds.T, 4 * np.eye(size) + 0.5 * (bonds + bonds.T)
    h, s = (
        bs.BlockMatrix.from_dense(x, [12] * 20, True, device=device, comm=comm)
        for x in (hamiltonian, overlap)
    )
    result = bs.interior_eigenpairs(h, 0.02, (2, 1), eps=1e-8, overlap=s, tolerance=1e-7)
    values, expected = scipy.linalg.eigh(hamiltonian, overlap, subset_by_index=(118, 120))
    np.testing.assert_allclose(result.values, values, atol=1e-7)
    np.testing.assert_allclose(
        abs(expected.T @ overlap @ device.to_host(result.vectors)), np.eye(3), atol=1e-4
    )


def test_interior_eigenpairs_raise_instead_of_returning_other_ones(device):
    matrix = make_matrix(SPECTRA["degenerate"], device)[1]
    with pytest.raises(bs.ConvergenceError, match="Subspace iteration did not converge"):
        bs.interior_eigenpairs(matrix, 0.0, tolerance=1e-18, max_iterations=20)
    with pytest.raises(ValueError, match="there are 2"):
        bs.interior_eigenpairs(make_matrix(np.arange(20) - 1.5, device)[1], 0.0, (3, 0))
    with pytest.raises(ValueError, match="counts"):
        bs.interior_eigenpairs(matrix, 0.0, (0, 0))


def test_projected_moments_estimate_partial_traces(device, comm):
    array, matrix = make_matrix(np.linspace(-0.9, 0.7, 40) ** 3, device, comm)
    values, vectors = np.linalg.eigh(array)
    labels = (abs(vectors[:, 0]) > 0.15).astype(int)
    for label, moments in enumerate(bs.compute_projected_moments(matrix, 9, (-1, 1), labels, 400)):
        expected = (vectors[labels == label] ** 2).sum(axis=0) @ np.polynomial.chebyshev.chebvander(values, 8)
        assert moments.values[0] == pytest.approx((labels == label).sum())
        np.testing.assert_allclose(moments.values, expected, atol=0.6)  # 3 standard errors
        assert moments.density_of_states(np.linspace(-1, 1, 99)).min() >= 0
