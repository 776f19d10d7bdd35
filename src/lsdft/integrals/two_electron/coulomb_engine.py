"""The matrix and the gradient of the electrostatic potential of a molecule's electrons or nuclei."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist

from blocksparse.backend import Device, DeviceArray
from lsdft.integrals.matrix import AOMatrix, sum_matrices
from lsdft.integrals.pair_sample import PairSample
from lsdft.integrals.pattern import BlockPattern
from lsdft.integrals.two_electron import hermite
from lsdft.integrals.two_electron.fast_multipole import FastMultipole, get_degree_map
from lsdft.integrals.two_electron.pair_elements import PairElements
from lsdft.integrals.two_electron.pairs import (
    BOUND,
    HEADER_SIZE,
    PairClass,
    ShellPairs,
    estimate_pair_bytes,
    make_point_tiles,
)
from lsdft.integrals.two_electron.potential import (
    CHARGES,
    HermiteCharges,
    compute_matrix_blocks,
    compute_potentials,
    get_index_maps,
)
from lsdft.runtime.memory import Footprint
from lsdft.system.derivatives import Derivatives
from lsdft.system.structure import System

LEAF_EDGES = {"cpu": 3.0, "gpu": 4.0}  # bohr. The GPU's tiles are wider, so it needs fuller leaves.
MIN_MULTIPOLE_THRESHOLD = 1e-13  # replaces a lower one, such as 0
# From `benchmarks/coulomb.py`: multipoles save time in proportion to the squared number of products, and to
# the fraction of distant atom pairs beyond MIN_FAR_FRACTION. MIN_SAVINGS pays for their fixed cost.
MIN_FAR_FRACTION = 0.4
MIN_SAVINGS = {"cpu": 6e7, "gpu": 1.3e11}
FAR_TAIL = 4.0  # distances beyond FAR_TAIL sqrt(1/p + 1/q), plus a leaf's edge, count as distant
MAX_SAMPLED_ATOMS = 500
# The arrays of one build and of the forces, relative to the records of the pairs.
BUILD_MEMORY_RATIO, FORCE_MEMORY_RATIO = 4, 8
CHUNK_MEMORY_RATIO, MAX_CHUNK_BYTES = 12, 3 * 8 * hermite.CHUNK_SIZE  # for the derivative coefficients


def estimate_engine_bytes(device: Device, system: System, sample: PairSample, forces: bool) -> Footprint:
    """Return the pairs, which every rank holds, with the engine's indices, tiles and temporary arrays."""
    bra_bytes, record_bytes = (system.ranks.size * x for x in estimate_pair_bytes(device, system, sample))
    temporary = BUILD_MEMORY_RATIO * record_bytes
    if forces:
        chunk_bytes = min(CHUNK_MEMORY_RATIO * record_bytes, MAX_CHUNK_BYTES)
        temporary = FORCE_MEMORY_RATIO * record_bytes + chunk_bytes
    return Footprint(resident=bra_bytes + 2 * record_bytes) + Footprint.for_operation(0, temporary)


def estimate_far_fraction(device: Device, system: System) -> float:
    """Return the fraction of the pairs of atoms whose most diffuse products interact through multipoles."""
    atoms = np.random.default_rng(0).permutation(system.n_atoms)[:MAX_SAMPLED_ATOMS]
    widths = np.array([0.5 / kind.min_exponent for kind in system.kinds])[system.kind_of_atom[atoms]]
    cutoffs = FAR_TAIL * np.sqrt(widths[:, None] + widths) + LEAF_EDGES[device.name]
    return float((cdist(system.positions[atoms], system.positions[atoms]) > cutoffs).mean())


def is_multipole_faster(pairs: ShellPairs) -> bool:
    device, product_count = pairs.device, sum(len(x.records) for x in pairs.classes)
    savings = product_count**2 * (estimate_far_fraction(device, pairs.system) - MIN_FAR_FRACTION)
    return savings >= MIN_SAVINGS[device.name]


def _sum_charges_by_degree(pairs: PairClass) -> DeviceArray:
    """Return each record's absolute Hermite coefficients summed by degree, for the largest function pair."""
    device, layout = pairs.device, pairs.layout
    _, hermites, product_map, _ = get_index_maps(device, pairs.angular_momenta)
    sums = product_map[:, :, None] * get_degree_map(device, pairs.degree)[hermites, None]
    weights = abs(pairs.records[:, HEADER_SIZE:]) @ sums.reshape(len(layout), -1)
    return weights.reshape(len(weights), layout.product_count, -1).max(axis=1)


