"""All-electron molecules and exact exchange, from the settings to the results."""

import json
import shutil
import sys
from pathlib import Path

import ase.io
import h5py
import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule
from ase.constraints import FixCom
from ase.io.cube import read_cube
from ase.units import Bohr, Hartree, kB

import blocksparse as bs
from lsdft import LSDFT, SCFError
from lsdft.calculation import Calculation
from lsdft.discretization.all_electron import PAIR_THRESHOLD
from lsdft.integrals.one_electron.analytic import compute_overlap_matrix
from lsdft.integrals.one_electron.dipole import compute_dipole
from lsdft.integrals.shell_pairs import PrimitivePairList
from lsdft.settings.job import DynamicsOptions
from lsdft.settings.options import Settings
from lsdft.system.structure import System
from lsdft.terms.kinetic import Kinetic

DATA = Path(__file__).parent / "data"
LIBXC = {"hf": "HF", "pbe0": "PBE0", "b3lyp": "B3LYP", "lda": "LDA_XC_TETER93", "pbe": "PBE", "blyp": "BLYP"}
MINIMAL_GPW = {"basis": "SZV-GTH", "cutoff": 150, "kpoints": 1}


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def distort_molecule(name):
    atoms = molecule(name)
    atoms.rattle(0.03, seed=1)
    atoms.rotate(40, (1, 2, 3))
    atoms.translate([0.3, -0.2, 0.5])
    atoms.set_initial_magnetic_moments(None)
    return atoms


def make_calculation(atoms, device, **options):
    return Calculation(atoms, Settings(device=device.name, **{"xc": "hf", **options}))


def make_pyscf_molecule(system):
    """The molecule with the basis of `system`, and the permutation to PySCF's order by angular momentum."""
    gto = pytest.importorskip("pyscf.gto")

    def convert_shell(shell):
        norms = gto.gto_norm(shell.angular_momentum, np.array(shell.exponents))
        return [shell.angular_momentum, *zip(shell.exponents, shell.coefficients / norms, strict=True)]

    kinds, spins = [system.kinds[kind] for kind in system.kind_of_atom], system.electrons_by_spin
    oracle = gto.M(
        atom=list(zip([kind.element for kind in kinds], system.positions + system.origin, strict=True)),
        basis={kind.element: list(map(convert_shell, kind.shells)) for kind in system.kinds},
        unit="bohr",
        charge=system.charge,
        spin=round(spins[0] - spins[-1]),
        verbose=0,
    )
    keys = [
        (i, s.angular_momentum) for i, kind in enumerate(kinds) for s in kind.shells for _ in range(s.size)
    ]
    return oracle, np.lexsort(np.transpose(keys)[::-1])


def run_pyscf(calculation):
    oracle, settings = make_pyscf_molecule(calculation.system)[0], calculation.settings
    method = oracle.HF() if settings.xc == "hf" else oracle.KS(xc=LIBXC.get(settings.xc, settings.xc))
    if settings.xc != "hf":
        method.grids.level = 6
    if calculation.functional.uses_tau:
        method.grids.atom_grid = 200, 770
    if settings.temperature:
        method = method.smearing(sigma=settings.temperature * kB / Hartree)
    method.run(conv_tol=1e-11, conv_tol_grad=1e-6, max_cycle=200)
    assert method.converged
    return method


