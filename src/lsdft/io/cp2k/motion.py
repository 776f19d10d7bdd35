"""The &MOTION section of a CP2K input: relaxation, dynamics and fixed atoms."""

from typing import Any

import numpy as np
from ase import Atoms

from lsdft.io.cp2k.syntax import Section, parse_atom_range
from lsdft.io.cp2k.units import ATOMIC_LENGTHS, FORCES, PRESSURES, TEMPERATURES, TIMES, VELOCITIES
from lsdft.io.text import fix_coordinates
from lsdft.settings.job import STRAIN_COMPONENTS, JobInput, RelaxationOptions

TASK_SECTIONS = {"relax": "GEO_OPT", "relax_cell": "CELL_OPT", "md": "MD"}
ENSEMBLES = {
    "NVE": {"ensemble": "nve"},
    "NVT": {"ensemble": "nvt"},
    "NPT_I": {"ensemble": "npt", "barostat": "isotropic"},
    "NPT_F": {"ensemble": "npt", "barostat": "flexible"},
}
RUN_TYPE_SECTIONS = ("GEO_OPT", "CELL_OPT", "MD", "BAND", "MC", "PINT")
COMPONENTS = ("X", "Y", "Z", "XY", "XZ", "YZ", "XYZ")
DEFAULT_MD_STEPS, DEFAULT_MAX_ITER, DEFAULT_TIMECON = 3, 200, 1000.0
DEFAULT_EXTERNAL_PRESSURE = DEFAULT_PRESSURE_TOLERANCE = 100 * PRESSURES["BAR"]
# The ratio of CP2K's default bounds on forces and on steps, 0.15 Hartree/bohr^2, in eV/Angstrom^2.
FORCE_CONSTANT = 0.15 * FORCES["HARTREE/BOHR"] / ATOMIC_LENGTHS["BOHR"]


def read_motion(motion: Section, job_input: JobInput, run_type: str, cell_symmetry: str) -> None:
    """The sections of other run types have no effect, as in CP2K."""
    assert job_input.atoms is not None
    name = TASK_SECTIONS.get(run_type)
    motion.drop_sections(*(other for other in RUN_TYPE_SECTIONS if other != name))
    _read_fixed_atoms(motion["CONSTRAINT"], job_input.atoms)
    job_input.options["md"]["cp2k_conventions"] = True
    if run_type == "md":
        _read_md(motion["MD"], job_input.options["md"])
        _read_rigid_body_limits(motion["MD"], job_input.atoms)
    elif run_type == "relax":
        _read_geo_opt(motion["GEO_OPT"], job_input.options["relax"])
    elif run_type == "relax_cell":
        _read_geo_opt(motion["CELL_OPT"], job_input.options["relax"])
        job_input.options["relax"] |= _read_cell_opt(motion["CELL_OPT"], job_input.atoms, cell_symmetry)
    if name:
        job_input.task = "md" if run_type == "md" else "relax"


def _is_cell_aligned(atoms: Atoms, axes: str) -> bool:
    """Return whether the cell vectors named in `axes` span those Cartesian axes, normal to the others."""
    mask = np.array([axis in axes for axis in "XYZ"])
    return bool(abs(atoms.cell.array[mask[:, None] != mask]).max(initial=0) <= 1e-8)


def _read_fixed_atoms(constraint: Section, atoms: Atoms) -> None:
    is_fixed = np.zeros((len(atoms), 3), bool)
    for section in constraint.get_sections("FIXED_ATOMS"):
        line = section.get_keyword("COMPONENTS_TO_FIX")
        axes = line.parse_choice({name: name for name in COMPONENTS}) if line else "XYZ"
        mask = np.array([axis in axes for axis in "XYZ"])
        if line and not _is_cell_aligned(atoms, axes):
            raise line.make_error(
                f"COMPONENTS_TO_FIX {axes} means fractional components, which are not Cartesian in this "
                "cell. Only Cartesian components can be fixed"
            )
        for line in section.get_keywords("LIST"):
            for indices in line.parse_values(
                lambda x: parse_atom_range(x, len(atoms)), max(len(line.values), 1)
            ):
                is_fixed[indices] |= mask
    if is_fixed.any():
        fix_coordinates(atoms, is_fixed)


def _count_remaining_steps(section: Section, last_step: int) -> int:
    line = section.get_keyword("STEP_START_VAL")
    return max(last_step - (line.parse_int(0) if line else 0), 0)


def _read_geo_opt(section: Section, options: dict[str, Any]) -> None:
    """The optimiser bounds only the maximum force on an atom, so the other criteria tighten that bound."""
    line = section.get_keyword("MAX_ITER")
    options["steps"] = _count_remaining_steps(section, line.parse_int(0) if line else DEFAULT_MAX_ITER)
    line = section.get_keyword("MAX_FORCE")
    bounds = [line.parse_float(FORCES) if line else RelaxationOptions.fmax]
    for name, units, factor in (
        ("RMS_FORCE", FORCES, np.sqrt(3)),  # the mean is over components
        ("MAX_DR", ATOMIC_LENGTHS, FORCE_CONSTANT),
        ("RMS_DR", ATOMIC_LENGTHS, FORCE_CONSTANT * np.sqrt(3)),
    ):
        if line := section.get_keyword(name):
            bounds.append(float(factor * line.parse_float(units)))
    options["fmax"] = min(bounds)


