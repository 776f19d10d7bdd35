"""Basis functions and their derivatives at the points of batches."""

from functools import cache, reduce
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from blocksparse.backend import (
    LANES,
    SIMD_WIDTH,
    Device,
    DeviceArray,
    HostArray,
    Kernel,
    device_function,
    kernel,
    local_array,
    simd_exp,
    simd_load,
    simd_store,
    unsigned,
)
from lsdft.errors import InputError
from lsdft.grids.atomic.batches import BatchGeometry, get_squared_box_distance
from lsdft.grids.atomic.contraction import SERIAL_ON_CPU
from lsdft.integrals.harmonics import compute_solid_harmonics, count_monomials, tabulate_adjacent_monomials
from lsdft.system.structure import System

MAX_ANGULAR_MOMENTUM = 6
MONOMIAL_BUFFER_SIZE = 8 * count_monomials(MAX_ANGULAR_MOMENTUM)  # 8 is the largest SIMD width
NEGLIGIBLE_EXPONENT = 36.0  # exp(-36) is about the float64 rounding error
# The axes of the value, of the gradient, and of xx, xy, xz, yy, yz and zz
DERIVATIVES = [axes for order in range(3) for axes in combinations_with_replacement(range(3), order)]
DERIVATIVE_COUNT = len(DERIVATIVES)
# The columns of the table of functions. Only the first function of a shell has a SIZE.
ATOM, SIZE, HARMONIC, MONOMIAL_COUNT, FIRST_PRIMITIVE, END_PRIMITIVE = range(6)


class _BasisArrays(NamedTuple):
    table: DeviceArray
    primitives: DeviceArray  # exponents and coefficients


class _HarmonicTables(NamedTuple):
    """Each derivative of each solid harmonic as a CSR row over monomials; two factors of each monomial."""

    indptr: DeviceArray
    columns: DeviceArray
    coefficients: DeviceArray
    factors: DeviceArray


@cache
def _tabulate_harmonics() -> tuple[HostArray, ...]:
    """Return the fields of `_HarmonicTables`."""
    powers, lower_indices, _ = np.split(tabulate_adjacent_monomials(MAX_ANGULAR_MOMENTUM), 3, axis=1)
    derivatives = [powers[:, [axis]] * np.eye(len(powers))[lower_indices[:, axis]] for axis in range(3)]
    last_axes = ((powers > 0) * np.arange(3)).max(axis=1)
    factors = np.column_stack([np.choose(last_axes, lower_indices.T), 1 + last_axes])
    rows = []
    for degree in range(MAX_ANGULAR_MOMENTUM + 1):
        for harmonic in compute_solid_harmonics(degree, 0, np.eye(3)):
            coefficients = np.pad(harmonic, (0, len(powers) - len(harmonic)))
            rows += [reduce(np.matmul, [derivatives[k] for k in axes], coefficients) for axes in DERIVATIVES]
    table = np.array(rows)
    indptr = np.cumsum([0, *np.count_nonzero(table, axis=1)])
    return indptr, table.nonzero()[1].copy(), table[table.nonzero()], factors


@device_function
def _evaluate_polynomial(row: int, harmonics: _HarmonicTables, powers: DeviceArray) -> float:
    total = 0.0 * simd_load(powers, 0)
    for term in range(harmonics.indptr[unsigned(row)], harmonics.indptr[unsigned(row + 1)]):
        monomial = simd_load(powers, SIMD_WIDTH * harmonics.columns[unsigned(term)])
        total += harmonics.coefficients[unsigned(term)] * monomial
    return total


