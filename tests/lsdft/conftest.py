import sys

import numpy as np
import pytest
from ase import Atoms

from blocksparse.backend import Device
from lsdft.cli import main
from lsdft.settings.options import Settings
from lsdft.system.structure import System

SKEWED_CELL = [[4.1, 0.2, -0.3], [1.5, 3.9, 0.4], [-1.2, 1.0, 4.4]]


@pytest.fixture
def water():
    """One molecule in a small skewed cell, which converges quickly."""
    positions = [[0.1, 0.2, 0.3], [0.87, 0.25, 0.89], [-0.66, 0.1, 0.9]]
    return Atoms("OH2", positions, cell=SKEWED_CELL, pbc=True)


@pytest.fixture(scope="session")
def make_skewed_system():
    """Returns a factory for a system of up to three atoms in a cell with no right angle."""

    def make_system(symbols, basis="DZVP-MOLOPT-SR-GTH", scale=1.0, pbc=True, multiplicity=None):
        atoms = Atoms(symbols, cell=scale * np.array(SKEWED_CELL), pbc=pbc)
        atoms.positions = [[0.1, 0.2, 0.3], [1.5, 1.2, 0.9], [0.4, -1.3, 2.2]][: len(atoms)]
        return System.from_atoms(atoms, Settings(basis=basis, multiplicity=multiplicity))

    return make_system


@pytest.fixture(scope="session")
def make_pyscf_cell():
    """Returns a factory for PySCF's cell of a system, with PySCF's own copy of the parameters."""
    gto = pytest.importorskip("pyscf.pbc.gto")

    def make_cell(system, basis="DZVP-MOLOPT-SR-GTH", pseudo="GTH-PBE", **options):
        elements = [system.kinds[kind].element for kind in system.kind_of_atom]
        return gto.M(
            a=system.cell,
            atom=list(zip(elements, system.positions, strict=True)),
            unit="bohr",
            basis=basis,
            pseudo=pseudo,
            spin=system.n_electrons % 2,
            precision=1e-14,
            verbose=0,
            **options,
        )

    return make_cell


@pytest.fixture(scope="session")
def make_random_symmetric():
    """Returns a factory for a packed symmetric matrix with normally distributed elements."""

    def make_matrix(pattern, seed):
        packed = pattern.device.asarray(np.random.default_rng(seed).normal(size=pattern.size))
        return pattern.from_matrix(pattern.to_matrix(packed))

    return make_matrix


@pytest.fixture
def cpu():
    return Device()


@pytest.fixture
def lsdft(monkeypatch, tmp_path):
    """Runs the command in-process in a temporary directory, and returns its exit code or error message."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["lsdft", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code

    return run_command


# A synthetic split-valence set, with a general contraction and sp shells.
SMALL_BASIS = """H SMALL
 1
 1 0 0 3 2
   5.4   0.16 0.0
   0.82  0.90 0.0
   0.18  0.0  1.0
O SMALL
 3
 1 0 0 3 1
   320.0 0.06
   48.0  0.35
   10.4  0.71
 2 0 1 2 1 1
   7.4  -0.40 0.24
   1.6   1.22 0.85
 2 0 1 1 1 1
   0.37  1.0  1.0
"""


@pytest.fixture(scope="session")
def small_basis(tmp_path_factory):
    """The settings for an all-electron basis set of H and O that needs no other package."""
    path = tmp_path_factory.mktemp("basis") / "small"
    path.write_text(SMALL_BASIS)
    return {"basis": "small", "basis_file": path}
