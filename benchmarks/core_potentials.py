"""Effective core potentials: the time and the error of the matrix and the forces, compared with PySCF.

python benchmarks/core_potentials.py HI Au20 --basis def2-tzvp
python benchmarks/core_potentials.py 32 256 864 --basis ccecp-cc-pvdz --no-pyscf    # that many waters
python benchmarks/core_potentials.py HI AuH --scf hf pbe                           # converged energies
"""

import argparse
import time
from itertools import product
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms

from blocksparse.backend import get_device
from lsdft.calculation import Calculation
from lsdft.discretization.all_electron import AllElectronDiscretization
from lsdft.runtime.timing import Timings
from lsdft.settings.options import Settings
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.system.structure import System
from lsdft.terms.core_potential import EffectiveCorePotential

BOND_LENGTHS = {"HI": 1.61, "AuH": 1.52, "IO": 1.87, "I2": 2.67, "Au2": 2.47}  # Angstrom
GOLD_DISTANCE = 2.75


def build_molecule(name):
    if name in BOND_LENGTHS:
        return Atoms(name, [[0, 0, 0], BOND_LENGTHS[name] * np.array([2, 3, 6]) / 7])
    if name == "Au20":  # a tetrahedron
        sites = np.array([site for site in product(range(4), repeat=3) if sum(site) < 4])
        return Atoms(name, sites @ (1 - np.eye(3)) * GOLD_DISTANCE / np.sqrt(2))
    box = ase.io.read(Path(__file__).parents[1] / "examples" / "water32.xyz").repeat(4)
    nearest = np.argsort(np.linalg.norm(box.positions[::3] - box.positions.mean(axis=0), axis=1))[: int(name)]
    cluster = box[(3 * nearest[:, None] + np.arange(3)).ravel()]
    return Atoms(cluster.numbers, cluster.positions)


def build_pyscf_molecule(system, basis):
    """The potentials are from PySCF's own library."""
    from pyscf import gto
    from pyscf_system import convert_system

    arguments, order = convert_system(system)
    name = "ccecp" if basis.lower().startswith("ccecp") else basis
    potentials = {kind.element: name for kind in system.kinds if kind.core_potential}
    return gto.M(**arguments, ecp=potentials, spin=system.n_electrons % 2, verbose=0), order


def time_call(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def compute_pyscf_forces(mol, density):
    gradient, bra_derivatives = np.zeros((mol.natm, 3)), mol.intor("ECPscalar_ipnuc")
    for atom, (*_, start, stop) in enumerate(mol.aoslice_by_atom()):
        gradient[atom] -= 2 * np.einsum("xij,ij->x", bra_derivatives[:, start:stop], density[start:stop])
        if atom in mol._ecpbas[:, 0]:
            with mol.with_rinv_at_nucleus(atom):
                gradient[atom] += 2 * np.einsum("xij,ij->x", mol.intor("ECPscalar_iprinv"), density)
    return -gradient


def compare_integrals(name, options):
    device, system = (
        get_device(options.device),
        System.from_atoms(build_molecule(name), Settings(basis=options.basis)),
    )
    discretization = AllElectronDiscretization(device, system, Timings(device))
    state = ElectronicState(discretization, [discretization.overlap])  # as a density matrix of full range

    def compute_matrix():
        term = EffectiveCorePotential(discretization.pair_list)
        device.synchronize()
        return term

    def compute_forces():
        derivatives = Derivatives(device, system, False)
        term.add_derivatives(state, derivatives)
        return derivatives.compute_forces()

    for _ in range(options.repeat):  # the first run compiles or loads kernels
        term, matrix_time = time_call(compute_matrix)
        forces, force_time = time_call(compute_forces)
    size = discretization.function_count
    print(f"{name}, {size} functions: matrix {matrix_time:.3f} s, forces {force_time:.3f} s", flush=True)
    if options.pyscf:
        mol, order = build_pyscf_molecule(system, options.basis)
        matrix, density = (
            device.to_host(x.to_dense())[np.ix_(order, order)] for x in (term.matrix, discretization.overlap)
        )
        expected, seconds = time_call(lambda: mol.intor_symmetric("ECPscalar"))
        print(
            f"  PySCF: matrix {seconds:.3f} s, maximum difference {abs(matrix - expected).max():.1e}",
            flush=True,
        )
        if options.pyscf_forces:
            expected, seconds = time_call(lambda: compute_pyscf_forces(mol, density))
            print(f"  PySCF: forces {seconds:.3f} s, maximum difference {abs(forces - expected).max():.1e}")


def compare_energies(name, xc, options):
    settings = Settings(xc=xc, basis=options.basis, forces=True, device=options.device)
    calculation = Calculation(build_molecule(name), settings)
    result = calculation.run()
    print(f"{name}, {xc}: {result.energy:.9f} Hartree in {result.scf_steps} steps", flush=True)
    if options.pyscf:
        mol, _ = build_pyscf_molecule(calculation.system, options.basis)
        method = mol.HF() if xc == "hf" else mol.KS(xc=xc)
        if xc != "hf":
            method.grids.atom_grid = (150, 974)
        energy = method.run(conv_tol=1e-10).e_tot
        force_error = abs(method.nuc_grad_method().kernel() + result.forces).max()
        print(f"  PySCF: {energy:.9f}, difference {result.energy - energy:.1e}, in forces {force_error:.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "molecules", nargs="+", help=f"Au20, {', '.join(BOND_LENGTHS)}, or a number of waters"
    )
    parser.add_argument("--basis", default="def2-svp")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeat", type=int, default=2, help="the last run is reported")
    parser.add_argument("--scf", nargs="+", default=[], metavar="XC", help="compare energies instead")
    parser.add_argument("--pyscf", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--pyscf-forces", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    for name in options.molecules:
        for xc in options.scf:
            compare_energies(name, xc, options)
        if not options.scf:
            compare_integrals(name, options)


if __name__ == "__main__":
    main()