@cache
def _make_orbital_kernel(order: int) -> Kernel:
    """Return the kernel for values (`order` 0), also gradients (1), or both after (c0 + c . grad) (2)."""

    @kernel(lanes=128, grain=SERIAL_ON_CPU)
    def evaluate_orbitals(
        team: int,
        lane: int,
        grid: BatchGeometry,
        functions: DeviceArray,
        basis: _BasisArrays,
        harmonics: _HarmonicTables,
        factors: DeviceArray,
        values: DeviceArray,
    ) -> None:
        powers = local_array(MONOMIAL_BUFFER_SIZE, np.float64)
        batch, point_count = team // functions.shape[1], len(grid.points) // 3
        size, function = point_count // functions.shape[0], functions[batch, team % functions.shape[1]]
        stride = point_count * functions.shape[1]
        if function < 0:
            for component in range(len(values) // stride):
                for point in range(lane * SIMD_WIDTH, size, LANES * SIMD_WIDTH):
                    simd_store(values, component * stride + team * size + point, 0.0)
        elif basis.table[function, SIZE] > 0:
            atom, first = basis.table[function, ATOM], basis.table[function, FIRST_PRIMITIVE]
            end, monomial_count = basis.table[function, END_PRIMITIVE], basis.table[function, MONOMIAL_COUNT]
            min_r2 = get_squared_box_distance(grid, batch, atom)
            while first < end - 1 and basis.primitives[first, 0] * min_r2 > NEGLIGIBLE_EXPONENT:
                first += 1
            for point in range(lane * SIMD_WIDTH, size, LANES * SIMD_WIDTH):
                source = batch * size + point
                x = simd_load(grid.points, source) - grid.positions[atom, 0]
                y = simd_load(grid.points, point_count + source) - grid.positions[atom, 1]
                z = simd_load(grid.points, 2 * point_count + source) - grid.positions[atom, 2]
                r2 = x * x + y * y + z * z
                # The radial factor, and 2 and 4 times its first and second derivatives with respect to r^2
                radial, radial_1, radial_2 = 0.0 * x, 0.0 * x, 0.0 * x
                for primitive in range(first, end):
                    exponent = basis.primitives[unsigned(primitive), 0]
                    gaussian = basis.primitives[unsigned(primitive), 1] * simd_exp(-exponent * r2)
                    radial += gaussian
                    radial_1 -= (2.0 * exponent) * gaussian
                    radial_2 += (4.0 * exponent * exponent) * gaussian
                simd_store(powers, 0, 1.0)
                simd_store(powers, SIMD_WIDTH, x)
                simd_store(powers, 2 * SIMD_WIDTH, y)
                simd_store(powers, 3 * SIMD_WIDTH, z)
                for index in range(4, monomial_count):
                    monomial = simd_load(powers, SIMD_WIDTH * harmonics.factors[unsigned(index), 0])
                    coordinate = simd_load(powers, SIMD_WIDTH * harmonics.factors[unsigned(index), 1])
                    simd_store(powers, SIMD_WIDTH * index, monomial * coordinate)
                for m in range(basis.table[function, SIZE]):
                    row = (basis.table[function, HARMONIC] + m) * DERIVATIVE_COUNT
                    out = (team + m) * size + point
                    p = _evaluate_polynomial(row, harmonics, powers)
                    value = radial * p
                    if order > 0:
                        px = _evaluate_polynomial(row + 1, harmonics, powers)
                        py = _evaluate_polynomial(row + 2, harmonics, powers)
                        pz = _evaluate_polynomial(row + 3, harmonics, powers)
                        radial_term = radial_1 * p
                        dx, dy = radial * px + radial_term * x, radial * py + radial_term * y
                        dz = radial * pz + radial_term * z
                        if order > 1:
                            c0, cx = simd_load(factors, source), simd_load(factors, point_count + source)
                            cy = simd_load(factors, 2 * point_count + source)
                            cz = simd_load(factors, 3 * point_count + source)
                            xx = _evaluate_polynomial(row + 4, harmonics, powers)
                            xy = _evaluate_polynomial(row + 5, harmonics, powers)
                            xz = _evaluate_polynomial(row + 6, harmonics, powers)
                            yy = _evaluate_polynomial(row + 7, harmonics, powers)
                            yz = _evaluate_polynomial(row + 8, harmonics, powers)
                            zz = _evaluate_polynomial(row + 9, harmonics, powers)
                            projection = cx * x + cy * y + cz * z
                            r_factor = radial_1 * (cx * px + cy * py + cz * pz) + radial_2 * p * projection
                            projection *= radial_1
                            value = c0 * value + cx * dx + cy * dy + cz * dz
                            dx = c0 * dx + r_factor * x + projection * px + radial_term * cx
                            dy = c0 * dy + r_factor * y + projection * py + radial_term * cy
                            dz = c0 * dz + r_factor * z + projection * pz + radial_term * cz
                            dx += radial * (xx * cx + xy * cy + xz * cz)
                            dy += radial * (xy * cx + yy * cy + yz * cz)
                            dz += radial * (xz * cx + yz * cy + zz * cz)
                        simd_store(values, stride + out, dx)
                        simd_store(values, 2 * stride + out, dy)
                        simd_store(values, 3 * stride + out, dz)
                    simd_store(values, out, value)

    return evaluate_orbitals


class Orbitals:
    """The basis functions of a system. `atoms` has the atom index of each."""

    def __init__(self, device: Device, system: System) -> None:
        primitives: list[tuple[float, float]] = []
        tables = []
        for kind in system.kinds:
            rows = []
            for shell in kind.shells:
                degree, first = shell.angular_momentum, len(primitives)
                if degree > MAX_ANGULAR_MOMENTUM:
                    raise InputError(
                        f"The basis of {kind.element} has l = {degree}, but atomic grids support l <= "
                        f"{MAX_ANGULAR_MOMENTUM}. Choose a smaller --basis."
                    )
                primitives += sorted(zip(shell.exponents, shell.coefficients, strict=True), reverse=True)
                rows.append([0, shell.size, degree * degree, count_monomials(degree), first, len(primitives)])
                rows += [[0] * 6] * (shell.size - 1)
            tables.append(np.array(rows, np.int64))
        table = np.concatenate([tables[kind] for kind in system.kind_of_atom])
        table[:, ATOM] = np.repeat(np.arange(len(system.positions)), system.block_sizes)
        self._device, self._positions = device, device.asarray(system.positions, np.float64)
        self._basis = _BasisArrays(device.asarray(table), device.asarray(np.array(primitives)))
        self._harmonics = _HarmonicTables(*map(device.asarray, _tabulate_harmonics()))
        self.atoms = device.asarray(table[:, ATOM])

    def evaluate_functions(
        self,
        points: DeviceArray,
        boxes: DeviceArray,
        functions: DeviceArray,
        values: DeviceArray,
        operator: DeviceArray | None = None,
    ) -> None:
        """Fill `values`, of shape (1 or 4, batches, functions, points), with zeros where `functions` is -1.

        The four coefficients of an `operator` are applied to each function before its gradient is taken.
        """
        order = int(len(values) > 1) if operator is None else 2
        grid = BatchGeometry(points.reshape(-1), boxes, self._positions)
        arrays = grid.points if operator is None else operator.reshape(-1), values.reshape(-1)
        _make_orbital_kernel(order)(
            self._device, functions.size, grid, functions, self._basis, self._harmonics, *arrays
        )
