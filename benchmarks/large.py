"""Times `lsdft run` on systems of 10,000 atoms or more, with LDA, DZVP-MOLOPT-SR-GTH and 300 Ry.

    python benchmarks/large.py [--device cpu|gpu] [--structures DIRECTORY] [ROW ...]

amorph_two_steps  two SCF steps of amorphous spiro-MeOTAD
amorph            the same, converged
tio2              one SCF step of a bare TiO2 nanoparticle, at a filter of 1e-5
anatase           anatase nanoparticles in acetonitrile (see anatase.py), converged
water             a repeated cell of liquid water, converged
silicon           rattled silicon, 4,096 atoms by default, converged
aluminium         rattled aluminium at 3,000 K, 2,048 atoms by default, converged by the solver fermi
cutout            a few molecules of amorph, converged by the sign iteration and by diagonalisation

--structures holds amorph.xyz and tio2.xyz: the structures of CP2K's benchmarks/QS_DM_LS, as extended XYZ
with their cells. "Converged" means lsdft's default --eps-scf. Each run is a fresh process, timed from start
to exit, after an untimed run of a small system with the same elements that fills the compile cache.
A row that fails does not stop the others, but sets the exit status to 1.
"""

import argparse
import sys
from pathlib import Path

import ase.io
import numpy as np
from anatase import build_anatase_in_acetonitrile, build_bulk, make_periodic_tree
from ase.build import bulk
from ase.data import covalent_radii
from ase.geometry import find_mic
from ase.units import Hartree
from programs import run_lsdft
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, connected_components
from scipy.spatial import KDTree

from lsdft.settings.options import DEVICES, Settings

WATER = Path(__file__).parents[1] / "examples" / "water32.xyz"
ROWS = ("amorph_two_steps", "amorph", "tio2", "anatase", "water", "silicon", "aluminium", "cutout")
STRUCTURE_FILES = {
    "amorph_two_steps": "amorph.xyz",
    "amorph": "amorph.xyz",
    "tio2": "tio2.xyz",
    "cutout": "amorph.xyz",
}
ROW_OPTIONS = {"amorph_two_steps": {"steps": 2}, "tio2": {"steps": 1, "eps_filter": 1e-5}}
ROW_OPTIONS["aluminium"] = {"solver": "fermi", "temperature": 3000}
CRYSTALS = {"silicon": "Si", "aluminium": "Al"}
RATTLE_AMPLITUDE = 0.05  # Angstrom
# This eps_scf makes the first step use the loosened filter and the second the full one, to compile both.
WARM_UP_OPTIONS = {"steps": 2, "eps_scf": 1e-2}
MAX_SOLVER_DIFFERENCE = 1e-6  # Hartree per atom
BOND_TOLERANCE = 1.2  # the longest bond, relative to the sum of the covalent radii
MIN_IMAGE_DISTANCE = 3.0  # Angstrom between a cut-out and its periodic images
HEADINGS = ("row", "atoms", "steps", "converged", "seconds", "peak GB", "Ha per atom", "gap, eV")


def find_bonds(atoms):
    """Return the sparse adjacency matrix of the covalent bonds in an orthorhombic periodic cell."""
    if not (atoms.cell.orthorhombic and atoms.pbc.all()):
        raise ValueError(f"expected an orthorhombic periodic cell, got {atoms.cell} and pbc={atoms.pbc}")
    radii = BOND_TOLERANCE * covalent_radii[atoms.numbers]
    tree = make_periodic_tree(atoms.positions, atoms.cell.lengths())
    first, second = tree.query_pairs(2 * radii.max(), output_type="ndarray").T
    _, distances = find_mic(atoms.positions[first] - atoms.positions[second], atoms.cell)
    bonded = distances < radii[first] + radii[second]
    return coo_array((np.ones(bonded.sum()), (first[bonded], second[bonded])), (len(atoms),) * 2).tocsr()


