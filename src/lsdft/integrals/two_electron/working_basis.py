"""The basis in which the integrals are computed: contractions that share exponents are decontracted."""

from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksparse import Blocking, Blocks, exclusive_scan
from blocksparse.backend import LANES, Device, DeviceArray, atomic_add, device_function, kernel
from lsdft.system.basis_set import Shell
from lsdft.system.structure import System

MIN_DECONTRACTION_RATIO = 1.3  # primitives per distinct exponent, for one angular momentum


@cache
def _decontract_shells(shells: tuple[Shell, ...]) -> tuple[tuple[Shell, ...], NDArray[np.float64]]:
    """Return the working shells, and the matrix whose columns expand the original functions in them."""
    offsets = np.cumsum([0, *(shell.size for shell in shells)])
    new_shells: list[Shell] = []
    rows = []
    for index, shell in enumerate(shells):
        angular_momentum = shell.angular_momentum
        exponents = [x for s in shells if s.angular_momentum == angular_momentum for x in s.exponents]
        parts = [(shell, 1.0)]
        if len(exponents) >= MIN_DECONTRACTION_RATIO * len(set(exponents)):
            primitives = [Shell.from_contraction(angular_momentum, [x], [1.0]) for x in shell.exponents]
            parts = [(x, c / x.coefficients[0]) for x, c in zip(primitives, shell.coefficients, strict=True)]
        for part, coefficient in parts:
            if part not in new_shells:
                new_shells.append(part)
                rows.append(np.zeros((shell.size, offsets[-1])))
            columns = slice(offsets[index], offsets[index + 1])
            rows[new_shells.index(part)][:, columns] += coefficient * np.eye(shell.size)
    return tuple(new_shells), np.vstack(rows)


class _BlockArrays(NamedTuple):
    offsets: DeviceArray
    strides: DeviceArray
    data: DeviceArray


class _Transform(NamedTuple):
    """A CSR matrix with a row for each function of the target, and column indices within the atom."""

    atom_offsets: DeviceArray
    indptr: DeviceArray
    indices: DeviceArray
    values: DeviceArray


@device_function
def _locate_entry(blocks: _BlockArrays, block: int, row: int, column: int) -> int:
    stride = blocks.strides[block]
    return blocks.offsets[block] + (row * stride + column if stride > 0 else row - column * stride)


@kernel(lanes=32, grain=256)
def _add_transformed_block(
    block: int,
    lane: int,
    rows: DeviceArray,
    cols: DeviceArray,
    transform: _Transform,
    source: _BlockArrays,
    target: _BlockArrays,
) -> None:
    first_row, first_column = transform.atom_offsets[rows[block]], transform.atom_offsets[cols[block]]
    width = transform.atom_offsets[cols[block] + 1] - first_column
    for entry in range(lane, (transform.atom_offsets[rows[block] + 1] - first_row) * width, LANES):
        row, total = np.int32(entry) // np.int32(width), 0.0
        column = entry - row * width
        for i in range(transform.indptr[first_row + row], transform.indptr[first_row + row + 1]):
            for j in range(
                transform.indptr[first_column + column], transform.indptr[first_column + column + 1]
            ):
                value = source.data[_locate_entry(source, block, transform.indices[i], transform.indices[j])]
                total += transform.values[i] * transform.values[j] * value
        target.data[target.offsets[block] + row * target.strides[block] + column] += total


@kernel(lanes=32, grain=256)
def _add_block(
    block: int,
    lane: int,
    heights: DeviceArray,
    widths: DeviceArray,
    source: _BlockArrays,
    target: _BlockArrays,
) -> None:
    for entry in range(lane, heights[block] * widths[block], LANES):
        row = np.int32(entry) // np.int32(widths[block])
        column = entry - row * widths[block]
        value = source.data[_locate_entry(source, block, row, column)]
        atomic_add(target.data, _locate_entry(target, block, row, column), value)


def _get_arrays(blocks: Blocks) -> _BlockArrays:
    return _BlockArrays(blocks.offsets, blocks.strides, blocks.data)


def add_blocks(source: Blocks, target: Blocks) -> None:
    """Add each block of `source` to the same block of `target`, in which a block may be repeated."""
    sizes = source.row_blocking.sizes[source.rows], source.col_blocking.sizes[source.cols]
    _add_block(source.device, len(source), *sizes, _get_arrays(source), _get_arrays(target))


