"""Hirshfeld weights of a molecule, integrated on atom-centred grids."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import DeviceArray
from lsdft.discretization.base import Discretization
from lsdft.grids.atomic.contraction import gather_blocks, scatter_blocks, sum_over_functions, sum_over_points
from lsdft.grids.atomic.orbitals import Orbitals
from lsdft.grids.atomic.rules import FINE
from lsdft.grids.atomic.screening import Chunk
from lsdft.integrals.block_table import make_block_table
from lsdft.integrals.matrix import AOMatrix
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.system.localisation import DENSITY_FLOOR, ProAtom
from lsdft.terms.xc_quadrature import make_chunked_grid


class QuadratureHirshfeldOperator:
    def __init__(self, discretization: Discretization, pro_atoms: Sequence[ProAtom]) -> None:
        self._discretization, device, system = discretization, discretization.device, discretization.system
        self._device, self._orbitals = device, Orbitals(device, system)
        self._grid, self._chunks = make_chunked_grid(device, system, FINE)
        self._table = make_block_table(device, system, discretization.overlap)
        self._positions = device.asarray(system.positions)
        self._gaussians = [(device.asarray(x.amplitudes), device.asarray(x.exponents)) for x in pro_atoms]

    def _iterate_pro_atoms(self, chunk: Chunk) -> Iterator[tuple[DeviceArray, DeviceArray]]:
        """Yield each atom's density at the points, and its gradient."""
        for position, (amplitudes, exponents) in zip(self._positions, self._gaussians, strict=True):
            vectors = chunk.points - position[:, None, None]
            gaussians = self._device.xp.exp(-(vectors**2).sum(axis=0)[..., None] * exponents)
            yield gaussians @ amplitudes, vectors * (gaussians @ (-2 * exponents * amplitudes))

    def _compute_weight(
        self, chunk: Chunk, coefficients: NDArray[np.float64]
    ) -> tuple[DeviceArray, DeviceArray]:
        """Return the weight and its denominator."""
        numerator: Any = 0.0
        denominator: Any = DENSITY_FLOOR
        for coefficient, (density, _) in zip(
            coefficients.tolist(), self._iterate_pro_atoms(chunk), strict=True
        ):
            numerator, denominator = numerator + coefficient * density, denominator + density
        return numerator / denominator, denominator

    def _evaluate_basis(self, chunk: Chunk, component_count: int) -> DeviceArray:
        values = self._device.xp.empty((component_count, *chunk.functions.shape, chunk.weights.shape[1]))
        self._orbitals.evaluate_functions(chunk.points, chunk.boxes, chunk.functions, values)
        return values

    def compute_matrix(self, coefficients: NDArray[np.float64]) -> AOMatrix:
        matrix = self._device.xp.zeros(self._table.size)
        for chunk in self._chunks:
            values, (weight, _) = self._evaluate_basis(chunk, 1)[0], self._compute_weight(chunk, coefficients)
            blocks = (values * (weight * chunk.weights)[:, None]) @ values.swapaxes(1, 2)
            scatter_blocks(self._table, self._device.asarray(blocks), chunk.functions, matrix)
        return AOMatrix(self._discretization.pattern, self._table.reduce_matrix(matrix) / 2)

    def compute_populations(self, state: ElectronicState) -> NDArray[np.float64]:
        device, xp = self._device, self._device.xp
        matrices = list(map(self._table.gather_matrix, state.density_matrices))
        populations = xp.zeros((len(matrices), len(self._positions)))
        for chunk in self._chunks:
            values = self._evaluate_basis(chunk, 1)
            pro_atoms = xp.stack([density.ravel() for density, _ in self._iterate_pro_atoms(chunk)])
            pro_atoms *= chunk.weights.ravel() / (pro_atoms.sum(axis=0) + DENSITY_FLOOR)
            blocks = xp.empty((*chunk.functions.shape, chunk.functions.shape[1]))
            for spin, matrix in enumerate(matrices):
                gather_blocks(self._table, matrix, chunk.functions, blocks)
                density = sum_over_functions(device, values, device.asarray(blocks @ values[0]))
                populations[spin] += pro_atoms @ density.ravel()
        return self._discretization.ranks.sum(device.to_host(populations))

    def add_derivatives(
        self, state: ElectronicState, coefficients: NDArray[np.float64], derivatives: Derivatives
    ) -> None:
        device, xp, grid = self._device, self._device.xp, self._grid
        point_terms, point_gradients = xp.zeros(grid.weights.shape), xp.zeros(grid.points.shape)
        atom_gradients = xp.zeros(self._positions.shape)
        matrices = list(map(self._table.gather_matrix, state.density_matrices))
        for chunk in self._chunks:
            values = self._evaluate_basis(chunk, 4)
            blocks = xp.empty((*chunk.functions.shape, chunk.functions.shape[1]))
            for matrix, channel in zip(matrices, coefficients, strict=True):
                weight, denominator = self._compute_weight(chunk, channel)
                gather_blocks(self._table, matrix, chunk.functions, blocks)
                product = device.asarray((blocks @ values[0]) * chunk.weights[:, None])
                fields = sum_over_functions(device, values, product)  # the density, and half its gradient
                product *= weight[:, None]
                function_sums = sum_over_points(device, values[1:], product).reshape(3, -1)
                derivatives.add(self._orbitals.atoms[chunk.functions.reshape(-1)], -2 * function_sums.T)
                gradient, ratio = 2 * weight * fields[1:], fields[0] / denominator
                for atom, (_, pro_gradient) in enumerate(self._iterate_pro_atoms(chunk)):
                    pro_gradient *= (float(channel[atom]) - weight) * ratio
                    gradient += pro_gradient
                    atom_gradients[atom] -= pro_gradient.sum(axis=(1, 2))
                point_terms[chunk.batches] += weight * fields[0]
                point_gradients[:, chunk.batches] += gradient
        derivatives.add_per_atom(atom_gradients)
        grid.add_derivatives(point_terms, point_gradients, derivatives)
