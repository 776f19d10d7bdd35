"""Semilocal exchange with a range parameter, against libxc, quadrature and finite differences."""

from itertools import pairwise

import numpy as np
import pytest
from ase.units import Bohr
from scipy.integrate import quad
from scipy.special import erfc

from lsdft.xc import separated_exchange
from lsdft.xc.exchange_mixing import ExchangeMixing
from lsdft.xc.functionals import get_functional
from lsdft.xc.libxc import evaluate_libxc
from lsdft.xc.separated_exchange import SEPARATED_FACTORS, STEP_WIDTH, A, B, D
from lsdft.xc.special_functions import average_lorentzian
from lsdft.xc.variables import FERMI_WAVENUMBER, Density

from .test_functionals import evaluate_rows, get_sigmas, make_points


@pytest.mark.parametrize("x", [1e-3, 0.3, 2.49, 2.51, 10, 1e3, 1e8])
def test_lorentzian_averages_match_quadrature(x):
    def integrate(k, x):
        return quad(lambda y: y ** (k - 1) * np.exp(-y * y) / (1 + y * y / x), 0, 9, epsabs=0, epsrel=1e-13)[
            0
        ]

    for k, actual in average_lorentzian(x).items():
        assert actual == pytest.approx(integrate(k, x) / integrate(k, np.inf), rel=2e-12)


@pytest.mark.parametrize("s", [0.01, 0.05, 0.7, 3.0, 8.0])
def test_enhancement_factors_are_integrals_of_the_hole(s):
    hole = separated_exchange._build_hole(s)

    def integrate(weight, start=0.0):
        def integrand(y):
            gaussian = np.exp(-D * y * y) * (A + y * y * (B + y * y * (hole.c + y * y * hole.e)))
            return weight(y) / y * np.exp(-hole.decay * y * y) * (gaussian - A / (1 + 4 / 9 * A * y * y))

        return sum(quad(integrand, *x)[0] for x in pairwise([start, *np.geomspace(start + 1, 1e9, 30)]))

    assert integrate(lambda y: y) == pytest.approx(-3 * np.pi / 4, abs=1e-7)  # one electron
    for n in 1e-5, 1e-2, 10.0:
        k = FERMI_WAVENUMBER * n ** (1 / 3)
        density = Density(n, (2 * k * n * s) ** 2)
        full, screened = (SEPARATED_FACTORS["gga_x_xwpbe"](omega, density) for omega in (0.0, 0.11))
        assert full == pytest.approx(-8 / 9 * integrate(lambda y: 1), abs=1e-10)
        # The functional is defined with a fit of erfc.
        assert screened == pytest.approx(-8 / 9 * integrate(lambda y, k=k: erfc(0.11 / k * y)), abs=3e-5)
        tail = SEPARATED_FACTORS["gga_x_pbe_tail"](2.0, density)
        assert tail == pytest.approx(-8 / 9 * integrate(lambda y: 1, 2.0 / Bohr * k), abs=1e-10)


@pytest.mark.parametrize("spin_count", [1, 2])
@pytest.mark.parametrize("name", ["gga_x_wpbeh(0.4)", "hyb_gga_xc_hse06"])
def test_screened_pbe_matches_libxc(name, spin_count):
    """libxc jumps at s = 1, and loses digits at small s if omega is 0, and at low densities."""
    pytest.importorskip("pyscf")
    densities, gradients, taus = make_points(spin_count)
    sigmas, total = get_sigmas(gradients), densities.sum(axis=0)
    s = np.sqrt(sigmas[:spin_count]) / (2 * FERMI_WAVENUMBER * densities * np.cbrt(spin_count * densities))
    energy, vrho, vsigma, _ = get_functional(name).evaluate_xc(np, densities, sigmas, taus)
    expected = evaluate_libxc(name, spin_count, np.array([*densities, *sigmas, *taus]))
    actual = np.array([energy, *vrho, *vsigma])
    scales = np.array(
        [total ** (4 / 3), *[np.cbrt(total)] * spin_count, *(total ** (4 / 3) / np.array(sigmas))]
    )
    errors = abs(actual - expected[: len(actual)]) / scales
    is_regular = ((abs(s - 1) > STEP_WIDTH) & (s > 0.15) & (densities > 5e-3)).all(axis=0)
    assert errors[:, is_regular].max() < 1e-10
    assert errors[0].max() < 1e-4


@pytest.mark.parametrize("name", ["hse06", "hse06cp2k", "gga_x_pbe_tail(2.5)", "camb3lyp", "wb97x"])
def test_derivatives_match_finite_differences(name):
    densities, gradients, taus = make_points(2, 500)
    fields = np.concatenate([densities[:, None], gradients], axis=1)
    step = 1e-5 * np.random.default_rng(0).normal(size=fields.shape) * fields
    upper, lower = (evaluate_rows(name, x[:, 0], x[:, 1:], taus)[0] for x in (fields + step, fields - step))
    actual = (evaluate_rows(name, densities, gradients, taus)[1][:, :4] * step).sum(axis=(0, 1))
    scales = 1e-5 * densities.sum(axis=0) ** (4 / 3)
    np.testing.assert_allclose(actual / scales, (upper - lower) / 2 / scales, 1e-6, 1e-7)


def test_hse06_is_continuous_in_the_gradient():
    s = np.linspace(0.5, 2, 3001)
    energy = get_functional("hse06").evaluate_xc(
        np, [np.ones_like(s)], [(2 * FERMI_WAVENUMBER * s) ** 2], []
    )[0]
    assert abs(np.diff(energy, 2)).max() < 1e-7


def test_libxc_hybrids_take_another_omega():
    oracle = pytest.importorskip("pyscf.dft.libxc")
    functional = get_functional("hyb_gga_xc_cam_b3lyp(0.2)")
    assert functional.exchange_mixing == ExchangeMixing(0.19, 0.65, 0.2)
    assert get_functional("hyb_gga_xc_cam_b3lyp(0.33)").name == "camb3lyp"
    densities, gradients, taus = make_points(1, 50)
    expected = oracle.eval_xc("camb3lyp", np.vstack([densities, gradients[0]]), omega=0.2)[0] * densities[0]
    np.testing.assert_allclose(evaluate_rows(functional.name, densities, gradients, taus)[0], expected, 1e-10)
