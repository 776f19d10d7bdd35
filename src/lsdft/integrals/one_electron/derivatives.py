"""The derivatives of the energy of Gaussian products in a potential with respect to the atom positions.

A product is q(r - C) exp(-p |r - C|^2), where C lies between the atoms and q depends on the vector d between
them. The derivative with respect to C needs the potential's moments to one degree more than the energy.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import (
    LANES,
    ON_GPU,
    DeviceArray,
    Kernel,
    atomic_add,
    device_function,
    kernel,
    local_array,
    unsigned,
)
from lsdft.integrals.harmonics import LOWERED, POWERS, RAISED
from lsdft.integrals.one_electron.expansion import (
    MONOMIAL_COUNT,
    BasisTables,
    Factor,
    PairDensityTransform,
    PairGeometry,
    load_product,
    make_block_transform,
)
from lsdft.integrals.one_electron.screening import compute_screened_radii
from lsdft.integrals.one_electron.tau import (
    ALPHA,
    BETA,
    FACTOR_COUNT,
    MonomialTables,
    contract_pair,
    get_last_monomial,
    load_moments,
    set_factors,
)
from lsdft.integrals.shell_pairs import BatchArrays, PrimitivePairBatch, PrimitivePairList


@device_function
def _add_tau_sums(
    weight: float,
    a: int,
    b: int,
    m: int,
    summed: DeviceArray,
    tau: DeviceArray,
    tables: MonomialTables,
    factors: DeviceArray,
    sums: DeviceArray,
) -> None:
    """Add to the kernel's `sums` for a pair of monomials. For tau it matters which of them is raised."""
    alpha, beta = factors[ALPHA], factors[BETA]
    i, j, k = unsigned(a), unsigned(b), unsigned(m)
    for axis in range(3):
        n = int(tables.adjacent[k, LOWERED + axis])
        left = contract_pair(int(tables.adjacent[i, LOWERED + axis]), b, n, summed, tau, tables, factors)
        right = contract_pair(a, int(tables.adjacent[j, LOWERED + axis]), n, summed, tau, tables, factors)
        # The terms with alpha and beta correct for the raised polynomials, which are not harmonic.
        sums[axis] += weight * tables.adjacent[i, POWERS + axis] * (left + alpha * tau[unsigned(n)])
        sums[3 + axis] += weight * tables.adjacent[j, POWERS + axis] * (right + beta * tau[unsigned(n)])
        n = int(tables.adjacent[k, RAISED + axis])
        left = contract_pair(int(tables.adjacent[i, RAISED + axis]), b, n, summed, tau, tables, factors)
        right = contract_pair(a, int(tables.adjacent[j, RAISED + axis]), n, summed, tau, tables, factors)
        sums[6 + axis] += weight * (alpha * left + beta * right) / (alpha + beta)
        sums[9 + axis] += weight * (right - left)


