"""Plots the block norms of a matrix."""

from typing import Any

import numpy as np

from .matrix import BlockMatrix


def spy(a: BlockMatrix, ax: Any = None, pixels: int = 600) -> Any:
    """Draw the blocks' norms on a logarithmic scale with Matplotlib, and return the image.

    With more block rows or columns than `pixels`, a pixel shows the largest norm of the blocks it covers.
    """
    from matplotlib import colors, pyplot

    if pixels < 1:
        raise ValueError(f"pixels must be positive, not {pixels}")
    blocks = a.symmetry.expand_triangle(a.local)
    height, width = max(len(a.row_sizes), 1), max(len(a.col_sizes), 1)
    max_norms = np.zeros((min(height, pixels), min(width, pixels)))
    rows, cols, norms = map(a.device.to_host, (blocks.rows, blocks.cols, blocks.norms))
    np.maximum.at(max_norms, (rows * len(max_norms) // height, cols * max_norms.shape[1] // width), norms)
    max_norms = np.max(a.ranks.allgather(max_norms), axis=0)
    valid_norms = max_norms[np.isfinite(max_norms) & (max_norms > 0)]
    scale = colors.LogNorm(*((valid_norms.min(), valid_norms.max()) if len(valid_norms) else (0.1, 1.0)))
    ax = ax or pyplot.gca()
    extent = -0.5, width - 0.5, height - 0.5, -0.5
    image = ax.imshow(max_norms, norm=scale, extent=extent, interpolation="nearest")
    ax.set(xlabel="block column", ylabel="block row")
    ax.figure.colorbar(image, ax=ax, label="Frobenius norm")
    return image
