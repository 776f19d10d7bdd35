"""A file has the same charge and spin through the command, the library and the calculator."""

import json
from pathlib import Path

import ase.io
import h5py
import numpy as np
import pytest
from ase import Atoms

from lsdft import LSDFT, InputError
from lsdft.calculation import Calculation
from lsdft.discretization.gpw import GPWDiscretization
from lsdft.io.inputs import read_job
from lsdft.runtime.timing import Timings
from lsdft.scf.guess import superpose_atoms
from lsdft.settings.options import Settings
from lsdft.settings.tolerances import Tolerances
from lsdft.system.structure import System

FAST_OPTIONS = ["--xc", "lda", "--basis", "SZV-GTH", "--cutoff", 120, "--kpoints", 1, "--device", "cpu"]
LAMMPS = (
    "x\n\n2 atoms\n2 atom types\n0 4 xlo xhi\n0 4 ylo yhi\n0 4 zlo zhi\n\nMasses\n\n1 15.999\n2 1.008\n\n"
)
LAMMPS += "Atoms # charge\n\n1 1 {} 0 0 0\n2 2 {} 0 0 1\n"


def format_hydroxyl(comment="", charges=(0, 0), moments=(0, 0)):
    columns = "species:S:1:pos:R:3:initial_charges:R:1:initial_magmoms:R:1"
    rows = map("{} {} {}\n".format, ("O 0 0 0", "H 0 0 1"), charges, moments)
    return f'2\nLattice="4 0 0 0 4 0 0 0 4" Properties={columns} {comment}\n{"".join(rows)}'


def load_with_command(path, keywords, **cell):
    job = read_job(path, None, "run", {"settings": {"kpoints": 1, **keywords}, "cell": cell})
    return Calculation(job.atoms, job.settings).system


def load_with_library(path, keywords):
    return Calculation(ase.io.read(path), Settings(kpoints=1, **keywords)).system


def load_with_calculator(path, keywords):
    def abort_scf(space):
        raise StopIteration

    calculator = LSDFT(**keywords, basis="SZV-GTH", cutoff=20, kpoints=1, device="cpu")
    calculator.get_initial_deformation = abort_scf
    with pytest.raises(StopIteration):
        calculator.get_potential_energy(ase.io.read(path))
    return calculator.calculation.system


