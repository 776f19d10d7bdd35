"""An input of lsdft, and the matrices of its first SCF step."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

import blocksparse as bs
from blocksparse.backend import Device, get_device
from lsdft.calculation import Calculation
from lsdft.discretization.base import Discretization
from lsdft.integrals.matrix import AOMatrix
from lsdft.io.inputs import read_job
from lsdft.scf.groups import find_groups, make_group_blocking
from lsdft.scf.guess import make_guess
from lsdft.settings.options import Settings
from lsdft.system.structure import System


class FirstStep(NamedTuple):
    discretization: Discretization
    truncation_radius: float | None  # Angstrom
    overlap: bs.BlockMatrix
    inverse_root: bs.BlockMatrix
    projector: bs.BlockMatrix  # the density matrix in the orthonormal basis
    density_matrix: AOMatrix


@dataclass(frozen=True)
class Structure:
    name: str
    atoms: Atoms = field(compare=False)
    settings: Settings = field(compare=False)
    system: System = field(compare=False)
    block_sizes: list[list[int]] = field(compare=False)  # by molecule, as the solvers multiply, and by atom

    def build_products(self, device: Device) -> list[tuple[bs.BlockMatrix, bs.BlockMatrix, float, bool]]:
        """Return A, B, eps and the symmetry of a product of the iteration for S^-1/2, and of purification."""
        step, eps = compute_first_step(self, device), self.settings.eps_filter
        return [(step.inverse_root, step.overlap, eps, False), (step.projector, step.projector, eps, True)]


def read_structure(
    path: Path, basis: str | None = None, basis_file: Path | None = None, repeat: int | None = None
) -> Structure:
    """An option that is None keeps the input's own setting."""
    options: dict[str, Any] = {
        "settings": {"basis": basis, "basis_file": basis_file},
        "cell": {"repeat": repeat},
    }
    job = read_job(path, None, "run", {key: {k: x for k, x in v.items() if x} for key, v in options.items()})
    system = System.from_atoms(job.atoms, job.settings)
    group_sizes = np.bincount(find_groups(get_device("cpu"), system), system.block_sizes).astype(np.int64)
    digest = hashlib.sha256(job.atoms.positions.tobytes() + job.atoms.cell.array.tobytes())
    digest.update(repr((job.atoms.numbers.tolist(), job.settings)).encode())
    block_sizes = [group_sizes.tolist(), system.block_sizes.tolist()]
    return Structure(f"{path.name} {digest.hexdigest()[:8]}", job.atoms, job.settings, system, block_sizes)


@lru_cache(1)
def compute_first_step(structure: Structure, device: Device) -> FirstStep:
    """Return the first spin channel's matrices at the Gamma point, from the density of free atoms."""
    settings = replace(structure.settings, device=device.name, kpoints=1, kpoint_shift=(0, 0, 0))
    calculation, eps = Calculation(structure.atoms, settings), settings.eps_filter
    hamiltonian = calculation.build_hamiltonian()
    discretization = hamiltonian.discretization
    blocking = make_group_blocking(discretization, eps)
    matrix = hamiltonian.build_matrix(hamiltonian.evaluate_energy(make_guess(discretization)), 0)
    del hamiltonian
    overlap = blocking.to_block_matrix(discretization.overlap)
    solver = bs.DensitySolver(overlap, eps)
    operator = solver.transform_operator(blocking.to_block_matrix(matrix))
    state_count = round(discretization.state_counts[0])
    projector = bs.DensitySolver(None, eps).solve(operator, state_count, allow_fractional=True).density
    density = solver.back_transform_density(projector, None if discretization.is_long_ranged else overlap)
    density_matrix = blocking.to_ao_matrix(density, discretization, 2.0)
    root = solver.basis.root
    assert root is not None
    return FirstStep(discretization, calculation.truncation_radius, overlap, root, projector, density_matrix)
