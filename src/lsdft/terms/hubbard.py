"""DFT+U: S. L. Dudarev et al., Phys. Rev. B 57, 1505 (1998).

The occupation matrix of a shell is the product of its on-site blocks of the density matrix and the overlap.
It is taken element-wise in the radial index, and as a symmetrised matrix product in m, so that the energy is
invariant under rotations. With `is_elementwise` it is element-wise in m too, as in CP2K.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lsdft.discretization.base import Discretization
from lsdft.integrals.matrix import AOMatrix
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.system.localisation import HubbardShell
from lsdft.terms.term import Contribution, PopulationTerm


class Hubbard(PopulationTerm):
    """The populations are, for each spin channel, the elements of all occupation matrices in electrons."""

    name = "hubbard"

    def __init__(
        self, discretization: Discretization, shells: Sequence[HubbardShell], is_elementwise: bool
    ) -> None:
        self._discretization, pattern, device = discretization, discretization.pattern, discretization.device
        sizes, local_atoms = pattern.row_sizes, pattern.diagonal_atoms
        # The offset of each local atom's block in `diagonal_indices`; -1 for the atoms of other ranks.
        offsets = np.full(len(sizes), -1)
        offsets[local_atoms] = np.cumsum(sizes[local_atoms] ** 2) - sizes[local_atoms] ** 2
        counts = [len(shell.functions) ** 2 for shell in shells]
        block_offsets = np.repeat(offsets[[shell.atom for shell in shells]], counts)
        elements = np.concatenate(
            [np.add.outer(shell.functions * sizes[shell.atom], shell.functions).ravel() for shell in shells]
        )
        self._is_local = block_offsets >= 0
        self._indices = pattern.diagonal_indices[device.asarray((block_offsets + elements)[self._is_local])]
        self._energies = np.repeat([shell.energy for shell in shells], counts)
        self._identity = np.concatenate([np.eye(len(shell.functions)).ravel() for shell in shells])
        # The radial and the angular size of each element's shell.
        shapes = np.repeat(
            [(len(x.functions) // x.angular_size, x.angular_size) for x in shells], counts, axis=0
        )
        self._masks = {tuple(shape): (shapes == shape).all(axis=1) for shape in np.unique(shapes, axis=0)}
        self._is_elementwise = is_elementwise
        self._overlap = self._gather_elements(discretization.overlap)
        self._capacity = 2 / discretization.spin_count
        self.curvature = float(abs(self._energies).max()) / self._capacity

    def _gather_elements(self, matrix: AOMatrix) -> NDArray[np.float64]:
        """Collective. Return the elements of all shells, on the host."""
        elements = np.zeros(len(self._is_local))
        elements[self._is_local] = self._discretization.device.to_host(matrix.to_packed()[self._indices])
        return self._discretization.ranks.sum(elements)

    def _scatter_elements(self, elements: NDArray[np.float64]) -> AOMatrix:
        pattern = self._discretization.pattern
        packed = pattern.zeros()
        packed[self._indices] = pattern.device.asarray(elements[self._is_local])
        return AOMatrix(pattern, packed)

    def _multiply_blocks(self, left: NDArray[np.float64], right: NDArray[np.float64]) -> NDArray[np.float64]:
        """(L R^T + R^T L) / 2 of the blocks of each pair of radial functions."""
        product = left * right
        for shape, mask in () if self._is_elementwise else self._masks.items():
            x, y = (elements[mask].reshape(-1, *shape, *shape) for elements in (left, right))
            total = np.einsum("sambk,sanbk->sambn", x, y) + np.einsum("sakbm,sakbn->sambn", y, x)
            product[mask] = total.ravel() / 2
        return product

    def compute_populations(self, density_matrix: AOMatrix) -> NDArray[np.float64]:
        return self._multiply_blocks(self._gather_elements(density_matrix), self._overlap)

    def _compute_gradient(self, populations: NDArray[np.float64]) -> NDArray[np.float64]:
        return self._energies * (self._identity / 2 - populations / self._capacity)

    def evaluate_energy(self, state: ElectronicState) -> Contribution:
        populations = self.get_populations(state)
        energy = (self._energies * populations * (self._identity - populations / self._capacity)).sum() / 2
        gradient = self._compute_gradient(populations)
        matrices = [self._scatter_elements(self._multiply_blocks(x, self._overlap)) for x in gradient]
        return Contribution(float(energy), matrices=matrices, population_gradient=gradient)

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        """An on-site overlap changes only with the distance to periodic images, so there are no forces."""
        if derivatives.with_strain:
            gradient = self._compute_gradient(self.get_populations(state))
            densities = map(self._gather_elements, state.density_matrices)
            weights = np.sum(list(map(self._multiply_blocks, gradient, densities)), axis=0)
            self._discretization.add_overlap_derivatives(self._scatter_elements(-weights), derivatives)
