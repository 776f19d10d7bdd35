"""The density matrix and the spin density matrix of a neutral, spherical atom in its basis set."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lsdft.system.core_potential import evaluate_channel
from lsdft.system.kinds import Kind
from lsdft.system.pseudopotential import Pseudopotential
from lsdft.xc.functionals import get_functional

Floats = NDArray[np.float64]

LOG_STEP = 0.02
PSEUDOPOTENTIAL_RADII = np.exp(np.arange(-7.0, 3.6, LOG_STEP))
ALL_ELECTRON_RADII = np.exp(np.arange(-12.0, 3.6, LOG_STEP))
ITERATION_COUNT = 40
MIXING_FRACTION = 0.25


def _compute_hartree_potential(radii: Floats, density: Floats) -> Floats:
    charges = 4 * np.pi * LOG_STEP * radii**3 * density
    inner_potential = np.cumsum(charges) / radii
    outer_potential = np.cumsum((charges / radii)[::-1])[::-1]
    return inner_potential + outer_potential - charges / radii


def _compute_local_potential(pseudopotential: Pseudopotential, radii: Floats) -> Floats:
    if pseudopotential.is_all_electron:
        return -pseudopotential.valence / radii
    gaussian = np.exp(-pseudopotential.core_exponent * radii**2)
    ion_density = pseudopotential.valence * (pseudopotential.core_exponent / np.pi) ** 1.5 * gaussian
    short_range = gaussian * np.polyval(pseudopotential.local_polynomial[::-1], radii**2)
    return short_range - _compute_hartree_potential(radii, ion_density)


class _RadialChannel:
    """The radial problem of one angular momentum."""

    def __init__(self, kind: Kind, radii: Floats, angular_momentum: int, electron_count: int) -> None:
        self.weights = LOG_STEP * radii**3  # quadrature weights for r^2 dr
        shells = [shell for shell in kind.shells if shell.angular_momentum == angular_momentum]
        self.degeneracy = 2 * angular_momentum + 1
        capacity = 2 * self.degeneracy
        self.occupations = np.clip(electron_count - capacity * np.arange(len(shells)), 0, capacity)
        self.functions = np.array([shell.evaluate_radial_part(radii) for shell in shells])
        derivatives = np.gradient(self.functions, radii, axis=1)
        centrifugal = angular_momentum * (angular_momentum + 1) / (2 * radii**2)
        kinetic = 0.5 * (derivatives * self.weights) @ derivatives.T
        self.core_hamiltonian = kinetic + self._integrate_potential(centrifugal)
        if core_potential := kind.core_potential:
            terms = core_potential.local + core_potential.get_channel(angular_momentum)
            self.core_hamiltonian += self._integrate_potential(evaluate_channel(terms, radii))
        pseudopotential = kind.pseudopotential
        couplings = pseudopotential.channel_couplings
        if angular_momentum < len(couplings) and couplings[angular_momentum]:
            projectors = pseudopotential.build_projectors(angular_momentum)
            overlaps = (self.functions * self.weights) @ np.array(
                [p.evaluate_radial_part(radii) for p in projectors]
            ).T
            self.core_hamiltonian += overlaps @ np.array(couplings[angular_momentum]) @ overlaps.T
        eigenvalues, eigenvectors = np.linalg.eigh(self._integrate_potential(np.ones_like(radii)))
        mask = eigenvalues > 1e-10
        self.orthonormal = eigenvectors[:, mask] / np.sqrt(eigenvalues[mask])

    def _integrate_potential(self, potential: Floats) -> Floats:
        return (self.functions * self.weights * potential) @ self.functions.T

    def compute_orbitals(self, potential: Floats) -> Floats:
        hamiltonian = self.core_hamiltonian + self._integrate_potential(potential)
        hamiltonian = self.orthonormal.T @ hamiltonian @ self.orthonormal
        return np.asarray(self.orthonormal @ np.linalg.eigh(hamiltonian)[1])

    def compute_density_matrix(self, potential: Floats) -> Floats:
        orbitals = self.compute_orbitals(potential)
        return np.asarray((orbitals * self.occupations[: orbitals.shape[1]]) @ orbitals.T)

    def compute_density(self, potential: Floats) -> Floats:
        product = self.compute_density_matrix(potential) @ self.functions
        return np.asarray((product * self.functions).sum(axis=0) / (4 * np.pi))


@dataclass(frozen=True)
class AtomicShell:
    """The highest occupied shell of one angular momentum. `matrix` is the density matrix of one electron."""

    angular_momentum: int
    electron_count: float
    matrix: Floats

    @property
    def unpaired_count(self) -> float:
        """The number of unpaired electrons, by Hund's rule."""
        return min(self.electron_count, 4 * self.angular_momentum + 2 - self.electron_count)


