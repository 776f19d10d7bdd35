import numpy as np
import pytest
import threadpoolctl

import blocksparse as bs

KINDS = [
    ("float64", False),
    ("float64", True),
    ("float64", "antisymmetric"),
    ("float32", True),
    ("complex128", False),
    ("complex128", True),
    ("complex128", "hermitian"),
    ("complex64", "hermitian"),
]


@pytest.fixture(autouse=True, scope="module")
def limit_blas_threads():
    """The matrices here are small, so synchronising BLAS threads costs more than they save."""
    with threadpoolctl.threadpool_limits(1, "blas"):
        yield


def make_random_array(rng, rows, cols=None, fill=0.5, dtype="float64", symmetric=False):
    """Return a dense array in which the fraction `fill` of the blocks is random, and the others are zero."""
    cols = rows if cols is None else cols
    shape = int(np.sum(rows)), int(np.sum(cols))
    array = rng.normal(size=shape) + (1j * rng.normal(size=shape) if "complex" in dtype else 0)
    array *= np.repeat(np.repeat(rng.random((len(rows), len(cols))) < fill, rows, axis=0), cols, axis=1)
    if symmetric:
        array = array + {True: array.T, "hermitian": array.conj().T, "antisymmetric": -array.T}[symmetric]
    return array.astype(dtype)


@pytest.fixture
def make_array():
    return make_random_array


@pytest.fixture(params=KINDS, ids=lambda kind: f"{kind[0]}-{kind[1]}")
def make_pair(request, device, comm):
    """Makes (matrix, equal dense array) of each type and symmetry."""
    dtype, symmetric = request.param

    def make_matrices(seed, sizes=(3, 1, 5, 13, 2, 4, 5, 1), fill=0.4):
        array = make_random_array(np.random.default_rng(seed), sizes, None, fill, dtype, symmetric)
        return bs.BlockMatrix.from_dense(array, sizes, symmetric, device=device, comm=comm), array

    make_matrices.symmetric = symmetric
    make_matrices.tolerance = 200 * np.finfo(dtype).eps
    return make_matrices


class MatrixFactory:
    """Makes matrices with given spectra, both as `BlockMatrix` and as dense arrays."""

    sizes = (3, 1, 5, 13, 2, 4, 5, 7)
    size = sum(sizes)

    def __init__(self, device, comm):
        self.placement = {"device": device, "comm": comm}

    def __call__(self, array, symmetric=False, sizes=None):
        return bs.BlockMatrix.from_dense(array, sizes or self.sizes, symmetric, **self.placement)

    @staticmethod
    def make_unitary(size, dtype="float64", seed=0):
        double_dtype = "complex128" if "complex" in dtype else "float64"
        return np.linalg.qr(make_random_array(np.random.default_rng(seed), [size], None, 1.0, double_dtype))[
            0
        ]

    def make_hermitian(self, values, dtype="float64", seed=0):
        """Return (matrix, array) with the eigenvalues `values`."""
        eigenvectors = self.make_unitary(len(values), dtype, seed)
        array = (eigenvectors * values) @ eigenvectors.conj().T
        array = ((array + array.conj().T) / 2).astype(dtype)
        return self(array, "hermitian"), array.astype(eigenvectors.dtype)

    def make_general(self, values, dtype="float64", seed=0):
        """Return (matrix, array) with the eigenvalues `values` and non-orthogonal eigenvectors."""
        left, right = (self.make_unitary(len(values), dtype, seed + i) for i in (0, 1))
        eigenvectors = left * np.linspace(1, 3, len(values)) @ right
        array = ((eigenvectors * values) @ np.linalg.inv(eigenvectors)).astype(dtype)
        return self(array), array.astype(eigenvectors.dtype)

    def make_chain(self, site_count, gap=1.0):
        """Return H and S, each as (matrix, array), for a ring of sites with four states around `gap`."""
        rng = np.random.default_rng(site_count)
        distances = abs(np.subtract.outer(*[np.arange(4 * site_count) // 4] * 2))
        is_near = np.minimum(distances, site_count - distances) <= 1
        couplings = [x + x.T for x in is_near * rng.uniform(-1, 1, (2, 4 * site_count, 4 * site_count))]
        h = np.diag(np.tile([-0.2 - gap / 2, -gap / 2, gap / 2, 1 + gap], site_count)) + 0.04 * couplings[0]
        s = np.eye(4 * site_count) + 0.05 * couplings[1]
        return [(self(array, True, [4] * site_count), array) for array in (h, s)]

    @staticmethod
    def get_error(actual, expected):
        """Return the maximum absolute difference, relative to the largest entry of `expected`."""
        return abs(actual.toarray() - expected).max() / (abs(expected).max() or 1.0)


@pytest.fixture
def factory(device, comm):
    return MatrixFactory(device, comm)


@pytest.fixture(params=["float64", "complex128", "float32", "complex64"])
def dtype(request):
    return request.param


@pytest.fixture
def tolerance(dtype):
    """For functions of well-conditioned matrices at eps=1e-12."""
    return 1e-10 if np.finfo(dtype).bits == 64 else 5e-5
