"""The electrostatic energy of an electron, averaged over lattice planes."""

from dataclasses import dataclass
from typing import IO

import numpy as np
from ase.units import Bohr, Hartree
from numpy.typing import NDArray

from blocksparse.backend import Device
from lsdft.errors import InputError
from lsdft.io.cube import ScalarField
from lsdft.settings.job import PLANAR_AXES
from lsdft.system.structure import System

MIN_VACUUM_WIDTH = 8.0 / Bohr  # between the planes of the outermost nuclei


@dataclass(frozen=True)
class PlanarAverage:
    """`energies` and `fermi_level` in eV, at ascending `positions` in Angstrom along the unit `normal`."""

    positions: NDArray[np.float64]
    energies: NDArray[np.float64]
    normal: NDArray[np.float64]
    fermi_level: float

    def format_table(self) -> str:
        heading = (
            f"# position/Angstrom along ({self._format_normal()}), and electrostatic energy/eV of an "
            f"electron; Fermi level = {self.fermi_level:.6f} eV\n"
        )
        return heading + "".join(map("{:12.5f}{:14.6f}\n".format, self.positions, self.energies))

    def _format_normal(self) -> str:
        return " ".join(f"{x:g}" for x in self.normal.round(4) + 0.0)

    def write_plot(self, file: str | IO[bytes], file_format: str | None = None) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(self.positions, self.energies, linewidth=1, label="planar average")
        axes.axhline(self.fermi_level, color="grey", linestyle=":", label="Fermi level")
        axes.set(xlabel=f"position along ({self._format_normal()}) (Å)", ylabel="electrostatic energy (eV)")
        axes.legend(frameon=False)
        figure.savefig(file, format=file_format, dpi=150)


def get_plane_normal(system: System, axis: int) -> NDArray[np.float64]:
    """Return the unit normal of the other two cell vectors, with its largest component positive."""
    normal = np.linalg.inv(system.cell)[:, axis]
    return normal / np.linalg.norm(normal) * np.sign(normal[abs(normal).argmax()])


def find_vacuum_layer(system: System, axis: int) -> tuple[float, float]:
    """Return the centre along the plane normal, and the width, of the widest layer without nuclei."""
    normal = get_plane_normal(system, axis)
    period = abs(system.cell[axis] @ normal)
    heights = np.sort((system.positions + system.origin) @ normal % period)
    widths = np.diff(heights, append=heights[0] + period)
    return float(heights[widths.argmax()] + widths.max() / 2), float(widths.max())


def choose_plane_axis(system: System, direction: str = "auto") -> int:
    """Return the index of the cell vector that crosses the planes whose normal is nearest to `direction`."""
    if direction not in PLANAR_AXES:
        raise InputError(f"Unknown axis '{direction}'. Choose from: {', '.join(PLANAR_AXES)}.")
    if direction == "auto" and system.periodic.sum() == 2:
        return int(system.periodic.argmin())
    if direction == "auto" and system.periodic.all():
        widths = [find_vacuum_layer(system, axis)[1] for axis in range(3)]
        if max(widths) >= MIN_VACUUM_WIDTH:
            return int(np.argmax(widths))
    component = "xyz".find(direction)  # z by default
    return int(np.argmax([abs(get_plane_normal(system, axis)[component]) for axis in range(3)]))


def compute_planar_average(potential: ScalarField, axis: int, fermi_level: float) -> PlanarAverage:
    """Collective. `fermi_level` is in Hartree."""
    system, count = potential.system, potential.shape[axis]
    parts = system.ranks.allgather(Device.to_host(potential.planes.sum(axis=tuple({0, 1, 2} - {axis}))))
    sums = np.concatenate(parts) if axis == 0 else np.sum(parts, axis=0)
    normal = get_plane_normal(system, axis)
    positions = (system.origin + np.outer(np.arange(count) / count, system.cell[axis])) @ normal
    order, energies = np.argsort(positions), -sums * count / np.prod(potential.shape)
    return PlanarAverage(positions[order] * Bohr, energies[order] * Hartree, normal, fermi_level * Hartree)
