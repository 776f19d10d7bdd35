"""A molecular grid: the atomic grids, weighted by a partition of unity.

The cells are fuzzy, as in Becke, J. Chem. Phys. 88, 2547 (1988), but an atom's weight is its cell function
(1 - r / CUTOFF_RADIUS)^20 / r^6 over the sum of all. That needs one loop over nearby atoms instead of two.
"""

from typing import NamedTuple

import numpy as np

from blocksparse.backend import (
    LANES,
    Device,
    DeviceArray,
    atomic_add,
    device_function,
    kernel,
    sqrt,
    team_sum,
    unsigned,
)
from lsdft.grids.atomic.batches import (
    BatchGeometry,
    compute_bounding_boxes,
    get_displacement,
    get_squared_box_distance,
    split_indices,
)
from lsdft.grids.atomic.rules import Resolution, make_atomic_grid
from lsdft.system.derivatives import Derivatives
from lsdft.system.hilbert_curve import compute_hilbert_keys
from lsdft.system.structure import System

CUTOFF_RADIUS = 24.0  # bohr
HYDROGEN_SCALE = 0.1  # hydrogen has no core, so its neighbors' grids can integrate more of its density
POINTS_PER_BATCH = {"cpu": 256, "gpu": 512}
BLOCK_SIZE = 16  # a rank gets blocks of adjacent batches, because they are repacked after points are dropped


class _PointArrays(NamedTuple):
    atoms: DeviceArray  # the atom on whose grid each point lies
    factors: DeviceArray
    gradient: DeviceArray


@device_function
def _evaluate_cell_function(x: float, y: float, z: float) -> tuple[float, float]:
    """Return the cell function at the displacement (x, y, z), and its radial derivative divided by r."""
    r = sqrt(x * x + y * y + z * z + 1e-30)
    inverse, t = 1.0 / r, max(1.0 - r * (1.0 / CUTOFF_RADIUS), 0.0)
    t2, inverse2 = t * t, inverse * inverse
    t4 = t2 * t2
    t8 = t4 * t4
    prefactor = t8 * t8 * t2 * t * inverse2 * inverse2 * inverse2
    return prefactor * t, -prefactor * inverse * (20.0 / CUTOFF_RADIUS + 6.0 * t * inverse)


@kernel(lanes=128)
def _sum_cell_functions(
    team: int, lane: int, grid: BatchGeometry, scales: DeviceArray, totals: DeviceArray
) -> None:
    for atom in range(len(grid.positions)):
        if get_squared_box_distance(grid, team, atom) < CUTOFF_RADIUS * CUTOFF_RADIUS:
            scale = scales[atom]
            for point in range(lane, grid.points.shape[2], LANES):
                x, y, z = get_displacement(grid, team, point, atom)
                totals[unsigned(team), unsigned(point)] += scale * _evaluate_cell_function(x, y, z)[0]


@kernel(lanes=1, grain=4096)
def _apply_cell_function(team: int, lane: int, offsets: DeviceArray, cell_values: DeviceArray) -> None:
    cell_values[team] *= _evaluate_cell_function(offsets[0, team], offsets[1, team], offsets[2, team])[0]


@kernel(lanes=128)
def _differentiate_weights(
    team: int,
    lane: int,
    grid: BatchGeometry,
    scales: DeviceArray,
    points: _PointArrays,
    gradient: DeviceArray,
) -> None:
    for atom in range(len(grid.positions)):
        if get_squared_box_distance(grid, team, atom) < CUTOFF_RADIUS * CUTOFF_RADIUS:
            sum_x, sum_y, sum_z = 0.0, 0.0, 0.0
            scale = scales[atom]
            for point in range(lane, grid.points.shape[2], LANES):
                b, p = unsigned(team), unsigned(point)
                x, y, z = get_displacement(grid, team, point, atom)
                point_factor = scale * points.factors[b, p]
                derivative = (
                    point_factor * _evaluate_cell_function(x, y, z)[1] if points.atoms[b, p] != atom else 0.0
                )
                points.gradient[0, b, p] -= derivative * x
                points.gradient[1, b, p] -= derivative * y
                points.gradient[2, b, p] -= derivative * z
                sum_x += derivative * x
                sum_y += derivative * y
                sum_z += derivative * z
            sum_x, sum_y, sum_z = team_sum(sum_x), team_sum(sum_y), team_sum(sum_z)
            if lane == 0:
                atomic_add(gradient, 3 * atom, sum_x)
                atomic_add(gradient, 3 * atom + 1, sum_y)
                atomic_add(gradient, 3 * atom + 2, sum_z)


class MolecularGrid:
    """This rank's batches: `points` of shape (3, batches, size), their `weights`, and their `boxes`."""

    def __init__(self, device: Device, system: System, resolution: Resolution) -> None:
        xp, size, ranks = device.xp, POINTS_PER_BATCH[device.name], system.ranks
        numbers = system.numbers
        self._device, self._positions = device, device.asarray(system.positions, np.float64)
        self._scales = device.asarray(np.where(numbers == 1, HYDROGEN_SCALE, 1.0))
        grids = {x: device.asarray(make_atomic_grid(x, resolution)) for x in set(numbers.tolist())}
        offsets = xp.concatenate([grids[number] for number in numbers], axis=1)
        counts = [grids[number].shape[1] for number in numbers]
        atoms = device.asarray(np.repeat(np.arange(len(numbers), dtype=np.int32), counts))
        points, cell_values = device.asarray(offsets[:3] + self._positions.T[:, atoms]), self._scales[atoms]
        _apply_cell_function(device, len(cell_values), offsets, cell_values)

        rows, is_valid = split_indices(device, compute_hilbert_keys(device, points).argsort(), size)
        local_batches = xp.flatnonzero(xp.arange(len(rows)) // BLOCK_SIZE % ranks.size == ranks.rank)
        rows, is_valid = rows[local_batches], is_valid[local_batches]
        batch_points, totals = device.asarray(points[:, rows]), xp.zeros(rows.shape)
        grid = BatchGeometry(batch_points, compute_bounding_boxes(device, batch_points), self._positions)
        _sum_cell_functions(device, len(rows), grid, self._scales, totals)

        is_significant = is_valid & (cell_values[rows] > resolution.min_cell_weight * totals)
        indices, is_valid = split_indices(device, xp.flatnonzero(is_significant), size)
        rows, self._totals = rows.reshape(-1)[indices], totals.reshape(-1)[indices]
        self.points, self._atoms = device.asarray(points[:, rows]), atoms[rows]
        self.weights = is_valid * offsets[3][rows] * cell_values[rows] / self._totals
        self.boxes = compute_bounding_boxes(device, self.points)
        self.geometry = BatchGeometry(self.points, self.boxes, self._positions)

    def add_derivatives(
        self, terms: DeviceArray, point_gradient: DeviceArray, derivatives: Derivatives
    ) -> None:
        """Add the gradient of the sum of weighted `terms` through the weights and the point positions."""
        device, gradient = self._device, self._device.xp.zeros(self._positions.size)
        points = _PointArrays(self._atoms, terms / self._totals, point_gradient)
        _differentiate_weights(device, len(terms), self.geometry, self._scales, points, gradient)
        derivatives.add_per_atom(gradient)
        derivatives.add(self._atoms.reshape(-1), point_gradient.reshape(3, -1).T)
