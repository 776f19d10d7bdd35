"""Real matrices for the other benchmarks: liquid water with the settings of CP2K's H2O-dft-ls."""

from pathlib import Path

import ase.io

import blocksparse as bs
from lsdft.calculation import Calculation
from lsdft.scf.guess import make_guess
from lsdft.settings.options import Settings

WATER = Path(__file__).parents[1] / "examples" / "water32.xyz"
EPS = 1e-6


def build_water_matrices(repeat, device):
    """S, the first H, its projector in the orthonormal basis and S^-1/2, with a block for each atom."""
    atoms = ase.io.read(WATER).repeat(repeat)
    calculation = Calculation(atoms, Settings(xc="lda", cutoff=300, device=device.name))
    builder = calculation.build_hamiltonian()
    overlap = builder.discretization.overlap.to_block_matrix().filter(EPS)
    evaluation = builder.evaluate_energy(make_guess(builder.discretization))
    hamiltonian = builder.build_matrix(evaluation, 0).to_block_matrix().filter(EPS)
    del builder, evaluation
    root = bs.inverse_sqrt(overlap, EPS)
    orthogonal = bs.multiply(bs.multiply(root, hamiltonian, EPS), root, EPS, symmetric=True)
    projector = bs.density_matrix(orthogonal, None, calculation.system.n_electrons // 2, eps=EPS).density
    return {"overlap": overlap, "hamiltonian": hamiltonian, "projector": projector, "inverse_sqrt": root}
