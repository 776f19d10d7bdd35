"""Units, charges, radicals, isotopes and cells that Gaussian, PDB, SDF, pw.x and XYZ files state."""

import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import molecule

from lsdft import InputError
from lsdft.io.inputs import read_job

PDB = (
    "HETATM    1  O   OH  A   1       0.000   0.000   0.000  1.00  0.00           O{}\n"
    "HETATM    2  H   OH  A   1       0.000   0.000   0.970  1.00  0.00           H\nEND\n"
)
V3000 = (
    "x\n\n\n  0  0  0     0  0            999 V3000\nM  V30 BEGIN CTAB\nM  V30 COUNTS 2 1 0 0 0\n"
    "M  V30 BEGIN ATOM\nM  V30 1 O 0 0 0 0 -\nM  V30 {}\nM  V30 2 H 0 0 0.97 0\nM  V30 END ATOM\n"
    "M  V30 BEGIN BOND\nM  V30 1 1 1 2\nM  V30 END BOND\nM  V30 END CTAB\nM  END\n"
)
ESPRESSO = """ &control
  pseudo_dir = "./pseudo/"
 /
 &system
  nat = 2  ntyp = 2, ! tot_charge = 3
  {}
 /
ATOMIC_SPECIES
O 1.0 O.upf
H1 2.014 H.upf
ATOMIC_POSITIONS {}
O 0 0 0 0 0 0
H1 0 0 1.4d0
{}"""
ESPRESSO_OUTPUT = """
     Program PWSCF v.7.2 starts
     lattice parameter (alat)  =      10.0000  a.u.
     number of atoms/cell      =            2
     number of atomic types    =            2
     number of electrons       =         6.00 (up:   4.00, down:   2.00)
     celldm(1)=  10.000000  celldm(2)=   0.000000  celldm(3)=   0.000000
     crystal axes: (cart. coord. in units of alat)
               a(1) = (   1.000000   0.000000   0.000000 )
               a(2) = (   0.000000   1.000000   0.000000 )
               a(3) = (   0.000000   0.000000   1.000000 )
     atomic species   valence    mass     pseudopotential
        O              6.00    15.99900     O ( 1.00)
        H              1.00     1.00800     H ( 1.00)
     site n.     atom                  positions (alat units)
         1           O   tau(   1) = (   0.0000000   0.0000000   0.0000000  )
         2           H   tau(   2) = (   0.0000000   0.0000000   0.1800000  )
!    total energy              =     -31.00000000 Ry
"""
GAUSSIAN_OUTPUT = """ Entering Gaussian System, Link 0=g16
 Charge = -1 Multiplicity = 1 in supermolecule
 Charge =  0 Multiplicity = 2 in fragment      1.
                          Input orientation:
 -----
 Center     Atomic      Atomic             Coordinates (Angstroms)
 Number     Number       Type             X           Y           Z
 -----
      1          8           0        0.000000    0.000000    0.000000
      2          1           0        0.000000    0.000000    0.970000
 -----
"""
NWCHEM = "charge -1\ngeometry units {}\n O 0 0 0\n H 0 0 1\nend\n\n"
CUBIC = "ibrav = 1, celldm(1) = 10, "
CELL_CARD = "CELL_PARAMETERS {}\n4 0 0\n0 4 0\n0 0 4\n"
HYDROGEN = "H 0.0 0.0 0.0\nH 0.0 0.0 1.4"
XYZ = "2\n{}\nO 0 0 0\nH 0 0 1\n"
LATTICE = 'Lattice="4 0 0 0 5 0 0 0 6" '
VECTORS = ["VEC1 4 0 0\n", "VEC2 0 5 0\n", "VEC3 0 0 6\n"]


def format_gaussian(route="", rows=HYDROGEN, electrons="0 1"):
    return f"%chk=a.chk\n#p hf/6-31g {route}\n\nnot in units=au\n\n{electrons}\n{rows}\n\n"


