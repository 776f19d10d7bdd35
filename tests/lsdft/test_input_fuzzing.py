"""A mutated input file gives a job that agrees with its text, or an `InputError` that names the cause."""

import random
import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from lsdft import InputError
from lsdft.io.inputs import read_job
from lsdft.settings.job import OPTION_GROUPS
from lsdft.system.structure import System

POSITIONS = "O 0.1 0.2 0.3\nH 0.87 0.25 0.89\nH -0.66 0.1 0.9\n"
PDB_ROW = "HETATM    {}  {}   HOH A   1      {:6.3f}  {:6.3f}  {:6.3f}  1.00  0.00           {}\n"
SAMPLES = {
    "in.xyz": f'3\nLattice="4.5 0 0 0 5.0 0 0 0 5.5" pbc="T T T" charge=0\n{POSITIONS}',
    "POSCAR": "water\n1.0\n4.5 0 0\n0 5.0 0\n0 0 5.5\nO H\n1 2\nCartesian\n" + re.sub("[OH] ", "", POSITIONS),
    "in.gjf": f"#p hf/6-31g\n\nwater\n\n0 1\n{POSITIONS}\n",
    "in.pwi": "&system\n ibrav=8, A=4.5, B=5.0, C=5.5, nat=3, ntyp=2, tot_charge=0\n/\n"
    f"ATOMIC_SPECIES\nO 1.0 O.upf\nH 1.0 H.upf\nATOMIC_POSITIONS angstrom\n{POSITIONS}",
    "in.sdf": "water\n\n\n  3  2  0  0  0  0  0  0  0  0999 V2000\n"
    + re.sub(r"(?m)^([OH]) (.*)", r"    \2 \1   0  0", POSITIONS)
    + "  1  2  1  0\n  1  3  1  0\nM  END\n",
    "in.pdb": "CRYST1    4.500    5.000    5.500  90.00  90.00  90.00 P 1\n"
    + "".join(
        PDB_ROW.format(index, symbol, *map(float, position), symbol)
        for index, (symbol, *position) in enumerate(map(str.split, POSITIONS.splitlines()))
    ),
    "in.cif": "data_water\n_cell_length_a 4.5\n_cell_length_b 5.0\n_cell_length_c 5.5\nloop_\n"
    f"_atom_site_label\n_atom_site_Cartn_x\n_atom_site_Cartn_y\n_atom_site_Cartn_z\n{POSITIONS}",
    "in.inp": f"""@SET SIDE 4.5;&GLOBAL;RUN_TYPE MD # a comment;&END GLOBAL
&FORCE_EVAL;&DFT;BASIS_SET_FILE_NAME GTH_BASIS_SETS;&MGRID;CUTOFF [hartree] 75;NGRIDS 5;&END
&XC;&XC_FUNCTIONAL PBE;&END XC_FUNCTIONAL;&END XC;&END DFT
&SUBSYS;&CELL;ABC ${{SIDE}} 5.0 5.5;&END CELL;&COORD;{POSITIONS}&END COORD
&KIND O;BASIS_SET DZVP-GTH;POTENTIAL GTH-PBE-q6;&END;&KIND H;BASIS_SET ORB SZV-GTH;POTENTIAL GTH-PBE;&END
&END SUBSYS;&END FORCE_EVAL;&MOTION;&MD;STEPS 2;&END;&CONSTRAINT;&FIXED_ATOMS;LIST 1..2;&END;&END;&END
""".replace(";", "\n"),
    "in.toml": """structure = "in.xyz";basis-file = 'basis';pseudo-file = 'pseudo';cell = [4.5, 5.0, 5.5]
cutoff = 150;eps-filter = 1.0e-7;basis = "SZV-GTH";[kinds.O];basis = "DZVP-GTH";[md];steps = 7
""".replace(";", "\n"),
    "basis": "H SZV-GTH\n1\n1 0 1 2 1 1\n0.7 1 1\n0.2 1 0\nO DZVP-GTH\n1\n1 0 1 1 1 1\n0.7 1 1\n",
    "pseudo": "H GTH-PBE\n1\n0.2 1 -4\n0\nO GTH-PBE\n2 4\n0.25 2 -4.0 0.5\n1\n0.3 2 1.0 2.0\n3.0\n",
}
PARAMETER_FILES = ("basis", "pseudo")
STRUCTURE_FILES = SAMPLES.keys() - {"in.toml", *PARAMETER_FILES}
FIXED_COLUMN_FILES = ("in.pdb", "in.sdf")
TOKENS = (
    "0 -1 1e400 nan 1e12 999999999999 1/0 .. & &END @SET @IF $X ${ [ [] \" ' = , \\ \0 \u00b2 T O 7 {} \n"
)
NUMBER = re.compile(r"-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?")
# A message names a file, an option or a part of the input, and does not repeat an internal error.
OPTION_NAMES = [field.name for group in OPTION_GROUPS.values() for field in fields(group)]
SUBJECT = re.compile(
    "|".join([*SAMPLES, *OPTION_NAMES, "atom", "coordinate", "lattice", "pseudopotential", "file"]), re.I
)
INTERNAL_ERROR = re.compile(
    "out of (range|bounds)|NoneType|unpack|literal|broadcast|shape|zip|operand|sequence"
)


