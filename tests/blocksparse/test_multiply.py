import functools
import gc
import itertools
import tracemalloc
import weakref

import numpy as np
import pytest
import scipy.sparse

import blocksparse as bs
from blocksparse.backend import MemoryBudget, staging
from blocksparse.multiply import panel_source, workspace
from blocksparse.multiply.methods import blockwise
from blocksparse.multiply.methods.tiled import tiling
from blocksparse.multiply.methods.tiled.packing import Formats, Layout, Rounding, TiledOperand
from blocksparse.multiply.methods.tiled.parameters import CpuParameters, GpuParameters
from blocksparse.parallel.locality import Graph, build_neighbour_graph
from blocksparse.storage.encoded import to_encoded
from blocksparse.workloads import make_lattice_matrix

METHODS = ["tiles", "dense", "direct", "blas"]
BLOCK_SIZES = [(23,), (13, 5, 5), (1, 4, 5, 9, 13, 17, 26), (32,), (3, 40, 70), (2,), (16,)]


def get_block_norms(array, rows, cols):
    max_entry = np.abs(array).max(initial=0) or 1.0
    squares = np.abs(array / max_entry).astype(float) ** 2
    for axis, sizes in enumerate((rows, cols)):
        squares = np.add.reduceat(squares, np.cumsum(sizes) - sizes, axis=axis)
    return max_entry * np.sqrt(squares)


def expand_per_block(per_block, rows, cols):
    return np.repeat(np.repeat(per_block, rows, axis=0), cols, axis=1)


def make_decaying_array(rng, rows, cols, row_positions, col_positions, dtype="float64"):
    """Return blocks whose norms decay over nine decades with the distance between points on a line."""
    distances = abs(np.subtract.outer(row_positions, col_positions))
    norms = 10.0 ** (-12 * distances) * (distances < 0.75) * (rng.random(len(rows)) > 0.1)[:, None]
    shape = sum(rows), sum(cols)
    entries = rng.normal(size=shape) + (1j * rng.normal(size=shape) if "complex" in dtype else 0)
    return (entries * expand_per_block(norms / np.sqrt(np.outer(rows, cols)), rows, cols)).astype(dtype)


def multiply_with_dbcsr_filter(x, y, sizes, eps):
    """Return the product under DBCSR's filter rule, evaluated block by block."""
    rows, inner, cols = sizes
    x_norms, y_norms = get_block_norms(x, rows, inner), get_block_norms(y, inner, cols)
    thresholds = eps / np.maximum((x_norms > 0).sum(1), 1)
    total = np.zeros((len(x), y.shape[1]), x.dtype)
    for k, (start, size) in enumerate(zip(np.cumsum(inner) - inner, inner, strict=True)):
        mask = np.outer(x_norms[:, k], y_norms[k]) >= thresholds[:, None]
        total += x[:, start : start + size] @ y[start : start + size] * expand_per_block(mask, rows, cols)
    return total * expand_per_block(get_block_norms(total, rows, cols) >= eps, rows, cols)


@pytest.fixture
def make_matrix(device, comm):
    return functools.partial(bs.BlockMatrix.from_dense, device=device, comm=comm)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(MemoryBudget, "get_workspace_bytes", lambda budget: 1_500_000)
    monkeypatch.setattr(workspace, "MAX_PAIRS", {"cpu": 100, "gpu": 100})
    monkeypatch.setattr(blockwise, "PAIRS_PER_BATCH", 3000)
    monkeypatch.setattr(panel_source, "PANEL_BYTES", {"cpu": 10_000, "gpu": 10_000})


