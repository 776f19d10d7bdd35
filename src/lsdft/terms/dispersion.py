"""The dispersion correction: D3 with or without its three-body term, or D4."""

import numpy as np
from ase.data import chemical_symbols
from ase.units import Bohr

from blocksparse.backend import Device
from lsdft.errors import InputError
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.system.dispersion_parameters import MAX_ATOMIC_NUMBER, PAIR_CUTOFF, find_d3_damping
from lsdft.system.structure import System
from lsdft.terms.d3 import D3Model
from lsdft.terms.d4 import D4Model
from lsdft.terms.term import Contribution, Term


def _compute_switching_width(cutoff: float) -> float:
    """CP2K switches zero-damped terms off over the last bohr, as a function of the squared distance.

    The switch here is a function of the distance. This width, in bohr, gives it the same midpoint.
    """
    return 2 * cutoff - float(np.sqrt(2 * (cutoff**2 + max(cutoff - 1, 0) ** 2)))


class Dispersion(Term):
    """`variant` is "d3" for zero damping or "d3bj" for rational damping, either with "atm", or "d4"."""

    name = "dispersion"

    def __init__(self, system: System, xc: str, variant: str, cutoff: float | None = None) -> None:
        """`cutoff`, in Angstrom, truncates the pair sum, and the other sums if their defaults are longer."""
        if (number := system.numbers.max()) > MAX_ATOMIC_NUMBER:
            raise InputError(f"The dispersion {variant} has no parameters for {chemical_symbols[number]}.")
        self._system, self._has_three_body_term = system, variant.endswith("atm")
        self._cutoff = PAIR_CUTOFF if cutoff is None else cutoff / Bohr
        self._d4_model = D4Model(system, xc, self._cutoff) if variant == "d4" else None
        if not self._d4_model:
            self._damping = find_d3_damping(xc, is_rational=variant.startswith("d3bj"))
            is_switched = cutoff is not None and not self._damping.is_rational
            self._switching_width = _compute_switching_width(self._cutoff) if is_switched else 0.0
        self._energy: float | None = None

    def evaluate_energy(self, state: ElectronicState) -> Contribution:
        if self._energy is None:
            self._energy = self.compute_energy(state.discretization.device)
        return Contribution(self._energy)

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        self._energy = self.compute_energy(state.discretization.device, derivatives)

    def compute_energy(self, device: Device, derivatives: Derivatives | None = None) -> float:
        """Collective. The energy depends on the atoms alone."""
        if self._d4_model:
            return self._d4_model.compute_energy(derivatives)
        model = D3Model(device, self._system, self._damping, self._cutoff, self._switching_width)
        return model.compute_energy(self._has_three_body_term, derivatives)
