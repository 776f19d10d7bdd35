from itertools import product

import numpy as np
import pytest

from blocksparse.backend import set_thread_count
from blocksparse.parallel import SERIAL
from lsdft.grids.uniform.collocation import Collocator, Gaussians
from lsdft.grids.uniform.hierarchy import GridHierarchy
from lsdft.grids.uniform.multigrid import Multigrid
from lsdft.integrals.harmonics import list_monomials
from lsdft.integrals.one_electron.analytic import compute_overlap_matrix
from lsdft.integrals.shell_pairs import PrimitivePairList
from lsdft.settings.tolerances import Tolerances

TIGHT = Tolerances(resolution=1e-12, collocation=1e-14, integration=1e-14)


def make_random_hierarchy(device, rng, cutoff, skew=0.8):
    cell = np.diag(rng.uniform(4, 7, 3)) + rng.normal(scale=skew, size=(3, 3))
    return GridHierarchy(device, SERIAL, cell, cutoff, min_cutoff=1.0)


def get_grid_coordinates(hierarchy):
    return np.indices(hierarchy.finest.shape).reshape(3, -1).T * hierarchy.spacings[0]


@pytest.mark.parametrize(
    ("degree", "skew", "cutoff"),
    [(0, 0.8, 25), (2, 0.8, 25), (3, 0.8, 25), (4, 0.8, 25), (2, 0, 25), (3, 0, 80)],
)
def test_collocation_and_integration_match_direct_sums(device, degree, skew, cutoff):
    """Orthogonal axes have their own traversal, in which the higher cutoff exceeds `TABLE_WIDTH`."""
    rng = np.random.default_rng(degree)
    hierarchy = make_random_hierarchy(device, rng, cutoff, skew)
    centers, exponents = rng.uniform(-3, 9, (4, 3)), rng.uniform(0.8, 3, 4)
    powers = np.array(list_monomials(degree))
    functions = np.zeros((4, np.prod(hierarchy.finest.shape), len(powers)))
    coordinates = get_grid_coordinates(hierarchy)
    for n, image in product(range(4), product(range(-3, 4), repeat=3)):
        u = coordinates - centers[n] % hierarchy.lengths + image * hierarchy.lengths
        gaussian = np.exp(-exponents[n] * ((u @ hierarchy.axes) ** 2).sum(axis=1))
        is_significant = gaussian > 1e-20
        functions[n, is_significant] += gaussian[is_significant, None] * np.prod(
            u[is_significant, None] ** powers, axis=2
        )

    gaussians = Gaussians(degree, *map(device.asarray, (centers, exponents, np.zeros(4, np.uint8))))
    collocator, radii = Collocator(hierarchy), device.asarray(np.sqrt(42 / exponents))
    coefficients, buffer = rng.normal(size=(4, len(powers))), hierarchy.allocate_buffer()
    collocator.add_gaussians(gaussians, radii, device.asarray(coefficients), buffer)
    field = device.to_host(hierarchy.finest.to_real_space(hierarchy.sum_levels(buffer))).ravel()
    np.testing.assert_allclose(field, np.einsum("npm,nm->p", functions, coefficients), rtol=0, atol=1e-11)

    potential = rng.normal(size=hierarchy.finest.shape)
    moments = collocator.compute_moments(
        gaussians,
        radii,
        hierarchy.project_to_levels(hierarchy.finest.to_reciprocal_space(device.asarray(potential))),
    )
    expected = hierarchy.finest.point_volume * np.einsum("npm,p->nm", functions, potential.ravel())
    np.testing.assert_allclose(device.to_host(moments), expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("seed", range(8))
def test_projection_is_the_transpose_of_the_level_sum(device, seed):
    rng = np.random.default_rng(seed)
    hierarchy = make_random_hierarchy(device, rng, cutoff=rng.uniform(10, 100))
    buffer = device.asarray(rng.normal(size=len(hierarchy.allocate_buffer())))
    potential = hierarchy.finest.to_reciprocal_space(device.asarray(rng.normal(size=hierarchy.finest.shape)))
    expected = float(buffer.dot(hierarchy.project_to_levels(potential)))
    assert hierarchy.finest.integrate_product(hierarchy.sum_levels(buffer), potential) == pytest.approx(
        expected, abs=1e-10
    )


@pytest.mark.parametrize("symbols", ["OH2", pytest.param("TiO", marks=pytest.mark.slow)])
def test_density_matches_pyscf_orbitals(
    device, make_skewed_system, make_pyscf_cell, make_random_symmetric, symbols
):
    system = make_skewed_system(symbols)
    pair_list = PrimitivePairList(device, system, 1e-12)
    multigrid = Multigrid(pair_list, 400.0, TIGHT)
    hierarchy, matrix = multigrid.hierarchy, make_random_symmetric(pair_list.pattern, 0)
    density = device.to_host(hierarchy.finest.to_real_space(multigrid.compute_density(matrix))).ravel()[::211]
    orbitals = make_pyscf_cell(system).pbc_eval_gto(
        "GTOval", get_grid_coordinates(hierarchy)[::211] @ hierarchy.axes
    )
    expected = np.einsum("pi,ij,pj->p", orbitals, pair_list.pattern.to_matrix(matrix).toarray(), orbitals)
    np.testing.assert_allclose(density, expected, rtol=0, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("symbols", ["OH2", "TiO"])
def test_tau_matches_pyscf_orbitals(
    device, make_skewed_system, make_pyscf_cell, make_random_symmetric, symbols
):
    system = make_skewed_system(symbols)
    pair_list = PrimitivePairList(device, system, 1e-13)
    multigrid = Multigrid(pair_list, 400.0, TIGHT)
    hierarchy, matrix = multigrid.hierarchy, make_random_symmetric(pair_list.pattern, 0)
    tau = hierarchy.finest.to_real_space(multigrid.compute_density(matrix, for_tau=True))
    points = get_grid_coordinates(hierarchy)[::211] @ hierarchy.axes
    gradients = make_pyscf_cell(system).pbc_eval_gto("GTOval_sph_deriv1", points)[1:]
    expected = (
        np.einsum("kpi,ij,kpj->p", gradients, pair_list.pattern.to_matrix(matrix).toarray(), gradients) / 2
    )
    np.testing.assert_allclose(device.to_host(tau).ravel()[::211], expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("symbols", "basis", "for_tau"),
    [
        ("OH2", "DZVP-GTH", False),
        ("OH2", "SZV-GTH", True),
        *(pytest.param("TiO", "DZVP-MOLOPT-SR-GTH", x, marks=pytest.mark.slow) for x in (False, True)),
    ],
)
def test_integration_is_the_transpose_of_collocation(
    device, make_skewed_system, make_random_symmetric, symbols, basis, for_tau
):
    pair_list = PrimitivePairList(device, make_skewed_system(symbols, basis), 1e-7)
    multigrid = Multigrid(pair_list, 150.0, Tolerances(collocation=1e-14, integration=1e-14))
    hierarchy, matrix = multigrid.hierarchy, make_random_symmetric(pair_list.pattern, 1)
    potential = hierarchy.finest.to_reciprocal_space(
        device.asarray(np.random.default_rng(2).normal(size=hierarchy.finest.shape))
    )
    grid_energy = hierarchy.finest.integrate_product(multigrid.compute_density(matrix, for_tau), potential)
    matrix_energy = pair_list.pattern.compute_product_trace(
        matrix, multigrid.compute_matrix(potential, for_tau)
    )
    assert grid_energy == pytest.approx(matrix_energy, abs=1e-10)


def test_a_constant_potential_gives_the_overlap(device, make_skewed_system):
    pair_list = PrimitivePairList(device, make_skewed_system("OH2"), 1e-12)
    multigrid = Multigrid(pair_list, 700.0, TIGHT)
    potential = multigrid.hierarchy.finest.to_reciprocal_space(
        device.xp.ones(multigrid.hierarchy.finest.shape)
    )
    assert float(abs(multigrid.compute_matrix(potential) - compute_overlap_matrix(pair_list)).max()) < 1e-9


def test_density_does_not_depend_on_the_number_of_threads(cpu, make_skewed_system, make_random_symmetric):
    pair_list = PrimitivePairList(cpu, make_skewed_system("OH2"), 1e-9)
    multigrid, matrix = Multigrid(pair_list, 100.0, Tolerances()), make_random_symmetric(pair_list.pattern, 3)
    densities = []
    try:
        for thread_count in (1, 3, 7):
            set_thread_count(thread_count)
            densities.append(multigrid.compute_density(matrix))
    finally:
        set_thread_count(0)
    np.testing.assert_allclose(densities[1:], [densities[0]] * 2, rtol=0, atol=1e-14)
