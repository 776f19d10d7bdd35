"""The Kohn-Sham matrices of a fixed potential, at any k-points."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import Device
from lsdft.discretization.bloch_basis import BlochBasis, choose_bloch_device, split_local_kpoints
from lsdft.hamiltonian import Hamiltonian
from lsdft.integrals.bloch import BlochOperator, LatticeMatrix
from lsdft.integrals.shell_pairs import get_max_pair_distance
from lsdft.state import ElectronicState
from lsdft.system.kpoints import KMesh
from lsdft.system.structure import System


def make_resolving_mesh(device: Device, system: System, eps: float) -> KMesh:
    """Return a mesh so fine that each periodic image has its own block, for products down to `eps`."""
    heights = 1 / np.linalg.norm(np.linalg.inv(system.cell), axis=0)
    extents = np.ceil(get_max_pair_distance(device, system, eps) / heights).astype(int) * system.periodic
    return KMesh(system.cell, tuple((2 * extents + 1).tolist()))


class BlochHamiltonian:
    """Exact on the system's mesh, and with `make_resolving_mesh` anywhere. k is Cartesian, in 1/bohr."""

    def __init__(self, hamiltonian: Hamiltonian, state: ElectronicState, eps_overlap: float | None) -> None:
        """Collective. `matrices` gets each spin channel's Kohn-Sham matrix, in the potential of `state`."""
        self.discretization = discretization = hamiltonian.discretization
        self.eps_overlap, evaluation = eps_overlap, hamiltonian.evaluate_energy(state)
        spins = range(state.spin_count)
        matrices = (hamiltonian.add_constraints(hamiltonian.build_matrix(evaluation, x), x) for x in spins)
        device = choose_bloch_device(discretization.device, discretization.function_count)
        self.overlap, *lattice_matrices = (
            LatticeMatrix.from_packed(discretization.pattern, matrix.to_packed(), device)
            for matrix in (discretization.overlap, *matrices)
        )
        self.matrices: list[BlochOperator] = list(lattice_matrices)

    def iterate_local_bases(
        self, kpoints: NDArray[np.float64]
    ) -> Iterator[tuple[NDArray[np.int64], BlochBasis]]:
        """Yield this rank's batches of `kpoints`, as indices and a basis. The ranks are in order."""
        discretization = self.discretization
        for indices in split_local_kpoints(discretization.ranks, len(kpoints), discretization.function_count):
            yield indices, BlochBasis(self.overlap, kpoints[indices], self.eps_overlap)

    def compute_eigenvalues(self, kpoints: NDArray[np.float64]) -> NDArray[np.float64]:
        """Collective. Return the eigenvalues by spin, k-point and band, infinite for dropped functions."""
        batches = [
            list(map(basis.compute_eigenvalues, self.matrices))
            for _, basis in self.iterate_local_bases(kpoints)
        ]
        return np.concatenate(
            [x for local in self.discretization.ranks.allgather(batches) for x in local], axis=1
        )
