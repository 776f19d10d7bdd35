"""The pool of threads that runs CPU kernels, which release the GIL."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

CHUNKS_PER_THREAD = 16  # enough to balance teams of unequal cost

_requested_count = 0
_thread_state = threading.local()


def get_available_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def get_thread_count() -> int:
    """Return the count set by `set_thread_count`, else OMP_NUM_THREADS, else the number of usable cores."""
    thread_count = _requested_count or int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0] or 0)
    return thread_count or len(get_available_cores())


def set_thread_count(count: int) -> None:
    """Use `count` threads in CPU kernels, FFTs and BLAS; 0 restores the default."""
    import scipy.linalg  # noqa: F401  (only a BLAS that is loaded can be limited)
    import threadpoolctl

    global _requested_count
    _requested_count = count
    threadpoolctl.threadpool_limits(get_thread_count())


def parallel_for(count: int, body: Callable[[int, int], object], grain: int = 1) -> None:
    """Call `body(start, stop)` on ranges that cover `range(count)`, of at least `grain` items each.

    A nested call runs serially on its thread, since submitting to the busy pool could deadlock.
    """
    worker_count = 1 if count < 2 * grain else min(get_thread_count(), count // grain)
    if worker_count == 1 or getattr(_thread_state, "is_in_loop", False):
        body(0, count)
        return
    step = max(grain, -(-count // (worker_count * CHUNKS_PER_THREAD)))
    chunk_offsets = iter(range(0, count, step))

    def process_chunks() -> None:
        _thread_state.is_in_loop = True
        try:
            for start in chunk_offsets:
                body(start, min(start + step, count))
        finally:
            _thread_state.is_in_loop = False

    pool = _get_pool(get_thread_count() - 1, os.getpid())
    futures = [pool.submit(process_chunks) for _ in range(worker_count - 1)]
    try:
        process_chunks()
    finally:
        # After an interrupt, discard the remaining chunks, and join the workers before arrays are freed.
        for _ in chunk_offsets:
            pass
        wait(futures)
    for future in futures:
        future.result()


@functools.cache
def _get_pool(size: int, process_id: int) -> ThreadPoolExecutor:
    """Return the pool of `process_id`: a forked child does not inherit the threads of its parent."""
    return ThreadPoolExecutor(size, thread_name_prefix="blocksparse")
