"""The attraction of the electrons by the point nuclei of a molecule."""

from lsdft.integrals.two_electron.coulomb_engine import CoulombEngine
from lsdft.integrals.two_electron.potential import HermiteCharges
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.terms.term import LinearTerm


class NuclearAttraction(LinearTerm):
    name = "attraction"

    def __init__(self, engine: CoulombEngine) -> None:
        pairs = engine.pairs
        xp, charges = pairs.device.xp, pairs.device.asarray(pairs.system.valences)
        records = xp.column_stack([pairs.positions, 0 * charges, -charges])
        self._engine, self._nuclei = engine, HermiteCharges(0, records, xp.ones_like(charges))
        self.matrix = engine.compute_matrix([self._nuclei], 0.0)

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        engine = self._engine
        total = engine.sum_densities(state.density_matrices)
        engine.add_derivatives(total, [self._nuclei], 0.0, derivatives)
        fields = engine.compute_nuclear_fields(engine.expand_density(total))
        derivatives.add_per_atom(self._nuclei.records[:, -1:] * fields)
