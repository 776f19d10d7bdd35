"""Fermi-Dirac occupations, on the host. Energies and the temperature kT are in Hartree."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
# Energies, and the number of states that each represents.
Spectrum = tuple[Floats, Floats]

OCCUPATION_TOLERANCE = 1e-6  # with all occupations this close to 0 or 1, a smeared system has a gap
COUNT_TOLERANCE = 1e-9
BRACKET_WIDTH = 50  # in units of kT
BISECTION_STEPS = 56


def compute_fermi_occupations(
    eigenvalues: Floats,
    count: float,
    temperature: float,
    level_shift: float = 0.0,
    weights: Floats | None = None,
) -> tuple[Floats, float]:
    """The occupations f that add up to `count`, and mu, for the energies `eigenvalues` + `level_shift` f.

    `eigenvalues` ascend. `weights` is the number of states that each represents, by default 1.
    """
    from scipy.optimize import brentq
    from scipy.special import expit

    weights = np.ones(len(eigenvalues)) if weights is None else weights
    lower, upper = np.split(weights, [np.cumsum(weights).searchsorted(count, "right")])

    def compute_logits(mu: float) -> Floats:
        distances = (mu - eigenvalues) / temperature
        logits, width = distances, level_shift / temperature
        for step in range(BISECTION_STEPS if level_shift else 0):
            trial = logits - width / 2 ** (step + 1)
            logits = np.where(trial + width * expit(trial) > distances, trial, logits)
        return logits

    def compute_count_error(mu: float) -> float:
        """Return the count error as electrons minus holes, which avoids cancellation in a wide gap."""
        x = compute_logits(mu)
        electrons, holes = upper @ expit(x[len(lower) :]), lower @ expit(-x[: len(lower)])
        return float(electrons - holes - (count - lower.sum()))

    margin = BRACKET_WIDTH * temperature
    bracket = eigenvalues[0] - margin, eigenvalues[-1] + level_shift + margin
    if not 0 < count < weights.sum():
        return np.full(len(eigenvalues), float(count > 0)), bracket[count > 0]
    mu = brentq(compute_count_error, *bracket, xtol=1e-13 * temperature, maxiter=500)
    return expit(compute_logits(mu)), mu


def compute_entropy(occupations: Floats, weights: Floats | float = 1.0) -> float:
    """Return the entropy of `occupations`, in units of Boltzmann's constant."""
    from scipy.special import entr

    return float((weights * (entr(occupations) + entr(1 - occupations))).sum())


def find_gap_edges(eigenvalues: Floats, occupations: Floats) -> tuple[float, float] | None:
    """The highest occupied and the lowest empty eigenvalue, infinite if there is none. None if fractional."""
    if max(occupations * (1 - occupations)) >= OCCUPATION_TOLERANCE:
        return None
    occupied, empty = eigenvalues[occupations > 0.5], eigenvalues[occupations < 0.5]
    return float(occupied.max(initial=-np.inf)), float(empty.min(initial=np.inf))


def split_electrons(spectra: Sequence[Spectrum], electron_count: int, temperature: float) -> list[float]:
    """Return the electrons of two spin channels at a common chemical potential."""
    from scipy.optimize import brentq
    from scipy.special import expit

    def count_electrons(mu: float) -> list[float]:
        return [float(weights @ expit((mu - energies) / temperature)) for energies, weights in spectra]

    energies = np.concatenate([energies for energies, _ in spectra])
    bound = float(abs(energies[np.isfinite(energies)]).max()) + BRACKET_WIDTH * temperature
    mu = bound
    if sum(count_electrons(bound)) > electron_count:
        mu = brentq(
            lambda x: sum(count_electrons(x)) - electron_count, -bound, bound, xtol=1e-15, maxiter=500
        )
    first = float(np.clip(count_electrons(mu)[0], 0, electron_count))
    first = round(first) if abs(first - round(first)) < COUNT_TOLERANCE else first
    return [first, electron_count - first]
