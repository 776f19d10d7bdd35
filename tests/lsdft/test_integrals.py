import numpy as np
import pytest
from ase import Atoms
from ase.neighborlist import primitive_neighbor_list
from scipy.special import sph_harm_y

from lsdft.integrals.harmonics import (
    compute_solid_harmonics,
    get_monomial_index,
    integrate_gaussian_monomials,
    list_monomials,
    list_shift_steps,
)
from lsdft.integrals.one_electron.analytic import compute_overlap_matrix
from lsdft.integrals.shell_pairs import PAIRS_PER_BATCH, PrimitivePairList
from lsdft.settings.options import Settings
from lsdft.system.neighbor_list import find_neighbours
from lsdft.system.structure import System
from lsdft.terms.kinetic import Kinetic
from lsdft.terms.pseudo_local import PseudoLocal
from lsdft.terms.pseudo_nonlocal import PseudoNonlocal


def evaluate_monomials(points, degree):
    return np.prod(points[:, None, :] ** np.array(list_monomials(degree)), axis=2)


def test_monomial_index_follows_the_listed_order():
    assert [get_monomial_index(*powers) for powers in list_monomials(8)] == list(range(165))


@pytest.mark.parametrize("degree", range(6))
def test_shift_steps_move_the_origin(degree):
    rng = np.random.default_rng(degree)
    points, shift = rng.normal(size=(20, 3)), rng.normal(size=3)
    coefficients = rng.normal(size=len(list_monomials(degree)))
    expected = evaluate_monomials(points + shift, degree) @ coefficients
    for lower, higher, axis in list_shift_steps(degree):
        coefficients[lower] += shift[axis] * coefficients[higher]
    np.testing.assert_allclose(evaluate_monomials(points, degree) @ coefficients, expected, rtol=1e-11)


@pytest.mark.parametrize("angular_momentum", range(5))
@pytest.mark.parametrize("radial_power", [0, 2])
def test_solid_harmonics_on_skewed_axes_match_scipy(angular_momentum, radial_power):
    rng = np.random.default_rng(angular_momentum)
    axes, coordinates = rng.normal(size=(3, 3)), rng.normal(size=(30, 3))
    x, y, z = (coordinates @ axes).T
    r, degree = np.sqrt(x * x + y * y + z * z), angular_momentum + 2 * radial_power
    values = (
        compute_solid_harmonics(angular_momentum, radial_power, axes)
        @ evaluate_monomials(coordinates, degree).T
    )
    orders = [1, -1, 0] if angular_momentum == 1 else range(-angular_momentum, angular_momentum + 1)
    for value, m in zip(values, orders, strict=True):
        harmonic = (-1) ** abs(m) * sph_harm_y(angular_momentum, abs(m), np.arccos(z / r), np.arctan2(y, x))
        expected = (harmonic.imag if m < 0 else harmonic.real) * (np.sqrt(2) if m else 1)
        np.testing.assert_allclose(value / r**degree, expected, atol=1e-10)


@pytest.mark.parametrize("seed", range(6))
def test_neighbor_list_matches_ase(device, seed):
    rng = np.random.default_rng(seed)
    cell = np.diag(rng.uniform(3, 16, 3)) + rng.normal(size=(3, 3))
    atoms = Atoms("H25O15", scaled_positions=rng.uniform(-1, 2, (40, 3)), cell=cell, pbc=True)
    system = System.from_atoms(atoms, Settings())
    radii = rng.uniform(1, 7, 2)
    neighbors = find_neighbours(device, system, np.add.outer(radii, radii))
    expected = primitive_neighbor_list(
        "ijD", [True] * 3, system.cell, system.positions, radii[system.kind_of_atom], self_interaction=True
    )

    def sort_rows(*columns):
        table = np.column_stack([device.to_host(column) for column in columns])
        return table[np.lexsort(table.round(6).T)]

    np.testing.assert_allclose(
        sort_rows(neighbors.first, neighbors.second, neighbors.vectors), sort_rows(*expected), atol=1e-10
    )


