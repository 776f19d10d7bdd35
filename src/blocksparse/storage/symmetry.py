"""Matrix symmetries, which determine the lower triangle from the stored upper one."""

from __future__ import annotations

import enum
from dataclasses import replace
from typing import Any

import numpy as np

from ..backend import DeviceArray, HostArray
from .blocks import Blocks
from .encoded import EncodedBlocks
from .kernels import symmetrise_diagonal_block


def is_in_checkerboard(row: Any, col: Any) -> Any:
    """Select exactly one of (i, j) and (j, i) by the parity of i + j, so that each row gets half its blocks.

    The arguments are arrays, or scalars in a kernel.
    """
    return (((row + col) & 1) == 1) == (row > col)


class Symmetry(enum.Enum):
    """All but a general matrix store the blocks with row <= column; diagonal blocks are stored in full."""

    GENERAL = "general"
    SYMMETRIC = "symmetric"
    HERMITIAN = "hermitian"
    ANTISYMMETRIC = "antisymmetric"

    @classmethod
    def parse(cls, symmetric: Any, dtype: np.dtype) -> Symmetry:
        """Parse the `symmetric` argument of the public API. A real Hermitian matrix is symmetric."""
        if isinstance(symmetric, bool | np.bool_):
            return cls.SYMMETRIC if symmetric else cls.GENERAL
        if not isinstance(symmetric, cls) and symmetric not in [kind.value for kind in cls]:
            raise ValueError(
                f"symmetric must be True, False, 'hermitian' or 'antisymmetric', not {symmetric!r}"
            )
        kind = cls(symmetric)
        return cls.SYMMETRIC if kind is cls.HERMITIAN and dtype.kind != "c" else kind

    def __bool__(self) -> bool:
        return self is not Symmetry.GENERAL

    def reflect_entries[A: (HostArray, DeviceArray)](self, entries: A) -> A:
        """Return the values of A[j, i], given the `entries` A[i, j]."""
        if self is Symmetry.HERMITIAN:
            return entries.conj()
        return -entries if self is Symmetry.ANTISYMMETRIC else entries

    def transpose_blocks[B: Blocks](self, blocks: B, mask: DeviceArray) -> B:
        """Return a view in which each block (i, j) selected by `mask` is replaced by block (j, i)."""
        where = blocks.device.xp.where
        transposed = replace(
            blocks,
            rows=where(mask, blocks.cols, blocks.rows),
            cols=where(mask, blocks.rows, blocks.cols),
            strides=where(mask, -blocks.strides, blocks.strides),
        )
        if isinstance(transposed, EncodedBlocks):
            if self is Symmetry.ANTISYMMETRIC:
                transposed = replace(transposed, scales=where(mask, -transposed.scales, transposed.scales))
        elif self is not Symmetry.SYMMETRIC:
            data = blocks.device.xp.concatenate([blocks.data, self.reflect_entries(blocks.data)])
            transposed = replace(transposed, offsets=blocks.offsets + mask * len(blocks.data), data=data)
        return transposed.copy_norms_from(blocks)

    def to_upper_triangle[B: Blocks](self, blocks: B) -> B:
        """Return a view with every block moved to the upper triangle."""
        return self.transpose_blocks(blocks, blocks.rows > blocks.cols) if self else blocks

    def expand_triangle[B: Blocks](self, blocks: B) -> B:
        """Return a sorted view of both triangles, given the stored `blocks`."""
        if not self:
            return blocks
        all_blocks = self.append_transposes(blocks, blocks.rows != blocks.cols)
        return all_blocks.take(all_blocks.keys.argsort())

    def append_transposes[B: Blocks](self, blocks: B, mask: DeviceArray) -> B:
        """Return a view of `blocks`, followed by the counterparts (j, i) of those selected by `mask`."""
        xp = blocks.device.xp
        index = xp.concatenate([xp.arange(len(blocks)), xp.flatnonzero(mask)])
        return self.transpose_blocks(blocks.take(index), xp.arange(len(index)) >= len(blocks))

    def symmetrise_diagonal(self, blocks: Blocks) -> Blocks:
        """Symmetrise the diagonal blocks in place, removing rounding error. The data must not be shared."""
        if self:
            component_count = 2 if blocks.data.dtype.kind == "c" else 1
            signs = self.reflect_entries(np.full(1, 1 + 1j)).view(np.float64)[:component_count]
            arguments = *blocks.geometry[1:], blocks.device.upload_constant(signs), blocks.reals
            symmetrise_diagonal_block(blocks.device, len(blocks), *arguments)
        return blocks