@pytest.mark.parametrize("interface", [load_with_command, load_with_library, load_with_calculator])
@pytest.mark.parametrize(
    ("text", "keywords", "expected"),
    [
        (format_hydroxyl(charges=(-0.41, 0.42)), {}, (4, 3)),
        (format_hydroxyl(charges=(-1.32, 0.33)), {}, (8,)),
        (LAMMPS.format(-1.32, 0.32), {}, (8,)),
        (LAMMPS.format(-1.12, 0.32), {}, "add up to -0.8, which is not an integer"),
        (LAMMPS.format(-1.12, 0.32), {"charge": -1}, (8,)),
        (format_hydroxyl(charges=(-1, 0)), {"charge": 0}, (4, 3)),
        (format_hydroxyl("charge=1", charges=(-0.8, 0)), {}, (6,)),
        (format_hydroxyl("Charge=1, mult=3"), {}, (4, 2)),
        (format_hydroxyl("charge=1 multiplicity=3"), {"charge": 1}, (4, 2)),
        (format_hydroxyl("charge=1 multiplicity=3"), {"charge": -1}, (8,)),
        (format_hydroxyl("total_charge=1", moments=(2, 0)), {}, (4, 2)),
        (format_hydroxyl(charges=(1, 0), moments=(2, 0)), {}, (4, 2)),
        (format_hydroxyl("charge=1 multiplicity=1", moments=(2, 0)), {}, (6,)),
        (format_hydroxyl(moments=(2, 1)), {"charge": 0}, (5, 2)),
        (format_hydroxyl(moments=(2, 1)), {"charge": 1}, (4, 2)),
        (format_hydroxyl(moments=(0.5, 0.5)), {"charge": -1}, (8,)),
        (format_hydroxyl(moments=(-0.5, -0.5)), {}, (3, 4)),
        (format_hydroxyl(moments=(2, 0.7)), {}, (5, 2)),
        (format_hydroxyl(moments=(2, 0.5)), {"temperature": 300}, (4.75, 2.25)),
        (format_hydroxyl("charge=1", moments=(1, -1)), {}, (3, 3)),
        (format_hydroxyl("charge=1", moments=(1, -1)), {"spin": "restricted"}, (6,)),
        (format_hydroxyl("charge=1"), {"spin": "unrestricted"}, (3, 3)),
        (format_hydroxyl(), {"spin": "restricted"}, "7 electrons cannot all be paired"),
        (format_hydroxyl("mult=2"), {"spin": "restricted"}, "restricted, which needs the multiplicity 1"),
        (format_hydroxyl("multiplicity=1"), {}, "7 electrons cannot have the multiplicity 1"),
        (format_hydroxyl("charge=1 total_charge=0"), {}, "states both"),
        (format_hydroxyl("charge=1 spin=3"), {}, "could be S, 2S or 2S . 1"),
        (format_hydroxyl("charge=1 spin=3"), {"multiplicity": 3}, (4, 2)),
        (format_hydroxyl("charge=1 spin=1"), {}, (6,)),
        (format_hydroxyl("low spin no charge"), {}, (4, 3)),
        (format_hydroxyl("charge=0 charge=1"), {}, (6,)),
        (format_hydroxyl("charge=1 Charge=0"), {}, "states both"),
        (format_hydroxyl('charge=T mult=""'), {}, (4, 3)),
    ],
    ids=lambda value: "" if "\n" in str(value) else str(value),
)
def test_every_interface_infers_the_same_charge_and_spin(tmp_path, interface, text, keywords, expected):
    path = tmp_path / ("in.lammps-data" if "xlo" in text else "in.xyz")
    path.write_text(text)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            interface(path, keywords)
    else:
        assert interface(path, keywords).electrons_by_spin == expected


def test_supercell_charge_is_rounded_per_copy(tmp_path):
    def read_charge(text, repeat):
        (tmp_path / "in.xyz").write_text(text)
        return load_with_command(
            tmp_path / "in.xyz", {"basis": "SZV-GTH", "cutoff": 20}, repeat=repeat
        ).charge

    assert read_charge(format_hydroxyl(charges=(-1.3, 0.3)), 2) == -8
    assert read_charge(format_hydroxyl(charges=(-0.4, 0.437)), 3) == 0
    with pytest.raises(InputError, match="With --repeat, give --charge"):
        read_charge(format_hydroxyl("charge=-1"), 2)


def test_relaxed_structure_stores_the_overriding_charge_and_spin(lsdft):
    Path("in.xyz").write_text(format_hydroxyl(charges=(1, 0), moments=(2, 0)))
    assert not lsdft("relax", "in.xyz", "--charge", 0, "--temperature", 3000, "--fmax", 100, *FAST_OPTIONS)
    assert load_with_command(Path("in.relaxed.xyz"), {}).electrons_by_spin == (4, 3)


def test_a_checkpoint_without_a_multiplicity_has_the_lowest(lsdft):
    Path("in.xyz").write_text(format_hydroxyl("charge=-1"))
    assert not lsdft("run", "in.xyz", "--checkpoint", "in.h5", *FAST_OPTIONS)
    with h5py.File("in.h5") as file:
        assert json.loads(file.attrs["identity"])["multiplicity"] is None
    restart = ["run", "in.xyz", "--checkpoint", "in.h5", "--restart", *FAST_OPTIONS]
    assert "its multiplicity is 1, not 3" in lsdft(*restart, "--multiplicity", 3)
    assert not lsdft(*restart, "--multiplicity", 1)


