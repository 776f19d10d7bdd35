"""Time per grid point of the built-in functionals, with their derivatives. The CPU uses one core.

Run `python benchmarks/functionals.py [cpu|gpu]`.
"""

import sys
from time import perf_counter

import numpy as np

from blocksparse.backend import Device, get_device
from lsdft.terms.xc import POINTS_PER_CHUNK
from lsdft.xc.functionals import get_functional

NAMES = ("lda", "pbe", "blyp", "b3lyp", "tpss", "scan", "r2scan", "hse06", "camb3lyp", "wb97x")
REPEAT_COUNT = 20


def measure_nanoseconds(device: Device, name: str, spin_count: int) -> float:
    point_count, functional = POINTS_PER_CHUNK[device.name], get_functional(name)
    densities = list(device.asarray(10 ** np.random.default_rng(0).uniform(-6, 1, (spin_count, point_count))))
    sigmas = [4 * x * x for x in [*densities, sum(densities)][: 2 * spin_count - 1]]
    taus = [0.5 * x + 3 * x ** (5 / 3) for x in densities]
    times = []
    for _ in range(REPEAT_COUNT):
        start = perf_counter()
        functional.evaluate_xc(device.xp, densities, sigmas, taus)
        device.synchronize()
        times.append(perf_counter() - start)
    return 1e9 * min(times) / point_count


def main() -> None:
    device = get_device(*sys.argv[1:])
    print(f"Nanoseconds per point on {device}\n{'':8}{'one channel':>12}{'two':>8}")
    for name in NAMES:
        print(
            f"{name:8}{measure_nanoseconds(device, name, 1):12.3g}{measure_nanoseconds(device, name, 2):8.3g}"
        )


if __name__ == "__main__":
    main()
