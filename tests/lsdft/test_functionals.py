"""Functionals against libxc and finite differences, and their names."""

from dataclasses import astuple

import numpy as np
import pytest

from lsdft.errors import InputError
from lsdft.settings.options import Settings
from lsdft.xc import libxc
from lsdft.xc.expression import FUNCTIONS, Graph, Node
from lsdft.xc.functionals import DEFINITIONS, LIBXC_SUMS, MIN_DENSITY, get_functional
from lsdft.xc.native import NATIVE_NAMES, build_program
from lsdft.xc.program import MIN_INTERPRETED_SIZE, Program
from lsdft.xc.separated_exchange import SEPARATED_FACTORS
from lsdft.xc.variables import MIN_TAU_FRACTION

POINT_COUNT = MIN_INTERPRETED_SIZE + 37  # with a partial block
UNIFORM_TAU = 0.3 * (3 * np.pi**2) ** (2 / 3)
DEVICE_NAMES = [
    "lda",
    "pz81",
    "pbe",
    "pw91",
    "bp86",
    "b3lyp",
    "tpss",
    "scan",
    "r2scan",
    "hse06",
    "camb3lyp",
    "wb97x",
]
NATIVE_COMPONENTS = [f"{x}(0.3)" if x in SEPARATED_FACTORS else x for x in sorted(NATIVE_NAMES)]
# libxc lacks these, or differs as test_separated_exchange.py describes.
OWN_DEFINITIONS = {
    "gga_x_wpbeh",
    "gga_x_xwpbe",
    "gga_x_pbe_tail",
    "gga_x_wb97x",
    "gga_c_wb97x",
    "hyb_gga_xc_hse06",
}


def make_points(spin_count, point_count=POINT_COUNT):
    """Return densities from 1e-9 to 1e3, reduced gradients up to 50, and alpha from 1e-3 to 100.

    Tau stays above `MIN_TAU_FRACTION`.
    """
    rng, shape = np.random.default_rng(spin_count), (spin_count, point_count)
    densities = 10 ** rng.uniform(-6, 3, point_count) * 10 ** rng.uniform(-3, 0, shape)
    lengths = densities ** (4 / 3) * 10 ** rng.uniform(-2, 2, shape)
    gradients = rng.normal(size=(spin_count, 3, point_count)) * lengths[:, None]
    excess = UNIFORM_TAU * densities ** (5 / 3) * 10 ** rng.uniform(-3, 2, shape)
    floors = 1.6 * MIN_TAU_FRACTION * UNIFORM_TAU * densities ** (5 / 3)
    return densities, gradients, np.maximum((gradients**2).sum(axis=1) / (8 * densities) + excess, floors)


def get_sigmas(gradients):
    return [(x * x).sum(axis=0) for x in [*gradients, gradients.sum(axis=0)][: 2 * len(gradients) - 1]]


def evaluate_rows(name, densities, gradients, taus):
    """Return the energy and its derivatives by the density, its gradient and tau of each channel."""
    energy, vrho, vsigma, vtau = get_functional(name).evaluate_xc(np, densities, get_sigmas(gradients), taus)
    derivatives = np.zeros((len(densities), 5, len(energy)))
    derivatives[:, 0] = vrho
    if vsigma:
        derivatives[:, 1:4] = 2 * np.array(vsigma)[: len(densities), None] * gradients
        derivatives[:, 1:4] += 2 * (len(densities) - 1) * vsigma[-1] * gradients.sum(axis=0)
    if vtau:
        derivatives[:, 4] = vtau
    return energy, derivatives


def assert_matches_pyscf(name, oracle_name, densities, gradients, taus):
    """Errors are relative to the value plus that of Slater exchange, since the values have zeros."""
    oracle = pytest.importorskip("pyscf.dft.libxc")
    size = {"LDA": 1, "GGA": 4, "MGGA": 5}[oracle.xc_type(oracle_name)]
    fields = np.concatenate([densities[:, None], gradients, taus[:, None]], axis=1)
    expected = oracle.eval_xc1(oracle_name, fields[:, :size], len(densities) - 1, 0)[0]
    expected_derivatives = oracle.eval_xc_eff(oracle_name, fields[:, :size], 1, spin=len(densities) - 1)
    energy, derivatives = evaluate_rows(name, densities, gradients, taus)
    total = densities.sum(axis=0)
    np.testing.assert_allclose(energy / total ** (4 / 3), expected / np.cbrt(total), 1e-10, 1e-13)
    scales = total ** (np.array([1, 0, 0, 0, -1])[:size, None] / 3)
    expected_derivatives = expected_derivatives.reshape(len(densities), size, -1)
    np.testing.assert_allclose(derivatives[:, :size] / scales, expected_derivatives / scales, 1e-10, 1e-11)
    omega, alpha, beta = oracle.rsh_coeff(oracle_name)
    expected_mixing = (alpha + beta, alpha, omega) if beta else (*[oracle.hybrid_coeff(oracle_name)] * 2, 0)
    assert astuple(get_functional(name).exchange_mixing) == pytest.approx(expected_mixing, abs=1e-14)


