"""The library's exception types."""


class ConvergenceError(RuntimeError):
    """An iteration did not converge."""


class OutOfMemoryError(MemoryError):
    """An operation does not fit on its device. Its operands are unchanged."""
