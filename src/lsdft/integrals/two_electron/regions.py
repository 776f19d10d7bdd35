"""The division of exact exchange into regions of atoms, and the transfer of the matrix blocks of each.

A region owns the shell pairs whose first atom it contains. The work for a bra region and a ket region needs
arrays of a bounded size, and a region interacts only with those to which the density matrix couples it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from blocksparse import BlockMatrix, Blocks, exclusive_scan, find_run_offsets
from blocksparse.backend import (
    LANES,
    Device,
    DeviceArray,
    HostArray,
    atomic_max,
    get_memory_limit,
    kernel,
    sqrt,
)
from blocksparse.parallel import partition_points
from lsdft.integrals.two_electron.pairs import PairClass, ShellPairs
from lsdft.integrals.two_electron.strips import RowStrips, StripArrays
from lsdft.integrals.two_electron.working_basis import add_blocks
from lsdft.system.structure import System

# For a batch's strips. Smaller batches repeat more rows, and launch more kernels.
MAX_STRIP_BYTES = {"cpu": 0.5e9, "gpu": 12e9}
MAX_LIMIT_FRACTION = 0.1  # of the memory limit
STRIP_BYTES_PER_ENTRY = 28  # P in both precisions, K, and a copy of either
MIN_REGION_ATOMS, MAX_REGION_ATOMS = 16, {"cpu": 500, "gpu": 4000}


def count_regions(device: Device, system: System, entry_count: float) -> int:
    """Return the regions per rank, for a density matrix with `entry_count` entries in the working basis."""
    rank_count, limit = system.ranks.size, MAX_LIMIT_FRACTION * (get_memory_limit() or np.inf)
    load = STRIP_BYTES_PER_ENTRY * entry_count / min(MAX_STRIP_BYTES[device.name], limit)
    # A batch has the rows of two regions.
    count = max(2 * load if load > 1 else 1, system.n_atoms / MAX_REGION_ATOMS[device.name])
    count = max(count / rank_count, min(rank_count, 2))
    return int(np.ceil(min(count, system.n_atoms / MIN_REGION_ATOMS / rank_count)))


def assign_regions(system: System, count: int) -> HostArray:
    """Return each atom's region. Rank r has the `count` regions from r times `count` on."""
    regions = system.domains * count
    for rank in range(system.ranks.size):
        atoms = np.flatnonzero(system.domains == rank)
        regions[atoms] += partition_points(system.coordinates[atoms], count, system.block_sizes[atoms])
    return regions


class _ShellArrays(NamedTuple):
    offsets: DeviceArray  # of each shell's functions
    atom_offsets: DeviceArray  # of each atom's shells


class _Incidence(NamedTuple):
    """For each shell of `atoms`, the bins in which it has a product, by descending Schwarz bound."""

    atoms: DeviceArray
    shell_origins: DeviceArray
    offsets: DeviceArray
    bins: DeviceArray
    bounds: DeviceArray
    bin_count: int


@kernel(lanes=128, grain=16)
def _compute_density_bounds(
    row: int,
    lane: int,
    row_atoms: DeviceArray,
    cutoffs: DeviceArray,
    shells: _ShellArrays,
    strips: StripArrays,
    ket: _Incidence,
    density: DeviceArray,
    output: DeviceArray,
) -> None:
    """Raise the bounds of the bins for which a block's norm times a Schwarz bound reaches `cutoffs[row]`."""
    atom = row_atoms[row]
    shell, width = row - strips.shell_origins[atom], strips.widths[atom]
    for index in range(lane, len(ket.atoms), LANES):
        ket_atom = ket.atoms[index]
        shift = int(strips.column_table[strips.indices[atom] * strips.atom_count + index])
        if shift + shells.offsets[shells.atom_offsets[ket_atom]] == 0:  # the padding block
            continue
        for ket_shell in range(shells.atom_offsets[ket_atom], shells.atom_offsets[ket_atom + 1]):
            total = 0.0
            for i in range(shells.offsets[shell], shells.offsets[shell + 1]):
                for j in range(shells.offsets[ket_shell], shells.offsets[ket_shell + 1]):
                    value = density[strips.origins[atom] + i * width + shift + j]
                    total += value * value
            norm = np.float32(sqrt(2 * total))  # a quartet's estimate has the norms of two shells
            ket_row = ket.shell_origins[index] + ket_shell
            for entry in range(ket.offsets[ket_row], ket.offsets[ket_row + 1]):
                weighted, target = norm * ket.bounds[entry], 2 * (row * ket.bin_count + ket.bins[entry])
                if weighted < cutoffs[row]:
                    break
                if weighted > output[target]:
                    atomic_max(output, target, weighted)
                if norm > output[target + 1]:
                    atomic_max(output, target + 1, norm)


