"""Stop signal handling, with a timeout for SIGTERM.

Python runs a signal handler only between bytecodes of the main thread, which may be in a kernel or an MPI
call for minutes. Its C-level handler writes to the wakeup descriptor immediately, so threads wait on that.
"""

import contextlib
import ctypes
import functools
import os
import select
import signal
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
CHECKPOINT_TIMEOUT = 5.0  # seconds from SIGTERM until `on_timeout` is called
EXIT_TIMEOUT = 8.0  # seconds from SIGTERM until the process exits, even if `on_timeout` is blocked
SIGTERM_NUMBER = int(signal.SIGTERM)

# Its parameters are two descriptors, a one-byte buffer, a `struct pollfd` and a timeout in milliseconds.
_NativeWatchdog = ctypes.CFUNCTYPE(None, *[ctypes.c_int] * 2, *[ctypes.c_void_p] * 2, ctypes.c_int)


@functools.cache
def _compile_watchdog() -> Any:
    """Return machine code that forwards SIGTERM from `source`, and exits `timeout` later unless it is closed.

    It also runs while a library call holds the GIL. Numba would take ten times as long to load it.
    """
    module, byte, integer, size = ir.Module(), ir.IntType(8), ir.IntType(32), ir.IntType(64)
    parameters = [integer, integer, byte.as_pointer(), byte.as_pointer(), integer]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), "enforce_exit")
    source, destination, buffer, request, timeout = function.args
    entry, loop = function.append_basic_block(), function.append_basic_block()
    builder = ir.IRBuilder(entry)

    def call_libc(name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [x.type for x in arguments])
        return builder.call(ir.Function(module, signature, name), arguments)

    builder.branch(loop)
    builder.position_at_end(loop)
    with builder.if_then(
        builder.icmp_signed("==", call_libc("read", size, source, buffer, size(1)), size(0))
    ):
        builder.ret_void()
    with builder.if_then(builder.icmp_signed("!=", builder.load(buffer), byte(SIGTERM_NUMBER))):
        builder.branch(loop)
    call_libc("write", size, destination, buffer, size(1))
    ready_count = call_libc("poll", integer, request, size(1), timeout)
    with builder.if_then(builder.icmp_signed("==", ready_count, integer(0))):
        call_libc("_exit", ir.VoidType(), integer(128 + SIGTERM_NUMBER))
    builder.ret_void()

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    watchdog: Any = _NativeWatchdog(engine.get_function_address(function.name))
    watchdog.engine = engine  # it owns the machine code
    return watchdog


def _run_native_watchdog(watchdog: Any, source: int, destination: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they would interrupt poll()
    request = ctypes.create_string_buffer(struct.pack("ihh", source, select.POLLHUP, 0))
    try:
        watchdog(source, destination, ctypes.create_string_buffer(1), request, int(1000 * EXIT_TIMEOUT))
    finally:
        os.close(destination)


@contextlib.contextmanager
def catch_stop_signals(on_signal: Callable[[int], None], on_timeout: Callable[[], None]) -> Iterator[None]:
    """Pass `STOP_SIGNALS` to `on_signal`. After SIGTERM, the process exits unless the block ends in time.

    `on_timeout` is called on another thread just before that exit.
    """
    is_done, watchdog = threading.Event(), _compile_watchdog()

    def handle_signal(signal_number: int, frame: Any) -> None:
        on_signal(signal_number)

    def run_watchdog() -> None:
        if os.read(forward_read, 1) and not is_done.wait(CHECKPOINT_TIMEOUT):
            try:
                on_timeout()
            finally:
                os._exit(128 + SIGTERM_NUMBER)

    with contextlib.ExitStack() as stack:
        (wakeup_read, wakeup_write), (forward_read, forward_write) = os.pipe(), os.pipe()
        stack.callback(os.close, wakeup_read)
        stack.callback(os.close, forward_read)
        for thread in (
            threading.Thread(
                target=_run_native_watchdog, args=(watchdog, wakeup_read, forward_write), daemon=True
            ),
            threading.Thread(target=run_watchdog, daemon=True),
        ):
            thread.start()
            stack.callback(thread.join)
        stack.callback(os.close, wakeup_write)
        stack.callback(is_done.set)
        os.set_blocking(wakeup_write, False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup_write))
        for signal_number in STOP_SIGNALS:
            stack.callback(signal.signal, signal_number, signal.signal(signal_number, handle_signal))
        yield
