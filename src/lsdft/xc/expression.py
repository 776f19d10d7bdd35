"""Symbolic expressions of pointwise quantities, with reverse-mode differentiation.

Arithmetic on `Expression` records a graph. Equal subexpressions are one node, and constant factors stay
outside the nodes, so neither costs an operation. The functions of this module also accept plain numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

type Value = Expression | float

ONE = 0  # the node of the constant 1

# The value of each function for numbers and arrays, and its derivative in terms of argument x and value y.
FUNCTIONS: dict[str, tuple[Callable[[Any], Any], Callable[[Value, Value], Value]]] = {
    "reciprocal": (np.reciprocal, lambda x, y: -y * y),
    "sqrt": (np.sqrt, lambda x, y: 0.5 / y),
    "cbrt": (np.cbrt, lambda x, y: y / (3 * x)),
    "exp": (np.exp, lambda x, y: y),
    "expm1": (np.expm1, lambda x, y: y + 1),
    "log": (np.log, lambda x, y: 1 / x),
    "log1p": (np.log1p, lambda x, y: 1 / (1 + x)),
    "atan": (np.arctan, lambda x, y: 1 / (1 + x * x)),
    "step": (lambda x: np.heaviside(x, 0.0), lambda x, y: 0.0),
}


class Node(NamedTuple):
    """A "product" is a b, a "sum" is a + factor b, and a function is f(factor a). `a` and `b` are nodes."""

    operation: str
    a: int = ONE
    b: int = ONE
    factor: float = 1.0


class Graph:
    """Nodes in order of evaluation. `ONE` and the inputs come first."""

    def __init__(self, input_count: int) -> None:
        self.nodes = [Node("input")] * (1 + input_count)
        self.inputs = [Expression(self, 1 + index, 1.0) for index in range(input_count)]
        self._indices: dict[Node, int] = {}

    def add_node(self, node: Node, scale: float = 1.0) -> Expression:
        index = self._indices.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return Expression(self, index, scale)


@dataclass(frozen=True, eq=False, slots=True)
class Expression:
    """The constant `scale`, which is not zero, times the node `index` of `graph`."""

    graph: Graph
    index: int
    scale: float

    def __add__(self, other: Value) -> Value:
        if not isinstance(other, Expression):
            node = Node("sum", self.index, ONE, other / self.scale)
            return self.graph.add_node(node, self.scale) if other else self
        if self.index == other.index:
            return Expression(self.graph, self.index, 1.0) * (self.scale + other.scale)
        first, second = (self, other) if self.index < other.index else (other, self)
        node = Node("sum", first.index, second.index, second.scale / first.scale)
        return self.graph.add_node(node, first.scale)

    def __mul__(self, other: Value) -> Value:
        if not isinstance(other, Expression):
            return Expression(self.graph, self.index, self.scale * other) if other else 0.0
        first, second = sorted((self.index, other.index))
        for x, y in (first, second), (second, first):
            if self.graph.nodes[x] == Node("reciprocal", y):
                return self.scale * other.scale
        return self.graph.add_node(Node("product", first, second), self.scale * other.scale)

    def __radd__(self, other: float) -> Value:
        return self + other

    def __rmul__(self, other: float) -> Value:
        return self * other

    def __neg__(self) -> Value:
        return self * -1.0

    def __sub__(self, other: Value) -> Value:
        return self + -other

    def __rsub__(self, other: Value) -> Value:
        return -self + other

    def __truediv__(self, other: Value) -> Value:
        return self * (1 / other)

    def __rtruediv__(self, other: Value) -> Value:
        return other * self.graph.add_node(Node("reciprocal", self.index), 1 / self.scale)

    def __pow__(self, exponent: int) -> Value:
        """`exponent` is a positive integer."""
        if exponent == 1:
            return self
        half = self ** (exponent // 2)
        return half * half * self if exponent % 2 else half * half


def _define_function(name: str, degree: float | None = None) -> Callable[[Value], Value]:
    """A constant factor is moved out of a function that is homogeneous of `degree`."""

    def apply_function(x: Value) -> Value:
        if not isinstance(x, Expression):
            return float(FUNCTIONS[name][0](x))
        if degree is None:
            return x.graph.add_node(Node(name, x.index, ONE, x.scale))
        return x.graph.add_node(Node(name, x.index, ONE, math.copysign(1, x.scale)), abs(x.scale) ** degree)

    return apply_function


exp, expm1, log, log1p, atan = map(_define_function, ("exp", "expm1", "log", "log1p", "atan"))
sqrt, cbrt = _define_function("sqrt", 1 / 2), _define_function("cbrt", 1 / 3)  # of positive arguments
step = _define_function("step", 0)  # 1 for a positive argument, and else 0


def isolate(x: Value) -> Value:
    """Return a copy of `x`. A partial derivative by the copy holds the other uses of `x` constant."""
    return x.graph.add_node(Node("sum", x.index, ONE, 0.0), x.scale) if isinstance(x, Expression) else x


def select(condition: Value, if_positive: Value, otherwise: Value) -> Value:
    """Both branches are evaluated, so they and their derivatives must be finite everywhere."""
    is_positive = step(condition)
    return is_positive * if_positive + (1 - is_positive) * otherwise


def asinh(x: Value) -> Value:
    """`x` must not be negative."""
    return log1p(x + x * x / (1 + sqrt(1 + x * x)))


def evaluate_polynomial(coefficients: Sequence[Value], x: Value) -> Value:
    """`coefficients` start with the constant term."""
    value: Value = 0.0
    for coefficient in reversed(coefficients):
        value = value * x + coefficient
    return value


def differentiate(value: Value, variables: Sequence[Value]) -> list[Value]:
    """Return the partial derivatives of `value`. `variables` may be inputs or intermediate results."""
    if not isinstance(value, Expression):
        return [0.0] * len(variables)
    graph = value.graph
    adjoints: dict[int, Value] = {value.index: value.scale}
    for index in range(value.index, len(graph.inputs), -1):
        if not (adjoint := adjoints.get(index)):
            continue
        operation, a, b, factor = graph.nodes[index]
        partials: list[tuple[int, Value]]
        if operation == "sum":
            partials = [(a, 1.0), (b, factor)]
        elif operation == "product":
            partials = [(a, Expression(graph, b, 1.0)), (b, Expression(graph, a, 1.0))]
            if a == b:
                partials = [(a, Expression(graph, a, 2.0))]
        else:
            derivative = FUNCTIONS[operation][1](Expression(graph, a, factor), Expression(graph, index, 1.0))
            partials = [(a, factor * derivative)]
        for operand, partial in partials:
            if operand != ONE:
                adjoints[operand] = adjoints.get(operand, 0.0) + adjoint * partial
    return [adjoints.get(x.index, 0.0) / x.scale if isinstance(x, Expression) else 0.0 for x in variables]