class CoulombEngine:
    """For matrices that are packed in `pattern`, unless `is_dense`. All methods are collective.

    `use_multipoles` chooses between the fast multipole method and the direct sum; by default, the faster.
    """

    def __init__(
        self, pairs: ShellPairs, pattern: BlockPattern, is_dense: bool, use_multipoles: bool | None = None
    ) -> None:
        self.pairs, self._pattern, self._is_dense = pairs, pattern, is_dense
        self._elements = PairElements(pairs, None if is_dense else pattern)
        use_multipoles = is_multipole_faster(pairs) if use_multipoles is None else use_multipoles
        self._multipole = FastMultipole(pairs, LEAF_EDGES[pairs.device.name]) if use_multipoles else None
        if self._multipole is not None:
            groups = [(x.records[:, : BOUND + 1], _sum_charges_by_degree(x)) for x in pairs.classes]
            self._pair_targets = self._multipole.make_targets(groups)

    def sum_densities(self, matrices: Sequence[AOMatrix]) -> AOMatrix:
        """Return the sum of the spin channels, without the blocks that have no charge."""
        if not self._is_dense:
            matrices = [AOMatrix(self._pattern, matrix.to_packed()) for matrix in matrices]
        return sum_matrices(matrices)

    def expand_density(self, density_matrix: AOMatrix) -> list[HermiteCharges]:
        xp, sources = self.pairs.device.xp, []
        for x, blocks in zip(self.pairs.classes, self._elements.gather_elements(density_matrix), strict=True):
            products, _, _, hermite_map = get_index_maps(x.device, x.angular_momenta)
            blocks *= 2
            charges = (x.records[:, HEADER_SIZE:] * blocks[:, products]) @ hermite_map
            records = xp.concatenate([x.records[:, :CHARGES], charges], axis=1)
            bounds = x.records[:, BOUND] * xp.linalg.norm(blocks, axis=1)
            sources.append(HermiteCharges(x.degree, records, bounds))
        return sources

    def compute_matrix(self, sources: Sequence[HermiteCharges], threshold: float) -> AOMatrix:
        """Return the matrix of the potential of `sources`."""
        potentials = self._compute_pair_potentials(sources, threshold, 0)
        elements = map(compute_matrix_blocks, self.pairs.classes, potentials)
        return AOMatrix(self._pattern, self._elements.reduce_elements(elements))

    def add_derivatives(
        self,
        density_matrix: AOMatrix,
        sources: Sequence[HermiteCharges],
        threshold: float,
        derivatives: Derivatives,
    ) -> None:
        """Add the gradient of the energy of `density_matrix` in the potential of fixed `sources`."""
        potentials = self._compute_pair_potentials(sources, threshold, 1)
        elements = self._elements.gather_elements(density_matrix)
        for x, blocks, potential in zip(self.pairs.classes, elements, potentials, strict=True):
            products, hermites, _, _ = get_index_maps(x.device, x.angular_momenta, True)
            weights = 2 * blocks[:, products] * potential[:, hermites]
            coefficients = x.products.compute_coefficients(x.angular_momenta, derivatives=True)
            gradients = weights[:, None] @ coefficients.reshape(len(weights), -1, 6)
            derivatives.add(x.products.atoms.ravel(), gradients.reshape(-1, 3))

    def compute_nuclear_fields(self, sources: Sequence[HermiteCharges]) -> DeviceArray:
        """Return this rank's part of the gradient of the potential of `sources` at each nucleus."""
        pairs, xp = self.pairs, self.pairs.device.xp
        zeros, ones = xp.zeros(len(pairs.positions)), xp.ones(len(pairs.positions))
        headers = xp.column_stack([pairs.positions, zeros, ones])
        if self._multipole is None:
            (fields,) = compute_potentials(pairs, [(1, make_point_tiles(headers[:, :CHARGES]))], sources, 0.0)
        else:
            targets = self._multipole.make_targets([(headers, xp.column_stack([zeros, ones]))])
            (fields,) = self._multipole.compute_potentials(targets, sources, MIN_MULTIPOLE_THRESHOLD)
        return fields[: len(headers), 1:]

    def _compute_pair_potentials(
        self, sources: Sequence[HermiteCharges], threshold: float, extra_degree: int
    ) -> list[DeviceArray]:
        """Return the potential [record, Hermite Gaussian] of each class; 0 at other ranks' records."""
        if self._multipole is not None:
            threshold = max(threshold, MIN_MULTIPOLE_THRESHOLD)
            return self._multipole.compute_potentials(self._pair_targets, sources, threshold, extra_degree)
        classes = self.pairs.classes
        targets = [(x.degree + extra_degree, x.tiles) for x in classes]
        results = compute_potentials(self.pairs, targets, sources, threshold)
        return [result[x.tile_indices] for x, result in zip(classes, results, strict=True)]
