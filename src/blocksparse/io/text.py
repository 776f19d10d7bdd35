"""Text formats with one entry per line: Matrix Market, and the CSR dumps of CP2K."""

import bz2
import contextlib
import gzip
import io
import re
import warnings
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..backend import Device, get_device
from ..matrix import BlockMatrix
from ..operations import construct
from ..operations.base import SymmetryName
from ..storage import Symmetry
from .atomic import PathLike, write_atomically
from .plain_lines import has_only_plain_lines

MARKET_SYMMETRIES = {
    "general": Symmetry.GENERAL,
    "symmetric": Symmetry.SYMMETRIC,
    "hermitian": Symmetry.HERMITIAN,
    "skew-symmetric": Symmetry.ANTISYMMETRIC,
}
MARKET_VALUE_COUNTS = {"real": 1, "double": 1, "integer": 1, "complex": 2, "pattern": 0}
PLAIN_HEADER = re.compile(
    rb"%%MatrixMarket matrix coordinate (?:real|complex|pattern) [a-z-]+\r?\n(?:%[^\r\n]*\r?\n)*[ \d]+\r?\n"
)
OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}


def write_matrix_market(path: PathLike, a: BlockMatrix) -> None:
    """Write the non-zero entries in full precision. Rank 0 gathers the matrix."""
    import scipy.io

    if not isinstance(a, BlockMatrix):
        raise TypeError(f"write_matrix_market takes a path and then a BlockMatrix, not {type(a).__name__}")
    serial_matrix = a.gather(0)
    symmetry = next(name for name, kind in MARKET_SYMMETRIES.items() if kind is a.symmetry)
    with a.ranks.propagate_errors():
        if serial_matrix is not None:
            with write_atomically(path) as temporary, _get_opener(path)(temporary, "wb") as file:
                scipy.io.mmwrite(file, serial_matrix.to_scipy(), symmetry=symmetry)


def read_matrix_market(
    path: PathLike, block_sizes: Any, eps: float = 0.0, device: str | Device = "auto", comm: Any = None
) -> BlockMatrix:
    """Read a Matrix Market file, with the symmetry that it declares. Every rank reads the entire file."""
    with construct.resolve_communicator(comm).propagate_errors(), _open_file(path, "Matrix Market") as file:
        entries, symmetry = _parse_matrix_market(file.read(), block_sizes)
    # The second triangle is a copy, so only the diagonal can violate a symmetry, and not this one.
    is_verified = symmetry is Symmetry.SYMMETRIC
    return BlockMatrix(
        *construct.from_sparse(entries, block_sizes, symmetry, eps, get_device(device), comm, is_verified)
    )


def read_cp2k_csr(
    path: PathLike,
    block_sizes: Any,
    symmetric: SymmetryName | None = None,
    eps: float = 0.0,
    device: str | Device = "auto",
    comm: Any = None,
) -> BlockMatrix:
    """Read a text file of CP2K's KS_CSR_WRITE or S_CSR_WRITE, full or UPPER_TRIANGULAR.

    By default the matrix is Hermitian, unless CP2K has named the file as that of one cell in real space.
    """
    if symmetric is None:
        symmetric = False if re.search(r"_SPIN_\d_R_\d", Path(path).name) else "hermitian"
    rows, cols = construct.make_blockings(block_sizes, get_device("cpu"))
    with (
        construct.resolve_communicator(comm).propagate_errors(),
        _open_file(path, "a CSR dump of CP2K with BINARY F") as file,
    ):
        entries = _parse_cp2k_csr(_decode_text(file), (rows.length, cols.length), symmetric)
    return BlockMatrix.from_scipy(entries, block_sizes, symmetric, eps, device, comm)


def _get_opener(path: PathLike) -> Any:
    return OPENERS.get(Path(path).suffix.lower(), open)


@contextlib.contextmanager
def _open_file(path: PathLike, format_name: str) -> Iterator[IO[bytes]]:
    with _get_opener(path)(path, "rb") as file:
        try:
            yield file
        except (ValueError, EOFError, OSError, zlib.error) as error:
            raise ValueError(f"cannot read {path} as {format_name}: {error}") from None


