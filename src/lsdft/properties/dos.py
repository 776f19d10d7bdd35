"""The density of states and its Löwdin projections, from eigenvectors or from a Chebyshev expansion."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import IO

import numpy as np
from ase.units import Hartree
from numpy.typing import NDArray

import blocksparse as bs
from blocksparse.backend import DeviceArray, HostArray, get_array_device
from lsdft.errors import InputError
from lsdft.integrals.bloch import get_adjoint
from lsdft.properties.converged import ConvergedCalculation, is_diagonalisable
from lsdft.properties.dense_mesh import make_dense_mesh
from lsdft.properties.fermi_level import get_fermi_level
from lsdft.scf.groups import make_group_blocking
from lsdft.system.kpoints import KMesh, ReducedMesh
from lsdft.system.structure import System

FILTER = 1e-7
SAMPLE_COUNT = 150_000  # vectors x functions, which sets the statistical error per atom
MIN_VECTORS = 8
MIN_RESOLUTION = 0.01  # eV
POINTS_PER_WIDTH = 4
PLOTTED_BELOW, PLOTTED_ABOVE = 200.0, 20.0  # eV from the Fermi level
CUTOFF_WIDTHS = 6  # standard deviations, at which a broadened eigenvalue is truncated
# The height of a mesh's supercell times the resolution, in eV Angstrom, by the number of periodic axes. It is
# a few times the band velocity of a metal, so that neighbouring k-points have overlapping peaks.
PERIOD_TIMES_RESOLUTION = {1: 60.0, 2: 40.0, 3: 24.0}
SHELL_LETTERS = "spdfghikl"

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class DensityOfStates:
    """`states` has a row of states per eV for each spin channel, which may hold both spins.

    `projections` has such rows for keys such as "O p", which add up to `states`. Energies are in eV.
    """

    energies: Floats
    states: Floats
    fermi_level: float
    projections: dict[str, Floats] = field(default_factory=dict)
    mesh: KMesh | None = None  # of a crystal, whose states are per cell

    def format_table(self) -> str:
        spins = ["both spins"] if len(self.states) == 1 else ["spin up", "spin down"]
        heading = (
            f"# energy/eV, and states/eV of {' and '.join(spins)}; Fermi level = {self.fermi_level:.6f} eV\n"
        )
        if self.mesh:
            heading += f"# per cell, from a {self.mesh} mesh\n"
        if self.projections:
            suffixes = [""] if len(self.states) == 1 else ["_up", "_down"]
            names = [name.replace(" ", "_") + x for name in ("total", *self.projections) for x in suffixes]
            heading += f"#{'energy':>11}" + "".join(f"{name:>14}" for name in names) + "\n"
        rows = np.vstack([self.energies, self.states, *self.projections.values()]).T
        return heading + "".join(
            f"{row[0]:12.5f}" + "".join(f"{x:14.6e}" for x in row[1:]) + "\n" for row in rows
        )

    def write_plot(self, file: str | IO[bytes], file_format: str | None = None) -> None:
        """Plot spin down below the axis."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes, energies = figure.subplots(), self.energies - self.fermi_level
        mask = (energies > -PLOTTED_BELOW) & (energies < PLOTTED_ABOVE)
        energies = energies[mask]
        for index, (name, channels) in enumerate({"total": self.states, **self.projections}.items()):
            color, style = f"C{index - 1}" if index else "dimgrey", "--" if index > 10 else "-"
            for sign, states in zip((1, -1), channels[:, mask], strict=False):
                label = name if sign > 0 else None
                axes.plot(energies, sign * states, style, color=color, linewidth=1, label=label)
                if not index:
                    axes.fill_between(energies, sign * states, where=energies < 0, color="0.88", linewidth=0)
        axes.axvline(0, color="grey", linestyle=":")
        unit = "states / eV" + " (spin down is negative)" * (len(self.states) == 2)
        axes.set(xlabel=r"$E - E_\mathrm{F}$ (eV)", ylabel=unit)
        if self.projections:
            figure.legend(loc="outside right upper", frameon=False)
        figure.savefig(file, format=file_format, dpi=150)


