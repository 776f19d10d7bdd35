"""The CPU's inner kernel, emitted as LLVM vector code for one tile shape.

A *word* is the unit that is broadcast from A: one entry, or the float32 entries of two neighbouring rows.
Such pairs fill complete vectors where a tile row does not, as with 24 columns and 512 bits.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from ....backend.numba_cache import compile_c_function
from .parameters import count_panel_rows

INT, INDEX, DOUBLE = ir.IntType(32), ir.IntType(64), ir.DoubleType()


class Shape(NamedTuple):
    tile: int
    rows: int  # the rows, inner indices and columns of a tile that are in use
    depth: int
    cols: int
    low_precision: int
    lanes: int  # float64 entries in a vector register
    registers: int
    vectors: int
    unroll: int  # even
    prefetch: int

    @property
    def interleave(self) -> int:
        """The number of rows whose entries form a word."""
        return 2 if self.low_precision and self.tile % (2 * self.lanes) else 1


@functools.cache
def compile_microkernel(shape: Shape) -> Any:
    """Return a C function that adds `scale` times `count` tile products to the row-major tile `c`.

    Its `products` array has three addresses per product: the tiles of A and of B, and a tile to prefetch.
    """
    shape_code = int(np.ravel_multi_index(shape, SHAPE_RADICES))  # intrinsics accept only integer literals

    def add_products(products: int, count: int, c: int, scale: float) -> None:
        _emit_microkernel(shape_code, products, count, c, scale)

    add_products.__qualname__ = f"add_products_{shape_code}"
    return compile_c_function(add_products, "void(int64, int64, int64, float64)")


SHAPE_RADICES = (64,) * len(Shape._fields)


@intrinsic(prefer_literal=True)
def _emit_microkernel(typing: Any, shape_code: Any, products: Any, count: Any, c: Any, scale: Any) -> Any:
    if not isinstance(shape_code, numba.types.IntegerLiteral):
        return None
    shape = Shape(*map(int, np.unravel_index(shape_code.literal_value, SHAPE_RADICES)))

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _Emitter(builder, shape).emit_body(*arguments[1:])
        return context.get_dummy_value()

    return numba.void(shape_code, products, count, c, scale), emit_ir


def _split_range(count: int, max_length: int) -> list[list[int]]:
    return [part.tolist() for part in np.array_split(np.arange(count), -(-count // max_length))]


class _Emitter:
    def __init__(self, builder: Any, shape: Shape) -> None:
        self.builder, self.shape = builder, shape
        self.word_entries = shape.interleave
        self.word = ir.FloatType() if shape.low_precision and shape.interleave == 1 else DOUBLE
        self.vector_words = shape.lanes * (1 if self.word == DOUBLE else 2)
        self.doubles = ir.VectorType(DOUBLE, shape.lanes)
        self.vector = ir.VectorType(ir.FloatType(), 2 * shape.lanes) if shape.low_precision else self.doubles

    def emit_body(self, products: Any, count: Any, c: Any, scale: Any) -> None:
        shape, builder = self.shape, self.builder
        word_rows = -(-shape.rows // self.word_entries)
        panels = [
            (rows, vectors)
            for vectors in _split_range(-(-shape.cols // self.vector_words), shape.vectors)
            for rows in _split_range(word_rows, count_panel_rows(shape.registers, len(vectors)))
        ]
        line_words = 8 * self.vector_words // shape.lanes
        line_offsets = range(0, shape.tile**2 // self.word_entries * shape.prefetch, line_words)
        for panel_index, (rows, vectors) in enumerate(panels):
            sums = {
                (row, vector): cgutils.alloca_once_value(builder, ir.Constant(self.vector, None))
                for row in rows
                for vector in vectors
            }
            with cgutils.for_range(builder, count) as product:
                entry = self._offset_pointer(
                    self._to_pointer(products, INDEX), builder.mul(product.index, INDEX(3))
                )
                a, b, prefetch_pointer = (
                    self._to_pointer(self._emit_load(entry, i, INDEX), self.word) for i in range(3)
                )
                for word in line_offsets[panel_index :: len(panels)]:
                    self._emit_prefetch(self._offset_pointer(prefetch_pointer, word))
                self._emit_product(sums, a, b)
            self._store_sums(sums, self._to_pointer(c, DOUBLE), self._emit_splat(scale, shape.lanes))

    def _emit_product(self, sums: Any, a: Any, b: Any) -> None:
        shape, builder = self.shape, self.builder

        def emit_steps(first: Any, count: int) -> None:
            left = self._offset_pointer(a, first)
            right = self._offset_pointer(b, builder.mul(first, INDEX(shape.tile // self.word_entries)))
            for k in range(count):
                self._emit_step(sums, left, right, k)

        loop_count, remainder = divmod(shape.depth, shape.unroll)
        with cgutils.for_range(builder, INDEX(loop_count)) as loop:
            emit_steps(builder.mul(loop.index, INDEX(shape.unroll)), shape.unroll)
        emit_steps(INDEX(loop_count * shape.unroll), remainder)

    def _emit_step(self, sums: Any, a: Any, b: Any, k: int) -> None:
        shape, builder = self.shape, self.builder
        b_vectors = {}
        for vector in dict.fromkeys(vector for _, vector in sums):
            word = k // self.word_entries * shape.tile + vector * self.vector_words
            right = self._emit_load(b, word, self.vector)
            lane_indices = [lane // 2 * 2 + k % 2 for lane in range(2 * shape.lanes)]
            b_vectors[vector] = self._emit_shuffle(right, lane_indices) if shape.interleave == 2 else right
        for row in dict.fromkeys(row for row, _ in sums):
            scalar = self._emit_load(a, row * shape.tile + k, self.word)
            left = builder.bitcast(self._emit_splat(scalar, self.vector_words), self.vector)
            for vector, right in b_vectors.items():
                builder.store(self._emit_fma(left, right, builder.load(sums[row, vector])), sums[row, vector])

    def _store_sums(self, sums: Any, c: Any, scale: Any) -> None:
        shape, builder = self.shape, self.builder
        for (row, vector), total in sums.items():
            for half in range(1 + shape.low_precision):
                value, word = (
                    builder.load(total),
                    row * shape.interleave * shape.tile + vector * self.vector_words,
                )
                if shape.interleave == 2:
                    value, word = (
                        self._emit_shuffle(value, range(half, 2 * shape.lanes, 2)),
                        word + half * shape.tile,
                    )
                elif shape.low_precision:
                    value = self._emit_shuffle(value, range(half * shape.lanes, (half + 1) * shape.lanes))
                    word += half * shape.lanes
                value = builder.fpext(value, self.doubles) if shape.low_precision else value
                pointer = builder.bitcast(self._offset_pointer(c, word), self.doubles.as_pointer())
                value = self._emit_fma(value, scale, self._emit_load(c, word, self.doubles))
                builder.store(value, pointer, align=8)

    def _to_pointer(self, address: Any, ir_type: Any) -> Any:
        return self.builder.inttoptr(address, ir_type.as_pointer())

    def _offset_pointer(self, pointer: Any, word: Any) -> Any:
        return self.builder.gep(pointer, [INDEX(word) if isinstance(word, int) else word])

    def _emit_load(self, pointer: Any, word: int, ir_type: Any) -> Any:
        return self.builder.load(
            self.builder.bitcast(self._offset_pointer(pointer, word), ir_type.as_pointer()), align=4
        )

    def _emit_shuffle(self, vector: Any, lanes: Any) -> Any:
        return self.builder.shuffle_vector(
            vector, vector, ir.Constant(ir.VectorType(INT, len(lanes)), list(lanes))
        )

    def _emit_splat(self, value: Any, count: int) -> Any:
        undefined = ir.Constant(ir.VectorType(value.type, count), ir.Undefined)
        return self._emit_shuffle(self.builder.insert_element(undefined, value, INT(0)), [0] * count)

    def _emit_fma(self, x: Any, y: Any, z: Any) -> Any:
        name = f"llvm.fmuladd.v{x.type.count}f{64 if x.type.element == DOUBLE else 32}"
        ir_type = ir.FunctionType(x.type, [x.type] * 3)
        function = cgutils.get_or_insert_function(self.builder.module, ir_type, name)
        return self.builder.call(function, [x, y, z])

    def _emit_prefetch(self, pointer: Any) -> None:
        pointer = self.builder.bitcast(pointer, DOUBLE.as_pointer())
        ir_type = ir.FunctionType(ir.VoidType(), [pointer.type, INT, INT, INT])
        function = cgutils.get_or_insert_function(self.builder.module, ir_type, "llvm.prefetch.p0")
        self.builder.call(function, [pointer, INT(0), INT(2), INT(1)])  # for reading, into L2, data
