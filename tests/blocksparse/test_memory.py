"""Storage formats, the memory budget and spilling."""

import contextlib
import copy
import gc
import itertools
import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import blocksparse as bs
from blocksparse.backend import memory, spill
from blocksparse.multiply import congruence, workspace
from blocksparse.multiply.cost_model import Costs
from blocksparse.multiply.product import multiply_congruence
from blocksparse.storage import pattern
from blocksparse.workloads import make_lattice_matrix

EPS = 1e-6
FULL = {"eps": EPS, "precision": "full"}
METHODS = ["tiles", "dense", "direct"]


def get_block_norms(array, sizes):
    offsets = np.cumsum(sizes) - sizes
    return np.sqrt(np.add.reduceat(np.add.reduceat(array.astype(float) ** 2, offsets, 0), offsets, 1))


def make_decaying_array(sizes, seed=0, decades=14):
    """Return a symmetric array whose block norms decay with the distance between random points on a line."""
    rng = np.random.default_rng(seed)
    points = rng.random(len(sizes))
    norms = 10.0 ** (-decades * abs(np.subtract.outer(points, points))) / np.sqrt(np.outer(sizes, sizes))
    scales = np.repeat(np.repeat(norms * (norms > 1e-9), sizes, 0), sizes, 1)
    array = rng.normal(size=scales.shape) * scales
    return (array + array.T) / 2


@pytest.fixture
def make_matrix(device, comm):
    def make_pair(sizes, seed=0, symmetric=True):
        array = make_decaying_array(sizes, seed)
        return bs.BlockMatrix.from_dense(array, sizes, symmetric, device=device, comm=comm), array

    return make_pair


@contextlib.contextmanager
def limit_memory(device, byte_count):
    """Allow `byte_count` above the unspillable memory. Assert that the limit held and that arrays spilled."""
    budget = device.budget
    gc.collect()
    bs.set_memory_limit(1 << 50)  # without a limit, the CPU counts nothing as spillable
    limit = byte_count + budget.used_bytes - budget.count_spillable_bytes()
    bs.set_memory_limit(limit)
    try:
        spilled_before = budget.spilled_bytes
        budget.reserve_bytes(0)
        budget.peak_bytes = budget.used_bytes
        yield
        assert budget.spilled_bytes > spilled_before
        assert budget.peak_bytes <= limit * (1 if device.is_gpu else 1.25)  # NumPy's own arrays count late
    finally:
        bs.set_memory_limit(None)


