"""A restarted job keeps the boundaries of its checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lsdft.io.checkpoint import is_fully_periodic
from lsdft.io.inputs import read_job
from lsdft.settings.job import Job
from lsdft.workflows.session import get_checkpoint_path


def read_restartable_job(
    file: Path, settings_file: Path | None, task: str, options: dict[str, dict[str, Any]]
) -> Job:
    """Return `read_job`'s job, without inferred open boundaries if it continues a periodic checkpoint."""
    job = read_job(file, settings_file, task, options)
    path = get_checkpoint_path(job)
    if not (
        job.has_inferred_boundaries and job.outputs.restart and path.is_file() and is_fully_periodic(path)
    ):
        return job
    job = read_job(
        file, settings_file, task, options | {"cell": options.get("cell", {}) | {"periodic": "xyz"}}
    )
    note = (
        f"{path} is periodic along all axes, so the structure still interacts with its images across the "
        "vacuum. Without --restart it is solved with open boundaries."
    )
    return replace(job, notes=(*job.notes, note))
