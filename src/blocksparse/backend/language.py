"""The intrinsics that kernels can use in addition to plain Python. Each binding implements them."""

from typing import Any


class Intrinsic:
    """A placeholder that is replaced when a kernel is bound to a device."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *arguments: Any) -> Any:
        raise RuntimeError(f"{self.name}() can only be called inside a kernel")


LANES: Any = Intrinsic("LANES")  # the lane count of a team: 1 on the CPU
ON_GPU: Any = Intrinsic("ON_GPU")  # a compile-time constant

# The comments give the parameters, and then the result or effect.
sync = Intrinsic("sync")  # (): a barrier and memory fence for the team
team_sum = Intrinsic("team_sum")  # (x): the float64 sum over the team, in every lane; all lanes must call it
# These two are for teams of up to 32 lanes, all of which must call them.
team_ballot = Intrinsic("team_ballot")  # (predicate): a bitmask whose bit k is the predicate of lane k
team_shuffle = Intrinsic("team_shuffle")  # (x, lane): the value of x in that lane
atomic_add = Intrinsic("atomic_add")  # (array, index, value): on a 1-D real or integer array
atomic_or = Intrinsic("atomic_or")  # (array, index, bits): on a 1-D int64 array
atomic_max = Intrinsic("atomic_max")  # (array, index, value): on a 1-D float32 array, all non-negative
view_memory = Intrinsic("view_memory")  # (address, dtype): a 1-D array without a length
shared_array = Intrinsic("shared_array")  # (size, dtype): an uninitialized 1-D array for the whole team
local_array = Intrinsic("local_array")  # (size, dtype): the same, private to the lane
unsigned = Intrinsic("unsigned")  # (index): marks it as non-negative, which lets Numba vectorize
opaque = Intrinsic("opaque")  # (index): keeps the GPU's compiler from hoisting its loads out of the loop
unrolled = Intrinsic("unrolled")  # (count, flag): range(count), fully unrolled on the GPU if flag, else never
popcount = Intrinsic("popcount")  # (bits): the number of set bits in a 64-bit integer

# A SIMD vector has SIMD_WIDTH float64 elements: 8 on the CPU, and 1 on the GPU, where adjacent lanes provide
# the parallelism. Vectors support +, - and * with each other and with scalars.
SIMD_WIDTH: Any = Intrinsic("SIMD_WIDTH")
simd_iota = Intrinsic("simd_iota")  # (): the vector 0, 1, ..., SIMD_WIDTH - 1
simd_load = Intrinsic("simd_load")  # (array, index): the vector that starts at the index
simd_store = Intrinsic("simd_store")  # (array, index, value): a scalar value is broadcast
simd_add = Intrinsic("simd_add")  # (array, index, value): atomic on the GPU, but not on the CPU
simd_sum = Intrinsic("simd_sum")  # (x): the sum of the elements
simd_exp = Intrinsic("simd_exp")  # (x): for elements within +-700
simd_rsqrt = Intrinsic("simd_rsqrt")  # (x): 1 / sqrt(x)
simd_round = Intrinsic("simd_round")  # (x): the nearest integers
simd_maximum = Intrinsic("simd_maximum")  # (x, y)
simd_where = Intrinsic("simd_where")  # (condition, x, y): x where condition > 0, else y
simd_any = Intrinsic("simd_any")  # (x): whether any element is positive or NaN
simd_gather = Intrinsic("simd_gather")  # (array, index, offsets): array[index + offsets]
simd_scatter = Intrinsic("simd_scatter")  # (array, index, offsets, values): accumulates, as simd_add does
simd_array = Intrinsic("simd_array")  # (size, dtype): a local array of vectors; float32 is for the GPU only

exp = Intrinsic("exp")
log = Intrinsic("log")
sqrt = Intrinsic("sqrt")
hypot = Intrinsic("hypot")
round_even = Intrinsic("round_even")  # the nearest integer, as a float
floor = Intrinsic("floor")  # returns an integer, as in `math`
ceil = Intrinsic("ceil")

FLOAT_FUNCTIONS = ("exp", "log", "sqrt", "hypot")
