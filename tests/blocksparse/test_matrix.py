import numpy as np
import pytest
import scipy.sparse

import blocksparse as bs
from blocksparse import BlockMatrix

SIZES = [2, 3, 1, 4]


def split_into_blocks(array, rows, cols):
    row_offsets, col_offsets = np.cumsum([0, *rows]), np.cumsum([0, *cols])
    return {
        (i, j): array[row_offsets[i] : row_offsets[i + 1], col_offsets[j] : col_offsets[j + 1]]
        for i in range(len(rows))
        for j in range(len(cols))
        if array[row_offsets[i] : row_offsets[i + 1], col_offsets[j] : col_offsets[j + 1]].any()
    }


def get_local_items(items, comm):
    return list(items) if comm is None else list(items)[comm.rank :: comm.size]


def test_dense_and_sparse_round_trips(make_pair, device, comm):
    matrix, array = make_pair(0)
    blocks = split_into_blocks(array, matrix.row_sizes, matrix.col_sizes)
    assert (matrix.shape, matrix.dtype, matrix.nblocks) == (array.shape, array.dtype, len(blocks))
    assert matrix.nnz == sum(block.size for block in blocks.values())
    np.testing.assert_array_equal(matrix.toarray(), array)
    csr = matrix.to_scipy()
    assert csr.has_sorted_indices
    np.testing.assert_array_equal(csr.toarray(), array)
    actual = BlockMatrix.from_scipy(
        csr.tocsc(), matrix.row_sizes, make_pair.symmetric, device=device, comm=comm
    )
    np.testing.assert_array_equal(actual.toarray(), array)
    np.testing.assert_array_equal(matrix.to_device("cpu").to_device(device).toarray(), array)
    if device.is_gpu:
        actual = BlockMatrix.from_scipy(matrix.to_cupy(), matrix.row_sizes, make_pair.symmetric, comm=comm)
        np.testing.assert_array_equal(actual.toarray(), array)


@pytest.mark.parametrize("triangle", ["both", "lower", "mixed"])
def test_from_blocks_accepts_any_order(make_pair, device, comm, triangle):
    matrix, array = make_pair(1)
    blocks = split_into_blocks(array, matrix.row_sizes, matrix.col_sizes)
    selectors = {
        "both": lambda i, j: True,
        "lower": lambda i, j: i >= j,
        "mixed": lambda i, j: i == j or (i < j) == (i * j % 2),
    }
    keys = get_local_items(
        [key for key in reversed(blocks) if not make_pair.symmetric or selectors[triangle](*key)], comm
    )
    rows, cols = [i for i, _ in keys], [j for _, j in keys]
    actual = BlockMatrix.from_blocks(
        rows,
        cols,
        [blocks[key] for key in keys],
        matrix.row_sizes,
        make_pair.symmetric,
        device=device,
        comm=comm,
    )
    assert actual.dtype == array.dtype
    np.testing.assert_array_equal(actual.toarray(), array)


def test_packed_returns_local_and_remote_blocks(make_pair, device, comm):
    matrix, array = make_pair(2)
    rng = np.random.default_rng(0 if comm is None else comm.rank)
    rows, cols = rng.integers(8, size=(2, 30))
    offsets = np.cumsum([0, *matrix.row_sizes])
    expected = [
        array[offsets[i] : offsets[i + 1], offsets[j] : offsets[j + 1]]
        for i, j in zip(rows, cols, strict=True)
    ]
    np.testing.assert_array_equal(
        device.to_host(matrix.packed(rows, cols)), np.concatenate(expected, axis=None)
    )
    for i, j, block in matrix.blocks():
        np.testing.assert_array_equal(
            device.to_host(block), array[offsets[i] : offsets[i + 1], offsets[j] : offsets[j + 1]]
        )


