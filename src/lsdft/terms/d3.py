"""The D3 dispersion energy and its derivatives, in linear time and bounded memory.

Grimme, Antony, Ehrlich and Krieg, J. Chem. Phys. 132, 154104 (2010). The rational damping is that of
Grimme, Ehrlich and Goerigk, J. Comput. Chem. 32, 1456 (2011).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from ase.stress import voigt_6_to_full_3x3_stress

from blocksparse.backend import LANES, Device, DeviceArray, exp, kernel, log, sqrt, team_sum
from lsdft.system.derivatives import Derivatives
from lsdft.system.dispersion_parameters import (
    D3_COORDINATION_CUTOFF,
    THREE_BODY_CUTOFF,
    D3Damping,
    load_d3_references,
)
from lsdft.system.neighbor_list import BYTES_PER_NEIGHBOUR, Neighbours, iterate_neighbours
from lsdft.system.structure import System

COUNTING_STEEPNESS = 16.0  # k1
WEIGHT_EXPONENT = 4.0  # k3
THREE_BODY_RADIUS_SCALE = 4 / 3
THREE_BODY_EXPONENT = 16 / 3  # of the damping, per side of a triangle
MIN_DISTANCE_SQUARED = 1e-12  # a neighbour list pairs each atom with itself
# A triangle is listed at its lowest vertex along this direction, to which no lattice vector is normal.
ORDERING_DIRECTION = np.array([1.0, np.sqrt(2), np.pi])
MIN_HEIGHT = 1e-12  # along that direction, which excludes the atom itself
MAX_BATCH_BYTES = {"cpu": 1 << 29, "gpu": 1 << 30}  # several hundred atoms, to occupy all threads
# For the list of the previous batch too, and for the temporaries of the three-body term.
BYTES_PER_PAIR, BYTES_PER_TRIANGLE_SIDE = 2 * (BYTES_PER_NEIGHBOUR + 8), 256


class _PairList(NamedTuple):
    """Team k has the pairs `offsets[k]:offsets[k + 1]`, whose first atom is `start + k`."""

    start: int
    offsets: DeviceArray
    second: DeviceArray
    vectors: DeviceArray


class _Coefficients(NamedTuple):
    """C6 of atoms i and j is `projections[i, elements[j]] @ weights[j]`. Slopes are by coordination."""

    elements: DeviceArray
    weights: DeviceArray
    weight_slopes: DeviceArray
    projections: DeviceArray
    projection_slopes: DeviceArray


class _PairDamping(NamedTuple):
    """The arrays are over pairs of elements. The radii are squared."""

    is_rational: bool
    s6: float
    c8_factors: DeviceArray
    c6_radii: DeviceArray
    c8_radii: DeviceArray
    cutoff: float
    switching_width: float


class _TriangleSides(NamedTuple):
    """The sides that leave each triangle's lowest vertex. `radii` are raised to `THREE_BODY_EXPONENT`."""

    elements: DeviceArray
    c6: DeviceArray
    radii: DeviceArray
    weights: DeviceArray
    weight_slopes: DeviceArray
    sums: DeviceArray  # the gradient, the energy, and the slope through the opposite sides


@kernel(lanes=128)
def _count_neighbours(
    team: int,
    lane: int,
    pairs: _PairList,
    radii: DeviceArray,
    slopes: DeviceArray,
    factors: DeviceArray,
    counts: DeviceArray,
) -> None:
    """Store the coordination numbers or, unless `slopes` is empty, each pair's (dE/dr) / r through them."""
    i, total = pairs.start + team, 0.0
    for pair in range(pairs.offsets[team] + lane, pairs.offsets[team + 1], LANES):
        j, factor = pairs.second[pair], 0.0
        x, y, z = pairs.vectors[pair, 0], pairs.vectors[pair, 1], pairs.vectors[pair, 2]
        r2 = x * x + y * y + z * z
        if r2 > MIN_DISTANCE_SQUARED:
            ratio = (radii[i] + radii[j]) / sqrt(r2)
            decay = exp(COUNTING_STEEPNESS * (1.0 - ratio))
            count = 1.0 / (1.0 + decay)
            total += count
            factor = -COUNTING_STEEPNESS * ratio * decay * count * count / r2
        if len(slopes) > 0:
            factors[pair] = factor * (slopes[i] + slopes[j])
    total = team_sum(total)
    if lane == 0:
        counts[i] = total


