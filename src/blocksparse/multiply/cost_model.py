"""Estimates of each multiplication method's run time, which are identical on all ranks."""

from __future__ import annotations

import functools
import weakref
from typing import NamedTuple

import numpy as np

from ..backend import Device
from ..operations.base import StoredMatrix
from ..storage import PanelStore
from .tuning_table import Table, get_table

SAMPLE_COUNT = 96


class Rates(NamedTuple):
    """Rates in flop/s and costs in seconds. Only ratios matter."""

    dense: float
    fp64: float
    low_precision: float
    direct: float
    entry: float  # seconds to copy one entry
    tile_call: float
    direct_call: float
    pair: float  # seconds to plan one product of blocks or supertiles
    blas_call: float
    low_precision_range: float  # largest ratio of a low-precision product to the filter threshold
    tile_passes: float  # number of copies of each operand entry in the tiled product


# Of two EPYC cores and of an H100. They apply to a device for which `autotune` has measured none.
RATES = {
    "cpu": Rates(1.8e11, 1.6e11, 3e11, 5e9, 2e-9, 3e-3, 6e-4, 8e-8, 6e-6, 4e4, 1.5),
    "gpu": Rates(6e13, 5.1e13, 3.6e14, 1.5e12, 4.6e-12, 3.2e-3, 2e-3, 1.1e-9, 5.2e-5, 1e3, 1.65),
}


@functools.lru_cache(8)
def _get_rates(table: Table) -> Rates:
    default = RATES[table.device.name]
    return Rates._make(table.rates.get(name, value) for name, value in default._asdict().items())


class NormSample(NamedTuple):
    norms: np.ndarray
    max_norm: float  # the maximum of the finite norms
    is_finite: bool  # True if no norm is NaN or infinite

    @classmethod
    def from_matrix(cls, matrix: StoredMatrix) -> NormSample:
        if matrix.store not in _local_samples:
            _local_samples[matrix.store] = cls._sample_local_blocks(matrix)
        samples, maxima, flags = zip(*matrix.ranks.allgather(_local_samples[matrix.store]), strict=True)
        return cls(np.concatenate(samples), max(maxima), all(flags))

    @classmethod
    def _sample_local_blocks(cls, matrix: StoredMatrix) -> NormSample:
        device, norms = (
            matrix.device,
            matrix.local.norms if matrix.store.norms is None else matrix.store.norms,
        )
        sample, max_norm, is_finite = np.empty(0), 0.0, True
        if len(norms):
            # Steps of the golden ratio do not alias with the row length.
            count = -(-SAMPLE_COUNT // matrix.ranks.size)
            index = (np.arange(count) * 0.6180339887498949 % 1 * len(norms)).astype(np.int64)
            values = device.xp.concatenate([norms[device.asarray(index)], norms.max().reshape(1)])
            values = device.to_host(values)
            sample, max_norm = values[:-1], float(values[-1])
            is_finite = max_norm < np.inf
            if not is_finite:
                max_norm = float(device.xp.where(device.xp.isfinite(norms), norms, 0.0).max())
        return cls(sample, max_norm, is_finite)


_local_samples: weakref.WeakKeyDictionary[PanelStore, NormSample] = weakref.WeakKeyDictionary()


class Costs:
    def __init__(
        self, a: StoredMatrix, b: StoredMatrix, eps: float, is_symmetric: bool, low_precision: bool
    ) -> None:
        self.a, self.b, self.eps, self.low_precision = a, b, eps, low_precision
        self.device: Device = a.device
        self.rates = _get_rates(get_table(a.device, a.ranks))
        self.computed_fraction = 0.55 if is_symmetric else 1.0
        self.flops_per_term = 8 if a.dtype.kind == "c" else 2

    @functools.cached_property
    def samples(self) -> tuple[NormSample, NormSample]:
        left = NormSample.from_matrix(self.a)
        return left, left if self.b is self.a else NormSample.from_matrix(self.b)

    @functools.cached_property
    def product_fractions(self) -> tuple[float, float]:
        """The fractions of all products that pass the filter, and that need full precision."""
        if not self.eps:
            return 1.0, 1.0
        with np.errstate(all="ignore"):
            ratios = np.outer(self.samples[0].norms, self.samples[1].norms) / self.eps
            ratios *= self.a.nblocks / len(self.a.row_sizes)
        unfiltered, fp64 = (
            max(float(np.mean(~(ratios < limit))), 1e-3) for limit in (1.0, self.rates.low_precision_range)
        )
        return unfiltered, fp64 if self.low_precision else unfiltered

    @property
    def flops(self) -> float:
        """The flops of all block products, if blocks are spread evenly over the inner index."""
        return self.computed_fraction * self.flops_per_term * self.a.nnz * self.b.nnz / self.a.shape[1]

    @property
    def pair_count(self) -> float:
        return self.a.nblocks * self.b.nblocks / len(self.a.col_sizes)

    def find_fastest_method(self, *fills: float) -> str:
        times = self.estimate_times(*fills)
        return min(times, key=times.__getitem__)

    def estimate_times(self, *fills: float) -> dict[str, float]:
        times = {
            "dense": self.estimate_dense_time(),
            "direct": self.estimate_direct_time(),
            "blas": self.estimate_blas_time(),
        }
        if self.device.has_tile_kernel:
            times["tiles"] = self.estimate_tiled_time(*fills)
        return times

    def estimate_dense_time(self) -> float:
        (height, depth), width, ranks = self.a.shape, self.b.shape[1], self.a.ranks
        entry_count = height * depth + depth * width + height * width
        if entry_count * self.a.dtype.itemsize > self.device.get_total_memory() / 3:
            return np.inf
        fraction = self.computed_fraction if ranks.size == 1 else 1.0
        flops = self.flops_per_term * height * depth * width * fraction
        speedup = 2 if self.a.dtype.char in "fF" and not self.device.is_gpu else 1
        return flops / (speedup * self.rates.dense) + entry_count * self.rates.entry

    def estimate_tiled_time(self, a_fill: float = 0.9, b_fill: float = 0.9) -> float:
        rates, (unfiltered, fp64) = self.rates, self.product_fractions
        flops = self.flops / (a_fill * b_fill)
        entry_count = rates.tile_passes * (self.a.nnz / a_fill + self.b.nnz / b_fill)
        return (
            rates.tile_call
            + flops * (fp64 / rates.fp64 + (unfiltered - fp64) / rates.low_precision)
            + entry_count * rates.entry
        )

    def estimate_direct_time(self) -> float:
        rates = self.rates
        return (
            rates.direct_call
            + self.pair_count * rates.pair
            + self.flops * self.product_fractions[0] / rates.direct
        )

    def estimate_blas_time(self) -> float:
        rates = self.rates
        call_count = self.pair_count * self.computed_fraction * self.product_fractions[0]
        return (
            rates.direct_call
            + call_count * rates.blas_call
            + 1.1 * self.flops * self.product_fractions[0] / rates.dense
        )
