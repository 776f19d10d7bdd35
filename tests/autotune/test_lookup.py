"""The parameters that `multiply` selects."""

import sqlite3
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

import blocksparse as bs
from autotune.database import format_table
from blocksparse.multiply import tuning_table
from blocksparse.multiply.cost_model import RATES, Costs
from blocksparse.multiply.methods.tiled.parameters import GpuParameters, get_default_parameters
from blocksparse.parallel.communicator import SERIAL, Communicator
from blocksparse.storage import Blocking


@pytest.fixture
def lookup_parameters(device):
    def select_parameters(sizes, precision="auto", ranks=SERIAL):
        axes = sizes if isinstance(sizes, tuple) else [sizes] * 3
        return tuning_table.choose_parameters(
            *(Blocking(np.resize(x, 60), device) for x in axes), precision, ranks
        )

    return select_parameters


def test_the_database_has_priority(device, make_entry, store_records, make_parameters, lookup_parameters):
    tuning_table.SHIPPED_TABLE_PATH.write_text(
        format_table([make_entry(23, make_parameters(24, 1)), make_entry(18, make_parameters(24, 1))])
    )
    store_records(make_entry(23, make_parameters(24, 2)), make_entry((5, 13, 4), make_parameters(32, 2)))
    assert lookup_parameters(23) == (make_parameters(24, 2), True)
    assert lookup_parameters(18) == (make_parameters(24, 1), True)
    assert lookup_parameters(22) == (make_parameters(24, 2), False)
    assert lookup_parameters(19) == (make_parameters(24, 1), False)
    assert lookup_parameters((5, 13, 4)) == (make_parameters(32, 2), True)
    assert not lookup_parameters((5, 4, 13))[1]
    assert lookup_parameters(23, "full") == (get_default_parameters(device, 24), False)
    assert lookup_parameters(13) == (get_default_parameters(device, 16), False)


def test_tuned_parameters_are_used_only_where_the_tile_fits(
    make_entry, store_records, make_parameters, lookup_parameters
):
    store_records(make_entry(13, make_parameters(16, 1)), make_entry(23, make_parameters(24, 2)))
    assert lookup_parameters([13, 5, 5]) == (make_parameters(24, 2), True)
    assert not lookup_parameters([13] * 59 + [26])[1]
    rng = np.random.default_rng(0)
    for _ in range(200):
        axes = tuple(rng.choice([1, 5, 13, 17, 23, 32], rng.integers(1, 4)) for _ in range(3))
        assert lookup_parameters(axes)[0].tile >= max(map(max, axes))


def test_an_entry_does_not_carry_over_to_a_distant_shape(
    make_entry, store_records, make_parameters, lookup_parameters
):
    store_records(make_entry(9, make_parameters(32, 1)))
    assert lookup_parameters(9) == (make_parameters(32, 1), True)
    assert lookup_parameters(27) == (make_parameters(32, 0), False)


def test_mixed_blocks_use_the_entry_with_the_nearest_mean_size(
    make_entry, store_records, make_parameters, lookup_parameters
):
    store_records(make_entry(23, make_parameters(24, 1), mean_size=8), make_entry(23, make_parameters(24, 2)))
    assert lookup_parameters([13, 5, 5]) == (make_parameters(24, 1), True)
    assert lookup_parameters(23) == lookup_parameters([23] * 9 + [13]) == (make_parameters(24, 2), True)
    store_records(make_entry(23, make_parameters(24, 3), workload="water.xyz 0123abcd"))
    assert lookup_parameters(23) == (make_parameters(24, 3), True)


def test_another_kernel_uses_its_nearest_valid_entry(device, make_entry, store_records):
    @dataclass(frozen=True)
    class LaunchShape:
        lanes: int = 32
        VERSION: ClassVar = 5
        CHOICES: ClassVar = {"lanes": (4, 8, 16, 32)}

        def fits_device(self, device):
            return self.lanes > 4

    def select_lanes(size, kernel="mine"):
        return tuning_table.get_table(device).select_parameters(kernel, LaunchShape(), (size,) * 3).lanes

    rows = [(2, 8, 5), (9, 16, 5), (3, 32, 4), (3, 4, 5), (10, 7, 5)]  # the last three are unusable
    store_records(
        *(make_entry(x, LaunchShape(lanes), kernel="mine", kernel_version=v) for x, lanes, v in rows)
    )
    assert [select_lanes(3), select_lanes(10), select_lanes(3, "another")] == [8, 16, 32]
    with tuning_table.override_parameters("mine", LaunchShape(4)):
        assert select_lanes(3) == 4
    assert select_lanes(3) == 8


