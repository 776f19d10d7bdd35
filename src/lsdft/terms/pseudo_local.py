"""The short-range part of the local pseudopotential. The long-range part is in the Hartree term."""

import numpy as np
from numpy.typing import NDArray

from lsdft.integrals.matrix import AOMatrix
from lsdft.integrals.one_electron.analytic import (
    GaussianPotential,
    PotentialMoments,
    compute_potential_matrix,
)
from lsdft.integrals.one_electron.derivatives import PairDensityGradient
from lsdft.integrals.one_electron.expansion import PairDensityTransform
from lsdft.integrals.pair_sample import PairSample
from lsdft.integrals.shell_pairs import PairCounts, PrimitivePairList
from lsdft.runtime.memory import Footprint
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.system.neighbor_list import BYTES_PER_NEIGHBOUR, Neighbours, find_neighbours
from lsdft.system.structure import System
from lsdft.terms.term import LinearTerm


def _get_ion_radii(system: System, eps: float) -> NDArray[np.float64]:
    """For each pair of kinds, the distance up to which an ion overlaps an atom's most diffuse function."""
    min_exponents = np.array([kind.min_exponent for kind in system.kinds])
    exponents = np.array([kind.pseudopotential.core_exponent for kind in system.kinds])
    return np.sqrt(-np.log(eps / 10) * np.add.outer(1 / min_exponents, 1 / exponents))


def _make_sources(pair_list: PrimitivePairList, ions: Neighbours) -> GaussianPotential:
    system, first = pair_list.system, pair_list.first
    potentials = [kind.pseudopotential for kind in system.kinds]
    return GaussianPotential(
        start_offsets=ions.offsets[first],
        stop_offsets=ions.offsets[1:][first],
        vectors=ions.vectors,
        kinds=pair_list.device.asarray(system.kind_of_atom)[ions.second],
        exponents=[potential.core_exponent for potential in potentials],
        polynomials=[potential.local_polynomial for potential in potentials],
    )


def estimate_local_bytes(system: System, sample: PairSample, counts: PairCounts, eps: float) -> Footprint:
    ion_count = float(sample.count_all_images(_get_ion_radii(system, eps)).sum())
    stored_bytes = counts.packed_bytes + BYTES_PER_NEIGHBOUR * ion_count
    sources = 2 * 8 * counts.pairs + 8 * ion_count
    operation = Footprint.for_operation(stored_bytes, sources + counts.expansion_bytes)
    return Footprint(spillable=stored_bytes) + operation


class PseudoLocal(LinearTerm):
    name = "pseudo_local"

    def __init__(self, pair_list: PrimitivePairList) -> None:
        self._pair_list, system = pair_list, pair_list.system
        self._ions = find_neighbours(pair_list.device, system, _get_ion_radii(system, pair_list.eps))
        self.matrix = self.compute_matrix()

    def compute_matrix(self) -> AOMatrix:
        pair_list = self._pair_list
        packed = compute_potential_matrix(
            pair_list, _make_sources(pair_list, self._ions), PairDensityTransform(pair_list)
        )
        return AOMatrix(pair_list.pattern, packed)

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        pair_list, ions = self._pair_list, self._ions
        matrix = pair_list.pattern.double_off_diagonal(state.sum_density_matrices().to_packed())
        eps = min(10 * pair_list.eps, derivatives.tail_charge)
        moments = PotentialMoments(pair_list, _make_sources(pair_list, ions), with_gradient=True)
        gradients = PairDensityGradient(pair_list)
        for batch in pair_list.batches:
            indices, polynomials, radii = gradients.screen_products(
                batch, pair_list.get_bounds(batch).exponent, matrix, eps
            )
            if len(indices):
                batch = batch.select_products(indices)
                gradients.add_batch(batch, matrix, moments(batch, batch.degree + 1, radii, polynomials))
        derivatives.add_pairs(
            pair_list.first, pair_list.second, pair_list.vectors, gradients.get_gradients()[1]
        )
        derivatives.add_pairs(ions.first, ions.second, ions.vectors, moments.source_gradients)
