"""The matrices of Hirshfeld weights, and their derivatives, on the grid of either discretization."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lsdft.discretization.base import Discretization
from lsdft.grids.uniform.hirshfeld import UniformHirshfeldWeights
from lsdft.integrals.matrix import AOMatrix
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.system.localisation import ProAtom


class HirshfeldOperator(Protocol):
    """Collective. A weight is given by a coefficient for each atom."""

    def compute_matrix(self, coefficients: NDArray[np.float64]) -> AOMatrix: ...

    def compute_populations(self, state: ElectronicState) -> NDArray[np.float64]:
        """Return the electrons of each spin channel on each atom."""
        ...

    def add_derivatives(
        self, state: ElectronicState, coefficients: NDArray[np.float64], derivatives: Derivatives
    ) -> None:
        """Add the weighted density's derivatives at fixed matrices. `coefficients` has a spin axis."""
        ...


class UniformHirshfeldOperator(HirshfeldOperator):
    def __init__(self, discretization: Discretization, pro_atoms: Sequence[ProAtom]) -> None:
        self._discretization, hierarchy = discretization, discretization.get_multigrid().hierarchy
        self._weights = UniformHirshfeldWeights(hierarchy, discretization.system, pro_atoms)

    def compute_matrix(self, coefficients: NDArray[np.float64]) -> AOMatrix:
        packed = self._discretization.integrate_potential(self._weights.compute_weight(coefficients))
        return AOMatrix(self._discretization.pattern, packed)

    def compute_populations(self, state: ElectronicState) -> NDArray[np.float64]:
        return self._weights.compute_populations(state.density)

    def add_derivatives(
        self, state: ElectronicState, coefficients: NDArray[np.float64], derivatives: Derivatives
    ) -> None:
        for spin, matrix in enumerate(state.density_matrices):
            weight = self._weights.add_derivatives(coefficients[spin], state.density[spin], derivatives)
            self._discretization.add_density_derivatives([matrix], weight[None], derivatives)


def make_hirshfeld_operator(
    discretization: Discretization, pro_atoms: Sequence[ProAtom]
) -> HirshfeldOperator:
    if not discretization.system.is_all_electron:
        return UniformHirshfeldOperator(discretization, pro_atoms)
    # Imported on demand, so that a GPW run does not load the kernels of atomic grids.
    from lsdft.terms.hirshfeld_quadrature import QuadratureHirshfeldOperator

    return QuadratureHirshfeldOperator(discretization, pro_atoms)
