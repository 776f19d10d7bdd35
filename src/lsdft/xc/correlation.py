"""Correlation energies per electron."""

import math
from collections.abc import Callable
from functools import partial
from math import pi

from lsdft.xc.exchange import (
    PBE_BETA,
    R2SCAN_DAMPING,
    R2SCAN_ETA,
    X2_PER_S2,
    compute_r2scan_slope,
    compute_r2scan_switch,
    compute_scan_switch,
)
from lsdft.xc.expression import (
    Value,
    cbrt,
    differentiate,
    evaluate_polynomial,
    exp,
    expm1,
    log1p,
    select,
    sqrt,
)
from lsdft.xc.uniform_gas import VWN_RPA_FITS, compute_pade, compute_pw92, compute_pz81, compute_vwn
from lsdft.xc.variables import FERMI_WAVENUMBER, SpinDensity

PBE_GAMMA = (1 - math.log(2)) / pi**2

SCAN_B1C, SCAN_CHI = 0.0285764, 0.12802585262625815
SCAN_SWITCH = (0.64, 1.5, 0.7)  # c1, c2 and d
R2SCAN_POLYNOMIAL = (
    *(1.0, -0.64, -0.4352, -1.535685604549),
    *(3.061560252175, -1.915710236206, 0.516884468372, -0.051848879792),
)

WB97X_SAME_SPIN = (1.0, -4.33879, 18.2308, -31.7430, 17.2901)
WB97X_OPPOSITE_SPIN = (1.0, 2.37031, -11.3995, 6.58405, -3.78132)


def _compute_t2(point: SpinDensity) -> Value:
    """Return the square of the gradient on the scale of the Thomas-Fermi screening length."""
    return pi / 4 * point.total.k_fermi * point.total.s2 * (1 / point.average_power(2)) ** 2


def _add_gradient_term(point: SpinDensity, uniform: Value, beta: float, gamma: float) -> Value:
    """Return `uniform` + H of PBE, as one logarithm: the two cancel at large gradients."""
    scale = gamma * point.average_power(2) ** 3
    exponent = uniform / scale
    y = beta / gamma * _compute_t2(point) / expm1(-exponent)
    return scale * log1p(-expm1(-exponent) / (1 + expm1(-exponent)) / (1 + y * (1 + y)))


def _compute_pbe(point: SpinDensity, beta: float = PBE_BETA) -> Value:
    """Perdew, Burke and Ernzerhof, Phys. Rev. Lett. 77, 3865 (1996)."""
    return _add_gradient_term(point, compute_pw92(point), beta, PBE_GAMMA)


def _compute_pw91(point: SpinDensity) -> Value:
    """Perdew et al., Phys. Rev. B 46, 6671 (1992)."""
    nu, c_c0, c_x = 16 / pi * FERMI_WAVENUMBER, 0.004235, -0.001667
    beta, rs, phi = nu * c_c0, point.total.rs, point.average_power(2)
    c_xc = evaluate_polynomial([2.568e-3, 23.266e-3, 7.389e-6], rs) / evaluate_polynomial(
        [1, 8.723, 0.472], rs
    )
    h1 = nu * (c_xc - c_c0 - 10 / 7 * c_x) * phi**3 * _compute_t2(point) * exp(-100 * phi**2 * point.total.s2)
    return _add_gradient_term(point, compute_pw92(point, is_original=True), beta, beta**2 / 0.18) + h1


def _compute_p86(point: SpinDensity, factor: float = 1.745) -> Value:
    """Perdew, Phys. Rev. B 33, 8822 (1986)."""
    n, rs = point.total.n, point.total.rs
    numerator = evaluate_polynomial([0.002568, 0.023266, 7.389e-6], rs)
    c = 0.001667 + numerator / evaluate_polynomial([1, 8.723, 0.472, 7.389e-2], rs)
    gradient2 = point.total.sigma / n / n / cbrt(n)
    damping = exp(-factor * 0.11 * (0.001667 + 0.002568) / c * sqrt(gradient2))
    return compute_pz81(point) + damping * c * gradient2 / sqrt(point.average_power(5))


