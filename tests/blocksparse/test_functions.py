import itertools

import numpy as np
import pytest
import scipy.linalg

import blocksparse as bs

EPS = 1e-12
POSITIVE = np.geomspace(0.05, 3, 40)
SIGNS = np.resize([1, -1, 1], 40)


def make_reference(function):
    """Extend `function` to Hermitian arrays by `eigh`, which is more accurate than general methods."""

    def apply_to_array(array):
        values, eigenvectors = scipy.linalg.eigh(array)
        return (eigenvectors * function(values)) @ eigenvectors.conj().T

    return apply_to_array


# name: (function, Hermitian reference, general reference, whether it needs positive eigenvalues)
FUNCTIONS = {
    "sign": (bs.sign, make_reference(np.sign), scipy.linalg.signm, False),
    "inverse": (bs.inverse, scipy.linalg.inv, scipy.linalg.inv, False),
    "definite inverse": (bs.inverse, scipy.linalg.inv, scipy.linalg.inv, True),
    "sqrt": (bs.sqrt, make_reference(np.sqrt), scipy.linalg.sqrtm, True),
    "inverse_sqrt": (
        bs.inverse_sqrt,
        make_reference(lambda x: x**-0.5),
        lambda x: np.linalg.inv(scipy.linalg.sqrtm(x)),
        True,
    ),
    "polar_factor": (bs.polar_factor, make_reference(np.sign), lambda x: scipy.linalg.polar(x)[0], False),
    "exp": (bs.exp, make_reference(np.exp), scipy.linalg.expm, False),
    "log": (bs.log, make_reference(np.log), scipy.linalg.logm, True),
}


def make_test_cases(quick_cases, *axes):
    """Return all combinations of the values in `axes`, marked as slow unless they are in `quick_cases`."""
    return [
        pytest.param(*values, marks=() if values in quick_cases else pytest.mark.slow)
        for values in itertools.product(*axes)
    ]


@pytest.fixture(params=FUNCTIONS)
def case(request):
    return FUNCTIONS[request.param]


def test_hermitian_matrix_functions_match_reference(factory, case, dtype, tolerance):
    function, reference, _, is_positive = case
    a, x = factory.make_hermitian(POSITIVE * (1 if is_positive else SIGNS), dtype)
    steps = []
    result = function(a, EPS, callback=steps.append)
    assert factory.get_error(result, reference(x)) < tolerance
    assert result.hermitian and result.dtype == dtype
    assert [step.iteration for step in steps] == list(range(1, len(steps) + 1))
    assert steps[-1].residual < 1e-2 and steps[-1].multiplications >= len(steps)
    assert a.ranks.sum(steps[-1].flops) > 0


@pytest.mark.parametrize(
    ("case", "dtype"),
    make_test_cases(
        [
            *((name, "float64") for name in FUNCTIONS),
            ("sqrt", "complex128"),
            ("exp", "complex128"),
            ("sign", "float32"),
        ],
        FUNCTIONS,
        ["float64", "complex128", "float32", "complex64"],
    ),
    indirect=["case"],
)
def test_functions_of_general_matrices_match_reference(factory, case, dtype, tolerance):
    function, _, reference, is_positive = case
    phases = np.exp(1j * np.linspace(-1.4, 1.4, 40)) if "complex" in dtype else 1
    a, x = factory.make_general(POSITIVE * phases * (1 if is_positive else SIGNS), dtype)
    result = function(a, EPS)
    assert factory.get_error(result, reference(x)) < tolerance
    assert result.dtype == dtype


@pytest.mark.parametrize(
    ("case", "kind", "condition"),
    make_test_cases(
        [
            *((name, "hermitian", 1e8) for name in FUNCTIONS),
            ("inverse", "general", 1e8),
            ("sqrt", "general", 1e4),
        ],
        FUNCTIONS,
        ["hermitian", "general"],
        [1e4, 1e8],
    ),
    indirect=["case"],
)
def test_functions_of_ill_conditioned_matrices_match_reference(factory, case, kind, condition):
    function, hermitian_reference, general_reference, is_positive = case
    a, x = getattr(factory, f"make_{kind}")(
        np.geomspace(1 / condition, 1, 40) * (1 if is_positive else SIGNS)
    )
    reference = hermitian_reference if kind == "hermitian" else general_reference
    if function is bs.sign and kind == "general":  # SciPy's iteration does not converge here
        values, eigenvectors = np.linalg.eig(x)
        expected = (eigenvectors * np.sign(values.real)) @ np.linalg.inv(eigenvectors)
    else:
        expected = reference(x)
    assert factory.get_error(function(a, 1e-15), expected) < max(1e-9, 1e-15 * condition)


