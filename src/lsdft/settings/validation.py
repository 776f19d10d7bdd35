"""Checks of the fields of frozen option dataclasses."""

import math
from collections.abc import Collection

from lsdft.errors import InputError


def check_positive(options: object, *names: str, allow_zero: bool = False) -> None:
    """Raise `InputError` unless each field in `names` is None, or finite and positive."""
    for name in names:
        value = getattr(options, name)
        if value is not None and not (0 < value < math.inf or (allow_zero and value == 0)):
            raise InputError(f"{name} is {value}. Give {'0 or ' * allow_zero}a positive number.")


def check_finite(options: object, name: str) -> None:
    if not math.isfinite(value := getattr(options, name)):
        raise InputError(f"{name} is {value}. Give a finite number.")


def normalise_choice(options: object, name: str, choices: Collection[str]) -> None:
    """Convert the field `name` to lower case. Raise `InputError` unless it is in `choices`."""
    choice = str(getattr(options, name)).lower()
    if choice not in choices:
        raise InputError(f"Unknown {name} '{choice}'. Choose from: {', '.join(choices)}.")
    object.__setattr__(options, name, choice)
