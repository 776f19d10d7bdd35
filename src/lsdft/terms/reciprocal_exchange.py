"""Exact exchange at the Gamma point by FFT, whose cost does not depend on the range of the basis."""

import numpy as np

from lsdft.discretization.base import Discretization
from lsdft.discretization.bloch_exchange import (
    MIN_LARGE_ATOMS,
    SETTLED_CHANGE,
    BlochExchange,
    ExchangeChannel,
    ExchangeModel,
    OrbitalBasis,
)
from lsdft.discretization.pair_potentials import MIN_OCCUPATION, OccupiedOrbitals
from lsdft.discretization.plane_waves import Floats
from lsdft.integrals.matrix import AOMatrix
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.terms.term import Contribution, Quantity, Term

SMALL_SETTLED_CHANGE = 0.04  # a small, symmetric cell can converge in the step after such a change


class ReciprocalExchange(Term):
    """The matrix is the energy's exact derivative except between empty orbitals: see `BlochExchange`."""

    name = "exchange"
    needs = frozenset({Quantity.DENSITY_MATRIX})

    def __init__(self, discretization: Discretization, model: ExchangeModel) -> None:
        device, ranks = discretization.device, discretization.ranks
        self._exchange = BlochExchange(device, device, discretization.system, model)
        self._is_large = discretization.system.n_atoms >= MIN_LARGE_ATOMS
        settled_change = SETTLED_CHANGE if self._is_large else SMALL_SETTLED_CHANGE
        self._channels = [
            ExchangeChannel(self._exchange, ranks, np.ones(1), settled_change) for _ in range(2)
        ]

    def _factorise_density(
        self, state: ElectronicState, matrix: AOMatrix
    ) -> tuple[OccupiedOrbitals, OrbitalBasis, Floats]:
        """Collective. Return the occupied natural orbitals, all of them, and the occupations of those."""
        discretization, device = state.discretization, state.discretization.device
        vectors = discretization.orthonormal_basis.vectors.T
        duals = discretization.overlap.to_dense() @ vectors
        values, rotation = discretization.ranks.run_on_root(
            device.xp.linalg.eigh, duals.T @ matrix.to_dense() @ duals
        )
        occupations = device.to_host(values) * state.spin_count / 2
        order = np.argsort(-abs(occupations))
        rotation, kpoints = rotation[:, device.asarray(order)], np.zeros((1, 3))
        occupations = np.where(abs(occupations) > MIN_OCCUPATION, occupations, 0.0)[None, order]
        basis = OrbitalBasis(kpoints, (vectors @ rotation)[None], (duals @ rotation)[None])
        return OccupiedOrbitals(kpoints, basis.vectors, occupations), basis, occupations

    def evaluate_energy(self, state: ElectronicState) -> Contribution:
        is_loose = state.loose_screening and self._is_large
        matrices = [
            AOMatrix(
                matrix.pattern, channel.update_matrices(*self._factorise_density(state, matrix), is_loose)[0]
            )
            for channel, matrix in zip(self._channels, state.density_matrices, strict=False)
        ]
        return Contribution(sum(map(AOMatrix.dot, state.density_matrices, matrices)) / 2, matrices=matrices)

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        for matrix in state.density_matrices:
            sources, basis, occupations = self._factorise_density(state, matrix)
            self._exchange.add_derivatives(sources, basis, 2 / state.spin_count * occupations, derivatives)
