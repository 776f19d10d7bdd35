from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io

import blocksparse as bs
from blocksparse.io import hdf5
from blocksparse.parallel import get_communicator

DATA = Path(__file__).parent / "data"


@pytest.fixture
def directory(tmp_path, comm):
    """One directory that all ranks share."""
    return get_communicator(comm).allgather(tmp_path)[0]


@pytest.fixture
def run_on_root(comm):
    """Calls a function on rank 0 while the other ranks wait."""

    def run_on_root(action):
        ranks = get_communicator(comm)
        ranks.allgather(None)
        with ranks.propagate_errors():
            if ranks.rank == 0:
                action()

    return run_on_root


@pytest.mark.parametrize("fill", [0.0, 0.4])
def test_save_and_load_round_trip_exactly(make_pair, directory, device, comm, fill, monkeypatch):
    monkeypatch.setattr(hdf5, "MAX_BATCH_ENTRIES", 100)
    a, x = make_pair(0, fill=fill)
    bs.save(directory / "a.h5", a)
    for load_comm in (comm, None):
        b = bs.load(directory / "a.h5", device, load_comm)
        np.testing.assert_array_equal(b.toarray(), x)
        assert (b.symmetry, b.dtype, b.nblocks, b.device) == (a.symmetry, a.dtype, a.nblocks, device)
        np.testing.assert_array_equal(b.row_sizes, a.row_sizes)


def test_one_file_stores_several_matrices(factory, make_array, directory):
    x = make_array(np.random.default_rng(0), [2, 5, 1], [4, 3])
    a = factory(x, sizes=([2, 5, 1], [4, 3]))
    with hdf5.writing(directory / "both.h5", factory.placement["comm"]) as file:
        for name, matrix in (("a", a), ("b", a.T)):
            hdf5.write_matrix(file and file.create_group(name), matrix)
    with hdf5.reading(directory / "both.h5", factory.placement["comm"]) as file:
        np.testing.assert_array_equal(hdf5.read_matrix(file["a"], **factory.placement).toarray(), x)
        np.testing.assert_array_equal(hdf5.read_matrix(file["b"], **factory.placement).toarray(), x.T)


def test_version_1_files_are_readable(device, comm):
    x = np.arange(36.0).reshape(6, 6)
    x = x + x.T + 1j * (x - x.T)
    x[:1, 3:] = x[3:, :1] = 0
    a = bs.load(DATA / "version1.h5", device, comm)
    np.testing.assert_array_equal(a.toarray(), x)
    assert a.hermitian and a.row_sizes.tolist() == [1, 2, 3] and a.nblocks == 6


def test_a_failed_save_keeps_the_old_file(factory, directory, monkeypatch):
    a, x = factory.make_hermitian(np.arange(40))
    bs.save(directory / "a.h5", a)

    def raise_disk_full(*arguments):
        raise OSError("the disk is full")

    monkeypatch.setattr(h5py.Dataset, "__setitem__", raise_disk_full)
    with pytest.raises(OSError, match="disk is full"):
        bs.save(directory / "a.h5", 2 * a)
    np.testing.assert_array_equal(bs.load(directory / "a.h5", **factory.placement).toarray(), x)
    assert [path.name for path in directory.iterdir()] == ["a.h5"]
    with pytest.raises(FileNotFoundError, match="no directory"):
        bs.save(directory / "absent" / "a.h5", a)


def edit_attributes(path, **attributes):
    with h5py.File(path, "r+") as file:
        for name, value in attributes.items():
            del file.attrs[name]
            if value is not None:
                file.attrs[name] = value


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-8]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("1 2 3\n" * 500), "not an HDF5 file"),
        (lambda path: edit_attributes(path, version=2), "format version 2"),
        (lambda path: edit_attributes(path, format=None), "no blocksparse matrix"),
        (flip_bit, "corrupt"),
        (Path.unlink, "No such file"),
    ],
)
def test_corrupt_hdf5_files_are_rejected(factory, directory, run_on_root, corrupt, message):
    bs.save(directory / "a.h5", factory.make_hermitian(np.arange(40))[0])
    run_on_root(lambda: corrupt(directory / "a.h5"))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        bs.load(directory / "a.h5", **factory.placement)


@pytest.mark.parametrize(("name", "fill"), [("a.mtx", 0.4), ("a", 0.0), ("a.mtx.gz", 0.4)])
def test_matrix_market_agrees_with_scipy(make_pair, directory, device, comm, name, fill):
    a, x = make_pair(1, fill=fill)
    bs.write_matrix_market(directory / name, a)
    np.testing.assert_array_equal(
        scipy.io.mmread(directory / name, spmatrix=False).toarray().astype(x.dtype), x
    )
    b = bs.read_matrix_market(directory / name, a.row_sizes, device=device, comm=comm)
    np.testing.assert_array_equal(b.toarray().astype(x.dtype), x)
    assert b.symmetry is a.symmetry or not fill


