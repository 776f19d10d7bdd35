"""The separable, non-local part of the pseudopotential: <basis|p> h <p|basis>."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from blocksparse import BlockMatrix, Distribution, multiply_unchecked
from blocksparse.backend import Device, DeviceArray
from lsdft.discretization.bloch_basis import choose_bloch_device, split_local_kpoints
from lsdft.integrals.bloch import BlochAccumulator, LatticeMatrix, get_adjoint
from lsdft.integrals.matrix import AOMatrix
from lsdft.integrals.one_electron.analytic import compute_overlap_matrix, differentiate_two_center
from lsdft.integrals.pair_sample import PairSample
from lsdft.integrals.pattern import BlockPattern
from lsdft.integrals.shell_pairs import PairCounts, PrimitivePairList
from lsdft.runtime.memory import Footprint
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.system.kpoints import KMesh
from lsdft.system.structure import System
from lsdft.terms.term import LinearTerm

PROJECTION_EPS_SCALE = 0.1  # h is of the order of 10


class _SparseProjections:
    """<basis|p> and <basis|p> h at the Gamma point, as block-sparse matrices."""

    def __init__(self, projections: PrimitivePairList, pair_list: PrimitivePairList) -> None:
        device, system = pair_list.device, pair_list.system
        self._pattern, self._projection_pattern, self._eps = (
            pair_list.pattern,
            projections.pattern,
            pair_list.eps,
        )
        self._overlaps = overlaps = projections.pattern.to_matrix(compute_overlap_matrix(projections))
        distribution = Distribution(system.ranks, overlaps.distribution.col_domains)
        couplings, sizes = _list_couplings(system), projections.pattern.col_sizes
        ions = np.flatnonzero(distribution.row_domains == system.ranks.rank)
        blocks = np.concatenate([np.empty(0), *(couplings[ion].ravel() for ion in ions)])
        coupling = BlockMatrix.from_packed(ions, ions, blocks, sizes, device=device, comm=distribution)
        self._scaled_overlaps = overlaps @ coupling

    def compute_matrix(self) -> DeviceArray:
        product = multiply_unchecked(self._scaled_overlaps, self._overlaps.T, eps=self._eps, symmetric=True)
        return self._pattern.from_matrix(product)

    def compute_weights(self, density_matrix: DeviceArray) -> DeviceArray:
        """Return the derivative of the energy with respect to <basis|p>."""
        matrix = self._pattern.to_matrix(density_matrix)
        weights = multiply_unchecked(
            matrix, self._scaled_overlaps, self._eps, alpha=2.0, beta=0.0, c=self._overlaps, keep_pattern=True
        )
        return self._projection_pattern.from_matrix(weights)


class _BlochProjections:
    """The same by lattice vector. A product is a convolution, so it is taken on a mesh of k-points."""

    def __init__(self, projections: PrimitivePairList, pair_list: PrimitivePairList) -> None:
        from scipy.linalg import block_diag

        system, self._pattern, self._projection_pattern = (
            pair_list.system,
            pair_list.pattern,
            projections.pattern,
        )
        assert system.kmesh
        lattice, size = system.kmesh.lattice, int(system.block_sizes.sum())
        extents = abs(self._pattern.translations).max(axis=0)
        mesh = KMesh(
            lattice, tuple(np.minimum(system.kmesh.period, 2 * extents + 1).tolist())
        ).reduce_points()
        batches, weights = split_local_kpoints(system.ranks, len(mesh.points), size), mesh.weights
        self._batches = [(mesh.points[batch], weights[batch]) for batch in batches]
        self._device = choose_bloch_device(pair_list.device, size)
        self._overlaps = AOMatrix(projections.pattern, compute_overlap_matrix(projections))
        self._coupling = block_diag(*_list_couplings(system))

    def compute_matrix(self) -> DeviceArray:
        return self._sum_products(
            self._pattern, lambda kpoints, overlaps, scaled: scaled @ get_adjoint(overlaps)
        )

    def compute_weights(self, density_matrix: DeviceArray) -> DeviceArray:
        """Return the derivative of the energy with respect to <basis|p>."""
        matrix = LatticeMatrix.from_packed(self._pattern, 2 * density_matrix, self._device)
        return self._sum_products(
            self._projection_pattern,
            lambda kpoints, overlaps, scaled: matrix.compute_bloch_sums(kpoints) @ scaled,
        )

    def _sum_products(self, pattern: BlockPattern, multiply: Callable[..., DeviceArray]) -> DeviceArray:
        """`multiply` takes k-points, and <basis|p> and <basis|p> h at those."""
        matrix = LatticeMatrix.from_packed(self._projection_pattern, self._overlaps.to_packed(), self._device)
        accumulator, coupling = BlochAccumulator(pattern, self._device), self._device.asarray(self._coupling)
        for kpoints, weights in self._batches:
            overlaps = matrix.compute_bloch_sums(kpoints)
            accumulator.add_matrices(kpoints, weights, multiply(kpoints, overlaps, overlaps @ coupling))
        return accumulator.to_packed()


def _list_couplings(system: System) -> list[NDArray[np.float64]]:
    """Return h of each atom that has projectors."""
    couplings = [kind.pseudopotential.coupling for kind in system.kinds]
    return [couplings[kind] for kind in system.kind_of_atom if couplings[kind].size]


def estimate_nonlocal_bytes(
    device: Device, system: System, sample: PairSample, counts: PairCounts, eps: float
) -> Footprint:
    matrix = Footprint(spillable=counts.packed_bytes)
    projectors = [kind.pseudopotential.projectors for kind in system.kinds]
    if not any(projectors):
        return matrix
    projections = PairCounts.from_sample(device, system, sample, PROJECTION_EPS_SCALE * eps, projectors)
    factors = 2 * projections.packed_bytes
    # The transposed factor and the product, which can spill, until the product is packed.
    product = Footprint(temporary=projections.packed_bytes + counts.packed_bytes, working=counts.packed_bytes)
    return matrix + projections.footprint + Footprint(spillable=factors) + product


class PseudoNonlocal(LinearTerm):
    name = "pseudo_nonlocal"

    def __init__(self, pair_list: PrimitivePairList) -> None:
        device, system, pattern = pair_list.device, pair_list.system, pair_list.pattern
        projectors = [kind.pseudopotential.projectors for kind in system.kinds]
        self._projections: _SparseProjections | _BlochProjections | None = None
        if any(projectors):
            self._pair_list = PrimitivePairList(
                device, system, PROJECTION_EPS_SCALE * pair_list.eps, projectors
            )
            self._projections = (_BlochProjections if system.kmesh else _SparseProjections)(
                self._pair_list, pair_list
            )
        self.matrix = AOMatrix(
            pattern, self._projections.compute_matrix() if self._projections else pattern.zeros()
        )

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        if self._projections:
            weights = self._projections.compute_weights(state.sum_density_matrices().to_packed())
            differentiate_two_center(self._pair_list, [1.0], weights, derivatives)
