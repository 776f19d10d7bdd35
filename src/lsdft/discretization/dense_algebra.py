"""Dense matrices that all ranks hold, while the work on them is divided. Results are identical on all."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from blocksparse.backend import DeviceArray, get_array_device
from blocksparse.parallel import Communicator

MIN_PANEL_WIDTH, MAX_PANEL_COUNT = 128, 12  # narrower panels skip more zeros, but multiply more slowly
REFLECTOR_BLOCK_SIZE = 192
LAPACK_BLOCK_SIZE = 64


def split_range(length: int, count: int) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(length * i // count for i in range(count + 1))]


def map_rows(
    ranks: Communicator, function: Callable[[DeviceArray], DeviceArray], array: DeviceArray
) -> DeviceArray:
    """Collective. Return `function(array)`, where each row of the result depends only on that of `array`."""
    if ranks.size == 1:
        return function(array)
    rows = split_range(len(array), ranks.size)[ranks.rank]
    local = function(array[rows])
    result = get_array_device(local).xp.zeros((len(array), local.shape[1]), local.dtype)
    result[rows] = local
    return ranks.sum(result, overwrite=True)


def multiply_matrices(ranks: Communicator, left: DeviceArray, right: DeviceArray) -> DeviceArray:
    return map_rows(ranks, lambda rows: rows @ right, left)


def sum_projectors(ranks: Communicator, orbitals: DeviceArray, weights: np.ndarray) -> DeviceArray:
    """Collective. Return the sum of the outer products of the first columns, times `weights` of any sign."""
    columns = split_range(len(weights), ranks.size)[ranks.rank]
    device, orbitals, weights = get_array_device(orbitals), orbitals[:, columns], weights[columns]
    if (weights < 0).any():
        return ranks.sum(orbitals * device.asarray(weights) @ orbitals.T, overwrite=True)
    factor = orbitals * device.asarray(np.sqrt(weights))
    return ranks.sum(factor @ factor.T, overwrite=True)


def _count_panels(size: int) -> int:
    return min(max(size // MIN_PANEL_WIDTH, 1), MAX_PANEL_COUNT)


def compute_congruence(
    ranks: Communicator, basis: DeviceArray, matrix: DeviceArray, is_triangular: bool
) -> DeviceArray:
    """Collective. Return `basis @ matrix @ basis.T`, of which only the lower triangle is valid.

    For a lower triangular `basis`, it takes a third of the flops of two full products.
    """
    size = len(basis)
    result = get_array_device(basis).xp.zeros((size, size), basis.dtype)
    panels, loads = (
        split_range(size, max(_count_panels(size), min(size, 3 * ranks.size - 2))),
        [0] * ranks.size,
    )
    for panel in reversed(panels):
        end, owner = panel.stop if is_triangular else len(matrix), loads.index(min(loads))
        loads[owner] += end * (end + panel.stop)
        if owner == ranks.rank:
            product = matrix[:end, :end] @ basis[panel, :end].T
            result[: panel.stop, panel] = basis[: panel.stop, :end] @ product
    return ranks.sum(result, overwrite=True).T


def multiply_by_triangle(rows: DeviceArray, triangle: DeviceArray) -> DeviceArray:
    """Return `rows @ triangle`, for a lower triangular matrix."""
    panels = split_range(len(triangle), _count_panels(len(triangle)))
    return get_array_device(rows).xp.hstack([rows[:, x.start :] @ triangle[x.start :, x] for x in panels])


def factorise_cholesky(matrix: DeviceArray, overwrite: bool = False) -> DeviceArray | None:
    """Return the lower triangular factor, or None if the symmetric `matrix` is not positive definite."""
    device = get_array_device(matrix)
    if device.is_gpu:
        factor, info = device.xp.linalg.cholesky(matrix), 0  # CuPy reports a failure by NaN
    else:
        from scipy.linalg import get_lapack_funcs

        factor, info = get_lapack_funcs("potrf", [matrix])(matrix.T, lower=True, overwrite_a=overwrite)
    return None if info or not (device.to_host(factor.diagonal()) > 0).all() else factor


def invert_triangle(triangle: DeviceArray) -> DeviceArray:
    """Return the inverse of a lower triangular matrix."""
    device = get_array_device(triangle)
    if device.is_gpu:
        from cupyx.scipy.linalg import solve_triangular

        return solve_triangular(triangle, device.xp.eye(len(triangle)), lower=True)
    from scipy.linalg import lapack

    return lapack.dtrtri(triangle, lower=True)[0]


def diagonalise_matrices(ranks: Communicator, matrices: Sequence[DeviceArray]) -> list[Any]:
    """Collective. Return the eigenvalues and eigenvectors of each matrix, which one rank computes."""

    def diagonalise_matrix(matrix: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        xp = get_array_device(matrix).xp
        return tuple(xp.linalg.eigh(matrix)) if len(matrix) else (xp.zeros(0), matrix)

    return ranks.map_items(diagonalise_matrix, matrices)


def diagonalise_partially(
    matrix: DeviceArray, count_vectors: Callable[[np.ndarray], int]
) -> tuple[np.ndarray, DeviceArray, tuple[Any, Any] | None]:
    """Return all eigenvalues of the lower triangle, the lowest eigenvectors as rows, and reflectors.

    On the host, `matrix` is overwritten, and the vectors need `apply_reflectors`, which ranks can share.
    """
    device = get_array_device(matrix)
    if device.is_gpu or len(matrix) == 1:
        values, vectors = device.xp.linalg.eigh(matrix)
        eigenvalues, reflectors = device.to_host(values), None
    else:
        from scipy.linalg import eigh_tridiagonal, get_lapack_funcs

        lwork, reduce = LAPACK_BLOCK_SIZE * len(matrix), get_lapack_funcs("sytrd", [matrix])
        matrix, diagonal, subdiagonal, tau, _ = reduce(matrix, lower=1, lwork=lwork, overwrite_a=1)
        (eigenvalues, vectors), reflectors = eigh_tridiagonal(diagonal, subdiagonal), (matrix, tau)
    eigenvalues = eigenvalues.astype(float)
    return eigenvalues, vectors.T[: count_vectors(eigenvalues)].copy(), reflectors


def apply_reflectors(rows: Any, reflectors: np.ndarray, tau: np.ndarray) -> Any:
    """Transform eigenvectors of the tridiagonal form into those of the matrix, overwriting `rows`.

    This is LAPACK's ormtr with larger blocks, each of the form 1 - V T V^T (Schreiber and Van Loan, 1989).
    """
    for start in reversed(range(0, len(tau), REFLECTOR_BLOCK_SIZE)):
        scales = tau[start : start + REFLECTOR_BLOCK_SIZE, None]
        vectors = np.triu(reflectors.T[start : start + len(scales), start + 1 :], 1)
        np.fill_diagonal(vectors, 1)
        identity = np.eye(len(scales), dtype=rows.dtype)
        factor = np.linalg.solve(identity + scales * np.triu(vectors @ vectors.T, 1), scales * identity)
        rows[:, start + 1 :] -= rows[:, start + 1 :] @ vectors.T @ factor.T @ vectors
    return rows
