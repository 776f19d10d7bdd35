"""Databases, sources of shapes, and the commands that measure nothing."""

import json
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import blocksparse as bs
from autotune import TuningError, cli, database, list_block_shapes, list_run_shapes, list_structure_shapes
from blocksparse.multiply import tuning_records, tuning_table
from blocksparse.multiply.methods.tiled.parameters import get_default_parameters

DATA = Path(__file__).parent / "data"


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Runs the command in this process. Returns the exit code or error message, and the output."""

    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["autotune", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, capsys.readouterr().out

    return run_main


@pytest.fixture
def stored_db(db):
    shutil.copy(DATA / "format1.sqlite", db)
    return db


def test_format_1_databases_are_readable(stored_db):
    trials, tuned_entries = database.read_records(stored_db)
    assert Counter(trial.m for trial in trials) == {5: 6, 13: 6}
    assert sorted(entry.shape for entry in tuned_entries) == [(5, 5, 5), (13, 13, 13)]
    expected = sorted(tuned_entries, key=lambda entry: entry.m)
    assert database.read_records(DATA / "format1.json") == ([], expected)


def test_a_format_1_database_is_migrated_only_for_writing(stored_db):
    expected = database.read_records(stored_db)
    assert stored_db.read_bytes() == (DATA / "format1.sqlite").read_bytes()
    new_records = [records[0]._replace(kernel="another") for records in expected]
    with database.open_database(stored_db) as migrated:
        assert (migrated.trials, migrated.tuned) == expected
        assert tuning_records.read_format(migrated.connection, stored_db) == 2
        migrated.add_records(new_records)
    assert database.read_records(stored_db) == (
        [*expected[0], new_records[0]],
        [*expected[1], new_records[1]],
    )


def test_format_2_databases_are_readable():
    trials, tuned_entries = database.read_records(DATA / "format2.sqlite")
    keys = [
        ("product", 0, ""),
        ("product", 8, "water.xyz 0123abcd"),
        ("collocation", 0, "water.xyz 0123abcd"),
    ]
    assert [trial[-3:] for trial in trials] == [entry[-3:] for entry in tuned_entries] == keys
    assert tuned_entries[2].parameters == {"lanes": 16}
    assert sorted(database.read_records(DATA / "format2.json")[1], key=str) == sorted(tuned_entries, key=str)


def make_sql_corruption(statement):
    def corrupt_file(path):
        connection = sqlite3.connect(path, isolation_level=None)
        connection.execute(statement)
        return connection

    return corrupt_file


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.write_text("my notes\n" * 100), "damaged, or is not a tuning file"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "damaged"),
        (
            lambda path: path.write_bytes(
                path.read_bytes()[:8192] + b"\xff" * 4096 + path.read_bytes()[12288:]
            ),
            "damaged",
        ),
        (make_sql_corruption("PRAGMA application_id = 0"), "another program's database"),
        (make_sql_corruption("PRAGMA user_version = 3"), "format 3, newer"),
        (make_sql_corruption("BEGIN EXCLUSIVE"), "locked by another program"),
        (make_sql_corruption("BEGIN IMMEDIATE"), "locked by another program"),
        (lambda path: path.chmod(0o444), "read-only"),
    ],
)
def test_an_unusable_database_is_not_modified(stored_db, run_command, monkeypatch, corrupt_file, message):
    monkeypatch.setattr(tuning_records, "LOCK_TIMEOUT", 0.05)
    _connection = corrupt_file(stored_db)
    initial_state = stored_db.stat().st_mtime_ns, stored_db.stat().st_size  # a read would drop its locks
    for arguments in ["run", "--blocks", "5"], ["merge", DATA / "format1.json"]:
        error, _ = run_command(*arguments)
        assert message in error and str(stored_db) in error
    assert (stored_db.stat().st_mtime_ns, stored_db.stat().st_size) == initial_state


def test_there_is_one_writer_and_any_number_of_readers(stored_db, run_command):
    with database.open_database(stored_db):
        assert "locked by another campaign" in run_command("run", "--blocks", "5")[0]
        assert "13 x 13 x 13" in run_command("show")[1]


def test_an_interrupted_write_is_rolled_back(stored_db):
    initial_state = database.read_records(stored_db)
    program = """
