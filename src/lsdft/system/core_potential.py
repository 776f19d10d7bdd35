"""The parameters of semilocal effective core potentials (ECPs), and the electrons that they leave."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ase.data import atomic_numbers
from numpy.typing import NDArray

from lsdft.errors import InputError
from lsdft.system.pseudopotential import Pseudopotential

LOCAL_CHANNEL, MAX_CHANNEL = -1, 5
MAX_POWER = 6
# The s, p, d and f electrons of each closed-shell core, by its electron count
CORE_CONFIGURATIONS = {
    sum(counts): counts
    for counts in (
        *((0, 0, 0, 0), (2, 0, 0, 0), (4, 6, 0, 0), (6, 12, 0, 0), (6, 12, 10, 0), (8, 18, 10, 0)),
        *((8, 18, 20, 0), (10, 24, 20, 0), (8, 18, 20, 14), (10, 24, 20, 14), (10, 24, 30, 14)),
        *((12, 30, 30, 14), (10, 24, 30, 28)),
    )
}
PALLADIUM_CORE, XENON_CORE = 46, 54
LANTHANIDES = range(57, 72)
# The s and f electrons that a ground state has in its d shell, against Madelung's rule, by atomic number
S_TO_D_COUNTS = dict.fromkeys((24, 29, 41, 42, 44, 45, 47, 78, 79), 1) | {46: 2}
F_TO_D_COUNTS = dict.fromkeys((57, 58, 64, 89, 91, 92, 93, 96), 1) | {90: 2}


class RadialTerm(NamedTuple):
    """coefficient r^power exp(-exponent r^2). Files give `power` + 2."""

    power: int
    exponent: float
    coefficient: float


def evaluate_channel(terms: Iterable[RadialTerm], radii: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the sum of `terms` at `radii`."""
    return sum((c * radii**power * np.exp(-exponent * radii**2) for power, exponent, c in terms), 0 * radii)


@dataclass(frozen=True)
class CorePotential:
    """The operator -(Z - `core_electron_count`) / r + local(r) + sum_lm |lm> channels[l](r) <lm|."""

    core_electron_count: int
    local: tuple[RadialTerm, ...]
    channels: tuple[tuple[RadialTerm, ...], ...]

    @classmethod
    def from_rows(
        cls, core_electron_count: int, rows: Mapping[int, Iterable[tuple[int, float, float]]]
    ) -> "CorePotential":
        """`rows` has the (power + 2, exponent, coefficient) of each angular momentum and `LOCAL_CHANNEL`."""
        terms = {
            channel: tuple(RadialTerm(n - 2, exponent, c) for n, exponent, c in channel_rows if c)
            for channel, channel_rows in rows.items()
        }
        channel_count = 1 + max((channel for channel in terms if terms[channel]), default=LOCAL_CHANNEL)
        channels = tuple(terms.get(channel, ()) for channel in range(channel_count))
        return cls(core_electron_count, terms.get(LOCAL_CHANNEL, ()), channels)

    def get_channel(self, angular_momentum: int) -> tuple[RadialTerm, ...]:
        return self.channels[angular_momentum] if angular_momentum < len(self.channels) else ()

    def build_ion(self, element: str) -> Pseudopotential:
        """Return the point charge of the nucleus and the core, with the neutral atom's other electrons."""
        atomic_number, electrons = atomic_numbers[element], np.zeros(4, np.int64)
        configuration = Pseudopotential.from_atomic_number(atomic_number).electrons
        electrons[: len(configuration)] = configuration
        is_f_in_core = atomic_number in LANTHANIDES and self._has_4f_core(atomic_number)
        s_count = S_TO_D_COUNTS.get(atomic_number, 0)
        f_count = electrons[3] if is_f_in_core else F_TO_D_COUNTS.get(atomic_number, 0)
        electrons += [-s_count, 0, s_count + f_count, -f_count]
        if is_f_in_core:
            core = np.add(
                CORE_CONFIGURATIONS[PALLADIUM_CORE], [0, 0, self.core_electron_count - PALLADIUM_CORE, 0]
            )
        else:
            core = np.array(CORE_CONFIGURATIONS.get(self.core_electron_count, electrons + 1))
        if (core > electrons).any() or self.core_electron_count >= atomic_number:
            raise InputError(
                f"The core potential of {element} replaces {self.core_electron_count} electrons, which "
                "are not closed inner shells of that atom. Check its nelec."
            )
        return Pseudopotential(np.trim_zeros(electrons - core, "b").tolist(), 0.0, [], [], [])

    def _has_4f_core(self, atomic_number: int) -> bool:
        """Whether a lanthanide's core is [Pd] 4f^n. Unlike [Xe], that always has an f channel."""
        if self.core_electron_count == XENON_CORE and not self.get_channel(3):
            return False
        return 0 < self.core_electron_count - PALLADIUM_CORE <= min(atomic_number - LANTHANIDES.start + 1, 14)
