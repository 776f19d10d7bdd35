"""The transfer of matrix elements between an `AOMatrix` and the records of `ShellPairs`."""

from collections.abc import Iterable
from itertools import product

import numpy as np

from blocksparse.backend import DeviceArray
from lsdft.integrals.block_table import BlockTable
from lsdft.integrals.matrix import AOMatrix
from lsdft.integrals.pattern import BlockPattern
from lsdft.integrals.two_electron.pairs import ShellPairs


class PairElements:
    """For matrices that are packed in `pattern`, or dense without one. All methods are collective."""

    def __init__(self, pairs: ShellPairs, pattern: BlockPattern | None) -> None:
        self._pairs, device, system, basis = pairs, pairs.device, pairs.system, pairs.basis
        self._table = self._working = BlockTable(device, system.ranks, system.block_sizes, pattern)
        if not basis.is_identity:
            working_sizes = np.diff(basis.offsets[basis.atom_shell_offsets])
            self._working = BlockTable(device, system.ranks, working_sizes, pattern)
        self._entries = [self._working.find_entries(*x.functions) for x in pairs.classes]

    def gather_elements(self, matrix: AOMatrix) -> list[DeviceArray]:
        """Return for each class the elements [record, function pair] of a density matrix."""
        values = self._transform_values(self._table.gather_matrix(matrix), self._table, self._working)
        return [values[entries] for entries in self._entries]

    def reduce_elements(self, elements: Iterable[DeviceArray]) -> DeviceArray:
        """Return the values of the operator that is the sum of all ranks' `elements` and their transposes."""
        xp = self._pairs.device.xp
        values = xp.zeros(self._working.size)
        for entries, terms in zip(self._entries, elements, strict=True):
            xp.add.at(values, entries.ravel(), terms.ravel())
        return self._table.reduce_matrix(self._transform_values(values, self._working, self._table))

    def _transform_values(self, values: DeviceArray, source: BlockTable, target: BlockTable) -> DeviceArray:
        """Expand a density matrix in the working basis, or contract an operator to the original one."""
        if source is target:
            return values
        device, basis, is_expansion = self._pairs.device, self._pairs.basis, source is self._table
        if source.is_dense:
            transform = basis.expand_matrix if is_expansion else basis.contract_matrix
            return transform(values.reshape(source.function_count, -1)).ravel()
        factors = [device.asarray(x if is_expansion else x.T) for x in basis.matrices]
        kinds, xp = self._pairs.system.kind_of_atom, device.xp
        kind_pairs, result = kinds[source.rows] * len(factors) + kinds[source.cols], xp.zeros(target.size)
        for kind_pair, (left, right) in enumerate(product(factors, repeat=2)):
            if len(blocks := np.flatnonzero(kind_pairs == kind_pair)):
                inputs, outputs = (
                    device.asarray(table.offsets[blocks, None]) + xp.arange(left.shape[k] * right.shape[k])
                    for k, table in ((1, source), (0, target))
                )
                transformed = left @ values[inputs].reshape(len(blocks), left.shape[1], -1) @ right.T
                result[outputs] = transformed.reshape(outputs.shape)
        return result
