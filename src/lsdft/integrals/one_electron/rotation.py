"""Rotations of real spherical harmonics into the frame whose z axis is a given vector."""

from functools import cache

import numpy as np
from scipy.linalg import block_diag

from blocksparse.backend import HostArray
from lsdft.integrals.harmonics import (
    LOWERED,
    POWERS,
    RAISED,
    compute_solid_harmonics,
    tabulate_adjacent_monomials,
)


@cache
def _tabulate_generators(max_angular_momentum: int) -> HostArray:
    """Return the three matrices J of (r x grad) Y = J Y, over all harmonics in basis order."""
    generators: list[list[HostArray]] = [[], [], []]
    for angular_momentum in range(max_angular_momentum + 1):
        harmonics = compute_solid_harmonics(angular_momentum, 0, np.eye(3))
        adjacent = tabulate_adjacent_monomials(angular_momentum)
        for axis, blocks in enumerate(generators):
            operator, first, second = np.zeros((len(adjacent),) * 2), (axis + 1) % 3, (axis + 2) % 3
            for sign, raised, lowered in ((1, first, second), (-1, second, first)):
                rows = np.flatnonzero(adjacent[:, POWERS + lowered])
                columns = adjacent[adjacent[rows, LOWERED + lowered], RAISED + raised]
                operator[rows, columns] = sign * adjacent[rows, POWERS + lowered]
            blocks.append(harmonics @ operator @ np.linalg.pinv(harmonics))
    return np.array([block_diag(*blocks) for blocks in generators])


@cache
def _diagonalise_generators(max_angular_momentum: int) -> tuple[HostArray, HostArray]:
    eigenvalues, eigenvectors = np.linalg.eigh(1j * _tabulate_generators(max_angular_momentum))
    return eigenvalues.round(), eigenvectors


def compute_frames(vectors: HostArray, max_angular_momentum: int) -> HostArray:
    """Return D[vector, l^2 + index, m + `max_angular_momentum`], of Y_l,index = sum_m D Y'_lm.

    The harmonics Y' have their z axis along the vector.
    """
    size = max_angular_momentum + 1
    orders = np.concatenate([[1, -1, 0] if n == 1 else np.arange(-n, n + 1) for n in range(size)])
    frames = np.eye(2 * size - 1)[orders + max_angular_momentum]
    eigenvalues, eigenvectors = _diagonalise_generators(max_angular_momentum)
    x, y, z = vectors.T
    for axis, angles in ((1, np.arctan2(np.hypot(x, y), z)), (2, np.arctan2(y, x))):
        phases = np.exp(-1j * np.outer(angles, eigenvalues[axis]))[:, :, None]
        frames = (eigenvectors[axis] @ (phases * (eigenvectors[axis].conj().T @ frames))).real
    return frames


def differentiate_frames(vectors: HostArray, frames: HostArray) -> HostArray:
    """Return the gradient of `frames` on a new second axis, for rotations perpendicular to the vectors."""
    squared_lengths = (vectors**2).sum(axis=1)
    scaled_vectors = vectors / np.where(squared_lengths > 0, squared_lengths, 1.0)[:, None]
    rotations = np.cross(scaled_vectors[:, None], np.eye(3))
    return np.tensordot(rotations, _tabulate_generators(frames.shape[2] // 2), 1) @ frames[:, None]
