"""MOL and SDF files, V2000 and V3000. ASE reads only the elements and positions of the first V2000 record."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from ase import Atoms
from ase.data import atomic_masses, atomic_numbers, covalent_radii

from lsdft.io.text import build_atoms, get_isotope_mass, parse_float, parse_int, parse_species

# Codes of the V2000 atom block
CHARGE_CODES = {1: 3, 2: 2, 3: 1, 5: -1, 6: -2, 7: -3}
DOUBLET_CODE = 4
BOND_ORDERS = {1: 1, 2: 2, 3: 3, 4: 1.5}  # by bond type
MAX_BOND_DEVIATION = 0.3  # relative to the sum of covalent radii; drawings use one length for all bonds

type Bond = tuple[int, int, int]  # two atom indices from 0, and the bond type


@dataclass
class AtomRecord:
    symbol: str
    position: list[float]
    properties: dict[str, float]  # by V3000 keyword: CHG, RAD (a multiplicity), MASS, VAL


def parse_molfile(text: str) -> Iterator[Atoms]:
    """Yield each record, with its charge, and the high-spin multiplicity if it has radicals."""
    for record in filter(str.strip, re.split(r"(?m)^\$\$\$\$.*\n?", text)):
        lines = record.upper().split("\n")
        # Editors drop or add blank header lines, so the version tag locates the counts line.
        start = next((i for i, line in enumerate(lines) if re.search(r"^[\d\s]+V[23]000\s*$", line)), 3)
        table = [line for line in lines[start:] if line.strip()]
        end = next((i for i, line in enumerate(table) if line.split() == ["M", "END"]), None)
        if end is None:
            raise ValueError("a record has no line 'M  END', so its charges may be truncated")
        records, bonds = (_parse_v3000 if "V3000" in table[0] else _parse_v2000)(table[:end])
        atoms = _build_molecule(records)
        _check_hydrogens(records, bonds)
        if any(line[20:22] == "2D" for line in lines[:start]):
            _check_bond_lengths(atoms, bonds)
        yield atoms


def _parse_integers(line: str, count: int) -> list[int]:
    """Return the first `count` fields of width 3, which have no separator from 100 on."""
    fields = line.split() if "\t" in line else [line[i : i + 3].strip() for i in range(0, 3 * count, 3)]
    return [parse_int(field, 0) for field in fields[:count]]


def _parse_v2000(lines: list[str]) -> tuple[list[AtomRecord], list[Bond]]:
    atom_count, bond_count = _parse_integers(lines[0], 2)
    if len(lines) <= atom_count + bond_count:
        raise ValueError(f"{len(lines) - 1} lines are too few for {atom_count} atoms and {bond_count} bonds")
    records = [_parse_v2000_atom(line) for line in lines[1 : 1 + atom_count]]
    bond_rows = [_parse_integers(line, 3) for line in lines[1 + atom_count :][:bond_count]]
    for row in bond_rows:
        if len(row) < 3 or not all(1 <= index <= atom_count for index in row[:2]):
            raise ValueError(f"the bond {row} needs two atom indices from 1 to {atom_count}, and a type")
    bonds = [(first - 1, second - 1, bond_type) for first, second, bond_type in bond_rows]
    property_lines = [line.split() for line in lines[1 + atom_count + bond_count :]]
    # A property line supersedes the atom block, also for the atoms that it does not list.
    for tags in ({"CHG": "CHG", "RAD": "RAD"}, {"ISO": "MASS"}):
        rows = [row for row in property_lines if len(row) > 1 and row[0] == "M" and row[1] in tags]
        for record in records if rows else ():
            record.properties |= dict.fromkeys(tags.values(), 0)
        for _, tag, count, *pairs in rows:
            if len(pairs) != 2 * parse_int(count):
                raise ValueError(f"'M  {tag}' declares {count} pairs but has {len(pairs)} numbers")
            for index, value in zip(pairs[::2], pairs[1::2], strict=True):
                records[parse_int(index, 1, atom_count) - 1].properties[tags[tag]] = parse_int(value)
    return records, bonds


def _parse_v2000_atom(line: str) -> AtomRecord:
    tokens = re.sub(r"(?<=\d)-", " -", line).split()  # full-width coordinates have no separator
    if len(tokens) < 4:
        raise ValueError(f"expected x, y, z and an element in '{line.strip()[:80]}'")
    mass_shift, code, _, _, _, valence = map(parse_int, [*tokens[4:], *"000000"][:6])
    properties: dict[str, float] = {
        "CHG": CHARGE_CODES.get(code, 0),
        "RAD": 2 * (code == DOUBLET_CODE),
        "VAL": valence,
    }
    if mass_shift:
        properties["MASS"] = round(atomic_masses[atomic_numbers[parse_species(tokens[3])[0]]]) + mass_shift
    return AtomRecord(tokens[3], list(map(parse_float, tokens[:3])), properties)


def _parse_v3000(lines: list[str]) -> tuple[list[AtomRecord], list[Bond]]:
    text = re.sub(r"-[ \t]*\nM\s+V30 ", "", "\n".join(lines))  # continuation lines

    def get_rows(block: str) -> list[list[str]]:
        match = re.search(rf"(?s)BEGIN\s+{block}\b(.*?)M\s+V30\s+END\s+{block}\b", text)
        return [line.split()[2:] for line in match[1].strip().splitlines()] if match else []

    records, indices = [], {}
    for index, (label, symbol, *fields) in enumerate(get_rows("ATOM")):
        pairs = re.findall(r"\b(CHG|RAD|MASS|VAL)=(\S+)", " ".join(fields))
        properties = {key: parse_float(value) for key, value in pairs}
        records.append(AtomRecord(symbol, list(map(parse_float, fields[:3])), properties))
        indices[label] = index
    return records, [(indices[row[2]], indices[row[3]], parse_int(row[1])) for row in get_rows("BOND")]


def _build_molecule(records: list[AtomRecord]) -> Atoms:
    species = []
    for record in records:
        element, mass = parse_species(record.symbol)
        mass_number = record.properties.get("MASS")
        species.append((element, get_isotope_mass(element, mass_number) if mass_number else mass))
    atoms = build_atoms(species, [record.position for record in records])
    atoms.info["charge"] = round(sum(record.properties.get("CHG", 0) for record in records))
    if radicals := [value for record in records if (value := record.properties.get("RAD"))]:
        atoms.info["multiplicity"] = round(1 + sum(radicals) - len(radicals))
    return atoms


def _check_hydrogens(records: list[AtomRecord], bonds: list[Bond]) -> None:
    """Reject implicit hydrogens. Only carbon is tested: other elements have several valences."""
    valences, has_hydrogen = np.zeros(len(records)), np.zeros(len(records), bool)
    is_hydrogen = [parse_species(record.symbol)[0] == "H" for record in records]
    for first, second, bond_type in bonds:
        valences[[first, second]] += BOND_ORDERS.get(bond_type, 4)
        has_hydrogen[[first, second]] |= [is_hydrogen[second], is_hydrogen[first]]
    is_carbon = np.array([record.symbol == "C" for record in records], bool)
    # Converters from XYZ may write single bonds only, but then they keep every hydrogen.
    if not bonds or has_hydrogen[is_carbon].any():
        return
    for index in np.flatnonzero(is_carbon & (valences < 4)):
        if not any(records[index].properties.get(key) for key in ("CHG", "RAD", "VAL")):
            raise ValueError(
                f"carbon atom {index + 1} has a valence of {valences[index]:g}, which implies hydrogen atoms "
                "without coordinates. Export the molecule with explicit hydrogens"
            )


def _check_bond_lengths(atoms: Atoms, bonds: list[Bond]) -> None:
    """Reject a 2D drawing by its bond lengths: some programs set the 2D flag for every planar molecule."""
    for first, second, _ in bonds:
        length = atoms.get_distance(first, second)
        if abs(length / covalent_radii[atoms.numbers[[first, second]]].sum() - 1) > MAX_BOND_DEVIATION:
            raise ValueError(
                f"the record is a 2D drawing, with {length:.2f} Angstrom between atoms {first + 1} and "
                f"{second + 1}. Export 3D coordinates"
            )
