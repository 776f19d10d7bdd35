"""Meshes finer than the SCF's, on which a crystal's bands are evaluated in the converged potential."""

from dataclasses import replace

import numpy as np
from ase.units import Bohr

from lsdft.properties.converged import ConvergedCalculation
from lsdft.scf.sampling import find_sampled_axes
from lsdft.settings.kpoints import NO_SHIFT
from lsdft.system.kpoints import KMesh, ReducedMesh
from lsdft.system.symmetry import find_space_group
from lsdft.xc.functionals import get_functional

# The irreducible points are limited to this multiple of the SCF's, which costs about two SCFs, or else to
# this number of points x functions^3.
MAX_POINT_RATIO, MAX_WORK, MIN_WORK_SIZE = 30, 5e9, 50
# With exact exchange, a point costs a sum over the SCF's mesh: points x mesh x functions^2 is the work.
MAX_HYBRID_POINT_RATIO, MAX_HYBRID_WORK, MIN_HYBRID_WORK_SIZE = 3, 1e7, 25
MAX_POINT_COUNT = 400_000  # before the reduction by symmetry
PERIOD_FACTOR = 0.9
SPECIAL_POINT_DENOMINATOR = 6  # high-symmetry points have coordinates that are multiples of 1/2 or 1/3


def make_dense_mesh(
    calculation: ConvergedCalculation, period: float, with_special_points: bool = False
) -> tuple[KMesh, ReducedMesh]:
    """Collective. Return a mesh whose supercell is `period` Angstrom high, or less if that costs too much."""
    discretization = calculation.state.discretization
    system, scf_mesh = discretization.system, discretization.system.kmesh
    assert scf_mesh
    is_sampled = find_sampled_axes(calculation.atoms)
    heights = (Bohr / np.linalg.norm(np.linalg.inv(scf_mesh.lattice), axis=0)).round(4)
    rotations = find_space_group(system, scf_mesh).rotations
    cheap_count = MAX_WORK / max(discretization.function_count, MIN_WORK_SIZE) ** 3
    max_count = max(MAX_POINT_RATIO * len(calculation.solver.mesh.points), cheap_count)
    if get_functional(calculation.settings.xc).exchange_mixing:
        size = max(discretization.function_count, MIN_HYBRID_WORK_SIZE)
        cheap_count = min(cheap_count, MAX_HYBRID_WORK / len(scf_mesh) / size**2)
        max_count = max(MAX_HYBRID_POINT_RATIO * len(calculation.solver.mesh.points), cheap_count)
    while True:
        sizes = np.maximum(np.ceil(period / heights), scf_mesh.sizes)
        is_coarsest = (sizes == scf_mesh.sizes)[is_sampled].all()
        if with_special_points:
            multiples = np.where(sizes > 2, SPECIAL_POINT_DENOMINATOR, 2)
            sizes = multiples * np.ceil(sizes / multiples)
        a, b, c = np.where(is_sampled, sizes, scf_mesh.sizes).astype(int).tolist()
        mesh = replace(scf_mesh, sizes=(a, b, c), shift=NO_SHIFT if with_special_points else scf_mesh.shift)
        if is_coarsest or len(mesh) <= min(MAX_POINT_COUNT, 2 * len(rotations) * max_count):
            reduced = mesh.reduce_points(rotations)
            if is_coarsest or len(reduced.points) <= max_count:
                return mesh, reduced
        period *= PERIOD_FACTOR
