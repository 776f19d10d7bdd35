"""CIF files, with gemmi's parser and space group tables."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
from ase import Atoms
from ase.cell import Cell

from lsdft.io.atom_names import infer_element
from lsdft.io.space_groups import build_seitz_matrices, find_group_settings, parse_operators, preserves_metric
from lsdft.io.text import Species, build_atoms, parse_float, parse_species

# Two positions coincide within either tolerance. The second covers three decimals in a large cell.
MERGE_DISTANCE = 0.1  # Angstrom
MERGE_FRACTION = 2.5e-3
MIN_DISTANCE = 0.5  # Angstrom
MIN_OCCUPANCY = 0.999

type Block = dict[str, list[str]]  # values by tag in lower case; unknown values are empty


class Site(NamedTuple):
    label: str
    species: Species
    position: np.ndarray
    occupancy: float
    multiplicity: float  # 0 if not stated


def parse_cif(text: str) -> Iterator[Atoms]:
    """Yield the full cell of each block that has atom sites."""
    for block in parse_blocks(text):
        if "_atom_site_label_atom_id" in block:
            raise ValueError("mmCIF is not supported. Convert it to PDB")
        cell = _parse_cell(block)
        if "_atom_site_fract_x" in block:
            if cell is None:
                raise ValueError("the block has fractional coordinates and no _cell_length_a")
            yield _build_crystal(block, _parse_sites(block, "fract"), cell)
        elif "_atom_site_cartn_x" in block:
            sites = _parse_sites(block, "cartn")
            if cell is None:
                _check_occupancies(sites, np.array([site.occupancy for site in sites]))
                yield build_atoms([site.species for site in sites], [site.position for site in sites])
            else:
                sites = [site._replace(position=cell.scaled_positions(site.position)) for site in sites]
                yield _build_crystal(block, sites, cell)


def parse_blocks(text: str) -> Iterator[Block]:
    from gemmi import cif

    try:
        # Non-ASCII names of authors are common, and CIF 1.1 forbids them.
        document = cif.read_string(text.encode("ascii", "replace"), check_level=0)
    except ValueError as error:
        if not (match := re.match(r"\w+:(\d+)\S* (.*)", str(error))):
            raise
        line = "".join(text.split("\n")[int(match[1]) - 1 :][:1]).strip()
        raise ValueError(
            f"line {match[1]}, '{line[:80]}': {match[2]}. A value with spaces needs quotes, and each row "
            "of a loop needs all its columns"
        ) from error
    for source in document:
        block: Block = {}
        for item in source:
            pair = cast("tuple[str, ...]", item.pair or ())
            for tag in item.loop.tags if item.loop else pair[:1]:
                values = [cif.as_string(value).strip() for value in source.find_values(tag)]
                if block.setdefault(key := tag.lower().replace(".", "_"), values) is not values:
                    if key.startswith(("_cell_", "_atom_site_fract", "_symmetry_", "_space_group")):
                        raise ValueError(f"{tag} is given twice in one block. Remove one")
        yield block


def _get_value(block: Block, *tags: str) -> str:
    return next(
        (value for tag in tags for value in block.get(tag, ()) if value.strip("?()") not in ("", "unknown")),
        "",
    )


def parse_cif_number(value: str, tag: str) -> float:
    """Return `value` without its uncertainty. gemmi's `as_number` returns NaN for a Fortran exponent."""
    try:
        return parse_float(re.sub(r"\(\d*\)$", "", value))
    except ValueError as error:
        raise ValueError(f"in {tag}, {error}") from error


def _parse_cell(block: Block) -> Cell | None:
    if not _get_value(block, "_cell_length_a"):
        return None
    tags = [f"_cell_length_{x}" for x in "abc"] + [f"_cell_angle_{x}" for x in ("alpha", "beta", "gamma")]
    values = [parse_cif_number(_get_value(block, tag) or "90" * ("angle" in tag), tag) for tag in tags]
    try:
        if min(values) > 0 and (cell := Cell.fromcellpar(values)).volume > 1e-6:
            return cell
    except AssertionError:
        pass
    raise ValueError(f"no cell has the lengths and angles {values}. Check them")


