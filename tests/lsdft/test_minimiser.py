"""Direct minimisation, the stability test and the search over spin states."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.units import Bohr

from lsdft import SCFError
from lsdft.calculation import Calculation
from lsdft.hamiltonian import Hamiltonian
from lsdft.scf import ground_state, metals, solvers
from lsdft.scf.fixed_point import FixedPointIteration
from lsdft.scf.loop import run_scf
from lsdft.scf.metals import is_extended
from lsdft.settings.options import Settings

MINIMAL_GPW = {"xc": "lda", "basis": "SZV-GTH", "cutoff": 120, "kpoints": 1}
CLUSTER = {"xc": "lda", "basis": "SZV-MOLOPT-SR-GTH", "cutoff": 200, "temperature": 300, "kpoints": 1}


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def run_calculation(atoms, device, **options):
    return Calculation(atoms, Settings(device=device.name, **options)).run()


def make_dimer(symbols, distance, cell_length=None):
    return Atoms(symbols, [[0, 0, 0], [0, 0, distance]], cell=[cell_length or 0] * 3, pbc=bool(cell_length))


def make_tetrahedron(element):
    corners = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) * 2.3 / 8**0.5
    return Atoms(4 * element, corners, cell=[5.5] * 3, pbc=True)


def stall_mixing(monkeypatch):
    monkeypatch.setattr(FixedPointIteration, "_has_stalled", lambda self, steps: len(steps) > 0)


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "diag"},
        {"solver": "sign"},
        {"temperature": 30000, "multiplicity": 1},
        mark_slow({"solver": "sign", "charge": 1}),
        mark_slow({"solver": "fermi", "temperature": 20000, "charge": 1}),
        mark_slow({"xc": "hf", "charge": 1}),
        {"xc": "hf", "solver": "sp2"},
        mark_slow({"xc": "hf", "temperature": 50000, "multiplicity": 3}),
    ],
)
def test_the_minimiser_agrees_with_mixing(device, water, small_basis, monkeypatch, options):
    water.pbc = is_periodic = "xc" not in options
    options = (
        (MINIMAL_GPW if is_periodic else small_basis) | {"forces": True, "stress": is_periodic} | options
    )
    expected = run_calculation(water, device, **options | {"solver": "diag", "eps_scf": 1e-12})
    stall_mixing(monkeypatch)
    actual = run_calculation(water, device, **options)
    final_steps = actual.steps[-actual.steps[-1].number :]
    assert {step.method for step in final_steps[1:]} == {"minimiser"}
    assert (np.diff([step.energy for step in final_steps[1:] if not step.is_approximate]) < 1e-8).all()
    assert actual.energy == pytest.approx(expected.energy, abs=1e-7)
    assert actual.total_moment == pytest.approx(expected.total_moment, abs=1e-4)
    assert actual.gap == pytest.approx(expected.gap, abs=1e-4)
    np.testing.assert_allclose(actual.forces, expected.forces, rtol=0, atol=3e-5)
    np.testing.assert_allclose(actual.stress or 0, expected.stress or 0, rtol=0, atol=0.01)


@pytest.mark.parametrize("solver", ["diag", mark_slow("sign")])
def test_a_partly_filled_shell_converges_with_exact_forces(device, solver):
    def run_dimer(distance):
        return run_calculation(
            make_dimer("NO", distance, 4.5), device, solver=solver, forces=True, **MINIMAL_GPW
        )

    result, backward, forward = map(run_dimer, (1.16, 1.1598, 1.1602))
    assert result.steps[0].is_gap_closed and result.stability == "stable"
    assert result.gaps[0] < 0.03 < 0.1 < result.gaps[1]
    derivative = (forward.energy - backward.energy) / 0.0004 * Bohr
    assert result.forces[1][2] == pytest.approx(-derivative, abs=2e-5)


@pytest.mark.slow
def test_nitric_oxide_matches_cp2k(device):
    """CP2K's value is from OT."""
    atoms = Atoms("NO", [[1, 1, 1], [2.16, 1, 1]], cell=[6, 6, 6], pbc=True)
    assert run_calculation(atoms, device, cutoff=400).energy == pytest.approx(-25.878918, abs=1e-4)


