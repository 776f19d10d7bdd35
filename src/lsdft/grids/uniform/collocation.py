"""Gaussians times polynomials on a grid hierarchy: collocation, and its transpose, integration."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, ClassVar, NamedTuple

import numpy as np

from blocksparse import tuning_table
from blocksparse.backend import (
    ON_GPU,
    SIMD_WIDTH,
    Device,
    DeviceArray,
    HostArray,
    Kernel,
    get_thread_count,
    kernel,
    launch_kernels,
    local_array,
    simd_load,
    simd_store,
    simd_sum,
    team_sum,
)
from lsdft.grids.uniform.hierarchy import GridHierarchy
from lsdft.grids.uniform.traversal import (
    COLUMN_WIDTH,
    GaussianArrays,
    GridArrays,
    make_orthogonal_traversal,
    make_skewed_traversal,
)
from lsdft.integrals.harmonics import count_monomials, tabulate_adjacent_monomials
from lsdft.runtime.spillable import spillable

CPU_BATCH_SIZE = 64  # Gaussians per team in integration
MAX_LIMITED_DEGREE = 4  # above it, a register limit would spill the moments
MAX_ORTHOGONAL_COSINE = 1e-14
KERNEL_NAMES = ("collocation", "integration")  # in the tuning table, indexed by `is_adjoint`


@dataclass(frozen=True)
class GridParameters:
    """The launch shape on the GPU."""

    lanes: int = 32  # per Gaussian; each eight of them take every so many planes
    batch_size: int = 2  # consecutive Gaussians per team
    block_size: int = 128
    max_registers: int = 128  # per thread; with fewer, more threads are resident, but values may spill

    VERSION: ClassVar = 1
    CHOICES: ClassVar[dict[str, tuple[int, ...]]] = {
        "lanes": (8, 16, 32),
        "batch_size": (1, 2, 4, 16),
        "block_size": (32, 64, 128, 256),
        "max_registers": (64, 96, 128, 255),
    }

    def fits_device(self, device: Device) -> bool:
        return device.is_gpu or self == GridParameters()


@spillable("centers", "exponents", "levels")
@dataclass(frozen=True)
class Gaussians:
    """Functions q(r - center) exp(-exponent |r - center|^2), with polynomials q up to `degree`.

    The centers are in the coordinates along the hierarchy's axes. Each function is assigned to one level.
    """

    degree: int
    centers: DeviceArray
    exponents: DeviceArray
    levels: DeviceArray

    def select_functions(self, indices: DeviceArray, extra_degree: int = 0) -> "Gaussians":
        arrays = self.centers[indices], self.exponents[indices], self.levels[indices]
        return Gaussians(self.degree + extra_degree, *arrays)

    def load_arrays(self, radii: DeviceArray, coefficients: DeviceArray) -> GaussianArrays:
        return GaussianArrays(self.centers, self.exponents, self.levels, radii, coefficients)


def compute_strain_derivative(
    gaussians: Gaussians, coefficients: DeviceArray, moments: DeviceArray, axes: HostArray
) -> HostArray:
    """Return the derivative of the Gaussians' integrals with respect to a strain about each center.

    The degree of `coefficients` is two less than that of `moments`.
    """
    overlaps, scaled_overlaps = (
        Device.to_host(x.T @ moments) for x in (coefficients, coefficients * gaussians.exponents[:, None])
    )
    table, rows = tabulate_adjacent_monomials(gaussians.degree - 1), np.arange(len(overlaps))[:, None, None]
    powers, lower, higher = np.split(table, 3, axis=1)
    terms = powers[: len(rows), :, None] * overlaps[rows, higher[lower[: len(rows)]]]
    gaussian_term = -2 * scaled_overlaps[rows, higher[higher[: len(rows)]]].sum(axis=0)
    return (np.linalg.inv(axes) @ terms.sum(axis=0) + axes.T @ gaussian_term) @ axes


class _Schedule(NamedTuple):
    """On the GPU, a team takes `batch_size` consecutive Gaussians.

    On the CPU, each `part_count` teams share the Gaussians `order[offsets[k]:offsets[k + 1]]`.
    """

    batch_size: int
    part_count: int
    order: Any
    offsets: Any


@cache
def _make_grid_kernel(
    degree: int, is_adjoint: bool, is_orthogonal: bool, lanes: int, block_size: int, max_registers: int
) -> Kernel:
    traverse_points = (make_orthogonal_traversal if is_orthogonal else make_skewed_traversal)(
        degree, is_adjoint
    )
    monomial_count = count_monomials(degree)
    volume_size = monomial_count * COLUMN_WIDTH
    max_registers = max_registers if degree <= MAX_LIMITED_DEGREE else 255

    @kernel(lanes, block_size=block_size, max_registers=max_registers)
    def traverse_gaussians(
        team: int,
        lane: int,
        schedule: _Schedule,
        grid: GridArrays,
        gaussians: GaussianArrays,
        buffer: DeviceArray,
    ) -> None:
        volume = local_array(volume_size, np.float64)
        if ON_GPU:
            part, start = 0, team * schedule.batch_size
            stop = min(start + schedule.batch_size, len(gaussians.radii))
        else:
            part, batch = team % schedule.part_count, team // schedule.part_count
            start, stop = schedule.offsets[batch], schedule.offsets[batch + 1]
        for index in range(start, stop):
            n = index
            if not ON_GPU:
                n = schedule.order[index]
            if gaussians.radii[n] <= 0.0:
                continue
            if is_adjoint:
                for m in range(monomial_count):
                    simd_store(volume, m * SIMD_WIDTH, 0.0)
            traverse_points(lane, part, schedule.part_count, grid, gaussians, n, volume, buffer)
            if is_adjoint:
                for m in range(monomial_count):
                    moment = team_sum(simd_sum(simd_load(volume, m * SIMD_WIDTH)))
                    if lane == 0:
                        gaussians.coefficients[n, m] = moment

    return traverse_gaussians


def _schedule_teams(
    device: Device, gaussians: GaussianArrays, is_adjoint: bool, batch_size: int
) -> tuple[int, _Schedule]:
    """Return the team count and the schedule. The CPU visits one level after another, for its caches."""
    count = len(gaussians.radii)
    if device.is_gpu:
        unused = device.xp.empty(0, np.int64)
        return -(-count // batch_size), _Schedule(batch_size, 1, unused, unused)
    levels = device.to_host(gaussians.levels)
    if is_adjoint:
        offsets, part_count = np.append(np.arange(0, count, CPU_BATCH_SIZE), count), 1
    else:
        # Teams write to different levels or planes, so they need no atomics. Each plane part repeats the
        # setup of a Gaussian, so the planes are split only as far as the largest level requires.
        level_sizes = np.bincount(levels, minlength=1)
        offsets = np.append(0, level_sizes.cumsum())
        part_count = -(-get_thread_count() // (2 if 2 * level_sizes.max() < count else 1))
    return (len(offsets) - 1) * part_count, _Schedule(0, part_count, levels.argsort(kind="stable"), offsets)


def _prepare_launch(
    device: Device,
    variant: tuple[int, bool, bool],
    parameters: GridParameters,
    arguments: tuple[GridArrays, GaussianArrays, DeviceArray],
) -> tuple[Any, ...]:
    """Return the kernel, its team count and its arguments. `variant` starts those of `_make_grid_kernel`."""
    traverse = _make_grid_kernel(*variant, parameters.lanes, parameters.block_size, parameters.max_registers)
    return traverse, *_schedule_teams(device, arguments[1], variant[1], parameters.batch_size), *arguments


def _prepare_empty_launch(device: Device, degree: int, is_adjoint: bool, parameters: GridParameters) -> Any:
    """Return a launch for one Gaussian of radius 0."""
    zeros = device.xp.zeros
    vector, matrix = zeros(1), zeros((1, 1))
    grid = GridArrays(zeros(7), zeros((1, 1), np.int64), matrix)
    gaussians = GaussianArrays(matrix, vector, zeros(1, np.uint8), vector, matrix)
    return _prepare_launch(device, (degree, is_adjoint, False), parameters, (grid, gaussians, vector))


def compile_kernels(device: Device, max_degree: int, is_adjoint: bool, parameters: GridParameters) -> None:
    degrees = range(max_degree + 1)
    launch_kernels(device, (_prepare_empty_launch(device, x, is_adjoint, parameters) for x in degrees))


def _select_parameters(device: Device, is_adjoint: bool) -> GridParameters:
    return tuning_table.get_table(device).select_parameters(KERNEL_NAMES[is_adjoint], GridParameters())


def prefetch_kernels(device: Device, degrees: set[int]) -> None:
    """On a GPU, start to compile collocation and integration for these `degrees` in the background."""
    for is_adjoint, degree in product((False, True), degrees if device.is_gpu else ()):
        parameters = _select_parameters(device, is_adjoint)
        traverse, _, *examples = _prepare_empty_launch(device, degree, is_adjoint, parameters)
        traverse.prefetch_variant(device, *examples)


class Collocator:
    """Collocates Gaussians into a hierarchy's buffer, and integrates a buffer over them.

    Both visit at least the points within each Gaussian's radius, and the same points for equal radii.
    `extra_degree` is added to the degree of the Gaussians' polynomials.
    """

    def __init__(self, hierarchy: GridHierarchy) -> None:
        self.device = device = hierarchy.device
        metric = hierarchy.axes @ hierarchy.axes.T
        self._is_orthogonal = (
            bool(abs(metric - np.eye(3)).max() < MAX_ORTHOGONAL_COSINE) and not device.is_gpu
        )
        z_weight = 1 - metric[1, 2] ** 2
        z_per_x = (metric[0, 1] * metric[1, 2] - metric[0, 2]) / z_weight
        x_weight = 1 - metric[0, 1] ** 2 - z_weight * z_per_x**2
        geometry = [-metric[0, 1], -metric[1, 2], z_per_x, z_weight, x_weight, z_weight**-0.5, x_weight**-0.5]
        shapes = np.column_stack([[region.shape for region in hierarchy.regions], hierarchy.offsets[:-1]])
        self._grid = GridArrays(
            device.asarray(geometry), device.asarray(shapes, np.int64), device.asarray(hierarchy.spacings)
        )

    def add_gaussians(
        self,
        gaussians: Gaussians,
        radii: DeviceArray,
        coefficients: DeviceArray,
        buffer: DeviceArray,
        extra_degree: int = 0,
    ) -> None:
        """Add the Gaussians, with these polynomial `coefficients`, to `buffer`."""
        self._launch_kernel(
            gaussians.degree + extra_degree, False, gaussians.load_arrays(radii, coefficients), buffer
        )

    def compute_moments(
        self, gaussians: Gaussians, radii: DeviceArray, buffer: DeviceArray, extra_degree: int = 0
    ) -> DeviceArray:
        """Return the sums over the points of `buffer` times each Gaussian times each monomial."""
        degree = gaussians.degree + extra_degree
        moments = self.device.xp.zeros((len(radii), count_monomials(degree)))
        self._launch_kernel(degree, True, gaussians.load_arrays(radii, moments), buffer)
        return moments

    def _launch_kernel(
        self, degree: int, is_adjoint: bool, gaussians: GaussianArrays, buffer: DeviceArray
    ) -> None:
        device, variant = self.device, (degree, is_adjoint, self._is_orthogonal)
        parameters = _select_parameters(device, is_adjoint)
        traverse, *arguments = _prepare_launch(device, variant, parameters, (self._grid, gaussians, buffer))
        traverse(device, *arguments)
