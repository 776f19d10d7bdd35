"""Counts of the work that products did."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Statistics:
    """This rank's counters, accumulated over the `multiply` calls that receive it as `statistics`.

    Products are counted in the units that were multiplied: tiles, blocks, or one dense matrix.
    """

    multiplications: int = 0
    flops: int = 0  # executed flops, including tile padding
    low_precision_flops: int = 0  # the flops in float16 or float32
    tuned_flops: int = 0  # the flops of kernels that were tuned for this shape and device
    products: int = 0
    low_precision_products: int = 0
    skipped_products: int = 0  # by the filter, by symmetry, or by `keep_pattern`
    received_bytes: int = 0  # of operands, from other ranks
    methods: Counter[str] = field(default_factory=Counter)  # multiplications by method
    shapes: Counter[tuple[int, int, int]] = field(default_factory=Counter)  # flops by dominant (m, n, k)

    def add(self, other: Statistics) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def add_products(self, products: int, flops: int, skipped: int = 0, low_precision: bool = False) -> None:
        self.products += products
        self.flops += flops
        self.skipped_products += skipped
        if low_precision:
            self.low_precision_products += products
            self.low_precision_flops += flops