def load_cp2k_dimer(tmp_path, dft, kind="", **settings):
    parameters = "BASIS_SET SZV-GTH;POTENTIAL GTH-PADE"
    text = (
        f"&FORCE_EVAL;&DFT;{dft};&XC;&XC_FUNCTIONAL PADE;&END;&END;&END;&SUBSYS;&CELL;ABC 5 5 5;&END;"
        f"&COORD;O1 0 0 0;O 0 0 1.2;&END;"
        f"&KIND O1;{parameters};{kind};&END;&KIND O;{parameters};&END;&END;&END"
    )
    (tmp_path / "in.inp").write_text(text.replace(";", "\n"))
    job = read_job(tmp_path / "in.inp", None, "run", {"settings": settings})
    return System.from_atoms(job.atoms, job.settings)


SMEAR = "&SCF;&SMEAR;METHOD FERMI_DIRAC;{};&END;&END"
BS = "&BS;&ALPHA;NEL 2;L 1;N 2;&END;&BETA;NEL -2;L 1;N 2;&END;&END"


@pytest.mark.parametrize(
    ("dft", "kind", "settings", "electrons", "is_free", "moment"),
    [
        ("", "MAGNETIZATION 2", {}, (12,), False, None),
        ("", "", {"multiplicity": 3}, (7, 5), False, None),
        ("", "", {"charge": 1}, (6, 5), False, None),
        ("UKS", "", {}, (6, 6), False, None),
        ("UKS", "", {"spin": "restricted"}, (12,), False, None),
        ("LSD", "MAGNETIZATION 2", {}, (6, 6), False, 2),
        ("UKS;MULTIPLICITY 3", BS, {}, (7, 5), False, 2),
        ("UKS", BS.replace("&BS", "&BS OFF"), {}, (6, 6), False, None),
        ("UKS;RELAX_MULTIPLICITY 0.01", "MAGNETIZATION 2", {}, (7, 5), True, 2),
        ("UKS;CHARGE 2;MULTIPLICITY 3;" + SMEAR.format(""), "", {}, (6, 4), True, 1),
        ("UKS;MULTIPLICITY 3;" + SMEAR.format("FIXED_MAGNETIC_MOMENT -1"), "", {}, (7, 5), False, None),
        ("UKS;" + SMEAR.format("FIXED_MAGNETIC_MOMENT 4"), "", {}, (8, 4), False, None),
    ],
)
def test_cp2k_inputs_keep_their_spin(tmp_path, dft, kind, settings, electrons, is_free, moment):
    system = load_cp2k_dimer(tmp_path, dft, kind, **settings)
    assert (system.electrons_by_spin, system.is_multiplicity_free) == (electrons, is_free)
    assert (None if system.initial_moments is None else system.initial_moments[0]) == moment


def test_pw_starting_magnetizations_become_initial_moments(tmp_path):
    (tmp_path / "in.pwi").write_text(
        "&SYSTEM\nibrav=1, A=5, nat=2, ntyp=2, nspin=2, starting_magnetization(1)=0.5, "
        "starting_magnetization(2)=-0.5\n/\nATOMIC_SPECIES\nFe1 55.8 a\nFe2 55.8 a\n"
        "ATOMIC_POSITIONS angstrom\nFe2 0 0 0\nFe1 2.5 2.5 2.5\n"
    )
    system = load_with_command(tmp_path / "in.pwi", {})
    assert system.initial_moments.tolist() == [-2, 2]
    assert system.is_multiplicity_free


def test_vector_moments_must_be_collinear():
    atoms = Atoms("H2", [[0, 0, 0], [0, 0, 2]], magmoms=[[0, 0.6, 0.8], [0, -0.6, -0.8]])
    assert System.from_atoms(atoms, Settings()).initial_moments == pytest.approx([1, -1])
    atoms.arrays["initial_magmoms"][1] = 1, 0, 0
    with pytest.raises(InputError, match="not collinear"):
        System.from_atoms(atoms, Settings())


