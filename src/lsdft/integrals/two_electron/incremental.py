"""Fock builds from the change of the density matrix, which screening makes cheaper as the SCF converges."""

from collections.abc import Callable
from typing import Any

from lsdft.integrals.matrix import AOMatrix


class IncrementalBuilder:
    """G(P) and the energy tr(P G) / 2 for a linear, symmetric G, which `build(P, threshold)` returns."""

    _density: AOMatrix
    _matrix: AOMatrix

    def __init__(self, build: Callable[[AOMatrix, Any], AOMatrix]) -> None:
        self._build = build
        self._threshold: Any = None
        self._energy = 0.0

    def __call__(self, density_matrix: AOMatrix, threshold: Any) -> tuple[AOMatrix, float]:
        """Collective. Return G and the energy."""
        if threshold != self._threshold:
            self._threshold, self._density = threshold, density_matrix
            self._matrix = self._build(density_matrix, threshold)
            self._energy = density_matrix.dot(self._matrix) / 2
        else:
            change, self._density = density_matrix - self._density, density_matrix
            increment = self._build(change, threshold)
            self._matrix += increment
            # In this form, the screening error of an increment multiplies only the change, and not all of P.
            self._energy += change.dot(self._matrix) - change.dot(increment) / 2
        return self._matrix, self._energy
