"""The exchange-correlation energy of a molecule, integrated on atom-centred grids."""

from collections.abc import Callable
from contextlib import nullcontext
from math import prod
from queue import SimpleQueue
from threading import Lock
from typing import Any

import numpy as np

from blocksparse.backend import Device, DeviceArray, get_thread_count
from lsdft.grids.atomic.contraction import (
    apply_operator,
    gather_blocks,
    scatter_blocks,
    sum_over_functions,
    sum_over_points,
)
from lsdft.grids.atomic.orbitals import Orbitals
from lsdft.grids.atomic.partition import MolecularGrid
from lsdft.grids.atomic.rules import COARSE, EXTRA_FINE, FINE, Resolution, make_atomic_grid
from lsdft.grids.atomic.screening import Chunk, make_chunks
from lsdft.integrals.block_table import BlockTable, make_block_table
from lsdft.integrals.matrix import AOMatrix
from lsdft.runtime.memory import Footprint
from lsdft.runtime.threads import limit_blas_threads
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.system.structure import System
from lsdft.terms.term import Contribution, Quantity, Term
from lsdft.xc.driver import XCDriver
from lsdft.xc.functionals import Functional

# Basis function values. They stay in the CPU's cache, and amortise the launch overhead on the GPU.
VALUES_PER_CHUNK = {"cpu": 1 << 18, "gpu": 1 << 26}
BATCHES_PER_CHUNK = {"cpu": 16, "gpu": 1 << 13}
BYTES_PER_VALUE = 200  # in all arrays of a force evaluation
BYTES_PER_POINT, SETUP_BYTES_PER_POINT = 80, 130  # of a grid with its chunks, and of its construction
# Meta-GGAs vary fast between atomic shells, SCAN most of all. These multiply the number of radial points.
RADIAL_FACTORS = {"tpss": 1, "r2scan": 2}
MAX_RADIAL_FACTOR = 5  # for SCAN, and for meta-GGAs that have not been measured


def choose_resolution(functional: Functional) -> Resolution:
    resolution = EXTRA_FINE if any("wb97" in name for name, _ in functional.components) else FINE
    if not functional.uses_tau:
        return resolution
    names = [name.split("_", 2)[2] for name, _ in functional.components if "mgga_" in name]
    return resolution.multiply_radial_counts(
        max(RADIAL_FACTORS.get(name, MAX_RADIAL_FACTOR) for name in names)
    )


def estimate_quadrature_bytes(system: System, functional: Functional, table_bytes: float) -> Footprint:
    """Return this rank's grids, their construction, and the matrices of `table_bytes` that it replicates."""
    numbers, counts = np.unique(system.numbers, return_counts=True)
    fine, coarse = (
        float(counts @ [make_atomic_grid(number, resolution).shape[1] for number in numbers.tolist()])
        for resolution in (choose_resolution(functional), COARSE)
    )
    temporary = max(SETUP_BYTES_PER_POINT * fine, 3 * len(system.electrons_by_spin) * table_bytes)
    return Footprint(BYTES_PER_POINT * (fine + coarse) / system.ranks.size) + Footprint.for_operation(
        0, temporary
    )


