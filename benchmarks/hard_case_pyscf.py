"""PySCF's default result and its lowest stable solution for a case of hard_cases.py."""

from dataclasses import dataclass, replace

import numpy as np
from ase import Atoms
from ase.units import Bohr, Hartree, kB
from pyscf import gto, lib
from pyscf.pbc import gto as pbc_gto
from pyscf.scf.stability import rhf_internal, uhf_internal
from pyscf_system import convert_system
from scipy.linalg import expm

from lsdft.discretization.default_cutoff import choose_default_cutoff
from lsdft.settings.options import Settings
from lsdft.system.structure import System

# The search runs on coarse grids, and only the best solution is refined.
SEARCH_GRID_LEVEL, FINAL_GRID_LEVEL = 1, 4
PERIODIC_CUTOFF_FRACTION = 0.6  # of lsdft's default
SLAB_DENSITY_MARGIN = 10.0 / Bohr  # both sides together
MAX_STABILITY_ROUNDS = 8
RESTART_COUNT, RESTART_ANGLE = 6, 0.3  # random rotations of a Hartree-Fock solution, in radians
MAX_RESTART_FUNCTIONS = 60
MIN_DESCENT = 1e-6  # Hartree; smaller gains are rotations against the grid


@dataclass(frozen=True)
class Solution:
    """`energy` is the free energy. `orbitals` and `occupations` have a spin axis unless restricted."""

    energy: float
    is_converged: bool
    orbitals: np.ndarray
    occupations: np.ndarray
    entropy_term: float = 0.0

    @classmethod
    def from_method(cls, method):
        free_energy = getattr(method, "e_free", None) or method.e_tot
        arrays = np.array(method.mo_coeff), np.array(method.mo_occ)
        return cls(float(free_energy), bool(method.converged), *arrays, float(free_energy - method.e_tot))

    def compute_density(self):
        return (self.orbitals * self.occupations[..., None, :]) @ self.orbitals.swapaxes(-1, -2)


def cache_basis_values(integrator):
    """PySCF evaluates the basis on the grid in every step, which would take most of the time."""
    iterate_blocks, blocks = integrator.block_loop, {}

    def iterate_cached_blocks(mol, grids, nao=None, deriv=0, *arguments, **keywords):
        if (key := (grids.weights.size, deriv)) not in blocks:
            blocks[key] = [
                [item.copy("K") if isinstance(item, np.ndarray) else item for item in block]
                for block in iterate_blocks(mol, grids, nao, deriv, *arguments, **keywords)
            ]
        return iter(blocks[key])

    integrator.block_loop = iterate_cached_blocks