@pytest.mark.parametrize("eigenvalues", [[2.0], [0.5, 2.0], [1.0, 1 + 1e-9, 5.0, 5.0]], ids=str)
def test_functions_of_degenerate_spectra_match_reference(factory, case, eigenvalues):
    function, reference, _, is_positive = case
    a, x = factory.make_hermitian(
        np.resize(eigenvalues, 40) * (1 if is_positive or len(eigenvalues) == 1 else SIGNS)
    )
    assert factory.get_error(function(a, EPS), reference(x)) < 1e-10


@pytest.mark.filterwarnings("ignore:.*logm")
@pytest.mark.parametrize("kind", ["hermitian", "general"])
@pytest.mark.parametrize("scale", [pytest.param(1e-30, marks=pytest.mark.slow), 1e30])
def test_results_are_scale_invariant(factory, case, kind, scale):
    function, _, reference, is_positive = case
    a, x = getattr(factory, f"make_{kind}")(POSITIVE * (1 if is_positive else SIGNS))
    if function is bs.exp and scale > 1:
        with pytest.raises(OverflowError, match="too large"):
            function(a * scale)
    else:
        expected = reference(x if function is bs.sign else x * scale)
        assert factory.get_error(function(a * scale, EPS), expected) < 1e-10


@pytest.mark.parametrize("eps", [1e-4, pytest.param(1e-7, marks=pytest.mark.slow)])
def test_filtering_keeps_the_error_near_eps_and_the_matrix_sparse(factory, case, eps):
    function, reference, _, is_positive = case
    a, x = factory.make_chain(70)[1 if is_positive else 0]
    result = function(a, eps)
    assert factory.get_error(result, reference(x)) < 10 * eps
    assert result.occupancy < 0.5


@pytest.mark.parametrize("function", [bs.sign, bs.polar_factor])
@pytest.mark.parametrize("order", [2, 3, 4])
def test_scaled_iterations_of_each_order_need_fewer_products(factory, function, order):
    a, x = factory.make_hermitian(np.geomspace(1e-3, 1, 40) * SIGNS)
    steps = {True: [], False: []}
    for scaled, progress in steps.items():
        result = function(a, EPS, order=order, scaled=scaled, callback=progress.append)
        assert factory.get_error(result, make_reference(np.sign)(x)) < 1e-10
    assert steps[True][-1].multiplications < 0.8 * steps[False][-1].multiplications


def test_sign_converges_where_unscaled_newton_schulz_fails(factory):
    values = np.linspace(0.2, 1, 40) * np.exp(1j * np.linspace(0.1, 6.2, 40))
    unscaled = values
    with np.errstate(all="ignore"):
        for _ in range(60):
            unscaled = unscaled * (3 - unscaled**2) / 2
    assert not np.allclose(unscaled, np.sign(values.real))
    a, _ = factory.make_general(values, "complex128")
    assert (
        factory.get_error(bs.sign(a, EPS), factory.make_general(np.sign(values.real), "complex128")[1]) < 1e-9
    )


def test_functions_of_antisymmetric_and_complex_symmetric_matrices_match_scipy(factory, make_array):
    rng = np.random.default_rng(0)
    for dtype, symmetry in (("float64", "antisymmetric"), ("complex128", True)):
        x = make_array(rng, factory.sizes, None, 1.0, dtype, symmetry)
        a = factory(x, symmetry)
        assert factory.get_error(bs.exp(a, EPS), scipy.linalg.expm(x)) < 1e-10
        assert factory.get_error(bs.polar_factor(a, EPS), scipy.linalg.polar(x)[0]) < 1e-10
        assert factory.get_error(bs.inverse(a, EPS), np.linalg.inv(x)) < 1e-10
        assert bs.inverse(a).symmetry is a.symmetry


def test_polar_factor_of_a_rectangular_matrix_matches_scipy(factory, make_array):
    x = make_array(np.random.default_rng(0), factory.sizes, [4, 9], 1.0)
    a = factory(x, sizes=(factory.sizes, [4, 9]))
    assert factory.get_error(bs.polar_factor(a, EPS), scipy.linalg.polar(x)[0]) < 1e-10
    assert factory.get_error(bs.polar_factor(a.T, EPS), scipy.linalg.polar(x)[0].T) < 1e-10


@pytest.mark.parametrize("values", [-np.geomspace(1, 1e8, 40), np.linspace(-300, 300, 40), np.zeros(40)])
def test_exp_of_wide_spectra_matches_reference(factory, values):
    a, x = factory.make_hermitian(values)
    assert factory.get_error(bs.exp(a, EPS), make_reference(np.exp)(x)) < max(1e-10, 1e-15 * np.ptp(values))


@pytest.mark.parametrize("p", [1, 3, 7])
@pytest.mark.parametrize("condition", [10, 1e8])
def test_inverse_roots_match_scipy(factory, p, condition):
    a, x = factory.make_hermitian(np.geomspace(1, condition, 40), "complex128")
    expected = scipy.linalg.fractional_matrix_power(x, -1 / p)
    assert factory.get_error(bs.inverse_root(a, p, EPS), expected) < max(1e-10, 1e-15 * condition)