@pytest.mark.parametrize(
    "seed", [*range(7), *(pytest.param(x, marks=pytest.mark.slow) for x in range(7, 14))]
)
def test_block_errors_are_within_twice_eps(make_matrix, seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(12, 36, 3) if seed % 2 else [30] * 3
    counts = np.multiply(counts, 5 if BLOCK_SIZES[seed % 7] == (2,) else 1)
    sizes = [rng.choice(BLOCK_SIZES[seed % 7], count) for count in counts]
    positions = [rng.random(count) for count in counts]
    if seed % 2 == 0:
        sizes, positions = sizes[:1] * 3, positions[:1] * 3
    scales = 10.0 ** rng.uniform(-30, 30, 2)
    x = scales[0] * make_decaying_array(rng, sizes[0], sizes[1], positions[0], positions[1])
    y = scales[1] * make_decaying_array(rng, sizes[1], sizes[2], positions[1], positions[2])
    eps, transposes = 1e-6 * scales.prod(), (rng.random(2) < 0.5).tolist()
    a, b = make_matrix(x, sizes[:2]), make_matrix(y, sizes[1:])
    a, b = a.T if transposes[0] else a, b.T if transposes[1] else b
    exact = x @ y
    max_error = 1.1 * np.linalg.norm((multiply_with_dbcsr_filter(x, y, sizes, eps) - exact) / eps)
    for method, precision in [("tiles", "full"), *itertools.product(METHODS, ["auto"])]:
        statistics = bs.Statistics()
        options = {
            "transpose_a": transposes[0],
            "transpose_b": transposes[1],
            "method": method,
            "precision": precision,
        }
        result = bs.multiply(a, b, eps, statistics=statistics, **options).toarray()
        assert get_block_norms(result - exact, sizes[0], sizes[2]).max() <= 2 * eps
        assert np.linalg.norm((result - exact) / eps) <= max_error
        norms = get_block_norms(result, sizes[0], sizes[2])
        assert (norms[norms > 0] >= eps).all()
        low_precision_count = a.ranks.sum(statistics.low_precision_products)
        if (method, precision) != ("tiles", "auto"):
            assert low_precision_count == 0
        elif sizes[0].max() > 2:  # a tile of 16 unrelated tiny blocks is never below the threshold
            assert low_precision_count > 0
        unfiltered = bs.multiply(a, b, **options).toarray()
        assert (abs(unfiltered - exact) <= 1e-13 * (abs(x) @ abs(y))).all()


@pytest.mark.parametrize("method", ["auto", *METHODS])
def test_products_of_every_dtype_and_symmetry_match_numpy(make_pair, method):
    (a, x), (b, y) = make_pair(0), make_pair(1)
    tolerance = make_pair.tolerance * 10
    product = bs.multiply(a, b, method=method)
    assert product.dtype == a.dtype
    np.testing.assert_allclose(product.toarray(), x @ y, atol=tolerance, rtol=0)
    gram = bs.multiply(a, a, transpose_b="adjoint", symmetric="hermitian", alpha=-0.5, method=method)
    assert gram.hermitian
    np.testing.assert_allclose(gram.toarray(), -0.5 * x @ x.conj().T, atol=tolerance, rtol=0)
    np.testing.assert_array_equal(gram.toarray(), gram.toarray().conj().T)
    complex_sum = bs.multiply(a, b, alpha=2j, beta=3.0, c=a, method=method)
    np.testing.assert_allclose(complex_sum.toarray(), 2j * x @ y + 3 * x, atol=2 * tolerance, rtol=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("choices", "dtype"), [((13, 5, 5), "float64"), ((3, 40), "float64"), ((4, 9), "complex128")]
)
def test_adding_to_c_and_keeping_its_pattern_meet_the_bound(
    make_matrix, make_array, small_batches, method, symmetric, choices, dtype
):
    rng = np.random.default_rng(3)
    sizes, positions = rng.choice(choices, 40), rng.random(40)
    x = make_decaying_array(rng, sizes, sizes, positions, positions, dtype)
    x += x.T
    z = 1e-5 * make_array(rng, sizes, fill=0.1, symmetric=symmetric)
    a, c = make_matrix(x, sizes, True), make_matrix(z, sizes, symmetric)
    options = {"alpha": 30.0, "beta": -2.0, "c": c, "symmetric": symmetric, "method": method}
    exact = 30 * x @ x - 2 * z
    assert get_block_norms(bs.multiply(a, a, 1e-6, **options).toarray() - exact, sizes, sizes).max() <= 2e-6
    restricted_sum = bs.multiply(a, a, 1e-6, keep_pattern=True, **options)
    assert restricted_sum.nblocks == c.nblocks
    assert get_block_norms(restricted_sum.toarray() - exact * (z != 0), sizes, sizes).max() <= 1e-6


@pytest.mark.parametrize("method", ["auto", *METHODS])
@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_non_finite_values_are_never_filtered(make_matrix, method, non_finite):
    x, y = np.eye(60) * 1e-12, np.eye(60) * 1e-12
    x[7, 42] = non_finite
    with np.errstate(invalid="ignore"):
        for left, right in ((x, y), (y, x)):
            result = bs.multiply(
                make_matrix(left, [5] * 12), make_matrix(right, [5] * 12), 1e-3, method=method
            ).toarray()
            assert not np.isfinite(result[7, 42])


@pytest.mark.parametrize("scales", [(1e-200, 1e200), (1e150, 1e150), (1e-150, 1e-150)])
def test_products_are_accurate_at_extreme_scales(make_matrix, make_array, scales):
    x = make_array(np.random.default_rng(0), [23] * 6)
    unit = scales[0] * scales[1]
    for eps in (0.0, 1e-6 * unit):
        result = bs.multiply(
            make_matrix(x * scales[0], [23] * 6), make_matrix(x * scales[1], [23] * 6), eps, method="tiles"
        )
        np.testing.assert_allclose(result.toarray() / unit, x @ x, atol=1e-12, rtol=0)


def test_a_small_block_times_a_nan_or_a_huge_block_uses_full_precision(make_matrix):
    rng = np.random.default_rng(2)
    x, y = rng.normal(size=(2, 115, 115)) * 1e-9
    x[:23, :23] *= 1e9
    y[23:46, 92:] *= 1e13
    sizes, eps = [23] * 5, 1e-12
    result = bs.multiply(make_matrix(x, sizes), make_matrix(y, sizes), eps, method="tiles").toarray()
    assert get_block_norms(result - x @ y, sizes, sizes)[1:].max() <= 2 * eps
    y[50, 50] = np.nan
    result = bs.multiply(make_matrix(x, sizes), make_matrix(y, sizes), 1e-3, method="tiles").toarray()
    assert np.isnan(result[:, 50]).all() and np.isfinite(result[:, :46]).all()


def test_a_low_precision_pair_doubles_the_significant_digits(make_array):
    """The GPU's tile layout, produced on the CPU by the same kernel."""
    x = make_array(np.random.default_rng(0), [13], fill=1.0)
    blocks = bs.BlockMatrix.from_dense(x, [13], device="cpu").local
    axis = tiling.Tiling(blocks.row_blocking, 16, Graph.from_node_count(1), np.zeros(1, np.int64))
    formats = Formats(Layout(16, 4), Layout(13, 8), np.float32, 15, Rounding(1, 0), Rounding(1, 0))

    def pack_operand(min_fp64_norm):
        operand = TiledOperand(to_encoded(blocks), axis, axis, formats, 2.0, min_fp64_norm)
        return operand.pack_tiles(operand.all_tiles, operand.blocks, blocks.device.allocate)

    packed, tile = pack_operand(0.0), np.pad(x, (0, 3))
    np.testing.assert_array_equal(np.hstack(packed.fp64.reshape(4, 16, 4)), tile)
    high_part, low_part = (
        np.hstack(part.reshape(2, 13, 8)) for part in (packed.low_precision, packed.remainders)
    )
    np.testing.assert_array_equal(high_part, np.float32(2 * tile[:13]))
    np.testing.assert_allclose(high_part.astype(float) + low_part, 2 * tile[:13], rtol=2.0**-48, atol=0)
    assert not len(pack_operand(1.01 * np.linalg.norm(x)).fp64)


def test_staged_transfers_round_trip(device):
    array = np.random.default_rng(0).random((3, staging.MIN_STAGED_BYTES // 8 + 77))
    for expected in array, array.T, array[1] * 1j:
        on_device = device.asarray(expected)
        np.testing.assert_array_equal(device.to_host(2 * on_device), 2 * expected, strict=True)


@pytest.mark.parametrize("unit", [1.0, 1e-290, 1e290])
def test_small_products_keep_the_same_blocks_as_large_ones(make_matrix, make_array, unit):
    rng, rows, inner, cols = np.random.default_rng(1), [3, 1, 7, 2], [4, 4, 1], [2, 9, 1, 1, 5]
    a = make_matrix(unit * make_array(rng, rows, inner, 0.6), (rows, inner))
    b = make_matrix(make_array(rng, inner, cols, 0.5), (inner, cols))
    counts = set()
    for eps in (0.0, 3 * unit, 1e3 * unit):
        auto_result, dense_result = (
            bs.multiply(a, b, eps, alpha=-2.0, method=method) for method in ("auto", "dense")
        )
        assert auto_result.nblocks == dense_result.nblocks
        np.testing.assert_allclose(
            auto_result.toarray() / unit, dense_result.toarray() / unit, atol=1e-13, rtol=0
        )
        counts.add(auto_result.nblocks)
    assert len(counts) == 3 and max(counts) < 20


def test_one_huge_block_does_not_underflow_the_small_ones(make_matrix):
    rng = np.random.default_rng(1)
    sizes = [23] * 8
    x, y = rng.normal(size=(2, 184, 184)) * 1e-4
    x[:23, :23] *= 1e20
    y[:23] = 0
    result = bs.multiply(make_matrix(x, sizes), make_matrix(y, sizes), 1e-7, method="tiles")
    assert get_block_norms(result.toarray() - x @ y, sizes, sizes).max() <= 2e-7


def test_biased_rounding_stays_within_the_error_bound(make_matrix):
    sizes, eps = [32] * 24, 1e-6
    for norm in np.sqrt(eps / 24) * 2.0 ** np.arange(3, 13):
        x = np.full((768, 768), 2.0 ** np.round(np.log2(norm / 32)) * (1 + 2.0**-11 - 2.0**-22 - 2.0**-24))
        result = bs.multiply(make_matrix(x, sizes), make_matrix(x, sizes), eps, method="tiles")
        assert get_block_norms(result.toarray() - x @ x, sizes, sizes).max() <= eps


@pytest.mark.parametrize("method", ["auto", *METHODS])
def test_empty_products_have_no_blocks(make_matrix, method):
    zero, corner = make_matrix(np.zeros((9, 9)), [4, 5]), make_matrix(np.eye(9, k=8), [4, 5])
    for a, b in ((zero, corner), (corner, zero), (corner, corner)):
        assert bs.multiply(a, b, method=method).nblocks == 0
    assert bs.multiply(corner, corner.T, eps=10.0, method=method).nblocks == 0
    assert bs.multiply(corner, corner.T, alpha=0, c=corner, method=method).toarray()[0, 8] == 1
    flat = make_matrix(np.zeros((9, 0)), ([4, 5], []))
    assert bs.multiply(flat, flat.T, method=method).shape == (9, 9)


@pytest.fixture
def chain_pair(make_matrix):
    rng = np.random.default_rng(5)
    sizes, positions = [13, 5, 5] * 40, rng.random(40).repeat(3)
    x = make_decaying_array(rng, sizes, sizes, positions, positions)
    return make_matrix(x + x.T, sizes, True), x + x.T


def test_results_are_bitwise_reproducible_for_any_batch_size(chain_pair, request):
    a, _ = chain_pair
    expected = bs.multiply(a, a, 1e-6, method="tiles").toarray()
    np.testing.assert_array_equal(bs.multiply(a.copy(), a, 1e-6, method="tiles").toarray(), expected)
    request.getfixturevalue("small_batches")
    np.testing.assert_array_equal(bs.multiply(a, a, 1e-6, method="tiles").toarray(), expected)


def test_products_reuse_their_tiling_unless_the_rows_are_permuted(device, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        tiling, "build_neighbour_graph", lambda *x: graphs.append(0) or build_neighbour_graph(*x)
    )
    multiply = functools.partial(bs.multiply, eps=1e-3, method="tiles")
    order = np.random.default_rng(0).permutation(300)
    chain = scipy.sparse.diags_array([0.01, 1.0, 0.01], offsets=[-1, 0, 1], shape=(300, 300))
    a, permutation = (
        bs.BlockMatrix.from_scipy(scipy.sparse.kron(x, np.eye(13)), [13] * 300, device=device)
        for x in (chain, scipy.sparse.eye_array(300, format="csr")[order])
    )
    square = multiply(a, a)
    expected = multiply(square + a, square.T).to_scipy()
    permuted = multiply(multiply(permutation, a), permutation.T)
    assert len(graphs) == 2  # of `a`, and of the product that has only its rows permuted
    multiply(permuted, permuted)
    assert len(graphs) == 3
    assert (multiply(square + a, square.T).to_scipy() != expected).nnz == 0


def test_the_cached_index_does_not_keep_a_matrix_alive(make_matrix):
    a = make_matrix(np.eye(46), [23] * 2)
    c = make_matrix(1j * np.eye(46), [23] * 2)
    stores = [weakref.ref(x.store) for x in (a, c)]
    bs.multiply(a, a, c=c, beta=0.0, keep_pattern=True, method="tiles")
    del a, c
    assert [store() for store in stores] == [None, None]


def test_square_and_rectangular_operands_can_be_chained(chain_pair, make_matrix):
    a, x = chain_pair
    y = np.random.default_rng(0).normal(size=(len(x), 24 * 9))
    b, multiply = make_matrix(y, (a.row_sizes, [24] * 9)), functools.partial(bs.multiply, method="tiles")
    left = multiply(a, b)
    gram = multiply(b, left, transpose_a=True, symmetric=True)
    result = multiply(multiply(gram, left, transpose_b=True), a, c=left.T)
    expected = y.T @ x @ y @ y.T @ x @ x + y.T @ x
    np.testing.assert_allclose(result.toarray(), expected, rtol=0, atol=1e-13 * abs(expected).max())


def test_only_the_tiles_of_significant_products_are_packed(chain_pair, monkeypatch):
    a, x = chain_pair
    if a.ranks.size > 1:
        pytest.skip("A is packed once for all panels of B")
    tile_counts, pack_tiles = [], TiledOperand.pack_tiles

    def count_tiles(operand, selection, *arguments):
        tile_counts.append(selection.fp64_count + selection.low_precision_count)
        return pack_tiles(operand, selection, *arguments)

    monkeypatch.setattr(TiledOperand, "pack_tiles", count_tiles)
    y = np.zeros_like(x)
    y[:13, :13] = 1e-5
    b = bs.BlockMatrix.from_dense(y, a.row_sizes, device=a.device)
    result = bs.multiply(a, b, 1e-6, method="tiles").toarray()
    assert get_block_norms(result - x @ y, a.row_sizes, a.row_sizes).max() <= 2e-6
    assert tile_counts[0] < 40 and tile_counts[1] == 1  # of the 40 x 40 tiles of A, a part of one column


@pytest.mark.parametrize("large_count", [1, 4, 20])
def test_skipped_and_rounded_products_share_the_error_bound(make_matrix, large_count):
    """All errors have one sign: products are just under the threshold, negligible, or rounded down."""
    count, eps = 40, 1e-6
    for small_count, norm in itertools.product((0, count - large_count), 2.0 ** np.arange(-12, 0, 2)):
        entries = np.full(count, 1e-9)
        entries[large_count : large_count + small_count] = 0.99 * np.sqrt(eps / count) / 16
        entries[:large_count] = norm / 16 * (1 + 2.0**-11 - 2.0**-22 - 2.0**-24)
        x = np.tile(entries.repeat(16), (256, 1))
        a, b = make_matrix(x, ([16] * 16, [16] * count)), make_matrix(x.T, ([16] * count, [16] * 16))
        result = bs.multiply(
            a,
            b,
            eps,
            c=make_matrix(np.ones((256, 256)), [16] * 16),
            beta=0.0,
            keep_pattern=True,
            method="tiles",
        )
        assert get_block_norms(result.toarray() - x @ x.T, [16] * 16, [16] * 16).max() <= eps


def test_a_symmetric_result_halves_the_flops(chain_pair):
    a, _ = chain_pair
    general, symmetric = bs.Statistics(), bs.Statistics()
    bs.multiply(a, a, 1e-6, method="tiles", statistics=general)
    bs.multiply(a, a, 1e-6, method="tiles", statistics=symmetric, symmetric=True)
    total = a.ranks.sum
    assert total(symmetric.flops) < 0.55 * total(general.flops)
    assert total(symmetric.products + symmetric.skipped_products) == total(
        general.products + general.skipped_products
    )


@pytest.mark.parametrize("index", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 2))])
def test_non_default_kernel_parameters_meet_the_error_bound(chain_pair, device, index):
    a, x = chain_pair
    choices = [CpuParameters(16, 1, 2, 1, False, 1), CpuParameters(32, 2, 8, 32), CpuParameters(24, 3, 32)]
    if device.is_gpu:
        choices = [
            GpuParameters(16, 16, 2, 1, 2, False, 16, 2, 1, 1, 1, 1),
            GpuParameters(24, 16, 4, 1, 1, False, 16, 2),
            GpuParameters(32, 16, 2, 1, 1, True, 16, 2),
        ]
    result = bs.multiply(a, a, 1e-6, method="tiles", parameters=choices[index])
    assert get_block_norms(result.toarray() - x @ x, a.row_sizes, a.row_sizes).max() <= 2e-6


