"""The exchange matrix and its gradient, from the quartets that pass density-weighted screening."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from blocksparse import Blocking, BlockMatrix, Blocks
from blocksparse.backend import Device, DeviceArray, get_thread_count, launch_kernels
from lsdft.integrals.two_electron.contraction import ANY_CLASS, BraArrays, KetArrays
from lsdft.integrals.two_electron.interaction import COULOMB, Interaction
from lsdft.integrals.two_electron.pairs import FP32_ERROR, PairClass, ShellPairs, Z
from lsdft.integrals.two_electron.quartets import (
    DERIVATIVE_SIZE,
    GRADIENT_SIZE,
    QuartetThresholds,
    WorkPartition,
    make_quartet_kernel,
)
from lsdft.integrals.two_electron.regions import (
    Batch,
    Region,
    RowFetcher,
    add_symmetrised_blocks,
    assign_regions,
)
from lsdft.integrals.two_electron.strips import RowStrips, StripArrays
from lsdft.integrals.two_electron.tensor import MAX_CPU_CLASS_DEGREE
from lsdft.system.derivatives import Derivatives
from lsdft.system.structure import System

MAX_RELATIVE_THRESHOLD = 1e-4
MIN_SPECIALIZED_ATOMS = 24  # for CPU kernels by class with another operator than 1/r, which compile slowly
NORM_PER_ENTRY = 2.0  # the typical ratio of the largest norm of a shell block to the largest entry


@dataclass(frozen=True)
class ExchangeThresholds:
    """A primitive quartet is skipped if it contributes less than these to the matrix and to the energy."""

    matrix: float
    energy: float


@dataclass(frozen=True, eq=False)
class _Task:
    """A batch of bras, and its rows of the density matrix."""

    batch: Batch
    strips: RowStrips
    density: DeviceArray

    @cached_property
    def fp32_density(self) -> DeviceArray:
        return self.density.astype(np.float32)


@dataclass(frozen=True)
class _Kets:
    """A region as the kets of a task."""

    region: Region
    strip_arrays: StripArrays
    density_bounds: DeviceArray


class ExchangeIntegrals:
    """K[a, c] = sum (ab|cd) P[b, d], for the operator of `interaction` without its fraction.

    With `pairs`, which are all pairs, the matrices are dense arrays. Otherwise they are symmetric
    `BlockMatrix` objects with atom blocks, K has the pattern of P, and each rank owns `region_count` regions.
    """

    def __init__(
        self,
        device: Device,
        system: System,
        interaction: Interaction,
        pairs: ShellPairs | None = None,
        region_count: int = 1,
    ) -> None:
        self._device, self._system, self._variant = device, system, interaction.variant
        self._tables = {real: device.asarray(interaction.table, real) for real in (np.float64, np.float32)}
        self._regions: dict[int, Region] = {}
        self._batches: list[Batch] = []
        self._blocking, self._is_dense = Blocking(system.block_sizes, device), pairs is not None
        # Without pairs of its own, it has what all regions share.
        self._pairs = pairs or ShellPairs(device, system, first_atoms=np.zeros(0, np.int64))
        if pairs:
            self._regions[0] = Region(0, pairs)
            self._batches += self._regions[0].split_into_batches(None)
            return
        self._region_of_atom = assign_regions(system, region_count)
        self._local_regions = range(system.ranks.rank * region_count, (system.ranks.rank + 1) * region_count)
        for region in map(self._get_region, self._local_regions):
            self._batches += region.split_into_batches(device.asarray(self._region_of_atom))
        # Each batch is a collective transfer, so all ranks need as many.
        padding_count = int(system.ranks.max(len(self._batches))) - len(self._batches)
        self._batches += [Batch(Region(-1, self._pairs), {})] * padding_count

    def _get_region(self, index: int) -> Region:
        """A region of another rank is built when the density matrix first reaches it, and only as kets."""
        if index not in self._regions:
            atoms = np.flatnonzero(self._region_of_atom == index)
            pairs = ShellPairs(self._device, self._system, first_atoms=atoms, like=self._pairs)
            self._regions[index] = Region(index, pairs)
            for pair_class in () if index in self._local_regions else pairs.classes:
                pair_class.release_bra_arrays()
        return self._regions[index]

    def compute_matrix[M: (BlockMatrix, DeviceArray)](
        self, density_matrix: M, thresholds: ExchangeThresholds
    ) -> M:
        """Collective."""
        device, basis, max_norm = self._device, self._pairs.basis, _estimate_max_norm(density_matrix)
        # A small density change still changes the matrix, so that the SCF can converge to any tolerance.
        max_threshold = max(MAX_RELATIVE_THRESHOLD * max_norm, 1e-15)
        thresholds = replace(thresholds, matrix=min(thresholds.matrix, max_threshold))
        if isinstance(density_matrix, BlockMatrix):
            local = density_matrix.local
            result = self._allocate_blocks(local.rows, local.cols)
            del local
        else:
            triangle = device.xp.zeros(density_matrix.shape)
        source = _get_source(density_matrix)
        for batch in self._batches:
            task = self._load_task(batch, source)
            blocks = task.strips.view_blocks(self._compute_strips(task, thresholds, max_norm))
            del task
            if isinstance(density_matrix, BlockMatrix):
                target = self._allocate_blocks(blocks.rows, blocks.cols)
                basis.contract_blocks(blocks, target)
                del blocks
                add_symmetrised_blocks(target, density_matrix, result)
                del target
            else:
                basis.contract_blocks(blocks, replace(self._dense_layout[1], data=triangle.ravel()))
                del blocks
        if isinstance(density_matrix, BlockMatrix):
            return density_matrix.with_blocks(result)
        return self._system.ranks.sum(triangle + triangle.T, overwrite=True)

    def _allocate_blocks(self, rows: DeviceArray, cols: DeviceArray) -> Blocks:
        blocks = Blocks.allocate(self._blocking, self._blocking, rows, cols, np.float64)
        blocks.data.fill(0)
        return blocks

    @cached_property
    def _dense_layout(self) -> tuple[RowStrips, Blocks, StripArrays]:
        xp, atoms, blocking = self._device.xp, self._batches[0].atoms, self._blocking
        indices, cols = xp.divmod(xp.arange(len(atoms) * blocking.count), blocking.count)
        strips = RowStrips(self._pairs.basis, atoms, rows := atoms[indices], cols)
        blocks = Blocks(blocking, blocking, rows, cols, rows, rows, None).view_dense(xp.zeros(0))
        return strips, blocks, strips.tabulate_columns(self._pairs.atoms)

    def _load_task(self, batch: Batch, source: RowFetcher | DeviceArray) -> _Task:
        """Collective."""
        if isinstance(source, RowFetcher):
            blocks = source.fetch_rows(batch.atoms)
            strips = RowStrips(self._pairs.basis, batch.atoms, blocks.rows, blocks.cols)
        else:
            strips, blocks, _ = self._dense_layout
            blocks = replace(blocks, data=source.ravel())
        density = self._device.allocate(strips.size, np.float64, zeroed=True)
        self._pairs.basis.expand_blocks(blocks, strips.view_blocks(density))
        return _Task(batch, strips, density)

    def _iterate_kets(self, task: _Task, min_norm: float) -> Iterator[_Kets]:
        """Yield the coupled regions. A block counts if its norm times two Schwarz bounds is `min_norm`."""
        device, strips, indices = self._device, task.strips, [0]
        if not len(strips.atoms):
            return
        if not self._is_dense:
            # A ket contributes to the blocks in the pattern only if the strips have both of its atoms.
            mask = device.xp.zeros(self._system.n_atoms, bool)
            mask[strips.cols] = True
            indices = np.unique(self._region_of_atom[device.to_host(mask)]).tolist()
        cutoffs = min_norm / task.batch.max_bounds
        for region in map(self._get_region, indices):
            if region.bin_count:
                arrays = (
                    self._dense_layout[2] if self._is_dense else strips.tabulate_columns(region.pairs.atoms)
                )
                yield _Kets(
                    region, arrays, region.compute_density_bounds(strips, arrays, task.density, cutoffs)
                )

    def _compute_strips(self, task: _Task, thresholds: ExchangeThresholds, max_norm: float) -> DeviceArray:
        """Return the task's part of an X with K = X + X^T."""
        device, copy_count = self._device, 1
        if not device.is_gpu:
            # Each thread accumulates into its own copy of the strips.
            max_copy_count = device.budget.get_workspace_bytes() // max(task.density.nbytes, 1)
            copy_count = int(np.clip(max_copy_count, 1, get_thread_count()))
        outputs = device.allocate(copy_count * task.strips.size, np.float64, zeroed=True)
        # A quartet is computed in float32 if its rounding error is below the thresholds.
        fp64_threshold = thresholds.matrix / FP32_ERROR if device.is_gpu else 0.0
        energy_weight = thresholds.matrix / thresholds.energy
        weight = 2 * max_norm * max(1.0, 2 * max_norm * energy_weight)
        for kets in self._iterate_kets(task, thresholds.matrix / (1 + max_norm * energy_weight)):
            launches = []
            for ket in kets.region.pairs.classes:
                for bra in (x for x in task.batch.indices if x.angular_momenta >= ket.angular_momenta):
                    needs_fp64 = bra.max_bound * ket.max_bound * weight >= fp64_threshold
                    limits = QuartetThresholds(
                        thresholds.matrix, fp64_threshold if needs_fp64 else np.inf, energy_weight
                    )
                    for real in [np.float64] * needs_fp64 + [np.float32] * (fp64_threshold > 0):
                        launches.append(self._prepare_launch(task, kets, bra, ket, limits, outputs, real))
            launch_kernels(device, launches)
            del launches, kets
        output, *copies = outputs.reshape(copy_count, task.strips.size)
        for copy in copies:
            output += copy
        return output

    def add_derivatives(
        self,
        density_matrix: BlockMatrix | DeviceArray,
        factor: float,
        threshold: float,
        derivatives: Derivatives,
    ) -> None:
        """Collective. Add those of `factor` tr(PK), without quartets whose energy is below `threshold`."""
        xp, thresholds = self._device.xp, QuartetThresholds(threshold, 0.0, 1.0)
        min_norm = threshold / max(_estimate_max_norm(density_matrix), 1e-30)
        records: dict[PairClass, DeviceArray] = {}
        source = _get_source(density_matrix)
        for batch in self._batches:
            if records.keys() != batch.indices.keys():  # a region's batches are consecutive
                records.clear()
                records.update((bra, bra.compute_derivative_records()) for bra in batch.indices)
            task = self._load_task(batch, source)
            outputs = {bra: xp.zeros((len(x), DERIVATIVE_SIZE)) for bra, x in batch.indices.items()}
            for kets in self._iterate_kets(task, min_norm):
                launches = [
                    self._prepare_launch(
                        task,
                        kets,
                        bra,
                        ket,
                        thresholds,
                        output,
                        np.float64,
                        records[bra],
                        derivatives.with_strain,
                    )
                    for bra, output in outputs.items()
                    for ket in kets.region.pairs.classes
                ]
                launch_kernels(self._device, launches)
                del launches, kets
            del task
            for bra, output in outputs.items():
                self._add_pair_derivatives(bra, batch.indices[bra], 4 * factor * output, derivatives)

    def _add_pair_derivatives(
        self, bra: PairClass, indices: DeviceArray, output: DeviceArray, derivatives: Derivatives
    ) -> None:
        derivatives.add(bra.atoms[indices].ravel(), output[:, :GRADIENT_SIZE].reshape(-1, 3))
        if derivatives.with_strain and len(indices):
            records = bra.offsets[indices]
            first = self._pairs.positions[bra.atoms[indices, 0]] - bra.records[records, : Z + 1]
            derivatives.add_strain(first, output[:, :3])
            derivatives.add_strain(first + bra.products.vectors[records], output[:, 3:GRADIENT_SIZE])
            derivatives.strain += self._device.to_host(output[:, GRADIENT_SIZE:].sum(axis=0)).reshape(3, 3)

    def _prepare_launch(
        self,
        task: _Task,
        kets: _Kets,
        bra: PairClass,
        ket: PairClass,
        thresholds: QuartetThresholds,
        output: DeviceArray,
        real: Any,
        derivative_records: DeviceArray | None = None,
        with_strain: bool = False,
    ) -> tuple[Any, ...]:
        gradient, classes = derivative_records is not None, (bra.angular_momenta, ket.angular_momenta)
        records: Any = derivative_records if gradient else bra.records
        tiles, density, indices = ket.tiles, task.density, task.batch.indices[bra]
        if real is np.float32:
            records, tiles, density = bra.fp32_records, ket.fp32_tiles, task.fp32_density
        copy_count = 1 if gradient else len(output) // len(density)
        if self._device.is_gpu:
            parameters = self._pairs.parameters
            split_count = max(
                parameters.min_exchange_splits, parameters.exchange_teams // max(len(indices), 1)
            )
            split_count = min(len(ket.spheres), split_count)
            team_count = len(indices) * split_count
        else:
            split_count, team_count = 1, len(indices) if gradient else min(copy_count, len(indices))
            is_worth_compiling = self._variant == COULOMB or self._system.n_atoms >= MIN_SPECIALIZED_ATOMS
            if gradient or not is_worth_compiling or bra.degree + ket.degree > MAX_CPU_CLASS_DEGREE:
                classes = ANY_CLASS, ANY_CLASS
        is_symmetric = bra.angular_momenta == ket.angular_momenta and not gradient
        parity = int(task.batch.region.index > kets.region.index) if is_symmetric and bra is not ket else -1
        work = WorkPartition(
            team_count, split_count, copy_count, is_symmetric and bra is ket, parity, 3 * with_strain
        )
        bra_arrays = records.ravel(), records.shape[1], bra.offsets, bra.shells.ravel(), bra.atoms.ravel()
        ket_arrays = tiles.ravel(), tiles.shape[1], ket.tile_offsets, ket.spheres.ravel()
        bounds = kets.density_bounds[2 * kets.region.first_bins[ket] :]
        return (
            *(make_quartet_kernel(*classes, self._variant, gradient, real), team_count, work),
            BraArrays(*bra.angular_momenta, *bra_arrays, bra.bins, indices),
            KetArrays(*ket.angular_momenta, *ket_arrays, bounds, 2 * kets.region.bin_count),
            *(kets.strip_arrays, thresholds, self._tables[real], density, output.ravel()),
        )


def _get_source(matrix: BlockMatrix | DeviceArray) -> RowFetcher | DeviceArray:
    return RowFetcher(matrix) if isinstance(matrix, BlockMatrix) else matrix


def _estimate_max_norm(matrix: BlockMatrix | DeviceArray) -> float:
    return NORM_PER_ENTRY * (
        matrix.norm("max") if isinstance(matrix, BlockMatrix) else float(abs(matrix).max())
    )
