"""Poisson's equation with open boundaries, for a molecule, a wire or a slab.

Images interact only through the smooth part of the charge. That part is subtracted from the periodic
solution, and solved on a coarse grid that is twice as long along the open axes, with a kernel that is
truncated before the images (Hockney's method).
"""

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import Device, DeviceArray
from lsdft.grids.uniform.fft import (
    Grid,
    Shape,
    estimate_plan_bytes,
    estimate_transform_bytes,
    get_coefficient_bytes,
)
from lsdft.grids.uniform.halo import HaloRegion
from lsdft.grids.uniform.hierarchy import compute_grid_shape
from lsdft.runtime.memory import Footprint
from lsdft.runtime.spillable import spillable
from lsdft.system.structure import System

COARSE_CUTOFF = 60.0  # Rydberg
EDGE_DECAY = 12.0  # smoothing damps the coarse grid's highest frequency by exp(-EDGE_DECAY)
# The quadrature over the exponents t of the Gaussians that sum to 1/r. Its relative error is about 1e-11.
MIN_EXPONENT = 1e-16  # bohr^-2
PANEL_COUNT, NODES_PER_PANEL = 20, 10


def _get_grid_shapes(system: System, finest: Shape) -> tuple[Shape, Shape]:
    """Return the shapes of the coarse grid and of the doubled grid."""
    shape = np.minimum(compute_grid_shape(system.cell, COARSE_CUTOFF), finest)
    return tuple(shape.tolist()), tuple((shape * (2 - system.periodic)).tolist())


def estimate_open_poisson_bytes(device: Device, system: System, finest: Shape) -> Footprint:
    rank_count, shapes = system.ranks.size, _get_grid_shapes(system, finest)
    coarse, doubled = (get_coefficient_bytes(shape, rank_count) for shape in shapes)
    plan_bytes = sum(estimate_plan_bytes(device, shape, rank_count) for shape in shapes)
    # The charge, its product with the kernel and the potential, on either grid.
    temporary = 3 * (coarse + doubled) + estimate_transform_bytes(device, shapes[1], rank_count) + plan_bytes
    kernel_bytes = coarse + doubled / 2
    return Footprint(spillable=kernel_bytes) + Footprint.for_operation(kernel_bytes, temporary)


@spillable("_smoothing", "_periodic_kernel", "_kernel")
class OpenPoisson:
    """The correction for open boundaries. Charges and potentials are Fourier coefficients on `finest`."""

    def __init__(self, finest: Grid, system: System) -> None:
        device, ranks, xp = finest.device, finest.ranks, finest.device.xp
        self._system, factors = system, 2 - system.periodic
        shape, doubled_shape = _get_grid_shapes(system, finest.shape)
        self._grid = grid = Grid(device, ranks, system.cell, shape)
        self._doubled = doubled = Grid(device, ranks, system.cell * factors[:, None], doubled_shape)
        first = np.array([grid.planes.start, 0, 0])
        self._region = HaloRegion(doubled, first, first + grid.field_shape)

        max_wavenumber = np.pi * (shape / np.linalg.norm(system.cell, axis=1)).min()
        self._exponent = exponent = float(max_wavenumber**2 / (4 * EDGE_DECAY))
        self._smoothing = grid.tabulate_kernel(lambda g2: xp.exp(-g2 / (4 * exponent)), 1.0)
        # The mean of the periodic potential is zero, but that of its short-range part is not.
        self._periodic_kernel = grid.tabulate_kernel(lambda g2: 4 * np.pi / g2, -2 * np.pi / exponent)
        self._kernel = self._tabulate_kernel()

    def _tabulate_kernel(self, is_derivative: bool = False) -> DeviceArray:
        """Return the open kernel, or its derivative with respect to G^2 along the periodic axes."""
        system = self._system
        if system.periodic.sum() == 2:
            return _compute_slab_kernel(self._doubled, system.cell[~system.periodic][0])[is_derivative]
        return _compute_split_kernel(self._doubled, system, self._exponent, is_derivative)

    def _solve_smooth_part(self, charge: DeviceArray) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        """Return the smooth charge, its padded copy, and its open minus its periodic potential."""
        grid, doubled, region, xp = self._grid, self._doubled, self._region, self._grid.device.xp
        smooth, plane_count = self._smoothing * grid.restrict_coefficients(charge), grid.field_shape[0]
        values = xp.zeros(region.shape)  # has a plane even if this rank has none
        values[:plane_count] = grid.to_real_space(smooth)
        source = doubled.to_reciprocal_space(
            region.reduce_to_slab(xp.roll(values, grid.planes.start, axis=0))
        )
        values = xp.roll(
            region.gather_from_slabs(doubled.to_real_space(self._kernel * source)), -grid.planes.start, axis=0
        )
        return smooth, source, grid.to_reciprocal_space(values[:plane_count]) - self._periodic_kernel * smooth

    def correct_potential(self, charge: DeviceArray, potential: DeviceArray) -> None:
        """Turn the periodic `potential` of `charge` into that with open boundaries, in place."""
        self._grid.add_to_fine_grid(self._smoothing * self._solve_smooth_part(charge)[2], potential)

    def compute_strain(self, charge: DeviceArray) -> NDArray[np.float64]:
        """Return the correction's strain derivative through the wavevectors, valid along periodic axes."""
        grid, doubled = self._grid, self._doubled
        smooth, source, correction = self._solve_smooth_part(charge)
        periodic_term = grid.tabulate_kernel(lambda g2: 4 * np.pi / g2**2) * smooth
        derivative = self._tabulate_kernel(is_derivative=True)
        coarse_term = grid.integrate_gradients(smooth, correction / (2 * self._exponent) - periodic_term)
        return coarse_term - doubled.integrate_gradients(source, derivative * source)