def test_dense_matrix_market_files_are_read_exactly(make_pair, tmp_path, device):
    a, x = make_pair(2)
    scipy.io.mmwrite(tmp_path / "a.mtx", x)
    b = bs.read_matrix_market(tmp_path / "a.mtx", a.row_sizes, device=device)
    np.testing.assert_array_equal(b.toarray().astype(x.dtype), x)


MARKET = "%%MatrixMarket matrix coordinate real symmetric\n% note\n3 3 2\n1 1 1.5\n3 2 -2e-1\n"


@pytest.mark.parametrize(
    "text",
    [
        MARKET,
        MARKET.replace("-2e-1", "-2D-1"),
        MARKET.replace("\n", "\r\n"),
        "\ufeff" + MARKET.replace("\n", "\r\n\r\n"),
        MARKET.upper().replace(" ", "\t").strip(),
    ],
)
def test_matrix_market_accepts_other_spellings(tmp_path, text):
    (tmp_path / "a.mtx").write_text(text, encoding="utf-8")
    a = bs.read_matrix_market(tmp_path / "a.mtx", [1, 2])
    np.testing.assert_array_equal(a.toarray(), [[1.5, 0, 0], [0, 0, -0.2], [0, -0.2, 0]])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3 2 -2e-1\n", "", "truncated"),
        (MARKET, "", "first line"),
        ("3 3 2", "3 3 1", "too long"),
        ("1.5", "1,5", "'1,5'"),
        ("1.5", "1.5.2", "'1.5.2'"),
        ("1.5", "1.5-3", "'1.5-3'"),
        ("1.5", "1.5e", "'1.5e'"),
        ("1.5", "1.5 7", "number of columns"),
        ("1 1 1.5", "1 1.5 2", "out of range"),
        ("3 3 2", "1000000000000 1000000000000 2", "block sizes sum to"),
        ("3 3 2", "3 3 1000000000000", "truncated"),
        ("1 1 1.5", "0 0 1.5", "out of range"),
        ("1 1 1.5", "2 3 -2e-1", "twice"),
        ("real", "complex", "needs 4"),
        ("3 3 2", "4 4 2", "block sizes sum to"),
    ],
)
def test_corrupt_matrix_market_files_are_rejected(tmp_path, old, new, message):
    (tmp_path / "a.mtx").write_text(MARKET.replace(old, new))
    with pytest.raises(ValueError, match=message):
        bs.read_matrix_market(tmp_path / "a.mtx", [1, 2])


@pytest.mark.parametrize("kpoint_suffix", ["", "_K_1"])
def test_cp2k_dumps_are_read_as_hermitian(device, comm, kpoint_suffix):
    """CP2K 2024.2 wrote these for one water molecule: S in full, and the upper triangle of H."""
    paths = [DATA / f"water-{name}_SPIN_1{kpoint_suffix}-1_0.csr" for name in ("KS", "S")]
    h, s = (bs.read_cp2k_csr(path, [4, 1, 1], device=device, comm=comm) for path in paths)
    for matrix, path in zip((h, s), paths, strict=True):
        assert matrix.hermitian and matrix.dtype == (complex if kpoint_suffix else float)
        array = matrix.toarray()
        for row, col, *parts in map(str.split, path.read_text().splitlines()):
            assert array[int(row) - 1, int(col) - 1] == pytest.approx(complex(*map(float, parts)), abs=1e-14)
    assert bs.density_matrix(h, s, 4).density.dot(s) == pytest.approx(4)


def test_real_space_cp2k_dumps_are_read_as_general(tmp_path):
    path = tmp_path / "water-KS_SPIN_1_R_2-1_0.csr"
    path.write_text("1 2 0.5E+000\n")
    np.testing.assert_array_equal(bs.read_cp2k_csr(path, [1, 1]).toarray(), [[0, 0.5], [0, 0]])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:-2], "truncated"),
        (lambda text: text[:-10], "truncated"),
        (lambda text: text[: len(text) * 2 // 3], "truncated"),
        (lambda text: text + text, "twice"),
        (lambda text: text + b"7 7 1.0E+000\n", "out of range"),
        (lambda text: b"", "empty"),
        (lambda text: np.array([16, 1, 1, 0, 1072693248, 16], np.int32).tobytes(), "BINARY F"),
    ],
)
def test_corrupt_cp2k_dumps_are_rejected(tmp_path, corrupt, message):
    (tmp_path / "a.csr").write_bytes(corrupt((DATA / "water-KS_SPIN_1-1_0.csr").read_bytes()))
    with pytest.raises(ValueError, match=message):
        bs.read_cp2k_csr(tmp_path / "a.csr", [4, 1, 1])


def test_spy_plots_the_block_norms(factory):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    a, x = factory.make_chain(12)[0]
    norms = np.linalg.norm(x.reshape(12, 4, 12, 4), axis=(1, 3))
    np.testing.assert_allclose(bs.spy(a, figure.subplots()).get_array(), norms)
    coarse = bs.spy(a, figure.subplots(), pixels=4).get_array()
    np.testing.assert_allclose(coarse, norms.reshape(4, 3, 4, 3).max(axis=(1, 3)))
    assert not bs.spy(0 * a, figure.subplots()).get_array().any()
    figure.draw_without_rendering()