@pytest.fixture(autouse=True)
def write_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in SAMPLES.items():
        Path(name).write_text(text)


def load_job(name, text):
    Path(name).write_text(text)
    job = read_job(Path("in.toml" if name in PARAMETER_FILES else name), None, "run", {})
    return job, System.from_atoms(job.atoms, job.settings)


def summarise_job(job, system):
    atoms = job.atoms
    return {
        "atoms": [x.tolist() for x in (atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc)],
        "constraints": str(atoms.constraints),
        "options": (job.task, job.settings, job.dynamics),
        "kinds": system.kinds,
    }


def mutate_tokens(text, rng):
    tokens = re.split(r"(\s+|[=:\"])", text)
    for _ in range(rng.randint(1, 2)):
        replacements = ["", rng.choice(tokens), *[rng.choice(TOKENS.split(" "))] * 2]
        tokens[rng.randrange(len(tokens))] = rng.choice(replacements)
    return "".join(tokens)


def mutate_formatting(text, rng, has_fixed_columns):
    """Change line ends and, unless `has_fixed_columns`, spaces and the notation of numbers."""
    text = re.sub("\n", lambda _: rng.choice(["\n", "\r\n", " \n"]), text)
    if has_fixed_columns:
        return text
    text = re.sub(r"\b\d+\.\d+\b", lambda match: match[0] + rng.choice(["", "00", "e0", "D+00"]), text)
    return re.sub(" ", lambda _: rng.choice([" ", "   ", "\t"]), text)


def list_coordinate_values(name, text):
    """Return the numbers that a coordinate can equal, or None if coordinates are relative to the cell."""
    if name == "in.pdb":
        columns = (line[start : start + 8] for line in text.split("\n") for start in (30, 38, 46))
        return [float(column) for column in columns if NUMBER.fullmatch(column.strip())]
    if name == "in.cif" or any(unit in SAMPLES[name] and unit not in text for unit in ("Cart", "angstrom")):
        return None
    scale = float(text.split("\n", 1)[1].split()[0]) if name == "POSCAR" else 1
    return [scale * float(x) for x in NUMBER.findall(text if name in STRUCTURE_FILES else POSITIONS)]


def assert_job_matches_text(name, text, job, system):
    """Every coordinate must be a number of `text`, and the cell and the kinds must be finite."""
    atoms = job.atoms
    if (values := list_coordinate_values(name, text)) is not None:
        assert np.isclose(atoms.positions.reshape(-1, 1), values, 1e-12, 0).any(axis=1).all(), text
    assert len(atoms) == system.n_atoms > 0 and (atoms.get_masses() > 0).all()
    assert np.isfinite(system.positions).all() and 0 < system.volume < np.inf
    for kind in system.kinds:
        potential = kind.pseudopotential
        assert (
            potential.valence > 0
            and np.isfinite([*potential.coupling.flat, *potential.local_polynomial]).all()
        )
        assert all(np.isfinite(shell.coefficients).all() for shell in kind.shells + potential.projectors)


@pytest.mark.parametrize("name", SAMPLES)
def test_formatting_does_not_change_the_job(name):
    rng, expected = random.Random(name), summarise_job(*load_job(name, SAMPLES[name]))
    for _ in range(10):
        text = mutate_formatting(SAMPLES[name], rng, name in FIXED_COLUMN_FILES)
        assert summarise_job(*load_job(name, text)) == expected, text


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("mutant_count", [75, pytest.param(150, marks=pytest.mark.slow)])
def test_a_mutant_gives_a_consistent_job_or_names_the_cause(name, mutant_count):
    rng, expected, rejected_count = random.Random(name), summarise_job(*load_job(name, SAMPLES[name])), 0
    for _ in range(mutant_count):
        text = mutate_tokens(SAMPLES[name], rng)
        try:
            job, system = load_job(name, text)
        except InputError as error:
            rejected_count += 1
            assert SUBJECT.search(str(error)) and not INTERNAL_ERROR.search(str(error)), text
            assert len(str(error)) < 500, text
            continue
        assert_job_matches_text(name, text, job, system)
        actual = summarise_job(job, system)
        if [*map(str.split, text.split("\n"))] == [*map(str.split, SAMPLES[name].split("\n"))]:
            assert actual == expected, text
        elif name in PARAMETER_FILES:
            assert actual | {"kinds": None} == expected | {"kinds": None}, text
    assert mutant_count / 4 < rejected_count < mutant_count
