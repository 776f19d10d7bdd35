import gc
import json
import tracemalloc
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import blocksparse as bs
from blocksparse.backend import get_memory_limit
from blocksparse.parallel import SERIAL
from lsdft import LSDFT, InputError
from lsdft.calculation import Calculation
from lsdft.grids.uniform.fft import Grid
from lsdft.integrals.pair_sample import PairSample
from lsdft.integrals.shell_pairs import PairCounts, PrimitivePairList
from lsdft.scf.diagonalisation import Diagonalisation
from lsdft.scf.plan import PROCESS_BYTES, make_plan
from lsdft.settings.options import Settings
from lsdft.system.structure import System

FAST_SETTINGS = {"xc": "lda", "cutoff": 150, "basis": "SZV-MOLOPT-SR-GTH", "kpoints": 1}
FAST_OPTIONS = [f"--{name}={value}" for name, value in FAST_SETTINGS.items()]


@pytest.fixture(autouse=True)
def reset_memory_limit():
    yield
    bs.set_memory_limit(None)


@pytest.fixture
def use_small_batches(monkeypatch):
    """Returns a function after which even small arrays and transforms are processed in batches."""

    def set_batch_bytes(batch_bytes):
        for name in ("runtime.memory.MIN_BATCH_BYTES", "runtime.memory.MAX_BATCH_BYTES"):
            monkeypatch.setattr(f"lsdft.{name}", batch_bytes)
        monkeypatch.setattr("lsdft.grids.uniform.fft.MAX_TRANSFORM_POINTS", batch_bytes // 8)

    return set_batch_bytes


@pytest.mark.parametrize("limit", [0, -1.0, np.inf, np.nan, "4"])
def test_an_invalid_limit_is_rejected(limit):
    with pytest.raises(InputError, match=r"memory_limit is .* positive number of GB"):
        LSDFT(memory_limit=limit)


@pytest.mark.parametrize(
    ("program_limit", "keyword", "expected"),
    [(None, 50, 50e9), (60e9, 50, 50e9), (40e9, 50, 40e9), (40e9, None, 40e9)],
)
def test_the_calculator_applies_its_limit_only_while_it_calculates(water, program_limit, keyword, expected):
    bs.set_memory_limit(program_limit)
    limits = []
    options = {"max_scf": 1, "allow_unconverged": True, "memory_limit": keyword}
    water.calc = LSDFT(on_step=lambda step: limits.append(get_memory_limit()), **options, **FAST_SETTINGS)
    water.get_potential_energy()
    assert (limits, get_memory_limit()) == ([expected], program_limit)


def test_the_command_and_a_settings_file_reject_a_run_over_the_limit(lsdft, water):
    water.write("water.xyz")
    Path("job.toml").write_text('structure = "water.xyz"\nmemory-limit = 0.001\n')
    for arguments in (["water.xyz", "--memory-limit", "0.001"], ["job.toml"]):
        message = lsdft("run", *arguments)
        assert "needs about" in message and "bytes" in message and "a higher --memory-limit" in message
        assert get_memory_limit() is None


def test_a_restart_may_have_another_limit(lsdft, water):
    water.write("water.xyz")
    command = ["run", "water.xyz", *FAST_OPTIONS, "--checkpoint", "state.h5", "--json", "out.json"]
    step_counts = []
    for options in (["--memory-limit", 50], ["--memory-limit", 40, "--restart"]):
        assert lsdft(*command, *options) == 0
        step_counts.append(json.loads(Path("out.json").read_text())["scf_steps"])
    assert step_counts[1] < step_counts[0]


def test_the_plan_depends_on_the_system_size_and_the_free_memory(cpu, water, monkeypatch):
    def get_plan(repeat, free_bytes, spill_bytes=0, **options):
        monkeypatch.setattr(type(cpu.budget), "get_free_bytes", lambda self: free_bytes)
        monkeypatch.setattr(type(cpu.budget), "get_spill_bytes", lambda self: spill_bytes)
        settings = Settings(**options)
        return make_plan(cpu, System.from_atoms(water.repeat(repeat), settings), settings, 300.0)

    small_plan, large_plan = get_plan(1, 1e12), get_plan(12, 1e12)
    assert (small_plan.solver, large_plan.solver, large_plan.spilled_bytes) == ("diag", "sign", 0)
    device_bytes, total = large_plan.footprint.device_bytes, large_plan.footprint.total_bytes
    assert 1.1 * device_bytes < total
    with pytest.raises(InputError, match=r"Use \d+ ranks"):
        get_plan(12, 1.1 * device_bytes)
    with pytest.raises(InputError, match=r"Use \d+ ranks"):
        get_plan(12, device_bytes / 2, 1e12)
    with pytest.raises(InputError, match="Use --solver sign"):
        get_plan(12, 2 * total, solver="diag")

    spill_plan = get_plan(12, 1.1 * device_bytes, 2 * total)
    assert spill_plan.memory == 1.1 * device_bytes + PROCESS_BYTES["cpu"]
    assert spill_plan.with_solver_bytes(total).spilled_bytes > spill_plan.spilled_bytes > 0
    with pytest.raises(InputError, match=r"bytes\) on the CPU and on disk"):
        spill_plan.with_solver_bytes(3 * total)


@pytest.mark.parametrize(("repeat", "periodic"), [(1, True), (4, True), (4, False)])
def test_sampled_counts_match_the_lists(device, water, repeat, periodic):
    water.cell = [4.1, 3.9, 4.4]
    atoms = water.repeat(repeat)
    atoms.pbc = periodic
    system = System.from_atoms(atoms, Settings())
    pair_list = PrimitivePairList(device, system, 1e-4)
    counts = PairCounts.from_sample(device, system, PairSample(system), 1e-4)
    expected = len(pair_list.first), sum(map(len, pair_list.batches)), pair_list.pattern.size
    # The sample counts half of each diagonal block, which matters where there are few others.
    assert (counts.pairs, counts.product_count, counts.entries) == pytest.approx(expected, rel=0.1, abs=300)


@pytest.mark.parametrize("shape", [(15, 9, 25), (12, 10, 16)])
def test_batches_give_the_same_transforms_and_integrals(device, water, use_small_batches, shape):
    field = device.asarray(np.random.default_rng(0).normal(size=shape))

    def compute_grid_results():
        grid = Grid(device, SERIAL, water.cell.array, shape)
        coefficients = grid.to_reciprocal_space(field)
        gradient = grid.get_derivative(coefficients, 1)
        arrays = (
            coefficients,
            grid.to_real_space(coefficients),
            gradient,
            grid.tabulate_kernel(lambda x: 1 / x),
        )
        integrals = (
            grid.integrate_product(coefficients, gradient, coefficients),
            grid.integrate_gradients(coefficients, gradient),
        )
        return [*map(device.to_host, arrays), *(1e-5 * x for x in integrals)]

    references = compute_grid_results()
    use_small_batches(6000)
    for actual, expected in zip(compute_grid_results(), references, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-13)


def call_before_each_solve(monkeypatch, callback):
    solve = Diagonalisation.solve

    def solve_with_callback(*arguments):
        callback()
        return solve(*arguments)

    monkeypatch.setattr(Diagonalisation, "solve", solve_with_callback)


def spill_arrays(budget):
    """Raises `MemoryError` if a spillable array is also referenced elsewhere."""
    budget.reserve_bytes(budget.get_available_bytes())


@pytest.mark.parametrize(
    ("xc", "multiplicity"), [("lda", 1), ("pbe", 3), pytest.param("r2scan", 3, marks=pytest.mark.slow)]
)
def test_a_spilled_scf_gives_the_unspilled_result(
    device, water, monkeypatch, use_small_batches, xc, multiplicity
):
    atoms, budget = water.repeat((2, 2, 1)), device.budget
    atoms.rattle(0.1)
    options = {"xc": xc, "multiplicity": multiplicity, "forces": True, "kpoints": 1, "device": device.name}
    settings = Settings(**FAST_SETTINGS | options, max_scf=3, allow_unconverged=True, solver="diag")
    expected = Calculation(atoms, settings).run()

    use_small_batches(1 << 18)
    gc.collect()
    library_bytes = 3e8 * device.is_gpu  # work areas of cuFFT and cuSOLVER
    limit = budget.used_bytes + library_bytes + Calculation(atoms, settings).plan.footprint.device_bytes
    bs.set_memory_limit(limit)
    with suppress(MemoryError):
        spill_arrays(budget)  # the arrays that earlier tests still reference
    bs.set_memory_limit(None)
    call_before_each_solve(monkeypatch, lambda: spill_arrays(budget))
    calculation = Calculation(atoms, replace(settings, memory_limit=1.01 * limit / 1e9))
    spilled_before = budget.spilled_bytes
    actual = calculation.run()
    assert budget.spilled_bytes - spilled_before > calculation.state.density.nbytes
    assert actual.energy == pytest.approx(expected.energy, abs=1e-9)
    np.testing.assert_allclose(actual.forces, expected.forces, rtol=0, atol=1e-9)
    np.testing.assert_allclose(actual.mulliken, expected.mulliken, rtol=0, atol=1e-9)


@pytest.fixture
def trace_allocations():
    """Returns a function that starts tracemalloc, which sees NumPy's arrays but not spilled ones."""
    yield tracemalloc.start
    tracemalloc.stop()


@pytest.mark.parametrize("options", [{}, {"xc": "pbe"}, {"xc": "r2scan"}, {"stress": True}])
def test_the_estimate_bounds_the_peak_of_an_scf(water, trace_allocations, monkeypatch, options):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # the estimate counts all threads' temporaries as simultaneous
    water.cell = [7.0, 7.0, 7.0]
    settings = Settings(
        **FAST_SETTINGS | options, device="cpu", eps_scf=1e-14, max_scf=10, allow_unconverged=True
    )
    Calculation(water, replace(settings, max_scf=1)).run()  # compiles the kernels
    calculation = Calculation(water, settings)
    trace_allocations()
    calculation.run()
    assert 0.7 < tracemalloc.get_traced_memory()[1] / calculation.plan.footprint.total_bytes < 1.1


def test_nearly_all_arrays_can_spill_while_the_solver_runs(cpu, water, monkeypatch, trace_allocations):
    water.cell = [9.0, 9.0, 9.0]
    settings = Settings(
        **FAST_SETTINGS, device="cpu", max_scf=3, allow_unconverged=True, forces=True, memory_limit=1
    )
    Calculation(water, replace(settings, max_scf=1)).run()  # compiles the kernels
    calculation, allocated_bytes = Calculation(water, settings), []

    def record_allocated_bytes():
        with suppress(MemoryError):
            spill_arrays(cpu.budget)
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])

    call_before_each_solve(monkeypatch, record_allocated_bytes)
    trace_allocations()
    calculation.run()
    assert len(allocated_bytes) == 4  # the last is for the energy-weighted density matrix
    assert max(allocated_bytes) < calculation.state.density.nbytes / 4
