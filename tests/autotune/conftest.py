from dataclasses import asdict, replace

import pytest

from autotune import TunedParameters
from autotune.campaign import list_tasks
from autotune.database import open_database
from autotune.space import list_candidates
from blocksparse.multiply import tuning_table
from blocksparse.multiply.methods.tiled.parameters import get_default_parameters


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch):
    """The path of this test's own user database. The shipped table starts empty."""
    path, shipped = tmp_path / "tuning.sqlite", tmp_path / "shipped.json"
    shipped.write_text('{"format": 1, "winners": []}')
    monkeypatch.setenv(tuning_table.DATABASE_VARIABLE, str(path))
    monkeypatch.setattr(tuning_table, "SHIPPED_TABLE_PATH", shipped)
    tuning_table.reload_table()
    yield path
    tuning_table.reload_table()


@pytest.fixture
def make_entry(device):
    """Makes tuned parameters for this machine's device."""

    def make_record(size, parameters, precision="auto", **changes):
        shape = size if isinstance(size, tuple) else (size,) * 3
        metrics = 12.0, 10.0, 100.0, 50.0, 40
        entry = TunedParameters(
            *tuning_table.Target.from_device(device), precision, *shape, asdict(parameters), *metrics
        )
        return entry._replace(**changes)

    return make_record


@pytest.fixture
def make_parameters(device):
    """Makes a feasible set of the product with this `tile` size. Its `variant` 0 is the default."""

    def select_candidate(tile, variant):
        (task,) = list_tasks(device, [(tile,) * 3], ["auto"]).values()
        default = get_default_parameters(device, tile)
        return [x for x in list_candidates(device, replace(task, default=default)) if x.tile == tile][variant]

    return select_candidate


@pytest.fixture
def store_records(db):
    def add_records(*records, path=db):
        with open_database(path) as database:
            database.add_records(records)
        tuning_table.reload_table()

    return add_records
