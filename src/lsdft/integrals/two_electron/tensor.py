"""The Hermite Coulomb integrals R_tuv: the Cartesian derivatives of the interaction of two Gaussians."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import (
    DeviceArray,
    device_function,
    simd_any,
    simd_array,
    unrolled,
)
from lsdft.integrals.harmonics import LOWERED, count_monomials, list_monomials, tabulate_adjacent_monomials
from lsdft.integrals.two_electron.operators import (
    ANY,
    MAX_DEGREE,
    make_coulomb_operator,
    make_point_operator,
    select_degree,
)

MAX_CPU_CLASS_DEGREE = 2  # up to this total degree, the CPU has a kernel for each class
# The multiplications in a loop that the GPU unrolls. At 3,200 some classes take over a minute to compile.
MAX_UNROLLED = 1300

count_hermites = device_function(count_monomials)


def get_max_degree(fixed_degree: int) -> int:
    return MAX_DEGREE if fixed_degree == ANY else fixed_degree


def get_tensor_size(fixed_degree: int) -> int:
    return count_monomials(get_max_degree(fixed_degree))


def _tabulate_steps(degree: int) -> NDArray[np.uint16]:
    """Return the steps of R^n[t + 1] = x R^(n+1)[t] + t R^(n+1)[t - 1], in place.

    The rows are the target, the axis, the two sources and t. Target 0 loads the next R_000^n instead.
    A lower degree uses a prefix of the steps.
    """
    rules, lower = [(0, 0, 0, 0, 0)], tabulate_adjacent_monomials(degree)[:, LOWERED:]
    for target, powers in enumerate(list_monomials(degree)[1:], 1):
        power, axis = min((power, axis) for axis, power in enumerate(powers) if power)
        rules.append((target, axis, lower[target, axis], lower[lower[target, axis], axis], power - 1))
    steps = np.array([rule for level in range(degree + 1) for rule in rules[: count_monomials(level)][::-1]])
    steps[steps[:, 0] == 0, 2] = np.arange(degree + 1)
    return steps.astype(np.uint16).T.copy()


@cache
def make_recursion(fixed_degree: int, real: Any, unroll: bool) -> Any:
    targets, axes, source_1, source_2, factors = _tabulate_steps(get_max_degree(fixed_degree))

    @device_function
    def apply_recursion(runtime_degree: int, x: Any, y: Any, z: Any, auxiliary: Any, tensor: Any) -> None:
        degree = select_degree(fixed_degree, runtime_degree)
        vector = simd_array(3, real)
        vector[0] = x
        vector[1] = y
        vector[2] = z
        for k in unrolled(count_hermites(degree) * (degree + 4) // 4, unroll):
            if targets[k] == 0:
                tensor[0] = auxiliary[degree - source_1[k]]
            elif factors[k] == 0:
                tensor[targets[k]] = vector[axes[k]] * tensor[source_1[k]]
            else:
                tensor[targets[k]] = (
                    vector[axes[k]] * tensor[source_1[k]] + real(factors[k]) * tensor[source_2[k]]
                )

    return apply_recursion


@cache
def make_tensor_function(fixed_degree: int, real: Any, unroll: bool) -> Any:
    """Return a device function that fills `out` for 1/r. Its `table` is from `tabulate_boys_function`.

    (x, y, z) points from the second center to the first. Beyond r^2 = `limit` `inverse_exponent`, the
    Gaussians are points.
    """
    apply_recursion, auxiliary_count = (
        make_recursion(fixed_degree, real, unroll),
        1 + get_max_degree(fixed_degree),
    )
    evaluate_operator = make_coulomb_operator(fixed_degree, real)
    evaluate_points = make_point_operator(fixed_degree, real)

    @device_function
    def compute_tensor(
        degree: int, x: Any, y: Any, z: Any, inverse_exponent: Any, limit: Any, table: DeviceArray, out: Any
    ) -> None:
        auxiliary, r2 = simd_array(auxiliary_count, real), x * x + y * y + z * z
        if simd_any(inverse_exponent * limit - r2):
            evaluate_operator(degree, r2, inverse_exponent, table, auxiliary)
        else:
            evaluate_points(degree, r2, auxiliary)
        apply_recursion(degree, x, y, z, auxiliary, out)

    return compute_tensor
