"""The reference data and damping parameters of D3, and the names under which D3 and D4 list functionals."""

import json
import re
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lsdft.errors import InputError

# In bohr. These are the defaults of the authors' libraries.
PAIR_CUTOFF, THREE_BODY_CUTOFF = 60.0, 40.0
D3_COORDINATION_CUTOFF, D4_COORDINATION_CUTOFF = 40.0, 30.0
MAX_ATOMIC_NUMBER = 103
KEY_ALIASES = {"bp86": "bp", "b3lyp5": "b3lyp", "hse06cp2k": "hse06"}
PBE0_WITH_TAIL = r"gga_c_pbe\+0\.75\*gga_x_pbe\+0\.25\*gga_x_pbe_tail\([\d.]+\)\+0\.25\*hf"


class D3Damping(NamedTuple):
    """The factors of the C6 and C8 terms. `first` and `second` are a1 and a2, or s_r,6 and s_r,8."""

    s6: float
    s8: float
    first: float
    second: float
    is_rational: bool


class D3References(NamedTuple):
    """Arrays over elements, in atomic units. `coordination` is negative for the unused references."""

    coordination: NDArray[np.float64]  # (element, reference)
    c6: NDArray[np.float64]  # (element, element, reference, reference)
    covalent_radii: NDArray[np.float64]  # scaled by 4/3
    multipole_ratios: NDArray[np.float64]  # C8 / C6 of a pair is three times the product of two of these
    pair_radii: NDArray[np.float64]  # (element, element), of the zero damping


def get_parameter_key(xc: str) -> str:
    """libxc's name of a whole functional, such as gga_xc_b97_d, counts without its prefix."""
    key = "pbe0" if re.fullmatch(PBE0_WITH_TAIL, xc) else re.sub(r"^(hyb_)?m?gga_xc_|[-_]", "", xc.lower())
    return KEY_ALIASES.get(key, key)


@cache
def _load_table() -> Any:
    return json.loads((files("lsdft") / "data" / "d3.json").read_bytes())


def find_d3_damping(xc: str, is_rational: bool) -> D3Damping:
    entry = _load_table()["damping"].get(get_parameter_key(xc), {})
    name, other_name = ("d3bj", "d3") if is_rational else ("d3", "d3bj")
    if name not in entry:
        remedy = f"--dispersion {other_name}" if other_name in entry else "another --xc, such as pbe"
        raise InputError(f"The dispersion {name} has no parameters for the functional {xc}. Use {remedy}.")
    return D3Damping._make((*entry[name], is_rational))


def load_d3_references(numbers: list[int]) -> D3References:
    """Return the data of the elements with the atomic `numbers`, up to `MAX_ATOMIC_NUMBER`."""
    entries, count = [_load_table()["elements"][number - 1] for number in numbers], len(numbers)
    size = max(len(entry["coordination"]) for entry in entries)
    coordination = np.full((count, size), -1.0)
    c6, pair_radii = np.zeros((count, count, size, size)), np.zeros((count, count))
    for i, entry in enumerate(entries):
        coordination[i, : len(entry["coordination"])] = entry["coordination"]
        for j, number in enumerate(numbers):
            if number <= numbers[i]:  # an entry holds its pairs with the lighter elements
                block = np.array(entry["c6"][number - 1])
                c6[i, j, : len(block), : block.shape[1]] = block
                c6[j, i] = c6[i, j].T
                pair_radii[i, j] = pair_radii[j, i] = entry["pair_radii"][number - 1]
    radii, ratios = (np.array([entry[key] for entry in entries]) for key in ("covalent_radius", "ratio"))
    return D3References(coordination, c6, radii, ratios, pair_radii)