class Problem:
    """One case in PySCF. All its SCF objects share the integrals and the grid."""

    def __init__(self, case):
        keywords, atoms = case.keywords, case.atoms
        self.is_restricted = keywords.get("spin") == "restricted"
        self.temperature = keywords.get("temperature", 0) * kB / Hartree
        self.moments = atoms.get_initial_magnetic_moments()
        settings = Settings(xc=keywords["xc"], basis=keywords["basis"], charge=keywords.get("charge"))
        system = System.from_atoms(Atoms(atoms, magmoms=np.zeros(len(atoms))), settings)
        arguments, self.order = convert_system(system)
        arguments |= {"charge": system.charge, "spin": None, "verbose": 0, "max_memory": 6000}
        if not system.is_all_electron:
            arguments["pseudo"] = {k.element: f"gth-pbe-q{k.pseudopotential.valence}" for k in system.kinds}
        self.is_periodic = atoms.pbc.any()
        self.mol = mol = self._make_cell(system, arguments) if self.is_periodic else gto.M(**arguments)
        if settings.xc == "hf":
            self.template = method = mol.RHF() if self.is_restricted else mol.UHF()
        else:
            self.template = method = (mol.RKS if self.is_restricted else mol.UKS)(xc=settings.xc)
            cache_basis_values(method._numint)
            self.set_grid_level(SEARCH_GRID_LEVEL)
        method.chkfile = None
        core, overlap = method.get_hcore(), method.get_ovlp()
        method.get_hcore, method.get_ovlp = lambda *_, **__: core, lambda *_, **__: overlap
        if self.is_periodic:
            cache_basis_values(method.with_df._numint)
        else:
            method._eri = mol.intor("int2e", aosym="s8")

    @staticmethod
    def _make_cell(system, arguments):
        cell = system.cell.copy()
        if not system.periodic.all():
            # The Coulomb interaction is truncated at half the height.
            cell[2] *= 2 * (np.ptp(system.positions[:, 2]) + SLAB_DENSITY_MARGIN) / cell[2, 2]
            center = [0, 0, system.positions[:, 2].mean()]
            arguments["atom"] = [(element, position - center) for element, position in arguments["atom"]]
        cutoff = PERIODIC_CUTOFF_FRACTION * choose_default_cutoff(system) / 2
        return pbc_gto.M(a=cell, dimension=int(system.periodic.sum()), ke_cutoff=cutoff, **arguments)

    def set_grid_level(self, level):
        if hasattr(self.template, "grids") and not self.is_periodic:
            self.template.grids.level = level
            self.template.grids.build(with_non0tab=True)

    def make_method(self, multiplicity, is_smeared=False):
        self.mol.spin = multiplicity - 1
        method = self.template.copy()
        return method.smearing(sigma=self.temperature, method="fermi") if is_smeared else method

    def run_diis(self, multiplicity, density=None, is_smeared=False, **options):
        method = self.make_method(multiplicity, is_smeared).set(**options)
        method.kernel(density)
        return Solution.from_method(method)

    def run_newton(self, multiplicity, orbitals, occupations):
        method = self.make_method(multiplicity).newton().set(conv_tol=1e-8, max_cycle=40)
        method.kernel(orbitals, occupations)
        return method

    def follow_instabilities(self, multiplicity, start):
        """Alternate the second-order solver and the internal stability analysis."""
        method = self.run_newton(multiplicity, start.orbitals, start.occupations)
        best = Solution.from_method(method)
        analyse_stability = rhf_internal if self.is_restricted else uhf_internal
        for _ in range(MAX_STABILITY_ROUNDS):
            # Without `with_symmetry`, the trial vector can break the spatial and the spin symmetry.
            orbitals, is_stable = analyse_stability(method, with_symmetry=False, return_status=True)
            if is_stable and method.converged:
                break
            method = self.run_newton(multiplicity, np.array(orbitals), best.occupations)
            previous, best = best, min(best, Solution.from_method(method), key=get_energy)
            if best.energy > previous.energy - MIN_DESCENT:
                break
        return best

    def make_polarised_guess(self, multiplicity):
        """The default guess, with each atom's initial moment spread over its valence shell."""
        method = self.make_method(multiplicity)
        density, overlap = np.mean(method.get_init_guess(), axis=0), method.get_ovlp()
        labels, spin_density = self.mol.ao_labels(fmt=False), np.zeros_like(density)
        for atom in np.flatnonzero(self.moments):
            shell = "d" if gto.charge(self.mol.atom_symbol(atom)) > 20 else "s"
            indices = [i for i, label in enumerate(labels) if label[0] == atom and label[2][-1] == shell]
            block = np.ix_(indices, indices)
            population = np.vdot(density[block], overlap[block])
            spin_density[block] = density[block] * self.moments[atom] / (2 * population)
        return np.array([density + spin_density, density - spin_density])

    def search_multiplicity(self, multiplicity):
        """Return the default result, and the lowest solution."""
        default = self.run_diis(multiplicity, is_smeared=self.temperature > 0)
        starts = [self.run_diis(multiplicity, max_cycle=10) if self.temperature else default]
        if self.moments.any():
            starts.append(self.run_diis(multiplicity, self.make_polarised_guess(multiplicity), max_cycle=20))
        best = min((self.follow_instabilities(multiplicity, start) for start in starts), key=get_energy)
        if self.temperature:
            # The second-order solver has no smearing. Its energy is an upper bound of the free energy.
            smeared = self.run_diis(multiplicity, best.compute_density(), True, max_cycle=100, diis_space=20)
            best = min(best, smeared, default, key=get_energy)
        return default, best

    def search_restarts(self, multiplicity, solution):
        """The lowest stable energy from other starts, which shows whether there are lower minima."""
        generator, energies = np.random.default_rng(0), [solution.energy]
        start = self.run_diis(multiplicity, init_guess="huckel")
        energies.append(self.follow_instabilities(multiplicity, start).energy)
        for _ in range(RESTART_COUNT):
            angles = generator.normal(scale=RESTART_ANGLE / 2**0.5, size=solution.orbitals.shape)
            # Only the orbitals around the Fermi level rotate.
            is_active = abs(np.arange(self.mol.nao) - self.mol.nelectron / 2) < 7
            angles *= np.outer(is_active, is_active)
            rotated = solution.orbitals @ expm(angles - angles.swapaxes(-1, -2))
            energies.append(
                self.follow_instabilities(multiplicity, replace(solution, orbitals=rotated)).energy
            )
        return min(energies)

    def refine_solution(self, multiplicity, solution):
        if self.is_periodic or not hasattr(self.template, "grids"):
            return solution
        if self.mol.natm == 1:  # on a pruned grid, the energy of an open shell depends on its orientation
            self.template.grids.prune = None
        self.set_grid_level(FINAL_GRID_LEVEL)
        if solution.entropy_term:
            density = solution.compute_density()
            refined = self.run_diis(multiplicity, density, True, conv_tol=1e-7, diis_space=20, max_cycle=30)
            if refined.is_converged:
                return refined
            energy = self.make_method(multiplicity).energy_tot(density) + solution.entropy_term
            return replace(solution, energy=float(energy), is_converged=False)
        return Solution.from_method(self.run_newton(multiplicity, solution.orbitals, solution.occupations))


