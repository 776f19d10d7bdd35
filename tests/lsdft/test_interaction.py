"""The Hermite integrals of the exchange operator against its Fourier transform."""

from functools import cache
from itertools import product

import numpy as np
import pytest

from blocksparse.backend import SIMD_WIDTH, kernel, simd_array, simd_load, simd_store
from lsdft.integrals.harmonics import count_monomials, list_monomials
from lsdft.integrals.two_electron.interaction import (
    COULOMB,
    LATTICE,
    MIXED,
    estimate_attenuation,
    make_interaction,
    make_interaction_tensor,
)
from lsdft.integrals.two_electron.operators import ANY, MAX_DEGREE
from lsdft.integrals.two_electron.tensor import count_hermites, get_tensor_size
from lsdft.xc.exchange_mixing import ExchangeMixing

FULL, SCREENED, CAM = ExchangeMixing(1, 1), ExchangeMixing(0.25, 0, 0.3), ExchangeMixing(0.19, 0.65, 0.33)
LONG_RANGE = ExchangeMixing(0, 1, 0.4)
CELL, OPEN = np.array([[7.2, 0.4, -0.6], [3.2, 7.0, 0.8], [-1.6, 3.4, 7.6]]), np.zeros(3, bool)
POINT_COUNT = 16


@cache
def make_tabulation_kernel(fixed_degree, real, variant):
    compute_tensor = make_interaction_tensor(fixed_degree, real, fixed_degree != ANY, variant)
    size = get_tensor_size(fixed_degree)

    @kernel(lanes=1)
    def tabulate_tensors(team, lane, degree, axis, rows, table, result):
        tensor, offset = simd_array(size, real), team * SIMD_WIDTH
        x, y = simd_load(rows, offset), simd_load(rows, offset + POINT_COUNT)
        z, inverse_exponent = (
            simd_load(rows, offset + 2 * POINT_COUNT),
            simd_load(rows, offset + 3 * POINT_COUNT),
        )
        ratio = simd_load(rows, offset + 4 * POINT_COUNT)
        if compute_tensor(degree, x, y, z, inverse_exponent, ratio, axis, table, tensor):
            for k in range(count_hermites(degree)):
                simd_store(result, k * POINT_COUNT + offset, tensor[k])

    return tabulate_tensors


