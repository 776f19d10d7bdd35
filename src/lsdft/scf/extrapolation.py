"""The initial density at a new geometry, extrapolated from those of earlier geometries.

What is extrapolated is the deformation: the density minus that of free atoms, which move with the nuclei.
A meta-GGA's kinetic-energy density is treated likewise, as further channels.
With Fock mixing, it is the density matrix minus that of the free atoms.
"""

from dataclasses import dataclass, replace
from math import comb

import numpy as np
from ase import Atoms
from numpy.typing import NDArray

from blocksparse.backend import AnyArray, DeviceArray
from lsdft.discretization.base import stack_spins
from lsdft.grids.uniform.fft import Grid
from lsdft.integrals.matrix import SparseChannels
from lsdft.runtime.spillable import spillable
from lsdft.scf.guess import superpose_atoms
from lsdft.scf.loop import Deformation, DeformationSpace
from lsdft.scf.orbital_update import OrbitalGuess
from lsdft.state import ElectronicState

DEPTH = 8
FITTED_DEPTH = 3
SECOND_ORDER_DEPTH = 6
MAX_FOURTH_ORDER_EPS_SCF = 1e-8  # those weights amplify the SCF's residual error six times more
REGULARISATION = 1e-3  # of a fit, relative to the new step; it keeps the weights small
MAX_DISPLACEMENT = 0.5  # Angstrom; beyond it, an atom's earlier deformation no longer applies
MAX_STRAIN = 0.1


def subtract_free_atoms(state: ElectronicState) -> Deformation:
    """Return the state's deformation, with a leading axis over the spins and, on a grid, those of tau."""
    discretization = state.discretization
    if discretization.is_long_ranged:
        changes = [
            a - b for a, b in zip(state.density_matrices, superpose_atoms(discretization), strict=True)
        ]
        if discretization.is_dense:
            return stack_spins([change.to_dense() for change in changes])
        return SparseChannels([change.to_block_matrix() for change in changes])
    fields = ElectronicState(discretization, superpose_atoms(discretization)).join_fields(state.has_tau)
    return discretization.device.xp.subtract(state.join_fields(state.has_tau), fields, out=fields)


@dataclass(frozen=True)
class ReciprocalDensity:
    """A rank's Fourier coefficients for each spin channel, with their frequencies, for use on any grid."""

    values: AnyArray
    frequencies: tuple[NDArray[np.int64], ...]

    def to_grid(self, grid: Grid) -> DeviceArray:
        device, values = grid.device, grid.device.asarray(self.values)
        if all(map(np.array_equal, self.frequencies, grid.frequencies)):
            return values.astype(complex)
        axes = zip(self.frequencies, grid.frequencies, strict=True)
        _, *indices = zip(*(np.intersect1d(*axis, return_indices=True) for axis in axes), strict=True)
        coefficients = device.xp.zeros((len(values), *grid.reciprocal_shape), complex)
        source, target = (tuple(map(device.asarray, np.ix_(*side))) for side in indices)
        for channel, source_channel in zip(coefficients, values, strict=True):
            channel[target] = source_channel[source]
        return coefficients


@spillable("deformation")
@dataclass(frozen=True)
class _Geometry:
    positions: NDArray[np.float64]
    deformation: Deformation  # in single precision
    frequencies: tuple[NDArray[np.int64], ...]  # of the Fourier coefficients
    orbitals: OrbitalGuess | None

    def to_space(self, space: DeformationSpace) -> Deformation:
        if isinstance(space, Grid):
            return ReciprocalDensity(self.deformation, self.frequencies).to_grid(space)
        return self.deformation.astype(np.float64)


