"""Exact exchange with distributed block-sparse matrices, against the same with dense ones."""

import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.units import Bohr

import blocksparse as bs
from blocksparse.parallel import launched_comm
from lsdft import LSDFT
from lsdft.calculation import Calculation
from lsdft.integrals.two_electron.exchange import ExchangeIntegrals, ExchangeThresholds
from lsdft.integrals.two_electron.interaction import make_interaction
from lsdft.integrals.two_electron.pairs import ShellPairs
from lsdft.settings.options import Settings
from lsdft.system.derivatives import Derivatives
from lsdft.terms.exchange import Exchange
from lsdft.xc.functionals import ExchangeMixing

from .test_repulsion import POSITIONS, SMALL, make_random_density, make_system

SPACING = 3.1  # Angstrom


def make_water_chain(count, **cell):
    centers = SPACING * np.arange(count)[:, None] * [1, 0, 0] + np.random.default_rng(0).normal(
        0, 0.1, (count, 3)
    )
    positions = np.array([[0.0, 0.0, 0.0], [0.76, 0.59, 0.0], [-0.24, -0.3, 0.88]])
    atoms = Atoms("OHH" * count, (centers[:, None] + positions).reshape(-1, 3), **cell)
    return atoms[np.random.default_rng(1).permutation(len(atoms))]


@pytest.mark.parametrize("is_periodic", [False, True])
def test_regions_give_the_dense_matrix_forces_and_stress_on_the_pattern(device, is_periodic):
    centers = SPACING * np.arange(6)[:, None] * [1, 0, 0]
    cell = {"cell": [6 * SPACING, 7, 7], "pbc": True} if is_periodic else {}
    system = make_system(SMALL, "OHH" * 6, (centers[:, None] + POSITIONS[:3]).reshape(-1, 3), **cell)
    molecules = np.repeat(np.arange(system.n_atoms) // 3, system.block_sizes)
    mask = np.isin((molecules[:, None] - molecules) % 6, (0, 1, 5))
    density = device.asarray(mask * make_random_density(system)[0])
    matrix = bs.BlockMatrix.from_dense(density, system.block_sizes, True, device=device)
    mixing = ExchangeMixing(1.0, 0.4, 0.3) if is_periodic else ExchangeMixing(1.0, 1.0)
    interaction = make_interaction(mixing, system.cell, system.periodic, 5.0 if is_periodic else None)
    results = []
    for operand, options in ((density, (ShellPairs(device, system),)), (matrix, (None, 5))):
        integrals = ExchangeIntegrals(device, system, interaction, *options)
        derivatives = Derivatives(device, system, is_periodic)
        exchange = integrals.compute_matrix(operand, ExchangeThresholds(1e-12, 1e-12))
        integrals.add_derivatives(operand, 1.0, 1e-12, derivatives)
        values = exchange.toarray() if operand is matrix else mask * device.to_host(exchange)
        results.append((values, derivatives.compute_forces(), derivatives.strain + derivatives.strain.T))
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-8)


def test_a_sparse_run_makes_no_dense_matrix(device, small_basis, monkeypatch):
    atoms, options = make_water_chain(7), {"xc": "hf", "forces": True, "device": device.name, **small_basis}
    expected = Calculation(atoms, Settings(**options)).run()
    for owner in ("blocksparse.BlockMatrix", "lsdft.integrals.pattern.BlockPattern"):
        monkeypatch.delattr(f"{owner}.to_dense")
    monkeypatch.setattr("lsdft.integrals.two_electron.regions.MAX_REGION_ATOMS", {device.name: 8})
    monkeypatch.setattr("lsdft.integrals.two_electron.regions.MIN_REGION_ATOMS", 1)
    calculation = Calculation(atoms, Settings(solver="sign", **options))
    result = calculation.run()
    assert calculation.state.density_matrices[0].to_block_matrix().occupancy < 1
    assert result.energy == pytest.approx(expected.energy, abs=1e-6)
    np.testing.assert_allclose(result.forces, expected.forces, rtol=0, atol=2e-5)


def test_sparse_density_matrices_are_extrapolated(device, small_basis):
    atoms, steps = make_water_chain(2), []
    atoms.calc = LSDFT(xc="hf", solver="sign", device=device.name, **small_basis)
    for _ in range(3):
        atoms.positions[1] += [0.004, 0.002, -0.003]
        energy = atoms.get_potential_energy()
        steps.append(atoms.calc.result.scf_steps)
    assert steps[-1] <= steps[0] - 3
    atoms.calc = LSDFT(xc="hf", device=device.name, **small_basis)
    assert energy == pytest.approx(atoms.get_potential_energy(), abs=1e-5)


def report_wire_calculation(device_name):
    """Print the results, the bytes of P and F, and the peak bytes of a new exchange term and its build."""
    options = {"basis": "SZV-GTH", "cutoff": 80, "kpoints": 1, "truncation_radius": 3.4, "forces": True}
    settings = Settings(xc="hf", solver="sign", stress=True, device=device_name, **options)
    calculation = Calculation(
        make_water_chain(48, cell=[48 * SPACING, 7, 7], pbc=True), settings, launched_comm()
    )
    result, state = calculation.run(), calculation.state
    matrices = state.density_matrices[0], calculation.mixer.build_final_matrix(0)
    matrix_bytes = sum(matrix.to_block_matrix().nbytes for matrix in matrices)
    tracemalloc.start()
    Exchange(state.discretization, ExchangeMixing(1.0, 1.0), 3.4 / Bohr).evaluate_energy(state)
    peaks = list(map(calculation.system.ranks.max, (matrix_bytes, tracemalloc.get_traced_memory()[1])))
    if calculation.system.ranks.rank == 0:
        estimate = calculation.plan.parts["exchange"].total_bytes
        print(json.dumps([result.energy, result.forces, result.stress, *peaks, estimate]))


@pytest.mark.slow
def test_three_ranks_give_the_result_of_one_with_under_half_of_its_memory(mpiexec, device):
    root = Path(__file__).parents[2]
    code = f"import sys; sys.path.insert(0, {str(root)!r}); from tests.lsdft.test_sparse_exchange import *; "
    processes = [
        mpiexec(n, sys.executable, "-c", code + f"report_wire_calculation({device.name!r})") for n in (1, 3)
    ]
    assert not any(x.returncode for x in processes), [x.stderr[-3000:] for x in processes]
    serial, parallel = (json.loads(process.stdout.splitlines()[-1]) for process in processes)
    for expected, actual, tolerance in zip(serial, parallel, (1e-6, 2e-5, 1e-3), strict=False):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
    assert parallel[3] < serial[3] / 2
    if not device.is_gpu:  # only NumPy reports to `tracemalloc`
        assert parallel[4] < serial[4] / 2
        assert all(0.6 < run[5] / run[4] < 2.5 for run in (serial, parallel))
