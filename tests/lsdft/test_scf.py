import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.units import Hartree

from blocksparse.parallel import SERIAL
from lsdft import LSDFT, InputError, SCFError
from lsdft.calculation import Calculation
from lsdft.scf import screening
from lsdft.scf.diagonalisation import Diagonalisation
from lsdft.scf.guess import make_guess
from lsdft.scf.mixing import DEPTH, DensityMixer, PulayMixer
from lsdft.scf.solvers import SolverRequest
from lsdft.settings.options import Settings


def run_calculation(atoms, device, **options):
    return Calculation(
        atoms, Settings(device=device.name, **{"xc": "lda", "cutoff": 200, "kpoints": 1, **options})
    ).run()


def test_pulay_mixing_solves_a_linear_problem_that_damping_cannot(device):
    rng = np.random.default_rng(0)
    response = device.asarray(np.repeat([-9.0, -3.0, -1.0, 0.5], 10))
    source = device.asarray(rng.normal(size=40))
    mixer, x = PulayMixer(SERIAL), device.xp.zeros(40)
    for _ in range(20):
        residual = response * x + source - x
        x = mixer.propose_input(x + 0.5 * residual, residual)
    assert float(abs(x - source / (1 - response)).max()) < 1e-10


def test_measured_screening_shortens_the_scf_of_a_long_semiconductor(device, monkeypatch):
    atoms = bulk("Si", cubic=True).repeat((1, 1, 6))
    atoms.rattle(0.05, seed=1)
    options = {"basis": "SZV-GTH", "cutoff": 60, "kpoints": (2, 2, 1)}
    actual = run_calculation(atoms, device, **options)
    monkeypatch.setattr(screening, "OVERSHOOT", 100.0)
    expected = run_calculation(atoms, device, **options)
    assert actual.energy == pytest.approx(expected.energy, abs=1e-8 * len(atoms))
    assert actual.scf_steps <= 6 < expected.scf_steps


def test_purification_agrees_with_diagonalisation(device, water):
    atoms = water.repeat((2, 1, 1))
    atoms.rattle(0.03, seed=1)
    exact = run_calculation(atoms, device, solver="diag", forces=True, stress=True)
    for solver in ("sign", "sp2", "trs4"):
        actual = run_calculation(atoms, device, solver=solver, forces=True, stress=True)
        assert actual.energy == pytest.approx(exact.energy, abs=1e-7 * len(atoms))
        np.testing.assert_allclose(actual.mulliken, exact.mulliken, atol=1e-4)
        np.testing.assert_allclose(actual.forces, exact.forces, atol=2e-5)
        np.testing.assert_allclose(actual.stress, exact.stress, atol=0.01)
        assert 0.3 * exact.gap < actual.gap < exact.gap + 1e-4


@pytest.mark.parametrize("options", [{}, {"charge": 1}, {"temperature": 30000}, {"xc": "hf"}])
def test_the_state_keeps_the_orbitals_of_a_diagonalisation(device, water, small_basis, options):
    water.pbc = "xc" not in options
    basis = {"xc": "lda", "basis": "SZV-GTH", "cutoff": 120} if water.pbc.all() else small_basis
    calculation = Calculation(
        water, Settings(device=device.name, kpoints=1, eps_scf=1e-12, **basis | options)
    )
    calculation.run()
    state = calculation.state
    overlap = device.to_host(state.discretization.overlap.to_dense())
    assert len(state.eigenstates) == state.spin_count
    for spin, eigenstates in enumerate(state.eigenstates):
        orbitals = device.to_host(eigenstates.coefficients)
        fock = device.to_host(calculation.mixer.build_final_matrix(spin).to_dense())
        density = device.to_host(state.density_matrices[spin].to_dense())
        np.testing.assert_allclose(orbitals.T @ overlap @ orbitals, np.eye(orbitals.shape[1]), atol=1e-12)
        np.testing.assert_allclose(fock @ orbitals, overlap @ orbitals * eigenstates.eigenvalues, atol=1e-5)
        np.testing.assert_allclose(orbitals * eigenstates.occupations @ orbitals.T, density, atol=1e-12)


def test_orbitals_that_exceed_the_workspace_are_not_kept(cpu, water, monkeypatch):
    calculation = Calculation(water, Settings(device="cpu", xc="lda", basis="SZV-GTH", cutoff=120, kpoints=1))
    hamiltonian = calculation.build_hamiltonian()
    matrix = hamiltonian.build_matrix(hamiltonian.evaluate_energy(make_guess(hamiltonian.discretization)), 0)
    monkeypatch.setattr(type(cpu.budget), "get_workspace_bytes", lambda budget: 100)
    solver = Diagonalisation(hamiltonian.discretization)
    monkeypatch.undo()
    eigenstates = solver.solve(matrix, 0, SolverRequest(4)).eigenstates
    assert eigenstates.coefficients is None
    assert eigenstates.occupations.tolist() == [2, 2, 2, 2, 0]


@pytest.mark.slow
def test_energy_matches_pyscf(device, make_pyscf_cell):
    atoms = bulk("Si")
    atoms.rattle(0.1, seed=2)
    calculation = Calculation(
        atoms, Settings(basis="DZVP-GTH", device=device.name, solver="diag", kpoints=1, spin="restricted")
    )
    oracle = make_pyscf_cell(calculation.system, "DZVP-GTH", mesh=(36, 36, 36)).RKS(xc="PBE")
    assert calculation.run().energy == pytest.approx(oracle.kernel(), abs=1e-6)


