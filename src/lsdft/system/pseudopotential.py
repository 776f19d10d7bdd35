"""Separable dual-space Gaussian (GTH) pseudopotentials.

Goedecker, Teter and Hutter, Phys. Rev. B 54, 1703 (1996); Hartwigsen, Goedecker and Hutter,
Phys. Rev. B 58, 3641 (1998).
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag

from lsdft.system.basis_set import Shell

MADELUNG_ORDER = tuple("spdf".index(letter) for letter in "sspspsdpsdpsfdpsfdp")


@dataclass(frozen=True)
class Pseudopotential:
    """One element's parameters. Lists over channels are indexed by angular momentum."""

    electrons: list[int]
    local_radius: float
    local_coefficients: list[float]
    channel_radii: list[float]
    channel_couplings: list[list[list[float]]]

    @classmethod
    def from_atomic_number(cls, atomic_number: int) -> "Pseudopotential":
        """Return the potential of a point nucleus, with the electron configuration by Madelung's rule."""
        electrons = [0] * 4
        for angular_momentum in MADELUNG_ORDER:
            electrons[angular_momentum] += min(atomic_number - sum(electrons), 4 * angular_momentum + 2)
        return cls([count for count in electrons if count], 0.0, [], [], [])

    @property
    def is_all_electron(self) -> bool:
        return self.local_radius == 0

    @property
    def valence(self) -> int:
        return sum(self.electrons)

    @property
    def core_exponent(self) -> float:
        """The exponent of the Gaussian ionic charge, and of the short-range local part."""
        return np.inf if self.is_all_electron else 0.5 / self.local_radius**2

    @property
    def local_polynomial(self) -> list[float]:
        """The c_k of the short-range local part, exp(-core_exponent r^2) sum_k c_k r^(2k)."""
        return [c / self.local_radius ** (2 * k) for k, c in enumerate(self.local_coefficients)]

    def build_projectors(self, angular_momentum: int) -> list[Shell]:
        """Return the radial projectors of `angular_momentum`."""
        return [
            Shell.from_contraction(
                angular_momentum, [0.5 / self.channel_radii[angular_momentum] ** 2], [1.0], power
            )
            for power in range(len(self.channel_couplings[angular_momentum]))
        ]

    @property
    def projectors(self) -> tuple[Shell, ...]:
        channels = range(len(self.channel_radii))
        return tuple(shell for channel in channels for shell in self.build_projectors(channel))

    @property
    def coupling(self) -> NDArray[np.float64]:
        """The matrix h of the non-local part |p> h <p|, over all functions of `projectors`."""
        channels = enumerate(self.channel_couplings)
        blocks = [np.kron(h, np.eye(2 * angular_momentum + 1)) for angular_momentum, h in channels if h]
        return block_diag(np.empty((0, 0)), *blocks)
