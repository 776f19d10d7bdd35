"""The inputs of hard_cases.py. Lengths are in Angstrom. No case has an option that controls the iteration."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from ase import Atoms
from ase.build import bulk, molecule
from ase.data import atomic_numbers, chemical_symbols, ground_state_magnetic_moments

GTH = {"xc": "pbe", "basis": "DZVP-MOLOPT-SR-GTH"}
GTH_MINIMAL = {"xc": "pbe", "basis": "SZV-MOLOPT-SR-GTH"}
PBE = {"xc": "pbe", "basis": "def2-SVP"}
B3LYP = {"xc": "b3lyp", "basis": "def2-SVP"}
HF = {"xc": "hf", "basis": "cc-pVDZ"}
HF_SMALL = {"xc": "hf", "basis": "6-31G"}
UNRESTRICTED = {"spin": "unrestricted"}

# The multiplicities of the 4s2 and 4s1 configurations, and of the nearest competitor.
D_BLOCK_MULTIPLICITIES = {
    **{"Sc": (2, 4), "Ti": (3, 5), "V": (4, 6), "Cr": (5, 7)},
    **{"Mn": (4, 6), "Fe": (3, 5), "Co": (2, 4), "Ni": (1, 3)},
}


@dataclass(frozen=True)
class Case:
    """`keywords` are the calculator's. Only PySCF gets `multiplicities`, the spin states that it searches."""

    name: str
    group: str
    atoms: Atoms
    keywords: dict
    multiplicities: tuple[int, ...]

    @property
    def is_all_electron(self):
        return "GTH" not in self.keywords["basis"]


def make_chain(symbols, spacing, moments=None):
    atoms = Atoms(symbols, magmoms=moments)
    atoms.positions[:, 2] = spacing * np.arange(len(atoms))
    return atoms


def make_ring(symbols, side, moments=None):
    atoms = Atoms(symbols, magmoms=moments)
    angles = 2 * np.pi * np.arange(len(atoms)) / len(atoms)
    atoms.positions[:, :2] = np.column_stack([np.cos(angles), np.sin(angles)])
    atoms.positions *= side / (2 * np.sin(np.pi / len(atoms)))
    return atoms


def make_tetrahedron(element, edge):
    vertices = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    return Atoms([element] * 4, vertices * edge / 8**0.5)


def make_octahedron(metal, ligand, distance):
    return Atoms([metal, *[ligand] * 6], distance * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)]))


def make_bridged_dimer(metal, bridge, metal_distance, bond_length, moment):
    x, y = metal_distance / 2, (bond_length**2 - metal_distance**2 / 4) ** 0.5
    positions = [[x, 0, 0], [-x, 0, 0], [0, y, 0], [0, -y, 0]]
    return Atoms([metal, metal, bridge, bridge], positions, magmoms=[moment, -moment, 0, 0])


def make_molecule(name, scale=1.0):
    """A G2 geometry, without the initial moments that would give away its spin state."""
    template = molecule(name)
    return Atoms(template.numbers, scale * template.positions)


def make_stacked_dimer(name, distance):
    """Two copies of a molecule in the yz plane, which a mirror plane makes equivalent."""
    first, second = make_molecule(name), make_molecule(name)
    second.translate([distance, 0, 0])
    return first + second


def make_twisted_ethylene():
    atoms = make_molecule("C2H4")
    is_upper = atoms.positions[:, 2] > 0
    atoms.positions[is_upper] = atoms.positions[is_upper][:, [1, 0, 2]]
    return atoms


def make_nickel_tricarbonyl():
    atoms = Atoms("Ni")
    for direction in make_ring("X3", 3**0.5).positions:
        atoms += Atoms("CO", np.outer([1.79, 2.945], direction))
    return atoms


def make_nickel_oxide():
    """The antiferromagnetic cell of type II."""
    positions = 4.17 * np.outer([0, 1, 0.5, 1.5], np.ones(3))
    return Atoms("Ni2O2", positions, cell=2.085 * (1 + np.eye(3)), pbc=True, magmoms=[2, -2, 0, 0])


def make_hydrogen_lattice(spacing):
    sites = np.array(list(product((0, 1), repeat=3)))
    return Atoms("H8", spacing * sites, cell=[2 * spacing] * 3, pbc=True, magmoms=(-1) ** sites.sum(axis=1))


def make_hexagonal_slab(symbols, lattice_constant, sites, heights):
    """`sites` are the stacking positions: 0, 1 and 2 for A, B and C."""
    cell = lattice_constant * np.array([[1, 0, 0], [-0.5, 0.75**0.5, 0], [0, 0, 0]])
    positions = np.outer(sites, [2 / 3, 1 / 3, 0] @ cell) + np.outer(heights, [0, 0, 1])
    return Atoms(symbols, positions, cell=cell, pbc=[True, True, False])


def make_adsorbate_slab():
    """An upright LiF molecule on a nitrogen atom of boron nitride."""
    slab = make_hexagonal_slab("BN", 2.51, [0, 1], [0, 0]).repeat((2, 2, 1))
    return slab + Atoms("LiF", slab.positions[1] + np.outer([2.1, 3.7], [0, 0, 1]))


