"""The operator of exact exchange: its parameters, its decay, and its Hermite integrals with all images.

It is long_range / r up to the truncation radius, plus (short_range - long_range) erfc(omega r) / r. Between
Gaussians, erf(omega r) / r is the Coulomb operator with 1 / omega^2 added to 1/p + 1/q.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from blocksparse.backend import (
    DeviceArray,
    HostArray,
    device_function,
    exp,
    log,
    round_even,
    simd_any,
    simd_array,
    simd_exp,
    simd_maximum,
    simd_round,
    simd_rsqrt,
    simd_sum,
    simd_where,
    sqrt,
    unrolled,
)
from lsdft.integrals.two_electron.operators import (
    BOYS_TABLE_SIZE,
    make_coulomb_operator,
    select_degree,
    tabulate_boys_function,
)
from lsdft.integrals.two_electron.tensor import (
    count_hermites,
    get_max_degree,
    get_tensor_size,
    make_recursion,
)
from lsdft.integrals.two_electron.truncation import make_tail_operator, select_minimum
from lsdft.xc.exchange_mixing import ExchangeMixing

# The compiled variants: 1/r; with erfc; and with erfc, truncation and images.
COULOMB, MIXED, LATTICE = range(3)

# A Gaussian decay exp(-x) is followed to x = log(estimate / threshold) + margin, within these limits.
MIN_DECAY, MAX_DECAY = 1.0, 32.0
TRUNCATION_MARGIN, ERFC_MARGIN = 2.0, 1.0
MARGIN_PER_DEGREE = 0.5  # each derivative amplifies the Gaussian decay at the radius
NO_RADIUS = 1e9

# The table holds the Boys function, these scalars, and then rows for the three axes.
(
    COULOMB_WEIGHT,
    ERF_WEIGHT,
    ERF_INVERSE_EXPONENT,
    LONG_RANGE_WEIGHT,
    RADIUS,
    TRUNCATION_DECAY,  # the offsets of x from log(estimate / threshold)
    ERFC_DECAY,
    IMAGE_FACTOR,  # the sum over the images, relative to the nearest one
    ORTHOGONALITY,  # the minimum of r^2 / sum (fractional coordinate * height)^2
    AXES,
) = range(BOYS_TABLE_SIZE, BOYS_TABLE_SIZE + 10)
# The columns of a row. All are zero for an open axis.
VECTOR, RECIPROCAL_VECTOR, INVERSE_HEIGHT, HEIGHT, AXIS_SIZE = 0, 3, 6, 7, 8


@dataclass(frozen=True)
class Interaction:
    """`fraction` times the operator of `table`, which does not exceed 1/r."""

    fraction: float
    variant: int
    table: HostArray


def make_interaction(
    mixing: ExchangeMixing, cell: HostArray, periodic: HostArray, truncation_radius: float | None
) -> Interaction:
    """`cell` and `truncation_radius` are in bohr. Only the long-range part needs the radius, and uses it."""
    fraction = max(abs(mixing.short_range), abs(mixing.long_range))
    long_range, erfc_weight = (
        mixing.long_range / fraction,
        (mixing.short_range - mixing.long_range) / fraction,
    )
    if long_range and periodic.any() and truncation_radius is None:
        raise ValueError("exchange in a periodic cell needs a radius of truncation, but got None")
    radius = truncation_radius if long_range and truncation_radius else NO_RADIUS
    variant = LATTICE if periodic.any() or radius < NO_RADIUS else MIXED if erfc_weight else COULOMB

    lattice = cell * periodic[:, None]
    reciprocal = np.linalg.pinv(lattice).T * periodic[:, None]
    inverse_heights = np.linalg.norm(reciprocal, axis=1)
    heights = periodic / np.where(periodic, inverse_heights, 1)
    orthogonality = 1 / max(1.0, float(np.linalg.norm(reciprocal * heights[:, None], 2)) ** 2)
    width = 1 / mixing.omega if erfc_weight else 0.0
    # The images beyond the nearest one act as a uniform background.
    image_factor = 1 + float(np.prod(2 * width * inverse_heights[periodic])) / 2 * periodic.any()
    scalars = [long_range + erfc_weight, -erfc_weight, width**2, long_range, radius]
    scalars += [np.log(abs(long_range) / radius) + TRUNCATION_MARGIN if long_range else 0.0]
    scalars += [np.log(abs(erfc_weight) * image_factor / width) + ERFC_MARGIN if erfc_weight else -NO_RADIUS]
    axes = np.column_stack([lattice, reciprocal, inverse_heights, heights])
    table = np.concatenate([tabulate_boys_function(), scalars, [image_factor, orthogonality], axes.ravel()])
    return Interaction(fraction, variant, table)


@device_function
def _project(x: Any, y: Any, z: Any, table: DeviceArray, axis: int) -> Any:
    """Return a fractional coordinate."""
    row = AXES + AXIS_SIZE * axis + RECIPROCAL_VECTOR
    return x * table[row] + y * table[row + 1] + z * table[row + 2]


@device_function
def _translate(x: Any, y: Any, z: Any, table: DeviceArray, axis: int, count: Any) -> Any:
    row = AXES + AXIS_SIZE * axis + VECTOR
    return x + count * table[row], y + count * table[row + 1], z + count * table[row + 2]


@device_function
def wrap_separation(x: Any, y: Any, z: Any, table: DeviceArray) -> Any:
    """Return the image of a SIMD vector whose fractional coordinates are within +-1/2."""
    for axis in unrolled(3, True):
        x, y, z = _translate(x, y, z, table, axis, (x - x) - simd_round(_project(x, y, z, table, axis)))
    return x, y, z


@device_function
def estimate_attenuation(
    x: float, y: float, z: float, radius: float, inverse_exponent: float, table: DeviceArray
) -> float:
    """Return the ratio of an integral to its Schwarz bound, for a separation within `radius` of (x, y, z)."""
    # Another image than the wrapped one can be the nearest in a skewed cell, so it is bounded in two ways.
    squared_projections, other_image = 0.0, NO_RADIUS
    for axis in unrolled(3, True):
        coordinate, height = _project(x, y, z, table, axis), table[AXES + AXIS_SIZE * axis + HEIGHT]
        x, y, z = _translate(x, y, z, table, axis, -round_even(coordinate))
        projection = abs(coordinate - round_even(coordinate)) * height
        squared_projections += projection * projection
        if height > 0:
            other_image = min(other_image, height - projection)
    r2 = max(
        min(x * x + y * y + z * z, other_image * other_image), table[ORTHOGONALITY] * squared_projections
    )
    gap = max(sqrt(r2) - radius, 0.0)
    excess = max(gap - table[RADIUS], 0.0)
    decay = abs(table[LONG_RANGE_WEIGHT]) * exp(-excess * excess / inverse_exponent)
    if table[ERF_WEIGHT] != 0:
        exponent = gap * gap / (inverse_exponent + table[ERF_INVERSE_EXPONENT])
        decay += abs(table[ERF_WEIGHT]) * table[IMAGE_FACTOR] * exp(-exponent)
    return min(decay, table[IMAGE_FACTOR]) / max(1.0, gap / sqrt(inverse_exponent))


@cache
def _make_mixed_operator(fixed_degree: int, real: Any) -> Any:
    evaluate_coulomb, size = make_coulomb_operator(fixed_degree, real), 1 + get_max_degree(fixed_degree)
    unroll = fixed_degree >= 0

    @device_function
    def evaluate_mixed_operator(
        runtime_degree: int, r2: Any, inverse_exponent: Any, table: DeviceArray, integrals: Any
    ) -> None:
        degree, part = select_degree(fixed_degree, runtime_degree), simd_array(size, real)
        for n in unrolled(degree + 1, unroll):
            integrals[n] = real(0) * r2
        for index in unrolled(2, False):
            weight = table[COULOMB_WEIGHT + index]
            if weight != 0:
                evaluate_coulomb(degree, r2, inverse_exponent, table, part)
                for n in unrolled(degree + 1, unroll):
                    integrals[n] += weight * part[n]
            inverse_exponent = inverse_exponent + table[ERF_INVERSE_EXPONENT]

    return evaluate_mixed_operator


@cache
def _make_range_function(real: Any) -> Any:
    @device_function
    def compute_ranges(degree: int, inverse_exponent: Any, ratio: Any, table: DeviceArray) -> Any:
        """Return the r^2 below which the truncation is negligible, and the r beyond which all is."""
        max_r2 = ratio * inverse_exponent + real(1e-30)  # where the decay as 1/r reaches the threshold
        decay = real(0.5 * log(simd_sum(max_r2)))
        limit = select_minimum(
            decay + table[TRUNCATION_DECAY] + real(MARGIN_PER_DEGREE * degree), real(MAX_DECAY)
        )
        limit = simd_maximum(limit, real(MIN_DECAY)) * inverse_exponent
        skin = limit * simd_rsqrt(limit)
        inner, outer = table[RADIUS] - skin, table[RADIUS] + skin
        limit = select_minimum(decay + table[ERFC_DECAY], real(MAX_DECAY))
        r2 = simd_maximum(limit, real(MIN_DECAY)) * (inverse_exponent + table[ERF_INVERSE_EXPONENT])
        if table[LONG_RANGE_WEIGHT] != 0:
            r2 = simd_maximum(r2, outer * outer)
        r2 = select_minimum(max_r2 * (table[IMAGE_FACTOR] * table[IMAGE_FACTOR]), r2)
        return simd_where(inner, inner * inner, inner), r2 * simd_rsqrt(r2)

    return compute_ranges


@cache
def make_interaction_tensor(fixed_degree: int, real: Any, unroll: bool, variant: int) -> Any:
    """Return a device function that fills `out` with R_tuv, and returns whether the two Gaussians interact.

    (x, y, z) points from the second center to the first. `ratio`, the squared ratio of the integral's bound
    to the threshold, sets the range. An `axis` of -1 sums all images. For the stress, an `axis` from 0 to 2
    weights each image by that component of its lattice vector.
    """
    apply_recursion, tensor_size = make_recursion(fixed_degree, real, unroll), get_tensor_size(fixed_degree)
    auxiliary_count, unroll_degree = 1 + get_max_degree(fixed_degree), fixed_degree >= 0
    evaluate_operator = (make_coulomb_operator if variant == COULOMB else _make_mixed_operator)(
        fixed_degree, real
    )
    add_tail, compute_ranges = make_tail_operator(fixed_degree, real), _make_range_function(real)
    is_mixed = variant == MIXED

    @device_function
    def compute_tensor(
        degree: int,
        x: Any,
        y: Any,
        z: Any,
        inverse_exponent: Any,
        ratio: Any,
        axis: int,
        table: DeviceArray,
        out: Any,
    ) -> bool:
        auxiliary, r2 = simd_array(auxiliary_count, real), x * x + y * y + z * z
        if axis >= 0:
            return False
        if is_mixed:
            estimate = ratio * inverse_exponent
            if table[LONG_RANGE_WEIGHT] == 0:
                root = simd_rsqrt(inverse_exponent + table[ERF_INVERSE_EXPONENT])
                estimate *= simd_exp(real(-2) * root * root * r2)
            if not simd_any(estimate - r2):
                return False
        evaluate_operator(degree, r2, inverse_exponent, table, auxiliary)
        apply_recursion(degree, x, y, z, auxiliary, out)
        return True

    @device_function
    def sum_image_tensors(
        degree: int,
        x: Any,
        y: Any,
        z: Any,
        inverse_exponent: Any,
        ratio: Any,
        axis: int,
        table: DeviceArray,
        out: Any,
    ) -> bool:
        auxiliary, image = simd_array(auxiliary_count, real), simd_array(tensor_size, real)
        first, last = simd_array(3, real), simd_array(3, real)
        size, zero = count_hermites(select_degree(fixed_degree, degree)), real(0) * x
        root = simd_rsqrt(inverse_exponent)
        min_r2, cutoff = compute_ranges(select_degree(fixed_degree, degree), inverse_exponent, ratio, table)
        # Each lane has its own box of lattice indices. An image beyond it is computed correctly too.
        for k in unrolled(3, True):
            span, coordinate = (
                cutoff * table[AXES + AXIS_SIZE * k + INVERSE_HEIGHT],
                _project(x, y, z, table, k),
            )
            first[k] = simd_round(real(0.499) - span - coordinate)
            last[k] = real(1e-3) + span - coordinate
        for k in unrolled(size, unroll):
            out[k] = zero
        is_in_range, a = False, first[0]
        while simd_any(last[0] - a):
            b = first[1]
            while simd_any(last[1] - b):
                u, v, w = _translate(zero, zero, zero, table, 0, a)
                u, v, w = _translate(u, v, w, table, 1, b)
                c = first[2]
                while simd_any(last[2] - c):
                    tx, ty, tz = _translate(u, v, w, table, 2, c)
                    r2 = (x + tx) * (x + tx) + (y + ty) * (y + ty) + (z + tz) * (z + tz)
                    weight, margin = zero, cutoff * cutoff - r2
                    if axis >= 0:
                        weight = tx if axis == 0 else ty if axis == 1 else tz
                        margin *= weight * weight
                    if simd_any(margin):
                        evaluate_operator(degree, r2, inverse_exponent, table, auxiliary)
                        if simd_any(r2 - min_r2):
                            add_tail(
                                degree, r2, min_r2, root, table[RADIUS], -table[LONG_RANGE_WEIGHT], auxiliary
                            )
                        if axis >= 0:
                            for n in unrolled(select_degree(fixed_degree, degree) + 1, unroll_degree):
                                auxiliary[n] *= weight
                        apply_recursion(degree, x + tx, y + ty, z + tz, auxiliary, image)
                        for k in unrolled(size, unroll):
                            out[k] += image[k]
                        is_in_range = True
                    c += real(1)
                b += real(1)
            a += real(1)
        return is_in_range

    return sum_image_tensors if variant == LATTICE else compute_tensor
