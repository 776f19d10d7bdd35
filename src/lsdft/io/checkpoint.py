"""HDF5 checkpoints, which can be read with any number of ranks."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ase.units import Bohr

from blocksparse import BlockMatrix, hdf5
from blocksparse.backend import DeviceArray
from lsdft.discretization.base import Discretization
from lsdft.discretization.exchange_truncation import MARGIN, MIN_DEFAULT_RADIUS
from lsdft.errors import InputError
from lsdft.grids.uniform.fft import Grid
from lsdft.grids.uniform.hierarchy import compute_grid_shape
from lsdft.integrals.matrix import SparseChannels
from lsdft.io import identity
from lsdft.io.output_files import stream_to_root
from lsdft.scf.extrapolation import ReciprocalDensity
from lsdft.scf.loop import Deformation, DeformationSpace
from lsdft.settings.job import Job
from lsdft.settings.kpoints import GAMMA, MeshSizes
from lsdft.system.structure import System
from lsdft.xc.functionals import get_functional

FORMAT, VERSION = "lsdft checkpoint", 4
STORED_CUTOFF = 300.0  # Rydberg. One SCF step restores the higher Fourier components.
BLOCKS_PER_CHUNK = 1 << 16


def write_checkpoint(
    path: Path,
    job: Job,
    system: System,
    space: DeformationSpace,
    deformation: Deformation,
    state: Mapping[str, Any],
    is_finished: bool,
    warm_start: Mapping[str, Any],
) -> None:
    """Collective. `state` holds the task's arrays. `warm_start` is from `Hamiltonian.export_warm_start`."""
    ranks, frame = system.ranks, {"cell": system.cell, "origin": system.origin}
    with hdf5.writing(path, ranks) as file:
        with ranks.propagate_errors():
            if file is not None:
                attributes = {"format": FORMAT, "identity": json.dumps(identity.get_options(job, system))}
                file.attrs.update({name: np.bytes_(text) for name, text in attributes.items()})
                file.attrs.update(
                    version=VERSION, finished=int(is_finished), all_electron=int(system.is_all_electron)
                )
                if system.truncation_radius:
                    file.attrs["truncation_radius"] = system.truncation_radius
                inputs = identity.get_input_arrays(job, system)
                spin: dict[str, Any] = {"multiplicity": system.current_multiplicity or 0}
                spin |= {"electrons": system.spin_state} if system.spin_state else {}
                groups = {
                    "input": inputs,
                    "state": state,
                    "density": frame,
                    "spin": spin,
                    "terms": warm_start,
                }
                for name, arrays in groups.items():
                    _write_arrays(file.create_group(name), arrays)
                if not isinstance(space, Grid) and space.is_dense:
                    matrix = space.device.to_host(deformation.astype(np.float32))
                    _write_arrays(file["density"], {"matrix": matrix})
        if isinstance(space, Grid):
            _write_coefficients(file, system, space, deformation)
        elif not space.is_dense:
            for channel, matrix in enumerate(deformation.matrices):
                _write_blocks(file, channel, matrix)


def _write_blocks(file: Any, spin: int, matrix: BlockMatrix) -> None:
    ranks, blocks, to_host = matrix.ranks, matrix.local, matrix.device.to_host
    chunks = [blocks.take(slice(x, x + BLOCKS_PER_CHUNK)) for x in range(0, len(blocks), BLOCKS_PER_CHUNK)]
    datasets = (
        ("keys", np.int64, len(blocks), lambda index: to_host(chunks[index].keys)),
        (
            "blocks",
            np.float32,
            blocks.count_entries(),
            lambda index: to_host(chunks[index].pack().data.astype(np.float32)),
        ),
    )
    for name, dtype, local_length, get_chunk in datasets:
        length, start = ranks.sum(local_length), 0
        with ranks.propagate_errors():
            if file is not None:
                dataset = file["density"].create_dataset(f"{name}{spin}", (length,), dtype, fletcher32=True)
        for chunk in stream_to_root(ranks, len(chunks), get_chunk, np.empty(0, dtype)):
            with ranks.propagate_errors():
                if file is not None:
                    dataset[start : start + len(chunk)] = chunk
            start += len(chunk)


