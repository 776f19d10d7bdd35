"""A static &EFIELD."""

import numpy as np
from ase.units import Bohr, Hartree

from lsdft.io.cp2k.syntax import Section


def read_electric_field(section: Section) -> list[float]:
    """Return the field in V/Angstrom. Outside real-time runs, INTENSITY is in atomic units.

    CP2K does not normalise POLARISATION here.
    """
    if line := section.get_keyword("ENVELOP"):
        line.parse_choice({"CONSTANT": None})
    intensity = line.parse_float() if (line := section.get_keyword("INTENSITY")) else 0.0
    direction = line.parse_floats(3) if (line := section.get_keyword("POLARISATION")) else [0.0, 0.0, 1.0]
    return (intensity * Hartree / Bohr * np.array(direction)).tolist()
