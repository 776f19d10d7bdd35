"""The integrals (ab|cd) of four primitives, contracted with the density matrix as they are computed.

The device functions are specialized for one class, which the GPU unrolls, or for `ANY_CLASS`. The four blocks
ac, ad, bc and bd of a matrix are stored in one local array.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from blocksparse.backend import (
    LANES,
    SIMD_WIDTH,
    DeviceArray,
    HostArray,
    device_function,
    opaque,
    simd_array,
    simd_gather,
    simd_load,
    simd_scatter,
    unrolled,
    unsigned,
)
from lsdft.integrals.harmonics import count_monomials, tabulate_parities, tabulate_product_indices
from lsdft.integrals.two_electron.hermite import CLASSES, MAX_ANGULAR_MOMENTUM, AngularMomenta, get_layout
from lsdft.integrals.two_electron.interaction import make_interaction_tensor
from lsdft.integrals.two_electron.operators import ANY, select_degree
from lsdft.integrals.two_electron.pairs import HEADER_SIZE, INVERSE_EXPONENT, X, Y, Z
from lsdft.integrals.two_electron.tensor import MAX_UNROLLED, count_hermites, get_tensor_size

ANY_CLASS = (ANY, ANY)

# With the ket's functions unrolled, the compiler holds all the bra's coefficients in registers.
MAX_REGISTER_COEFFICIENTS = 40


class BraArrays(NamedTuple):
    """The pairs `indices` of a `PairClass` as the bra of a kernel. The arrays are flat."""

    la: int
    lb: int
    records: DeviceArray
    field_count: int
    offsets: DeviceArray
    shells: DeviceArray
    atoms: DeviceArray
    bins: DeviceArray
    indices: DeviceArray


class KetArrays(NamedTuple):
    """A `PairClass` as the ket of a kernel. The arrays are flat."""

    lc: int
    ld: int
    tiles: DeviceArray
    field_count: int
    tile_offsets: DeviceArray
    spheres: DeviceArray
    density_bounds: DeviceArray  # [shell, bin]: the density maximum, with and without the ket's bound
    bound_stride: int  # between its rows


class Contraction(NamedTuple):
    """The device functions for one class of quartets, and the size of their arrays of blocks."""

    read_blocks: tuple[Any, ...]
    add_blocks: tuple[Any, ...]
    clear_blocks: Any
    contract_quartet: Any
    size: int


@device_function
def get_class_index(first: int, second: int) -> int:
    return first * (first + 1) // 2 + second


@device_function
def load_separation(records: DeviceArray, record: int, tiles: DeviceArray, tile: int) -> Any:
    """Return the vector from each lane's ket product to the bra product, and their 1/p + 1/q."""
    width = LANES * SIMD_WIDTH
    x = records[unsigned(record + X)] - simd_load(tiles, tile + X * width)
    y = records[unsigned(record + Y)] - simd_load(tiles, tile + Y * width)
    z = records[unsigned(record + Z)] - simd_load(tiles, tile + Z * width)
    ket_inverse_exponent = simd_load(tiles, tile + INVERSE_EXPONENT * width)
    return x, y, z, records[unsigned(record + INVERSE_EXPONENT)] + ket_inverse_exponent


@cache
def _tabulate_indices(angular_momenta: AngularMomenta, derivatives: bool) -> tuple[HostArray, HostArray]:
    """Return the concatenated `Layout.tabulate_indices` of one class or of all, and each class's offset."""
    classes = CLASSES if angular_momenta == ANY_CLASS else [angular_momenta]
    tables = [get_layout(x, derivatives).tabulate_indices().ravel() for x in classes]
    offsets = np.zeros(len(CLASSES), np.int64)
    offsets[[CLASSES.index(x) for x in classes]] = np.cumsum([0, *map(len, tables)])[:-1]
    return np.concatenate(tables), offsets


