"""The &KPOINTS section of a CP2K input."""

from typing import Any

import numpy as np

from lsdft.io.cp2k.syntax import Line, Section, parse_expression
from lsdft.io.text import parse_int

VALUE_COUNTS = {"NONE": 0, "GAMMA": 0, "MONKHORST-PACK": 3, "MACDONALD": 6}
SHIFT_TOLERANCE = 1e-5  # in steps of the mesh


def read_kpoints(section: Section) -> dict[str, Any]:
    """Return the keywords of `Settings`. Without a mesh, CP2K samples the Gamma point."""
    line, wavefunctions = section.get_keyword("SCHEME"), section.get_keyword("WAVEFUNCTIONS")
    is_real = wavefunctions and wavefunctions.parse_choice({"REAL": True, "COMPLEX": False})
    value_count = line and Line(line.location, line.tokens[:2]).parse_choice(VALUE_COUNTS)
    if not (line and value_count):
        return {"kpoints": 1}
    values = line.parse_values(parse_expression, value_count, start=2)
    counts = np.array(
        Line(line.location, line.tokens[:5]).parse_values(lambda x: parse_int(x, 1), 3, start=2)
    )
    # The points are (2 i - n - 1) / (2 n) for i from 1 to n, plus MacDonald's shift in reciprocal vectors.
    half_steps = 1 + counts + 2 * counts * np.array(values[3:] or [0.0] * 3)
    if abs(half_steps - half_steps.round()).max() > 2 * SHIFT_TOLERANCE:
        raise line.make_error("only MACDONALD shifts by multiples of half a step of the mesh are supported")
    shifts = half_steps.round() % 2 / 2
    if wavefunctions and is_real and (counts * (1 + 2 * shifts)).max() > 2:
        raise wavefunctions.make_error("WAVEFUNCTIONS REAL is not valid for this mesh. Use COMPLEX")
    return {"kpoints": tuple(counts.tolist()), "kpoint_shift": tuple(shifts.tolist())}
