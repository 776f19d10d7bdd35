import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.special

import blocksparse as bs

EPS = 1e-12
METHODS = ["sign", "sp2", "trs4", "mcweeny"]


def make_spectrum(gap, count=12):
    return np.r_[np.linspace(-1, 0.1, count), np.linspace(0.1 + gap, 3, 40 - count)]


def make_matrices(factory, values, dtype="float64", condition=30):
    """Return H and S with the generalised eigenvalues `values`, and the eigenvectors."""
    overlap, s = factory.make_hermitian(np.geomspace(2 / condition, 2, 40), dtype, seed=1)
    factor, states = np.linalg.cholesky(s), factory.make_unitary(40, dtype)
    h = factor @ (states * values) @ (factor @ states).conj().T
    states = np.linalg.solve(factor.conj().T, states)
    return factory(h.astype(dtype), "hermitian"), overlap, states


def sum_projectors(states, weights):
    return (states * weights) @ states.conj().T


def compute_fermi_oracle(values, temperature, count=None, mu=None):
    def compute_occupations(mu):
        return scipy.special.expit((mu - values) / temperature)

    if mu is None:
        mu = scipy.optimize.brentq(
            lambda mu: compute_occupations(mu).sum() - count, -1e4, 1e4, xtol=1e-15, maxiter=500
        )
    f = compute_occupations(mu)
    return f, mu, (scipy.special.entr(f) + scipy.special.entr(1 - f)).sum()


@pytest.mark.parametrize("method", METHODS)
def test_density_matches_the_eigenvectors(factory, method, dtype, tolerance):
    values = make_spectrum(0.3)
    h, s, states = make_matrices(factory, values, dtype)
    result = bs.density_matrix(h, s, 12, method, EPS, energy_weighted=True)
    is_occupied = np.arange(40) < 12
    assert factory.get_error(result.density, sum_projectors(states, is_occupied)) < tolerance
    assert (
        factory.get_error(result.energy_weighted, sum_projectors(states, is_occupied * values))
        < 3 * tolerance
    )
    assert result.energy == pytest.approx(values[:12].sum(), abs=10 * tolerance)
    assert 0.1 - tolerance <= result.gap[0] < result.mu < result.gap[1] <= 0.4 + tolerance
    assert (result.count, result.entropy, result.density.dtype) == (12, 0, dtype)
    assert result.density.hermitian and result.iterations > 0 and result.multiplications > 0


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("values", "count", "tolerance"),
    [
        (make_spectrum(1e-4), 12, 1e-9),
        (make_spectrum(1e-8), 12, 1e-6),
        (np.repeat([-1.0, 0.0, 0.5, 7.0], 10), 20, 1e-10),
        (np.repeat([2.0, 3.0], 20), 20, 1e-10),
        (np.r_[-500, make_spectrum(0.2)[1:]], 12, 1e-9),
        (make_spectrum(0.3, 1), 1, 1e-10),
        (make_spectrum(0.3, 39), 39, 1e-10),
        (make_spectrum(0.3), 0, 1e-10),
        (make_spectrum(0.3), 40, 1e-10),
        (make_spectrum(0.3) * 1e-8, 12, 1e-10),
        (make_spectrum(0.3) * 1e8, 12, 1e-10),
        (make_spectrum(0.3) + 1000, 12, 1e-9),
    ],
    ids=lambda value: "" if np.ndim(value) else str(value),
)
def test_density_is_accurate_for_ill_conditioned_spectra(factory, method, values, count, tolerance):
    h, s, states = make_matrices(factory, values)
    result = bs.density_matrix(h, s, count, method, EPS)
    assert factory.get_error(result.density, sum_projectors(states, np.arange(40) < count)) < tolerance
    is_in_gap = (values > result.gap[0] + 1e-11 * abs(values)) & (
        values < result.gap[1] - 1e-11 * abs(values)
    )
    assert not is_in_gap.any()


@pytest.mark.parametrize(("condition", "tolerance"), [(1e4, 1e-9), (1e8, 1e-6)])
def test_density_is_accurate_for_an_ill_conditioned_overlap(factory, condition, tolerance):
    h, s, states = make_matrices(factory, make_spectrum(0.3), condition=condition)
    result = bs.density_matrix(h, s, 12, eps=EPS)
    assert factory.get_error(result.density, sum_projectors(states, np.arange(40) < 12)) < tolerance


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("hint", [(0.1, 0.4), (-0.5, 1.5), (0.39, 0.6), (-0.9, -0.5), (0.2, 0.2), (50, 60)])
def test_wrong_gap_hints_do_not_change_the_density(factory, method, hint):
    h, s, states = make_matrices(factory, make_spectrum(0.3))
    for keywords in ({"n_occupied": 12}, {"mu": 0.12}):
        result = bs.density_matrix(h, s, method=method, eps=EPS, gap=hint, **keywords)
        assert factory.get_error(result.density, sum_projectors(states, np.arange(40) < 12)) < 1e-10
        assert result.count == 12


