"""A process that calls functions for the campaign, and is replaced when one of them fails."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from blocksparse.backend import Device, get_device, set_thread_count

from .records import TuningError

COMMAND = [sys.executable, "-P", "-c", "from autotune.worker import serve_requests; serve_requests()"]
START_TIMEOUT = 300.0
POLL_SECONDS = 0.05


class WorkerError(Exception):
    def __init__(self, status: str, detail: str) -> None:
        super().__init__(f"{status}: {detail}")
        self.status, self.detail = status, detail


class Worker:
    """`on_idle` is called repeatedly while waiting for a reply."""

    def __init__(self, device: Device, thread_count: int, on_idle: Callable[[], None] = lambda: None) -> None:
        self.configuration = device.name, device.xp.cuda.get_device_id() if device.is_gpu else 0, thread_count
        self.on_idle, self.is_closed, self.lock = on_idle, False, threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None

    def call_function(self, timeout: float, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` in the worker. Raise `WorkerError` on an exception, a crash or the `timeout`."""
        if self.process is None:
            self._start_process()
        return self._send_request(timeout, function, arguments)

    def _start_process(self) -> None:
        with self.lock:
            if self.is_closed:
                raise TuningError("the campaign has ended")
            self.connection, child_connection = Pipe()
            with child_connection:
                # A separate session keeps Ctrl-C from killing the worker, which would look like a crash.
                self.process = subprocess.Popen(
                    [*COMMAND, str(child_connection.fileno()), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[child_connection.fileno()],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,
                )
        try:
            self._send_request(START_TIMEOUT, _configure_worker, self.configuration)
        except WorkerError as failure:
            raise TuningError(f"cannot start a worker process ({failure})") from None

    def _send_request(self, timeout: float, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        deadline = time.monotonic() + timeout
        try:
            self.connection.send((function, arguments))
            while not self.connection.poll(POLL_SECONDS):
                self.on_idle()
                if time.monotonic() > deadline:
                    self._stop_process()
                    raise WorkerError("hung", f"no reply within {timeout:g} s")
            status, value = self.connection.recv()
        except (EOFError, ConnectionError):
            exit_code = self._stop_process()
            raise WorkerError(
                "crashed", (exit_code < 0 and signal.strsignal(-exit_code)) or f"exit code {exit_code}"
            ) from None
        if status == "returned":
            return value
        self._stop_process()  # after an error, the CUDA context is unusable
        if status == "no memory":  # not the kernel's fault, so it must not be recorded as a failure
            raise TuningError(f"out of memory ({value}). Retry when more device memory is free")
        raise WorkerError("crashed", value)

    def _stop_process(self) -> int:
        with self.lock:
            process, self.process = self.process, None
        if process is None:
            return 0
        process.kill()
        return process.wait()

    def close(self) -> None:
        self.is_closed = True
        self._stop_process()


def _configure_worker(device: str, device_id: int, thread_count: int) -> None:
    set_thread_count(thread_count)
    if device == "gpu":
        get_device(device).xp.cuda.Device(device_id).use()


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    os._exit(1)


def serve_requests() -> None:
    connection = Connection(int(sys.argv[1]))
    threading.Thread(target=_exit_with_parent, args=[int(sys.argv[2])], daemon=True).start()
    try:
        while True:
            function, arguments = connection.recv()
            try:
                reply = "returned", function(*arguments)
            except MemoryError as error:
                reply = "no memory", str(error)
            except Exception as error:
                reply = "raised", f"{type(error).__name__}: {error}"[:2000]
            connection.send(reply)
    except (EOFError, ConnectionError):
        os._exit(0)