@dataclass(frozen=True)
class FreeAtom:
    """`shells` are in descending order of angular momentum."""

    density_matrix: Floats
    shells: tuple[AtomicShell, ...]

    def compute_spin_matrix(self, moment: float) -> Floats:
        """Return up minus down. The moment fills the open shells, then the most diffuse closed ones."""
        matrix, remainder = np.zeros_like(self.density_matrix), abs(moment)
        capacities = [(shell, shell.unpaired_count) for shell in self.shells]
        capacities += [(shell, shell.electron_count - shell.unpaired_count) for shell in self.shells[::-1]]
        for shell, capacity in capacities:
            matrix += min(remainder, capacity) * shell.matrix
            remainder -= min(remainder, capacity)
        return matrix if moment > 0 else -matrix


def compute_atomic_density_matrix(kind: Kind) -> Floats:
    return solve_free_atom(kind).density_matrix


def _converge_potential(kind: Kind) -> tuple[Floats, Floats, dict[int, _RadialChannel]]:
    """Return the radii, the self-consistent LDA potential, and the occupied channels by angular momentum."""
    pseudopotential = kind.pseudopotential
    radii = ALL_ELECTRON_RADII if pseudopotential.is_all_electron else PSEUDOPOTENTIAL_RADII
    channels = {
        angular_momentum: _RadialChannel(kind, radii, angular_momentum, electron_count)
        for angular_momentum, electron_count in enumerate(pseudopotential.electrons)
        if any(shell.angular_momentum == angular_momentum for shell in kind.shells)
    }
    potential = core_potential = _compute_local_potential(pseudopotential, radii)
    density = np.zeros_like(radii)
    for _ in range(ITERATION_COUNT):
        density_out = sum(channel.compute_density(potential) for channel in channels.values())
        density += MIXING_FRACTION * (density_out - density)
        xc_potential = get_functional("lda").evaluate_xc(np, [np.maximum(density, 1e-20)], [], [])[1][0]
        potential = core_potential + _compute_hartree_potential(radii, density) + xc_potential
    return radii, potential, channels


def compute_radial_density(kind: Kind) -> tuple[Floats, Floats]:
    """Return logarithmically spaced radii, and the free atom's density at them."""
    radii, potential, channels = _converge_potential(kind)
    return radii, np.sum([channel.compute_density(potential) for channel in channels.values()], axis=0)


@lru_cache
def solve_free_atom(kind: Kind) -> FreeAtom:
    """Return the LDA ground state, spherically averaged over partly occupied shells."""
    _, potential, channels = _converge_potential(kind)
    shell_angular_momenta = np.array([shell.angular_momentum for shell in kind.shells])
    function_angular_momenta = np.repeat(shell_angular_momenta, 2 * shell_angular_momenta + 1)

    def expand_radial_matrix(angular_momentum: int, radial_matrix: Floats) -> Floats:
        matrix, degeneracy = np.zeros((kind.n_functions,) * 2), 2 * angular_momentum + 1
        indices = np.flatnonzero(function_angular_momenta == angular_momentum)
        matrix[np.ix_(indices, indices)] = np.kron(radial_matrix, np.eye(degeneracy) / degeneracy)
        return matrix

    density_matrix, shells = np.zeros((kind.n_functions,) * 2), []
    for angular_momentum, channel in reversed(channels.items()):
        density_matrix += expand_radial_matrix(angular_momentum, channel.compute_density_matrix(potential))
        orbitals = channel.compute_orbitals(potential)
        for index in np.flatnonzero(channel.occupations[: orbitals.shape[1]])[-1:]:
            matrix = expand_radial_matrix(angular_momentum, np.outer(orbitals[:, index], orbitals[:, index]))
            shells.append(AtomicShell(angular_momentum, float(channel.occupations[index]), matrix))
    return FreeAtom(density_matrix, tuple(shells))
