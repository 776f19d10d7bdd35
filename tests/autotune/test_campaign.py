"""Real campaigns on the CPU's kernels."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import psutil
import pytest

import blocksparse as bs
from autotune import Budget, database, tune, worker
from blocksparse.backend import get_device
from blocksparse.multiply import tuning_table
from blocksparse.workloads import make_lattice_matrix

AUTOTUNE = [sys.executable, "-m", "autotune"]


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
def test_a_killed_campaign_resumes_and_its_result_is_used(db, device):
    command = [*AUTOTUNE, "run", "--blocks", "2", "--kernels", "product", "--device", device.name, "--trials"]
    with subprocess.Popen([*command, "100"]) as campaign_run:
        try:
            wait_until(
                lambda: campaign_run.poll() or (db.exists() and len(database.read_records(db)[0]) >= 2)
            )
            early_trials, workers = database.read_records(db)[0], psutil.Process(campaign_run.pid).children()
        finally:
            campaign_run.send_signal(signal.SIGKILL)
    old_trials, tuned_entries = database.read_records(db)
    assert old_trials[: len(early_trials)] == early_trials and not tuned_entries

    process = subprocess.run([*command, str(len(old_trials) + 2)], capture_output=True, text=True, check=True)
    assert process.stdout.startswith("2 new trials")
    new_trials, (entry,) = database.read_records(db)
    assert new_trials[:-2] == old_trials and entry.trials == len(new_trials)
    assert all(trial.gflops > 0 for trial in new_trials)
    assert entry.parameters in [trial.parameters for trial in new_trials]
    assert entry.default_gflops <= entry.gflops < entry.arithmetic_roof
    assert workers and not any(x.is_running() and x.status() != psutil.STATUS_ZOMBIE for x in workers)

    # The trial budget is exhausted, so no worker may start.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "COMMAND", ["false"])
        assert tune([(2, 2, 2)], Budget(len(new_trials)), device=device) == [entry]
    a, statistics = make_lattice_matrix(4, 2, device=device), bs.Statistics()
    product = bs.multiply(a, a, 1e-8, method="tiles", statistics=statistics)
    np.testing.assert_allclose(product.toarray(), a.toarray() @ a.toarray(), atol=2e-8, rtol=0)
    assert statistics.tuned_flops == statistics.flops > 0


@pytest.mark.parametrize(
    "faults",
    [
        ["wrong", "crashed", "compile error", "slow", "fast"],
        pytest.param(["wrong", "crashed", "compile error", "hung", "slow", "fast"], marks=pytest.mark.slow),
    ],
)
def test_faulty_kernels_are_recorded_and_the_campaign_continues(db, monkeypatch, faults):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    from faulty_kernel import VARIANTS, FaultyParameters, make_task

    task = make_task(faults)
    (entry,) = tune([task], Budget(trial_seconds=8 if "hung" in faults else 60), device="cpu")

    trials = {VARIANTS[trial.parameters["variant"]]: trial for trial in database.read_records(db)[0]}
    assert [trials[fault].status for fault in faults] == [*faults[:-1], "timed"]
    assert [trials[fault].gflops > 0 for fault in faults] == [False] * (len(faults) - 2) + [True] * 2
    assert "Segmentation fault" in trials["crashed"].detail and "injected" in trials["compile error"].detail
    expected = FaultyParameters(VARIANTS.index("fast"))
    assert tuning_table.get_table(get_device("cpu")).select_parameters("faulty", task.default) == expected
    assert entry.parameters == asdict(expected) and entry.gflops > entry.default_gflops

    # A repeated campaign resumes from the database, and so starts no worker.
    monkeypatch.setattr(worker, "COMMAND", ["false"])
    assert tune([task], device="cpu") == [entry]


def test_a_hung_worker_is_stopped():
    hung_worker = worker.Worker(get_device("cpu"), 1)
    process = psutil.Process(hung_worker.call_function(60, os.getpid))
    with pytest.raises(worker.WorkerError, match="hung"):
        hung_worker.call_function(0.1, time.sleep, 1000)
    assert not process.is_running()


def test_the_time_budget_ends_a_campaign(db):
    assert tune([(2, 2, 2), (3, 3, 3)], Budget(seconds=1e-6), device="cpu") == []
    assert database.read_records(db) == ([], [])


@pytest.mark.slow
def test_the_command_runs_a_campaign_on_two_ranks(db, mpiexec):
    process = mpiexec(
        2, *AUTOTUNE, "run", "--blocks", "1", "--blocks", "2", "--trials", "2", "--device", "cpu"
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith("4 new trials") and process.stdout.count("tuned shapes") == 1
    entries = sorted((entry.kernel, entry.m) for entry in database.read_records(db)[1])
    assert entries == [("cost_model", 1), ("product", 1), ("product", 2)]