class WorkingBasis:
    """`shells[kind]` are the working shells. The functions of global shell s start at `offsets[s]`."""

    def __init__(self, device: Device, system: System) -> None:
        self.device, self._kind_of_atom = device, system.kind_of_atom
        self.shells, self.matrices = zip(
            *(_decontract_shells(kind.shells) for kind in system.kinds), strict=True
        )
        atom_shells = [self.shells[kind] for kind in system.kind_of_atom]
        self.atom_shell_offsets = np.cumsum([0, *map(len, atom_shells)])
        self.offsets = np.cumsum([0, *(shell.size for shells in atom_shells for shell in shells)])
        self.size, self.original_size = int(self.offsets[-1]), int(system.block_sizes.sum())
        self.is_identity = self.shells == tuple(kind.shells for kind in system.kinds)
        self.blocking = Blocking(np.diff(self.offsets[self.atom_shell_offsets]), device)
        self._parts = []
        original_offsets = np.cumsum(system.block_sizes) - system.block_sizes
        for kind, matrix in enumerate(self.matrices):
            atoms = np.flatnonzero(system.kind_of_atom == kind)
            rows = self.offsets[self.atom_shell_offsets[atoms], None] + np.arange(matrix.shape[0])
            columns = original_offsets[atoms, None] + np.arange(matrix.shape[1])
            self._parts.append(tuple(map(device.asarray, (matrix, rows, columns))))

    @cached_property
    def device_offsets(self) -> tuple[DeviceArray, DeviceArray]:
        return self.device.asarray(self.offsets), self.device.asarray(self.atom_shell_offsets)

    def number_shells(self, atoms: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        """Number the shells of `atoms` consecutively. Return each atom's shift, and each shell's atom."""
        xp, atom_offsets = self.device.xp, self.device_offsets[1]
        offsets = exclusive_scan(atom_offsets[atoms + 1] - atom_offsets[atoms])
        indices = xp.searchsorted(offsets, xp.arange(int(offsets[-1])), "right") - 1
        return offsets[:-1] - atom_offsets[atoms], atoms[indices]

    @cached_property
    def _transforms(self) -> list[_Transform]:
        """To this basis, and from it."""
        transforms = []
        for matrices in (self.matrices, [matrix.T for matrix in self.matrices]):
            by_kind = [(np.count_nonzero(x, axis=1), x.nonzero()[1], x[x != 0]) for x in matrices]
            counts, indices, values = (
                np.concatenate([x[k] for k in self._kind_of_atom]) for x in zip(*by_kind, strict=True)
            )
            sizes = np.array(list(map(len, matrices)))[self._kind_of_atom]
            arrays = np.r_[0, sizes.cumsum()], np.r_[0, counts.cumsum()], indices, values
            transforms.append(_Transform(*map(self.device.asarray, arrays)))
        return transforms

    def expand_blocks(self, source: Blocks, target: Blocks) -> None:
        """Add the atom blocks of a density matrix to the same blocks in this basis."""
        self._transform_blocks(self._transforms[0], source, target)

    def contract_blocks(self, source: Blocks, target: Blocks) -> None:
        """Add the atom blocks of an operator to the same blocks in the original basis."""
        self._transform_blocks(self._transforms[1], source, target)

    def _transform_blocks(self, transform: _Transform, source: Blocks, target: Blocks) -> None:
        arrays = _get_arrays(source), _get_arrays(target)
        _add_transformed_block(self.device, len(source), source.rows, source.cols, transform, *arrays)

    def expand_matrix(self, density_matrix: DeviceArray) -> DeviceArray:
        """Transform a symmetric density matrix to this basis."""
        parts = [(matrix, columns, rows) for matrix, rows, columns in self._parts]
        return self._transform_matrix(density_matrix, parts, self.size)

    def contract_matrix(self, operator: DeviceArray) -> DeviceArray:
        """Transform the matrix of a symmetric operator to the original basis."""
        parts = [(matrix.T, rows, columns) for matrix, rows, columns in self._parts]
        return self._transform_matrix(operator, parts, self.original_size)

    def _transform_matrix(
        self, matrix: DeviceArray, parts: list[tuple[DeviceArray, DeviceArray, DeviceArray]], size: int
    ) -> DeviceArray:
        for _ in range(0 if self.is_identity else 2):
            result = self.device.xp.empty((size, matrix.shape[1]))
            for factor, source, target in parts:
                result[target] = factor @ matrix[source]
            matrix = result.T
        return self.device.asarray(matrix)


def list_working_shells(system: System) -> list[tuple[Shell, ...]]:
    """Return the shells of each kind."""
    return [_decontract_shells(kind.shells)[0] for kind in system.kinds]


def count_working_functions(system: System) -> NDArray[np.int64]:
    return np.array([sum(shell.size for shell in shells) for shells in list_working_shells(system)])
