"""Make lsdft's table of ccECPs and their basis sets from those in the PySCF package.

Run `python scripts/make_ccecp_table.py` with lsdft and PySCF installed.
"""

import json
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ase.data import chemical_symbols
from pyscf.gto import basis
from pyscf.lib.exceptions import BasisNotFoundError

OUTPUT_PATH = Path(__file__).parents[1] / "src" / "lsdft" / "data" / "ccecp.json"
# Larger sets have h functions, which the two-electron integrals do not support.
BASIS_NAMES = [f"ccECP-{prefix}cc-pV{size}Z" for prefix in ("", "aug-") for size in "DTQ"]
CREDIT = [
    "L. Mitas and co-workers, the series 'A new generation of effective core potentials', such as J. Chem. "
    "Phys. 157, 054101 (2022) and arXiv:2505.18100",
    "The Pseudopotential Library, pseudopotentiallibrary.org, which names the paper for each element",
]


def convert_potential(core_electron_count: int, channels: list[Any]) -> dict[str, Any]:
    """PySCF groups terms by their power. A third number in a term is a spin-orbit coefficient."""
    rows = {
        channel: [[n, *term[:2]] for n, terms in enumerate(terms_by_power) for term in terms]
        for channel, terms_by_power in channels
    }
    return {"core_electron_count": core_electron_count, "rows": rows}


def convert_basis(shells: list[Any]) -> list[Any]:
    """Return the fields of each `ExponentSet`. Consecutive shells with equal exponents share one."""
    groups: list[Any] = []
    for angular_momentum, *rows in shells:
        exponents, *contractions = zip(*rows, strict=True)
        if not groups or groups[-1][0] != exponents:
            groups.append([exponents, [], []])
        groups[-1][1] += [angular_momentum] * len(contractions)
        groups[-1][2] += contractions
    return groups


def main() -> None:
    entries: dict[str, dict[str, Any]] = defaultdict(dict)
    for element in chemical_symbols[1:]:
        for name in ["ccECP", *BASIS_NAMES]:
            try:
                if name == "ccECP":
                    if not (potential := basis.load_ecp(name, element)):
                        break
                    entries[element]["CCECP"] = convert_potential(*potential)
                else:
                    entries[element][name.upper()] = convert_basis(basis.load(name, element))
            except BasisNotFoundError:
                continue
    lines = ",\n".join(
        f'"{key}":{json.dumps(entry, separators=(",", ":"))}' for key, entry in entries.items()
    )
    credit = json.dumps([*CREDIT, f"As distributed with PySCF {version('pyscf')}"], indent=1)
    OUTPUT_PATH.write_text(f'{{"credit": {credit},\n"entries": {{\n{lines}\n}}}}\n')
    print(f"{OUTPUT_PATH.name}: {len(entries)} elements")


if __name__ == "__main__":
    main()
