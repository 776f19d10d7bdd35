"""The primitive pairs of the working basis, sorted into classes, and their Schwarz bounds."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cache
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import NDArray

from blocksparse import is_in_checkerboard
from blocksparse.backend import Device, DeviceArray, HostArray, get_array_device
from blocksparse.parallel import SERIAL
from lsdft.integrals.harmonics import integrate_gaussian_monomials, list_monomials, tabulate_parities
from lsdft.integrals.primitives import get_primitives
from lsdft.integrals.shell_pairs import PrimitivePairTable, tabulate_primitive_pairs
from lsdft.integrals.two_electron import hermite
from lsdft.integrals.two_electron.hermite import AngularMomenta
from lsdft.integrals.two_electron.operators import TWO_BY_ROOT_PI
from lsdft.integrals.two_electron.working_basis import WorkingBasis, list_working_shells
from lsdft.system.neighbor_list import find_neighbours
from lsdft.system.structure import System

# The Schwarz bound of an s-type product is 0.9 charge exponent^(1/4). The margin covers the other classes.
SCHWARZ_EXPONENT_POWER = 0.25
SCHWARZ_MARGIN = 4 * np.pi


@dataclass(frozen=True)
class GaussianProducts:
    """The products of one class. With its transpose, each counts once in a sum over both functions.

    The columns of `atoms`, `shells` and `exponents` are the two Gaussians, and `vectors` point from the first
    to the second. `weights` times the Hermite coefficients are those of Hermite Gaussians of unit charge.
    Products of the same two shells and periodic images have the same value of `pair_keys`.
    """

    atoms: DeviceArray
    shells: DeviceArray
    exponents: DeviceArray
    vectors: DeviceArray
    weights: DeviceArray
    pair_keys: DeviceArray

    def __getitem__(self, indices: DeviceArray) -> "GaussianProducts":
        return GaussianProducts(*(getattr(self, field.name)[indices] for field in fields(self)))

    def compute_coefficients(self, angular_momenta: AngularMomenta, derivatives: bool = False) -> DeviceArray:
        first, second = self.exponents.T
        result = hermite.compute_coefficients(angular_momenta, first, second, self.vectors, derivatives)
        result *= self.weights[:, None]
        return result


def tabulate_products(device: Device, system: System, threshold: float) -> PrimitivePairTable:
    """Return the distances within which the Schwarz bounds of products may exceed `threshold`."""
    # With each shell as a separate set, a primitive has one angular momentum and one coefficient.
    kinds = list_working_shells(system)
    primitives = get_primitives(tuple((shell,) for shells in kinds for shell in shells))
    eps = threshold / SCHWARZ_MARGIN
    return tabulate_primitive_pairs(device, primitives, tuple(map(len, kinds)), eps, SCHWARZ_EXPONENT_POWER)


def find_products(
    device: Device,
    system: System,
    basis: WorkingBasis,
    threshold: float,
    first_atoms: HostArray | None = None,
) -> Iterator[tuple[AngularMomenta, GaussianProducts]]:
    """Yield, for each class, all products whose Schwarz bound may exceed `threshold`, on every rank.

    With `first_atoms`, only those whose first Gaussian is on one of them.
    """
    table = tabulate_products(device, system, threshold)
    xp, shell_counts, primitives = device.xp, tuple(map(len, basis.shells)), table.primitives
    neighbors = find_neighbours(
        device, replace(system, ranks=SERIAL), table.kind_cutoffs, first_atoms=first_atoms
    )
    atom_pairs = xp.stack([neighbors.first, neighbors.second], axis=1).astype(np.int64)
    kinds, vectors = device.asarray(system.kind_of_atom), neighbors.vectors
    kind_pairs = kinds[atom_pairs[:, 0]] * len(shell_counts) + kinds[atom_pairs[:, 1]]
    squared_distances = (vectors * vectors).sum(axis=1)
    shell_in_atom = np.concatenate([np.arange(count) for count in shell_counts])[primitives.set_of_primitive]
    coefficients = [primitives.list_shells(index)[0][2] for index in range(len(primitives.exponents))]
    for lb, la in sorted(combinations_with_replacement(np.unique(primitives.degrees).tolist(), 2), key=max):
        # Of a product and its transpose, keep one, which has the higher angular momentum first.
        mask = (primitives.degrees[table.left] == la) & (primitives.degrees[table.right] == lb)
        if not table.cutoffs[mask].any():
            continue
        pairs, left, right = table.select_pairs(device, mask, kind_pairs, xp.sqrt(squared_distances))
        if not len(pairs):
            continue
        atoms, r2, indices = atom_pairs[pairs], squared_distances[pairs], xp.stack([left, right], axis=1)
        local_shells, exponents = (
            device.upload_constant(x)[indices] for x in (shell_in_atom, primitives.exponents)
        )
        shells, p = device.asarray(basis.atom_shell_offsets)[atoms] + local_shells, exponents.sum(axis=1)
        diagonal_factors = xp.where(r2 > 0, 0.5, (left > right) + 0.5 * (left == right))
        factors = xp.where(shells[:, 0] != shells[:, 1], 1.0, diagonal_factors)
        if la == lb:
            factors *= is_in_checkerboard(shells[:, 0], shells[:, 1])
        weights = factors * device.upload_constant(coefficients)[indices].prod(axis=1) * (np.pi / p) ** 1.5
        weights *= xp.exp(-exponents.prod(axis=1) / p * r2)
        pair_keys = (pairs * max(shell_counts) + local_shells[:, 0]) * max(shell_counts) + local_shells[:, 1]
        products = GaussianProducts(atoms, shells, exponents, vectors[pairs], weights, pair_keys)
        yield (la, lb), products[xp.flatnonzero(factors)]


@cache
def _tabulate_self_interactions(degree: int) -> NDArray[np.float64]:
    """Return the Coulomb integrals of Hermite Gaussians on one center, for a reduced exponent of 1."""
    powers = np.array(list_monomials(degree))
    sums = powers[:, None] + powers[None]
    n, moments = sums.sum(axis=2) // 2, integrate_gaussian_monomials(sums) / np.pi**1.5
    return TWO_BY_ROOT_PI * moments * (-4.0) ** n / (2 * n + 1) * tabulate_parities(degree)


def compute_schwarz_bounds(
    angular_momenta: AngularMomenta, coefficients: DeviceArray, inverse_exponents: DeviceArray
) -> DeviceArray:
    """Return the square root of the largest (ab|ab) of each product."""
    device, degree = get_array_device(coefficients), sum(angular_momenta)
    layout = hermite.get_layout(angular_momenta)
    orders = np.array(list_monomials(degree)).sum(axis=1)[layout.hermites]
    scales = (2 * inverse_exponents[:, None]) ** device.asarray(-orders / 2 - 0.25)
    dense = device.xp.zeros((len(coefficients), layout.product_count, layout.hermite_count))
    dense[:, device.asarray(layout.products), device.asarray(layout.hermites)] = coefficients * scales
    rows = dense.reshape(-1, layout.hermite_count)
    rows *= rows @ device.asarray(_tabulate_self_interactions(degree))
    return abs(dense.sum(axis=2)).max(axis=1) ** 0.5
