"""The `autotune` command."""

import io
import itertools
import json
import math
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from typer import Argument, Option

from blocksparse.backend import Device, DeviceError, get_device
from blocksparse.io.atomic import back_up_file, lock_path, write_atomically
from blocksparse.multiply.tuning_records import (
    COST_MODEL,
    DATABASE_VARIABLE,
    PRODUCT,
    Target,
    TunedParameters,
    TuningFileError,
    get_database_path,
    translate_file_errors,
)
from blocksparse.multiply.tuning_table import SHIPPED_TABLE_PATH
from blocksparse.multiply.tuning_task import TuningTask
from blocksparse.parallel import job

from . import database
from .campaign import Budget, list_tasks, tune
from .plugins import Structure, list_plugin_tasks, read_structure
from .product import make_product_task
from .records import PRECISIONS, Problem, Trial, TuningError
from .report import plot_report
from .search import STRATEGIES
from .shapes import DTYPES, list_blockings, list_run_shapes, make_blockings, make_uniform_blockings

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)

DatabaseOption = Annotated[
    Path | None, Option(metavar="FILE", help="The database.", show_default="the one that blocksparse reads")
]
ShippedOption = Annotated[bool, Option("--shipped", help="Use the table shipped with the package instead.")]
OverwriteOption = Annotated[
    bool,
    Option("--overwrite", help="Replace an existing file instead of renaming it to a numbered backup."),
]


@app.callback()
def describe_program() -> None:
    """Find the fastest kernels for blocksparse and lsdft on this machine."""


@app.command("run")
def run_campaign(
    blocks: Annotated[
        list[str] | None, Option(metavar="5,13", help="Block sizes that occur together. May be repeated.")
    ] = None,
    dtype: Annotated[
        str, Option(metavar="NAME", help=f"The type of those blocks: {', '.join(DTYPES)}.")
    ] = DTYPES[0],
    structure: Annotated[
        Path | None, Option(metavar="FILE", help="Tune on the matrices and kernels of an input of lsdft.")
    ] = None,
    basis: Annotated[
        str | None, Option(metavar="NAME", help="Its basis set.", show_default="lsdft's")
    ] = None,
    basis_file: Annotated[Path | None, Option(metavar="FILE", help="The file of that basis set.")] = None,
    repeat: Annotated[
        int | None, Option(min=1, metavar="N", help="Repeat its cell N times along each periodic axis.")
    ] = None,
    statistics: Annotated[
        Path | None, Option(metavar="FILE", help="Take shapes from the output of `lsdft run --json`.")
    ] = None,
    kernels: Annotated[
        str | None,
        Option(metavar="NAMES", help="Tune only these, such as product,cost_model.", show_default="all"),
    ] = None,
    precision: Annotated[str, Option(metavar="NAME", help="As in `multiply`: auto, full, or both.")] = "auto",
    trials: Annotated[
        int, Option(min=1, metavar="N", help="For each search, earlier ones included.")
    ] = Budget.trials,
    budget: Annotated[
        float,
        Option(
            metavar="SECONDS",
            help="Start no trial after this time, which the searches share.",
            show_default="no limit",
        ),
    ] = math.inf,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="A trial that takes longer counts as hung.")
    ] = Budget.trial_seconds,
    strategy: Annotated[str, Option(metavar="NAME", help=f"One of: {', '.join(STRATEGIES)}.")] = "tpe",
    device: Annotated[str, Option(metavar="NAME", help="One of: auto, cpu, gpu.")] = "auto",
    db: DatabaseOption = None,
) -> None:
    """Search for the fastest kernels. Run it again to resume."""
    structure_options: dict[str, Any] = {"basis": basis, "basis_file": basis_file, "repeat": repeat}
    if not structure and (name := next(filter(structure_options.get, structure_options), None)):
        raise TuningError(f"--{name.replace('_', '-')} needs --structure")
    if device not in ("auto", "cpu", "gpu"):
        raise TuningError(f"the device must be one of auto, cpu, gpu, not {device!r}")
    comm, path = job.get_comm_or_exit(), db or get_database_path()
    precisions = PRECISIONS if precision == "both" else (precision,)
    blockings = [make_uniform_blockings(shape) for shape in list_run_shapes(statistics)] if statistics else []
    blockings += [x for text in blocks or [] for x in list_blockings(_parse_block_sizes(text), dtype)]
    system = read_structure(structure, **structure_options) if structure else None
    tasks = _list_tasks(get_device(device), blockings, system, precisions)
    if not (tasks or kernels):
        raise TuningError("specify the shapes to tune with --blocks, --structure or --statistics")
    valid_names = list(dict.fromkeys([*(task.kernel for task in tasks), COST_MODEL]))
    kernel_names = kernels.split(",") if kernels else valid_names
    if not set(kernel_names) <= set(valid_names):
        raise TuningError(
            f"the kernels of this input are {', '.join(valid_names)}, but --kernels is {kernels}"
        )
    tasks = [task for task in tasks if task.kernel in kernel_names]
    is_silent, statuses = bool(comm and comm.rank), Counter[str]()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True, quiet=is_silent), transient=True) as progress:
        progress_task = progress.add_task("Starting", total=None)

        def report_record(record: Trial | TunedParameters, remaining_trials: int) -> None:
            if isinstance(record, Trial):
                statuses[record.status] += 1
                completed_count = statuses.total()
                progress.update(
                    progress_task,
                    description=str(Problem.from_record(record)),
                    completed=completed_count,
                    total=completed_count + remaining_trials,
                )
            if isinstance(record, TunedParameters) or not record.gflops:
                progress.console.out(_describe_record(record), highlight=False)

        limits = Budget(trials, budget, timeout)
        tuned_entries = tune(
            tasks,
            limits,
            precisions=precisions,
            device=device,
            database=path,
            strategy=strategy,
            comm=comm,
            callback=report_record,
            measure_rates=COST_MODEL in kernel_names,
        )
    if is_silent:
        return
    summary = ", ".join(f"{count} {status}" for status, count in statuses.items())
    summary = summary and f" ({summary})"
    typer.echo(f"{statuses.total()} new trials{summary}; {len(tuned_entries)} tuned shapes in {path}")
    if path.resolve() != get_database_path().resolve():
        typer.echo(f"To use them, set {DATABASE_VARIABLE}={path.resolve()}, or run `autotune merge {path}`.")
    if missing_count := len(list_tasks(get_device(device), tasks, [])) - len(tuned_entries):
        if budget == math.inf:
            raise TuningError(f"no kernel passed in {missing_count} searches: see `autotune show --trials`")
        typer.echo(f"{missing_count} searches are incomplete. Run the command again to continue.")


