"""Lists the shapes to tune, in descending order of cost."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blocksparse import Statistics
from blocksparse.backend import get_device
from blocksparse.multiply.methods.tiled.parameters import MAX_TILE_SIZE
from blocksparse.multiply.tuning_records import Shape
from blocksparse.multiply.tuning_table import get_lookup_shape
from blocksparse.storage import Blocking

from .plugins import read_structure
from .records import TuningError

DTYPES = ("float64", "float32", "complex128", "complex64")
MAX_SIZE_COUNT = 20
MIN_BLOCK_COUNT = 128


def make_blockings(rows: Any, cols: Any, inner: Any, dtype: str = "float64") -> list[Blocking]:
    """Return the kernel's blockings for a product with the block sizes `rows`, `cols` and `inner`.

    All types share the real kernel: a complex block has twice the columns, and a large one is split.
    """
    if dtype not in DTYPES:
        raise TuningError(f"the type must be one of {', '.join(DTYPES)}, not {dtype!r}")
    component_count, host = 1 + dtype.startswith("complex"), get_device("cpu")
    axes = [np.asarray(sizes) for sizes in (rows, cols, inner)]
    if not all(x.size and x.dtype.kind in "iu" and 1 <= x.min() <= x.max() < 1 << 20 for x in axes):
        raise TuningError("block sizes must be integers from 1 to 2^20 - 1")
    real_sizes = axes[0], component_count * axes[1], component_count * axes[2]
    # The default tile depends on how a long row of blocks fills the tiles.
    repeat_counts = [max(1, MIN_BLOCK_COUNT // len(x)) if x.max() < 1000 else 1 for x in real_sizes]
    return [Blocking(x, host).limit_sizes(MAX_TILE_SIZE) for x in map(np.tile, real_sizes, repeat_counts)]


def make_uniform_blockings(shape: Shape) -> list[Blocking]:
    """Return uniform blockings. A size over `MAX_TILE_SIZE` counts as that."""
    m, n, k = shape
    rows, cols, inner = ([blocking.dominant_size] for blocking in make_blockings([m], [n], [k]))
    return make_blockings(rows, cols, inner)


def remove_duplicates(shapes: Iterable[Shape]) -> list[Shape]:
    return list(dict.fromkeys(shapes))


def list_block_shapes(sizes: Sequence[int], dtype: str = "float64") -> list[Shape]:
    """Return the shape of a matrix that mixes these `sizes`, then every triple of them, cubes first."""
    return remove_duplicates(get_lookup_shape(*blockings) for blockings in list_blockings(sizes, dtype))


def list_blockings(sizes: Sequence[int], dtype: str = "float64") -> list[list[Blocking]]:
    """Return the blockings of the products that `list_block_shapes` describes."""
    if len(sizes) > MAX_SIZE_COUNT:
        raise TuningError(f"at most {MAX_SIZE_COUNT} block sizes are allowed, but got {len(sizes)}")
    limited_sizes = dict.fromkeys(min(size, MAX_TILE_SIZE) for size in sizes)
    triples = sorted(
        itertools.product(limited_sizes, repeat=3), key=lambda x: (len(set(x)) > 1, -math.prod(x))
    )
    axes = [(sizes, sizes, sizes), *(([m], [n], [k]) for m, n, k in triples)]
    return [make_blockings(rows, cols, inner, dtype) for rows, cols, inner in axes]


def list_structure_shapes(
    path: Path, basis: str | None = None, basis_file: Path | None = None
) -> list[Shape]:
    """Return the shapes of lsdft's matrices for the input `path`, blocked by molecule and by atom."""
    block_sizes = read_structure(path, basis=basis, basis_file=basis_file).block_sizes
    return remove_duplicates(get_lookup_shape(*make_blockings(sizes, sizes, sizes)) for sizes in block_sizes)


def list_run_shapes(run: Statistics | Path) -> list[Shape]:
    """Return the shapes in a run's statistics, or in the file that `lsdft run --json` wrote."""
    flops: Counter[Shape] = Counter()
    for (m, n, k), count in (
        run.shapes.items() if isinstance(run, Statistics) else _read_recorded_shapes(Path(run))
    ):
        flops[get_lookup_shape(*make_uniform_blockings((m, n, k)))] += count
    if not flops:
        raise TuningError("the statistics contain no block products, so there is nothing to tune")
    return [shape for shape, _ in flops.most_common()]


def _read_recorded_shapes(path: Path) -> list[tuple[Shape, int]]:
    try:
        entries = json.loads(path.read_bytes())["multiply"]["shapes"]
        return [((x["m"], x["n"], x["k"]), int(x["flops"])) for x in entries]
    except OSError as error:
        raise TuningError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise TuningError(f"{path} is not an output file of `lsdft run --json`: {cause}") from error
