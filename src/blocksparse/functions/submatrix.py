"""The submatrix method (Lass et al. 2018): a block row of f(A) from the dense matrix of its neighbours."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import numpy as np

from ..matrix import BlockMatrix
from ..operations import arithmetic
from ..storage import Blocks, Symmetry, merge_blocks
from ..storage.indexing import (
    compute_indptr,
    exclusive_scan,
    expand_counts,
    find_indices,
    find_run_offsets,
    sort_unique,
)
from .iteration import DEFAULT_EPS, IterationContext, IterationOptions, validate_hermiticity

STAGE = "submatrices"
CALL_COST = 40**3  # the overhead of a submatrix, in units of its order cubed
PREDICTION_EPS_SCALE = 100  # offsets the many terms in an entry of a product
BYTES_PER_ENTRY = 100  # of a submatrix, with its eigenvectors and index arrays
MAX_GPU_BATCHED_LENGTH = 32  # beyond it, cuSOLVER's batched Jacobi method is slow

Function = Callable[[np.ndarray], Any]


class Group(NamedTuple):
    """The block `rows` of f(A) that come from the submatrix with the indices `members`. Both are sorted."""

    rows: np.ndarray
    members: np.ndarray


def submatrix(
    a: BlockMatrix,
    function: Function,
    eps: float = DEFAULT_EPS,
    *,
    pattern: BlockMatrix | None = None,
    **options: Unpack[IterationOptions],
) -> BlockMatrix:
    """Compute f(A) of a Hermitian matrix, for a real `function` of a NumPy array, which need not be smooth.

    The neighbourhoods grow until f(A) has decayed to `eps` at their boundaries. With a `pattern`, such as A
    itself, they are fixed to its block rows, and the error depends on that pattern instead of `eps`.
    """
    context = IterationContext(a, eps, **options)
    a = validate_hermiticity(a)
    if pattern is not None:
        arithmetic.check_same_blocks(a, pattern)
    max_entry = a.norm("max") or 1.0
    pattern_keys = _gather_block_keys((a if pattern is None else pattern).symmetrised().shift(1.0))
    while True:
        derivatives = [0.0]
        evaluate = functools.partial(_evaluate_function, function, derivatives)
        rows = _compute_block_rows(context, a, evaluate, _group_rows(a, pattern_keys, pattern is None))
        result = rows.symmetrised()
        # Blocks (i, j) and (j, i) come from different submatrices, so their difference estimates the error.
        context.report_iteration(STAGE, (rows - result).norm() / (result.norm() or 1.0), result)
        if pattern is not None:
            return result
        max_value = result.norm("max") or 1.0
        # Weight a coupling by its effect on f, even if it is small relative to the largest entry.
        coupling = a * max(1 / max_entry, a.ranks.max(max(derivatives)) / max_value)
        # Two steps, since an even or odd function may vanish on every other shell of neighbours.
        first_shell = context.multiply(rows / max_value, coupling)
        required_keys = _gather_block_keys(first_shell + context.multiply(first_shell, coupling))
        if (find_indices(_gather_block_keys(rows), required_keys) >= 0).all():
            return result.filter(context.eps * max_value)
        # Under exponential decay, |F| |F| predicts F at up to twice the distance.
        blocks = rows.local.decode()
        magnitudes = rows.with_blocks(blocks.with_data(abs(blocks.data) / max_value))
        predicted_keys = _gather_block_keys(context.multiply(magnitudes, magnitudes, PREDICTION_EPS_SCALE))
        pattern_keys = sort_unique(np.concatenate([pattern_keys, required_keys, predicted_keys]))


def _gather_block_keys(a: BlockMatrix) -> np.ndarray:
    """Return the sorted keys of all ranks' blocks, in both triangles."""
    keys = a.device.to_host(a.symmetry.expand_triangle(a.local).keys)
    return np.sort(np.concatenate(a.ranks.allgather(keys)))


