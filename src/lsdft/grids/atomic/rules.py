"""The points and weights around one nucleus: Lebedev spheres on a radial rule."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.integrate import lebedev_rule

PERIOD_ENDS = (2, 10, 18, 36)  # the last entry of each table below applies to all heavier elements
# The entries of `Resolution.orders` apply between these radii, in bohr. Close to a nucleus and far from
# it, the density times the atom's partition weight is almost spherical.
ZONE_RADII = (
    (0.15, 0.4, 0.8, 1.4, 4.0, 7.0),
    (0.15, 0.4, 0.9, 1.6, 5.0, 8.0),
    (0.12, 0.5, 1.1, 2.0, 6.0, 9.0),
    (0.05, 0.4, 1.1, 2.0, 6.0, 9.0),
    (0.03, 0.2, 1.1, 2.0, 6.0, 9.0),
)


@dataclass(frozen=True)
class Resolution:
    """For each period, the number of radial points and the Lebedev order of each radial zone."""

    radial_counts: tuple[int, ...]
    orders: tuple[tuple[int, ...], ...]
    min_function_value: float  # a basis function is evaluated where it exceeds this
    min_cell_weight: float  # a point is kept if its partition weight exceeds this

    def multiply_radial_counts(self, factor: int) -> "Resolution":
        return replace(self, radial_counts=tuple(factor * count for count in self.radial_counts))


FINE = Resolution(
    (45, 65, 80, 95, 130),
    (
        (7, 11, 21, 29, 29, 23, 17),
        (7, 15, 23, 29, 41, 29, 17),
        (7, 15, 23, 29, 41, 29, 17),
        (9, 17, 29, 35, 47, 29, 17),
        (9, 17, 29, 35, 47, 29, 17),
    ),
    1e-7,
    1e-8,
)
# For the power series in the gradient of wB97X and its kin, whose error on FINE is 1e-5 Hartree in methanol.
EXTRA_FINE = replace(
    FINE,
    orders=(
        (11, 15, 29, 41, 41, 31, 23),
        *[(11, 21, 31, 41, 59, 41, 23)] * 2,
        *[(15, 23, 41, 47, 65, 41, 23)] * 2,
    ),
)
COARSE = Resolution(
    (25, 38, 48, 60, 85),
    ((5, 7, 11, 17, 17, 11, 7), *[(5, 9, 15, 17, 23, 17, 11)] * 2, *[(9, 11, 17, 21, 23, 17, 11)] * 2),
    1e-5,
    1e-5,
)


def make_radial_rule(count: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return radii and weights with r^2: M4 of Treutler and Ahlrichs, J. Chem. Phys. 102, 346 (1995)."""
    step = np.pi / (count + 1)
    angles = step * np.arange(count, 0, -1)
    x = np.cos(angles)
    power, logarithm = (1 + x) ** 0.6, np.log2(2 / (1 - x))
    radii = power * logarithm
    jacobian = 0.6 * radii / (1 + x) + power / ((1 - x) * np.log(2))
    return radii, step * np.sin(angles) * jacobian * radii**2


@cache
def make_atomic_grid(atomic_number: int, resolution: Resolution) -> NDArray[np.float64]:
    """Return the rows x, y, z and weight."""
    period = bisect_left(PERIOD_ENDS, atomic_number)
    rules = [lebedev_rule(order) for order in resolution.orders[period]]
    spheres = []
    for radius, weight in zip(*make_radial_rule(resolution.radial_counts[period]), strict=True):
        directions, solid_angles = rules[bisect_left(ZONE_RADII[period], radius)]
        spheres.append(np.vstack([radius * directions, weight * solid_angles]))
    return np.hstack(spheres)