@pytest.mark.parametrize(
    ("symbols", "distance", "energy"), [("NO", 1.5, -129.185438), mark_slow("LiF", 15.0, -106.646099)]
)
def test_stretched_bonds_reach_pyscfs_stable_state(device, symbols, distance, energy):
    pytest.importorskip("basis_set_exchange")
    result = run_calculation(make_dimer(symbols, distance), device, xc="hf", basis="cc-pVDZ")
    assert result.energy == pytest.approx(energy, abs=1e-5)
    assert result.stability == "stable" and "saddle point" in result.notes[0]


def test_unrestricted_singlet_breaks_spin_symmetry(device, small_basis):
    options = small_basis | {"xc": "hf"}
    atom = run_calculation(Atoms("H"), device, **options)
    unrestricted = run_calculation(
        make_dimer("H2", 6.0), device, spin="unrestricted", multiplicity=1, **options
    )
    assert unrestricted.energy == pytest.approx(2 * atom.energy, abs=1e-6)
    assert sorted(unrestricted.spins) == pytest.approx([-1, 1], abs=1e-4)
    restricted = run_calculation(make_dimer("H2", 6.0), device, multiplicity=1, **options)
    assert restricted.spins is None and restricted.energy > unrestricted.energy + 0.2


def test_a_polarisable_closed_shell_stays_restricted_with_a_note(device):
    result = run_calculation(make_dimer("H2", 2.2, 5.0), device, **MINIMAL_GPW)
    assert result.spins is None and "--spin unrestricted" in result.notes[0]


@pytest.mark.parametrize(
    "options",
    [
        {"xc": "hf"},
        mark_slow({}),
        mark_slow({"solver": "sign"}),
        {"temperature": 1000},
        mark_slow({"temperature": 1000, "solver": "fermi"}),
    ],
)
def test_oxygen_is_a_triplet(device, small_basis, options):
    oxygen = make_dimer("O2", 1.21, None if "xc" in options else 4.0)
    basis = small_basis if "xc" in options else MINIMAL_GPW
    expected = run_calculation(oxygen, device, multiplicity=3, **basis | options | {"solver": "diag"})
    actual = run_calculation(oxygen, device, **basis | options)
    assert actual.energy == pytest.approx(expected.energy, abs=1e-7)
    assert abs(actual.total_moment) == pytest.approx(2, abs=1e-4)
    assert sorted(actual.gaps) == pytest.approx(sorted(expected.gaps), abs=1e-3)
    assert actual.spin_state_energies["restricted singlet"] > actual.energy + 0.03
    assert "lowest spin state" in actual.notes[-1]


def test_a_metallic_trial_state_does_not_end_the_search(device, small_basis, monkeypatch):
    def run_unless_triplet(scf, *arguments):
        if scf.hamiltonian.discretization.system.electrons_by_spin == (9, 7):
            raise metals.MetalError(metals.METAL)
        run_scf(scf, *arguments)

    monkeypatch.setattr(ground_state, "run_scf", run_unless_triplet)
    result = run_calculation(make_dimer("O2", 1.21, None), device, xc="hf", **small_basis)
    assert result.converged and result.multiplicity == 1
    assert any("(multiplicity 3) is metallic" in note for note in result.notes)


