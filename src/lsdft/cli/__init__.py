"""The entry point of the `lsdft` command."""

import atexit
import gc
import os


def main() -> None:
    # Idle OpenBLAS threads busy-wait, which slows the kernels. It reads the variable when NumPy is imported.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")
    # The interpreter's last garbage collections would spend a third of a second on Numba's objects.
    atexit.register(gc.freeze)
    from lsdft.cli.commands import app

    app(prog_name="lsdft")