def _choose_unrolling(bra: AngularMomenta, ket: AngularMomenta, gradient: bool) -> tuple[bool, bool, bool]:
    """Return whether to unroll over the ket's functions, its Hermite Gaussians, and the bra's functions."""
    if bra == ANY_CLASS:
        return False, False, False
    bra_layout, ket_layout = get_layout(bra, gradient), get_layout(ket)
    coefficients = len(bra_layout) * (6 if gradient else 1)
    unroll_hermites = ket_layout.hermite_count * bra_layout.hermite_count <= MAX_UNROLLED
    unroll_bra = coefficients + 4 * bra_layout.product_count <= MAX_UNROLLED
    fits_registers = max(coefficients, len(ket_layout)) <= MAX_REGISTER_COEFFICIENTS
    return fits_registers or ket_layout.product_count == 1, unroll_hermites, unroll_bra


@cache
def _make_block_access(
    fixed_rows: int, fixed_columns: int, offset: int, real: Any, unroll: bool
) -> tuple[Any, Any]:
    """Return the gather and the scatter of a block at offset `start` and `columns`, in rows of length n."""

    @device_function
    def read_block(
        first: int, second: int, matrix: DeviceArray, n: int, start: int, columns: Any, p: Any
    ) -> Any:
        """Copy the block into `p`, and return its squared norm."""
        width, total = 2 * select_degree(fixed_columns, second) + 1, real(0) * columns
        for i in unrolled(2 * select_degree(fixed_rows, first) + 1, unroll):
            for j in unrolled(width, unroll):
                value = simd_gather(matrix, start + i * n + j, columns)
                p[offset + i * width + j] = value
                total += value * value
        return total

    @device_function
    def add_block(
        first: int, second: int, matrix: DeviceArray, n: int, start: int, columns: Any, weight: Any, k: Any
    ) -> None:
        width = 2 * select_degree(fixed_columns, second) + 1
        for i in unrolled(2 * select_degree(fixed_rows, first) + 1, unroll):
            for j in unrolled(width, unroll):
                simd_scatter(matrix, start + i * n + j, columns, weight * k[offset + i * width + j])

    return read_block, add_block


