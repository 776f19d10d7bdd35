"""The octree of the fast multipole method: the occupied cubes of a uniform grid, and their ancestors."""

from dataclasses import dataclass

import numpy as np

from blocksparse.backend import Device, DeviceArray

KEY_BITS = 20  # per axis


def encode_cells(cells: DeviceArray) -> DeviceArray:
    """Return a key for each row of integer coordinates. It is linear, so it also encodes differences."""
    return (cells[:, 0] << 2 * KEY_BITS) + (cells[:, 1] << KEY_BITS) + cells[:, 2]


def decode_cells(device: Device, keys: DeviceArray) -> DeviceArray:
    bias, shifts = 1 << KEY_BITS - 1, device.upload_constant(KEY_BITS * np.arange(3)[::-1])
    biased = keys + bias * (1 + (1 << KEY_BITS) + (1 << 2 * KEY_BITS))
    return (biased[:, None] >> shifts & 2 * bias - 1) - bias


@dataclass(frozen=True)
class Level:
    """Cubes of one `edge`, in Morton order.

    Box k is child `octants[k]` of box `parents[k]` of the next level. `leaf_boxes` has the box of each leaf.
    """

    edge: float
    keys: DeviceArray
    centers: DeviceArray
    parents: DeviceArray
    octants: DeviceArray
    leaf_boxes: DeviceArray

    def __len__(self) -> int:
        return len(self.keys)


class Octree:
    """The boxes that contain `points`. `levels` starts with the leaves, and ends with the root's children."""

    def __init__(self, device: Device, points: DeviceArray, leaf_edge: float) -> None:
        self._device, self._leaf_edge = device, leaf_edge
        lower, upper = (device.to_host(x) for x in (points.min(axis=0), points.max(axis=0)))
        cell_counts = (upper - lower) / leaf_edge // 1 + 1
        origin = (lower + upper - cell_counts * leaf_edge) / 2
        self._origin = device.asarray(origin)
        self._sorted_keys = device.xp.unique(self._encode_points(points))
        cells = device.to_host(decode_cells(device, self._sorted_keys))
        depth = max(1, int(cells.max()).bit_length())
        digits = np.stack([(cells >> bit & 1) @ [4, 2, 1] for bit in range(depth)])
        order = np.lexsort(digits)
        self._leaves = device.asarray(np.argsort(order))
        cells, octants, leaf_boxes = cells[order], digits[:, order], np.arange(len(cells))
        self.levels: list[Level] = []
        for bit in range(depth):
            first_leaves = np.flatnonzero(np.diff(leaf_boxes, prepend=-1))
            boxes, edge = cells[first_leaves] >> bit, leaf_edge * 2**bit
            leaf_parents = np.cumsum([0, *np.diff(cells >> bit + 1, axis=0).any(axis=1)])
            arrays = origin + (boxes + 0.5) * edge, leaf_parents[first_leaves], octants[bit, first_leaves]
            keys = encode_cells(device.asarray(boxes))
            self.levels.append(Level(edge, keys, *map(device.asarray, (*arrays, leaf_boxes))))
            leaf_boxes = leaf_parents

    def _encode_points(self, points: DeviceArray) -> DeviceArray:
        return encode_cells(((points - self._origin) / self._leaf_edge).astype(np.int64))

    def find_leaves(self, points: DeviceArray) -> DeviceArray:
        """Return the leaf of each of `points`, which must be among those of the constructor."""
        return self._leaves[self._device.xp.searchsorted(self._sorted_keys, self._encode_points(points))]
