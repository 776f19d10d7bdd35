"""One rank's blocks on one device, without communication."""

# ruff: noqa: F401
from .blocking import Blocking
from .blocks import Blocks, merge_blocks
from .encoded import EncodedBlocks, merge_stored_blocks
from .panels import PanelStore
from .pattern import SparsityPattern
from .symmetry import Symmetry
