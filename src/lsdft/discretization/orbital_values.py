"""The values of an orbital at the points of a uniform grid, at a cost that is linear in the atoms."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.fft import next_fast_len

from blocksparse.backend import Device, DeviceArray, HostArray
from blocksparse.parallel import SERIAL
from lsdft.grids.uniform.collocation import Collocator, Gaussians
from lsdft.grids.uniform.fft import Grid, Shape
from lsdft.grids.uniform.hierarchy import GridHierarchy
from lsdft.integrals.harmonics import compute_solid_harmonics, count_monomials
from lsdft.system.kinds import Kind
from lsdft.system.structure import System

TRUNCATED_VALUE = 1e-9  # of one primitive, in bohr^-3/2


class _SingleLevel(GridHierarchy):
    """One replicated grid of a given shape."""

    def __init__(self, device: Device, steps: NDArray[np.float64], shape: Shape) -> None:
        cell = steps * np.array(shape)[:, None]
        self.device, self.spacings = device, np.linalg.norm(steps, axis=1)[None]
        self.axes, self.finest = steps / self.spacings.T, Grid(device, SERIAL, cell, shape)
        self.grids = [self.finest]
        self.set_region_bounds(np.zeros((1, 3)), self.spacings * shape)


def sample_orbital(
    device: Device, system: System, coefficients: HostArray, shape: Shape, kpoint: HostArray
) -> DeviceArray:
    """Collective. Return the orbital at the `shape` points that span the cell, on every rank.

    The functions of the cell at the integer translation n have the factor exp(2 pi i `kpoint` . n).
    """
    steps = system.cell / np.array(shape)[:, None]
    # Collocation is periodic, so each axis along which the orbital is not is padded for the tails.
    is_padded = ~system.periodic | (kpoint % 1 != 0)
    primitives = list(_expand_primitives(system, coefficients))
    max_radius = max(radii.max(initial=0.0) for *_, radii in primitives)
    margins = np.ceil(max_radius * np.linalg.norm(np.linalg.inv(steps), axis=0)).astype(int)
    fractions = system.positions @ np.linalg.inv(steps)
    starts = np.where(is_padded, np.minimum(np.floor(fractions.min(axis=0)).astype(int) - margins, 0), 0)
    stops = np.where(
        is_padded, np.maximum(np.ceil(fractions.max(axis=0)).astype(int) + margins, shape), shape
    )
    a, b, c = (
        next_fast_len(int(n), True) if x else int(n) for n, x in zip(stops - starts, is_padded, strict=True)
    )
    hierarchy = _SingleLevel(device, steps, (a, b, c))
    collocator, centers = Collocator(hierarchy), (fractions - starts) * hierarchy.spacings

    def collocate_part(unit: complex) -> DeviceArray:
        buffer = hierarchy.allocate_buffer()
        for degree, exponent, atoms, polynomials, radii in primitives:
            mask = (radii > 0) & (system.domains[atoms] == system.ranks.rank)
            if count := int(mask.sum()):
                arrays = centers[atoms[mask]], np.full(count, exponent), np.zeros(count, np.uint8)
                gaussians, part = (
                    Gaussians(degree, *map(device.asarray, arrays)),
                    (polynomials[mask] / unit).real,
                )
                collocator.add_gaussians(gaussians, device.asarray(radii[mask]), device.asarray(part), buffer)
        return hierarchy.finest.to_real_space(hierarchy.sum_levels(buffer))

    values = (
        collocate_part(1) + 1j * collocate_part(1j) if np.iscomplexobj(coefficients) else collocate_part(1)
    )
    for axis in np.flatnonzero(is_padded).tolist():
        frequency = float(kpoint[axis]) if system.periodic[axis] else None
        values = _fold_axis(device, values, axis, int(starts[axis]), shape[axis], frequency)
    return system.ranks.sum(device.asarray(values))


def _fold_axis(
    device: Device, values: DeviceArray, axis: int, start: int, period: int, frequency: float | None
) -> DeviceArray:
    """Return the Bloch sum of the points from `start` on or, with no `frequency`, those within the cell."""
    values = values.swapaxes(0, axis)
    if frequency is None:
        return values[-start : period - start].swapaxes(0, axis)
    is_real = 2 * frequency % 1 == 0
    total = device.xp.zeros((period, *values.shape[1:]), values.dtype if is_real else complex)
    for image in range(start // period, -(-(start + len(values)) // period)):
        offset, phase = image * period - start, complex(np.exp(-2j * np.pi * frequency * image))
        part = values[max(offset, 0) : offset + period]
        total[max(-offset, 0) :][: len(part)] += (phase.real if is_real else phase) * part
    return total.swapaxes(0, axis)


def _expand_primitives(
    system: System, coefficients: HostArray
) -> Iterator[tuple[int, float, HostArray, HostArray, HostArray]]:
    """Yield the degree, exponent, atoms, polynomials and cutoff radii of each exponent of each kind."""
    offsets = np.cumsum(system.block_sizes) - system.block_sizes
    axes = system.cell / np.linalg.norm(system.cell, axis=1)[:, None]
    for index, kind in enumerate(system.kinds):
        atoms = np.flatnonzero(system.kind_of_atom == index)
        rows = coefficients[offsets[atoms, None] + np.arange(kind.n_functions)]
        for exponent in sorted({x for shell in kind.shells for x in shell.exponents}):
            degree, table, weights = _tabulate_polynomials(kind, exponent, axes)
            # |Y_lm| is about 1, and r^l exp(-exponent r^2) decays from r^2 = l / (2 exponent) on.
            decays = np.log(np.maximum(abs(rows) @ weights / TRUNCATED_VALUE, 1.0))
            decays += degree / 2 * np.log(np.maximum(decays, 1.0))
            yield degree, exponent, atoms, rows @ table, np.sqrt(decays / exponent)


def _tabulate_polynomials(kind: Kind, exponent: float, axes: HostArray) -> tuple[int, HostArray, HostArray]:
    """Return the degree, each function's polynomial factor of one Gaussian, and the scale of that factor."""
    degree = max(shell.degree for shell in kind.shells if exponent in shell.exponents)
    table, weights, start = np.zeros((kind.n_functions, count_monomials(degree))), [], 0
    for shell in kind.shells:
        if factor := float(np.dot(np.equal(shell.exponents, exponent), shell.coefficients)):
            harmonics = compute_solid_harmonics(shell.angular_momentum, shell.radial_power, axes)
            table[start : start + shell.size, : harmonics.shape[1]] = factor * harmonics
        weights += [abs(factor) * exponent ** (-shell.degree / 2)] * shell.size
        start += shell.size
    return degree, table, np.array(weights)