def _read_cell_opt(section: Section, atoms: Atoms, cell_symmetry: str) -> dict[str, Any]:
    if line := section.get_keyword("TYPE"):  # these two end in the same minimum
        line.parse_choice({"DIRECT_CELL_OPT": None, "GEO_OPT": None})
    pressure = DEFAULT_EXTERNAL_PRESSURE
    if line := section.get_keyword("EXTERNAL_PRESSURE"):
        is_tensor = sum(not value.startswith("[") for value in line.values) > 1
        pressure, *others = line.parse_floats(9 if is_tensor else 1, PRESSURES)
        if is_tensor and [pressure, *others] != (pressure * np.eye(3)).ravel().tolist():
            raise line.make_error("an anisotropic EXTERNAL_PRESSURE is not supported")
    line = section.get_keyword("PRESSURE_TOLERANCE")
    return {
        "relax_cell": True,
        "pressure": pressure,
        "stress_tolerance": line.parse_float(PRESSURES) if line else DEFAULT_PRESSURE_TOLERANCE,
        "cell_strain": _read_cell_strain(section, atoms, cell_symmetry),
    }


def _read_cell_strain(section: Section, atoms: Atoms, cell_symmetry: str) -> str:
    line = section.get_keyword("CONSTRAINT")
    fixed_axes = line.parse_choice({"NONE": ""} | {name: name for name in COMPONENTS[:-1]}) if line else ""
    if line and not _is_cell_aligned(atoms, fixed_axes):
        raise line.make_error(f"CONSTRAINT {fixed_axes} needs cell vectors along and normal to those axes")
    symmetry = cell_symmetry if section.parse_bool("KEEP_SYMMETRY") else "NONE"
    keeps_angles = section.parse_bool("KEEP_ANGLES") or symmetry == "ORTHORHOMBIC"
    if symmetry == "CUBIC":
        if fixed_axes:
            raise section.heading.make_error("CONSTRAINT conflicts with KEEP_SYMMETRY in a cubic cell")
        return "isotropic"
    if keeps_angles and not all(_is_cell_aligned(atoms, axis) for axis in "XY"):
        raise section.heading.make_error("KEEP_ANGLES is supported only for cell vectors along x, y and z")
    components = STRAIN_COMPONENTS[:3] if keeps_angles else STRAIN_COMPONENTS
    free_components = tuple(name for name in components if not set(name.upper()) & set(fixed_axes))
    return "full" if free_components == STRAIN_COMPONENTS else ",".join(free_components)


def _read_md(section: Section, options: dict[str, Any]) -> None:
    line = section.get_keyword("ENSEMBLE")
    options |= line.parse_choice(ENSEMBLES) if line else ENSEMBLES["NVE"]
    options["steps"] = line.parse_int(0) if (line := section.get_keyword("STEPS")) else DEFAULT_MD_STEPS
    if line := section.get_keyword("MAX_STEPS"):  # CP2K stops before the step of that number
        options["steps"] = min(options["steps"], _count_remaining_steps(section, line.parse_int(1) - 1))
    if line := section.get_keyword("TIMESTEP"):
        options["timestep"] = line.parse_float(TIMES)
    if line := section.get_keyword("TEMPERATURE"):
        options["temperature"] = line.parse_float(TEMPERATURES)
    if options["ensemble"] != "nve":
        _read_thermostat(section["THERMOSTAT"], options)
    else:
        section.drop_sections("THERMOSTAT")
    if options["ensemble"] == "npt":
        barostat = section["BAROSTAT"]
        line = barostat.get_keyword("PRESSURE")
        options["pressure"] = line.parse_float(PRESSURES) if line else 0.0
        options["barostat_time_constant"] = _read_time_constant(barostat)
    else:
        section.drop_sections("BAROSTAT")


def _read_thermostat(thermostat: Section, options: dict[str, Any]) -> None:
    line = thermostat.get_keyword("TYPE")
    is_nose_hoover = line.parse_choice({"NOSE": True, "CSVR": False}) if line else True
    if line and options["ensemble"] == "npt" and not is_nose_hoover:
        raise line.make_error("NPT_I and NPT_F are supported only with the thermostat NOSE")
    thermostat.drop_sections("CSVR" if is_nose_hoover else "NOSE")
    section = thermostat["NOSE" if is_nose_hoover else "CSVR"]
    options["time_constant"] = _read_time_constant(section)
    if is_nose_hoover:
        options["thermostat"] = "nose-hoover"
        if line := section.get_keyword("LENGTH"):
            options["chain_length"] = line.parse_int(1)


def _read_time_constant(section: Section) -> float:
    line = section.get_keyword("TIMECON")
    return line.parse_float(TIMES) if line else DEFAULT_TIMECON


def _read_rigid_body_limits(section: Section, atoms: Atoms) -> None:
    """Random velocities of free atoms have no drift or rotation, and later steps remove none."""
    has_velocities, has_fixed_atoms = atoms.has("momenta"), bool(atoms.constraints)
    if line := section.get_keyword("COMVEL_TOL"):
        speed = np.linalg.norm(atoms.get_momenta().sum(axis=0)) / atoms.get_masses().sum()
        if has_fixed_atoms or speed > line.parse_float(VELOCITIES):
            raise line.make_error("COMVEL_TOL is not supported with fixed atoms or velocities above it")
    line = section.get_keyword("ANGVEL_TOL")
    if line and not atoms.pbc.any() and (has_velocities or has_fixed_atoms):
        raise line.make_error("ANGVEL_TOL is not supported for a molecule with &VELOCITY or fixed atoms")
    line = section.get_keyword("ANGVEL_ZERO")
    if line and line.parse_bool() and has_fixed_atoms and not (atoms.pbc.any() or has_velocities):
        raise line.make_error("ANGVEL_ZERO is not supported for a molecule with fixed atoms")
