"""The transform between matrix blocks and one polynomial for each Gaussian product.

`expand_batch` returns the polynomial q(r - P) for which q exp(-p |r - P|^2) is the product's contribution to
sum_ij matrix_ij phi_i phi_j. `contract_batch` is its transpose: it turns the moments of a potential over
each product into matrix elements. Both the analytic one-electron integrals and those on a grid use it.
"""

from collections.abc import Callable
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import (
    LANES,
    ON_GPU,
    DeviceArray,
    HostArray,
    Kernel,
    atomic_add,
    device_function,
    exp,
    kernel,
    local_array,
    unsigned,
)
from lsdft.integrals.harmonics import (
    count_monomials,
    list_shift_steps,
    tabulate_adjacent_monomials,
    tabulate_product_indices,
)
from lsdft.integrals.one_electron.tau import (
    FACTOR_COUNT,
    TAU_DEGREE,
    MonomialTables,
    contract_pair,
    expand_pair,
    get_last_monomial,
    load_moments,
    make_product_operator,
    set_factors,
)
from lsdft.integrals.primitives import Primitives
from lsdft.integrals.shell_pairs import BatchArrays, PrimitivePairBatch, PrimitivePairList

Factor = Callable[[HostArray, HostArray], HostArray]

# The columns of `BasisTables.primitives`
TERM_START, TERM_STOP, STEP_START, STEP_STOP, MONOMIAL_COUNT, SET_SIZE = range(6)
MIN_WORKSPACE_SIZE = count_monomials(3) ** 2  # so that one compiled kernel serves up to f functions


class PairGeometry(NamedTuple):
    """The arrays over atom pairs, as a kernel argument."""

    block_offsets: DeviceArray
    vectors: DeviceArray
    distances: DeviceArray


class BasisTables(NamedTuple):
    """The primitives as a kernel argument. A row of `terms` is a function index and a monomial index."""

    exponents: DeviceArray
    primitives: DeviceArray
    terms: DeviceArray
    left_coefficients: DeviceArray
    right_coefficients: DeviceArray
    shift_steps: DeviceArray
    product_indices: DeviceArray


@device_function
def load_product(
    batch: BatchArrays, geometry: PairGeometry, basis: BasisTables, index: int, vector: DeviceArray
) -> Any:
    """Set `vector`, and return the atom pair, both primitives, the center's fraction and the prefactor."""
    pair, left, right = batch.pairs[index], batch.left[index], batch.right[index]
    fraction = basis.exponents[right] / (basis.exponents[left] + basis.exponents[right])
    prefactor = exp(-basis.exponents[left] * fraction * geometry.distances[pair] * geometry.distances[pair])
    for axis in range(3):
        vector[axis] = geometry.vectors[pair, axis]
    return pair, left, right, fraction, prefactor


@device_function
def _shift_origin(
    work: DeviceArray,
    basis: BasisTables,
    primitive: int,
    transposed: bool,
    shift: DeviceArray,
    scale: float,
    stride: int,
    line_count: int,
    line_stride: int,
) -> None:
    """Move the origin of each of `line_count` polynomials by scale * shift, or apply the transpose."""
    start, stop = basis.primitives[primitive, STEP_START], basis.primitives[primitive, STEP_STOP]
    for k in range(start, stop):
        step = unsigned(start + stop - 1 - k if transposed else k)
        target = stride * basis.shift_steps[step, 1 if transposed else 0]
        source = stride * basis.shift_steps[step, 0 if transposed else 1]
        distance = scale * shift[basis.shift_steps[step, 2]]
        line = 0
        while line < line_count * line_stride:
            work[unsigned(target + line)] += distance * work[unsigned(source + line)]
            line += line_stride


@device_function
def _shift_to_center(
    work: DeviceArray,
    basis: BasisTables,
    left: int,
    right: int,
    transposed: bool,
    vector: DeviceArray,
    fraction: float,
) -> None:
    """Move the origins from the two atoms to the product's center, at `fraction` * `vector` from the left."""
    height, width = basis.primitives[left, MONOMIAL_COUNT], basis.primitives[right, MONOMIAL_COUNT]
    _shift_origin(work, basis, left, transposed, vector, fraction, width, width, 1)
    _shift_origin(work, basis, right, transposed, vector, fraction - 1, 1, height, width)