def test_the_cheapest_method_is_selected(device, make_array):
    def get_methods(array, sizes):
        a, statistics = bs.BlockMatrix.from_dense(array, sizes, device=device), bs.Statistics()
        bs.multiply(a, a, statistics=statistics)
        return list(statistics.methods)

    rng = np.random.default_rng(0)
    assert get_methods(rng.normal(size=(460, 460)), [23] * 20) == ["dense"]
    if not device.is_gpu:
        assert get_methods(make_array(rng, [1] * 1500, fill=0.002), [1] * 1500) == ["direct"]
        assert get_methods(make_array(rng, [23] * 100, fill=0.1), [23] * 100) == ["tiles"]
        assert get_methods(make_array(rng, [300] * 8, fill=0.25), [300] * 8) == ["blas"]


def test_out_of_memory_reports_the_size_and_preserves_the_operands(device):
    count = 2_000_000 // 1000
    column = bs.BlockMatrix.from_dense(np.ones((1000 * count, 1)), ([1000] * count, [1]), device=device)
    with pytest.raises(bs.OutOfMemoryError, match=r"32,000,000,000,000 bytes"):
        bs.multiply(column, column, transpose_b=True, method="dense")
    assert column.dot(column) == 1000 * count


def test_invalid_arguments_raise(make_matrix):
    a, b = make_matrix(np.eye(4), [1, 3]), make_matrix(np.eye(4), [2, 2])
    for options, message in [
        ({"b": b}, "inner block sizes"),
        ({"b": make_matrix(np.eye(3), [3])}, "shapes"),
        ({"b": a, "precision": "half"}, "precision"),
        ({"b": a, "eps": np.nan}, "eps"),
        ({"b": a, "beta": 1.0}, "need the matrix c"),
        ({"b": a, "c": b}, "c has the block sizes"),
        ({"b": a, "transpose_a": "T"}, "transpose"),
    ]:
        with pytest.raises(ValueError, match=message):
            bs.multiply(a, **options)


