"""A corrupt matrix file, checkpoint or tuning table is read correctly, or the error names the file."""

import gzip
import random
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

import blocksparse as bs
from autotune import database
from blocksparse.multiply.tuning_table import SHIPPED_TABLE_PATH, TuningFileError
from lsdft.errors import InputError
from lsdft.io import checkpoint

TESTS = Path(__file__).parent
TOKENS = [
    *("", "0", "-1", "1e12", "1000000000000", "1e999", "nan", "1,5", "9" * 30, "\0", "é", "%", "\n", "["),
    *("{}", "null", "array", "pattern", "complex", "hermitian", "skew-symmetric", '"x"', "true"),
]
MATRIX_TEXTS = {
    "sparse": "%%MatrixMarket matrix coordinate real symmetric\n% a\n3 3 3\n1 1 1.5D-3\n3 1 -2d0\n3 3 4\n",
    "array": "%%MatrixMarket matrix array real symmetric\n3 3\n1.5e-3\n0\n-2\n0\n0\n4\n",
    "csr": "1 1 1.5D-03\n1 3 -2.0D+00\n3 3 4.0D+00\n",
}
ENTRIES = [[1.5e-3, 0, -2], [0, 0, 0], [-2, 0, 4]]


@pytest.fixture(params=[100, pytest.param(300, marks=pytest.mark.slow)])
def count(request):
    """The number of mutants."""
    return request.param


def mutate_tokens(text, count):
    """Yield `count` copies of `text`, each with one or two tokens or separators replaced."""
    rng = random.Random(text)
    for _ in range(count):
        tokens = re.split(r"([\s,:]+)", text)
        for _ in range(rng.randint(1, 2)):
            tokens[rng.randrange(len(tokens))] = rng.choice([rng.choice(tokens), rng.choice(TOKENS)])
        yield "".join(tokens).encode()


def flip_bits(data, count):
    """Yield `count` copies of `data`, each with one bit flipped or, one time in ten, truncated."""
    rng = random.Random(len(data))
    for _ in range(count):
        offset = rng.randrange(len(data))
        tail = bytes([data[offset] ^ 1 << rng.randrange(8)]) + data[offset + 1 :]
        yield data[:offset] + tail * (rng.random() < 0.9)


def read_mutants(path, mutants, read_file, error_type):
    """Return (mutant, result) for the accepted mutants. Each error must give `path` and a cause."""
    results = []
    for mutant in mutants:
        path.write_bytes(mutant)
        try:
            results.append((mutant, read_file(path)))
        except error_type as error:
            assert str(path) in str(error), mutant
            assert len(str(error).replace(str(path), "").split()) >= 5, error
    return results


def read_text_matrix(path):
    reader = bs.read_cp2k_csr if path.name.startswith("csr") else bs.read_matrix_market
    return reader(path, [2, 1], device="cpu").toarray()


def parse_reference_matrix(text):
    """Parse a real 3 x 3 matrix with stored triangle, independently of the readers."""
    lines = text.lower().strip().split("\n")
    rows = [tokens for line in lines if (tokens := line.partition("%")[0].replace("d", "e").split())]
    table = [list(map(float, row)) for row in rows[lines[0].startswith("%%") :]]
    if "array" in lines[0]:
        table = [(i + 1, j + 1, x) for j, i, (x,) in zip(*np.triu_indices(3), table, strict=True)]
    is_upper_or_declared = lines[0].startswith("%%") or all(row[0] <= row[1] for row in table)
    matrix = np.zeros((3, 3))
    for i, j, value in table:
        if is_upper_or_declared:
            matrix[int(j) - 1, int(i) - 1] = value
        matrix[int(i) - 1, int(j) - 1] = value
    return matrix


