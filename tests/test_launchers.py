"""Which launcher environments give a parallel run, a serial run or an error."""

import os
import sys
from types import SimpleNamespace

import pytest

from blocksparse.parallel import job

SLURM_STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
MULTI_PROCESS_ENVIRONMENTS = [
    {"PMIX_RANK": "1"},
    {"PALS_RANKID": "1"},
    {"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "2"},
    {"PMI_PORT": "port", "PMI_ID": "1"},
    {"PMI_RANK": "1"},
    {"PMI_SIZE": "2"},
    {"OMPI_COMM_WORLD_SIZE": "2"},
    {"MV2_COMM_WORLD_SIZE": "2"},
    {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"},
]
ROOT_ENVIRONMENTS = [{"PMIX_RANK": "0"}, {"PALS_RANKID": "0"}, {"PMI_PORT": "port"}, SLURM_STEP]


@pytest.fixture
def detect_comm(monkeypatch):
    """Calls `launched_comm` with a mock MPI of `world_size` ranks, or with none installed for 0."""

    def detect_comm(environment, world_size):
        def import_mpi():
            if not world_size:
                raise ImportError("no mpi4py")
            return SimpleNamespace(COMM_WORLD=SimpleNamespace(size=world_size))

        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            patch.setattr(job, "import_mpi", import_mpi)
            return job.launched_comm()

    return detect_comm


@pytest.mark.parametrize(
    "environment", [*MULTI_PROCESS_ENVIRONMENTS, *ROOT_ENVIRONMENTS, SLURM_STEP | {"PMIX_RANK": "1"}], ids=str
)
def test_every_launcher_gives_comm_world(detect_comm, environment):
    assert detect_comm(environment, 2).size == 2


@pytest.mark.parametrize("world_size", [0, 1])
@pytest.mark.parametrize("environment", MULTI_PROCESS_ENVIRONMENTS, ids=str)
def test_processes_that_mpi_cannot_connect_are_rejected(detect_comm, environment, world_size):
    with pytest.raises(RuntimeError, match="BLOCKSPARSE_SERIAL"):
        detect_comm(environment, world_size)
    assert detect_comm(environment | {"BLOCKSPARSE_SERIAL": "1"}, world_size) is None


@pytest.mark.parametrize("world_size", [0, 1])
@pytest.mark.parametrize("environment", ROOT_ENVIRONMENTS, ids=str)
def test_root_rank_without_peers_runs_serially(detect_comm, environment, world_size):
    assert detect_comm(environment, world_size) is None


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"PMI_SIZE": ""},
        {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"},
        {"SLURM_STEP_NUM_TASKS": "1"},
        SLURM_STEP | {"OMPI_COMM_WORLD_SIZE": "1", "PMIX_RANK": "0"},
        SLURM_STEP | {"SLURM_PTY_PORT": "1", "PMIX_RANK": "0"},
    ],
    ids=str,
)
def test_serial_run_does_not_import_mpi(detect_comm, monkeypatch, environment):
    monkeypatch.setattr(os, "isatty", lambda descriptor: True)
    assert detect_comm(environment, 4) is None


def test_hydra_with_a_pmi_port_starts_one_job(mpiexec):
    if "HYDRA" not in mpiexec(1, "--version").stdout:
        pytest.skip("mpiexec is not Hydra")
    program = "from blocksparse.parallel import launched_comm; assert launched_comm().allreduce(1) == 2"
    process = mpiexec(2, "-pmi-port", sys.executable, "-c", program, timeout=60)
    assert process.returncode == 0, process.stderr