@cache
def make_block_transform(is_adjoint: bool) -> Any:
    @device_function
    def transform_block(
        work: DeviceArray,
        matrix: DeviceArray,
        block_offset: int,
        basis: BasisTables,
        left: int,
        right: int,
        vector: DeviceArray,
        fraction: float,
    ) -> None:
        """Expand a block into `work`, over (left, right) monomials about the center, or contract it back."""
        width = basis.primitives[right, MONOMIAL_COUNT]
        if is_adjoint:
            _shift_to_center(work, basis, left, right, is_adjoint, vector, fraction)
        else:
            for a in range(basis.primitives[left, MONOMIAL_COUNT] * width):
                work[unsigned(a)] = 0.0
        for s in range(basis.primitives[left, TERM_START], basis.primitives[left, TERM_STOP]):
            matrix_row = block_offset + basis.terms[unsigned(s), 0] * basis.primitives[right, SET_SIZE]
            work_row = basis.terms[unsigned(s), 1] * width
            left_coefficient = basis.left_coefficients[unsigned(s)]
            for t in range(basis.primitives[right, TERM_START], basis.primitives[right, TERM_STOP]):
                element = unsigned(matrix_row + basis.terms[unsigned(t), 0])
                work_index = unsigned(work_row + basis.terms[unsigned(t), 1])
                weight = left_coefficient * basis.right_coefficients[unsigned(t)]
                if not is_adjoint:
                    work[work_index] += weight * matrix[element]
                elif ON_GPU:
                    atomic_add(matrix, element, weight * work[work_index])
                else:
                    matrix[element] += weight * work[work_index]
        if not is_adjoint:
            _shift_to_center(work, basis, left, right, is_adjoint, vector, fraction)

    return transform_block


@cache
def _make_transform_kernel(workspace_size: int, is_adjoint: bool) -> Kernel:
    transform_block = make_block_transform(is_adjoint)

    @kernel(lanes=64)
    def transform_products(
        team: int,
        lane: int,
        batch: BatchArrays,
        geometry: PairGeometry,
        basis: BasisTables,
        matrix: DeviceArray,
        polynomials: DeviceArray,
    ) -> None:
        work = local_array(workspace_size, np.float64)
        vector = local_array(3, np.float64)
        for k in range(batch.team_offsets[team] + lane, batch.team_offsets[team + 1], LANES):
            product = unsigned(k)
            pair, left, right, fraction, prefactor = load_product(batch, geometry, basis, product, vector)
            height, width = basis.primitives[left, MONOMIAL_COUNT], basis.primitives[right, MONOMIAL_COUNT]
            if is_adjoint:
                for a in range(height):
                    for b in range(width):
                        moment = polynomials[product, basis.product_indices[unsigned(a), unsigned(b)]]
                        work[unsigned(a * width + b)] = prefactor * moment
            transform_block(work, matrix, geometry.block_offsets[pair], basis, left, right, vector, fraction)
            if not is_adjoint:
                for a in range(height):
                    for b in range(width):
                        monomial = basis.product_indices[unsigned(a), unsigned(b)]
                        polynomials[product, monomial] += prefactor * work[unsigned(a * width + b)]

    return transform_products


@cache
def _make_tau_kernel(workspace_size: int, tau_size: int, is_adjoint: bool) -> Kernel:
    transform_block, apply_operator = make_block_transform(is_adjoint), make_product_operator(False)

    @kernel(lanes=64)
    def transform_tau(
        team: int,
        lane: int,
        batch: BatchArrays,
        geometry: PairGeometry,
        basis: BasisTables,
        matrix: DeviceArray,
        polynomials: DeviceArray,
        tables: MonomialTables,
    ) -> None:
        work = local_array(workspace_size, np.float64)
        summed = local_array(tau_size, np.float64)
        tau = local_array(tau_size, np.float64)
        vector = local_array(3, np.float64)
        factors = local_array(FACTOR_COUNT, np.float64)
        for k in range(batch.team_offsets[team] + lane, batch.team_offsets[team + 1], LANES):
            product = unsigned(k)
            pair, left, right, fraction, prefactor = load_product(batch, geometry, basis, product, vector)
            height, width = basis.primitives[left, MONOMIAL_COUNT], basis.primitives[right, MONOMIAL_COUNT]
            last = int(basis.product_indices[height - 1, width - 1])
            set_factors(factors, basis.exponents[left], basis.exponents[right], vector)
            if is_adjoint:
                load_moments(polynomials, product, last, summed, tau, tables, factors)
                for a in range(height):
                    for b in range(width):
                        m = int(basis.product_indices[unsigned(a), unsigned(b)])
                        work[unsigned(a * width + b)] = prefactor * contract_pair(
                            a, b, m, summed, tau, tables, factors
                        )
            transform_block(work, matrix, geometry.block_offsets[pair], basis, left, right, vector, fraction)
            if not is_adjoint:
                count = get_last_monomial(tables, last, TAU_DEGREE) + 1
                for n in range(count):
                    summed[unsigned(n)] = 0.0
                    tau[unsigned(n)] = 0.0
                for a in range(height):
                    for b in range(width):
                        m = int(basis.product_indices[unsigned(a), unsigned(b)])
                        summed[unsigned(m)] += work[unsigned(a * width + b)]
                        expand_pair(work[unsigned(a * width + b)], a, b, m, tau, tables, factors)
                apply_operator(summed, last, tau, tables, factors)
                for n in range(count):
                    polynomials[product, unsigned(n)] = prefactor * tau[unsigned(n)]

    return transform_tau