def _compute_split_kernel(grid: Grid, system: System, exponent: float, is_derivative: bool) -> DeviceArray:
    """Return 1/r to the nearest image along the open axes of a molecule or a wire, on the doubled `grid`.

    It is split as in Martyna and Tuckerman, J. Chem. Phys. 110, 2810 (1999). The long-range part,
    erf(sqrt(`exponent`) r) / r, is the integral of sqrt(t / pi) exp(-t r^2) over ln t up to `exponent`. Each
    of these Gaussians is a product over the orthogonal axes, and so is its transform.
    """
    device, xp = grid.device, grid.device.xp
    nodes, weights = np.polynomial.legendre.leggauss(NODES_PER_PANEL)
    width = np.log(exponent / MIN_EXPONENT) / PANEL_COUNT
    t = MIN_EXPONENT * np.exp(width * (np.arange(PANEL_COUNT)[:, None] + (nodes + 1) / 2)).ravel()
    weights = np.tile(weights, PANEL_COUNT) * width / 2 * np.sqrt(t / np.pi)
    if is_derivative:
        weights /= -4 * t
    factors, lengths = [], np.linalg.norm(system.cell, axis=1)
    # Gaussians below MIN_EXPONENT add a constant. A wire's diverges, and is set to give -2 ln(r / bohr).
    constant = 2 * np.sqrt(MIN_EXPONENT / np.pi)
    if system.periodic.any():
        constant = (np.euler_gamma + np.log(MIN_EXPONENT)) / lengths[system.periodic][0]
    for frequencies, n, length, is_periodic in zip(
        grid.frequencies, grid.shape, lengths, system.periodic, strict=True
    ):
        if is_periodic:
            squares = (2 * np.pi / length * frequencies[:, None]) ** 2
            factors.append(np.sqrt(np.pi / t) * np.exp(-squares / (4 * t)))
            if is_derivative:  # it diverges at G = 0, where the strain has no effect
                factors[-1] *= squares > 0
        else:
            spacing, indices = 2 * length / n, np.arange(n)
            values = np.exp(-t * (spacing * np.minimum(indices, n - indices)[:, None]) ** 2)
            factors.append(spacing * np.fft.fft(values, axis=0).real[frequencies])

    def compute_short_range(squares: DeviceArray) -> DeviceArray:
        decay = xp.expm1(-squares / (4 * exponent))
        values = -4 * np.pi / squares * decay
        return (np.pi / exponent * (1 + decay) - values) / squares if is_derivative else values

    kernel = grid.tabulate_kernel(compute_short_range, float(np.pi / exponent + constant * grid.volume))
    x, y, z = map(device.asarray, (factors[0] * weights, factors[1], factors[2].T))
    for index in range(len(kernel) if kernel.size else 0):
        kernel[index] += (x[index] * y) @ z
    return kernel


def _compute_slab_kernel(grid: Grid, axis: NDArray[np.float64]) -> tuple[DeviceArray, DeviceArray]:
    """Return 1/r truncated at the length of the open `axis`: Ismail-Beigi, Phys. Rev. B 73, 233103 (2006).

    The second result is its derivative with respect to the squared in-plane wavevector.
    """
    xp, height = grid.device.xp, float(np.linalg.norm(axis))
    normal = (axis / height).tolist()
    g_normal = sum(grid.get_wavevectors(k) * normal[k] for k in range(3))
    g_parallel = xp.sqrt(sum((grid.get_wavevectors(k) - g_normal * normal[k]) ** 2 for k in range(3)))
    coulomb = grid.tabulate_kernel(lambda g2: 4 * np.pi / g2)
    truncation = xp.exp(-g_parallel * height) * xp.cos(g_normal * height)
    kernel = coulomb * (1 - truncation)
    derivative = coulomb * (
        truncation * height * (g_parallel > 1e-9) / (2 * g_parallel + 1e-30) - kernel / (4 * np.pi)
    )
    return kernel + grid.tabulate_kernel(lambda g2: 0.0, -2 * np.pi * height**2), derivative
