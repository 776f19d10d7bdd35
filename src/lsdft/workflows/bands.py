"""The band structure of a job: a table, a plot and a summary."""

from pathlib import Path
from typing import Any

import numpy as np

from lsdft.calculation import Calculation, Result
from lsdft.io.output_files import OutputFiles
from lsdft.properties import bands as band_structure
from lsdft.settings.job import OutputOptions

POINT_TOLERANCE = 1e-6


def write_bands(
    files: OutputFiles,
    outputs: OutputOptions,
    paths: tuple[Path, Path],
    calculation: Calculation,
    result: Result,
) -> dict[str, Any]:
    """Collective. Write the table and the plot to `paths`, and return the fields for the JSON file."""
    path = band_structure.make_band_path(calculation.atoms, outputs.band_path, outputs.band_points)
    hamiltonian = calculation.build_bloch_hamiltonian()
    bands = band_structure.compute_band_structure(hamiltonian, calculation.atoms, path, result.fermi_level)
    files.write_text(paths[0], lambda: band_structure.format_band_table(bands))
    with files.create_file(paths[1], "wb") as file, files.ranks.propagate_errors():
        if file:
            band_structure.write_band_plot(bands, file, paths[1].suffix[1:].lower())
    fields = {"path": path.path, "kpoints": path.kpts.tolist(), "eigenvalues_ev": bands.energies.tolist()}
    if result.gap and (edges := band_structure.find_band_edges(bands)):
        (valence, first), (conduction, second) = edges
        fields["gap_ev"] = conduction - valence
        points = " to ".join(_describe_point(path, index) for index in (first, second))
        files.echo(f"The gap along the path {path.path} is {conduction - valence:.4f} eV, from {points}.")
    return {"bands": fields}


def _describe_point(path: Any, index: int) -> str:
    point = path.kpts[index]
    labels = (x for x, k in path.special_points.items() if np.allclose(k, point, atol=POINT_TOLERANCE))
    return next(labels, f"({', '.join(f'{x:.3f}' for x in point)})")
