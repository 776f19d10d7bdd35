"""The interaction of two spherical Gaussians of unit charge, and its derivatives with respect to r^2.

The operator returns the auxiliary integrals R_000^n, which are (2 d/d(r^2))^n of the interaction.
`inverse_exponent` is the inverse reduced exponent 1/p + 1/q. A device function is specialized for one
degree, or takes it at run time if its `fixed_degree` is `ANY`.
"""

from functools import cache
from math import pi, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import gamma, gammainc

from blocksparse.backend import (
    DeviceArray,
    device_function,
    simd_any,
    simd_gather,
    simd_maximum,
    simd_round,
    simd_rsqrt,
    unrolled,
)
from lsdft.integrals.two_electron.hermite import MAX_ANGULAR_MOMENTUM

ANY = -1
MAX_DEGREE = 4 * MAX_ANGULAR_MOMENTUM + 1
TWO_BY_ROOT_PI = 2 / sqrt(pi)

# Beyond r^2 = (FAR_FIELD + FAR_FIELD_PER_DEGREE degree) (1/p + 1/q), Gaussians are point charges to 1e-13.
FAR_FIELD = 28
FAR_FIELD_PER_DEGREE = 3
NODES_PER_UNIT = 8
TAYLOR_TERMS = 7
ROW_SIZE = 1 + MAX_DEGREE + TAYLOR_TERMS
NODE_COUNT = (FAR_FIELD + FAR_FIELD_PER_DEGREE * MAX_DEGREE + 1) * NODES_PER_UNIT
BOYS_TABLE_SIZE = NODE_COUNT * ROW_SIZE


@device_function
def select_degree(fixed_degree: int, runtime_degree: int) -> int:
    """Return the compile-time constant `fixed_degree`, or `runtime_degree` if that is `ANY`."""
    return fixed_degree if fixed_degree >= 0 else runtime_degree


@cache
def tabulate_boys_function() -> NDArray[np.float64]:
    """Return exp(-t) and the Boys functions F_0(t), F_1(t), ... for each node t."""
    nodes = np.arange(NODE_COUNT) / NODES_PER_UNIT
    t, order = np.maximum(nodes, 1e-9)[:, None], np.arange(ROW_SIZE - 1) + 0.5
    boys = gamma(order) * gammainc(order, t) / (2 * t**order)
    boys[0] = 1 / (2 * order)
    return np.column_stack([np.exp(-nodes), boys]).ravel()


@cache
def make_point_operator(fixed_degree: int, real: Any) -> Any:
    """Return the device function for 1/r between point charges."""
    unroll = fixed_degree != ANY

    @device_function
    def evaluate_point_operator(runtime_degree: int, r2: Any, integrals: Any) -> None:
        root = simd_rsqrt(r2)
        integrals[0] = root
        for n in unrolled(select_degree(fixed_degree, runtime_degree), unroll):
            integrals[n + 1] = integrals[n] * (root * root) * real(-1 - 2 * n)

    return evaluate_point_operator


@cache
def make_coulomb_operator(fixed_degree: int, real: Any) -> Any:
    """Return the device function for 1/r, whose `table` is from `tabulate_boys_function`."""
    unroll, evaluate_points = fixed_degree != ANY, make_point_operator(fixed_degree, real)

    @device_function
    def evaluate_coulomb_operator(
        runtime_degree: int, r2: Any, inverse_exponent: Any, table: DeviceArray, integrals: Any
    ) -> None:
        degree = select_degree(fixed_degree, runtime_degree)
        far_field = real(FAR_FIELD + FAR_FIELD_PER_DEGREE * degree)
        if simd_any(inverse_exponent * far_field - r2):
            # The far field does not depend on the width, so lower the exponent until t is in the table.
            root = simd_rsqrt(simd_maximum(inverse_exponent, r2 * (real(1) / far_field)))
            t = root * root * r2
            node = simd_round(t * real(NODES_PER_UNIT))
            step, row = node * real(1 / NODES_PER_UNIT) - t, node * real(ROW_SIZE)
            value = simd_gather(table, degree + TAYLOR_TERMS, row)
            decay = real(0) * t + real(1)
            for k in unrolled(TAYLOR_TERMS - 1, True):
                scale = step * (real(1) / real(TAYLOR_TERMS - 1 - k))
                value = simd_gather(table, degree + TAYLOR_TERMS - 1 - k, row) + scale * value
                decay = real(1) + scale * decay
            integrals[degree] = value
            decay *= simd_gather(table, 0, row)
            for k in unrolled(degree, unroll):
                n = degree - 1 - k
                integrals[n] = ((t + t) * integrals[n + 1] + decay) * (real(1) / real(2 * n + 1))
            factor = real(TWO_BY_ROOT_PI) * root
            for n in unrolled(degree + 1, unroll):
                integrals[n] *= factor
                factor *= real(-2) * root * root
        else:
            evaluate_points(degree, r2, integrals)

    return evaluate_coulomb_operator