def make_chunked_grid(
    device: Device, system: System, resolution: Resolution
) -> tuple[MolecularGrid, list[Chunk]]:
    grid = MolecularGrid(device, system, resolution)
    max_values = min(VALUES_PER_CHUNK[device.name], device.budget.get_workspace_bytes() // BYTES_PER_VALUE)
    limits = resolution.min_function_value, max_values, BATCHES_PER_CHUNK[device.name]
    return grid, make_chunks(device, system, grid, *limits)


class _Workspace:
    """Buffers that one thread at a time reuses, and its partial sum of the potential matrices."""

    def __init__(self, device: Device) -> None:
        self._xp, self._buffers = device.xp, dict[str, DeviceArray]()
        self.potential: DeviceArray | None = None

    def get_buffer(self, name: str, *shape: int) -> DeviceArray:
        if len(self._buffers.get(name, ())) < prod(shape):
            self._buffers.pop(name, None)
            self._buffers[name] = self._xp.empty(prod(shape))
        return self._buffers[name][: prod(shape)].reshape(shape)

    def get_block_buffer(self, chunk: Chunk) -> DeviceArray:
        return self.get_buffer("blocks", *chunk.functions.shape, chunk.functions.shape[1])


class QuadratureXC(Term):
    """The semilocal part of a functional, for atoms without periodic images."""

    name = "xc"
    needs = frozenset({Quantity.DENSITY_MATRIX})
    _table: BlockTable
    _is_dense: bool | None = None

    def __init__(
        self, device: Device, system: System, functional: Functional, resolution: Resolution | None = None
    ) -> None:
        self._device, self._system, self._driver = device, system, XCDriver(device, functional)
        self._resolution, self._orbitals = (
            resolution or choose_resolution(functional),
            Orbitals(device, system),
        )
        self._component_count = 1 + self._driver.gradient_size
        self._grids: dict[Resolution, tuple[MolecularGrid, list[Chunk]]] = {}

    def evaluate_energy(self, state: ElectronicState) -> Contribution:
        device, xp, ranks = self._device, self._device.xp, self._system.ranks
        matrices, table = self._gather_matrices(state), self._table
        shape = len(matrices), table.size

        def integrate_chunk(chunk: Chunk, workspace: _Workspace) -> DeviceArray:
            values = self._evaluate_basis(chunk, workspace, self._component_count)
            energies, operators, products, vtaus = self._evaluate_functional(
                chunk, workspace, values, matrices
            )
            if workspace.potential is None:
                workspace.potential = xp.zeros(shape)
            blocks = workspace.get_block_buffer(chunk)
            for spin, (operator, operand) in enumerate(zip(operators, products, strict=True)):
                apply_operator(device, values, operator, operand)
                xp.matmul(values[0], operand.swapaxes(1, 2), out=blocks)
                for component in values[1:] if vtaus else ():
                    xp.multiply(component, vtaus[spin][:, None], out=operand)
                    blocks += component @ operand.swapaxes(1, 2)
                scatter_blocks(table, blocks, chunk.functions, workspace.potential[spin])
            return energies.sum()

        _, chunks = self._get_grid(COARSE if state.loose_screening else self._resolution)
        energy, workspaces = self._sum_chunks(chunks, integrate_chunk, 8 * prod(shape))
        total = xp.zeros(shape)
        for workspace in workspaces:
            if workspace.potential is not None:
                total += workspace.potential
        pattern = state.density_matrices[0].pattern
        potentials = [AOMatrix(pattern, table.reduce_matrix(channel)) for channel in total]
        return Contribution(ranks.sum(energy), matrices=potentials)

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        device, xp, lock = self._device, self._device.xp, Lock()
        matrices = self._gather_matrices(state)
        grid, chunks = self._get_grid(self._resolution)
        point_energies, point_gradients = xp.zeros(grid.weights.shape), xp.zeros(grid.points.shape)

        def differentiate_chunk(chunk: Chunk, workspace: _Workspace) -> float:
            values, blocks = self._evaluate_basis(chunk, workspace, 4), workspace.get_block_buffer(chunk)
            energies, operators, products, vtaus = self._evaluate_functional(
                chunk, workspace, values[: self._component_count], matrices
            )
            operand, function_sums, point_sums = workspace.get_buffer("operand", *values.shape), 0.0, 0.0
            for spin, (operator, product, matrix) in enumerate(
                zip(operators, products, matrices, strict=True)
            ):
                if self._driver.gradient_size:
                    self._orbitals.evaluate_functions(
                        chunk.points, chunk.boxes, chunk.functions, operand, operator
                    )
                else:
                    xp.multiply(values, operator[0][:, None], out=operand)
                gather_blocks(self._table, matrix, chunk.functions, blocks)
                # The energy varies as 2 sum_ij P_ij function_i (operator function_j).
                for gradients, factor in ((operand[1:], product), (values[1:], blocks @ operand[0])):
                    function_sums += sum_over_points(device, gradients, factor)
                    point_sums += sum_over_functions(device, gradients, factor)
                # Through tau, it varies as 2 sum_ij P_ij (2 vtau d_axis function_i) d_axis function_j.
                for axis in range(1, 4) if vtaus else ():
                    operator.fill(0.0)
                    operator[axis] = 2 * vtaus[spin]
                    self._orbitals.evaluate_functions(
                        chunk.points, chunk.boxes, chunk.functions, operand, operator
                    )
                    xp.matmul(blocks, values[axis], out=product)
                    function_sums += sum_over_points(device, operand[1:], product)
                    point_sums += sum_over_functions(device, operand[1:], product)
            point_energies[chunk.batches], point_gradients[:, chunk.batches] = energies, 2 * point_sums
            with lock:
                atoms = self._orbitals.atoms[chunk.functions.reshape(-1)]
                derivatives.add(atoms, -2 * xp.reshape(function_sums, (3, -1)).T)
            return 0.0

        self._sum_chunks(chunks, differentiate_chunk, 0)
        grid.add_derivatives(point_energies, point_gradients, derivatives)

    def _gather_matrices(self, state: ElectronicState) -> list[DeviceArray]:
        """Collective. Return the density matrices in the layout of `_table`, which suits their storage."""
        first = state.density_matrices[0]
        if first.is_dense != self._is_dense:
            self._table, self._is_dense = make_block_table(self._device, self._system, first), first.is_dense
        return list(map(self._table.gather_matrix, state.density_matrices))

    def _get_grid(self, resolution: Resolution) -> tuple[MolecularGrid, list[Chunk]]:
        if resolution not in self._grids:
            self._grids[resolution] = make_chunked_grid(self._device, self._system, resolution)
        return self._grids[resolution]

    def _sum_chunks(
        self, chunks: list[Chunk], integrate: Callable[[Chunk, _Workspace], Any], workspace_bytes: int
    ) -> tuple[float, list[_Workspace]]:
        """Integrate on as many threads as there is memory for workspaces of `workspace_bytes`."""
        device, pool = self._device, SimpleQueue[_Workspace]()
        max_count = device.budget.get_workspace_bytes() // (workspace_bytes + 1)
        count = 1 if device.is_gpu else max(1, min(get_thread_count(), max_count))
        workspaces = [_Workspace(device) for _ in range(count)]
        for workspace in workspaces:
            pool.put(workspace)

        def integrate_with_workspace(index: int) -> DeviceArray:
            workspace = pool.get()
            try:
                return integrate(chunks[index], workspace)
            finally:
                pool.put(workspace)

        with limit_blas_threads() if count > 1 else nullcontext():
            return self._driver.sum_chunks(len(chunks), integrate_with_workspace, count > 1), workspaces

    def _evaluate_basis(self, chunk: Chunk, workspace: _Workspace, component_count: int) -> DeviceArray:
        shape = component_count, *chunk.functions.shape, chunk.weights.shape[1]
        values = workspace.get_buffer("values", *shape)
        self._orbitals.evaluate_functions(chunk.points, chunk.boxes, chunk.functions, values)
        return values

    def _evaluate_functional(
        self, chunk: Chunk, workspace: _Workspace, values: DeviceArray, density_matrices: list[DeviceArray]
    ) -> tuple[DeviceArray, list[DeviceArray], DeviceArray, list[DeviceArray]]:
        """Return the weighted energies; and by spin an operator, the density matrix times `values`, and vtau.

        The operator c0 + c . grad - div vtau grad, plus its transpose, is the weighted potential.
        The list of vtau is empty unless the functional uses tau.
        """
        device, blocks = self._device, workspace.get_block_buffer(chunk)
        products, fields = workspace.get_buffer("products", len(density_matrices), *values.shape[1:]), []
        taus = []
        for matrix, product in zip(density_matrices, products, strict=True):
            gather_blocks(self._table, matrix, chunk.functions, blocks)
            if self._driver.uses_tau:
                taus.append(device.xp.zeros(chunk.weights.shape))
                for component in values[1:]:
                    device.xp.matmul(blocks, component, out=product)
                    taus[-1] += 0.5 * sum_over_functions(device, component[None], product)[0]
            device.xp.matmul(blocks, values[0], out=product)
            fields.append(sum_over_functions(device, values, product))
            fields[-1][1:] *= 2
        energies = self._driver.evaluate_points([x[0] for x in fields], [list(x[1:]) for x in fields], taus)
        for field in fields:
            field *= chunk.weights
            field[0] *= 0.5
        return chunk.weights * energies, fields, products, [0.25 * chunk.weights * vtau for vtau in taus]
