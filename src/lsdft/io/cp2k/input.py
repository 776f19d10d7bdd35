"""Translation of a CP2K input into a `JobInput`."""

from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from lsdft.errors import InputError
from lsdft.io.cp2k.admm import read_admm
from lsdft.io.cp2k.cdft import read_cdft
from lsdft.io.cp2k.electric_field import read_electric_field
from lsdft.io.cp2k.ignored_keywords import check_unread_entries
from lsdft.io.cp2k.kinds import list_core_potential_names, read_data_files, read_kinds, rename_uzh_potentials
from lsdft.io.cp2k.kpoints import read_kpoints
from lsdft.io.cp2k.motion import read_motion
from lsdft.io.cp2k.subsys import read_atoms, read_cell_symmetry, read_periodicity, read_velocities
from lsdft.io.cp2k.syntax import Section, parse_input
from lsdft.io.cp2k.units import CUTOFFS, TEMPERATURES
from lsdft.io.cp2k.xc import read_xc
from lsdft.io.text import parse_int
from lsdft.settings.job import JobInput
from lsdft.settings.kind_choices import KindChoice, assign_kind_choices
from lsdft.settings.options import Settings
from lsdft.system.core_treatment import ALL_ELECTRON_NAMES
from lsdft.system.kinds import Kind

RUN_TYPES = {
    **dict.fromkeys(("ENERGY", "WAVEFUNCTION_OPTIMIZATION", "WFN_OPT"), "energy"),
    "ENERGY_FORCE": "forces",
    **dict.fromkeys(("GEO_OPT", "GEOMETRY_OPTIMIZATION"), "relax"),
    **dict.fromkeys(("CELL_OPT", "CELL_OPTIMIZATION"), "relax_cell"),
    **dict.fromkeys(("MD", "MOLECULAR_DYNAMICS"), "md"),
}
PURIFICATIONS = {"SIGN": "sign", "SIGN_MATRIX": "sign", "TRS4": "trs4", "TC2": "sp2"}
POISSON_SOLVERS = {"PERIODIC": True, "MT": False, "WAVELET": None, "ANALYTIC": None}  # for periodic cells?

MIN_EPS_SCF = 1e-9
DEFAULT_EPS_EIGVAL = 1e-5


def read_cp2k_input(path: Path) -> JobInput:
    """Read the method before the atoms: an input for another method lacks the keywords that kinds need."""
    root, sources = parse_input(path)
    job_input = JobInput(sources=sources, name=path.stem)
    if line := root["GLOBAL"].get_keyword("PROGRAM_NAME", "PROGRAM"):
        line.parse_choice({"CP2K": None})
    if len(force_evals := root.get_sections("FORCE_EVAL")) > 1:
        raise force_evals[1].heading.make_error("more than one &FORCE_EVAL is not supported")
    force_eval = root["FORCE_EVAL"]
    if not force_eval:
        raise InputError(f"{path} has no &FORCE_EVAL, so it is not a CP2K input. Check the file.")
    if line := force_eval.get_keyword("METHOD"):
        line.parse_choice({"QS": None, "QUICKSTEP": None})
    dft, subsys, settings = force_eval["DFT"], force_eval["SUBSYS"], job_input.options["settings"]
    method = dft["QS"].get_keyword("METHOD")
    is_gapw = method and method.parse_choice({"GPW": False, "GAPW": True})
    run_type = line.parse_choice(RUN_TYPES) if (line := root["GLOBAL"].get_keyword("RUN_TYPE")) else "forces"
    if line := root["GLOBAL"].get_keyword("PROJECT", "PROJECT_NAME"):
        job_input.name = Path(line.parse_str()).name or job_input.name
    settings["forces"] = run_type == "forces"
    if line := force_eval.get_keyword("STRESS_TENSOR"):
        has_stress = line.parse_choice({"NONE": False, "ANALYTICAL": True, "NUMERICAL": True})
        settings["stress"] = has_stress and run_type != "energy"
    _read_dft(dft, read_periodicity(subsys["CELL"]), job_input, path)
    dft.get_keywords("BASIS_SET_FILE_NAME", "POTENTIAL_FILE_NAME")
    check_unread_entries(root, deferred=("FORCE_EVAL/SUBSYS", "FORCE_EVAL/DFT/QS/CDFT", "MOTION"))

    data_files = read_data_files(dft, path)
    sources += [file for files in data_files for file in files if file]
    job_input.atoms = atoms = read_atoms(root, path, job_input)
    rename_uzh_potentials(dft, subsys, data_files[1])
    kinds, hubbard_u = read_kinds(subsys, atoms, data_files, path, "admm_method" in settings)
    settings |= {"kinds": kinds, "basis": kinds[0].basis, "hubbard_u": hubbard_u}
    if kinds[0].admm:
        settings["admm"] = kinds[0].admm
    if hubbard_u:
        settings["hubbard_occupations"] = "elementwise"
        if line := dft.get_keyword("PLUS_U_METHOD"):
            line.parse_choice({"MULLIKEN": None})
    read_cdft(dft["QS"]["CDFT"], atoms, settings)
    if not job_input.is_multiplicity_fixed:
        _unfix_multiplicity(atoms, settings)
    gapw_names = [*ALL_ELECTRON_NAMES, *list_core_potential_names(subsys.get_sections("KIND"))]
    if method and is_gapw and any(not (x.ghost or x.pseudopotential in gapw_names) for x in kinds):
        raise method.make_error(
            "METHOD GAPW is not supported with pseudopotentials. Use GPW, or POTENTIAL ALL or ECP"
        )
    if job_input.eps_scf and dft["QS"].parse_bool("LS_SCF"):
        job_input.eps_scf *= _compute_mean_valence(atoms, kinds)  # CP2K's threshold is per electron
    read_velocities(subsys, atoms)
    read_motion(root["MOTION"], job_input, run_type, read_cell_symmetry(subsys["CELL"], atoms))
    if run_type == "md" and (line := root["GLOBAL"].get_keyword("SEED")):
        job_input.options["md"]["seed"] = line.parse_int(0)
    if ignored_text := check_unread_entries(root):
        job_input.notes.append(f"Ignored, as they only control CP2K's numerics or printing: {ignored_text}.")
    return job_input