def test_the_guess_has_the_moments_in_the_open_shell(cpu):
    atoms = Atoms("Ni2O", [[0, 0, 0], [0, 0, 4], [0, 0, 2]], cell=[6, 6, 8], pbc=True, magmoms=[2, -2, 0])
    system = System.from_atoms(atoms, Settings(basis="SZV-MOLOPT-SR-GTH"))
    discretization = GPWDiscretization(cpu, system, 20.0, Tolerances(), Timings(cpu))
    up, down = (matrix.to_dense() for matrix in superpose_atoms(discretization))
    moments = np.diag((up - down) @ discretization.overlap.to_dense())
    shells = [shell for kind in system.kind_of_atom for shell in system.kinds[kind].shells]
    is_d = np.repeat([shell.angular_momentum == 2 for shell in shells], [shell.size for shell in shells])
    np.testing.assert_allclose(moments[is_d], [0.4] * 5 + [-0.4] * 5, atol=1e-3)
    np.testing.assert_allclose(moments[~is_d], 0, atol=1e-3)


@pytest.mark.parametrize("moments", [(1, -1), (-1, 1), (-1, -1)])
def test_the_calculator_returns_moments_with_their_initial_signs(moments):
    atoms = Atoms("H2", [[0, 0, 0], [0, 0, 3]], cell=[4, 4, 7], pbc=True, magmoms=moments)
    atoms.calc = LSDFT(xc="lda", basis="SZV-GTH", cutoff=100, kpoints=1)
    assert atoms.get_magnetic_moments() == pytest.approx(moments, abs=0.02)
    assert atoms.get_magnetic_moment() == pytest.approx(sum(moments), abs=1e-6)


def test_unused_moments_get_a_note(tmp_path):
    (tmp_path / "in.xyz").write_text(format_hydroxyl("charge=1", moments=(2, 0)))
    job = read_job(tmp_path / "in.xyz", None, "run", {"settings": {"multiplicity": 1}})
    assert "moments are not used, because they are parallel and the multiplicity is 1" in job.notes[-1]


def make_oxygen_molecule():
    return Atoms("O2", [[0, 0, 0], [0, 0, 1.25]], cell=[4.5, 4.5, 5.5], pbc=True)


def test_trajectory_and_restart_keep_the_selected_spin_state(lsdft, capsys):
    make_oxygen_molecule().write("in.xyz")
    command = ["md", "in.xyz", *FAST_OPTIONS, "--eps-scf", 1e-8, "--restart", "--overwrite"]
    assert not lsdft(*command, "--steps", 1)
    assert "The lowest spin state that was found is: multiplicity 3" in capsys.readouterr().out
    assert "its multiplicity is 3, not 1" in lsdft(*command, "--multiplicity", 1)
    assert not lsdft(*command, "--steps", 2)
    report = capsys.readouterr().out
    assert "lowest spin state" not in report
    assert all(text in report for text in ("unrestricted, multiplicity 3", "gap up", "gap down", "stability"))
    for frame in ase.io.read("in.md.xyz", ":"):
        assert frame.info["multiplicity"] == 3
        assert frame.get_initial_magnetic_moments() == pytest.approx([1, 1], abs=0.01)


def test_an_interrupted_search_does_not_keep_its_trial_state(lsdft):
    """The checkpoint of the quintet stands for one that was written while the search tried that state."""
    make_oxygen_molecule().write("in.xyz")
    command = ["run", "in.xyz", *FAST_OPTIONS, "--checkpoint", "in.h5", "--restart"]
    assert "No convergence" in lsdft(*command, "--multiplicity", 5, "--max-scf", 1)
    with h5py.File("in.h5", "r+") as file:
        identity = json.loads(file.attrs["identity"]) | {"multiplicity": None}
        file.attrs["identity"], file["spin/electrons"] = np.bytes_(json.dumps(identity)), [8.0, 4.0]
    assert not lsdft(*command, "--json", "out.json")
    assert json.loads(Path("out.json").read_text())["multiplicity"] == 3


def test_the_calculator_searches_again_only_after_a_large_move():
    atoms = make_oxygen_molecule()
    atoms.calc = LSDFT(xc="lda", basis="SZV-GTH", cutoff=120, kpoints=1)
    for shift, is_searched in ((0.0, True), (0.01, False), (1.0, True)):
        atoms.translate([shift, 0, 0])
        assert atoms.get_magnetic_moment() == pytest.approx(2)
        assert (atoms.calc.result.spin_state_energies is not None) == is_searched
