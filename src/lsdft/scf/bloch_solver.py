"""Diagonalisation on a mesh of k-points, which the ranks share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import blocksparse as bs
from blocksparse.backend import DeviceArray
from lsdft.discretization.base import Discretization
from lsdft.discretization.bloch_basis import (
    BlochBasis,
    choose_bloch_device,
    map_kpoints,
    split_kpoints,
    split_local_kpoints,
)
from lsdft.discretization.orbital_symmetry import OrbitalSymmetry
from lsdft.errors import SCFError
from lsdft.integrals.bloch import BlochAccumulator, LatticeMatrix, get_adjoint
from lsdft.integrals.matrix import AOMatrix
from lsdft.runtime.memory import MIN_BATCH_BYTES, Footprint
from lsdft.scf.metals import MetalError
from lsdft.scf.occupations import Floats, Spectrum, compute_entropy, compute_fermi_occupations, find_gap_edges
from lsdft.scf.solvers import EARLY_TEMPERATURE, MIN_GAP, MIN_OCCUPATION, Solution, Solver, SolverRequest
from lsdft.state import Eigenstates
from lsdft.system.kpoints import KMesh
from lsdft.system.structure import System
from lsdft.system.symmetry import find_space_group

# The bands of a semimetal touch, to within this many Hartree, at a small fraction of the k-points.
DEGENERACY_TOLERANCE, MAX_TOUCHING_FRACTION = 1e-4, 0.25
BATCH_TEMPORARIES = 6

METAL = (
    "There is no gap between occupied and empty bands: the system is a metal, or has a partly filled shell. "
    "Give a --temperature, such as 1000. If it should be an insulator, check the structure, --charge, "
    "--multiplicity and the initial magnetic moments. For a localised radical, use a larger cell or "
    "--kpoints 1."
)


def estimate_bloch_bytes(system: System, mesh: KMesh, cell_count: int) -> Footprint:
    """The bases are resident. A step has the orbitals, a matrix with its copy, and one batch."""
    matrix_bytes = 8.0 * int(system.block_sizes.sum()) ** 2
    kpoint_count = len(mesh.reduce_points(find_space_group(system, mesh).rotations).points)
    local_bytes = 2 * matrix_bytes * -(-kpoint_count // system.ranks.size)
    batch_bytes = BATCH_TEMPORARIES * min(max(2 * matrix_bytes, MIN_BATCH_BYTES), local_bytes)
    step = Footprint.for_operation(0.0, local_bytes + 2 * cell_count * matrix_bytes + batch_bytes)
    return Footprint(resident=local_bytes) + step


@dataclass(frozen=True)
class BandOccupations:
    """`values`, from 0 to 1, has a row for each k-point. The rest is as in `Solution`, for one spin."""

    values: Floats
    mu: float
    gap: tuple[float, float] | None
    entropy: float = 0.0


def smear_bands(
    eigenvalues: Floats, multiplicities: Floats, count: float, temperature: float
) -> BandOccupations:
    """Return Fermi-Dirac occupations for `count` states per cell. Infinite eigenvalues stay empty."""
    order = np.argsort(eigenvalues, axis=None)[: np.isfinite(eigenvalues).sum()]
    energies, weights = eigenvalues.ravel()[order], multiplicities[order // eigenvalues.shape[1]]
    total = float(multiplicities.sum())
    occupations, mu = compute_fermi_occupations(energies, count * total, temperature, weights=weights)
    values = np.zeros(eigenvalues.shape)
    values.flat[order] = occupations
    entropy = compute_entropy(occupations, weights) / total
    return BandOccupations(values, mu, find_gap_edges(energies, occupations), entropy)


def fill_bands(
    eigenvalues: Floats, multiplicities: Floats, count: float, min_gap: float = MIN_GAP
) -> BandOccupations | None:
    """Fill `count` bands, or return None for a metal. Where bands touch, states are equally occupied."""
    if count % 1:
        return None
    padded = np.pad(eigenvalues, [(0, 0), (1, 1)], constant_values=(-np.inf, np.inf))
    valence, conduction = padded[:, int(count)], padded[:, int(count) + 1]
    homo, lumo = float(valence.max()), float(conduction.min())
    is_near_edge = (valence > lumo - min_gap) | (conduction < homo + min_gap)
    if (
        homo > lumo + DEGENERACY_TOLERANCE
        or np.average(is_near_edge, weights=multiplicities) > MAX_TOUCHING_FRACTION
    ):
        return None
    values = np.zeros(eigenvalues.shape)
    values[:, : int(count)] = 1.0
    for point in np.flatnonzero(is_near_edge & (conduction - valence < DEGENERACY_TOLERANCE)):
        is_degenerate = abs(eigenvalues[point] - valence[point]) < DEGENERACY_TOLERANCE
        values[point, is_degenerate] = values[point, is_degenerate].mean()
    mu = lumo - 0.5 if homo == -np.inf else homo + 0.5 if lumo == np.inf else (homo + lumo) / 2
    return BandOccupations(values, mu, (homo, lumo))


class BlochDiagonalisation(Solver):
    """Each rank diagonalises some irreducible k-points, and forms the rest of their stars by symmetry."""

    is_dense = True

    def __init__(
        self,
        discretization: Discretization,
        mesh: KMesh,
        temperature: float,
        added_states: int | None = None,
        eps_overlap: float | None = None,
    ) -> None:
        system, ranks, size = discretization.system, discretization.ranks, discretization.function_count
        self._discretization, self._added_states, self.temperature = discretization, added_states, temperature
        self.eps, self.statistics = 0.0, bs.Statistics()
        group = find_space_group(system, mesh)
        self.mesh = mesh.reduce_points(group.rotations)
        self.device = choose_bloch_device(discretization.device, size)
        self._symmetry = OrbitalSymmetry(self.device, system, group)
        self._batches = split_local_kpoints(ranks, len(self.mesh.points), size)
        overlap = self.to_lattice_matrix(discretization.overlap)
        self._bases = [BlochBasis(overlap, self.mesh.points[batch], eps_overlap) for batch in self._batches]
        self.dropped_count = int(ranks.max(max((basis.dropped_count for basis in self._bases), default=0)))

    def to_lattice_matrix(self, matrix: AOMatrix) -> LatticeMatrix:
        return LatticeMatrix.from_packed(matrix.pattern, matrix.to_packed(), self.device)

    def _get_nonlocal_matrices(self, spin: int) -> list[Any]:
        """Return for each batch any part of its matrices that is not stored by lattice vector."""
        return [None] * len(self._batches)

    def _record_solution(self, spin: int, orbitals: list[DeviceArray], occupations: Floats) -> None:
        """Receive all orbitals of this rank's batches, and the occupations of all k-points."""

    def _gather_eigenvalues(self, batches: Sequence[Floats], count: float) -> Floats:
        discretization = self._discretization
        eigenvalues = np.vstack([x for local in discretization.ranks.allgather(batches) for x in local])
        if count > (basis_size := discretization.function_count - self.dropped_count):
            raise SCFError(
                f"The basis is linearly dependent: only {basis_size} functions are left for {count:g} states."
            )
        return eigenvalues

    def compute_spectrum(self, matrix: AOMatrix, spin: int, request: SolverRequest) -> Spectrum:
        with self._discretization.timings.measure_phase("density_matrix"):
            hamiltonian = self.to_lattice_matrix(matrix)
            pairs = zip(self._bases, self._get_nonlocal_matrices(spin), strict=True)
            batches = [basis.compute_eigenvalues(hamiltonian, addend) for basis, addend in pairs]
        eigenvalues = self._gather_eigenvalues(batches, request.count)
        return eigenvalues.ravel(), self.mesh.weights.repeat(eigenvalues.shape[1])

    def solve(self, matrix: AOMatrix, spin: int, request: SolverRequest) -> Solution:
        capacity, multiplicities = 2 / self._discretization.spin_count, self.mesh.multiplicities
        with self._discretization.timings.measure_phase("density_matrix"):
            hamiltonian = self.to_lattice_matrix(matrix)
            pairs = zip(self._bases, self._get_nonlocal_matrices(spin), strict=True)
            solutions = [basis.solve(hamiltonian, addend) for basis, addend in pairs]
            del hamiltonian
            eigenvalues = self._gather_eigenvalues([values for values, _ in solutions], request.count)
            if self._added_states:
                eigenvalues = eigenvalues[:, : int(np.ceil(request.count) + self._added_states)]
            filled = None
            if not self.temperature:
                filled = fill_bands(eigenvalues, multiplicities, request.count, request.min_gap)
                if not (filled or request.may_smear):
                    raise MetalError(METAL)
            temperature = self.temperature or EARLY_TEMPERATURE
            bands = filled or smear_bands(eigenvalues, multiplicities, request.count, temperature)
            self._record_solution(spin, [vectors for _, vectors in solutions], bands.values)
            occupied_count = int((bands.values > MIN_OCCUPATION).sum(axis=1).max())
            orbitals = [vectors[:, :, :occupied_count] for _, vectors in solutions]
            occupations = capacity * bands.values[:, :occupied_count]
            density, energy_weighted = self._sum_projectors(orbitals, occupations), None
            if request.with_weights:
                energies = np.where(occupations > 0, eigenvalues[:, :occupied_count], 0.0)
                energy_weighted = self._sum_projectors(orbitals, occupations * energies)
        return Solution(
            *(density, bands.mu, bands.gap, capacity * bands.entropy, energy_weighted),
            Eigenstates(eigenvalues, capacity * bands.values, None),
            is_gap_closed=not (self.temperature or filled),
        )

    def _sum_projectors(self, orbitals: list[DeviceArray], factors: Floats) -> AOMatrix:
        """Collective. Return the mean over the mesh of the orbitals' projectors times `factors`."""
        mesh, pattern = self.mesh, self._discretization.pattern
        accumulator = BlochAccumulator(pattern, self.device)
        for batch, vectors in zip(self._batches, orbitals, strict=True):
            stars = np.flatnonzero((batch[0] <= mesh.sources) & (mesh.sources <= batch[-1]))
            for members in (stars[part] for part in split_kpoints(len(stars), vectors.shape[1])):
                project = partial(self._project_members, batch, vectors, factors, members)
                kpoints, projectors = map_kpoints(self.device, vectors.shape[1], len(members), project)
                accumulator.add_matrices(kpoints, mesh.counts[members] / mesh.counts.sum(), projectors)
        return AOMatrix(pattern, accumulator.to_packed())

    def _project_members(
        self,
        batch: NDArray[np.int64],
        orbitals: DeviceArray,
        factors: Floats,
        members: NDArray[np.int64],
        part: slice,
    ) -> tuple[Floats, DeviceArray]:
        """Return the k-points and projectors of `members[part]`, from the `orbitals` at `batch`."""
        mesh = self.mesh
        sources, operations = mesh.sources[members[part]], mesh.operations[members[part]]
        kpoints, images = self._symmetry.transform_orbitals(
            mesh.points[batch], orbitals, sources - batch[0], operations
        )
        return kpoints, (images * self.device.asarray(factors[sources, None])) @ get_adjoint(images)
