"""Block rows of a sparse matrix in the working basis, in the layout that the exchange kernels address."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from blocksparse import Blocks, exclusive_scan
from blocksparse.backend import DeviceArray
from lsdft.integrals.two_electron.working_basis import WorkingBasis


class StripArrays(NamedTuple):
    """Indexed by atom: row f of the matrix starts at `origins[atom] + f * widths[atom]`.

    Its entry in column g, of a ket region's atom c, is `column_table[indices[atom] * atom_count + c] + g`
    further on. Shell s has the row `shell_origins[atom] + s` in the density bounds.
    """

    origins: DeviceArray
    widths: DeviceArray
    indices: DeviceArray
    shell_origins: DeviceArray
    atom_count: int
    column_table: DeviceArray


class RowStrips:
    """A flat array in which each of `atoms` has a row-major strip of its blocks (`rows`, `cols`), sorted.

    A strip begins with a padding block, to which all absent blocks are mapped. It stays zero in the density
    matrix, and is discarded from the exchange matrix, so the kernels need no branch.
    """

    def __init__(self, basis: WorkingBasis, atoms: DeviceArray, rows: DeviceArray, cols: DeviceArray) -> None:
        self.device, self.atoms, blocking = basis.device, atoms, basis.blocking
        xp = self.device.xp
        self._function_offsets = blocking.offsets
        indptr = xp.append(xp.searchsorted(rows, atoms), xp.asarray([len(rows)]))
        column_offsets = exclusive_scan(blocking.sizes[cols])
        widths = xp.diff(column_offsets[indptr]) + blocking.max_size
        offsets = exclusive_scan(blocking.sizes[atoms] * widths)
        shell_origins, self.shell_atoms = basis.number_shells(atoms)
        self._by_atom = xp.zeros((4, blocking.count), np.int64)
        origins = offsets[:-1] - blocking.offsets[atoms] * widths
        self._by_atom[:, atoms] = xp.stack([origins, widths, xp.arange(len(atoms)), shell_origins])
        strips = self._by_atom[2][rows]
        self._columns = column_offsets[:-1] + (blocking.max_size - column_offsets[indptr[:-1]])[strips]
        self._blocks = Blocks(
            blocking, blocking, rows, cols, offsets[strips] + self._columns, widths[strips], None
        )
        self.size = int(offsets[-1])

    @property
    def cols(self) -> DeviceArray:
        return self._blocks.cols

    def view_blocks(self, data: DeviceArray) -> Blocks:
        return replace(self._blocks, data=data)

    def tabulate_columns(self, ket_atoms: DeviceArray) -> StripArrays:
        """Return the kernels' addressing of the columns of `ket_atoms`."""
        xp, blocks, count = self.device.xp, self._blocks, len(ket_atoms)
        ket_indices = xp.full(blocks.col_blocking.count, count, np.int64)  # a spare column takes all others
        ket_indices[ket_atoms] = xp.arange(count)
        # The kernels' vectors of indices are real.
        table = xp.zeros((len(self.atoms), count + 1), np.float32 if self.device.is_gpu else np.float64)
        table[self._by_atom[2][blocks.rows], ket_indices[blocks.cols]] = self._columns
        table[:, :count] -= self._function_offsets[ket_atoms].astype(table.dtype)
        return StripArrays._make((*self._by_atom, count + 1, table.ravel()))
