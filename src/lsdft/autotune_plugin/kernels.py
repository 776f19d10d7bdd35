"""The tuning tasks of collocation, integration and the two-electron integrals."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from ase.units import Bohr

from blocksparse import tuning_table
from blocksparse.backend import Device, DeviceArray
from lsdft.autotune_plugin.structure import Structure, compute_first_step
from lsdft.grids.uniform import collocation
from lsdft.integrals.two_electron import parameters as two_electron
from lsdft.integrals.two_electron.coulomb_engine import CoulombEngine
from lsdft.integrals.two_electron.pairs import ShellPairs
from lsdft.terms import coulomb
from lsdft.terms.exchange import Exchange
from lsdft.xc.functionals import ExchangeMixing, get_functional

GRID_TOLERANCE = 1e-11  # relative to the largest entry; only the order of the sums changes
TWO_ELECTRON_TOLERANCE = 1e-5  # likewise; the bins change which quartets are screened


def list_tasks(device: Device, structure: Structure | None) -> list[tuning_table.TuningTask]:
    """Return the tasks of the kernels that a calculation on `structure` uses."""
    if structure is None:
        return []
    tasks, system = [], structure.system
    make_task = partial(tuning_table.TuningTask, workload=structure.name)
    if not system.is_all_electron:
        max_degree = 2 * max(shell.angular_momentum for kind in system.kinds for shell in kind.shells)
        for is_adjoint, name in enumerate(collocation.KERNEL_NAMES):
            tasks.append(
                make_task(
                    name,
                    collocation.GridParameters(),
                    partial(_build_grid_workload, structure, device, bool(is_adjoint)),
                    compile_kernels=partial(
                        collocation.compile_kernels, device, max_degree, bool(is_adjoint)
                    ),
                )
            )
    if system.is_all_electron or get_functional(structure.settings.xc).exact_exchange:
        tasks.append(
            make_task(
                two_electron.KERNEL_NAME,
                two_electron.TwoElectronParameters(),
                partial(_build_two_electron_workload, structure, device),
                two_electron.get_tuning_shape(system),
                is_feasible=None if system.is_all_electron else two_electron.has_default_coulomb_parameters,
            )
        )
    return tasks


def _make_workload(
    kernel: str, default: Any, compute: Callable[[Any], DeviceArray], tolerance: float
) -> tuning_table.Workload:
    def run_kernels(parameters: Any) -> DeviceArray:
        with tuning_table.override_parameters(kernel, parameters):
            return compute(parameters)

    expected = run_kernels(default)
    bound = tolerance * float(abs(expected).max())
    return tuning_table.Workload(run_kernels, lambda actual: float(abs(actual - expected).max()) / bound)


def _build_grid_workload(structure: Structure, device: Device, is_adjoint: bool) -> tuning_table.Workload:
    step = compute_first_step(structure, device)
    multigrid, matrix = step.discretization.get_multigrid(), step.density_matrix.to_packed()
    density = multigrid.compute_density(matrix)  # also serves as a potential

    def compute_result(_: Any) -> DeviceArray:
        return multigrid.compute_matrix(density) if is_adjoint else multigrid.compute_density(matrix)

    kernel = collocation.KERNEL_NAMES[is_adjoint]
    return _make_workload(kernel, collocation.GridParameters(), compute_result, GRID_TOLERANCE)


def _build_two_electron_workload(structure: Structure, device: Device) -> tuning_table.Workload:
    step = compute_first_step(structure, device)
    discretization, system, density = step.discretization, step.discretization.system, step.density_matrix
    density = discretization.from_block_matrix(density.to_block_matrix())
    radius = step.truncation_radius and step.truncation_radius / Bohr
    mixing = get_functional(structure.settings.xc).exchange_mixing or ExchangeMixing(1.0, 1.0)

    @lru_cache(8)  # an SCF builds these once, so they are outside the timed runs
    def build_integrals(_: Any) -> tuple[CoulombEngine | None, Exchange]:
        if not system.is_all_electron:
            return None, Exchange(discretization, mixing, radius)
        pairs = ShellPairs(device, system)
        engine = CoulombEngine(pairs, discretization.pattern, discretization.is_dense)
        return engine, Exchange(discretization, mixing, radius, pairs)

    def compute_matrix(parameters: Any) -> DeviceArray:
        engine, exchange = build_integrals(parameters)
        matrix = exchange.compute_matrix(density)
        if engine:
            sources = engine.expand_density(engine.sum_densities([density]))
            matrix += engine.compute_matrix(sources, coulomb.THRESHOLD)
        return matrix.to_packed()

    default = two_electron.TwoElectronParameters()
    return _make_workload(two_electron.KERNEL_NAME, default, compute_matrix, TWO_ELECTRON_TOLERANCE)