def _compute_lyp(point: SpinDensity) -> Value:
    """Lee, Yang and Parr's, in the form of Miehlich et al., Chem. Phys. Lett. 157, 200 (1989)."""
    a, b, c, d = 0.04918, 0.132, 0.2533, 0.349
    total, (up, down) = point.total, point.spins
    x_up, x_down = (factor / 2 for factor in point.spin_factors)
    x = 1 / cbrt(total.n)
    screening = 1 / (1 + d * x)
    delta = x * (c + d * screening)
    mean = x_up * up.sigma + x_down * down.sigma
    inner = (
        (47 - 7 * delta) * total.sigma + (delta - 45) * (up.sigma + down.sigma) + (22 - 2 * delta) * mean
    ) / 18
    gradients = x_up * x_down * inner - 2 / 3 * total.sigma
    gradients += (2 / 3 - x_up**2) * down.sigma + (2 / 3 - x_down**2) * up.sigma
    kinetic = 1.2 * FERMI_WAVENUMBER**2 * point.average_power(8) * x_up * x_down
    return -a * screening * (4 * x_up * x_down + b * exp(-c * x) * (kinetic + gradients * (x / total.n) ** 2))


def _compute_wb97x(point: SpinDensity) -> Value:
    """Chai and Head-Gordon, J. Chem. Phys. 128, 084106 (2008)."""
    x2 = [X2_PER_S2 * spin.multiply(2).s2 for spin in point.spins]
    opposite = evaluate_polynomial(WB97X_OPPOSITE_SPIN, 1 - 1 / (1 + 0.003 * (x2[0] + x2[1])))
    energy = opposite * compute_pw92(point, is_original=True)
    for spin, factor, square in zip(point.spins, point.spin_factors, x2, strict=True):
        same = evaluate_polynomial(WB97X_SAME_SPIN, 1 - 1 / (1 + 0.2 * square))
        energy += factor / 2 * (same - opposite) * compute_pw92(SpinDensity.from_single_spin(spin), True)
    return energy


def _compute_tpss(point: SpinDensity) -> Value:
    """Tao, Perdew, Staroverov and Scuseria, Phys. Rev. Lett. 91, 146401 (2003)."""
    total, (plus, minus) = point.total, point.spin_factors
    # n^2 |grad zeta|^2
    spin_sigma = (
        2 * minus * point.spins[0].sigma + 2 * plus * point.spins[1].sigma - plus * minus * total.sigma
    )
    xi2 = spin_sigma * (0.5 / total.k_fermi / total.n) ** 2
    damping = 1 + xi2 * ((1 / point.spin_roots[0]) ** 4 + (1 / point.spin_roots[1]) ** 4) / 2
    c = evaluate_polynomial([0.53, 0.87, 0.50, 2.26], point.zeta**2) * (1 / damping) ** 4
    pbe, z = _compute_pbe(point), total.z
    self_correlation: Value = 0.0
    for spin, factor in zip(point.spins, point.spin_factors, strict=True):
        single = _compute_pbe(SpinDensity.from_single_spin(spin))
        self_correlation += factor / 2 * select(single - pbe, single, pbe)
    revised_pkzb = pbe + z**2 * (c * pbe - (1 + c) * self_correlation)
    return revised_pkzb * (1 + 2.8 * revised_pkzb * z**3)


def _compute_scan_limit(scale: Value, exponent: Value, y: Value) -> Value:
    """Return scale (exponent + log(1 + expm1(-exponent) (1 - g))), with g = (1 + 4 y)^(-1/4)."""
    return scale * log1p(-expm1(-exponent) / (1 + expm1(-exponent)) / sqrt(sqrt(1 + 4 * y)))


