"""Exchange energies per volume. Each is defined by its enhancement factor for an unpolarised density."""

from collections.abc import Callable
from functools import partial
from math import pi

from lsdft.xc.expression import Value, asinh, evaluate_polynomial, exp, expm1, select, sqrt, step
from lsdft.xc.variables import FERMI_WAVENUMBER, SEITZ_RADIUS, Density, SpinDensity

PBE_BETA = 0.06672455060314922
PBE_KAPPA, PBE_MU = 0.804, PBE_BETA * pi**2 / 3
GRADIENT_EXPANSION_MU = 10 / 81

X2_PER_S2 = 2 ** (8 / 3) * FERMI_WAVENUMBER**2  # Becke's reduced gradient x of one spin
SLATER_COEFFICIENT = 1.5 * SEITZ_RADIUS  # of one spin's density^(4/3)

SCAN_K1, SCAN_H0 = 0.065, 1.174
SCAN_SWITCH = (0.667, 0.8, 1.24)  # c1, c2 and d
R2SCAN_ETA, R2SCAN_DAMPING = 0.001, 0.361
R2SCAN_POLYNOMIAL = (
    *(1.0, -0.667, -0.4445555, -0.663086601049),
    *(1.451297044490, -0.887998041597, 0.234528941479, -0.023185843322),
)


def compute_exchange(enhancement: Callable[[Density], Value], point: SpinDensity) -> Value:
    """Apply the spin scaling E[up, down] = (E[2 up] + E[2 down]) / 2."""
    up, down = (
        -3 / (8 * pi) * x.k_fermi * x.n * enhancement(x) for x in (y.multiply(2) for y in point.spins)
    )
    return up + down


def _saturate(x: Value, kappa: float) -> Value:
    """Return the form of PBE, which goes from 1 + x to 1 + kappa."""
    return 1 + kappa - kappa**2 / (kappa + x)


def _compute_pbe(density: Density, kappa: float = PBE_KAPPA, mu: float = PBE_MU) -> Value:
    """Perdew, Burke and Ernzerhof, Phys. Rev. Lett. 77, 3865 (1996)."""
    return _saturate(mu * density.s2, kappa)


def _compute_rpbe(density: Density) -> Value:
    """Hammer, Hansen and Noerskov, Phys. Rev. B 59, 7413 (1999)."""
    return 1 + PBE_KAPPA - PBE_KAPPA * exp(-PBE_MU / PBE_KAPPA * density.s2)


def _compute_pw91(density: Density) -> Value:
    """Perdew et al., Phys. Rev. B 46, 6671 (1992)."""
    s2, s = density.s2, sqrt(density.s2)
    numerator = (0.2743 - 0.1508 * exp(-100 * s2) - 0.004 * s2) * s2
    return 1 + numerator / (1 + 0.19645 * s * asinh(7.7956 * s) + 0.004 * s2 * s2)


def _compute_b88(density: Density) -> Value:
    """Becke, Phys. Rev. A 38, 3098 (1988)."""
    beta, x2 = 0.0042, X2_PER_S2 * density.s2
    return 1 + beta / SLATER_COEFFICIENT * x2 / (1 + 6 * beta * sqrt(x2) * asinh(sqrt(x2)))


def _compute_optx(density: Density) -> Value:
    """Handy and Cohen, Mol. Phys. 99, 403 (2001)."""
    x2 = 0.006 * X2_PER_S2 * density.s2
    return 1.05151 + 1.43169 / SLATER_COEFFICIENT * (x2 / (1 + x2)) ** 2


def _compute_tpss(density: Density) -> Value:
    """Tao, Perdew, Staroverov and Scuseria, Phys. Rev. Lett. 91, 146401 (2003)."""
    b, c, e, mu, mu_ge = 0.4, 1.59096, 1.537, 0.21951, GRADIENT_EXPANSION_MU
    p, z2 = density.s2, density.z**2
    alpha = (density.tau - density.tau_weizsaecker) / density.tau_uniform
    q = 9 / 20 * (alpha - 1) / sqrt(1 + b * alpha * (alpha - 1)) + 2 / 3 * p
    numerator = (
        (mu_ge + c * z2 / (1 + z2) ** 2) * p
        + (146 / 2025 * q - 73 / 405 * sqrt((0.36 * z2 + p * p) / 2)) * q
        + 2 * e**0.5 * mu_ge * 0.36 * z2
        + (mu_ge**2 / PBE_KAPPA + e * mu * p) * (p * p)
    )
    return _saturate(numerator / (1 + e**0.5 * p) ** 2, PBE_KAPPA)