def _parse_sites(block: Block, prefix: str) -> list[Site]:
    tags = [f"_atom_site_{prefix}_{axis}" for axis in "xyz"]
    columns = {tag: values for tag, values in block.items() if tag.startswith("_atom_site_")}
    sites = []
    for index in range(len(block[tags[0]])):
        row = {tag: values[index] for tag, values in columns.items() if index < len(values)}
        symbol = row.get("_atom_site_type_symbol", "")
        label = row.get("_atom_site_label") or symbol
        occupancy = parse_cif_number(row.get("_atom_site_occupancy") or "1", "_atom_site_occupancy")
        if occupancy == 0 or row.get("_atom_site_calc_flag", "").lower() == "dum":
            continue
        multiplicity = row.get("_atom_site_symmetry_multiplicity") or row.get(
            "_atom_site_site_symmetry_multiplicity"
        )
        species = parse_species(symbol or ("D" if re.fullmatch(r"D(\d.*)?", label) else infer_element(label)))
        position = np.array([parse_cif_number(row.get(tag, ""), tag) for tag in tags])
        sites.append(Site(label, species, position, occupancy, parse_float(multiplicity or "0")))
    if not sites:
        raise ValueError("the _atom_site loop is empty")
    return sites


def _build_crystal(block: Block, sites: list[Site], cell: Cell) -> Atoms:
    """Expand `sites`. The precedence is: listed operators, Hall symbol, Hermann-Mauguin symbol, number."""
    import gemmi

    triplets = block.get("_space_group_symop_operation_xyz") or block.get("_symmetry_equiv_pos_as_xyz")
    hall = _get_value(block, "_space_group_name_hall", "_symmetry_space_group_name_hall")
    if not (triplets or hall):
        return _expand_named_group(block, sites, cell)
    operators = parse_operators(triplets) if triplets else build_seitz_matrices(gemmi.symops_from_hall(hall))
    if not preserves_metric(operators, cell):
        raise ValueError(
            f"the symmetry operators do not preserve the cell {cell.cellpar().round(3)}. Check both"
        )
    atoms = _expand_sites(sites, operators, cell)
    _check_named_group(block, sites, operators, atoms)
    return atoms


def _get_group_tags(block: Block) -> tuple[str, str, str]:
    """Return the symbol, the number and the origin choice, each possibly empty."""
    return (
        _get_value(
            block, "_space_group_name_h-m_alt", "_symmetry_space_group_name_h-m", "_space_group_name_h-m_full"
        ),
        _get_value(block, "_space_group_it_number", "_symmetry_int_tables_number"),
        _get_value(block, "_space_group_it_coordinate_system_code", "_symmetry_space_group_setting")[:1],
    )


def _check_named_group(block: Block, sites: list[Site], operators: np.ndarray, atoms: Atoms) -> None:
    """Reject a subgroup of the named group, such as one without its centring, if atoms are then missing."""
    symbol, _, origin = _get_group_tags(block)
    try:
        settings = find_group_settings(symbol or "P 1", origin, atoms.cell)
    except ValueError:  # operators also describe settings that no symbol does
        return
    counts = []
    for group_operators in (build_seitz_matrices(setting.operations()) for setting in settings):
        is_in_group = (abs(operators[:, None] - group_operators).max(axis=(2, 3)) < 1e-6).any(axis=1)
        if is_in_group.all():
            is_equal = len(group_operators) == len(operators)
            counts.append(len(atoms) if is_equal else len(_expand_sites(sites, group_operators, atoms.cell)))
    if counts and len(atoms) not in counts:
        raise ValueError(
            f"the {len(operators)} symmetry operators give {len(atoms)} atoms, but the space group "
            f"'{symbol[:40]}' gives {counts[0]}. Correct or remove one of them"
        )


