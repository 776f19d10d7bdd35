"""The vacuum levels and the work functions of a slab."""

from dataclasses import dataclass

import numpy as np
from ase.units import Bohr, Hartree

from lsdft.errors import InputError
from lsdft.io.cube import ScalarField
from lsdft.properties.converged import ConvergedCalculation
from lsdft.properties.frontier_orbitals import compute_frontier_orbitals
from lsdft.properties.planar_average import (
    MIN_VACUUM_WIDTH,
    choose_plane_axis,
    compute_planar_average,
    find_vacuum_layer,
)
from lsdft.system.structure import System

MAX_VACUUM_LEVEL_ERROR = 0.025  # eV
DECAY_LENGTH = Bohr  # Angstrom, of the density outside a surface with a work function of 3.4 eV


@dataclass(frozen=True)
class WorkFunction:
    """Energies in eV. Pairs are for the lower and for the upper side, along the slab's normal.

    `reference` is the Fermi level or, if `has_gap`, the valence band maximum.
    """

    vacuum_levels: tuple[float, float]
    reference: float
    has_gap: bool

    @property
    def values(self) -> tuple[float, float]:
        return self.vacuum_levels[0] - self.reference, self.vacuum_levels[1] - self.reference


def check_slab(system: System) -> None:
    """Raise `InputError` unless `system` is a neutral slab with vacuum on both sides."""
    if system.periodic.sum() < 2:
        raise InputError("A work function needs a slab, which has two periodic axes.")
    if system.charge:
        raise InputError(f"The slab has the charge {system.charge}, so it has no vacuum level.")
    if system.periodic.all() and max(find_vacuum_layer(system, x)[1] for x in range(3)) < MIN_VACUUM_WIDTH:
        raise InputError(
            f"A work function needs a slab, but the cell has no layer of {MIN_VACUUM_WIDTH * Bohr:g} "
            "Angstrom without atoms. Widen the vacuum, or name the two periodic axes with --periodic."
        )


def compute_work_function(calculation: ConvergedCalculation, potential: ScalarField) -> WorkFunction:
    """Collective. Raise `InputError` if the `potential` is not constant in the vacuum."""
    state, system = calculation.state, potential.system
    check_slab(system)
    vacuum_levels = _find_vacuum_levels(potential)
    # The SCF may know only a bound on the edge, or its mesh may miss the maximum.
    if state.is_gap_lower_bound or (system.kmesh and all(state.gap_edges)):
        energy = max(orbital.energy for orbital in compute_frontier_orbitals(calculation, 1, 0))
        return WorkFunction(vacuum_levels, energy, True)
    if all(state.gap_edges):
        return WorkFunction(vacuum_levels, max(x[0] for x in state.gap_edges if x) * Hartree, True)
    if state.spin_count == 2 and not system.is_moment_relaxed:
        raise InputError(
            "With a fixed multiplicity, each spin channel of a metal has its own Fermi level, so there is no "
            "work function. Omit --multiplicity."
        )
    return WorkFunction(vacuum_levels, state.mu * Hartree, False)


def _find_vacuum_levels(potential: ScalarField) -> tuple[float, float]:
    """Return the planar average at the open faces, or in the middle of a periodic cell's vacuum."""
    system = potential.system
    axis = choose_plane_axis(system)
    average = compute_planar_average(potential, axis, 0.0)
    centre, width = Bohr * np.array(find_vacuum_layer(system, axis))
    count, step = len(average.positions), average.positions[1] - average.positions[0]
    middle = round((centre - average.positions[0]) / step)
    indices = np.array([middle, middle] if system.periodic[axis] else [1, count - 2])
    below, levels, above = (average.energies[(indices + shift) % count] for shift in (-1, 0, 1))
    # The change of a uniform field up to the surface, and the remainder of an exponential decay
    field_error = abs(above - below).max() / (2 * step) * width / 2
    tail_error = abs(above - 2 * levels + below).max() * (DECAY_LENGTH / step) ** 2
    if max(field_error, tail_error) > MAX_VACUUM_LEVEL_ERROR:
        cause = "has an electric field" if field_error > tail_error else "is too narrow"
        remedy = " Name the two periodic axes with --periodic, such as xy." * bool(system.periodic[axis])
        raise InputError(
            f"There is no work function: the vacuum {cause}, and its level is uncertain by "
            f"{max(field_error, tail_error):.2f} eV.{remedy}"
        )
    return float(levels[0]), float(levels[1])
