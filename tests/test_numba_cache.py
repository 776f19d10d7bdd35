"""Cached machine code is reused until an intrinsic that it contains changes."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import blocksparse

INTRINSIC = """
import numba
from numba.extending import intrinsic

@intrinsic
def get_constant(typing):
    return numba.int64(), lambda context, *_: context.get_constant(numba.int64, {value})
"""
CALLERS = """
from blocksparse.backend import jit_cached, kernel
from blocksparse.backend.numba_binding import add_fingerprint
from {module} import get_constant

@kernel(lanes=1)
def store_constant(team, lane, output):
    output[team] = get_constant()

@jit_cached()
@add_fingerprint
def return_constant():
    return get_constant()
"""
PROGRAM = """
import numpy as np
from blocksparse.backend import get_device, kernel
from blocksparse.backend.language import Intrinsic, popcount

simd_iota, simd_sum = Intrinsic("simd_iota"), Intrinsic("simd_sum")

@kernel(lanes=1)
def store_results(team, lane, output):
    output[0] = popcount(8)
    output[1] = simd_sum(simd_iota())

output = np.zeros(2)
store_results(get_device("cpu"), 1, output)
print(*output, len(store_results.cpu_binding.loop.stats.cache_hits))
"""
READ_ONLY_PROGRAM = """
import os
environment = dict(os.environ)
from blocksparse.backend import jit_cached

function = jit_cached()(lambda: 7)
assert function() == 7 and os.environ == environment
print(function.dispatcher.stats.cache_path)
"""


def test_an_intrinsic_of_another_file_is_part_of_the_key(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        blocksparse.backend.Kernel, "launched_on_cpu", []
    )  # these kernels cannot compile for a GPU
    for value in 1, 2:
        (tmp_path / f"intrinsic_{value}.py").write_text(INTRINSIC.format(value=value))
    (tmp_path / "callers.py").write_text(CALLERS.format(module="current_intrinsic"))
    importlib.invalidate_caches()
    for value in 1, 2:
        monkeypatch.setitem(sys.modules, "current_intrinsic", importlib.import_module(f"intrinsic_{value}"))
        callers, output = importlib.import_module("callers"), np.zeros(1)
        callers.store_constant(blocksparse.backend.get_device("cpu"), 1, output)
        assert output[0] == callers.return_constant() == value
        del sys.modules["callers"]


def test_import_and_caching_change_no_variable_without_a_writable_directory(tmp_path):
    """NUMBA_CACHE_DIR lies below a regular file, so even root cannot create it."""
    (tmp_path / "file").touch(0o400)
    (tmp_path / "program.py").write_text(READ_ONLY_PROGRAM)
    environment = {name: x for name, x in os.environ.items() if not name.startswith("CUPY_")}
    environment |= {"NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"), "TMPDIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, tmp_path / "program.py"], env=environment, text=True)
    assert Path(output.strip()).is_relative_to(tmp_path / f"blocksparse-{os.getuid()}")


@pytest.mark.slow
def test_editing_the_backend_recompiles_a_kernel(tmp_path):
    package = tmp_path / "blocksparse"
    shutil.copytree(Path(blocksparse.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "program.py").write_text(PROGRAM)

    def run_program():
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        output = subprocess.check_output([sys.executable, tmp_path / "program.py"], env=environment)
        return [float(x) for x in output.split()]

    def edit_file(name, old, new):
        path = package / "backend" / name
        path.write_text(path.read_text().replace(old, new))

    assert run_program() == [1, 28, 0]
    assert run_program() == [1, 28, 1]
    edit_file("numba_binding.py", "builder.ctpop(values[0])", "values[0]")
    assert run_program() == [8, 28, 0]
    edit_file("simd.py", "WIDTH = 8", "WIDTH = 4")
    assert run_program() == [8, 6, 0]