@pytest.mark.parametrize(("mu", "count"), [(-5.0, 0), (5.0, 40), (-0.95, 1)])
def test_fixed_mu_occupies_the_eigenvalues_below_it(factory, mu, count):
    h, s, states = make_matrices(factory, make_spectrum(0.3))
    result = bs.density_matrix(h, s, mu=mu, eps=EPS)
    assert factory.get_error(result.density, sum_projectors(states, np.arange(40) < count)) < 1e-10
    assert (result.mu, result.count) == (mu, count)


def test_reused_solver_is_accurate_when_the_gap_shifts(factory):
    solver = bs.DensitySolver(make_matrices(factory, make_spectrum(0.3))[1], EPS)
    for values in (
        make_spectrum(0.3),
        make_spectrum(0.31),
        make_spectrum(0.3) + 0.2,
        make_spectrum(0.01),
        make_spectrum(1.0) - 2,
    ):
        h, _, states = make_matrices(factory, values)
        assert (
            factory.get_error(solver.solve(h, 12).density, sum_projectors(states, np.arange(40) < 12)) < 1e-10
        )


@pytest.mark.parametrize("method", METHODS)
def test_no_gap_is_an_error(factory, method):
    h, s, _ = make_matrices(factory, make_spectrum(0.0))
    for keywords in ({"n_occupied": 12}, {"mu": 0.1}):
        with pytest.raises(bs.ConvergenceError, match="no gap"):
            bs.density_matrix(h, s, method=method, **keywords)


@pytest.mark.parametrize("method", ["sign", "trs4"])
@pytest.mark.parametrize("multiplicity", [2, 3, 5])
def test_allow_fractional_partly_occupies_a_degenerate_eigenvalue(factory, method, multiplicity):
    eigenvalues = make_spectrum(0.3)
    eigenvalues[11 : 11 + multiplicity] = 0.1
    h, s, states = make_matrices(factory, eigenvalues)
    result = bs.DensitySolver(s, 1e-7, method).solve(h, 12, eps=1e-5, allow_fractional=True)
    inverse = np.linalg.inv(states)
    occupations = np.linalg.eigvalsh(inverse @ result.density.to_dense() @ inverse.T)[::-1]
    assert result.gap is None
    assert result.mu == pytest.approx(0.1, abs=1e-3)
    assert occupations.sum() == pytest.approx(12, abs=1e-3)
    assert occupations[:11] == pytest.approx(1, abs=1e-3)
    assert occupations[11 + multiplicity :] == pytest.approx(0, abs=1e-3)
    assert result.energy == pytest.approx(eigenvalues[:12].sum(), abs=1e-3)


def test_fermi_matches_the_eigenvectors(factory, dtype, tolerance):
    values = make_spectrum(0.01)
    h, s, states = make_matrices(factory, values, dtype)
    result = bs.density_matrix(h, s, 12.3, "fermi", EPS, temperature=0.02, energy_weighted=True)
    f, mu, entropy = compute_fermi_oracle(values, 0.02, 12.3)
    assert factory.get_error(result.density, sum_projectors(states, f)) < tolerance
    assert factory.get_error(result.energy_weighted, sum_projectors(states, f * values)) < 3 * tolerance
    actual = result.mu, result.entropy, result.energy, result.count
    assert actual == pytest.approx((mu, entropy, f @ values, 12.3), abs=10 * tolerance)
    assert result.density.dtype == dtype and result.gap is None


@pytest.mark.parametrize(
    ("gap", "temperature", "keywords"),
    [
        (0.0, 1e-3, {"count": 12}),
        (0.0, 1e-5, {"count": 11.5}),
        (0.3, 1e-4, {"count": 12}),
        (0.3, 4e-3, {"count": 12}),
        (0.3, 1e-2, {"count": 12}),
        (0.3, 1e-3, {"count": 12.00001}),
        (0.3, 1e-2, {"count": 0.01}),
        (0.3, 1e-2, {"count": 39.5}),
        (0.3, 50.0, {"count": 3}),
        (0.3, 1e-3, {"mu": 0.105}),
        (0.3, 1e-4, {"mu": 0.25}),
        (0.3, 1e-2, {"mu": -1.05}),
        (0.3, 1e-2, {"mu": 100.0}),
    ],
    ids=str,
)
def test_fermi_operator_matches_the_oracle_at_all_temperatures(factory, gap, temperature, keywords):
    values = make_spectrum(gap)
    h, s, states = make_matrices(factory, values)
    result = bs.density_matrix(
        h, s, keywords.get("count"), "fermi", EPS, mu=keywords.get("mu"), temperature=temperature
    )
    f, _, entropy = compute_fermi_oracle(values, temperature, **keywords)
    assert abs(result.density.toarray() - sum_projectors(states, f)).max() < 1e-9
    assert (result.entropy, result.count) == pytest.approx((entropy, f.sum()), abs=1e-9)
    assert compute_fermi_oracle(values, temperature, mu=result.mu)[0] == pytest.approx(f, abs=1e-9)
    assert result.multiplications < 130


