"""Device array attributes that the memory budget may spill while they are not in use."""

from collections.abc import Callable
from typing import Any

from blocksparse.backend import SpillableArray, get_array_device


class _SpillableAttribute:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if self._name not in vars(instance):
            raise AttributeError(f"{type(instance).__name__}.{self._name} is not set")
        value = vars(instance)[self._name]
        return value.load() if isinstance(value, SpillableArray) else value

    def __set__(self, instance: Any, value: Any) -> None:
        if getattr(value, "ndim", 0):
            device = get_array_device(value)
            value = device.make_spillable(value if value.flags.c_contiguous else device.asarray(value))
        vars(instance)[self._name] = value


def spillable[T: type](*names: str) -> Callable[[T], T]:
    """A class decorator: the device arrays in these attributes are stored as `SpillableArray`s.

    Reading one gives a device array, which may be a temporary copy. So replace the attribute instead of
    changing its elements, read it outside loops, and keep no reference to it between operations.
    """

    def decorate_class(cls: T) -> T:
        for name in names:
            setattr(cls, name, _SpillableAttribute(name))
        return cls

    return decorate_class
