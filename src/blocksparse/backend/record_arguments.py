"""Record arguments: `NamedTuple`s of arrays and scalars, flattened before either compiler sees them.

A parameter `batch` becomes `batch__pairs, batch__left, ...`, so a record has no run-time cost in a kernel.
"""

import ast
import functools
import hashlib
import inspect
import linecache
import textwrap
import types
from typing import Any


def find_record_parameters(function: Any) -> dict[str, Any]:
    """Return the record type of each parameter that is annotated with one."""
    annotations = {
        name: function.__globals__.get(annotation) if isinstance(annotation, str) else annotation
        for name, annotation in function.__annotations__.items()
    }
    return {name: x for name, x in annotations.items() if isinstance(x, type) and hasattr(x, "_fields")}


def flatten_parameters(function: Any) -> Any:
    """Return an equivalent function that has one parameter for each field of its record parameters."""
    records = find_record_parameters(function)
    if not records:
        return function
    code = _compile_flattened_code(function.__code__, tuple((name, x._fields) for name, x in records.items()))
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    return types.FunctionType(code, function.__globals__, function.__name__, None, closure)


class _FieldExpander(ast.NodeTransformer):
    def __init__(self, fields: dict[str, tuple[str, ...]]) -> None:
        self._fields = fields

    def _expand_name(self, name: str) -> list[str]:
        return [f"{name}__{field}" for field in self._fields[name]] if name in self._fields else [name]

    def visit_arg(self, node: ast.arg) -> list[ast.arg]:
        return [ast.arg(name) for name in self._expand_name(node.arg)]

    def visit_Call(self, node: ast.Call) -> ast.AST:
        arguments: list[ast.expr] = []
        for argument in node.args:
            if isinstance(argument, ast.Name):
                arguments += [ast.Name(name, ast.Load()) for name in self._expand_name(argument.id)]
            else:
                arguments.append(argument)
        node.args = arguments
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if not (isinstance(node.value, ast.Name) and node.value.id in self._fields):
            return self.generic_visit(node)
        if node.attr not in self._fields[node.value.id] or not isinstance(node.ctx, ast.Load):
            raise TypeError(f"{ast.unparse(node)} must name a field of the record, and is read-only")
        return ast.Name(f"{node.value.id}__{node.attr}", ast.Load())

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in self._fields:
            raise TypeError(
                f"the record {node.id!r} can only be read by field or passed to a device function"
            )
        return node


@functools.cache
def _compile_flattened_code(
    code: types.CodeType, fields: tuple[tuple[str, tuple[str, ...]], ...]
) -> types.CodeType:
    # `inspect.getsource` would search all loaded modules for the one that defines `code`.
    lines = inspect.getblock(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :])
    definition: Any = ast.parse(textwrap.dedent("".join(lines))).body[0]
    definition.decorator_list, definition.returns = [], None
    body = ast.unparse(_FieldExpander(dict(fields)).visit(definition))
    # The enclosing function keeps the closure variables of the original from becoming globals.
    source = f"def enclose({', '.join(code.co_freevars)}):\n{textwrap.indent(body, '    ')}\n"
    # CuPy's transpiler and Numba's error messages read the source through `linecache`.
    filename = f"{code.co_filename}:{code.co_name}:{hashlib.sha256(source.encode()).hexdigest()[:8]}"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    result = compile(source, filename, "exec")
    for _ in range(2):
        result = next(x for x in result.co_consts if isinstance(x, types.CodeType))
    return result
