import numpy as np
import pytest
import scipy.linalg

import blocksparse as bs

EPS = 1e-12
VALUES = np.linspace(-2, 3, 40)


def apply_to_eigenvalues(function, array):
    values, eigenvectors = np.linalg.eigh(array)
    return (eigenvectors * function(values)) @ eigenvectors.conj().T


def test_chebyshev_series_matches_scipy(factory, dtype, tolerance):
    a, x = factory.make_hermitian(VALUES, dtype)
    result = bs.chebyshev(a, np.tanh, EPS)
    assert factory.get_error(result, scipy.linalg.tanhm(x)) < tolerance
    assert result.hermitian and result.dtype == dtype


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 0 * x + 2,
        lambda x: 0 * x,
        lambda x: x,
        lambda x: x**2,
        lambda x: 1e-30 * np.sin(x),
        lambda x: np.exp(5j * x),
        lambda x: np.exp(-((30 * (x - VALUES[9])) ** 2)),
    ],
)
def test_series_of_any_length_match_reference(factory, function):
    a, x = factory.make_hermitian(VALUES)
    assert factory.get_error(bs.chebyshev(a, function, EPS), apply_to_eigenvalues(function, x)) < 1e-10


@pytest.mark.parametrize("value", [0.0, 2.0])
def test_series_accept_a_single_eigenvalue(factory, value):
    assert (
        factory.get_error(bs.chebyshev(factory(value * np.eye(40)), np.cos, EPS), np.cos(value) * np.eye(40))
        < 1e-12
    )


def test_invalid_series_raise(factory):
    a, _ = factory.make_hermitian(VALUES)
    with pytest.raises(bs.ConvergenceError, match="not smooth"):
        bs.chebyshev(a, np.abs)
    with pytest.raises(ValueError, match="not finite"):
        bs.chebyshev(a, np.log)
    with pytest.raises(ValueError, match="beyond the bounds"):
        bs.chebyshev(a, np.cos, bounds=(-1.9, 3))
    assert bs.chebyshev(a, np.cos, bounds=(-2, 3)).trace() == pytest.approx(np.cos(VALUES).sum())


@pytest.mark.parametrize("count", [1, 2, 75])
def test_moments_match_numpy(factory, dtype, tolerance, count):
    moments = bs.chebyshev_moments(factory.make_hermitian(VALUES, dtype)[0], count, EPS, bounds=(-3, 4))
    expected = np.polynomial.chebyshev.chebvander((VALUES - 0.5) / 3.5, count - 1).sum(0)
    assert moments.values == pytest.approx(expected, abs=10 * tolerance)


def test_density_of_states_integrates_to_the_state_count(factory):
    (h, dense_h), (s, dense_s) = factory.make_chain(20)
    values = scipy.linalg.eigvalsh(dense_h, dense_s)
    moments = bs.chebyshev_moments(h, 200, overlap=s)
    assert moments.trace(np.exp) == pytest.approx(np.exp(values).sum(), rel=1e-8)
    energies, step = np.linspace(-3, 4, 14001, retstep=True)
    states = moments.density_of_states(energies) * step
    assert states.min() > -1e-9
    assert (states[energies < 0].sum(), states.sum()) == pytest.approx((40, 80), abs=0.01)
    sampled = bs.chebyshev_moments(h, 31, overlap=s, vectors=60)
    assert 0 < abs(sampled.values - moments.values[:31]).max() < 4 * np.sqrt(2 * 80 / 60)


def test_random_vectors_are_exact_for_a_diagonal_matrix(factory):
    exact, sampled = (bs.chebyshev_moments(factory(np.diag(VALUES)), 20, vectors=n) for n in (None, 3))
    assert sampled.values == pytest.approx(exact.values, abs=1e-9)


@pytest.mark.parametrize("values", [VALUES, np.geomspace(1e-8, 1, 40), np.repeat([1.0, 2.0], 20)])
def test_spectral_bounds_enclose_the_spectrum(factory, dtype, values):
    low, high = bs.spectral_bounds(factory.make_hermitian(values, dtype)[0], 1e-3)
    margin = 1.01e-3 * np.ptp(values)
    assert values[0] - margin < low <= values[0] and values[-1] <= high < values[-1] + margin
