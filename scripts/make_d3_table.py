"""Make lsdft's table of D3 reference data and damping parameters from the dftd3 package.

Run `python scripts/make_d3_table.py` on Linux. The package's C API does not expose the reference data, so
this script reads them through the symbols of its Fortran modules.
"""

import ctypes
import json
import tomllib
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

from dftd3 import _libdftd3

from lsdft.system.dispersion_parameters import MAX_ATOMIC_NUMBER, get_parameter_key

OUTPUT_PATH = Path(__file__).parents[1] / "src" / "lsdft" / "data" / "d3.json"
LIBRARY = ctypes.CDLL(_libdftd3.__file__)
MAX_REFERENCE_COUNT = 7
CREDIT = [
    "S. Grimme, J. Antony, S. Ehrlich and H. Krieg, J. Chem. Phys. 132, 154104 (2010)",
    "S. Grimme, S. Ehrlich and L. Goerigk, J. Comput. Chem. 32, 1456 (2011)",
    f"The numbers as distributed with s-dftd3 {version('dftd3')}, which cites each functional's source",
]
# The name in the package, and the order of the parameters.
DAMPINGS = {"d3": ("zero", ("s6", "s8", "rs6", "rs8")), "d3bj": ("bj", ("s6", "s8", "a1", "a2"))}


def call_fortran(module: str, name: str, *integers: int) -> float:
    function = getattr(LIBRARY, f"__{module}_MOD_{name}")
    function.restype = ctypes.c_double
    return function(*(ctypes.byref(ctypes.c_int(value)) for value in integers))


def read_element(number: int) -> dict[str, Any]:
    counts = (ctypes.c_int * MAX_ATOMIC_NUMBER).in_dll(LIBRARY, "__dftd3_reference_MOD_number_of_references")
    array_type = ctypes.c_double * MAX_REFERENCE_COUNT * MAX_ATOMIC_NUMBER
    coordination = array_type.in_dll(LIBRARY, "__dftd3_reference_MOD_reference_cn")[number - 1]
    partners = range(1, number + 1)
    return {
        "coordination": coordination[: counts[number - 1]],
        "covalent_radius": call_fortran("mctc_data_covrad", "get_covalent_rad_num", number),
        "ratio": call_fortran("dftd3_data_r4r2", "get_r4r2_val_num", number),
        "pair_radii": [
            call_fortran("dftd3_data_vdwrad", "get_vdw_rad_pair_num", number, x) for x in partners
        ],
        "c6": [
            [
                [
                    call_fortran("dftd3_reference", "get_c6", row + 1, column + 1, number, partner)
                    for column in range(counts[partner - 1])
                ]
                for row in range(counts[number - 1])
            ]
            for partner in partners
        ],
    }


def read_damping() -> dict[str, dict[str, list[float]]]:
    """Parameter sets with another exponent than the standard one are omitted."""
    table = tomllib.loads((files("dftd3") / "parameters.toml").read_text())
    defaults = table["default"]["parameter"]["d3"]
    return {
        get_parameter_key(xc): {
            variant: [float((defaults[name] | entry["d3"][name]).get(key, 0)) for key in keys]
            for variant, (name, keys) in DAMPINGS.items()
            if name in entry["d3"] and entry["d3"][name].get("alp", 14) == 14
        }
        for xc, entry in table["parameter"].items()
    }


if __name__ == "__main__":
    call_fortran("dftd3_reference", "init_reference_c6")
    damping = ",\n".join(f'"{xc}": {json.dumps(entry)}' for xc, entry in read_damping().items())
    entries = map(read_element, range(1, MAX_ATOMIC_NUMBER + 1))
    elements = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in entries)
    credit = json.dumps(CREDIT, indent=1)
    OUTPUT_PATH.write_text(
        f'{{"credit": {credit},\n"damping": {{\n{damping}\n}},\n"elements": [\n{elements}\n]}}\n'
    )