import os, sqlite3, sys
connection = sqlite3.connect(sys.argv[1])
connection.execute("PRAGMA cache_size = 1")
connection.execute("DELETE FROM winners")
connection.execute("UPDATE trials SET detail = zeroblob(100000)")
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", program, stored_db], check=True)
    assert Path(f"{stored_db}-journal").exists()
    assert tuning_table.read_database(stored_db) == initial_state[1]
    assert database.read_records(stored_db) == initial_state


def test_merge_keeps_the_larger_speedup_and_export_round_trips(
    db, tmp_path, device, run_command, make_entry, store_records
):
    default, other_path = get_default_parameters(device, 24), tmp_path / "other.sqlite"
    expected = [make_entry(22, default, gflops=15.0), make_entry(23, default, gflops=7.0, default_gflops=5.0)]
    store_records(expected[0], make_entry(23, default))
    store_records(make_entry(22, default), expected[1], path=other_path)
    for _ in range(2):
        assert "12 trials and 4 tuned shapes" in run_command("merge", other_path, DATA / "format1.sqlite")[1]
    merged_entries = database.read_records(db)[1]
    assert all(x in merged_entries for x in expected)
    assert not run_command("export", tmp_path / "table.json")[0]
    assert not run_command("merge", tmp_path / "table.json", "--db", tmp_path / "copy.sqlite")[0]
    assert run_command("export", "--db", tmp_path / "copy.sqlite")[1] == database.format_table(merged_entries)


def test_show_marks_the_entries_for_this_device(device, run_command, make_entry, store_records):
    assert run_command("show", "--json") == (0, "[]\n")
    default = get_default_parameters(device, 24)
    store_records(make_entry((23, 5, 13), default), make_entry(23, default, kernel_version=0))
    old_entry, new_entry = json.loads(run_command("show", "--json")[1])
    assert [new_entry[name] for name in ("m", "n", "k", "device", "gflops")] == [23, 5, 13, device.name, 12.0]
    assert type(default)(**new_entry["parameters"]) == default
    assert new_entry["usable_here"] and not old_entry["usable_here"]
    assert run_command("show")[1].count("not used here") == 1


def test_show_lists_other_kernels_in_json_only_on_request(run_command):
    def list_kernels(*options):
        output = run_command("show", "--json", "--db", DATA / "format2.sqlite", *options)[1]
        return sorted(entry["kernel"] for entry in json.loads(output))

    assert list_kernels() == ["product"] * 2
    assert list_kernels("--kernels", "all") == ["collocation", "product", "product"]
    assert "collocation, on water.xyz" in run_command("show", "--db", DATA / "format2.sqlite")[1]


def test_the_report_has_the_roofline_and_the_history(stored_db, run_command, tmp_path):
    pytest.importorskip("matplotlib")
    assert not run_command("report", tmp_path / "report.svg")[0]
    svg = (tmp_path / "report.svg").read_text()
    assert all(label in svg for label in ("roofline", "tuned", "Search history", "13 x 13 x 13"))


