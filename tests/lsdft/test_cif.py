"""CIF files: settings, origin choices, operators, special positions and shared sites."""

import numpy as np
import pytest
from ase.build import bulk, molecule
from ase.spacegroup import crystal

from lsdft import InputError
from lsdft.io.structures import read_structure

CUBIC, HEXAGONAL = "5.43 5.43 5.43 90 90 90", "3.21 3.21 5.21 90 90 120"
MONOCLINIC, ORTHORHOMBIC = "5 5.1 5.2 90 95 90", "5 6 7 90 90 90"
CELL_TAGS = ["length_a", "length_b", "length_c", "angle_alpha", "angle_beta", "angle_gamma"]
SILICON_2, GENERAL = "Si1 Si 0.125 0.125 0.125", "C1 C 0.11 0.17 0.31"
INVERSION = "loop_\n_symmetry_equiv_pos_as_xyz\n'x,y,z'\n'-x,-y,-z'"


def format_cif(cell, symmetry, sites, column=""):
    lines = ["data_x", *(f"_cell_{tag} {value}" for tag, value in zip(CELL_TAGS, cell.split(), strict=True))]
    columns = [f"_atom_site_{name}" for name in f"label type_symbol fract_x fract_y fract_z {column}".split()]
    return "\n".join([*lines, symmetry, "loop_", *columns, *sites.split(";"), ""])


def format_group(symbol, extra=""):
    return f"_symmetry_space_group_name_H-M '{symbol}'\n{extra}"


@pytest.fixture
def read_cif(tmp_path):
    def round_trip_cif(*arguments):
        (tmp_path / "in.cif").write_text(format_cif(*arguments), encoding="utf-8")
        return read_structure(tmp_path / "in.cif", [])

    return round_trip_cif


def assert_same_positions(atoms, expected):
    offsets = (atoms.get_scaled_positions()[:, None] - np.array(expected) + 0.5) % 1 - 0.5
    assert len(atoms) == len(expected)
    assert abs(offsets).max(axis=2).min(axis=0).max() < 1e-12


@pytest.mark.parametrize(
    "symmetry",
    [
        format_group("F d -3 m :2", "_symmetry_Int_Tables_number 227"),
        format_group("Fd-3m:2", "_publ_author_name Müller"),
        format_group("F d -3 m Z"),
        format_group("F 41/d -3 2/m (origin choice 2)"),
        format_group("F d -3 m", "_space_group.IT_coordinate_system_code 2"),
        format_group("F d -3 m", "_space_group_name_Hall '-F 4vw 2vw 3'"),
        "_space_group_IT_number 227\n_symmetry_space_group_setting 2",
        format_group("F d -3 m", "_chemical_formula_sum Si\n_cell_formula_units_Z 8"),
    ],
)
def test_origin_choice_2_gives_diamond(read_cif, symmetry):
    expected = bulk("Si", cubic=True).get_scaled_positions() - 0.125
    assert_same_positions(read_cif(CUBIC, symmetry, SILICON_2), expected)


@pytest.mark.parametrize(
    ("symbol", "site", "count"),
    [("F d -3 m", "0 0 0 8", 8), ("F d -3 m", "0 0 0 16", 16), ("F d -3 m S", "0 0 0 ?", 8)],
)
def test_multiplicity_or_suffix_selects_the_origin(read_cif, symbol, site, count):
    assert len(read_cif(CUBIC, format_group(symbol), f"Si1 Si {site}", "symmetry_multiplicity")) == count


@pytest.mark.parametrize(
    ("cell", "symbol", "image"),
    [
        (MONOCLINIC, "P 21/n", (0.39, 0.67, 0.19)),
        (MONOCLINIC, "P2(1)/c", (-0.11, 0.67, 0.19)),
        (MONOCLINIC, "p 1 21/a 1", (0.39, 0.67, -0.31)),
        ("5 5.1 5.2 90 90 95", "P 21/n", (0.39, 0.33, 0.81)),
        ("5 5.1 5.2 90 90 95", "P21/b", (-0.11, 0.33, 0.81)),
    ],
)
def test_monoclinic_settings_generate_the_expected_images(read_cif, cell, symbol, image):
    asymmetric_unit = np.array([(0.11, 0.17, 0.31), image])
    assert_same_positions(
        read_cif(cell, format_group(symbol), GENERAL), [*asymmetric_unit, *-asymmetric_unit]
    )


