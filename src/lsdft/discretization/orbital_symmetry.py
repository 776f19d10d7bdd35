"""The action of a space group on the coefficients of Bloch orbitals."""

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import Device, DeviceArray
from lsdft.integrals.harmonics import compute_solid_harmonics, list_monomials
from lsdft.system.structure import System
from lsdft.system.symmetry import SpaceGroup

SAMPLE_COUNT = 40  # of directions, from which the representation of a rotation is fitted
MIN_COEFFICIENT = 1e-12


def compute_rotation_matrices(angular_momentum: int, rotations: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return D for each rotation Q, such that Y_m(Q r) is the sum of D[m, n] Y_n(r)."""
    table = compute_solid_harmonics(angular_momentum, 0, np.eye(3))
    powers, points = (
        np.array(list_monomials(angular_momentum)),
        np.random.default_rng(0).normal(size=(3, SAMPLE_COUNT)),
    )
    original, rotated = (
        table @ (x[..., None, :, :] ** powers[:, :, None]).prod(axis=-2) for x in (points, rotations @ points)
    )
    return rotated @ np.linalg.pinv(original)


class OrbitalSymmetry:
    """An operation forms each coefficient from the few of one shell, on the atom that it moves there."""

    def __init__(self, device: Device, system: System, group: SpaceGroup) -> None:
        self._device, self._group, sizes = device, group, system.block_sizes
        shells = [shell for kind in system.kind_of_atom for shell in system.kinds[kind].shells]
        degrees = [shell.angular_momentum for shell in shells]
        matrices = {degree: compute_rotation_matrices(degree, group.rotations) for degree in set(degrees)}
        width = 2 * max(degrees) + 1
        padded = {k: np.pad(x, [(0, 0), (0, 0), (0, width - 2 * k - 1)]) for k, x in matrices.items()}
        coefficients = np.concatenate([padded[degree] for degree in degrees], axis=1)
        # Most rotations of crystals in their standard orientation need only one or two terms.
        order = np.argsort(-abs(coefficients), axis=2)
        order = order[:, :, : (abs(coefficients) > MIN_COEFFICIENT).sum(axis=2).max()]
        shell_sizes = np.array([shell.size for shell in shells])
        shell_offsets = np.repeat(np.cumsum(shell_sizes) - shell_sizes, shell_sizes)
        atom_offsets, atoms = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
        self._source_atoms = np.argsort(group.permutations, axis=1)[:, atoms]
        offsets = shell_offsets - atom_offsets[atoms] + atom_offsets[self._source_atoms]
        self._indices = device.asarray((offsets[:, :, None] + order) % sizes.sum())
        self._coefficients = device.asarray(np.take_along_axis(coefficients, order, axis=2))

    def transform_orbitals(
        self,
        kpoints: NDArray[np.float64],
        orbitals: DeviceArray,
        sources: NDArray[np.int64],
        operations: NDArray[np.int64],
    ) -> tuple[NDArray[np.float64], DeviceArray]:
        """Return the images of `kpoints[sources]` and `orbitals[sources]` under `operations`."""
        device, group = self._device, self._group
        images = np.einsum("mab,mb->ma", group.rotations[operations], kpoints[sources])
        shifts = group.shifts[operations[:, None], self._source_atoms[operations]]
        phases = np.exp(-1j * np.einsum("ma,mfa->mf", images, shifts))
        phases = phases if orbitals.dtype.kind == "c" else phases.real
        rows, selected = device.asarray(sources)[:, None], device.asarray(operations)
        coefficients = self._coefficients[selected] * device.asarray(phases)[:, :, None]
        indices = self._indices[selected]
        first, *others = range(indices.shape[2])
        result = coefficients[:, :, first, None] * orbitals[rows, indices[:, :, first]]
        for term in others:
            result += coefficients[:, :, term, None] * orbitals[rows, indices[:, :, term]]
        return images, result