@lru_cache(maxsize=16)
def _tabulate_basis(
    primitives: Primitives, axes: tuple[float, ...], right_factor: Factor | None
) -> tuple[HostArray, ...]:
    """Return the fields of `BasisTables`, cached because all geometries of a trajectory share them."""
    terms = primitives.tabulate_terms(np.reshape(axes, (3, 3)))
    term_offsets = np.searchsorted(terms["primitive"], np.arange(len(primitives.exponents) + 1))
    max_degree = int(primitives.degrees.max())
    steps = [list_shift_steps(degree) for degree in range(max_degree + 1)]
    step_offsets = np.cumsum([0, *map(len, steps)])
    columns: list[Any] = [
        term_offsets[:-1],
        term_offsets[1:],
        step_offsets[primitives.degrees],
        step_offsets[primitives.degrees + 1],
        [count_monomials(degree) for degree in primitives.degrees.tolist()],
        primitives.set_sizes[primitives.set_of_primitive],
    ]
    exponents = primitives.exponents[terms["primitive"]]
    factors = right_factor(exponents, terms["angular_momentum"]) if right_factor else 1.0
    return (
        primitives.exponents,
        np.column_stack(columns).astype(np.int64),
        np.column_stack([terms["function"], terms["monomial"]]).astype(np.uint16),
        terms["coefficient"].copy(),
        terms["coefficient"] * factors,
        np.array([step for degree_steps in steps for step in degree_steps], np.uint16).reshape(-1, 3),
        tabulate_product_indices(max_degree),
    )


class PairDensityTransform:
    """The polynomials of `pair_list`, in the coordinates along the rows of `axes`.

    `right_factor(exponent, l)` scales each primitive of each function on the right side.
    With `for_tau`, the polynomials are those of sum_ij matrix_ij grad phi_i . grad phi_j / 2.
    An instance keeps the pair list on the device, so create one for each operation.
    """

    def __init__(
        self,
        pair_list: PrimitivePairList,
        axes: NDArray[np.float64] | None = None,
        right_factor: Factor | None = None,
        for_tau: bool = False,
    ) -> None:
        self.device = device = pair_list.device
        directions = tuple((np.eye(3) if axes is None else axes).flat)
        vectors = pair_list.vectors
        if axes is not None:
            vectors = vectors @ device.upload_constant(np.linalg.inv(axes))
        self._geometry = PairGeometry(pair_list.block_offsets.load(), vectors, pair_list.distances)
        tables = _tabulate_basis(pair_list.primitives, directions, right_factor)
        self._basis = BasisTables(*map(device.upload_constant, tables))
        max_degree = int(pair_list.primitives.degrees.max())
        max_left_degree = max(shell.degree for kind in pair_list.system.kinds for shell in kind.shells)
        self._workspace_size = max(
            MIN_WORKSPACE_SIZE, count_monomials(max_left_degree) * count_monomials(max_degree)
        )
        self._axes, self._max_degree, self.extra_degree = axes, max_degree, TAU_DEGREE * for_tau
        # It includes the further degree of forces, and one compiled kernel serves up to d functions.
        self._tau_size = count_monomials(2 * max(max_degree, 2) + TAU_DEGREE + 1) * for_tau

    @cached_property
    def _monomials(self) -> MonomialTables:
        metric = np.eye(3) if self._axes is None else self._axes @ self._axes.T
        adjacent = tabulate_adjacent_monomials(2 * self._max_degree + self.extra_degree).astype(np.uint16)
        return MonomialTables(*map(self.device.upload_constant, (adjacent, metric, np.linalg.inv(metric))))

    def expand_batch(self, batch: PrimitivePairBatch, matrix: DeviceArray) -> DeviceArray:
        """Return the coefficients of each product's polynomial, from the packed `matrix`."""
        polynomials = self.device.xp.zeros((len(batch), count_monomials(batch.degree + self.extra_degree)))
        self._transform_batch(batch, matrix, polynomials, is_adjoint=False)
        return polynomials

    def contract_batch(self, batch: PrimitivePairBatch, moments: DeviceArray, matrix: DeviceArray) -> None:
        """Add to the packed `matrix` the elements of the potential that has these `moments`."""
        self._transform_batch(batch, matrix, moments, is_adjoint=True)

    def _transform_batch(self, batch: PrimitivePairBatch, *operands: DeviceArray, is_adjoint: bool) -> None:
        if self._tau_size:
            transform = _make_tau_kernel(self._workspace_size, self._tau_size, is_adjoint)
            self._launch_kernel(transform, batch, *operands, self._monomials)
        else:
            self._launch_kernel(_make_transform_kernel(self._workspace_size, is_adjoint), batch, *operands)

    def _launch_kernel(self, transform: Kernel, batch: PrimitivePairBatch, *operands: Any) -> None:
        transform(self.device, batch.team_count, batch.load_arrays(), self._geometry, self._basis, *operands)