def test_the_cost_model_uses_the_rates_of_this_device(device, make_entry, store_records, make_parameters):
    a = bs.BlockMatrix.from_dense(np.eye(4), [2, 2], device=device)
    entry = make_entry(1, make_parameters(16, 0), kernel="cost_model")
    store_records(
        entry._replace(parameters={"dense": 7.0}), entry._replace(parameters={"dense": 9.0}, model="other")
    )
    assert Costs(a, a, 0.0, False, False).rates == RATES[device.name]._replace(dense=7.0)


@pytest.mark.parametrize("change", [{"model": "another"}, {"kernel_version": 0}, {"device": "tpu"}])
def test_entries_for_other_devices_and_kernel_versions_are_ignored(
    device, make_entry, store_records, make_parameters, lookup_parameters, change
):
    store_records(make_entry(23, make_parameters(24, 1), **change))
    assert lookup_parameters(23) == lookup_parameters(22) == (get_default_parameters(device, 24), False)


def test_ranks_on_different_devices_use_the_default(
    device, make_entry, store_records, make_parameters, lookup_parameters
):
    class HeterogeneousCommunicator(Communicator):
        def allgather(self, value):
            return [value, (value[0]._replace(model="another"), None)]

    ranks = HeterogeneousCommunicator()
    ranks.size = 2
    store_records(make_entry(23, make_parameters(24, 1)))
    assert lookup_parameters(23, ranks=ranks) == (get_default_parameters(device, 24), False)


def test_statistics_report_the_tuned_flops_and_the_shapes(device, make_entry, store_records, make_parameters):
    store_records(make_entry(23, make_parameters(24, 0)))
    x = np.random.default_rng(0).normal(size=(230, 230))
    a, statistics = bs.BlockMatrix.from_dense(x, [13, 5, 5] * 10, device=device), bs.Statistics()
    for eps in 1e-9, 0.0:
        product = bs.multiply(a, a, eps, method="tiles", statistics=statistics)
        np.testing.assert_allclose(product.toarray(), x @ x, atol=1e-11)
    assert statistics.tuned_flops == statistics.flops / 2
    assert statistics.shapes == {(23, 23, 23): statistics.flops}


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 3", "newer"),
        ("DROP TABLE winners", "damaged"),
        ("UPDATE winners SET m = 'x'", "damaged"),
        ("UPDATE winners SET parameters = '[]'", "damaged"),
        ("UPDATE winners SET parameters = json_set(parameters, '$.tile', 16)", "cannot run"),
        ("UPDATE winners SET parameters = json_set(parameters, '$.tile', '8; abort()')", "cannot run"),
    ],
)
def test_an_invalid_database_warns_once_and_falls_back_to_the_shipped_table(
    db, make_entry, store_records, make_parameters, lookup_parameters, statement, message
):
    tuning_table.SHIPPED_TABLE_PATH.write_text(format_table([make_entry(23, make_parameters(24, 1))]))
    store_records(make_entry(23, make_parameters(24, 2)))
    connection = sqlite3.connect(db, isolation_level=None)
    connection.execute(statement)
    connection.close()
    with pytest.warns(RuntimeWarning, match=message) as warning_records:
        assert lookup_parameters(23) == lookup_parameters(23) == (make_parameters(24, 1), True)
    assert len(warning_records) == 1 and str(db) in str(warning_records[0].message)


def test_multiplying_neither_imports_optuna_nor_creates_a_database(db):
    program = """
import sys, numpy as np, blocksparse as bs
a = bs.BlockMatrix.from_dense(np.eye(4), [2, 2], device="cpu")
bs.multiply(a, a)
assert not {"optuna", "autotune"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert not db.exists()


def test_the_shipped_table_matches_the_current_kernel_version():
    path = Path(tuning_table.__file__).with_name("tuning_table.json")
    table = tuning_table.read_table(path)
    assert format_table(table) == path.read_text()
    assert {entry[:2] for entry in table} == {("gpu", "NVIDIA H100 80GB HBM3")}
    products = [entry for entry in table if entry.kernel == "product"]
    assert {entry.kernel_version for entry in products} == {GpuParameters.VERSION}
    assert all(entry.gflops >= entry.default_gflops for entry in table)