def list_atoms():
    """No multiplicity is stated."""
    for suffix, keywords, elements in (
        ("pbe", PBE, chemical_symbols[1:37]),
        ("hf", {**HF, "basis": "def2-SVP"}, ["C", "Ti", "V", "Cr", "Fe", "Co", "Ni"]),
        ("gth", GTH, ["C", "O", "Al", "S", "Cl", "Ti", "Fe", "Ni"]),
    ):
        for element in elements:
            hund_multiplicity = 1 + int(ground_state_magnetic_moments[atomic_numbers[element]])
            multiplicities = D_BLOCK_MULTIPLICITIES.get(element, (hund_multiplicity,))
            yield f"{element}-{suffix}", Atoms(element), keywords, multiplicities


def list_radicals():
    yield "OH-gth", make_chain("OH", 0.97), GTH, (2,)
    yield "NO-gth", make_chain("NO", 1.16), GTH, (2,)
    yield "O2-gth", make_chain("O2", 1.21), GTH, (1, 3)
    yield "Si2-gth", make_chain("Si2", 2.25), GTH, (1, 3)
    yield "NH-gth-pbe0", make_chain("NH", 1.04), {**GTH, "xc": "pbe0"}, (1, 3)
    yield "C6H6+-gth", make_molecule("C6H6"), {**GTH, "charge": 1}, (2,)
    yield "O2-b3lyp", make_chain("O2", 1.21), B3LYP, (1, 3)
    yield "CH-b3lyp", make_chain("CH", 1.12), B3LYP, (2, 4)
    yield "CH2-pbe", make_molecule("CH2_s3B1d"), PBE, (1, 3)
    yield "B2-pbe", make_chain("B2", 1.59), PBE, (1, 3, 5)
    yield "ClO-pbe", make_chain("ClO", 1.57), PBE, (2,)
    yield "CN-hf", make_chain("CN", 1.17), HF, (2,)
    yield "C2H-hf", make_molecule("CCH"), HF, (2,)
    yield "NO2-hf", make_molecule("NO2"), HF, (2,)
    yield "CH4+-hf", make_molecule("CH4"), {**HF, "charge": 1}, (2,)
    yield "C2-hf", make_chain("C2", 1.24), {**HF, **UNRESTRICTED, "multiplicity": 1}, (1,)
    yield "O3-hf", make_molecule("O3"), {**HF, **UNRESTRICTED}, (1, 3)


def list_stretched_bonds():
    yield "H2-3.0-pbe", make_chain("H2", 3.0, [1, -1]), {**PBE, "basis": "cc-pVDZ"}, (1,)
    yield "H2-3.0-gth", make_chain("H2", 3.0), GTH, (1, 3)
    # By default, a singlet with a non-degenerate frontier shell stays restricted.
    yield "N2-2.2-gth", make_chain("N2", 2.2), {**GTH, **UNRESTRICTED}, (1, 3, 7)
    yield "NO-1.5-hf", make_chain("NO", 1.5), {**HF, "multiplicity": 2}, (2,)
    yield "LiF-15-rhf", make_chain("LiF", 15.0), {**HF, "spin": "restricted"}, (1,)
    yield "LiH-6.0-pbe", make_chain("LiH", 6.0), PBE, (1, 3)
    yield "N2-2.0-hf", make_chain("N2", 2.0), {**HF, **UNRESTRICTED, "multiplicity": 1}, (1,)
    yield "N2-2.0-rhf", make_chain("N2", 2.0), {**HF, "spin": "restricted"}, (1,)
    yield "O2-2.0-hf", make_chain("O2", 2.0), {**HF, "multiplicity": 3}, (3,)
    yield "CO-2.5-hf", make_chain("CO", 2.5), {**HF, **UNRESTRICTED, "multiplicity": 1}, (1,)
    yield "F2-2.5-b3lyp", make_chain("F2", 2.5), {**B3LYP, **UNRESTRICTED}, (1, 3)
    yield "H2O-2.4-pbe", make_molecule("H2O", 2.5), PBE, (1, 3, 5)
    yield "C2H4-twisted-pbe", make_twisted_ethylene(), {**PBE, "basis": "6-31G"}, (1, 3)


def list_complexes():
    yield "NiC3O3-pbe", make_nickel_tricarbonyl(), {**PBE, "basis": "STO-3G"}, (1,)
    yield "TiO-pbe", make_chain("TiO", 1.62), PBE, (1, 3)
    yield "FeO-pbe", make_chain("FeO", 1.62), PBE, (3, 5, 7)
    yield "NiH-pbe", make_chain("NiH", 1.47), PBE, (2,)
    yield "CoO-b3lyp", make_chain("CoO", 1.63), {**B3LYP, "multiplicity": 4}, (4,)
    yield "CuCl2-pbe", make_chain("ClCuCl", 2.05), {**PBE, "basis": "6-31G"}, (2,)
    yield "CrC-hf", make_chain("CrC", 1.63), {**HF_SMALL, "multiplicity": 3}, (3,)
    yield "VO-hf", make_chain("VO", 1.59), {**HF_SMALL, "multiplicity": 4}, (4,)
    yield "FeF2-hf", make_chain("FFeF", 1.77), HF_SMALL, (3, 5)
    yield "MnF6-hf", make_octahedron("Mn", "F", 1.93), {**HF_SMALL, "charge": -3, "multiplicity": 5}, (5,)
    yield "FeO-gth", make_chain("FeO", 1.62), {**GTH, "multiplicity": 5}, (5,)
    yield "NiO-gth", make_chain("NiO", 1.63), GTH_MINIMAL, (1, 3)


