"""Campaigns with a stub in place of the workers. `test_mpi.py` also runs this file under mpiexec."""

import contextlib
from types import SimpleNamespace

from autotune import Budget, Trial, campaign, database, tune
from blocksparse.multiply import tuning_table
from blocksparse.parallel import get_communicator
from blocksparse.storage import Blocking


def test_ranks_divide_the_shapes_and_use_the_database_of_rank_0(db, device, comm, make_entry, monkeypatch):
    comm = comm and comm.Dup()  # the tuning table is cached per communicator
    ranks, shapes = get_communicator(comm), [(23, 23, 23), (13, 13, 13), (5, 5, 5)]
    tasks = campaign.list_tasks(device, shapes, ["auto"]).values()
    expected = {task.shape: make_entry(task.shape, task.default, trials=1) for task in tasks}
    local_shapes = []

    def run_trials(task, *_):
        local_shapes.append(task.shape)
        yield Trial(*expected[task.shape][:8], "timed", 1.0)

    runner = SimpleNamespace(
        device=device, run_trials=run_trials, select_parameters=lambda task, *_: expected[task.shape]
    )
    monkeypatch.setattr(campaign, "Runner", lambda *_: contextlib.nullcontext(runner))
    assert tune(shapes, Budget(trials=1), device=device, comm=comm) == list(expected.values())

    shapes_by_rank = ranks.allgather(local_shapes)
    assert shapes_by_rank[0] == (shapes if ranks.size == 1 else shapes[:1])
    assert sorted(shape for part in shapes_by_rank for shape in part) == sorted(shapes)
    assert db.exists() == (ranks.rank == 0)
    assert ranks.rank or [len(records) for records in database.read_records(db)] == [3, 3]

    blockings = [Blocking([23] * 4, device)] * 3
    assert tuning_table.choose_parameters(*blockings, "auto", ranks) == (next(iter(tasks)).default, True)
