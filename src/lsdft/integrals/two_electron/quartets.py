"""The kernel that screens the quartets (ab|cd), and accumulates the exchange matrix or its gradient.

A team processes one contracted pair (ab|, and its lanes take the primitive products |cd) tile by tile.
An integral is estimated as its Schwarz bound times min(1, sqrt(1/p + 1/q) / distance),
and the operator's decay.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from blocksparse.backend import (
    LANES,
    ON_GPU,
    SIMD_WIDTH,
    DeviceArray,
    Kernel,
    atomic_add,
    device_function,
    kernel,
    opaque,
    popcount,
    simd_any,
    simd_array,
    simd_gather,
    simd_load,
    simd_maximum,
    simd_sum,
    sqrt,
    team_ballot,
    team_shuffle,
    team_sum,
    unrolled,
    unsigned,
)
from lsdft.integrals.two_electron.contraction import BraArrays, KetArrays, load_separation, make_contraction
from lsdft.integrals.two_electron.hermite import AngularMomenta
from lsdft.integrals.two_electron.interaction import COULOMB, LATTICE, estimate_attenuation, wrap_separation
from lsdft.integrals.two_electron.pairs import (
    BIN_FIELD_COUNT,
    BIN_RADIUS,
    BOUND,
    FIRST_ATOM,
    FIRST_FUNCTION,
    GPU_TILE_WIDTH,
    INVERSE_EXPONENT,
    SECOND_ATOM,
    SECOND_FUNCTION,
    X,
    Y,
    Z,
)
from lsdft.integrals.two_electron.strips import StripArrays

INFINITY = 1e300
# A pair's derivatives for its two centers, and then the virial without the vectors to those centers.
GRADIENT_SIZE, DERIVATIVE_SIZE = 6, 15


class WorkPartition(NamedTuple):
    """If bra and ket are one class, `triangular` or `parity` selects one order of each two bins."""

    team_count: int
    split_count: int  # teams that divide the bins for one bra pair
    copy_count: int  # of the output matrix
    triangular: bool  # in one region
    parity: int  # in two regions: that of the two bins' set bits; otherwise -1
    axis_count: int  # 3 for the virial, or 0


class QuartetThresholds(NamedTuple):
    """A quartet is kept if its matrix term, or `energy_weight` times its energy term, exceeds `matrix`.

    The float64 kernel processes the tiles that may exceed `fp64`, and the float32 kernel all others.
    """

    matrix: float
    fp64: float
    energy_weight: float


@device_function
def _load_columns(ket: KetArrays, strips: StripArrays, tile: int, table_a: int, table_b: int) -> Any:
    """Return the offsets of the blocks ac, ad, bc and bd within their rows."""
    width = LANES * SIMD_WIDTH
    c, d = (
        simd_load(ket.tiles, tile + FIRST_FUNCTION * width),
        simd_load(ket.tiles, tile + SECOND_FUNCTION * width),
    )
    atom_c = simd_load(ket.tiles, tile + FIRST_ATOM * width)
    atom_d = simd_load(ket.tiles, tile + SECOND_ATOM * width)
    ac, ad = (
        simd_gather(strips.column_table, table_a, atom_c),
        simd_gather(strips.column_table, table_a, atom_d),
    )
    bc, bd = (
        simd_gather(strips.column_table, table_b, atom_c),
        simd_gather(strips.column_table, table_b, atom_d),
    )
    return ac + c, ad + d, bc + c, bd + d


@cache
def make_quartet_kernel(
    bra_class: AngularMomenta, ket_class: AngularMomenta, variant: int, gradient: bool, real: Any
) -> Kernel:
    contraction = make_contraction(bra_class, ket_class, variant, gradient, real)
    read_blocks, add_blocks, clear_blocks, contract_quartet, size = contraction
    read_ac, read_ad, read_bc, read_bd = read_blocks
    add_ac, add_ad, add_bc, add_bd = add_blocks
    is_coulomb, is_periodic, is_fp32 = variant == COULOMB, variant == LATTICE, real is np.float32
    has_virial, matrix_weight = gradient and is_periodic, real(not gradient)
    result_size = DERIVATIVE_SIZE if has_virial else GRADIENT_SIZE if gradient else size

    @device_function
    def add_virial(
        bra: BraArrays,
        ket: KetArrays,
        begin: int,
        record: int,
        tile: int,
        ratio: Any,
        axis_count: int,
        table: DeviceArray,
        p: Any,
        k: Any,
    ) -> None:
        """Add the gradient, and the virial with the pair's first product, at `begin`, as the origin."""
        part, arm = simd_array(GRADIENT_SIZE, real), simd_array(3, real)
        x, y, z, inverse_exponent = load_separation(bra.records, record, ket.tiles, tile)
        x, y, z = wrap_separation(x, y, z, table)
        zero = real(0) * x
        for axis in range(-1, axis_count):
            for i in unrolled(GRADIENT_SIZE, True):
                part[i] = zero
            if not contract_quartet(
                bra, ket, record, tile, x, y, z, inverse_exponent, ratio, axis, table, p, part
            ):
                continue
            if axis < 0:
                # The quartet with bra and ket exchanged adds the other half of the separation.
                arm[0] = real(0.5) * x - (bra.records[record + X] - bra.records[begin + X])
                arm[1] = real(0.5) * y - (bra.records[record + Y] - bra.records[begin + Y])
                arm[2] = real(0.5) * z - (bra.records[record + Z] - bra.records[begin + Z])
                for i in unrolled(GRADIENT_SIZE, True):
                    k[i] += part[i]
            else:
                for j in unrolled(3, True):
                    arm[j] = zero + (0.5 if j == axis else 0.0)
            for i in unrolled(3, True):
                for j in unrolled(3, True):
                    k[GRADIENT_SIZE + 3 * i + j] += (part[i] + part[3 + i]) * arm[j]

    @device_function
    def screen_bin(
        bra: BraArrays,
        ket: KetArrays,
        record: int,
        bin_index: int,
        offset_a: int,
        offset_b: int,
        cutoff: float,
        fp64_cutoff: float,
        energy_weight: float,
        table: DeviceArray,
    ) -> tuple[float, float]:
        """Return the minimum Schwarz bounds for which a bin's products are kept, and need float64.

        The first is negative if this kernel has no work in the bin. The second involves no sum, which the
        compiler might fuse, so it is bitwise equal in the kernels of both precisions.
        """
        weighted_a = ket.density_bounds[unsigned(offset_a + 2 * bin_index)]
        weighted_b = ket.density_bounds[unsigned(offset_b + 2 * bin_index)]
        max_a = ket.density_bounds[unsigned(offset_a + 2 * bin_index + 1)]
        max_b = ket.density_bounds[unsigned(offset_b + 2 * bin_index + 1)]
        matrix_bound = matrix_weight * max(weighted_a, weighted_b)
        energy_bound = energy_weight * min(weighted_a * max_b, weighted_b * max_a)
        needs_fp64 = max(matrix_bound, energy_bound) >= fp64_cutoff
        if matrix_bound + energy_bound < cutoff or not (is_fp32 or needs_fp64):
            return -1.0, 0.0
        sphere = bin_index * BIN_FIELD_COUNT
        x, y = (
            bra.records[record + X] - ket.spheres[sphere + X],
            bra.records[record + Y] - ket.spheres[sphere + Y],
        )
        z, radius = bra.records[record + Z] - ket.spheres[sphere + Z], ket.spheres[sphere + BIN_RADIUS]
        inverse_exponent = bra.records[record + INVERSE_EXPONENT] + ket.spheres[sphere + INVERSE_EXPONENT]
        if is_coulomb:
            cutoff *= max(1.0, (sqrt(x * x + y * y + z * z) - radius) / sqrt(inverse_exponent))
        else:
            cutoff /= 1e-100 + estimate_attenuation(x, y, z, radius, inverse_exponent, table)
        if matrix_bound + energy_bound < cutoff:
            return -1.0, 0.0
        matrix_bound, energy_bound = matrix_weight * max(max_a, max_b), energy_weight * max_a * max_b
        min_bound = cutoff / (matrix_bound + energy_bound)
        return min_bound, fp64_cutoff / max(matrix_bound, energy_bound) if needs_fp64 else INFINITY

    @kernel(lanes=GPU_TILE_WIDTH)
    def contract_quartets(
        team: int,
        lane: int,
        work: WorkPartition,
        bra: BraArrays,
        ket: KetArrays,
        strips: StripArrays,
        thresholds: QuartetThresholds,
        table: DeviceArray,
        density: DeviceArray,
        output: DeviceArray,
    ) -> None:
        """`output` has `copy_count` copies of the strips of X, with K = X + X.T, or derivatives by pair."""
        p, k = simd_array(size, real), simd_array(result_size, real)
        width, zero = LANES * SIMD_WIDTH, real(0) * simd_load(ket.tiles, lane)
        la, lb, lc, ld, bin_count = bra.la, bra.lb, ket.lc, ket.ld, len(ket.tile_offsets) - 1
        threshold, energy_weight, splits = thresholds.matrix, thresholds.energy_weight, work.split_count
        for item in range(team, len(bra.indices) * splits, work.team_count):
            pair = bra.indices[item // splits]
            begin, end = bra.offsets[pair] * bra.field_count, bra.offsets[pair + 1] * bra.field_count
            atom_a, atom_b = bra.atoms[2 * pair], bra.atoms[2 * pair + 1]
            n_a, n_b = np.int32(strips.widths[atom_a]), np.int32(strips.widths[atom_b])
            row_a = strips.origins[atom_a] + int(bra.records[begin + FIRST_FUNCTION]) * n_a
            row_b = strips.origins[atom_b] + int(bra.records[begin + SECOND_FUNCTION]) * n_b
            table_a = np.int32(strips.indices[atom_a] * strips.atom_count)
            table_b = np.int32(strips.indices[atom_b] * strips.atom_count)
            cutoff = threshold / bra.records[begin + BOUND]
            fp64_cutoff = thresholds.fp64 / np.float32(bra.records[begin + BOUND])
            offset_a = ket.bound_stride * (strips.shell_origins[atom_a] + bra.shells[2 * pair])
            offset_b = ket.bound_stride * (strips.shell_origins[atom_b] + bra.shells[2 * pair + 1])
            if gradient:
                for axis in unrolled(result_size, True):
                    k[axis] = zero
            stop = bra.bins[pair] + 1 if work.triangular else bin_count
            # Most bins are negligible for the pair, so each lane screens a different one.
            for first in range(item % splits, stop, splits * LANES):
                lane_min, lane_fp64, lane_bin = -1.0, 0.0, first + lane * splits
                if lane_bin < stop and (
                    work.parity < 0 or popcount(lane_bin ^ bra.bins[pair]) % 2 == work.parity
                ):
                    lane_min, lane_fp64 = screen_bin(
                        bra,
                        ket,
                        begin,
                        lane_bin,
                        offset_a,
                        offset_b,
                        cutoff,
                        fp64_cutoff,
                        energy_weight,
                        table,
                    )
                active_mask = team_ballot(not lane_min < 0)
                while active_mask != 0:
                    source_lane = popcount((active_mask & -active_mask) - 1)
                    active_mask &= active_mask - 1
                    bin_index, min_bound = first + source_lane * splits, team_shuffle(lane_min, source_lane)
                    fp64_bound = team_shuffle(lane_fp64, source_lane)
                    weight = real(0.5) if work.triangular and bin_index == bra.bins[pair] else real(1)
                    for tile_index in range(ket.tile_offsets[bin_index], ket.tile_offsets[bin_index + 1]):
                        tile = tile_index * ket.field_count * width + lane
                        bound = simd_load(ket.tiles, tile + BOUND * width)
                        if not simd_any(bound - min_bound):
                            break
                        if np.float32(ket.tiles[unsigned(tile - lane + BOUND * width)]) >= fp64_bound:
                            if is_fp32:
                                continue
                        elif not is_fp32:
                            break
                        column_ac, column_ad, column_bc, column_bd = _load_columns(
                            ket, strips, tile, table_a, table_b
                        )
                        ac = read_ac(la, lc, density, n_a, row_a, column_ac, p)
                        ad = read_ad(la, ld, density, n_a, row_a, column_ad, p)
                        bc = read_bc(lb, lc, density, n_b, row_b, column_bc, p)
                        bd = read_bd(lb, ld, density, n_b, row_b, column_bd, p)
                        estimate = real(energy_weight * energy_weight) * (ac * bd + ad * bc)
                        estimate = (estimate + matrix_weight * (ac + ad + bc + bd)) * bound * bound
                        limit = zero + real(threshold * threshold)
                        scaled_estimate = estimate
                        if not is_periodic:
                            x, y, z, inverse_exponent = load_separation(bra.records, begin, ket.tiles, tile)
                            scaled_estimate = estimate * inverse_exponent
                            limit *= simd_maximum(inverse_exponent, x * x + y * y + z * z)
                        bra_bound = bra.records[unsigned(begin + BOUND)]
                        if not simd_any(scaled_estimate * (bra_bound * bra_bound) - limit):
                            continue
                        if not gradient:
                            clear_blocks(la, lb, lc, ld, zero, k)
                        record, has_result = begin, False
                        while record < end:
                            bra_bound = bra.records[unsigned(record + BOUND)]
                            if not simd_any(scaled_estimate * (bra_bound * bra_bound) - limit):
                                break
                            ratio = estimate * real(bra_bound * bra_bound / (threshold * threshold))
                            if has_virial:
                                add_virial(bra, ket, begin, record, tile, ratio, work.axis_count, table, p, k)
                            else:
                                x, y, z, inverse_exponent = load_separation(
                                    bra.records, record, ket.tiles, tile
                                )
                                if contract_quartet(
                                    bra, ket, record, tile, x, y, z, inverse_exponent, ratio, -1, table, p, k
                                ):
                                    has_result = True
                            record += bra.field_count
                        if not gradient:
                            if not has_result:
                                continue
                            if ON_GPU:  # loading them again takes fewer registers than keeping them
                                column_ac, column_ad, column_bc, column_bd = _load_columns(
                                    ket, strips, opaque(tile), table_a, table_b
                                )
                            copy = team % work.copy_count * len(density)
                            add_ac(la, lc, output, n_a, copy + row_a, column_ac, weight, k)
                            add_ad(la, ld, output, n_a, copy + row_a, column_ad, weight, k)
                            add_bc(lb, lc, output, n_b, copy + row_b, column_bc, weight, k)
                            add_bd(lb, ld, output, n_b, copy + row_b, column_bd, weight, k)
            if gradient:
                for axis in unrolled(result_size, True):
                    total = team_sum(simd_sum(k[axis]))
                    if lane == 0:
                        atomic_add(output, DERIVATIVE_SIZE * (item // splits) + axis, total)

    return contract_quartets