class DeformationHistory:
    """The deformations of the last geometries of one system, newest first."""

    def __init__(self) -> None:
        self._geometries: list[_Geometry] = []
        self._cell = np.zeros((3, 3))

    def add_geometry(
        self,
        atoms: Atoms,
        space: DeformationSpace,
        deformation: Deformation,
        orbitals: OrbitalGuess | None = None,
    ) -> None:
        history = [
            replace(g, orbitals=g.orbitals and g.orbitals.drop_preconditioners())
            for g in self._select_valid_geometries(atoms)
            if not np.array_equal(g.positions, atoms.positions)
        ]
        dtype, frequencies = (
            (np.complex64, space.frequencies) if isinstance(space, Grid) else (np.float32, ())
        )
        geometry = _Geometry(atoms.positions.copy(), deformation.astype(dtype), frequencies, orbitals)
        depth = DEPTH if _is_moving(atoms) else FITTED_DEPTH
        self._geometries = [geometry, *history][:depth]
        self._cell = atoms.cell.array.copy()

    def predict_deformation(
        self, atoms: Atoms, space: DeformationSpace, eps_scf: float
    ) -> Deformation | None:
        geometries = self._select_valid_geometries(atoms)
        if len({type(g.deformation) for g in geometries}) > 1:  # free memory has changed the solver
            geometries = geometries[:1]
        if not geometries:
            return None
        first, *others = _compute_weights(atoms, geometries, eps_scf)
        prediction = geometries[0].to_space(space)
        prediction *= first
        for weight, geometry in zip(others, geometries[1:], strict=False):
            term = geometry.to_space(space)
            term *= weight
            prediction += term
            del term
        return prediction

    def predict_orbitals(self, atoms: Atoms, eps_scf: float) -> OrbitalGuess | None:
        geometries = self._select_valid_geometries(atoms)
        if not (geometries and (newest := geometries[0].orbitals)):
            return None
        terms = {}
        for spin, channel in newest.channels.items():
            history = (g.orbitals and g.orbitals.channels.get(spin) for g in geometries)
            matrices = [x.coefficients for x in history if x and x.gauge is channel.gauge]
            weights = _compute_weights(atoms, geometries[: len(matrices)], eps_scf)
            terms[spin] = list(zip(weights, matrices, strict=False))
        return replace(newest, terms=terms)

    def is_unrelated(self, atoms: Atoms) -> bool:
        """Return whether there are earlier geometries, and `atoms` is too far from them for a prediction."""
        return bool(self._geometries) and not self._select_valid_geometries(atoms)

    def _select_valid_geometries(self, atoms: Atoms) -> list[_Geometry]:
        cell_change = abs(atoms.cell.array - self._cell).max()
        if not self._geometries or cell_change > MAX_STRAIN * abs(self._cell).max():
            return []
        step = np.linalg.norm(_compute_displacements(atoms, self._geometries[0].positions), axis=1)
        # One fast atom among many does not invalidate the deformation of the others.
        return self._geometries if np.mean(step > MAX_DISPLACEMENT) < 0.25 else []


def _compute_weights(atoms: Atoms, geometries: list[_Geometry], eps_scf: float) -> list[float]:
    if eps_scf > MAX_FOURTH_ORDER_EPS_SCF:
        geometries = geometries[:SECOND_ORDER_DEPTH]
    steps = np.array([_compute_displacements(atoms, g.positions).ravel() for g in geometries])
    return compute_extrapolation_weights(steps, _is_moving(atoms)).tolist()


def _is_moving(atoms: Atoms) -> bool:
    return bool(atoms.get_momenta().any())


def _compute_displacements(atoms: Atoms, positions: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the minimum-image vectors from `atoms` to the earlier `positions`."""
    offsets, cell = positions - atoms.positions, atoms.cell.complete().array
    return offsets - (np.round(offsets @ np.linalg.inv(cell)) * atoms.pbc) @ cell


def compute_reversible_weights(count: int) -> NDArray[np.float64]:
    """Return the predictor of J. Kolafa, J. Comput. Chem. 25, 335 (2004), for equal steps, newest first.

    Its error is even in time, to the order 2 count - 2, so that an SCF that stops early causes no drift.
    """
    terms = [(-1) ** (j + 1) * j * comb(2 * count, count - j) for j in range(1, count + 1)]
    return np.array(terms) / comb(2 * count - 2, count - 1)


def compute_fourth_order_weights(count: int) -> NDArray[np.float64]:
    """Return the combination of two reversible predictors in which their errors of second order cancel."""
    high, low = compute_reversible_weights(count), np.append(compute_reversible_weights(count - 1), 0.0)
    squares = np.arange(1, count + 1) ** 2
    return high - (high @ squares) / ((high - low) @ squares) * (high - low)


def compute_extrapolation_weights(steps: NDArray[np.float64], is_moving: bool) -> NDArray[np.float64]:
    """Return weights with sum 1. The rows of `steps` are displacements to the newest geometries.

    Off a smooth trajectory they are fitted to the positions: D. Alfe, Comput. Phys. Commun. 118, 31 (1999).
    """
    if is_moving and len(steps) > 1:
        candidates = [compute_reversible_weights(min(len(steps), SECOND_ORDER_DEPTH))]
        candidates += [compute_fourth_order_weights(len(steps))] * (len(steps) > SECOND_ORDER_DEPTH)
        # A stochastic thermostat can make the trajectory too noisy for the higher order.
        errors = [np.linalg.norm(weights @ steps[: len(weights)]) for weights in candidates]
        if min(errors) < 0.5 * np.linalg.norm(np.diff(steps, axis=0), axis=1).max():
            return candidates[np.argmin(errors)]
    changes, length = steps[1:FITTED_DEPTH] - steps[0], steps[0] @ steps[0]
    if not (length and len(changes)):
        return np.ones(1)
    # The density is not linear in the positions, so the penalty grows with the distance of a geometry.
    penalties = REGULARISATION * (length + (changes**2).sum(axis=1))
    fit_weights = np.linalg.solve(changes @ changes.T + np.diag(penalties), -changes @ steps[0])
    return np.array([1 - fit_weights.sum(), *fit_weights])