def get_energy(solution):
    return solution.energy


def compute_reference(case):
    """Return the record of a case, and for each spin a factor L of the density matrix L L^T.

    The default result is that for the multiplicity of the lowest solution, which PySCF's user has to know.
    """
    lib.num_threads(1)  # the order of a parallel sum decides between degenerate states
    problem = Problem(case)
    results = {count: problem.search_multiplicity(count) for count in case.multiplicities}
    multiplicity = min(results, key=lambda count: results[count][1].energy)
    default, best = results[multiplicity]
    final = problem.refine_solution(multiplicity, best)
    orbitals, occupations = final.orbitals, final.occupations
    if problem.is_restricted:
        orbitals, occupations = np.array([orbitals] * 2), np.array([occupations / 2] * 2)
    record = {
        "energy": round(final.energy, 9),
        "entropy_term": round(final.entropy_term, 9),
        "converged": final.is_converged,
        "multiplicity": round(1 + abs(float(occupations[0].sum() - occupations[1].sum())), 2),
        "default_converged": default.is_converged,
        "default_excess": round(default.energy - best.energy, 7),
        "excess_by_multiplicity": {m: round(pair[1].energy - best.energy, 7) for m, pair in results.items()},
    }
    if case.keywords["xc"] == "hf" and problem.mol.nao <= MAX_RESTART_FUNCTIONS:
        lowest = min(problem.search_restarts(count, pair[1]) for count, pair in results.items())
        record["restart_gain"] = round(final.energy - lowest, 7)
    factors = (orbitals * np.sqrt(occupations)[:, None])[:, np.argsort(problem.order)]
    return record, factors[:, :, occupations.max(axis=0) > 1e-10]
