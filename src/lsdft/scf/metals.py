"""Distinguishes a metal, which needs a temperature, from a radical or a defect with a partly filled shell."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np

from blocksparse.backend import Device
from lsdft.discretization.base import Discretization
from lsdft.errors import SCFError
from lsdft.integrals.matrix import AOMatrix
from lsdft.scf.groups import find_bonds
from lsdft.scf.solvers import MIN_GAP, can_diagonalise
from lsdft.system.structure import System

MAX_BOND_RATIO = 1.35  # of a metallic bond's length to the sum of the covalent radii
MIN_PARTICIPATION = 0.25  # the fraction of the atoms over which a delocalised state extends
FRONTIER_STATE_COUNT = 32  # the most empty states that are examined

METAL = (
    "There is no gap between occupied and empty states, and the system is periodic with delocalised states "
    "at the Fermi level: it is a metal. Give a --temperature, such as 1000. If it should be an insulator, "
    "check the structure, --charge and the initial magnetic moments."
)

_is_extended_cache: WeakKeyDictionary[Discretization, bool] = WeakKeyDictionary()


class MetalError(SCFError):
    """The state has delocalised orbitals at the Fermi level, at zero temperature."""


def is_extended(discretization: Discretization) -> bool:
    """Collective on first use. Whether a chain of bonds joins an atom to one of its periodic images."""
    if discretization not in _is_extended_cache:
        is_periodic = bool(discretization.system.periodic.any())
        _is_extended_cache[discretization] = is_periodic and has_infinite_chain(
            discretization.device, discretization.system
        )
    return _is_extended_cache[discretization]


def has_infinite_chain(device: Device, system: System) -> bool:
    """Depth-first search unwraps each molecule. A bond that disagrees with that leads to an image."""
    first, second, vectors = find_bonds(device, system, MAX_BOND_RATIO)
    first, second, vectors = np.r_[first, second], np.r_[second, first], np.r_[vectors, -vectors]
    order = np.argsort(first)
    offsets = np.searchsorted(first[order], np.arange(system.n_atoms + 1))
    positions, is_visited = np.zeros((system.n_atoms, 3)), np.zeros(system.n_atoms, bool)
    for root in range(system.n_atoms):
        stack = [] if is_visited[root] else [root]
        is_visited[root] = True
        while stack:
            atom = stack.pop()
            for bond in order[offsets[atom] : offsets[atom + 1]]:
                if not is_visited[neighbour := second[bond]]:
                    positions[neighbour], is_visited[neighbour] = positions[atom] + vectors[bond], True
                    stack.append(neighbour)
    return bool((abs(positions[second] - positions[first] - vectors) > 1e-3).any())


def has_short_chain(device: Device, system: System, max_length: float) -> bool:
    """Collective. Whether such a chain is shorter than `max_length` bohr. The cost is quadratic."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import dijkstra

    first, second, vectors = find_bonds(device, system, MAX_BOND_RATIO)
    shifts = (vectors + system.positions[first] - system.positions[second]) @ np.linalg.inv(system.cell)
    # The graph is that of the cell doubled along each axis, whose eight copies are numbered by bits.
    count, copies = system.n_atoms, np.arange(8)[:, None]
    targets = copies ^ (shifts.round() % 2 @ [1, 2, 4]).astype(np.int64)
    edges = (copies * count + first).ravel(), (targets * count + second).ravel()
    graph = coo_array((np.tile(np.linalg.norm(vectors, axis=1), 8), edges), shape=(8 * count, 8 * count))
    atoms = np.arange(count)
    distances = dijkstra(graph, directed=False, indices=atoms, limit=max_length)
    return bool(np.isfinite(distances[atoms, copies[1:] * count + atoms]).any())


def check_gap_can_open(
    discretization: Discretization, build_matrix: Callable[[int], AOMatrix], max_gap: float = MIN_GAP
) -> None:
    """Raise `MetalError` if a closed gap in these Kohn-Sham matrices is that of a metal.

    Magnetic order may still open the gap. Without eigenvectors, a charge or a moment indicates a defect.
    """
    system = discretization.system
    if system.initial_moments is not None or system.spin == "unrestricted":
        return
    if can_diagonalise(discretization):
        check_not_metallic(discretization, build_matrix, max_gap)
    elif not system.charge and discretization.spin_count == 1 and is_extended(discretization):
        raise MetalError(METAL)


def check_not_metallic(
    discretization: Discretization, build_matrix: Callable[[int], AOMatrix], max_gap: float = MIN_GAP
) -> None:
    """Raise `MetalError` if the states within `max_gap` of a closed gap are delocalised over a solid."""
    if not is_extended(discretization):
        return
    device, basis = discretization.device, discretization.orthonormal_basis
    for spin, count in enumerate(map(round, discretization.state_counts)):
        if not 0 < count < len(basis):
            continue
        eigenvalues, orbitals = basis.solve(build_matrix(spin).to_dense(), count + FRONTIER_STATE_COUNT)
        is_frontier = (eigenvalues > eigenvalues[count] - max_gap) & (
            eigenvalues < eigenvalues[count - 1] + max_gap
        )
        frontier = orbitals[:, is_frontier]
        weights = device.to_host((frontier * (discretization.overlap.to_dense() @ frontier)).sum(axis=1))
        sizes = discretization.system.block_sizes
        weights = np.add.reduceat(weights, np.cumsum(sizes) - sizes)
        is_delocalised = weights.sum() ** 2 > MIN_PARTICIPATION * len(sizes) * (weights @ weights)
        if discretization.ranks.max(float(is_delocalised)):
            raise MetalError(METAL)
