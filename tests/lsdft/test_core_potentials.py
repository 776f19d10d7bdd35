"""Effective core potentials: their selection, integrals and forces, and whole calculations."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.io.cube import read_cube
from ase.units import Bohr
from scipy.linalg import null_space

from lsdft.calculation import Calculation
from lsdft.discretization.all_electron import AllElectronDiscretization
from lsdft.errors import InputError
from lsdft.integrals.harmonics import compute_solid_harmonics, list_monomials
from lsdft.integrals.matrix import AOMatrix
from lsdft.integrals.shell_pairs import PrimitivePairList
from lsdft.io.identity import describe_differences, get_input_arrays, get_options
from lsdft.runtime.timing import Timings
from lsdft.settings.job import Job
from lsdft.settings.options import Settings
from lsdft.state import ElectronicState
from lsdft.system.basis_set import Shell
from lsdft.system.core_potential import LOCAL_CHANNEL, CorePotential, evaluate_channel
from lsdft.system.derivatives import Derivatives
from lsdft.system.free_atom import compute_radial_density
from lsdft.system.kinds import Kind
from lsdft.system.structure import System
from lsdft.terms.core_potential import EffectiveCorePotential

POSITIONS = np.array([[0, 0, 0], [0.9, 1.1, -0.7], [-2.0, 0.4, 1.6]])
POTENTIAL_FILE = """MINE  # the ccECP of oxygen
O nelec 2
O ul
1 12.30997 6.0
3 14.76962 73.85984
2 13.71419 -47.876
O S
2 13.65512 85.86406
END MINE
"""


def build_atoms(symbols, **keywords):
    return Atoms(symbols, POSITIONS[: len(Atoms(symbols))], **keywords)


def build_system(symbols, periodic=False, **options):
    pytest.importorskip("basis_set_exchange")
    return System.from_atoms(build_atoms(symbols, cell=[9, 9, 9], pbc=periodic), Settings(**options))


def compute_matrix(device, system):
    return device.to_host(EffectiveCorePotential(PrimitivePairList(device, system, 1e-16)).matrix.to_dense())


def evaluate_harmonics(angular_momentum, vectors):
    powers = np.array(list_monomials(angular_momentum))
    table = np.polynomial.polynomial.polyvander(vectors, angular_momentum)
    monomials = table[:, 0, powers[:, 0]] * table[:, 1, powers[:, 1]] * table[:, 2, powers[:, 2]]
    return monomials @ compute_solid_harmonics(angular_momentum, 0, np.eye(3)).T


def make_composite_rule(edges, order=12):
    nodes, weights = np.polynomial.legendre.leggauss(order)
    half_widths = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half_widths * (nodes + 1)).ravel(), (half_widths * weights).ravel()


def integrate_dimer_potential(system, max_angular_momentum):
    """The potential of the first atom, on a product grid that is graded towards both nuclei."""
    bond, potential = system.positions[1] - system.positions[0], system.kinds[0].core_potential
    distance, azimuth_count = np.linalg.norm(bond), 2 * max_angular_momentum + 1
    steps = 0.5 ** np.arange(9)
    edges = np.unique(np.r_[0, steps / 2, distance - steps, distance + steps, 1, distance + np.arange(8)])
    cosines, polar_weights = make_composite_rule(np.r_[-1, 1 - 0.4 ** np.arange(15), 1])
    azimuths = 2 * np.pi * np.arange(azimuth_count) / azimuth_count
    ring = np.c_[np.cos(azimuths), np.sin(azimuths)] @ null_space(bond[None]).T
    directions = cosines[:, None, None] * bond / distance + np.sqrt(1 - cosines**2)[:, None, None] * ring
    directions, weights = directions.reshape(-1, 3), np.repeat(polar_weights, azimuth_count) * azimuths[1]
    harmonics = [evaluate_harmonics(n, directions) for n in range(len(potential.channels))]
    matrix = 0.0
    for r, weight in zip(*make_composite_rule(edges), strict=True):
        functions = []
        for kind, vectors in zip(system.kinds, (r * directions, r * directions - bond), strict=True):
            solid = {n: evaluate_harmonics(n, vectors) for n in {x.angular_momentum for x in kind.shells}}
            for shell in kind.shells:
                radial = np.exp(-np.outer((vectors**2).sum(axis=1), shell.exponents)) @ shell.coefficients
                functions.append(solid[shell.angular_momentum] * radial[:, None])
        values = np.hstack(functions)
        weighted = values.T * weights
        matrix += weight * r * r * evaluate_channel(potential.local, r) * weighted @ values
        for terms, channel in zip(potential.channels, harmonics, strict=True):
            matrix += (
                weight * r * r * evaluate_channel(terms, r) * (weighted @ channel) @ (weighted @ channel).T
            )
    return matrix


def build_synthetic_system(max_angular_momentum, max_channel, atom_count=2):
    """Every power, with tight and diffuse terms and functions. Only the first kind has a potential."""
    rows = {LOCAL_CHANNEL: [(0, 600, -0.3), (0, 0.9, 1), (1, 5, 4), (2, 0.4, -2), (3, 2, 3), (4, 1.1, -1)]}
    rows |= {n: [(0, 90, 3), (1, 7, -9), (2, 0.5 + n / 10, 2), (4, 1.5, -4)] for n in range(max_channel + 1)}
    shells = tuple(
        Shell.from_contraction(n, exponents, [0.6, 0.5][: len(exponents)])
        for n in range(max_angular_momentum + 1)
        for exponents in ([1e4 / 4**n], [0.02, 1.3])
    )
    system = System.from_atoms(build_atoms("CO"), Settings(pseudopotential="ccecp"))
    potentials = CorePotential.from_rows(2, rows), None
    kinds = tuple(
        replace(x, shells=shells, core_potential=y) for x, y in zip(system.kinds, potentials, strict=True)
    )
    positions = system.positions[0] + POSITIONS[:atom_count] / Bohr
    return replace(system, kinds=kinds, kind_of_atom=np.arange(atom_count) % 2, positions=positions)


@pytest.mark.parametrize(
    ("max_angular_momentum", "max_channel"), [(1, 1), pytest.param(4, 5, marks=pytest.mark.slow)]
)
def test_matrix_of_tight_and_diffuse_functions_equals_quadrature(device, max_angular_momentum, max_channel):
    system = build_synthetic_system(max_angular_momentum, max_channel)
    expected = integrate_dimer_potential(system, max_channel)
    np.testing.assert_allclose(compute_matrix(device, system), expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("max_angular_momentum", [1, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_on_z_axis", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_forces_equal_finite_differences(device, make_random_symmetric, max_angular_momentum, is_on_z_axis):
    system = build_synthetic_system(max_angular_momentum, max_angular_momentum + 1, 3)
    if is_on_z_axis:  # where the azimuth of the local frame is undefined
        system = replace(system, positions=system.positions[0] + np.outer([0, 3, -2.5], [0, 0, 1]))
    discretization = AllElectronDiscretization(device, system, Timings(device))
    pair_list, derivatives = discretization.pair_list, Derivatives(device, system, False)
    density = AOMatrix(pair_list.pattern, make_random_symmetric(pair_list.pattern, 0))
    EffectiveCorePotential(pair_list).add_derivatives(ElectronicState(discretization, [density]), derivatives)
    step = 1e-3 * np.random.default_rng(1).normal(size=(3, 3))
    difference = sum(
        weight / 12 * compute_matrix(device, replace(system, positions=system.positions + count * step))
        for count, weight in ((-2, 1), (-1, -8), (1, 8), (2, -1))
    )
    expected = (difference * device.to_host(density.to_dense())).sum()
    # The rounding of the tightest functions' elements, which reach 1e5, sets the tolerance.
    assert -(derivatives.compute_forces() * step).sum() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("symbols", "basis"),
    [
        pytest.param("IHAu", "def2-SVP", marks=pytest.mark.slow),
        ("OHI", "ccECP-cc-pVDZ"),
        pytest.param("AuHI", "def2-QZVP", marks=pytest.mark.slow),
    ],
)
def test_matrix_equals_that_of_pyscf(device, symbols, basis):
    gto = pytest.importorskip("pyscf.gto")
    system = build_system(symbols, basis=basis)
    kinds = [
        replace(x, shells=tuple(sorted(x.shells, key=lambda s: s.angular_momentum))) for x in system.kinds
    ]
    shells = {
        kind.element: [
            [
                x.angular_momentum,
                *(
                    [a, c / gto.gto_norm(x.angular_momentum, a)]
                    for a, c in zip(x.exponents, x.coefficients, strict=True)
                ),
            ]
            for x in kind.shells
        ]
        for kind in kinds
    }
    potentials = {x.element: basis.removesuffix("-cc-pVDZ") for x in kinds if x.core_potential}
    atoms = list(zip(Atoms(symbols).symbols, system.positions, strict=True))
    expected = gto.M(atom=atoms, unit="bohr", basis=shells, ecp=potentials, spin=None).intor_symmetric(
        "ECPscalar"
    )
    actual = compute_matrix(device, replace(system, kinds=tuple(kinds)))
    np.testing.assert_allclose(actual, expected, atol=1e-8, rtol=0)


def test_distant_molecules_have_the_matrices_of_separate_ones(device):
    water, settings = build_atoms("OH2"), Settings(pseudopotential="ccecp")
    expected = compute_matrix(device, System.from_atoms(water, settings))
    atoms = water + Atoms("OH2", POSITIONS + 30)
    actual = compute_matrix(device, System.from_atoms(atoms, settings))
    np.testing.assert_allclose(actual, np.kron(np.eye(2), expected), atol=1e-11, rtol=0)


@pytest.mark.parametrize(
    ("element", "basis", "electrons"),
    [
        ("I", "def2-SVP", [4, 11, 10]),
        ("Au", "def2-SVP", [3, 6, 10]),
        ("La", "def2-SVP", [4, 6, 1]),
        ("Zn", "LANL2DZ", [2, 0, 10]),
        ("H", "ccecp-cc-pvdz", [1]),
        ("Gd", "CRENBL", [2, 0, 1, 7]),
        ("Gd", "lcecp-0-SVP", [4, 6]),
        ("Gd", "lcecp-1-SVP", [4, 6, 1]),
    ],
)
def test_free_atoms_have_the_electrons_outside_the_core(element, basis, electrons):
    (kind,) = build_system(element, basis=basis).kinds
    radii, density = compute_radial_density(kind)
    assert kind.pseudopotential.electrons == electrons
    assert np.trapezoid(4 * np.pi * radii**3 * density, np.log(radii)) == pytest.approx(
        sum(electrons), abs=1e-6
    )


@pytest.mark.parametrize(
    ("symbols", "options", "core_electrons", "valences"),
    [
        ("IH", {"basis": "def2-SVP", "pseudopotential": "def2-ECP"}, [28, 0], [25, 1]),
        ("IO", {"basis": "cc-pVDZ-PP"}, [28, 0], [25, 8]),
        ("IO", {"pseudopotential": "ccECP"}, [46, 2], [7, 6]),
        ("IO", {"basis": "def2-SVP", "kinds": {"O": {"basis": "ccECP-cc-pVDZ"}}}, [28, 2], [25, 6]),
        ("I2", {"basis": "def2-SVP", "ghost": "2"}, [28, 0], [25, 0]),
        ("IH", {"basis": "def2-SVP", "ghost": "1"}, [0, 0], [0, 1]),
    ],
)
def test_basis_and_option_select_the_cores(symbols, options, core_electrons, valences):
    system = build_system(symbols, **options)
    assert (system.count_core_electrons(), system.valences.tolist()) == (core_electrons, valences)
    assert system.is_all_electron
    assert system.has_core_potentials == any(core_electrons)
    assert system.numbers.tolist() == Atoms(symbols).numbers.tolist()


def test_ccecp_gives_the_plain_name_of_a_basis_its_own_set():
    expected = Kind.load("O", Settings(basis="ccECP-aug-cc-pVTZ"))
    assert Kind.load("O", Settings(basis="aug-cc-pvtz", pseudopotential="ccecp")) == expected


def test_initial_moments_fix_the_multiplicity_with_an_odd_core():
    pytest.importorskip("basis_set_exchange")
    assert System.from_atoms(Atoms("Gd", magmoms=[1]), Settings(basis="lcecp-1-SVP")).multiplicity == 2


@pytest.mark.parametrize(
    ("symbols", "options", "message"),
    [
        ("IH", {"basis": "def2-SVP", "periodic": True}, "core potential, which needs an isolated molecule"),
        ("OH", {"pseudopotential": "ccecp", "periodic": [True, False, False]}, "needs an isolated molecule"),
        ("Au", {"basis": "def2-SVP", "pseudopotential": "ccecp"}, "its own potential, with 60 core"),
        ("OH", {"basis": "6-31G", "pseudopotential": "ccecp"}, "for all electrons, and is incompatible"),
        ("OH", {"basis": "DZVP-MOLOPT-SR-GTH", "pseudopotential": "ccecp"}, "is for GTH pseudopotentials"),
        ("IH", {"basis": "def2-SVP", "pseudopotential": "all"}, "incompatible with the potential all"),
        ("OH", {"basis": "ccecp-cc-pvdz", "pseudopotential": "GTH-PBE"}, "is for its own potential"),
        ("IH", {"kinds": {"I": {"basis": "def2-SVP"}}}, "sets of one type"),
        ("Xe", {"pseudopotential": "ccecp"}, "no ccECP for Xe"),
        ("OH", {"basis": "ccecp-cc-pv5z"}, "Try --basis with: CCECP-CC-PVDZ"),
        ("I2", {"basis": "def2-ECP"}, "only a core potential"),
        ("Am", {"basis": "CRENBL"}, "too few s functions"),
    ],
)
def test_mismatched_choices_are_rejected(symbols, options, message):
    with pytest.raises(InputError, match=message):
        build_system(symbols, **options)


def load_oxygen(tmp_path, text, **options):
    (tmp_path / "potentials").write_text(text)
    options = {
        "basis": "ccecp-cc-pvdz",
        "pseudopotential": "mine",
        "pseudo_file": tmp_path / "potentials",
    } | options
    return Kind.load("O", Settings(**options))


def test_potential_from_a_file_equals_the_built_in_one(tmp_path, small_basis):
    actual, expected = (
        load_oxygen(tmp_path, POTENTIAL_FILE),
        Kind.load("O", Settings(pseudopotential="ccecp")),
    )
    assert sorted(actual.core_potential.local) == sorted(expected.core_potential.local)
    assert actual.core_potential.channels == expected.core_potential.channels
    with pytest.raises(InputError, match="SMALL of O is for all electrons"):
        load_oxygen(tmp_path, POTENTIAL_FILE, **small_basis)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("END MINE", "", "no line END"),
        ("O S", "O ul", "line 7, .* UL is given twice"),
        ("O S", "O K", "line 7, .* found 'O K'"),
        ("1 12.30997", "1 -12.3", "line 4, .* exponents must lie between"),
        ("3 14.76962", "9 14.76962", "line 5"),
        ("nelec 2", "nelec 4", "its own potential, with 2 core electrons"),
    ],
)
def test_invalid_potential_files_are_rejected(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        load_oxygen(tmp_path, POTENTIAL_FILE.replace(old, new))


def test_checkpoint_identity_covers_the_parameters(tmp_path):
    job = Job(task="run", name="oxygen", atoms=build_atoms("O2"), settings=Settings(pseudopotential="ccecp"))
    system = System.from_atoms(job.atoms, job.settings)
    stored = get_options(job, system), get_input_arrays(job, system)
    assert describe_differences(job, system, *stored) == []
    other = replace(system, kinds=(load_oxygen(tmp_path, POTENTIAL_FILE.replace("85.86", "85.87")),))
    assert describe_differences(job, other, *stored) == [
        "it differs in the atoms' pseudopotential parameters"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("symbols", "distance", "basis", "xc"),
    [
        ("HI", 1.61, "def2-SVP", "hf"),
        ("HI", 1.61, "LANL2DZ", "pbe"),
        ("AuH", 1.52, "def2-SVP", "pbe0"),
        ("IO", 1.87, "def2-SVP", "hf"),
        ("OH2", 0.96, "ccECP-cc-pVDZ", "pbe"),
    ],
)
def test_energy_forces_and_dipole_equal_those_of_pyscf(device, symbols, distance, basis, xc):
    pytest.importorskip("basis_set_exchange")
    gto = pytest.importorskip("pyscf.gto")
    atoms = build_atoms(symbols)
    atoms.positions[1:] *= distance / np.linalg.norm(atoms.positions[1:], axis=1)[:, None]
    calculation = Calculation(atoms, Settings(xc=xc, basis=basis, forces=True, device=device.name))
    result, system = calculation.run(), calculation.system
    potentials = {x.element: basis.removesuffix("-cc-pVDZ") for x in system.kinds if x.core_potential}
    mol = gto.M(
        atom=list(zip(atoms.symbols, atoms.positions, strict=True)),
        basis=basis,
        ecp=potentials,
        spin=None,
        verbose=0,
    )
    method = mol.HF() if xc == "hf" else mol.KS(xc=xc)
    if xc != "hf":
        method.grids.atom_grid = (120, 590)
    assert result.energy == pytest.approx(method.run(conv_tol=1e-10).e_tot, abs=2e-6)
    np.testing.assert_allclose(result.dipole, method.dip_moment(unit="AU", verbose=0), atol=2e-4)
    np.testing.assert_allclose(result.mulliken, method.mulliken_pop(verbose=0)[1], atol=2e-4)
    if not mol.spin:  # the axis of a radical's open shell is arbitrary
        np.testing.assert_allclose(result.forces, -method.nuc_grad_method().kernel(), atol=3e-5)


@pytest.mark.slow
def test_three_ranks_equal_one_and_write_valence_files(mpiexec, tmp_path, device):
    atoms = Atoms("OH2ClH", [[0, 0, 0], [0.76, 0.59, 0], [-0.76, 0.59, 0], [0.2, -3, 0.5], [0.1, -1.7, 0.3]])
    ase.io.write(tmp_path / "input.xyz", atoms)
    paths = {name: tmp_path / f"result.{name}" for name in ("json", "cube", "molden")}
    flags = ["--pseudopotential=ccecp", "--xc=lda", "--forces", "--hirshfeld", f"--device={device.name}"]
    flags += [f"--{name}={path}" for name, path in paths.items()]
    process = mpiexec(3, sys.executable, "-m", "lsdft", "run", tmp_path / "input.xyz", *flags)
    assert process.returncode == 0, process.stderr[-3000:]
    actual = json.loads(Path(paths["json"]).read_text())
    expected = Calculation(
        atoms, Settings(pseudopotential="ccecp", xc="lda", forces=True, device=device.name)
    ).run()
    assert actual["energy"] == pytest.approx(expected.energy, abs=1e-8)
    np.testing.assert_allclose(actual["forces"], expected.forces, atol=1e-6)
    assert (actual["basis"], actual["core_electrons"]) == ("ccECP-cc-pVDZ", [2, 0, 0, 10, 0])
    assert sum(actual["hirshfeld"]) == pytest.approx(0, abs=1e-4)
    assert abs(np.array(actual["hirshfeld"])).max() < 0.4
    assert "[Pseudo]\nO      1   6\n" in paths["molden"].read_text()
    with paths["cube"].open() as file:
        cube = read_cube(file)
    assert cube["atoms"].numbers.tolist() == atoms.numbers.tolist()
    assert cube["data"].mean() * cube["atoms"].cell.volume / Bohr**3 == pytest.approx(16, abs=1e-2)
