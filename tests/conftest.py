import os

# Idle OpenBLAS threads spin, and take cores from the kernels. It reads this when NumPy is imported.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from blocksparse.backend import get_device
from blocksparse.multiply.tuning_table import DATABASE_VARIABLE
from blocksparse.parallel.job import launched_comm

DEVICES = ["cpu", "gpu"] if get_device("auto").is_gpu else ["cpu"]


@pytest.fixture(autouse=True, scope="session")
def isolate_tuning_database(tmp_path_factory):
    """Point the tests and their subprocesses to a temporary tuning database."""
    os.environ[DATABASE_VARIABLE] = str(tmp_path_factory.mktemp("tuning") / "tuning.sqlite")


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device of this machine, as a `Device`."""
    return get_device(request.param)


@pytest.fixture(autouse=True, scope="session")
def check_kernels_at_exit(request):
    """If test_gpu_compile.py is selected, each worker checks the kernels that its tests have launched."""
    yield
    items = [item for item in request.session.items if item.path.name == "test_gpu_compile.py"]
    if items:
        items[0].module.check_launched_kernels(is_thorough=any(x.get_closest_marker("slow") for x in items))


@pytest.fixture
def comm():
    """All ranks when the tests themselves run under mpiexec, else None."""
    return launched_comm()


@pytest.fixture
def mpi_launcher():
    launcher = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if launcher is None:
        pytest.skip("there is no mpiexec")
    return launcher


@pytest.fixture
def mpiexec(mpi_launcher):
    """Runs a command on several ranks."""

    def run_command(rank_count, *command, timeout=400):
        # `timeout` terminates the ranks too, through the launcher.
        arguments = ["timeout", timeout, mpi_launcher, "-n", rank_count, *command]
        # With more ranks than cores, MPICH's busy-waiting would starve the ranks that have work.
        environment = os.environ | {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"}
        process = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, env=environment)
        assert process.returncode != 124, f"timed out after {timeout} s\n{process.stdout[-3000:]}"
        return process

    return run_command
