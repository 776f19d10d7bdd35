"""Builds hydrated anatase nanoparticles in liquid acetonitrile, in a periodic cubic cell.

    python benchmarks/anatase.py OUTPUT.xyz [--atoms N] [--particles N] [--diameter ANGSTROM] [--seed N]

The structure is never relaxed by DFT, so the construction has to give it a gap. Each particle is a neutral,
centrosymmetric (TiO2)n(H2O)m with six-coordinate Ti(IV), and the solvent is minimised with Ewald
electrostatics, which removes the long-wave potential of randomly oriented dipoles.
Units are Angstrom, eV and the elementary charge. For a small cell: --atoms 300 --particles 1 --diameter 9.
"""

import argparse
import math
from itertools import product

import numba
import numpy as np
from ase import Atoms, units
from ase.calculators import acn
from scipy.optimize import minimize
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

COULOMB_CONSTANT = units.Hartree * units.Bohr

# Anatase at room temperature: Horn, Schwerdtfeger and Meagher, Z. Kristallogr. 136, 273 (1972).
LATTICE_LENGTHS = np.array([3.7842, 3.7842, 9.5146])
OXYGEN_Z = 0.2081
TITANIUM_SITES = np.array([[0, 0, 0], [0.5, 0.5, 0.5], [0, 0.5, 0.25], [0.5, 0, 0.75]])
INVERSION_CENTRE = np.array([0, 0.25, 0.125])

TI_O_CUTOFF = 2.4
MAX_TERMINAL_LIGANDS = 3
# Typical Ti-O lengths by (Ti neighbours, H neighbours) of the O. Three-coordinate O keeps the bulk's.
TI_O_LENGTHS = {(2, 0): 1.84, (1, 1): 1.86, (1, 2): 2.18}
MIN_O_O_DISTANCE = 2.5  # about that of a shared octahedral edge
O_H_LENGTH = 0.975
H_O_H_ANGLE = math.radians(106)
TI_O_H_ANGLE = math.radians(114)
# Ti and O: Matsui and Akaogi, Mol. Simul. 6, 239 (1991). H has the same fraction of its formal charge.
PARTICLE_CHARGES = {"Ti": 2.196, "O": -1.098, "H": 0.549}
POTENTIAL_PENALTY = 1.0  # eV/V^2 per site
PARTICLE_RADII = {"Ti": 1.6, "O": 1.6, "H": 0.6}  # the small H admits hydrogen bonds
PARTICLE_VOLUME_RADII = {"Ti": 2.2, "O": 2.1, "H": 1.2}  # bounds of the volume that holds no solvent

SOLVENT_DENSITY = 0.78  # g/cm^3
# The three-site model of Guardia et al., Mol. Simul. 26, 287 (2001), as ASE has it, with uncharged H added.
SOLVENT_CHARGES = [acn.q_me, acn.q_c, acn.q_n, 0, 0, 0]
SOLVENT_RADII = [1.8, 1.8, 1.65, 1.25, 1.25, 1.25]
C_H_LENGTH = 1.09
C_C_H_ANGLE = math.radians(109.8)

CONTACT_STIFFNESS = 2.0  # eV/Angstrom^2, of the harmonic repulsion between overlapping radii
EWALD_CUTOFF = 8.5
EWALD_DECAY = 2.5  # both Ewald sums end where their Gaussian is exp(-EWALD_DECAY^2)
SOLVENT_STEPS = 200
# Layouts with all particles equivalent, so that their band edges coincide; in fractions of the cell.
PARTICLE_SITES = {
    1: [[0.5, 0.5, 0.5]],
    2: [[0.25, 0.25, 0.25], [0.75, 0.75, 0.75]],
    4: [[0.25, 0.25, 0.25], [0.75, 0.75, 0.25], [0.75, 0.25, 0.75], [0.25, 0.75, 0.75]],
    8: list(product([0.25, 0.75], repeat=3)),
}
MIN_PARTICLE_DISTANCE = 3.0


