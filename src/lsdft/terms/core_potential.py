"""Effective core potentials, without the Coulomb tail of each ion, which is in the nuclear attraction."""

from lsdft.integrals.matrix import AOMatrix
from lsdft.integrals.one_electron.local_channel import LocalChannels
from lsdft.integrals.one_electron.semilocal_channels import SemilocalChannels
from lsdft.integrals.shell_pairs import PrimitivePairList
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.terms.term import LinearTerm


class EffectiveCorePotential(LinearTerm):
    name = "core_potential"

    def __init__(self, pair_list: PrimitivePairList) -> None:
        self._pair_list, packed = pair_list, pair_list.pattern.zeros()
        for channels in self._build_channels():
            channels.add_matrix(packed)
        self.matrix = AOMatrix(pair_list.pattern, packed)

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        weights = self._pair_list.pattern.double_off_diagonal(state.sum_density_matrices().to_packed())
        for channels in self._build_channels():
            channels.add_derivatives(weights, derivatives)

    def _build_channels(self) -> tuple[LocalChannels, SemilocalChannels]:
        pair_list = self._pair_list
        return LocalChannels(pair_list), SemilocalChannels(pair_list.system, pair_list.pattern)
