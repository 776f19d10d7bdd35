"""The error bounds of the matrix functions, on badly scaled and non-normal input."""

import math
from fractions import Fraction

import numpy as np
import pytest
import scipy.linalg
import scipy.special

import blocksparse as bs

BOUND = 100 * 1e-9
SCALAR_FUNCTIONS = {
    bs.exp: np.exp,
    bs.log: np.log,
    bs.sqrt: np.sqrt,
    bs.inverse_sqrt: lambda x: x**-0.5,
    bs.inverse: np.reciprocal,
    bs.sign: np.sign,
}
DENSE_FUNCTIONS = {
    bs.exp: scipy.linalg.expm,
    bs.log: scipy.linalg.logm,
    bs.sqrt: scipy.linalg.sqrtm,
    bs.inverse_sqrt: lambda x: np.linalg.inv(scipy.linalg.sqrtm(x)),
}


@pytest.fixture
def make_matrix(factory):
    return lambda array, block_size=1: factory(
        np.array(array), sizes=[block_size] * (len(array) // block_size)
    )


def make_chain(diagonal, coupling):
    return np.diag(diagonal) + coupling * (np.eye(len(diagonal), k=1) + np.eye(len(diagonal), k=-1))


def apply_to_eigenvalues(function, array):
    values, vectors = scipy.linalg.eigh(array)
    return (vectors * function(values)) @ vectors.T


@pytest.mark.parametrize("function", SCALAR_FUNCTIONS)
@pytest.mark.parametrize("coupling", [100, 1e6])
def test_functions_of_a_triangular_matrix_meet_the_bound(factory, make_matrix, function, coupling):
    values = np.array([1.0, -1.0 if function in (bs.exp, bs.sign) else 2.0])
    function_values = SCALAR_FUNCTIONS[function](values)
    expected = np.diag(function_values) + coupling * np.diff(function_values) / np.diff(values) * np.eye(
        2, k=1
    )
    assert (
        factory.get_error(function(make_matrix(np.diag(values) + coupling * np.eye(2, k=1))), expected)
        < BOUND
    )


@pytest.mark.parametrize(("scale", "angle"), [(1e4, 1.0), (1e12, 1.0), (1e6, 7.0)])
def test_exp_of_a_scaled_rotation_meets_the_bound(make_matrix, scale, angle):
    cosine, sine = math.cos(angle), math.sin(angle)
    actual = bs.exp(make_matrix([[0, angle / scale], [-angle * scale, 0]])).toarray()
    np.testing.assert_allclose(actual, [[cosine, sine / scale], [-sine * scale, cosine]], rtol=BOUND)


def test_exp_keeps_the_small_rows_of_a_graph(make_matrix):
    adjacency = make_chain(np.zeros(140), 1.0)
    adjacency[:40, :40] = 1 - np.eye(40)
    # The Taylor series of a non-negative matrix has no cancellation, so each entry is accurate.
    expected = term = np.eye(140)
    for order in range(1, 200):
        term = term @ adjacency / order
        expected = expected + term
    actual = bs.exp(make_matrix(adjacency, 4)).toarray()
    assert actual[-1, -1] == pytest.approx(1.59064, abs=1e-5)
    assert (abs(actual - expected) < BOUND * expected.sum(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("diagonal", [[700.0, -700.0], [1.0, -1e12], [-600.0, -601.0]])
def test_exp_of_a_stiff_matrix_meets_the_bound(make_matrix, diagonal):
    actual = bs.exp(make_matrix(np.diag(diagonal) + np.eye(2, k=1))).toarray()
    function_values = np.exp(diagonal)
    expected = np.diag(function_values) + np.diff(function_values) / np.diff(diagonal) * np.eye(2, k=1)
    np.testing.assert_allclose(actual, expected, rtol=BOUND)


def test_a_huge_entry_does_not_make_a_matrix_hermitian(factory, make_matrix):
    array = scipy.linalg.block_diag(-1e16, [[0, 1], [-1, 0]])
    expected = scipy.linalg.block_diag(0, scipy.linalg.expm(array[1:, 1:]))
    assert factory.get_error(bs.exp(make_matrix(array)), expected) < BOUND
    with pytest.raises(ValueError, match="symmetric or Hermitian"):
        bs.chebyshev(make_matrix(array), np.cos)


@pytest.mark.parametrize("function", [bs.exp, bs.sqrt, bs.inverse_sqrt])
def test_functions_of_a_graded_matrix_meet_the_bound(factory, make_matrix, function):
    array, factors = 2 * np.eye(6) + 0.3 * np.random.default_rng(0).normal(size=(6, 6)), 64.0 ** np.arange(6)
    grading = factors[:, None] / factors
    assert (
        factory.get_error(function(make_matrix(grading * array)), grading * DENSE_FUNCTIONS[function](array))
        < BOUND
    )


def test_sqrt_of_a_jordan_block_meets_the_bound(factory, make_matrix):
    coefficients = [math.prod((Fraction(1, 2) - j) / (j + 1) for j in range(k)) * 10**k for k in range(12)]
    expected = sum(float(x) * np.eye(12, k=k) for k, x in enumerate(coefficients))
    assert factory.get_error(bs.sqrt(make_matrix(np.eye(12) + 10 * np.eye(12, k=1))), expected) < BOUND


def test_a_significant_entry_under_eps_is_not_filtered(factory, make_matrix):
    array = np.eye(12) + 3 * np.eye(12, k=1) + 1e-10 * np.eye(12, k=-11)
    assert (
        factory.get_error(bs.inverse_sqrt(make_matrix(array)), DENSE_FUNCTIONS[bs.inverse_sqrt](array))
        < BOUND
    )


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_log_near_the_identity_meets_the_bound(factory, make_matrix, is_symmetric):
    offset = 2.0**-40 * np.random.default_rng(0).integers(-9, 9, (4, 4))
    offset = offset + is_symmetric * offset.T
    assert factory.get_error(bs.log(make_matrix(np.eye(4) + offset)), offset - offset @ offset / 2) < BOUND


def test_cancellation_beyond_the_precision_raises(make_matrix):
    rotation = scipy.linalg.hadamard(4) / 2
    array = rotation @ (np.diag([1.0, 2, 3, 4]) + 3000 * np.eye(4, k=1)) @ rotation
    with pytest.raises(bs.ConvergenceError, match="ill-conditioned"):
        bs.exp(make_matrix(array))


@pytest.mark.parametrize("function", [bs.sqrt, bs.sign, bs.polar_factor])
def test_functions_of_a_badly_scaled_hermitian_matrix_meet_the_bound(factory, make_matrix, function):
    is_definite = function is bs.sqrt
    factors = np.random.default_rng(0).permutation(np.logspace(-5 if is_definite else -3, 0, 24))
    array = np.outer(factors, factors) * make_chain(np.resize([1.0, 1 if is_definite else -1], 24), 0.3)
    expected = apply_to_eigenvalues(np.sqrt if is_definite else np.sign, array)
    assert factory.get_error(function(make_matrix(array, 2)), expected) < BOUND


def test_submatrices_grow_despite_a_large_entry(factory, make_matrix):
    chain = make_chain(np.zeros(15), 1.0)
    actual = bs.submatrix(make_matrix(scipy.linalg.block_diag(1e12, chain)), np.cos)
    assert (
        factory.get_error(actual, scipy.linalg.block_diag(math.cos(1e12), scipy.linalg.cosm(chain))) < BOUND
    )


def test_chebyshev_of_a_wide_spectrum_meets_the_bound(factory, make_matrix):
    array = make_chain(np.r_[-3e4, np.zeros(11)], 1.0)
    assert factory.get_error(bs.chebyshev(make_matrix(array, 2), np.exp), scipy.linalg.expm(array)) < BOUND


@pytest.mark.parametrize("temperature", [0.0, 0.1])
def test_density_with_an_outlying_eigenvalue_meets_the_bound(factory, make_matrix, temperature):
    hamiltonian = make_chain(np.r_[1e6, np.resize([-1.0, 1.0], 31)], 0.3)
    occupation = (lambda x: scipy.special.expit(-x / temperature)) if temperature else (lambda x: x < 0)
    method = "fermi" if temperature else "sign"
    result = bs.density_matrix(
        make_matrix(hamiltonian, 2), None, method=method, mu=0.0, temperature=temperature
    )
    assert factory.get_error(result.density, apply_to_eigenvalues(occupation, hamiltonian)) < BOUND


def test_mcweeny_in_a_badly_scaled_basis_meets_the_bound(factory, make_matrix):
    overlap = make_chain(np.ones(48), 0.2)
    values, vectors = scipy.linalg.eigh(make_chain(np.resize([-1.0, 1.0], 48), 0.3), overlap)
    factors = 10 ** np.random.default_rng(1).uniform(-6, 6, 48)
    scaling = np.outer(factors, factors)
    initial, expected = ((vectors * x) @ vectors.T / scaling for x in (0.1 + 0.8 * (values < 0), values < 0))
    assert (
        factory.get_error(bs.mcweeny(make_matrix(initial, 2), make_matrix(overlap * scaling, 2)), expected)
        < BOUND
    )
