"""Estimates of the charge of a product of two primitives, and the cutoffs that follow from them."""

import math
from functools import cached_property
from typing import NamedTuple

from blocksparse.backend import LANES, Device, DeviceArray, device_function, kernel, log, sqrt
from lsdft.integrals.primitives import Primitives

PI = math.pi
PRODUCTS_PER_TEAM = 128


class _PairArrays(NamedTuple):
    exponents: DeviceArray
    envelopes: DeviceArray
    left: DeviceArray
    right: DeviceArray


class _Criterion(NamedTuple):
    log_eps: float
    min_decay: float = 0.0
    exponent_power: float = 0.0


@device_function
def _estimate_log_charge(pairs: _PairArrays, left: int, right: int, distance: float, radius: float) -> float:
    """Return the logarithm of a product's charge, with its polynomial replaced by the value at `radius`."""
    inverse = 1.0 / (pairs.exponents[left] + pairs.exponents[right])
    left_offset = pairs.exponents[right] * inverse * distance
    left_value, right_value = 0.0, 0.0
    for power in range(pairs.envelopes.shape[0] - 1, -1, -1):
        left_value = left_value * (left_offset + radius) + pairs.envelopes[power, left]
        right_value = right_value * (distance - left_offset + radius) + pairs.envelopes[power, right]
    decay = pairs.exponents[left] * left_offset * distance
    return log(PI * inverse * sqrt(PI * inverse) * left_value * right_value) - decay


@kernel(lanes=PRODUCTS_PER_TEAM, grain=32)
def _solve_cutoffs(
    team: int, lane: int, pairs: _PairArrays, distances: DeviceArray, limit: _Criterion, cutoffs: DeviceArray
) -> None:
    """Compute each product's cutoff radius or, if `distances` is empty, its cutoff distance."""
    for n in range(team * PRODUCTS_PER_TEAM + lane, min((team + 1) * PRODUCTS_PER_TEAM, len(cutoffs)), LANES):
        left, right = pairs.left[n], pairs.right[n]
        width = 1.0 / sqrt(pairs.exponents[left] + pairs.exponents[right])
        cutoff = 3.0 * width
        if len(distances) > 0:
            for _ in range(2):
                decay = _estimate_log_charge(pairs, left, right, distances[n], cutoff) - limit.log_eps
                cutoff = width * sqrt(max(decay, limit.min_decay))
        else:
            inverse_reduced_exponent = 1.0 / pairs.exponents[left] + 1.0 / pairs.exponents[right]
            log_eps = limit.log_eps + 2.0 * limit.exponent_power * log(width)
            cutoff = sqrt(50.0 * inverse_reduced_exponent)
            for _ in range(5):
                log_ratio = _estimate_log_charge(pairs, left, right, cutoff, width) - log_eps
                cutoff = sqrt(max(cutoff * cutoff + log_ratio * inverse_reduced_exponent, 0.0))
        cutoffs[n] = cutoff


class PairBounds:
    """Bounds for the products of the primitives indexed by the flat arrays `left` and `right`."""

    def __init__(self, device: Device, primitives: Primitives, left: DeviceArray, right: DeviceArray) -> None:
        exponents, envelopes = map(device.upload_constant, (primitives.exponents, primitives.envelopes))
        self._device, self._pairs = device, _PairArrays(exponents, envelopes, left, right)

    @cached_property
    def exponent(self) -> DeviceArray:
        return self._pairs.exponents.take(self._pairs.left) + self._pairs.exponents.take(self._pairs.right)

    @property
    def fraction(self) -> DeviceArray:
        """The product's center, as a fraction of the vector from the left atom to the right."""
        return self._pairs.exponents.take(self._pairs.right) / self.exponent

    def compute_cutoff_distances(self, eps: float, exponent_power: float) -> DeviceArray:
        """Return the atom distances beyond which charge * exponent^`exponent_power` is below `eps`."""
        return self._solve_cutoffs(self._device.xp.empty(0), _Criterion(math.log(eps), 0.0, exponent_power))

    def compute_radii(self, distances: DeviceArray, eps: float, min_decay: float = 0.0) -> DeviceArray:
        """Return the radii outside which the charge is below `eps`, and the decay is exp(-`min_decay`)."""
        return self._solve_cutoffs(distances, _Criterion(math.log(eps), min_decay))

    def _solve_cutoffs(self, distances: DeviceArray, limit: _Criterion) -> DeviceArray:
        cutoffs = self._device.xp.empty(len(self._pairs.left))
        _solve_cutoffs(
            self._device, -(-len(cutoffs) // PRODUCTS_PER_TEAM), self._pairs, distances, limit, cutoffs
        )
        return cutoffs
