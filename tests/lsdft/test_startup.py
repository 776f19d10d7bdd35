"""What a process imports and compiles."""

import os
import subprocess
import sys

import numpy as np
import pytest
from ase.build import molecule

from blocksparse.backend import Kernel
from lsdft.calculation import Calculation
from lsdft.runtime.warm_up import list_operations
from lsdft.settings.options import Settings

SETTINGS = {"xc": "lda", "basis": "SZV-GTH", "cutoff": 120, "kpoints": 1, "eps_scf": 1e-2}
REPEATS = (2, 2, 1), (3, 2, 2)  # both select the same solver, product method and storage


def make_water(repeat):
    return molecule("H2O", cell=[4, 4, 4], pbc=True).repeat(repeat)


def test_a_larger_system_launches_no_new_kernel_variant(device, monkeypatch):
    launch_kernel, variants = Kernel.__call__, []

    def record_launch(kernel, device, team_count, *arguments):
        fields = kernel.body.flatten_records(arguments, 2)
        variants[-1].add((kernel, *((getattr(x, "dtype", type(x)), np.ndim(x)) for x in fields)))
        launch_kernel(kernel, device, team_count, *arguments)

    monkeypatch.setattr(Kernel, "__call__", record_launch)
    for repeat in REPEATS:
        variants.append(set())
        Calculation(make_water(repeat), Settings(device=device.name, **SETTINGS)).run()
    assert len(variants[0]) > 10
    assert {kernel.name for kernel, *_ in variants[1] - variants[0]} == set()


@pytest.mark.slow
def test_a_larger_system_compiles_nothing(device, tmp_path):
    """Unlike the launches, the caches also show CuPy's own kernels and Numba's host functions."""
    cache_directory, kernels = tmp_path / "cache", []
    environment = os.environ | dict.fromkeys(("CUPY_CACHE_DIR", "NUMBA_CACHE_DIR"), str(cache_directory))
    options = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    options.append("--overwrite")
    for repeat in REPEATS:
        make_water(repeat).write(tmp_path / "water.xyz")
        command = [sys.executable, "-m", "lsdft", "run", "water.xyz", "--device", device.name, *options]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
        kernels.append({x.name for x in cache_directory.rglob("*") if x.suffix in (".cubin", ".nbc")})
    assert kernels[0] and kernels[1] == kernels[0]


def test_the_warm_up_operations_are_valid(device):
    """In the background, an error would only print a traceback."""
    assert all(operation() for operation in list_operations(device))


def test_numba_is_imported_only_for_a_cpu_kernel():
    program = "import sys, lsdft.cli.commands, lsdft.workflows.single_point; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