def format_sdf(code=0, properties="", symbols="OH", program="", length=1.2):
    rows = [
        f"    0.0000    0.0000{z:10.4f} {symbol:3} 0{charge_code:3}" + "  0" * 10
        for z, symbol, charge_code in zip((0, length), symbols, (code, 0), strict=True)
    ]
    header = ["x", f"{program:>22}", "", "  2  1  0  0  0  0  0  0  0  0999 V2000"]
    return "\n".join([*header, *rows, "  1  2  1  0", f"{properties}M  END", "$$$$", ""])


def format_espresso(system, unit="bohr", cell=""):
    return ESPRESSO.format(system, unit, cell)


def format_id(value):
    return "" if "\n" in str(value) else str(value)


@pytest.fixture
def read_text(tmp_path):
    def round_trip_file(name, text, **options):
        (tmp_path / name).write_text(text)
        return read_job(tmp_path / name, None, "run", options)

    return round_trip_file


@pytest.mark.parametrize(
    ("name", "text", "distance"),
    [
        ("a.gjf", format_gaussian("units=bohr"), 1.4 * units.Bohr),
        ("a.com", format_gaussian("opt=modredundant\n Units(AU,Deg)") + "B 1 2 F\n", 1.4 * units.Bohr),
        ("a.gjf", format_gaussian("Unit = (Bohr)", "H\nH 1 r\n\nr=1.4"), 1.4 * units.Bohr),
        ("a.gjf", format_gaussian("! units=bohr"), 1.4),
        ("a.gjf", format_gaussian("units=ang", "1,0,0,0\nH-H_-0.1(Fragment=1) 0 0 1.4D0"), 1.4),
        ("a.gjf", format_gaussian() + "--Link1--\n# units=au geom=check\n\nx\n\n0 1\n", 1.4),
        ("a.in", format_espresso(CUBIC), 1.4 * units.Bohr),
        ("a.pwi", format_espresso(CUBIC, "{angstrom} ! not crystal").lower(), 1.4),
        ("a.pwi", format_espresso(CUBIC, "alat").upper(), 14 * units.Bohr),
        ("a.pwi", format_espresso("ibrav=0, A=2", "crystal", CELL_CARD.format("alat")), 11.2),
        ("a.pwi", format_espresso("ibrav=0", "alat", CELL_CARD.format("bohr")), 5.6 * units.Bohr),
    ],
    ids=format_id,
)
def test_length_units_are_converted_to_angstrom(read_text, name, text, distance):
    assert read_text(name, text).atoms.get_distance(0, 1) == pytest.approx(distance, rel=1e-7)


def test_zmatrix_accepts_radians_and_dummy_atoms(read_text):
    rows = "O1\nX O1 1.0\nH O1 r 2 a\nH 1 r 2 a 3 -d 0\nVariables:\nr 1.8\na 0.9\nConstants:\nd 3.14159265"
    atoms = read_text("a.gjf", format_gaussian("units=(au,rad)", rows)).atoms
    assert str(atoms.symbols) == "OH2"
    assert atoms.get_distances(0, [1, 2]) == pytest.approx([1.8 * units.Bohr] * 2)
    assert atoms.get_angle(1, 0, 2) == pytest.approx(np.degrees(1.8))


