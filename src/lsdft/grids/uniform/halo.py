"""The region of a grid that a rank's Gaussians overlap, and its exchange with the slabs of the grid."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import DeviceArray
from lsdft.grids.uniform.fft import Grid

Box = tuple[slice, ...]


def _split_axis(first: int, size: int, period: int, offsets: NDArray[np.int64]) -> list[tuple[slice, slice]]:
    """Return (region slice, grid slice) along one axis, for the ranges in which neither index wraps."""
    indices = np.arange(first, first + size)
    region_indices, grid_indices = indices % size, indices % period
    edges = np.union1d(np.flatnonzero((region_indices == 0) | np.isin(grid_indices, offsets)), [0, size])
    ranges = zip(region_indices[edges[:-1]], grid_indices[edges[:-1]], np.diff(edges), strict=True)
    return [(slice(a, a + length), slice(b, b + length)) for a, b, length in ranges]


class HaloRegion:
    """The points from `first` up to `last` along each axis of a periodically continued grid.

    Point i is stored at i modulo the region's size, so kernels treat a region as a small periodic grid.
    """

    def __init__(self, grid: Grid, first: NDArray[np.int64], last: NDArray[np.int64]) -> None:
        self.grid = grid
        rank = grid.ranks.rank
        covers_axis = last - first >= grid.shape
        first = np.where(covers_axis, 0, first)
        sizes = np.where(covers_axis, grid.shape, np.maximum(last - first, 1))
        self.shape = tuple(sizes.tolist())
        self._is_slab = grid.ranks.size == 1 and self.shape == grid.shape
        # For each rank: the boxes of this region in its slab, and the boxes of this slab in its region.
        self._region_boxes: list[list[Box]] = [[] for _ in range(grid.ranks.size)]
        self._slab_boxes: list[list[Box]] = [[] for _ in range(grid.ranks.size)]
        offsets = grid.plane_offsets, np.zeros(1, np.int64), np.zeros(1, np.int64)
        for region_rank, bounds in enumerate(grid.ranks.allgather((first, sizes))):
            for ranges in product(*map(_split_axis, *bounds, grid.shape, offsets)):
                region_indices, (x, y, z) = zip(*ranges, strict=True)
                slab_rank = int(np.searchsorted(grid.plane_offsets, x.start, side="right")) - 1
                if region_rank == rank:
                    self._region_boxes[slab_rank].append(region_indices)
                if slab_rank == rank:
                    planes = slice(x.start - grid.planes.start, x.stop - grid.planes.start)
                    self._slab_boxes[region_rank].append((planes, y, z))

    def reduce_to_slab(self, values: DeviceArray) -> DeviceArray:
        """Return this rank's slab of the sum of all ranks' regions."""
        if self._is_slab:
            return values
        field = self.grid.device.xp.zeros(self.grid.field_shape)
        self._accumulate_boxes(values, self._region_boxes, field, self._slab_boxes)
        return field

    def gather_from_slabs(self, field: DeviceArray) -> DeviceArray:
        """Return the values of `field` in the region. This is the transpose of `reduce_to_slab`."""
        if self._is_slab:
            return field
        values = self.grid.device.xp.zeros(self.shape)
        self._accumulate_boxes(field, self._slab_boxes, values, self._region_boxes)
        return values

    def _accumulate_boxes(
        self, source: DeviceArray, sends: list[list[Box]], target: DeviceArray, receives: list[list[Box]]
    ) -> None:
        xp, ranks = self.grid.device.xp, self.grid.ranks
        parts = [[source[box] for box in boxes if rank != ranks.rank] for rank, boxes in enumerate(sends)]
        send_buffer = xp.concatenate([xp.empty(0), *(x.ravel() for rank_parts in parts for x in rank_parts)])
        transfer = ranks.alltoallv([send_buffer], [[sum(x.size for x in rank_parts) for rank_parts in parts]])
        for source_box, target_box in zip(sends[ranks.rank], receives[ranks.rank], strict=True):
            target[target_box] += source[source_box]
        (recv_buffer,), start = transfer.wait(), 0
        for box in (box for rank, boxes in enumerate(receives) if rank != ranks.rank for box in boxes):
            part = target[box]
            part += recv_buffer[start : start + part.size].reshape(part.shape)
            start += part.size
