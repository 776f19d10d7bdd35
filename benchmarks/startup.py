"""Time the first run of liquid water with empty kernel caches, the second one, and larger systems after it.

    python benchmarks/startup.py times --device gpu -- --xc lda --cutoff 300
    python benchmarks/startup.py kernels

Times are those of the whole process. Arguments after `--` go to `lsdft run`.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

WATER = Path(__file__).parents[1] / "examples" / "water32.xyz"
WARM_UP = """
from blocksparse.backend import get_device
from lsdft.runtime.warm_up import list_operations

for operation in list_operations(get_device("gpu")):
    operation()
"""

app = typer.Typer(add_completion=False)
Options = Annotated[list[str] | None, typer.Argument()]


def run_python(directory: str, *arguments: object) -> tuple[float, set[Path]]:
    """Return the seconds, and the compiled kernels that the process added to the caches in `directory`."""

    def list_kernels() -> set[Path]:
        return {path for path in Path(directory).rglob("*") if path.suffix in (".cubin", ".nbc")}

    caches = {"CUPY_CACHE_DIR": directory, "NUMBA_CACHE_DIR": directory, "CUPY_CACHE_SAVE_CUDA_SOURCE": "1"}
    old_kernels, start = list_kernels(), time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, cwd=directory, env=os.environ | caches, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start, list_kernels() - old_kernels


def run_lsdft(directory: str, structure: Path, *options: object) -> tuple[float, set[Path]]:
    return run_python(directory, "-m", "lsdft", "run", structure.absolute(), "--overwrite", *options)


@app.command("times")
def print_times(
    options: Options = None, structure: Path = WATER, device: str = "auto", max_repeat: int = 2
) -> None:
    """Print a Markdown table."""
    print("| Run | Seconds | Kernels compiled |\n|---|---|---|")
    runs = {"First": 1, "Second": 1} | {f"{n**3} cells": n for n in range(2, max_repeat + 1)}
    with tempfile.TemporaryDirectory() as directory:
        for name, repeat in runs.items():
            arguments = "--device", device, "--repeat", repeat, *(options or ())
            seconds, kernels = run_lsdft(directory, structure, *arguments)
            print(f"| {name} | {seconds:.1f} | {len(kernels)} |", flush=True)


@app.command("kernels")
def print_kernels(options: Options = None, structure: Path = WATER) -> None:
    """List the GPU kernels that a run compiles besides those of `lsdft/runtime/warm_up.py`."""
    with tempfile.TemporaryDirectory() as directory:
        run_python(directory, "-c", WARM_UP)
        _, kernels = run_lsdft(directory, structure, "--device", "gpu", *(options or ()))
        for path in sorted((x for x in kernels if x.suffix == ".cubin"), key=os.path.getmtime):
            entry_point = re.findall(r"__global__\s+void\s+([^{]*)", Path(f"{path}.cu").read_text())[-1]
            print(" ".join(entry_point.split())[:200])


if __name__ == "__main__":
    app()
