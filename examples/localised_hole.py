"""Find the hole in an ionised cluster of water, and plot its spin density.

    python examples/localised_hole.py [--molecules N] [--output FILE]

The self-interaction error of PBE spreads the hole over many molecules. A hybrid with enough exact exchange
localises it on one. The default of 168 molecules (504 atoms) is meant for a GPU; 5 take minutes on a CPU.
"""

import argparse
from pathlib import Path

import ase.io
import matplotlib.pyplot as plt
import numpy as np
from ase import Atoms
from ase.units import Bohr
from matplotlib.colors import PowerNorm

from lsdft import LSDFT

# In vacuum, little screens the error, so the 25% of PBE0 removes too little of it. At 60%, neighbours still
# share the hole.
HYBRID = "0.75*hf+0.25*gga_x_pbe+gga_c_pbe"


def build_cluster(molecule_count):
    """Return the molecules of liquid water that are nearest the origin, each in the order O, H, H."""
    liquid = ase.io.read(Path(__file__).with_name("water32.xyz"))
    hydrogens, molecules = np.flatnonzero(liquid.numbers == 1), []
    for oxygen in np.flatnonzero(liquid.numbers == 8):
        bonds = liquid.get_distances(oxygen, hydrogens, mic=True, vector=True)
        bonds = bonds[np.argsort(np.linalg.norm(bonds, axis=1))[:2]]
        molecules.append(liquid.positions[oxygen] + [np.zeros(3), *bonds])
    extent = int((molecule_count / len(molecules)) ** (1 / 3)) + 2
    shifts = (np.array(list(np.ndindex(*[2 * extent + 1] * 3))) - extent) @ liquid.cell
    images = (np.array(molecules) + shifts[:, None, None]).reshape(-1, 3, 3)
    nearest = np.argsort(np.linalg.norm(images[:, 0], axis=1))[:molecule_count]
    return Atoms("OHH" * molecule_count, images[nearest].reshape(-1, 3))


def find_hole(atoms, label, **options):
    """Return each molecule's spin, and the spin density."""
    atoms.calc = LSDFT(charge=1, multiplicity=2, cutoff=300, eps_scf=1e-6, **options)
    spins = atoms.get_magnetic_moments().reshape(-1, 3).sum(axis=1)
    print(
        f"{label}: molecule {spins.argmax() + 1} has {spins.max():.2f} of the hole, which covers "
        f"{1 / (spins @ spins):.1f} molecules ({atoms.calc.result.scf_steps} steps)",
        flush=True,
    )
    return spins, atoms.calc.get_spin_density(spacing=0.15)


def plot_spin_densities(atoms, fields, path):
    """Plot each field, integrated along z, under the projected bonds."""
    figure, panels = plt.subplots(1, len(fields), figsize=(11, 5), layout="constrained", sharey=True)
    images = [x.to_array().mean(axis=2) * x.cell[2, 2] / Bohr**3 for x in fields.values()]
    norm = PowerNorm(0.5, 0, max(image.max() for image in images))
    bonds = atoms.positions.reshape(-1, 3, 3)[:, [1, 0, 2]]
    for panel, (label, field), image in zip(panels, fields.items(), images, strict=True):
        x, y = (field.origin[i] + np.arange(n) * field.cell[i, i] / n for i, n in enumerate(image.shape))
        mesh = panel.pcolormesh(x, y, image.T, cmap="Reds", norm=norm, shading="gouraud")
        panel.plot(bonds[..., 0].T, bonds[..., 1].T, color="0.35", linewidth=0.7)
        panel.set(title=label, xlabel="x / Angstrom", aspect="equal")
    panels[0].set_ylabel("y / Angstrom")
    figure.colorbar(mesh, ax=panels, label="spin density along z / Angstrom$^{-2}$")
    figure.savefig(path, dpi=150)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--molecules", type=int, default=168)
    parser.add_argument("--output", default="spin-density.png")
    arguments = parser.parse_args()
    cluster = build_cluster(arguments.molecules)
    # A spread hole leaves almost no gap, which the smearing makes up for.
    pbe_spins, pbe_density = find_hole(cluster, "PBE", xc="pbe", temperature=1000)
    # Every molecule can hold a localised hole, so the SCF starts from the one that PBE favours.
    cluster.set_initial_magnetic_moments(1.0 * (np.arange(len(cluster)) == 3 * pbe_spins.argmax()))
    hybrid_spins, hybrid_density = find_hole(cluster, "Hybrid", xc=HYBRID, admm="auto")
    plot_spin_densities(cluster, {"PBE": pbe_density, "75% exact exchange": hybrid_density}, arguments.output)
