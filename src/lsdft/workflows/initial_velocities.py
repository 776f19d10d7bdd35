"""Initial velocities for dynamics, and the degrees of freedom that define the temperature."""

import numpy as np
from ase import Atoms
from ase.constraints import FixCom, FixConstraint
from ase.md.velocitydistribution import ZeroRotation

from lsdft.errors import InputError
from lsdft.settings.job import DynamicsOptions

MIN_KINETIC_ENERGY = 1e-9  # eV
MIN_INERTIA_RATIO = 1e-13  # of a principal moment to the largest; a linear molecule has one below it


class UncountedModes(FixConstraint):
    """Lowers ASE's count of degrees of freedom by `mode_count`, and leaves the motion unchanged."""

    def __init__(self, mode_count: int) -> None:
        self.mode_count = mode_count

    def get_removed_dof(self, atoms: Atoms) -> int:
        return self.mode_count


def count_rigid_body_modes(atoms: Atoms, cp2k_conventions: bool) -> int:
    """Return the number of translations and rotations that do not count towards the temperature."""
    cluster = Atoms(positions=atoms.positions, masses=atoms.get_masses())  # ASE warns about periodic atoms
    moments = cluster.get_moments_of_inertia()
    rotation_count = int((moments > MIN_INERTIA_RATIO * moments.max()).sum()) if len(atoms) > 1 else 0
    if cp2k_conventions:  # one rotation fewer for each periodic axis, whether or not atoms are fixed
        return 3 + max(rotation_count - int(atoms.pbc.sum()), 0)
    if atoms.constraints:
        return 0
    return 3 if atoms.pbc.any() else 3 + rotation_count


def initialise_velocities(input_atoms: Atoms, options: DynamicsOptions) -> Atoms:
    """Return a copy with the input's velocities, or else random ones, and with its constraints for MD."""
    atoms, momenta = input_atoms.copy(), input_atoms.get_momenta()
    keeps_momenta = options.cp2k_conventions and atoms.has("momenta")
    drift_energy = (momenta.sum(axis=0) ** 2).sum() / (2 * atoms.get_masses().sum())
    fixes_centre = not (atoms.constraints or (keeps_momenta and drift_energy > MIN_KINETIC_ENERGY))
    mode_count = count_rigid_body_modes(atoms, options.cp2k_conventions)
    # FixCom removes the net force of grid errors, and counts the three translations itself.
    constraints = [FixCom()] if fixes_centre else atoms.constraints
    atoms.set_constraint([*constraints, UncountedModes(mode_count - 3 * fixes_centre)])
    if atoms.get_number_of_degrees_of_freedom() < 1:
        raise InputError(
            f"No degree of freedom is left without the fixed coordinates and {mode_count} rigid-body modes. "
            "Dynamics needs more atoms that are not fixed."
        )
    atoms.set_momenta(momenta)
    if keeps_momenta:
        return atoms
    if not momenta.any():
        normal = np.random.default_rng([options.seed, 0]).standard_normal((len(atoms), 3))
        atoms.set_momenta(normal * np.sqrt(atoms.get_masses())[:, None])
        if fixes_centre and not atoms.pbc.any():
            with np.errstate(divide="ignore", invalid="ignore"):  # a linear molecule has a zero moment
                ZeroRotation(atoms, preserve_temperature=False)
        atoms.set_momenta(atoms.get_momenta() * np.sqrt(options.temperature / atoms.get_temperature()))
    if options.ensemble == "nvt" and atoms.get_kinetic_energy() < MIN_KINETIC_ENERGY:
        raise InputError("A thermostat cannot heat atoms that are at rest. Give a --temperature above 0.")
    return atoms
