"""The protocol that every term of the energy implements."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import DeviceArray
from lsdft.integrals.matrix import AOMatrix
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives


class Quantity(Enum):
    """What the potential of a term can depend on."""

    DENSITY = auto()  # on the uniform grid, from which a term takes gradients itself
    TAU = auto()  # the kinetic-energy density on the uniform grid; only together with DENSITY
    DENSITY_MATRIX = auto()  # in its full range; see `Discretization.is_long_ranged`
    POPULATIONS = auto()  # see `PopulationTerm`


@dataclass(frozen=True)
class Contribution:
    """A term's energy in Hartree, and its derivative for each spin channel.

    `potentials` is the derivative with respect to the density, as Fourier coefficients on the grid, and
    `matrices` that with respect to the density matrix. Both are read-only, and valid until the term's next
    evaluation. `population_gradient` is the derivative with respect to a `PopulationTerm`'s populations,
    and `tau_potentials` that with respect to the kinetic-energy density, in the form of `potentials`.
    """

    energy: float
    potentials: Sequence[DeviceArray] = ()
    matrices: Sequence[AOMatrix] = ()
    population_gradient: NDArray[np.float64] | None = None
    tau_potentials: Sequence[DeviceArray] = ()


class Term(Protocol):
    """One contribution to the Kohn-Sham energy. `name` is its key in `Result.energies`."""

    name: str
    needs: frozenset[Quantity] = frozenset()

    def evaluate_energy(self, state: ElectronicState) -> Contribution:
        """Collective. The energy is the total over all ranks."""
        ...

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        """Collective. Add this rank's part of the derivatives with respect to positions and strain.

        The density matrix, and the values of the density and of tau at the grid points, are held constant.
        """
        ...


class PopulationTerm(Term):
    """Base class for an energy that depends on the density matrices through a few linear functions of them.

    `evaluate_energy` may read only `get_populations`, because density mixing has no input density
    matrices. `add_derivatives` takes its potential from `get_populations` too.
    """

    needs = frozenset({Quantity.POPULATIONS})
    curvature: float  # Hartree, about the energy's second derivative: the populations' weight in a residual

    @abstractmethod
    def compute_populations(self, density_matrix: AOMatrix) -> NDArray[np.float64]:
        """Collective. A host vector, the same on all ranks, that is linear in one spin channel's matrix."""

    def get_populations(self, state: ElectronicState) -> NDArray[np.float64]:
        """Collective on first use. Return one row for each spin channel."""
        if self.name not in state.populations:
            state.populations[self.name] = np.array([*map(self.compute_populations, state.density_matrices)])
        return state.populations[self.name]


class LinearTerm(Term):
    """Base class for an energy tr(P `matrix`), whose potential does not depend on the state."""

    matrix: AOMatrix

    def evaluate_energy(self, state: ElectronicState) -> Contribution:
        return Contribution(state.compute_expectation(self.matrix), matrices=[self.matrix] * state.spin_count)