@pytest.mark.parametrize(
    ("symbols", "basis", "scale"),
    [
        ("TiOH", "DZVP-MOLOPT-SR-GTH", 1.0),  # f functions, two projectors a channel
        ("GaLi", "SZV-MOLOPT-SR-GTH", 1.5),  # three projectors, four local coefficients
        ("SiO", "TZV2P-GTH", 1.2),  # shells that do not share their exponents
        pytest.param("CeO", "DZVP-MOLOPT-SR-GTH", 1.5, marks=pytest.mark.slow),  # g functions, f projectors
    ],
)
def test_analytic_integrals_match_pyscf(device, make_skewed_system, make_pyscf_cell, symbols, basis, scale):
    system = make_skewed_system(symbols, basis, scale)
    cell = make_pyscf_cell(system, basis)
    from pyscf.pbc.gto.pseudo import pp_int

    primitive_pairs = PrimitivePairList(device, system, eps=1e-13)
    for name, actual, expected in [
        ("overlap", compute_overlap_matrix(primitive_pairs), cell.pbc_intor("int1e_ovlp")),
        ("kinetic", Kinetic(primitive_pairs).matrix.to_packed(), cell.pbc_intor("int1e_kin")),
        ("local", PseudoLocal(primitive_pairs).matrix.to_packed(), pp_int.get_pp_loc_part2(cell)),
        ("nonlocal", PseudoNonlocal(primitive_pairs).matrix.to_packed(), pp_int.get_pp_nl(cell)),
    ]:
        dense = primitive_pairs.pattern.to_matrix(actual).toarray()
        np.testing.assert_allclose(dense, expected, rtol=0, atol=1e-9, err_msg=name)


def test_batches_of_any_size_give_the_same_matrix(device, make_skewed_system, monkeypatch):
    system = make_skewed_system("OH2")
    expected = compute_overlap_matrix(PrimitivePairList(device, system, 1e-9))
    monkeypatch.setitem(PAIRS_PER_BATCH, device.name, 37)
    actual = compute_overlap_matrix(PrimitivePairList(device, system, 1e-9))
    np.testing.assert_allclose(device.to_host(actual), device.to_host(expected), rtol=0, atol=1e-13)


def test_work_grows_linearly_with_the_cell(device, water):
    def count_work_per_molecule(repeat):
        primitive_pairs = PrimitivePairList(device, System.from_atoms(water.repeat(repeat), Settings()), 1e-5)
        return np.array([primitive_pairs.pattern.size, sum(map(len, primitive_pairs.batches))]) / repeat**3

    np.testing.assert_allclose(count_work_per_molecule(8), count_work_per_molecule(6), rtol=0.02)


def test_traces_match_dense_algebra(device, make_skewed_system, make_random_symmetric):
    system = make_skewed_system("OH2")
    pattern = PrimitivePairList(device, system, 1e-9).pattern
    left, right = make_random_symmetric(pattern, 1), make_random_symmetric(pattern, 2)
    diagonal = np.diag(pattern.to_matrix(left).toarray() @ pattern.to_matrix(right).toarray())
    assert pattern.compute_product_trace(left, right) == pytest.approx(diagonal.sum(), abs=1e-11)
    np.testing.assert_allclose(
        pattern.compute_atom_traces(left, right), np.add.reduceat(diagonal, [0, 13, 18])
    )


def test_a_shell_that_repeats_an_exponent_has_unit_norm(device, tmp_path):
    path = tmp_path / "basis"
    path.write_text("H TWICE-GTH\n1\n1 0 0 3 1\n1.2 0.3\n1.2 0.2\n0.4 0.6\n")
    atom = Atoms("H", cell=[12] * 3, pbc=True)
    system = System.from_atoms(atom, Settings(basis="TWICE-GTH", basis_file=path))
    assert device.to_host(compute_overlap_matrix(PrimitivePairList(device, system, 1e-12))) == pytest.approx(
        [1], abs=1e-10
    )


def test_gaussian_monomial_integrals_match_quadrature():
    powers, (nodes, weights) = np.array(list_monomials(6)), np.polynomial.hermite.hermgauss(8)
    expected = (nodes ** powers[:, :, None] @ weights).prod(axis=1)
    np.testing.assert_allclose(integrate_gaussian_monomials(powers), expected, rtol=0, atol=1e-13)