def compute_scan_switch(alpha: Value, c1: float, c2: float, d: float) -> Value:
    """Return the weight of the single-orbital limit, which is 1 at `alpha` = 0 and 0 at `alpha` = 1."""
    distance = 1 - alpha
    denominator = distance + 1e-30 * (step(distance) - 1)  # not zero at alpha = 1
    return select(distance, 1.0, -d) * exp(select(distance, -c1 * alpha, c2) / denominator)


def compute_r2scan_switch(
    alpha: Value, polynomial: tuple[float, ...], c1: float, c2: float, d: float
) -> Value:
    """Return SCAN's switching function, with `polynomial` in its place for `alpha` from 0 to 2.5."""
    is_inside = step(alpha) - step(alpha - 2.5)
    inner = evaluate_polynomial(polynomial, is_inside * alpha)
    return is_inside * inner + (1 - is_inside) * compute_scan_switch(alpha, c1, c2, d)


def compute_r2scan_slope(polynomial: tuple[float, ...]) -> float:
    """Return the derivative of `polynomial` at alpha = 1."""
    return sum(power * coefficient for power, coefficient in enumerate(polynomial))


def _interpolate_scan(p: Value, x: Value, switch: Value) -> Value:
    h1 = _saturate(x, SCAN_K1)
    return -(h1 + switch * (SCAN_H0 - h1)) * expm1(-4.9479 / sqrt(sqrt(p)))


def _compute_scan(density: Density) -> Value:
    """Sun, Ruzsinszky and Perdew, Phys. Rev. Lett. 115, 036402 (2015)."""
    mu, b2 = GRADIENT_EXPANSION_MU, (5913 / 405000) ** 0.5
    b1 = 511 / 13500 / (2 * b2)
    b4 = mu**2 / SCAN_K1 - 1606 / 18225 - b1**2
    p, alpha = density.s2, (density.tau - density.tau_weizsaecker) / density.tau_uniform
    x = p * (mu + b4 * p * exp(-abs(b4) / mu * p))
    x += (b1 * p + b2 * (1 - alpha) * exp(-0.5 * (1 - alpha) ** 2)) ** 2
    return _interpolate_scan(p, x, compute_scan_switch(alpha, *SCAN_SWITCH))


def _compute_r2scan(density: Density) -> Value:
    """Furness, Kaplan, Ning, Perdew and Sun, J. Phys. Chem. Lett. 11, 8208 (2020)."""
    p, tau_w = density.s2, density.tau_weizsaecker
    alpha = (density.tau - tau_w) / (density.tau_uniform + R2SCAN_ETA * tau_w)
    correction = (20 / 27 + 5 / 3 * R2SCAN_ETA) * (SCAN_H0 - 1) * compute_r2scan_slope(R2SCAN_POLYNOMIAL)
    x = (correction * exp(-p * p / R2SCAN_DAMPING**4) + GRADIENT_EXPANSION_MU) * p
    return _interpolate_scan(p, x, compute_r2scan_switch(alpha, R2SCAN_POLYNOMIAL, *SCAN_SWITCH))


ENHANCEMENT_FACTORS: dict[str, Callable[[Density], Value]] = {
    "lda_x": lambda density: 1.0,
    "gga_x_pbe": _compute_pbe,
    # Perdew et al., Phys. Rev. Lett. 100, 136406 (2008)
    "gga_x_pbe_sol": partial(_compute_pbe, mu=GRADIENT_EXPANSION_MU),
    # Zhang and Yang, Phys. Rev. Lett. 80, 890 (1998)
    "gga_x_pbe_r": partial(_compute_pbe, kappa=1.245),
    "gga_x_rpbe": _compute_rpbe,
    "gga_x_pw91": _compute_pw91,
    "gga_x_b88": _compute_b88,
    "gga_x_optx": _compute_optx,
    "mgga_x_tpss": _compute_tpss,
    "mgga_x_scan": _compute_scan,
    "mgga_x_r2scan": _compute_r2scan,
}
