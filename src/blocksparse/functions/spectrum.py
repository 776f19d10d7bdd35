"""Bounds on a Hermitian spectrum, and an estimate of its gap, by Lanczos iteration."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Unpack

import numpy as np

from ..backend import DeviceArray
from ..errors import ConvergenceError
from ..matrix import BlockMatrix
from ..multiply.dense_operand import Operator
from .iteration import IterationContext, IterationOptions, validate_hermiticity

SEED = 20140601
EDGE_STEPS = (60, 90, 135, 200, 300, 450, 675)
# Of the change of the gap between two step counts, relative to the gap: to stop early, and to accept it.
EDGE_TOLERANCE, MAX_EDGE_ERROR = 1e-3, 0.03

MAX_LOBPCG_ITERATIONS = 300

Interval = tuple[float, float]
type LinearMap = Callable[[DeviceArray], DeviceArray]


@dataclass(frozen=True)
class RitzValues:
    """Ascending estimates of eigenvalues. Each has a true one within its residual, and represents a fraction
    `weights` of them all."""

    values: np.ndarray
    residuals: np.ndarray
    weights: np.ndarray

    @property
    def width(self) -> float:
        return float(self.values[-1] - self.values[0])

    def get_enclosure(self, margin: float) -> tuple[float, float]:
        """Return the extreme values, moved out by their residuals and by a fraction of the width."""
        padding = margin * self.width
        return (
            float(self.values[0] - self.residuals[0] - padding),
            float(self.values[-1] + self.residuals[-1] + padding),
        )


def make_random_vector(a: BlockMatrix) -> DeviceArray:
    """Return the same unit vector on every rank and device."""
    vector = np.random.default_rng(SEED).standard_normal(a.shape[1])
    return a.device.asarray(vector / np.linalg.norm(vector), np.result_type(a.dtype, np.float64))


def _iterate_recurrence(a: BlockMatrix) -> Iterator[tuple[float, float]]:
    """Yield the entries of the tridiagonal matrix. Lost orthogonality only repeats Ritz values."""
    operator = Operator(a)
    scale = a.norm() or 1.0  # keeps squares within range
    current = make_random_vector(a)
    previous, coupling = current, 0.0
    while True:
        next_vector = operator(current) / scale - coupling * previous
        # The maximum makes all ranks agree to the last bit.
        diagonal = a.ranks.max(float((current.conj() * next_vector).sum().real))
        next_vector -= diagonal * current
        coupling = a.ranks.max(float((next_vector.conj() * next_vector).sum().real) ** 0.5)
        yield scale * diagonal, scale * coupling
        if not coupling > 1e-15:
            return
        previous, current = current, next_vector / coupling


def iterate_lanczos(a: BlockMatrix, step_count: int) -> Iterator[RitzValues]:
    """Yield the Ritz values after `step_count` steps, and again whenever the step count grows by 50%."""
    recurrence = _iterate_recurrence(a)
    entries: list[tuple[float, float]] = []
    while new_entries := list(islice(recurrence, len(entries) // 2 if entries else step_count)):
        entries += new_entries
        diagonal, couplings = np.transpose(entries)
        values, states = np.linalg.eigh(np.diag(diagonal) + np.diag(couplings[:-1], -1))
        ritz = RitzValues(values, couplings[-1] * abs(states[-1]), states[0] ** 2)
        yield a.ranks.allgather(ritz)[0]


def find_gap_edges(a: BlockMatrix, gap: Interval) -> Interval | None:
    """Return the eigenvalues next to an interval that holds none, or None if they do not converge.

    Ritz values can fall inside a gap, but harmonic ones approach its edges from outside.
    """
    from scipy.linalg import eigh

    recurrence, centre = _iterate_recurrence(a), sum(gap) / 2
    entries: list[tuple[float, float]] = []
    edges, change = np.zeros(2), np.inf
    for step_count in EDGE_STEPS:
        entries += islice(recurrence, step_count - len(entries))
        diagonal, couplings = np.transpose(entries)
        matrix = np.diag(diagonal - centre) + np.diag(couplings[:-1], -1) + np.diag(couplings[:-1], 1)
        square = matrix @ matrix
        square[-1, -1] += couplings[-1] ** 2
        inverses = a.ranks.allgather(eigh(matrix, square, eigvals_only=True)[[0, -1]])[0]
        has_edge = inverses * [-1, 1] > 0
        previous, edges = edges, np.divide(1, inverses, out=np.zeros(2), where=has_edge)
        change = abs(edges - previous).sum() / abs(edges).sum()
        if change < EDGE_TOLERANCE:
            break
    if change > MAX_EDGE_ERROR:
        return None
    low, high = np.where(has_edge, centre + edges, [-np.inf, np.inf]).tolist()
    return low, high


def find_lowest_eigenvalue(
    template: BlockMatrix,
    apply_matrix: LinearMap,
    apply_metric: LinearMap,
    apply_preconditioner: LinearMap,
    origin: float,
    tolerance: float,
    min_distance: float,
    resolution: float = 1.0,
) -> tuple[float, float]:
    """Return the lowest eigenvalue of a real pencil and its residual, by LOBPCG (Knyazev 2001).

    The residual is at most `tolerance` of the distance from `origin`, unless that is under `min_distance`.
    A lower eigenvalue may be missed only within `resolution` times that distance.
    The preconditioner approximates the inverse of the matrix, shifted to about 1 under `origin`.
    """
    device, xp = template.device, template.device.xp
    search, amplification = apply_preconditioner(make_random_vector(template)), 0.0
    rows: list[DeviceArray] = []
    for _ in range(MAX_LOBPCG_ITERATIONS):
        # Indexed by the basis vector, and then by the identity, the matrix and the metric.
        basis = xp.stack([*rows, xp.stack([search, apply_matrix(search), apply_metric(search)])])
        matrix, metric = (device.to_host(basis[:, 0] @ basis[:, index].T) for index in (1, 2))
        scales = metric.diagonal() ** -0.5
        norms, vectors = np.linalg.eigh(scales * metric * scales[:, None])
        vectors = scales[:, None] * vectors[:, norms > 1e-10] / norms[norms > 1e-10] ** 0.5
        values, rotation = np.linalg.eigh(vectors.T @ matrix @ vectors)
        value, weights = template.ranks.allgather((float(values[0]), vectors @ rotation[:, 0]))[0]
        combinations = np.array([weights, np.r_[0.0, weights[1:]]][: len(weights)])
        rows = list(xp.tensordot(device.asarray(combinations), basis, 1))
        residual = rows[0][1] - value * rows[0][2]
        search = apply_preconditioner(residual)
        error, distance = template.ranks.max(abs(float(search @ residual)) ** 0.5), value - origin
        # A lower state has a weight of 1 / size in the random vector, and must have time to grow.
        amplification += 2 * np.arcsinh(max(resolution * distance, 0.0) ** 0.5) * (error < distance)
        if distance < min_distance or error < 1e-12:
            return value, error
        if error < tolerance * distance and amplification > np.log(100 * len(search) ** 0.5):
            return value, error
    raise ConvergenceError(f"LOBPCG did not converge in {MAX_LOBPCG_ITERATIONS} iterations")


def drop_small_blocks(a: BlockMatrix, max_shift: float) -> tuple[BlockMatrix, float]:
    """Return `a` without small blocks, and a bound, at most `max_shift`, on the eigenvalue shifts."""
    local, xp = a.local, a.device.xp
    if a.nblocks < 60 * len(a.row_sizes):
        return a, 0.0
    threshold = max_shift / 30
    while True:
        dropped_norms = xp.where(local.norms < threshold, local.norms, 0.0)
        sums = xp.zeros(len(a.row_sizes))
        for index in (local.rows, local.cols) if len(local) else ():
            sums += xp.bincount(index, dropped_norms, len(sums))
        shift_bound = float(a.ranks.sum(sums).max())
        if shift_bound <= max_shift:
            return a.filter(threshold), shift_bound
        threshold /= 2


def estimate_bounds(a: BlockMatrix, max_shift: float, step_count: int) -> tuple[float, float]:
    """Return bounds on the spectrum of `a`, from `step_count` Lanczos steps on a filtered copy."""
    sparse_a, shift_bound = drop_small_blocks(a, max_shift)
    low, high = next(iterate_lanczos(sparse_a, step_count)).get_enclosure(0.01)
    return low - shift_bound, high + shift_bound


def spectral_bounds(
    a: BlockMatrix, tolerance: float = 1e-3, **options: Unpack[IterationOptions]
) -> tuple[float, float]:
    """(low, high) around the eigenvalues of a Hermitian matrix, each within `tolerance` of their range.

    Lanczos iteration from a random vector can miss an eigenvalue, though only with a tiny probability.
    `A.norm("gershgorin")` is a rigorous but loose bound.
    """
    if not 1e-14 <= tolerance < 1:
        raise ValueError(f"tolerance must lie between 1e-14 and 1, not {tolerance}")
    context, a = IterationContext(a, 0.0, **options), validate_hermiticity(a)
    for ritz in iterate_lanczos(a, 40):
        residual = max(ritz.residuals[[0, -1]])
        context.statistics.flops = 2 * a.nnz * len(ritz.values) // a.ranks.size
        context.report_iteration("Lanczos", residual / (ritz.width or 1.0))
        if residual <= tolerance / 2 * ritz.width:
            break
    return ritz.get_enclosure(tolerance / 2)


def estimate_gap(ritz: RitzValues, size: int, count: float) -> tuple[float, float] | None:
    """Return the gap above `count` of `size` eigenvalues, if one is distinct. The caller must verify it.

    The weights count eigenvalues to within their statistical error. Among the intervals between Ritz values
    that fit the count, a gap is much wider than the others.
    """
    is_converged = (
        ritz.weights * size > 0.02
    )  # a Ritz value that is still crossing a gap has almost no weight
    values, counts = ritz.values[is_converged], size * np.cumsum(ritz.weights)[is_converged]
    count_deviation = np.sqrt(2 * count * (size - count) / size)
    candidates = np.flatnonzero(abs(counts[:-1] - count) < 3.5 * count_deviation)
    if not len(candidates):
        return None
    widths = np.diff(values)
    gap_index = candidates[widths[candidates].argmax()]
    other_indices = {*candidates, gap_index - 1, gap_index + 1} & set(range(len(widths))) - {gap_index}
    if any(widths[index] > widths[gap_index] / 2 for index in other_indices):
        return None
    return float(values[gap_index]), float(values[gap_index + 1])
