"""The kinetic and pseudopotential terms with one stored matrix, for runs that are short of memory."""

from lsdft.integrals.matrix import AOMatrix
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.terms.kinetic import Kinetic
from lsdft.terms.pseudo_local import PseudoLocal
from lsdft.terms.pseudo_nonlocal import PseudoNonlocal
from lsdft.terms.term import LinearTerm


class CoreSum(LinearTerm):
    """It takes over the matrices of its terms."""

    name = "core"

    def __init__(self, kinetic: Kinetic, local: PseudoLocal, nonlocal_part: PseudoNonlocal) -> None:
        self._recomputed_terms, self._last_term = (kinetic, local), nonlocal_part
        values = nonlocal_part.matrix.to_packed().copy()
        del nonlocal_part.matrix
        for term in self._recomputed_terms:
            values += term.matrix.to_packed()
            pattern = term.matrix.pattern
            del term.matrix
        self.matrix = AOMatrix(pattern, values)

    def split_energy(self, state: ElectronicState, energy: float) -> dict[str, float]:
        """Return the terms of `energy`, for which two of the matrices are computed again."""
        energies = {x.name: state.compute_expectation(x.compute_matrix()) for x in self._recomputed_terms}
        return energies | {self._last_term.name: energy - sum(energies.values())}

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        for term in (*self._recomputed_terms, self._last_term):
            term.add_derivatives(state, derivatives)
