"""Keeps the index of the latest operands on one rank: iterations multiply by the same matrices many times."""

from __future__ import annotations

import threading
import weakref
from dataclasses import replace
from typing import NamedTuple

from ..operations.base import StoredMatrix
from ..storage import Blocks, PanelStore, Symmetry
from .panel_source import get_general_blocks

MAX_ENTRY_COUNT = 8
MAX_WORKSPACE_FRACTION = 0.1
BYTES_PER_BLOCK = 80  # of the blocks' index and of their tile index


class _Entry(NamedTuple):
    symmetry: Symmetry
    blocks: Blocks


_entries: weakref.WeakKeyDictionary[PanelStore, _Entry] = weakref.WeakKeyDictionary()  # the oldest first
_lock = threading.Lock()


def get_operand_blocks(matrix: StoredMatrix) -> Blocks:
    """Return `get_general_blocks` of a `matrix` on one rank."""
    if matrix.dtype.kind == "c":  # its view would keep the entries from being spilled
        return get_general_blocks(matrix, matrix.distribution)
    with _lock:
        entry = _entries.pop(matrix.store, None)
    if entry and entry.symmetry is matrix.symmetry:
        matrix.store.panels.restore_residency()
    else:
        blocks = get_general_blocks(matrix, matrix.distribution)
        # A copy of the view, which may refer to the store and would keep it alive.
        entry = _Entry(matrix.symmetry, replace(blocks).copy_norms_from(blocks))
    with _lock:
        _entries[matrix.store] = entry
    return entry.blocks


def evict_operands(workspace_bytes: float) -> None:
    """Drop the oldest entries, until the others take a small part of `workspace_bytes`."""
    byte_count = 0
    with _lock:
        for count, (store, entry) in enumerate(list(_entries.items())[::-1]):
            byte_count += BYTES_PER_BLOCK * len(entry.blocks)
            if count >= MAX_ENTRY_COUNT or byte_count > MAX_WORKSPACE_FRACTION * workspace_bytes:
                del _entries[store]
