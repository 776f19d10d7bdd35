"""The assignment of blocks to ranks, and block transfers between ranks."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..backend import AnyArray, Device, DeviceArray, get_array_device
from ..storage import Blocks
from ..storage.encoded import EncodedBlocks, Panels, compute_panel_layout, start_copy, to_encoded
from ..storage.indexing import compute_indptr
from ..storage.symmetry import is_in_checkerboard
from .communicator import Communicator, Transfer, get_communicator


class Distribution:
    """Ranks on a grid, and a domain from 0 to P - 1 for each block row and block column.

    Spatial neighbours should share a domain. On a grid of R x C ranks, a block belongs to process row
    (its row's domain) // C and process column (its column's domain) % C. So on the default P x 1 grid, rank d
    owns the rows of domain d. A symmetric matrix stores (i, j) with the owner of (i, j) or of (j, i), by the
    parity of i + j, which balances the load across rows.
    """

    def __init__(
        self, comm: Any, row_domains: Any, col_domains: Any = None, grid: tuple[int, int] | None = None
    ) -> None:
        self.ranks = get_communicator(comm)
        self.grid = grid or (self.ranks.size, 1)
        self.row_domains = Device.to_host(row_domains).astype(np.int64)
        self.col_domains = (
            self.row_domains if col_domains is None else Device.to_host(col_domains).astype(np.int64)
        )
        if min(self.grid) < 1 or self.grid[0] * self.grid[1] != self.ranks.size:
            raise ValueError(f"grid={self.grid} does not match {self.ranks.size} ranks")
        for domains in (self.row_domains, self.col_domains):
            if ((domains < 0) | (domains >= self.ranks.size)).any():
                raise ValueError(f"domains must lie between 0 and {self.ranks.size - 1}")

    @classmethod
    def make_contiguous(cls, comm: Any, rows: int, cols: int) -> Distribution:
        """Distribute equal contiguous ranges of block rows and block columns."""
        size = get_communicator(comm).size
        return cls(comm, np.arange(rows) * size // max(rows, 1), np.arange(cols) * size // max(cols, 1))

    @property
    def T(self) -> Distribution:
        return Distribution(self.ranks, self.col_domains, self.row_domains, self.grid)

    def crop(self, rows: slice, cols: slice) -> Distribution:
        """Return the distribution of a range of block rows and block columns, without copying domains."""
        result = Distribution.__new__(Distribution)
        result.ranks, result.grid = self.ranks, self.grid
        result.row_domains, result.col_domains = self.row_domains[rows], self.col_domains[cols]
        return result

    @functools.cached_property
    def process_rows(self) -> np.ndarray:
        return self.row_domains // self.grid[1]

    @functools.cached_property
    def process_cols(self) -> np.ndarray:
        return self.col_domains % self.grid[1]

    def get_owner_ranks[A: AnyArray](self, rows: A, cols: A, symmetric: bool = False) -> A:
        device = get_array_device(rows)
        if symmetric:
            is_unchanged = is_in_checkerboard(rows, cols)
            rows, cols = device.xp.where(is_unchanged, rows, cols), device.xp.where(is_unchanged, cols, rows)
        row_ranks = device.asarray(self.process_rows * self.grid[1])[rows]
        return row_ranks if self.grid[1] == 1 else row_ranks + device.asarray(self.process_cols)[cols]

    def select_local_blocks(self, blocks: Blocks, symmetric: bool) -> Blocks:
        """Return the blocks that this rank owns, out of `blocks` that are replicated on all ranks."""
        if self.ranks.size == 1:
            return blocks
        return blocks.where(self.get_owner_ranks(blocks.rows, blocks.cols, symmetric) == self.ranks.rank)

    def route_to_owners(self, blocks: Blocks, symmetric: bool, as_stored: bool = False) -> list[Blocks]:
        """Send `blocks` to their owner ranks. Return the retained and the received blocks."""
        if self.ranks.size == 1:
            return [blocks]
        destinations = self.get_owner_ranks(blocks.rows, blocks.cols, symmetric)
        return send_blocks(self.ranks, blocks, destinations, as_stored).wait()

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Distribution)
            and (self.ranks, self.grid) == (other.ranks, other.grid)
            and np.array_equal(self.row_domains, other.row_domains)
            and np.array_equal(self.col_domains, other.col_domains)
        )


def group_by_destination(
    ranks: Communicator, destinations: DeviceArray, round_count: int = 1
) -> tuple[DeviceArray, np.ndarray]:
    """Return the permutation that groups items by destination, and the offset of each group."""
    device = get_array_device(destinations)
    order = device.xp.argsort(destinations, kind="stable")
    return order, device.to_host(compute_indptr(destinations[order], round_count * ranks.size))


def send_blocks(
    ranks: Communicator, blocks: Blocks, destinations: DeviceArray, as_stored: bool = False
) -> Transfer:
    """Start sending each block to its destination rank. The transfer returns [retained, received]."""
    return next(send_block_rounds(ranks, blocks, destinations, 1, as_stored))


def send_block_rounds(
    ranks: Communicator, blocks: Blocks, destinations: DeviceArray, round_count: int, as_stored: bool
) -> Iterator[Transfer]:
    """Like `send_blocks`, with one transfer per round. The destination t P + r is rank r in round t.

    With `as_stored`, contiguous blocks are sent with their norms and, if real, in their storage formats.
    """
    device, size = blocks.device, ranks.size
    if as_stored:
        blocks.with_norms(blocks.norms)  # computed once, before the blocks are split
    is_encoded = as_stored and blocks.data.dtype.kind == "f"
    # Within a round, the retained blocks come last.
    positions = np.insert(np.arange(size - 1), ranks.rank, size - 1)
    keys = device.asarray(np.add.outer(size * np.arange(round_count), positions).ravel())[destinations]
    order, offsets = group_by_destination(ranks, keys, round_count)
    blocks = (to_encoded(blocks) if is_encoded else blocks).take(order)
    if isinstance(blocks, EncodedBlocks) and is_encoded:
        byte_offsets = compute_panel_layout(blocks.sizes, blocks.format_codes)[1]
        value_offsets = device.to_host(byte_offsets[device.asarray(offsets)]) // 4
    else:
        value_offsets = blocks.count_entries_before(offsets)
    # Indexed by rank, round and array.
    array_offsets = [value_offsets, *[offsets] * (2 + as_stored + 2 * is_encoded)]
    counts = np.diff(array_offsets).reshape(-1, round_count, size).T
    counts = np.insert(counts[:-1], ranks.rank, 0, axis=0)
    expected = ranks.alltoall(counts)

    def start_round(round_index: int) -> Transfer:
        first, middle, last = offsets[round_index * size + np.array([0, size - 1, size])].tolist()
        outgoing, local = blocks.take(slice(first, middle)), blocks.take(slice(middle, last))
        serialise, deserialise = (
            (_pack_panel, _unpack_panel) if is_encoded else (_pack_entries, _unpack_entries)
        )
        arrays = [*serialise(outgoing), *([outgoing.norms] if as_stored else [])]

        def unpack_blocks(arrays: list[DeviceArray]) -> list[Blocks]:
            received = deserialise(local, *arrays[: len(arrays) - as_stored])
            return [local, received.with_norms(arrays[-1]) if as_stored else received]

        return ranks.alltoallv(arrays, counts[:, round_index].T, expected[:, round_index].T).map_result(
            unpack_blocks
        )

    return map(start_round, range(round_count))


def _pack_entries(blocks: Any) -> list[DeviceArray]:
    return [blocks.pack().data, blocks.rows, blocks.cols]


def _unpack_entries(template: Blocks, *arrays: DeviceArray) -> Blocks:
    data, rows, cols = arrays
    return Blocks.from_packed(*template.blockings, rows, cols, data)


def _pack_panel(blocks: Any) -> list[DeviceArray]:
    buffer, _, finish = start_copy(blocks, blocks.device.allocate, overlap=False)
    finish()
    return [buffer, blocks.rows, blocks.cols, blocks.strides * 4 + blocks.format_codes, blocks.scales]


def _unpack_panel(template: Blocks, *arrays: DeviceArray) -> Blocks:
    buffer, rows, cols, layouts, scales = arrays
    sizes = template.row_blocking.get_sizes(rows) * template.col_blocking.get_sizes(cols)
    panels = Panels(template.device, template.data.dtype, (template.device.make_spillable(buffer),))
    locations = compute_panel_layout(sizes, layouts & 3)[0]
    return EncodedBlocks(*template.blockings, rows, cols, locations, layouts >> 2, panels, scales)


def broadcast_blocks(
    ranks: Communicator, blocks: Blocks, receivers: range, as_stored: bool = False
) -> list[Blocks]:
    """Send a copy of every rank's blocks to each of `receivers`."""
    xp = blocks.device.xp
    copies = blocks.take(xp.tile(xp.arange(len(blocks)), len(receivers)))
    return send_blocks(
        ranks, copies, xp.repeat(xp.asarray(np.array(receivers, np.int64)), len(blocks)), as_stored
    ).wait()
