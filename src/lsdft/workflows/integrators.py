"""ASE's integrators for each ensemble, with their conserved energy and the state that a restart needs."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from ase import Atoms, units
from ase.md.bussi import Bussi
from ase.md.nose_hoover_chain import MTKNPT, IsotropicMTKNPT, NoseHooverChainNVT
from ase.md.verlet import VelocityVerlet
from numpy.typing import NDArray

from lsdft.settings.job import DynamicsOptions
from lsdft.workflows.initial_velocities import MIN_KINETIC_ENERGY

# ASE has no public access to these variables. By their names in a checkpoint: the component that holds
# each, or None for the integrator itself, and the attribute.
THERMOSTAT_STATE = {
    "thermostat_positions": ("_thermostat", "_eta"),
    "thermostat_momenta": ("_thermostat", "_p_eta"),
}
BAROSTAT_STATE = {"barostat_positions": ("_barostat", "_xi"), "barostat_momenta": ("_barostat", "_p_xi")}
BAROSTATS = {"isotropic": (IsotropicMTKNPT, "_p_eps"), "flexible": (MTKNPT, "_p_g")}


class Integrator(Protocol):
    """Moves the atoms that it was created with. Energies are in eV."""

    def advance_atoms(self, step_number: int) -> None: ...

    def compute_conserved_energy(self) -> float: ...

    def export_state(self) -> dict[str, Any]:
        """Return copies of the variables that neither the atoms nor the log hold."""
        ...


class VerletIntegrator(Integrator):
    """NVE, or NVT with Bussi's thermostat. `bath_energy` is its heat before a restart."""

    def __init__(self, atoms: Atoms, options: DynamicsOptions, bath_energy: float) -> None:
        self._atoms, self._options, self._bath_energy = atoms, options, bath_energy
        self._dynamics = VelocityVerlet(atoms, options.timestep * units.fs)

    def advance_atoms(self, step_number: int) -> None:
        atoms, options = self._atoms, self._options
        # The thermostat rescales velocities, so it is enabled only once they are non-zero.
        needs_thermostat = options.ensemble == "nvt" and not isinstance(self._dynamics, Bussi)
        if needs_thermostat and atoms.get_kinetic_energy() > MIN_KINETIC_ENERGY:
            time_constant = options.time_constant * units.fs
            self._dynamics = Bussi(atoms, self._dynamics.dt, options.temperature, time_constant)
        # Seeding per step gives the same stream on all ranks, and after a restart.
        self._dynamics.rng = np.random.default_rng([options.seed, step_number])
        self._dynamics.step()

    def compute_conserved_energy(self) -> float:
        energy = self._atoms.get_potential_energy(force_consistent=True) + self._atoms.get_kinetic_energy()
        return energy - (self._bath_energy + getattr(self._dynamics, "transferred_energy", 0.0))

    def export_state(self) -> dict[str, Any]:
        return {}


class CentredAtoms(Atoms):
    """Atoms whose centre of mass feels no force, for ASE's barostats, which accept no constraint.

    The equations of Martyna, Tobias and Klein then have the 3N - 3 degrees of freedom of N - 1 free atoms.
    """

    def get_global_number_of_atoms(self) -> int:
        return len(self) - 1

    def get_number_of_degrees_of_freedom(self) -> int:
        return 3 * (len(self) - 1)

    def get_forces(self, apply_constraint: bool = True, md: bool = False) -> NDArray[np.float64]:
        forces, masses = super().get_forces(apply_constraint, md), self.get_masses()
        return forces - np.outer(masses / masses.sum(), forces.sum(axis=0)) if md else forces


class NoseHooverIntegrator(Integrator):
    """NVT with a Nose-Hoover chain or, for `CentredAtoms`, NPT. `state` is from `export_state`, or empty."""

    def __init__(self, atoms: Atoms, options: DynamicsOptions, state: Mapping[str, Any]) -> None:
        self._atoms = atoms
        self._variables: dict[str, tuple[str | None, str]] = dict(THERMOSTAT_STATE)
        keywords = {
            "timestep": options.timestep * units.fs,
            "temperature_K": options.temperature,
            "tdamp": options.time_constant * units.fs,
            "tchain": options.chain_length,
        }
        if options.ensemble == "npt":
            barostat, momentum_name = BAROSTATS[options.barostat]
            self._variables |= {**BAROSTAT_STATE, "cell_momenta": (None, momentum_name)}
            pressure, time_constant = options.pressure * units.GPa, options.barostat_time_constant * units.fs
            keywords |= {"pressure_au": pressure, "pdamp": time_constant, "pchain": options.chain_length}
            self._dynamics = barostat(atoms, **keywords)
        else:
            self._dynamics = NoseHooverChainNVT(atoms, **keywords)
        for name, (component, attribute) in self._variables.items() if state else ():
            owner = self._get_component(component)
            setattr(owner, attribute, np.array(state[name]).reshape(np.shape(getattr(owner, attribute))))

    def _get_component(self, name: str | None) -> Any:
        return getattr(self._dynamics, name) if name else self._dynamics

    def advance_atoms(self, step_number: int) -> None:
        self._dynamics.step()

    def compute_conserved_energy(self) -> float:
        energy = self._dynamics.get_conserved_energy()
        if isinstance(self._dynamics, MTKNPT):  # it takes the energy at 0 K, not the free energy
            get_energy = self._atoms.get_potential_energy
            energy += get_energy(force_consistent=True) - get_energy()
        return energy

    def export_state(self) -> dict[str, Any]:
        return {
            name: np.array(getattr(self._get_component(component), attribute))
            for name, (component, attribute) in self._variables.items()
        }
