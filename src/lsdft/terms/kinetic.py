"""The kinetic energy."""

from lsdft.integrals.matrix import AOMatrix
from lsdft.integrals.one_electron.analytic import (
    compute_potential_matrix,
    differentiate_two_center,
    make_polynomial_potential,
)
from lsdft.integrals.one_electron.expansion import PairDensityTransform
from lsdft.integrals.shell_pairs import PrimitivePairList
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.terms.term import LinearTerm

# On a solid harmonic times exp(-b r^2), -laplacian / 2 is the factor b (2l + 3) - 2 b^2 r^2.
LAPLACIAN_TERMS = (
    ([1.0], lambda b, angular_momentum: b * (2 * angular_momentum + 3)),
    ([0.0, 1.0], lambda b, angular_momentum: -2 * b * b),
)


class Kinetic(LinearTerm):
    name = "kinetic"

    def __init__(self, pair_list: PrimitivePairList) -> None:
        self._pair_list = pair_list
        self.matrix = self.compute_matrix()

    def compute_matrix(self) -> AOMatrix:
        pair_list = self._pair_list
        matrix = pair_list.pattern.zeros()
        for polynomial, factor in LAPLACIAN_TERMS:
            sources = make_polynomial_potential(pair_list, polynomial)
            compute_potential_matrix(
                pair_list, sources, PairDensityTransform(pair_list, None, factor), matrix
            )
        return AOMatrix(pair_list.pattern, matrix)

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        matrix = self._pair_list.pattern.double_off_diagonal(state.sum_density_matrices().to_packed())
        for polynomial, factor in LAPLACIAN_TERMS:
            differentiate_two_center(self._pair_list, polynomial, matrix, derivatives, factor)