def list_charged_dimers():
    yield "He2+-hf", make_chain("He2", 3.0), {**HF, "charge": 1}, (2,)
    yield "Ne2+-pbe", make_chain("Ne2", 3.5), {**PBE, "charge": 1}, (2,)
    yield "F2--b3lyp", make_chain("F2", 3.5), {**B3LYP, "charge": -1}, (2,)
    yield "(H2O)2+-hf", make_stacked_dimer("H2O", 3.5), {**HF_SMALL, "charge": 1}, (2,)
    yield "(N2)2+-hf", make_stacked_dimer("N2", 3.5), {**HF_SMALL, "charge": 1}, (2,)
    yield "(C2H4)2+-hf", make_stacked_dimer("C2H4", 5.0), {**HF_SMALL, "charge": 1}, (2,)
    yield "Ar2+-gth", make_chain("Ar2", 4.0), {**GTH, "charge": 1}, (2,)
    yield "(H2O)2+-gth", make_stacked_dimer("H2O", 5.0), {**GTH_MINIMAL, "charge": 1}, (2,)


def list_antiferromagnets():
    yield "H3-chain-gth", make_chain("H3", 2.5, [1, -1, 1]), GTH, (2,)
    yield "H6-ring-hf", make_ring("H6", 2.0), {**HF, **UNRESTRICTED}, (1, 3)
    yield "H4-square-pbe", make_ring("H4", 1.5), PBE, (1, 3)
    yield "Cr2-pbe", make_chain("Cr2", 1.68, [5, -5]), {**PBE, "basis": "6-31G"}, (1,)
    yield "Cr2-hf", make_chain("Cr2", 1.68), {**HF_SMALL, **UNRESTRICTED, "multiplicity": 1}, (1,)
    yield "Mn2-b3lyp", make_chain("Mn2", 3.4, [5, -5]), {**B3LYP, "basis": "6-31G"}, (1,)
    yield "Fe2O2-hf", make_bridged_dimer("Fe", "O", 2.6, 1.85, 4), HF_SMALL, (1,)
    yield "H8-crystal-gth", make_hydrogen_lattice(2.0), GTH_MINIMAL, (1,)
    yield "NiO-crystal-gth", make_nickel_oxide(), GTH_MINIMAL, (1,)


def list_metals():
    smeared = {"temperature": 300}
    yield "Fe4-gth", make_tetrahedron("Fe", 2.35), {**GTH, **smeared}, (13, 15)
    yield "Ni4-gth", make_tetrahedron("Ni", 2.3), {**GTH, **smeared}, (5,)
    yield "Al4-gth", make_ring("Al4", 2.6), {**GTH, **smeared}, (1, 3)
    yield "Li4-pbe", make_tetrahedron("Li", 2.9), {**PBE, "basis": "6-31G", **smeared}, (1, 3)
    yield "Fe2-pbe", make_chain("Fe2", 2.02), {**PBE, "basis": "6-31G", **smeared}, (7, 9)
    yield "Cu3-pbe", make_ring("Cu3", 2.35), {**PBE, "basis": "6-31G"}, (2,)
    yield "Al-crystal-gth", bulk("Al", cubic=True), {**GTH_MINIMAL, **smeared}, (1, 3)
    yield "Fe-crystal-gth", bulk("Fe", cubic=True), {**GTH_MINIMAL, **smeared}, (5, 7, 9)


def list_slabs():
    yield "LiF-on-BN-gth", make_adsorbate_slab(), GTH_MINIMAL, (1,)
    aluminium_nitride = make_hexagonal_slab("AlNAlN", 3.11, [0, 1, 1, 0], [0, 0.59, 2.49, 3.08])
    yield "AlN-0001-gth", aluminium_nitride, {**GTH_MINIMAL, "temperature": 300}, (1, 3)
    lithium_hydride = make_hexagonal_slab("LiHLiH", 2.89, [0, 1, 2, 0], 1.18 * np.arange(4))
    yield "LiH-111-gth", lithium_hydride, GTH_MINIMAL, (1, 3)


GROUPS = {
    "atoms": list_atoms,
    "radicals": list_radicals,
    "stretched": list_stretched_bonds,
    "complexes": list_complexes,
    "dimers": list_charged_dimers,
    "antiferromagnets": list_antiferromagnets,
    "metals": list_metals,
    "slabs": list_slabs,
}
CASES = [Case(name, group, *rest) for group, list_group in GROUPS.items() for name, *rest in list_group()]