def _decode_text(file: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(file, "utf-8-sig", "replace")


def _parse_plain_entries(content: bytes, entry_count: int, value_count: int) -> Any:
    """Return a CSR array from SciPy's fast parser, or None if the file is unusual or invalid."""
    import scipy.io

    header = PLAIN_HEADER.match(content)
    if not (header and entry_count < len(content) and content.endswith(b"\n")):
        return None
    if has_only_plain_lines(content, header.end(), value_count):
        with contextlib.suppress(ValueError, OverflowError):
            entries = scipy.io.mmread(io.BytesIO(content), spmatrix=False)
            csr = entries.tocsr()
            return csr if csr.nnz == entries.nnz else None
    return None


def _parse_table(lines: Iterable[str]) -> np.ndarray:
    """Parse lines of numbers. SciPy's reader would silently read 1,5 as 1 and 1.5D-3 as 1.5."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # for an empty table
        return np.loadtxt((line.replace("D", "e").replace("d", "e") for line in lines), comments="%", ndmin=2)


def _parse_matrix_market(content: bytes, block_sizes: Any) -> tuple[Any, Symmetry]:
    file = _decode_text(io.BytesIO(content))
    first_line = next((line.strip() for line in file if line.strip()), "")
    banner = first_line.lower().split()
    if len(banner) != 5 or banner[:2] != ["%%matrixmarket", "matrix"]:
        raise ValueError(
            f"its first line is {first_line[:80]!r}, "
            "and must be like '%%MatrixMarket matrix coordinate real general'"
        )
    layout, field, symmetry_name = banner[2:]
    is_known = field in MARKET_VALUE_COUNTS and symmetry_name in MARKET_SYMMETRIES
    if not is_known or layout not in ("coordinate", "array") or (layout, field) == ("array", "pattern"):
        raise ValueError(f"the format {' '.join(banner[2:])!r} is unknown")
    symmetry, index_count = MARKET_SYMMETRIES[symmetry_name], 2 if layout == "coordinate" else 0
    sizes = next((line for line in file if line.partition("%")[0].strip()), "").partition("%")[0].split()
    if len(sizes) != (3 if index_count else 2):
        raise ValueError("the size line is missing or truncated")
    height, width, *count = map(int, sizes)
    construct.make_blockings(block_sizes, get_device("cpu"), (height, width))  # validates the header's shape
    if symmetry and height != width:
        raise ValueError(f"it is declared {symmetry_name}, but is not square")
    if (
        index_count
        and (csr := _parse_plain_entries(content, count[0], MARKET_VALUE_COUNTS[field])) is not None
    ):
        return csr, symmetry
    table = _parse_table(file)
    if not index_count:  # column by column, and of a symmetric matrix the lower triangle
        diagonal_offset = symmetry is Symmetry.ANTISYMMETRIC
        count = [
            (height - diagonal_offset) * (height - diagonal_offset + 1) // 2 if symmetry else height * width
        ]
    if len(table) != count[0]:
        cause = "is truncated" if len(table) < count[0] else "is too long"
        raise ValueError(f"the file {cause}: it declares {count[0]} entries but has {len(table)}")
    field_count = index_count + MARKET_VALUE_COUNTS[field]
    if len(table) and table.shape[1] != field_count:
        raise ValueError(f"lines have {table.shape[1]} numbers, but '{layout} {field}' needs {field_count}")
    table = table.reshape(-1, field_count)
    if not index_count:
        cols, rows = (
            np.triu_indices(height, diagonal_offset) if symmetry else np.divmod(np.arange(len(table)), height)
        )
        table = np.column_stack([rows + 1, cols + 1, table])
    return _build_csr(table, (height, width), symmetry), symmetry


def _parse_cp2k_csr(file: IO[str], shape: tuple[int, int], symmetric: SymmetryName) -> Any:
    last_lines: deque[str] = deque(maxlen=2)
    table = _parse_table(last_lines.append(line) or line for line in file)  # type: ignore[func-returns-value]
    if table.shape[1] not in (3, 4):
        raise ValueError("it is empty, or its lines are not row, column and value")
    # There is no count of entries, but numbers have a fixed width, and the last diagonal entry comes last.
    exponents = [re.split("[eEdD]", line.split()[-1])[-1] for line in last_lines if line.strip()]
    if not last_lines[-1].endswith("\n") and exponents and len(exponents[-1]) != len(exponents[0]):
        raise ValueError("it is truncated in its last line")
    symmetry = Symmetry.parse(symmetric, np.dtype(complex))
    entries = _build_csr(table, shape, symmetry if (table[:, 0] <= table[:, 1]).all() else Symmetry.GENERAL)
    if symmetry and not (table[:, :2] == shape).all(axis=1).any():
        raise ValueError(f"it is truncated, or the block sizes are wrong: there is no entry {shape}")
    return entries


def _build_csr(table: np.ndarray, shape: tuple[int, int], triangle_symmetry: Symmetry) -> Any:
    """Build a CSR array from `table`, whose rows have two 1-based indices and 0, 1 or 2 value components."""
    import scipy.sparse

    indices = table[:, :2]
    is_invalid = ~((indices >= 1) & (indices <= shape) & (indices == indices.round())).all(axis=1)
    if is_invalid.any():
        row, col = table[is_invalid.argmax(), :2]
        raise ValueError(f"the index ({row:.10g}, {col:.10g}) is out of range (1, 1) to {shape}")
    rows, cols = table[:, :2].T.astype(np.int64) - 1
    values = np.ones(len(table)) if table.shape[1] == 2 else np.ascontiguousarray(table[:, 2:])
    values = values.view(complex if table.shape[1] == 4 else float).ravel()
    if triangle_symmetry:
        is_off_diagonal = rows != cols
        rows, cols = np.append(rows, cols[is_off_diagonal]), np.append(cols, rows[is_off_diagonal])
        values = np.append(values, triangle_symmetry.reflect_entries(values[is_off_diagonal]))
    entries = scipy.sparse.csr_array((values, (rows, cols)), shape=shape)
    if entries.nnz < len(values):
        keys = np.sort(rows * shape[1] + cols)
        row, col = divmod(int(keys[(np.diff(keys) == 0).argmax()]), shape[1])
        suffix = ", or also in transposed position" if triangle_symmetry else ""
        raise ValueError(f"the entry ({row + 1}, {col + 1}) is given twice{suffix}")
    return entries
