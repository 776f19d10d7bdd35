import contextlib
import functools
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from blocksparse.backend import (
    LANES,
    Device,
    DeviceError,
    atomic_add,
    device_function,
    exp,
    floor,
    get_device,
    has_all,
    has_any,
    kernel,
    launch_kernels,
    local_array,
    parallel_for,
    popcount,
    shared_array,
    sync,
    team_ballot,
    team_shuffle,
    team_sum,
    unsigned,
)


@device_function
def split_number(x):
    integer = floor(x)
    return integer, abs(x - integer)


@functools.cache
def make_intrinsics_kernel(lanes, width):
    @kernel(lanes=lanes)
    def compute_reversed_dot(team, lane, matrix, scale, out, counts):
        row = shared_array(width, np.float64)
        pair = local_array(2, np.float64)
        for column in range(lane, width, LANES):
            row[unsigned(column)] = matrix[team, column]
        sync()
        total = 0.0
        for column in range(lane, width, LANES):
            integer, fraction = split_number(row[width - 1 - column])
            pair[0] = exp(fraction) + integer
            pair[1] = row[column] * scale
            total += pair[0] * pair[1]
            atomic_add(counts, popcount(team), 1)
        total = team_sum(total)
        if lane == 0:
            out[team] = total

    return compute_reversed_dot


@pytest.mark.parametrize("lanes", [8, 32])
def test_ballot_and_shuffle_match_numpy(device, lanes):
    @kernel(lanes=lanes)
    def sum_positive_entries(team, lane, matrix, out):
        total = 0.0
        for start in range(0, matrix.shape[1], LANES):
            value = matrix[team, start + lane]
            ballot = team_ballot(value > 0)
            for source_lane in range(LANES):
                if ballot >> source_lane & 1:
                    total += team_shuffle(value, source_lane)
        out[team] = total

    matrix, out = np.random.default_rng(1).normal(size=(37, 64)), device.xp.empty(37)
    sum_positive_entries(device, 37, device.asarray(matrix), out)
    np.testing.assert_allclose(device.to_host(out), matrix.clip(0).sum(axis=1), rtol=1e-14)


@pytest.mark.parametrize(("lanes", "width"), [(1, 7), (8, 7), (32, 70), (96, 150)])
def test_intrinsics_match_numpy(device, lanes, width):
    matrix = np.random.default_rng(0).normal(size=(301, width)) * 3
    out, counts = device.xp.empty(301), device.xp.zeros(10, np.int64)
    make_intrinsics_kernel(lanes, width)(device, 301, device.asarray(matrix), 0.1, out, counts)
    integer, fraction = np.divmod(matrix[:, ::-1], 1)
    expected = ((np.exp(fraction) + integer) * matrix * 0.1).sum(1)
    np.testing.assert_allclose(device.to_host(out), expected, rtol=0, atol=1e-12)
    assert counts.tolist() == (np.bincount(np.bitwise_count(np.arange(301)), minlength=10) * width).tolist()


def test_strided_arguments_are_rejected(device):
    xp = device.xp
    with pytest.raises(ValueError, match="contiguous"):
        make_intrinsics_kernel(1, 7)(device, 3, xp.ones((7, 3)).T, 1.0, xp.empty(3), xp.zeros(10, np.int64))


class Line(NamedTuple):
    x: np.ndarray
    slope: float
    shift: int


class Output(NamedTuple):
    values: np.ndarray


@device_function
def evaluate_line(line: Line, index):
    return line.slope * line.x[index] + line.shift


def make_record_kernel(factor):
    # A string is the form of every annotation under `from __future__ import annotations`.
    @kernel(lanes=8)
    def multiply_lines(team, lane, left: Line, offset, right: "Line", out: Output):
        out.values[team] = factor * evaluate_line(left, team) * evaluate_line(right, team) + offset

    return multiply_lines


def test_record_arguments_match_numpy(device):
    x, y = np.random.default_rng(2).normal(size=(2, 50))
    left, right = Line(device.asarray(x), 0.5, 3), Line(device.asarray(y), -2.0, 1)
    for factor in 1.5, 2.5:
        out = Output(device.xp.empty(50))
        launch_kernels(device, [(make_record_kernel(factor), 50, left, 7.0, right, out)])
        expected = factor * (0.5 * x + 3) * (1 - 2 * y) + 7
        np.testing.assert_allclose(device.to_host(out.values), expected, rtol=0, atol=1e-13)
    assert evaluate_line(Line(x, 2.0, 1), 4) == pytest.approx(2 * x[4] + 1, abs=1e-15)


