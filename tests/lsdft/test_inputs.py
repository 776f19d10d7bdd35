"""Structure files, CP2K inputs and settings files: encodings, contents and errors."""

import re
from collections import defaultdict
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import units
from ase.constraints import FixAtoms, FixCartesian

from lsdft import InputError
from lsdft.io.inputs import read_job
from lsdft.system.structure import System

EXAMPLES = Path(__file__).parents[2] / "examples"
XYZ = '3\nLattice="4.5 0 0 0 5.0 0 0 0 5.5" pbc="T T T"\nO 0.1 0.2 0.3\nH 0.87 0.25 0.89\nH -0.66 0.1 0.9\n'
POSCAR = (
    "water\n1.0\n4.5 0 0\n0 5.0 0\n0 0 5.5\nO H\n1 2\nCartesian\n0.1 0.2 0.3\n0.87 0.25 0.89\n-0.66 0.1 0.9\n"
)
CP2K = """@SET SIDE 4.5
&GLOBAL
  RUN_TYPE ENERGY  # a comment
&END GLOBAL
&FORCE_EVAL
  &DFT
    BASIS_SET_FILE_NAME GTH_BASIS_SETS
    POTENTIAL_FILE_NAME GTH_POTENTIALS
    &MGRID
      CUTOFF [hartree] 75
      NGRIDS 5
    &END
    &XC
      &XC_FUNCTIONAL PBE
      &END XC_FUNCTIONAL
    &END XC
  &END DFT
  &SUBSYS
    &CELL
      ABC ${SIDE} 5.0 5.5
    &END CELL
    &COORD
      O 0.1 0.2 0.3 H2O
      H 0.87 0.25 0.89 H2O
      H -0.66 0.1 0.9 H2O
    &END COORD
    &KIND O
      BASIS_SET DZVP-GTH
      POTENTIAL GTH-PBE-q6
    &END KIND
    &KIND H
      BASIS_SET ORB SZV-GTH
      POTENTIAL GTH-PBE
    &END KIND
  &END SUBSYS
&END FORCE_EVAL
"""
TOML = """structure = "in.xyz"
cutoff = 150
eps-filter = 0.1e-6
basis = "SZV-GTH"
[kinds.O]
basis = "DZVP-GTH"
[md]
steps = 7
"""
POSITIONS = np.array([[0.1, 0.2, 0.3], [0.87, 0.25, 0.89], [-0.66, 0.1, 0.9]])
SAMPLES = {"in.xyz": XYZ, "POSCAR": POSCAR, "in.inp": CP2K, "in.toml": TOML}
ENCODERS = {
    "plain": lambda text: text.encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "lower case": lambda text: text.lower().encode(),
    "blank lines": lambda text: (re.sub(r"(?m)^(\s*[OH] .*)$", r"\1\n", text) + "\n\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "fortran": lambda text: re.sub(r"(\d\.\d+)(?!\d*e)", r"\1D+00", text).replace("1e-", "1d-").encode(),
}


@pytest.fixture
def read_file(tmp_path):
    def round_trip_file(name, text, task="run", **options):
        (tmp_path / "in.xyz").write_text(XYZ)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_job(tmp_path / name, None, task, defaultdict(dict, options))

    return round_trip_file


def add_motion(run_type, motion):
    return CP2K.replace("ENERGY", run_type) + f"&MOTION\n{motion}\n&END MOTION\n".replace(";", "\n")


def add_to_dft(lines):
    return CP2K.replace("  &END DFT", lines.replace(";", "\n") + "\n&END DFT")


@pytest.mark.parametrize("encoding", ENCODERS)
@pytest.mark.parametrize("name", SAMPLES)
def test_encodings_and_whitespace_do_not_change_the_job(read_file, name, encoding):
    job = read_file(name, ENCODERS[encoding](SAMPLES[name]))
    assert (job.atoms.get_chemical_symbols(), job.atoms.pbc.all()) == (["O", "H", "H"], True)
    np.testing.assert_allclose(job.atoms.positions, POSITIONS, atol=1e-14)
    np.testing.assert_allclose(job.atoms.cell, np.diag([4.5, 5, 5.5]), atol=1e-14)
    if name.endswith(("inp", "toml")):
        assert job.settings.cutoff == 150
        assert System.from_atoms(job.atoms, job.settings).block_sizes.tolist() == [13, 1, 1]


@pytest.mark.parametrize("name", ["in.cif", "in.pdb", "in.xyz.gz"])
def test_other_formats_accept_bom_and_crlf(read_file, tmp_path, name):
    atoms = read_file("in.xyz", XYZ).atoms
    atoms.wrap()
    atoms.write(tmp_path / name)
    data = (tmp_path / name).read_bytes()
    job = read_file(name, data if name.endswith("gz") else ENCODERS["windows"](data.decode()))
    np.testing.assert_allclose(job.atoms.positions, atoms.positions, atol=1e-9)


def test_labels_give_elements_isotopes_and_kinds(read_file, tmp_path):
    (tmp_path / "labels.xyz").write_text(
        XYZ.replace("O ", "8 ").replace("H 0", "H_a 0").replace("H -", "D1 -")
    )
    job = read_file("in.toml", TOML.replace("in.xyz", "labels.xyz").replace("kinds.O", "kinds.h_A"))
    assert job.atoms.get_masses() == pytest.approx([15.999, 1.008, 2.014], abs=1e-3)
    assert System.from_atoms(job.atoms, job.settings).block_sizes.tolist() == [4, 5, 1]


def test_extended_xyz_is_read_as_ase_reads_it(read_file, tmp_path, water):
    water.set_masses([17, 2, 1])
    water.set_momenta(np.arange(9.0).reshape(3, 3))
    water.set_tags([1, 2, 3])
    water.set_constraint([FixAtoms([0]), FixCartesian([2], (True, False, False))])
    ase.io.write(tmp_path / "two.xyz", [water * (2, 1, 1), water])
    job, expected = (
        read_file("two.xyz", (tmp_path / "two.xyz").read_text()),
        ase.io.read(tmp_path / "two.xyz"),
    )
    assert "2 structures, and the last is used" in job.notes[0]
    assert job.atoms == expected
    np.testing.assert_array_equal(job.atoms.get_velocities(), expected.get_velocities())
    for atoms in (job.atoms, expected):
        atoms.set_positions(atoms.positions + 1)
    assert job.atoms == expected


def test_a_plain_xyz_is_a_molecule_unless_its_comment_mentions_a_cell(read_file):
    plain_xyz = re.sub("Lattice.*", "water", XYZ)
    job = read_file("a.xyz", plain_xyz.replace("water", "1 water, no cell"))
    assert "isolated molecule" in job.notes[0] and not job.atoms.pbc.any()
    for comment in ("9.85 9.85 9.85", "cubic box of 10 A"):
        with pytest.raises(InputError, match="appears to specify a cell"):
            read_file("a.xyz", plain_xyz.replace("water", comment))
    slab = read_file("a.xyz", plain_xyz, cell={"cell": "4 5 6", "periodic": "xy", "repeat": 2})
    assert (len(slab.atoms), slab.atoms.cell.lengths().tolist(), slab.notes) == (12, [8, 10, 6], ())


def test_left_handed_cells_and_unwrapped_atoms_give_the_same_system(read_file):
    shifted_text = XYZ.replace("4.5 0 0", "-4.5 0 0").replace("0.87 0.25", "45.87 -9.75")
    systems = [
        System.from_atoms(job.atoms, job.settings)
        for job in (read_file("a.xyz", x) for x in (XYZ, shifted_text))
    ]
    shifts = (systems[0].positions - systems[1].positions) @ np.linalg.inv(systems[0].cell)
    np.testing.assert_allclose(shifts, shifts.round(), atol=1e-12)
    assert systems[0].volume == pytest.approx(systems[1].volume)


def test_the_example_cp2k_input_is_read_and_requires_convergence():
    job = read_job(EXAMPLES / "water32-ls.inp", None, "run", {})
    settings = job.settings
    assert (settings.xc, settings.cutoff, settings.solver, settings.eps_filter) == ("lda", 300, "trs4", 1e-6)
    assert (settings.max_scf, settings.allow_unconverged, settings.eps_scf) == (
        300,
        False,
        pytest.approx(8e-6 / 3),
    )
    np.testing.assert_array_equal(job.atoms.positions, ase.io.read(EXAMPLES / "water32.xyz").positions)
    assert "S_PRECONDITIONER" in job.notes[0]


def test_the_tolerance_of_a_cp2k_input_only_tightens_where_forces_are_needed(read_file):
    def read_eps_scf(task, **settings):
        return read_job(EXAMPLES / "water32-ls.inp", None, task, {"settings": settings}).settings.eps_scf

    assert [read_eps_scf("run", forces=True), read_eps_scf("relax"), read_eps_scf("md")] == [
        1e-8,
        1e-8,
        1e-10,
    ]
    assert read_eps_scf("md", eps_scf=1e-6) == 1e-6
    text_with_eps_scf = CP2K.replace("ENERGY", "MD").replace("&MGRID", "&SCF\nEPS_SCF 1e-7\n&END\n&MGRID")
    assert read_file("a.inp", text_with_eps_scf).settings.eps_scf == 1e-10


def test_the_example_settings_file_is_read():
    job = read_job(EXAMPLES / "nvt.toml", None, "run", {"md": {"steps": 5}})
    assert (job.task, job.dynamics.temperature, job.dynamics.steps, job.settings.temperature) == (
        "md",
        330,
        5,
        0,
    )


def test_directives_units_and_multiple_unit_cell_are_applied(read_file, tmp_path):
    (tmp_path / "coords").write_text(
        "SCALED\n@IF $which == b\nO1 1/2 0.25 0\n@ENDIF\n@IF 0\nC 0 0 0\n@ENDIF\n"
    )
    text = re.sub(r"(?s)&COORD.*&END COORD", "@SET which b\n&COORD\n@INCLUDE 'coords'\n&END", CP2K)
    repeat_line = "MULTIPLE_UNIT_CELL ${N-2} 2 1"
    text = text.replace(
        "ABC ${SIDE} 5.0 5.5", f"ABC [bohr] 8 \\\n 12 10\n{repeat_line}\n&END\n&TOPOLOGY\n{repeat_line}"
    )
    atoms = read_file("in.inp", text.replace("&END CELL", "&END")).atoms
    np.testing.assert_allclose(atoms.positions / units.Bohr, [[4, 3, 0], [12, 3, 0], [4, 15, 0], [12, 15, 0]])
    np.testing.assert_allclose(atoms.cell.lengths() / units.Bohr, [16, 24, 10])


def test_kinds_use_separate_files_unless_options_override_them(read_file, tmp_path):
    (tmp_path / "mine").write_text("H MINE\n1\n1 0 1 1 1 1\n0.7 1 1\n")
    text = CP2K.replace("H -0.66", "Hb -0.66").replace(
        "POTENTIAL_FILE", "BASIS_SET_FILE_NAME mine\nPOTENTIAL_FILE"
    )
    text = text.replace("&KIND H", "&KIND Hb\nELEMENT H\nMASS 2\nBASIS_SET mine\nPOT GTH-BLYP\n&END\n&KIND H")
    job = read_file("in.inp", text)
    system = System.from_atoms(job.atoms, job.settings)
    assert (system.block_sizes.tolist(), job.atoms.get_masses()[2]) == ([13, 1, 4], 2)
    assert system.kinds[0].pseudopotential != system.kinds[1].pseudopotential
    job = read_file("in.inp", text, settings={"basis": "SZV-GTH", "xc": "lda"})
    system = System.from_atoms(job.atoms, job.settings)
    assert (system.block_sizes.tolist(), len(system.kinds)) == ([4, 1, 1], 2)


def test_run_type_selects_the_task_and_its_options(read_file):
    assert read_file("in.inp", CP2K.replace("ENERGY", "ENERGY_FORCE")).settings.forces
    constraint = "&CONSTRAINT;&FIXED_ATOMS;LIST 1..2;&END;&END"
    job = read_file("in.inp", add_motion("GEO_OPT", f"&GEO_OPT;MAX_FORCE 1e-3;MAX_ITER 9;&END;{constraint}"))
    assert (job.task, job.relaxation.steps) == ("relax", 9)
    assert job.relaxation.fmax == pytest.approx(0.0514221)
    assert job.atoms.constraints[0].index.tolist() == [0, 1]
    thermostat = "&THERMOSTAT;TYPE CSVR;&CSVR;TIMECON [ps] 0.05;&END;&END"
    text = add_motion("MD", f"&MD;ENSEMBLE NVT;TEMPERATURE 250;TIMESTEP 0.25;STEPS 8;{thermostat};&END")
    job = read_file("in.inp", text.replace("&KIND O", "&VELOCITY\n1e-4 0 0\n0 0 0\n0 0 0\n&END\n&KIND O"))
    dynamics = job.dynamics
    assert (dynamics.ensemble, dynamics.temperature, dynamics.timestep) == ("nvt", 250, 0.25)
    assert (job.task, dynamics.steps, dynamics.time_constant) == ("md", 8, 50)
    assert job.atoms.get_velocities()[0, 0] * units.fs == pytest.approx(1e-4 * 21.8769, rel=1e-5)


def test_charge_spin_smearing_and_dispersion_are_read(read_file):
    smear = "&SCF;&SMEAR ON;METHOD FERMI_DIRAC;ELECTRONIC_TEMPERATURE [eV] 0.1;&END;&END"
    assert read_file("in.inp", add_to_dft(smear)).settings.temperature == pytest.approx(1160.45, abs=0.01)
    d3 = (
        "&VDW_POTENTIAL;POTENTIAL_TYPE PAIR_POTENTIAL;&PAIR_POTENTIAL;TYPE DFTD3(BJ);REFERENCE_FUNCTIONAL PBE"
    )
    text = add_to_dft("LSD;CHARGE -1;MULTIP 4;ROKS F").replace(
        "&END XC\n", f"{d3};&END;&END;&END\n".replace(";", "\n")
    )
    settings = read_file("in.inp", text).settings
    assert (settings.charge, settings.multiplicity, settings.dispersion) == (-1, 4, "d3bj")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xyz", XYZ.replace("3\n", "1000000000000\n", 1), "declares 1000000000000 atoms, and the limit"),
        ("a.xyz", XYZ.replace("3\n", "2\n", 1), "line 5 .* too small"),
        ("a.xyz", XYZ + XYZ[:-18], "truncated"),
        ("a.xyz", "0\n\n", "no atoms"),
        ("a.xyz", XYZ.replace("0.87", "0,87"), "line 4: '0,87' is not a number"),
        ("a.xyz", XYZ.replace(" 0.89", ""), "line 4: expected 4 columns"),
        ("a.xyz", XYZ.replace('"4', "\u201c4"), "Lattice needs nine numbers"),
        ("a.xyz", re.sub("Lattice.*", "in bohr", XYZ), "are in Angstrom"),
        ("POSCAR", POSCAR.replace(" 0.89", ""), "line 10: expected 3 coordinates"),
        ("POSCAR", POSCAR.replace("O H", "O"), "1 element symbols for 2 atom counts"),
        ("POSCAR", POSCAR.replace("1 2", "1 900000000"), "declares 900000001 atoms but has 3"),
        ("in.inp", add_to_dft("&SCCS;&END"), "line 17: &SCCS in FORCE_EVAL/DFT"),
        ("in.inp", add_to_dft("ROKS;&PERIODIC_EFIELD;&END"), "ROKS in .* &PERIODIC_EFIELD"),
        ("in.inp", add_to_dft("&QS;METHOD GAPW;&END"), "METHOD GAPW is not supported"),
        ("in.inp", add_to_dft("&POISSON;PERIODIC NONE;&END"), "PERIODIC differs"),
        ("in.inp", add_to_dft("CHARGE 1;CHARGE 2"), "CHARGE is given twice"),
        ("in.inp", add_to_dft("BASIS_SET_FILE_NAME BASIS_MINE"), "no file .*BASIS_MINE"),
        ("in.inp", CP2K.replace("NAL PBE", "NAL PBE\n&PBE\nPARAMETRIZATION OTHER\n&END"), "PARAMETRIZATION"),
        ("in.inp", CP2K.replace("NAL PBE", "NAL\n&PBE\nSCALE 0.7\n&END"), "SCALE in"),
        ("in.inp", CP2K.replace("NAL PBE", "NAL BEEFVDW"), "BEEFVDW is not supported"),
        ("in.inp", CP2K.replace("&KIND O", "&KIND O\nMONOVALENT"), "MONOVALENT"),
        ("in.inp", CP2K.replace("ENERGY", "BAND"), "RUN_TYPE BAND"),
        ("in.inp", CP2K.replace("[hartree]", "[furlong]"), r"unit \[FURLONG\]"),
        ("in.inp", CP2K.replace("{SIDE}", "{EDGE}"), "EDGE has no @SET"),
        ("in.inp", CP2K.replace("0.87", "0,87"), "line 24.*comma"),
        ("in.inp", CP2K.replace("&END XC\n", ""), "where &XC should end"),
        ("in.inp", CP2K.replace("5.5\n", "5.5\nMULTIPLE_UNIT_CELL 2 2 2\n"), "2, 2, 2. in &CELL and"),
        ("in.inp", add_motion("MD", "&MD;ENSEMBLE MSST;&END"), "MSST is not supported. Choose from: NVE"),
        ("in.inp", "@INCLUDE in.inp\n", "is recursive"),
        ("in.inp", "@SET A xx\n" + "@SET A $A$A$A\n" * 50, "over the limit"),
        ("in.inp", "&A\n" * 5000, "nested"),
        ("in.toml", TOML.replace("cutoff", "cutof"), "Did you mean cutoff"),
        ("in.toml", TOML + "xc = 'lda'\n", "belongs in the top"),
        ("in.toml", TOML.replace("150", "'150'"), "must be a number"),
        ("in.toml", TOML.replace("7", "7.5"), "must be an integer"),
        ("in.toml", TOML.replace('"SZV-GTH"', "SZV-GTH"), "line 4"),
        ("in.toml", "xc =\u00a0'lda'\n", r"plain spaces .* found .xc =\\xa0"),
        ("in.toml", "```toml\nxc = 'lda'\n", "found '```toml'"),
        ("in.toml", "xc = 'lda'", "names no structure"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_errors_name_the_cause(read_file, name, text, message):
    with pytest.raises(InputError, match=message):
        read_file(name, text)


def test_exponential_includes_are_limited(read_file, tmp_path):
    for level in range(20):
        (tmp_path / f"{level}.inc").write_text(f"@INCLUDE {level + 1}.inc\n" * 9 * (level < 19))
    with pytest.raises(InputError, match="1000 @INCLUDEs"):
        read_file("in.inp", "@INCLUDE 0.inc")


def test_initial_moments_set_the_spin(read_file, tmp_path, water):
    def read_multiplicity(moments, **options):
        water.set_initial_magnetic_moments(moments)
        water.write(tmp_path / "spin.xyz")
        return read_file("spin.xyz", (tmp_path / "spin.xyz").read_text(), **options).settings.multiplicity

    assert read_multiplicity([1, 0.5, 0.5], cell={"repeat": 2}) == 17
    assert read_multiplicity([2.3, 0, 0], settings={"multiplicity": 3}) == 3
    assert read_multiplicity([0, 1, -1]) == 1
    assert read_multiplicity([2.3, 0, 0]) is None
    assert read_multiplicity([2, 0, 0], settings={"temperature": 300}) is None


@pytest.mark.parametrize("heading", ["", "Cartesian"])
def test_a_contcar_keeps_its_velocities(read_file, heading):
    atoms = read_file("CONTCAR", f"{POSCAR}{heading}\n0.01 0 0\n0 0.02 0\n0 0 0.03\n").atoms
    np.testing.assert_allclose(atoms.get_velocities() * units.fs, np.diag([0.01, 0.02, 0.03]))
