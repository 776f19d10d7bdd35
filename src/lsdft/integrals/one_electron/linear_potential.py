"""Analytic moments of a potential that is linear in the position."""

import numpy as np

from blocksparse.backend import DeviceArray, HostArray
from lsdft.integrals.harmonics import integrate_gaussian_monomials, list_monomials
from lsdft.integrals.shell_pairs import PrimitivePairBatch, PrimitivePairList


def compute_linear_moments(
    pair_list: PrimitivePairList, batch: PrimitivePairBatch, degree: int, gradient: HostArray
) -> DeviceArray:
    """Return the moments of `gradient` . r up to `degree`, with r in the input's frame."""
    device, system, bounds = pair_list.device, pair_list.system, pair_list.get_bounds(batch)
    # The powers of each monomial, and of its products with x, y and z
    powers = np.array(list_monomials(degree))[:, None] + np.eye(4, 3, -1, dtype=np.int64)
    integrals, widths = integrate_gaussian_monomials(powers), bounds.exponent[:, None] ** -0.5
    at_centers = device.asarray((system.positions + system.origin) @ gradient)[pair_list.first[batch.pairs]]
    at_centers += bounds.fraction * (pair_list.vectors[batch.pairs] @ device.asarray(gradient))
    moments = at_centers[:, None] * device.asarray(integrals[:, 0])
    moments += widths * device.asarray(integrals[:, 1:] @ gradient)
    moments *= widths ** device.asarray(powers[:, 0].sum(axis=1) + 3.0)
    return moments
