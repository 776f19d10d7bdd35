"""Relax a water molecule and find its vibrations, with ASE and the calculator."""

import tempfile

from ase.build import molecule
from ase.optimize import BFGS
from ase.vibrations import Vibrations

from lsdft import LSDFT

atoms = molecule("H2O")
atoms.calc = LSDFT(xc="pbe", basis="TZV2P-GTH", eps_scf=1e-10)
BFGS(atoms).run(fmax=0.01)
print(f"O-H {atoms.get_distance(0, 1):.3f} Angstrom, H-O-H {atoms.get_angle(1, 0, 2):.1f} degrees")

with tempfile.TemporaryDirectory() as directory:
    vibrations = Vibrations(atoms, name=directory)
    vibrations.run()
    print("wavenumbers/cm^-1:", vibrations.get_frequencies()[-3:].real.round())
