"""Shell pairs, sorted by class, position and Schwarz bound, in the layouts that the kernels read."""

from functools import cached_property

import numpy as np

from blocksparse import exclusive_scan, find_run_offsets, tuning_table
from blocksparse.backend import Device, DeviceArray, HostArray, get_array_device
from lsdft.integrals.pair_sample import PairSample
from lsdft.integrals.two_electron import hermite
from lsdft.integrals.two_electron.hermite import AngularMomenta
from lsdft.integrals.two_electron.operators import tabulate_boys_function
from lsdft.integrals.two_electron.parameters import KERNEL_NAME, TwoElectronParameters, get_tuning_shape
from lsdft.integrals.two_electron.products import (
    GaussianProducts,
    compute_schwarz_bounds,
    find_products,
    tabulate_products,
)
from lsdft.integrals.two_electron.working_basis import WorkingBasis
from lsdft.system.hilbert_curve import compute_hilbert_keys
from lsdft.system.structure import System

# The fields of a record, which is one row for a product of primitives. Its Hermite coefficients follow.
# The atoms are indices into `ShellPairs.atoms`.
X, Y, Z, INVERSE_EXPONENT, BOUND, FIRST_FUNCTION, SECOND_FUNCTION, FIRST_ATOM, SECOND_ATOM, HEADER_SIZE = (
    range(10)
)
# The bounding sphere of a bin has a center, the largest inverse exponent and a radius.
BIN_RADIUS = INVERSE_EXPONENT + 1
BIN_FIELD_COUNT = BIN_RADIUS + 1

FP32_ERROR = 1e-5  # the rounding error of a float32 integral, relative to its Schwarz bound
PAIR_THRESHOLD = 1e-11
INDEX_BYTES_PER_PRODUCT = 120
GPU_TILE_WIDTH = 32
TILE_WIDTHS = {"cpu": 8, "gpu": GPU_TILE_WIDTH}


def pack_tiles(records: DeviceArray, indices: DeviceArray, tile_count: int) -> DeviceArray:
    """Return `records` at `indices` of an array [tile, field, lane]. Unused entries have zero charge."""
    device = get_array_device(records)
    rows = device.xp.zeros((tile_count * TILE_WIDTHS[device.name], records.shape[1]))
    rows[:, INVERSE_EXPONENT] = 1
    rows[:, FIRST_FUNCTION:HEADER_SIZE] = records[:1, FIRST_FUNCTION:HEADER_SIZE]  # valid matrix addresses
    rows[indices] = records
    return device.asarray(rows.reshape(tile_count, TILE_WIDTHS[device.name], -1).swapaxes(1, 2))