def _read_dft(dft: Section, periodic: str, job_input: JobInput, path: Path) -> None:
    settings = job_input.options["settings"]
    settings |= read_xc(dft["XC"], periodic != "none", path)
    settings |= read_admm(dft, settings["xc"])
    settings |= read_kpoints(dft["KPOINTS"])
    _check_poisson(dft["POISSON"], periodic, path)
    if dft["EFIELD"]:
        settings["electric_field"] = read_electric_field(dft["EFIELD"])
    is_unrestricted = dft.parse_bool("UKS", "LSD", "UNRESTRICTED_KOHN_SHAM", "SPIN_POLARIZED")
    _read_electrons(dft, is_unrestricted, settings)
    job_input.spin = "unrestricted" if is_unrestricted else "restricted"
    line = dft.get_keyword("RELAX_MULTIPLICITY", "RELAX_MULTIP")
    job_input.is_multiplicity_fixed = not (is_unrestricted and line and line.parse_float() > 0)
    if dft["QS"].parse_bool("LS_SCF"):
        _read_linear_scaling(dft["LS_SCF"], job_input)
    else:
        _read_scf(dft["SCF"], job_input)
        _accept_restart_screening(dft, job_input)
        dft.drop_sections("LS_SCF")
    _read_smearing(dft, is_unrestricted, job_input)


def _accept_restart_screening(dft: Section, job_input: JobInput) -> None:
    """Screening on the initial density matrix is accurate in CP2K only if that is a converged one."""
    if not any(x.name == "SCF_GUESS" and "".join(x.values).upper() == "RESTART" for x in dft["SCF"].lines):
        return
    for exchange in dft["XC"].get_sections("HF"):
        for screening in (x for x in exchange.sections if x.heading.name == "SCREENING"):
            if (line := screening.get_keyword("SCREEN_ON_INITIAL_P")) and line.parse_bool():
                job_input.notes.append(
                    "SCREEN_ON_INITIAL_P is ignored: each step screens on its own density."
                )


def _check_poisson(poisson: Section, periodic: str, path: Path) -> None:
    solver = poisson.get_keyword("POISSON_SOLVER", "POISSON", "PSOLVER")
    if read_periodicity(poisson) != periodic:
        raise InputError(f"{path}: PERIODIC differs between &CELL and &POISSON. Give {periodic} in both.")
    if (solver.parse_choice(POISSON_SOLVERS) if solver else True) not in (None, periodic == "xyz"):
        raise InputError(f"{path}: POISSON_SOLVER does not suit PERIODIC {periodic.upper()}. Use ANALYTIC.")


def _read_electrons(dft: Section, is_unrestricted: bool, settings: dict[str, Any]) -> None:
    if line := dft["MGRID"].get_keyword("CUTOFF"):
        settings["cutoff"] = line.parse_float(CUTOFFS)
    if line := dft.get_keyword("CHARGE"):
        settings["charge"] = line.parse_int()
    if line := dft.get_keyword("MULTIPLICITY", "MULTIP"):
        settings["multiplicity"] = line.parse_int(0) or None
        if line.parse_int() > 1 and not is_unrestricted:
            if dft.parse_bool("ROKS", "RESTRICTED_OPEN_KOHN_SHAM"):
                raise line.make_error("ROKS is not supported. Use UKS")
            raise line.make_error(
                f"MULTIPLICITY {line.parse_int()} conflicts with a spin-restricted calculation, in which "
                "CP2K ignores it. Add UKS, or remove MULTIPLICITY"
            )


