"""One periodic grid, distributed over ranks, and its Fourier transforms.

A rank holds a real-space *field* on a slab of planes of constant x. Its Fourier *coefficients* are the half
that `rfftn` returns, scaled so that the first one is the mean. Their y frequencies are distributed
cyclically, so that a frequency is on the same rank for every grid.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import Device, DeviceArray
from blocksparse.parallel import Communicator
from lsdft.runtime.memory import MIN_BATCH_BYTES, get_batch_bytes, split_into_batches

Shape = tuple[int, int, int]

MAX_TRANSFORM_POINTS = 2**31 - 1  # cuFFT's plans use 32-bit sizes
# A 3-D transform copies its input, and cuFFT keeps a work area for each direction on each multigrid level.
MIN_ARRAYS_PER_WORKSPACE = 8
MAX_PLAN_FRACTION = 0.15  # of the workspace, for cached plans while the density solver runs


def get_coefficient_bytes(shape: Shape, rank_count: int) -> float:
    """Return the size of one rank's Fourier coefficients. A field is slightly smaller."""
    return 16 * shape[0] * shape[1] * (shape[2] // 2 + 1) / rank_count


def _needs_batched_transform(device: Device, shape: Shape) -> bool:
    size = get_coefficient_bytes(shape, 1)
    return prod(shape) > MAX_TRANSFORM_POINTS or (
        size > MIN_BATCH_BYTES and MIN_ARRAYS_PER_WORKSPACE * size > device.budget.get_workspace_bytes()
    )


def estimate_transform_bytes(device: Device, shape: Shape, rank_count: int) -> float:
    """Return the bytes that a transform needs in addition to its argument and its result."""
    size = get_coefficient_bytes(shape, rank_count)
    if rank_count > 1:  # the transformed planes, and the send and receive buffers
        return 3 * size
    if _needs_batched_transform(device, shape):  # a batch, its contiguous copy and its transform
        return 3 * get_batch_bytes(device, size)
    return size


def estimate_plan_bytes(device: Device, shape: Shape, rank_count: int) -> float:
    """Return the bytes of the work areas of a grid's cached cuFFT plans."""
    size = get_coefficient_bytes(shape, rank_count)
    if rank_count == 1 and _needs_batched_transform(device, shape):  # one for each size of batch
        size = 2 * get_batch_bytes(device, size)
    return 2 * size * device.is_gpu


def release_transform_plans(device: Device) -> None:
    """Free the cached cuFFT plans if their work areas, which cannot spill, exceed `MAX_PLAN_FRACTION`."""
    if device.is_gpu:
        plans = device.xp.fft.config.get_plan_cache()
        size = plans.get_curr_memsize()
        if size > MIN_BATCH_BYTES and size > MAX_PLAN_FRACTION * device.budget.get_workspace_bytes():
            plans.clear()


class Grid:
    """Rank r has the planes `plane_offsets[r]:plane_offsets[r + 1]`. The rows of `cell` span the grid."""

    def __init__(self, device: Device, ranks: Communicator, cell: NDArray[np.float64], shape: Shape) -> None:
        self.device, self.ranks, self.shape = device, ranks, shape
        self.volume = float(abs(np.linalg.det(cell)))
        self.point_volume = self.volume / int(np.prod(shape))
        self._reciprocal = 2 * np.pi * np.linalg.inv(cell).T
        self.plane_offsets = np.arange(ranks.size + 1) * shape[0] // ranks.size
        self.planes = slice(*self.plane_offsets[ranks.rank : ranks.rank + 2].tolist())
        x, y, z = ((np.arange(n) + n // 2) % n - n // 2 for n in shape)
        self._lines = [np.flatnonzero(y % ranks.size == rank) for rank in range(ranks.size)]
        self.frequencies = x, y[self._lines[ranks.rank]], abs(z[: shape[2] // 2 + 1])
        self.field_shape = self.planes.stop - self.planes.start, shape[1], shape[2]
        self.reciprocal_shape = tuple(map(len, self.frequencies))

    @cached_property
    def _batches(self) -> list[list[slice]]:
        """Slices of the x axis, and of the y axis, that bound the temporaries in reciprocal space."""
        size = 16 * prod(self.reciprocal_shape)
        return [split_into_batches(self.device, length, size) for length in self.reciprocal_shape[:2]]

    @cached_property
    def _is_transform_batched(self) -> bool:
        return self.ranks.size == 1 and _needs_batched_transform(self.device, self.shape)

    def _allocate_coefficients(self) -> DeviceArray:
        return self.device.allocate(prod(self.reciprocal_shape), np.complex128).reshape(self.reciprocal_shape)

    def _compute_batched_fft(self, field: DeviceArray) -> DeviceArray:
        fft, coefficients = self.device.fft, self._allocate_coefficients()
        for planes in self._batches[0]:
            # cuFFT needs its real input aligned to 16 bytes, which a view of odd planes is not.
            coefficients[planes] = fft.rfftn(field[planes].copy(), axes=(1, 2), norm="forward")
        for lines in self._batches[1]:
            coefficients[:, lines] = fft.fftn(coefficients[:, lines], axes=(0,), norm="forward")
        return coefficients

    def _compute_batched_ifft(self, coefficients: DeviceArray) -> DeviceArray:
        fft, intermediate = self.device.fft, self._allocate_coefficients()
        for lines in self._batches[1]:
            intermediate[:, lines] = fft.ifftn(coefficients[:, lines], axes=(0,), norm="forward")
        # A real plane is smaller than a complex one, so the field overwrites only planes that have been read.
        field = intermediate.reshape(-1).view(np.float64)[: prod(self.shape)].reshape(self.shape)
        for planes in self._batches[0]:
            field[planes] = fft.irfftn(intermediate[planes], s=self.shape[1:], axes=(1, 2), norm="forward")
        return field

    def to_reciprocal_space(self, field: DeviceArray) -> DeviceArray:
        xp, fft = self.device.xp, self.device.fft
        if self._is_transform_batched:
            return self._compute_batched_fft(field)
        if self.ranks.size == 1:
            return fft.rfftn(field, norm="forward")
        planes = xp.empty((0, self.shape[1], self.reciprocal_shape[2]), complex)
        if len(field):
            planes = fft.rfftn(field, axes=(1, 2), norm="forward")
        parts = [planes[:, self.device.asarray(lines)].ravel() for lines in self._lines]
        del planes
        coefficients = self._exchange_values(xp.concatenate(parts), list(map(len, parts)))
        coefficients = coefficients.reshape(self.reciprocal_shape)
        if not coefficients.size:
            return coefficients
        return self.device.asarray(fft.fftn(coefficients, axes=(0,), norm="forward"))

    def to_real_space(self, coefficients: DeviceArray) -> DeviceArray:
        xp, fft = self.device.xp, self.device.fft
        if self._is_transform_batched:
            return self._compute_batched_ifft(coefficients)
        if self.ranks.size == 1:
            return fft.irfftn(coefficients, s=self.shape, axes=(0, 1, 2), norm="forward")
        if coefficients.size:
            coefficients = fft.ifftn(coefficients, axes=(0,), norm="forward")
        (_, line_count, depth), plane_count = self.reciprocal_shape, self.field_shape[0]
        counts = np.diff(self.plane_offsets) * line_count * depth
        receive_buffer = self._exchange_values(coefficients.ravel(), counts)
        if not plane_count:
            return xp.empty(self.field_shape)
        planes, start = xp.empty((plane_count, self.shape[1], depth), complex), 0
        for lines in self._lines:
            part = receive_buffer[start : start + plane_count * len(lines) * depth]
            planes[:, self.device.asarray(lines)] = part.reshape(plane_count, len(lines), depth)
            start += len(part)
        return fft.irfftn(planes, s=self.shape[1:], axes=(1, 2), norm="forward")

    def _exchange_values(self, values: DeviceArray, counts: Any) -> DeviceArray:
        return self.ranks.alltoallv([values], [counts]).wait()[0]

    @cached_property
    def shared_frequencies(self) -> list[tuple[slice, ...]]:
        """The coefficient ranges common to all finer grids. Nyquist planes are ambiguous, and excluded."""
        ranges = []
        for frequencies, n in zip(self.frequencies, self.shape, strict=True):
            below_nyquist = frequencies[2 * abs(frequencies) < n]
            negative_count = int((below_nyquist < 0).sum())
            negative_range = [slice(-negative_count, None)] if negative_count else []
            ranges.append([slice(len(below_nyquist) - negative_count), *negative_range])
        return list(product(*ranges))

    def restrict_coefficients(self, fine_coefficients: DeviceArray) -> DeviceArray:
        """Return the Fourier coefficients of a finer grid, truncated to the frequencies of this one."""
        coefficients = self.device.xp.zeros(self.reciprocal_shape, complex)
        for part in self.shared_frequencies:
            coefficients[part] = fine_coefficients[part]
        return coefficients

    def add_to_fine_grid(self, coefficients: DeviceArray, fine_coefficients: DeviceArray) -> None:
        for part in self.shared_frequencies:
            fine_coefficients[part] += coefficients[part]

    def get_wavevectors(self, direction: int, planes: slice = slice(None)) -> DeviceArray:
        """Return one Cartesian component of G, which broadcasts over `coefficients[planes]`.

        Nyquist frequencies count as 0.
        """
        factors, axes = self._reciprocal[:, direction].tolist(), [self._axes[0][planes], *self._axes[1:]]
        first, *others = (factor * axis for factor, axis in zip(factors, axes, strict=True) if factor)
        return sum(others, first)

    def get_derivative(
        self, coefficients: DeviceArray, direction: int, in_place: bool = False
    ) -> DeviceArray:
        """Return the Fourier coefficients of a field's derivative along a Cartesian `direction`."""
        result = coefficients if in_place else self._allocate_coefficients()
        for planes in self._batches[0]:
            self.device.xp.multiply(
                coefficients[planes], 1j * self.get_wavevectors(direction, planes), out=result[planes]
            )
        return result

    @cached_property
    def _axes(self) -> list[DeviceArray]:
        axes = [(2 * abs(x) < n) * x.astype(float) for x, n in zip(self.frequencies, self.shape, strict=True)]
        return list(map(self.device.asarray, np.ix_(*axes)))

    def tabulate_kernel(self, function: Callable[[DeviceArray], Any], zero_value: float = 0.0) -> DeviceArray:
        """Tabulate the real `function` of G^2, with `zero_value` at G = 0, and 0 on Nyquist planes."""
        xp = self.device.xp
        values = xp.empty(self.reciprocal_shape)
        for planes in self._batches[0]:
            squares = sum(self.get_wavevectors(k, planes) ** 2 for k in range(3))
            values[planes] = xp.where(squares > 0, function(xp.maximum(squares, 1e-30)), zero_value)
        for axis, (frequencies, n) in enumerate(zip(self.frequencies, self.shape, strict=True)):
            for nyquist in np.flatnonzero(2 * abs(frequencies) == n).tolist():
                values[(slice(None),) * axis + (nyquist,)] = 0.0
        return values

    @property
    def multiplicities(self) -> DeviceArray:
        """The number of plane waves that each coefficient represents, as a broadcastable array."""
        return self.device.asarray(np.where(2 * self.frequencies[2] % self.shape[2], 2.0, 1.0))

    def integrate_field(self, coefficients: DeviceArray) -> float:
        mean = float(coefficients[0, 0, 0].real) if self.ranks.rank == 0 else 0.0
        return self.volume * self.ranks.sum(mean)

    def integrate_gradients(self, left: DeviceArray, right: DeviceArray) -> NDArray[np.float64]:
        """Return the matrix of the integrals of (d left / d r_a) (d right / d r_b)."""
        integrals, get_wavevectors = np.empty((3, 3)), self.get_wavevectors
        for a, b in np.ndindex(3, 3):
            integrals[a, b] = self._integrate_batches(
                (get_wavevectors(a, planes) * left[planes], get_wavevectors(b, planes) * right[planes])
                for planes in self._batches[0]
            )
        return integrals

    def integrate_product(
        self, left: DeviceArray, right: DeviceArray, subtrahend: DeviceArray | None = None
    ) -> float:
        """Return the integral of `left` times `right - subtrahend`, from their Fourier coefficients."""
        indices = [(..., planes, slice(None), slice(None)) for planes in self._batches[0]]
        return self._integrate_batches(
            (left[index], right[index] if subtrahend is None else right[index] - subtrahend[index])
            for index in indices
        )

    def _integrate_batches(self, factors: Iterable[tuple[DeviceArray, DeviceArray]]) -> float:
        """Integrate `factors` per batch: CuPy's `vdot` allocates temporaries as large as its arguments."""
        vdot = self.device.xp.vdot
        planes = [0] if self.shape[2] % 2 else [0, -1]  # these planes contain their own complex conjugates
        first, *others = (
            2 * vdot(left, right) - sum(vdot(left[..., k], right[..., k]) for k in planes)
            for left, right in factors
        )
        return self.volume * self.ranks.sum(float(sum(others, first).real))
