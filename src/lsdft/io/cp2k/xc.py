"""The &XC section of a CP2K input: the functional and its exact exchange."""

import math
from dataclasses import astuple
from pathlib import Path
from typing import Any

from lsdft.errors import InputError
from lsdft.io.cp2k.dispersion import read_dispersion
from lsdft.io.cp2k.syntax import Line, Section
from lsdft.io.cp2k.units import LENGTHS
from lsdft.xc.exchange_mixing import ExchangeMixing
from lsdft.xc.functionals import Functional, get_functional
from lsdft.xc.libxc import find_libxc_functional

LIBXC_PREFIXES = ("LDA_", "GGA_", "MGGA_", "HYB_")
# The sections that a shortcut enables, and the scale factors that it sets, whatever the input says.
SHORTCUTS: dict[str, dict[str, dict[str, float]]] = {
    "PADE": {"PADE": {}},
    "LDA": {"PADE": {}},
    "PBE": {"PBE": {}},
    "BLYP": {"BECKE88": {}, "LYP": {}},
    "BP": {"BECKE88": {}, "P86C": {}},
    "OLYP": {"OPTX": {}, "LYP": {}},
    "HCTH120": {"HCTH": {"PARAMETER_SET": 120}},
    "TPSS": {"TPSS": {}},
    "PBE0": {"PBE": {"SCALE_X": 0.75, "SCALE_C": 1.0}},
    "B3LYP": {
        "BECKE88": {"SCALE_X": 0.72},
        "LYP": {"SCALE_C": 0.81},
        "VWN": {"SCALE_C": 0.19},
        "XALPHA": {"SCALE_X": 0.08},
    },
    "NONE": {},
    "NO_SHORTCUT": {},
}
SHORTCUT_FRACTIONS = {"PBE0": 0.25, "B3LYP": 0.2}
MIXING_TOLERANCE = 1e-6
# The components of CP2K's own sections, by the keyword that scales each.
COMPONENTS = {
    "PADE": {"": "lda_xc_teter93"},
    "XALPHA": {"SCALE_X": "lda_x"},
    "BECKE88": {"SCALE_X": "gga_x_b88"},
    "OPTX": {"SCALE_X": "gga_x_optx"},
    "LYP": {"SCALE_C": "gga_c_lyp"},
    "P86C": {"SCALE_C": "gga_c_p86_ft"},
    "TPSS": {"SCALE_X": "mgga_x_tpss", "SCALE_C": "mgga_c_tpss"},
}
# The same for sections with a range parameter, which replaces {}. Each keyword scales a sum.
SEPARATED_COMPONENTS = {
    "XWPBE": {"SCALE_X": {"gga_x_xwpbe({})": 1}, "SCALE_X0": {"gga_x_xwpbe(0)": 1}},
    "BECKE88_LR": {"SCALE_X": {"gga_x_b88": 1, "gga_x_ityh({})": -1}},
    "PBE_HOLE_T_C_LR": {"SCALE_X": {"gga_x_pbe_tail({})": 1}},
}
# The same for sections with a keyword that selects a variant. The first variant is the default.
VARIANTS = {
    "PBE": (
        "PARAMETRIZATION",
        {
            "ORIG": {"SCALE_X": "gga_x_pbe", "SCALE_C": "gga_c_pbe"},
            "REVPBE": {"SCALE_X": "gga_x_pbe_r", "SCALE_C": "gga_c_pbe"},
            "PBESOL": {"SCALE_X": "gga_x_pbe_sol", "SCALE_C": "gga_c_pbe_sol"},
        },
    ),
    "PW92": ("PARAMETRIZATION", {"ORIGINAL": {"SCALE": "lda_c_pw"}}),
    "PZ81": ("PARAMETRIZATION", {"ORIGINAL": {"SCALE_C": "lda_c_pz"}}),
    "VWN": ("FUNCTIONAL_TYPE", {"VWN5": {"SCALE_C": "lda_c_vwn"}, "VWN3": {"SCALE_C": "lda_c_vwn_rpa"}}),
    "HCTH": ("PARAMETER_SET", {x: {"": f"gga_xc_hcth_{x}"} for x in ("120", "407")}),
}