def test_repeated_products_do_not_leak_memory(chain_pair, device):
    a, _ = chain_pair

    def get_used_bytes():
        if device.is_gpu:
            return device.budget.used_bytes + device.xp.get_default_memory_pool().used_bytes()
        return tracemalloc.get_traced_memory()[0]

    bs.multiply(a, a, 1e-6, method="tiles")
    tracemalloc.start()
    gc.disable()  # a reference cycle would keep arrays alive until the next collection
    try:
        initial_bytes = get_used_bytes()
        for _ in range(25):
            bs.multiply(a, a, 1e-6, method="tiles", symmetric=True)
        assert get_used_bytes() - initial_bytes < a.nnz
    finally:
        gc.enable()
        tracemalloc.stop()


@pytest.mark.slow
def test_products_support_more_than_2_to_the_31_entries(device):
    if device.get_total_memory() < 70e9:
        pytest.skip("needs 70 GB")
    device.avoid_fragmentation()
    a = make_lattice_matrix(17, 32, device=device)
    assert a.nnz > 2**31
    shift_matrix = bs.BlockMatrix.from_scipy(
        scipy.sparse.eye_array(a.shape[0], k=-32) * 2.0, a.row_sizes, device=device
    )
    vector = np.random.default_rng(0).normal(size=a.shape[0])
    for left, right in ((a, shift_matrix), (shift_matrix, a)):
        result = bs.multiply(left, right, method="tiles")
        assert result.nnz > 2**31
        np.testing.assert_allclose(result @ vector, left @ (right @ vector), rtol=0, atol=1e-12)
        del result
