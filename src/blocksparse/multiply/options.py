"""The options of a product, and one rank's part of it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..backend import DeviceArray
from ..operations.base import StoredMatrix
from ..storage import Blocks, Symmetry
from ..storage.symmetry import is_in_checkerboard
from .methods.tiled.parameters import Parameters
from .statistics import Statistics
from .workspace import Workspace

METHODS = ("auto", "dense", "tiles", "direct", "blas")
# A stored block's rounding tolerance, over eps. Of the 2 eps error bound, skipped products use 1 eps.
ROUNDING_FRACTION = 0.25


@dataclass(frozen=True)
class MultiplyOptions:
    """Options of alpha A B + beta `addend`. The first three are Frobenius norms per block of the result."""

    max_skipped: float  # the total error of skipped and rounded products
    min_norm: float  # smaller blocks are dropped
    storage_tolerance: float
    alpha: float
    symmetry: Symmetry
    addend: StoredMatrix | None
    beta: complex
    keep_pattern: bool  # the result has exactly the blocks of `addend`
    allow_low_precision: bool
    method: str
    parameters: Parameters | None
    statistics: Statistics

    def drop_addend(self) -> MultiplyOptions:
        """Return the options of alpha A B alone, without filtering or rounding if beta C is added later."""
        if not self.beta:
            return self
        addend = self.addend if self.keep_pattern else None
        return replace(self, min_norm=0.0, storage_tolerance=0.0, addend=addend, beta=0.0)


@dataclass(frozen=True)
class LocalProduct:
    """One rank's part of alpha A B. The panels of B are passed separately."""

    a: Blocks  # sorted
    thresholds: np.ndarray  # by block row: a product of blocks with norms that multiply to less is skipped
    options: MultiplyOptions
    addend: Blocks | None  # sorted, with both triangles
    is_distributed: bool
    workspace: Workspace

    @property
    def is_symmetric(self) -> bool:
        """Whether only one of the blocks (i, j) and (j, i) is computed."""
        return bool(self.options.symmetry)

    def is_in_stored_triangle(self, rows: DeviceArray, cols: DeviceArray) -> DeviceArray:
        """Return a mask of the blocks (`rows`, `cols`) that this rank stores and untiled methods compute."""
        if not self.is_symmetric:
            return rows >= 0
        return is_in_checkerboard(rows, cols) if self.is_distributed else rows <= cols