def test_put_block_does_not_modify_copies(make_pair, device):
    matrix, array = make_pair(3)
    original_copy, count = matrix.copy(), matrix.nblocks
    block = np.arange(39.0).reshape(13, 3)
    matrix.put_block(3, 0, block)
    expected = array.copy()
    expected[9:22, :3] = block
    if make_pair.symmetric:
        expected[:3, 9:22] = -block.T if make_pair.symmetric == "antisymmetric" else block.T
    np.testing.assert_array_equal(matrix.toarray(), expected)
    np.testing.assert_array_equal(device.to_host(matrix.get_block(3, 0)), block)
    np.testing.assert_array_equal(original_copy.toarray(), array)
    assert matrix.nblocks == len(split_into_blocks(expected, matrix.row_sizes, matrix.col_sizes)) >= count


def test_reblocking_and_slicing_preserve_entries(make_pair):
    matrix, array = make_pair(4)
    for sizes in ([10, 10, 14], [1] * 34, ([17, 17], [2, 30, 2])):
        np.testing.assert_array_equal(matrix.reblock(sizes).toarray(), array)
    for ranges in (np.s_[2:20, 2:20], np.s_[:, 7:8], np.s_[5:-3, :11], np.s_[4:4, :]):
        np.testing.assert_array_equal(matrix[ranges].toarray(), array[ranges])
    assert matrix[2:20, 2:20].symmetry is matrix.symmetry


def test_reblocking_in_batches_rounds_within_the_tolerance(make_pair, device, monkeypatch):
    matrix, array = make_pair(4)
    monkeypatch.setattr(device.budget, "MAX_BATCH_BYTES", 2000)
    result = matrix.reblock([9, 8, 10, 7], 1e-2)
    assert result.symmetry is matrix.symmetry
    errors = np.add.reduceat(abs(result.toarray() - array) ** 2, [0, 9, 17, 27])
    max_error = np.add.reduceat(errors, [0, 9, 17, 27], axis=1).max() ** 0.5
    assert max_error <= 1e-2 and (max_error > 0) == (array.dtype.kind == "f")


def test_blocks_are_packed_in_a_finer_blocking(make_pair, device):
    matrix, array = make_pair(4)
    sizes = [2, 1, 1, 5, 6, 7, 2, 4, 3, 2, 1]
    offsets, (rows, cols) = np.cumsum([0, *sizes]), np.random.default_rng(0).integers(11, size=(2, 60))
    expected = [
        array[offsets[i] : offsets[i + 1], offsets[j] : offsets[j + 1]].ravel()
        for i, j in zip(rows, cols, strict=True)
    ]
    np.testing.assert_array_equal(device.to_host(matrix.packed(rows, cols, sizes)), np.concatenate(expected))
    with pytest.raises(ValueError, match="do not subdivide"):
        matrix.packed([0], [0], [17, 17])


def test_gather_returns_the_full_matrix(make_pair, comm):
    matrix, array = make_pair(5)
    np.testing.assert_array_equal(matrix.gather().toarray(), array)
    assert (matrix.gather(root=0) is None) == (comm is not None and comm.rank > 0)


@pytest.mark.parametrize("scale", [1e-300, 1e-30, 1.0, 1e300])
def test_filter_uses_the_frobenius_norm_at_any_scale(device, comm, scale):
    array = np.diag([3.0, 4.0, 4.9, 0, 0, np.nan, 0, 0, 0, 0]) * scale
    matrix = BlockMatrix.from_dense(array, SIZES, device=device, comm=comm)
    assert (matrix.nblocks, matrix.filter(4.95 * scale).nblocks, matrix.filter(5.05 * scale).nblocks) == (
        3,
        2,
        1,
    )


def test_empty_matrices_have_no_blocks_and_zero_norm(device, comm):
    empty = BlockMatrix.from_blocks([], [], [], SIZES, device=device, comm=comm)
    assert (empty.nblocks, empty.norm(), empty.trace(), empty.to_scipy().nnz, (empty + empty.T).nblocks) == (
        0,
    ) * 5
    assert BlockMatrix.from_dense(np.zeros((0, 0)), [], device=device, comm=comm).toarray().shape == (0, 0)


