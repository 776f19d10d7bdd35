"""The symmetry operators that a CIF block states, as affine matrices on fractional coordinates."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from ase.cell import Cell

if TYPE_CHECKING:
    import gemmi

METRIC_TOLERANCE = 0.01  # relative; refined cell parameters need not be exactly symmetric
ORIGIN_SUFFIX = re.compile(r"[\s,(]*ORIGIN\s*(?:CHOICE)?\s*([12])\)?$|\s*:\s*([12])$|[\s:]*([SZ])$")


def build_seitz_matrices(operators: Iterable["gemmi.Op"]) -> np.ndarray:
    return np.array([operator.wrap().float_seitz() for operator in operators])


def parse_operators(triplets: list[str]) -> np.ndarray:
    """Return the distinct operators of triplets such as -x,y+1/2,z, with the identity first."""
    import gemmi

    operators = {}
    for triplet in ["x,y,z", *triplets]:
        try:
            operator = gemmi.Op(triplet).wrap()
        except RuntimeError as error:
            raise ValueError(f"the symmetry operator '{triplet[:40]}' is invalid: {error}") from error
        operators[operator.triplet()] = operator
    for first in operators.values():
        for second in operators.values():
            if (product := (first * second).triplet()) not in operators:
                raise ValueError(
                    f"the symmetry operators are not a group: they lack {product}. Check the list"
                )
    return build_seitz_matrices(operators.values())


def preserves_metric(operators: np.ndarray, cell: Cell) -> bool:
    metric, rotations = cell.array @ cell.array.T, operators[:, :3, :3]
    deviation = abs(rotations.transpose(0, 2, 1) @ metric @ rotations - metric)
    return bool((deviation <= METRIC_TOLERANCE * np.outer(cell.lengths(), cell.lengths())).all())


def find_group_settings(symbol: str, origin: str, cell: Cell) -> list["gemmi.SpaceGroup"]:
    """Return the settings of a Hermann-Mauguin `symbol` or a number that preserve the metric of `cell`.

    There are two if the group has two origin choices, and neither `symbol` nor `origin` selects one.
    """
    import gemmi

    name = symbol.upper().strip()
    if suffix := ORIGIN_SUFFIX.search(name):
        name, origin = name[: suffix.start()], "".join(suffix.groups("")).translate(str.maketrans("SZ", "12"))
    name = re.sub(r"[()_]", "", name)
    alpha, _, gamma = cell.angles()
    group = gemmi.find_spacegroup_by_name(name, alpha, gamma)
    group = group or gemmi.find_spacegroup_by_name(_shorten_symbol(name), alpha, gamma)
    table = list(gemmi.spacegroup_table())
    if group is None or group.crystal_system_str() == "monoclinic":
        # With a short monoclinic symbol, the cell determines the unique axis.
        candidates = [group] if group else []
        candidates += [g for g in table if re.sub(r" 1\b| ", "", g.hm).upper() == name.replace(" ", "")]
    elif group.ext in ("1", "2"):
        choices = [origin] if origin in ("1", "2") else ["1", "2"]
        candidates = [g for g in table if g.hm == group.hm and g.ext in choices]
    else:
        candidates = [g for g in table if g.hm == group.hm] if name.isdecimal() else [group]
    settings = [g for g in candidates if preserves_metric(build_seitz_matrices(g.operations()), cell)]
    if not settings:
        reason = "is incompatible with the cell parameters" if candidates else "is unknown"
        raise ValueError(f"the space group '{symbol[:40]}' {reason}. Correct it, or list the operators")
    return settings if settings[0].ext in ("1", "2") else settings[:1]


def _shorten_symbol(name: str) -> str:
    """Return P n m a for the full symbol P 21/n 21/m 21/a, which is not in gemmi's table."""
    tokens = name.split()
    is_uniaxial = len(tokens) == 4 and tokens[1][0] in "46" and "3" not in tokens[2]
    start = 2 if is_uniaxial else 1
    return " ".join(tokens[:start] + [token.rpartition("/")[2] for token in tokens[start:]])
