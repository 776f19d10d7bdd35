"""The kernels that support the batched matrix products: gather and scatter of blocks, and reductions.

Each batch has a row of `functions`, which is padded with -1.
"""

from blocksparse.backend import (
    LANES,
    ON_GPU,
    SIMD_WIDTH,
    Device,
    DeviceArray,
    atomic_add,
    kernel,
    simd_add,
    simd_iota,
    simd_load,
    simd_store,
    simd_sum,
    team_sum,
    unsigned,
)
from lsdft.integrals.block_table import ABSENT, BlockTable, TableArrays, find_entry

SERIAL_ON_CPU = 1 << 60  # as a kernel's grain: the caller distributes chunks of batches over threads
ROWS_PER_TEAM = 4  # divides the length of every row of functions


@kernel(lanes=32, grain=SERIAL_ON_CPU)
def _gather_row(
    team: int, lane: int, table: TableArrays, matrix: DeviceArray, functions: DeviceArray, blocks: DeviceArray
) -> None:
    width = functions.shape[1]
    batch = unsigned(team // width)
    row, hint = max(int(functions[batch, team % width]), 0), int(ABSENT)  # padding multiplies only zeros
    for column in range(lane, width, LANES):
        entry, hint = find_entry(table, row, max(int(functions[batch, unsigned(column)]), 0), hint)
        blocks[unsigned(team * width + column)] = matrix[unsigned(entry)] if entry != ABSENT else 0.0


@kernel(lanes=32, grain=SERIAL_ON_CPU)
def _scatter_row(
    team: int, lane: int, table: TableArrays, blocks: DeviceArray, functions: DeviceArray, matrix: DeviceArray
) -> None:
    width = functions.shape[1]
    batch = unsigned(team // width)
    row, hint = int(functions[batch, team % width]), int(ABSENT)
    if row >= 0:
        for column in range(lane, width, LANES):
            function = int(functions[batch, unsigned(column)])
            if function >= 0:
                entry, hint = find_entry(table, row, function, hint)
                value = blocks[unsigned(team * width + column)]
                if entry != ABSENT:
                    if ON_GPU:
                        atomic_add(matrix, entry, value)
                    else:
                        matrix[unsigned(entry)] += value


@kernel(lanes=128, grain=SERIAL_ON_CPU)
def _sum_rows(
    team: int, lane: int, values: DeviceArray, factor: DeviceArray, width: int, size: int, sums: DeviceArray
) -> None:
    component_count, point_count = len(values) // len(factor), len(factor) // width
    start, batch = team * ROWS_PER_TEAM * size, team * ROWS_PER_TEAM // width
    for component in range(component_count):
        for point in range(lane * SIMD_WIDTH, size, LANES * SIMD_WIDTH):
            index = start + point
            total = simd_load(values, component * len(factor) + index) * simd_load(factor, index)
            for _ in range(1, ROWS_PER_TEAM):
                index += size
                total += simd_load(values, component * len(factor) + index) * simd_load(factor, index)
            simd_add(sums, component * point_count + batch * size + point, total)


@kernel(lanes=32, grain=SERIAL_ON_CPU)
def _sum_points(
    team: int, lane: int, values: DeviceArray, factor: DeviceArray, size: int, sums: DeviceArray
) -> None:
    start, total = team * size % len(factor), 0.0 * simd_iota()
    for point in range(lane * SIMD_WIDTH, size, LANES * SIMD_WIDTH):
        total += simd_load(values, team * size + point) * simd_load(factor, start + point)
    result = team_sum(simd_sum(total))
    if lane == 0:
        sums[team] = result


@kernel(lanes=128, grain=SERIAL_ON_CPU)
def _combine_components(
    team: int, lane: int, values: DeviceArray, factors: DeviceArray, width: int, size: int, out: DeviceArray
) -> None:
    component_count, point_count, batch = len(values) // len(out), len(out) // width, team // width
    for point in range(lane * SIMD_WIDTH, size, LANES * SIMD_WIDTH):
        index, point_index = team * size + point, batch * size + point
        total = simd_load(values, index) * simd_load(factors, point_index)
        for k in range(1, component_count):
            coefficient = simd_load(factors, k * point_count + point_index)
            total += simd_load(values, k * len(out) + index) * coefficient
        simd_store(out, index, total)


def gather_blocks(
    table: BlockTable, matrix: DeviceArray, functions: DeviceArray, blocks: DeviceArray
) -> None:
    """Fill `blocks` from `matrix`, which is a flat array in the layout of `table`."""
    _gather_row(table.device, functions.size, table.arrays, matrix, functions, blocks.reshape(-1))


def scatter_blocks(
    table: BlockTable, blocks: DeviceArray, functions: DeviceArray, matrix: DeviceArray
) -> None:
    """Add `blocks` to the flat `matrix`, which no other thread may be writing."""
    _scatter_row(table.device, functions.size, table.arrays, blocks.reshape(-1), functions, matrix)


def sum_over_functions(device: Device, values: DeviceArray, factor: DeviceArray) -> DeviceArray:
    """Return the sum of `values[c, b, f, p] * factor[b, f, p]` over f."""
    component_count, batch_count, width, size = values.shape
    sums = device.xp.zeros(component_count * batch_count * size)
    team_count = batch_count * width // ROWS_PER_TEAM
    _sum_rows(device, team_count, values.reshape(-1), factor.reshape(-1), width, size, sums)
    return sums.reshape(component_count, batch_count, size)


def sum_over_points(device: Device, values: DeviceArray, factor: DeviceArray) -> DeviceArray:
    """Return the sum of `values[c, b, f, p] * factor[b, f, p]` over p."""
    sums = device.xp.empty(values.shape[:3])
    _sum_points(device, sums.size, values.reshape(-1), factor.reshape(-1), factor.shape[2], sums.reshape(-1))
    return sums


def apply_operator(device: Device, values: DeviceArray, operator: DeviceArray, out: DeviceArray) -> None:
    """Set `out` to the sum of `values[c, b, f, p] * operator[c, b, p]` over c."""
    batch_count, width, size = out.shape
    _combine_components(
        device, batch_count * width, values.reshape(-1), operator.reshape(-1), width, size, out.reshape(-1)
    )
