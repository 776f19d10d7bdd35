"""The tunable parameters of the tile kernels, and their defaults."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ....backend import Device, get_vector_unit
from ....storage import Blocking

TILES = (16, 24, 32)
MAX_TILE_SIZE = TILES[-1]
SIDE = 8  # a supertile is SIDE x SIDE tiles, so its pattern fits 64 bits
RECTANGLES = {2: (1, 2), 4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8)}  # by number of tiles
MIN_REGISTERS = 64  # per thread; with fewer, the assembler rejects the float64 instruction
RESERVED_SHARED_BYTES = 1024  # reserved by the driver for each thread block
CONTROL_BYTES = 6144  # an upper bound on the size of `Control` in tile_ring.cu


def count_panel_rows(registers: int, vectors: int) -> int:
    """Return the height of a register panel, reserving 1 of `registers` for A and `vectors` for B."""
    return min(12, (registers - 1 - vectors) // vectors)


@dataclass(frozen=True)
class CpuParameters:
    tile: int  # neighbouring blocks are grouped into square tiles of this size
    vectors: int = 3  # the width of a register panel of C; the register count sets its height
    unroll: int = 4  # steps of the inner index per loop iteration
    chunk: int = 16  # outer products whose tiles are used while they are in the cache
    prefetch: bool = True  # fetch the next chunk during this one
    patch: int = 4  # supertiles of C are visited in square patches of this side

    # Raise a version with any change to its kernel that may change which parameters are fastest.
    VERSION: ClassVar = 2
    CHOICES: ClassVar[dict[str, tuple[int, ...]]] = {
        "tile": TILES,
        "vectors": (1, 2, 3, 4, 6),
        "unroll": (2, 4, 8, 32),
        "chunk": (4, 8, 16, 32),
        "prefetch": (False, True),
        "patch": (1, 2, 4, 8),
    }

    def fits_device(self, device: Any) -> bool:
        """Return whether a tile row has `vectors` SIMD vectors, and two such rows fit the registers."""
        lanes, registers = get_vector_unit()
        return self.vectors * lanes <= self.tile and count_panel_rows(registers, self.vectors) >= 2

    def fits_precision(self, device: Any, precision: str) -> bool:
        return True


class GpuVariant(NamedTuple):
    """The compile-time choices of the float16 or the float64 kernel."""

    tile: int
    is_fp64: bool
    block_tiles: int
    warp_tiles: int
    resident: int
    depth: int
    bulk_copy: bool

    @property
    def consumer_count(self) -> int:
        """The number of warps that multiply tiles."""
        return self.block_tiles // self.warp_tiles

    def allocate_warps(self, device: Any) -> tuple[int, int, int]:
        """Return the number of warps that load tiles, their registers per thread, and those of the others."""
        consumers = self.consumer_count
        can_reallocate = has_register_reallocation(device) and consumers % 4 == 0 and self.resident <= 3
        producers = 4 if can_reallocate else {1: 4, 2: 2}.get(self.resident, 1)
        # Each of a multiprocessor's four schedulers has its own registers, allocated in units of 8.
        warps = -(-self.resident * (consumers + producers) // 4)
        registers = min(248, device.properties["regsPerMultiprocessor"] // (128 * warps) // 8 * 8)
        if not can_reallocate or registers > 232:
            return producers, registers, registers
        producer_registers = 40 if consumers < 8 or registers > 128 else 32
        spare_registers = (registers - producer_registers) * producers // consumers // 8 * 8
        return producers, producer_registers, registers + spare_registers

    def count_shared_bytes(self, device: Any) -> int:
        return (
            device.properties["sharedMemPerMultiprocessor"] // self.resident // 128 * 128
            - RESERVED_SHARED_BYTES
        )

    def fits_device(self, device: Any) -> bool:
        """Return whether `resident` thread blocks fit the limits on threads, registers and shared memory."""
        rows_in_warp = RECTANGLES[self.warp_tiles][0] * self.tile  # a float16 instruction takes 16
        if not 2 <= self.consumer_count <= 16 or (rows_in_warp % 16 and not self.is_fp64):
            return False
        producers, _, registers = self.allocate_warps(device)
        core_count = self.tile**2 // 64
        sums = self.warp_tiles * core_count * (4 if self.is_fp64 else 2)
        operands = (RECTANGLES[self.warp_tiles][0] + 1) * self.tile // 4 if self.is_fp64 else 3 * core_count
        stage_bytes = (
            sum(RECTANGLES[self.block_tiles]) * self.depth * self.tile**2 * (8 if self.is_fp64 else 4)
        )
        thread_count = 32 * self.resident * (self.consumer_count + producers)
        return (
            max(sums + operands + 12, MIN_REGISTERS) <= registers
            and thread_count <= min(device.properties["maxThreadsPerMultiProcessor"], 1024)
            and stage_bytes + 2 * self.tile**2 + CONTROL_BYTES <= self.count_shared_bytes(device)
        )


def has_register_reallocation(device: Any) -> bool:
    """Return whether warps can exchange registers, which needs the target sm_90a."""
    return device.properties.get("major") == 9


@dataclass(frozen=True)
class GpuParameters:
    tile: int
    block_tiles: int = 64  # of C, for a thread block of the float16 kernel; see RECTANGLES
    warp_tiles: int = 8  # of those, for a warp
    resident: int = 1  # thread blocks that share the registers and shared memory of a multiprocessor
    depth: int = 2  # outer products in a stage of the ring buffer
    bulk_copy: bool = True  # use the copy engine of sm_90 and later for float16 tiles
    fp64_block_tiles: int = 32  # these four are for the float64 kernel
    fp64_warp_tiles: int = 2
    fp64_resident: int = 1
    fp64_depth: int = 1
    series: int = 4  # the most tasks that a thread block runs
    patch: int = 8

    VERSION: ClassVar = 3
    CHOICES: ClassVar[dict[str, tuple[int, ...]]] = {
        "tile": TILES,
        "block_tiles": (16, 32, 64),
        "warp_tiles": (2, 4, 8, 16),
        "resident": (1, 2, 3),
        "depth": (1, 2),
        "bulk_copy": (False, True),
        "fp64_block_tiles": (16, 32, 64),
        "fp64_warp_tiles": (2, 4),
        "fp64_resident": (1, 2),
        "fp64_depth": (1, 2),
        "series": (1, 4, 8),
        "patch": (4, 8, 16),
    }

    def get_variant(self, is_fp64: bool) -> GpuVariant:
        if is_fp64:
            shape = self.fp64_block_tiles, self.fp64_warp_tiles, self.fp64_resident
            return GpuVariant(self.tile, True, *shape, self.fp64_depth, True)
        shape = self.block_tiles, self.warp_tiles, self.resident
        return GpuVariant(self.tile, False, *shape, self.depth, self.bulk_copy)

    def fits_device(self, device: Any) -> bool:
        return all(self.get_variant(is_fp64).fits_device(device) for is_fp64 in (False, True))

    def fits_precision(self, device: Any, precision: str) -> bool:
        """Return whether the kernel that has little or no work at `precision` has its default parameters."""
        default, is_fp64 = get_default_parameters(device, self.tile), precision != "full"
        assert isinstance(default, GpuParameters)
        return self.get_variant(is_fp64) == default.get_variant(is_fp64)


Parameters = CpuParameters | GpuParameters


def get_parameter_class(device: Device) -> type[CpuParameters] | type[GpuParameters]:
    return GpuParameters if device.is_gpu else CpuParameters


def get_default_parameters(device: Device, tile: int) -> Parameters:
    if not device.is_gpu:
        lanes, registers = get_vector_unit()
        return CpuParameters(tile, vectors=min(max(registers // 8, 3), tile // lanes))
    default = {
        16: GpuParameters(16, resident=2, fp64_block_tiles=64, fp64_warp_tiles=4, fp64_depth=2),
        24: GpuParameters(24),
        32: GpuParameters(32, 32, 4, fp64_block_tiles=16),
    }[tile]
    # The defaults are for an H100. Every GPU that has a tile kernel fits the last fallback.
    shapes = itertools.product((32, 16), (4, 2))
    fallbacks = (GpuParameters(tile, x, y, 1, 1, True, 16, 2) for x, y in shapes)
    return next((x for x in (default, *fallbacks) if x.fits_device(device)), default)


def choose_default_tile(blockings: list[Blocking]) -> int:
    """Return the tile size for `blockings` that best balances padding, filter granularity and throughput."""

    def estimate_efficiency(tile: int) -> float:
        efficiency = tile**0.4
        for blocking in blockings:
            sizes = blocking.host_sizes[:64]
            tile_count = _count_tiles(sizes.tolist(), tile)
            efficiency *= sizes.sum() / (tile_count * tile) * (tile_count / len(sizes)) ** 0.34
        return efficiency

    max_size = max(blocking.max_size for blocking in blockings)
    valid_tiles = [tile for tile in TILES if tile >= max_size]
    return valid_tiles[int(np.argmax([estimate_efficiency(tile) for tile in valid_tiles]))]


def _count_tiles(sizes: list[int], tile: int) -> int:
    tile_count = free_rows = 0
    for size in sizes:
        if size > free_rows:
            tile_count, free_rows = tile_count + 1, tile
        free_rows -= size
    return tile_count
