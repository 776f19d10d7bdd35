"""Screening and truncation thresholds for Gaussian products."""

from dataclasses import astuple, dataclass, replace

from lsdft.settings.options import Settings

MIN_TOLERANCE_SCALE = 1e-5


@dataclass(frozen=True)
class Tolerances:
    """Thresholds in electrons. Together the defaults cause an error of about 1e-8 Hartree per atom."""

    product: float = 1e-9  # products with less charge are skipped
    resolution: float = 1e-6  # charge allowed above the cutoff of a product's grid level
    collocation: float = 1e-10  # truncated tail of the density
    integration: float = 1e-7  # truncated tail of matrix elements; the energy error is quadratic in it
    derivative: float = 1e-8  # truncated tail of force contributions

    @classmethod
    def from_eps_filter(cls, eps_filter: float) -> "Tolerances":
        """Return the defaults, scaled down in proportion if `eps_filter` is below its default."""
        factor = min(1.0, max(eps_filter / Settings.eps_filter, MIN_TOLERANCE_SCALE))
        return cls(*(factor * tolerance for tolerance in astuple(cls())))

    @classmethod
    def from_settings(cls, settings: Settings) -> "Tolerances":
        """Also scale with `eps_scf`: truncated tails give non-conservative forces, and so an energy drift."""
        base = cls.from_eps_filter(settings.eps_filter)
        factor = max(settings.eps_scf / Settings.eps_scf, cls.collocation / cls.derivative)
        return replace(
            base,
            integration=min(base.integration, factor * cls.integration),
            derivative=min(base.derivative, factor * cls.derivative),
        )
