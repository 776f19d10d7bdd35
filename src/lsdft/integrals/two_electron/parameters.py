"""The tunable parameters of the Coulomb and exchange kernels. None of them needs a compilation."""

from dataclasses import dataclass, replace
from typing import ClassVar

from blocksparse.backend import Device
from lsdft.system.structure import System

KERNEL_NAME = "two_electron"


@dataclass(frozen=True)
class TwoElectronParameters:
    atoms_per_bin: int = 3  # larger bins sort their products better by bound, and worse by position
    exchange_teams: int = 1 << 15  # the GPU teams per launch, which are reached by splitting the bins
    min_exchange_splits: int = 4  # with 4, the teams of a thread block process one pair, and finish together
    coulomb_teams: int = 1 << 18
    coulomb_chunk: int = 256  # sources that are summed in registers before each store

    VERSION: ClassVar = 1
    CHOICES: ClassVar[dict[str, tuple[int, ...]]] = {
        "atoms_per_bin": (1, 2, 3, 5, 8, 12, 20),
        "exchange_teams": (1 << 13, 1 << 15, 1 << 17, 1 << 19, 1 << 21),
        "min_exchange_splits": (1, 2, 4, 8),
        "coulomb_teams": (1 << 14, 1 << 16, 1 << 18, 1 << 20),
        "coulomb_chunk": (32, 64, 128, 256, 512),
    }

    def fits_device(self, device: Device) -> bool:
        """The CPU does not split a team's work."""
        return device.is_gpu or self == TwoElectronParameters(
            self.atoms_per_bin, coulomb_chunk=self.coulomb_chunk
        )


def has_default_coulomb_parameters(parameters: TwoElectronParameters) -> bool:
    default = TwoElectronParameters()
    return parameters == replace(
        parameters, coulomb_teams=default.coulomb_teams, coulomb_chunk=default.coulomb_chunk
    )


def get_tuning_shape(system: System) -> tuple[int, int, int]:
    """Return the key in the tuning table: the angular momenta, the most primitives, and the periodicity."""
    shells = [shell for kind in system.kinds for shell in kind.shells]
    return (
        1 + max(shell.angular_momentum for shell in shells),
        max(len(shell.exponents) for shell in shells),
        1 + int(system.periodic.sum()),
    )