def split_molecules(atoms):
    """Return the connected components of the bond graph, each unwrapped across the cell boundary."""
    bonds, positions, lengths = find_bonds(atoms), atoms.positions.copy(), atoms.cell.lengths()
    _, labels = connected_components(bonds, directed=False)
    molecules = []
    for root in np.unique(labels, return_index=True)[1]:
        order, parents = breadth_first_order(bonds, root, directed=False)
        for index in order[1:]:
            positions[index] -= lengths * np.rint((positions[index] - positions[parents[index]]) / lengths)
        indices = np.sort(order)
        molecules.append(ase.Atoms(atoms.numbers[indices], positions[indices]))
    return molecules


def fit_cell(cluster, decrement=0.25):
    """Give `cluster` a periodic cell, shrunk until its images would be closer than MIN_IMAGE_DISTANCE."""
    positions = cluster.positions
    pair_count = len(KDTree(positions).query_pairs(MIN_IMAGE_DISTANCE))
    lengths = np.ptp(positions, axis=0) + MIN_IMAGE_DISTANCE
    axes = [0, 1, 2]
    while axes:
        axis = axes.pop(0)
        trial = lengths - decrement * np.eye(3)[axis]
        trial_count = len(make_periodic_tree(positions, trial).query_pairs(MIN_IMAGE_DISTANCE))
        # Under twice the distance, the tree could miss a contact with a second image of the same atom.
        if trial_count == pair_count and trial[axis] > 2 * MIN_IMAGE_DISTANCE:
            lengths = trial
            axes.append(axis)
    cluster.cell, cluster.pbc = lengths, True
    cluster.center()


def cut_out_molecules(atoms, molecule_count):
    """Return the `molecule_count` whole molecules nearest the cell's centre, in a cell of their own."""
    molecules = split_molecules(atoms)
    if not 1 <= molecule_count <= len(molecules):
        raise ValueError(f"molecule_count is {molecule_count}, expected 1 to {len(molecules)}")
    centroids = np.array([molecule.positions.mean(axis=0) for molecule in molecules])
    offsets, distances = find_mic(centroids - atoms.cell.lengths() / 2, atoms.cell)
    cluster = ase.Atoms()
    for index in np.argsort(distances)[:molecule_count]:
        molecules[index].translate(offsets[index] - centroids[index])
        cluster += molecules[index]
    fit_cell(cluster)
    return cluster


def build_crystal(row, repeat):
    atoms = bulk(CRYSTALS[row], cubic=True).repeat(repeat)
    atoms.rattle(RATTLE_AMPLITUDE, seed=1)
    return atoms


def build_system(row, arguments):
    if row in CRYSTALS:
        return build_crystal(row, arguments.repeat)
    if row == "water":
        return ase.io.read(arguments.water).repeat(arguments.repeat)
    if row == "anatase":
        return ase.io.read(arguments.anatase) if arguments.anatase else build_anatase_in_acetonitrile()
    atoms = ase.io.read(arguments.structures / STRUCTURE_FILES[row])
    return cut_out_molecules(atoms, arguments.molecules) if row == "cutout" else atoms


def build_warm_up_system(row, arguments):
    """Return a small system with the elements of `row`."""
    if row in CRYSTALS:
        return build_crystal(row, 2)
    if row == "water":
        return ase.io.read(arguments.water)
    if row == "anatase":
        return build_anatase_in_acetonitrile(min_atom_count=300, particle_count=1, diameter=9)
    if row == "tio2":
        return build_bulk().repeat((3, 3, 1))
    return cut_out_molecules(ase.io.read(arguments.structures / STRUCTURE_FILES[row]), 1)


def format_row(name, atom_count, run):
    gap = run.details.get("gap")
    bound = "" if run.details["solver"] == "diag" else ">= "  # the other solvers only bound the gap
    cells = (
        name,
        atom_count,
        run.steps,
        "yes" if run.converged else "no",
        f"{run.seconds:.1f}",
        f"{run.memory:.1f}",
        f"{run.energy / atom_count:.9f}",
        "" if gap is None else f"{bound}{gap * Hartree:.2f}",
    )
    return f"| {' | '.join(map(str, cells))} |"


def print_table(table_rows):
    print(f"\n| {' | '.join(HEADINGS)} |", "|---" * len(HEADINGS) + "|", *table_rows, sep="\n", flush=True)


