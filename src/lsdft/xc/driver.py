"""Evaluation of a functional on the points of any integration grid, uniform or atom-centred."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np

from blocksparse.backend import Device, DeviceArray, parallel_for
from lsdft.xc.functionals import MIN_DENSITY, Functional

MIN_VACUUM_FRACTION = 0.15  # of a chunk's points; from there on, skipping them saves more than it costs


class XCDriver:
    """A grid supplies each spin channel's density, gradient and tau, one chunk of points at a time."""

    def __init__(self, device: Device, functional: Functional) -> None:
        self._device, self._functional = device, functional
        self.gradient_size, self.uses_tau = 3 if functional.uses_gradient else 0, functional.uses_tau

    def sum_chunks(
        self, chunk_count: int, integrate: Callable[[int], DeviceArray | float], threaded: bool = True
    ) -> float:
        """Return the sum of `integrate(index)` over this rank's chunks, independent of the thread count."""
        energies = self._device.xp.zeros(chunk_count)

        def integrate_range(start: int, stop: int) -> None:
            for index in range(start, stop):
                energies[index] = integrate(index)

        is_serial = self._device.is_gpu or not threaded
        parallel_for(chunk_count, integrate_range, grain=chunk_count + 1 if is_serial else 1)
        return float(energies.sum())

    def evaluate_points(
        self,
        densities: list[DeviceArray],
        gradients: list[list[DeviceArray]],
        taus: Sequence[DeviceArray] = (),
    ) -> DeviceArray:
        """Return the energy per volume, and overwrite each argument with the energy's derivative."""
        xp, is_polarised = self._device.xp, len(densities) == 2
        masks = [density > MIN_DENSITY for density in densities]
        total_mask = masks[0] | masks[1] if is_polarised else masks[0]
        if is_polarised:  # below MIN_DENSITY, the gradient of a channel is rounding error
            for gradient, mask in zip(gradients, masks, strict=True):
                for component in gradient:
                    component *= mask
        total_gradient = [up + down for up, down in zip(*gradients, strict=True)] if is_polarised else []
        sigmas = [x * x + y * y + z * z for x, y, z in filter(None, [*gradients, total_gradient])]
        clamped_densities = [xp.maximum(density, MIN_DENSITY) for density in densities]
        masked_taus = [tau * mask for tau, mask in zip(taus, masks, strict=False)]
        energy, vrho, vsigma, vtau = self._functional.evaluate_xc(xp, clamped_densities, sigmas, masked_taus)
        for tau, derivative, mask in zip(taus, vtau, masks, strict=False):
            xp.multiply(derivative, mask, out=tau)
        for spin, (density, gradient) in enumerate(zip(densities, gradients, strict=True)):
            xp.multiply(vrho[spin], total_mask, out=density)
            if gradient:
                factor = 2 * vsigma[spin] * masks[spin]
                for component in gradient:
                    component *= factor
            for component, total in zip(gradient, total_gradient, strict=False):
                component += 2 * vsigma[-1] * masks[spin] * total
        return energy * total_mask

    def evaluate_sum(
        self, densities: list[DeviceArray], gradients: list[list[DeviceArray]], taus: list[DeviceArray]
    ) -> DeviceArray:
        """Sum `evaluate_points` over flat arrays. The CPU skips vacuum, which is most of a molecule's box."""
        if self._device.is_gpu:
            return self.evaluate_points(densities, gradients, taus).sum()
        indices = np.flatnonzero(~(np.maximum(densities[0], densities[-1]) <= MIN_DENSITY))
        if len(indices) > (1 - MIN_VACUUM_FRACTION) * len(densities[0]):
            return self.evaluate_points(densities, gradients, taus).sum()
        fields = [densities, taus, *gradients]
        subsets = [[field[indices] for field in group] for group in fields]
        energy = self.evaluate_points(subsets[0], subsets[2:], subsets[1]).sum()
        for field, subset in zip(chain(*fields), chain(*subsets), strict=True):
            field.fill(0.0)
            field[indices] = subset
        return energy
