from types import SimpleNamespace

import numpy as np
from ase.build import bulk

from lsdft.integrals.matrix import AOMatrix
from lsdft.integrals.shell_pairs import PrimitivePairList
from lsdft.scf.groups import PackedBlocking, find_groups
from lsdft.settings.options import Settings
from lsdft.system.structure import System


def test_molecules_are_found_in_any_order_and_across_the_boundary(device, water):
    atoms = water.repeat(2)
    order = np.random.default_rng(0).permutation(len(atoms))
    labels = find_groups(device, System.from_atoms(atoms[order], Settings()))
    molecule_labels = labels[np.argsort(order)].reshape(-1, 3)
    assert (molecule_labels == molecule_labels[:, :1]).all()
    assert sorted(molecule_labels[:, 0]) == list(range(8))


def test_a_crystal_is_partitioned_into_groups_that_fit_a_tile(device, make_random_symmetric):
    system = System.from_atoms(bulk("Si", cubic=True), Settings())
    pattern = PrimitivePairList(device, system, 1e-3).pattern
    blocking, packed = PackedBlocking(system, pattern, 0.0), make_random_symmetric(pattern, 0)
    assert blocking.sizes.max() == 26
    matrix = blocking.to_block_matrix(AOMatrix(pattern, packed))
    expected = np.linalg.eigvalsh(pattern.to_matrix(packed).toarray())
    np.testing.assert_allclose(np.linalg.eigvalsh(matrix.toarray()), expected, atol=1e-11)
    discretization = SimpleNamespace(pattern=pattern, is_long_ranged=False)
    assert bool((blocking.to_ao_matrix(matrix, discretization, 1.0).to_packed() == packed).all())