def _compute_single_orbital_energies(point: SpinDensity) -> tuple[Value, Value]:
    """Return SCAN's energy at alpha = 0, and that without a gradient."""
    rs = point.total.rs
    spin_factor = SCAN_B1C * (1 - 2.363 * (point.average_power(4) - 1)) * (1 - point.zeta**12)
    exponent = -1 / (1 + 0.0889 * sqrt(rs) + 0.125541 * rs)
    return _compute_scan_limit(spin_factor, exponent, SCAN_CHI * point.total.s2), spin_factor * exponent


def _compute_slowly_varying_energy(point: SpinDensity, correction: Value = 0.0) -> Value:
    """Return SCAN's energy at alpha = 1. r2SCAN lowers the gradient term by `correction`."""
    rs, scale = point.total.rs, PBE_GAMMA * point.average_power(2) ** 3
    beta, exponent = PBE_BETA * (1 + 0.1 * rs) / (1 + 0.1778 * rs), compute_pw92(point) / scale
    y = (beta / PBE_GAMMA * _compute_t2(point) - correction / scale) / expm1(-exponent)
    return _compute_scan_limit(scale, exponent, y)


def _compute_scan(point: SpinDensity) -> Value:
    """Sun, Ruzsinszky and Perdew, Phys. Rev. Lett. 115, 036402 (2015)."""
    total = point.total
    alpha = (total.tau - total.tau_weizsaecker) / total.tau_uniform / point.average_power(5)
    energy0, energy1 = _compute_single_orbital_energies(point)[0], _compute_slowly_varying_energy(point)
    return energy1 + compute_scan_switch(alpha, *SCAN_SWITCH) * (energy0 - energy1)


def _compute_r2scan(point: SpinDensity) -> Value:
    """Furness, Kaplan, Ning, Perdew and Sun, J. Phys. Chem. Lett. 11, 8208 (2020)."""
    total, p, tau_w, ds = point.total, point.total.s2, point.total.tau_weizsaecker, point.average_power(5)
    alpha = (total.tau - tau_w) / (total.tau_uniform * ds + R2SCAN_ETA * tau_w)
    energy0, uniform0 = _compute_single_orbital_energies(point)
    difference = uniform0 - compute_pw92(point)
    (derivative,) = differentiate(difference, [total.rs])
    correction = (20 * total.rs * derivative - 45 * R2SCAN_ETA * difference) / (27 * ds)
    correction *= compute_r2scan_slope(R2SCAN_POLYNOMIAL) * p * exp(-p * p / R2SCAN_DAMPING**4)
    energy1 = _compute_slowly_varying_energy(point, correction)
    return energy1 + compute_r2scan_switch(alpha, R2SCAN_POLYNOMIAL, *SCAN_SWITCH) * (energy0 - energy1)


CORRELATION_ENERGIES: dict[str, Callable[[SpinDensity], Value]] = {
    "lda_xc_teter93": compute_pade,  # includes exchange
    "lda_c_pw": partial(compute_pw92, is_original=True),
    "lda_c_pw_mod": compute_pw92,
    "lda_c_pz": compute_pz81,
    "lda_c_vwn": compute_vwn,
    "lda_c_vwn_rpa": partial(compute_vwn, table=VWN_RPA_FITS),
    "gga_c_pbe": _compute_pbe,
    "gga_c_pbe_sol": partial(_compute_pbe, beta=0.046),
    "gga_c_pw91": _compute_pw91,
    "gga_c_p86": _compute_p86,
    "gga_c_p86_ft": partial(_compute_p86, factor=(9 * pi) ** (1 / 6)),
    "gga_c_lyp": _compute_lyp,
    "gga_c_wb97x": _compute_wb97x,  # not in libxc by itself
    "mgga_c_tpss": _compute_tpss,
    "mgga_c_scan": _compute_scan,
    "mgga_c_r2scan": _compute_r2scan,
}