def run_row(row, arguments, table_rows, warmed_up):
    """Run and check `row`, extending `table_rows` and the set `warmed_up` of (system, solver) pairs."""
    atoms, energies = build_system(row, arguments), []
    for solver in ("sign", "diag") if row == "cutout" else ("sign",):
        name = f"{row}, {solver}" if row == "cutout" else row
        options = {"solver": solver, "steps": Settings.max_scf, "eps_scf": Settings.eps_scf}
        options |= ROW_OPTIONS.get(row, {}) | dict(arguments.option)
        warm_up_key = STRUCTURE_FILES.get(row, row), solver
        if arguments.warm_up and warm_up_key not in warmed_up:
            print(f"\n== {name}: warm-up", flush=True)
            try:
                run_lsdft(build_warm_up_system(row, arguments), arguments.device, **options | WARM_UP_OPTIONS)
            except RuntimeError as error:
                print(f"The warm-up failed, so the time may include compilation: {error}", flush=True)
            warmed_up.add(warm_up_key)
        print(f"\n== {name}: {atoms.get_chemical_formula()}", flush=True)
        run = run_lsdft(atoms, arguments.device, stream_log=True, **options)
        table_rows.append(format_row(name, len(atoms), run))
        print_table(table_rows[-1:])
        timings = ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in run.details["timings"].items())
        print(f"\nSeconds by phase: {timings}", flush=True)
        assert run.converged or "steps" in ROW_OPTIONS.get(row, {}), f"not converged in {run.steps} steps"
        energies.append(run.energy / len(atoms))
    if row == "cutout":
        difference = energies[0] - energies[1]
        print(f"\nsign - diag: {difference:.2e} Ha per atom", flush=True)
        assert abs(difference) < MAX_SOLVER_DIFFERENCE, (
            f"sign and diag differ by {difference:.2e} Ha per atom, expected under {MAX_SOLVER_DIFFERENCE}"
        )


def parse_option(text):
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    return "steps" if name in ("max-scf", "max_scf") else name.replace("-", "_"), value


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all")
    parser.add_argument("--device", default="auto", choices=DEVICES)
    parser.add_argument("--structures", type=Path, metavar="DIRECTORY", help="holds amorph.xyz and tio2.xyz")
    parser.add_argument("--water", type=Path, default=WATER, metavar="FILE", help="the water cell")
    parser.add_argument(
        "--repeat", type=int, default=8, metavar="N", help="cells of water or a crystal along each axis"
    )
    parser.add_argument("--anatase", type=Path, metavar="FILE", help="from anatase.py; default: build it")
    parser.add_argument("--molecules", type=int, default=8, metavar="N", help="of the cut-out")
    parser.add_argument("--no-warm-up", dest="warm_up", action="store_false", help="skip the untimed runs")
    parser.add_argument(
        "--option",
        type=parse_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of `lsdft run` for every run, such as eps-filter=1e-7; repeatable",
    )
    arguments = parser.parse_args()
    arguments.rows = arguments.rows or ROWS
    for row in arguments.rows:
        if row not in ROWS:
            parser.error(f"unknown row {row!r}, expected one of {', '.join(ROWS)}")
        filename = STRUCTURE_FILES.get(row)
        if filename and not (arguments.structures and (arguments.structures / filename).is_file()):
            parser.error(f"row {row} needs --structures with a directory that holds {filename}")
    for path in (arguments.water, arguments.anatase):
        if path and not path.is_file():
            parser.error(f"{path} is not a file")
    if min(arguments.repeat, arguments.molecules) < 1:
        parser.error("--repeat and --molecules must be at least 1")
    return arguments


def main():
    arguments, table_rows, warmed_up, failed_rows = parse_arguments(), [], set(), []
    for row in arguments.rows:
        try:
            run_row(row, arguments, table_rows, warmed_up)
        except (AssertionError, RuntimeError, ValueError) as error:
            print(f"\nRow {row} failed: {error}", flush=True)
            failed_rows.append(row)
    print_table(table_rows)
    if failed_rows:
        sys.exit(f"Failed rows: {', '.join(failed_rows)}")


if __name__ == "__main__":
    main()
