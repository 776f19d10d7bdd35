"""The tuning task of the block product, on a lattice or on given matrices."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import blocksparse as bs
from blocksparse.backend import Device
from blocksparse.multiply.methods.tiled.parameters import get_default_parameters
from blocksparse.multiply.methods.tiled.product import compile_kernels
from blocksparse.multiply.tuning_records import PRODUCT, Shape
from blocksparse.multiply.tuning_table import compute_product_key, get_filled_shape
from blocksparse.multiply.tuning_task import TuningTask, Workload
from blocksparse.storage import Blocking
from blocksparse.workloads import count_filtered_flops, drop_cached_norms, make_lattice_matrix

Product = tuple[bs.BlockMatrix, bs.BlockMatrix, float, bool]  # A, B, eps, and whether A B is symmetric
ProductBuilder = Callable[[Device], Sequence[Product]]

REFERENCE_EPS_SCALE = 1 / 8
MIN_RELATIVE_FILL = 0.5  # relative to the default tile: no kernel compensates for twice the padding
# The rows, the range of sites along an edge, and eps. The kernel must take most of the call's time.
LATTICE_SIZES = {"cpu": (2600, (5, 8), 1e-3), "gpu": (28000, (6, 17), 1e-6)}
MIN_FULL_SIZE_MEMORY = 64e9  # bytes; a GPU with less gets fewer rows


def make_product_task(
    device: Device,
    blockings: Sequence[Blocking],
    precision: str = "auto",
    workload: str = "",
    build_products: ProductBuilder | None = None,
) -> TuningTask:
    """`blockings` are those of the rows, columns and inner index. The default workload is a lattice."""
    shape, mean_size, tile = compute_product_key(*blockings)
    build_products = build_products or partial(_build_lattice, *(x.host_sizes.tolist() for x in blockings))
    return TuningTask(
        PRODUCT,
        get_default_parameters(device, tile),
        partial(_build_workload, device, build_products, precision),
        shape,
        precision,
        mean_size,
        workload,
        partial(_is_feasible, device, shape, tile, precision),
        partial(_compile_kernels, device, shape, precision),
    )


def _is_feasible(device: Device, shape: Shape, default_tile: int, precision: str, parameters: Any) -> bool:
    fills = [math.prod(get_filled_shape(shape, x)) / x**3 for x in (parameters.tile, default_tile)]
    return fills[0] > MIN_RELATIVE_FILL * fills[1] and parameters.fits_precision(device, precision)


def _compile_kernels(device: Device, shape: Shape, precision: str, parameters: Any) -> None:
    m, n, k = get_filled_shape(shape, parameters.tile)
    compile_kernels(device, parameters, (m, k, n), precision)


def _build_lattice(rows: list[int], cols: list[int], inner: list[int], device: Device) -> list[Product]:
    row_count, edges, eps = LATTICE_SIZES[device.name]
    scale = min(1.0, device.get_total_memory() / MIN_FULL_SIZE_MEMORY) if device.is_gpu else 1.0
    block_size = max(np.mean(sizes) for sizes in (rows, cols, inner))
    edge = int(np.clip(round(np.cbrt(scale * row_count / block_size)), *edges))
    a = make_lattice_matrix(edge, (rows, inner), 1, device=device).filter(eps)
    if rows == cols == inner:
        return [(a, a, eps, False)]
    return [(a, make_lattice_matrix(edge, (inner, cols), 2, device=device).filter(eps), eps, False)]


def _build_workload(device: Device, build_products: ProductBuilder, precision: str) -> Workload:
    products = build_products(device)
    references = [
        bs.multiply(a, b, REFERENCE_EPS_SCALE * eps, symmetric=is_symmetric, precision="full")
        for a, b, eps, is_symmetric in products
    ]

    def run_products(parameters: Any) -> list[bs.BlockMatrix]:
        options: dict[str, Any] = {"precision": precision, "method": "tiles", "parameters": parameters}
        results = []
        for a, b, eps, is_symmetric in products:
            left = drop_cached_norms(a)
            right = left if b is a else drop_cached_norms(b)
            results.append(bs.multiply_unchecked(left, right, eps, symmetric=is_symmetric, **options))
        return results

    def compute_error(results: list[bs.BlockMatrix]) -> float:
        """Return the largest block error, over the sum of the bounds of the product and of its reference."""
        errors = [
            float((result - reference).local.norms.max()) / (2 * eps * (1 + REFERENCE_EPS_SCALE))
            for result, reference, (_, _, eps, _) in zip(results, references, products, strict=True)
        ]
        return float(np.max(errors))

    flops = sum(count_filtered_flops(a, b, eps) / (1 + is_symmetric) for a, b, eps, is_symmetric in products)
    entry_count = sum(a.nnz + b.nnz + c.nnz for (a, b, *_), c in zip(products, references, strict=True))
    return Workload(run_products, compute_error, flops, 8 * entry_count)
