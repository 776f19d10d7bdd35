"""Structure files whose elements, cell or charge a generic reader would misread."""

import gzip
from pathlib import Path

import pytest

from lsdft import InputError
from lsdft.io.inputs import read_job


def format_pdb(*atoms, cell=None, group="P 1"):
    lines = [f"CRYST1{cell:9.3f}{cell:9.3f}{cell:9.3f}  90.00  90.00  90.00 {group}"] if cell else []
    for k, (name, residue, element, location) in enumerate((*atom, "", "")[:4] for atom in atoms):
        numbers = f"{3.0 * k:8.3f}{0:8.3f}{0:8.3f}{0.5 if location else 1:6.2f}{0:6.2f}"
        lines.append(f"HETATM{k:5} {name:4}{location:1}{residue:3} A{k:4}    {numbers}{element:>12}".rstrip())
    return "\n".join([*lines, ""])


def format_gro(*atoms):
    rows = [
        f"{k:5}{residue:5}{name:>5}{k:5}{0.3 * k:8.3f}   0.000   0.000"
        for k, (name, residue) in enumerate(atoms)
    ]
    return "\n".join(["title", str(len(rows)), *rows, "2 2 2", ""])


def format_cif(first, second, columns="label"):
    cell = [f"_cell_length_{x} 5.64(1)" for x in "abc"] + [
        f"_cell_angle_{x} 90" for x in ("alpha", "beta", "gamma")
    ]
    header = [f"_atom_site_{x}" for x in (*columns.split(), "fract_x", "fract_y", "fract_z")]
    return "\n".join(["data_x", *cell, "loop_", *header, f"{first} 0 0 0", f"{second} 5.0D-1 0.5 0.5", ""])


ATOM_NAMES = [
    ("NA", "NA"),
    ("CL", "CL-"),
    ("CA", "ALA"),
    ("OW", "SOL"),
    ("HG11", "VAL"),
    ("CA", "CA"),
    ("C12", "LIG"),
]
OXYGEN = ("O", "HOH", "O")
LAMMPS = "x\n\n2 atoms\n2 atom types\n0 5 xlo xhi\n0 5 ylo yhi\n0 5 zlo zhi\n\n"
LAMMPS += "{}Atoms # atomic\n\n1 1 0 0 0\n2 2 2 2 2\n"
HYDROXIDE = "2\n{}\nO 0 0 0\nH 0 0 1\n"
MOL = "x\n\n\n  2  1  0  0  0  0  0  0  0  0999 V2000\n    0.0000    0.0000    0.0000 O   0  5\n"
MOL += "    0.0000    0.0000    1.0000 H   0  0\n  1  2  1  0\nM  CHG  1   1  -1\nM  END\n$$$$\n"


@pytest.fixture
def read_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def round_trip_file(name, text, **options):
        Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        return read_job(Path(name), None, "run", options)

    return round_trip_file


@pytest.mark.parametrize(
    ("name", "text", "symbols", "periodic"),
    [
        ("a.pdb", format_pdb(*ATOM_NAMES), "NaClCOHCaC", False),
        ("a.pdb.gz", format_pdb(*ATOM_NAMES).lower(), "NaClCOHCaC", False),
        ("a.pdb", format_pdb(("CA", "LIG", "C"), ("Cl", "LIG"), ("ZN1", "LIG"), cell=9), "CClZn", True),
        ("a.pdb", format_pdb(OXYGEN, cell=1), "O", False),
        (
            "a.pdb",
            format_pdb(OXYGEN, cell=9) + "ENDMDL\n" + format_pdb(OXYGEN, OXYGEN) + "ENDMDL\nEND\n",
            "O2",
            True,
        ),
        ("a.gro", format_gro(*ATOM_NAMES), "NaClCOHCaC", True),
        ("a.cif", format_cif("Na1", "Cl1"), "NaCl", True),
        ("a.cif", format_cif("MG1", "o1"), "MgO", True),
        ("a.cif.gz", format_cif("NA1 NA+", "CL1 CL1-", "label type_symbol").upper(), "NaCl", True),
        ("a.lammps-data", LAMMPS.format("Masses\n\n1 22.99\n2 35.45\n\n"), "NaCl", True),
    ],
    ids=lambda value: str(value)[:10],
)
def test_elements_and_periodicity_are_parsed(read_file, name, text, symbols, periodic):
    atoms = read_file(name, text).atoms
    assert (str(atoms.symbols), atoms.pbc.all()) == (symbols, periodic)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.pdb", format_pdb(("CL1", "LIG")), "'CL1' may be C or Cl"),
        ("a.gro", format_gro(("SOD", "SOD")), "'SOD' is of no known element"),
        ("a.cif", format_cif("NA1", "CL1"), "'NA1' may be N or Na"),
        ("a.pdb", format_pdb(OXYGEN, cell=9, group="P 21 21 21"), "space group P 21 21 21"),
        ("a.pdb", format_pdb((*OXYGEN, "A"), (*OXYGEN, "B")), "alternate locations"),
        ("a.lammps-data", LAMMPS.format(""), "no elements"),
        ("a.xyz", HYDROXIDE.format("charge=0.4"), "Give --charge"),
    ],
    ids=lambda value: str(value)[:10],
)
def test_ambiguous_files_are_rejected(read_file, name, text, message):
    with pytest.raises(InputError, match=message):
        read_file(name, text)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.xyz", HYDROXIDE.format("Charge=-1, mult=3"), (-1, 3)),
        ("a.xyz", HYDROXIDE.format("partial_charge=0.3 charge=0.0"), (0, None)),
        ("a.sdf", MOL, (-1, None)),
        ("a.gjf", "#P hf/6-31g\n\ntitle\n\n1 3\nO 0.0 0.0 0.0\nH 0.0 0.0 1.0\n\n", (1, 3)),
    ],
    ids=lambda value: str(value)[:10],
)
def test_stated_charge_applies_unless_overridden(read_file, name, text, expected):
    for keywords, charge_spin in (({}, expected), ({"charge": 2}, (2, None))):
        settings = read_file(name, text, settings=keywords).settings
        assert (settings.charge, settings.multiplicity) == charge_spin


@pytest.mark.parametrize("comment", ["-1 1", "charge: -1", "spin: 3"])
def test_unparsed_charge_in_a_comment_gives_a_note(read_file, comment):
    assert "appears to specify a charge" in read_file("a.xyz", HYDROXIDE.format(comment)).notes[0]


def test_relaxed_structure_stores_its_charge(lsdft):
    Path("in.xyz").write_text(HYDROXIDE.format('Lattice="4 0 0 0 4 0 0 0 4"'))
    options = ["--xc", "lda", "--basis", "SZV-GTH", "--cutoff", 120, "--fmax", 100, "--device", "cpu"]
    assert not lsdft("relax", "in.xyz", "--charge", -1, *options)
    assert read_job(Path("in.relaxed.xyz"), None, "run", {}).settings.charge == -1
