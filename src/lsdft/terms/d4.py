"""The D4 dispersion energy, from the dftd4 package.

Caldeweyher and others, J. Chem. Phys. 150, 154122 (2019) and Phys. Chem. Chem. Phys. 22, 8499 (2020).
"""

import numpy as np

from blocksparse.backend import get_device
from lsdft.errors import InputError
from lsdft.system.derivatives import Derivatives
from lsdft.system.dispersion_parameters import (
    D4_COORDINATION_CUTOFF,
    THREE_BODY_CUTOFF,
    get_parameter_key,
)
from lsdft.system.structure import System

BYTES_PER_ATOM_PAIR = 160  # the package's dense matrices and their derivatives


class D4Model:
    """Every rank solves for the atomic charges, and sums a part of the pairs and triples, on the host."""

    def __init__(self, system: System, xc: str, cutoff: float) -> None:
        """`cutoff` is in bohr."""
        try:
            from dftd4.interface import DampingParam
        except ImportError as error:
            raise InputError("D4 dispersion needs the package dftd4. Install the extra 'd4'.") from error
        try:
            self._parameters = DampingParam(method=get_parameter_key(xc), atm=True)
        except RuntimeError as error:
            raise InputError(
                f"The dispersion d4 has no parameters for the functional {xc}. Use another --xc, such as pbe."
            ) from error
        self._system, self._cutoff, self._atoms = system, cutoff, np.flatnonzero(~system.is_ghost)
        byte_count = BYTES_PER_ATOM_PAIR * len(self._atoms) ** 2
        if byte_count > (available_bytes := get_device("cpu").budget.get_available_bytes()):
            raise InputError(
                f"D4 needs {byte_count / 1e9:.3g} GB of host memory for {len(self._atoms)} atoms, and "
                f"{available_bytes / 1e9:.3g} GB are available. Use --dispersion d3bj, which scales linearly."
            )

    def compute_energy(self, derivatives: Derivatives | None) -> float:
        """Collective. Return the total energy, and add this rank's part of its derivatives."""
        from dftd4.interface import DispersionModel

        system, atoms, cutoff, ranks = self._system, self._atoms, self._cutoff, self._system.ranks
        # The package's Ewald sum is three-dimensional, so non-periodic vectors are extended by the cutoff.
        cell = system.get_padded_cell(cutoff)
        lattice = {"lattice": cell, "periodic": np.ones(3, bool)} if system.periodic.any() else {}
        with ranks.propagate_errors():
            model = DispersionModel(system.numbers[atoms], system.positions[atoms], system.charge, **lattice)
            model.set_realspace_cutoff(
                cutoff, min(cutoff, THREE_BODY_CUTOFF), min(cutoff, D4_COORDINATION_CUTOFF)
            )
            model.set_work_partition(ranks.rank, ranks.size)
            output = model.get_dispersion(self._parameters, grad=derivatives is not None)
        if derivatives:
            gradient = np.zeros((system.n_atoms, 3))
            gradient[atoms] = output["gradient"]
            derivatives.add_per_atom(gradient)
            derivatives.strain += output["virial"]
        return ranks.sum(float(output["energy"]))
