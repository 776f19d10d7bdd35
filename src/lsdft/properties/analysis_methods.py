"""The analysis methods of the calculator."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from numpy.typing import NDArray

from lsdft.errors import InputError
from lsdft.io.cube import ScalarField
from lsdft.io.output_files import OutputFiles
from lsdft.properties import dos, frontier_orbitals, hirshfeld, molden, planar_average, work_function
from lsdft.properties.converged import ConvergedCalculation
from lsdft.properties.fermi_level import get_fermi_level
from lsdft.properties.potential import compute_electrostatic_potential
from lsdft.runtime.memory import limit_memory
from lsdft.settings.job import OutputOptions


class AnalysisMethods:
    """Each method is collective. It analyses `atoms` or the last geometry, and runs the SCF if needed."""

    result: Any

    @contextmanager
    def _open_calculation(self: Any, atoms: Atoms | None) -> Iterator[ConvergedCalculation]:
        atoms = self.atoms if atoms is None else atoms
        if atoms is None:
            raise InputError("There is no calculation to analyse. Pass atoms, or compute their energy first.")
        self.get_potential_energy(atoms)
        if self.calculation is None:  # a copy of a calculator has the results, but not the state
            self.result = None
            self.calculate(atoms)
        with limit_memory(self.settings.memory_limit):
            yield self.calculation

    def get_density_of_states(
        self,
        atoms: Atoms | None = None,
        resolution: float = OutputOptions.dos_resolution,
        projected: bool = False,
    ) -> dos.DensityOfStates:
        """Return the DOS, broadened by `resolution` eV, and if `projected` that of each element and l."""
        with self._open_calculation(atoms) as calculation:
            return dos.compute_density_of_states(calculation, resolution, projected)

    def get_frontier_orbitals(
        self, atoms: Atoms | None = None, count: int = 1
    ) -> list[frontier_orbitals.Orbital]:
        """Return the `count` highest occupied and lowest empty orbitals of each spin channel."""
        with self._open_calculation(atoms) as calculation:
            return frontier_orbitals.compute_frontier_orbitals(calculation, count, count)

    def write_molden(self, path: str | PathLike[str], atoms: Atoms | None = None) -> None:
        """Write all orbitals of a molecule as a Molden file."""
        with self._open_calculation(atoms) as calculation:
            files = OutputFiles(calculation.state.discretization.ranks, True, print)
            molden.write_molden(calculation, Path(path), files)

    def get_electrostatic_potential(
        self, atoms: Atoms | None = None, spacing: float | None = None
    ) -> ScalarField:
        """Return the potential in Hartree/e, with at most `spacing` Angstrom between points."""
        with self._open_calculation(atoms) as calculation:
            return compute_electrostatic_potential(calculation, spacing)

    def get_planar_average(
        self, atoms: Atoms | None = None, axis: str = "auto"
    ) -> planar_average.PlanarAverage:
        """Return an electron's electrostatic energy, averaged over planes normal to `axis`: x, y or z."""
        with self._open_calculation(atoms) as calculation:
            state = calculation.state
            index = planar_average.choose_plane_axis(state.discretization.system, axis)
            potential = compute_electrostatic_potential(calculation)
            return planar_average.compute_planar_average(potential, index, get_fermi_level(state))

    def get_work_function(self, atoms: Atoms | None = None) -> tuple[float, float]:
        """Return the work functions of a slab's lower and upper side, in eV."""
        with self._open_calculation(atoms) as calculation:
            work_function.check_slab(calculation.state.discretization.system)
            potential = compute_electrostatic_potential(calculation)
            return work_function.compute_work_function(calculation, potential).values

    def get_hirshfeld_charges(self, atoms: Atoms | None = None) -> NDArray[np.float64]:
        """Return each atom's net charge."""
        with self._open_calculation(atoms) as calculation:
            return hirshfeld.compute_hirshfeld_charges(calculation.state)[0]

    def get_hirshfeld_moments(self, atoms: Atoms | None = None) -> NDArray[np.float64]:
        """Return each atom's magnetic moment, in Bohr magnetons."""
        with self._open_calculation(atoms) as calculation:
            return hirshfeld.compute_hirshfeld_charges(calculation.state)[1]