def _group_rows(a: BlockMatrix, pattern_keys: np.ndarray, can_merge: bool) -> list[Group]:
    """Assign this rank's block rows to submatrices. Without `can_merge`, only equal neighbours share one."""
    sizes, count = a.row_sizes, len(a.row_sizes)
    indptr, cols = np.searchsorted(pattern_keys, count * np.arange(count + 1)), pattern_keys % count
    is_pending = a.distribution.row_domains == a.ranks.rank
    local_rows = np.flatnonzero(is_pending)
    if not can_merge:
        rows_by_neighbours = defaultdict(list)
        for row in local_rows:
            rows_by_neighbours[cols[indptr[row] : indptr[row + 1]].tobytes()].append(row)
        return [Group(np.array(x), np.frombuffer(key, np.int64)) for key, x in rows_by_neighbours.items()]
    groups = []
    for seed in local_rows.tolist():
        if is_pending[seed]:
            groups.append(_merge_neighbours(indptr, cols, sizes, is_pending, seed))
            is_pending[groups[-1].rows] = False
    if len(groups) > 1:
        members = sort_unique(np.concatenate([group.members for group in groups]))
        if float(sizes[members].sum()) ** 3 <= sum(float(sizes[x.members].sum()) ** 3 for x in groups):
            return [Group(local_rows, members)]
    return groups


def _merge_neighbours(
    indptr: np.ndarray, cols: np.ndarray, sizes: np.ndarray, is_pending: np.ndarray, seed: int
) -> Group:
    """Join to the row `seed` as many of its most similar neighbours as minimise the cost per row."""
    neighbours = cols[indptr[seed] : indptr[seed + 1]]
    rows = neighbours[is_pending[neighbours]]
    owners, positions = expand_counts(indptr[rows + 1] - indptr[rows])
    members = cols[indptr[rows][owners] + positions]
    is_extra = find_indices(neighbours, members) < 0
    owners, members = owners[is_extra], members[is_extra]
    order = np.lexsort((rows != seed, np.bincount(owners, sizes[members], len(rows))))
    # Each extra member is charged to the first row in `order` that needs it.
    members, first_steps = np.divmod(np.sort(members * len(rows) + order.argsort()[owners]), len(rows))
    run_starts = find_run_offsets(members)[:-1]
    members, first_steps = members[run_starts], first_steps[run_starts]
    lengths = sizes[neighbours].sum() + np.bincount(first_steps, sizes[members], len(rows)).cumsum(
        dtype=float
    )
    last = np.argmin((lengths**3 + CALL_COST) / sizes[rows[order]].cumsum())
    return Group(
        np.sort(rows[order[: last + 1]]), np.sort(np.append(neighbours, members[first_steps <= last]))
    )