@kernel(lanes=128)
def _sum_pair_terms(
    team: int,
    lane: int,
    pairs: _PairList,
    c6: _Coefficients,
    damping: _PairDamping,
    factors: DeviceArray,
    sums: DeviceArray,
) -> None:
    """Store each atom's energy and its slope by coordination number, and each pair's (dE/dr) / r."""
    i, energy, slope = pairs.start + team, 0.0, 0.0
    element, switching_radius = c6.elements[i], damping.cutoff - damping.switching_width
    for pair in range(pairs.offsets[team] + lane, pairs.offsets[team + 1], LANES):
        j = pairs.second[pair]
        x, y, z = pairs.vectors[pair, 0], pairs.vectors[pair, 1], pairs.vectors[pair, 2]
        r2, other = x * x + y * y + z * z, c6.elements[j]
        factors[pair] = 0.0
        if r2 > MIN_DISTANCE_SQUARED:
            r6, radius6, radius8 = (
                r2 * r2 * r2,
                damping.c6_radii[element, other],
                damping.c8_radii[element, other],
            )
            offset6, offset8, rate6, rate8 = 0.0, 0.0, 0.0, 0.0
            # A term is 1 / (r^n + offset), and its rate is the denominator's derivative divided by r.
            if damping.is_rational:
                offset6, offset8 = radius6 * radius6 * radius6, radius8 * radius8 * radius8 * radius8
                rate6, rate8 = 6.0 * r2 * r2, 8.0 * r6
            else:
                inverse = 1.0 / r2
                ratio6, ratio8 = radius6 * radius6 * inverse, radius8 * radius8 * inverse
                offset6 = 6.0 * ratio6 * ratio6 * ratio6 * radius6 * inverse
                offset8 = 6.0 * ratio8 * ratio8 * ratio8 * ratio8
                rate6, rate8 = 6.0 * r2 * r2 - 8.0 * offset6 * inverse, 8.0 * (r6 - offset8 * inverse)
            inverse6, inverse8 = 1.0 / (r6 + offset6), 1.0 / (r6 * r2 + offset8)
            term6, term8 = damping.s6 * inverse6, damping.c8_factors[element, other] * inverse8
            value, factor = -term6 - term8, term6 * inverse6 * rate6 + term8 * inverse8 * rate8
            if damping.switching_width > 0 and r2 > switching_radius * switching_radius:
                r = sqrt(r2)
                t = (damping.cutoff - r) / damping.switching_width
                switch_value = t * t * t * (10.0 + t * (6.0 * t - 15.0))
                switch_slope = -30.0 * t * t * (1.0 - t) * (1.0 - t) / damping.switching_width
                factor = factor * switch_value + value * switch_slope / r
                value *= switch_value
            coefficient, coefficient_slope = 0.0, 0.0
            for reference in range(c6.weights.shape[1]):
                coefficient += c6.projections[i, other, reference] * c6.weights[j, reference]
                coefficient_slope += c6.projection_slopes[i, other, reference] * c6.weights[j, reference]
            energy += 0.5 * coefficient * value
            slope += coefficient_slope * value
            factors[pair] = coefficient * factor
    energy, slope = team_sum(energy), team_sum(slope)
    if lane == 0:
        sums[i, 0] = energy
        sums[i, 1] = slope


