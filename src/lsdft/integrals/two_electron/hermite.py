"""A product of two Gaussians as a sum of Hermite Gaussians.

L. E. McMurchie and E. R. Davidson, J. Comput. Phys. 26, 218 (1978). A *class* is a pair of angular momenta,
the higher one first. Most coefficients of a class are identically zero, and only the others are stored.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import DeviceArray, get_array_device, get_device
from lsdft.integrals.harmonics import compute_solid_harmonics, count_monomials, list_monomials
from lsdft.system.kinds import MAX_ERI_ANGULAR_MOMENTUM

AngularMomenta = tuple[int, int]

MAX_ANGULAR_MOMENTUM = MAX_ERI_ANGULAR_MOMENTUM
CLASSES = tuple((a, b) for a in range(MAX_ANGULAR_MOMENTUM + 1) for b in range(a + 1))
CHUNK_SIZE = 1 << 24  # elements of an intermediate array


@dataclass(frozen=True)
class Layout:
    """Coefficient k belongs to the pair of functions `products[k]` and the Hermite Gaussian `hermites[k]`."""

    product_count: int
    hermite_count: int
    products: NDArray[np.int64]
    hermites: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.products)

    def tabulate_indices(self) -> NDArray[np.uint16]:
        """Return the table whose entry [product, hermite] is 1 + the coefficient's index, or 0 if absent."""
        table = np.zeros((self.product_count, self.hermite_count), np.uint16)
        table[self.products, self.hermites] = 1 + np.arange(len(self))
        return table


@cache
def get_layout(angular_momenta: AngularMomenta, derivatives: bool = False) -> Layout:
    """Find the nonzero coefficients from one product with generic exponents and centers."""
    a, b, vector = map(get_device("cpu").asarray, ([0.83], [0.47], [[0.71, -1.13, 0.93]]))
    dense = _compute_dense_coefficients(angular_momenta, a, b, vector, derivatives)
    sample = np.abs(dense[..., 0]).max(axis=0)
    return Layout(sample.shape[0], sample.shape[1], *np.nonzero(sample > 1e-12))


def compute_coefficients(
    angular_momenta: AngularMomenta,
    a: DeviceArray,
    b: DeviceArray,
    vectors: DeviceArray,
    derivatives: bool = False,
) -> DeviceArray:
    """Return one row for each product of exponents a and b, whose second center is `vectors` from the first.

    The factor exp(-ab/(a+b) vector^2) is omitted. With `derivatives`, each coefficient is replaced by six:
    those of the derivatives with respect to x, y and z of the first center, and of the second.
    """
    device, layout = get_array_device(a), get_layout(angular_momenta, derivatives)
    indices = device.asarray(layout.products * layout.hermite_count + layout.hermites)
    result = device.xp.empty((len(a), len(layout), 6 if derivatives else 1))
    step = max(1, CHUNK_SIZE // (layout.product_count * layout.hermite_count * result.shape[2]))
    for start in range(0, len(a), step):
        chunk = slice(start, start + step)
        dense = _compute_dense_coefficients(angular_momenta, a[chunk], b[chunk], vectors[chunk], derivatives)
        result[chunk] = dense.reshape(len(dense), -1, dense.shape[-1])[:, indices].T
    return result.reshape(len(a), len(layout) * result.shape[2])


def _compute_dense_coefficients(
    angular_momenta: AngularMomenta, a: DeviceArray, b: DeviceArray, vectors: DeviceArray, derivatives: bool
) -> DeviceArray:
    """Return all coefficients, indexed by [derivative, function pair, Hermite Gaussian, product]."""
    device, (la, lb) = get_array_device(a), angular_momenta
    xp, degree = device.xp, la + lb + derivatives
    table = _tabulate_axis_coefficients(xp, la + derivatives, lb + derivatives, a, b, vectors.T)
    first, second = (np.array(list_monomials(n)[count_monomials(n - 1) :]) for n in (la, lb))
    powers = np.array(list_monomials(degree))
    subscripts = first[:, None, None], second[None, :, None], powers[None, None], np.arange(3)
    indices = device.asarray(np.ravel_multi_index(subscripts, table.shape[:4]).reshape(-1, 3).T)

    def gather_factors(table: DeviceArray) -> DeviceArray:
        return table.reshape(-1, len(a))[indices]

    x, y, z = gather_factors(table)
    if derivatives:
        factors = [gather_factors(_differentiate_table(xp, table, *x)) for x in enumerate((a, b))]
        cartesian = xp.stack([term for u, v, w in factors for term in (u * y * z, x * v * z, x * y * w)])
    else:
        cartesian = (x * y * z)[None]
    harmonics = device.asarray(np.kron(_get_harmonics(la), _get_harmonics(lb)))
    spherical = harmonics @ cartesian.reshape(len(cartesian), harmonics.shape[1], -1)
    return spherical.reshape(len(cartesian), len(harmonics), len(powers), len(a))


@cache
def _get_harmonics(angular_momentum: int) -> NDArray[np.float64]:
    return compute_solid_harmonics(angular_momentum, 0, np.eye(3))[:, count_monomials(angular_momentum - 1) :]


def _tabulate_axis_coefficients(
    xp: Any, la: int, lb: int, a: DeviceArray, b: DeviceArray, vectors: DeviceArray
) -> DeviceArray:
    """Return the coefficients [i, j, t, axis] of Hermite Gaussian t in x_a^i x_b^j."""
    inverse_exponent = 1 / (a + b)
    table = xp.zeros((la + 1, lb + 1, la + lb + 1, 3, len(a)))
    orders = xp.arange(1.0, la + lb + 1)[:, None, None]

    def raise_power(lower: DeviceArray, higher: DeviceArray, offset: DeviceArray) -> None:
        higher[...] = offset * lower
        higher[..., 1:, :, :] += inverse_exponent / 2 * lower[..., :-1, :, :]
        higher[..., :-1, :, :] += orders * lower[..., 1:, :, :]

    table[0, 0, 0] = 1
    for i in range(la):
        raise_power(table[i, 0], table[i + 1, 0], b * inverse_exponent * vectors)
    for j in range(lb):
        raise_power(table[:, j], table[:, j + 1], -a * inverse_exponent * vectors)
    return table


def _differentiate_table(xp: Any, table: DeviceArray, axis: int, exponents: DeviceArray) -> DeviceArray:
    """Use that d/dA of x^i exp(-a x^2), with the center A, is (2a x^(i+1) - i x^(i-1)) exp(-a x^2)."""
    table = table.swapaxes(0, axis)
    result = xp.zeros(table.shape)
    result[:-1] = 2 * exponents * table[1:]
    result[1:] -= xp.arange(1.0, len(table)).reshape(-1, 1, 1, 1, 1) * table[:-1]
    return result.swapaxes(0, axis)