def compute_density_of_states(
    calculation: ConvergedCalculation, resolution: float, is_projected: bool = False
) -> DensityOfStates:
    """Collective. The broadening is at most `resolution` eV."""
    if not MIN_RESOLUTION <= resolution < np.inf:
        raise InputError(f"resolution is {resolution} eV. Give {MIN_RESOLUTION} or more.")
    state, system = calculation.state, calculation.state.discretization.system
    names, labels = _label_functions(system) if is_projected else ([], None)
    if mesh := system.kmesh:
        period = PERIOD_TIMES_RESOLUTION[int(system.periodic.sum())] / resolution
        mesh, reduced = make_dense_mesh(calculation, period)
        energies, states = _compute_bloch_dos(calculation, reduced, labels, resolution)
    elif is_diagonalisable(calculation):  # all-electron cores would stretch a Chebyshev expansion too far
        energies, states = _compute_exact_dos(calculation, labels, resolution)
    else:
        energies, states = _compute_chebyshev_dos(calculation, labels, resolution)
    states *= 2 / state.spin_count
    projections = dict(zip(names, states.swapaxes(0, 1), strict=False))
    return DensityOfStates(energies, states.sum(axis=1), get_fermi_level(state) * Hartree, projections, mesh)


def _label_functions(system: System) -> tuple[list[str], HostArray]:
    """Return the names of the projections, and each basis function's index into them."""
    keys = [
        [(kind.element, x.angular_momentum) for x in kind.shells for _ in range(x.size)]
        for kind in system.kinds
    ]
    distinct_keys = sorted({key for kind_keys in keys for key in kind_keys})
    labels = [list(map(distinct_keys.index, kind_keys)) for kind_keys in keys]
    names = [f"{element} {SHELL_LETTERS[angular_momentum]}" for element, angular_momentum in distinct_keys]
    return names, np.concatenate([labels[kind] for kind in system.kind_of_atom])


