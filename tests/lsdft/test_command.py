import json
import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import typer

from autotune.cli import app as autotune_app
from blocksparse.backend import get_device
from lsdft.cli.commands import app as lsdft_app
from lsdft.cli.options import HELP
from lsdft.settings.job import OPTION_GROUPS

EXAMPLE = Path(__file__).parents[2] / "examples" / "water32.xyz"
FAST_OPTIONS = ["--xc", "lda", "--cutoff", "200", "--kpoints=1"]
CELL = 'Lattice="4 0 0 0 4 0 0 0 4" pbc="T T T"'
HYDROGEN = f"2\n{CELL}\nH 0 0 0\nH 0 0 0.75\n"


@pytest.fixture
def run_single_point(lsdft):
    return lambda *arguments: lsdft("run", *arguments)


def compute_result(run_single_point, path, *options):
    assert run_single_point(path, *FAST_OPTIONS, *options, "--json", "out.json") == 0
    return json.loads(Path("out.json").read_text())


@pytest.mark.parametrize("is_example", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sign_iteration_agrees_with_diagonalisation(run_single_point, water, capsys, is_example):
    water.write("water.xyz")
    path, atom_count = (EXAMPLE, 96) if is_example else ("water.xyz", 3)
    result = compute_result(run_single_point, path, "--solver", "sign")
    log = capsys.readouterr().out
    assert (result["converged"], result["solver"], len(result["mulliken"])) == (True, "sign", atom_count)
    assert result["energy"] == pytest.approx(sum(result["energies"].values()), abs=1e-10)
    assert sum(line[:4].strip().isdigit() for line in log.splitlines()) == result["scf_steps"]
    assert f"{result['energy']:.10f}" in log
    expected = compute_result(run_single_point, path, "--solver", "diag")
    assert result["energy"] == pytest.approx(expected["energy"], abs=1e-7 * atom_count)


def test_formats_give_the_same_energy(run_single_point, water):
    energies = []
    for name in ("plain.xyz", "water.cif", "POSCAR", "water.traj", "water@300K.xyz"):
        water.write(Path(name).absolute())
        energies.append(compute_result(run_single_point, name, "--basis", "SZV-GTH")["energy"])
    assert energies == pytest.approx([energies[0]] * 5, abs=1e-6, rel=0)


def test_unconverged_result_needs_allow_unconverged(run_single_point, capsys):
    Path("h2.xyz").write_text(HYDROGEN)
    options = ["h2.xyz", *FAST_OPTIONS, "--repeat", "2", "--max-scf", "1", "--json", "out.json"]
    assert "No convergence in 1 SCF steps" in run_single_point(*options)
    assert not Path("out.json").exists()
    assert run_single_point(*options, "--allow-unconverged") == 0
    assert "NOT CONVERGED" in capsys.readouterr().out
    result = json.loads(Path("out.json").read_text())
    assert (result["converged"], result["scf_steps"], result["n_atoms"]) == (False, 1, 16)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", [], "contains no structure"),
        ("not a structure\n", [], "Cannot read"),
        (HYDROGEN.replace("2\n", "3\n"), [], "Cannot read"),
        (HYDROGEN.replace("H 0 0 0\n", "Qq 0 0 0\n"), [], "unknown element"),
        (HYDROGEN.replace("H", "Fm"), [], "no basis set for the element Fm"),
        (HYDROGEN.replace("0.75", "3.95"), [], "Atoms 1 and 2 .* overlap"),
        (HYDROGEN.replace("0.75", "nan"), [], "not a finite number"),
        (HYDROGEN.replace(CELL, ""), ["--repeat", "2"], "not periodic"),
        (HYDROGEN.replace("T T T", "T F F"), ["--charge", 1], "charged wire"),
        (HYDROGEN, ["--repeat", "2000"], "16,000,000,000 atoms, and the limit is"),
        (HYDROGEN, ["--repeat", "0"], "from 1 up"),
        (HYDROGEN, ["--cell", "4 4"], "has 2 values"),
        (HYDROGEN, ["--cell", "4,5 4,5 4,5"], "decimal commas"),
        (HYDROGEN, ["--cell", "4 4 4 10 10 170"], "three angles"),
        (HYDROGEN, ["--cell", "1e5"], "needs about"),
        (HYDROGEN, ["--cutoff", "1e300"], "cutoff"),
        (HYDROGEN, ["--periodic", "yes"], "Unknown periodic"),
        (HYDROGEN, ["--json", "a", "--cube", "a"], "Two outputs"),
        (HYDROGEN, ["--dos", "."], "is a directory"),
        (HYDROGEN, ["--matrices", "absent/m"], "Cannot write"),
        (HYDROGEN, ["--checkpoint", "in.xyz/c.h5"], "Cannot write"),
        (HYDROGEN, ["--checkpoint", "in.xyz"], "would overwrite"),
        (HYDROGEN.replace("4", "0.4"), [], "shorter than"),
        (HYDROGEN, ["--basis", "DZVP-MOLOPT"], "Try --basis with: DZVP-MOLOPT-GTH"),
        (HYDROGEN, ["--basis-file", "absent"], "no file absent"),
        (HYDROGEN, ["--xc", "pbe1"], "Choose from: lda, .*pbe"),
        (HYDROGEN, ["--charge", "2"], "There are 0 electrons"),
        (HYDROGEN, ["--cutoff", "-3"], "positive"),
        (HYDROGEN, ["--cutoff", "5"], "Raise --cutoff"),
        (HYDROGEN, ["--eps-filter", "nan"], "eps_filter"),
        (HYDROGEN, ["--json", "absent/out.json"], "Cannot write"),
        (HYDROGEN, ["--json", "in.xyz"], "would overwrite"),
    ],
)
def test_invalid_input_exits_with_a_short_message(run_single_point, text, options, message):
    Path("in.xyz").write_text(text)
    error = run_single_point("in.xyz", "--kpoints=1", *options)
    assert re.fullmatch(f"Error: .*{message}.*", error)
    assert len(error) < 320


