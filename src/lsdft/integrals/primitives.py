"""Sets of atomic functions, decomposed by exponent.

A primitive is one exponent of one set, with every function that uses it. In a MOLOPT set all
shells share their exponents, so the 13 functions of oxygen are 5 primitives instead of 25.
"""

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lsdft.integrals.harmonics import compute_solid_harmonics
from lsdft.system.basis_set import Shell


class Primitives:
    """The primitives of several sets; those of set s are `set_offsets[s]:set_offsets[s + 1]`."""

    def __init__(self, sets: Sequence[Sequence[Shell]]) -> None:
        self.sets = sets
        self.set_sizes = np.array([sum(shell.size for shell in shells) for shells in sets])
        exponents = [sorted({x for shell in shells for x in shell.exponents}) for shells in sets]
        self.set_offsets = np.cumsum([0, *map(len, exponents)])
        self.set_of_primitive = np.repeat(np.arange(len(sets)), np.diff(self.set_offsets))
        self.exponents = np.concatenate(exponents)

        max_degree = max(shell.degree for shells in sets for shell in shells)
        self.degrees = np.zeros(len(self.exponents), np.int64)
        # No function of primitive k exceeds sum_d envelopes[d, k] r^d times its Gaussian.
        self.envelopes = np.zeros((max_degree + 1, len(self.exponents)))
        for primitive in range(len(self.exponents)):
            for shell, _, coefficient in self.list_shells(primitive):
                bound = abs(coefficient) * np.sqrt(shell.size / (4 * np.pi))
                self.envelopes[shell.degree, primitive] = max(bound, self.envelopes[shell.degree, primitive])
                self.degrees[primitive] = max(shell.degree, self.degrees[primitive])

    def list_shells(self, primitive: int) -> list[tuple[Shell, int, float]]:
        """Return the shells that use `primitive`, each with its function offset and its coefficient."""
        shells, exponent = self.sets[self.set_of_primitive[primitive]], self.exponents[primitive]
        offsets = np.cumsum([0, *(shell.size for shell in shells)])
        return [
            (shell, int(offset), float(np.equal(shell.exponents, exponent) @ np.array(shell.coefficients)))
            for shell, offset in zip(shells, offsets, strict=False)
            if exponent in shell.exponents
        ]

    def tabulate_terms(self, axes: NDArray[np.float64]) -> NDArray[Any]:
        """Return the nonzero coefficients of all functions over monomials in the coordinates along `axes`."""
        get_harmonics, rows = cache(partial(compute_solid_harmonics, axes=axes)), []
        for primitive in range(len(self.exponents)):
            for shell, offset, coefficient in self.list_shells(primitive):
                table = coefficient * get_harmonics(shell.angular_momentum, shell.radial_power)
                for m, monomial in zip(*np.nonzero(table), strict=True):
                    rows.append((primitive, offset + m, monomial, shell.angular_momentum, table[m, monomial]))
        fields = [(name, np.int64) for name in ("primitive", "function", "monomial", "angular_momentum")]
        return np.array(rows, dtype=[*fields, ("coefficient", np.float64)])


@lru_cache(maxsize=8)
def get_primitives(sets: tuple[tuple[Shell, ...], ...]) -> Primitives:
    """Return the primitives of `sets`, cached because all geometries of a trajectory share them."""
    return Primitives(sets)