def test_the_moment_relaxes_to_a_common_chemical_potential(device):
    oxygen = make_dimer("O2", 1.21, 4.0)
    oxygen.set_initial_magnetic_moments([0.4, 0.3])
    options = MINIMAL_GPW | {"temperature": 4500, "eps_scf": 1e-10}
    calculation = Calculation(oxygen, Settings(device=device.name, solver="diag", **options))
    exact = calculation.run()
    assert 1 < exact.total_moment < 1.9 and exact.multiplicity is None
    for channel in calculation.state.eigenstates:
        expected = 1 / (1 + np.exp((channel.eigenvalues - exact.mu) / calculation.solver.temperature))
        np.testing.assert_allclose(channel.occupations, expected, rtol=0, atol=1e-8)
    actual = run_calculation(oxygen, device, solver="fermi", **options)
    assert actual.energy == pytest.approx(exact.energy, abs=1e-7)
    assert actual.total_moment == pytest.approx(exact.total_moment, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("element", "moment"), [("Ni", 2), ("Fe", 10)])
def test_relaxed_moment_of_a_cluster_has_a_lower_energy_than_fixed_ones(device, element, moment):
    cluster = make_tetrahedron(element)
    result = run_calculation(cluster, device, **CLUSTER)
    assert abs(result.total_moment) > moment - 0.1 and result.stability == "stable"
    for multiplicity in (moment + 1, moment + 3):
        assert (
            result.energy
            < run_calculation(cluster, device, multiplicity=multiplicity, **CLUSTER).energy + 1e-6
        )


@pytest.mark.parametrize(
    ("solver", "max_dense_functions"), [("diag", 3000), mark_slow("sp2", 3000), mark_slow("sign", 0)]
)
def test_a_metal_at_zero_temperature_is_rejected(device, monkeypatch, solver, max_dense_functions):
    monkeypatch.setattr(solvers, "MAX_DENSE_FUNCTIONS", max_dense_functions)
    with pytest.raises(SCFError, match=r"no gap.*metal.*--temperature"):
        run_calculation(bulk("Al", cubic=True), device, solver=solver, **MINIMAL_GPW | {"cutoff": 60})


def test_a_chain_of_bonds_through_the_cell_is_found(cpu):
    def is_network(atoms):
        settings = Settings(device="cpu", **MINIMAL_GPW | {"cutoff": 20})
        return is_extended(Calculation(atoms, settings).build_hamiltonian().discretization)

    dimer = Atoms("H2", [[0, 0, -0.3], [0, 0, 0.4]], cell=[3, 3, 3], pbc=True)
    assert not is_network(dimer)
    dimer.cell = [3, 3, 1.45]
    assert is_network(dimer)


def test_a_large_system_reports_that_it_was_not_tested(device, water, monkeypatch):
    monkeypatch.setattr(solvers, "MAX_DENSE_FUNCTIONS", 0)
    result = run_calculation(water, device, charge=1, solver="sign", **MINIMAL_GPW)
    assert result.stability == "not tested" and "too large" in result.notes[0]


def test_a_wide_gap_costs_no_additional_evaluation(device, water, monkeypatch):
    evaluate, states = Hamiltonian.evaluate_energy, []
    monkeypatch.setattr(
        Hamiltonian, "evaluate_energy", lambda self, state: states.append(state) or evaluate(self, state)
    )
    result = run_calculation(water, device, **MINIMAL_GPW)
    assert result.stability == "not needed" and not result.notes
    assert len(states) == result.scf_steps + 1  # the last is for the terms of the energy


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--solver", "sign"], ["--temperature", 1000]])
def test_two_ranks_find_the_same_state(lsdft, mpiexec, options):
    make_dimer("O2", 1.21, 4.0).write("in.xyz")
    options = ["in.xyz", "--xc", "lda", "--basis", "SZV-GTH", "--cutoff", 120, "--device", "cpu", *options]
    assert lsdft("run", *options, "--json", "serial.json") == 0
    process = mpiexec(2, sys.executable, "-m", "lsdft", "run", *options, "--json", "parallel.json")
    assert process.returncode == 0, process.stderr[-3000:]
    expected, actual = (json.loads(Path(f"{name}.json").read_text()) for name in ("serial", "parallel"))
    assert actual["energy"] == pytest.approx(expected["energy"], abs=1e-7)
    assert abs(actual["total_moment"]) == pytest.approx(2, abs=1e-4)
