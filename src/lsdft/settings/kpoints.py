"""The options that describe a k-point mesh."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from lsdft.errors import InputError

AUTO = "auto"
MESH_OPTIONS = ("kpoints", "kpoint_shift")  # `Settings` parses them, from strings too
MAX_KPOINTS = 10**6

MeshSizes = tuple[int, int, int]
MeshShift = tuple[float, float, float]
GAMMA: MeshSizes = (1, 1, 1)
NO_SHIFT: MeshShift = (0.0, 0.0, 0.0)


def _parse_numbers(value: Any) -> list[float]:
    """Return the numbers of a scalar, a sequence or a string, or none if `value` is not numeric."""
    tokens = value.lower().replace(",", " ").replace("x", " ").split() if isinstance(value, str) else value
    try:
        return np.array(tokens, float).ravel().tolist()
    except (TypeError, ValueError):
        return []


def normalise_kpoints(value: Any) -> str | int | MeshSizes:
    """Return `AUTO`, one size for all periodic axes, or a size for each axis."""
    if isinstance(value, str) and value.strip().lower() == AUTO:
        return AUTO
    sizes = _parse_numbers(value)
    if len(sizes) not in (1, 3) or not all(size >= 1 and size % 1 == 0 for size in sizes):
        raise InputError(f"kpoints is {value!r}. Give auto, or one or three integers from 1 up.")
    return int(sizes[0]) if len(sizes) == 1 else (int(sizes[0]), int(sizes[1]), int(sizes[2]))


def normalise_shift(value: Any) -> MeshShift:
    shift = _parse_numbers(value)
    if len(shift) != 3 or not set(shift) <= {0.0, 0.5}:
        raise InputError(f"kpoint_shift is {value!r}. Give three numbers, each 0 or 0.5.")
    return shift[0], shift[1], shift[2]


def expand_mesh_sizes(kpoints: Any, shift: MeshShift, periodic: Any) -> MeshSizes:
    """Return the size along each axis, for a normalised `kpoints` other than `AUTO`."""
    a, b, c = kpoints if isinstance(kpoints, tuple) else (kpoints if x else 1 for x in periodic)
    for axis, size in enumerate((a, b, c)):
        if not periodic[axis] and (size > 1 or shift[axis]):
            raise InputError(
                f"Axis {axis + 1} is not periodic, so it needs 1 k-point and no shift; it has {size} and "
                f"{shift[axis]:g}. Correct --kpoints, --kpoint-shift or --periodic."
            )
    if prod((a, b, c)) > MAX_KPOINTS:
        raise InputError(f"The mesh {a} x {b} x {c} has more than {MAX_KPOINTS:,} k-points. Lower --kpoints.")
    return a, b, c


def convert_ase_kpts(kpts: Any) -> dict[str, Any]:
    """Return the settings for the calculator's `kpts`. In a dictionary, `gamma` has ASE's meaning."""
    if not isinstance(kpts, Mapping):
        return {"kpoints": AUTO if kpts is None else kpts}
    sizes = normalise_kpoints(kpts.get("size", AUTO))
    if not isinstance(sizes, tuple) or kpts.keys() - {"size", "gamma"}:
        raise InputError(
            f"kpts is {kpts!r}. A dictionary needs a size of three integers, and may have gamma."
        )
    gamma = kpts.get("gamma")
    is_shifted = [size % 2 == 0 if gamma is None else not gamma and size > 1 for size in sizes]
    return {"kpoints": sizes, "kpoint_shift": tuple(0.5 * x for x in is_shifted)}
