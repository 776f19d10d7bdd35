"""Finer quadrature around nuclei, where a functional of the density varies faster than the density does.

A *refinement* replaces the sum of w f over a grid by that over a grid of half the spacing, where the weight
w decays smoothly from 1 at a nucleus to 0 a few points away. The density between the points is interpolated
from the box of points around the atom. Refinements nest: each halves the spacing of the one before.
"""

from dataclasses import dataclass
from functools import cache
from math import factorial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammainccinv

from blocksparse.backend import DeviceArray, HostArray
from lsdft.grids.uniform.fft import Grid

MIN_WEIGHT = 1e-5
STENCIL_MARGIN = 8  # points beyond the last interpolated one
MIN_STENCIL = 14  # points on either side of the nucleus
FOURIER_DECAY = 12.0  # a density's Fourier coefficients decay by about exp(-this) up to the Nyquist limit


@dataclass(frozen=True)
class Refinement:
    """From the spacing h / 2^depth to half of it. The weight is flat up to about `width` sqrt(`order`)."""

    depth: int
    width: float  # bohr
    order: int

    def compute_weight(self, xp: Any, squared_distances: DeviceArray | HostArray) -> Any:
        """Return w at `squared_distances`: a Gaussian times a polynomial, whose transform decays quickly."""
        x = squared_distances / self.width**2
        series: Any = 1 / factorial(self.order - 1)
        for power in reversed(range(self.order - 1)):
            series = series * x + 1 / factorial(power)
        return xp.maximum(xp.exp(-x) * series - MIN_WEIGHT, 0.0)

    def differentiate_weight(self, xp: Any, squared_distances: DeviceArray | HostArray) -> Any:
        """Return the derivative of w with respect to the squared distance."""
        x = squared_distances / self.width**2
        derivative = xp.exp(-x) * x ** (self.order - 1) / (-factorial(self.order - 1) * self.width**2)
        return derivative * (squared_distances < self.radius**2)

    @property
    def radius(self) -> float:
        return self.width * float(gammainccinv(self.order, MIN_WEIGHT)) ** 0.5


@cache
def _fit_interpolation(half_width: int, fine_width: int, division: int) -> tuple[HostArray, HostArray]:
    """Return the matrices from 2 `half_width` + 1 points to values and derivatives on a finer grid.

    They are least-squares fits over all frequencies of the grid, with the largest weight on the lowest.
    """
    frequencies = np.linspace(0, np.pi, 8 * half_width)[:, None]
    weights = np.exp(-FOURIER_DECAY / np.pi * frequencies)
    samples = weights * np.exp(1j * frequencies * np.arange(-half_width, half_width + 1))
    targets = weights * np.exp(1j * frequencies * np.arange(-fine_width, fine_width + 1) / division)
    inverse = np.linalg.pinv(np.vstack([samples.real, samples.imag]))
    values, derivatives = (
        (inverse @ np.vstack([x.real, x.imag])).T for x in (targets, 1j * frequencies * targets)
    )
    return values, derivatives


class Patches:
    """One refinement around each of `atoms`. Arrays over their points have the shape (points, atoms)."""

    def __init__(
        self,
        grid: Grid,
        cell: NDArray[np.float64],
        refinement: Refinement,
        atoms: HostArray,
        positions: HostArray,
    ) -> None:
        self.refinement, self.atoms, self._device = refinement, atoms, (device := grid.device)
        steps, division = cell / np.array(grid.shape)[:, None], 2 ** (refinement.depth + 1)
        inverse = np.linalg.inv(steps)
        grid_indices = np.rint(positions @ inverse).astype(np.int64)
        self._shifts = device.asarray((grid_indices @ steps - positions).T)
        self._to_cartesian = device.asarray(inverse)

        extents = refinement.radius * np.linalg.norm(inverse, axis=0) + 0.5
        fine_widths = (division * extents).astype(np.int64)
        half_widths = np.maximum(extents.astype(np.int64) + STENCIL_MARGIN, MIN_STENCIL)
        self.first, self.last = grid_indices - half_widths, grid_indices + half_widths + 1
        self._matrices = [
            tuple(map(device.asarray, _fit_interpolation(half_width, fine_width, division)))
            for half_width, fine_width in zip(half_widths.tolist(), fine_widths.tolist(), strict=True)
        ]

        points = np.indices(2 * fine_widths + 1).reshape(3, -1).T - fine_widths
        vectors = points @ steps / division
        max_shift = np.linalg.norm((np.indices((2, 2, 2)).reshape(3, -1).T - 0.5) @ steps, axis=1).max()
        sphere_indices = np.flatnonzero(np.linalg.norm(vectors, axis=1) < refinement.radius + max_shift)
        self.box_size, self._indices = len(points), device.asarray(sphere_indices)
        self._vectors = device.asarray(vectors[sphere_indices].T)
        # The fine sum minus the coarse sum, in units of the grid's point volume
        is_coarse_point = (points[sphere_indices] % 2 == 0).all(axis=1)
        self.quadrature = device.asarray((1 - 8 * is_coarse_point[:, None]) / division**3)

    def get_vectors(self, batch: slice) -> DeviceArray:
        """Return the vectors from the nuclei to the points, with the direction on a leading axis."""
        return self._vectors[:, :, None] + self._shifts[:, None, batch]

    def get_flat_indices(self, batch: slice, shape: tuple[int, ...]) -> DeviceArray:
        """Return the indices of the boxes of the atoms in `batch`, in a flattened halo region of `shape`."""
        x, y, z = (
            self._device.asarray((self.first[batch, k, None] + np.arange(values.shape[1])) % shape[k])
            for k, (values, _) in enumerate(self._matrices)
        )
        return (
            (x[:, :, None] * shape[1] + y[:, None, :])[..., None] * shape[2] + z[:, None, None, :]
        ).ravel()

    def interpolate_field(
        self, boxes: DeviceArray, with_gradient: bool
    ) -> tuple[DeviceArray, list[DeviceArray]]:
        """Return the values at the points and, if `with_gradient`, their Cartesian gradient."""
        parts = [boxes]
        for values, derivatives in reversed(self._matrices):  # each pass moves the last axis to the front
            lines = [part.reshape(-1, values.shape[1]).T for part in parts]
            parts = [values @ line for line in lines]
            if with_gradient:
                parts.insert(1, derivatives @ lines[0])
        field, *gradient = (part.reshape(self.box_size, -1).take(self._indices, axis=0) for part in parts)
        return field, self._transform_vector(self._to_cartesian, gradient)

    def restrict_field(self, field: DeviceArray, gradient: list[DeviceArray]) -> DeviceArray:
        """Apply the transpose of `interpolate_field`."""
        parts = []
        for part in (field, *self._transform_vector(self._to_cartesian.T, gradient)):
            parts.append(self._device.xp.zeros((self.box_size, field.shape[1])))
            parts[-1][self._indices] = part
        for values, derivatives in self._matrices:
            lines = [part.reshape(len(values), -1).T for part in parts]
            gradient_term = lines.pop(1) @ derivatives if gradient else 0.0
            parts = [line @ values for line in lines]
            parts[0] += gradient_term
        return parts[0].ravel()

    def _transform_vector(self, matrix: DeviceArray, vector: list[DeviceArray]) -> list[DeviceArray]:
        xp = self._device.xp
        return list(xp.tensordot(matrix, xp.stack(vector), axes=1)) if vector else []
