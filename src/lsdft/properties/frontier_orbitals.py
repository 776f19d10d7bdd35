"""The highest occupied and the lowest empty orbitals, from dense matrices or at linear cost."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from ase.units import Hartree

import blocksparse as bs
from blocksparse.backend import Device, HostArray
from lsdft.discretization.bloch_basis import BlochBasis
from lsdft.discretization.orbital_values import sample_orbital
from lsdft.errors import InputError, SCFError
from lsdft.io.cube import ScalarField, get_sampling_shape
from lsdft.properties.converged import (
    ConvergedCalculation,
    compute_eigenstates,
    count_occupied_states,
    is_diagonalisable,
)
from lsdft.properties.dense_mesh import make_dense_mesh
from lsdft.scf.bloch_solver import smear_bands
from lsdft.scf.groups import make_group_blocking
from lsdft.system.structure import System

KPOINT_DECIMALS = 10
RESIDUAL_TOLERANCE = 1e-5  # Hartree
BAND_EDGE_PERIOD = 40.0  # Angstrom; the height of the supercell of the mesh on which band edges are sought
SPIN_NAMES = {1: [""], 2: ["up", "down"]}
NOT_FOUND = (
    "The frontier orbitals were not found ({}). Without diagonalisation they need a gap. Lower --eps-filter, "
    "or use --solver diag."
)

# An eigenvalue in Hartree, the coefficients, and the Cartesian k-point in 1/bohr
_Eigenpair = tuple[float, HostArray, HostArray]
_Sides = tuple[list[_Eigenpair], list[_Eigenpair]]  # the occupied and the empty ones of a spin channel


@dataclass(frozen=True)
class Orbital:
    """`label` is such as "homo-1" or "lumo", `spin` is "up", "down" or "" for both, and `energy` is in eV.

    `kpoint` is in the reciprocal basis of the input's cell.
    """

    label: str
    spin: str
    energy: float
    kpoint: HostArray
    coefficients: HostArray = field(repr=False)
    system: System = field(repr=False)
    device: Device = field(repr=False)

    def sample_values(self, spacing: float | None = None) -> ScalarField:
        """Collective. Return the orbital on a grid, with at most `spacing` Angstrom between points."""
        system, shape = self.system, get_sampling_shape(self.system, spacing)
        lattice = system.kmesh.lattice if system.kmesh else system.cell
        kpoint = (system.cell @ np.linalg.solve(lattice, self.kpoint)).round(KPOINT_DECIMALS)
        values = sample_orbital(self.device, system, self.coefficients, shape, kpoint)
        name = self.label.upper() + f" of spin {self.spin}" * bool(self.spin)
        name += self.describe_kpoint()
        planes = values if system.ranks.rank == 0 else values[:0].copy()
        return ScalarField(f"{name}, {self.energy:.5f} eV, in bohr^-3/2", system, shape, planes)

    def describe_kpoint(self) -> str:
        return f" at k = ({' '.join(f'{x:.4f}' for x in self.kpoint)})" * bool(self.system.kmesh)


def get_orbital_labels(occupied_count: int, empty_count: int) -> list[str]:
    """Return the labels in the order of ascending energy."""
    occupied = ["homo" + f"-{index}" * (index > 0) for index in reversed(range(occupied_count))]
    return occupied + ["lumo" + f"+{index}" * (index > 0) for index in range(empty_count)]


def compute_frontier_orbitals(
    calculation: ConvergedCalculation, occupied_count: int, empty_count: int
) -> list[Orbital]:
    """Collective. Return that many orbitals of each spin channel, or as many as exist.

    With a mesh, they are consecutive bands at the valence band maximum and at the conduction band minimum.
    """
    if not all(isinstance(x, int | np.integer) and x >= 0 for x in (occupied_count, empty_count)):
        raise InputError(f"The orbital counts are {occupied_count} and {empty_count}. Give integers from 0.")
    discretization, orbitals = calculation.state.discretization, []
    if mesh := discretization.system.kmesh:
        channels = _iterate_band_edges(calculation, occupied_count, empty_count)
    else:
        solve = _diagonalise if is_diagonalisable(calculation) else _solve_sparse
        channels = (
            solve(calculation, x, occupied_count, empty_count) for x in range(discretization.spin_count)
        )
    for name, (occupied, empty) in zip(SPIN_NAMES[discretization.spin_count], channels, strict=True):
        labels = get_orbital_labels(len(occupied), len(empty))
        for label, (energy, vector, kpoint) in zip(labels, occupied + empty, strict=True):
            largest = vector[abs(vector).argmax()]
            vector = discretization.ranks.allgather(vector * (abs(largest) / largest))[0]
            kpoint = (
                (mesh.lattice @ kpoint / (2 * np.pi)).round(KPOINT_DECIMALS + 4) + 0.0 if mesh else kpoint
            )
            arguments = kpoint, vector, discretization.system, discretization.device
            orbitals.append(Orbital(label, name, float(energy * Hartree), *arguments))
    return orbitals


def _iterate_band_edges(
    calculation: ConvergedCalculation, occupied_count: int, empty_count: int
) -> Iterator[_Sides]:
    state, hamiltonian = calculation.state, calculation.build_bloch_hamiltonian()
    mesh, scf_points = make_dense_mesh(calculation, BAND_EDGE_PERIOD, True)[1], calculation.solver.mesh.points
    points, multiplicities = (
        np.vstack([mesh.points, scf_points]),
        np.pad(mesh.multiplicities, (0, len(scf_points))),
    )
    for spin, eigenvalues in enumerate(hamiltonian.compute_eigenvalues(points)):
        count, matrix = count_occupied_states(state, spin), hamiltonian.matrices[spin]
        is_occupied = np.broadcast_to(np.arange(eigenvalues.shape[1]) < round(count), eigenvalues.shape)
        if not state.gap_edges[spin]:
            is_occupied = (
                smear_bands(eigenvalues, multiplicities, count, calculation.solver.temperature).values >= 0.5
            )
        sides: _Sides = [], []
        for side, sign, mask, limit in zip(
            sides, (-1, 1), (is_occupied, ~is_occupied), (occupied_count, empty_count), strict=True
        ):
            mask = mask & np.isfinite(eigenvalues)
            point = int(np.where(mask, sign * eigenvalues, np.inf).min(axis=1).argmin())
            basis = BlochBasis(hamiltonian.overlap, points[[point]], calculation.settings.eps_overlap)
            (values,), vectors = basis.solve(matrix)
            bands = np.flatnonzero(mask[point])[::sign][:limit][::sign]
            side += [(values[x], Device.to_host(vectors[0, :, x]), points[point]) for x in bands.tolist()]
        yield sides


def _diagonalise(
    calculation: ConvergedCalculation, spin: int, occupied_count: int, empty_count: int
) -> _Sides:
    states = compute_eigenstates(calculation, spin)
    assert states.coefficients is not None
    is_occupied = states.occupations * calculation.state.spin_count >= 1 - 1e-6
    sides = (
        np.flatnonzero(is_occupied)[::-1][:occupied_count][::-1],
        np.flatnonzero(~is_occupied)[:empty_count],
    )
    occupied, empty = (
        [(states.eigenvalues[i], Device.to_host(states.coefficients[:, i]), np.zeros(3)) for i in x.tolist()]
        for x in sides
    )
    return occupied, empty


def _solve_sparse(
    calculation: ConvergedCalculation, spin: int, occupied_count: int, empty_count: int
) -> _Sides:
    state, eps = calculation.state, calculation.settings.eps_filter
    discretization, count = state.discretization, round(count_occupied_states(state, spin))
    counts = min(occupied_count, count), min(empty_count, discretization.function_count - count)
    if not any(counts):
        return [], []
    if edges := state.gap_edges[spin]:
        low, high = edges  # one is infinite if the channel is empty or full
        shift = (low + high) / 2 if np.isfinite(edges).all() else low + 0.1 if count else high - 0.1
    elif spin == 0 or discretization.system.is_moment_relaxed:
        shift = state.mu
    else:
        raise SCFError(NOT_FOUND.format("the second spin channel has fractional occupations"))
    blocking = make_group_blocking(discretization, eps)
    try:
        result = bs.interior_eigenpairs(
            blocking.to_block_matrix(calculation.mixer.build_final_matrix(spin)),
            shift,
            counts,
            eps,
            overlap=blocking.to_block_matrix(discretization.overlap),
            tolerance=RESIDUAL_TOLERANCE,
        )
    except bs.ConvergenceError as error:
        raise SCFError(NOT_FOUND.format(error)) from error
    vectors = Device.to_host(result.vectors)[blocking.function_indices].T
    pairs = [(value, vector, np.zeros(3)) for value, vector in zip(result.values, vectors, strict=True)]
    return pairs[: counts[0]], pairs[counts[0] :]
