"""Gaussian orbitals with a plane-wave density (GPW), for pseudopotential calculations."""

from blocksparse.backend import Device
from lsdft.discretization.base import Discretization
from lsdft.grids.uniform.multigrid import Multigrid
from lsdft.integrals.shell_pairs import PrimitivePairList
from lsdft.runtime.timing import Timings
from lsdft.settings.tolerances import Tolerances
from lsdft.system.structure import System


class GPWDiscretization(Discretization):
    """`cutoff` is that of the finest grid, in Rydberg."""

    def __init__(
        self,
        device: Device,
        system: System,
        cutoff: float,
        tolerances: Tolerances,
        timings: Timings,
        is_dense: bool = False,
        eps_overlap: float | None = None,
        is_long_ranged: bool = False,
    ) -> None:
        with timings.measure_phase("neighbours"):
            pair_list = PrimitivePairList(device, system, tolerances.product)
        super().__init__(pair_list, timings, is_dense, eps_overlap, is_long_ranged)
        with timings.measure_phase("grid_setup"):
            self._multigrid = Multigrid(pair_list, cutoff, tolerances)

    def get_multigrid(self, spacing: float | None = None) -> Multigrid:
        return self._multigrid