@pytest.mark.parametrize(("symbols", "basis"), [("HCl", "cc-pCVQZ"), mark_slow("ZnO", "cc-pVTZ")])
def test_one_electron_matrices_match_pyscf_for_tight_cores_and_g_shells(device, symbols, basis):
    pytest.importorskip("basis_set_exchange")
    settings = Settings(basis=basis, kinds={"H": {"basis": "cc-pVTZ"}})
    system = System.from_atoms(Atoms(symbols, [[0.1, 0.2, 0.3], [1.0, -0.5, 1.1]]), settings)
    assert max(shell.angular_momentum for kind in system.kinds for shell in kind.shells) == 4
    pair_list, (oracle, order) = (
        PrimitivePairList(device, system, PAIR_THRESHOLD),
        make_pyscf_molecule(system),
    )
    for name, packed in (
        ("int1e_ovlp", compute_overlap_matrix(pair_list)),
        ("int1e_kin", Kinetic(pair_list).matrix.to_packed()),
    ):
        actual = device.to_host(pair_list.pattern.to_dense(packed))
        np.testing.assert_allclose(actual[np.ix_(order, order)], oracle.intor(name), rtol=0, atol=1e-10)
    matrix = np.random.default_rng(0).normal(size=actual.shape)
    matrix += matrix.T
    expected = oracle.HF().dip_moment(dm=matrix[np.ix_(order, order)], unit="au", verbose=0)
    actual = compute_dipole(pair_list, pair_list.pattern.from_dense(device.asarray(matrix)))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "basis", "options"),
    [
        ("H2O", "6-31g", {}),
        ("OH", "6-31G", {}),
        ("H2O", "6-31G", {"xc": "b3lyp"}),
        mark_slow("NH2", "6-31G", {"xc": "pbe0"}),
        ("H2O", "6-31G", {"temperature": 30000}),
        mark_slow("H2O", "6-31G*", {"xc": "lda"}),
        mark_slow("H2O", "6-31G*", {"xc": "pbe", "charge": 1}),
        mark_slow("CH3OH", "6-31G*", {"xc": "blyp"}),
        mark_slow("CH3OH", "6-31G*", {"solver": "sign"}),
        mark_slow("O2", "def2-SVP", {"xc": "b3lyp", "multiplicity": 3}),
        mark_slow("HCl", "aug-cc-pVDZ", {"xc": "pbe0"}),
        mark_slow("H2O", "cc-pVTZ", {}),
        mark_slow("HF", "cc-pVQZ", {}),
    ],
)
def test_defaults_match_pyscf(device, name, basis, options):
    pytest.importorskip("basis_set_exchange")
    calculation = make_calculation(distort_molecule(name), device, basis=basis, forces=True, **options)
    oracle, result, is_exact = run_pyscf(calculation), calculation.run(), calculation.settings.xc == "hf"
    expected = oracle.e_free if calculation.settings.temperature else oracle.e_tot
    assert result.energy == pytest.approx(expected, abs=1e-6 if is_exact else 5e-5)
    gradient = oracle.nuc_grad_method()
    gradient.grid_response = True
    np.testing.assert_allclose(result.forces, -gradient.kernel(), rtol=0, atol=1e-5 if is_exact else 1e-4)
    np.testing.assert_allclose(result.mulliken, oracle.mulliken_pop(verbose=0)[1], rtol=0, atol=1e-4)
    np.testing.assert_allclose(result.dipole, oracle.dip_moment(unit="au", verbose=0), rtol=0, atol=1e-4)
    if result.solver == "diag" and not calculation.settings.temperature:
        gap = oracle.mo_energy[oracle.mo_occ == 0].min() - oracle.mo_energy[oracle.mo_occ > 0].max()
        assert result.gap == pytest.approx(gap, abs=1e-4)
    assert result.scf_steps < 16


