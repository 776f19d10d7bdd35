"""The all-electron terms on packed matrices, and the fast multipole method."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule as build_molecule
from scipy.spatial.distance import cdist

from blocksparse.parallel import get_communicator
from lsdft.calculation import Calculation
from lsdft.discretization.all_electron import AllElectronDiscretization
from lsdft.grids.atomic.rules import COARSE
from lsdft.integrals.matrix import AOMatrix
from lsdft.integrals.pattern import BlockPattern
from lsdft.integrals.two_electron import coulomb_engine
from lsdft.integrals.two_electron.coulomb_engine import CoulombEngine
from lsdft.integrals.two_electron.fast_multipole import TOLERANCE_FACTOR
from lsdft.integrals.two_electron.pairs import ShellPairs
from lsdft.runtime.timing import Timings
from lsdft.settings.options import Settings
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.terms import nuclear_repulsion
from lsdft.terms.coulomb import Coulomb
from lsdft.terms.nuclear_attraction import NuclearAttraction
from lsdft.terms.xc_quadrature import QuadratureXC
from lsdft.xc.functionals import get_functional

from .test_repulsion import POSITIONS, S_F_G, SMALL, make_pyscf_molecule, make_system


def make_chain(basis, count, step=(2.5, 1.2, 0.7)):
    positions = np.arange(count)[:, None, None] * np.array(step) + POSITIONS[:3]
    noise = np.random.default_rng(0).normal(0, 0.1, positions.shape)
    return make_system(basis, "OHH" * count, (positions + noise).reshape(-1, 3))


def make_density(system):
    """A positive definite matrix that decays with the distance."""
    positions = np.repeat(system.positions, system.block_sizes, axis=0)
    factor = np.random.default_rng(1).normal(size=(len(positions),) * 2) * np.exp(
        -cdist(positions, positions)
    )
    return factor @ factor.T / 8


def evaluate_terms(device, system, density, is_dense, use_multipoles, with_xc=False, with_forces=True):
    """Return the energy, the dense matrix and the forces of each term."""
    discretization = AllElectronDiscretization(device, system, Timings(device), is_dense=is_dense)
    engine = CoulombEngine(ShellPairs(device, system), discretization.pattern, is_dense, use_multipoles)
    terms = [Coulomb(engine), NuclearAttraction(engine)]
    terms += [QuadratureXC(device, system, get_functional("pbe"), COARSE)] if with_xc else []
    early, state = (
        ElectronicState(discretization, [discretization.from_dense(device.asarray(x * density))])
        for x in (0.99, 1.0)
    )
    terms[0].evaluate_energy(early)  # so that the next build is incremental
    results = []
    for term in terms:
        contribution, derivatives = term.evaluate_energy(state), Derivatives(device, system, False)
        assert contribution.matrices[0].is_packed != is_dense
        if with_forces:
            term.add_derivatives(state, derivatives)
        matrix = device.to_host(contribution.matrices[0].to_dense())
        results.append((contribution.energy, matrix, derivatives.compute_forces()))
    return results


def assert_results_match(actual, expected, *tolerances):
    for actual_term, expected_term in zip(actual, expected, strict=True):
        for x, y, tolerance in zip(actual_term, expected_term, tolerances, strict=True):
            np.testing.assert_allclose(x, y, rtol=0, atol=tolerance)


def test_packed_matrices_match_dense_ones(device, comm):
    system = make_chain(SMALL, 4, step=(4.0, 2.0, 1.0))
    density, parallel = make_density(system), replace(system, ranks=get_communicator(comm))
    expected = evaluate_terms(device, parallel, density, True, False, with_xc=True)
    actual = evaluate_terms(device, parallel, density, False, False, with_xc=True)
    assert (actual[0][1] == 0).mean() > 0.2  # blocks are absent
    assert_results_match(actual, expected, 1e-8, 1e-8, 1e-8)


def test_multipoles_match_the_direct_sum(device, comm):
    system = make_chain(SMALL, 10)
    density, parallel = make_density(system), replace(system, ranks=get_communicator(comm))
    expected = evaluate_terms(device, system, density, False, False)
    actual = evaluate_terms(device, parallel, density, False, True)
    assert abs(actual[0][1] - expected[0][1]).max() > 1e-13  # expansions were truncated
    assert_results_match(actual, expected, 3e-9, 5e-10, 2e-8)
    if comm:
        assert_results_match(actual, evaluate_terms(device, system, density, False, True), *[1e-10] * 3)


@pytest.mark.slow
@pytest.mark.parametrize(("basis", "count"), [(SMALL, 12), (S_F_G, 5)], ids=["p", "g"])
def test_multipoles_match_pyscf(device, basis, count):
    system = make_chain(basis, count, step=(2.9, 2.2, 1.7))
    molecule, density = make_pyscf_molecule(system, basis), make_density(system)
    coulomb, attraction = evaluate_terms(device, system, density, False, True, with_forces=False)
    expected, _ = pytest.importorskip("pyscf.scf.hf").get_jk(molecule, density, with_k=False)
    np.testing.assert_allclose(coulomb[1], expected, rtol=0, atol=3e-9)
    assert coulomb[0] == pytest.approx((density * expected).sum() / 2, abs=2e-8)
    expected = -np.tensordot(system.valences, molecule.intor("int1e_grids", grids=molecule.atom_coords()), 1)
    np.testing.assert_allclose(attraction[1], expected, rtol=0, atol=3e-9)


@pytest.mark.slow
@pytest.mark.parametrize("basis", [SMALL, S_F_G], ids=["p", "g"])
def test_multipole_forces_match_finite_differences(device, basis):
    system = make_chain(basis, 4, step=(4.9, 3.2, 1.7))
    density, step = make_density(system), 1e-3 * np.random.default_rng(2).normal(size=system.positions.shape)
    energies = [
        [x[0] for x in evaluate_terms(device, moved, density, False, True, with_forces=False)]
        for moved in (replace(system, positions=system.positions + k * step) for k in (-2, -1, 1, 2))
    ]
    actual = [-(forces * step).sum() for _, _, forces in evaluate_terms(device, system, density, False, True)]
    np.testing.assert_allclose(actual, np.dot([1, -8, 8, -1], energies) / 12, rtol=0, atol=2e-9)


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [1e-7, 1e-10, 1e-13])
def test_the_multipole_error_follows_the_threshold_in_a_diffuse_cluster(device, threshold):
    basis = SMALL | {"O": [*SMALL["O"], [1, [0.06, 1.0]]]}
    centers = 6.0 * np.array(list(np.ndindex(3, 2, 2))) + np.random.default_rng(3).normal(0, 0.5, (12, 3))
    system = make_system(basis, "OHH" * 12, (centers[:, None] + POSITIONS[:3]).reshape(-1, 3))
    pairs, density = ShellPairs(device, system), AOMatrix(None, device.asarray(make_density(system)))
    actual, expected = (
        engine.compute_matrix(engine.expand_density(density), threshold).to_dense()
        for engine in (CoulombEngine(pairs, None, True, x) for x in (True, False))
    )
    assert float(abs(actual - expected).max()) < 10 * TOLERANCE_FACTOR * threshold


def test_only_extended_systems_choose_multipoles(cpu, monkeypatch):
    monkeypatch.setitem(coulomb_engine.MIN_SAVINGS, "cpu", 1e5)
    for count, step, expected in (2, 30.0, False), (12, 0.6, False), (12, 4.0, True):
        pairs = ShellPairs(cpu, make_chain(SMALL, count, step=(step, 0.0, 0.0)))
        assert coulomb_engine.is_multipole_faster(pairs) == expected


@pytest.mark.slow
def test_a_sparse_scf_with_multipoles_matches_pyscf_and_forms_no_dense_matrix(device, monkeypatch):
    water = build_molecule("H2O")
    positions = water.positions + np.arange(8)[:, None, None] * [1.1, 0.3, 2.8]
    atoms = Atoms("OHH" * 8, positions.reshape(-1, 3))
    monkeypatch.setattr(coulomb_engine, "is_multipole_faster", lambda pairs: True)
    for matrix_type in (AOMatrix, BlockPattern):
        monkeypatch.delattr(matrix_type, "to_dense")
    settings = Settings(xc="hf", basis="6-31G", solver="sign", forces=True, device=device.name)
    result = Calculation(atoms, settings).run()
    geometry = list(zip(atoms.get_chemical_symbols(), atoms.positions, strict=True))
    method = pytest.importorskip("pyscf.gto").M(atom=geometry, basis="6-31G").RHF().run(conv_tol=1e-11)
    assert result.energy == pytest.approx(method.e_tot, abs=1e-6)
    np.testing.assert_allclose(result.forces, -method.Gradients().kernel(), atol=1e-5)


def test_nuclear_repulsion_in_batches_matches_pyscf(device, comm, monkeypatch):
    monkeypatch.setattr(nuclear_repulsion, "PAIRS_PER_BATCH", 20)
    hydrogens = make_system(SMALL, "H14", make_chain(SMALL, 5).positions[:14])
    system = replace(hydrogens, ranks=get_communicator(comm))
    molecule, derivatives = make_pyscf_molecule(system, SMALL), Derivatives(device, system, False)
    term = nuclear_repulsion.NuclearRepulsion(system)
    term.add_derivatives(None, derivatives)
    assert term.evaluate_energy(None).energy == pytest.approx(molecule.energy_nuc(), abs=1e-11)
    expected = -pytest.importorskip("pyscf.grad.rhf").grad_nuc(molecule)
    np.testing.assert_allclose(derivatives.compute_forces(), expected, rtol=0, atol=1e-11)


@pytest.mark.slow
def test_three_ranks_match_one(mpiexec):
    arguments = "-xq", "-p", "no:cacheprovider", "-k", "dense_ones or direct_sum or batches", __file__
    process = mpiexec(3, sys.executable, "-m", "pytest", *arguments)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
