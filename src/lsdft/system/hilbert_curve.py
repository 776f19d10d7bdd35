"""Hilbert curve keys, for a locality-preserving order of points."""

import numpy as np

from blocksparse.backend import Device, DeviceArray, kernel

CURVE_BITS = 20


@kernel(lanes=1, grain=4096)
def _encode_hilbert_keys(team: int, lane: int, cells: DeviceArray, keys: DeviceArray) -> None:
    """Compute each cell's key by the method of Skilling, AIP Conf. Proc. 707, 381 (2004)."""
    x, y, z = cells[0, team], cells[1, team], cells[2, team]
    key = 0
    for step in range(CURVE_BITS):
        level = CURVE_BITS - 1 - step
        low_mask = (1 << level) - 1
        bit_x, bit_y, bit_z = x >> level & 1, y >> level & 1, z >> level & 1
        # A set bit reflects the lower bits of x. A clear one exchanges them with those of its own axis.
        x ^= low_mask & -bit_x
        swap_bits = (x ^ y) & low_mask & (bit_y - 1)
        x ^= swap_bits | (low_mask & -bit_y)
        y ^= swap_bits
        swap_bits = (x ^ z) & low_mask & (bit_z - 1)
        x ^= swap_bits | (low_mask & -bit_z)
        z ^= swap_bits
        key = key << 3 | bit_x << 2 | bit_y << 1 | bit_z
    for power in range(6):  # undoes the Gray code
        key ^= key >> (1 << power)
    keys[team] = key


def compute_hilbert_keys(device: Device, points: DeviceArray) -> DeviceArray:
    """Return the Hilbert index of each of `points`, of shape (3, count)."""
    offsets = points - points.min(axis=1, keepdims=True)
    cells = device.asarray(offsets * ((2**CURVE_BITS - 1) / (offsets.max() + 1e-30)), np.int64)
    keys = device.xp.empty(points.shape[1], np.int64)
    _encode_hilbert_keys(device, len(keys), cells, keys)
    return keys
