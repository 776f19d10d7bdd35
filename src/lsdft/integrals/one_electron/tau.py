"""The polynomial of a product's kinetic-energy density tau, from that of the product, for use in kernels.

Let two functions be harmonic polynomials f and g times Gaussians with the exponents alpha and beta, a vector
d apart, and let u be the vector from the center of their product. With mu = alpha beta / (alpha + beta), half
of the scalar product of their gradients is the product's Gaussian times

    (laplacian / 4 + 2 alpha beta u^2 - 2 mu (alpha - beta) u . d - 2 mu^2 d^2) f g
    + g (mu d - beta u) . grad f - f (mu d + alpha u) . grad g.

The first line is an operator on the summed polynomial. The second needs each pair of monomials of f and g.
"""

from functools import cache
from typing import Any, NamedTuple

from blocksparse.backend import DeviceArray, device_function, unsigned
from lsdft.integrals.harmonics import LOWERED, POWERS, RAISED

TAU_DEGREE = 2  # by which the polynomials of tau exceed those of the density
ALPHA, BETA, MU_D, FACTOR_COUNT = 0, 1, 2, 5  # the offsets in `factors`; mu d has three components


class MonomialTables(NamedTuple):
    adjacent: DeviceArray  # from `tabulate_adjacent_monomials`
    metric: DeviceArray  # of the coordinates
    inverse_metric: DeviceArray


@device_function
def set_factors(factors: DeviceArray, alpha: float, beta: float, vector: DeviceArray) -> None:
    factors[ALPHA] = alpha
    factors[BETA] = beta
    for axis in range(3):
        factors[MU_D + axis] = alpha * beta / (alpha + beta) * vector[axis]


@device_function
def get_last_monomial(tables: MonomialTables, last: int, extra_degree: int) -> int:
    """Return the index of the last monomial of a degree that is `extra_degree` above that of `last`."""
    index = int(last)
    for _ in range(extra_degree):
        index = int(tables.adjacent[unsigned(index), RAISED + 2])
    return index


@cache
def make_product_operator(is_adjoint: bool) -> Any:
    @device_function
    def add_term(product: DeviceArray, m: int, tau: DeviceArray, n: int, weight: float) -> None:
        if is_adjoint:
            product[unsigned(m)] += weight * tau[unsigned(n)]
        else:
            tau[unsigned(n)] += weight * product[unsigned(m)]

    @device_function
    def apply_operator(
        product: DeviceArray, last: int, tau: DeviceArray, tables: MonomialTables, factors: DeviceArray
    ) -> None:
        """Add the first line's operator on `product[: last + 1]` to `tau`, or apply its transpose."""
        alpha, beta = factors[ALPHA], factors[BETA]
        for j in range(3):
            mu_d = 0.0  # the covariant component
            for k in range(3):
                mu_d += tables.metric[j, k] * factors[MU_D + k]
            for m in range(last + 1):
                row = unsigned(m)
                raised, lowered = tables.adjacent[row, RAISED + j], tables.adjacent[row, LOWERED + j]
                add_term(product, m, tau, m, -2.0 * mu_d * factors[MU_D + j])
                add_term(product, m, tau, int(raised), 2.0 * (beta - alpha) * mu_d)
                for k in range(3):
                    weight = 2.0 * alpha * beta * tables.metric[j, k]
                    add_term(product, m, tau, int(tables.adjacent[raised, RAISED + k]), weight)
                    weight = 0.25 * tables.inverse_metric[j, k] * tables.adjacent[row, POWERS + j]
                    weight *= tables.adjacent[lowered, POWERS + k]
                    add_term(product, m, tau, int(tables.adjacent[lowered, LOWERED + k]), weight)

    return apply_operator


@device_function
def expand_pair(
    weight: float, a: int, b: int, m: int, tau: DeviceArray, tables: MonomialTables, factors: DeviceArray
) -> None:
    """Add the second line for `weight` times the monomials a of f and b of g, whose product is m."""
    for k in range(3):
        left = weight * tables.adjacent[unsigned(a), POWERS + k]
        right = weight * tables.adjacent[unsigned(b), POWERS + k]
        tau[unsigned(m)] -= factors[BETA] * left + factors[ALPHA] * right
        tau[tables.adjacent[unsigned(m), LOWERED + k]] += factors[MU_D + k] * (left - right)


@device_function
def contract_pair(
    a: int,
    b: int,
    m: int,
    product: DeviceArray,
    tau: DeviceArray,
    tables: MonomialTables,
    factors: DeviceArray,
) -> float:
    """Return both lines' integral for a pair of monomials, from the moments `tau` and their transform."""
    total = product[unsigned(m)]
    for k in range(3):
        left = float(tables.adjacent[unsigned(a), POWERS + k])
        right = float(tables.adjacent[unsigned(b), POWERS + k])
        total -= (factors[BETA] * left + factors[ALPHA] * right) * tau[unsigned(m)]
        total += factors[MU_D + k] * (left - right) * tau[tables.adjacent[unsigned(m), LOWERED + k]]
    return total


_apply_transpose = make_product_operator(True)


@device_function
def load_moments(
    moments: DeviceArray,
    row: int,
    last: int,
    product: DeviceArray,
    tau: DeviceArray,
    tables: MonomialTables,
    factors: DeviceArray,
) -> None:
    """Set the arguments of `contract_pair` from a row of `moments`, for monomials up to `last`."""
    for m in range(get_last_monomial(tables, last, TAU_DEGREE) + 1):
        product[unsigned(m)] = 0.0
        tau[unsigned(m)] = moments[row, unsigned(m)]
    _apply_transpose(product, last, tau, tables, factors)