def measure_peak_bytes(compute):
    gc.collect()
    tracemalloc.start()
    try:
        return compute(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("method", METHODS)
def test_storage_precision_depends_on_the_block_norm(make_matrix, method):
    sizes = [23] * 24
    a, x = make_matrix(sizes)
    rounded = bs.multiply(a, a, EPS, symmetric=True, method=method)
    full = bs.multiply(a, a, EPS, symmetric=True, method=method, precision="full")
    exact = bs.multiply(a, a, symmetric=True, method=method)
    assert rounded.dtype == np.float64 and rounded.toarray().dtype == np.float64
    assert set().union(*a.ranks.allgather(rounded.local.format_codes.tolist())) == {0, 1, 2, 3}
    assert a.ranks.sum(rounded.nbytes) < 0.5 * a.ranks.sum(full.nbytes)
    np.testing.assert_allclose(exact.toarray(), x @ x, rtol=0, atol=1e-14)
    assert a.ranks.sum(full.nbytes) > 4 * full.nnz
    if method != "tiles":  # the same arithmetic, so the difference is the rounding of the storage
        errors = get_block_norms(rounded.toarray() - full.toarray(), sizes)
        assert EPS / 50 < errors.max() <= EPS / 4 and not errors.diagonal().any()
        assert rounded.norm() == pytest.approx(full.norm(), rel=1e-14)
    np.testing.assert_allclose(rounded.norm(), np.linalg.norm(rounded.toarray()), rtol=1e-9)


@pytest.mark.parametrize("peak", [1.0, 1e3])
def test_rounding_is_bounded_for_blocks_with_one_large_entry(device, peak):
    rng, sizes = np.random.default_rng(0), [16] * 40
    x = rng.uniform(-1, 1, (640, 640))
    x[::16, ::16] *= peak
    x *= np.kron(10.0 ** rng.uniform(-9, 3, (40, 40)), np.ones((16, 16)))
    a = bs.BlockMatrix.from_dense(x, sizes, device=device)
    errors = get_block_norms(bs.multiply(a, a.identity_like(), EPS, method="dense").toarray() - x, sizes)
    assert errors[get_block_norms(x, sizes) >= EPS].max() <= EPS / 4


@pytest.mark.parametrize("symmetric", [False, True, "antisymmetric"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_every_operation_reads_encoded_blocks(device, comm, monkeypatch, tmp_path, symmetric, dtype):
    monkeypatch.setattr(pattern, "MAX_UNCOMPRESSED_BLOCKS", 10)
    monkeypatch.setattr(type(device.budget), "MAX_BATCH_BYTES", 40_000)
    sizes = [13, 5, 9] * 6
    array = np.triu(make_decaying_array(sizes), 1).astype(dtype)
    array = array + {False: 0.5, True: 1, "antisymmetric": -1}[symmetric] * array.T
    flat = bs.BlockMatrix.from_dense(array, sizes, symmetric, device=device, comm=comm)
    a = bs.multiply(flat, flat.identity_like(), EPS, symmetric=symmetric, method="dense")
    assert not a.store.is_flat and a.dtype == dtype
    x, vector = a.toarray(), np.random.default_rng(0).normal(size=sum(sizes))
    reference = bs.BlockMatrix.from_dense(x, sizes, symmetric, device=device, comm=comm)

    def put_block(matrix):
        matrix = matrix.copy()
        matrix.put_block(1, 3, np.ones((5, 13)))
        return matrix

    def reload_matrix(matrix):
        path = tmp_path / "a.h5" if comm is None else comm.bcast(tmp_path / "a.h5")
        bs.save(path, matrix)
        return bs.load(path, device, comm)

    operations = [
        *(lambda m: m.T, lambda m: m.H.real, lambda m: -3 * m, lambda m: 2j * m, lambda m: m.shift(0.5)),
        *(lambda m: m + flat, lambda m: flat - m.T, lambda m: m.hadamard(m), lambda m: m.symmetrised()),
        *(lambda m: m.filter(1e-3), lambda m: m.to_general(), lambda m: m.astype(np.complex128)),
        *(lambda m: m.reblock([27] * 6), lambda m: m[7:100, 3:90]),
        *(lambda m: m.scale_rows(vector), lambda m: m.block_diagonal(), lambda m: m.to_device("cpu")),
        *(lambda m: m @ vector, lambda m: vector @ m, lambda m: m @ np.outer(vector, np.arange(13.0) / 13)),
        *(
            lambda m: m.trace(),
            lambda m: m.dot(flat),
            lambda m: m.norm("max"),
            lambda m: m.norm("gershgorin"),
        ),
        *(lambda m: m.diagonal(), lambda m: m.packed([4, 2], [2, 4]), lambda m: m.to_scipy().toarray()),
        *(lambda m: m @ m, lambda m: m.gather(), put_block, reload_matrix),
    ]
    if comm is None:
        operations += [lambda m: np.concatenate([block.ravel() for _, _, block in m.blocks()]), copy.deepcopy]
        operations += [lambda m: pickle.loads(pickle.dumps(m))]
    for operation in operations:
        actual, expected = (
            y.toarray() if isinstance(y := operation(m), bs.BlockMatrix) else device.to_host(y)
            for m in (a, reference)
        )
        np.testing.assert_allclose(actual, expected, rtol=0, atol=100 * np.finfo(dtype).eps)


def test_scalings_and_shifts_share_panels_until_most_is_unused(make_matrix):
    a, _ = make_matrix([23] * 24)
    product = bs.multiply(a, a, EPS, method="dense")
    assert set(product.store.panels.arrays) <= set((2 * product).shift(1.0).store.panels.arrays)
    assert product.filter(0.1).nbytes < product.nbytes / 2
    shifted = product
    for _ in range(30):
        shifted = shifted.shift(1.0)
    assert shifted.nbytes < 2.1 * product.nbytes
    np.testing.assert_allclose(shifted.toarray(), product.toarray() + 30 * np.eye(552), rtol=0, atol=1e-13)


@pytest.mark.parametrize("method", ["auto", *METHODS])
@pytest.mark.parametrize("symmetric", [False, True])
def test_sum_and_shift_are_fused_into_the_product(make_matrix, method, symmetric):
    sizes = [13, 5, 5] * 12
    (a, x), (c, z) = make_matrix(sizes), make_matrix(sizes, 1, symmetric)
    x[:13] = x[:, :13] = 0  # no product reaches the first diagonal block
    a = bs.BlockMatrix.from_dense(x, sizes, True, device=a.device, comm=a.distribution)
    options = {"alpha": -2.0, "shift": 0.75, "symmetric": symmetric, "method": method}
    expected = -2 * x @ x + 0.75 * np.eye(len(x))
    for terms, addend in [({}, 0), ({"c": c, "beta": 3.0}, 3 * z)]:
        actual = bs.multiply(a, a, EPS, **options, **terms).toarray()
        assert get_block_norms(actual - expected - addend, sizes).max() <= 2 * EPS
        assert abs(np.trace(actual - expected - addend)) < EPS
    with pytest.raises(ValueError, match="keep_pattern cannot be combined"):
        bs.multiply(a, a, c=c, keep_pattern=True, shift=1.0)


@pytest.mark.parametrize(
    ("eps", "method"),
    [
        (0.0, "tiles"),
        *((EPS, method) for method in METHODS),
        *(pytest.param(0.0, method, marks=pytest.mark.slow) for method in METHODS[1:]),
    ],
)
def test_a_product_spills_and_gives_the_same_result(make_matrix, device, method, eps):
    sizes = [23] * 42
    a, x = make_matrix(sizes)
    options = {"c": a, "beta": -1.0, "symmetric": True, "method": method}
    square = bs.multiply(a, a, eps, **options)
    expected = bs.multiply(square, a, eps, method=method).toarray()
    del square
    with limit_memory(device, 3_000_000 // a.ranks.size**0.5):
        square = bs.multiply(a, a, eps, **options)
        product, vector = bs.multiply(square, a, eps, method=method), square @ x[0]
    assert get_block_norms(square.toarray() - (x @ x - x), sizes).max() <= 2 * eps + 1e-14
    np.testing.assert_allclose(vector, square.toarray() @ x[0], rtol=0, atol=1e-14)
    # BLAS rounding depends on the panel shape, which can move a block's norm across the filter.
    assert get_block_norms(product.toarray() - expected, sizes).max() <= (2 * eps + 1e-13) * (
        method == "dense"
    )


@pytest.mark.parametrize("sizes", [[23] * 40, [13, 5, 5] * 30])
@pytest.mark.parametrize("has_pattern", [False, True])
def test_congruence_is_streamed_by_row_panel(make_matrix, monkeypatch, sizes, has_pattern):
    (z, x), (h, y) = make_matrix(sizes), make_matrix(sizes, 1)
    monkeypatch.setattr(congruence, "_count_panels", lambda *operands: 5)
    monkeypatch.setattr(Costs, "find_fastest_method", lambda *fills: "tiles")
    monkeypatch.setattr(congruence, "choose_method", lambda *options: "tiles")
    statistics = bs.Statistics()
    result = multiply_congruence(z, h, 1e-9, h if has_pattern else None, "auto", statistics)
    assert result.symmetric and statistics.methods == {"tiles": 2}
    assert not has_pattern or result.nblocks == h.nblocks
    expected = x @ y @ x * ((y != 0) if has_pattern else 1)
    # The first product's error of 2 eps a block passes through the second.
    bound = 2e-9 * (1 + get_block_norms(x, sizes).sum(axis=0).max())
    assert get_block_norms(result.toarray() - expected, sizes).max() <= bound


def test_inverse_sqrt_and_density_are_accurate_under_a_limit(make_matrix, device):
    sizes = [23] * 40
    (s, x), (h, y) = make_matrix(sizes), make_matrix(sizes, 1)
    s, x = (0.3 * s).shift(1.0), 0.3 * x + np.eye(920)
    h, y = h * 0.1, 0.1 * y + np.diag(np.resize([-1.0, 1.0], 920))
    h.set_diagonal(y.diagonal())
    with limit_memory(device, 6_000_000 // s.ranks.size**0.5):
        root, result = bs.inverse_sqrt(s, 1e-7), bs.density_matrix(h, s, 460, eps=1e-7)
    values, vectors = np.linalg.eigh(x)
    expected = (vectors / values**0.5) @ vectors.T
    assert abs(root.toarray() - expected).max() < 1e-6
    assert result.energy == pytest.approx(np.linalg.eigvalsh(expected @ y @ expected)[:460].sum(), abs=1e-5)


def test_an_insufficient_limit_raises_and_preserves_the_operands(make_matrix):
    a, x = make_matrix([23] * 40)
    if a.ranks.size > 1:
        pytest.skip("only some ranks would raise")
    bs.set_memory_limit(20_000)
    try:
        with pytest.raises(bs.OutOfMemoryError, match="under the memory limit of 20,000"):
            bs.multiply(a, a, method="tiles")
    finally:
        bs.set_memory_limit(None)
    np.testing.assert_array_equal(a.toarray(), x)


@pytest.mark.parametrize("limit", [0, -1, np.nan, np.inf, "8 GB"])
def test_invalid_limits_are_rejected(limit):
    with pytest.raises(ValueError, match="positive number of bytes"):
        bs.set_memory_limit(limit)


@pytest.fixture
def mock_cupy():
    cupy, addresses = mock.MagicMock(), itertools.count(1)
    cuda, default_pool = cupy.cuda, cupy.get_default_memory_pool()
    cuda.get_allocator.return_value, default_pool.get_limit.return_value = default_pool.malloc, 0
    cuda.runtime.memGetInfo.return_value = 8_000_000 + memory.GPU_MARGIN_BYTES, 1 << 40
    cuda.runtime.memPoolGetAttribute.return_value = 0
    cuda.malloc_async.side_effect = lambda size: mock.Mock(ptr=next(addresses))
    return cupy


def test_the_gpu_budget_recycles_freed_arrays_until_their_memory_is_needed(mock_cupy):
    memory.GpuBudget(mock_cupy)
    allocate, free = mock_cupy.cuda.PythonFunctionAllocator.call_args.args
    address = allocate(100_000, 0)
    free(address, 0)
    assert allocate(100_000, 0) == address
    assert allocate(100_000, 0) != address
    free(address, 0)
    free(allocate(7_850_000, 0), 0)
    assert allocate(100_000, 0) != address


def test_the_gpu_budget_counts_cupys_allocations_against_the_limit(mock_cupy):
    cuda, default_pool = mock_cupy.cuda, mock_cupy.get_default_memory_pool()
    budget = memory.GpuBudget(mock_cupy)
    allocate, free = cuda.PythonFunctionAllocator.call_args.args
    cuda.set_allocator.call_args.args[0](100)
    default_pool.malloc.assert_called_once_with(100)
    address = allocate(5_000_000, 0)
    with pytest.raises(MemoryError, match=r"4,000,000 bytes: 3,000,000 are available$"):
        allocate(4_000_000, 0)
    free(address, 0)
    bs.set_memory_limit(1_000_000)
    try:
        with pytest.raises(MemoryError, match="under the memory limit of 1,000,000"):
            allocate(2_000_000, 0)
    finally:
        bs.set_memory_limit(None)
    assert (budget.used_bytes, budget.get_peak_bytes()) == (0, 5_000_000)


def test_a_fragmented_gpu_pool_is_trimmed_before_anything_spills(mock_cupy):
    cuda = mock_cupy.cuda
    cuda.runtime.CUDARuntimeError = RuntimeError
    cuda.malloc_async.side_effect = [MemoryError, mock.Mock(ptr=1), MemoryError, MemoryError]
    memory.GpuBudget(mock_cupy)
    allocate, _ = cuda.PythonFunctionAllocator.call_args.args
    assert allocate(100_000, 0) == 1
    cuda.runtime.memPoolTrimTo.assert_called_once()
    with pytest.raises(MemoryError, match="200,000 bytes with 100,000 in use"):
        allocate(200_000, 0)


def test_smaller_arrays_are_spilled_if_a_large_one_does_not_fit(monkeypatch):
    budget = memory.CpuBudget()
    monkeypatch.setattr(budget.spill_storage, "_get_unmapped_bytes", lambda: 250_000)
    monkeypatch.setattr(memory, "_limit", 600_000)
    arrays = [memory.SpillableArray(budget, np.ones(size, np.int8)) for size in (300_000, 100_000, 100_000)]
    budget.reserve_bytes(280_000)
    assert [array.is_spilled for array in arrays] == [False, True, True]
    with pytest.raises(MemoryError, match="cannot spill 300,032 bytes"):
        budget.reserve_bytes(500_000)


def test_spill_storage_reuses_and_merges_extents(device, monkeypatch):
    monkeypatch.setattr(spill, "MIN_SLAB_BYTES", 1 << 16)
    storage, rng, arrays = type(device.budget.spill_storage)(), np.random.default_rng(0), {}
    for step in range(300):
        arrays[step] = storage.allocate(int(rng.integers(1, 3000)), np.int32)
        arrays[step].fill(step)
        if len(arrays) > 10:
            value = int(rng.choice(list(arrays)))
            assert bool((arrays.pop(value) == value).all())
    assert storage.mapped_bytes <= 1 << 18
    device.synchronize()
    arrays.clear()
    storage.release_unused_slabs()
    assert storage.mapped_bytes == 0


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("tiles", {"eps": EPS}),
        ("dense", {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("tiles", {}), ("dense", {"eps": EPS}), ("tiles", FULL), ("dense", FULL)]
        ),
    ],
    ids=str,
)
def test_the_peak_memory_of_a_product_is_close_to_its_result(monkeypatch, comm, method, options):
    if comm is not None:
        pytest.skip("halos add to the peak memory")
    monkeypatch.setattr(workspace, "MIN_CPU_BYTES", 1 << 20)  # scaled down with the product
    a = make_lattice_matrix(5, 16, device="cpu")
    bs.multiply(a, a, method=method, **options)  # compiles
    product, peak = measure_peak_bytes(lambda: bs.multiply(a, a, method=method, **options))
    assert peak <= 1.25 * 8 * product.nnz


def test_inverse_sqrt_needs_less_memory_than_float64_iterates(monkeypatch, comm):
    if comm is not None:
        pytest.skip("halos add to the peak memory")
    monkeypatch.setattr(workspace, "MIN_CPU_BYTES", 1 << 20)
    sizes = [23] * 100
    s = bs.BlockMatrix.from_dense(np.eye(2300) + 0.2 * make_decaying_array(sizes), sizes, True, device="cpu")
    bs.inverse_sqrt(s, EPS)  # compiles
    root, peak = measure_peak_bytes(lambda: bs.inverse_sqrt(s, EPS))
    assert peak <= 3.5 * 8 * root.nnz / 2
