"""Jobs that share a directory, files that change during a run, and SIGTERM inside native code."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import ase.io
import psutil
import pytest
import typer

from lsdft.workflows import signals

OPTIONS = ["in.xyz", "--xc", "lda", "--basis", "SZV-GTH", "--cutoff", "50", "--device", "cpu", "--kpoints=1"]
MD = ["md", *OPTIONS, "--steps", "4"]
ALL_STEPS = [0, 1, 2, 3, 4]
STEP_2 = "     2 "


@pytest.fixture(autouse=True)
def write_structure(lsdft):
    Path("in.xyz").write_text('2\nLattice="3 0 0 0 3 0 0 0 3"\nH 0 0 0\nH 0.3 0.4 0.7\n')


@pytest.fixture
def call_at_line(monkeypatch):
    """Registers `action` to run once, when a job prints a line with `prefix`, and collects its result."""

    def register_action(prefix, action):
        action_queue, results = [action], []

        def intercept_echo(text, **options):
            if text.startswith(prefix) and action_queue:
                results.append(action_queue.pop()())

        monkeypatch.setattr(typer, "echo", intercept_echo)
        return results

    return register_action


def read_steps(path):
    return [frame.info["step"] for frame in ase.io.read(path, ":", format="extxyz")]


def list_files():
    return {path.name for path in Path().iterdir()}


@pytest.mark.parametrize("prefix", ["   1 ", STEP_2], ids=["before the first frame", "later"])
def test_a_second_job_on_the_same_files_is_rejected(lsdft, call_at_line, prefix):
    Path("link.xyz").symlink_to("in.md.xyz")
    conflicts = [
        [*MD],
        [*MD, "--restart"],
        [*MD, "--checkpoint", "other.h5", "--overwrite"],
        [*MD, "--trajectory", "other.xyz"],
        ["relax", *OPTIONS, "--trajectory", "link.xyz"],
        ["run", *OPTIONS, "--checkpoint", Path("in.md.h5").resolve()],
    ]
    results = call_at_line(prefix, lambda: [lsdft(*command) for command in conflicts])
    assert lsdft(*MD) == 0
    assert all("is in use by a running job" in error for error in results[0])
    assert read_steps("in.md.xyz") == ALL_STEPS
    assert list_files() == {"in.xyz", "link.xyz", "in.md.xyz", "in.md.h5"}


def test_jobs_with_different_names_run_concurrently(lsdft, call_at_line):
    results = call_at_line(STEP_2, lambda: lsdft(*MD, "--name", "second", "--json", "out.json"))
    assert lsdft(*MD, "--json", "out.json") == 0 and results == [0]
    assert read_steps("in.md.xyz") == read_steps("second.md.xyz") == ALL_STEPS
    assert {"out.json", "out.1.json"} <= list_files()


def test_concurrent_single_points_have_separate_checkpoints(lsdft, call_at_line):
    command = ["run", *OPTIONS, "--checkpoint-every", 0]
    results = call_at_line("   2 ", lambda: lsdft(*command, "--xc", "pbe"))
    assert lsdft(*command) == 0 and results == [0]
    assert list_files() == {"in.xyz", "in.run.h5", "in.run-2.h5"}
    assert lsdft(*command, "--xc", "pbe", "--restart", "--checkpoint", "in.run-2.h5") == 0


def rename_and_replace(path):
    path.rename("moved")
    shutil.copy("moved", path)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda path: path.rename("moved"), {"moved": [0, 1, 2], "in.md.xyz": ALL_STEPS}),
        (Path.unlink, {"in.md.xyz": ALL_STEPS}),
        (rename_and_replace, {"moved": [0, 1, 2], "in.md.1.xyz": [0, 1, 2], "in.md.xyz": ALL_STEPS}),
        (lambda path: path.write_text(""), {"in.md.xyz": [3, 4]}),
        (
            lambda path: path.write_text(path.read_text() * 2),
            {"in.md.1.xyz": [0, 1, 2] * 2, "in.md.xyz": ALL_STEPS},
        ),
    ],
    ids=["renamed", "deleted", "replaced", "truncated", "appended"],
)
def test_a_trajectory_that_changes_during_a_run_stays_valid(lsdft, call_at_line, change, expected):
    call_at_line(STEP_2, lambda: change(Path("in.md.xyz")))
    assert lsdft(*MD) == 0
    assert {name: read_steps(name) for name in list_files() - {"in.xyz", "in.md.h5"}} == expected
    assert lsdft(*MD, "--steps", 5, "--restart") == 0
    assert read_steps("in.md.xyz") == [*expected["in.md.xyz"], 5]


def test_a_restart_from_an_older_finished_checkpoint_loses_no_frames(lsdft):
    assert lsdft(*MD, "--steps", 1) == 0
    shutil.copy("in.md.h5", "older.h5")
    assert lsdft(*MD, "--restart") == 0
    assert lsdft(*MD, "--steps", 2, "--restart", "--checkpoint", "older.h5") == 0
    assert (read_steps("in.md.xyz"), read_steps("in.md.1.xyz")) == ([0, 1, 2], ALL_STEPS)


def is_running(process):
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.NoSuchProcess:
        return False


# The command, in which the checkpoint of step 2 blocks in a C function that no signal interrupts.
BLOCKING_PROGRAM = """
import ctypes, sys
from lsdft.cli import main
from lsdft.io import checkpoint
from lsdft.workflows import signals

