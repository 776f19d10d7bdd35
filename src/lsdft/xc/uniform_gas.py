"""Fits to the energy per electron of the uniform electron gas."""

from collections.abc import Sequence
from math import pi

from lsdft.xc.expression import Value, atan, evaluate_polynomial, log, log1p, select, sqrt
from lsdft.xc.variables import SpinDensity

SPIN_NORM = 2 ** (1 / 3) - 1
SPIN_CURVATURE = 4 / (9 * SPIN_NORM)  # f''(0)

# Each coefficient, and its change at full polarisation
PADE_NUMERATOR = (
    (0.4581652932831429, 0.119086804055547),
    (2.217058676663745, 0.6157402568883345),
    (0.7405551735357053, 0.1574201515892867),
    (0.01968227878617998, 0.003532336663397157),
)
PADE_DENOMINATOR = (
    (1.0, 0.0),
    (4.504130959426697, 0.2673612973836267),
    (1.110667363742916, 0.2052004607777787),
    (0.02359291751427506, 0.004200005045691381),
)

# The rows of these tables are for the unpolarised gas, the polarised gas and the spin stiffness.
PW92_FITS = (  # alpha and the four betas
    (0.21370, 7.5957, 3.5876, 1.6382, 0.49294),
    (0.20548, 14.1189, 6.1977, 3.3662, 0.62517),
    (0.11125, 10.357, 3.6231, 0.88026, 0.49671),
)
PZ81_FITS = (  # gamma, beta1, beta2, A, B, C and D
    (-0.1423, 1.0529, 0.3334, 0.0311, -0.048, 0.0020, -0.0116),
    (-0.0843, 1.3981, 0.2611, 0.01555, -0.0269, 0.0007, -0.0048),
)
VWN_FITS = (  # A, b, c and x0
    (0.0310907, 3.72744, 12.9352, -0.10498),
    (0.01554535, 7.06042, 18.0578, -0.32500),
    (-1 / (6 * pi**2), 1.13107, 13.0045, -0.0047584),
)
VWN_RPA_FITS = ((0.0310907, 13.0720, 42.7198, -0.409286), (0.01554535, 20.1231, 101.578, -0.743294))


def _compute_spin_weight(point: SpinDensity) -> Value:
    """Return the f(zeta) of von Barth and Hedin."""
    return (point.average_power(4) - 1) / SPIN_NORM


def _interpolate_spin(point: SpinDensity, fits: Sequence[Value], curvature: float = SPIN_CURVATURE) -> Value:
    """`fits` are the unpolarised and the polarised energy and, optionally, the spin stiffness."""
    difference = fits[1] - fits[0]
    if len(fits) == 3:
        difference = fits[2] / curvature + (difference - fits[2] / curvature) * point.zeta**4
    return fits[0] + _compute_spin_weight(point) * difference


def compute_pade(point: SpinDensity) -> Value:
    """Exchange and correlation of Goedecker, Teter and Hutter, Phys. Rev. B 54, 1703 (1996)."""
    weight, rs = _compute_spin_weight(point), point.total.rs
    numerator, denominator = (
        evaluate_polynomial([value + weight * change for value, change in table], rs)
        for table in (PADE_NUMERATOR, PADE_DENOMINATOR)
    )
    return -numerator / (rs * denominator)


def compute_pw92(point: SpinDensity, is_original: bool = False) -> Value:
    """Perdew and Wang, Phys. Rev. B 45, 13244 (1992). `is_original` rounds the constants as printed there."""
    amplitudes = (0.031091, 0.015545, 0.016887) if is_original else (0.0310907, 0.01554535, 0.0168869)
    rs = point.total.rs
    unpolarised, polarised, minus_stiffness = (
        -2 * a * (1 + alpha * rs) * log1p(0.5 / a / evaluate_polynomial([0.0, *betas], sqrt(rs)))
        for a, (alpha, *betas) in zip(amplitudes, PW92_FITS, strict=True)
    )
    curvature = 1.709921 if is_original else SPIN_CURVATURE
    return _interpolate_spin(point, [unpolarised, polarised, -minus_stiffness], curvature)


def compute_pz81(point: SpinDensity) -> Value:
    """Perdew and Zunger, Phys. Rev. B 23, 5048 (1981)."""
    rs = point.total.rs
    fits = [
        select(1 - rs, (a + c * rs) * log(rs) + b + d * rs, gamma / (1 + beta1 * sqrt(rs) + beta2 * rs))
        for gamma, beta1, beta2, a, b, c, d in PZ81_FITS
    ]
    return _interpolate_spin(point, fits)


def compute_vwn(point: SpinDensity, table: Sequence[Sequence[float]] = VWN_FITS) -> Value:
    """Vosko, Wilk and Nusair, Can. J. Phys. 58, 1200 (1980)."""
    x, fits = sqrt(point.total.rs), []
    for a, b, c, x0 in table:
        width, shift, quadratic = (4 * c - b * b) ** 0.5, b * x0 / (x0 * (x0 + b) + c), x * (x + b) + c
        logarithms = log(x * x / quadratic) - shift * log((x - x0) ** 2 / quadratic)
        fits.append(a * (logarithms + 2 * (b - shift * (b + 2 * x0)) / width * atan(width / (2 * x + b))))
    return _interpolate_spin(point, fits)