@pytest.mark.parametrize(
    ("cell", "symmetry", "sites", "formula"),
    [
        (MONOCLINIC, INVERSION, "Li1 Li 0.1 0.2 0.2;H1 H 0.4 0.25 0.2", "Li2H2"),
        (MONOCLINIC, "loop_\n_space_group_symop.operation_xyz\n'0.5-X, -Y, -Z'", GENERAL, "C2"),
        (MONOCLINIC, format_group("P -1 (a,b,2c)", INVERSION), GENERAL, "C2"),
        (MONOCLINIC, format_group("(unknown)", "_symmetry_Int_Tables_number 2"), GENERAL, "C2"),
        (ORTHORHOMBIC, format_group("P b n m"), "Ca1 Ca2+ 0.1 0.2 0.25", "Ca4"),
        (ORTHORHOMBIC, format_group("P 21/n 21/m 21/a"), "Ca1 Ca 0.1 0.25 0.2", "Ca4"),
        ("4.7 4.7 4.7 57 57 57", format_group("R -3 m"), "Bi1 Bi 0.23 0.23 0.23", "Bi2"),
        ("4.7 4.7 4.7 57 57 57", "_space_group_IT_number 166", "Bi1 Bi 0.23 0.23 0.23", "Bi2"),
        ("4.5 4.5 11.8 90 90 120", format_group("R -3 m"), "Bi1 Bi 0 0 0.23", "Bi6"),
        (MONOCLINIC, INVERSION, "C1 C 0.1 0.2 0.2;C2 C 0.9 0.8 0.8", "C2"),
    ],
)
def test_symmetry_expansion_gives_the_expected_formula(read_cif, cell, symmetry, sites, formula):
    assert str(read_cif(cell, symmetry, sites).symbols) == formula


@pytest.mark.parametrize("length", [3.21, 60])
@pytest.mark.parametrize("position", ["0.333 0.667", "0.333 0.666", "0.3333(2) -0.3333"])
def test_rounded_special_positions_become_exact(read_cif, length, position):
    cell = HEXAGONAL.replace("3.21", str(length))
    atoms = read_cif(cell, format_group("P 63/m m c"), f"Mg1 Mg {position} 0.25")
    assert_same_positions(atoms, [(1 / 3, 2 / 3, 0.25), (2 / 3, 1 / 3, 0.75)])


def test_occupancies_of_one_element_add_up(read_cif):
    sites = "Fe1 Fe2+ 0 0 0 0.5;Fe2 Fe3+ 0 0 0 0.5;Mg1 Mg 0 0 0 0.0;D1 D 0.5 0.5 0.5 ."
    atoms = read_cif(CUBIC, "", sites, "occupancy")
    assert atoms.get_masses() == pytest.approx([55.845, 2.014], abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((CUBIC, format_group("F d -3 m"), SILICON_2), "two origin choices"),
        ((CUBIC, "", "Na1 Na 0 0 0;K1 K 1 0 0"), "Na1 and K1 share one position"),
        ((CUBIC, "", "Na1 Na 0 0 0 0.5;K1 K 0 0 0 0.5", "occupancy"), "Na1 and K1 share one position"),
        ((CUBIC, "", "Na1 Na 0 0 0 0.9", "occupancy"), "partly occupied sites, such as Na1"),
        ((CUBIC, INVERSION, "O1 O 0.03 0 0"), "O1 and O1 are 0.33 Angstrom apart"),
        ((MONOCLINIC, format_group("P n m a"), GENERAL), "incompatible with the cell"),
        ((CUBIC, format_group("Q 7"), GENERAL), "'Q 7' is unknown"),
        ((CUBIC, format_group("P 1", "_space_group_IT_number 225"), GENERAL), "is not number 225"),
        ((CUBIC, format_group("F m -3 m", INVERSION), "Al1 Al 0 0 0"), "give 1 atoms, but .* gives 4"),
        ((CUBIC, INVERSION + "\n-x,-y,z", GENERAL), "not a group"),
        ((CUBIC, "_symmetry_space_group_name_H-M P 1", GENERAL), "line 8, .* needs quotes"),
        ((CUBIC, "", "C1 C 0,5 0 0"), "_atom_site_fract_x, '0,5' is not a number"),
        ((CUBIC, "", "Wat1 ? 0 0 0"), "'Wat1' is of no known element"),
    ],
)
def test_ambiguous_or_inconsistent_files_are_rejected(read_cif, arguments, message):
    with pytest.raises(InputError, match=message):
        read_cif(*arguments)


def test_quartz_agrees_with_ase(read_cif):
    basis, cell = [(0.4697, 0, 2 / 3), (0.4135, 0.2669, 0.7858)], [4.916, 4.916, 5.405, 90, 90, 120]
    sites = "Si1 Si 0.4697 0 0.667;O1 O 0.4135 0.2669 0.7858"
    atoms = read_cif(" ".join(map(str, cell)), format_group("P 32 2 1"), sites)
    assert_same_positions(atoms, crystal("SiO", basis, spacegroup=154, cellpar=cell).get_scaled_positions())


def test_cartesian_coordinates_without_a_cell_are_a_molecule(tmp_path):
    molecule("H2O").write(tmp_path / "in.cif")
    assert read_structure(tmp_path / "in.cif", []) == molecule("H2O")
