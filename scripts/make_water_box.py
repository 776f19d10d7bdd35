"""Build a cubic box of liquid water by Monte Carlo with a classical model.

`python scripts/make_water_box.py examples/water32.xyz` regenerates the example. The model is SPC/E
(Berendsen, Grigera and Straatsma, J. Phys. Chem. 91, 6269 (1987)), with the Coulomb force shifted
to zero at half the box. The molecules are written with their liquid-phase geometry.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from ase import Atoms, units
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

Floats = NDArray[np.float64]

VOLUME_PER_MOLECULE = 9.8528**3 / 32  # cubic Angstrom, which is 1 g/cm^3
CHARGES = np.array([-0.8476, 0.4238, 0.4238])
CHARGE_PRODUCTS = np.outer(CHARGES, CHARGES) * units.Hartree * units.Bohr
SIGMA, EPSILON = 3.166, 0.650 * units.kJ / units.mol
TEMPERATURE = 300.0


def build_molecule(bond: float, angle: float) -> Floats:
    x, z = bond * np.sin(np.radians(angle / 2)), bond * np.cos(np.radians(angle / 2))
    return np.array([[0, 0, 0], [x, 0, z], [-x, 0, z]])


MODEL_GEOMETRY, LIQUID_GEOMETRY = build_molecule(1.0, 109.47), build_molecule(0.97, 105.0)


def compute_interaction(sites: Floats, others: Floats, box_length: float) -> float:
    """Return the energy in eV between one molecule and the nearest images of `others`."""
    vectors = others[:, None, :, :] - sites[None, :, None, :]
    vectors -= box_length * np.round(vectors / box_length)
    cutoff = box_length / 2
    r = np.minimum(np.linalg.norm(vectors, axis=-1), cutoff)
    coulomb = CHARGE_PRODUCTS * (1 / r - 2 / cutoff + r / cutoff**2)
    ratio6 = (SIGMA / r[:, 0, 0]) ** 6
    return float(coulomb.sum() + 4 * EPSILON * (ratio6 * ratio6 - ratio6).sum())


def build_water_box(molecule_count: int, sweeps: int, seed: int) -> Atoms:
    rng = np.random.default_rng(seed)
    box_length = (molecule_count * VOLUME_PER_MOLECULE) ** (1 / 3)
    edge_count = int(np.ceil(molecule_count ** (1 / 3)))
    lattice = np.indices((edge_count,) * 3).reshape(3, -1).T * box_length / edge_count
    oxygens = rng.permutation(lattice)[:molecule_count]
    rotations = Rotation.random(molecule_count, rng=rng).as_matrix()
    sites = oxygens[:, None] + MODEL_GEOMETRY @ rotations
    for index in np.tile(np.arange(molecule_count), sweeps):
        rotation = rotations[index] @ Rotation.from_rotvec(rng.normal(0, 0.15, 3)).as_matrix()
        trial = sites[index, 0] + rng.normal(0, 0.1, 3) + MODEL_GEOMETRY @ rotation
        others = np.delete(sites, index, axis=0)
        energy_change = compute_interaction(trial, others, box_length) - compute_interaction(
            sites[index], others, box_length
        )
        if energy_change < units.kB * TEMPERATURE * rng.exponential():
            sites[index], rotations[index] = trial, rotation
    positions = sites[:, :1] % box_length + LIQUID_GEOMETRY @ rotations
    return Atoms("OH2" * molecule_count, positions.reshape(-1, 3), cell=[box_length] * 3, pbc=True)


def main(
    output: Path,
    molecules: Annotated[int, typer.Option(min=16)] = 32,
    sweeps: Annotated[int, typer.Option(min=100)] = 2000,
    seed: int = 1,
) -> None:
    """Write a box of liquid water at 300 K and 1 g/cm^3."""
    build_water_box(molecules, sweeps, seed).write(output)


if __name__ == "__main__":
    typer.run(main)