def _write_arrays(group: Any, arrays: Mapping[str, Any]) -> None:
    for name, array in arrays.items():
        group.create_dataset(name, data=np.atleast_1d(array), fletcher32=True)


def _write_coefficients(file: Any, system: System, grid: Grid, deformation: DeviceArray) -> None:
    ranks, device = grid.ranks, grid.device
    sizes = np.minimum(grid.shape, compute_grid_shape(system.cell, STORED_CUTOFF))
    subsets = [np.flatnonzero(2 * abs(k) <= n) for k, n in zip(grid.frequencies, sizes, strict=True)]
    x, y, z = (frequencies[indices] for frequencies, indices in zip(grid.frequencies, subsets, strict=True))
    y, rows = np.concatenate(ranks.allgather(y)), device.asarray(subsets[0])
    shape = len(deformation), len(x), len(z)

    def get_plane(index: int) -> np.ndarray:
        plane = deformation[:, :, int(subsets[1][index]), : len(z)][:, rows]
        return device.to_host(plane.astype(np.complex64)).ravel()

    with ranks.propagate_errors():
        if file is not None:
            _write_arrays(file["density"], {"x": x, "y": y, "z": z})
            values = file["density"].create_dataset(
                "deformation", (len(y), *shape), np.complex64, chunks=(1, *shape), fletcher32=True
            )
    planes = stream_to_root(ranks, len(subsets[1]), get_plane, np.empty(0, np.complex64))
    for index, buffer in enumerate(planes):
        with ranks.propagate_errors():
            if file is not None:
                values[index] = buffer.reshape(shape)


@contextlib.contextmanager
def _open_checkpoint(path: Path) -> Iterator[Any]:
    try:
        with hdf5.reading(path) as file:
            if file.attrs.get("format") != FORMAT.encode():
                raise InputError(f"{path} is not an lsdft checkpoint. Check --checkpoint.")
            if (version := file.attrs["version"]) > VERSION:
                raise InputError(f"{path} has version {version}, and this release reads {VERSION}. Upgrade.")
            for group in file.values():
                for dataset in group.values():
                    hdf5.check_dataset_complete(dataset)
            yield file
    except InputError:
        raise
    except hdf5.CORRUPTION_ERRORS as error:
        raise InputError(
            f"Cannot read the checkpoint {path} ({str(error)[:200]}). Without --restart, the job starts from "
            "the input."
        ) from error


def is_unfinished(path: Path) -> bool:
    with contextlib.suppress(InputError), _open_checkpoint(path) as file:
        return not file.attrs["finished"]
    return False


def read_mesh_sizes(path: Path) -> MeshSizes:
    with _open_checkpoint(path) as file:
        return tuple(json.loads(file.attrs["identity"]).get("kpoints", GAMMA))


def is_fully_periodic(path: Path) -> bool:
    with _open_checkpoint(path) as file:
        return bool(file["input/pbc"][...].all())


def read_state(path: Path, job: Job, system: System) -> dict[str, np.ndarray]:
    """Return the task-specific arrays. Raise `InputError` unless the checkpoint belongs to `job`."""
    with _open_checkpoint(path) as file:
        options = json.loads(file.attrs["identity"])
        multiplicity = int(file["spin/multiplicity"][0]) if "spin" in file else None
        differences = identity.describe_differences(job, system, options, file["input"], multiplicity)
        if file.attrs.get("all_electron", 0) != system.is_all_electron:  # hydrogen's valence is 1 either way
            differences.append(f"it {'has' if system.is_all_electron else 'lacks'} pseudopotentials")
        if differences:
            raise InputError(
                f"{path} is the checkpoint of another system or job: {'; '.join(differences)}. "
                "Give the same input and options as in the first run, or omit --restart."
            )
        return {name: array[...] for name, array in file["state"].items()}