@pytest.mark.parametrize("layout", MATRIX_TEXTS)
def test_a_mutated_text_matrix_has_the_entries_of_its_file(tmp_path, layout, count):
    text = MATRIX_TEXTS[layout]
    assert parse_reference_matrix(text).tolist() == ENTRIES
    mutants = [text.encode(), *mutate_tokens(text, count)]
    results = read_mutants(tmp_path / layout, mutants, read_text_matrix, ValueError)
    assert results[0][0] == text.encode() and 1 / 15 < len(results) / count < 2 / 3
    for mutant, matrix in results:
        np.testing.assert_array_equal(matrix, parse_reference_matrix(mutant.decode()), err_msg=str(mutant))


@pytest.mark.parametrize("layout", MATRIX_TEXTS)
def test_a_flipped_bit_never_changes_a_compressed_matrix(tmp_path, layout):
    mutants = flip_bits(gzip.compress(MATRIX_TEXTS[layout].encode(), mtime=0), 100)
    results = read_mutants(tmp_path / f"{layout}.gz", mutants, read_text_matrix, ValueError)
    assert 0 < len(results) < 30
    assert all(matrix.tolist() == ENTRIES for _, matrix in results)


def test_a_flipped_bit_never_changes_a_saved_matrix(tmp_path, count):
    path = tmp_path / "a.h5"
    bs.save(path, bs.BlockMatrix.from_dense(ENTRIES, [2, 1], True, device="cpu"))
    mutants = flip_bits(path.read_bytes(), count)
    results = read_mutants(path, mutants, lambda x: bs.load(x, "cpu"), ValueError)
    assert 0 < len(results) < 0.9 * count
    assert all(matrix.toarray().tolist() == ENTRIES for _, matrix in results)


@pytest.mark.parametrize("name", ["row_sizes", "rows", "data"])
def test_a_matrix_file_that_declares_too_many_entries_is_rejected(tmp_path, name):
    bs.save(tmp_path / "a.h5", bs.BlockMatrix.from_dense(ENTRIES, [2, 1], device="cpu"))
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        del file[name]
        file.create_dataset(name, (10**12,), np.int64, chunks=(1000,))
    with pytest.raises(ValueError, match="1000000000000 entries"):
        bs.load(tmp_path / "a.h5")


def test_a_flipped_bit_never_changes_the_cell_of_a_checkpoint(tmp_path, count):
    source = TESTS / "lsdft" / "data" / "checkpoint-version1.h5"
    with h5py.File(source) as file:
        expected = file["density/cell"][...], file["density/origin"][...]
    mutants = flip_bits(source.read_bytes(), count // 2)
    results = read_mutants(tmp_path / "a.h5", mutants, checkpoint.read_cell, InputError)
    assert 0 < len(results) < 0.9 * (count // 2)
    for _, actual in results:
        np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize(
    ("source", "mutate", "max_fraction"),
    [
        (SHIPPED_TABLE_PATH, lambda data, count: mutate_tokens(data.decode(), count), 1 / 2),
        (TESTS / "autotune" / "data" / "format1.sqlite", flip_bits, 14 / 15),
    ],
    ids=["json", "sqlite"],
)
def test_a_mutated_tuning_file_keeps_its_other_entries(tmp_path, source, mutate, max_fraction, count):
    """These formats have no checksum, so the entries that were mutated may change to other valid values."""
    path = tmp_path / source.name
    path.write_bytes(source.read_bytes())
    _, expected = database.read_records(path)
    results = read_mutants(path, mutate(source.read_bytes(), count), database.read_records, TuningFileError)
    assert 0 < len(results) < max_fraction * count
    for _, (_, entries) in results:
        changed_entries = [entry for entry in entries if entry not in expected]
        assert len(changed_entries) <= 2 and len(expected) - 2 <= len(entries) <= len(expected)
        assert all(0 <= x < np.inf for entry in changed_entries for x in entry if isinstance(x, float))
        assert all(entry.gflops and entry.default_gflops for entry in changed_entries)  # only a roof may be 0