def test_gaussian_cell_vectors_and_freeze_codes_are_read(read_text):
    rows = "H 0 0. 0. 0.\nH -1 0. 0. 1.4\nTv 8 0 0\nTv 0 9 0"
    atoms = read_text("a.gjf", format_gaussian("units=au", rows)).atoms
    assert atoms.cell.lengths() == pytest.approx(np.array([8, 9, 0]) * units.Bohr)
    assert (atoms.pbc.tolist(), atoms.constraints[0].index.tolist()) == ([True, True, False], [1])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.pdb", PDB.format("1-"), (-1, None)),
        ("a.pdb", PDB.format("+2"), (2, None)),
        ("a.pdb", PDB.format("1-") * 3, (-1, None)),
        ("a.sdf", format_sdf(5), (-1, None)),
        ("a.sdf", format_sdf(5, program="2D"), (-1, None)),
        ("a.sdf", format_sdf(4), (0, 2)),
        ("a.sdf", format_sdf(5, "M  RAD  1   1   2\n"), (0, 2)),
        ("a.mol", format_sdf(5, "M  CHG  1   1   1\nM  RAD  1   1   3\n"), (1, 3)),
        ("a.sdf", format_sdf(0, "M  RAD  2   1   2   2   2\n", "OO"), (0, 3)),
        ("a.sdf", format_sdf(3) + format_sdf(5).lower(), (-1, None)),
        ("a.mol", V3000.format("CHG=1 RAD=3"), (1, 3)),
        ("a.gjf", format_gaussian(electrons="1,2 0,2 1,1 ! fragments"), (1, 2)),
        ("a.pwi", format_espresso(CUBIC + "TOT_CHARGE = -1.d0"), (-1, None)),
        ("a.pwi", format_espresso(CUBIC + "tot_charge=+1 nspin=2 tot_magnetization=2"), (1, 3)),
        ("a.pwi", format_espresso(CUBIC + "starting_magnetization(1)=1"), (0, None)),
        ("a.nwi", NWCHEM.format("angstrom"), (-1, None)),
        ("a.pwo", ESPRESSO_OUTPUT, (1, 3)),
        ("a.log", GAUSSIAN_OUTPUT, (-1, 1)),
        ("a.xyz", XYZ.format('parent="anion charge=-1" name= mult=2'), (0, 2)),
    ],
    ids=format_id,
)
def test_charge_and_multiplicity_are_read(read_text, name, text, expected):
    settings = read_text(name, text).settings
    assert (settings.charge, settings.multiplicity) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.pdb", PDB.format("").replace("  H\n", "  D\n")),
        ("a.sdf", format_sdf(0, "M  ISO  1   2   2\n")),
        ("a.sdf", format_sdf().replace("H   0", "H   1")),
        ("a.gjf", format_gaussian(rows="O 0 0 0\nH(Iso=2) 0 0 1")),
        ("a.pwi", format_espresso(CUBIC)),
    ],
    ids=format_id,
)
def test_isotopes_set_the_masses(read_text, name, text):
    assert read_text(name, text).atoms.get_masses() == pytest.approx([15.999, 2.014], abs=1e-3)


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        ("ibrav=2, A=4", [[-2, 0, 2], [0, 2, 2], [-2, 2, 0]]),
        ("ibrav=4, A=4, C=6", [[4, 0, 0], [-2, 12**0.5, 0], [0, 0, 6]]),
        ("ibrav=-5, A=4, cosAB=0.5", 8**0.5 * (1 - np.eye(3))),
        ("ibrav=7, A=4, C=6", [[2, -2, 3], [2, 2, 3], [-2, -2, 3]]),
        ("ibrav=-12, A=4, B=6, C=5, cosAC=0.6", [[4, 0, 0], [0, 6, 0], [3, 0, 4]]),
        (f"ibrav=13, celldm={4 / units.Bohr}, 1.25, 1.5, 0.6", [[2, 0, -3], [3, 4, 0], [2, 0, 3]]),
    ],
    ids=lambda value: str(value)[:8],
)
def test_ibrav_gives_the_expected_cell(read_text, system, expected):
    np.testing.assert_allclose(read_text("a.pwi", format_espresso(system)).atoms.cell, expected, atol=1e-12)


@pytest.mark.parametrize(("isolation", "periodic_count"), [("none", 3), ("2D", 2), ("mt", 0)])
def test_assume_isolated_sets_the_periodicity(read_text, isolation, periodic_count):
    atoms = read_text("a.pwi", format_espresso(CUBIC + f"assume_isolated='{isolation}'")).atoms
    assert (atoms.pbc.sum(), atoms.constraints[0].index.tolist()) == (periodic_count, [0])