library, timeouts = getattr(ctypes, sys.argv.pop(1))(None), sys.argv.pop(1)
if timeouts:
    signals.CHECKPOINT_TIMEOUT, signals.EXIT_TIMEOUT = map(float, timeouts.split())
write_coefficients = checkpoint._write_coefficients

def block_in_native_code(file, system, *arguments):
    if file is not None and len(file["state"].get("log", ())) == 3:
        mutex = ctypes.create_string_buffer(256)
        library.pthread_mutex_init(mutex, None)
        library.pthread_mutex_lock(mutex)
        print("blocked", flush=True)
        library.pthread_mutex_lock(mutex)
    write_coefficients(file, system, *arguments)

checkpoint._write_coefficients = block_in_native_code
main()
"""


@pytest.mark.parametrize(
    ("library", "timeouts", "target"),
    [
        ("PyDLL", "100 0.3", "serial"),  # holds the GIL, so the process exits without any cleanup
        ("CDLL", "0.1 100", "launcher"),
        *(pytest.param("CDLL", "0.1 100", x, marks=pytest.mark.slow) for x in ("serial", "last rank")),
        *(
            pytest.param(library, "", target, marks=pytest.mark.slow)
            for library in ("CDLL", "PyDLL")
            for target in ("serial", "launcher", "last rank")
        ),
    ],
)
def test_sigterm_ends_a_job_inside_native_code(lsdft, request, library, timeouts, target):
    launcher = [] if target == "serial" else [request.getfixturevalue("mpi_launcher"), "-n", "2"]
    command = [*launcher, sys.executable, "-c", BLOCKING_PROGRAM, library, timeouts, *MD]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen([*command, "--checkpoint-every", "0"], **streams) as process:
        assert "blocked\n" in process.stdout, process.stderr.read()
        processes = [process, *process.children(recursive=True)]
        try:
            time.sleep(0.1)  # for the call after the print
            deadline = time.monotonic() + (60 if timeouts else 10)
            (max(processes, key=lambda x: x.pid) if target == "last rank" else process).terminate()
            errors = process.communicate(timeout=deadline - time.monotonic())[1]
            while any(map(is_running, processes)):  # a launcher does not wait for the ranks that it kills
                assert time.monotonic() < deadline
                time.sleep(0.02)
        finally:
            for child in filter(is_running, processes):
                child.kill()
    assert process.returncode == 128 + signal.SIGTERM if target == "serial" else process.returncode
    if library == "CDLL":
        assert errors.count("The state is in in.md.h5") == 1
        assert target == "last rank" or list_files() == {"in.xyz", "in.md.xyz", "in.md.h5"}
    assert lsdft(*MD, "--restart") == 0
    assert read_steps("in.md.xyz") == ALL_STEPS and list_files() == {"in.xyz", "in.md.xyz", "in.md.h5"}


def test_sigusr1_has_no_timeout(monkeypatch):
    monkeypatch.setattr(signals, "CHECKPOINT_TIMEOUT", 0.0)
    monkeypatch.setattr(signals, "EXIT_TIMEOUT", 0.0)
    events = []
    with signals.catch_stop_signals(events.append, lambda: events.append("timeout")):
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.1)
    assert events == [signal.SIGUSR1]