def _compute_block_rows(
    context: IterationContext, a: BlockMatrix, function: Function, groups: list[Group]
) -> BlockMatrix:
    """Compute the block rows of f(A) in `groups`, in batches of submatrices of equal shape."""
    device, sizes = a.device, a.row_sizes
    is_required, groups_by_shape = np.zeros(len(sizes), bool), defaultdict(list)
    for group in groups:
        is_required[group.members] = True
        groups_by_shape[int(sizes[group.rows].sum()), int(sizes[group.members].sum())].append(group)
    all_indices = np.divmod(_gather_block_keys(a), len(sizes))
    is_in_halo = is_required[all_indices[0]] & is_required[all_indices[1]]
    rows, cols = (device.asarray(index[is_in_halo]) for index in all_indices)
    halo_blocks = Blocks.from_packed(*a.blockings, rows, cols, a.packed(rows, cols))
    parts, batch_bytes = [Blocks.make_empty(*a.blockings, a.dtype)], device.budget.get_batch_bytes()
    with a.ranks.propagate_errors():
        for (height, length), shape_groups in groups_by_shape.items():
            can_batch = not device.is_gpu or length <= MAX_GPU_BATCHED_LENGTH
            step = max(1, can_batch * batch_bytes // (BYTES_PER_ENTRY * length**2))
            for start in range(0, len(shape_groups), step):
                batch = shape_groups[start : start + step]
                parts.append(_evaluate_submatrices(halo_blocks, batch, height, length, function))
            context.statistics.flops += len(shape_groups) * 9 * length**3  # the customary count
    return BlockMatrix.assemble_blocks(merge_blocks(parts), Symmetry.GENERAL, a.distribution)


def _evaluate_submatrices(
    blocks: Blocks, groups: list[Group], height: int, length: int, function: Function
) -> Blocks:
    """Return the block rows of `groups`, which each have `height` rows and a submatrix of order `length`."""
    device, blocking = blocks.device, blocks.row_blocking
    xp, count = device.xp, blocking.count
    # Blocks are keyed by group and index. The batch's dense arrays are stacks of their rows.
    row_keys, member_keys = (
        device.asarray(np.concatenate([i * count + indices for i, indices in enumerate(field)]))
        for field in zip(*groups, strict=True)
    )
    rows, members = row_keys % count, member_keys % count
    row_offsets, member_offsets = (exclusive_scan(blocking.sizes[x]) for x in (rows, members))

    slots, positions = expand_counts(blocks.indptr[members + 1] - blocks.indptr[members])
    source = blocks.take(blocks.indptr[members][slots] + positions)
    col_slots = find_indices(member_keys, (member_keys - members)[slots] + source.cols)
    source, slots, col_slots = source.where(col_slots >= 0), slots[col_slots >= 0], col_slots[col_slots >= 0]
    dense = xp.zeros((len(groups), length, length), blocks.data.dtype)
    offsets = member_offsets[slots] * length + member_offsets[col_slots] % length
    source.copy_to(
        replace(source, offsets=offsets, strides=xp.full(len(source), length), data=dense.reshape(-1))
    )

    eigenvalues, eigenvectors = xp.linalg.eigh(dense if len(groups) > 1 else dense[0])
    values = device.asarray(function(device.to_host(eigenvalues).reshape(-1, length)))
    slots, positions = expand_counts(blocking.sizes[rows])
    output_indices = member_offsets[find_indices(member_keys, row_keys)][slots] + positions
    left = eigenvectors.reshape(-1, length)[output_indices].reshape(-1, height, length) * values[:, None]
    panels = device.asarray(left @ eigenvectors.reshape(dense.shape).conj().swapaxes(1, 2))

    first_slots = compute_indptr(member_keys // count, len(groups))
    slots, positions = expand_counts(xp.diff(first_slots)[row_keys // count])
    col_slots = first_slots[row_keys // count][slots] + positions
    offsets = row_offsets[slots] * length + member_offsets[col_slots] % length
    strides = xp.full(len(slots), length)
    return Blocks(blocking, blocking, rows[slots], members[col_slots], offsets, strides, panels.reshape(-1))


def _evaluate_function(function: Function, derivatives: list[float], eigenvalues: np.ndarray) -> np.ndarray:
    """Evaluate at rows of ascending `eigenvalues`. Append the largest divided difference to `derivatives`."""
    with np.errstate(all="ignore"):
        values = np.broadcast_to(function(eigenvalues.ravel()), eigenvalues.size).reshape(eigenvalues.shape)
    if np.iscomplexobj(values) or not np.isfinite(values).all():
        raise ValueError(
            "the function must be real and finite on the spectrum, "
            f"from {eigenvalues.min():.6g} to {eigenvalues.max():.6g}"
        )
    values, spacings = values.astype(eigenvalues.dtype), np.diff(eigenvalues)
    is_distinct = spacings > 0
    derivatives.append(float((abs(np.diff(values))[is_distinct] / spacings[is_distinct]).max(initial=0.0)))
    return values
