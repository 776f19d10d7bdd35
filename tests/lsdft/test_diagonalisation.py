"""The dense solver against SciPy. `test_mpi.py` also runs this file under mpiexec."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg

from blocksparse.parallel import get_communicator
from lsdft.calculation import Calculation
from lsdft.discretization import dense_algebra
from lsdft.discretization.orthonormal_basis import OrthonormalBasis
from lsdft.errors import SCFError
from lsdft.runtime.timing import Timings
from lsdft.scf import diagonalisation
from lsdft.scf.diagonalisation import Diagonalisation
from lsdft.scf.solvers import NoGapError, SolverRequest
from lsdft.settings.options import Settings

SIZE, COUNT = 150, 20
EIGENVALUES = np.r_[np.repeat(np.linspace(-1, -0.2, COUNT // 2), 2), np.linspace(0, 3, SIZE - COUNT)]


@pytest.fixture(autouse=True)
def use_small_thresholds(monkeypatch, device):
    monkeypatch.setitem(diagonalisation.MIN_UPDATE_FUNCTIONS, device.name, 40)
    monkeypatch.setattr(dense_algebra, "MIN_PANEL_WIDTH", 32)
    monkeypatch.setattr(dense_algebra, "REFLECTOR_BLOCK_SIZE", 16)


@pytest.fixture
def precisions(monkeypatch):
    """The types of the matrices that this rank has diagonalised in full."""
    names, diagonalise = [], OrthonormalBasis.diagonalise

    def record_precision(basis, hamiltonian, *arguments):
        names.append(hamiltonian.dtype.name)
        return diagonalise(basis, hamiltonian, *arguments)

    monkeypatch.setattr(OrthonormalBasis, "diagonalise", record_precision)
    return names


class Model:
    """Matrices with a prescribed spectrum, and the part of a discretization that the solver uses."""

    def __init__(self, device, comm, spin_count=1):
        self.rng = rng = np.random.default_rng(0)
        self.device, self.ranks = device, get_communicator(comm)
        self.duals = np.linalg.qr(rng.normal(size=(SIZE, SIZE)))[0] * np.geomspace(0.03, 2, SIZE)
        self.duals = self.duals @ np.linalg.qr(rng.normal(size=(SIZE, SIZE)))[0]
        self.overlap = self.duals @ self.duals.T
        self.discretization = SimpleNamespace(
            device=device,
            ranks=self.ranks,
            timings=Timings(device),
            spin_count=spin_count,
            state_counts=[COUNT] * spin_count,
            function_count=SIZE,
            is_dense=False,
            overlap=self.wrap_matrix(self.overlap),
            orthonormal_basis=OrthonormalBasis(device, device.asarray(self.overlap), None, self.ranks),
            from_dense=device.to_host,
        )

    def wrap_matrix(self, matrix):
        return SimpleNamespace(to_dense=lambda: self.device.asarray(matrix))

    def make_hamiltonian(self, eigenvalues=EIGENVALUES, noise=0.0):
        perturbation = self.rng.normal(size=(SIZE, SIZE)) * noise / (8 * SIZE) ** 0.5
        return self.duals @ (np.diag(eigenvalues) + perturbation + perturbation.T) @ self.duals.T

    def measure_errors(self, solution, hamiltonian, count=COUNT):
        """Return the errors of P and of the gap's edges, after checking that all ranks agree."""
        values, vectors = scipy.linalg.eigh(hamiltonian, self.overlap)
        capacity = 2 / self.discretization.spin_count
        error = solution.density_matrix / capacity - vectors[:, :count] @ vectors[:, :count].T
        orbitals = self.device.to_host(solution.eigenstates.coefficients)
        np.testing.assert_allclose(orbitals.T @ self.overlap @ orbitals, np.eye(count + 1), atol=1e-11)
        results = solution.density_matrix.tobytes(), orbitals.tobytes(), solution.gap
        assert len(set(self.ranks.allgather(results))) == 1
        gap_error = abs(np.array(solution.gap) - values[count - 1 : count + 1]).max()
        return np.linalg.norm(self.duals.T @ error @ self.duals), gap_error


@pytest.fixture
def model(device, comm):
    return Model(device, comm)


@pytest.mark.parametrize(("size", "dropped_count"), [(1, 0), (2, 0), (131, 0), (70, 3)])
def test_orbitals_solve_the_generalised_eigenproblem(device, comm, size, dropped_count):
    rng, ranks, rank = np.random.default_rng(1), get_communicator(comm), size - dropped_count
    duals = np.linalg.qr(rng.normal(size=(size, size)))[0][:, :rank] * np.linspace(0.1, 2, rank)
    expected = np.arange(rank) // 3 - 2.0  # in degenerate shells
    overlap, hamiltonian = duals @ duals.T, duals * expected @ duals.T
    basis = OrthonormalBasis(device, device.asarray(overlap), 1e-6, ranks)
    operand = device.asarray(hamiltonian.copy())
    for count in 1, size:
        values, orbitals = map(device.to_host, basis.solve(operand, count))
        np.testing.assert_allclose(values, expected[:count], atol=1e-10)
        np.testing.assert_allclose(hamiltonian @ orbitals, overlap @ orbitals * values, atol=1e-10)
        np.testing.assert_allclose(orbitals.T @ overlap @ orbitals, np.eye(len(values)), atol=1e-11)
        assert len(set(ranks.allgather(orbitals.tobytes()))) == 1
    np.testing.assert_allclose(device.to_host(basis.compute_eigenvalues(operand)), expected, atol=1e-10)