def _list_tasks(
    device: Device, blockings: list[Any], structure: Structure | None, precisions: tuple[str, ...]
) -> list[TuningTask]:
    products: list[Any] = [(axes, "", None) for axes in blockings]
    if structure:
        sizes = structure.block_sizes[0]
        products.insert(0, (make_blockings(sizes, sizes, sizes), structure.name, structure.build_products))
    tasks = [
        make_product_task(device, axes, x, *workload) for axes, *workload in products for x in precisions
    ]
    return tasks + list_plugin_tasks(device, structure)


def _parse_block_sizes(text: str) -> list[int]:
    tokens = text.replace(",", " ").split()
    if not (tokens and all(token.isdecimal() for token in tokens)):
        raise TuningError(f"--blocks takes sizes such as 5,13, not {text!r}")
    return [int(token) for token in tokens]


def _describe_record(record: Trial | TunedParameters) -> str:
    values = " ".join(f"{name}={value}" for name, value in sorted(record.parameters.items()))
    rate = f"{record.gflops:,.1f} {'GFLOP/s' if record.kernel in (PRODUCT, COST_MODEL) else 'runs/s'}"
    if isinstance(record, TunedParameters):
        result = f"{rate}, {record.gflops / record.default_gflops:.2f}x the default"
    else:
        result = f"{record.status}, {record.detail or rate}"
    return f"{Problem.from_record(record)}: {result} ({values})"


def _read_records(db: Path | None, shipped: bool) -> tuple[list[Trial], list[TunedParameters]]:
    if db and shipped:
        raise TuningError("--db and --shipped are mutually exclusive")
    path = db or (SHIPPED_TABLE_PATH if shipped else get_database_path())
    return database.read_records(path) if db or path.exists() else ([], [])


