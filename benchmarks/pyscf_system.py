"""Gives PySCF the atoms and the basis functions of an lsdft system."""

from itertools import groupby

import numpy as np
from pyscf import gto


def group_contractions(shells):
    """Shells with equal exponents form one general contraction, which is faster in PySCF."""
    for (angular_momentum, exponents), group in groupby(shells, lambda s: (s.angular_momentum, s.exponents)):
        norms = gto.gto_norm(angular_momentum, np.array(exponents))
        columns = [shell.coefficients / norms for shell in group]
        yield [angular_momentum, *np.column_stack([exponents, *columns]).tolist()]


def convert_system(system):
    """Return the arguments of `gto.M`, and the index in lsdft of each of PySCF's basis functions."""
    kinds = [system.kinds[kind] for kind in system.kind_of_atom]
    arguments = {
        "atom": [(kind.element, position) for kind, position in zip(kinds, system.positions, strict=True)],
        "basis": {kind.element: list(group_contractions(kind.shells)) for kind in system.kinds},
        "unit": "bohr",
    }
    # PySCF sorts each atom's shells by angular momentum.
    shell_keys = [
        (atom, shell.angular_momentum)
        for atom, kind in enumerate(kinds)
        for shell in kind.shells
        for _ in range(shell.size)
    ]
    return arguments, np.lexsort(np.transpose(shell_keys)[::-1])
