"""Molden files: the atoms, the basis set and the orbitals of a molecule."""

from collections.abc import Iterator, Sequence
from math import gamma

import numpy as np
from ase.data import chemical_symbols

from blocksparse.backend import HostArray
from lsdft.errors import InputError
from lsdft.system.basis_set import Shell
from lsdft.system.structure import System

SHELL_LETTERS = "spdfg"
# The eigenvalues in Hartree, the occupations in electrons, and the coefficients with one column per orbital
SpinOrbitals = tuple[HostArray, HostArray, HostArray]


def check_molden_system(system: System) -> None:
    """Raise `InputError` if the format cannot represent the orbitals of `system`."""
    if system.periodic.any():
        raise InputError(
            "Molden files are for molecules, not periodic structures. Use --periodic none, or --orbitals."
        )
    for kind in system.kinds:
        if (maximum := max(shell.angular_momentum for shell in kind.shells)) >= len(SHELL_LETTERS):
            raise InputError(
                f"The basis of {kind.element} has angular momentum {maximum}, and Molden files go up to g "
                "functions (4). Choose a smaller --basis."
            )


def iterate_molden_text(system: System, channels: Sequence[SpinOrbitals]) -> Iterator[str]:
    """Yield the consecutive parts of the file. A ghost has the atomic number 0."""
    is_ghost = system.is_ghost
    atoms = [
        (index + 1, chemical_symbols[number], 0 if is_ghost[index] else number, system.kinds[kind])
        for index, (number, kind) in enumerate(zip(system.numbers, system.kind_of_atom, strict=True))
    ]
    yield "[Molden Format]\n[Atoms] AU\n"
    for (index, symbol, number, _), position in zip(atoms, system.positions + system.origin, strict=True):
        yield f"{symbol:<2} {index:5d} {number:3d}" + "".join(f" {x:18.12f}" for x in position) + "\n"
    if system.is_valence_only:
        yield "[Pseudo]\n"
        yield from (f"{x:<2} {index:5d} {kind.pseudopotential.valence:3d}\n" for index, x, _, kind in atoms)
    yield "[GTO]\n"
    yield from (f"{index} 0\n{''.join(map(_format_shell, kind.shells))}\n" for index, _, _, kind in atoms)
    yield "[5D]\n[7F]\n[9G]\n[MO]\n"
    order = _get_function_order([shell for *_, kind in atoms for shell in kind.shells])
    row_format = "".join(f"{row:5d} %19.12e\n" for row in range(1, len(order) + 1))
    for spin, (energies, occupations, coefficients) in zip(("Alpha", "Beta"), channels, strict=False):
        for energy, occupation, column in zip(energies, occupations, coefficients[order].T, strict=True):
            yield f" Sym= A\n Ene= {energy:.10f}\n Spin= {spin}\n Occup= {occupation:.10f}\n"
            yield row_format % tuple(column.tolist())


def _format_shell(shell: Shell) -> str:
    """Molden's contraction coefficients are those of normalised primitives."""
    power = shell.angular_momentum + 1.5
    return f" {SHELL_LETTERS[shell.angular_momentum]} {len(shell.exponents)} 1.00\n" + "".join(
        f" {exponent:19.12e} {coefficient * (gamma(power) / (2 * (2 * exponent) ** power)) ** 0.5:19.12e}\n"
        for exponent, coefficient in zip(shell.exponents, shell.coefficients, strict=True)
    )


def _get_function_order(shells: Sequence[Shell]) -> HostArray:
    """Return the function indices in Molden's order: x, y, z for p, and otherwise m = 0, 1, -1, 2, -2, ..."""
    indices: list[int] = []
    for shell in shells:
        m = np.arange(shell.size) - shell.angular_momentum
        order = np.arange(3) if shell.size == 3 else np.lexsort((-m, abs(m)))
        indices += (len(indices) + order).tolist()
    return np.array(indices)
