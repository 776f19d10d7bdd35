"""A hierarchy of periodic grids, each with half the cutoff of the previous level."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.fft import next_fast_len

from blocksparse.backend import Device, DeviceArray
from blocksparse.parallel import Communicator
from lsdft.grids.uniform.fft import (
    Grid,
    Shape,
    estimate_plan_bytes,
    estimate_transform_bytes,
    get_coefficient_bytes,
)
from lsdft.grids.uniform.halo import HaloRegion

CUTOFF_RATIO = 2.0
ROW_PADDING = 8  # rows are continued periodically, so that a SIMD vector never wraps


def compute_grid_shape(cell: NDArray[np.float64], cutoff: float) -> Shape:
    """Return the smallest fast FFT shape that resolves all plane waves up to `cutoff` (Rydberg)."""
    min_sizes = np.ceil(cutoff**0.5 * np.linalg.norm(cell, axis=1) / np.pi)
    a, b, c = (next_fast_len(int(n), real=True) for n in min_sizes)
    return a, b, c


def get_level_shapes(cell: NDArray[np.float64], cutoff: float, min_cutoff: float) -> list[Shape]:
    shapes = [compute_grid_shape(cell, cutoff)]
    while (cutoff := cutoff / CUTOFF_RATIO) >= min_cutoff:
        shapes.append(compute_grid_shape(cell, cutoff))
    return list(dict.fromkeys(shapes))


def get_max_wavenumbers(cell: NDArray[np.float64], shapes: Sequence[Shape]) -> NDArray[np.float64]:
    return np.pi / (np.linalg.norm(cell, axis=1) / shapes).max(axis=1)


@dataclass(frozen=True)
class HierarchySizes:
    """The shapes of a hierarchy's levels, and the sizes of its arrays on one rank."""

    shapes: list[Shape]
    coefficient_bytes: float  # of the finest level
    buffer_bytes: float
    transform_bytes: float  # the temporaries of one transform, and the work areas of all cached plans

    @classmethod
    def from_shapes(cls, device: Device, shapes: list[Shape], rank_count: int) -> "HierarchySizes":
        plan_bytes = sum(estimate_plan_bytes(device, shape, rank_count) for shape in shapes)
        return cls(
            shapes,
            get_coefficient_bytes(shapes[0], rank_count),
            8 * sum(map(_count_padded_points, shapes)) / rank_count,
            estimate_transform_bytes(device, shapes[0], rank_count) + plan_bytes,
        )

    @property
    def transfer_bytes(self) -> float:
        """The peak of `sum_levels` or `project_to_levels`: a buffer, and a transform of the finest level."""
        return self.buffer_bytes + self.coefficient_bytes + self.transform_bytes


def _count_padded_points(shape: Sequence[int]) -> int:
    return shape[0] * shape[1] * (shape[2] + ROW_PADDING)


class GridHierarchy:
    """Grids from `cutoff` (Rydberg) down to about `min_cutoff`. Fourier coefficients are those of the finest.

    This rank's halo regions of all levels are stored in one flat *buffer*; level k starts at `offsets[k]`.
    """

    def __init__(
        self, device: Device, ranks: Communicator, cell: NDArray[np.float64], cutoff: float, min_cutoff: float
    ) -> None:
        self.device = device
        self.lengths = np.linalg.norm(cell, axis=1)
        self.axes = cell / self.lengths[:, None]
        shapes = get_level_shapes(cell, cutoff, min_cutoff)
        self.grids = [Grid(device, ranks, cell, shape) for shape in shapes]
        self.finest = self.grids[0]
        self.spacings = self.lengths / shapes
        self.max_wavenumbers = get_max_wavenumbers(cell, shapes)
        self.set_region_bounds(np.zeros((len(self.grids), 3)), np.tile(self.lengths, (len(self.grids), 1)))

    def set_region_bounds(self, lower_bounds: NDArray[np.float64], upper_bounds: NDArray[np.float64]) -> None:
        """Store only the points of level k between `lower_bounds[k]` and `upper_bounds[k]` along the axes."""
        first_indices = np.floor(lower_bounds / self.spacings).astype(np.int64)
        last_indices = np.ceil(upper_bounds / self.spacings).astype(np.int64) + np.array([1, 1, ROW_PADDING])
        self.regions = list(map(HaloRegion, self.grids, first_indices, last_indices))
        self.offsets = np.cumsum([0, *(_count_padded_points(region.shape) for region in self.regions)])

    def allocate_buffer(self, depth: int | None = None) -> DeviceArray:
        """Return a zeroed buffer for the first `depth` levels."""
        return self.device.allocate(int(self.offsets[1:][:depth][-1]), np.float64, zeroed=True)

    def _view_level(self, buffer: DeviceArray, level: int) -> DeviceArray:
        return buffer[self.offsets[level] : self.offsets[level + 1]].reshape(
            *self.regions[level].shape[:2], -1
        )

    def sum_levels(self, buffer: DeviceArray, depth: int | None = None) -> DeviceArray:
        """Return the Fourier coefficients of `depth` levels, summed over ranks. Overwrites `buffer`."""
        coarse_sum: Any = None
        for level in reversed(range(len(self.grids[:depth]))):
            view, region = self._view_level(buffer, level), self.regions[level]
            n = region.shape[2]
            for start in range(n, n + ROW_PADDING, n):
                padding = view[:, :, start : start + n]
                view[:, :, : padding.shape[2]] += padding
            coefficients = self.grids[level].to_reciprocal_space(region.reduce_to_slab(view[:, :, :n]))
            if coarse_sum is not None:
                self.grids[level + 1].add_to_fine_grid(coarse_sum, coefficients)
            coarse_sum = coefficients
        return coarse_sum

    def project_to_levels(self, coefficients: DeviceArray, depth: int | None = None) -> DeviceArray:
        """Return a buffer of the field on `depth` levels, times the point volume: `sum_levels` transposed."""
        buffer = self.allocate_buffer(depth)
        for level, (grid, region) in enumerate(zip(self.grids[:depth], self.regions, strict=False)):
            if level:
                coefficients = grid.restrict_coefficients(coefficients)
            values = region.gather_from_slabs(grid.to_real_space(coefficients))
            view, n = self._view_level(buffer, level), region.shape[2]
            for start in range(0, n + ROW_PADDING, n):
                segment = view[:, :, start : start + n]
                self.device.xp.multiply(values[:, :, : segment.shape[2]], grid.point_volume, out=segment)
            del values
        return buffer
