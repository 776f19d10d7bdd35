"""The selection of the device and of the kernel parameters, with mock GPUs."""

import ctypes
import itertools
import sys
from types import SimpleNamespace

import pytest

from blocksparse.backend import DeviceError, device, get_device
from blocksparse.multiply.methods.tiled import gpu
from blocksparse.multiply.methods.tiled.parameters import TILES, GpuParameters, get_default_parameters

# The architecture, and the threads and kB of shared memory per multiprocessor
GPUS = {
    "A100": (80, 2048, 164),
    "RTX 3090": (86, 1536, 100),
    "Orin": (87, 1536, 164),
    "L4": (89, 1536, 100),
    "H100": (90, 2048, 228),
    "B200": (100, 2048, 228),
    "RTX 5090": (120, 1536, 100),
}


def make_mock_gpu(name):
    architecture, thread_count, shared_kilobytes = GPUS[name]

    class MockGpu(device.Device):
        is_gpu = True
        properties = {  # noqa: RUF012
            "major": architecture // 10,
            "regsPerMultiprocessor": 65536,
            "maxThreadsPerMultiProcessor": thread_count,
            "sharedMemPerMultiprocessor": 1024 * shared_kilobytes,
        }

    return MockGpu()


@pytest.mark.parametrize("name", GPUS)
def test_the_default_fits_and_is_a_candidate(name):
    mock_gpu = make_mock_gpu(name)
    for tile in TILES:
        default = get_default_parameters(mock_gpu, tile)
        assert default.fits_device(mock_gpu)
        assert all(value in GpuParameters.CHOICES[name] for name, value in vars(default).items())
        for variant in map(default.get_variant, (False, True)):
            assert variant.resident * (variant.count_shared_bytes(mock_gpu) + 1024) <= 1024 * GPUS[name][2]


def test_sets_that_exceed_the_registers_do_not_fit():
    """8 tiles of 24 take 144 registers, of the 168 that each of 12 warps gets without reallocation."""
    assert GpuParameters(24, 64, 8).fits_device(make_mock_gpu("H100"))
    assert not GpuParameters(24, 64, 8).fits_device(make_mock_gpu("B200"))
    assert not GpuParameters(24, 64, 8, resident=2).fits_device(make_mock_gpu("H100"))


def test_reallocated_registers_do_not_exceed_those_of_the_launch():
    """A warp that requests more would wait forever."""
    mock_gpu = make_mock_gpu("H100")
    for shape in itertools.product(
        *map(GpuParameters.CHOICES.get, ("block_tiles", "warp_tiles", "resident"))
    ):
        variant = GpuParameters(16, *shape).get_variant(False)
        if variant.fits_device(mock_gpu):
            producers, producer_registers, registers = variant.allocate_warps(mock_gpu)
            warps = producers + variant.consumer_count
            launch_registers = 65536 // (32 * warps * variant.resident) // 8 * 8
            assert (
                producers * producer_registers + variant.consumer_count * registers
                <= warps * launch_registers
            )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["A100", "RTX 3090", "L4"])
@pytest.mark.parametrize("tile", TILES)
def test_the_default_compiles_for_its_architecture(name, tile):
    pytest.importorskip("cupy")
    from blocksparse.backend.cupy_binding import compile_cubin

    mock_gpu = make_mock_gpu(name)
    for variant in map(get_default_parameters(mock_gpu, tile).get_variant, (False, True)):
        assert compile_cubin(gpu.generate_source(mock_gpu, variant, tile), GPUS[name][0])


@pytest.mark.parametrize(
    ("architecture", "version", "is_usable"),
    [(70, 13, False), (61, 13, False), (70, 12, True), (75, 13, True), (90, 13, True)],
)
def test_auto_skips_a_gpu_that_nvrtc_cannot_compile_for(monkeypatch, architecture, version, is_usable):
    properties = {"name": b"card", "major": architecture // 10, "minor": architecture % 10}
    cuda = SimpleNamespace(
        get_device_id=lambda: 0,
        runtime=SimpleNamespace(getDeviceCount=lambda: 1, getDeviceProperties=lambda index: properties),
        nvrtc=SimpleNamespace(
            getVersion=lambda: (version, 0), getSupportedArchs=lambda: (75 if version == 13 else 50, 90)
        ),
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: None)
    monkeypatch.setattr(device, "_diagnose_gpu", device._diagnose_gpu.__wrapped__)
    assert get_device("auto").is_gpu == is_usable
    if not is_usable:
        with pytest.raises(DeviceError, match=f"sm_{architecture}.*'cuda12'"):
            get_device("gpu")