def build_bulk():
    """Return the conventional cell of anatase, with an inversion centre at the origin."""
    titanium, offset = TITANIUM_SITES - INVERSION_CENTRE, np.array([0, 0, OXYGEN_Z])
    fractions = np.vstack([titanium, titanium + offset, titanium - offset]) % 1
    return Atoms("Ti4O8", scaled_positions=fractions, cell=LATTICE_LENGTHS, pbc=True)


def cut_octahedra(diameter):
    """Return the Ti and O positions of the TiO6 octahedra that are centred in a sphere about the origin."""
    repeats = np.ceil((diameter / 2 + TI_O_CUTOFF) / LATTICE_LENGTHS).astype(int)
    crystal = build_bulk().repeat(2 * repeats)
    positions = crystal.positions - repeats * LATTICE_LENGTHS
    titanium, oxygen = positions[crystal.symbols == "Ti"], positions[crystal.symbols == "O"]
    titanium = titanium[np.linalg.norm(titanium, axis=1) <= diameter / 2]
    while len(titanium):
        bonds = cdist(titanium, oxygen) < TI_O_CUTOFF
        attached = bonds[:, bonds.sum(axis=0) == 1].sum(axis=1) <= MAX_TERMINAL_LIGANDS
        if attached.all():
            return titanium, oxygen[bonds.any(axis=0)]
        titanium = titanium[attached]
    raise ValueError(f"diameter={diameter} leaves no Ti with at most {MAX_TERMINAL_LIGANDS} terminal ligands")