@pytest.mark.parametrize("name", ["a.pdb", "a.sdf", "a.gjf", "a.pwi"])
def test_files_written_by_ase_round_trip(tmp_path, name):
    expected = molecule("CH3Cl", vacuum=3)
    keywords = {"pseudopotentials": dict.fromkeys(expected.symbols, "x.upf")} if name == "a.pwi" else {}
    expected.write(tmp_path / name, **keywords)
    atoms = read_job(tmp_path / name, None, "run", {}).atoms
    assert atoms.get_masses() == pytest.approx(expected.get_masses())
    np.testing.assert_allclose(atoms.positions, expected.positions, atol=5e-4)


@pytest.mark.parametrize(
    "text",
    [
        XYZ.format(LATTICE + "pbc=T"),
        XYZ.format(LATTICE + "pbc=False"),
        XYZ.format("pbc=F"),
        XYZ.format(LATTICE + 'note="was \\"periodic\\" pbc=F before"'),
        XYZ.format('"Lattice" = {4 0 0 0 5 0 0 0 6} pbc=[T,T,F] Properties=symbols:S:1:positions:R:3'),
        XYZ.format("cell 1") + "".join(VECTORS),
        XYZ.format("") + "".join(VECTORS) + XYZ.format("") + "".join(VECTORS[:2]),
    ],
)
def test_extended_xyz_agrees_with_ase(read_text, tmp_path, text):
    assert read_text("a.xyz", text).atoms == ase.io.read(tmp_path / "a.xyz")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.gjf", format_gaussian("units=nm"), "Units=NM is unknown"),
        ("a.gjf", format_gaussian(rows=HYDROGEN.replace("\n", "\n\n")), "blank line ends the molecule"),
        ("a.gjf", format_gaussian(rows=HYDROGEN.replace("H", "H-Bq", 1)), "ghost atoms"),
        ("a.gjf", format_gaussian(rows=HYDROGEN.replace(".", ",")), "decimal commas"),
        ("a.gjf", format_gaussian(rows="H 0.0 0.0 0.0\nH 0 0 1,4"), "decimal commas"),
        ("a.pdb", PDB.format("").replace("0.970", "0,970"), "line 2: '0,970' is not a number"),
        ("a.pdb", PDB.format("1-").replace("  O1-", "O1-"), "line 1: .* misaligned"),
        ("a.pdb", PDB.format("").replace("\nHET", "\n HET"), "line 2: .* indented"),
        ("a.sdf", format_sdf(symbols="CO"), "explicit hydrogens"),
        ("a.sdf", format_sdf(program="2D", length=1.5), "2D drawing"),
        ("a.sdf", format_sdf().partition("M  END")[0], "truncated"),
        ("a.pwi", format_espresso(CUBIC + "tot_charge=0.5"), "Give --charge"),
        ("a.pwi", format_espresso(CUBIC + "noncolin=.true., starting_magnetization(1)=1"), "Use nspin = 2"),
        ("a.pwi", format_espresso(CUBIC + "nat=3"), "fewer rows than nat"),
        ("a.pwi", format_espresso(CUBIC, "angstom"), "ATOMIC_POSITIONS has the unit 'ANGSTOM'"),
        ("a.sdf", format_sdf().replace("  1  2  1", "  0  2  1"), "two atom indices from 1 to 2"),
        ("a.nwi", NWCHEM.format("au"), "'units au' is not supported"),
        ("a.xyz", XYZ.format("units=bohr"), "are in Angstrom"),
        ("a.xyz", XYZ.format("") + VECTORS[1], "line 5: expected VEC1"),
    ],
    ids=format_id,
)
def test_ambiguous_or_unsupported_files_are_rejected(read_text, name, text, message):
    with pytest.raises(InputError, match=message):
        read_text(name, text)
