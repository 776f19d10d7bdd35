"""The option of a uniform electric field."""

from typing import Any

import numpy as np

from lsdft.errors import InputError

FieldVector = tuple[float, float, float]
MAX_FIELD = 1e3  # V/Angstrom


def normalise_electric_field(value: Any) -> FieldVector | None:
    """Return the three components of a string or a sequence, or None if there is no field."""
    if value is None:
        return None
    try:
        field = np.array(value.replace(",", " ").split() if isinstance(value, str) else value, float)
    except (TypeError, ValueError):
        field = np.empty(0)
    if field.shape != (3,) or not (abs(field) <= MAX_FIELD).all():
        raise InputError(
            f"electric_field is {str(value)[:80]!r}. Give three components in V/Angstrom, each at most "
            f'{MAX_FIELD:g}, such as "0 0 0.1".'
        )
    x, y, z = field.tolist()
    return (x, y, z) if field.any() else None
