"""Bloch sums of matrices that are stored by lattice vector, and their inverse.

A(k) is the sum over the lattice vectors R of exp(i k R) A(R), where the columns of A(R) are displaced by R.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import Device, DeviceArray
from lsdft.integrals.pattern import BlockPattern

MAX_IMAGINARY_PHASE = 1e-9


def get_adjoint(matrices: DeviceArray) -> DeviceArray:
    return matrices.conj().swapaxes(-1, -2)


def _compute_phases(device: Device, pattern: BlockPattern, kpoints: NDArray[np.float64]) -> DeviceArray:
    """Return exp(i k R) by translation and k-point, with a last axis for the real and the imaginary part.

    If all phases are real, that axis has the length 1, which saves flops.
    """
    extent, translations = int(abs(pattern.translations).max()), device.asarray(pattern.translations)
    tables = np.exp(1j * np.arange(-extent, extent + 1)[:, None] * (pattern.lattice @ kpoints.T)[:, None])
    x, y, z = (device.asarray(table)[translations[:, axis] + extent] for axis, table in enumerate(tables))
    x *= y
    x *= z
    parts = x.view(np.float64).reshape(*x.shape, 2)
    return parts if (abs(tables.imag) > MAX_IMAGINARY_PHASE).any() else parts[:, :, :1].copy()


class BlochOperator(Protocol):
    def compute_bloch_sums(self, kpoints: NDArray[np.float64]) -> DeviceArray:
        """Return A(k) for each of the Cartesian `kpoints`, along a leading axis."""
        ...


@dataclass(frozen=True)
class LatticeMatrix:
    """A dense real matrix for each of the pattern's translations, replicated, on any `device`.

    If the pattern is symmetric, the matrix is `values` plus its transpose.
    """

    pattern: BlockPattern
    device: Device
    values: DeviceArray

    @classmethod
    def from_packed(cls, pattern: BlockPattern, packed: DeviceArray, device: Device) -> "LatticeMatrix":
        """Collective."""
        values = _move_array(pattern.to_stack(packed), device)
        return cls(pattern, device, values.reshape(len(pattern.translations), -1, values.shape[1]))

    def compute_bloch_sums(self, kpoints: NDArray[np.float64]) -> DeviceArray:
        phases, shape = _compute_phases(self.device, self.pattern, kpoints), self.values.shape
        parts = phases.reshape(shape[0], -1).T @ self.values.reshape(shape[0], -1)
        parts = parts.reshape(len(kpoints), -1, *shape[1:])
        sums = parts[:, 0] if parts.shape[1] == 1 else parts[:, 0] + 1j * parts[:, 1]
        return sums + get_adjoint(sums) if self.pattern.symmetric else sums


class BlochAccumulator:
    """The inverse transform. Each rank adds some k-points, and time reversal supplies their opposites."""

    def __init__(self, pattern: BlockPattern, device: Device) -> None:
        self._pattern, self._device = pattern, device
        shape = len(pattern.translations), int(pattern.row_sizes.sum()) * int(pattern.col_sizes.sum())
        self._values = device.xp.zeros(shape)

    def add_matrices(
        self, kpoints: NDArray[np.float64], weights: NDArray[np.float64], matrices: DeviceArray
    ) -> None:
        phases = _compute_phases(self._device, self._pattern, kpoints)
        parts = self._device.xp.stack([matrices.real, matrices.imag][: phases.shape[2]], axis=1)
        parts *= self._device.asarray(weights)[:, None, None, None]
        self._values += phases.reshape(len(phases), -1) @ parts.reshape(phases[0].size, -1)

    def to_packed(self) -> DeviceArray:
        """Collective."""
        pattern = self._pattern
        stack = _move_array(pattern.distribution.ranks.sum(self._values), pattern.device)
        return pattern.from_dense(stack.reshape(-1, int(pattern.col_sizes.sum())))


def _move_array(array: DeviceArray, device: Device) -> DeviceArray:
    return device.asarray(array if device.is_gpu else device.to_host(array))