def assign_protons(titanium, oxygen):
    """Return each O's proton count: 1 on terminal O, and 2 where the potential is lowest, until neutral."""
    terminal = (cdist(oxygen, titanium) < TI_O_CUTOFF).sum(axis=1) == 1
    proton_counts = terminal.astype(int)
    water_count = 2 * len(oxygen) - 4 * len(titanium) - terminal.sum()
    if water_count > terminal.sum():
        raise ValueError(f"{terminal.sum()} terminal O cannot hold {water_count} more H; change diameter")
    inverse_distances = 1 / (cdist(oxygen, oxygen) + np.diag(np.full(len(oxygen), np.inf)))
    titanium_potential = (4 / cdist(oxygen, titanium)).sum(axis=1)
    images = cdist(oxygen, -oxygen).argmin(axis=1)
    for _ in range(water_count // 2):
        # Rounded, so that ties between equivalent sites resolve identically on every machine.
        potential = (titanium_potential + inverse_distances @ (proton_counts - 2)).round(6)
        index = np.where(proton_counts == 1, potential, np.inf).argmin()
        proton_counts[[index, images[index]]] = 2
    return proton_counts


def minimise_pair_energy(
    positions, movable, lengths, stiffness, min_distances, charge_products, penalty=None
):
    """Minimise springs, contact repulsion and Coulomb terms, which are given as pair matrices.

    `penalty` maps the distance matrix to a further energy and its derivative by each pair's distance.
    """
    positions = positions.copy()

    def compute_energy(coordinates):
        positions[movable] = coordinates.reshape(-1, 3)
        distances = cdist(positions, positions) + np.eye(len(positions))
        strain, overlap = distances - lengths, np.minimum(distances - min_distances, 0)
        coulomb = COULOMB_CONSTANT * charge_products / distances
        energy = (stiffness * strain**2 / 2 + 10 * overlap**2 + coulomb).sum() / 2
        weights = (stiffness * strain + 20 * overlap - coulomb / distances) / distances
        if penalty:
            penalty_energy, derivatives = penalty(distances)
            energy, weights = energy + penalty_energy, weights + derivatives / distances
        gradient = weights.sum(axis=1)[:, None] * positions - weights @ positions
        return energy, gradient[movable].ravel()

    start = positions[movable].ravel()
    result = minimize(compute_energy, start, jac=True, method="L-BFGS-B", options={"maxiter": 400})
    positions[movable] = result.x.reshape(-1, 3)
    return positions


def relax_framework(titanium, oxygen, proton_counts):
    """Return the Ti and O positions with the surface bonds near TI_O_LENGTHS."""
    positions, count = np.vstack([titanium, oxygen]), len(titanium)
    lengths = cdist(positions, positions)
    bonds = lengths[count:, :count] < TI_O_CUTOFF
    stiffness = 1.0 * (lengths < 4.0)  # weak springs preserve the lattice's angles
    for index, (row, proton_count) in enumerate(zip(bonds, proton_counts, strict=True), start=count):
        neighbours = np.flatnonzero(row)
        stiffness[index, neighbours] = stiffness[neighbours, index] = 20
        if length := TI_O_LENGTHS.get((len(neighbours), proton_count)):
            lengths[index, neighbours] = lengths[neighbours, index] = length
    np.fill_diagonal(stiffness, 0)
    min_distances = np.pad(MIN_O_O_DISTANCE * (1 - np.eye(len(oxygen))), (count, 0))
    positions = minimise_pair_energy(positions, slice(None), lengths, stiffness, min_distances, 0)
    return positions[:count], positions[count:]


def make_potential_penalty(particle, charges):
    """Return a penalty on the variance of the point-charge potential over sites of equal coordination.

    The band edges follow this potential, so any variation across the particle narrows the gap.
    """
    distances, symbols = particle.get_all_distances(), particle.symbols
    coordination = (distances[:, symbols == "Ti"] < TI_O_CUTOFF).sum(axis=1)
    site_groups = [symbols == "Ti", *((symbols == "O") & (coordination == count) for count in (2, 3))]

    def compute_penalty(distances):
        terms = COULOMB_CONSTANT * charges / distances
        np.fill_diagonal(terms, 0)
        potential, deviations = terms.sum(axis=1), np.zeros(len(charges))
        for mask in filter(np.any, site_groups):
            deviations[mask] = potential[mask] - potential[mask].mean()
        derivatives = -POTENTIAL_PENALTY * deviations[:, None] * terms / distances
        return POTENTIAL_PENALTY * deviations @ deviations / 2, derivatives + derivatives.T

    return compute_penalty


def add_hydrogens(titanium, oxygen, proton_counts, rng):
    """Return the particle, with each OH and H2O oriented for a low energy and a uniform potential."""
    images = cdist(oxygen, -oxygen).argmin(axis=1)
    indices = np.arange(len(oxygen))
    # Only one O of each inversion pair is protonated at random; its image gets the inverted H.
    parents = np.repeat(indices, proton_counts * (indices < images))
    parents = np.r_[parents, images[parents]]
    metals = cdist(oxygen[parents], titanium).argmin(axis=1)
    bonds = oxygen[parents] - titanium[metals]
    bond_lengths = np.linalg.norm(bonds, axis=1)
    half = len(parents) // 2
    directions = (bonds / bond_lengths[:, None])[:half] + 0.4 * rng.normal(size=(half, 3))
    directions *= O_H_LENGTH / np.linalg.norm(directions, axis=1)[:, None]
    hydrogen = oxygen[parents] + np.vstack([directions, -directions])

    formula = f"Ti{len(titanium)}O{len(oxygen)}H{len(hydrogen)}"
    particle = Atoms(formula, np.vstack([titanium, oxygen, hydrogen]))
    is_hydrogen = particle.symbols == "H"
    rows = np.flatnonzero(is_hydrogen)
    lengths = np.zeros((len(particle), len(particle)))
    lengths[rows, len(titanium) + parents] = O_H_LENGTH
    lengths[rows, metals] = np.sqrt(
        bond_lengths**2 + O_H_LENGTH**2 - 2 * bond_lengths * O_H_LENGTH * math.cos(TI_O_H_ANGLE)
    )
    lengths[np.ix_(rows, rows)] = (
        np.triu(parents[:, None] == parents, 1) * 2 * O_H_LENGTH * math.sin(H_O_H_ANGLE / 2)
    )
    lengths += lengths.T
    stiffness = np.select([lengths == O_H_LENGTH, lengths > 0], [200.0, 40.0])
    nonbonded = (is_hydrogen[:, None] | is_hydrogen) & (lengths == 0) & ~np.eye(len(particle), dtype=bool)
    charges = np.array([PARTICLE_CHARGES[symbol] for symbol in particle.symbols])
    radii = np.array([{"Ti": 1.5, "O": 0.9, "H": 1.0}[symbol] for symbol in particle.symbols])
    terms = lengths, stiffness, nonbonded * np.add.outer(radii, radii), nonbonded * np.outer(charges, charges)
    penalty = make_potential_penalty(particle, charges)
    hydrogen = minimise_pair_energy(particle.positions, is_hydrogen, *terms, penalty)[is_hydrogen]
    # Rounding errors can break the symmetry during the minimisation.
    particle.positions[is_hydrogen] = np.vstack([hydrogen[:half], -hydrogen[:half]])
    return particle


def build_particle(diameter, rng):
    """Return a centrosymmetric (TiO2)n(H2O)m about the origin, with all Ti within `diameter`."""
    titanium, oxygen = cut_octahedra(diameter)
    proton_counts = assign_protons(titanium, oxygen)
    return add_hydrogens(*relax_framework(titanium, oxygen, proton_counts), proton_counts, rng)


def build_acetonitrile():
    """Return CH3CN along z, about the midpoint of its methyl C and its N."""
    radius, height = C_H_LENGTH * math.sin(C_C_H_ANGLE), C_H_LENGTH * math.cos(C_C_H_ANGLE)
    hydrogen = [[radius * math.cos(x), radius * math.sin(x), height] for x in np.radians([0, 120, 240])]
    positions = np.array([[0, 0, 0], [0, 0, acn.r_mec], [0, 0, acn.r_men], *hydrogen])
    return Atoms("CCNH3", positions - [0, 0, acn.r_men / 2])


def estimate_volume(particle, spacing=0.4):
    """Return the volume of the union of spheres with PARTICLE_VOLUME_RADII."""
    extent = np.abs(particle.positions).max() + max(PARTICLE_VOLUME_RADII.values())
    points = make_cubic_grid(np.arange(-extent, extent, spacing))
    inside = np.zeros(len(points), dtype=bool)
    for symbol, radius in PARTICLE_VOLUME_RADII.items():
        tree = KDTree(particle.positions[particle.symbols == symbol])
        inside |= tree.query(points, distance_upper_bound=radius)[0] < radius
    return inside.sum() * spacing**3


def make_cubic_grid(axis):
    return np.stack(np.meshgrid(axis, axis, axis, indexing="ij"), axis=-1).reshape(-1, 3)


def make_periodic_tree(positions, cell_length):
    # The second modulo maps to 0 a tiny negative coordinate that the first rounds up to cell_length.
    return KDTree(positions % cell_length % cell_length, boxsize=cell_length)


def find_intermolecular_pairs(positions, molecule_indices, cell_length, cutoff):
    pairs = make_periodic_tree(positions, cell_length).query_pairs(cutoff, output_type="ndarray")
    return pairs[molecule_indices[pairs[:, 0]] != molecule_indices[pairs[:, 1]]]


@numba.njit
def compute_pair_forces(positions, pairs, cell_length, radii, charges, alpha):
    """Return the forces of the contact repulsion and of the real-space Ewald sum."""
    forces, vector = np.zeros_like(positions), np.empty(3)
    for index in range(len(pairs)):
        i, j = pairs[index, 0], pairs[index, 1]
        for axis in range(3):
            difference = positions[i, axis] - positions[j, axis]
            vector[axis] = difference - cell_length * np.rint(difference / cell_length)
        distance = math.sqrt(vector[0] ** 2 + vector[1] ** 2 + vector[2] ** 2)
        force = CONTACT_STIFFNESS * max(radii[i] + radii[j] - distance, 0.0)
        if charges[i] * charges[j] != 0:
            x = alpha * distance
            screening = math.erfc(x) + 2 / math.sqrt(math.pi) * x * math.exp(-x * x)
            # The floor keeps opposite charges from collapsing while the initial overlaps resolve.
            force += COULOMB_CONSTANT * charges[i] * charges[j] * screening / max(distance, 1.8) ** 2
        for axis in range(3):
            forces[i, axis] += force * vector[axis] / distance
            forces[j, axis] -= force * vector[axis] / distance
    return forces


def compute_reciprocal_forces(positions, charges, cell_length, alpha):
    """Return the forces of the reciprocal Ewald sum, whose phase factors separate by axis."""
    max_index = math.ceil(EWALD_DECAY * alpha * cell_length / math.pi)
    k = 2 * math.pi / cell_length * np.arange(-max_index, max_index + 1)
    kx, ky, kz = k[max_index:, None, None], k[:, None], k
    squares = kx**2 + ky**2 + kz**2
    squares[0, max_index, max_index] = np.inf
    kernel = 4 * math.pi * COULOMB_CONSTANT / cell_length**3 * np.exp(-squares / (4 * alpha**2)) / squares
    kernel[1:] *= 2  # kx < 0 is the complex conjugate
    x, y, z = np.exp(1j * positions.T[:, :, None] * k).astype(np.complex64)
    xy = (x[:, max_index:, None] * y[:, None, :]).reshape(len(positions), -1)
    structure_factor = (xy.T @ (charges[:, None].astype(np.float32) * z)).reshape(kernel.shape)
    coefficients = kernel * structure_factor.conj()
    field = [
        ((xy @ (component * coefficients).reshape(-1, len(k)).astype(np.complex64)) * z).imag.sum(axis=1)
        for component in (kx, ky, kz)
    ]
    return charges[:, None] * np.transpose(field)


def choose_solvent_centres(solute, molecule_count, rng):
    """Return jittered sites of the coarsest cubic grid that has `molecule_count` sites outside `solute`."""
    cell_length = solute.cell[0, 0]
    tree, divisions = make_periodic_tree(solute.positions, cell_length), 1
    while True:
        sites = make_cubic_grid(np.arange(divisions) * cell_length / divisions)
        sites = sites[tree.query(sites)[0] > 2.8]
        if len(sites) >= molecule_count:
            return rng.permutation(sites)[:molecule_count] + rng.normal(0, 0.4, (molecule_count, 3))
        divisions += 1


def build_solvent(solute, molecule_count, rng):
    """Return rigid acetonitrile molecules about the fixed `solute`, minimised by descent with momentum."""
    molecule, cell_length = build_acetonitrile(), solute.cell[0, 0]
    centres = choose_solvent_centres(solute, molecule_count, rng)
    rotations = Rotation.from_quat(rng.normal(size=(molecule_count, 4)))
    charges = np.r_[[PARTICLE_CHARGES[x] for x in solute.symbols], SOLVENT_CHARGES * molecule_count]
    radii = np.r_[[PARTICLE_RADII[x] for x in solute.symbols], SOLVENT_RADII * molecule_count]
    # Forces within a rigid body cancel, so those pairs are omitted; the fixed solute counts as one body.
    molecule_indices = np.r_[np.full(len(solute), -1), np.arange(molecule_count).repeat(len(molecule))]
    charged, zeros = np.flatnonzero(charges), np.zeros_like(charges)
    cutoff = min(EWALD_CUTOFF, cell_length / 2)
    alpha = EWALD_DECAY / cutoff
    velocities = np.zeros((2, molecule_count, 3))  # translation and rotation vector per step
    mobilities = np.array([0.06, 0.03])[:, None, None]
    for step in range(SOLVENT_STEPS + 1):
        offsets = molecule.positions @ rotations.as_matrix().transpose(0, 2, 1)
        positions = np.vstack([solute.positions, (centres[:, None] + offsets).reshape(-1, 3)])
        if step == SOLVENT_STEPS:
            break
        if step % 5 == 0:
            contacts = find_intermolecular_pairs(positions, molecule_indices, cell_length, 4.5)
            coulomb_pairs = charged[
                find_intermolecular_pairs(positions[charged], molecule_indices[charged], cell_length, cutoff)
            ]
        forces = compute_pair_forces(positions, contacts, cell_length, radii, zeros, alpha)
        forces += compute_pair_forces(positions, coulomb_pairs, cell_length, zeros, charges, alpha)
        forces[charged] += compute_reciprocal_forces(positions[charged], charges[charged], cell_length, alpha)
        forces = forces[len(solute) :].reshape(offsets.shape)
        velocities = 0.93 * velocities + mobilities * np.sum([forces, np.cross(offsets, forces)], axis=2)
        velocities /= np.maximum(np.linalg.norm(velocities, axis=2, keepdims=True) / 0.15, 1)
        centres += velocities[0]
        rotations = Rotation.from_rotvec(velocities[1]) * rotations
    positions = (centres[:, None] % cell_length + offsets).reshape(-1, 3)
    return Atoms(np.tile(molecule.numbers, molecule_count), positions)


def build_anatase_in_acetonitrile(min_atom_count=10_000, particle_count=4, diameter=16.0, seed=0):
    """Return randomly oriented copies of one particle, followed by whole solvent molecules.

    `diameter` bounds the Ti positions; the ligands add about 4 Angstrom. The solvent brings the system to
    `min_atom_count`, and the cell follows from its density.
    """
    if particle_count not in PARTICLE_SITES:
        raise ValueError(f"particle_count is {particle_count}, expected one of {list(PARTICLE_SITES)}")
    if not diameter > 0:
        raise ValueError(f"diameter is {diameter}, expected a positive length in Angstrom")
    rng = np.random.default_rng(seed)
    particle, molecule = build_particle(diameter, rng), build_acetonitrile()
    molecule_count = max(1, math.ceil((min_atom_count - particle_count * len(particle)) / len(molecule)))
    molecule_volume = molecule.get_masses().sum() / units.mol / SOLVENT_DENSITY * 1e24
    cell_length = (particle_count * estimate_volume(particle) + molecule_count * molecule_volume) ** (1 / 3)
    solute = Atoms(cell=[cell_length] * 3, pbc=True)
    for site in PARTICLE_SITES[particle_count]:
        rotation = Rotation.from_quat(rng.normal(size=4))
        solute += Atoms(particle.numbers, rotation.apply(particle.positions) + cell_length * np.array(site))
    # A pair that the isolated particles lack is a contact with another particle or with a periodic image.
    pair_count = len(make_periodic_tree(solute.positions, cell_length).query_pairs(MIN_PARTICLE_DISTANCE))
    if pair_count > particle_count * len(KDTree(particle.positions).query_pairs(MIN_PARTICLE_DISTANCE)):
        raise ValueError(
            f"min_atom_count={min_atom_count} gives a cell of {cell_length:.1f} Angstrom, in which particles "
            f"of diameter={diameter} are closer than {MIN_PARTICLE_DISTANCE} Angstrom"
        )
    return solute + build_solvent(solute, molecule_count, rng)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", help="the structure file to write")
    parser.add_argument("--atoms", type=int, default=10_000, help="the minimum atom count")
    parser.add_argument("--particles", type=int, default=4, choices=PARTICLE_SITES)
    parser.add_argument("--diameter", type=float, default=16.0, help="of the sphere that holds the Ti atoms")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    try:
        atoms = build_anatase_in_acetonitrile(
            arguments.atoms, arguments.particles, arguments.diameter, arguments.seed
        )
    except ValueError as error:
        parser.error(str(error))
    atoms.write(arguments.output)
    print(f"{atoms.get_chemical_formula()}: {len(atoms)} atoms in a cube of {atoms.cell[0, 0]:.2f} Angstrom")
