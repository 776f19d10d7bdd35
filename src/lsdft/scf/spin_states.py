"""An SCF in one spin state, and the criteria for which other states are worth an SCF."""

from dataclasses import dataclass, field
from math import inf

import numpy as np

from lsdft.discretization.base import Discretization
from lsdft.scf.loop import SCF
from lsdft.scf.metals import is_extended
from lsdft.scf.minimiser import Minimiser
from lsdft.scf.occupations import Floats
from lsdft.scf.solvers import SMALL_GAP, Solver, can_diagonalise
from lsdft.state import GapEdges
from lsdft.system.free_atom import solve_free_atom
from lsdft.system.structure import System

DEGENERATE_GAP = 0.02  # Hartree; also the small gap of a solid, whose excitations are delocalised
MIN_MOMENT = 0.01  # of an atom, in Bohr magnetons

STABLE, NOT_TESTED, NOT_NEEDED = "stable", "not tested", "not needed"


@dataclass
class Candidate:
    """An SCF in one spin state. Its properties are collective."""

    scf: SCF
    solver: Solver
    stability: str = NOT_TESTED
    notes: list[str] = field(default_factory=list)
    descent_gain: float = 0.0  # Hartree, from following instabilities

    @property
    def discretization(self) -> Discretization:
        return self.scf.hamiltonian.discretization

    @property
    def system(self) -> System:
        return self.discretization.system

    @property
    def energy(self) -> float:
        return self.system.ranks.max(self.scf.steps[-1].energy)

    @property
    def total_moment(self) -> float:
        if not self.system.is_moment_relaxed:
            return self.system.electrons_by_spin[0] - self.system.electrons_by_spin[-1]
        up, down = map(self.discretization.overlap.dot, self.scf.state.density_matrices)
        return self.system.ranks.max(up - down)

    @property
    def unpaired_count(self) -> int:
        return round(abs(self.total_moment))

    @property
    def label(self) -> str:
        if self.system.is_moment_relaxed:
            return f"moment {abs(self.total_moment):.2f}"
        if self.unpaired_count:
            return f"multiplicity {self.unpaired_count + 1}"
        return "restricted singlet" if self.discretization.spin_count == 1 else "unrestricted singlet"


def get_hund_moments(system: System, needs_d_shell: bool = False) -> Floats:
    """Return the free atoms' unpaired electrons. With `needs_d_shell`, zero unless a d or f shell is open."""
    moments = []
    for atom in map(solve_free_atom, system.kinds):
        is_counted = not needs_d_shell or any(
            x.angular_momentum > 1 and x.unpaired_count for x in atom.shells
        )
        moments.append(is_counted * sum(shell.unpaired_count for shell in atom.shells))
    return system.expand_to_atoms(moments)


def choose_antiparallel_moments(system: System) -> Floats:
    """Return Hund moments, each antiparallel to its neighbours with larger moments."""
    sizes, moments = get_hund_moments(system), np.zeros(system.n_atoms)
    fractions = system.positions @ np.linalg.inv(system.cell)
    for atom in np.argsort(-sizes, kind="stable"):
        offsets = fractions - fractions[atom]
        distances = np.linalg.norm((offsets - offsets.round() * system.periodic) @ system.cell, axis=1)
        moments[atom] = -sizes[atom] if moments @ np.exp(-distances) > 0 else sizes[atom]
    return moments if moments.sum() >= 0 else -moments


def describe_lost_moments(system: System, moments: Floats) -> list[str]:
    """A note if the atoms' final `moments` have vanished although they had initial ones."""
    if system.initial_moments is None or abs(moments).max() > MIN_MOMENT:
        return []
    remedy = " A small cell may need a supercell (--repeat) or --hubbard-u to be magnetic."
    return [
        "The initial moments have vanished: the state is not magnetic." + remedy * bool(system.periodic.all())
    ]


def get_max_unpaired_count(system: System) -> int:
    return min(system.n_electrons, 2 * int(system.block_sizes.sum()) - system.n_electrons)


def get_high_spin_count(candidate: Candidate) -> int:
    """The unpaired electrons of a small molecule's transition metals if all are parallel, or else 0."""
    system, discretization = candidate.system, candidate.discretization
    count = round(get_hund_moments(system, needs_d_shell=True).sum())
    if not count or not can_diagonalise(discretization) or is_extended(discretization):
        return 0
    return min(count + (count + system.n_electrons) % 2, get_max_unpaired_count(system))


def _is_open_shell_atom(candidate: Candidate) -> bool:
    """Return whether `candidate` is one open-shell atom, whose s, d and f shells may be reordered."""
    system = candidate.system
    if system.n_atoms > 1 or not get_hund_moments(system, needs_d_shell=bool(system.charge)).any():
        return False
    return not is_extended(candidate.discretization)


def _compute_excitation(candidate: Candidate, edges: GapEdges, occupied_spin: int, empty_spin: int) -> float:
    """Return the lowest excitation energy: 0 for fractional occupations, and infinite if unknown."""
    if not edges:
        return inf
    occupied, empty = edges[occupied_spin], edges[empty_spin]
    return candidate.system.ranks.max(empty[1] - occupied[0] if occupied and empty else 0.0)


def has_exact_exchange(candidate: Candidate) -> bool:
    return any(term.name == "exchange" for term in candidate.scf.hamiltonian.terms)


def _has_only_gap_bounds(candidate: Candidate) -> bool:
    return candidate.scf.state.is_gap_lower_bound and all(candidate.scf.state.gap_edges)


def has_small_gap(candidate: Candidate, occupied_spin: int = 0, empty_spin: int = 0) -> bool:
    """Exact exchange opens a gap in any determinant, so with it the gap of the first step counts too."""
    state = candidate.scf.state
    gap = min(
        _compute_excitation(candidate, edges, occupied_spin, empty_spin)
        for edges in (state.gap_edges, state.guess_gap_edges * has_exact_exchange(candidate))
    )
    is_small = gap < DEGENERATE_GAP or (gap < SMALL_GAP and not is_extended(candidate.discretization))
    return is_small or _is_open_shell_atom(candidate)


def is_frontier_degenerate(candidate: Candidate) -> bool:
    """Test the gap of the initial guess and, without exact exchange, the self-consistent gap.

    A d shell counts as degenerate if its splitting is a small gap.
    """
    # A large system is too expensive to try again, unless mixing has failed.
    if not (can_diagonalise(candidate.discretization) or isinstance(candidate.scf.method, Minimiser)):
        return False
    state, max_gap = candidate.scf.state, SMALL_GAP if get_high_spin_count(candidate) else DEGENERATE_GAP
    is_final_usable = not (has_exact_exchange(candidate) or _has_only_gap_bounds(candidate))
    return _is_open_shell_atom(candidate) or any(
        _compute_excitation(candidate, edges, 0, 0) < max_gap
        for edges in (state.guess_gap_edges, state.gap_edges * is_final_usable)
    )


def may_gain_by_spin_flip(candidate: Candidate) -> bool:
    """A restricted `candidate` must have a degenerate frontier shell."""
    if candidate.unpaired_count + 2 > get_max_unpaired_count(candidate.system):
        return False
    if candidate.discretization.spin_count == 1:  # with smearing, the stability test has covered it
        return not candidate.solver.temperature
    if not candidate.unpaired_count and candidate.descent_gain:
        return True
    majority = int(candidate.total_moment < 0)
    return not _has_only_gap_bounds(candidate) and has_small_gap(candidate, 1 - majority, majority)
