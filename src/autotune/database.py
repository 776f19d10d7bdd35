"""The SQLite database of trials and tuned parameters, which has one writer at a time."""

import contextlib
import fcntl
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from blocksparse.multiply import tuning_records
from blocksparse.multiply.tuning_records import (
    APPLICATION_ID,
    FORMAT,
    TunedParameters,
    TuningFileError,
    translate_file_errors,
)

from .records import Problem, Trial

KEY_COLUMNS = "device, model, kernel_version, precision, m, n, k, kernel, mean_size, workload"
FIRST_COLUMNS = (
    "device TEXT, model TEXT, kernel_version INT, precision TEXT, m INT, n INT, k INT, parameters TEXT"
)
LAST_COLUMNS = "kernel TEXT DEFAULT 'product', mean_size INT DEFAULT 0, workload TEXT DEFAULT ''"
SCHEMA = f"""
CREATE TABLE trials (
    {FIRST_COLUMNS}, status TEXT, gflops REAL, kernel_seconds REAL, detail TEXT,
    {LAST_COLUMNS}, PRIMARY KEY ({KEY_COLUMNS}, parameters)
);
CREATE TABLE winners (
    {FIRST_COLUMNS}, gflops REAL, default_gflops REAL, arithmetic_roof REAL, memory_roof REAL, trials INT,
    {LAST_COLUMNS}, PRIMARY KEY ({KEY_COLUMNS})
);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
"""


def _make_upgrade_script(version: int) -> str:
    """Return the transaction that brings a database of the format `version`, or an empty one, to `FORMAT`."""
    script = "" if version == FORMAT else SCHEMA
    if version == 1:  # SQLite cannot alter a primary key, so the rows are copied
        for table, record_type in ("trials", Trial), ("winners", TunedParameters):
            columns = ", ".join(tuning_records.list_columns(record_type, version))
            script = f"""
                ALTER TABLE {table} RENAME TO old_{table}; {script}
                INSERT INTO {table} ({columns}) SELECT {columns} FROM old_{table} ORDER BY rowid;
                DROP TABLE old_{table};"""
    return f"BEGIN IMMEDIATE; {script} COMMIT;"


def read_records(path: Path) -> tuple[list[Trial], list[TunedParameters]]:
    """Return the trials, in measurement order, and the tuned parameters of a database or exported table."""
    with translate_file_errors(path):
        if not path.is_file():
            raise TuningFileError(f"there is no file {path}. Check the path")
        if path.suffix.lower() == ".json":
            return [], tuning_records.read_table(path)
        with contextlib.closing(tuning_records.connect_database(path)) as connection:
            tuning_records.read_format(connection, path)
            (integrity,) = connection.execute("PRAGMA quick_check(1)").fetchone()
            if integrity != "ok":
                raise ValueError(" ".join(integrity.split()))
    return tuning_records.read_rows(path, "trials", Trial), tuning_records.read_database(path)


class Database:
    """A database that is open for writing. `trials` and `tuned` are its contents when it was opened."""

    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        self.path, self.connection = path, connection
        self.trials, self.tuned = read_records(path)

    def add_records(self, records: Iterable[Trial | TunedParameters]) -> None:
        """Commit `records`. Tuned parameters replace existing ones; a duplicate trial is ignored."""
        with translate_file_errors(self.path), self.connection:
            for record in records:
                table = "IGNORE INTO trials" if isinstance(record, Trial) else "REPLACE INTO winners"
                row = *record[:7], json.dumps(record.parameters, sort_keys=True), *record[8:]
                self.connection.execute(f"INSERT OR {table} VALUES ({', '.join('?' * len(row))})", row)


@contextlib.contextmanager
def open_database(path: Path) -> Iterator[Database]:
    """Open and lock the database at `path`, creating or migrating it. An unusable file is left unchanged."""
    with contextlib.ExitStack() as stack:
        with translate_file_errors(path):
            if path.suffix.lower() == ".json":
                raise TuningFileError(f"{path} names an exported table, not a database. Use `autotune merge`")
            if path.exists():
                read_records(path)
                if not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
                    raise TuningFileError(f"{path} is read-only. Make it writable, or name another file")
            path.parent.mkdir(parents=True, exist_ok=True)
            # SQLite's own lock lasts for one transaction, and would let two campaigns repeat each other.
            lock = stack.enter_context(open(f"{path.resolve()}.lock", "a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TuningFileError(
                    f"{path} is locked by another campaign. Wait for it, or use another file and merge them"
                ) from None
            if not path.exists():
                path.touch()
            connection = stack.enter_context(contextlib.closing(tuning_records.connect_database(path)))
            connection.executescript(_make_upgrade_script(tuning_records.read_format(connection, path)))
        yield Database(path, connection)


def merge_databases(sources: Sequence[Path], path: Path) -> tuple[int, int]:
    """Add the databases or tables `sources` to `path`. Return its counts of trials and tuned entries."""
    contents = [read_records(source) for source in sources]
    with open_database(path) as database:
        # Rates from two machines are not comparable, but their speed-ups over the default are.
        entries = [entry for _, tuned_entries in contents for entry in tuned_entries] + database.tuned
        entries.sort(key=lambda entry: entry.gflops / entry.default_gflops)
        database.add_records([*(trial for trials, _ in contents for trial in trials), *entries])
    trials, merged_entries = read_records(path)
    return len(trials), len(merged_entries)


def format_table(entries: Iterable[TunedParameters]) -> str:
    """Return JSON with one entry per line, in a fixed order, so that diffs are readable."""
    lines = ",\n".join(json.dumps(entry._asdict()) for entry in sorted(entries, key=Problem.from_record))
    return f'{{"format": {FORMAT}, "winners": [\n{lines}\n]}}\n'
