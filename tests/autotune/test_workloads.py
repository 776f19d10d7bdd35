"""The workloads of the product and of lsdft's kernels, and the fit of the cost model's rates."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import blocksparse as bs
from autotune import Budget, database, rates, tune
from autotune.plugins import list_plugin_tasks, read_structure
from autotune.product import make_product_task
from autotune.records import Problem
from autotune.shapes import make_blockings
from autotune.space import list_candidates
from blocksparse.multiply import tuning_table
from blocksparse.multiply.cost_model import RATES, Costs
from blocksparse.workloads import make_lattice_matrix

WATER = "3\n\nO 0 0 0.12\nH 0 0.76 -0.48\nH 0 -0.76 -0.48\n"


def test_the_product_check_detects_one_wrong_entry(device):
    array, eps = np.random.default_rng(0).normal(size=(92, 92)), 1e-9
    a = bs.BlockMatrix.from_dense(array, [23] * 4, device=device)
    blockings = make_blockings([23], [23], [23])
    task = make_product_task(device, blockings, build_products=lambda _: [(a, a, eps, False)])
    workload = task.build_workload()
    (result,) = workload.run(task.default)
    assert workload.flops == 2 * 92**3 and workload.compute_error([result]) < 0.1
    values = result.toarray()
    values[50, 3] += 3 * eps
    assert workload.compute_error([bs.BlockMatrix.from_dense(values, [23] * 4, device=device)]) > 1


def test_the_fit_recovers_the_times_of_a_device_with_slow_float64(device):
    default = RATES[device.name]
    expected = default._replace(dense=default.dense / 30, fp64=default.fp64 / 30, entry=default.entry * 3)
    measurements, overhead = [], 1e-3  # which all methods share
    for edge, size, min_norm in (2, 8, 0), (3, 32, 0), (4, 32, 0), (5, 16, 1e-3), (8, 4, 3e-2):
        a = make_lattice_matrix(edge, size, device=device).filter(min_norm)
        costs = Costs(a, a, 1e-6, False, False)
        costs.rates = expected
        seconds = {method: x + overhead for method, x in costs.estimate_times(1.0, 1.0).items()}
        measurements.append(rates.Measurement(costs, seconds))
    actual = rates.fit_rates(measurements, default)
    for x in measurements:
        np.testing.assert_allclose(x.estimate_times(actual) + overhead, [*x.seconds.values()], rtol=0.2)


@pytest.mark.slow
def test_measured_rates_are_stored_and_used(db, device):
    assert tune([], device=device, measure_rates=True) == []
    (entry,) = database.read_records(db)[1]
    a = make_lattice_matrix(2, 4, device=device)
    assert Costs(a, a, 0.0, False, False).rates == RATES[device.name]._replace(**entry.parameters)
    assert entry.kernel == "cost_model" and entry.gflops >= entry.default_gflops


@pytest.mark.parametrize(
    ("basis", "expected"),
    [("SZV-MOLOPT-SR-GTH", ["collocation", "integration"]), ("6-31G", ["two_electron"])],
)
def test_lsdft_registers_the_kernels_of_an_input(tmp_path, device, basis, expected):
    path = tmp_path / "water.xyz"
    path.write_text(WATER)
    tasks = list_plugin_tasks(device, read_structure(path, basis=basis))
    assert [task.kernel for task in tasks] == expected
    assert {task.workload for task in tasks} == {read_structure(path, basis=basis).name}
    assert read_structure(path, basis=basis).name != read_structure(path, basis="DZVP-MOLOPT-SR-GTH").name


@pytest.mark.slow
@pytest.mark.parametrize("basis", ["SZV-MOLOPT-SR-GTH", "6-31G"])
def test_lsdft_kernels_give_equal_results_with_any_parameters(tmp_path, device, basis):
    path = tmp_path / "water.xyz"
    path.write_text(WATER)
    for task in list_plugin_tasks(device, read_structure(path, basis=basis)):
        workload, candidates = task.build_workload(), list_candidates(device, task)
        for parameters in candidates[:: 1 + len(candidates) // 4]:
            assert workload.compute_error(workload.run(parameters)) < 0.1
        assert workload.compute_error(1.001 * workload.run(task.default)) > 1


@pytest.mark.slow
def test_a_structure_is_tuned_on_its_matrices(db, device):
    water = read_structure(Path(__file__).parents[2] / "examples" / "water32.xyz", basis="SZV-MOLOPT-SR-GTH")
    (_, overlap, *_), (projector, *_) = water.build_products(device)
    assert overlap.trace() == pytest.approx(32 * 6, abs=1e-4)  # a function also overlaps its images
    assert projector.trace() == pytest.approx(32 * 4, abs=1e-3)
    task = make_product_task(device, overlap.blockings[:1] * 3, "auto", water.name, water.build_products)
    (entry,) = tune([task], Budget(2), device=device)
    assert (entry.shape, entry.workload, entry.trials) == ((6, 6, 6), water.name, 2)


def test_the_two_electron_integrals_read_the_tuned_parameters(tmp_path, device, store_records):
    from lsdft.integrals.two_electron.pairs import ShellPairs

    path = tmp_path / "water.xyz"
    path.write_text(WATER)
    structure = read_structure(path, basis="6-31G")
    (task,) = list_plugin_tasks(device, structure)
    expected = replace(task.default, atoms_per_bin=8)
    metrics = 2.0, 1.0, 0.0, 0.0, 9
    store_records(
        Problem.from_task(device, task).make_record(tuning_table.TunedParameters, vars(expected), *metrics)
    )
    assert ShellPairs(device, structure.system).parameters == expected
