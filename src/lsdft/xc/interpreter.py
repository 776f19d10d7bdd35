"""The CPU's interpreter of a `Program`: compiled once, for all functionals.

Each instruction is a SIMD loop over a block of points, so all intermediate values stay in the cache. The
exponential and the logarithm are written out, because Numba does not vectorize those of the C library.
"""

import math
from typing import Any

import numba
import numpy as np

from blocksparse.backend import HostArray, jit_cached

OPCODES = ("fma", "reciprocal", "sqrt", "step", "exp", "expm1", "log", "log1p", "atan")
FMA, RECIPROCAL, SQRT, STEP, EXP, EXPM1, LOG, LOG1P, ATAN = range(len(OPCODES))

BLOCK_SIZE = 128
MIN_EXP_ARGUMENT, MAX_EXP_ARGUMENT = -300.0, 700.0  # exp is 0 below, which avoids slow subnormal numbers
LN2_HIGH, LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # integer multiples of the first are exact
INTEGER_SHIFT = 1.5 * 2.0**52  # a sum with this has an integer in its low bits
INTEGER_SHIFT_BITS, SQRT_HALF_BITS = np.array([INTEGER_SHIFT, 0.5**0.5]).view(np.int64).tolist()
EXPM1_SERIES = tuple(1 / math.factorial(n) for n in range(13, 0, -1))
ATANH_SERIES = tuple(2 / n for n in range(19, 0, -2))
OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)
def _compute_exp(registers: HostArray, target: int, source: int, factor: float, offset: float) -> None:
    """Set `target` to exp(factor source) - offset, which is accurate for an `offset` of 0 or 1."""
    for i in range(BLOCK_SIZE):
        argument = factor * registers[source, i]
        x = MAX_EXP_ARGUMENT if argument > MAX_EXP_ARGUMENT else argument
        shifted = x * (1 / math.log(2)) + INTEGER_SHIFT
        exponent = shifted - INTEGER_SHIFT
        remainder = x - exponent * LN2_HIGH - exponent * LN2_LOW
        series = 0.0
        for coefficient in EXPM1_SERIES:
            series = (series + coefficient) * remainder
        power = np.int64((np.float64(shifted).view(np.int64) + 1023) << 52).view(np.float64)
        registers[target, i] = -offset if argument < MIN_EXP_ARGUMENT else power * series + (power - offset)


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)
def _compute_log(registers: HostArray, target: int, source: int, factor: float, offset: float) -> None:
    """Set `target` to log(factor source + offset), which is accurate for an `offset` of 0 or 1."""
    for i in range(BLOCK_SIZE):
        x = factor * registers[source, i]
        bits = np.float64(x + offset).view(np.int64)
        biased = np.int64(np.uint64(bits - SQRT_HALF_BITS + (1024 << 52)) >> np.uint64(52))
        mantissa = np.int64(bits - ((biased - 1024) << 52)).view(np.float64)  # from sqrt(1/2) to sqrt(2)
        exponent = np.int64(biased + INTEGER_SHIFT_BITS).view(np.float64) - (INTEGER_SHIFT + 1024)
        ratio = (x + (offset - 1) if exponent == 0 else mantissa - 1) / (mantissa + 1)
        square, series = ratio * ratio, 0.0
        for coefficient in ATANH_SERIES:
            series = series * square + coefficient
        registers[target, i] = (
            exponent * math.log(2) + series * ratio + 0.0 * x
        )  # the last term propagates NaN


@jit_cached(**OPTIONS)
def run_instructions(
    codes: HostArray, factors: HostArray, inputs: HostArray, outputs: HostArray, registers: HostArray
) -> None:
    """Register 0 holds ones, the next ones hold `inputs`, and the last instructions compute `outputs`."""
    point_count = inputs.shape[1]
    for start in range(0, point_count, BLOCK_SIZE):
        size = min(BLOCK_SIZE, point_count - start)
        for row in range(len(inputs)):
            for i in range(size):
                registers[1 + row, i] = inputs[row, np.uint64(start + i)]
        for index in range(len(codes)):
            opcode, target, a = codes[index, 0], codes[index, 1], codes[index, 2]
            k = factors[index, 0]
            if opcode == FMA:
                b, c, m = codes[index, 3], codes[index, 4], factors[index, 1]
                for i in range(BLOCK_SIZE):
                    registers[target, i] = k * registers[a, i] * registers[b, i] + m * registers[c, i]
            elif opcode == RECIPROCAL:
                for i in range(BLOCK_SIZE):
                    registers[target, i] = 1 / registers[a, i]
            elif opcode == SQRT:
                for i in range(BLOCK_SIZE):
                    registers[target, i] = math.sqrt(k * registers[a, i])
            elif opcode == STEP:
                for i in range(BLOCK_SIZE):
                    registers[target, i] = 1.0 if k * registers[a, i] > 0 else 0.0
            elif opcode <= EXPM1:
                _compute_exp(registers, target, a, k, 1.0 if opcode == EXPM1 else 0.0)
            elif opcode <= LOG1P:
                _compute_log(registers, target, a, k, 1.0 if opcode == LOG1P else 0.0)
            else:
                for i in range(BLOCK_SIZE):
                    registers[target, i] = math.atan(k * registers[a, i])
        for row in range(len(outputs)):
            target = codes[len(codes) - len(outputs) + row, 1]
            for i in range(size):
                outputs[row, np.uint64(start + i)] = registers[target, i]
