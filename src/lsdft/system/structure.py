"""The atoms of one geometry, with their kinds, in atomic units."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers
from ase.units import Bohr
from numpy.typing import ArrayLike, NDArray

from blocksparse.parallel import SERIAL, Communicator, partition_points
from lsdft.errors import InputError
from lsdft.settings.kind_choices import assign_kind_choices
from lsdft.settings.options import Settings
from lsdft.system.cell import compute_simulation_cell
from lsdft.system.charge_spin import (
    MOMENT_TOLERANCE,
    estimate_total_moment,
    get_real_moments,
    resolve_charge_spin,
)
from lsdft.system.ghosts import find_ghost_atoms
from lsdft.system.kinds import Kind, load_kinds
from lsdft.system.kpoints import KMesh

ORDERING_BIN_WIDTH = 10.0  # bohr


@dataclass(frozen=True)
class System:
    """Atoms in a cell, whose rows are lattice vectors where `periodic`, and otherwise only bound the grid.

    `origin` is the cell's corner in the input's frame. All atoms are replicated on every rank, and each rank
    computes those of its domain.

    `multiplicity` and `spin` are as stated; a `multiplicity` of None leaves the total moment to the SCF,
    which starts from `initial_total_moment`. `initial_moments` shape the guess. `spin_state`, if set, is the
    `electrons_by_spin` that an SCF has selected, here or at an earlier geometry.
    """

    cell: NDArray[np.float64]
    positions: NDArray[np.float64]
    kinds: tuple[Kind, ...]
    kind_of_atom: NDArray[np.int64]
    charge: int = 0
    ranks: Communicator = SERIAL
    multiplicity: int | None = None
    origin: NDArray[np.float64] = field(default_factory=lambda: np.zeros(3))
    periodic: NDArray[np.bool_] = field(default_factory=lambda: np.ones(3, bool))
    spin: str = "auto"
    initial_moments: NDArray[np.float64] | None = None
    initial_total_moment: float = 0.0
    is_smeared: bool = False
    spin_state: tuple[float, ...] | None = None
    labels: NDArray[np.str_] | None = None  # of the atoms, if they differ from the elements
    kmesh: KMesh | None = None  # None is the Gamma point
    truncation_radius: float | None = None  # Angstrom, of exact exchange; later geometries keep it

    @classmethod
    def from_atoms(
        cls, atoms: Atoms, settings: Settings, ranks: Communicator = SERIAL, previous: "System | None" = None
    ) -> "System":
        check_structure(atoms)
        settings = resolve_charge_spin(atoms, settings)
        choices, kind_of_atom = assign_kind_choices(atoms, settings.kinds, find_ghost_atoms(atoms, settings))
        kinds = load_kinds(choices, settings, bool(atoms.pbc.any()))
        min_exponents = np.array([kind.min_exponent for kind in kinds])[kind_of_atom]
        has_same_pbc = previous is not None and (previous.periodic == atoms.pbc).all()
        cell, origin = compute_simulation_cell(
            atoms, min_exponents, (previous.cell, previous.origin) if previous and has_same_pbc else None
        )
        positions = ((atoms.positions / Bohr - origin) @ np.linalg.inv(cell)) % 1.0 @ cell
        charge, multiplicity, periodic = int(settings.charge or 0), settings.multiplicity, atoms.pbc.copy()
        moments = get_real_moments(atoms, settings)
        system = cls(
            *(cell, positions, kinds, kind_of_atom, charge, ranks, multiplicity, origin, periodic),
            spin="unrestricted" if settings.has_spin_constraint else settings.spin,
            labels=np.asarray(atoms.arrays["kind"], str) if atoms.has("kind") else None,
            initial_moments=moments if moments.any() and settings.spin != "restricted" else None,
            initial_total_moment=estimate_total_moment(atoms, settings),
            is_smeared=settings.temperature > 0,
        )
        if previous and previous.spin_state and previous._spin_input == system._spin_input:
            return replace(system, spin_state=previous.spin_state)
        return system

    def with_multiplicity(self, multiplicity: int, is_polarised: bool = False) -> "System":
        """Return a copy in that `spin_state`. A singlet has two channels if `is_polarised`."""
        return replace(self, spin_state=self._split_electrons(multiplicity - 1, is_polarised))

    def get_padded_cell(self, padding: float) -> NDArray[np.float64]:
        """Return the cell with non-periodic vectors longer by `padding`, so that no image is closer."""
        return self.cell * (1 + ~self.periodic * padding / np.linalg.norm(self.cell, axis=1))[:, None]

    def expand_to_atoms(self, per_kind: ArrayLike) -> NDArray[np.float64]:
        """Return each atom's entry of `per_kind`."""
        return np.asarray(per_kind)[self.kind_of_atom]

    @property
    def n_atoms(self) -> int:
        return len(self.positions)

    @property
    def volume(self) -> float:
        return float(abs(np.linalg.det(self.cell)))

    @cached_property
    def coordinates(self) -> NDArray[np.float64]:
        """The positions along the unit lattice vectors."""
        return self.positions @ np.linalg.inv(self.cell) * np.linalg.norm(self.cell, axis=1)

    @cached_property
    def domains(self) -> NDArray[np.int64]:
        """The rank that owns each atom."""
        return partition_points(self.coordinates, self.ranks.size, self.block_sizes)

    @cached_property
    def spatial_indices(self) -> NDArray[np.int64]:
        """Each atom's index in a locality-preserving order, which is independent of the input order."""
        return np.argsort(np.lexsort((self.coordinates // ORDERING_BIN_WIDTH).T[::-1]))

    @cached_property
    def local_atoms(self) -> NDArray[np.int64]:
        atoms = np.argsort(self.spatial_indices)
        return atoms[self.domains[atoms] == self.ranks.rank]

    @property
    def block_sizes(self) -> NDArray[np.int64]:
        """The number of basis functions on each atom."""
        return np.array([kind.n_functions for kind in self.kinds])[self.kind_of_atom]

    @property
    def is_all_electron(self) -> bool:
        """Whether the nuclei are point charges. Some may have effective core potentials."""
        return self.kinds[0].pseudopotential.is_all_electron

    @property
    def auxiliary_basis_name(self) -> str | None:
        """The set of ADMM, with the elements if their sets differ."""
        pairs = dict.fromkeys((x.element, x.auxiliary_basis.name) for x in self.kinds if x.auxiliary_basis)
        if len(names := {name for _, name in pairs}) > 1:
            return ", ".join(f"{element}: {name}" for element, name in pairs)
        return next(iter(names), None)

    @property
    def has_core_potentials(self) -> bool:
        return any(kind.core_potential for kind in self.kinds)

    @property
    def is_valence_only(self) -> bool:
        """Whether GTH pseudopotentials or effective core potentials are in use."""
        return self.has_core_potentials or not self.is_all_electron

    @property
    def numbers(self) -> NDArray[np.int64]:
        """The atomic numbers."""
        return np.array([atomic_numbers[kind.element] for kind in self.kinds])[self.kind_of_atom]

    @property
    def valences(self) -> NDArray[np.float64]:
        return self.expand_to_atoms([float(kind.pseudopotential.valence) for kind in self.kinds])

    @property
    def is_ghost(self) -> NDArray[np.bool_]:
        """Whether each atom has only basis functions. `numbers` has the element of those too."""
        return self.valences == 0

    def count_core_electrons(self) -> list[int]:
        """Return the electrons of each atom that a potential replaces."""
        return np.where(self.is_ghost, 0, self.numbers - self.valences).astype(int).tolist()

    @property
    def core_exponents(self) -> NDArray[np.float64]:
        return self.expand_to_atoms([kind.pseudopotential.core_exponent for kind in self.kinds])

    @property
    def n_electrons(self) -> int:
        return int(self.valences.sum()) - self.charge

    @property
    def lowest_multiplicity(self) -> int:
        return 1 + self.n_electrons % 2

    @property
    def is_multiplicity_free(self) -> bool:
        """Whether the SCF may change the total moment, and with it the number of spin channels."""
        return self.multiplicity is None and self.spin != "restricted"

    @property
    def is_moment_relaxed(self) -> bool:
        """Whether two channels share one chemical potential, so that `electrons_by_spin` is only a guess."""
        return self.is_multiplicity_free and self.is_smeared and len(self.electrons_by_spin) == 2

    @property
    def current_multiplicity(self) -> int | None:
        """The multiplicity of `electrons_by_spin`, or None if the moment relaxes."""
        electrons = self.electrons_by_spin
        return None if self.is_moment_relaxed else 1 + round(abs(electrons[0] - electrons[-1]))

    @property
    def has_antiparallel_moments(self) -> bool:
        moments = self.initial_moments
        return moments is not None and bool(moments.min() < 0 < moments.max())

    @cached_property
    def electrons_by_spin(self) -> tuple[float, ...]:
        """The electron count of each spin channel. Without polarisation, one channel holds both spins.

        The first channel is the minority if the initial moments have a negative sum.
        """
        if self.spin_state:
            return self.spin_state
        if self.multiplicity or self.spin == "restricted":
            return self._split_electrons((self.multiplicity or 1) - 1)
        total, parity = self.n_electrons, self.n_electrons % 2
        moment = min(abs(self.initial_total_moment), total, 2 * int(self.block_sizes.sum()) - total)
        if self.is_smeared and self.initial_moments is not None:
            return self._split_electrons(moment, True)
        # The nearest possible moment; of two, the lower.
        return self._split_electrons(
            parity + 2 * max(math.ceil((moment - parity - 1) / 2 - MOMENT_TOLERANCE), 0)
        )

    def _split_electrons(self, excess: float, is_polarised: bool = False) -> tuple[float, ...]:
        total = self.n_electrons
        if not (excess or is_polarised or self.spin == "unrestricted" or self.has_antiparallel_moments):
            return (total,)
        if self.initial_moments is not None and self.initial_moments.sum() < -MOMENT_TOLERANCE:
            excess = -excess
        return (total + excess) / 2, (total - excess) / 2

    @property
    def _spin_input(self) -> tuple[object, ...]:
        moments = None if self.initial_moments is None else self.initial_moments.tobytes()
        return self.n_electrons, self.multiplicity, self.spin, self.is_smeared, moments


def check_structure(atoms: Atoms) -> None:
    """Raise `InputError` unless the atoms are an ordered crystal, slab, wire or molecule."""
    if len(atoms) == 0:
        raise InputError("The structure has no atoms. Check the file.")
    if not (np.isfinite(atoms.positions).all() and np.isfinite(atoms.cell.array).all()):
        raise InputError("A coordinate or a cell vector is not a finite number. Check the file.")
    lattice = atoms.cell.array[atoms.pbc]
    if np.linalg.det(lattice @ lattice.T) < 1e-12:
        raise InputError(
            "The structure is marked as periodic, but its cell is singular or missing. In an .xyz file, put "
            'Lattice="10 0 0 0 10 0 0 0 10" pbc="T T T" on the second line, or pbc="F F F" for a molecule.'
        )
    sites = atoms.info.get("occupancy", {})
    if isinstance(sites, dict) and any(max(site.values()) < 0.999 for site in sites.values()):
        raise InputError("The structure has partly occupied sites. Give an ordered structure.")
