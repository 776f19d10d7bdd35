"""The output files, against each other and against dense algebra."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
from ase.io.cube import read_cube_data
from ase.units import Bohr, Hartree

import blocksparse as bs
from blocksparse.parallel import SERIAL
from lsdft.io.output_files import OutputFiles
from lsdft.properties import dos
from lsdft.scf import solvers
from lsdft.settings.job import OutputOptions
from lsdft.workflows.result_paths import get_result_paths

FAST_OPTIONS = ["--xc", "lda", "--basis", "SZV-GTH", "--cutoff", "150", "--kpoints", "1"]
FILES = ["--json", "out.json", "--cube", "rho.cube", "--dos", "dos.dat", "--matrices", "m"]


def count_states_below(table, energy):
    rows = table[table[:, 0] < energy]
    return np.trapezoid(rows[:, 1:], rows[:, 0], axis=0)


@pytest.mark.parametrize("charge", [0, 1])
def test_matrices_cube_and_density_of_states_agree(lsdft, water, device, charge):
    water.write("in.xyz")
    assert lsdft("run", "in.xyz", *FAST_OPTIONS, *FILES, "--charge", charge, "--device", device.name) == 0
    result, table = json.loads(Path("out.json").read_text()), np.loadtxt("dos.dat")
    overlap, populations = bs.load("m.S.h5").toarray(), 0
    channels = {"-up": 4, "-down": 3} if charge else {"": 4}
    for column, (spin, occupied) in enumerate(channels.items()):
        eigenvalues, orbitals = scipy.linalg.eigh(bs.load(f"m.H{spin}.h5").toarray(), overlap)
        density, electrons_per_state = bs.load(f"m.P{spin}.h5").toarray(), 2 / len(channels)
        np.testing.assert_allclose(
            density, electrons_per_state * orbitals[:, :occupied] @ orbitals[:, :occupied].T, atol=1e-7
        )
        populations += np.add.reduceat(np.diag(density @ overlap), [0, 4, 5])
        for count in (1, 4):
            midpoint = eigenvalues[count - 1 : count + 1].mean() * Hartree
            assert count_states_below(table, midpoint)[column] == pytest.approx(
                electrons_per_state * count, abs=0.01
            )
        states = table[:, 1 + column]
        mean = np.trapezoid(table[:, 0] * states, table[:, 0]) / np.trapezoid(states, table[:, 0])
        assert mean == pytest.approx(eigenvalues.mean() * Hartree, abs=0.01)
    np.testing.assert_allclose([6, 1, 1] - populations, result["mulliken"], atol=1e-9)
    assert Path("dos.png").read_bytes().startswith(b"\x89PNG")
    for name, electrons in {"rho.cube": 8 - charge, **({"rho.spin.cube": 1} if charge else {})}.items():
        values, atoms = read_cube_data(name)
        assert values.mean() * atoms.get_volume() / Bohr**3 == pytest.approx(electrons, abs=1e-3)


def test_the_cube_of_a_molecule_is_in_the_frame_of_its_atoms(lsdft, device):
    Path("in.xyz").write_text("2\n\nH 10 -3 0.2\nH 10.4 -3 0.8\n")
    assert (
        lsdft(
            "run",
            "in.xyz",
            *FAST_OPTIONS,
            "--cube",
            "a.cube",
            "--cube-spacing",
            0.25,
            "--device",
            device.name,
        )
        == 0
    )
    values, atoms = read_cube_data("a.cube")
    origin = np.array(Path("a.cube").read_text().splitlines()[2].split()[1:], float) * Bohr
    indices = np.indices(values.shape).reshape(3, -1).T / values.shape
    np.testing.assert_allclose(atoms.positions, [[10, -3, 0.2], [10.4, -3, 0.8]], atol=1e-6)
    centre = origin + values.ravel() @ indices @ atoms.cell.array / values.sum()
    np.testing.assert_allclose(centre, [10.2, -3, 0.5], atol=5e-3)
    assert (atoms.cell.lengths() / values.shape > 0.24).all()


def test_ranks_write_the_same_files_and_random_vectors_count_the_states(
    mpiexec, monkeypatch, lsdft, water, device
):
    options = [*FAST_OPTIONS, *FILES, "--solver", "sign", "--device", device.name]
    water.repeat((2, 1, 1)).write("in.xyz")
    process = mpiexec(3, sys.executable, "-m", "lsdft", "run", "in.xyz", *options)
    assert process.returncode == 0, process.stderr[-3000:]
    monkeypatch.setattr(solvers, "MAX_DENSE_FUNCTIONS", 0)
    monkeypatch.setattr(dos, "SAMPLE_COUNT", 12 * 400)
    assert lsdft("run", "in.xyz", *options) == 0
    np.testing.assert_allclose(read_cube_data("rho.1.cube")[0], read_cube_data("rho.cube")[0], atol=1e-4)
    np.testing.assert_allclose(bs.load("m.H.1.h5").toarray(), bs.load("m.H.h5").toarray(), atol=1e-5)
    mu = json.loads(Path("out.json").read_text())["mu"] * Hartree
    assert count_states_below(np.loadtxt("dos.1.dat"), mu) == pytest.approx(16, abs=0.01)
    assert count_states_below(np.loadtxt("dos.dat"), mu) == pytest.approx(16, abs=0.7)


@pytest.mark.parametrize(
    ("option", "name", "expected"),
    [
        ("dos", "dos_0.5", ["dos_0.5", "dos_0.5.png"]),
        ("dos", "dos.pbe", ["dos.pbe", "dos.pbe.png"]),
        ("dos", "dos_0.5.dat", ["dos_0.5.dat", "dos_0.5.png"]),
        ("dos", "dos_0.5.svg", ["dos_0.5.dat", "dos_0.5.svg"]),
        ("cube", "rho_0.5", ["rho_0.5", "rho_0.5.spin.cube"]),
        ("cube", "rho_0.5.cube", ["rho_0.5.cube", "rho_0.5.spin.cube"]),
    ],
)
def test_derived_file_names_keep_the_complete_stem(option, name, expected):
    assert list(map(str, get_result_paths(OutputOptions(**{option: Path(name)}), 2))) == expected


def test_names_with_a_decimal_point_do_not_collide(lsdft):
    Path("in.xyz").write_text('2\nLattice="3 0 0 0 3 0 0 0 3"\nH 0 0 0\nH 0 0 0.75\n')
    Path("dos_0.5").write_text("earlier")
    for name in ("dos_0.5", "dos_0.7"):
        assert lsdft("run", "in.xyz", *FAST_OPTIONS, "--dos", name) == 0
    expected = {"in.xyz", "dos_0.5", "dos_0.5.1", "dos_0.5.png", "dos_0.7", "dos_0.7.png"}
    assert {path.name for path in Path().iterdir()} == expected


def test_concurrent_writers_of_one_result_lose_no_file(tmp_path):
    files, expected = OutputFiles(SERIAL, False, print), list(map(str, range(24)))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda text: files.write_text(tmp_path / "out.json", lambda: text), expected))
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == sorted(expected)