@pytest.mark.parametrize("kind", ["hermitian", "general"])
def test_a_good_guess_shortens_the_inverse_iteration(factory, kind):
    make_matrix = getattr(factory, f"make_{kind}")
    (a, x), (perturbation, _) = make_matrix(POSITIVE * SIGNS), make_matrix(POSITIVE, seed=5)
    guesses = {"good": bs.inverse(a + 1e-5 * perturbation), "bad": perturbation, "zero": 0 * a, "none": None}
    steps = {name: [] for name in guesses}
    for name, guess in guesses.items():
        result = bs.inverse(a, EPS, guess=guess, callback=steps[name].append)
        assert factory.get_error(result, np.linalg.inv(x)) < 1e-10
    assert len(steps["good"]) <= 3 < len(steps["none"]) == len(steps["bad"])


def test_solve_matches_scipy(factory, make_array, dtype, tolerance):
    a, x = factory.make_hermitian(POSITIVE, dtype)
    y = make_array(np.random.default_rng(0), factory.sizes, [4, 9], 0.6, dtype)
    expected = scipy.linalg.solve(x, y)
    sparse = bs.solve(a, factory(y, sizes=(factory.sizes, [4, 9])), EPS)
    assert factory.get_error(sparse, expected) < tolerance and sparse.dtype == dtype
    for columns in (0, slice(0, 3), slice(None)):
        actual = bs.solve(a, y[:, columns], EPS)
        np.testing.assert_allclose(actual, expected[:, columns], rtol=0, atol=tolerance * abs(expected).max())
        assert actual.dtype == dtype


def test_solve_ill_conditioned_systems_with_columns_of_any_size(factory):
    a, x = factory.make_hermitian(np.geomspace(1e-8, 1, 40))
    y = np.random.default_rng(0).normal(size=(40, 3)) * [1, 1e-20, 0]
    expected = scipy.linalg.solve(x, y)
    assert (abs(bs.solve(a, y, EPS) - expected) <= 1e-7 * abs(expected).max(axis=0)).all()


@pytest.mark.parametrize("sizes", [1, 7])
def test_solve_checks_a_general_matrix_for_symmetry(factory, sizes):
    x, y = factory.make_hermitian(POSITIVE)[1] * 1e200, np.arange(40.0)
    np.testing.assert_allclose(bs.solve(factory(x, sizes=sizes), y, EPS), np.linalg.solve(x, y), rtol=1e-8)
    with pytest.raises(bs.ConvergenceError, match="not positive definite"):
        bs.solve(factory(-x, sizes=sizes), y)
    x[3, 30] += 1e194
    with pytest.raises(ValueError, match="must be symmetric"):
        bs.solve(factory(x, sizes=sizes), y)
    x[3, 30] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        bs.solve(factory(x, sizes=sizes), y)


def test_solve_keeps_the_solution_sparse(factory):
    (h, dense_h), (s, dense_s) = factory.make_chain(70)
    result = bs.solve(s, h, 1e-6)
    assert factory.get_error(result, np.linalg.solve(dense_s, dense_h)) < 1e-5
    assert result.occupancy < 0.4


@pytest.mark.parametrize("with_overlap", [False, True])
def test_mcweeny_rounds_the_occupations(factory, dtype, tolerance, with_overlap):
    overlap, s = factory.make_hermitian(POSITIVE if with_overlap else np.ones(40), dtype, seed=3)
    eigenvectors = np.linalg.solve(np.linalg.cholesky(s).conj().T, factory.make_unitary(40, dtype))
    occupations = np.linspace(-0.2, 1.2, 40)
    initial = factory(((eigenvectors * occupations) @ eigenvectors.conj().T).astype(dtype), "hermitian")
    result = bs.mcweeny(initial, overlap if with_overlap else None, EPS)
    assert (
        factory.get_error(result, (eigenvectors * occupations.round()) @ eigenvectors.conj().T)
        < 10 * tolerance
    )


def test_mcweeny_step_of_dense_arrays_matches_numpy(factory, device):
    p, s = (factory.make_hermitian(POSITIVE / 3, seed=seed)[1] for seed in (0, 1))
    operands = device.asarray(p), device.asarray(p @ s)
    for as_change in False, True:
        result, error = map(device.to_host, bs.compute_mcweeny_step(*operands, as_change=as_change))
        expected = 3 * p @ s @ p - 2 * p @ s @ p @ s @ p - as_change * p
        np.testing.assert_allclose([result, error], [expected, p @ s @ p - p], rtol=0, atol=1e-14)