def test_error_names_a_missing_file(run_single_point):
    assert "There is no file absent.xyz" in run_single_point("absent.xyz")


@pytest.mark.skipif(get_device("auto").is_gpu, reason="this machine has a GPU")
def test_requesting_an_absent_gpu_fails(run_single_point):
    assert "no usable GPU" in run_single_point(str(EXAMPLE), "--device", "gpu")


def test_existing_result_is_backed_up_without_overwrite(run_single_point):
    Path("h2.xyz").write_text(HYDROGEN)
    Path("out.json").write_text("earlier")
    for extra_options in ([], [], ["--overwrite"]):
        assert run_single_point("h2.xyz", *FAST_OPTIONS, "--json", "out.json", *extra_options) == 0
    assert Path("out.1.json").read_text() == "earlier"
    assert {path.name for path in Path().iterdir()} == {"h2.xyz", "out.json", "out.1.json", "out.2.json"}


def test_single_point_does_not_import_optional_modules(tmp_path):
    (tmp_path / "h2.xyz").write_text(HYDROGEN)
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "lsdft",
        "run",
        "h2.xyz",
        *FAST_OPTIONS,
        "--json",
        "out",
    ]
    process = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    module_names = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "lsdft.calculation" in module_names
    assert not module_names & {"h5py", "matplotlib", "ase.io", "ase.md", "mpi4py", "lsdft.io.cp2k.input"}


def test_only_the_command_sets_the_openblas_timeout_and_before_numpy_is_imported():
    program = """if True:
        import os, sys
        os.environ.pop("OPENBLAS_THREAD_TIMEOUT", None)
        environment = dict(os.environ)
        import lsdft.cli
        assert os.environ == environment and "numpy" not in sys.modules
        try:
            lsdft.cli.main()
        finally:
            print(os.environ["OPENBLAS_THREAD_TIMEOUT"])
    """
    output = subprocess.check_output([sys.executable, "-c", program, "--help"], text=True)
    assert output.splitlines()[-1] == "12"


def test_every_option_has_help_text(lsdft, capsys):
    for group, options in OPTION_GROUPS.items():
        assert {field.name for field in fields(options)} - {"kinds"} <= HELP[group].keys()
    assert lsdft("md", "--help") == 0
    assert "--timestep" in capsys.readouterr().out


def test_info_describes_the_machine():
    process = subprocess.run(
        [sys.executable, "-m", "lsdft", "info"], capture_output=True, text=True, check=True
    )
    rows = {line[:12].strip(): line[12:] for line in process.stdout.splitlines()}
    assert rows["device"] == f"auto means {get_device('auto')}"
    assert rows["tuning"].startswith(os.environ["BLOCKSPARSE_TUNING_DB"])
    assert {"CPU", "GPU", "MPI", "threads", "CPU cache", "tuned, CPU"} <= rows.keys()


@pytest.mark.parametrize("columns", [60, 80])
@pytest.mark.parametrize("app", [lsdft_app, autotune_app], ids=["lsdft", "autotune"])
def test_help_is_complete_in_a_narrow_terminal(app, columns, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(columns))
    group = typer.main.get_command(app)
    for arguments, command in [([], group), *(([name], x) for name, x in group.commands.items())]:
        with pytest.raises(SystemExit):
            app([*arguments, "--help"], prog_name="program")
        output = capsys.readouterr().out
        assert max(map(len, output.splitlines())) <= columns
        assert not re.search(r"(?m)…|[a-z]\.\.\.$", output)
        for parameter in command.params:
            names = [name for name in parameter.opts + parameter.secondary_opts if name.startswith("--")]
            assert set(names) <= set(re.findall(r"--[\w-]+", output))
            assert "".join(parameter.help.split()) in "".join(output.split())
        assert columns < 80 or len(output.splitlines()) <= 12 + 2.5 * len(command.params) + 8 * (
            not arguments
        )


def test_an_option_overrides_a_task_flag_from_a_file(lsdft, monkeypatch):
    jobs = []
    monkeypatch.setattr("lsdft.workflows.relax.run_relaxation", lambda job, *_: jobs.append(job))
    Path("h2.xyz").write_text(HYDROGEN)
    Path("job.toml").write_text("[relax]\nrelax_cell = true\n")
    for options in ([], ["--no-relax-cell"]):
        assert lsdft("relax", "h2.xyz", "--settings", "job.toml", *options) == 0
    assert [job.relaxation.relax_cell for job in jobs] == [True, False]