@pytest.mark.parametrize("spin_count", [1, 2])
@pytest.mark.parametrize("name", sorted({*NATIVE_NAMES, *LIBXC_SUMS} - OWN_DEFINITIONS))
def test_native_functionals_match_libxc(name, spin_count):
    assert {x.partition("(")[0] for x, _ in get_functional(name).components} <= NATIVE_NAMES
    assert_matches_pyscf(name, name, *make_points(spin_count))


@pytest.mark.parametrize("spin_count", [1, 2])
@pytest.mark.parametrize(
    "name, oracle_name",
    [
        *((name, name) for name in ["pbe", "pbesol", "revpbe", "rpbe", "pw91", "blyp", "olyp", "bp86"]),
        *((name, name) for name in ["tpss", "revtpss", "scan", "rscan", "r2scan", "m06l", "m06", "m062x"]),
        ("svwn5", "slater,vwn5"),
        ("pw92", "slater,pw"),
        ("pz81", "slater,pz"),
        ("lda_x+lda_c_hl", "slater,lda_c_hl"),
        ("0.5*mgga_x_scan+0.5*gga_x_am05+lda_c_hl", "0.5*mgga_x_scan+0.5*gga_x_am05,lda_c_hl"),
        *((x, x) for x in ["hyb_gga_xc_x3lyp", "hse03", "wb97", "hyb_mgga_x_m11"]),
        ("CAM-B3LYP", "camb3lyp"),
    ],
)
def test_names_mean_what_they_mean_in_pyscf(name, oracle_name, spin_count):
    assert_matches_pyscf(name, oracle_name, *make_points(spin_count, 200))


def make_singular_points(spin_count):
    """Return all combinations of vacuum, zero and huge gradients, and tau at and below its bound."""
    channel = np.array(
        np.meshgrid([MIN_DENSITY, 1e-7, 0.1, 1e5], [0, 1e-14, 1, 1e4], [-1, 0, 1, 2], [0, 1, 1e6])
    )
    indices = np.indices([channel[0].size] * spin_count).reshape(spin_count, -1)
    densities, decays, bound_factors, alphas = channel.reshape(4, -1)[:, indices]
    gradients = (densities * decays)[:, None] * np.array([[1, 0, 0], [-0.6, 0.8, 0]])[:spin_count, :, None]
    uniform_taus = UNIFORM_TAU * spin_count ** (2 / 3) * densities ** (5 / 3)
    return densities, gradients, bound_factors * densities * decays**2 / 8 + alphas * uniform_taus


@pytest.mark.parametrize("spin_count", [1, 2])
@pytest.mark.parametrize("name", NATIVE_COMPONENTS)
def test_singular_points_are_finite_and_bounded(name, spin_count):
    densities, gradients, taus = make_singular_points(spin_count)
    with np.errstate(divide="raise", invalid="raise", over="raise"):
        energy, derivatives = evaluate_rows(name, densities, gradients, taus)
    assert np.isfinite(derivatives).all()
    slater, steepness = densities.sum(axis=0) ** (4 / 3), abs(gradients).sum(axis=(0, 1))
    slater *= 4 if "wb97x" in name else 1  # its enhancement factor reaches 10
    assert (abs(energy) < 3 * slater + steepness + 0.01 * (name == "gga_c_lyp") * steepness**2 / slater).all()


@pytest.mark.parametrize("name", ["pbe", "pw91", "bp86", "b3lyp", "tpss", "scan", "r2scan"])
def test_limits_match_libxc(name):
    """The points have a zero gradient, tau = tau_W, or no density of one spin."""
    oracle = pytest.importorskip("pyscf.dft.libxc")
    densities, gradients, taus = make_points(2, 300)
    densities[0] = 10 ** np.linspace(-2, 2, 300)
    gradients = np.random.default_rng(0).uniform(1, 3, (2, 3, 300)) * densities[:, None] ** (4 / 3)
    gradients[..., 0::3], taus = 0.0, UNIFORM_TAU * densities ** (5 / 3)
    taus[:, 1::3] = 0.0
    densities[1, 2::3], gradients[1, :, 2::3], taus[1, 2::3] = MIN_DENSITY, 0.0, 0.0
    taus += (gradients**2).sum(axis=1) / (8 * densities)
    fields = np.concatenate([densities[:, None], gradients, taus[:, None]], axis=1)
    expected = oracle.eval_xc1(name, fields[:, : 4 + get_functional(name).uses_tau], 1, 0)[0]
    energy, _ = evaluate_rows(name, densities, gradients, taus)
    np.testing.assert_allclose(energy / densities.sum(axis=0), expected, 1e-10)


