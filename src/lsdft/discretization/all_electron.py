"""Gaussian orbitals for all electrons of a molecule."""

import numpy as np
from ase.units import Bohr

from blocksparse.backend import Device
from lsdft.discretization.base import Discretization
from lsdft.grids.uniform.multigrid import Multigrid
from lsdft.integrals.shell_pairs import PrimitivePairList
from lsdft.runtime.timing import Timings
from lsdft.settings.tolerances import Tolerances
from lsdft.system.structure import System

# The charge under which a primitive pair is neglected. Its kinetic energy can be a million times larger.
PAIR_THRESHOLD = 1e-16
DEFAULT_SPACING, MIN_SPACING = 0.1, 0.02  # Angstrom


class AllElectronDiscretization(Discretization):
    def __init__(
        self,
        device: Device,
        system: System,
        timings: Timings,
        eps_overlap: float | None = None,
        is_dense: bool = True,
    ) -> None:
        with timings.measure_phase("neighbours"):
            pair_list = PrimitivePairList(device, system, PAIR_THRESHOLD)
        super().__init__(pair_list, timings, is_dense, eps_overlap, is_long_ranged=True)

    def get_multigrid(self, spacing: float | None = None) -> Multigrid:
        """Return a multigrid for output. It samples the core density exactly, but does not resolve it."""
        cutoff = (np.pi * Bohr / max(spacing or DEFAULT_SPACING, MIN_SPACING)) ** 2
        return Multigrid(self.pair_list, cutoff, Tolerances())
