import numpy as np
import pytest
import scipy.linalg

import blocksparse as bs

SITE_COUNT, EPS = 24, 1e-9
SIZES = [4] * SITE_COUNT


def make_ring(seed, amplitude, is_bonded=False):
    """H and S with one occupied state per site. If `is_bonded`, each is shared by two sites."""
    rng, shift = np.random.default_rng(seed), np.roll(np.eye(SITE_COUNT), 1, axis=1)
    energies = [0.1, 0.1, 0.9, 2.0] if is_bonded else [-0.5, 0.3, 0.9, 2.0]
    coupling = np.zeros((4, 4))
    coupling[0, 1] = -0.5 * is_bonded
    mask = np.kron(shift, np.ones((4, 4)))
    reference = np.random.default_rng(0).normal(size=(2, *mask.shape))
    h, s = mask * (0.02 * reference + amplitude * rng.normal(size=reference.shape))
    h += np.kron(shift, coupling)
    return h + h.T + np.diag(np.tile(energies, SITE_COUNT)), s + s.T + np.eye(len(s))


def make_orbitals(factory, h, s):
    hamiltonian, overlap = (factory(x, True, SIZES) for x in (h, s))
    solver = bs.DensitySolver(overlap, 1e-4)
    projector = solver.compute_projector(hamiltonian, SITE_COUNT, False).matrix
    return bs.LocalOrbitals.from_projector(projector, solver.basis, overlap, 1e-4)


def check_orbitals(factory, orbitals, h, s):
    hamiltonian, pattern = factory(h, True, SIZES), factory(np.ones_like(h), True, SIZES)
    orbitals.update_coefficients(hamiltonian, EPS, 1e-8)
    values, vectors = scipy.linalg.eigh(h, s)
    occupied = vectors[:, :SITE_COUNT]
    density, weighted = (orbitals.compute_density(EPS, pattern, x).toarray() for x in (None, hamiltonian))
    np.testing.assert_allclose(density, occupied @ occupied.T, rtol=0, atol=2e-8)
    np.testing.assert_allclose(weighted, occupied * values[:SITE_COUNT] @ occupied.T, rtol=0, atol=2e-8)
    assert (density * h).sum() == pytest.approx(values[:SITE_COUNT].sum(), abs=1e-9)
    return values[SITE_COUNT - 1 : SITE_COUNT + 1]


@pytest.mark.parametrize("is_bonded", [False, True])
def test_updates_follow_the_hamiltonian_and_the_overlap(factory, is_bonded):
    h, s = make_ring(0, 0.0, is_bonded)
    orbitals = make_orbitals(factory, h, s)
    assert orbitals.coefficients.shape == (4 * SITE_COUNT, SITE_COUNT * (1 + is_bonded))
    check_orbitals(factory, orbitals, make_ring(1, 0.01, is_bonded)[0], s)
    h, s = make_ring(2, 0.005, is_bonded)
    overlap = factory(s, True, SIZES)
    orbitals = bs.LocalOrbitals(orbitals.coefficients, overlap, SITE_COUNT, EPS, orbitals.preconditioner)
    homo, lumo = check_orbitals(factory, orbitals, h, s)
    low, high = orbitals.estimate_gap(0.15, 1e-3)
    assert homo - 1e-4 <= low < high <= lumo + 1e-4 and high - low > 0.7 * (lumo - homo)
    assert orbitals.estimate_gap(0.01, 1e-3, is_bound=False) == pytest.approx(
        (homo, lumo), abs=0.01 * (lumo - homo)
    )


@pytest.mark.parametrize("site", [0, 7, 19])
def test_a_level_crossing_without_coupling_is_detected(factory, site):
    """The residual is zero, so only the gap can show that the orbitals are no longer the lowest."""
    h, s = make_ring(0, 0.0)
    index = 4 * site + 3
    for matrix, value in (h, 2.0), (s, 1.0):
        matrix[index] = matrix[:, index] = value * np.eye(len(h))[index]
    orbitals = make_orbitals(factory, h, s)
    h[index, index] = check_orbitals(factory, orbitals, h, s)[0] - 0.005
    orbitals.update_coefficients(factory(h, True, SIZES), EPS, 1e-6)
    with pytest.raises(bs.ConvergenceError, match="the gap above the orbitals"):
        orbitals.estimate_gap(0.15, 1e-3)


def test_a_delocalised_state_is_not_lost(factory):
    """No diagonal block has enough of it to give a trial orbital."""
    h, s = make_ring(0, 0.0)
    vector = np.tile([0, 0, 0, SITE_COUNT**-0.5], SITE_COUNT)
    h -= 3 * np.outer(vector, vector)
    h[0, 0] = 1.0
    with pytest.raises(bs.ConvergenceError, match="do not span 24 states"):
        make_orbitals(factory, h, s)


def test_extrapolation_removes_the_error_of_first_order_and_keeps_the_gauge(factory):
    history, (h, s) = [], make_ring(1, 0.0)
    orbitals = make_orbitals(factory, h, s)
    for step in range(3):
        h, s = make_ring(1, 1e-4 * step)
        overlap = factory(s, True, SIZES)
        orbitals = bs.LocalOrbitals(orbitals.coefficients, overlap, SITE_COUNT, EPS)
        check_orbitals(factory, orbitals, h, s)
        history.append(orbitals.coefficients)
    predicted = bs.extrapolate_orbitals([(2.0, history[1]), (-1.0, history[0])], overlap, EPS)
    predicted = bs.LocalOrbitals(predicted, overlap, SITE_COUNT, EPS).coefficients
    assert (predicted - history[2]).norm() < 0.01 * (history[1] - history[2]).norm()
