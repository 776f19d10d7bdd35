"""Vacuum in a periodic cell: the space between the atoms' covalent spheres. Lengths are in Angstrom."""

from itertools import product

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.geometry import minkowski_reduce
from numpy.typing import NDArray
from scipy.spatial import KDTree

# Spheres in van der Waals contact, as in graphite or a molecular crystal, are about 2 Angstrom apart.
MAX_CONTACT_GAP = 3.5
MIN_VACUUM_GAP = 5.0


def measure_vacuum(atoms: Atoms) -> NDArray[np.float64]:
    """Return the width of the widest empty layer that each periodic lattice vector crosses.

    A layer is parallel to the other periodic vectors. The width is 0 if there is no such layer, and along
    non-periodic vectors.
    """
    return np.maximum(_find_widest_layers(atoms)[0], 0.0)


def _find_widest_layers(atoms: Atoms) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return the widths, negative for an overlap, and a lattice shift for each atom.

    The shifts put all atoms between two successive layers, and are zero for as many atoms as possible.
    """
    widths, shifts = np.zeros(3), np.zeros((len(atoms), 3), np.int64)
    radii, reciprocal = covalent_radii[atoms.numbers], np.linalg.pinv(atoms.cell.array[atoms.pbc]).T
    for axis, vector in zip(np.flatnonzero(atoms.pbc), reciprocal, strict=True):
        period, fractions = 1 / np.linalg.norm(vector), atoms.positions @ vector
        starts = (fractions * period - radii) % period
        order = np.argsort(starts)
        starts, ends = starts[order], (starts + 2 * radii)[order]
        # Spheres that cross the cell's upper face also cover the start of the period.
        covered = np.maximum.accumulate(np.maximum(ends, ends.max() - period))
        gaps = np.append(starts[1:], starts[0] + period) - covered
        widths[axis] = gaps.max()
        middle = (covered + gaps / 2)[gaps.argmax()] / period
        images = np.floor(fractions - middle).astype(np.int64)
        values, counts = np.unique(images, return_counts=True)
        shifts[:, axis] = values[counts.argmax()] - images
    return widths, shifts


def join_fragments(atoms: Atoms, axes: NDArray[np.bool_]) -> Atoms:
    """Return a copy that no face of the cell splits along `axes`. Atoms move by whole lattice vectors."""
    joined = atoms.copy()
    joined.positions += (_find_widest_layers(atoms)[1] * axes) @ atoms.cell.array
    return joined


def measure_image_gaps(atoms: Atoms) -> NDArray[np.float64]:
    """Return, for each axis of a crystal, the gap to the images along it, up to `MIN_VACUUM_GAP`.

    The atoms are taken where they are, not wrapped. In an oblique cell the gap can exceed the empty layer.
    """
    gaps, radii = np.full(3, MIN_VACUUM_GAP), covalent_radii[atoms.numbers]
    cutoff_radius, fractions = MIN_VACUUM_GAP + 2 * radii.max(), atoms.get_scaled_positions(wrap=False)
    for axis, reciprocal in enumerate(atoms.cell.reciprocal()):
        depth, heights = cutoff_radius * np.linalg.norm(reciprocal), fractions[:, axis]
        is_upper, is_lower = heights > heights.min() + 1 - depth, heights < heights.max() - 1 + depth
        if not is_upper.any():
            continue
        in_plane = np.arange(3) != axis
        plane = np.array(minkowski_reduce(atoms.cell.array, in_plane)[0])[in_plane]
        upper, lower = (
            x - np.floor(x @ np.linalg.pinv(plane)) @ plane
            for x in (atoms.positions[is_upper], atoms.positions[is_lower] + atoms.cell[axis])
        )
        offsets = np.array(list(product((-1, 0, 1), repeat=2))) @ plane
        for radius in np.unique(radii[is_lower]):
            images = (lower[radii[is_lower] == radius] + offsets[:, None]).reshape(-1, 3)
            distances = KDTree(images).query(upper, distance_upper_bound=cutoff_radius)[0]
            gaps[axis] = min(gaps[axis], (distances - radii[is_upper] - radius).min())
    return gaps


def find_vacuum_axes(atoms: Atoms) -> NDArray[np.bool_]:
    """Return the axes of a crystal along which it is a molecule, a wire or a slab in vacuum.

    One gap must be as wide as no solid has. Then every axis without contact between the images counts.
    """
    gaps = measure_image_gaps(join_fragments(atoms, atoms.pbc))
    return (gaps > MAX_CONTACT_GAP) & (gaps.max() >= MIN_VACUUM_GAP)
