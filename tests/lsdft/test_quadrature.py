"""Exchange and correlation on atomic grids, against PySCF's and against finite differences."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from ase.data import atomic_numbers

from blocksparse.backend import Device
from blocksparse.parallel import get_communicator
from lsdft.grids.atomic.orbitals import Orbitals
from lsdft.grids.atomic.rules import COARSE, FINE
from lsdft.system.basis_set import Shell
from lsdft.system.derivatives import Derivatives
from lsdft.system.hilbert_curve import compute_hilbert_keys
from lsdft.system.kinds import Kind
from lsdft.system.pseudopotential import Pseudopotential
from lsdft.system.structure import System
from lsdft.xc.functionals import get_functional

from .dense_terms import QuadratureXC

LIBXC_NAMES = {"lda": "LDA_XC_TETER93", "pbe": "PBE", "blyp": "B88,LYP", "pbe0": "PBE0", "b3lyp": "B3LYPG"}
WATER = "O 0.1 0.2 0.3; H 0.87 0.25 0.89; H -0.66 0.1 0.9"
OCTAHEDRON = "; ".join(f"F {x} {y} {z}" for x, y, z in 1.56 * np.vstack([np.eye(3), -np.eye(3)]))


def make_system(elements, positions, make_shells):
    names, kind_of_atom = np.unique(elements, return_inverse=True)
    kinds = [
        Kind(x, tuple(make_shells(x)), Pseudopotential.from_atomic_number(atomic_numbers[x]))
        for x in names.tolist()
    ]
    return System(np.eye(3), np.array(positions), tuple(kinds), kind_of_atom)


def convert_molecule(mol):
    def make_shells(element):
        for shell in mol.atom_shell_ids(mol.elements.index(element)):
            for contraction in mol.bas_ctr_coeff(shell).T:
                yield Shell.from_contraction(int(mol.bas_angular(shell)), mol.bas_exp(shell), contraction)

    return make_system(mol.elements, mol.atom_coords(), make_shells)


def make_synthetic_case(spin_count):
    """Return a system with up to g functions and a distant atom, and positive density matrices."""

    def make_shells(element):
        degrees = [0, 0, 1, 2, 3, 4] if element == "N" else [1, 0]
        return [
            Shell.from_contraction(x, [0.3 + 0.1 * k, 9.0, 1.5], [0.6, 0.2, 0.4])
            for k, x in enumerate(degrees)
        ]

    positions = [[0.1, 0.2, 0.3], [1.6, 0.9, -0.4], [-1.2, 1.1, 1.0], [7.0, -6.0, 5.0]]
    system = make_system(["H", "N", "H", "Li"], positions, make_shells)
    orbitals = 0.2 * np.random.default_rng(spin_count).normal(size=(spin_count, system.block_sizes.sum(), 6))
    return system, orbitals @ orbitals.swapaxes(1, 2)


def evaluate_xc(device, system, xc, density, resolution=None):
    term, matrix = QuadratureXC(device, system, get_functional(xc), resolution), device.asarray(density)
    fock, derivatives = device.xp.ones_like(matrix), Derivatives(device, system, False)
    energy = term.evaluate_energy(matrix, fock)
    term.add_derivatives(matrix, derivatives)
    return energy, device.to_host(fock) - 1, derivatives.compute_forces()


def test_hilbert_curve_visits_adjacent_points(device):
    points = np.indices((8, 8, 8), float).reshape(3, -1)
    order = device.to_host(compute_hilbert_keys(device, device.asarray(points)).argsort())
    assert (abs(np.diff(points[:, order])).sum(axis=0) == 1).all()


def test_functions_and_their_derivatives_match_pyscf(cpu):
    gto = pytest.importorskip("pyscf.gto")
    basis = [[degree, [0.4, 0.7, 0.1], [2.0, 0.3, -0.9]] for degree in range(7)]
    mol, rng = gto.M(atom=WATER, basis=basis), np.random.default_rng(0)
    points, operator = rng.normal(size=(3, 1, 64)), rng.normal(size=(4, 1, 64))
    expected = mol.eval_gto("GTOval_sph_deriv2", points[:, 0].T).swapaxes(1, 2)[:, None]
    arguments = points, np.array([[[-9.0] * 3, [9.0] * 3]]), np.arange(mol.nao, dtype=np.int32)[None]
    orbitals, values = Orbitals(cpu, convert_molecule(mol)), np.empty((4, 1, mol.nao, 64))
    orbitals.evaluate_functions(*arguments, values)
    np.testing.assert_allclose(values, expected[:4], atol=1e-13)
    orbitals.evaluate_functions(*arguments, values, operator)
    rows = np.array([[0, 1, 2, 3], [1, 4, 5, 6], [2, 5, 7, 8], [3, 6, 8, 9]])
    np.testing.assert_allclose(values, (expected[rows] * operator[:, :, None]).sum(axis=1), atol=1e-12)


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("atoms", "basis", "xc", "unpaired_count"),
    [
        ("H 0.1 0.2 0.3; H 0.5 0.6 0.8", "6-31g**", "pbe0", 0),
        ("O 0 0 0; H 0.5 0.6 0.58", "6-31g", "b3lyp", 1),
        ("H 0 0 0", "cc-pvdz", "blyp", 1),
        ("O 0 0 0; H 0.5 0.6 0.58", "6-31g", "r2scan", 1),
        mark_slow(WATER, "6-31g*", "tpss", 0),
        mark_slow(WATER, "6-31g*", "r2scan", 0),
        mark_slow(WATER, "6-31g*", "scan", 0),
        mark_slow(WATER, "6-31g*", "pbe0", 0),
        mark_slow(WATER, "aug-cc-pvqz", "blyp", 0),
        mark_slow(WATER, "cc-pvdz", "lda", 2),
        mark_slow(f"S 0 0 0; {OCTAHEDRON}", "6-31g*", "pbe", 0),
        mark_slow("K 0 0 0; Br 1.6 1.7 1.58", "def2-svp", "b3lyp", 0),
        mark_slow("Kr 0 0 0; F 0 0 1.89; F 0 0.1 -1.89", "def2-svp", "pbe", 0),
        mark_slow("Fe 0 0 0; O 0.9 1 0.9", "def2-tzvp", "pbe0", 4),
        mark_slow("Cs 0 0 0; I 1.9 1.8 2", "3-21g", "pbe", 0),
    ],
)
def test_default_grid_matches_converged_pyscf_grid(cpu, atoms, basis, xc, unpaired_count):
    pyscf = pytest.importorskip("pyscf")
    mol = pyscf.M(atom=atoms, basis=basis, spin=unpaired_count, verbose=0)
    scf = mol.UHF().run(max_cycle=8)
    density = scf.make_rdm1() if unpaired_count else scf.make_rdm1().sum(axis=0)
    reference = mol.KS(xc=LIBXC_NAMES.get(xc, xc))
    radial_count, angular_count = (200, 1454) if mol.nelectron > 10 else (90, 770)
    reference.grids.atom_grid = radial_count * {"r2scan": 2, "scan": 6}.get(xc, 1), angular_count
    _, energy, potential = reference._numint.nr_vxc(
        mol, reference.grids.build(), reference.xc, density, unpaired_count, hermi=1
    )
    gradients = sys.modules[type(reference.Gradients()).__module__]
    weight_gradient, matrix_gradient = gradients.get_vxc_full_response(
        reference._numint, mol, reference.grids, reference.xc, density
    )
    density = density.reshape(-1, mol.nao, mol.nao)
    basis_gradient = 2 * np.einsum(
        "skij,sij->ik", matrix_gradient.reshape(len(density), 3, mol.nao, -1), density
    )
    forces = -weight_gradient - np.add.reduceat(basis_gradient, mol.aoslice_by_atom()[:, 2])

    actual = evaluate_xc(cpu, convert_molecule(mol), xc, density)
    assert actual[0] == pytest.approx(energy, abs=2e-5)
    occupied = [np.trace(x, axis1=-2, axis2=-1) > 0 for x in density]  # else the potential is arbitrary
    np.testing.assert_allclose(actual[1][occupied], potential.reshape(density.shape)[occupied], atol=2e-4)
    np.testing.assert_allclose(actual[2], forces, atol=5e-5)


@pytest.mark.parametrize(("xc", "spin_count"), [("lda", 2), ("pbe", 1), ("b3lyp", 2)])
def test_potential_and_forces_are_derivatives_of_the_energy(device, xc, spin_count):
    # On a coarse grid, where the weights matter most
    coarse, step = replace(COARSE, min_function_value=1e-9, min_cell_weight=1e-12), 1e-5
    (system, density), rng = make_synthetic_case(spin_count), np.random.default_rng(1)
    _, fock, forces = evaluate_xc(device, system, xc, density, coarse)

    def estimate_derivative(shift, change):
        forward, backward = (
            QuadratureXC(
                device, replace(system, positions=system.positions + h * shift), get_functional(xc), coarse
            ).evaluate_energy(device.asarray(density + h * change), device.xp.zeros(density.shape))
            for h in (step, -step)
        )
        return (forward - backward) / (2 * step)

    shift, change = rng.normal(size=forces.shape), density @ rng.normal(size=density.shape)
    change += change.swapaxes(1, 2)
    assert estimate_derivative(shift, 0) == pytest.approx(-np.vdot(forces, shift), abs=1e-7)
    assert estimate_derivative(0, change) == pytest.approx(np.vdot(fock, change), abs=1e-7)
    np.testing.assert_allclose(forces.sum(axis=0), 0, atol=1e-11)


@pytest.mark.parametrize(("xc", "spin_count"), [("lda", 1), ("pbe0", 1), ("b3lyp", 2)])
def test_device_ranks_and_screening_do_not_change_the_result(device, comm, xc, spin_count):
    system, density = make_synthetic_case(spin_count)
    expected = evaluate_xc(
        Device(), system, xc, density, replace(FINE, min_function_value=0, min_cell_weight=0)
    )
    actual = evaluate_xc(device, replace(system, ranks=get_communicator(comm)), xc, density)
    for value, reference in zip(actual, expected, strict=True):
        np.testing.assert_allclose(value, reference, rtol=0, atol=2e-7)


def test_the_coarse_grid_is_close_and_does_not_change_later_results(device):
    system, density = make_synthetic_case(1)
    term, matrix = QuadratureXC(device, system, get_functional("pbe")), device.asarray(density)
    first, coarse, second = (
        term.evaluate_energy(matrix, 0 * matrix, loose) for loose in (False, True, False)
    )
    assert 1e-9 < abs(coarse - first) < 1e-2
    assert second == pytest.approx(first, abs=1e-12)


@pytest.mark.slow
def test_xc_results_are_the_same_on_three_ranks(mpiexec):
    result = mpiexec(3, sys.executable, "-m", "pytest", "-p", "no:cacheprovider", __file__, "-k", "screening")
    assert result.returncode == 0, result.stdout[-3000:]
