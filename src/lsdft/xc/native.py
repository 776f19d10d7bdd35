"""The built-in functionals, with derivatives by automatic differentiation. They have libxc's names."""

from functools import cache, partial

from lsdft.xc.correlation import CORRELATION_ENERGIES
from lsdft.xc.exchange import ENHANCEMENT_FACTORS, compute_exchange
from lsdft.xc.expression import Graph, Value, differentiate
from lsdft.xc.program import Program
from lsdft.xc.separated_exchange import SEPARATED_FACTORS
from lsdft.xc.variables import SpinDensity

type Components = tuple[tuple[str, float], ...]  # names, such as gga_x_ityh(0.33), and their weights

NATIVE_NAMES = frozenset([*ENHANCEMENT_FACTORS, *SEPARATED_FACTORS, *CORRELATION_ENERGIES])


def split_parameter(component: str) -> tuple[str, float | None]:
    """Return the name of `component`, and the range parameter in its parentheses."""
    name, _, parameter = component.partition("(")
    return name, float(parameter[:-1]) if parameter else None


@cache
def build_program(components: Components, density_count: int, sigma_count: int, tau_count: int) -> Program:
    """Return the program from densities, sigmas and taus to the energy per volume and its derivatives."""
    graph, first_tau = Graph(density_count + sigma_count + tau_count), density_count + sigma_count
    inputs = graph.inputs
    point = SpinDensity.from_channels(
        inputs[:density_count], inputs[density_count:first_tau], inputs[first_tau:]
    )
    energy: Value = 0.0
    for component, weight in components:
        name, parameter = split_parameter(component)
        if name in SEPARATED_FACTORS:
            energy += weight * compute_exchange(partial(SEPARATED_FACTORS[name], parameter), point)
        elif name in ENHANCEMENT_FACTORS:
            energy += weight * compute_exchange(ENHANCEMENT_FACTORS[name], point)
        else:
            energy += weight * point.total.n * CORRELATION_ENERGIES[name](point)
    return Program(graph, [energy, *differentiate(energy, inputs)])