def _expand_named_group(block: Block, sites: list[Site], cell: Cell) -> Atoms:
    symbol, group_number, origin = _get_group_tags(block)
    settings = find_group_settings(symbol or group_number or "P 1", origin, cell)
    if group_number and parse_cif_number(group_number, "the space group number") != settings[0].number:
        raise ValueError(f"the space group '{symbol[:40]}' is not number {group_number[:20]}. Correct one")
    if len(settings) == 1:
        return _expand_sites(sites, build_seitz_matrices(settings[0].operations()), cell)
    candidates, errors = [], []
    for operators in (build_seitz_matrices(setting.operations()) for setting in settings):
        try:
            atoms = _expand_sites(sites, operators, cell)
        except ValueError as error:
            errors.append(error)
            continue
        multiplicities = [len(_compute_orbit(site.position, operators, cell)) for site in sites]
        if all(site.multiplicity in (0, count) for site, count in zip(sites, multiplicities, strict=True)):
            candidates += [atoms] * _matches_formula(block, atoms)
    if len(candidates) == 1:
        return candidates[0]
    if len(errors) == len(settings):
        raise errors[0]
    raise ValueError(
        f"the space group {settings[0].hm} has two origin choices, and the file does not determine which. "
        f"Write '{settings[0].hm} :1' or '{settings[0].hm} :2', or list the symmetry operators"
    )


def _matches_formula(block: Block, atoms: Atoms) -> bool:
    """Return whether `atoms` are Z formula units, or any number of them if Z is not stated."""
    terms = re.findall(r"([A-Z][a-z]?)([\d.]*)", _get_value(block, "_chemical_formula_sum"))
    counts = Counter(atoms.get_chemical_symbols())
    # Refinements often locate no hydrogen.
    ratios = [counts[element] / parse_float(count or "1") for element, count in terms if counts[element]]
    unit_count = _get_value(block, "_cell_formula_units_z")
    return not ratios or np.allclose(ratios, parse_float(unit_count) if unit_count else ratios[0], rtol=0.01)


def _are_coincident(offsets: np.ndarray, cell: Cell) -> np.ndarray:
    """Return which rows of the fractional `offsets` are zero within the merge tolerances."""
    distances = np.linalg.norm(offsets @ cell.array, axis=1)
    return (distances < MERGE_DISTANCE) | (abs(offsets).max(axis=1) < MERGE_FRACTION)


def _compute_orbit(position: np.ndarray, operators: np.ndarray, cell: Cell) -> np.ndarray:
    """Return the distinct images of `position`. A rounded special position is made exact first."""
    rotations, translations = operators[:, :3, :3], operators[:, :3, 3]
    offsets = (rotations @ position + translations - position + 0.5) % 1 - 0.5
    images = rotations @ (position + offsets[_are_coincident(offsets, cell)].mean(axis=0)) + translations
    is_equal = (abs((images[:, None] - images + 0.5) % 1 - 0.5) < 1e-9).all(axis=2)
    return images[~np.tril(is_equal, -1).any(axis=1)].round(14) % 1


def _expand_sites(sites: list[Site], operators: np.ndarray, cell: Cell) -> Atoms:
    """Return all images of `sites`. Coinciding sites of one species are merged, and add their occupancies."""
    from ase.neighborlist import neighbor_list

    orbits = [_compute_orbit(site.position, operators, cell) for site in sites]
    images = [site for site, orbit in zip(sites, orbits, strict=True) for _ in orbit]
    positions = np.concatenate(orbits) @ cell.array
    atoms = build_atoms([site.species for site in images], positions, cell=cell, pbc=True)
    occupancies, is_duplicate = np.array([site.occupancy for site in images]), np.zeros(len(images), bool)
    *pairs, vectors = neighbor_list("ijD", atoms, MIN_DISTANCE)
    is_coincident = _are_coincident(cell.scaled_positions(vectors), cell)
    for first, second, vector, is_merged in zip(*pairs, vectors, is_coincident, strict=True):
        if not is_merged or images[first].species != images[second].species:
            reason = "share one position" if is_merged else f"are {np.linalg.norm(vector):.2f} Angstrom apart"
            raise ValueError(
                f"the sites {images[first].label[:20]} and {images[second].label[:20]} {reason}. "
                "Give an ordered structure, without shared or partly occupied sites"
            )
        occupancies[first] += images[second].occupancy
        is_duplicate[first] |= second < first
    _check_occupancies(images, occupancies)
    return atoms[~is_duplicate]


def _check_occupancies(sites: list[Site], occupancies: np.ndarray) -> None:
    if occupancies.min() < MIN_OCCUPANCY:
        raise ValueError(
            f"the structure has partly occupied sites, such as {sites[occupancies.argmin()].label[:20]} with "
            f"{occupancies.min():g}. Give an ordered structure"
        )
