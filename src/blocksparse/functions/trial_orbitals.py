"""Strictly local functions whose projections span the range of a sparse projector."""

import numpy as np

from ..matrix import BlockMatrix
from ..multiply.methods.tiled.parameters import MAX_TILE_SIZE
from ..parallel import Distribution
from ..storage.indexing import expand_counts

MIN_OCCUPATION = 0.17  # a bond between two blocks has about 0.5 in each, and a hydrogen bond up to 0.13
TILE_STEP = 8


def select_trial_orbitals(projector: BlockMatrix) -> BlockMatrix:
    """Return, as columns, the eigenvectors of the diagonal blocks with an eigenvalue over `MIN_OCCUPATION`.

    Those of consecutive blocks share a block column, up to the tile size of the rows.
    """
    device, ranks, sizes, layout = (
        projector.device,
        projector.ranks,
        projector.row_sizes,
        projector.distribution,
    )
    xp, diagonal = device.xp, projector.block_diagonal().local
    rows, counts, parts = device.to_host(diagonal.rows), np.zeros(len(sizes), np.int64), []
    for size in np.unique(sizes[rows]).tolist():
        indices = np.flatnonzero(sizes[rows] == size)
        entries = diagonal.offsets[device.asarray(indices)][:, None] + xp.arange(size * size)
        values, vectors = xp.linalg.eigh(diagonal.data[entries].reshape(-1, size, size))
        counts[rows[indices]] = device.to_host((values > MIN_OCCUPATION).sum(axis=1))
        parts.append((rows[indices], vectors[:, :, ::-1]))
    counts = ranks.sum(counts)
    max_width = max(sizes.max(), min(-(-sizes.max() // TILE_STEP) * TILE_STEP, MAX_TILE_SIZE))
    cols, offsets, widths, domains = _merge_columns(counts, layout.row_domains, max_width)
    blocks = [np.zeros(0, np.int64)], [xp.zeros(0)]
    for indices, vectors in parts:
        vectors, indices = vectors[device.asarray(counts[indices] > 0)], indices[counts[indices] > 0]
        size, width = vectors.shape[1], device.asarray(widths[cols[indices]])
        block, entry = expand_counts(size * width)
        row, col = xp.divmod(entry, width[block])
        col -= device.asarray(offsets[indices])[block]
        is_selected = (col >= 0) & (col < device.asarray(counts[indices])[block])
        blocks[0].append(indices)
        blocks[1].append(vectors[block, row, col * is_selected] * is_selected)
    rows, distribution = (
        np.concatenate(blocks[0]),
        Distribution(ranks, layout.row_domains, domains, layout.grid),
    )
    return BlockMatrix.from_packed(
        rows, cols[rows], xp.concatenate(blocks[1]), (sizes, widths), device=device, comm=distribution
    )


def _merge_columns(counts: np.ndarray, domains: np.ndarray, max_width: int) -> tuple[np.ndarray, ...]:
    """Return each block row's block column and its offset there, and each block column's width and domain."""
    cols, offsets = np.zeros((2, len(counts)), np.int64)
    widths: list[int] = []
    col_domains: list[int] = []
    order = np.argsort(domains, kind="stable")
    for row, count, domain in zip(
        order.tolist(), counts[order].tolist(), domains[order].tolist(), strict=True
    ):
        if not count:
            continue
        if not widths or widths[-1] + count > max_width or col_domains[-1] != domain:
            widths.append(0)
            col_domains.append(domain)
        cols[row], offsets[row] = len(widths) - 1, widths[-1]
        widths[-1] += count
    return cols, offsets, np.array(widths, np.int64), np.array(col_domains, np.int64)