@pytest.mark.slow
@pytest.mark.parametrize("name", ["H2O", "NH2", "H2", "H", "HCl"])
def test_r2scan_matches_pyscf(device, name):
    pytest.importorskip("basis_set_exchange")
    calculation = make_calculation(distort_molecule(name), device, basis="def2-SVP", xc="r2scan", forces=True)
    oracle, result = run_pyscf(calculation), calculation.run()
    assert result.energy == pytest.approx(oracle.e_tot, abs=3e-6)
    np.testing.assert_allclose(result.forces, -oracle.nuc_grad_method().kernel(), rtol=0, atol=5e-5)
    assert result.scf_steps < 16


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("H2O", {"solver": "sign"}),
        ("OH", {"solver": "sp2"}),
        ("H2O", {"solver": "trs4", "charge": 1}),
        ("H2O", {"solver": "fermi", "temperature": 30000}),
    ],
)
def test_sparse_solvers_agree_with_diagonalisation(device, small_basis, name, options):
    atoms, options = distort_molecule(name), options | small_basis
    if name == "H2O":  # two groups, whose atoms are interleaved; OH starts with degenerate eigenvalues
        atoms = (atoms + Atoms("OH2", atoms.positions + np.array([2.5, 1.0, 1.5])))[[0, 4, 1, 3, 5, 2]]
    exact, sparse = (
        make_calculation(atoms, device, forces=True, eps_scf=1e-10, **(options | {"solver": solver})).run()
        for solver in ("diag", options["solver"])
    )
    assert sparse.energy == pytest.approx(exact.energy, abs=2e-7)
    np.testing.assert_allclose(sparse.forces, exact.forces, rtol=0, atol=1e-5)
    assert sparse.scf_steps <= exact.scf_steps + 4


@pytest.mark.parametrize(
    "options",
    [
        {"xc": "hf"},
        {"xc": "b3lyp", "charge": 1, "solver": "sign"},
        {"xc": "pbe", "temperature": 20000},
        {"xc": "pbe0", "truncation_radius": 1.7, **MINIMAL_GPW},
        {"xc": "hf", "charge": 1, **MINIMAL_GPW},
    ],
)
def test_the_gpu_agrees_with_the_cpu(device, cpu, water, small_basis, options):
    if not device.is_gpu:
        pytest.skip("there is no GPU")
    water.pbc, options = (
        "truncation_radius" in options,
        options if "basis" in options else options | small_basis,
    )
    expected, result = (
        make_calculation(water, target, forces=True, **options).run() for target in (cpu, device)
    )
    assert result.energy == pytest.approx(expected.energy, abs=2e-7)
    for name in ("forces", "mulliken", "dipole"):
        np.testing.assert_allclose(getattr(result, name) or 0, getattr(expected, name) or 0, atol=2e-5)


def test_the_gap_is_self_consistent_if_the_basis_fixes_the_density_matrix(device):
    pytest.importorskip("basis_set_exchange")
    atoms = Atoms("H2", [[0, 0, 0], [0, 0, 1.2]])
    calculation = make_calculation(atoms, device, basis="STO-3G", multiplicity=3)
    eigenvalues = run_pyscf(calculation).mo_energy
    assert calculation.run().gap == pytest.approx(eigenvalues[1][0] - eigenvalues[0][1], abs=1e-6)


def test_dependent_functions_are_dropped_or_rejected(device, small_basis, tmp_path):
    text = small_basis["basis_file"].read_text()
    (tmp_path / "duplicated").write_text(
        text.replace("H SMALL\n 1\n", "H SMALL\n 2\n 1 0 0 1 1\n 0.18 1.0\n")
    )
    dependent_basis = small_basis | {"basis_file": tmp_path / "duplicated"}
    expected, result = (
        make_calculation(distort_molecule("H2O"), device, forces=True, **x).run()
        for x in (small_basis, dependent_basis)
    )
    assert (expected.dropped_functions, result.dropped_functions) == (None, 2)
    assert result.energy == pytest.approx(expected.energy, abs=1e-8)
    np.testing.assert_allclose(result.forces, expected.forces, atol=1e-5)
    with pytest.raises(SCFError, match=r"linearly dependent.*--solver diag"):
        make_calculation(distort_molecule("H2O"), device, solver="sign", **dependent_basis).run()


