"""Make lsdft's basis set and pseudopotential tables from those of PySCF, CP2K and the Basis Set Exchange.

Run `python scripts/make_tables.py` with lsdft and PySCF installed. The table of auxiliary sets for ADMM is
made only if CP2K_DATA_DIR names CP2K's data directory.
"""

import json
import os
import re
from collections import defaultdict
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import basis_set_exchange
import pyscf

from lsdft.errors import InputError
from lsdft.io.cp2k.parameter_files import Entry, read_basis_sets, read_pseudopotentials
from lsdft.io.library import ADMM_BASIS_NAME, VALENCE_SUFFIX
from lsdft.settings.kind_choices import InlineFile

SOURCE_DIRECTORY = Path(pyscf.__file__).parent / "pbc" / "gto"
OUTPUT_DIRECTORY = Path(__file__).parents[1] / "src" / "lsdft" / "data"
BASIS_FILES = ["BASIS_MOLOPT", "BASIS_MOLOPT_UCL", "GTH_BASIS_SETS"]
ADMM_FILES = ["BASIS_ADMM", "BASIS_ADMM_MOLOPT", "BASIS_ADMM_UZH"]
POTENTIAL_FAMILIES = ("GTH-PADE-Q", "GTH-PBE-Q", "GTH-BLYP-Q", "GTH-BP-Q")

BASIS_CREDIT = [
    "MOLOPT: J. VandeVondele and J. Hutter, J. Chem. Phys. 127, 114105 (2007)",
    "Further MOLOPT sets: S. Ling and B. Slater, University College London (2016)",
    "GTH sets: J. VandeVondele et al., Comput. Phys. Commun. 167, 103 (2005)",
]
POTENTIAL_CREDIT = [
    "S. Goedecker, M. Teter and J. Hutter, Phys. Rev. B 54, 1703 (1996)",
    "C. Hartwigsen, S. Goedecker and J. Hutter, Phys. Rev. B 58, 3641 (1998)",
    "M. Krack, Theor. Chem. Acc. 114, 145 (2005)",
]
UZH_CREDIT = ["The files BASIS_MOLOPT_UZH and POTENTIAL_UZH: J. Hutter and co-workers, University of Zurich"]
ADMM_CREDIT = [
    "FIT3 sets: M. Guidon, J. Hutter and J. VandeVondele, J. Chem. Theory Comput. 6, 2348 (2010)",
    "Further FIT sets: S. Ling and B. Slater, University College London (2015)",
    "admm-dz to admm-tz2p: the file BASIS_ADMM_UZH, University of Zurich (2021)",
    "admm-1 to aug-admm-3: C. Kumar et al., Int. J. Quantum Chem. 118, e25639 (2018)",
]


def write_table(name: str, credit: list[str], entries: list[Entry[Any]], source: str = "") -> None:
    """Write JSON with one entry per line, so that diffs are easy to review."""
    source = source or f"The CP2K project's parameters, as distributed with PySCF {version('pyscf')}"
    lines = ",\n".join(json.dumps(asdict(entry), separators=(",", ":")) for entry in entries)
    header = json.dumps([*credit, source], indent=1)
    (OUTPUT_DIRECTORY / name).write_text(f'{{"credit": {header},\n"entries": [\n{lines}\n]}}\n')
    print(f"{name}: {len(entries)} entries")


def is_current_potential(_element: str, names: list[str]) -> bool:
    return names[0].startswith(POTENTIAL_FAMILIES) and not names[0].endswith("_OLD")


def read_uzh_potentials() -> list[Entry[Any]]:
    """Skip the file's placeholders and truncated entries. GTH-PBE stays the name of Krack's potentials."""
    path, entries = SOURCE_DIRECTORY / "pseudo" / "POTENTIAL_UZH", []
    for element, name in re.findall(r"^ *(\w+) +(GTH-\S+)", path.read_text(), re.MULTILINE):
        key = element, name.upper()
        try:
            (entry,) = read_pseudopotentials(path, lambda other, names, key=key: (other, names[0]) == key)
        except InputError:
            print(f"skipped {element} {name}")
            continue
        names = [alias for alias in entry.names if not alias.startswith("GTH-PBE-")]
        entries.append(replace(entry, names=names))
    return entries


def add_default_names(entries: list[Entry[Any]], valences: dict[str, int]) -> None:
    """Give each name without a suffix to the entry with the element's valence, or else the largest."""
    variants = defaultdict(dict)
    for entry in entries:
        stem, _, valence = entry.names[0].rpartition("-Q")
        variants[entry.element, stem][int(valence)] = entry
    for (element, _), by_valence in variants.items():
        entry = by_valence.get(valences.get(element)) or by_valence[max(by_valence)]
        entry.names.extend([VALENCE_SUFFIX.sub("", name) for name in entry.names])


def write_admm_table(cp2k_directory: Path) -> None:
    files: list[Path | InlineFile] = [cp2k_directory / name for name in ADMM_FILES]
    files += [
        InlineFile(basis_set_exchange.get_basis(name, fmt="cp2k"), name)
        for name in basis_set_exchange.filter_basis_sets(role="admmfit")
    ]
    entries = [
        entry
        for file in files
        for entry in read_basis_sets(file, lambda _element, names: bool(ADMM_BASIS_NAME.match(names[0])))
    ]
    source = f"The CP2K project's parameters, and the Basis Set Exchange {version('basis_set_exchange')}"
    write_table("basis_sets_admm.json", ADMM_CREDIT, entries, source)


def main() -> None:
    basis_sets = [
        entry
        for name in BASIS_FILES
        for entry in read_basis_sets(SOURCE_DIRECTORY / "basis" / name, lambda _element, _names: True)
    ]
    write_table("basis_sets.json", BASIS_CREDIT, basis_sets)
    potentials = read_pseudopotentials(SOURCE_DIRECTORY / "pseudo" / "GTH_POTENTIALS", is_current_potential)
    write_table("pseudopotentials.json", POTENTIAL_CREDIT, potentials)

    valences = {x.element: x.parameters.valence for x in potentials if "GTH-PBE" in x.names}
    uzh_path = SOURCE_DIRECTORY / "basis" / "BASIS_MOLOPT_UZH"
    uzh_tables = {
        "basis_sets_uzh.json": read_basis_sets(uzh_path, lambda _element, names: "-GTH-" in names[0]),
        "pseudopotentials_uzh.json": read_uzh_potentials(),
    }
    for name, entries in uzh_tables.items():
        add_default_names(entries, valences)
        write_table(name, UZH_CREDIT, entries)
    if directory := os.environ.get("CP2K_DATA_DIR"):
        write_admm_table(Path(directory))


if __name__ == "__main__":
    main()
