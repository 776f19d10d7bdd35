"""The parts of a CP2K input that no reader used: those on an allow-list are ignored, and others rejected."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath

from lsdft.io.cp2k.syntax import FALSE, TRUE, Line, Section
from lsdft.io.cp2k.units import CUTOFFS, LENGTHS

# By section, the keywords and &sections that leave a converged result unchanged at any value.
IGNORED = {
    "": "&TEST &DEBUG &VIBRATIONAL_ANALYSIS",
    "GLOBAL": """BLACS_GRID BLACS_REPEATABLE PREFERRED_DIAG_LIBRARY PREFERRED_CHOLESKY_LIBRARY
        PREFERRED_DGEMM_LIBRARY PREFERRED_FFT_LIBRARY EPS_CHECK_DIAG ELPA_KERNEL ELPA_NEIGVEC_MIN ELPA_QR
        ELPA_QR_UNSAFE DLAF_NEIGVEC_MIN DLAF_CHOLESKY_N_MIN FFTW_WISDOM_FILE_NAME FFTW_PLAN_TYPE
        FFTW_ARRAYS_ALIGNED EXTENDED_FFT_LENGTHS FFT_POOL_SCRATCH_LIMIT ALLTOALL_SGL PRINT_LEVEL IOLEVEL
        OUTPUT_FILE_NAME WALLTIME WALLTI ECHO_INPUT ECHO_ALL_HOSTS ENABLE_MPI_IO TRACE TRACE_MASTER TRACE_MAX
        TRACE_ROUTINES FLUSH_SHOULD_FLUSH CALLGRAPH CALLGRAPH_FILE_NAME SEED SAVE_MEM &PRINT_ELPA &TIMINGS
        &REFERENCES &PROGRAM_RUN_INFO &FM &DBCSR &FM_DIAG_SETTINGS &GRID""",
    "FORCE_EVAL/DFT": """WFN_RESTART_FILE_NAME RESTART_FILE_NAME SUBCELLS SORT_BASIS AUTO_BASIS PLUS_U_METHOD
        SURF_DIP_DIR""",
    "FORCE_EVAL/DFT/QS": """MIN_PAIR_LIST_RADIUS PW_GRID PW_GRID_LAYOUT PW_GRID_BLOCKED EXTRAPOLATION
        INTERPOLATION WF_INTERPOLATION EXTRAPOLATION_ORDER MAP_CONSISTENT EPS_KG_ORB &DISTRIBUTION"""
    # GPW does not use these, and lsdft computes the all-electron limit that they approach in GAPW.
    """ EPSFIT EPS_FIT EPSISO EPS_ISO EPSRHO0 EPSVRHO0 EPS_VRHO0 EPSSVD EPS_SVD EPS_CPC LMAXN0 LMAXRHO0 LMAXN1
        LMAXRHO1 LADDN0 ALPHA0_H ALPHA0_HARD ALPHA0 QUADRATURE GAPW_1C_BASIS FORCE_PAW MAX_RAD_LOCAL""",
    "FORCE_EVAL/DFT/QS/CDFT": """STRENGTH ATOMIC_CHARGES REUSE_PRECOND PRECOND_FREQ MAX_REUSE PURGE_HISTORY
        PURGE_FREQ PURGE_OFFSET COUNTER IN_MEMORY &PROGRAM_RUN_INFO &DUMMY_ATOMS &BECKE_CONSTRAINT""",
    "FORCE_EVAL/DFT/QS/CDFT/OUTER_SCF": """OPTIMIZER BISECT_TRUST_COUNT DIIS_BUFFER_LENGTH
        EXTRAPOLATION_ORDER STEP_SIZE &CDFT_OPT""",
    # The shape and the radii are read where they have an effect.
    "FORCE_EVAL/DFT/QS/CDFT/HIRSHFELD_CONSTRAINT": """GAUSSIAN_SHAPE GAUSSIAN_RADIUS ATOMIC_RADII USE_BOHR
        PRINT_DENSITY ATOMS_MEMORY USE_ATOMIC_CUTOFF""",
    "FORCE_EVAL/DFT/MGRID": """NGRIDS PROGRESSION_FACTOR COMMENSURATE REALSPACE SKIP_LOAD_BALANCE_DISTRIBUTED
        &RS_GRID &INTERPOLATOR""",
    # EPS_EIGVAL and ADDED_MOS are read where they have an effect.
    "FORCE_EVAL/DFT/SCF": """EPS_SCF MAX_SCF IGNORE_CONVERGENCE_FAILURE MAX_ITER_LUMO MAX_ITER_LUMOS EPS_LUMO
        EPS_LUMOS EPS_SCF_HISTORY EPS_SCF_HIST MAX_DIIS MAX_DIIS_BUFFER_SIZE EPS_DIIS LEVEL_SHIFT LSHIFT
        CHOLESKY EPS_EIGVAL SCF_GUESS NROW_BLOCK NCOL_BLOCK ADDED_MOS &OT &DIAGONALIZATION &OUTER_SCF
        &MIXING""",
    "FORCE_EVAL/DFT/SCF/SMEAR": "EPS_FERMI_DIRAC WINDOW_SIZE",
    "FORCE_EVAL/DFT/LS_SCF": """LS_DIIS INI_DIIS MAX_DIIS NMIXING EPS_DIIS MIXING_FRACTION EPS_LANCZOS
        MAX_ITER_LANCZOS MU EXTRAPOLATION_ORDER S_PRECONDITIONER S_SQRT_METHOD S_SQRT_ORDER SIGN_SQRT_ORDER
        SUBMATRIX_SIGN_METHOD SIGN_ORDER SIGN_SYMMETRIC DYNAMIC_THRESHOLD NON_MONOTONIC MATRIX_CLUSTER_TYPE
        RESTART_WRITE RESTART_READ S_INVERSION REPORT_ALL_SPARSITIES PERFORM_MU_SCAN CHECK_S_INV &CURVY_STEPS
        &CHEBYSHEV &RHO_MIXING""",
    "FORCE_EVAL/DFT/KPOINTS": "SYMMETRY FULL_GRID VERBOSE EPS_GEO PARALLEL_GROUP_SIZE UNITS",
    "FORCE_EVAL/DFT/POISSON": "&MT &WAVELET &EWALD",
    "FORCE_EVAL/DFT/XC": "TAU_CUTOFF FUNCTIONAL_ROUTINE &XC_GRID",
    "FORCE_EVAL/DFT/XC/HF": "TREAT_LSD_IN_CORE &SCREENING &MEMORY &LOAD_BALANCE &HF_INFO &PERIODIC",
    "FORCE_EVAL/DFT/XC/HF/INTERACTION_POTENTIAL": "T_C_G_DATA",
    "FORCE_EVAL/DFT/XC/VDW_POTENTIAL/PAIR_POTENTIAL": "VERBOSE_OUTPUT D4_DEBUG REFERENCE_C9_TERM &PRINT_DFTD",
    "FORCE_EVAL/SUBSYS": "SEED &COLVAR &RNG_INIT",
    # Auxiliary basis sets are used only by unsupported methods.
    "FORCE_EVAL/SUBSYS/KIND": """LEBEDEV_GRID RADIAL_GRID HARD_EXP_RADIUS RHO0_EXP_RADIUS MAX_RAD_LOCAL
        BASIS_SET AUX_BASIS_SET AUXILIARY_BASIS_SET AUX_BASIS RI_AUX_BASIS_SET RI_MP2_BASIS_SET
        RI_RPA_BASIS_SET RI_AUX_BASIS LRI_BASIS_SET LRI_BASIS AUX_FIT_BASIS_SET AUXILIARY_FIT_BASIS_SET
        AUX_FIT_BASIS""",
    "FORCE_EVAL/SUBSYS/KIND/DFT_PLUS_U": """N U J ALPHA BETA J0 OCCUPATION U_RAMPING EPS_U_RAMPING
        INIT_U_RAMPING_EACH_SCF""",
    "FORCE_EVAL/SUBSYS/CELL": "&CELL_REF",
    "FORCE_EVAL/SUBSYS/TOPOLOGY": """CONN_FILE_NAME CONN_FILE MOL_CHECK PARA_RES MEMORY_PROGRESSION_FACTOR
        &DUMP_PDB &DUMP_PSF &GENERATE""",
    "MOTION/GEO_OPT": "OPTIMIZER MINIMIZER &BFGS &LBFGS &CG",
    "MOTION/CELL_OPT": "OPTIMIZER MINIMIZER &BFGS &LBFGS &CG",
    "MOTION/MD": "STEP_START_VAL TIME_START_VAL ECONS_START_VAL TEMP_KIND &AVERAGES",
    "MOTION/MD/THERMOSTAT/NOSE": "YOSHIDA MTS MULTIPLE_TIME_STEPS MULT_T_STEPS",
    "MOTION/MD/THERMOSTAT/CSVR": "&THERMOSTAT_ENERGY &RNG_INIT",
}


@dataclass(frozen=True)
class Interval:
    minimum: float
    maximum: float
    units: Mapping[str, float] | None = None

    def accepts(self, line: Line) -> bool:
        return self.minimum <= line.parse_float(self.units) <= self.maximum

    def __str__(self) -> str:
        if self.minimum == self.maximum:
            return f"{self.minimum:g}"
        return f"{self.minimum:g} or more" if self.maximum == math.inf else f"{self.maximum:g} or less"


@dataclass(frozen=True)
class Choice:
    """`names` are separated by spaces. A path is compared by its last part."""

    names: str

    def accepts(self, line: Line) -> bool:
        return len(line.values) == 1 and PurePath(line.parse_str()).name.upper() in self.names.upper().split()

    def __str__(self) -> str:
        return " or ".join(self.names.split()[:2])


OFF, ZERO, ONE = Choice(" ".join(FALSE)), Interval(0, 0), Interval(1, 1)

# By section, the keywords that are ignored only at these values, also within an ignored section. At its
# limit, a threshold changes CP2K's energy of a water molecule by less than 1e-4 Hartree.
CONDITIONS: dict[str, dict[str, Interval | Choice]] = {
    "FORCE_EVAL/DFT": {
        "ROKS RESTRICTED_OPEN_KOHN_SHAM SURFACE_DIPOLE_CORRECTION SURFACE_DIPOLE SURF_DIP": OFF,
        "EXCITATIONS": Choice("NONE"),
    },
    "FORCE_EVAL/DFT/QS": {
        "EPS_DEFAULT": Interval(0, 1e-7),
        "EPS_CORE_CHARGE": Interval(0, 1e-6),
        "EPS_RHO EPS_RHO_RSPACE EPS_RHO_GSPACE": Interval(0, 1e-5),
        "EPS_PGF_ORB EPS_PPNL EPS_FILTER_MATRIX": Interval(0, 1e-4),
        "EPS_GVG_RSPACE EPS_GVG": Interval(0, 1e-3),
        "EPS_PPL": Interval(0, 1e-2),
        "CORE_PPL": Choice("ANALYTIC"),
        "KG_METHOD ALMO_SCF TRANSPORT": OFF,
    },
    "FORCE_EVAL/DFT/QS/CDFT/ATOM_GROUP": {"FRAGMENT_CONSTRAINT": OFF},
    "FORCE_EVAL/DFT/QS/CDFT/HIRSHFELD_CONSTRAINT": {"EPS_CUTOFF ATOMIC_CUTOFF": Interval(0, 1e-10)},
    "FORCE_EVAL/DFT/MGRID": {"REL_CUTOFF RELATIVE_CUTOFF": Interval(30, math.inf, CUTOFFS)},
    "FORCE_EVAL/DFT/SCF": {"MAX_SCF_HISTORY MAX_SCF_HIST": ZERO},
    "FORCE_EVAL/DFT/SCF/OT": {"ENERGIES NONDIAG_ENERGY": OFF},
    "FORCE_EVAL/DFT/SCF/OUTER_SCF": {"TYPE": Choice("NONE")},
    "FORCE_EVAL/DFT/SCF/DIAGONALIZATION": {"ALGORITHM": Choice("STANDARD OT LANCZOS DAVIDSON")},
    "FORCE_EVAL/DFT/LS_SCF": {
        "FIXED_MU SINGLE_PRECISION_MATRICES": OFF,
        "SIGN_METHOD": Choice("NEWTONSCHULZ PROOT"),
    },
    "FORCE_EVAL/DFT/POISSON/MT": {"ALPHA": Interval(7, math.inf)},
    "FORCE_EVAL/DFT/XC": {
        "DENSITY_CUTOFF GRADIENT_CUTOFF": Interval(0, 1e-5),
        "DENSITY_SMOOTH_CUTOFF_RANGE": ZERO,
    },
    "FORCE_EVAL/DFT/XC/XC_GRID": {"XC_SMOOTH_RHO": Choice("NONE"), "XC_DERIV": Choice("PW")},
    "FORCE_EVAL/DFT/XC/XC_FUNCTIONAL/*": {
        "A1": Interval(1.05151, 1.05151),
        "A2": Interval(1.43169, 1.43169),
        "GAMMA": Interval(0.006, 0.006),
    },
    "FORCE_EVAL/DFT/XC/HF/SCREENING": {
        "EPS_SCHWARZ EPS_SCHWARZ_FORCES": Interval(0, 1e-5),
        "SCREEN_ON_INITIAL_P": OFF,
    },
    "FORCE_EVAL/DFT/XC/HF/MEMORY": {"EPS_STORAGE_SCALING EPS_STORAGE": Interval(0, 1)},
    "FORCE_EVAL/DFT/XC/HF/PERIODIC": {"NUMBER_OF_SHELLS": Interval(-1, -1)},
    "FORCE_EVAL/DFT/XC/VDW_POTENTIAL/PAIR_POTENTIAL": {
        "FACTOR_S9_TERM": ONE,
        "D4_REFERENCE_CODE": Choice(" ".join(TRUE)),
        "D4_CN_CUTOFF": Interval(10 * LENGTHS["BOHR"], math.inf, LENGTHS),
        "LONG_RANGE_CORRECTION SHORT_RANGE_CORRECTION MOLECULE_CORRECTION": OFF,
        "PARAMETER_FILE_NAME": Choice("dftd3.dat"),
        "EPS_CN": Interval(0, 0.1),
    },
    "FORCE_EVAL/SUBSYS/KIND": {
        "MONOVALENT FLOATING_BASIS_CENTER": OFF,
        "CORE_CORRECTION": ZERO,
    },
    "FORCE_EVAL/SUBSYS/TOPOLOGY/GENERATE": {"REORDER": OFF},
    "MOTION/GEO_OPT": {"TYPE": Choice("MINIMIZATION"), "KEEP_SPACE_GROUP": OFF},
    "MOTION/CELL_OPT": {"KEEP_SPACE_GROUP": OFF},
    "MOTION/MD": {
        "TEMP_TOL TEMP_TO TEMPERATURE_TOLERANCE": ZERO,
        "ANNEALING ANNEALING_CELL": ONE,
        "INITIALIZATION_METHOD": Choice("DEFAULT"),
    },
    "MOTION/MD/BAROSTAT": {"TEMP_TOL": ZERO, "VIRIAL": Choice("XYZ")},
    "MOTION/MD/THERMOSTAT": {"REGION": Choice("GLOBAL")},
}


def check_unread_entries(section: Section, path: str = "", deferred: tuple[str, ...] = ()) -> str:
    """Describe what is ignored in the section at `path`, and raise `InputError` for other unread input.

    The sections at the paths in `deferred` are skipped.
    """
    ignored_by_path: dict[str, dict[str, None]] = {}
    errors = []
    for parent, line, name, is_ignored in _iterate_unread_entries(section, path, deferred):
        condition = _get_condition(parent, name)
        if condition.accepts(line) if condition else is_ignored:
            ignored_by_path.setdefault(parent.rpartition("/")[2] or "the top level", {})[name[:40]] = None
        else:
            hint = f"Remove it, or give {condition}" if condition else "Check the spelling, or remove it"
            errors.append((line, f"{name[:40]} in {parent or 'the top level'}", hint))
    if errors:
        line, description, hint = errors[0]
        if others := ", ".join(dict.fromkeys(name for _, name, _ in errors[1:8])):
            hint += f". The same applies to {others}"
        raise line.make_error(f"{description} is not supported, and could change the result. {hint}")
    return "; ".join(f"{' '.join(names)} in {parent}" for parent, names in ignored_by_path.items())


def _get_condition(path: str, name: str) -> Interval | Choice | None:
    conditions = CONDITIONS.get(path) or CONDITIONS.get(f"{path.rpartition('/')[0]}/*", {})
    return next((condition for names, condition in conditions.items() if name in names.split()), None)


def _iterate_unread_entries(
    section: Section, path: str, deferred: tuple[str, ...]
) -> Iterator[tuple[str, Line, str, bool]]:
    """Yield each entry's section path, line and name, and whether it is ignored at any value."""
    ignored_names = [*IGNORED.get(path, "").split(), "&PRINT"]
    yield from ((path, x, x.name, x.name in ignored_names) for x in section.lines if not x.is_used)
    for child in section.sections:
        name, child_path = f"&{child.heading.name}", f"{path}/{child.heading.name}".lstrip("/")
        if child_path in deferred:
            continue
        if child.heading.is_used:
            yield from _iterate_unread_entries(child, child_path, deferred)
            continue
        yield path, child.heading, name, name in ignored_names or not child.is_enabled
        for line in child.lines if child.is_enabled else ():
            if not line.is_used and _get_condition(child_path, line.name):
                yield child_path, line, line.name, False