def make_point_tiles(headers: DeviceArray) -> DeviceArray:
    """Return the tiles of single Gaussians, from rows of center and inverse exponent, in that order."""
    device, count = get_array_device(headers), len(headers)
    records = device.xp.column_stack([headers, device.xp.ones(count)])
    return pack_tiles(records, device.xp.arange(count), -(-count // TILE_WIDTHS[device.name]))


def _compute_bounding_spheres(records: DeviceArray, bins: DeviceArray, bin_count: int) -> DeviceArray:
    xp = get_array_device(records).xp
    centers = xp.stack([xp.bincount(bins, records[:, axis]) for axis in (X, Y, Z)], axis=1)
    centers /= xp.bincount(bins)[:, None]
    distances = xp.linalg.norm(records[:, : Z + 1] - centers[bins], axis=1)
    extents = xp.zeros((bin_count, 2))
    xp.maximum.at(extents, bins, xp.stack([records[:, INVERSE_EXPONENT], distances], axis=1))
    return xp.concatenate([centers, extents], axis=1)


class PairClass:
    """All shell pairs of two angular momenta.

    The `records` of pair k start at `offsets[k]`, by descending bound. A *bin* is a range of spatially close
    pairs that starts at `bin_offsets[bin]`. `tiles` has a copy of its records from `tile_offsets[bin]` on,
    by descending bound, so that the lanes of a team get records of similar position and magnitude.
    """

    def __init__(
        self,
        angular_momenta: AngularMomenta,
        products: GaussianProducts,
        records: DeviceArray,
        atom_count: int,
        atoms_per_bin: int,
    ) -> None:
        self.device = device = get_array_device(records)
        self.angular_momenta, self.degree = angular_momenta, sum(angular_momenta)
        self.layout = hermite.get_layout(angular_momenta)
        xp, width = device.xp, TILE_WIDTHS[device.name]
        order = xp.lexsort(xp.stack([-records[:, BOUND], products.pair_keys]))
        offsets = find_run_offsets(products.pair_keys[order])
        pair = xp.searchsorted(offsets, xp.arange(len(order)), "right") - 1
        keys = compute_hilbert_keys(device, records[order[offsets[:-1]], : Z + 1].T)
        order = order[xp.argsort(keys[pair], kind="stable")]
        self.products, self.records = products[order], records[order]
        self.offsets = find_run_offsets(self.products.pair_keys)
        self.shells, self.atoms = (x[self.offsets[:-1]] for x in (self.products.shells, self.products.atoms))
        self.bounds = self.records[self.offsets[:-1], BOUND]

        # A target size slightly below a multiple of the tile width seldom overflows into another tile.
        bin_size = width * max(2, len(order) * atoms_per_bin // (atom_count * width)) - width // 4
        self.bin_offsets = find_run_offsets(self.offsets[:-1] // bin_size)
        record_offsets = self.offsets[self.bin_offsets]
        self.bins = xp.searchsorted(self.bin_offsets, xp.arange(len(self.bounds)), "right") - 1
        self.tile_offsets = exclusive_scan((xp.diff(record_offsets) + width - 1) // width)
        bins = xp.searchsorted(record_offsets, xp.arange(len(order)), "right") - 1
        self.tile_indices = xp.empty(len(order), np.int64)
        bound_order = xp.lexsort(xp.stack([-self.records[:, BOUND], bins]))
        index_in_bin = xp.arange(len(order)) - record_offsets[bins]
        self.tile_indices[bound_order] = index_in_bin + width * self.tile_offsets[bins]
        self.tiles = pack_tiles(self.records, self.tile_indices, int(self.tile_offsets[-1]))
        self.spheres = _compute_bounding_spheres(self.records, bins, len(record_offsets) - 1)
        self.max_bound = float(self.bounds.max())

    def release_bra_arrays(self) -> None:
        """Keep only what a ket of exchange needs."""
        del self.products, self.records, self.tile_indices, self.offsets, self.shells, self.atoms
        del self.bounds, self.bins

    @cached_property
    def fp32_records(self) -> DeviceArray:
        return self.records.astype(np.float32)

    @cached_property
    def fp32_tiles(self) -> DeviceArray:
        return self.tiles.astype(np.float32)

    @cached_property
    def functions(self) -> tuple[DeviceArray, DeviceArray]:
        """The matrix row and column of each function pair of each record."""
        rows, columns = np.divmod(np.arange(self.layout.product_count), 2 * self.angular_momenta[1] + 1)
        first, second = (self.records[:, k, None].astype(np.int32) for k in (FIRST_FUNCTION, SECOND_FUNCTION))
        return first + self.device.asarray(rows, np.int32), second + self.device.asarray(columns, np.int32)

    def compute_derivative_records(self) -> DeviceArray:
        coefficients = self.products.compute_coefficients(self.angular_momenta, derivatives=True)
        return self.device.xp.concatenate([self.records[:, :HEADER_SIZE], coefficients], axis=1)


def estimate_pair_bytes(device: Device, system: System, sample: PairSample) -> tuple[float, float]:
    """Return the bytes of the bra arrays and of the ket arrays, for the pairs of one rank's atoms."""
    table = tabulate_products(device, system, PAIR_THRESHOLD)
    counts = sample.count_all_images(table.cutoffs.reshape(*table.kind_cutoffs.shape, -1)).ravel() / 2
    left, right = (table.primitives.degrees[x].ravel() for x in (table.left, table.right))
    classes, indices = np.unique(
        [np.maximum(left, right), np.minimum(left, right)], axis=1, return_inverse=True
    )
    field_counts = np.array([HEADER_SIZE + len(hermite.get_layout(tuple(x))) for x in classes.T.tolist()])
    record_bytes = (12 if device.is_gpu else 8) * float(counts @ field_counts[indices.ravel()])
    return record_bytes + INDEX_BYTES_PER_PRODUCT * float(counts.sum()), record_bytes


def _select_parameters(device: Device, system: System) -> TwoElectronParameters:
    table = tuning_table.get_table(device, system.ranks)
    return table.select_parameters(KERNEL_NAME, TwoElectronParameters(), get_tuning_shape(system))


class ShellPairs:
    """The input of the Coulomb, exchange and nuclear terms of one geometry, replicated on all ranks.

    With `first_atoms`, it has only the pairs that begin on those. `atoms` are all that its pairs are on.
    """

    def __init__(
        self,
        device: Device,
        system: System,
        threshold: float = PAIR_THRESHOLD,
        first_atoms: HostArray | None = None,
        like: "ShellPairs | None" = None,
    ) -> None:
        """Collective, unless it shares the basis and the parameters of `like`."""
        self.device, self.system = device, system
        self.basis: WorkingBasis = like.basis if like else WorkingBasis(device, system)
        # The ranks divide the quartets by bins, so they must have equal parameters.
        self.parameters: TwoElectronParameters = (
            like.parameters if like else _select_parameters(device, system)
        )
        self.boys_table = device.asarray(tabulate_boys_function())
        # Positions are relative to the centroid, to minimize the rounding error in float32.
        centroid = system.positions.mean(axis=0)
        self.origin, self.positions = system.origin + centroid, device.asarray(system.positions - centroid)
        self.classes: list[PairClass] = []
        xp, function_offsets = device.xp, device.asarray(self.basis.offsets)
        atom_count, mask = (
            system.n_atoms if first_atoms is None else len(first_atoms),
            xp.zeros(system.n_atoms, bool),
        )
        classes = (
            list(find_products(device, system, self.basis, threshold, first_atoms)) if atom_count else []
        )
        for _, products in classes:
            mask[products.atoms] = True
        self.atoms = xp.flatnonzero(mask)
        while classes:
            angular_momenta, products = classes.pop(0)
            inverse_exponents = 1 / products.exponents.sum(axis=1)
            shifts = (products.exponents[:, 1] * inverse_exponents)[:, None] * products.vectors
            centers = self.positions[products.atoms[:, 0]] + shifts
            coefficients = products.compute_coefficients(angular_momenta)
            bounds = compute_schwarz_bounds(angular_momenta, coefficients, inverse_exponents)
            functions, atoms = function_offsets[products.shells], xp.searchsorted(self.atoms, products.atoms)
            columns = [centers, inverse_exponents[:, None], bounds[:, None], functions, atoms, coefficients]
            indices = xp.flatnonzero(bounds > threshold)
            if len(indices):
                records = xp.concatenate(columns, axis=1)[indices]
                bin_sizes = atom_count, self.parameters.atoms_per_bin
                self.classes.append(PairClass(angular_momenta, products[indices], records, *bin_sizes))