@kernel(lanes=128)
def _sum_radial_derivatives(
    team: int, lane: int, pairs: _PairList, factors: DeviceArray, sums: DeviceArray
) -> None:
    """Add to each atom's gradient, in `sums[:, :3]`, and to its virial in Voigt order."""
    gx, gy, gz, xx, yy, zz, yz, xz, xy = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    for pair in range(pairs.offsets[team] + lane, pairs.offsets[team + 1], LANES):
        x, y, z = pairs.vectors[pair, 0], pairs.vectors[pair, 1], pairs.vectors[pair, 2]
        fx, fy, fz = factors[pair] * x, factors[pair] * y, factors[pair] * z
        gx, gy, gz = gx + fx, gy + fy, gz + fz
        xx, yy, zz, yz, xz, xy = xx + fx * x, yy + fy * y, zz + fz * z, yz + fy * z, xz + fx * z, xy + fx * y
    gx, gy, gz = team_sum(gx), team_sum(gy), team_sum(gz)
    xx, yy, zz, yz, xz, xy = (
        team_sum(xx),
        team_sum(yy),
        team_sum(zz),
        team_sum(yz),
        team_sum(xz),
        team_sum(xy),
    )
    if lane == 0:
        i = pairs.start + team
        sums[i, 0] -= gx
        sums[i, 1] -= gy
        sums[i, 2] -= gz
        sums[i, 3] += 0.5 * xx
        sums[i, 4] += 0.5 * yy
        sums[i, 5] += 0.5 * zz
        sums[i, 6] += 0.5 * yz
        sums[i, 7] += 0.5 * xz
        sums[i, 8] += 0.5 * xy


@kernel(lanes=128)
def _sum_triangles(
    team: int,
    lane: int,
    pairs: _PairList,
    sides: _TriangleSides,
    c6: _Coefficients,
    radii: DeviceArray,
    cutoff: float,
) -> None:
    """Add the Axilrod-Teller-Muto term of each two sides u and v. A side's sums belong to a single lane."""
    start = pairs.offsets[team]
    for u in range(start + 1, pairs.offsets[team + 1]):
        j, element = pairs.second[u], sides.elements[u]
        ux, uy, uz = pairs.vectors[u, 0], pairs.vectors[u, 1], pairs.vectors[u, 2]
        a, u_c6, u_radius = ux * ux + uy * uy + uz * uz, sides.c6[u], sides.radii[u]
        gx, gy, gz, total, slope = 0.0, 0.0, 0.0, 0.0, 0.0
        for v in range(start + lane, u, LANES):
            vx, vy, vz = pairs.vectors[v, 0], pairs.vectors[v, 1], pairs.vectors[v, 2]
            wx, wy, wz = ux - vx, uy - vy, uz - vz
            c = wx * wx + wy * wy + wz * wz
            if c < cutoff * cutoff:
                b, other = vx * vx + vy * vy + vz * vz, sides.elements[v]
                w_c6, u_slope, v_slope = 0.0, 0.0, 0.0
                for reference in range(sides.weights.shape[1]):
                    w_c6 += c6.projections[j, other, reference] * sides.weights[v, reference]
                    u_slope += c6.projection_slopes[j, other, reference] * sides.weights[v, reference]
                    v_slope += c6.projections[j, other, reference] * sides.weight_slopes[v, reference]
                inverse = 1.0 / (a * b * c)
                power = exp(0.5 * THREE_BODY_EXPONENT * log(inverse))
                offset = 6.0 * u_radius * sides.radii[v] * radii[element, other] * power
                damping = 1.0 / (1.0 + offset)
                scale = damping * inverse * sqrt(u_c6 * sides.c6[v] * w_c6 * inverse)
                p, q, s = a + c - b, a + b - c, b + c - a
                angular = 0.375 * p * q * s * inverse  # three times the product of the cosines
                energy = scale * (1.0 + angular)
                # Twice the derivatives by the squared lengths a, b and c.
                radial = THREE_BODY_EXPONENT * energy * offset * damping - scale * (3.0 + 5.0 * angular)
                da = inverse * (0.75 * scale * (q * s + p * s - p * q) + radial * b * c)
                db = inverse * (0.75 * scale * (p * s + p * q - q * s) + radial * a * c)
                dc = inverse * (0.75 * scale * (q * s + p * q - p * s) + radial * a * b)
                by_c6 = 0.5 * energy / w_c6
                gx, gy, gz = gx + da * ux + dc * wx, gy + da * uy + dc * wy, gz + da * uz + dc * wz
                total, slope = total + energy, slope + by_c6 * u_slope
                sides.sums[v, 0] += db * vx - dc * wx
                sides.sums[v, 1] += db * vy - dc * wy
                sides.sums[v, 2] += db * vz - dc * wz
                sides.sums[v, 3] += energy
                sides.sums[v, 4] += by_c6 * v_slope
        gx, gy, gz, total, slope = team_sum(gx), team_sum(gy), team_sum(gz), team_sum(total), team_sum(slope)
        if (u - start) % LANES == lane:
            sides.sums[u, 0] += gx
            sides.sums[u, 1] += gy
            sides.sums[u, 2] += gz
            sides.sums[u, 3] += total
            sides.sums[u, 4] += slope


