"""Enhancement factors of exchange with a part of the Coulomb operator. Each has one range parameter."""

from collections.abc import Callable
from functools import partial
from math import gamma, pi
from typing import NamedTuple

from ase.units import Bohr

from lsdft.xc.exchange import ENHANCEMENT_FACTORS, X2_PER_S2
from lsdft.xc.expression import Value, evaluate_polynomial, exp, log1p, select, sqrt
from lsdft.xc.special_functions import average_lorentzian, compute_attenuation, compute_erfcx
from lsdft.xc.variables import Density

# The model of PBE's exchange hole: Ernzerhof and Perdew, J. Chem. Phys. 109, 3313 (1998)
A, B, C, D = 1.0161144, -0.37170836, -0.077215461, 0.57786348
LORENTZIAN = 4 * A / 9
MAX_GRADIENT = 8.572844  # at which the hole reaches the Lieb-Oxford bound
MIN_DECAY = 1e-15  # two logarithms of it cancel
STEP_WIDTH = 0.1  # a narrower step is not resolved by atomic grids, and a wider one shifts the energy

# erfc(x) as a polynomial times a Gaussian: Heyd and Scuseria, J. Chem. Phys. 120, 7274 (2004)
ERFC_POLYNOMIAL = (
    *(-1.128223946706117, 1.452736265762971, -1.243162299390327, 0.971824836115601),
    *(-0.568861079687373, 0.246880514820192, -0.065032363850763, 0.008401793031216),
)
ERFC_EXPONENT, MAX_SCREENING = 1.455915450052607, 14.0  # beyond this omega / k_F, erfc(x) is exp(-2 x^2)

WB97X_EXCHANGE = (0.842294, 0.726479, 1.04760, -5.70635, 13.2794)


class Hole(NamedTuple):
    """exp(-`decay` y^2) [-A / (y^2 + 4/9 A y^4) + exp(-D y^2) (A / y^2 + B + `c` y^2 + `e` y^4)]."""

    decay: Value
    c: Value
    e: Value


def _limit_gradient(s: Value) -> Value:
    """Heyd and Scuseria's limit, which CP2K has."""
    return select(s - 8.3, MAX_GRADIENT - 18.79622316 / select(s - 8.3, s, 8.3) ** 2, s)


def _limit_gradient_softly(s: Value) -> Value:
    """Henderson et al., J. Chem. Phys. 131, 044108 (2009), as in libxc, but without its jump at s = 1."""
    t = (s - 1) / STEP_WIDTH
    t = select(t - 1, 1.0, select(t + 1, t, -1.0))
    reduction = (0.5 + t * (0.75 - 0.25 * t * t)) * log1p(exp(select(s - 15, 15.0, s) - MAX_GRADIENT))
    return select(s - 15, MAX_GRADIENT, s - reduction)


def _build_hole(s: Value) -> Hole:
    """Return the exchange hole at the reduced gradient `s`. Its curvature sets c, and its norm sets e."""
    s2 = s * s
    ratio = (0.00979681 + 0.0410834 * s2) / (1 + s2 * s2 * (0.187440 + 0.00120824 * s + 0.0347188 * s2))
    decay = s2 * s2 * ratio
    c, exponent = C - s2 / 27 + (A * LORENTZIAN + B - A * D) * decay, D + decay
    e = (
        12
        * pi**0.5
        * (A**0.5 * compute_erfcx(s2 * sqrt(ratio / LORENTZIAN)) - 1)
        * exponent**3
        * sqrt(exponent)
    )
    return Hole(decay + MIN_DECAY, c, (e - evaluate_polynomial([0.0, 6 * c, 4 * B, 8 * A], exponent)) / 15)


def _compute_screened_pbe(omega: float, density: Density, limit_gradient: Callable[[Value], Value]) -> Value:
    """Heyd, Scuseria and Ernzerhof, J. Chem. Phys. 118, 8207 (2003): the hole times erfc(w y) y."""
    hole, w = _build_hole(limit_gradient(sqrt(density.s2))), omega / density.k_fermi
    chi = w / sqrt(D + hole.decay + w * w)
    ratio = (1 - chi) / (D + hole.decay)
    terms = [0.0, B / 2, hole.c * (2 + chi) / 4, hole.e * evaluate_polynomial([8, 9, 3], chi) / 8]
    # The two terms with A take the fit of erfc.
    exponent = hole.decay + select(w - MAX_SCREENING, 2.0, ERFC_EXPONENT) * w * w
    averages = average_lorentzian(exponent / LORENTZIAN, is_small=not omega)
    total = averages[2] * LORENTZIAN / exponent - log1p(D / exponent)
    w = select(w - MAX_SCREENING, 0.0, w)
    damped, undamped = w / sqrt(D + exponent), w / sqrt(exponent)
    for k, coefficient in enumerate(ERFC_POLYNOMIAL, 1):
        total += coefficient * gamma(k / 2) * (damped**k - undamped**k * averages[k])
    return -8 / 9 * (A / 2 * total + evaluate_polynomial(terms, ratio))


def _compute_pbe_tail(radius: float, density: Density) -> Value:
    """The hole beyond `radius`, in Angstrom: Guidon, Hutter and VandeVondele, JCTC 5, 3010 (2009)."""
    hole, y2 = _build_hole(_limit_gradient(sqrt(density.s2))), (radius / Bohr * density.k_fermi) ** 2
    exponent = D + hole.decay
    damped, undamped, shifted = (
        average_lorentzian(x)[2] / x
        for x in (exponent * y2, hole.decay * y2, hole.decay * (y2 + 1 / LORENTZIAN))
    )
    terms = [A * damped, B + y2 * (hole.c + y2 * hole.e), hole.c + 2 * y2 * hole.e, 2 * hole.e]
    total = exp(-D * y2) * evaluate_polynomial(terms, 1 / exponent) + A * (shifted - undamped)
    return -4 / 9 * exp(-hole.decay * y2) * total


def _attenuate(omega: float, density: Density, name: str) -> Value:
    """Iikura, Tsuneda, Yanai and Hirao, J. Chem. Phys. 115, 3540 (2001)."""
    factor = ENHANCEMENT_FACTORS[name](density)
    return factor * compute_attenuation((density.k_fermi / omega) ** 2 / factor) if omega else factor


def _compute_wb97x(omega: float, density: Density) -> Value:
    """Chai and Head-Gordon, J. Chem. Phys. 128, 084106 (2008)."""
    x2 = 0.004 * X2_PER_S2 * density.s2
    return _attenuate(omega, density, "lda_x") * evaluate_polynomial(WB97X_EXCHANGE, x2 / (1 + x2))


# libxc has the first three.
SEPARATED_FACTORS: dict[str, Callable[..., Value]] = {
    "lda_x_erf": partial(_attenuate, name="lda_x"),
    "gga_x_ityh": partial(_attenuate, name="gga_x_b88"),
    "gga_x_wpbeh": partial(_compute_screened_pbe, limit_gradient=_limit_gradient_softly),
    "gga_x_xwpbe": partial(_compute_screened_pbe, limit_gradient=_limit_gradient),
    "gga_x_pbe_tail": _compute_pbe_tail,
    "gga_x_wb97x": _compute_wb97x,
}
DEFAULT_PARAMETERS = {"lda_x_erf": 0.3, "gga_x_ityh": 0.2, "gga_x_wpbeh": 0.0}  # those of libxc