@pytest.mark.parametrize("spin_count", [1, 2])
@pytest.mark.parametrize("name", ["tpss", "scan", "r2scan", "revtpss"])
def test_derivatives_are_exact_and_continuous_below_the_weizsaecker_bound(name, spin_count):
    if name == "revtpss":
        pytest.importorskip("pyscf")
    rng = np.random.default_rng(0)
    densities, gradients = rng.uniform(0.05, 1, (spin_count, 60)), rng.normal(size=(spin_count, 3, 60))
    gradients[..., :20] *= 0.05  # where tau is regularised
    bounds = (gradients**2).sum(axis=1) / (8 * densities)
    fields = np.concatenate([densities[:, None], gradients, bounds[:, None]], axis=1)

    def evaluate_fields(fields):
        return evaluate_rows(name, fields[:, 0], fields[:, 1:4], fields[:, 4])

    shift = np.array([0, 0, 0, 0, 1e-10])[:, None]
    above, below = (evaluate_fields(fields * (1 + sign * shift))[1] for sign in (1, -1))
    np.testing.assert_allclose(above, below, atol=1e-6)
    fields[:, 4] *= rng.uniform(-0.2, 1.3, bounds.shape)
    step = 1e-6 * rng.normal(size=fields.shape) * fields
    expected = (evaluate_fields(fields + step)[0] - evaluate_fields(fields - step)[0]) / 2
    np.testing.assert_allclose((evaluate_fields(fields)[1] * step).sum(axis=(0, 1)), expected, 1e-6, 1e-14)


@pytest.mark.parametrize("name", ["tpss", "revtpss", "m06l"])
def test_the_bond_centre_of_one_orbital_is_regular(name):
    """There tau and the gradient are rounding errors, and the energy must be that of the surroundings."""
    if name != "tpss":
        pytest.importorskip("pyscf")
    gradients = np.array([[[1e-4, 0, 1e-12, 1e-9], [0] * 4, [0] * 4]])
    taus = np.array([[1e-8 / (8 * 0.3), 1e-16, -1e-16, 0]])
    energy, derivatives = evaluate_rows(name, np.full((1, 4), 0.3), gradients, taus)
    np.testing.assert_allclose(energy, energy[0], 1e-5)
    assert abs(derivatives).max() < 10


@pytest.mark.parametrize("name", FUNCTIONS)
def test_elementary_functions_are_accurate(device, name):
    magnitudes = np.geomspace(1e-30, 250 if "exp" in name else 1e30, POINT_COUNT)
    negatives = -magnitudes[magnitudes < {"log1p": 0.9, "log": 0, "sqrt": 0, "cbrt": 0}.get(name, np.inf)]
    values, graph = np.concatenate([magnitudes, negatives, np.linspace(0.5, 2, 99)]), Graph(1)
    program = Program(graph, [graph.add_node(Node(name, 1)), 2.5])
    actual, constant = map(device.to_host, program.evaluate(device.xp, [device.asarray(values)]))
    np.testing.assert_allclose(actual, FUNCTIONS[name][0](values), 1e-14 if name == "cbrt" else 1e-15)
    assert (constant == 2.5).all()


@pytest.mark.parametrize("spin_count", [1, 2])
@pytest.mark.parametrize("name", DEVICE_NAMES)
def test_fused_evaluation_matches_numpy(device, name, spin_count):
    """Small arrays take NumPy's functions. The large ones are strided, and have two dimensions."""
    densities, gradients, taus = make_points(spin_count, 2 * MIN_INTERPRETED_SIZE)
    groups, functional = (densities, get_sigmas(gradients), taus), get_functional(name)
    expected = functional.evaluate_xc(np, *([x[:500] for x in group] for group in groups))
    arguments = ([device.asarray(x).reshape(2, -1).T for x in group] for group in groups)
    actual = functional.evaluate_xc(device.xp, *arguments)
    total = densities.sum(axis=0)[:500]
    tolerance = 1e-6 if name == "hse06" else 1e-10  # two logarithms cancel in its vsigma at small gradients
    for rows, expected_rows, power in zip(
        [actual[:1], *actual[1:]], [expected[:1], *expected[1:]], (4, 1, -4, -1), strict=True
    ):
        for row, expected_row in zip(rows, expected_rows, strict=True):
            scale = total ** (power / 3)
            np.testing.assert_allclose(
                device.to_host(row)[:500, 0] / scale, expected_row / scale, tolerance, 1e-11
            )