@cache
def make_contraction(
    bra: AngularMomenta, ket: AngularMomenta, variant: int, gradient: bool, real: Any
) -> Contraction:
    (fixed_a, fixed_b), (fixed_c, fixed_d) = bra, ket
    is_generic, extra_degree = bra == ANY_CLASS, int(gradient)
    unroll_cd, unroll_u, unroll_ab = _choose_unrolling(bra, ket, gradient)
    bra_indices, bra_offsets = _tabulate_indices(bra, gradient)
    ket_indices, ket_offsets = _tabulate_indices(ket, False)
    bra_degree = (2 * MAX_ANGULAR_MOMENTUM if is_generic else sum(bra)) + extra_degree
    max_degree = max(bra_degree, sum(ket))
    product_indices, stride = tabulate_product_indices(max_degree).ravel(), count_monomials(max_degree)
    signs = tabulate_parities(max_degree)
    degree = ANY if is_generic else sum(bra) + sum(ket) + extra_degree
    compute_tensor = make_interaction_tensor(degree, real, unroll_u, variant)
    tensor_size = get_tensor_size(degree)
    partial_size = count_monomials(bra_degree)
    sizes = [2 * (MAX_ANGULAR_MOMENTUM if is_generic else x) + 1 for x in (*bra, *ket)]
    *offsets, size = np.cumsum([0, *(i * j for i in sizes[:2] for j in sizes[2:])]).tolist()
    (_, start_ad, start_bc, start_bd), b_size = offsets, sizes[1]

    @device_function
    def clear_blocks(la: int, lb: int, lc: int, ld: int, zero: Any, k: Any) -> None:
        na, nb = 2 * select_degree(fixed_a, la) + 1, 2 * select_degree(fixed_b, lb) + 1
        nc, nd = 2 * select_degree(fixed_c, lc) + 1, 2 * select_degree(fixed_d, ld) + 1
        for i in unrolled(na * nc, unroll_ab):
            k[i] = zero
        for i in unrolled(na * nd, unroll_ab):
            k[start_ad + i] = zero
        for i in unrolled(nb * nc, unroll_ab):
            k[start_bc + i] = zero
        for i in unrolled(nb * nd, unroll_ab):
            k[start_bd + i] = zero

    @device_function
    def contract_quartet(
        bra: BraArrays,
        ket: KetArrays,
        record: int,
        tile: int,
        x: Any,
        y: Any,
        z: Any,
        inverse_exponent: Any,
        ratio: Any,
        image_axis: int,
        table: DeviceArray,
        p: Any,
        k: Any,
    ) -> bool:
        """Accumulate the blocks `k` of the exchange matrix, or the six derivatives for the bra's centers.

        Return whether the products interact. See `make_interaction_tensor` for (x, y, z) to `table`.
        """
        la, lb = select_degree(fixed_a, bra.la), select_degree(fixed_b, bra.lb)
        lc, ld = select_degree(fixed_c, ket.lc), select_degree(fixed_d, ket.ld)
        na, nb, nc, nd = 2 * la + 1, 2 * lb + 1, 2 * lc + 1, 2 * ld + 1
        bra_count, ket_count = count_hermites(la + lb + extra_degree), count_hermites(lc + ld)
        total_degree, width = la + lb + lc + ld + extra_degree, LANES * SIMD_WIDTH
        bra_start, ket_start = bra_offsets[get_class_index(la, lb)], ket_offsets[get_class_index(lc, ld)]
        tensor, partial = simd_array(tensor_size, real), simd_array(partial_size, real)
        sum_bc, sum_bd = simd_array(b_size, real), simd_array(b_size, real)
        if not compute_tensor(total_degree, x, y, z, inverse_exponent, ratio, image_axis, table, tensor):
            return False
        zero = real(0) * inverse_exponent
        for cd in unrolled(nc * nd, unroll_cd):
            for h in unrolled(bra_count, True):
                partial[h] = zero
            for u in unrolled(ket_count, unroll_u):
                index = ket_indices[unsigned(ket_start + cd * ket_count + u)]
                if index > 0:
                    coefficient = simd_load(ket.tiles, tile + (HEADER_SIZE - 1 + index) * width)
                    coefficient = coefficient * real(signs[unsigned(u)])
                    for h in unrolled(bra_count, True):
                        partial[h] += coefficient * tensor[product_indices[unsigned(u * stride + h)]]
            c = cd // nd
            d = cd - c * nd
            # Hoisted out of the loop, the bra's coefficients would spill from every lane's registers.
            bra_data = record + HEADER_SIZE
            if not unroll_cd:
                bra_data = opaque(bra_data)
            # The sums are separate variables because the compiler must assume that entries of k alias.
            for b in unrolled(nb, unroll_ab):
                sum_bc[b], sum_bd[b] = zero, zero
            for a in unrolled(na, unroll_ab):
                ac, ad, sum_ac, sum_ad = a * nc + c, start_ad + a * nd + d, zero, zero
                for b in unrolled(nb, unroll_ab):
                    bc, bd = start_bc + b * nc + c, start_bd + b * nd + d
                    row, value = bra_start + (a * nb + b) * bra_count, zero
                    if gradient:
                        value = p[ac] * p[bd] + p[ad] * p[bc]
                    for h in unrolled(bra_count, True):
                        index = bra_indices[unsigned(row + h)]
                        if index > 0:
                            if gradient:
                                for axis in unrolled(6, True):
                                    derivative = bra.records[unsigned(bra_data + 6 * (index - 1) + axis)]
                                    k[axis] += derivative * (value * partial[h])
                            else:
                                value += bra.records[unsigned(bra_data - 1 + index)] * partial[h]
                    if not gradient:
                        sum_ac += value * p[bd]
                        sum_ad += value * p[bc]
                        sum_bc[b] += value * p[ad]
                        sum_bd[b] += value * p[ac]
                if not gradient:
                    k[ac] += sum_ac
                    k[ad] += sum_ad
            if not gradient:
                for b in unrolled(nb, unroll_ab):
                    k[start_bc + b * nc + c] += sum_bc[b]
                    k[start_bd + b * nd + d] += sum_bd[b]
        return True

    shapes = [(i, j) for i in bra for j in ket]
    access = [_make_block_access(*x, k, real, unroll_ab) for x, k in zip(shapes, offsets, strict=True)]
    read_blocks, add_blocks = zip(*access, strict=True)
    return Contraction(read_blocks, add_blocks, clear_blocks, contract_quartet, size)
