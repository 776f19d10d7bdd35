"""The orbitals of a converged molecule, as a Molden file."""

from pathlib import Path

from blocksparse.backend import Device
from lsdft.io.molden import check_molden_system, iterate_molden_text
from lsdft.io.output_files import OutputFiles
from lsdft.properties.converged import ConvergedCalculation, compute_eigenstates


def write_molden(calculation: ConvergedCalculation, path: Path, files: OutputFiles) -> None:
    """Collective. It diagonalises, whatever the solver of the SCF."""
    system = calculation.state.discretization.system
    check_molden_system(system)
    states = (compute_eigenstates(calculation, spin) for spin in range(calculation.state.spin_count))
    channels = [(x.eigenvalues, x.occupations, Device.to_host(x.coefficients)) for x in states]
    with files.create_file(path) as file, files.ranks.propagate_errors():
        if file:
            file.writelines(iterate_molden_text(system, channels))