def read_xc(section: Section, periodic: bool, path: Path) -> dict[str, Any]:
    """Return the keywords of `Settings` that `section` specifies."""
    parts, exchange = section["XC_FUNCTIONAL"], section["HF"]
    if not parts:
        raise InputError(f"{path} has no &XC_FUNCTIONAL. Add one, such as &XC_FUNCTIONAL PBE.")
    functional = _read_functional(parts, exchange)
    settings = {"xc": functional.name, **read_dispersion(section["VDW_POTENTIAL"], functional.name)}
    if not functional.uses_gradient:
        for grid in section.sections:
            grid.get_keywords("XC_DERIV")
    potential = exchange["INTERACTION_POTENTIAL"]
    potential_type, radius = potential.get_keyword("POTENTIAL_TYPE"), potential.get_keyword("CUTOFF_RADIUS")
    if not functional.exchange_mixing.long_range:
        return settings
    if potential_type and potential_type.parse_str().upper() in ("TRUNCATED", "MIX_CL_TRUNC"):
        settings["truncation_radius"] = radius and radius.parse_float(LENGTHS)
    elif periodic:
        required = "MIX_CL_TRUNC" if functional.exchange_mixing.omega else "TRUNCATED"
        raise (exchange or parts).heading.make_error(
            f"exact exchange in a periodic cell needs POTENTIAL_TYPE {required} in &HF, "
            "&INTERACTION_POTENTIAL"
        )
    return settings


def _read_float(section: Section, keyword: str, default: float) -> float:
    return line.parse_float() if (line := section.get_keyword(keyword)) else default


def _read_mixing(potential: Section, fraction: float) -> ExchangeMixing:
    """Return the operator of &INTERACTION_POTENTIAL. As in CP2K, a type ignores the others' keywords."""
    coulomb, erf = (_read_float(potential, name, 1.0) for name in ("SCALE_COULOMB", "SCALE_LONGRANGE"))
    weights = {
        "COULOMB": (1.0, 0.0),
        "TRUNCATED": (1.0, 0.0),
        "SHORTRANGE": (1.0, -1.0),
        "LONGRANGE": (0.0, 1.0),
    }
    weights |= dict.fromkeys(["MIX_CL", "MIX_CL_TRUNC"], (coulomb, erf))
    line, omega = potential.get_keyword("POTENTIAL_TYPE"), _read_float(potential, "OMEGA", 0.0)
    coulomb, erf = line.parse_choice(weights) if line else weights["COULOMB"]
    if not (erf and fraction):
        return ExchangeMixing(fraction * coulomb, fraction * coulomb)
    if line and omega <= 0:
        raise line.make_error(f"POTENTIAL_TYPE {line.parse_str().upper()} needs a positive OMEGA")
    return ExchangeMixing(fraction * coulomb, fraction * (coulomb + erf), omega)


def _describe_mixing(mixing: ExchangeMixing) -> str:
    if not mixing.omega:
        return f"the FRACTION {mixing.short_range:g} of exact exchange"
    return (
        f"the fractions {mixing.short_range:g} of short-range and {mixing.long_range:g} of long-range exact "
        f"exchange with OMEGA {mixing.omega:g}"
    )