def test_energy_is_invariant_under_equivalent_cells_and_atom_orders(device, water):
    equivalent_atoms = water[[2, 0, 1]]
    equivalent_atoms.positions += [[3, 0, -2], [0, 0, 0], [-1, 5, 0]] @ water.cell
    equivalent_atoms.cell = [[0, 1, 0], [1, 2, 0], [-3, 1, 1]] @ water.cell  # the same lattice, left-handed
    equivalent_atoms.rotate(50, (1, 2, 3), rotate_cell=True)
    expected, result = (
        run_calculation(water, device, solver="diag"),
        run_calculation(equivalent_atoms, device, solver="diag"),
    )
    assert result.energy == pytest.approx(expected.energy, abs=1e-7)
    np.testing.assert_allclose(result.mulliken, np.array(expected.mulliken)[[2, 0, 1]], atol=1e-5)


@pytest.mark.parametrize(
    ("symbols", "bond", "xc"),
    [
        ("HF", 0.92, "pbe"),
        pytest.param("CuCl", 2.05, "pbe", marks=pytest.mark.slow),
        pytest.param("CO", 1.13, "blyp", marks=pytest.mark.slow),
    ],
)
def test_default_cutoff_is_converged_for_hard_elements(device, symbols, bond, xc):
    atoms = Atoms(symbols, [[0, 0, 0], [bond, 0, 0]], cell=[4.4, 3.5, 3.6], pbc=True)
    default = run_calculation(atoms, device, xc=xc, cutoff=None, solver="diag", forces=True)
    atoms.translate([0.03, 0.02, 0.01])
    converged = run_calculation(
        atoms, device, xc=xc, cutoff=2 * default.cutoff, refine_xc=True, solver="diag", forces=True
    )
    assert default.energy == pytest.approx(converged.energy, abs=1e-5 * len(atoms))
    np.testing.assert_allclose(default.forces, converged.forces, atol=3e-4)


def test_convergence_needs_a_small_change_and_residual_at_full_accuracy(cpu, water):
    step = run_calculation(water, cpu, solver="diag").steps[-1]
    assert step.is_converged(1e-8)
    for name in ("energy_change", "residual", "is_approximate"):
        assert not replace(step, **{name: 1e-3}).is_converged(1e-8)


def test_the_mixer_backtracks_from_an_input_that_closed_the_gap(device, water, monkeypatch):
    expected, mix, low_frequency_inputs = (
        run_calculation(water, device, solver="diag"),
        DensityMixer.mix_densities,
        [],
    )

    def close_second_gap(mixer, density_in, density_out, populations_in, populations_out, is_gap_closed):
        low_frequency_inputs.append(device.to_host(density_in[0, :2, :2, :2]).copy())
        return mix(
            mixer, density_in, density_out, populations_in, populations_out, len(low_frequency_inputs) == 2
        )

    monkeypatch.setattr(DensityMixer, "mix_densities", close_second_gap)
    assert run_calculation(water, device, solver="diag").energy == pytest.approx(expected.energy, abs=1e-7)
    np.testing.assert_allclose(
        low_frequency_inputs[2], (low_frequency_inputs[0] + low_frequency_inputs[1]) / 2, rtol=1e-4
    )


@pytest.mark.parametrize("solver", ["diag", "sign"])  # all purifications share the inverse root of S
def test_a_singular_overlap_is_reported(device, solver):
    with pytest.raises(SCFError, match="nearly singular"):
        run_calculation(bulk("H", "sc", a=1.0).repeat(2), device, solver=solver, basis="TZVP-GTH")


def test_calculator_returns_electronvolts_and_recomputes_after_changes(device, water):
    expected = run_calculation(water, device)
    water.calc = LSDFT(xc="lda", cutoff=200, kpts=1, device=device.name)
    assert water.get_potential_energy() == pytest.approx(expected.energy * Hartree, abs=1e-6)
    assert water.get_charges().sum() == pytest.approx(0, abs=1e-5)
    water.positions[1, 0] += 0.2
    stretched_energy = water.get_potential_energy()
    assert stretched_energy > expected.energy * Hartree + 0.1
    water.calc.set(basis="SZV-MOLOPT-SR-GTH")
    assert water.get_potential_energy() > stretched_energy + 0.1


def test_calculator_rejects_unknown_keywords_and_values():
    with pytest.raises(InputError, match="nbands"):
        LSDFT(nbands=8)
    with pytest.raises(InputError, match="Unknown xc"):
        LSDFT(xc="pbe1")


def test_memory_is_constant_once_the_mixing_history_is_full(cpu, water):
    settings = Settings(
        xc="lda",
        cutoff=100,
        solver="sign",
        device="cpu",
        eps_scf=1e-30,
        max_scf=DEPTH + 8,
        allow_unconverged=True,
    )
    Calculation(water, replace(settings, max_scf=6)).run()  # loads the kernels
    allocated_bytes = []
    tracemalloc.start()
    try:
        Calculation(water, settings).run(
            lambda step: allocated_bytes.append(tracemalloc.get_traced_memory()[0])
        )
    finally:
        tracemalloc.stop()
    assert max(allocated_bytes[-5:]) < 1.1 * min(allocated_bytes[-5:])