@app.command("show")
def show_records(
    db: DatabaseOption = None,
    shipped: ShippedOption = False,
    trials: Annotated[bool, Option("--trials", help="List the trials instead.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print a JSON list.")] = False,
    kernels: Annotated[
        str | None,
        Option(metavar="NAMES", help="List only these, or `all`.", show_default="all; product with --json"),
    ] = None,
) -> None:
    """List the tuned parameters."""
    all_trials, tuned_entries = _read_records(db, shipped)
    records: list[Trial | TunedParameters] = [*(all_trials if trials else tuned_entries)]
    kernel_names = (kernels or (PRODUCT if as_json else "all")).split(",")
    records = sorted((x for x in records if {x.kernel, "all"} & set(kernel_names)), key=Problem.from_record)
    local_targets = {Target.from_device(get_device(name)) for name in ("cpu", "auto")}

    def is_usable(record: Trial | TunedParameters) -> bool:
        if record.kernel in (PRODUCT, COST_MODEL):
            return record[:3] in local_targets
        return record[:2] in {target[:2] for target in local_targets}  # only its package knows the version

    if as_json:
        entries = [record._asdict() | {"usable_here": is_usable(record)} for record in records]
        typer.echo(json.dumps(entries, indent=1))
        return
    if not records:
        typer.echo("Nothing has been tuned yet: see `autotune run --help`, or `autotune show --shipped`.")
    for (device, model, version, usable), group in itertools.groupby(
        records, lambda x: (*x[:3], is_usable(x))
    ):
        suffix = "" if usable else " (not used here: another device or kernel version)"
        typer.echo(f"{device}: {model}, kernel {version}{suffix}")
        typer.echo("\n".join(f"  {_describe_record(record)}" for record in group))


def _write_output(path: Path, content: bytes, overwrite: bool) -> None:
    with translate_file_errors(path), lock_path(path), write_atomically(path) as temporary:
        temporary.write_bytes(content)
        if not overwrite and (backup := back_up_file(path)):
            typer.echo(f"The earlier {path} is kept as {backup.name}.")


@app.command("report", short_help="Plot the rates and the search history.")
def write_report(
    output: Annotated[Path, Argument(help="A PNG, SVG or PDF file.")] = Path("autotune.png"),
    db: DatabaseOption = None,
    shipped: ShippedOption = False,
    overwrite: OverwriteOption = False,
) -> None:
    """Plot rate against block size under the roofline, and the search history."""
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise TuningError(f"the output path must end in .png, .svg or .pdf, but is {output}")
    image = io.BytesIO()
    plot_report(*_read_records(db, shipped)).savefig(image, format=output.suffix[1:].lower())
    _write_output(output, image.getvalue(), overwrite)
    typer.echo(f"Wrote {output}")


@app.command("merge")
def merge_records(
    sources: Annotated[list[Path], Argument(help="Databases, or tables from `autotune export`.")],
    db: DatabaseOption = None,
) -> None:
    """Add trials and tuned parameters to a database. On a conflict, the larger speed-up is kept."""
    path = db or get_database_path()
    trial_count, tuned_count = database.merge_databases(sources, path)
    typer.echo(f"{path} now has {trial_count} trials and {tuned_count} tuned shapes")


@app.command("export", short_help="Write the tuned parameters as text.")
def export_table(
    output: Annotated[Path | None, Argument(help="A .json file.", show_default="standard output")] = None,
    db: DatabaseOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Write the tuned parameters as text, in the format of the shipped table."""
    text = database.format_table(database.read_records(db or get_database_path())[1])
    if output is None:
        typer.echo(text, nl=False)
    elif output.suffix.lower() != ".json":  # so that it is never a database
        raise TuningError(f"the output path must end in .json, but is {output}")
    else:
        _write_output(output, text.encode(), overwrite)


def main() -> None:
    try:
        app(prog_name="autotune")
    except (TuningError, TuningFileError, DeviceError) as error:
        job.exit_with_error(f"Error: {error}")
