"""The test for internal instability: the lowest eigenvalue of the orbital Hessian."""

import numpy as np

from lsdft.hamiltonian import Hamiltonian
from lsdft.scf.manifold import Vector
from lsdft.scf.minimiser import evaluate_point
from lsdft.scf.orbitals import DensePoint, Ensemble
from lsdft.state import ElectronicState

# Eigenvalues are those of the preconditioned Hessian, which are 1 without the interaction.
MAX_UNSTABLE_EIGENVALUE = -1e-3  # a symmetry gives zero, to within the error of the finite difference
ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 5e-3, 0.2  # of the residual
MIN_ITERATIONS, MAX_ITERATIONS = 6, 40
SOFT_EIGENVALUE, MIN_SOFT_ITERATIONS = 0.1, 12  # a soft mode can hide a lower one for a few iterations
DISPLACEMENT = 2e-4  # of the forward difference


def find_instability(
    hamiltonian: Hamiltonian, point: DensePoint, is_restricted: bool = False
) -> tuple[Vector | None, float, bool]:
    """Return an unstable direction or None, the lowest eigenvalue, and whether that has converged.

    The slope along the direction is not negative.

    This is Davidson's method on the preconditioned Hessian, with a Fock build per iteration. If both channels
    are equal (`is_restricted`), only opposite changes are tried: equal ones raise the Hartree energy, so they
    are stiffer.
    """
    discretization = hamiltonian.discretization
    state = ElectronicState(discretization)
    evaluate_point(hamiltonian, point, state)
    residual = make_random_gradient(hamiltonian, point, 0, is_restricted)
    sources: list[Vector] = []  # the steps are their preconditioned forms, and are orthonormal to them
    steps: list[Vector] = []
    products: list[Vector] = []
    subspace, eigenvalue, weights = np.zeros((0, 0)), np.inf, np.zeros(0)
    is_converged = False
    for iteration in range(MAX_ITERATIONS):
        for step, source in zip(steps, sources, strict=True):
            residual = residual - source * point.dot(step, residual)
        step = point.precondition_gradient(residual)
        norm = max(point.dot(step, residual), 0.0) ** 0.5
        tolerance = max(ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE * abs(eigenvalue))
        if iteration < (MIN_SOFT_ITERATIONS if abs(eigenvalue) < SOFT_EIGENVALUE else MIN_ITERATIONS):
            tolerance = ABSOLUTE_TOLERANCE / 5 if iteration else 1e-30  # the space is exhausted
        if is_converged := norm < tolerance:
            break
        sources.append(residual * (1 / norm))
        steps.append(step * (1 / norm))
        trial = point.take_step(steps[-1] * DISPLACEMENT)[0]
        evaluate_point(hamiltonian, trial, state)
        products.append((trial.gradient - point.gradient) * (1 / DISPLACEMENT))
        subspace = np.pad(subspace, (0, 1))
        subspace[-1] = [point.dot(step, products[-1]) for step in steps]
        eigenvalues, vectors = discretization.ranks.allgather(np.linalg.eigh(subspace))[0]
        eigenvalue, weights = float(eigenvalues[0]), vectors[:, 0]
        residual = _combine_vectors(products, weights)
    if eigenvalue > MAX_UNSTABLE_EIGENVALUE:
        return None, eigenvalue, is_converged
    direction = _combine_vectors(steps, weights)
    return direction * (1.0 if point.dot(direction, point.gradient) >= 0 else -1.0), eigenvalue, is_converged


def make_random_gradient(
    hamiltonian: Hamiltonian, point: DensePoint, seed: int, is_restricted: bool = False
) -> Vector:
    """Return a random vector, which spans all symmetries, weighted towards low excitation energies."""
    device, generator = hamiltonian.discretization.device, np.random.default_rng(seed)
    parts = [device.asarray(generator.normal(size=part.shape)) for part in point.gradient.parts]
    if isinstance(point, Ensemble):
        parts = [part + part.T for part in parts]
    if is_restricted:
        parts = [parts[0], -parts[0]]
    return Vector(point.precondition_gradient(Vector(parts)).parts[: len(parts)])


def _combine_vectors(vectors: list[Vector], weights: np.ndarray) -> Vector:
    first, *others = (vector * weight for vector, weight in zip(vectors, weights.tolist(), strict=True))
    return sum(others, first)
