"""Linear-time neighbour lists, with periodic images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksparse import exclusive_scan, is_in_checkerboard
from blocksparse.backend import LANES, Device, DeviceArray, device_function, floor, kernel
from lsdft.runtime.spillable import spillable
from lsdft.system.structure import System

MIN_BIN_WIDTH = 4.0  # bohr
BINS_PER_CUTOFF = 3
BYTES_PER_NEIGHBOUR = 4 + 4 + 3 * 8

_is_in_triangle = device_function(is_in_checkerboard)


@spillable("first", "second", "vectors")
@dataclass(frozen=True)
class Neighbours:
    """Pair k joins atom `first[k]` to the image of atom `second[k]` that is `vectors[k]` away.

    The pairs of atom i are `offsets[i]:offsets[i + 1]`. Each atom is paired with itself too.
    """

    first: DeviceArray
    second: DeviceArray
    vectors: DeviceArray
    offsets: DeviceArray


class _BinArrays(NamedTuple):
    counts: DeviceArray
    span: DeviceArray
    of_atom: DeviceArray
    offsets: DeviceArray
    atoms: DeviceArray


class _PairArrays(NamedTuple):
    cursors: DeviceArray  # for each atom and column of bins
    first: DeviceArray
    second: DeviceArray
    vectors: DeviceArray


@kernel(lanes=32, grain=32)
def _scan_bins(
    team: int,
    lane: int,
    cell: DeviceArray,
    positions: DeviceArray,
    kinds: DeviceArray,
    cutoff_radii: DeviceArray,
    atoms: DeviceArray,
    triangular: bool,
    bins: _BinArrays,
    pairs: _PairArrays,
) -> None:
    """Add the neighbour counts to `pairs.ends`, and store the neighbours unless `pairs.first` is empty."""
    y_count = 2 * bins.span[1] + 1
    column_count = (2 * bins.span[0] + 1) * y_count
    i = atoms[team]
    for column in range(lane, column_count, LANES):
        a = bins.of_atom[i, 0] - bins.span[0] + column // y_count
        b = bins.of_atom[i, 1] - bins.span[1] + column % y_count
        u, v = floor((a + 0.5) / bins.counts[0]), floor((b + 0.5) / bins.counts[1])
        row = (a - u * bins.counts[0]) * bins.counts[1] + b - v * bins.counts[1]
        end = pairs.cursors[i * column_count + column]
        for c in range(bins.of_atom[i, 2] - bins.span[2], bins.of_atom[i, 2] + bins.span[2] + 1):
            w = floor((c + 0.5) / bins.counts[2])
            bin_index = row * bins.counts[2] + c - w * bins.counts[2]
            shift_x = u * cell[0, 0] + v * cell[1, 0] + w * cell[2, 0] - positions[i, 0]
            shift_y = u * cell[0, 1] + v * cell[1, 1] + w * cell[2, 1] - positions[i, 1]
            shift_z = u * cell[0, 2] + v * cell[1, 2] + w * cell[2, 2] - positions[i, 2]
            for slot in range(bins.offsets[bin_index], bins.offsets[bin_index + 1]):
                j = bins.atoms[slot]
                if triangular and not _is_in_triangle(i, j):
                    continue
                x, y, z = positions[j, 0] + shift_x, positions[j, 1] + shift_y, positions[j, 2] + shift_z
                radius = cutoff_radii[kinds[i], kinds[j]]
                if x * x + y * y + z * z < radius * radius:
                    if len(pairs.first) > 0:
                        pairs.first[end] = i
                        pairs.second[end] = j
                        pairs.vectors[end, 0] = x
                        pairs.vectors[end, 1] = y
                        pairs.vectors[end, 2] = z
                    end += 1
        pairs.cursors[i * column_count + column] = end


def find_neighbours(
    device: Device,
    system: System,
    cutoff_radii: NDArray[np.float64],
    triangular: bool = False,
    first_atoms: NDArray[np.int64] | None = None,
) -> Neighbours:
    """Return the pairs closer than `cutoff_radii[kind, kind]` whose first atom is local to this rank.

    With `triangular`, only one of (i, j) and (j, i) is listed, as in a symmetric matrix.
    `first_atoms` replaces the local atoms.
    """
    return next(iterate_neighbours(device, system, cutoff_radii, math.inf, triangular, first_atoms))[1]


def iterate_neighbours(
    device: Device,
    system: System,
    cutoff_radii: NDArray[np.float64],
    max_pair_count: float,
    triangular: bool = False,
    first_atoms: NDArray[np.int64] | None = None,
) -> Iterator[tuple[int, Neighbours]]:
    """Yield the pairs of `find_neighbours` for consecutive ranges of first atoms, with each range's start.

    A batch's `offsets` cover its range. It has at most `max_pair_count` pairs, or else a single atom.
    """
    xp = device.xp
    cell = system.get_padded_cell(float(cutoff_radii.max()))
    inverse = np.linalg.inv(cell)
    heights = 1 / np.linalg.norm(inverse, axis=0)
    spacing = (system.volume / system.n_atoms) ** (1 / 3)
    width = max(cutoff_radii.max() / BINS_PER_CUTOFF, MIN_BIN_WIDTH, spacing)
    bin_counts = np.maximum(heights // width, 1).astype(np.int64)
    span = np.ceil(cutoff_radii.max() * bin_counts / heights).astype(np.int64)
    bin_of_atom = np.clip((system.positions @ inverse * bin_counts).astype(np.int64), 0, bin_counts - 1)
    flat_bins = np.ravel_multi_index(tuple(bin_of_atom.T), tuple(bin_counts))
    binned_atoms = np.argsort(flat_bins, kind="stable")
    bin_offsets = np.searchsorted(flat_bins[binned_atoms], np.arange(bin_counts.prod() + 1))

    geometry = [device.asarray(x) for x in (cell, system.positions, system.kind_of_atom, cutoff_radii)]
    bins = _BinArrays(*map(device.asarray, (bin_counts, span, bin_of_atom, bin_offsets, binned_atoms)))
    local_atoms = system.local_atoms if first_atoms is None else first_atoms
    column_count = int((2 * span[:2] + 1).prod())

    def scan_pairs(start: int, stop: int, cursors: DeviceArray, size: int) -> _PairArrays:
        atoms = device.asarray(local_atoms[(local_atoms >= start) & (local_atoms < stop)])
        pairs = _PairArrays(cursors, xp.empty(size, np.int32), xp.empty(size, np.int32), xp.empty((size, 3)))
        _scan_bins(device, len(atoms), *geometry, atoms, triangular, bins, pairs)
        return pairs

    cursors = xp.zeros(system.n_atoms * column_count, np.int64)
    cursors = exclusive_scan(scan_pairs(0, system.n_atoms, cursors, 0).cursors)
    offsets, start = device.to_host(cursors[::column_count].copy()), 0
    while start < system.n_atoms:
        limit = int(min(offsets[start] + max_pair_count, offsets[-1]))
        stop = max(int(np.searchsorted(offsets, limit, side="right")) - 1, start + 1)
        cursors[start * column_count : stop * column_count] -= int(offsets[start])
        batch_offsets = offsets[start : stop + 1] - offsets[start]
        pairs = scan_pairs(start, stop, cursors, int(batch_offsets[-1]))
        yield start, Neighbours(pairs.first, pairs.second, pairs.vectors, device.asarray(batch_offsets))
        start = stop