def compute_tensors(
    device, interaction, vectors, inverse_exponents, degree, axis=-1, ratio=1e30, real=np.float64
):
    """The GPU takes the kernels of one degree, up to a size that it compiles quickly."""
    rows = np.vstack(
        [vectors.T, *np.broadcast_to([inverse_exponents, ratio + 0 * inverse_exponents], (2, POINT_COUNT))]
    )
    result = device.xp.zeros(count_monomials(degree) * POINT_COUNT, real)
    fixed_degree = degree if device.is_gpu and degree < 9 else ANY
    make_tabulation_kernel(fixed_degree, real, interaction.variant)(
        *(device, POINT_COUNT if device.is_gpu else POINT_COUNT // 8, degree, axis),
        *(device.asarray(rows.ravel(), real), device.asarray(interaction.table, real), result),
    )
    return interaction.fraction * device.to_host(result).reshape(-1, POINT_COUNT)


def transform_operator(mixing, radius, k):
    """Return the Fourier transform."""
    k = np.maximum(k, 1e-9)
    result = mixing.long_range * (2 * np.sin(k * radius / 2) ** 2 if radius else 1)
    if mixing.omega:
        result -= (mixing.short_range - mixing.long_range) * np.expm1(-((k / 2 / mixing.omega) ** 2))
    return 4 * np.pi * result / k**2


def get_scales(degree, inverse_exponents):
    """Return the magnitude of each derivative of a Gaussian's potential."""
    orders = np.array(list_monomials(degree)).sum(axis=1)[:, None]
    factorials = np.cumprod(np.maximum(np.arange(degree + 1.0), 1))[orders]
    return np.sqrt(2.0**orders * factorials / inverse_exponents ** (orders + 1.0))


def make_separations(seed=0):
    rng = np.random.default_rng(seed)
    vectors = rng.uniform(-9, 9, (POINT_COUNT, 3))
    vectors[:3] *= np.array([0, 0.02, 0.2])[:, None]
    return vectors, rng.permutation(np.geomspace(1, 20, POINT_COUNT))


def skip_cpu_float32(device, real):
    if real is np.float32 and not device.is_gpu:
        pytest.skip("float32 is for the GPU only")


@pytest.mark.parametrize(
    "real, degree", [(np.float64, 2), (np.float64, MAX_DEGREE), (np.float32, 0), (np.float32, 5)]
)
@pytest.mark.parametrize(
    "mixing, radius",
    [(FULL, 2.0), (CAM, 4.0)]
    + [pytest.param(FULL, x, marks=pytest.mark.slow) for x in (0.7, 5.0, 30.0)]
    + [pytest.param(x, None, marks=pytest.mark.slow) for x in (SCREENED, CAM, LONG_RANGE)],
)
def test_one_image_matches_the_fourier_integral(mixing, radius, real, degree, device):
    """The derivatives are along the separation, where rounding errors are largest."""
    skip_cpu_float32(device, real)
    distances = np.r_[
        0, 1e-3, 0.4, 1.0, 1.72, 1.74, 2.5, 4.0, 6.0, 12.0, (radius or 7) + np.linspace(-0.6, 4, 6)
    ]
    interaction = make_interaction(mixing, CELL, OPEN, radius)
    assert interaction.variant == (LATTICE if radius else MIXED)
    ones = np.ones(POINT_COUNT)
    actual = compute_tensors(device, interaction, np.outer(distances, [0, 0, 1]), ones, degree, real=real)
    nodes, weights = np.polynomial.legendre.leggauss(500)
    k = 9 * (nodes + 1)
    weights *= 9 / (2 * np.pi**2) * k * k * transform_operator(mixing, radius, k) * np.exp(-k * k / 4)
    cosines, angular_weights = np.polynomial.legendre.leggauss(400)
    phases = np.exp(1j * distances[:, None, None] * np.outer(k, cosines))
    for n in sorted({0, degree // 2, degree}):
        expected = (phases @ (angular_weights / 2 * cosines**n) @ (weights * (1j * k) ** n)).real
        index = list_monomials(degree).index((0, 0, n))
        tolerance = 1e-6 if real is np.float32 else 1e-10 if n > 8 else 1e-12
        assert abs(actual[index] - expected).max() < tolerance * get_scales(degree, ones)[index, 0]


def sum_plane_waves(mixing, radius, vectors, inverse_exponents, degree):
    waves = np.array(list(product(range(-18, 19), repeat=3))) @ (2 * np.pi * np.linalg.inv(CELL).T)
    waves = waves[np.linalg.norm(waves, axis=1) < 12.5]
    k = np.linalg.norm(waves, axis=1)
    terms = np.exp(1j * waves @ vectors.T - np.outer(k * k, inverse_exponents) / 4)
    factors = np.array(
        [np.prod((1j * waves) ** np.array(powers), axis=1) for powers in list_monomials(degree)]
    )
    return ((factors * transform_operator(mixing, radius, k)) @ terms).real / np.linalg.det(CELL)


@pytest.mark.parametrize("real", [np.float64, np.float32])
@pytest.mark.parametrize("mixing, radius", [(FULL, 3.0), (SCREENED, None), (CAM, 3.3)])
def test_lattice_sums_match_plane_waves(mixing, radius, real, device):
    skip_cpu_float32(device, real)
    interaction, arguments = make_interaction(mixing, CELL, ~OPEN, radius), (*make_separations(), 2)
    expected, scales = sum_plane_waves(mixing, radius, *arguments), get_scales(2, arguments[1])
    for ratio, tolerance in (1e30, 1e-5 if real is np.float32 else 1e-10), (1e8, 2e-4):
        actual = compute_tensors(device, interaction, *arguments, ratio=ratio, real=real)
        assert abs((actual - expected) / scales).max() < tolerance


@pytest.mark.parametrize("periodic", [(1, 1, 1), (1, 0, 1)])
def test_images_are_weighted_by_their_lattice_vectors(periodic, device):
    (vectors, inverse_exponents), periodic = make_separations(), np.array(periodic, bool)
    vectors, inverse_exponents, mixing = vectors / 3, inverse_exponents / 10, ExchangeMixing(0.2, 0.6, 0.6)
    single, expected = make_interaction(mixing, CELL, OPEN, 3.0), 0.0
    for shift in np.array(list(product(*(range(-3 * x, 3 * x + 1) for x in periodic)))) @ CELL:
        tensors = compute_tensors(device, single, vectors + shift, inverse_exponents, 2)
        expected += np.multiply.outer([1, *shift], tensors)
    interaction = make_interaction(mixing, CELL, periodic, 3.0)
    actual = [compute_tensors(device, interaction, vectors, inverse_exponents, 2, x) for x in range(-1, 3)]
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("scale", [1, 4])
@pytest.mark.parametrize("mixing", [FULL, SCREENED, CAM])
def test_the_attenuation_estimates_the_lattice_sum(mixing, scale, device):
    interaction = make_interaction(mixing, scale * CELL, ~OPEN, 3.0 * scale)
    vectors, inverse_exponents = make_separations()
    vectors, inverse_exponents = scale * vectors, inverse_exponents / 10
    integrals = compute_tensors(device, interaction, vectors, inverse_exponents, 2)[0] / interaction.fraction
    estimates = np.array(
        [
            estimate_attenuation(*x, 0.0, y, interaction.table)
            for x, y in zip(vectors, inverse_exponents, strict=True)
        ]
    )
    assert (abs(integrals) * np.sqrt(np.pi * inverse_exponents) / 2 < 1.5 * estimates + 1e-13).all()
    assert scale == 1 or estimates.min() < 1e-3


def test_only_a_periodic_long_range_needs_a_radius():
    assert make_interaction(ExchangeMixing(0.2, 0.2), CELL, OPEN, None).variant == COULOMB
    assert make_interaction(SCREENED, CELL, OPEN, 3.0).variant == MIXED
    with pytest.raises(ValueError, match="needs a radius"):
        make_interaction(CAM, CELL, ~OPEN, None)
