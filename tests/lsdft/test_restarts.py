"""Relaxations and dynamics, and jobs that are stopped, killed and continued."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import ase.io
import h5py
import numpy as np
import pytest
import typer
from ase import Atoms
from ase.constraints import FixAtoms

from lsdft.io import checkpoint
from lsdft.workflows import session, signals

FAST_OPTIONS = [
    "in.xyz",
    "--xc",
    "lda",
    "--basis",
    "SZV-GTH",
    "--cutoff",
    "120",
    "--eps-scf",
    "1e-11",
    "--kpoints=1",
]
COMMAND = [sys.executable, "-m", "lsdft"]
TASKS = {
    "run": [],
    "relax": ["--fmax", "0.5"],
    "md": ["--ensemble", "nvt", "--time-constant", "5", "--steps", "6"],
}
DATA = Path(__file__).parent / "data"


@pytest.fixture
def run_task(lsdft, water, device):
    """Runs a task on one water molecule, and returns its JSON result, or else its exit status."""
    water.write("in.xyz")

    def run_command(task, *options):
        status = lsdft(
            task, *FAST_OPTIONS, *TASKS[task], "--device", device.name, "--json", "out.json", *options
        )
        return status or json.loads(Path("out.json").read_text())

    return run_command


@pytest.fixture(scope="module")
def reference_results():
    return {}


@pytest.fixture
def get_reference(run_task, reference_results, device):
    """Returns the result of an uninterrupted task, which is computed once per device."""

    def get_result(task):
        if (task, device.name) not in reference_results:
            reference_results[task, device.name] = run_task(task, "--name", "reference")
        return reference_results[task, device.name]

    return get_result


def assert_same_result(task, result, expected, name="in"):
    assert result["energy"] == pytest.approx(expected["energy"], abs=1e-9 if task == "run" else 2e-6)
    if task != "run":
        frames = ase.io.read(f"{name}.{task}.xyz", ":")
        assert [frame.info["step"] for frame in frames] == list(range(expected[task]["steps"] + 1))
        np.testing.assert_allclose(frames[-1].positions, expected["positions"], atol=5e-5)
    if task == "md":
        np.testing.assert_allclose(
            *(r["md"]["log"]["conserved/Ha"] for r in (result, expected)), atol=1e-6, rtol=0
        )


def send_signal_at_line(monkeypatch, prefix, signal_number=signal.SIGTERM):
    """Send a signal to this process when it first prints a line that starts with `prefix`."""
    signal_queue = [signal_number]

    def intercept_echo(text, **options):
        if text.startswith(prefix) and signal_queue:
            os.kill(os.getpid(), signal_queue.pop())

    monkeypatch.setattr(typer, "echo", intercept_echo)
    for name in ("CHECKPOINT_TIMEOUT", "EXIT_TIMEOUT"):  # on a busy machine they could end pytest
        monkeypatch.setattr(signals, name, 600.0)


@pytest.mark.parametrize(
    ("task", "prefix"), [("run", "   4 "), ("relax", "     1 "), ("md", "   2 "), ("md", "     3 ")]
)
def test_restart_after_sigterm_gives_the_same_result(run_task, get_reference, monkeypatch, task, prefix):
    expected = get_reference(task)
    send_signal_at_line(monkeypatch, prefix)
    assert run_task(task) == 128 + signal.SIGTERM
    if task != "run":
        assert "has not finished" in run_task(task)
    result = run_task(task, "--restart")
    assert_same_result(task, result, expected)
    if task == "run":
        assert result["scf_steps"] < expected["scf_steps"] - 1
        assert not Path("in.run.h5").exists()
    else:
        assert_same_result(task, run_task(task, "--restart"), expected)


def test_cell_relaxation_keeps_constraints_and_reports_the_step_limit(run_task, water):
    water.set_constraint(FixAtoms([0]))
    water.write("in.xyz")
    assert "after 1 steps" in run_task("relax", "--steps", 1, "--relax-cell")
    assert not Path("out.json").exists() and not Path("in.relaxed.xyz").exists()
    options = ["--steps", 3, "--relax-cell", "--allow-unconverged"]
    result = run_task("relax", *options, "--restart")
    assert_same_result("relax", result, run_task("relax", *options, "--name", "reference"))
    assert not result["converged"] and result["energy"] < result["relax"]["log"]["energy/Ha"][0]
    final_atoms = ase.io.read("in.relaxed.xyz")
    assert abs(final_atoms.cell - water.cell).max() > 1e-3
    np.testing.assert_allclose(
        final_atoms.get_scaled_positions()[0], water.get_scaled_positions()[0], atol=1e-8
    )


@pytest.mark.parametrize("ensemble", ["nve", "nvt"])
def test_dynamics_conserves_energy_and_momentum(lsdft, device, ensemble):
    Atoms("H2", [[0, 0, 0], [0.3, 0.4, 0.7]], cell=[3, 3, 3], pbc=True).write("in.xyz")
    options = ["--ensemble", ensemble, "--timestep", 0.05, "--time-constant", 1, "--temperature", 500]
    assert (
        lsdft("md", *FAST_OPTIONS, *options, "--steps", 12, "--device", device.name, "--json", "out.json")
        == 0
    )
    log = {name: np.array(x) for name, x in json.loads(Path("out.json").read_text())["md"]["log"].items()}
    assert log["T/K"][0] == pytest.approx(500)
    assert np.ptp(log["conserved/Ha"]) < 2e-3 * np.ptp(log["energy/Ha"])
    assert (np.ptp(log["energy/Ha"] + log["kinetic/Ha"]) > 1e-4) == (ensemble == "nvt")
    np.testing.assert_allclose(ase.io.read("in.md.xyz").get_momenta().sum(axis=0), 0, atol=1e-7)


def test_an_open_shell_molecule_restarts_in_the_stored_cell(lsdft, device):
    # The atoms move far enough that a recomputed cell would differ.
    Path("in.xyz").write_text(
        "2\nProperties=species:S:1:pos:R:3:momenta:R:3\nH 0 0 0 0 0 -0.3\nH 0 0 0.88 0 0 0.3\n"
    )
    options = [*FAST_OPTIONS, "--cutoff", 60, "--charge", 1, "--device", device.name, "--json", "out.json"]
    logs = []
    for extra_options in (["--steps", 2, "--name", "reference"], ["--steps", 1], ["--steps", 2, "--restart"]):
        assert lsdft("md", *options, *extra_options) == 0
        logs.append(json.loads(Path("out.json").read_text())["md"]["log"])
    np.testing.assert_allclose(logs[2]["energy/Ha"], logs[0]["energy/Ha"], atol=1e-8, rtol=0)
    assert logs[2]["SCF"][2] <= logs[0]["SCF"][0]


def test_mismatched_or_corrupt_checkpoints_are_rejected_and_preserved(run_task, water):
    run_task("md", "--steps", 1)
    checkpoint_bytes, restart = Path("in.md.h5").read_bytes(), ["md", "--restart"]
    assert "its xc is lda, not pbe" in run_task(*restart, "--xc", "pbe")
    assert "its timestep is 0.5, not 1.0" in run_task(*restart, "--timestep", 1)
    assert "its task is md" in run_task("run", "--restart", "--checkpoint", "in.md.h5")
    Path("truncated.h5").write_bytes(checkpoint_bytes[: len(checkpoint_bytes) // 2])
    Path("corrupt.h5").write_bytes(checkpoint_bytes[:-3000] + bytes(100) + checkpoint_bytes[-2900:])
    for name in ("truncated.h5", "corrupt.h5"):
        assert "Cannot read the checkpoint" in run_task(*restart, "--checkpoint", name)
    shutil.copy("in.md.h5", "newer.h5")
    with h5py.File("newer.h5", "r+") as file:
        file.attrs["version"] = checkpoint.VERSION + 1
    assert "Upgrade" in run_task(*restart, "--checkpoint", "newer.h5")
    water.rattle(0.01)
    water.write("in.xyz")
    assert "differs in the atoms' positions" in run_task(*restart)
    trajectory = Path("in.md.xyz").read_text()
    run_task("md", "--steps", 0)
    assert (Path("in.md.1.h5").read_bytes(), Path("in.md.1.xyz").read_text()) == (
        checkpoint_bytes,
        trajectory,
    )


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_an_interrupt_leaves_the_last_checkpoint(run_task, monkeypatch, failure):
    run_task("md", "--steps", 1)
    checkpoint_bytes = Path("in.md.h5").read_bytes()

    def raise_failure(*arguments):
        raise failure

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "stream_to_root", raise_failure)
        assert not isinstance(run_task("md", "--steps", 2, "--restart"), dict)
    assert Path("in.md.h5").read_bytes() == checkpoint_bytes and not list(Path().glob(".*"))
    assert (
        run_task("md", "--steps", 2, "--restart")["md"]["steps"]
        == len(ase.io.read("in.md.xyz", ":")) - 1
        == 2
    )


def test_an_unconverged_long_run_can_be_restarted(run_task, monkeypatch):
    monkeypatch.setattr(session, "MIN_CHECKPOINT_INTERVAL", 0.0)
    assert "No convergence" in run_task("run", "--max-scf", 6)
    assert run_task("run", "--max-scf", 6, "--restart")["converged"]
    assert not run_task("run", "--max-scf", 4, "--allow-unconverged")["converged"]
    assert not list(Path().glob("*.h5"))


def test_a_restart_keeps_a_requested_checkpoint(run_task):
    run_task("run", "--checkpoint-every", 60)
    assert run_task("run", "--restart", "--forces")["converged"]
    assert Path("in.run.h5").exists()


def test_a_checkpoint_of_version_1_continues(lsdft, device):
    shutil.copy(DATA / "checkpoint-version1.h5", "in.md.h5")
    Path("in.xyz").write_text('2\nLattice="3 0 0 0 3 0 0 0 3"\nH 0 0 0\nH 0.3 0.4 0.7\n')
    options, logs = [*FAST_OPTIONS, "--steps", 3, "--device", device.name, "--json", "out.json"], []
    for extra_options in (["--restart"], ["--name", "reference"]):
        assert lsdft("md", *options, *extra_options) == 0
        logs.append(json.loads(Path("out.json").read_text())["md"]["log"])
    assert logs[0]["time/s"][:3] == h5py.File(DATA / "checkpoint-version1.h5")["state/log"][:, -1].tolist()
    np.testing.assert_allclose(logs[0]["energy/Ha"], logs[1]["energy/Ha"], atol=1e-5)


@pytest.mark.parametrize("rank_count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_trajectory_continues_on_another_rank_count(run_task, get_reference, mpiexec, device, rank_count):
    expected = get_reference("md")
    run_task("md", "--steps", 3, "--device", "cpu")
    options = [*FAST_OPTIONS, *TASKS["md"], "--device", device.name, "--steps", 4, "--restart"]
    process = mpiexec(rank_count, *COMMAND, "md", *options)
    assert (process.returncode, process.stderr, process.stdout.count("Continuing from")) == (0, "", 1)
    result = run_task("md", "--restart")
    assert_same_result("md", result, expected)
    assert result["md"]["log"]["SCF"][5] < expected["md"]["log"]["SCF"][0]


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_restart_after_sigkill_at_random_times_gives_the_same_result(run_task, get_reference, device, task):
    expected, rng, kill_count = get_reference(task), random.Random(20), 20
    options = [*FAST_OPTIONS, *TASKS[task], "--device", device.name, "--restart", "--checkpoint-every", "0"]
    while kill_count:
        with subprocess.Popen([*COMMAND, task, *options], stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout if line.startswith("   1 "))
            time.sleep(rng.uniform(0, 0.06 if task == "run" else 0.5))
            process.kill()
        assert process.returncode in (0, -signal.SIGKILL)
        kill_count -= 1
        if process.returncode == 0 or kill_count % 4 == 0:
            assert_same_result(task, run_task(task, "--restart", "--checkpoint-every", "0"), expected)
            assert not list(Path().glob(".*.h5.*"))
            Path(f"in.{task}.h5").unlink()
