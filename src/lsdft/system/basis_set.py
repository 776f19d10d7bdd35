"""Contracted spherical Gaussians on one atom."""

from dataclasses import dataclass
from math import gamma

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Shell:
    """The 2l + 1 functions Y_lm r^(l + 2 radial_power) sum_i c_i exp(-exponent_i r^2).

    The coefficients c_i multiply unnormalised Gaussians, so they include the normalisation.
    """

    angular_momentum: int
    exponents: tuple[float, ...]
    coefficients: tuple[float, ...]
    radial_power: int = 0

    @classmethod
    def from_contraction(
        cls,
        angular_momentum: int,
        exponents: list[float],
        contraction: list[float],
        radial_power: int = 0,
    ) -> "Shell":
        """Return a shell of unit norm. `contraction` holds the coefficients of normalised primitives."""
        nonzero = np.flatnonzero(contraction)
        alpha = np.array(exponents)[nonzero]
        power = angular_momentum + 2 * radial_power + 1.5
        overlap = gamma(power) / (2 * np.add.outer(alpha, alpha) ** power)
        coefficients = np.array(contraction)[nonzero] / np.sqrt(np.diag(overlap))
        coefficients /= np.sqrt(coefficients @ overlap @ coefficients)
        return cls(angular_momentum, tuple(alpha.tolist()), tuple(coefficients.tolist()), radial_power)

    @property
    def size(self) -> int:
        return 2 * self.angular_momentum + 1

    @property
    def degree(self) -> int:
        """The degree of the polynomial prefactor."""
        return self.angular_momentum + 2 * self.radial_power

    def evaluate_radial_part(self, r: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the radial factor of Y_lm at the distances `r`."""
        return r**self.degree * (np.exp(-np.outer(r * r, self.exponents)) @ self.coefficients)


@dataclass(frozen=True)
class ExponentSet:
    """Contractions that share one list of exponents, as in a basis set file."""

    exponents: list[float]
    angular_momenta: list[int]
    contractions: list[list[float]]


def build_shells(exponent_sets: list[ExponentSet]) -> tuple[Shell, ...]:
    """Return the normalised shells of a basis set, in file order."""
    return tuple(
        Shell.from_contraction(angular_momentum, group.exponents, contraction)
        for group in exponent_sets
        for angular_momentum, contraction in zip(group.angular_momenta, group.contractions, strict=True)
    )