def test_libxc_takes_arrays_of_the_device(device):
    pytest.importorskip("pyscf")
    densities, gradients, taus = make_points(2, 50)
    groups, functional = (densities, get_sigmas(gradients), taus), get_functional("mgga_x_revtpss+gga_c_pbe")
    expected = functional.evaluate_xc(np, *groups)
    actual = functional.evaluate_xc(device.xp, *([device.asarray(x) for x in group] for group in groups))
    np.testing.assert_allclose(device.to_host(actual[3][1]), expected[3][1], 1e-12)
    np.testing.assert_allclose(device.to_host(actual[0]), expected[0], 1e-12)


@pytest.mark.slow
def test_the_cuda_source_compiles():
    pytest.importorskip("cupy")
    from blocksparse.backend.cupy_binding import compile_cubin

    components = tuple((name, 1.0) for name in ("mgga_x_r2scan", "gga_x_b88", "lda_c_vwn"))
    inputs, outputs, body = build_program(components, 1, 1, 1).generate_cuda()
    parameters = f"{inputs.replace('float64', 'double')}, {outputs.replace('float64', 'double&')}"
    assert compile_cubin(f'extern "C" __global__ void evaluate({parameters}) {{{body}}}', 90)


@pytest.mark.parametrize(
    "spelling, name",
    [
        ("R2SCAN", "r2scan"),
        ("GGA_C_PBE + GGA_X_PBE", "pbe"),
        ("0.5*gga_x_pbe+gga_c_pbe+.5*gga_x_pbe+0*hf", "pbe"),
        ("hyb_gga_xc_pbeh", "pbe0"),
        ("PBE-sol", "pbesol"),
        ("hyb_gga_xc_hse06", "hse06"),
        ("ωB97X", "wb97x"),
        ("gga_x_wpbeh+0.5*lr_hf(.30)+0.5*sr_hf(0.3)", "gga_x_wpbeh(0.0)+0.5*hf"),
        ("lr_hf(0.4)+lda_x_erf(0.4)", "hf+lda_x_erf(0.4)+-1.0*sr_hf(0.4)"),
        ("gga_x_pbe+gga_c_lyp", "gga_c_lyp+gga_x_pbe"),
        ("0.4*hf+0.6*gga_x_pbe+1e-5*gga_c_pbe", "1e-05*gga_c_pbe+0.6*gga_x_pbe+0.4*hf"),
    ],
)
def test_spellings_have_one_canonical_name(spelling, name):
    assert Settings(xc=spelling).xc == name
    assert get_functional(name) == get_functional(spelling)


def test_short_names_are_canonical():
    pytest.importorskip("pyscf")
    assert [get_functional(name).name for name in DEFINITIONS] == list(DEFINITIONS)


@pytest.mark.parametrize(
    "name, message",
    [
        ("r2scn", "Did you mean r2scan"),
        ("pbe+gga_c_lyp", "Unknown xc"),
        ("", "Unknown xc"),
        ("gga_x_nothing", "libxc has no functional gga_x_nothing"),
        ("hyb_gga_xc_camy_b3lyp", "Yukawa"),
        ("wB97M-V", "VV10"),
        ("hyb_gga_xc_wb97x_v", "VV10"),
        ("B2PLYP", "MP2"),
        ("wB97X-D", "dispersion"),
        ("sr_hf", "needs a range parameter"),
        ("gga_x_pbe(0.2)", "has no range parameter"),
        ("hyb_gga_xc_x3lyp(0.2)", "has no parameter omega"),
        ("sr_hf(1e9)", "must be from 0.01 to 100"),
        ("0.1*sr_hf(0.2)+hyb_gga_xc_hse06", "omega 0.11 and 0.2"),
        ("hf+0.5*lr_hf(0.2)", "fraction 1.5 of exact exchange"),
        ("mgga_x_br89+gga_c_lyp", "Laplacian"),
        ("mgga_xc_b97m_v", "VV10"),
        ("gga_x_lb", "without an energy"),
        ("lda_k_tf", "kinetic-energy functional"),
        ("lda_x_2d", "one or two dimensions"),
        ("0*gga_x_pbe", "is zero"),
        ("hf+hyb_gga_xc_pbeh", "fraction 1.25 of exact exchange"),
        ("1e999*lda_x", "weight of lda_x"),
    ],
)
def test_unsupported_functionals_are_rejected(name, message):
    pytest.importorskip("pyscf")
    with pytest.raises(InputError, match=message):
        Settings(xc=name)


def test_only_other_functionals_need_libxc(monkeypatch):
    monkeypatch.setattr(libxc, "_load_library", lambda: None)
    assert get_functional("mgga_x_r2scan+gga_c_pw91").uses_tau
    assert all(get_functional.__wrapped__(x).exchange_mixing.omega for x in ("hse06", "camb3lyp", "wb97x"))
    with pytest.raises(InputError, match=r"gga_x_wc is not built in.*lsdft\[libxc\]"):
        get_functional("gga_x_wc+gga_c_pbe")