def read_spin_state(path: Path, system: System) -> tuple[float, ...] | None:
    """Return the `System.spin_state` that the stored density belongs to."""
    with _open_checkpoint(path) as file:
        if "spin/electrons" in file:
            return tuple(file["spin/electrons"][...].tolist())
        density = file["density"]
        if "deformation" in density:
            spin_count = density["deformation"].shape[1]
        else:
            spin_count = len(density["matrix"]) if "matrix" in density else 1 + ("keys1" in density)
        if "deformation" in density and get_functional(json.loads(file.attrs["identity"])["xc"]).uses_tau:
            spin_count //= 2  # the other channels hold tau
    if spin_count == len(system.electrons_by_spin):
        return None
    # Singlets in checkpoints without the group "spin" have one channel, whatever the input.
    return (system.n_electrons / spin_count,) * spin_count


def read_warm_start(path: Path) -> dict[str, np.ndarray]:
    with _open_checkpoint(path) as file:
        return {name: array[...] for name, array in file.get("terms", {}).items()}


def read_cell(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the cell and the origin of the stored density, in bohr."""
    with _open_checkpoint(path) as file:
        return file["density/cell"][...], file["density/origin"][...]


def read_truncation_radius(path: Path, system: System) -> float | None:
    """Return the range of exact exchange that the job has used, in Angstrom."""
    with _open_checkpoint(path) as file:
        if file.attrs["version"] >= 4 or not (system.truncation_radius and system.periodic.any()):
            return file.attrs.get("truncation_radius")
    # The default of the earlier versions, which differs in a cell that is not orthogonal.
    heights = Bohr / np.linalg.norm(np.linalg.inv(system.cell), axis=0)
    return max(float(heights[system.periodic].min()) / 2 - MARGIN, MIN_DEFAULT_RADIUS)


def read_deformation(path: Path, space: DeformationSpace) -> Deformation:
    if isinstance(space, Grid):
        return _read_coefficients(path, space)
    with space.ranks.propagate_errors(), _open_checkpoint(path) as file:
        if "matrix" in (density := file["density"]):
            return space.device.asarray(density["matrix"][...]).astype(np.float64)
        channels = [_read_blocks(density, spin, space) for spin in range(space.spin_count)]
    placement: Any = {"device": space.device, "comm": space.pattern.distribution}
    return SparseChannels(
        [BlockMatrix.from_packed(*x, space.system.block_sizes, True, **placement) for x in channels]
    )


def _read_blocks(density: Any, spin: int, space: Discretization) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows, the columns and the entries of this rank's range of the blocks."""
    ranks, sizes, keys = space.ranks, space.system.block_sizes, density[f"keys{spin}"]
    first, stop = (len(keys) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
    start = 0
    for chunk_start in range(0, first, BLOCKS_PER_CHUNK):
        rows, cols = np.divmod(keys[chunk_start : min(chunk_start + BLOCKS_PER_CHUNK, first)], len(sizes))
        start += int(sizes[rows] @ sizes[cols])
    rows, cols = np.divmod(keys[first:stop], len(sizes))
    return (
        rows,
        cols,
        density[f"blocks{spin}"][start : start + int(sizes[rows] @ sizes[cols])].astype(np.float64),
    )


def _read_coefficients(path: Path, grid: Grid) -> DeviceArray:
    """Each rank reads its local y planes."""
    with grid.ranks.propagate_errors(), _open_checkpoint(path) as file:
        x, y, z = (file["density"][axis][...] for axis in "xyz")
        local_planes, dataset = np.flatnonzero(np.isin(y, grid.frequencies[1])), file["density/deformation"]
        values = np.empty((dataset.shape[1], len(x), len(local_planes), len(z)), np.complex64)
        for local_index, index in enumerate(local_planes):
            values[:, :, local_index] = dataset[index]
    return ReciprocalDensity(values, (x, y[local_planes], z)).to_grid(grid)
