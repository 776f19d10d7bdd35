"""Array types that let a type checker tell host memory from the memory of the compute device."""

from typing import Any

from numpy.typing import NDArray

type HostArray = NDArray[Any]


class DeviceArray:
    """For annotations only: a NumPy array on the CPU, and a CuPy array on the GPU.

    Neither type is accepted for the other. `Device.asarray` and `Device.to_host` convert between them.
    """

    def __getattr__(self, name: str) -> Any: ...
    def _apply_operator(self, *operands: Any) -> Any: ...

    __getitem__ = __setitem__ = __len__ = __iter__ = __neg__ = __abs__ = _apply_operator
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __pow__ = __matmul__ = _apply_operator
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = __mod__ = __float__ = _apply_operator
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _apply_operator
    __and__ = __or__ = __invert__ = __lshift__ = __rshift__ = _apply_operator


type AnyArray = HostArray | DeviceArray  # for code that selects the array module by its argument


def has_any(mask: AnyArray) -> Any:
    """Return a scalar with the truth of `mask.any()`, which CuPy compiles for seconds, for each size."""
    return mask.size > 0 and mask.view("uint8").max()


def has_all(mask: AnyArray) -> Any:
    """The same for `mask.all()`. CuPy's `min` and `max` are precompiled."""
    return mask.size == 0 or mask.view("uint8").min()
