"""The cutoff radius of a product, given its polynomial from a density matrix."""

from typing import NamedTuple

import numpy as np

from blocksparse.backend import LANES, Device, DeviceArray, kernel, log, sqrt
from lsdft.integrals.shell_pairs import PrimitivePairBatch

PI = np.pi


class _Gaussians(NamedTuple):
    polynomials: DeviceArray
    degree: int
    exponents: DeviceArray


@kernel(lanes=64)
def _compute_radii(
    team: int, lane: int, team_offsets: DeviceArray, gaussians: _Gaussians, eps: float, radii: DeviceArray
) -> None:
    """Compute the radius outside which the charge of each Gaussian times its polynomial is below `eps`."""
    for n in range(team_offsets[team] + lane, team_offsets[team + 1], LANES):
        width = 1.0 / sqrt(gaussians.exponents[n])
        scale = PI * sqrt(PI) * width * width * width / eps
        charge_ratio, monomial = 0.0, 0
        for power in range(gaussians.degree + 1):
            squared_norm = 0.0
            for _ in range(((power + 1) * (power + 2)) >> 1):
                squared_norm += gaussians.polynomials[n, monomial] * gaussians.polynomials[n, monomial]
                monomial += 1
            charge_ratio += scale * sqrt(squared_norm)
            scale *= 3.0 * width  # the polynomial is evaluated at a typical radius
        radii[n] = width * sqrt(log(charge_ratio)) if charge_ratio > 1.0 else 0.0


def compute_screened_radii(
    device: Device,
    batch: PrimitivePairBatch,
    polynomials: DeviceArray,
    exponents: DeviceArray,
    eps: float,
    extra_degree: int = 0,
) -> DeviceArray:
    radii, gaussians = (
        device.xp.empty(len(batch)),
        _Gaussians(polynomials, batch.degree + extra_degree, exponents),
    )
    _compute_radii(device, batch.team_count, batch.team_offsets, gaussians, eps, radii)
    return radii
