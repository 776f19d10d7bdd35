"""Numba's compiler pipeline for kernels, without the work that they do not need."""

from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering, NopythonRewrites
from numba.core.untyped_passes import InlineClosureLikes

UNUSED_PASSES = (InlineClosureLikes, NopythonRewrites)  # kernels have no nested functions or array arithmetic


class _ElementLowering(Lower):
    """Addresses array elements as the GPU does: a negative index does not count from the end."""

    def _get_element_pointer(self, array: Any, index: Any) -> Any:
        """Return None unless `index` selects one element of a C-contiguous `array`."""
        builder, array_type, index_type = self.builder, self.typeof(array.name), self.typeof(index.name)
        is_tuple = isinstance(index_type, types.containers.BaseTuple)
        index_types = index_type.types if is_tuple else [index_type]
        if not (isinstance(array_type, types.Array) and array_type.layout == "C" and array_type.aligned):
            return None
        if len(index_types) != array_type.ndim or not all(isinstance(x, types.Integer) for x in index_types):
            return None
        if any(getattr(x, "literal_value", 0) < 0 for x in index_types):
            raise errors.TypingError("an array index in a kernel must not be negative", self.loc)
        model, fields = self.context.data_model_manager[array_type], self.loadvar(array.name)
        values = self.loadvar(index.name)
        offset = ir.IntType(64)(0)
        for axis, value in enumerate(cgutils.unpack_tuple(builder, values) if is_tuple else [values]):
            value = self.context.cast(builder, value, index_types[axis], types.int64)
            if axis:
                extent = builder.extract_value(fields, [model.get_field_position("shape"), axis])
                value = builder.add(builder.mul(offset, extent), value)
            offset = value
        return builder.gep(model.get(builder, fields, "data"), [offset], inbounds=True)

    def lower_getitem(self, result_type: Any, expression: Any, array: Any, index: Any, signature: Any) -> Any:
        if (pointer := self._get_element_pointer(array, index)) is None:
            return super().lower_getitem(result_type, expression, array, index, signature)
        dtype = self.typeof(array.name).dtype
        value = self.context.unpack_value(self.builder, dtype, pointer)
        return self.context.cast(self.builder, value, dtype, result_type)

    def lower_setitem(self, array: Any, index: Any, source: Any, signature: Any) -> Any:
        if (pointer := self._get_element_pointer(array, index)) is None:
            return super().lower_setitem(array, index, source, signature)
        dtype = self.typeof(array.name).dtype
        value = self.context.cast(self.builder, self.loadvar(source.name), self.typeof(source.name), dtype)
        return self.context.pack_value(self.builder, dtype, value, pointer)


@register_pass(mutates_CFG=True, analysis_only=False)
class _KernelLowering(NativeLowering):
    _name = "kernel_lowering"
    lowering_class = _ElementLowering


class _InlinedLibrary(JITCodeLibrary):
    """LLVM IR that is only linked into its callers. They optimize it, and generate its machine code."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class KernelCompiler(CompilerBase):
    """The `pipeline_class` of a function that Python calls."""

    library_class = JITCodeLibrary

    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.library = self.library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        pipeline = DefaultPassBuilder.define_nopython_pipeline(state)
        pipeline.passes = [
            (_KernelLowering if step is NativeLowering else step, description)
            for step, description in pipeline.passes
            if step not in UNUSED_PASSES
        ]
        pipeline.finalize()
        return [pipeline]


class InlineCompiler(KernelCompiler):
    """The `pipeline_class` of a function that only compiled code calls."""

    library_class = _InlinedLibrary
