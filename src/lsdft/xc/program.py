"""Straight-line programs of pointwise operations, and their execution in one pass over the arrays."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from lsdft.xc.expression import FUNCTIONS, ONE, Expression, Graph, Value

MIN_INTERPRETED_SIZE = 4096  # NumPy evaluates the radial grids of atoms, so a GPU run compiles no interpreter
C_EXPRESSIONS = {"reciprocal": "1 / ({})", "step": "{} > 0"}  # the other functions have their names in C


class Instruction(NamedTuple):
    """`target` = `operation`(k a b + m c), where `a`, `b` and `c` are registers. "fma" is the identity."""

    operation: str
    target: int
    a: int
    b: int = ONE
    c: int = ONE
    k: float = 1.0
    m: float = 0.0


def _select_instructions(graph: Graph, outputs: Sequence[Value]) -> list[Instruction]:
    """Return instructions whose registers are nodes, with one more for each output at the end."""
    nodes, first_index = graph.nodes, 1 + len(graph.inputs)
    terms = [(x.index, x.scale) if isinstance(x, Expression) else (ONE, x) for x in outputs]
    use_counts = Counter(index for index, _ in terms)
    for index in reversed(range(first_index, len(nodes))):
        if use_counts[index]:
            use_counts.update((nodes[index].a, nodes[index].b))

    def absorb_product(index: int) -> tuple[int, int]:
        """Return the factors of a node. A product with a single use gets no instruction of its own."""
        if nodes[index].operation != "product" or use_counts[index] > 1:
            return index, ONE
        use_counts[index] = 0
        return nodes[index].a, nodes[index].b

    instructions = [
        Instruction("fma", len(nodes) + offset, *absorb_product(index), k=scale)
        for offset, (index, scale) in enumerate(terms)
    ][::-1]
    for index in reversed(range(first_index, len(nodes))):
        if not use_counts[index]:
            continue
        operation, a, b, factor = nodes[index]
        if operation == "product":
            instructions.append(Instruction("fma", index, a, b))
        elif operation != "sum":
            instructions.append(Instruction(operation, index, a, k=factor))
        elif (factors := absorb_product(b))[1] != ONE:
            instructions.append(Instruction("fma", index, *factors, a, factor, 1.0))
        else:
            instructions.append(Instruction("fma", index, *absorb_product(a), b, 1.0, factor))
    return instructions[::-1]


def _allocate_registers(instructions: list[Instruction], input_count: int) -> list[Instruction]:
    """Reuse the registers of dead values. A target is never an operand, which lets the CPU vectorize."""
    last_uses = {node: index for index, x in enumerate(instructions) for node in (x.a, x.b, x.c)}
    registers, register_count = {node: node for node in range(1 + input_count)}, 1 + input_count
    free_registers: list[int] = []
    allocated = []
    for index, x in enumerate(instructions):
        if not free_registers:
            free_registers, register_count = [register_count], register_count + 1
        registers[x.target] = free_registers.pop()
        allocated.append(
            x._replace(target=registers[x.target], a=registers[x.a], b=registers[x.b], c=registers[x.c])
        )
        free_registers += [registers[n] for n in sorted({x.a, x.b, x.c} - {ONE}) if last_uses[n] == index]
    return allocated


class Program:
    """Evaluates `outputs` from arrays with the values of the inputs of `graph`."""

    def __init__(self, graph: Graph, outputs: Sequence[Value]) -> None:
        self._input_count, self._output_count = len(graph.inputs), len(outputs)
        self.instructions = _allocate_registers(_select_instructions(graph, outputs), len(graph.inputs))
        self._output_registers = [x.target for x in self.instructions[-len(outputs) :]]
        self._register_count = 1 + max(x.target for x in self.instructions)

    def evaluate(self, xp: Any, inputs: Sequence[Any]) -> list[Any]:
        """`inputs` are float64 arrays of `xp` with one shape. The results are new arrays."""
        if xp is not np:
            return list(_create_gpu_kernel(xp, self)(*inputs))
        if inputs[0].size < MIN_INTERPRETED_SIZE:
            return self._evaluate_with_numpy(inputs)
        from lsdft.xc.interpreter import BLOCK_SIZE, run_instructions  # it imports Numba

        outputs = np.empty((self._output_count, *inputs[0].shape))
        stacked = np.stack(inputs, dtype=np.float64).reshape(len(inputs), -1)
        registers = np.ones((self._register_count + 1) * BLOCK_SIZE + 8)
        registers = registers[-registers.ctypes.data % 64 // 8 :][
            : len(registers) - 8
        ]  # aligned to cache lines
        run_instructions(
            *self._tables, stacked, outputs.reshape(len(outputs), -1), registers.reshape(-1, BLOCK_SIZE)
        )
        return list(outputs)

    def _evaluate_with_numpy(self, inputs: Sequence[Any]) -> list[Any]:
        registers = dict(enumerate([1.0, *inputs]))
        for operation, target, a, b, c, k, m in self.instructions:
            value = registers[a] if b == ONE else registers[a] * registers[b]
            value = value if k == 1 else k * value
            value = value + m * registers[c] if m else value
            registers[target] = value if operation == "fma" else FUNCTIONS[operation][0](value)
        return [np.full(inputs[0].shape, registers[index]) for index in self._output_registers]

    @cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        from lsdft.xc.interpreter import OPCODES

        instructions, scratch = [], self._register_count
        for x in self.instructions:
            if x.operation == "cbrt":
                instructions.append(x._replace(operation="log", target=scratch))
                x = Instruction("exp", x.target, scratch, k=1 / 3)
            instructions.append(x)
        codes = [(OPCODES.index(x.operation), *x[1:5]) for x in instructions]
        return np.array(codes, np.uint32), np.array([x[5:] for x in instructions], np.float64)

    def generate_cuda(self) -> tuple[str, str, str]:
        """Return the input parameters, output parameters and body of an elementwise kernel."""
        lines = [f"double r[{self._register_count}];", f"r[{ONE}] = 1;"]
        lines += [f"r[{1 + index}] = input{index};" for index in range(self._input_count)]
        for operation, target, a, b, c, k, m in self.instructions:
            value = f"{float(k)!r} * r[{a}] * r[{b}]" + (f" + {float(m)!r} * r[{c}]" if m else "")
            if operation != "fma":
                value = C_EXPRESSIONS.get(operation, operation + "({})").format(value)
            lines.append(f"r[{target}] = {value};")
        lines += [f"output{index} = r[{register}];" for index, register in enumerate(self._output_registers)]
        inputs = ", ".join(f"float64 input{index}" for index in range(self._input_count))
        outputs = ", ".join(f"float64 output{index}" for index in range(self._output_count))
        return inputs, outputs, "\n".join(lines)


@cache
def _create_gpu_kernel(xp: Any, program: Program) -> Any:
    return xp.ElementwiseKernel(*program.generate_cuda(), "evaluate_xc")
