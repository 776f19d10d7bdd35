"""The host's memory, within the limits that a batch scheduler, a container or `ulimit -v` sets."""

import functools
import os
import resource
from pathlib import Path

# By cgroup version: the mount point, the limit file, and the memory.stat keys of unreclaimable memory
CONTROLLERS = {
    "": ("sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}

node_rank_count = 1  # number of ranks that share this node's memory


def _get_physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@functools.cache
def _read_cgroup_limits(root: Path) -> list[tuple[int, Path, tuple[str, str]]]:
    """Return (limit, memory.stat path, keys) for this process's cgroup and its ancestors."""
    cgroup_file, limits = root / "proc/self/cgroup", []
    for line in cgroup_file.read_text().splitlines() if cgroup_file.is_file() else ():
        _, controller, group = line.split(":", 2)
        if controller in CONTROLLERS:
            mount_point, name, keys = CONTROLLERS[controller]
            for ancestor in (Path(group), *Path(group).parents):
                directory = root / mount_point / ancestor.relative_to("/")
                is_readable = all(os.access(directory / file, os.R_OK) for file in (name, "memory.stat"))
                limit = (directory / name).read_text().strip() if is_readable else ""
                if limit.isdecimal() and int(limit) < _get_physical_bytes():
                    limits.append((int(limit), directory / "memory.stat", keys))
    return limits


def get_total_bytes(root: Path = Path("/")) -> int:
    return min([_get_physical_bytes(), *(limit for limit, _, _ in _read_cgroup_limits(root))])


def get_free_bytes(root: Path = Path("/")) -> int:
    """Return this rank's fraction of the node's free memory, in bytes."""
    import psutil

    free_bytes = psutil.virtual_memory().available // node_rank_count
    for limit, stat_path, keys in _read_cgroup_limits(root):
        counts = dict(line.split() for line in stat_path.read_text().splitlines())
        used_bytes = sum(int(counts.get(key, 0)) for key in keys)
        free_bytes = min(free_bytes, (limit - used_bytes) // node_rank_count)
    address_limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_limit != resource.RLIM_INFINITY:
        free_bytes = min(free_bytes, address_limit - psutil.Process().memory_info().vms)
    return max(free_bytes, 0)