@pytest.mark.parametrize(
    ("method", "temperature", "gap"), [*((name, 0.0, 1.0) for name in METHODS), ("fermi", 0.03, 0.5)]
)
def test_filtering_keeps_the_error_near_eps_and_the_matrix_sparse(factory, method, temperature, gap):
    (h, dense_h), (s, dense_s) = factory.make_chain(80, gap)
    values, states = scipy.linalg.eigh(dense_h, dense_s)
    f = compute_fermi_oracle(values, temperature, 160)[0] if temperature else np.arange(320) < 160
    result = bs.density_matrix(h, s, 160, method, 1e-6, temperature=temperature)
    assert factory.get_error(result.density, sum_projectors(states, f)) < 2e-5
    assert result.energy == pytest.approx(f @ values, abs=1e-4)
    assert result.density.occupancy < 0.5


@pytest.mark.parametrize("is_orthogonal", [False, True])
@pytest.mark.parametrize(("method", "temperature"), [("sign", 0.0), ("fermi", 0.1)])
def test_pattern_selects_blocks(factory, is_orthogonal, method, temperature):
    (h, dense_h), (s, _) = factory.make_chain(10)
    expected, actual = (
        bs.DensitySolver(None if is_orthogonal else s, EPS, method, pattern, temperature).solve(
            h, 20, energy_weighted=True
        )
        for pattern in (None, h)
    )
    for name in ("density", "energy_weighted"):
        assert getattr(actual, name).nblocks == h.nblocks
        assert (
            factory.get_error(getattr(actual, name), getattr(expected, name).toarray() * (dense_h != 0))
            < 1e-11
        )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"n_occupied": 41}, "between 0 and"),
        ({"n_occupied": 1.5}, "not an integer"),
        ({}, "either"),
        ({"n_occupied": 1, "mu": 0.0}, "either"),
        ({"n_occupied": 1, "method": "guess"}, "method must"),
        ({"n_occupied": 1, "method": "fermi"}, "positive temperature"),
        ({"n_occupied": 1, "temperature": 0.1}, "take none"),
        ({"n_occupied": 1, "gap": (1, 0)}, "gap must"),
    ],
)
def test_invalid_arguments_are_rejected(factory, keywords, message):
    with pytest.raises(ValueError, match=message):
        bs.density_matrix(*make_matrices(factory, make_spectrum(0.3))[:2], **keywords)


def test_invalid_matrices_are_rejected(factory):
    h, s, _ = make_matrices(factory, make_spectrum(0.0))
    with pytest.raises(bs.ConvergenceError, match="overlap matrix is not positive definite"):
        bs.density_matrix(s, h, 12)
    with pytest.raises(ValueError, match="Hamiltonian must be symmetric"):
        bs.density_matrix(factory.make_general(make_spectrum(0.3))[0], s, 12)
    with pytest.raises(ValueError, match="NaN"):
        bs.density_matrix(h * np.nan, s, 12)
    with pytest.raises(ValueError, match="block sizes"):
        bs.density_matrix(h.reblock([20, 20]), s, 12)
    with pytest.raises(bs.ConvergenceError, match="temperature 1e-09 is too low"):
        bs.density_matrix(h, s, 12, "fermi", 1e-6, temperature=1e-9)


@pytest.mark.parametrize("count", [0, 12, 40])
def test_the_gap_edges_are_the_eigenvalues_next_to_the_gap(factory, count):
    values = make_spectrum(0.05)
    hamiltonian, overlap, _ = make_matrices(factory, values)
    solver = bs.DensitySolver(overlap, EPS)
    solver.solve(hamiltonian, count)
    assert solver.compute_gap_edges() is None
    solver.solve(hamiltonian, count, keep_hamiltonian=True)
    expected = np.r_[-np.inf, values, np.inf][count : count + 2]
    np.testing.assert_allclose(solver.compute_gap_edges(), expected, rtol=0, atol=1e-6)
