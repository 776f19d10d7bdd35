"""Reader selection and error reporting for structure files other than XYZ."""

import io
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ase import Atoms
from ase.io.formats import (
    UnknownFileTypeError,
    filetype,
    get_compression,
    get_ioformat,
    open_with_compression,
)

from lsdft.errors import InputError
from lsdft.io.ase_formats import read_ase_frames
from lsdft.io.cif import parse_cif
from lsdft.io.espresso import SYSTEM_NAMELIST, parse_espresso
from lsdft.io.gaussian import parse_gaussian
from lsdft.io.molfile import parse_molfile
from lsdft.io.pdb import parse_pdb
from lsdft.io.text import MAX_FILE_BYTES

# These take precedence over ASE's detection from the file name and contents.
SUFFIX_FORMATS = {
    ".cif": "cif",
    ".com": "gaussian-in",
    ".gjf": "gaussian-in",
    ".mol": "mol",
    ".pdb": "proteindatabank",
    ".pwi": "espresso-in",
    ".sdf": "sdf",
}
PARSERS = {
    "cif": parse_cif,
    "espresso-in": parse_espresso,
    "gaussian-in": parse_gaussian,
    "mol": parse_molfile,
    "sdf": parse_molfile,
}
# Files in these formats always have a periodic cell, whatever they hold.
PERIODIC_FORMATS = {
    *("vasp", "vasp-out", "vasp-xdatcar", "vasp-xml", "cif", "res", "rmc6f", "jsv", "cfg", "eon", "cube"),
    *("abinit-gsr", "abinit-in", "abinit-out", "espresso-out", "dacapo-text", "elk", "struct", "wout"),
    *("castep-castep", "castep-cell", "castep-geom", "castep-md", "castep-phonon", "magres", "qbox", "sys"),
    *("siesta-xv", "struct_out", "onetep-in", "onetep-out", "gromacs", "gromos", "lammps-data"),
}


def is_periodic_format(path: Path) -> bool:
    """Return whether the format of a file that has been read cannot state open boundaries."""
    return _detect_format(str(path.absolute())) in PERIODIC_FORMATS


def _get_suffix(name: str) -> str:
    return Path(get_compression(name)[0]).suffix.lower()


def _detect_format(name: str) -> str:
    return SUFFIX_FORMATS.get(_get_suffix(name)) or filetype(name)


def read_last_frame(path: Path, has_cell_override: bool) -> tuple[Atoms, int]:
    """Return the last structure of a file, and the number of structures."""
    if not path.stat().st_size:
        raise InputError(f"Cannot read {path}: the file is empty.")
    try:
        frames = _read_frames(str(path.absolute()), has_cell_override)  # ASE reads some names as URLs
        ((frame_count, atoms),) = deque(enumerate(frames, start=1), maxlen=1) or [(0, Atoms())]
    except UnknownFileTypeError as error:
        raise InputError(
            f"Cannot determine the format of {path} ({error}). Give a structure file with its usual "
            "extension, such as .xyz, .cif or .pdb; a CP2K input as .inp; or settings as .toml."
        ) from error
    except KeyError as error:
        raise InputError(
            f"Cannot read {path}: unknown element or label {error}. Use plain chemical symbols."
        ) from error
    except Exception as error:  # ASE's many readers fail with every kind of exception.
        cause = str(error).strip()[:400].rstrip(".") or "the file contains no structure"
        hint = "" if ". " in cause else " Check that it is complete, and that its format matches its name."
        raise InputError(f"Cannot read {path}: {cause}.{hint}") from error
    return atoms, frame_count


def _read_frames(name: str, has_cell_override: bool) -> Iterator[Atoms]:
    suffix, io_format = _get_suffix(name), get_ioformat(_detect_format(name))
    has_parser = io_format.name in SUFFIX_FORMATS.values()
    if not (has_parser or suffix == ".in" or (io_format.acceptsfd and not io_format.isbinary)):
        return read_ase_frames(name, io_format.name, None)
    with io.TextIOWrapper(open_with_compression(name, "rb"), "utf-8-sig", "replace") as file:
        text = file.read(MAX_FILE_BYTES)
    if len(text) == MAX_FILE_BYTES:
        if has_parser:
            raise ValueError(f"the file is over this format's limit of {MAX_FILE_BYTES >> 20} MB. Split it")
        return read_ase_frames(name, io_format.name, None)
    if io_format.name == "proteindatabank":
        return parse_pdb(text, has_cell_override)
    if has_parser:
        return PARSERS[io_format.name](text)
    if suffix == ".in" and SYSTEM_NAMELIST.search(text):  # ASE takes it for FHI-aims if &system is indented
        return parse_espresso(text)
    return read_ase_frames(name, io_format.name, text if io_format.acceptsfd else None)
