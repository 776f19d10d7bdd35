"""Runs on several ranks, against serial runs."""

import json
import sys

import ase.io
import numpy as np
import pytest
from ase import Atoms

from lsdft.calculation import Calculation
from lsdft.settings.options import Settings

COMMAND = [sys.executable, "-m", "lsdft", "run"]
OPTIONS = {"forces": True, "cutoff": 100, "solver": "sign", "basis": "SZV-GTH", "kpoints": 1}


@pytest.fixture
def chain(water):
    """Long enough that halos are narrower than the cell; with vacancies, and the atoms shuffled."""
    atoms = water.repeat((1, 8, 1))[[*range(9), *range(15, 21)]]
    atoms.rattle(0.03, seed=3)
    return atoms[np.random.default_rng(0).permutation(len(atoms))]


def check_parallel_run(mpiexec, rank_count, atoms, directory, device, options):
    ase.io.write(directory / "input.xyz", atoms)
    flags = [
        f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in options.items()
    ]
    output = directory / "result.json"
    process = mpiexec(
        rank_count, *COMMAND, directory / "input.xyz", *flags, "--device", device.name, "--json", output
    )
    assert process.returncode == 0, process.stderr[-3000:]
    assert process.stdout.count("Converged in") == 1
    result = json.loads(output.read_text())
    serial = Calculation(ase.io.read(directory / "input.xyz"), Settings(device=device.name, **options)).run()
    assert result["ranks"] == rank_count
    assert result["energy"] == pytest.approx(serial.energy, abs=1e-8 * len(atoms))
    np.testing.assert_allclose(result["mulliken"], serial.mulliken, atol=1e-5)
    for name, tolerance in {"forces": 1e-5, "stress": 2e-3, "dipole": 1e-4, "spins": 1e-5}.items():
        np.testing.assert_allclose(result.get(name) or 0, getattr(serial, name) or 0, atol=tolerance)


@pytest.mark.parametrize("rank_count", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 4, 6))])
def test_any_number_of_ranks_gives_the_same_result(mpiexec, rank_count, chain, tmp_path, device):
    check_parallel_run(mpiexec, rank_count, chain, tmp_path, device, OPTIONS)


@pytest.mark.parametrize("solver", [pytest.param("sign", marks=pytest.mark.slow), "diag"])
def test_ranks_may_own_no_atom(mpiexec, tmp_path, device, solver):
    atoms = Atoms("HCl", [[0, 0, 0], [1.3, 0, 0]], cell=[4, 3, 3], pbc=True)
    check_parallel_run(mpiexec, 3, atoms, tmp_path, device, OPTIONS | {"solver": solver})


@pytest.mark.parametrize(
    ("pbc", "options"),
    [
        (True, {"stress": True, "charge": 1, "multiplicity": 2, "solver": "diag"}),
        pytest.param(
            True,
            {"stress": True, "charge": 1, "solver": "fermi", "temperature": 2000},
            marks=pytest.mark.slow,
        ),
        pytest.param(False, {"xc": "lda", "cutoff": 80, "multiplicity": 3}, marks=pytest.mark.slow),
        pytest.param(
            [False, True, False],
            {"xc": "lda", "stress": True, "electric_field": "0.39 -0.15 0"},
            marks=pytest.mark.slow,
        ),
        pytest.param([False, True, True], {"xc": "lda", "stress": True}, marks=pytest.mark.slow),
    ],
)
def test_spin_refinements_and_open_boundaries_run_in_parallel(mpiexec, water, tmp_path, device, pbc, options):
    water.pbc = pbc
    check_parallel_run(mpiexec, 3, water, tmp_path, device, OPTIONS | {"refine_xc": True, **options})


def test_an_error_on_one_rank_ends_the_job_with_one_message(mpiexec, chain, tmp_path):
    ase.io.write(tmp_path / "input.xyz", chain + chain[chain.numbers == 8][:1])
    for name, message in (("input.xyz", "overlap"), ("missing.xyz", "There is no file")):
        process = mpiexec(2, *COMMAND, tmp_path / name, timeout=60)
        assert process.returncode != 0
        assert process.stderr.count(message) == 1
        assert "Traceback" not in process.stderr
