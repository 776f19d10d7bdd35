import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator

from lsdft.workflows.relax import DescendingLBFGS


class CosinePotential(Calculator):
    implemented_properties = ("energy", "forces")

    def calculate(self, atoms, *_):
        super().calculate(atoms)
        self.results = {"energy": 10 * np.cos(atoms.positions).sum(), "forces": 10 * np.sin(atoms.positions)}


def test_a_relaxation_that_starts_near_a_maximum_ends_in_a_minimum():
    atoms = Atoms("H", [[0.3, 0.1, 0.2]], calculator=CosinePotential())
    assert DescendingLBFGS(atoms, logfile=None).run(fmax=0.01, steps=100)
    np.testing.assert_allclose(np.cos(atoms.positions), -1, atol=1e-5)
