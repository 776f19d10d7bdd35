"""The protocol of a manifold of density matrices, for the minimiser and the stability test."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from lsdft.integrals.matrix import AOMatrix
from lsdft.state import ElectronicState


@dataclass(frozen=True)
class Vector:
    """A step or a gradient: a dense array or a `BlockMatrix` for each spin channel.

    A step may have more parts after those, which scalar products ignore.
    """

    parts: Sequence[Any]

    def __add__(self, other: "Vector") -> "Vector":
        return Vector([a + b for a, b in zip(self.parts, other.parts, strict=True)])

    def __sub__(self, other: "Vector") -> "Vector":
        return Vector([a - b for a, b in zip(self.parts, other.parts, strict=True)])

    def __mul__(self, factor: float) -> "Vector":
        return Vector([part * factor for part in self.parts])


class Point(Protocol):
    """The density matrices of all spin channels, with valid occupations. All methods are collective.

    Vectors of neighbouring points can be added. `compute_gradient` must precede the methods that follow it.
    """

    eps: float  # the filter
    occupancy: float  # the fraction of the density matrix's blocks that are stored
    entropy_term: float  # -TS
    gradient: Vector

    def build_density_matrices(self) -> list[AOMatrix]: ...

    def compute_gradient(self, matrices: Sequence[AOMatrix]) -> None:
        """Set `gradient` and the preconditioner from this point's Kohn-Sham matrices."""
        ...

    def dot(self, step: Vector, gradient: Vector) -> float:
        """Return the first-order change of the free energy. It is the same on all ranks."""
        ...

    def precondition_gradient(self, gradient: Vector) -> Vector:
        """Apply a positive approximation to the inverse Hessian."""
        ...

    def compute_residual_energy(self) -> float:
        """Return the first-order decrease of the free energy in a preconditioned step."""
        return self.dot(self.precondition_gradient(self.gradient), self.gradient)

    def get_step_size(self, step: Vector) -> float:
        """Estimate the largest angle by which `step` rotates an orbital."""
        ...

    def take_step(self, step: Vector) -> tuple[Self, Vector]:
        """Return the point that `step` leads to, and the step that was actually taken."""
        ...

    def store_spectrum(self, state: ElectronicState) -> None:
        """Set the state's `mu`, `gap_edges` and `eigenstates`."""
        ...

    def compute_energy_weighted_density(self, matrices: Sequence[AOMatrix]) -> AOMatrix: ...
