"""Unwritable directories, full disks and memory limits."""

import errno
import os
import subprocess
import sys
import tempfile
import textwrap

import psutil
import pytest

from blocksparse.backend import cache, host_memory


def run_program(program, directory):
    command = [sys.executable, "-c", textwrap.dedent(program)]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr[-2000:]
    return process.stdout


@pytest.fixture
def fallback_directory(monkeypatch, tmp_path):
    """Return the fallback cache path. HOME is a regular file, so even root cannot write below it."""
    (tmp_path / "file").touch(0o400)
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "file")})
    monkeypatch.setattr(cache, "PACKAGES", tmp_path / "file" / "packages")
    monkeypatch.setitem(sys.modules, "cupy.cuda.compiler", None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"blocksparse-{os.getuid()}"


def test_kernels_are_cached_without_a_writable_home(fallback_directory, tmp_path):
    directories = cache.get_cache_directories()
    assert not directories.keys() & os.environ.keys()
    cache.configure_cupy_cache()
    assert os.environ["CUPY_CACHE_DIR"] == str(directories["CUPY_CACHE_DIR"])
    assert {directory.parent for directory in directories.values()} == {fallback_directory}
    assert fallback_directory.stat().st_mode & 0o777 == 0o700
    os.environ.clear()
    os.environ.update(HOME=str(tmp_path), CUPY_CACHE_DIR=str(tmp_path / "custom"))
    assert list(cache.get_cache_directories().values()) == [
        tmp_path / ".cache" / "numba",
        tmp_path / "custom",
    ]
    assert "NUMBA_CACHE_DIR" not in os.environ


def test_world_writable_cache_is_not_used(fallback_directory):
    fallback_directory.mkdir()
    fallback_directory.chmod(0o777)
    assert not any(
        directory.is_relative_to(fallback_directory) for directory in cache.get_cache_directories().values()
    )


@pytest.mark.parametrize(
    ("cgroup_text", "controller", "name", "unlimited", "usage"),
    [
        ("0::/job/step", "", "memory.max", "max", "anon 300\nfile 500\nshmem 100"),
        ("2:cpu:/\n1:memory:/job/step", "memory", "memory.limit_in_bytes", 1 << 63, "total_rss 400"),
    ],
)
def test_cgroup_memory_limit_is_applied(
    tmp_path, monkeypatch, cgroup_text, controller, name, unlimited, usage
):
    monkeypatch.setattr(host_memory, "node_rank_count", 2)
    job = f"sys/fs/cgroup/{controller}/job"
    files = {f"{job}/{name}": 1000, f"{job}/memory.stat": usage, f"{job}/step/{name}": unlimited}
    for path, text in {"proc/self/cgroup": cgroup_text, **files}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert (host_memory.get_total_bytes(tmp_path), host_memory.get_free_bytes(tmp_path)) == (1000, 300)
    assert host_memory.get_total_bytes(tmp_path / "no-groups") == psutil.virtual_memory().total


def test_oversized_input_is_rejected_under_an_address_space_limit(tmp_path):
    program = r"""
        import contextlib, pathlib, resource, sys, psutil
        import lsdft.calculation, scipy.linalg
        from lsdft.cli import main
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (2 << 30), -1))
        format_dimer = '2\nLattice="{0} 0 0 0 {0} 0 0 0 {0}"\nH 0 0 0\nH 0 0 1\n'.format
        for name, text, *options in [
            ("a.xyz", format_dimer(4), "--repeat", "2000"),
            ("a.inp", "@INCLUDE a.inp"),
            ("a.xyz", "1000000000000\n\nH 0 0 0"),
            ("a.xyz", format_dimer(1e5)),
            ("a.xyz", format_dimer(40)),
        ]:
            pathlib.Path(name).write_text(text)
            sys.argv = ["lsdft", "run", name, "--device", "cpu", *options]
            try:
                main()
            except SystemExit as error:
                print(error)
    """
    causes = ["limit is 2,000,000", "is recursive", "limit is 2,000,000", "smaller cell", "GB are free"]
    for line, cause in zip(run_program(program, tmp_path).splitlines(), causes, strict=True):
        assert cause in line


def test_full_disk_leaves_the_previous_matrix_file_intact(tmp_path):
    program = """
        import os, resource, numpy as np, blocksparse as bs
        a = bs.BlockMatrix.from_dense(np.random.default_rng(0).random((300, 300)), [10] * 30, device="cpu")
        for write, name in ((bs.save, "a.h5"), (bs.write_matrix_market, "a.mtx")):
            write(name, a)
            before = open(name, "rb").read()
            for size_limit in [0, *np.geomspace(100, len(before) - 1000, 12).astype(int).tolist()]:
                resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, -1))
                try:
                    write(name, a)
                except OSError as error:
                    print(error.errno)
                resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
                assert open(name, "rb").read() == before
    """
    assert run_program(program, tmp_path).split() == [str(errno.EFBIG)] * 26
    assert sorted(os.listdir(tmp_path)) == ["a.h5", "a.mtx"]
