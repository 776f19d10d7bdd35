"""Scalar fields on uniform grids, and their Gaussian cube files."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from ase.units import Bohr
from numpy.typing import NDArray

from blocksparse.backend import Device, DeviceArray, HostArray
from lsdft.errors import InputError
from lsdft.grids.uniform.fft import Grid, Shape
from lsdft.io.output_files import OutputFiles, stream_to_root
from lsdft.system.structure import System

VALUES_PER_LINE = 6
DEFAULT_SPACING, MIN_SPACING = 0.2, 0.02  # Angstrom, of fields that are evaluated point by point


def get_sampling_shape(system: System, spacing: float | None) -> Shape:
    """Return the point counts for at most `spacing` Angstrom between points along each cell vector."""
    if not (spacing is None or spacing > 0):
        raise InputError(f"spacing is {spacing} Angstrom. Give a positive number.")
    lengths = np.linalg.norm(system.cell, axis=1) * Bohr
    a, b, c = np.ceil(lengths / max(spacing or DEFAULT_SPACING, MIN_SPACING)).clip(2).astype(int).tolist()
    return a, b, c


@dataclass(frozen=True)
class ScalarField:
    """Values in atomic units, at the points `origin` + (index / `shape`) @ `cell`.

    `planes` are this rank's planes of constant first index; those of the ranks are consecutive.
    """

    title: str
    system: System
    shape: Shape
    planes: DeviceArray

    @classmethod
    def from_coefficients(
        cls, title: str, system: System, grid: Grid, coefficients: DeviceArray, spacing: float | None
    ) -> "ScalarField":
        """`spacing`, in Angstrom, selects a coarser grid, and drops the higher frequencies."""
        if spacing is not None:
            a, b, c = map(min, get_sampling_shape(system, spacing), grid.shape)
            grid = Grid(grid.device, grid.ranks, system.cell, (a, b, c))
            coefficients = grid.restrict_coefficients(coefficients)
        return cls(title, system, grid.shape, grid.to_real_space(coefficients))

    @property
    def origin(self) -> NDArray[np.float64]:
        """In Angstrom."""
        return self.system.origin * Bohr

    @property
    def cell(self) -> NDArray[np.float64]:
        """In Angstrom."""
        return self.system.cell * Bohr

    def to_array(self) -> HostArray:
        """Collective. Return all values on the host."""
        return np.concatenate(self.system.ranks.allgather(Device.to_host(self.planes)))

    def write_cube(self, path: str | PathLike[str], files: OutputFiles | None = None) -> None:
        """Collective. Write the field or, if it is complex, its modulus. Rank 0 holds one remote plane."""
        ranks, is_complex = self.system.ranks, self.planes.dtype.kind == "c"
        line_count, remainder = divmod(self.shape[2], VALUES_PER_LINE)
        line_lengths = [VALUES_PER_LINE] * line_count + [remainder] * bool(remainder)
        plane_format = "".join(" %12.5E" * length + "\n" for length in line_lengths) * self.shape[1]

        def get_plane(index: int) -> HostArray:
            plane = Device.to_host(self.planes[index]).ravel()
            plane = abs(plane) if is_complex else plane
            return np.where(abs(plane) < 1e-99, 0.0, plane)  # readers expect exponents of two digits

        with (files or OutputFiles(ranks, True, print)).create_file(Path(path)) as file:
            with ranks.propagate_errors():
                if file:
                    file.write("Modulus of " * is_complex + self._format_header())
            for plane in stream_to_root(ranks, len(self.planes), get_plane, np.empty(0)):
                with ranks.propagate_errors():
                    if file:
                        file.write(plane_format % tuple(plane.tolist()))

    def _format_header(self) -> str:
        system = self.system
        rows = [(system.n_atoms, system.origin)]
        rows += [(n, vector / n) for n, vector in zip(self.shape, system.cell, strict=True)]
        atom_rows = np.column_stack([system.valences, system.positions + system.origin])
        rows += zip(system.numbers, atom_rows, strict=True)
        table = "".join(f"{n:5d}" + "".join(f" {value:13.8f}" for value in row) + "\n" for n, row in rows)
        return f"{self.title}\nOUTER LOOP: X, MIDDLE LOOP: Y, INNER LOOP: Z\n{table}"
