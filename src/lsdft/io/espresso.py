"""Inputs of Quantum ESPRESSO's pw.x, and the charge and spin of its outputs.

ASE parses the cards. Its reader rejects ibrav other than 0, drops tot_charge and tot_magnetization, and
takes starting_magnetization, a fraction, for a moment.
"""

import re
from collections.abc import Iterator

import numpy as np
from ase import Atoms, units
from ase.data import atomic_masses, atomic_numbers, ground_state_magnetic_moments
from ase.geometry import cellpar_to_cell
from ase.io.espresso import get_atomic_positions, get_atomic_species, get_cell_parameters, label_to_symbol

from lsdft.io.text import Species, build_atoms, fix_coordinates, normalise_exponents, parse_float, parse_int

SYSTEM_NAMELIST = re.compile(r"""(?ims)^[ \t]*&system\b((?:'[^'\n]*'|"[^"\n]*"|![^\n]*|[^/&'"!])*+)""")
ASSIGNMENT = re.compile(
    r"""([a-z_]\w*(?:\s*\([\d\s,]+\))?)\s*=\s*(.*?)(?=[a-z_]\w*\s*(?:\([\d\s,]+\)\s*)?=|\Z)""", re.DOTALL
)
PERIODICITIES = {
    "none": (True, True, True),
    "2d": (True, True, False),
    **dict.fromkeys(("makov-payne", "m-p", "mp", "martyna-tuckerman", "m-t", "mt"), (False, False, False)),
}
CARD_UNITS = ("ALAT", "BOHR", "ANGSTROM", "CRYSTAL", "CUBIC", "HEXAGONAL")  # the last two are obsolete
# By ibrav: twice the primitive vectors, in the basis of the conventional cell
CENTRINGS = {
    2: [[-1, 0, 1], [0, 1, 1], [-1, 1, 0]],
    -3: [[-1, 1, 1], [1, -1, 1], [1, 1, -1]],
    7: [[1, -1, 1], [1, 1, 1], [-1, -1, 1]],
    -9: [[1, -1, 0], [1, 1, 0], [0, 0, 2]],
    91: [[2, 0, 0], [0, 1, -1], [0, 1, 1]],
    10: [[1, 0, 1], [1, 1, 0], [0, 1, 1]],
    13: [[1, 0, -1], [0, 2, 0], [1, 0, 1]],
    **{ibrav: [[1, 1, 1], [-1, 1, 1], [-1, -1, 1]] for ibrav in (3, 11)},
    **{ibrav: [[1, 1, 0], [-1, 1, 0], [0, 0, 2]] for ibrav in (9, -13)},
    **{ibrav: [[2, 0, 0], [0, 2, 0], [0, 0, 2]] for ibrav in (1, 4, 6, 8, 12, -12, 14)},
}
MIN_MASS_FRACTION = 0.8  # of the standard mass; below it are placeholders such as 0 or 1


def parse_espresso(text: str) -> Iterator[Atoms]:
    system = _parse_system_namelist(text)
    lines = (re.split("[!#]", line)[0].strip() for line in normalise_exponents(text).upper().split("\n"))
    cards = [line.replace(",", " ") for line in lines if line]
    ibrav, atom_count = (parse_int(_get_entry(system, key)) for key in ("ibrav", "nat"))
    alat = parse_float(system.get("celldm(1)", "0")) * units.Bohr or parse_float(system.get("a", "0")) or None
    if "space_group" in system and parse_int(system["space_group"]):
        raise ValueError("space_group is not supported. Give the crystal as a CIF")
    for name, option in re.findall(r"(?m)^(ATOMIC_POSITIONS|CELL_PARAMETERS)(.*)", "\n".join(cards)):
        # A value may follow the unit, as in (alat= 10.2). ASE would read an unknown unit as alat.
        if (unit := option.strip("{}()= \t")) and not unit.startswith(CARD_UNITS):
            raise ValueError(f"{name} has the unit '{unit[:20]}'. Choose from: {', '.join(CARD_UNITS[:4])}")
    try:
        cell = _build_cell(ibrav, alat, system) if ibrav else get_cell_parameters(cards, alat)[0]
        if cell is None:
            raise ValueError("ibrav = 0 needs the card CELL_PARAMETERS")
        sites = get_atomic_positions(cards, atom_count, cell, alat or np.linalg.norm(cell[0]))
        types = get_atomic_species(cards, parse_int(_get_entry(system, "ntyp")))
    except (StopIteration, IndexError) as error:
        raise ValueError("a card is truncated, or has fewer rows than nat or ntyp declares") from error
    except (TypeError, ZeroDivisionError) as error:
        raise ValueError("ATOMIC_POSITIONS has a coordinate that is not a number") from error
    if not (sites and types):
        raise ValueError("the card ATOMIC_SPECIES or ATOMIC_POSITIONS is missing")
    species = {label: _get_species(label, mass) for label, mass, _ in types}
    labels, positions, flags = zip(*sites, strict=True)
    isolation = system.get("assume_isolated", "none")
    if isolation not in PERIODICITIES:
        raise ValueError(
            f"assume_isolated = '{isolation[:20]}' is not supported. Choose from: none, mt, mp, 2D"
        )
    atoms = build_atoms([species[x] for x in labels], positions, cell=cell, pbc=PERIODICITIES[isolation])
    fix_coordinates(atoms, np.array([row or (1, 1, 1) for row in flags]) == 0)
    atoms.info |= _get_charge_spin(system)
    _set_starting_moments(atoms, system, [[x[0] for x in types].index(label) + 1 for label in labels])
    yield atoms