def test_a_diagonal_matrix_needs_no_reflections(device):
    basis = OrthonormalBasis(device, device.xp.eye(40))
    orbitals = basis.solve(device.asarray(np.diag(np.arange(40.0))), 40)[1]
    np.testing.assert_array_equal(abs(device.to_host(orbitals)), np.eye(40))


def test_updates_converge_with_the_hamiltonian(model, precisions):
    solver, previous_noise = Diagonalisation(model.discretization), 1e-2
    for noise in 0.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-6, 1e-8, 0.0, 0.0, 0.0:
        hamiltonian = model.make_hamiltonian(noise=noise)
        request = SolverRequest(COUNT, max_filter=1e-4 * (noise > 1e-3), with_weights=True)
        solution = solver.solve(model.wrap_matrix(hamiltonian), 0, request)
        density_error, gap_error = model.measure_errors(solution, hamiltonian)
        assert density_error < 0.02 * max(noise, previous_noise) + 1e-9
        assert gap_error < 0.002 * max(noise, previous_noise) + 1e-6
        previous_noise = noise
    density = solution.density_matrix
    np.testing.assert_allclose(solution.energy_weighted, density @ hamiltonian @ density / 2, atol=1e-8)
    assert precisions == ["float32"]


@pytest.mark.parametrize("eigenvalue", [-0.5, -0.1])
def test_an_uncoupled_state_that_moves_down_is_found(model, precisions, eigenvalue):
    """The residual of the old subspace stays zero, so only the test of the gap can detect the state."""
    solver = Diagonalisation(model.discretization)
    lowered = np.r_[EIGENVALUES[:-1], eigenvalue]
    lowered[COUNT - 1] += 0.05
    for hamiltonian in model.make_hamiltonian(), model.make_hamiltonian(lowered):
        solution = solver.solve(model.wrap_matrix(hamiltonian), 0, SolverRequest(COUNT))
        assert max(model.measure_errors(solution, hamiltonian)) < 1e-6
    assert set(precisions) == {"float32"}


def test_unrelated_hamiltonians_end_the_updates(model, precisions):
    solver = Diagonalisation(model.discretization)
    for _ in range(6):
        hamiltonian = model.make_hamiltonian(model.rng.permutation(EIGENVALUES), noise=0.01)
        solution = solver.solve(model.wrap_matrix(hamiltonian), 0, SolverRequest(COUNT))
        assert max(model.measure_errors(solution, hamiltonian)) < 1e-6
    assert precisions == 3 * ["float32"] + 3 * ["float64"]


def test_a_narrow_gap_is_diagonalised_in_double_precision(model, precisions):
    solver, eigenvalues = Diagonalisation(model.discretization), EIGENVALUES.copy()
    for homo in -0.2, -0.005, -0.005, -0.2:
        eigenvalues[COUNT - 1] = homo
        hamiltonian = model.make_hamiltonian(eigenvalues)
        solution = solver.solve(model.wrap_matrix(hamiltonian), 0, SolverRequest(COUNT))
    assert max(model.measure_errors(solution, hamiltonian)) < 1e-10
    assert precisions == 2 * ["float32"] + 3 * ["float64"]


@pytest.mark.parametrize("temperature", [0.0, 1e-3])
def test_each_spin_channel_is_solved_by_half_of_the_ranks(device, comm, precisions, temperature):
    model = Model(device, comm, spin_count=2)
    solver = Diagonalisation(model.discretization, temperature)
    matrices = [model.make_hamiltonian(noise=0.05) for _ in range(2)]
    arguments = (lambda spin: model.wrap_matrix(matrices[spin])), [SolverRequest(COUNT)] * 2
    for hamiltonian, solution, (eigenvalues, _) in zip(
        matrices, solver.solve_channels(*arguments), solver.compute_spectra(*arguments), strict=True
    ):
        assert max(model.measure_errors(solution, hamiltonian)) < 1e-6
        np.testing.assert_allclose(eigenvalues, scipy.linalg.eigvalsh(hamiltonian, model.overlap), atol=1e-10)
    assert len(precisions) == (2 if comm is None else 1)
    if not temperature:
        matrices[1] = model.make_hamiltonian(np.sort(np.r_[-2, EIGENVALUES[:-1]]))
        with pytest.raises(NoGapError):
            solver.solve_channels(*arguments)
    with pytest.raises(SCFError, match="only 150 functions are left for 151 states"):
        solver.solve_channels(arguments[0], [SolverRequest(COUNT), SolverRequest(SIZE + 1)])


@pytest.mark.parametrize("charge", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_an_scf_with_updates_gives_the_diagonalised_result(device, water, monkeypatch, precisions, charge):
    atoms = water.repeat((2, 1, 1))
    atoms.rattle(0.05, seed=1)
    options = {"xc": "lda", "cutoff": 100, "kpoints": 1, "forces": True, "eps_scf": 1e-10, "solver": "diag"}
    settings = Settings(device=device.name, charge=charge, multiplicity=1 + charge, **options)
    actual = Calculation(atoms, settings).run()
    assert precisions.count("float64") < len(actual.steps) // 2
    monkeypatch.setitem(diagonalisation.MIN_UPDATE_FUNCTIONS, device.name, np.inf)
    expected = Calculation(atoms, settings).run()
    assert actual.energy == pytest.approx(expected.energy, abs=1e-10 * len(atoms))
    assert actual.gap == pytest.approx(expected.gap, abs=1e-5)
    np.testing.assert_allclose(actual.forces, expected.forces, atol=1e-6)
