"""MPI launcher detection, the division of a node's cores and GPUs, and aborting the job on an error."""

import functools
import os
import sys
import time
from typing import Any, NoReturn

from ..backend import device, thread_pool

# Set by Open MPI; by MPICH, Intel MPI and PMI-2; and by MVAPICH.
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
# PMIx, Cray's PALS and ALPS, and Hydra with a PMI port set no size, so MPI must be queried.
RANK_VARIABLES = ("PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "PMI_RANK", "PMI_ID")
CONNECTION_VARIABLES = ("PMI_PORT", "PMI_FD")
LOCAL_SIZE_VARIABLES = ("PALS_LOCAL_SIZE", "MPI_LOCALNRANKS")
SERIAL_VARIABLE = "BLOCKSPARSE_SERIAL"

_is_configured = False


def import_mpi() -> Any:
    from mpi4py import MPI

    return MPI


def broadcast_object(comm: Any, value: Any, root: int) -> Any:
    """Like `comm.bcast`, without its limit of 2 GiB."""
    from mpi4py.util import pkl5

    return pkl5.Intracomm(comm).bcast(value, root)


def _read_variables(*names: str) -> list[int]:
    """Return the integer values among the environment variables `names`."""
    return [int(value) for name in names if (value := os.environ.get(name, "").strip()).isdecimal()]


def _may_be_parallel() -> bool:
    if sizes := _read_variables(*SIZE_VARIABLES):
        return sizes[0] > 1
    # `srun --pty` runs a shell as its first task alone, so MPI would block on the other tasks.
    if "SLURM_PTY_PORT" in os.environ and os.isatty(0):
        return False
    has_launcher = any(os.environ.get(name) for name in RANK_VARIABLES + CONNECTION_VARIABLES)
    return has_launcher or any(size > 1 for size in _read_variables("SLURM_STEP_NUM_TASKS"))


def _get_min_process_count() -> int:
    """Return a lower bound on the number of processes that the launcher started.

    The size of a Slurm step does not count: a serial program that its first task starts inherits it.
    """
    if sizes := _read_variables(*SIZE_VARIABLES):
        return sizes[0]
    ranks = _read_variables(*RANK_VARIABLES) or _read_variables("SLURM_PROCID") or [0]
    return max([ranks[0] + 1, *_read_variables(*LOCAL_SIZE_VARIABLES)])


def launched_comm() -> Any:
    """Return COMM_WORLD if a launcher started several processes, else None.

    MPI is initialised only under a launcher. Processes that it cannot connect raise RuntimeError, since they
    would write the same files.
    """
    if any(_read_variables(SERIAL_VARIABLE)) or not _may_be_parallel():
        return None
    count = _get_min_process_count()
    alternative = f"For independent serial runs, set {SERIAL_VARIABLE}=1"
    try:
        world = import_mpi().COMM_WORLD
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second if it finds no MPI library
        if count == 1:
            return None
        raise RuntimeError(
            f"running on {count} ranks or more needs mpi4py and an MPI library: install the extra 'mpi'. "
            f"{alternative}"
        ) from error
    if world.size < count:
        raise RuntimeError(
            f"at least {count} processes were started, but COMM_WORLD has size {world.size}: use the "
            f"mpirun of the MPI library that mpi4py uses. {alternative}"
        )
    return world if world.size > 1 else None


def get_comm_or_exit() -> Any:
    """Like `launched_comm`, but exit with an error message if the launch is invalid."""
    try:
        return launched_comm()
    except RuntimeError as error:
        sys.exit(f"Error: {error}")


def configure_process(comm: Any) -> None:
    """Assign the node's cores and GPUs to its ranks, and abort the job on an exception. Collective."""
    global _is_configured
    node = comm.Split_type(import_mpi().COMM_TYPE_SHARED)
    cores = thread_pool.get_available_cores()
    sharing_rank_count = sum(1 for remote_cores in node.allgather(cores) if remote_cores & cores)
    device.assign_node_gpus(node.rank, node.allgather)
    node.Free()
    if _is_configured:
        return
    _is_configured = True
    if "OMP_NUM_THREADS" not in os.environ:
        thread_pool.set_thread_count(max(1, len(cores) // sharing_rank_count))
    previous_hook = sys.excepthook

    def handle_exception(*error: Any) -> None:
        abort_job(lambda: previous_hook(*error))

    sys.excepthook = handle_exception


def abort_job(print_error: Any, code: int = 1) -> NoReturn:
    """Call `print_error()` and abort the job, since the other ranks would block on this one.

    The delay grows with the rank, so that if several ranks fail, only the lowest prints its error.
    """
    world = import_mpi().COMM_WORLD
    time.sleep(6 * world.rank / (world.rank + 3))
    print_error()
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.05)  # launchers drop output that is still in their pipes
    world.Abort(code)
    raise SystemExit(code)


def exit_with_error(message: str) -> NoReturn:
    """Print `message` once and exit, aborting the MPI job if there is one."""
    if launched_comm() is not None:
        abort_job(lambda: print(message, file=sys.stderr))
    sys.exit(message)


@functools.cache
def is_cuda_aware() -> bool:
    """Return whether the MPI library reports that it supports GPU buffers."""
    import ctypes

    query = getattr(ctypes.CDLL(import_mpi().__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query())