def parse_output_charge_spin(text: str) -> dict[str, float]:
    """Return the charge of the last run in an output, and the multiplicity if it was fixed."""
    summary = text.rpartition("number of electrons       =")[2]
    counts = re.match(r" *([\d.]+)(?: *\(up: *([\d.]+), *down: *([\d.]+))?", summary)
    valences = dict(re.findall(r"(?m)^ +(\S+) +([\d.]+) +[\d.]+ +\w+ *\( *1\.00\)", summary))
    labels = {index: label for label, index in re.findall(r"(\S+) +tau\( *(\d+)\)", summary)}
    if not (counts and valences and labels):
        return {}
    valence_sum = sum(parse_float(valences[label]) for label in labels.values())
    charge_spin = {"charge": round(valence_sum - parse_float(counts[1]), 2)}
    if counts[2]:
        charge_spin["multiplicity"] = round(abs(parse_float(counts[2]) - parse_float(counts[3])), 2) + 1
    return charge_spin


def _parse_system_namelist(text: str) -> dict[str, str]:
    """Return the values of &SYSTEM in lower case. ASE's parser needs commas between assignments."""
    if not (namelist := SYSTEM_NAMELIST.search(text)):
        raise ValueError("the namelist &SYSTEM is missing")
    system: dict[str, str] = {}
    for key, value in ASSIGNMENT.findall(re.sub(r"(?m)!.*|^\s*#.*", "", namelist[1].lower())):
        key, value = "".join(key.split()), value.strip(" \t\n,'\"")
        if key in ("celldm", "starting_magnetization"):
            system |= {f"{key}({i})": x for i, x in enumerate(re.split(r"[\s,]+", value), start=1)}
        else:
            system[key] = value
    return system


def _get_entry(system: dict[str, str], key: str) -> str:
    if key not in system:
        raise ValueError(f"&SYSTEM lacks {key}")
    return system[key]


def _build_cell(ibrav: int, alat: float | None, system: dict[str, str]) -> np.ndarray:
    """Return the vectors that pw.x 6.5 and later define for `ibrav`."""
    if alat is None:
        raise ValueError(f"ibrav = {ibrav} needs celldm(1) or A")
    has_celldm = "a" not in system

    def get_length(index: int, name: str) -> float:
        value = parse_float(_get_entry(system, f"celldm({index})" if has_celldm else name))
        return value * alat if has_celldm else value

    def get_cosine(index: int, name: str) -> float:
        return parse_float(system.get(f"celldm({index})" if has_celldm else name, "0"))

    if abs(ibrav) == 5:
        cosine = get_cosine(4, "cosab")
        x, y, z = np.sqrt([(1 - cosine) / 2, (1 - cosine) / 6, (1 + 2 * cosine) / 3])
        if ibrav == 5:
            return alat * np.array([[x, -y, z], [0, 2 * y, z], [-x, -y, z]])
        return alat / np.sqrt(3) * (z + np.sqrt(2) * y * (1 - 3 * np.eye(3)))
    if ibrav not in CENTRINGS:
        raise ValueError(f"ibrav = {ibrav} is unknown")
    b = get_length(2, "b") if abs(ibrav) >= 8 else alat
    c = get_length(3, "c") if abs(ibrav) >= 4 else alat
    cosines = [
        get_cosine(4, "cosbc") if ibrav == 14 else 0,
        get_cosine(5, "cosac") if ibrav in (-12, -13, 14) else 0,
        get_cosine(6 if ibrav == 14 else 4, "cosab") if ibrav in (12, 13, 14) else -0.5 * (ibrav == 4),
    ]
    return np.array(CENTRINGS[ibrav]) @ cellpar_to_cell([alat, b, c, *np.degrees(np.arccos(cosines))]) / 2


def _get_species(label: str, mass: float) -> Species:
    element = "H" if label == "D" else label_to_symbol(label.capitalize())
    standard_mass = atomic_masses[atomic_numbers[element]]
    return element, mass if mass > MIN_MASS_FRACTION * standard_mass and mass != standard_mass else None


def _get_charge_spin(system: dict[str, str]) -> dict[str, float]:
    charge_spin = {"charge": parse_float(system.get("tot_charge", "0"))}
    # -10000 is the default, and -1 was before it.
    if (moment := parse_float(system.get("tot_magnetization", "-1"))) not in (-1, -10000):
        charge_spin["multiplicity"] = abs(moment) + 1
    return charge_spin


def _set_starting_moments(atoms: Atoms, system: dict[str, str], type_numbers: list[int]) -> None:
    """A starting_magnetization up to 1 is a fraction of the valence; here, of the free atom's moment."""
    values = np.array([parse_float(system.get(f"starting_magnetization({x})", "0")) for x in type_numbers])
    if values.any() and system.get("noncolin", "").lstrip(".").startswith("t"):
        raise ValueError("noncolin with a starting_magnetization is not supported. Use nspin = 2")
    if values.any() and system.get("nspin", "1") != "1":
        atomic_moments = np.maximum(ground_state_magnetic_moments[atoms.numbers], 1.0)
        atoms.set_initial_magnetic_moments(values * (atomic_moments if abs(values).max() <= 1 else 1.0))
        atoms.info["relax_multiplicity"] = 1