@pytest.mark.parametrize(("subcommand", "extension"), [("export", "json"), ("report", "svg")])
def test_an_earlier_output_is_kept_unless_overwrite_is_given(
    stored_db, run_command, tmp_path, subcommand, extension
):
    pytest.importorskip("matplotlib")
    path = tmp_path / f"out.{extension}"
    path.write_text("earlier")
    status, output = run_command(subcommand, path)
    assert not status and f"kept as out.1.{extension}" in output
    assert (tmp_path / f"out.1.{extension}").read_text() == "earlier"
    path.write_text("earlier")
    assert not run_command(subcommand, path, "--overwrite")[0]
    assert path.read_text() != "earlier" and len(list(tmp_path.glob("*out.*"))) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run", "specify the shapes"),
        ("run --blocks 5,x", "sizes such as 5,13"),
        ("run --blocks 0", "must be integers"),
        ("run --blocks 5 --precision half", "precision must be"),
        ("run --blocks 5 --dtype int8", "type must be"),
        ("run --blocks 5 --device tpu", "device must be"),
        ("run --blocks 5 --strategy luck", "strategy must be"),
        ("run --blocks 5 --budget 0", "must be positive"),
        ("run --blocks 5 --db table.json", "not a database"),
        ("run --basis SZV-MOLOPT-GTH", "needs --structure"),
        ("run --repeat 2", "--repeat needs --structure"),
        ("run --blocks 5 --kernels collocation", "kernels of this input are product, cost_model"),
        ("run --structure absent.xyz", "no file absent.xyz"),
        ("run --statistics absent.json", "cannot read absent.json"),
        ("run --statistics shipped.json", "it has no 'multiply'"),
        ("show --db absent.sqlite", "no file absent.sqlite"),
        ("merge absent.sqlite", "no file absent.sqlite"),
        ("report", "nothing to plot"),
    ],
)
def test_invalid_input_reports_an_error_and_writes_no_file(run_command, monkeypatch, tmp_path, line, message):
    monkeypatch.chdir(tmp_path)
    assert message in run_command(*line.split())[0]
    assert [path.name for path in tmp_path.iterdir()] == ["shipped.json"]


def test_block_shapes_list_the_mixed_shape_first():
    shapes = list_block_shapes([5, 13])
    assert shapes[:3] == [(23, 23, 23), (13, 13, 13), (5, 5, 5)] and len(shapes) == 9
    assert list_block_shapes([23], "float32") == [(23, 23, 23)]
    assert list_block_shapes([64]) == [(32, 32, 32)]


@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (5, "complex128"),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in ((23, "complex128"), (40, "float32"))),
    ],
)
def test_shapes_are_those_that_multiply_looks_up(size, dtype):
    a = bs.BlockMatrix.from_dense(np.ones((4 * size, 4 * size), dtype), [size] * 4, device="cpu")
    statistics = bs.Statistics()
    bs.multiply(a, a, method="tiles", statistics=statistics)
    assert list_block_shapes([size], dtype) == list_run_shapes(statistics) == list(statistics.shapes)


def test_structure_shapes_follow_the_basis_set():
    water = Path(__file__).parents[2] / "examples" / "water32.xyz"
    assert list_structure_shapes(water, "SZV-MOLOPT-SR-GTH") == [(6, 6, 6), (16, 16, 16)]
    with pytest.raises(TuningError, match="no basis set"):
        list_structure_shapes(water, "no-such-basis")


def test_shapes_of_a_run_are_sorted_by_cost(tmp_path):
    flops = {(5, 5, 5): 10, (23, 13, 5): 30, (64, 64, 64): 15, (32, 32, 32): 20}
    shapes = [{"m": m, "n": n, "k": k, "flops": count} for (m, n, k), count in flops.items()]
    (tmp_path / "run.json").write_text(json.dumps({"energy": -1.0, "multiply": {"shapes": shapes}}))
    expected = [(32, 32, 32), (23, 13, 5), (5, 5, 5)]
    assert list_run_shapes(tmp_path / "run.json") == list_run_shapes(bs.Statistics(shapes=flops)) == expected
    with pytest.raises(TuningError, match="nothing to tune"):
        list_run_shapes(bs.Statistics())


def test_structure_shapes_accept_cp2k_inputs_and_basis_files(tmp_path):
    examples = Path(__file__).parents[2] / "examples"
    assert list_structure_shapes(examples / "water32-ls.inp") == [(23, 23, 23)]
    basis_text = "H MINE-q1 MINE\n1\n1 0 0 1 1\n0.5 1\nO MINE-q6 MINE\n1\n2 0 2 1 1 1 1\n0.9 1 1 1\n"
    (tmp_path / "mine").write_text(basis_text)
    assert list_structure_shapes(examples / "water32.xyz", "MINE", tmp_path / "mine")[0] == (11, 11, 11)
