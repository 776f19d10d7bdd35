"""The accumulator of the energy's derivatives with respect to positions and strain."""

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import Device, DeviceArray, HostArray
from lsdft.system.structure import System


class Derivatives:
    """Each rank adds its local contributions. `strain` is complete only if `with_strain` is set.

    `tail_charge` is the maximum charge that an analytic term may truncate from a Gaussian product.
    """

    def __init__(
        self, device: Device, system: System, with_strain: bool, tail_charge: float = np.inf
    ) -> None:
        self.tail_charge = tail_charge
        self._device, self._system, self.with_strain = device, system, with_strain
        self._gradient, self._axes = device.xp.zeros(3 * system.n_atoms), device.xp.arange(3)
        self.strain = np.zeros((3, 3))

    def add(self, atoms: DeviceArray, gradients: DeviceArray) -> None:
        if len(atoms):
            self._device.xp.add.at(
                self._gradient, (3 * atoms[:, None] + self._axes).ravel(), gradients.ravel()
            )

    def add_per_atom(self, gradients: DeviceArray | HostArray) -> None:
        """Add `gradients` of shape (atom count, 3)."""
        self._gradient += self._device.asarray(gradients).ravel()

    def add_strain(self, vectors: DeviceArray, gradients: DeviceArray) -> None:
        """Add the virial of `gradients`, taken with respect to `vectors` that deform with the cell."""
        if self.with_strain and len(vectors):
            self.strain += self._device.to_host(gradients.T @ vectors)

    def add_pairs(
        self, first: DeviceArray, second: DeviceArray, vectors: DeviceArray, gradients: DeviceArray
    ) -> None:
        """Add `gradients` with respect to the pair `vectors` from atoms `first` to atoms `second`."""
        self.add(first, -gradients)
        self.add(second, gradients)
        self.add_strain(vectors, gradients)

    def add_replicated(self, strain: HostArray | float, gradient: HostArray | None = None) -> None:
        """Add derivatives that are replicated on all ranks, counting them once."""
        if self._system.ranks.rank == 0:
            self.strain += strain
            if gradient is not None:
                self.add_per_atom(gradient)

    def compute_forces(self) -> NDArray[np.float64]:
        return -self._system.ranks.sum(self._device.to_host(self._gradient).reshape(-1, 3))

    def compute_stress(self, volume: float) -> NDArray[np.float64]:
        """Return the stress in Hartree/bohr^3: positive under tension, and zero along non-periodic axes."""
        system = self._system
        projector = np.linalg.pinv(system.cell[system.periodic]) @ system.cell[system.periodic]
        return projector @ system.ranks.sum(self.strain + self.strain.T) @ projector / (2 * volume)
