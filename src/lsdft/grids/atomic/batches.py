"""Spatially compact batches of points, all of one size, as arrays of shape (3, batches, size)."""

from typing import NamedTuple

from blocksparse.backend import Device, DeviceArray, device_function, unsigned


class BatchGeometry(NamedTuple):
    """The points and bounding boxes of batches, and the atom positions, as a kernel argument."""

    points: DeviceArray
    boxes: DeviceArray
    positions: DeviceArray


def split_indices(device: Device, indices: DeviceArray, size: int) -> tuple[DeviceArray, DeviceArray]:
    """Return `indices` in rows of `size`, padded with the last index, and the mask of non-padding entries."""
    offsets = device.xp.arange(-(-len(indices) // size) * size).reshape(-1, size)
    return indices[device.xp.minimum(offsets, len(indices) - 1)], offsets < len(indices)


def compute_bounding_boxes(device: Device, points: DeviceArray) -> DeviceArray:
    """Return the minimum and the maximum corner of each batch, with shape (batches, 2, 3)."""
    return device.asarray(device.xp.stack([points.min(axis=2).T, points.max(axis=2).T], axis=1))


@device_function
def get_squared_box_distance(grid: BatchGeometry, batch: int, atom: int) -> float:
    total = 0.0
    for axis in range(3):
        x = grid.positions[atom, axis]
        gap = max(max(grid.boxes[batch, 0, axis] - x, x - grid.boxes[batch, 1, axis]), 0.0)
        total += gap * gap
    return total


@device_function
def get_displacement(grid: BatchGeometry, batch: int, point: int, atom: int) -> tuple[float, float, float]:
    """Return the vector from an atom to a point."""
    b, p, a = unsigned(batch), unsigned(point), unsigned(atom)
    return (
        grid.points[0, b, p] - grid.positions[a, 0],
        grid.points[1, b, p] - grid.positions[a, 1],
        grid.points[2, b, p] - grid.positions[a, 2],
    )
