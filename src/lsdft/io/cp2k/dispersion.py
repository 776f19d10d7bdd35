"""The &VDW_POTENTIAL section of a CP2K input."""

import math
from typing import Any

from lsdft.io.cp2k.syntax import Section
from lsdft.io.cp2k.units import LENGTHS
from lsdft.system.dispersion_parameters import THREE_BODY_CUTOFF, get_parameter_key

VARIANTS = {"DFTD3": "d3", "DFTD3(BJ)": "d3bj", "DFTD4": "d4"}
DEFAULT_R_CUTOFF = 20 * LENGTHS["BOHR"]


def read_dispersion(section: Section, xc: str) -> dict[str, Any]:
    """Return the keywords of `Settings`. CP2K's sums end at twice the cutoff radii of its input."""
    potential_type = section.get_keyword("POTENTIAL_TYPE", "DISPERSION_FUNCTIONAL")
    if not (potential_type and potential_type.parse_choice({"NONE": False, "PAIR_POTENTIAL": True})):
        section.sections.clear()
        return {"dispersion": "none"}
    pair = section["PAIR_POTENTIAL"]
    type_line, reference = pair.get_keyword("TYPE"), pair.get_keyword("REFERENCE_FUNCTIONAL")
    variant = type_line.parse_choice(VARIANTS) if type_line else "d3"
    if not reference:
        raise potential_type.make_error(
            "&PAIR_POTENTIAL needs REFERENCE_FUNCTIONAL. Explicit damping parameters are not supported"
        )
    if get_parameter_key(reference.parse_str()) != get_parameter_key(xc):
        raise reference.make_error(
            f"REFERENCE_FUNCTIONAL {reference.parse_str()[:40]} is not supported with the functional "
            f"{xc.upper()}. Give that name"
        )
    line = pair.get_keyword("R_CUTOFF", "D3_CUTOFF", "D4_3B_CUTOFF")
    cutoff = 2 * (line.parse_float(LENGTHS) if line else DEFAULT_R_CUTOFF)
    has_c9_term = pair.parse_bool("CALCULATE_C9_TERM")
    if variant == "d4":
        return {"dispersion": variant, "dispersion_cutoff": _read_d4_cutoff(pair, cutoff)}
    if has_c9_term and (line := pair.get_keyword("REFERENCE_C9_TERM")) and line.parse_bool():
        raise line.make_error(
            "REFERENCE_C9_TERM is not supported. Remove it, to get C9 from the actual coordination numbers"
        )
    return {"dispersion": variant + "atm" * has_c9_term, "dispersion_cutoff": cutoff}


def _read_d4_cutoff(pair: Section, three_body_cutoff: float) -> float:
    """Return the cutoff radius of the pairs, which must imply that of the triples."""
    line, limit = pair.get_keyword("D4_CUTOFF"), THREE_BODY_CUTOFF * LENGTHS["BOHR"]
    cutoff = 2 * (line.parse_float(LENGTHS) if line else DEFAULT_R_CUTOFF)
    if not math.isclose(min(cutoff, limit), min(three_body_cutoff, limit), rel_tol=1e-4):
        raise pair.heading.make_error("D4_CUTOFF and R_CUTOFF must be equal, unless both are 20 bohr or more")
    return cutoff
