"""The damping of an insulator's long waves, from the dielectric function that earlier steps have measured."""

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import DeviceArray
from lsdft.grids.uniform.fft import Grid

SHELL_LIMITS = (0.1, 0.15, 0.25, 0.4, 0.6, 0.9)  # wavenumbers in 1/bohr; shorter waves are screened little
OVERSHOOT = 1.3  # the damping times the dielectric function; up to 2, an error shrinks
VACUUM_DENSITY = 1e-2  # electrons per bohr^3; below it, a correction is scaled down
MAX_DIELECTRIC_CONSTANT = 30.0
MIN_SHELL_WEIGHT = 1e-5  # of the squared changes of the residual; with less, a shell has no measurement


class Screening:
    """`indices` are the long waves of the charge in the mixer's real vectors, whose metric is `weights`^2."""

    def __init__(self, grid: Grid, weights: DeviceArray) -> None:
        device, xp = grid.device, grid.device.xp
        wavenumbers = grid.tabulate_kernel(lambda squares: squares**0.5).ravel()
        waves = xp.flatnonzero((wavenumbers > 0) & (wavenumbers < SHELL_LIMITS[-1]) & (weights.ravel() > 0))
        self.indices, self._grid = xp.concatenate([2 * waves, 2 * waves + 1]), grid
        self._shells = np.tile(np.searchsorted(SHELL_LIMITS, device.to_host(wavenumbers[waves])), 2)
        self._weights = np.tile(device.to_host(weights.ravel()[waves]), 2)

    def compute_correction(
        self,
        proposal_changes: NDArray[np.float64],
        residual_changes: NDArray[np.float64],
        residual: NDArray[np.float64],
        damping: float,
        density: DeviceArray,
    ) -> DeviceArray | None:
        """Collective. Return the coefficients that a proposal with a constant `damping` lacks, if any.

        Each shell's inverse dielectric function is the least-squares ratio of input to residual changes.
        """
        input_changes = proposal_changes * self._weights - damping * residual_changes
        products = (-input_changes * residual_changes).sum(axis=0), (residual_changes**2).sum(axis=0)
        # On a rank without long waves, bincount returns integers.
        sums = self._grid.ranks.sum(
            np.array([np.bincount(self._shells, x, len(SHELL_LIMITS)) for x in products], float)
        )
        inverses = (sums[0] + MIN_SHELL_WEIGHT) / (sums[1] + MIN_SHELL_WEIGHT)
        # A longer wave is screened at least as much as a shorter one.
        inverses = np.minimum.accumulate(inverses[::-1])[::-1].clip(1 / MAX_DIELECTRIC_CONSTANT)
        changes = np.minimum(OVERSHOOT * inverses - damping, 0.0)
        if not changes.any():
            return None
        grid, xp = self._grid, self._grid.device.xp
        correction = xp.zeros(density.shape, complex)
        values = changes[self._shells] * residual / self._weights
        correction.view(np.float64).ravel()[self.indices] = grid.device.asarray(values)
        # Long waves would put charge into any vacuum, where the energy is far from quadratic in it.
        mask = xp.clip(grid.to_real_space(density) / VACUUM_DENSITY, 0.0, 1.0)
        field = mask * grid.to_real_space(correction)
        field -= mask * (grid.ranks.sum(float(field.sum())) / grid.ranks.sum(float(mask.sum())))
        return grid.to_reciprocal_space(field)
