"""Exchange and correlation on atomic grids: time and errors, compared with PySCF's `nr_rks`.

python benchmarks/quadrature.py C6H6 --basis def2-tzvp
python benchmarks/quadrature.py 16 --basis 6-31g*          # that many water molecules
"""

import argparse
import time
from functools import partial
from pathlib import Path

import ase.io
import numpy as np
from ase.build import molecule
from pyscf import dft, gto

from blocksparse.backend import get_device, get_thread_count
from lsdft.discretization.all_electron import AllElectronDiscretization
from lsdft.runtime.timing import Timings
from lsdft.state import ElectronicState
from lsdft.system.basis_set import Shell
from lsdft.system.derivatives import Derivatives
from lsdft.system.kinds import Kind
from lsdft.system.pseudopotential import Pseudopotential
from lsdft.system.structure import System
from lsdft.terms.xc_quadrature import QuadratureXC
from lsdft.xc.functionals import get_functional


def make_water_cluster(count):
    box = ase.io.read(Path(__file__).parents[1] / "examples" / "water32.xyz").repeat(3)
    nearest = np.argsort(np.linalg.norm(box.positions[::3] - box.positions.mean(axis=0), axis=1))[:count]
    return box[(3 * nearest[:, None] + np.arange(3)).ravel()]


def convert_molecule(mol):
    def make_kind(element):
        shells = [
            Shell.from_contraction(int(mol.bas_angular(shell)), mol.bas_exp(shell), contraction)
            for shell in mol.atom_shell_ids(mol.elements.index(element))
            for contraction in mol.bas_ctr_coeff(shell).T
        ]
        return Kind(element, tuple(shells), Pseudopotential.from_atomic_number(gto.charge(element)))

    elements, kind_of_atom = np.unique(mol.elements, return_inverse=True)
    kinds = tuple(map(make_kind, elements.tolist()))
    return System(np.eye(3), mol.atom_coords(), kinds, kind_of_atom, periodic=np.zeros(3, bool))


def time_call(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("molecule", help="a number of waters, or a name that ASE knows, such as C6H6")
    parser.add_argument("--basis", default="6-31g*")
    parser.add_argument("--levels", type=int, nargs="*", default=[3, 4, 6], help="the last is the reference")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    atoms = (
        make_water_cluster(int(options.molecule))
        if options.molecule.isdigit()
        else molecule(options.molecule)
    )
    mol = gto.M(atom=list(zip(atoms.symbols, atoms.positions, strict=True)), basis=options.basis)
    density = np.asarray(dft.RKS(mol).get_init_guess())
    print(f"{mol.natm} atoms, {mol.nao} functions, PBE, {get_thread_count()} threads")

    device, system = get_device(options.device), convert_molecule(mol)
    discretization = AllElectronDiscretization(device, system, Timings(device))
    state = ElectronicState(discretization, [discretization.from_dense(device.asarray(density))])
    derivatives = Derivatives(device, system, False)
    for _ in range(2):  # the first round loads the kernels
        term, rows = QuadratureXC(device, system, get_functional("pbe")), []
        for name, state.loose_screening in (("lsdft", False), ("lsdft, coarse", True)):
            evaluate = partial(term.evaluate_energy, state)
            (_, first), (contribution, later) = time_call(evaluate), time_call(evaluate)
            rows.append((name, first - later, later, contribution.energy))
        _, forces = time_call(partial(term.add_derivatives, state, derivatives))
    for level in options.levels:
        grids = dft.Grids(mol).set(level=level)
        _, setup = time_call(lambda grids=grids: grids.build(with_non0tab=True))
        output, seconds = time_call(
            lambda grids=grids: dft.numint.NumInt().nr_rks(mol, grids, "pbe", density)
        )
        rows.append((f"PySCF, level {level}", setup, seconds, output[1]))
    for name, setup, seconds, value in rows:
        print(
            f"{name:16} grid {setup:6.2f} s   matrix {seconds:7.3f} s   error {value - rows[-1][3]:8.1e} Ha"
        )
    print(f"lsdft's forces: {forces:.2f} s")


if __name__ == "__main__":
    main()