def _compute_chebyshev_dos(
    calculation: ConvergedCalculation, labels: HostArray | None, resolution: float
) -> tuple[Floats, Floats]:
    """Return the energies, and the states by spin, label and energy."""
    discretization = calculation.state.discretization
    blocking, size = make_group_blocking(discretization, FILTER), discretization.function_count
    inverse_root = bs.inverse_sqrt(blocking.to_block_matrix(discretization.overlap), eps=FILTER)
    vectors, channels = max(MIN_VECTORS, SAMPLE_COUNT // size), []
    for spin in range(discretization.spin_count):
        matrix = blocking.to_block_matrix(calculation.mixer.build_final_matrix(spin))
        matrix = bs.multiply(matrix, inverse_root, eps=FILTER)
        matrix = bs.multiply(inverse_root, matrix, eps=FILTER).symmetrised()
        low, high = np.array(bs.spectral_bounds(matrix)) + np.array([-4, 4]) * resolution / Hartree
        count = ceil(np.pi * (high - low) / 2 * Hartree / resolution)
        if labels is None:
            channels.append([bs.chebyshev_moments(matrix, count, 0.0, bounds=(low, high), vectors=vectors)])
        else:
            row_labels = labels[np.argsort(blocking.function_indices)]
            channels.append(bs.compute_projected_moments(matrix, count, (low, high), row_labels, vectors))
    low, high = min(x[0].low for x in channels), max(x[0].high for x in channels)
    # Peaks are narrowest near the ends of the range, where Chebyshev nodes are densest.
    angles = np.linspace(0, np.pi, POINTS_PER_WIDTH * max(len(x[0].values) for x in channels))[1:-1]
    energies = (low + high - (high - low) * np.cos(angles)) / 2
    states = np.array([[moments.density_of_states(energies) for moments in x] for x in channels])
    return energies * Hartree, np.maximum(states, 0.0) / Hartree  # rounding errors can be negative


def _compute_exact_dos(
    calculation: ConvergedCalculation, labels: HostArray | None, resolution: float
) -> tuple[Floats, Floats]:
    discretization, spectra = calculation.state.discretization, []
    basis, to_host = discretization.orthonormal_basis, discretization.device.to_host
    root = None if labels is None else _compute_square_root(discretization.overlap.to_dense())
    for spin in range(discretization.spin_count):
        matrix = calculation.mixer.build_final_matrix(spin).to_dense()
        if labels is None:
            spectra.append((to_host(basis.compute_eigenvalues(matrix)), np.ones((1, len(basis)))))
        else:
            values, vectors = basis.solve(matrix, len(basis))
            spectra.append((to_host(values), _sum_by_label(abs(root @ vectors) ** 2, labels)))
    return _broaden_eigenvalues(spectra, resolution)


def _compute_bloch_dos(
    calculation: ConvergedCalculation, mesh: ReducedMesh, labels: HostArray | None, resolution: float
) -> tuple[Floats, Floats]:
    """Sums over all atoms of an element and all m are the same for all members of a star."""
    hamiltonian, kpoint_weights = calculation.build_bloch_hamiltonian(), mesh.weights
    batches: list[list[Floats]] = [[] for _ in hamiltonian.matrices]
    for indices, basis in hamiltonian.iterate_local_bases(mesh.points):
        root = (
            None
            if labels is None
            else _compute_square_root(hamiltonian.overlap.compute_bloch_sums(basis.kpoints))
        )
        for channel, matrix in zip(batches, hamiltonian.matrices, strict=True):
            if labels is None:
                values = basis.compute_eigenvalues(matrix)
                weights = np.ones((len(values), 1, values.shape[1]))
            else:
                values, vectors = basis.solve(matrix)
                weights = _sum_by_label(abs(root @ vectors) ** 2, labels)
            weights = (weights * kpoint_weights[indices, None, None]).swapaxes(0, 1)
            channel.append(np.concatenate([values[None], weights])[:, np.isfinite(values)])
    allgather = hamiltonian.discretization.ranks.allgather
    tables = [np.hstack([x for local in allgather(channel) for x in local]) for channel in batches]
    return _broaden_eigenvalues([(table[0], table[1:]) for table in tables], resolution)


def _compute_square_root(overlaps: DeviceArray) -> DeviceArray:
    xp = get_array_device(overlaps).xp
    values, vectors = xp.linalg.eigh(overlaps)
    return (vectors * xp.sqrt(xp.maximum(values, 0.0))[..., None, :]) @ get_adjoint(vectors)


def _sum_by_label(weights: DeviceArray, labels: HostArray) -> HostArray:
    device = get_array_device(weights)
    return device.to_host(device.asarray(np.eye(labels.max() + 1)[:, labels]) @ weights)


def _broaden_eigenvalues(
    spectra: Sequence[tuple[Floats, Floats]], resolution: float
) -> tuple[Floats, Floats]:
    """Return the energies with nonzero weight, and the states for Gaussians of width `resolution`.

    Each spin channel has eigenvalues in Hartree, and a row of their weights for each label.
    """
    spacing, radius = resolution / POINTS_PER_WIDTH, CUTOFF_WIDTHS * POINTS_PER_WIDTH
    centres, offsets = [values * Hartree / spacing for values, _ in spectra], np.arange(-radius, radius + 1)
    points = np.unique(np.unique(np.concatenate(centres).round())[:, None] + offsets)
    states = np.zeros((len(spectra), len(spectra[0][1]), len(points)))
    for channel, centre, (_, weights) in zip(states, centres, spectra, strict=True):
        indices = points.searchsorted(centre.round())
        for offset in offsets:
            gaussians = np.exp(-0.5 * ((centre.round() + offset - centre) / POINTS_PER_WIDTH) ** 2)
            channel += [np.bincount(indices + offset, row * gaussians, len(points)) for row in weights]
    return points * spacing, states / (np.sqrt(2 * np.pi) * resolution)