def test_input_is_copied_and_duplicate_entries_are_summed(device):
    stack = np.ones((1, 2, 2))
    matrix = BlockMatrix.from_blocks([0], [0], stack, [2], device=device)
    stack[:] = 7
    assert matrix.trace() == 2
    csr = scipy.sparse.coo_array(([1, 2], ([0, 0], [1, 1])), shape=(2, 2))
    assert BlockMatrix.from_scipy(csr, [2], device=device).toarray().tolist() == [[0, 3], [0, 0]]
    assert "2 x 2, float64, general" in repr(matrix)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda **k: BlockMatrix.from_dense(np.eye(9), SIZES, **k), "sum to"),
        (lambda **k: BlockMatrix.from_dense(np.eye(2), [2, 0], **k), "positive integers"),
        (lambda **k: BlockMatrix.from_dense(np.eye(2), 2.0, **k), "positive integer"),
        (lambda **k: BlockMatrix.from_dense(np.eye(10), SIZES, eps=-1, **k), "eps"),
        (lambda **k: BlockMatrix.from_dense(np.tri(10), SIZES, True, **k), "declared symmetric"),
        (lambda **k: BlockMatrix.from_dense(np.eye(10), SIZES, "skew", **k), "symmetric must be"),
        (lambda **k: BlockMatrix.from_dense(np.eye(2), ([2], [1, 1]), True, **k), "same block sizes"),
        (
            lambda **k: BlockMatrix.from_blocks([0], [1], [np.ones((3, 2))], SIZES, **k),
            r"sizes require \(2, 3\)",
        ),
        (lambda **k: BlockMatrix.from_blocks([4], [0], [np.ones((2, 2))], SIZES, **k), "between 0 and 3"),
        (lambda **k: BlockMatrix.from_blocks([0, 0], [0, 0], np.ones((2, 2, 2)), SIZES, **k), "given twice"),
    ],
)
def test_invalid_input_raises_with_the_cause(device, comm, build, message):
    with pytest.raises(ValueError, match=message):
        build(device=device, comm=comm)


def test_inconsistent_triangles_are_rejected(device, comm):
    for keys in ([(0, 1), (1, 0)], [(0, 0)]):
        local_keys = get_local_items(keys, comm)
        blocks = [np.tri(2)] * len(local_keys)
        with pytest.raises(ValueError, match="declared symmetric"):
            BlockMatrix.from_blocks(
                [i for i, _ in local_keys],
                [j for _, j in local_keys],
                blocks,
                [2, 2],
                True,
                device=device,
                comm=comm,
            )


def test_mismatched_operands_are_rejected(device):
    def make_identity(sizes):
        return BlockMatrix.from_dense(np.eye(sum(sizes)), sizes, device=device)

    with pytest.raises(ValueError, match="shapes"):
        make_identity([2]) + make_identity([3])
    with pytest.raises(ValueError, match="reblock"):
        bs.add(make_identity([1, 2]), make_identity([2, 1]))
    with pytest.raises(TypeError):
        make_identity([2]) + np.eye(2)


def test_operands_on_different_devices_are_rejected(device):
    if not device.is_gpu:
        pytest.skip("this needs two devices")
    a = bs.BlockMatrix.from_dense(np.eye(4), [2, 2], device=device)
    for operation in (bs.add, bs.multiply, bs.solve):
        with pytest.raises(ValueError, match="different devices"):
            operation(a, a.to_device("cpu"))


def test_sparse_input_may_have_empty_rows_and_int64_indices(device, comm):
    csr = scipy.sparse.random_array((50, 31), density=0.03, format="csr", rng=0)
    csr.indices, csr.indptr = csr.indices.astype(np.int64), csr.indptr.astype(np.int64)
    for sparse in (csr, scipy.sparse.csr_array(csr.shape)):
        a = bs.BlockMatrix.from_scipy(sparse, ([1, 2, 40, 7], [30, 1]), device=device, comm=comm)
        np.testing.assert_array_equal(a.toarray(), sparse.toarray())