@pytest.mark.slow
def test_a_diffuse_basis_that_is_nearly_dependent_matches_pyscf(device):
    pytest.importorskip("basis_set_exchange")
    chain = Atoms("H10", [[0, 0, 0.6 * i + 0.1 * (i // 2)] for i in range(10)])
    calculation = make_calculation(chain, device, basis="aug-cc-pVDZ")
    result = calculation.run()
    assert result.dropped_functions
    assert result.energy == pytest.approx(run_pyscf(calculation).e_tot, abs=1e-6)


@pytest.mark.parametrize("options", [{"truncation_radius": 1.7}, mark_slow({"xc": "hf", "charge": 1})])
def test_hybrid_forces_and_stress_on_the_grid_are_derivatives_of_the_energy(
    device, water, options, monkeypatch
):
    monkeypatch.setattr("lsdft.calculation.is_reciprocal_cheaper", lambda *arguments: False)
    water.pbc = "truncation_radius" in options
    water.calc = LSDFT(device=device.name, eps_scf=1e-11, **{"xc": "pbe0", **MINIMAL_GPW, **options})
    forces, displacement, energies = (
        water.get_forces(),
        1e-3 * np.random.default_rng(0).normal(size=(3, 3)),
        [],
    )
    for step in (1, -2):
        water.positions += step * displacement
        energies.append(water.get_potential_energy())
    assert (energies[1] - energies[0]) / 2 == pytest.approx(np.vdot(forces, displacement), abs=2e-6)
    if water.pbc.all():
        stress, cell, volume = water.get_stress(voigt=False), water.cell.array.copy(), water.get_volume()
        strain = (displacement + displacement.T) / 4
        for index, sign in enumerate((1, -1)):
            water.set_cell(cell + sign * cell @ strain, scale_atoms=True)
            energies[index] = water.get_potential_energy()
        assert (energies[0] - energies[1]) / 2 == pytest.approx(volume * np.vdot(stress, strain), abs=2e-6)


# CP2K 2026.1 with &XC_FUNCTIONAL PBE0, GTH-PBE, POTENTIAL_TYPE TRUNCATED at the same radius, REL_CUTOFF 80,
# EPS_DEFAULT 1e-14, EPS_PGF_ORB 1e-16 and EPS_SCHWARZ 1e-9.
@pytest.mark.slow
def test_a_periodic_open_shell_matches_cp2k(device):
    """CP2K had UKS, CUTOFF 400 and EPS_SCF 1e-6."""
    positions = [[0, 0, 0], [1.4, 0.1, 0.5], [-0.7, 1.2, 0.5], [-0.7, -1.25, 0.4]]
    silyl = Atoms("SiH3", positions, cell=[4.2, 4.3, 4.4], pbc=True)
    result = make_calculation(
        silyl, device, xc="pbe0", basis="SZV-GTH", truncation_radius=2.0, cutoff=400, kpoints=1, eps_scf=1e-10
    ).run()
    assert result.energy == pytest.approx(-5.44466038, abs=2e-6)
    assert result.energies["exchange"] == pytest.approx(-0.46667634, abs=2e-6)


@pytest.mark.parametrize(
    ("basis", "energy", "microforces"),
    [
        ("SZV-GTH", -17.04930567, [[-3553, 4981, -124374], [85811, 6097, 62674], [-82263, -11079, 61693]]),
        mark_slow(
            "DZVP-GTH", -17.19233780, [[-1646, -565, 9384], [-10270, -249, -3945], [11910, 810, -5443]]
        ),
    ],
)
def test_periodic_water_matches_cp2k_on_the_default_grid(device, water, basis, energy, microforces):
    """CP2K had CUTOFF 1200 and EPS_SCF 1e-7."""
    water.cell = [[4.8, 0, 0], [0.6, 4.7, 0], [-0.4, 0.5, 4.9]]
    result = make_calculation(
        water, device, xc="pbe0", basis=basis, truncation_radius=2.2, forces=True, kpoints=1
    ).run()
    assert result.energy == pytest.approx(energy, abs=2e-5 * len(water))
    np.testing.assert_allclose(result.forces, 1e-6 * np.array(microforces), rtol=0, atol=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize("xc", ["hf", "pbe0"])
def test_a_molecule_with_pseudopotentials_and_the_default_basis_matches_pyscf(device, xc):
    calculation = make_calculation(distort_molecule("H2O"), device, xc=xc)
    oracle = make_pyscf_molecule(calculation.system)[0].build(pseudo="GTH-PBE")
    method = oracle.KS(xc=LIBXC[xc])
    method.grids.level = 6
    assert calculation.run().energy == pytest.approx(method.kernel(), abs=5e-5)


def test_the_calculator_extrapolates_the_density_matrix_and_adds_dispersion(device, small_basis):
    pytest.importorskip("dftd3")
    atoms, steps = distort_molecule("H2O"), []
    atoms.calc = LSDFT(xc="hf", dispersion="d3bj", device=device.name, **small_basis)
    for _ in range(4):
        atoms.positions[1] += [0.004, 0.002, -0.003]
        energy = atoms.get_potential_energy()
        steps.append(atoms.calc.result.scf_steps)
    dispersion = atoms.calc.result.energies["dispersion"]
    assert dispersion < -1e-3 and steps[-1] <= steps[0] - 3
    expected = make_calculation(atoms, device, **small_basis).run().energy
    assert energy / Hartree - dispersion == pytest.approx(expected, abs=1e-7)


@pytest.fixture
def flags(lsdft, small_basis, device):
    """The command's arguments for a water molecule, whose file is in the working directory."""
    Path("in.xyz").write_text("3\n\nO 0.1 0.2 0.3\nH 0.87 0.25 0.89\nH -0.66 0.1 0.9\n")
    basis = ["--basis", "small", "--basis-file", small_basis["basis_file"]]
    return ["in.xyz", "--xc", "hf", *basis, "--device", device.name, "--json", "out.json"]


def read_result():
    return json.loads(Path("out.json").read_text())


def test_the_files_of_an_open_shell_agree_with_each_other(lsdft, flags):
    outputs = ["--matrices", "m", "--cube", "n.cube", "--cube-spacing", 0.15, "--dos", "dos.dat"]
    assert lsdft("run", *flags, "--charge", 1, *outputs) == 0
    result, overlap = read_result(), bs.load("m.S.h5").toarray()
    assert "cutoff" not in result
    eigenvalues, density = [], 0
    for spin, electrons in (("up", 5), ("down", 4)):
        fock, matrix = (bs.load(f"m.{name}-{spin}.h5").toarray() for name in "HP")
        assert np.vdot(matrix, overlap) == pytest.approx(electrons)
        assert abs(fock @ matrix @ overlap - overlap @ matrix @ fock).max() < 2e-4
        eigenvalues.append(np.sort(np.linalg.eigvals(np.linalg.solve(overlap, fock)).real) * Hartree)
        density += matrix
    energies, *states = np.loadtxt("dos.dat", unpack=True)
    for channel_states, channel_eigenvalues in zip(states, eigenvalues, strict=True):
        assert np.trapezoid(channel_states, energies) == pytest.approx(len(overlap), abs=1e-4)
        assert np.trapezoid(channel_states * energies, energies) == pytest.approx(
            channel_eigenvalues.sum(), abs=1e-2
        )

    settings = Settings(basis="small", basis_file=flags[6], charge=1)
    oracle, order = make_pyscf_molecule(System.from_atoms(ase.io.read("in.xyz"), settings))
    with open("n.cube") as file:
        cube = read_cube(file)
    points = (np.indices(cube["data"].shape).reshape(3, -1).T @ cube["spacing"] + cube["origin"]) / Bohr
    values = oracle.eval_gto("GTOval", points)
    expected = (values @ density[np.ix_(order, order)] * values).sum(axis=1)
    np.testing.assert_allclose(cube["data"].ravel(), expected, rtol=1e-4, atol=1e-5)


def test_a_single_point_restarts_and_a_molecule_relaxes(lsdft, flags):
    assert lsdft("run", *flags) == 0
    expected = read_result()
    assert "No convergence" in lsdft("run", *flags, "--max-scf", 5, "--checkpoint", "c.h5")
    assert lsdft("run", *flags, "--checkpoint", "c.h5", "--restart") == 0
    assert read_result()["energy"] == pytest.approx(expected["energy"], abs=1e-7)
    assert read_result()["scf_steps"] < expected["scf_steps"] - 2
    assert lsdft("relax", *flags) == 0
    assert read_result()["energy"] < expected["energy"] - 1e-4
    assert abs(np.array(read_result()["forces"])).max() < 0.02 * Bohr / Hartree


def test_a_checkpoint_of_version_2_continues_and_the_energy_is_conserved(lsdft, flags):
    shutil.copy(DATA / "checkpoint-version2.h5", "in.md.h5")
    # The fixture's trajectory began at 300 K with a rotation, which random velocities no longer have.
    atoms = ase.io.read("in.xyz")
    atoms.set_constraint(FixCom())
    normal = np.random.default_rng([DynamicsOptions.seed, 0]).standard_normal((3, 3))
    atoms.set_momenta(normal * np.sqrt(atoms.get_masses())[:, None])
    atoms.set_momenta(atoms.get_momenta() * np.sqrt(300 / atoms.get_temperature()))
    atoms.set_constraint()
    atoms.write("uninterrupted.xyz")
    logs = []
    for arguments in ([*flags, "--restart"], ["uninterrupted.xyz", *flags[1:]]):
        assert lsdft("md", *arguments, "--timestep", 0.2, "--steps", 4) == 0
        logs.append(read_result()["md"]["log"])
    assert logs[0]["time/s"][:3] == h5py.File(DATA / "checkpoint-version2.h5")["state/log"][:, -1].tolist()
    np.testing.assert_allclose(logs[0]["energy/Ha"], logs[1]["energy/Ha"], atol=1e-7, rtol=0)
    assert logs[0]["SCF"][3] < logs[1]["SCF"][0]
    assert np.ptp(logs[0]["conserved/Ha"]) < 0.01 * np.ptp(logs[0]["energy/Ha"])


@pytest.mark.parametrize(
    "options",
    [
        ["--xc", "pbe0", "--solver", "sign", "--charge", 1],
        mark_slow(["--solver", "diag"]),
        mark_slow(["--xc", "pbe0", "--cell", 4.5, "--basis", "SZV-GTH", "--cutoff", 150, "--kpoints=1"]),
    ],
)
def test_two_ranks_give_the_same_result(lsdft, flags, mpiexec, options):
    if "--basis" in options:
        del flags[3:7]
    options = [*flags, *options, "--forces", "--cube-spacing", 0.3, "--overwrite"]
    assert lsdft("run", *options, "--cube", "serial.cube") == 0
    expected, files = read_result(), ["--cube", "n.cube", "--matrices", "m", "--checkpoint", "c.h5"]
    process = mpiexec(2, sys.executable, "-m", "lsdft", "run", *options, *files)
    assert process.returncode == 0, process.stderr[-3000:]
    result = read_result()
    assert result["ranks"] == 2
    assert result["energy"] == pytest.approx(expected["energy"], abs=1e-7)
    for name in ("forces", "mulliken", "dipole"):
        np.testing.assert_allclose(result.get(name, 0), expected.get(name, 0), atol=2e-5)
    cubes = [ase.io.read(name, format="cube", full_output=True)["data"] for name in ("n.cube", "serial.cube")]
    np.testing.assert_allclose(*cubes, rtol=1e-4, atol=1e-5)
    assert lsdft("run", *options, "--checkpoint", "c.h5", "--restart") == 0
    assert read_result()["scf_steps"] <= 3
