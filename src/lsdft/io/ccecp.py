"""The correlation-consistent effective core potentials (ccECPs), and their basis sets."""

import json
import re
from functools import cache
from importlib.resources import files
from typing import Any

from lsdft.errors import InputError
from lsdft.system.basis_set import ExponentSet
from lsdft.system.core_potential import CorePotential

CCECP = "CCECP"


@cache
def _load_table() -> Any:
    return json.loads((files("lsdft") / "data" / "ccecp.json").read_bytes())["entries"]


def _get_entry(element: str) -> Any:
    if element not in _load_table():
        raise InputError(
            f"There is no ccECP for {element}. Choose another --basis, or give {element} its own basis and "
            f"pseudopotential under [kinds.{element}] in a settings file."
        )
    return _load_table()[element]


def find_ccecp_basis_name(name: str, potential_name: str | None) -> str | None:
    """Return the table's spelling if `name` means a ccECP set. With ccECPs, cc-pVDZ needs no prefix."""
    match = re.fullmatch(r"(CCECP)?(AUG)?CCPV(\w)Z", re.sub("[-_ ]", "", name.upper()))
    if match and (match[1] or (potential_name or "").upper() == CCECP):
        return f"{CCECP}-{'AUG-' * bool(match[2])}CC-PV{match[3]}Z"
    return name.upper() if name.upper().startswith(CCECP) else None


def load_ccecp_basis(element: str, name: str) -> list[ExponentSet]:
    names = [key for key in _get_entry(element) if key != CCECP]
    if name not in names:
        raise InputError(f"There is no basis set {name} for {element}. Try --basis with: {', '.join(names)}.")
    return [ExponentSet(*group) for group in _get_entry(element)[name]]


def load_ccecp(element: str) -> CorePotential:
    entry = _get_entry(element)[CCECP]
    return CorePotential.from_rows(
        entry["core_electron_count"], {int(k): x for k, x in entry["rows"].items()}
    )
