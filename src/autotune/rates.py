"""Fits the rates of the cost model, which selects each product's method, to timings on this device."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

import blocksparse as bs
from blocksparse.backend import Device
from blocksparse.multiply.cost_model import RATES, Costs, Rates
from blocksparse.multiply.tuning_records import COST_MODEL, Target, TunedParameters
from blocksparse.workloads import make_lattice_matrix

from .measure import measure_seconds
from .records import Problem

EPS = 1e-6
# The sites along an edge, the block size and the smallest block norm: from full to 7 blocks per row.
LATTICES = {
    "cpu": [
        (2, 16, 0),
        (3, 16, 0),
        (3, 32, 0),
        (4, 16, 0),
        (5, 16, 1e-3),
        (7, 16, 3e-2),
        (8, 4, 3e-2),
        (3, 64, 3e-2),
    ],
    "gpu": [
        (3, 16, 0),
        (5, 32, 0),
        (7, 16, 0),
        (7, 32, 0),
        (10, 16, 1e-3),
        (20, 16, 3e-2),
        (30, 4, 3e-2),
        (3, 400, 3e-2),
    ],
}
TILE_FILLING_SIZES = (16, 32)  # tiles are timed only for these, since their padding is known
MAX_ESTIMATED_SECONDS = 0.08  # a method that the default rates estimate as slower is not timed
FIXED_RATES = ("low_precision_range",)  # it describes the arithmetic, and not a speed
PRIOR_WEIGHT = 0.1  # keeps the default of a rate that the timings do not determine


class Measurement(NamedTuple):
    costs: Costs
    seconds: dict[str, float]  # by method

    def estimate_times(self, rates: Rates) -> np.ndarray:
        self.costs.rates = rates
        times = self.costs.estimate_times(1.0, 1.0)
        return np.array([times[method] for method in self.seconds])

    def compute_selected_gflops(self, rates: Rates) -> float:
        """Return the measured rate of the method that `rates` select."""
        return self.costs.flops / [*self.seconds.values()][self.estimate_times(rates).argmin()] / 1e9


def fit_rates(measurements: Sequence[Measurement], default: Rates) -> Rates:
    """Return the rates that minimise the estimates' logarithmic errors, with less weight on outliers."""
    names = [name for name in Rates._fields if name not in FIXED_RATES]
    seconds = np.concatenate([[*x.seconds.values()] for x in measurements])

    def scale_rates(logarithms: np.ndarray) -> Rates:
        factors = zip(names, np.exp(logarithms[1:]).tolist(), strict=True)
        return default._replace(**{name: getattr(default, name) * factor for name, factor in factors})

    def compute_residuals(logarithms: np.ndarray) -> np.ndarray:
        estimates = np.concatenate([x.estimate_times(scale_rates(logarithms)) for x in measurements])
        # The model omits the overhead that all methods share, since it does not affect the choice.
        estimates += default.direct_call * np.exp(logarithms[0])
        return np.concatenate([np.log(estimates / seconds), PRIOR_WEIGHT * logarithms])

    return scale_rates(
        least_squares(compute_residuals, np.zeros(1 + len(names)), loss="soft_l1", f_scale=0.3).x
    )


def measure_methods(device: Device) -> list[Measurement]:
    measurements = []
    for edge, size, min_norm in LATTICES[device.name]:
        a = make_lattice_matrix(edge, size, device=device).filter(min_norm)
        seconds: dict[str, float] = {}
        for precision in "auto", "full":
            costs = Costs(a, a, EPS, False, precision == "auto")
            costs.rates = RATES[device.name]
            seconds.pop("tiles", None)
            for method, estimate in costs.estimate_times(1.0, 1.0).items():
                # Only tiles depend on the precision.
                is_needed = size in TILE_FILLING_SIZES if method == "tiles" else method not in seconds
                if is_needed and estimate < MAX_ESTIMATED_SECONDS:
                    multiply = functools.partial(bs.multiply, a, a, EPS, precision=precision, method=method)
                    seconds[method] = min(measure_seconds(device, multiply) for _ in range(3))
            if seconds:
                measurements.append(Measurement(costs, dict(seconds)))
    return measurements


def measure_rates(device: Device) -> TunedParameters:
    """Return the rates as a record. Its GFLOP/s are geometric means over the methods that they select."""
    measurements, default = measure_methods(device), RATES[device.name]
    rates = fit_rates(measurements, default)
    gflops, default_gflops = (
        float(np.exp(np.mean(np.log([x.compute_selected_gflops(candidate) for x in measurements]))))
        for candidate in (rates, default)
    )
    if gflops < default_gflops:
        rates, gflops = default, default_gflops
    parameters = {name: float(f"{x:.3g}") for name, x in rates._asdict().items() if name not in FIXED_RATES}
    metrics = round(gflops, 3), round(default_gflops, 3), 0.0, 0.0, sum(len(x.seconds) for x in measurements)
    problem = Problem(*Target.from_device(device), "auto", 1, 1, 1, COST_MODEL)
    return problem.make_record(TunedParameters, parameters, *metrics)
