"""The section &AUXILIARY_DENSITY_MATRIX_METHOD of a CP2K input."""

from typing import Any

from lsdft.io.cp2k.syntax import Section
from lsdft.xc.functionals import Functional, get_functional

SECTION_NAME = "AUXILIARY_DENSITY_MATRIX_METHOD"
# By whether the charge is constrained, the matrix is purified, and the correction is scaled.
METHODS = {
    (False, True, False): "admm1",
    (False, False, False): "admm2",
    (True, False, False): "admmq",
    (True, False, True): "admms",
    (False, False, True): "admmp",
}
# The keyword of each of those three properties, and its values. The first value is the default.
METHOD_KEYWORDS = {
    "METHOD": {"BASIS_PROJECTION": False, "CHARGE_CONSTRAINED_PROJECTION": True},
    "ADMM_PURIFICATION_METHOD": {
        **dict.fromkeys(("MO_DIAG", "MO_NO_DIAG", "CAUCHY", "CAUCHY_SUBSPACE", "MCWEENY"), True),
        **dict.fromkeys(("NONE", "NONE_DM"), False),
    },
    "EXCH_SCALING_MODEL": {"NONE": False, "MERLOT": True},
}
CORRECTIONS = {
    **dict.fromkeys(("DEFAULT", "DEFAULT_LIBXC"), "hole"),
    **dict.fromkeys(("PBEX", "PBEX_LIBXC"), "gga_x_pbe"),
    **dict.fromkeys(("OPTX", "OPTX_LIBXC"), "gga_x_optx"),
    **dict.fromkeys(("BECKE88X", "BECKE88X_LIBXC"), "gga_x_b88"),
    "LDA_X_LIBXC": "lda_x",
    "NONE": "none",
}
OPTX_PARAMETERS = {"OPTX_A1": 1.05151, "OPTX_A2": 1.43169, "OPTX_GAMMA": 0.006}
MAX_FILTER = 1e-5


def read_admm(dft: Section, xc: str) -> dict[str, Any]:
    """Return the keywords of `Settings`, except the basis set. Without exact exchange, there are none."""
    section, functional = dft[SECTION_NAME], get_functional(xc)
    if not (section.is_enabled and functional.exact_exchange):
        dft.drop_sections(SECTION_NAME)
        return {}
    for keyword, default in OPTX_PARAMETERS.items():
        if (line := section.get_keyword(keyword)) and abs(line.parse_float() - default) > 1e-9:
            raise line.make_error(f"{keyword} {line.parse_float():g} is not supported. Give {default:g}")
    if (line := section.get_keyword("EPS_FILTER")) and line.parse_float() > MAX_FILTER:
        raise line.make_error(
            f"EPS_FILTER {line.parse_float():g} is not supported. Give {MAX_FILTER:g} or less"
        )
    correction = _read_correction(section, dft["XC"]["HF"], functional)
    return {"admm_method": _read_method(section), "admm_correction": correction}


def _read_method(section: Section) -> str:
    """ADMM_TYPE overrides the other keywords."""
    lines = [section.get_keyword(keyword) for keyword in METHOD_KEYWORDS]
    types = {"NONE": None} | {name.upper(): name for name in METHODS.values()}
    if (line := section.get_keyword("ADMM_TYPE")) and (name := line.parse_choice(types)):
        return name
    is_constrained, is_purified, is_scaled = (
        line.parse_choice(choices) if line else next(iter(choices.values()))
        for line, choices in zip(lines, METHOD_KEYWORDS.values(), strict=True)
    )
    if (key := (is_constrained, is_purified, is_scaled)) not in METHODS:
        raise section.heading.make_error(
            "CHARGE_CONSTRAINED_PROJECTION and EXCH_SCALING_MODEL MERLOT need ADMM_PURIFICATION_METHOD NONE"
        )
    return METHODS[key]


def _read_correction(section: Section, exchange: Section, functional: Functional) -> str:
    line = section.get_keyword("EXCH_CORRECTION_FUNC")
    name = line.parse_choice(CORRECTIONS) if line else "hole"
    operator = exchange["INTERACTION_POTENTIAL"].get_keyword("POTENTIAL_TYPE")
    operator_name = operator.parse_str().upper() if operator else "COULOMB"
    if name == "hole" and operator_name == "COULOMB":
        return "gga_x_pbe"
    if line and line.parse_str().upper() == "DEFAULT_LIBXC":
        raise line.make_error(
            f"DEFAULT_LIBXC is not supported with POTENTIAL_TYPE {operator_name}. Use DEFAULT"
        )
    if name in ("hole", "none") or not operator_name.startswith("MIX"):
        return name
    # CP2K scales a named correction by FRACTION, without SCALE_COULOMB and SCALE_LONGRANGE.
    fraction = line.parse_float() if (line := exchange.get_keyword("FRACTION")) else 1.0
    return f"{fraction / functional.exact_exchange:.15f}*{name}"
