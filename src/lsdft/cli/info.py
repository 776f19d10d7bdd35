"""The report of `lsdft info`."""

import platform
import socket
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import lsdft
from blocksparse import tuning_table
from blocksparse.backend import (
    PACKAGES,
    Device,
    DeviceError,
    get_available_cores,
    get_cache_directories,
    get_device,
    get_thread_count,
)
from blocksparse.parallel import Communicator, get_comm_or_exit, get_communicator, is_cuda_aware

LIBRARIES = ("numpy", "scipy", "numba", "ase", "h5py", "spglib", "basis-set-exchange", "dftd4", "matplotlib")


def describe_machine() -> str | None:
    """Return the report on rank 0, and None on the other ranks."""
    ranks, cpu = get_communicator(get_comm_or_exit()), get_device("cpu")
    devices, hosts = [cpu], set(ranks.allgather(socket.gethostname()))
    try:
        devices.append(get_device("gpu"))
        gpu = f"{_describe_hardware(devices[1])}, CuPy {devices[1].xp.__version__}"
    except DeviceError as error:
        gpu = str(error).partition("; or use")[0]
    directory = Path(lsdft.__file__).parent
    rows = {
        "lsdft": f"{_get_version('lsdft')} in {directory}, Python {platform.python_version()}",
        "libraries": ", ".join(f"{name} {_get_version(name)}" for name in LIBRARIES),
        "CPU": _describe_hardware(cpu),
        "GPU": gpu,
        "device": f"auto means {get_device('auto')}",
        "threads": f"{get_thread_count()} per rank, on {len(get_available_cores())} cores "
        "(set by OMP_NUM_THREADS)",
        "MPI": _describe_mpi(ranks, len(hosts)),
        "CPU cache": _describe_cache("NUMBA_CACHE_DIR"),
        "GPU cache": _describe_cache("CUPY_CACHE_DIR"),
        "tuning": f"{tuning_table.get_database_path()} (set by {tuning_table.DATABASE_VARIABLE})",
        **{f"tuned, {device.name.upper()}": _describe_tuning(device) for device in devices},
    }
    return "\n".join(f"{name:<12}{text}" for name, text in rows.items()) if ranks.rank == 0 else None


def _get_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "(not installed)"


def _describe_hardware(device: Device) -> str:
    free_gb, total_gb = device.budget.get_available_bytes() / 1e9, device.get_total_memory() / 1e9
    return f"{tuning_table.Target.from_device(device).model}, {free_gb:.1f} of {total_gb:.1f} GB free"


def _describe_mpi(ranks: Communicator, host_count: int) -> str:
    try:
        import mpi4py

        mpi4py.rc.initialize = False  # a serial process never starts MPI
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        return f"not available ({str(error).splitlines()[0]}). Install the extra 'mpi', and MPI or `mpich`"
    library = " ".join(MPI.Get_library_version().splitlines()[0].split())[:60]
    cuda_support = "CUDA-aware" if ranks.size > 1 and is_cuda_aware() else "not CUDA-aware"
    if transport := ranks.get_transport(get_device("auto")):
        cuda_support += f"; GPU arrays go through {transport.name}"
    job = (
        f"{ranks.size} ranks on {host_count} host{'s' * (host_count > 1)}, {cuda_support}"
        if ranks.size > 1
        else "one process"
    )
    return f"{library}, mpi4py {mpi4py.__version__}; {job}"


def _describe_cache(variable: str) -> str:
    directory = get_cache_directories()[variable]
    return f"{'__pycache__ directories under ' * (directory == PACKAGES)}{directory} (set by {variable})"


def _describe_tuning(device: Device) -> str:
    counts, path = [], tuning_table.get_database_path()
    try:
        for entries in (
            tuning_table.read_table(tuning_table.SHIPPED_TABLE_PATH),
            tuning_table.read_database(path) if path.exists() else [],
        ):
            counts.append(sum(entry.target == tuning_table.Target.from_device(device) for entry in entries))
    except tuning_table.TuningFileError as error:
        return str(error)
    return f"{counts[0]} shipped kernels, and {counts[1]} in your database (see `autotune show`)"
