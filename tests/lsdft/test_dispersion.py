"""D3 against the dftd3 package, and D4 against finite differences and the dftd4 package."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.data import chemical_symbols
from ase.units import Bohr

from blocksparse.backend import get_device
from blocksparse.parallel import get_communicator
from lsdft.errors import InputError
from lsdft.settings.options import Settings
from lsdft.system.derivatives import Derivatives
from lsdft.system.dispersion_parameters import MAX_ATOMIC_NUMBER
from lsdft.system.structure import System
from lsdft.terms import d3
from lsdft.terms.dispersion import Dispersion, _compute_switching_width

CELL = [[4.1, 0.2, -0.3], [1.5, 3.9, 0.4], [-1.2, 1.0, 4.4]]
POSITIONS = [[0.1, 0.2, 0.3], [1.0, 0.5, 0.4], [1.4, 1.9, 2.2], [2.5, 2.2, 2.9], [0.3, 2.6, 1.1]]


def make_system(pbc, comm=None, **settings):
    atoms = Atoms("OHCNSi", POSITIONS, cell=CELL, pbc=pbc)
    return System.from_atoms(atoms, Settings(basis="SZV-GTH", **settings), get_communicator(comm))


def compute_dispersion(device, system, variant, cutoff=None, xc="pbe"):
    """Return the energy, the gradient and the virial."""
    derivatives = Derivatives(device, system, True)
    energy = Dispersion(system, xc, variant, cutoff).compute_energy(device, derivatives)
    return energy, -derivatives.compute_forces(), system.ranks.sum(derivatives.strain)


def compute_with_dftd3(system, variant, cutoff=None, xc="pbe", atoms=slice(None)):
    interface = pytest.importorskip("dftd3.interface")
    radius, is_rational = 60.0 if cutoff is None else cutoff / Bohr, "bj" in variant
    cell, periodic = system.get_padded_cell(radius), np.ones(3, bool)  # else it omits some pairs of a slab
    model = interface.DispersionModel(system.numbers[atoms], system.positions[atoms], cell, periodic)
    width = _compute_switching_width(radius) if cutoff and not is_rational else 0.0
    model.set_realspace_cutoff(radius, min(radius, 40), min(radius, 40), width)
    damping = interface.RationalDampingParam if is_rational else interface.ZeroDampingParam
    output = model.get_dispersion(damping(method=xc, atm="atm" in variant), grad=True)
    return output["energy"], output["gradient"], output["virial"]


def assert_equal_results(actual, expected, tolerance=1e-10):
    for actual_part, expected_part in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_part, expected_part, rtol=0, atol=tolerance)


@pytest.mark.parametrize("pbc", [True, [True, True, False], False], ids=["crystal", "slab", "molecule"])
@pytest.mark.parametrize(("variant", "cutoff"), [("d3", None), ("d3bj", None), ("d3atm", 7), ("d3bjatm", 7)])
def test_d3_matches_the_library(device, comm, pbc, variant, cutoff):
    system = make_system(pbc, comm)
    expected = compute_with_dftd3(system, variant, cutoff)
    assert_equal_results(compute_dispersion(device, system, variant, cutoff), expected)


@pytest.mark.parametrize("variant", ["d3atm", "d3bjatm", "d4"])
def test_derivatives_match_finite_differences(device, comm, variant):
    if variant == "d4":
        pytest.importorskip("dftd4")
    system, generator = make_system(True, comm), np.random.default_rng(0)
    displacement, strain = generator.normal(size=(5, 3)), generator.normal(size=(3, 3))

    def compute_energy(step):
        deformation = np.eye(3) + step * strain
        positions = (system.positions + step * displacement) @ deformation
        moved = replace(system, cell=system.cell @ deformation, positions=positions)
        return Dispersion(moved, "pbe", variant, 6).compute_energy(device)

    _, gradient, virial = compute_dispersion(device, system, variant, 6)
    expected = (compute_energy(1e-6) - compute_energy(-1e-6)) / 2e-6
    assert np.vdot(gradient, displacement) + np.vdot(virial, strain) == pytest.approx(expected, abs=1e-9)


def test_d3_of_a_supercell_in_batches_equals_that_of_the_cell(device, comm, monkeypatch):
    atoms, settings = bulk("MgO", "rocksalt", 4.2), Settings(basis="SZV-GTH")
    energy, _, virial = compute_dispersion(get_device("cpu"), System.from_atoms(atoms, settings), "d3atm", 9)
    monkeypatch.setitem(d3.MAX_BATCH_BYTES, device.name, 100_000)
    supercell = System.from_atoms(atoms.repeat((3, 2, 2)), settings, get_communicator(comm))
    assert_equal_results(compute_dispersion(device, supercell, "d3atm", 9), (12 * energy, 0, 12 * virial))


def test_ghost_atoms_have_no_dispersion(device):
    system, real_atoms = make_system(True, ghost="2,4"), [0, 2, 4]
    energy, gradient, virial = compute_dispersion(device, system, "d3bjatm", 7)
    expected = compute_with_dftd3(system, "d3bjatm", 7, atoms=real_atoms)
    assert_equal_results((energy, gradient[real_atoms], virial), expected)
    assert not gradient[[1, 3]].any()


def test_d3_table_matches_the_library_for_all_elements():
    system = make_system(False)
    kinds = tuple(replace(system.kinds[0], element=x) for x in chemical_symbols[1 : MAX_ATOMIC_NUMBER + 1])
    generator = np.random.default_rng(0)
    sites = 6.0 * np.argwhere(np.ones((5, 5, 5)))[: len(kinds)] + generator.uniform(0, 2, (len(kinds), 3))
    indices = generator.permutation(len(kinds))
    system = replace(system, kinds=kinds, kind_of_atom=indices, positions=sites, cell=30 * np.eye(3))
    for variant in ("d3atm", "d3bj"):
        actual = compute_dispersion(get_device("cpu"), system, variant)
        assert_equal_results(actual, compute_with_dftd3(system, variant))


@pytest.mark.parametrize("variant", ["d3", "d3bj"])
def test_damping_parameters_match_the_library(variant):
    system, names = make_system(False), "pbesol revpbe rpbe blyp bp86 tpss scan hf pbe0 b3lyp".split()
    for xc in names + ["pw91", "r2scan"] * (variant == "d3bj"):
        actual = compute_dispersion(get_device("cpu"), system, variant, xc=xc)
        assert_equal_results(actual, compute_with_dftd3(system, variant, xc=xc))


@pytest.mark.slow
def test_d3_with_default_cutoffs_matches_the_library_in_a_crystal(device):
    system = make_system(True)
    assert_equal_results(compute_dispersion(device, system, "d3bjatm"), compute_with_dftd3(system, "d3bjatm"))


@pytest.mark.parametrize(
    ("xc", "variant", "message"),
    [
        ("r2scan", "d3", "d3 has no parameters for the functional r2scan. Use --dispersion d3bj"),
        ("gga_x_pbe+gga_c_lyp", "d3bjatm", "d3bj has no parameters for the functional gga_x_pbe"),
        ("gga_x_pbe+gga_c_lyp", "d4", "d4 has no parameters for the functional gga_x_pbe"),
    ],
)
def test_functional_without_parameters_is_rejected(xc, variant, message):
    if variant == "d4":
        pytest.importorskip("dftd4")
    with pytest.raises(InputError, match=message):
        Dispersion(make_system(False), xc, variant)


def test_d4_without_its_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "dftd4.interface", None)
    with pytest.raises(InputError, match="extra 'd4'"):
        Dispersion(make_system(False), "pbe", "d4")


def test_d4_depends_on_the_charge_and_skips_ghost_atoms(device, comm):
    interface = pytest.importorskip("dftd4.interface")
    atoms, energies = molecule("CH3CH2OH"), []
    for charge in (0, 1):
        settings = Settings(basis="SZV-GTH", charge=charge, ghost="4")
        system, real_atoms = System.from_atoms(atoms, settings, get_communicator(comm)), np.arange(9) != 3
        energy, gradient, _ = compute_dispersion(device, system, "d4", xc="bp86")
        model = interface.DispersionModel(
            atoms.numbers[real_atoms], atoms.positions[real_atoms] / Bohr, charge
        )
        expected = model.get_dispersion(interface.DampingParam(method="bp"), grad=True)
        assert_equal_results((energy, gradient[real_atoms]), (expected["energy"], expected["gradient"]))
        energies.append(energy)
    assert energies[1] > energies[0] + 1e-4


def test_d4_of_a_slab_is_that_of_distant_periodic_slabs():
    interface, system = pytest.importorskip("dftd4.interface"), make_system([True, True, False])
    model = interface.DispersionModel(system.numbers, system.positions, 0, system.cell, np.ones(3, bool))
    model.set_realspace_cutoff(*[6 / Bohr] * 3)
    expected = model.get_dispersion(interface.DampingParam(method="pbe"), grad=False)["energy"]
    assert compute_dispersion(get_device("cpu"), system, "d4", 6)[0] == pytest.approx(expected, abs=1e-6)


def test_libxc_names_of_whole_functionals_have_parameters():
    system, device = make_system(False), get_device("cpu")
    expected = compute_with_dftd3(system, "d3", xc="b97d")
    assert_equal_results(compute_dispersion(device, system, "d3", xc="gga_xc_b97_d"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("rank_count", [2, 3])
def test_ranks_share_the_sums(mpiexec, rank_count):
    selection = "d3_matches or supercell or finite_differences or depends_on_the_charge"
    arguments = "-xq", "-p", "no:cacheprovider", "-k", selection, __file__
    process = mpiexec(rank_count, sys.executable, "-m", "pytest", *arguments)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