def test_submatrix_of_a_full_matrix_is_exact(factory, dtype, tolerance):
    a, x = factory.make_hermitian(POSITIVE * SIGNS, dtype)
    assert factory.get_error(bs.submatrix(a, np.sign, EPS), make_reference(np.sign)(x)) < tolerance


def test_submatrices_grow_until_the_error_is_eps(factory):
    a, x = factory.make_chain(40)[0]
    expected = make_reference(np.sign)(x)
    filtered_result = bs.submatrix(a, np.sign, 1e-5)
    assert factory.get_error(filtered_result, expected) < 1e-4 and filtered_result.occupancy < 0.5
    assert factory.get_error(bs.submatrix(a, np.sign, 1e-11), expected) < 1e-9
    adjacency = np.eye(40, k=1) + np.eye(40, k=-1)
    assert (
        factory.get_error(
            bs.submatrix(factory(adjacency, True, [1] * 40), np.cos), scipy.linalg.cosm(adjacency)
        )
        < 1e-8
    )


def test_submatrices_of_a_fixed_pattern_match_numpy(factory):
    a, x = factory.make_chain(9)[1]
    rows = np.zeros_like(x)
    for site in range(9):
        neighbours = np.arange(4 * site - 4, 4 * site + 8) % 36
        rows[4 * site : 4 * site + 4, neighbours] = np.linalg.inv(x[np.ix_(neighbours, neighbours)])[4:8]
    assert factory.get_error(bs.submatrix(a, np.reciprocal, pattern=a), (rows + rows.T) / 2) < 1e-13


SINGULAR = np.r_[0, POSITIVE[1:]]


@pytest.mark.parametrize(
    ("kind", "eps"),
    make_test_cases([("hermitian", 1e-6), ("general", 0.0)], ["hermitian", "general"], [0.0, 1e-6]),
)
@pytest.mark.parametrize(
    ("function", "values", "message"),
    [
        (bs.sign, SINGULAR * SIGNS, "no gap|no sign"),
        (bs.sign, 0 * SIGNS, "no gap|no sign"),
        (bs.inverse, SINGULAR, "singular"),
        (bs.inverse, SINGULAR * SIGNS, "singular"),
        (bs.inverse, 0 * SIGNS, "singular"),
        (bs.polar_factor, SINGULAR, "singular"),
        (bs.sqrt, POSITIVE * SIGNS, "not positive definite|negative"),
        (bs.inverse_sqrt, np.r_[-1e-5, POSITIVE[1:]], "indefinite|not positive definite|negative"),
        (bs.inverse_sqrt, SINGULAR, "singular|zero"),
        (bs.log, POSITIVE * SIGNS, "not positive definite|negative"),
        (bs.log, 0 * SIGNS, "singular|zero"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_undefined_functions_raise(factory, kind, eps, function, values, message):
    with pytest.raises(bs.ConvergenceError, match=message):
        function(getattr(factory, f"make_{kind}")(values)[0], eps)


def test_unsupported_spectra_raise(factory, make_array):
    with pytest.raises(bs.ConvergenceError, match="imaginary axis"):
        bs.sign(
            factory(
                make_array(np.random.default_rng(0), factory.sizes, None, 1.0, "float64", "antisymmetric")
            )
        )
    for values in (SINGULAR, np.r_[-0.1, POSITIVE[1:]], -POSITIVE):
        with pytest.raises(bs.ConvergenceError, match="not positive definite"):
            bs.solve(factory.make_hermitian(values)[0], np.ones(40))
    with pytest.raises(bs.ConvergenceError, match="no gap"):
        bs.mcweeny(factory.make_hermitian(np.resize([0, 0.5, 1], 40))[0])
    with pytest.raises(ValueError, match="far from a projector"):
        bs.mcweeny(factory.make_hermitian(np.resize([0, 2.0], 40))[0])
    with pytest.raises(ValueError, match="real and finite"):
        bs.submatrix(factory.make_hermitian(POSITIVE * SIGNS)[0], np.sqrt)
    with pytest.raises(ValueError, match="symmetric or Hermitian"):
        bs.solve(factory.make_general(POSITIVE)[0], np.ones(40))


def test_invalid_arguments_raise(factory, case):
    function = case[0]
    a, x = factory.make_hermitian(POSITIVE * (1 if case[3] else SIGNS))
    with pytest.raises(bs.ConvergenceError, match="max_iterations"):
        function(a, max_iterations=1)
    with pytest.raises(ValueError, match="NaN"):
        function(a * np.nan)
    with pytest.raises(ValueError, match="eps"):
        function(a, -1.0)
    with pytest.raises(TypeError, match="BlockMatrix"):
        function(x)
    with pytest.raises(TypeError, match="unknown keyword"):
        function(a, tolerance=1e-3)
    if function is not bs.polar_factor:
        with pytest.raises(ValueError, match="square"):
            function(a[:, :4])