class Region:
    """`first_bins` numbers the bins of all classes consecutively."""

    def __init__(self, index: int, pairs: ShellPairs) -> None:
        self.index, self.pairs, xp = index, pairs, pairs.device.xp
        *first_bins, self.bin_count = np.cumsum([0, *(len(x.spheres) for x in pairs.classes)]).tolist()
        self.first_bins = dict(zip(pairs.classes, first_bins, strict=True))
        if not pairs.classes:
            return
        shell_origins, shell_atoms = pairs.basis.number_shells(pairs.atoms)
        rows = [shell_origins[xp.searchsorted(pairs.atoms, x.atoms)] + x.shells for x in pairs.classes]
        keys = [
            y * self.bin_count + (self.first_bins[x] + x.bins)[:, None]
            for x, y in zip(pairs.classes, rows, strict=True)
        ]
        bounds = xp.concatenate([x.bounds for x in pairs.classes])
        keys, bounds = xp.concatenate(keys).ravel(), xp.column_stack([bounds, bounds]).ravel()
        order = xp.argsort(-bounds)
        order = order[xp.argsort(keys[order], kind="stable")]
        order = order[find_run_offsets(keys[order])[:-1]]
        order = order[xp.argsort(-bounds[order])]
        order = order[xp.argsort(keys[order] // self.bin_count, kind="stable")]
        keys, bounds = keys[order], bounds[order].astype(np.float32)
        offsets = xp.searchsorted(keys // self.bin_count, xp.arange(len(shell_atoms) + 1))
        bins = (keys % self.bin_count).astype(np.int32)
        self._incidence = _Incidence(pairs.atoms, shell_origins, offsets, bins, bounds, self.bin_count)

    def compute_density_bounds(
        self, strips: RowStrips, arrays: StripArrays, density: DeviceArray, cutoffs: DeviceArray
    ) -> DeviceArray:
        """Return the density's maximum by row shell and bin, with and without the ket's Schwarz bound."""
        device, basis = self.pairs.device, self.pairs.basis
        output = device.xp.zeros(2 * len(cutoffs) * self.bin_count, np.float32)
        shells = _ShellArrays(*basis.device_offsets)
        _compute_density_bounds(
            device,
            len(cutoffs),
            strips.shell_atoms,
            cutoffs,
            shells,
            arrays,
            self._incidence,
            density,
            output,
        )
        return output

    def split_into_batches(self, partner_regions: DeviceArray | None) -> Iterator["Batch"]:
        """Yield a batch for each region of the second atoms, or with None this rank's part of all pairs."""
        device, ranks, classes = self.pairs.device, self.pairs.system.ranks, self.pairs.classes
        xp = device.xp
        if partner_regions is None:
            yield Batch(self, {x: xp.arange(ranks.rank, len(x.bounds), ranks.size) for x in classes})
            return
        for partner in np.unique(device.to_host(partner_regions[self.pairs.atoms])).tolist():
            yield Batch(self, {x: xp.flatnonzero(partner_regions[x.atoms[:, 1]] == partner) for x in classes})


@dataclass(frozen=True, eq=False)
class Batch:
    """The pairs `indices` of a region's classes, which are processed as bras at one time."""

    region: Region
    indices: dict[PairClass, DeviceArray]

    @cached_property
    def atoms(self) -> DeviceArray:
        """The sorted atoms of the pairs, whose matrix rows the batch needs."""
        xp = self.region.pairs.device.xp
        mask = xp.zeros(self.region.pairs.system.n_atoms, bool)
        for pair_class, indices in self.indices.items():
            mask[pair_class.atoms[indices]] = True
        return xp.flatnonzero(mask)

    @cached_property
    def max_bounds(self) -> DeviceArray:
        """The largest Schwarz bound of each shell of `atoms`."""
        xp = self.region.pairs.device.xp
        shell_origins, shell_atoms = self.region.pairs.basis.number_shells(self.atoms)
        maxima = xp.zeros(len(shell_atoms)) + 1e-30
        for x, indices in self.indices.items():
            if len(indices):
                rows = shell_origins[xp.searchsorted(self.atoms, x.atoms[indices])] + x.shells[indices]
                xp.maximum.at(maxima, rows.ravel(), xp.column_stack([x.bounds[indices]] * 2).ravel())
        return maxima


class RowFetcher:
    """Reads block rows of a symmetric matrix, in a time that does not grow with its other rows."""

    def __init__(self, matrix: BlockMatrix) -> None:
        xp, count, (rows, cols) = matrix.device.xp, len(matrix.row_sizes), matrix.pattern.get_coordinates()
        self._matrix = matrix
        self._keys = xp.sort(xp.concatenate([rows * count + cols, (cols * count + rows)[rows != cols]]))
        self._indptr = xp.searchsorted(self._keys, xp.arange(count + 1) * count)

    def fetch_rows(self, atoms: DeviceArray) -> Blocks:
        """Collective. Return the sorted and packed block rows `atoms`."""
        matrix, device, indptr, parts = self._matrix, self._matrix.device, self._indptr, []
        xp = device.xp
        for rows in map(device.asarray, matrix.ranks.allgather(device.to_host(atoms))):
            offsets = exclusive_scan(indptr[rows + 1] - indptr[rows])
            indices = xp.arange(int(offsets[-1]))
            indices += (indptr[rows] - offsets[:-1])[xp.searchsorted(offsets, indices, "right") - 1]
            parts.append(self._keys[indices])
        (keys,) = matrix.ranks.alltoallv([xp.concatenate(parts)], [list(map(len, parts))]).wait()
        del parts, indices
        rows, cols = xp.divmod(xp.sort(keys), len(matrix.row_sizes))
        return Blocks.from_packed(*matrix.blockings, rows, cols, matrix.packed(rows, cols))


def add_symmetrised_blocks(blocks: Blocks, pattern: BlockMatrix, target: Blocks) -> None:
    """Collective. Add X + X^T, for X = `blocks`, to `target`, which has the local blocks of `pattern`."""
    symmetry = pattern.symmetry
    blocks = symmetry.to_upper_triangle(symmetry.append_transposes(blocks, blocks.rows == blocks.cols))
    for part in pattern.distribution.route_to_owners(blocks, True):
        if len(part):
            add_blocks(part, target.take(pattern.pattern.find_blocks(part.rows, part.cols)))