def _unfix_multiplicity(atoms: Atoms, settings: dict[str, Any]) -> None:
    """If the moment relaxes, MULTIPLICITY only sets that of the guess."""
    atoms.info |= {"relax_multiplicity": 1, "charge": settings.get("charge", 0)}
    if (moment := (settings.pop("multiplicity", None) or 1) - 1) and not atoms.has("initial_magmoms"):
        atoms.set_initial_magnetic_moments(np.full(len(atoms), moment / len(atoms)))


def _read_smearing(dft: Section, is_unrestricted: bool, job_input: JobInput) -> None:
    smear, settings = dft["SCF"]["SMEAR"], job_input.options["settings"]
    if not smear.is_enabled:
        smear.lines.clear()
        return
    method = smear.get_keyword("METHOD")
    if method is None or dft["QS"].parse_bool("LS_SCF"):
        raise smear.heading.make_error("&SMEAR needs METHOD FERMI_DIRAC, and no LS_SCF in &QS")
    method.parse_choice({"FERMI_DIRAC": None})
    line = smear.get_keyword("ELECTRONIC_TEMPERATURE", "ELEC_TEMP", "TELEC")
    settings["temperature"] = line.parse_float(TEMPERATURES) if line else 300.0
    moment = smear.get_keyword("FIXED_MAGNETIC_MOMENT")
    if is_unrestricted and moment and moment.parse_float() >= 0:
        settings["multiplicity"], job_input.is_multiplicity_fixed = moment.parse_float() + 1, True
    elif is_unrestricted:  # -1 keeps the electron counts of MULTIPLICITY
        job_input.is_multiplicity_fixed = moment is not None and moment.parse_float() == -1
    else:  # even for an odd number of electrons
        settings["multiplicity"] = 1
    if line := dft["SCF"].get_keyword("ADDED_MOS"):
        counts = line.parse_values(lambda token: parse_int(token, -1), 2 if len(line.values) > 1 else 1)
        if is_unrestricted and counts[-1] not in (0, counts[0]):
            raise line.make_error("different ADDED_MOS for the two spins are not supported with &SMEAR")
        if counts[0] > 0:  # -1 means all
            settings["added_states"] = counts[0]


def _read_scf(scf: Section, job_input: JobInput) -> None:
    """CP2K's EPS_SCF bounds a gradient, and the energy error is its square."""
    settings = job_input.options["settings"]
    if line := scf.get_keyword("EPS_SCF"):
        job_input.eps_scf = float(np.clip(min(line.parse_float(), 1.0) ** 2, MIN_EPS_SCF, Settings.eps_scf))
    _read_max_scf(scf, settings, minimum=0)
    if scf.parse_bool("IGNORE_CONVERGENCE_FAILURE"):
        settings["allow_unconverged"] = True
    # CP2K drops eigenvectors of the overlap only if it diagonalises without a Cholesky factor.
    is_ot = any(section.heading.name == "OT" and section.is_enabled for section in scf.sections)
    if not is_ot and (line := scf.get_keyword("CHOLESKY")) and line.parse_str().upper() == "OFF":
        line = scf.get_keyword("EPS_EIGVAL")
        settings["eps_overlap"] = (line.parse_float() or None) if line else DEFAULT_EPS_EIGVAL


def _read_linear_scaling(section: Section, job_input: JobInput) -> None:
    settings = job_input.options["settings"]
    line = section.get_keyword("PURIFICATION_METHOD")
    settings["solver"] = line.parse_choice(PURIFICATIONS) if line else "sign"
    if line := section.get_keyword("EPS_FILTER"):
        settings["eps_filter"] = line.parse_float()
    if line := section.get_keyword("EPS_SCF"):
        job_input.eps_scf = line.parse_float()
    _read_max_scf(section, settings, minimum=1)


def _read_max_scf(section: Section, settings: dict[str, Any], minimum: int) -> None:
    """MAX_SCF only raises the limit: SCF steps differ from CP2K's, and CP2K continues unconverged."""
    if line := section.get_keyword("MAX_SCF"):
        settings["max_scf"] = max(line.parse_int(minimum), Settings.max_scf)


def _compute_mean_valence(atoms: Atoms, kinds: tuple[KindChoice, ...]) -> float:
    choices, kind_of_atom = assign_kind_choices(atoms, kinds)
    valences = [Kind.load(element, Settings(), choice).pseudopotential.valence for element, choice in choices]
    return float(np.array(valences)[kind_of_atom].mean())
