"""Polynomials in three variables: monomial order, solid harmonics, and the shift of origin.

Monomials are ordered by total degree, so an index does not depend on the maximum degree in use.
"""

from collections import defaultdict
from functools import cache, reduce
from math import comb, factorial, perm, pi, sqrt

import numpy as np
from numpy.typing import NDArray
from scipy.special import gamma

POWERS, LOWERED, RAISED = 0, 3, 6  # the column offsets in `tabulate_adjacent_monomials`

Powers = tuple[int, int, int]
Polynomial = dict[Powers, complex]


def count_monomials(degree: int) -> int:
    return (degree + 1) * (degree + 2) * (degree + 3) // 6


def get_monomial_index(a: int, b: int, c: int) -> int:
    """Return the index of x^a y^b z^c. Kernels call this too."""
    degree = a + b + c
    return degree * (degree + 1) * (degree + 2) // 6 + (b + c) * (b + c + 1) // 2 + c


@cache
def list_monomials(degree: int) -> tuple[Powers, ...]:
    """Return the powers of all monomials up to `degree`, in index order."""
    return tuple(
        (total - yz_degree, yz_degree - c, c)
        for total in range(degree + 1)
        for yz_degree in range(total + 1)
        for c in range(yz_degree + 1)
    )


@cache
def tabulate_product_indices(degree: int) -> NDArray[np.uint16]:
    """Return the table whose entry [i, j] is the index of monomial i times monomial j."""
    powers = list_monomials(degree)
    table = [[get_monomial_index(a + d, b + e, c + f) for d, e, f in powers] for a, b, c in powers]
    return np.array(table, dtype=np.uint16)


@cache
def tabulate_adjacent_monomials(degree: int) -> NDArray[np.int64]:
    """Return each monomial's powers, and the indices with each power lowered (if positive) and raised."""
    powers, units = np.array(list_monomials(degree)), np.eye(3, dtype=np.int64)
    lower = [get_monomial_index(*np.maximum(powers - unit, 0).T) for unit in units]
    return np.column_stack([powers, *lower, *(get_monomial_index(*(powers + unit).T) for unit in units)])


@cache
def tabulate_parities(degree: int) -> NDArray[np.int8]:
    """Return the sign of each monomial under inversion, which is also that of a Hermite Gaussian in a ket."""
    return np.array([(-1) ** sum(powers) for powers in list_monomials(degree)], np.int8)


def integrate_gaussian_monomials(powers: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the integrals of x^a y^b z^c exp(-r^2), with (a, b, c) on the last axis of `powers`."""
    return (gamma((powers + 1) / 2) * (powers % 2 == 0)).prod(axis=-1)


@cache
def list_shift_steps(degree: int) -> list[tuple[int, int, int]]:
    """Return the Horner steps that turn the coefficients c of f(r) into those of f(r + s), in place.

    A step (lower, higher, axis) means c[lower] += s[axis] * c[higher].
    """
    steps = []
    for axis in range(3):
        for iteration in range(degree):
            for powers in reversed(list_monomials(degree - 1)):
                if powers[axis] >= iteration:
                    higher_powers = [power + (k == axis) for k, power in enumerate(powers)]
                    steps.append((get_monomial_index(*powers), get_monomial_index(*higher_powers), axis))
    return steps


def _multiply_polynomials(left: Polynomial, right: Polynomial) -> Polynomial:
    product: Polynomial = defaultdict(complex)
    for (a, b, c), u in left.items():
        for (d, e, f), v in right.items():
            product[a + d, b + e, c + f] += u * v
    return product


def compute_solid_harmonics(
    angular_momentum: int, radial_power: int, axes: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the monomial coefficients of the real Y_lm r^(l + 2 radial_power), one function per row.

    The variables u are the coordinates along the rows of `axes`: r = u @ axes. The order is
    x, y, z for p functions, and m = -l ... l otherwise.
    """
    l = angular_momentum  # noqa: E741
    units = list_monomials(1)[1:]
    x_plus_iy: Polynomial = dict(zip(units, axes[:, 0] + 1j * axes[:, 1], strict=True))
    z: Polynomial = dict(zip(units, axes[:, 2], strict=True))
    metric = (axes @ axes.T * (2 - np.eye(3)))[np.triu_indices(3)]
    r_squared: Polynomial = dict(zip(list_monomials(2)[4:], metric, strict=True))

    table = np.zeros((2 * l + 1, count_monomials(l + 2 * radial_power)))
    for m in range(l + 1):
        norm = sqrt((2 * l + 1) / (4 * pi) * (2 if m else 1) * factorial(l - m) / factorial(l + m))
        for k in range((l - m) // 2 + 1):
            legendre = (-1) ** k * comb(l, k) * comb(2 * l - 2 * k, l) * perm(l - 2 * k, m) / 2**l
            constant: Polynomial = {(0, 0, 0): norm * legendre}
            factors = [x_plus_iy] * m + [z] * (l - 2 * k - m) + [r_squared] * (k + radial_power)
            for powers, value in reduce(_multiply_polynomials, factors, constant).items():
                table[l + m, get_monomial_index(*powers)] += value.real
                table[l - m, get_monomial_index(*powers)] += value.imag
    table[np.abs(table) < 1e-14] = 0.0
    return table[[2, 0, 1]] if l == 1 else table
