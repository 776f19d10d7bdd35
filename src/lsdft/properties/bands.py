"""Eigenvalues on the k-point mesh, and along a path through the Brillouin zone."""

from collections.abc import Callable
from typing import IO, Any

import numpy as np
from ase import Atoms
from ase.units import Bohr, Hartree
from numpy.typing import NDArray

from lsdft.errors import InputError
from lsdft.integrals.matrix import AOMatrix
from lsdft.scf.bloch_hamiltonian import BlochHamiltonian
from lsdft.settings.job import OutputOptions
from lsdft.state import ElectronicState

PLOTTED_BELOW_FERMI, PLOTTED_ABOVE_FERMI = 14.0, 10.0  # eV


def make_band_path(
    atoms: Atoms, labels: str | None = None, point_count: int = OutputOptions.band_points
) -> Any:
    """Return ASE's `BandPath` through the special points `labels`, by default the lattice's standard ones."""
    if not atoms.pbc.any():
        raise InputError("The structure is not periodic, so it has no bands. Check --periodic.")
    cell = atoms.cell.uncomplete(atoms.pbc)
    try:
        path = cell.bandpath(labels, point_count)
    except KeyError as error:
        choices = ", ".join(cell.bandpath(npoints=0).special_points)
        raise InputError(
            f"The path {labels} has the unknown point {error}. Choose from: {choices}."
        ) from error
    if len(path.kpts) < 2:
        raise InputError(f"The path '{labels}' has no segment. Give two special points or more, such as GX.")
    return path


def drop_dependent_bands(eigenvalues: NDArray[np.float64]) -> NDArray[np.float64]:
    """Keep the bands, on the last axis, that exist at every k-point."""
    return eigenvalues[..., : np.isfinite(eigenvalues).sum(axis=-1).min()]


def compute_mesh_eigenvalues(
    state: ElectronicState, build_matrix: Callable[[int], AOMatrix]
) -> NDArray[np.float64]:
    """Collective. Return the SCF's eigenvalues in Hartree, by spin, irreducible k-point and band."""
    discretization = state.discretization
    if discretization.system.kmesh:
        return drop_dependent_bands(np.array([channel.eigenvalues for channel in state.eigenstates]))
    matrices = (build_matrix(spin).to_dense() for spin in range(state.spin_count))
    channels = map(discretization.orthonormal_basis.compute_eigenvalues, matrices)
    return np.array(list(map(discretization.device.to_host, channels)))[:, None]


def get_reciprocal_cell(atoms: Atoms) -> NDArray[np.float64]:
    """Return the rows that convert ASE's fractional k-points to Cartesian ones, in 1/bohr."""
    return 2 * np.pi * Bohr * np.linalg.inv(atoms.cell.uncomplete(atoms.pbc).complete()).T


def compute_band_structure(hamiltonian: BlochHamiltonian, atoms: Atoms, path: Any, fermi_level: float) -> Any:
    """Collective. Return ASE's `BandStructure`, in eV. `fermi_level` is in Hartree."""
    from ase.spectrum.band_structure import BandStructure

    eigenvalues = drop_dependent_bands(
        hamiltonian.compute_eigenvalues(path.kpts @ get_reciprocal_cell(atoms))
    )
    return BandStructure(path, eigenvalues * Hartree, fermi_level * Hartree)


def find_band_edges(bands: Any) -> list[tuple[float, int]] | None:
    """Return the energy and the path index of the valence maximum and the conduction minimum.

    It is None if a band crosses the Fermi level, or if all are on one side of it.
    """
    is_occupied = bands.energies < bands.reference
    if (is_occupied != is_occupied[:, :1]).any() or is_occupied.all() or not is_occupied.any():
        return None
    valence = bands.energies.max(axis=(0, 2), where=is_occupied, initial=-np.inf)
    conduction = bands.energies.min(axis=(0, 2), where=~is_occupied, initial=np.inf)
    return [
        (float(valence.max()), int(valence.argmax())),
        (float(conduction.min()), int(conduction.argmin())),
    ]


def format_band_table(bands: Any) -> str:
    distances, special_distances, labels = bands.get_labels()
    special_points = ", ".join(f"{x} {d:.6f}" for x, d in zip(labels, special_distances, strict=True))
    lines = [
        "# path length in 1/Angstrom, fractional k, and the bands in eV",
        f"# Fermi level {bands.reference:.6f} eV; special points: {special_points}",
    ]
    for spin, energies in enumerate(bands.energies):
        lines += ["", "", "# spin down"] * spin
        rows = np.column_stack([distances, bands.path.kpts, energies])
        lines += [" ".join(f"{x:11.6f}" for x in row) for row in rows]
    return "\n".join(lines) + "\n"


def write_band_plot(bands: Any, file: IO[bytes], file_format: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    limits = {"emin": -PLOTTED_BELOW_FERMI, "emax": PLOTTED_ABOVE_FERMI}
    colors = ["C0", "C3"][: len(bands.energies)]
    bands.subtract_reference().plot(ax=axes, colors=colors, ylabel=r"$E - E_F$ (eV)", **limits)
    figure.savefig(file, format=file_format, dpi=150)
