"""The benchmarks' systems, other than boxes of water."""

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.io.zmatrix import parse_zmatrix


def make_rattled_diamond(water):
    atoms = bulk("C", cubic=True).repeat(2)
    atoms.rattle(0.04, seed=1)
    return atoms


def make_titania_in_water(water):
    """A Ti4O8 cage in place of the molecules that it would touch."""
    corners = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    bridges = np.vstack([np.eye(3), -np.eye(3)])
    positions = [*1.13 * corners, *2.02 * bridges, *2.06 * corners[:2]]
    particle = Atoms("Ti4O8", positions + water.cell.sum(axis=0) / 2, cell=water.cell, pbc=True)
    combined = particle + water
    distances = combined.get_all_distances(mic=True)[: len(particle), len(particle) :].min(axis=0)
    is_retained = (distances > np.where(water.numbers == 1, 1.6, 2.3)).reshape(-1, 3).all(axis=1)
    return particle + water[is_retained.repeat(3)]


def make_polyethylene(water):
    unit = [[0, 0.42, 0], [0, 1.07, 0.88], [0, 1.07, -0.88]]
    unit += [[1.27, -y, z] for _, y, z in unit]
    atoms = Atoms("CH2CH2", unit, cell=[2.54, 7, 7], pbc=True).repeat((32, 1, 1))
    atoms.rattle(0.02, seed=2)
    return atoms


def make_skewed_water(water):
    """The molecules keep their shape, and their oxygens follow a shear of the cell."""
    shear = np.array([[0, 0, 0], [0.12, 0, 0], [-0.08, 0.1, 0]])
    atoms = water.copy()
    atoms.positions += water.positions[::3].repeat(3, axis=0) @ shear
    atoms.cell = water.cell + water.cell @ shear
    return atoms


def make_shuffled_water(water):
    atoms = water.repeat((2, 1, 1))
    return atoms[np.random.default_rng(3).permutation(len(atoms))]


def make_water_cluster(water, count):
    """Return the `count` molecules of the periodic crystal whose oxygens are nearest the origin."""
    hydrogens, molecules = np.flatnonzero(water.numbers == 1), []
    for oxygen in np.flatnonzero(water.numbers == 8):
        bonds = water.get_distances(oxygen, hydrogens, mic=True, vector=True)
        nearest = bonds[np.argsort(np.linalg.norm(bonds, axis=1))[:2]]
        molecules.append(water.positions[oxygen] + np.vstack([np.zeros(3), nearest]))
    span = int((count / len(molecules)) ** (1 / 3)) + 3
    shifts = (np.array(list(np.ndindex(*[2 * span + 1] * 3))) - span) @ water.cell
    crystal = (np.array(molecules) + shifts[:, None, None]).reshape(-1, 3, 3)
    selected = np.argsort(np.linalg.norm(crystal[:, 0], axis=1))[:count]
    return Atoms("OHH" * count, crystal[selected].reshape(-1, 3))


def make_alanine_helix(residues):
    """An ideal alpha helix with neutral ends, with 10 atoms per residue plus 3."""
    lines = ["H", "N 1 1.01", "C 2 1.46 1 112"]

    def add_atom(symbol, bonded, length, second, angle, third, torsion):
        lines.append(f"{symbol} {bonded} {length} {second} {angle} {third} {torsion}")
        return len(lines)

    previous, nitrogen, alpha = 1, 2, 3
    add_atom("H", nitrogen, 1.01, alpha, 112, previous, 120)
    for residue in range(residues):
        carbonyl = add_atom("C", alpha, 1.52, nitrogen, 111, previous, -57)
        add_atom("H", alpha, 1.09, nitrogen, 109, carbonyl, 118)
        methyl = add_atom("C", alpha, 1.53, nitrogen, 110, carbonyl, -122)
        for torsion in (60, 180, 300):
            add_atom("H", methyl, 1.09, alpha, 110, nitrogen, torsion)
        add_atom("O", carbonyl, 1.23, alpha, 121, nitrogen, 133)
        is_last = residue == residues - 1
        link = add_atom("O" if is_last else "N", carbonyl, 1.33, alpha, 116, nitrogen, -47)
        if is_last:
            add_atom("H", link, 0.97, carbonyl, 108, alpha, 180)
        else:
            add_atom("H", link, 1.01, carbonyl, 119, alpha, 0)
            previous, nitrogen, alpha = carbonyl, link, add_atom("C", link, 1.46, carbonyl, 122, alpha, 180)
    return parse_zmatrix(lines)


# Systems of 100 to 200 atoms that were not used to choose any default.
UNTUNED = [
    make_rattled_diamond,
    make_titania_in_water,
    make_polyethylene,
    make_skewed_water,
    make_shuffled_water,
]