@cache
def _make_gradient_kernel(workspace_size: int, tau_size: int) -> Kernel:
    """Return the kernel of the density, or with a nonzero `tau_size` that of tau."""
    transform_block, for_tau, buffer_size = make_block_transform(False), tau_size > 0, max(tau_size, 1)

    @kernel(lanes=64)
    def differentiate_products(
        team: int,
        lane: int,
        batch: BatchArrays,
        geometry: PairGeometry,
        basis: BasisTables,
        matrix: DeviceArray,
        moments: DeviceArray,
        tables: MonomialTables,
        output: DeviceArray,
    ) -> None:
        work = local_array(workspace_size, np.float64)
        vector = local_array(3, np.float64)
        # The energy with the left polynomial differentiated, with the right one, and times the coordinate;
        # for tau also with the coordinate in the right function, minus with it in the left one.
        sums = local_array(12, np.float64)
        summed = local_array(buffer_size, np.float64)
        tau = local_array(buffer_size, np.float64)
        factors = local_array(FACTOR_COUNT, np.float64)
        for k in range(batch.team_offsets[team] + lane, batch.team_offsets[team + 1], LANES):
            product = unsigned(k)
            pair, left, right, fraction, prefactor = load_product(batch, geometry, basis, product, vector)
            height, width = basis.primitives[left, MONOMIAL_COUNT], basis.primitives[right, MONOMIAL_COUNT]
            p = basis.exponents[left] + basis.exponents[right]
            reduced_exponent = basis.exponents[left] * fraction
            transform_block(work, matrix, geometry.block_offsets[pair], basis, left, right, vector, fraction)

            if for_tau:
                set_factors(factors, basis.exponents[left], basis.exponents[right], vector)
                last = get_last_monomial(tables, int(basis.product_indices[height - 1, width - 1]), 1)
                load_moments(moments, product, last, summed, tau, tables, factors)

            energy = 0.0
            for n in range(12):
                sums[n] = 0.0
            for a in range(height):
                for b in range(width):
                    weight, m = work[unsigned(a * width + b)], basis.product_indices[unsigned(a), unsigned(b)]
                    if for_tau:
                        energy += weight * contract_pair(a, b, int(m), summed, tau, tables, factors)
                        _add_tau_sums(weight, a, b, int(m), summed, tau, tables, factors, sums)
                    else:
                        energy += weight * moments[product, m]
                        for axis in range(3):
                            lower_term = weight * moments[product, tables.adjacent[m, LOWERED + axis]]
                            sums[axis] += lower_term * tables.adjacent[unsigned(a), POWERS + axis]
                            sums[3 + axis] += lower_term * tables.adjacent[unsigned(b), POWERS + axis]
                            sums[6 + axis] += weight * moments[product, tables.adjacent[m, RAISED + axis]]

            for axis in range(3):
                d_center = -sums[axis] - sums[3 + axis]
                d_vector = fraction * sums[axis] + (fraction - 1) * sums[3 + axis]
                for n in range(3):
                    d_center += 2 * p * tables.metric[axis, n] * sums[6 + n]
                    d_vector -= (
                        2 * reduced_exponent * tables.metric[axis, n] * (vector[n] * energy - sums[9 + n])
                    )
                d_second = fraction * d_center + d_vector
                for n in range(3):
                    value = d_center - d_second if n == 0 else d_second if n == 1 else d_vector
                    if ON_GPU:
                        atomic_add(output, 9 * pair + 3 * n + axis, prefactor * value)
                    else:
                        output[9 * pair + 3 * n + axis] += prefactor * value

    return differentiate_products


class PairDensityGradient(PairDensityTransform):
    """Accumulates, for each atom pair, the derivatives of tr(matrix V) for a fixed potential V."""

    def __init__(
        self,
        pair_list: PrimitivePairList,
        axes: NDArray[np.float64] | None = None,
        right_factor: Factor | None = None,
        for_tau: bool = False,
    ) -> None:
        super().__init__(pair_list, axes, right_factor, for_tau)
        self._output = self.device.xp.zeros(9 * len(pair_list.vectors))  # nine derivatives for each atom pair

    def screen_products(
        self, batch: PrimitivePairBatch, exponents: DeviceArray, matrix: DeviceArray, eps: float
    ) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        """Return the indices, polynomials and radii of the products whose charge exceeds `eps`."""
        polynomials = self.expand_batch(batch, matrix)
        radii = compute_screened_radii(self.device, batch, polynomials, exponents, eps, self.extra_degree)
        indices = self.device.xp.flatnonzero(radii)
        return indices, polynomials[indices], radii[indices]

    def add_batch(self, batch: PrimitivePairBatch, matrix: DeviceArray, moments: DeviceArray) -> None:
        """Add the derivatives of `batch`, from `moments` of the potential to one degree above its own."""
        transform = _make_gradient_kernel(self._workspace_size, self._tau_size)
        self._launch_kernel(transform, batch, matrix, moments, self._monomials, self._output)

    def get_gradients(self) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        """Return each pair's gradients with respect to the first atom, the second, and d at fixed centers."""
        gradients = self._output.reshape(-1, 3)
        if self._axes is not None:
            gradients = gradients @ self.device.upload_constant(np.linalg.inv(self._axes).T)
        return gradients[0::3], gradients[1::3], gradients[2::3]
