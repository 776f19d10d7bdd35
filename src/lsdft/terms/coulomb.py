"""The electrons' classical repulsion, from analytic integrals, for molecules."""

from lsdft.integrals.two_electron.coulomb_engine import CoulombEngine
from lsdft.integrals.two_electron.incremental import IncrementalBuilder
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.terms.term import Contribution, Quantity, Term

THRESHOLD = 3e-13
LOOSE_THRESHOLD = 1e-9
FORCE_THRESHOLD = 1e-11


class Coulomb(Term):
    name = "coulomb"
    needs = frozenset({Quantity.DENSITY_MATRIX})

    def __init__(self, engine: CoulombEngine) -> None:
        self._engine = engine
        self._builder = IncrementalBuilder(
            lambda change, threshold: engine.compute_matrix(engine.expand_density(change), threshold)
        )

    def evaluate_energy(self, state: ElectronicState) -> Contribution:
        threshold = LOOSE_THRESHOLD if state.loose_screening else THRESHOLD
        matrix, energy = self._builder(self._engine.sum_densities(state.density_matrices), threshold)
        return Contribution(energy, matrices=[matrix] * state.spin_count)

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        engine = self._engine
        total = engine.sum_densities(state.density_matrices)
        engine.add_derivatives(total, engine.expand_density(total), FORCE_THRESHOLD, derivatives)
