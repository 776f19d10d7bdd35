"""The CPU that Numba compiles for."""

import functools


def _describe_target() -> tuple[str, str, str]:
    from numba.core.registry import cpu_target

    return cpu_target.target_context.codegen().magic_tuple()


def get_cpu_model() -> str:
    """Return the LLVM name and the vector width."""
    return f"{_describe_target()[1]}, {64 * get_vector_unit()[0]}-bit vectors"


@functools.cache
def get_vector_unit() -> tuple[int, int]:
    """Return the float64 lanes per vector register, and the register count."""
    triple, _, features = _describe_target()
    if "+avx512f" in features.split(","):
        return 8, 32
    return (4, 16) if "+avx" in features.split(",") else (2, 16 if triple.startswith("x86") else 32)
