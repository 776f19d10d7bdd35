import json
from importlib.resources import files

import numpy as np
import pytest

from lsdft import InputError
from lsdft.io.library import find_basis, find_pseudopotential, load_builtin_basis_sets
from lsdft.settings.options import Settings
from lsdft.system.free_atom import compute_atomic_density_matrix
from lsdft.system.kinds import Kind

BASIS = """# A synthetic set
H  MINE-q1 MINE
 2
 1 0 1 2 2 1
   3.0  0.5  0.0  0.25
   0.5  0.75 1.0  1.0
 2 2 2 1 1
   1.5  1.0
O  MINE-q6 MINE
 broken, but never requested
"""
POTENTIAL = """H GTH-PBE-q1 GTH-PBE
 1
 0.25 2 -4.0 0.5
 2
 0.3 2 1.0 2.0
           3.0
 0.4 0
"""
ENCODERS = {
    "plain": lambda text: text.encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs and lower case": lambda text: text.replace(" ", "\t").lower().encode(),
    "fortran": lambda text: text.replace("0.5", "5.0D-01").replace("\n", " ! note\n\n").encode(),
    "latin-1 comment": lambda text: ("# J\u00fcrg\n" + text).encode("latin-1"),
}


@pytest.mark.parametrize("encoding", ENCODERS)
def test_user_files_are_read(tmp_path, encoding):
    (tmp_path / "basis").write_bytes(ENCODERS[encoding](BASIS))
    (tmp_path / "potential").write_bytes(ENCODERS[encoding](POTENTIAL))
    settings = Settings(basis="mine", basis_file=tmp_path / "basis", pseudo_file=tmp_path / "potential")
    kind = Kind.load("H", settings)
    assert [(shell.angular_momentum, shell.exponents) for shell in kind.shells] == [
        (0, (3.0, 0.5)),
        (0, (0.5,)),
        (1, (3.0, 0.5)),
        (2, (1.5,)),
    ]
    assert kind.pseudopotential.local_polynomial == [-4.0, 8.0]
    assert kind.pseudopotential.coupling.tolist() == [[1.0, 2.0], [2.0, 3.0]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.75", "0,75", "line 6.*0,75"),
        ("0.75 1.0  1.0", "0.75 1.0", "line 6.*expected 4"),
        ("   1.5  1.0\n", "", "is truncated"),
        ("\n 2\n", "\n 1\n", "line 7.*more lines"),
        ("3.0", "-3.0", "positive"),
        ("3.0", "nan", "not a finite"),
        ("H  MINE-q1 MINE", "H  OTHER", "no basis set MINE for H"),
        ("O  MINE-q6 MINE\n broken, but never requested", "H MINE\n1\n1 0 0 1 1\n1.0 1.0", "ambiguous"),
    ],
)
def test_basis_file_errors_name_the_cause(tmp_path, old, new, message):
    (tmp_path / "basis").write_text(BASIS.replace(old, new))
    with pytest.raises(InputError, match=message):
        find_basis("H", "mine", tmp_path / "basis")


def test_core_corrections_are_rejected(tmp_path):
    (tmp_path / "potential").write_text(POTENTIAL.replace("\n 2\n", "\n NLCC 1\n 0.2 1 3.0\n 2\n"))
    with pytest.raises(InputError, match="core corrections"):
        find_pseudopotential("H", "GTH-PBE", 1, tmp_path / "potential")


def test_basis_set_determines_valence():
    """The expected values are those of CP2K's reference runs."""
    for basis, valences in {
        "DZVP-MOLOPT-SR-GTH": {"O": 6, "H": 1, "Si": 4, "Ti": 12, "N": 5, "Al": 3},
        "TZV2P-MOLOPT-GTH": {"C": 4, "O": 6, "H": 1},
    }.items():
        for element, valence in valences.items():
            assert Kind.load(element, Settings(basis=basis)).pseudopotential.valence == valence


def count_atomic_electrons(kind):
    r = np.arange(1, 3000) * 0.015
    radial = np.array([shell.evaluate_radial_part(r) for shell in kind.shells for _ in range(shell.size)])
    return ((compute_atomic_density_matrix(kind) @ radial) * radial).sum(axis=0) @ r**2 * 0.015


def test_every_builtin_basis_set_has_a_pseudopotential_and_a_neutral_atom():
    entries = json.loads((files("lsdft") / "data" / "basis_sets.json").read_text())["entries"]
    elements = {entry["element"] for entry in entries}
    assert len(elements) >= 86
    for element in elements:
        kinds = [
            Kind.load(element, Settings(basis=entry.names[0])) for entry in load_builtin_basis_sets(element)
        ]
        electrons = count_atomic_electrons(kinds[0])
        assert electrons == pytest.approx(kinds[0].pseudopotential.valence, abs=1e-4), element


@pytest.mark.parametrize(
    "xc, basis, element, family",
    [
        ("pbe0", "DZVP-MOLOPT-SR-GTH", "O", "GTH-PBE"),
        ("pbesol", "DZVP-MOLOPT-SR-GTH", "O", "GTH-PBE"),
        ("pz81", "TZVP-MOLOPT-PBE-GTH", "O", "GTH-PADE"),
        ("olyp", "DZVP-MOLOPT-SR-GTH", "O", "GTH-BLYP"),
        ("bp86", "DZVP-MOLOPT-SR-GTH", "O", "GTH-BP"),
        ("bp86", "DZVP-MOLOPT-SR-GTH", "Pt", "GTH-PBE"),
        ("r2scan", "DZVP-MOLOPT-SR-GTH", "Ce", "GTH-SCAN"),
        ("r2scan0", "tzvp-molopt-mgga-gth", "Si", "GTH-MGGA"),
        ("tpss", "DZVP-MOLOPT-SR-GTH", "Si", "GTH-PBE"),
        ("pbe", "TZVP-MOLOPT-PBE-GTH", "Li", "GTH-GGA-q3"),
        ("pbe", "TZVP-MOLOPT-PBE-GTH-q1", "Li", "GTH-GGA-q1"),
        ("pbe0", "TZVP-MOLOPT-PBE0-GTH", "Mg", "GTH-PBE0-q10"),
    ],
)
def test_each_functional_has_a_default_pseudopotential(xc, basis, element, family):
    actual = Kind.load(element, Settings(xc=xc, basis=basis)).pseudopotential
    assert actual == find_pseudopotential(element, family, actual.valence, None)


@pytest.mark.slow
def test_every_uzh_basis_set_has_its_pseudopotential_and_a_neutral_atom():
    functionals = {"PBE": "pbe", "SCAN": "r2scan", "PBE0": "pbe0"}
    entries = json.loads((files("lsdft") / "data" / "basis_sets_uzh.json").read_text())["entries"]
    assert len(entries) > 750
    for entry in entries:
        _, _, family, _, valence = entry["names"][0].split("-")
        kind = Kind.load(entry["element"], Settings(xc=functionals[family], basis=entry["names"][0]))
        expected = f"GTH-{'GGA' if family == 'PBE' else family}-{valence}"
        assert kind.pseudopotential == find_pseudopotential(kind.element, expected, None, None)
        if entry["names"][0].startswith(("DZVP", "SVP")):
            assert count_atomic_electrons(kind) == pytest.approx(kind.pseudopotential.valence, abs=1e-4)
