"""Orthonormal bases of Bloch functions, and the solutions of H(k) C = S(k) C E in them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import Device, DeviceArray, get_device, get_thread_count, parallel_for
from blocksparse.parallel import Communicator
from lsdft.integrals.bloch import BlochOperator, LatticeMatrix, get_adjoint
from lsdft.runtime.memory import MIN_BATCH_BYTES
from lsdft.runtime.threads import limit_blas_threads

# Below this, the errors of the integrals divided by it are comparable to a gap.
MIN_OVERLAP_EIGENVALUE = 1e-7
DROPPED_EIGENVALUE = 1e4  # Hartree; it keeps the batch rectangular
# Up to this size, a matrix is too small for threaded BLAS or a GPU, so host threads share the k-points.
MAX_SMALL_FUNCTIONS = 200


def choose_bloch_device(device: Device, function_count: int) -> Device:
    """Return the device for the dense algebra at the k-points."""
    return device if function_count > MAX_SMALL_FUNCTIONS else get_device("cpu")


def map_kpoints(
    device: Device, function_count: int, kpoint_count: int, compute: Callable[[slice], Sequence[Any]]
) -> list[Any]:
    """Return the arrays that `compute` gives for all k-points. It gets a range of them, on any thread."""
    if device.is_gpu or function_count > MAX_SMALL_FUNCTIONS:
        return list(compute(slice(0, kpoint_count)))
    results: dict[int, Sequence[Any]] = {}
    with limit_blas_threads():
        grain = max(1, kpoint_count // get_thread_count())
        parallel_for(
            kpoint_count, lambda start, stop: results.update({start: compute(slice(start, stop))}), grain
        )
    return [np.concatenate(parts) for parts in zip(*map(results.get, sorted(results)), strict=True)]


def _diagonalise_stack(device: Device, matrices: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    """CuPy's batched solver uses Jacobi rotations, which are slow for large matrices."""
    if not device.is_gpu:
        return device.xp.linalg.eigh(matrices)
    values, vectors = zip(*map(device.xp.linalg.eigh, matrices), strict=True)
    return device.xp.stack(values), device.xp.stack(vectors)


def split_kpoints(kpoint_count: int, function_count: int) -> list[slice]:
    """Return batches whose complex matrices are small, or single."""
    size = max(1, MIN_BATCH_BYTES // (16 * function_count**2))
    return [slice(start, start + size) for start in range(0, kpoint_count, size)]


def split_local_kpoints(
    ranks: Communicator, kpoint_count: int, function_count: int
) -> list[NDArray[np.int64]]:
    """Return the indices of each of this rank's batches. The ranks have consecutive ranges."""
    indices = np.array_split(np.arange(kpoint_count), ranks.size)[ranks.rank]
    return [indices[batch] for batch in split_kpoints(len(indices), function_count)]


class BlochBasis:
    """For a batch of `kpoints`. Eigenvectors of S(k) with eigenvalues up to `eps_overlap` are dropped.

    Each dropped one leaves an infinite eigenvalue, whose orbital is zero. A method's `addend` has
    matrices at the `kpoints`, which are added to the `hamiltonian`.
    """

    def __init__(
        self, overlap: LatticeMatrix, kpoints: NDArray[np.float64], eps_overlap: float | None = None
    ) -> None:
        self.device, self.kpoints, xp = overlap.device, kpoints, overlap.device.xp
        self._size, matrices = overlap.values.shape[1], overlap.compute_bloch_sums(kpoints)
        values, vectors = self._map_kpoints(lambda points: _diagonalise_stack(self.device, matrices[points]))
        self._is_dropped = values <= max(eps_overlap or 0.0, MIN_OVERLAP_EIGENVALUE)
        self.vectors = vectors / xp.sqrt(xp.where(self._is_dropped, np.inf, values))[:, None]
        self.dropped_count = int(self._is_dropped.sum(axis=1).max())

    def _map_kpoints(self, compute: Callable[[slice], Sequence[Any]]) -> list[Any]:
        return map_kpoints(self.device, self._size, len(self.kpoints), compute)

    def compute_eigenvalues(self, hamiltonian: BlochOperator, addend: Any = None) -> NDArray[np.float64]:
        """Return a row of ascending eigenvalues for each k-point, on the host."""
        matrices, xp = self._compute_matrices(hamiltonian, addend), self.device.xp

        def compute_range(points: slice) -> list[DeviceArray]:
            return [xp.stack(list(map(xp.linalg.eigvalsh, self._transform_operator(matrices, points))))]

        return self._to_host(*self._map_kpoints(compute_range))

    def solve(
        self, hamiltonian: BlochOperator, addend: Any = None
    ) -> tuple[NDArray[np.float64], DeviceArray]:
        """Return the eigenvalues, and for each k-point the orbitals as columns."""
        matrices = self._compute_matrices(hamiltonian, addend)

        def solve_range(points: slice) -> tuple[DeviceArray, DeviceArray]:
            values, vectors = _diagonalise_stack(self.device, self._transform_operator(matrices, points))
            return values, self.vectors[points] @ vectors

        values, orbitals = self._map_kpoints(solve_range)
        return self._to_host(values), orbitals

    def _compute_matrices(self, hamiltonian: BlochOperator, addend: Any) -> DeviceArray:
        matrices = hamiltonian.compute_bloch_sums(self.kpoints)
        return matrices if addend is None else matrices + addend

    def _transform_operator(self, matrices: DeviceArray, points: slice) -> DeviceArray:
        matrices = get_adjoint(self.vectors[points]) @ matrices[points] @ self.vectors[points]
        if self.dropped_count:
            diagonal = self.device.xp.arange(self._size)
            matrices[:, diagonal, diagonal] += DROPPED_EIGENVALUE * self._is_dropped[points]
        return matrices

    def _to_host(self, values: DeviceArray) -> Any:
        eigenvalues = self.device.to_host(values)
        return np.where(eigenvalues > DROPPED_EIGENVALUE / 2, np.inf, eigenvalues)