def _read_functional(section: Section, exchange: Section) -> Functional:
    heading = section.heading
    shortcut = heading.parse_str().upper() if heading.values else "NO_SHORTCUT"
    presets = heading.parse_choice(SHORTCUTS) if heading.values else {}
    # With a shortcut, other sections stay unread, which rejects them: CP2K would add them to it.
    names = list(presets)
    if shortcut == "NO_SHORTCUT":
        names = [part.heading.name for part in section.sections if part.is_enabled]
    terms = [term for name in names for term in _read_terms(section[name], presets.get(name, {}))]

    line = exchange.get_keyword("FRACTION")
    fraction = line.parse_float() if line else SHORTCUT_FRACTIONS.get(shortcut, float(bool(exchange)))
    mixing = _read_mixing(exchange["INTERACTION_POTENTIAL"], fraction)
    # CP2K takes the exact exchange of a libxc hybrid from &HF alone.
    expected = included = _find_functional(terms, heading).exchange_mixing if terms else ExchangeMixing()
    if shortcut in SHORTCUT_FRACTIONS:
        expected = ExchangeMixing(SHORTCUT_FRACTIONS[shortcut], SHORTCUT_FRACTIONS[shortcut])
    if expected and math.dist(astuple(mixing), astuple(expected)) > MIXING_TOLERANCE:
        actual = _describe_mixing(mixing) if mixing.omega or expected.omega else f"{mixing.short_range:g}"
        raise (line or (exchange or section).heading).make_error(
            f"the functional has {_describe_mixing(expected)} in &HF, and {actual} is not "
            "supported. For another fraction, give the sections of its parts with their scale factors"
        )
    if not (terms or mixing):
        raise heading.make_error(
            "there is no semilocal functional, so the FRACTION 0 is not supported in &HF"
        )
    if not included:
        terms += [
            ("hf", mixing.long_range),
            (f"sr_hf({mixing.omega:.15f})", mixing.short_range - mixing.long_range),
        ]
    return _find_functional(terms, line or heading)


def _find_functional(terms: list[tuple[str, float]], line: Line) -> Functional:
    try:
        return get_functional("+".join(f"{weight:.15f}*{name}" for name, weight in terms))
    except InputError as error:
        raise line.make_error(str(error).removesuffix(".")) from error


def _read_libxc_component(part: Section) -> str:
    """_OMEGA can have any value. Other parameters must have their defaults."""
    name, omega = part.heading.name.lower(), part.get_keyword("_OMEGA")
    for line in part.lines:
        if line.name.startswith("_") and line is not omega:
            try:
                default = find_libxc_functional(name).parameters.get(line.name.lower())
            except InputError as error:
                raise line.make_error(str(error).removesuffix(".")) from error
            if default is not None and not math.isclose(_read_float(part, line.name, default), default):
                raise line.make_error(f"{line.name} is supported only at its default, {default:g}")
    return f"{name}({omega.parse_float():.15f})" if omega else name


def _read_terms(part: Section, presets: dict[str, float]) -> list[tuple[str, float]]:
    """Return the components of a subsection of &XC_FUNCTIONAL, and their weights."""
    name = part.heading.name
    if part and not part.is_enabled:
        raise part.heading.make_error(f"turning &{name} off is not supported")
    for keyword, value in presets.items():
        if (line := part.get_keyword(keyword)) and not math.isclose(line.parse_float(), value):
            raise line.make_error(f"the shortcut sets {keyword} to {value:g}. Remove one of them")
    if name in SEPARATED_COMPONENTS:
        if name == "PBE_HOLE_T_C_LR":
            parameter = (
                line.parse_float(LENGTHS) if (line := part.get_keyword("CUTOFF_RADIUS")) else LENGTHS["BOHR"]
            )
        else:
            parameter = _read_float(part, "OMEGA", 1.0)
        return [
            (
                component.format(f"{parameter:.15f}"),
                sign * _read_float(part, keyword, float(keyword == "SCALE_X")),
            )
            for keyword, signs in SEPARATED_COMPONENTS[name].items()
            for component, sign in signs.items()
        ]
    if name in VARIANTS:
        line, variants = part.get_keyword(VARIANTS[name][0]), VARIANTS[name][1]
        components = line.parse_choice(variants) if line else next(iter(variants.values()))
    elif name in COMPONENTS:
        components = COMPONENTS[name]
    elif name.startswith(LIBXC_PREFIXES):
        components = {"SCALE": _read_libxc_component(part)}
    else:
        raise part.heading.make_error(
            f"the functional &{name[:40]} is not supported. Use one of libxc's sections, or "
            + ", ".join(
                f"&{supported}" for supported in sorted([*COMPONENTS, *SEPARATED_COMPONENTS, *VARIANTS])
            )
        )
    line = part.get_keyword("XA") if name == "XALPHA" else None
    factor, terms = 1.5 * line.parse_float() if line else 1.0, []
    for keyword, component in components.items():
        terms.append((component, factor * _read_float(part, keyword, presets.get(keyword, 1.0))))
    return terms