class D3Model:
    """Each rank sums over the neighbours of its atoms, in batches. Ghost atoms have no neighbours.

    The pair terms are switched off over `switching_width` below `cutoff`. Both are in bohr.
    """

    def __init__(
        self, device: Device, system: System, damping: D3Damping, cutoff: float, switching_width: float
    ) -> None:
        self._device, self._system, self._cutoff = device, system, cutoff
        numbers, self._elements = np.unique(system.numbers, return_inverse=True)
        self._references = references = load_d3_references(numbers.tolist())
        c8_ratios = 3 * np.outer(references.multipole_ratios, references.multipole_ratios)
        if damping.is_rational:
            radii = [damping.first * np.sqrt(c8_ratios) + damping.second] * 2
        else:
            radii = [factor * references.pair_radii for factor in (damping.first, damping.second)]
        c8_factors, c6_radii, c8_radii = map(device.asarray, (damping.s8 * c8_ratios, *np.square(radii)))
        self._damping = _PairDamping(
            damping.is_rational, damping.s6, c8_factors, c6_radii, c8_radii, cutoff, switching_width
        )

    def compute_energy(self, has_three_body_term: bool, derivatives: Derivatives | None) -> float:
        """Collective. Return the total energy, and add this rank's part of its derivatives."""
        device, ranks, atom_count = self._device, self._system.ranks, self._system.n_atoms
        xp, coordination_cutoff = device.xp, min(self._cutoff, D3_COORDINATION_CUTOFF)
        radii, empty = device.asarray(self._references.covalent_radii[self._elements]), xp.empty(0)
        counts, sums, gradients = xp.zeros(atom_count), xp.zeros((atom_count, 2)), xp.zeros((atom_count, 9))
        for team_count, pairs in self._iterate_pairs(coordination_cutoff):
            _count_neighbours(device, team_count, pairs, radii, empty, empty, counts)
        coefficients = self._interpolate_coefficients(ranks.sum(counts))
        for team_count, pairs in self._iterate_pairs(self._cutoff):
            factors = xp.empty(len(pairs.second))
            _sum_pair_terms(device, team_count, pairs, coefficients, self._damping, factors, sums)
            if derivatives:
                _sum_radial_derivatives(device, team_count, pairs, factors, gradients)
        energy, slopes = float(sums[:, 0].sum()), sums[:, 1].copy()
        if has_three_body_term:
            energy += self._add_three_body_term(coefficients, slopes, derivatives)
        if derivatives:
            slopes = ranks.sum(slopes)
            for team_count, pairs in self._iterate_pairs(coordination_cutoff):
                factors = xp.empty(len(pairs.second))
                _count_neighbours(device, team_count, pairs, radii, slopes, factors, counts)
                _sum_radial_derivatives(device, team_count, pairs, factors, gradients)
            derivatives.add_per_atom(gradients[:, :3])
            derivatives.strain += voigt_6_to_full_3x3_stress(device.to_host(gradients[:, 3:].sum(axis=0)))
        return ranks.sum(energy)

    def _iterate_batches(self, cutoff: float, pair_bytes: int) -> Iterator[tuple[int, Neighbours]]:
        device, system = self._device, self._system
        is_real = np.array([kind.pseudopotential.valence > 0 for kind in system.kinds])
        batch_bytes = min(MAX_BATCH_BYTES[device.name], device.budget.get_workspace_bytes())
        return iterate_neighbours(
            device, system, cutoff * np.outer(is_real, is_real), batch_bytes // pair_bytes
        )

    def _iterate_pairs(self, cutoff: float) -> Iterator[tuple[int, _PairList]]:
        for start, batch in self._iterate_batches(cutoff, BYTES_PER_PAIR):
            yield len(batch.offsets) - 1, _PairList(start, batch.offsets, batch.second, batch.vectors)

    def _interpolate_coefficients(self, counts: DeviceArray) -> _Coefficients:
        """Weight the reference systems by Gaussians of the difference in coordination number."""
        device, xp, references = self._device, self._device.xp, self._references
        elements = device.asarray(self._elements)
        reference_counts = device.asarray(references.coordination)[elements]
        differences = counts[:, None] - reference_counts
        exponents = xp.where(reference_counts < 0, -np.inf, -WEIGHT_EXPONENT * differences**2)
        weights = xp.exp(exponents - exponents.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        mean_differences = (weights * differences).sum(axis=1, keepdims=True)
        slopes = 2 * WEIGHT_EXPONENT * weights * (mean_differences - differences)
        projections = xp.empty((2, len(counts), *references.coordination.shape))
        for element, c6 in enumerate(references.c6):
            atoms = device.asarray(np.flatnonzero(self._elements == element))
            for index, factors in enumerate((weights, slopes)):
                projections[index][atoms] = xp.tensordot(factors[atoms], device.asarray(c6), (1, 1))
        return _Coefficients(elements, weights, slopes, projections[0], projections[1])

    def _add_three_body_term(
        self, c6: _Coefficients, slopes: DeviceArray, derivatives: Derivatives | None
    ) -> float:
        """Return this rank's energy, and add its derivatives by the coordination numbers to `slopes`."""
        device, xp, cutoff, energy = self._device, self._device.xp, min(self._cutoff, THREE_BODY_CUTOFF), 0.0
        radii = device.asarray((THREE_BODY_RADIUS_SCALE * self._references.pair_radii) ** THREE_BODY_EXPONENT)
        for start, batch in self._iterate_batches(cutoff, BYTES_PER_TRIANGLE_SIDE):
            indices = xp.flatnonzero(batch.vectors @ device.asarray(ORDERING_DIRECTION) > MIN_HEIGHT)
            if not len(indices):
                continue
            first, second, vectors = batch.first[indices], batch.second[indices], batch.vectors[indices]
            pairs = _PairList(start, xp.searchsorted(indices, batch.offsets), second, vectors)
            elements, weights, weight_slopes = (
                c6.elements[second],
                c6.weights[second],
                c6.weight_slopes[second],
            )
            projections, sums = c6.projections[first, elements], xp.zeros((len(indices), 5))
            side_c6, side_radii = (projections * weights).sum(axis=1), radii[c6.elements[first], elements]
            sides = _TriangleSides(elements, side_c6, side_radii, weights, weight_slopes, sums)
            _sum_triangles(device, len(pairs.offsets) - 1, pairs, sides, c6, radii, cutoff)
            energy += float(sums[:, 3].sum()) / 2
            if derivatives:
                derivatives.add_pairs(first, second, vectors, sums[:, :3])
                by_c6 = 0.5 * sums[:, 3] / side_c6
                xp.add.at(
                    slopes, first, by_c6 * (c6.projection_slopes[first, elements] * weights).sum(axis=1)
                )
                xp.add.at(slopes, second, by_c6 * (projections * weight_slopes).sum(axis=1) + sums[:, 4])
        return energy
