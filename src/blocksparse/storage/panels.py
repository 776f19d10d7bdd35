"""The values of the blocks that a rank stores."""

from __future__ import annotations

import functools

import numpy as np

from ..backend import DeviceArray
from .blocks import Blocks
from .encoded import EncodedBlocks, Panels, to_encoded
from .pattern import SparsityPattern


class PanelStore:
    """Values in panels, each on the device or spilled, in the order of a `SparsityPattern`.

    A *flat* store is one panel of packed blocks in the matrix's own type, and has no `scales`. Otherwise the
    offsets are locations, as in `codec`. Panels never change, so matrices can share them.
    """

    def __init__(self, blocks: Blocks) -> None:
        """`blocks` are sorted, and either packed or encoded. Their data must not change afterwards."""
        self._block_entries = blocks.row_blocking.max_size * blocks.col_blocking.max_size
        if blocks.offsets is not None:
            self.offsets = blocks.offsets
        self.norms = blocks.norms if blocks.has_norms else None
        self.scales: DeviceArray | None = None
        self.strides: DeviceArray | None = None
        if isinstance(blocks, EncodedBlocks):
            self.panels, self.scales = blocks.data, blocks.scales
            self.strides = blocks.strides.astype(np.int32)
        else:
            self.panels = Panels(
                blocks.device, blocks.data.dtype, (blocks.device.make_spillable(blocks.data),)
            )

    @functools.cached_property
    def offsets(self) -> DeviceArray:
        """Packed blocks of one shape may come without offsets, which are as large as blocks of size 1."""
        return self.panels.device.xp.arange(0, self.panels.arrays[0].shape[0], self._block_entries)

    @property
    def is_flat(self) -> bool:
        return self.scales is None

    @property
    def nbytes(self) -> int:
        index = self.__dict__.get("offsets"), self.scales, self.strides
        return self.panels.nbytes + sum(array.nbytes for array in index if array is not None)

    def get_blocks(self, pattern: SparsityPattern) -> Blocks:
        """Return a view for one operation: packed if the store is flat and on the device, else encoded."""
        blocks = self.take_blocks(pattern, *pattern.get_coordinates(), slice(None))
        return blocks if blocks.has_norms else blocks.cache_norms_in(self)

    def take_blocks(
        self, pattern: SparsityPattern, rows: DeviceArray, cols: DeviceArray, indices: DeviceArray | slice
    ) -> Blocks:
        """Like `get_blocks`, for only the blocks at `indices`, whose positions are (`rows`, `cols`)."""
        self.panels.restore_residency()
        index = pattern.row_blocking, pattern.col_blocking, rows, cols, self.offsets[indices]
        if self.scales is not None and self.strides is not None:
            strides = self.strides[indices].astype(np.int64)
            blocks: Blocks = EncodedBlocks(*index, strides, self.panels, self.scales[indices])
        else:
            (panel,), widths = self.panels.arrays, pattern.col_blocking.get_sizes(cols)
            if panel.is_spilled and panel.dtype.kind == "f":
                blocks = to_encoded(Blocks(*index, widths, panel.get_view()), panel)
            else:
                blocks = Blocks(*index, widths, panel.load())
        return blocks if self.norms is None else blocks.with_norms(self.norms[indices])

    def get_encoded_blocks(self, pattern: SparsityPattern) -> EncodedBlocks:
        """Return a view with norms that does not prevent any panel from being spilled."""
        blocks = self.get_blocks(pattern)
        return to_encoded(blocks.with_norms(blocks.norms), self.panels.arrays[0] if self.is_flat else None)
