"""The traversal of the grid points within the radius of one Gaussian times a polynomial.

The coordinates (x, y, z) run along the unit lattice vectors. The points are visited in columns that are eight
points wide in z: one SIMD vector on the CPU, and eight lanes on the GPU.

Collocation adds the function to `buffer`; on the CPU, only to every `part_count`-th plane of constant x,
from `part` on. Its adjoint adds to `volume` the moments of `buffer`, as one SIMD vector for each monomial.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from blocksparse.backend import (
    LANES,
    ON_GPU,
    SIMD_WIDTH,
    DeviceArray,
    ceil,
    device_function,
    exp,
    floor,
    local_array,
    simd_add,
    simd_exp,
    simd_iota,
    simd_load,
    simd_store,
    sqrt,
)
from lsdft.grids.uniform.hierarchy import ROW_PADDING
from lsdft.integrals.harmonics import get_monomial_index

COLUMN_WIDTH = ROW_PADDING
TABLE_WIDTH = 32  # a wider Gaussian is split along x and y
_get_monomial_index = device_function(get_monomial_index)


class GridArrays(NamedTuple):
    geometry: DeviceArray
    shapes: DeviceArray  # for each level, the shape of its halo region and its offset in the buffer
    spacings: DeviceArray


class GaussianArrays(NamedTuple):
    centers: DeviceArray
    exponents: DeviceArray
    levels: DeviceArray
    radii: DeviceArray
    coefficients: DeviceArray  # the input of collocation, or the moments that integration writes


@device_function
def _wrap_index(index: int, period: int, inverse_period: float) -> int:
    """Return index % period, without the slow integer division."""
    return index - period * floor((index + 0.5) * inverse_period)


@cache
def make_skewed_traversal(degree: int, is_adjoint: bool) -> Any:
    """For any cell. Along y, the Gaussian follows from a recurrence with two multiplications per point."""
    order = degree + 1
    line_size, plane_size = order * COLUMN_WIDTH, order * order * COLUMN_WIDTH

    @device_function
    def traverse_points(
        lane: int,
        part: int,
        part_count: int,
        grid: GridArrays,
        gaussians: GaussianArrays,
        n: int,
        volume: DeviceArray,
        buffer: DeviceArray,
    ) -> None:
        # Coefficients, or moments, by the powers of y; and of y and z.
        line = local_array(line_size, np.float64)
        plane = local_array(plane_size, np.float64)
        z_lane, x_lane, x_lanes = lane & (COLUMN_WIDTH - 1), lane >> 3, max(1, LANES >> 3)
        p, radius, level = gaussians.exponents[n], float(gaussians.radii[n]), gaussians.levels[n]
        cx, cy, cz = gaussians.centers[n, 0], gaussians.centers[n, 1], gaussians.centers[n, 2]
        nx, ny, nz = grid.shapes[level, 0], grid.shapes[level, 1], grid.shapes[level, 2]
        hx, hy, hz = grid.spacings[level, 0], grid.spacings[level, 1], grid.spacings[level, 2]
        inverse_hx, inverse_hy, inverse_hz = 1.0 / hx, 1.0 / hy, 1.0 / hz
        inverse_nx, inverse_ny, inverse_nz = 1.0 / nx, 1.0 / ny, 1.0 / nz
        row_size = nz + ROW_PADDING
        slab_size, ratio_step = ny * row_size, exp(-2.0 * p * hy * hy)
        # r^2 = (y - y_per_x x - y_per_z z)^2 + z_weight (z - z_per_x x)^2 + x_weight x^2
        y_per_x, y_per_z, z_per_x = grid.geometry[0], grid.geometry[1], grid.geometry[2]
        z_weight, x_weight = grid.geometry[3], grid.geometry[4]
        z_scale, x_scale = grid.geometry[5], grid.geometry[6]

        first_i = ceil((cx - radius * x_scale) * inverse_hx)
        for i in range(first_i + x_lane, floor((cx + radius * x_scale) * inverse_hx) + 1, x_lanes):
            slab = _wrap_index(i, nx, inverse_nx)
            if not (is_adjoint or ON_GPU) and _wrap_index(slab, part_count, 1.0 / part_count) != part:
                continue
            x = i * hx - cx
            remaining_r2 = max(radius * radius - x_weight * x * x, 0.0)
            for b in range(order):
                for c in range(order - b):
                    if is_adjoint:
                        simd_store(plane, (b * order + c) * SIMD_WIDTH, 0.0)
                    else:
                        total = 0.0
                        for a in range(degree - b - c, -1, -1):
                            total = total * x + gaussians.coefficients[n, _get_monomial_index(a, b, c)]
                        plane[b * order + c] = total

            z_center, z_half = z_per_x * x, sqrt(remaining_r2) * z_scale
            first_k = ceil((cz + z_center - z_half) * inverse_hz)
            for k in range(first_k, floor((cz + z_center + z_half) * inverse_hz) + 1, COLUMN_WIDTH):
                z_low = k * hz - cz
                z_high = z_low + (COLUMN_WIDTH - 1) * hz
                gap = max(max(z_low - z_center, z_center - z_high), 0.0)
                y_half = sqrt(max(remaining_r2 - z_weight * gap * gap, 0.0))
                y_center = cy + y_per_x * x
                first_j = ceil((y_center + min(y_per_z * z_low, y_per_z * z_high) - y_half) * inverse_hy)
                last_j = floor((y_center + max(y_per_z * z_low, y_per_z * z_high) + y_half) * inverse_hy)

                y = first_j * hy - cy
                z = (simd_iota() + z_lane) * hz + z_low
                dy, dz = (y - y_per_x * x) - y_per_z * z, z - z_center
                gaussian = simd_exp((dy * dy + z_weight * dz * dz + x_weight * x * x) * -p)
                ratio = simd_exp((2.0 * dy + hy) * (-p * hy))
                for b in range(order):
                    simd_store(line, b * SIMD_WIDTH, 0.0)
                    if not is_adjoint:
                        for c in range(degree - b, -1, -1):
                            horner = simd_load(line, b * SIMD_WIDTH) * z + plane[b * order + c]
                            simd_store(line, b * SIMD_WIDTH, horner)

                z_index = _wrap_index(k, nz, inverse_nz)
                column = grid.shapes[level, 3] + slab * slab_size + z_index + z_lane
                row = _wrap_index(first_j, ny, inverse_ny) * row_size
                for _ in range(first_j, last_j + 1):
                    if is_adjoint:
                        value = gaussian * simd_load(buffer, column + row)
                        for b in range(order):
                            simd_store(line, b * SIMD_WIDTH, simd_load(line, b * SIMD_WIDTH) + value)
                            value *= y
                    else:
                        value = simd_load(line, degree * SIMD_WIDTH)
                        for b in range(degree - 1, -1, -1):
                            value = value * y + simd_load(line, b * SIMD_WIDTH)
                        simd_add(buffer, column + row, value * gaussian)
                    gaussian *= ratio
                    ratio *= ratio_step
                    y += hy
                    row = 0 if row + row_size == slab_size else row + row_size

                if is_adjoint:
                    for b in range(order):
                        value = simd_load(line, b * SIMD_WIDTH)
                        for c in range(order - b):
                            offset = (b * order + c) * SIMD_WIDTH
                            simd_store(plane, offset, simd_load(plane, offset) + value)
                            value *= z

            if is_adjoint:
                for b in range(order):
                    for c in range(order - b):
                        value = simd_load(plane, (b * order + c) * SIMD_WIDTH)
                        for a in range(order - b - c):
                            offset = _get_monomial_index(a, b, c) * SIMD_WIDTH
                            simd_store(volume, offset, simd_load(volume, offset) + value)
                            value *= x

    return traverse_points


@device_function
def _find_chord(squared_half_length: float, first: float, inverse_spacing: float, count: int) -> Any:
    """Return the range of those of `count` points, from the coordinate `first` on, that lie on the chord."""
    half_length = sqrt(max(squared_half_length, 0.0))
    start, last = (
        ceil((-half_length - first) * inverse_spacing),
        floor((half_length - first) * inverse_spacing),
    )
    return max(start, 0), min(last + 1, count)


@cache
def make_orthogonal_traversal(degree: int, is_adjoint: bool) -> Any:
    """For orthogonal axes, along which the Gaussian factorizes. The factors in x and y are tabulated.

    It is for the CPU only: on the GPU, tables are slower than the recurrence.
    """
    order = degree + 1
    line_size, plane_size, table_size = (
        order * COLUMN_WIDTH,
        order * order * COLUMN_WIDTH,
        order * TABLE_WIDTH,
    )

    @device_function
    def tabulate_factors(table: DeviceArray, first: float, spacing: float, count: int, p: float) -> None:
        for index in range(0, count, SIMD_WIDTH):
            x = (simd_iota() + index) * spacing + first
            value = simd_exp(x * x * -p)
            for power in range(order):
                simd_store(table, power * TABLE_WIDTH + index, value)
                value *= x

    @device_function
    def traverse_rows(
        rows: DeviceArray,
        start: int,
        stop: int,
        factors: DeviceArray,
        line: DeviceArray,
        column: int,
        buffer: DeviceArray,
    ) -> None:
        for j in range(start, stop):
            if is_adjoint:
                value = simd_load(buffer, column + rows[j])
                for b in range(order):
                    total = simd_load(line, b * SIMD_WIDTH) + value * factors[b * TABLE_WIDTH + j]
                    simd_store(line, b * SIMD_WIDTH, total)
            else:
                value = simd_load(line, 0) * factors[j]
                for b in range(1, order):
                    value += simd_load(line, b * SIMD_WIDTH) * factors[b * TABLE_WIDTH + j]
                simd_add(buffer, column + rows[j], value)

    @device_function
    def transform_x(factors: DeviceArray, i: int, plane: DeviceArray, line: DeviceArray) -> None:
        """Add `plane`, evaluated at point `i` of x, to `line`; or apply the transpose."""
        for a in range(order):
            for b in range(order - a):
                in_line, in_plane = (
                    simd_load(line, b * SIMD_WIDTH),
                    simd_load(plane, (a * order + b) * SIMD_WIDTH),
                )
                if is_adjoint:
                    simd_store(
                        plane, (a * order + b) * SIMD_WIDTH, in_plane + in_line * factors[a * TABLE_WIDTH + i]
                    )
                else:
                    simd_store(line, b * SIMD_WIDTH, in_line + in_plane * factors[a * TABLE_WIDTH + i])

    @device_function
    def transform_z(
        gaussians: GaussianArrays, n: int, z: Any, volume: DeviceArray, plane: DeviceArray
    ) -> None:
        """Set `plane` to the function at `z`; or add the transpose to `volume`."""
        gaussian = simd_exp(z * z * -gaussians.exponents[n])
        for a in range(order):
            for b in range(order - a):
                if is_adjoint:
                    value = simd_load(plane, (a * order + b) * SIMD_WIDTH) * gaussian
                    for c in range(order - a - b):
                        offset = _get_monomial_index(a, b, c) * SIMD_WIDTH
                        simd_store(volume, offset, simd_load(volume, offset) + value)
                        value *= z
                else:
                    value = gaussian * gaussians.coefficients[n, _get_monomial_index(a, b, degree - a - b)]
                    for c in range(degree - a - b - 1, -1, -1):
                        value = value * z + gaussian * gaussians.coefficients[n, _get_monomial_index(a, b, c)]
                    simd_store(plane, (a * order + b) * SIMD_WIDTH, value)

    @device_function
    def traverse_points(
        lane: int,
        part: int,
        part_count: int,
        grid: GridArrays,
        gaussians: GaussianArrays,
        n: int,
        volume: DeviceArray,
        buffer: DeviceArray,
    ) -> None:
        # Coefficients, or moments, by the powers of y; and of x and y.
        line = local_array(line_size, np.float64)
        plane = local_array(plane_size, np.float64)
        x_factors, y_factors = local_array(table_size, np.float64), local_array(table_size, np.float64)
        slabs, rows = local_array(TABLE_WIDTH, np.int64), local_array(TABLE_WIDTH, np.int64)  # offsets
        row_starts, row_stops = local_array(TABLE_WIDTH, np.int64), local_array(TABLE_WIDTH, np.int64)
        p, radius, level = gaussians.exponents[n], float(gaussians.radii[n]), gaussians.levels[n]
        cx, cy, cz = gaussians.centers[n, 0], gaussians.centers[n, 1], gaussians.centers[n, 2]
        nx, ny, nz = grid.shapes[level, 0], grid.shapes[level, 1], grid.shapes[level, 2]
        hx, hy, hz = grid.spacings[level, 0], grid.spacings[level, 1], grid.spacings[level, 2]
        inverse_hx, inverse_hy, inverse_hz = 1.0 / hx, 1.0 / hy, 1.0 / hz
        inverse_nx, inverse_ny, inverse_nz = 1.0 / nx, 1.0 / ny, 1.0 / nz
        row_size = nz + ROW_PADDING
        stop_i, stop_j = floor((cx + radius) * inverse_hx) + 1, floor((cy + radius) * inverse_hy) + 1
        first_k, stop_k = ceil((cz - radius) * inverse_hz), floor((cz + radius) * inverse_hz) + 1

        for first_i in range(ceil((cx - radius) * inverse_hx), stop_i, TABLE_WIDTH):
            slab_count, first_x = min(TABLE_WIDTH, stop_i - first_i), first_i * hx - cx
            for first_j in range(ceil((cy - radius) * inverse_hy), stop_j, TABLE_WIDTH):
                row_count, first_y = min(TABLE_WIDTH, stop_j - first_j), first_j * hy - cy
                tabulate_factors(x_factors, first_x, hx, slab_count, p)
                tabulate_factors(y_factors, first_y, hy, row_count, p)
                for i in range(slab_count):
                    slab = _wrap_index(first_i + i, nx, inverse_nx)
                    slabs[i] = grid.shapes[level, 3] + slab * ny * row_size
                    if not is_adjoint and _wrap_index(slab, part_count, 1.0 / part_count) != part:
                        slabs[i] = -1
                for j in range(row_count):
                    rows[j] = _wrap_index(first_j + j, ny, inverse_ny) * row_size

                for k in range(first_k, stop_k, COLUMN_WIDTH):
                    z_low = k * hz - cz
                    gap = max(max(z_low, -z_low - (COLUMN_WIDTH - 1) * hz), 0.0)
                    remaining_r2 = radius * radius - gap * gap
                    start, stop = _find_chord(remaining_r2, first_x, inverse_hx, slab_count)
                    # In a loop of their own, the square roots do not delay the unpredictable branches.
                    for i in range(start, stop):
                        x = i * hx + first_x
                        row_starts[i], row_stops[i] = _find_chord(
                            remaining_r2 - x * x, first_y, inverse_hy, row_count
                        )

                    z, z_index = simd_iota() * hz + z_low, _wrap_index(k, nz, inverse_nz)
                    if is_adjoint:
                        for m in range(order * order):
                            simd_store(plane, m * SIMD_WIDTH, 0.0)
                    else:
                        transform_z(gaussians, n, z, volume, plane)
                    for i in range(start, stop):
                        if not is_adjoint and slabs[i] < 0:
                            continue
                        for b in range(order):
                            simd_store(line, b * SIMD_WIDTH, 0.0)
                        if not is_adjoint:
                            transform_x(x_factors, i, plane, line)
                        traverse_rows(
                            rows, row_starts[i], row_stops[i], y_factors, line, slabs[i] + z_index, buffer
                        )
                        if is_adjoint:
                            transform_x(x_factors, i, plane, line)
                    if is_adjoint:
                        transform_z(gaussians, n, z, volume, plane)

    return traverse_points
