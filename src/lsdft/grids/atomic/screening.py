"""The significant basis functions of each batch, and chunks of batches with similar function counts."""

from dataclasses import dataclass
from math import pi, sqrt
from typing import NamedTuple

import numpy as np

from blocksparse.backend import Device, DeviceArray, kernel
from lsdft.grids.atomic.batches import BatchGeometry, get_displacement, get_squared_box_distance
from lsdft.grids.atomic.contraction import ROWS_PER_TEAM
from lsdft.grids.atomic.partition import MolecularGrid
from lsdft.system.kinds import Kind
from lsdft.system.structure import System

RADII = np.geomspace(1e-2, 200.0, 1000)  # bohr


@dataclass(frozen=True)
class Chunk:
    """The indices of some `batches` of a grid, their arrays, and their `functions`, padded with -1."""

    batches: DeviceArray
    points: DeviceArray
    boxes: DeviceArray
    weights: DeviceArray
    functions: DeviceArray


class _Cutoffs(NamedTuple):
    """Squared cutoff radii. The functions of atom i start at `offsets[i]`."""

    offsets: DeviceArray
    atoms: DeviceArray
    functions: DeviceArray


def _compute_cutoff_radii(kind: Kind, min_function_value: float) -> list[float]:
    """Return the radius beyond which each basis function of `kind` is below `min_function_value`."""
    radii = []
    for shell in kind.shells:
        max_values = sqrt(shell.size / (4 * pi)) * abs(shell.evaluate_radial_part(RADII))
        last_index = int(np.flatnonzero(max_values > min_function_value).max(initial=0))
        radii += [RADII[min(last_index + 1, len(RADII) - 1)]] * shell.size
    return radii


@kernel(lanes=1, grain=16)
def _list_functions(
    team: int, lane: int, grid: BatchGeometry, cutoffs: _Cutoffs, cursors: DeviceArray, functions: DeviceArray
) -> None:
    """Count each batch's significant functions in `cursors`, and store them unless `functions` is empty."""
    end = cursors[team]
    for atom in range(len(grid.positions)):
        if get_squared_box_distance(grid, team, atom) < cutoffs.atoms[atom]:
            min_r2 = cutoffs.atoms[atom]
            for point in range(grid.points.shape[2]):
                x, y, z = get_displacement(grid, team, point, atom)
                min_r2 = min(min_r2, x * x + y * y + z * z)
            for function in range(cutoffs.offsets[atom], cutoffs.offsets[atom + 1]):
                if min_r2 < cutoffs.functions[function]:
                    if end < len(functions):
                        functions[end] = function
                    end += 1
    cursors[team] = end


def make_chunks(
    device: Device,
    system: System,
    grid: MolecularGrid,
    min_function_value: float,
    max_elements: int,
    max_batch_count: int,
) -> list[Chunk]:
    """Return chunks of one batch, or of at most `max_elements` function values and matrix elements."""
    xp, (batch_count, size) = device.xp, grid.weights.shape
    kind_radii = [_compute_cutoff_radii(kind, min_function_value) for kind in system.kinds]
    squared_radii = np.concatenate([kind_radii[kind] for kind in system.kind_of_atom]) ** 2
    function_offsets = np.cumsum([0, *system.block_sizes])
    atom_cutoffs = np.maximum.reduceat(squared_radii, function_offsets[:-1])
    arguments = grid.geometry, _Cutoffs(*map(device.asarray, (function_offsets, atom_cutoffs, squared_radii)))
    lengths = xp.zeros(batch_count, np.int64)
    _list_functions(device, batch_count, *arguments, lengths, xp.empty(0, np.int32))

    lengths = -(-device.to_host(lengths) // ROWS_PER_TEAM) * ROWS_PER_TEAM
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    batch_offsets, layout, total = np.zeros(batch_count, np.int64), [], 0
    while len(order):
        width = int(lengths[order[0]])
        chunk_size = min(max(1, max_elements // (width * max(width, size))), max_batch_count)
        batches, order = np.split(order, [chunk_size])
        batch_offsets[batches] = total + width * np.arange(len(batches))
        layout.append((device.asarray(batches), slice(total, total + width * len(batches))))
        total += width * len(batches)
    functions = xp.full(total, -1, np.int32)
    _list_functions(device, batch_count, *arguments, device.asarray(batch_offsets), functions)
    return [
        Chunk(
            batches,
            grid.points.take(batches, axis=1),
            grid.boxes[batches],
            grid.weights[batches],
            functions[span].reshape(len(batches), -1),
        )
        for batches, span in layout
    ]
