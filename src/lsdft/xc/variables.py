"""The variables of an energy density at a point, in terms of the densities of the spin channels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import pi

from lsdft.xc.expression import Value, cbrt, isolate, select, step

SEITZ_RADIUS = (3 / (4 * pi)) ** (1 / 3)  # times density^(-1/3)
FERMI_WAVENUMBER = (3 * pi**2) ** (1 / 3)  # times density^(1/3)

MIN_SIGMA = 1e-60  # added to sigma, so that its square root has a derivative
MIN_SPIN_FACTOR = 2.0**-52  # 1 - zeta at full polarisation, as in libxc
MAX_TAU_DEFICIT = 0.1  # the fraction by which tau can fall below the von Weizsaecker tau
MIN_TAU_FRACTION = 0.02  # of the uniform gas's tau; below it, tau_W / tau is regularised
CORE_DENSITY = 30.0  # above it that fraction decays, since it would shift the energy at bare nuclei


@dataclass(frozen=True)
class Density:
    """A density `n` with `sigma` = |grad n|^2, and the kinetic-energy density `tau`."""

    n: Value
    sigma: Value = 0.0
    tau: Value = 0.0

    def multiply(self, factor: float) -> "Density":
        return Density(factor * self.n, factor**2 * self.sigma, factor * self.tau)

    @property
    def rs(self) -> Value:
        return isolate(SEITZ_RADIUS / cbrt(self.n))  # r2SCAN differentiates by rs at constant zeta

    @property
    def k_fermi(self) -> Value:
        return FERMI_WAVENUMBER * cbrt(self.n)

    @property
    def s2(self) -> Value:
        """The square of the reduced gradient."""
        return self.sigma * (0.5 / self.k_fermi / self.n) ** 2

    @property
    def tau_weizsaecker(self) -> Value:
        return self.sigma / (8 * self.n)

    @property
    def tau_uniform(self) -> Value:
        """That of the unpolarised electron gas."""
        return 0.3 * self.k_fermi**2 * self.n

    @property
    def z(self) -> Value:
        """tau_W / tau. Where both vanish, it goes smoothly to 1, its limit at the maximum of an orbital."""
        offset = self.compute_tau_offset()
        return (self.tau_weizsaecker + offset) / (self.tau + offset)

    def compute_tau_offset(self) -> Value:
        """Return what is added to both tau and tau_W where tau is below `MIN_TAU_FRACTION`."""
        floor = MIN_TAU_FRACTION * self.tau_uniform / (1 + (self.n / CORE_DENSITY) ** 2)
        return step(floor - self.tau) * (floor - self.tau) ** 2 / floor

    def compute_tau_deficit(self) -> Value:
        """Return tau_W - tau where that is positive, saturating at `MAX_TAU_DEFICIT`."""
        excess, width = self.tau - self.tau_weizsaecker, MAX_TAU_DEFICIT * self.tau_weizsaecker
        deficit = (step(excess) - 1) * excess
        return width * deficit / (width + deficit)


@dataclass(frozen=True)
class SpinDensity:
    """The densities of both spins and their sum. The `spin_factors` are 1 + zeta and 1 - zeta."""

    total: Density
    spins: tuple[Density, Density]
    spin_factors: tuple[Value, Value]
    spin_roots: tuple[Value, Value]  # the cube roots of `spin_factors`

    @classmethod
    def from_channels(
        cls, densities: Sequence[Value], sigmas: Sequence[Value], taus: Sequence[Value]
    ) -> "SpinDensity":
        """The arguments are those of `Functional.evaluate_xc`."""
        sigmas = [sigma + MIN_SIGMA for sigma in sigmas] or [0.0] * 3
        channels = [Density(n, sigma) for n, sigma in zip(densities, sigmas, strict=False)]
        if taus:
            channels = [
                _bound_tau(replace(channel, tau=tau)) for channel, tau in zip(channels, taus, strict=True)
            ]
        if len(channels) == 1:
            half = channels[0].multiply(0.5)
            return cls(channels[0], (half, half), (1.0, 1.0), (1.0, 1.0))
        up, down = channels
        total = Density(up.n + down.n, sigmas[2], up.tau + down.tau)
        roots = cbrt(2 * up.n) / cbrt(total.n), cbrt(2 * down.n) / cbrt(total.n)
        return cls(total, (up, down), (2 * up.n / total.n, 2 * down.n / total.n), roots)

    @classmethod
    def from_single_spin(cls, spin: Density) -> "SpinDensity":
        factors = 2.0, MIN_SPIN_FACTOR
        return cls(spin, (spin, Density(0.0)), factors, (cbrt(factors[0]), cbrt(factors[1])))

    @property
    def zeta(self) -> Value:
        return (self.spin_factors[0] - self.spin_factors[1]) / 2

    def average_power(self, thirds: int) -> Value:
        """Return the mean of (1 + zeta)^(thirds / 3) and (1 - zeta)^(thirds / 3)."""
        return (self.spin_roots[0] ** thirds + self.spin_roots[1] ** thirds) / 2


def _bound_tau(channel: Density) -> Density:
    """Grid errors can put tau below tau_W. It then saturates, and has a continuous derivative."""
    bound = channel.tau_weizsaecker
    return replace(
        channel, tau=select(channel.tau - bound, channel.tau, bound - channel.compute_tau_deficit())
    )