def test_a_wrong_record_argument_is_rejected(device):
    line, out = Line(device.xp.ones(4), 1.0, 0), Output(device.xp.empty(4))
    with pytest.raises(TypeError, match="needs a Line for 'right', but got a tuple"):
        make_record_kernel(1.0)(device, 4, line, 0.0, tuple(line), out)
    with pytest.raises(TypeError, match="left, offset, right, out, but got 3"):
        make_record_kernel(1.0)(device, 4, line, line, out)
    with pytest.raises(ValueError, match="contiguous"):
        make_record_kernel(1.0)(device, 2, line._replace(x=line.x[::2]), 0.0, line, out)


def test_a_record_can_only_be_read_by_field():
    @device_function
    def copy_record(line: Line):
        copy = line
        return copy.slope

    @device_function
    def assign_field(line: Line):
        line.slope = 2.0

    @device_function
    def read_unknown_field(line: Line):
        return line.intercept

    for function, message in (
        (copy_record, "'line'"),
        (assign_field, "read-only"),
        (read_unknown_field, "intercept"),
    ):
        with pytest.raises(TypeError, match=message):
            function(Line(np.ones(1), 1.0, 0))


def test_a_gpu_launch_passes_the_fields_in_parameter_order(monkeypatch, tmp_path):
    cupy = pytest.importorskip("cupy")
    from blocksparse.backend import cupy_binding, gpu_kernel

    class MockArray:
        dtype, ndim, _c_contiguous = np.dtype(np.float32), 1, True

    sources, launches = [], []

    def compile_with_cache(source, options):
        sources.append(source)
        return SimpleNamespace(get_function=lambda name: lambda *launch: launches.append((name, *launch)))

    monkeypatch.setattr(gpu_kernel, "core", SimpleNamespace(compile_with_cache=compile_with_cache))
    monkeypatch.setattr(cupy, "ndarray", MockArray)
    monkeypatch.setattr(cupy.cuda, "get_device_id", lambda: 0)
    monkeypatch.setattr(cupy.cuda, "Device", contextlib.nullcontext)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    x, y, values = MockArray(), MockArray(), MockArray()
    multiply_lines, gpu = make_record_kernel(1.5), Device("gpu")
    arguments = Line(x, 0.5, 3), 7.0, Line(y, -2.0, 1), Output(values)
    launch_kernels(gpu, [(multiply_lines, 17, *arguments)])
    multiply_lines(gpu, 16, *arguments)

    fields = x, 0.5, 3, 7.0, y, -2.0, 1, values
    name = "multiply_lines_teams"
    assert launches == [(name, (2,), (128,), (17, *fields)), (name, (1,), (128,), (16, *fields))]
    (source,) = sources
    array = "CArray<float, 1, true, false>"
    types = array, "double", "long long", "double", array, "double", "long long", array
    assert f"{name}(long long teams, {', '.join(f'{t} x{i}' for i, t in enumerate(types))})" in source
    assert "left__shift, double offset, " + array + " right__x" in source
    assert cupy_binding.compile_cubin(source, 90)
    with pytest.raises(ValueError, match="CuPy arrays"):
        multiply_lines(gpu, 16, Line(np.ones(16), 0.5, 3), *arguments[1:])

    # The source is read from the cache, unless a constant differs.
    monkeypatch.setattr(cupy_binding, "generate_source", lambda *_: "new source")
    for factor in 1.5, 1.75:
        make_record_kernel(factor)(gpu, 16, *arguments)
    assert sources == [source, source, "new source"]


def test_parallel_for_covers_the_range_once_and_propagates_errors():
    visit_counts = np.zeros(1001, int)

    def count_visits(start, stop):
        visit_counts[start:stop] += 1

    parallel_for(1001, count_visits, grain=7)
    assert (visit_counts == 1).all()
    with pytest.raises(ZeroDivisionError):
        parallel_for(100, lambda start, stop: 1 / (stop - 100))


def test_unknown_and_unavailable_devices_raise():
    with pytest.raises(ValueError, match="unknown device"):
        get_device("tpu")
    if not get_device("auto").is_gpu:
        with pytest.raises(DeviceError, match="no usable GPU"):
            get_device("gpu")


def test_a_negative_constant_index_is_a_compile_error():
    """The GPU would read outside the array."""

    def copy_last(team, lane, values):
        values[0] = values[-1]

    with pytest.raises(Exception, match="must not be negative"):
        kernel(lanes=1)(copy_last)(get_device("cpu"), 1, np.zeros(2))


@pytest.mark.parametrize("values", [[], [False], [True], [True, False, True], [[True, True], [True, True]]])
def test_has_any_and_has_all_agree_with_python(device, values):
    mask, flat = device.asarray(values, bool), np.ravel(values).tolist()
    assert (bool(has_any(mask)), bool(has_all(mask))) == (any(flat), all(flat))
