"""Store CP2K's energies of a small molecule with each of its own functional sections, and some of libxc's.

Run `python scripts/make_functional_reference.py CP2K_COMMAND` with CP2K_DATA_DIR set.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

OUTPUT_PATH = Path(__file__).parents[1] / "tests" / "lsdft" / "data" / "cp2k-functionals.json"
# Semicolons stand for line ends.
TEMPLATE = (
    "&FORCE_EVAL;&DFT;BASIS_SET_FILE_NAME BASIS_MOLOPT_UZH;BASIS_SET_FILE_NAME GTH_BASIS_SETS;"
    "POTENTIAL_FILE_NAME POTENTIAL_UZH;{spin};&QS;EPS_DEFAULT 1e-11;&END;"
    "&MGRID;CUTOFF 350;REL_CUTOFF 70;&END;&SCF;EPS_SCF 1e-6;&END;"
    "&XC;&XC_FUNCTIONAL {functional};&END;&END;&END;"
    "&SUBSYS;&CELL;ABC 5 4.5 4.5;&END;{atoms};&END;&END;"
)
SILYLENE = (
    "&COORD;Si 0 0 0;H 1.1 0.9 0.1;H -1.1 0.9 0.3;&END;"
    "&KIND DEFAULT;BASIS_SET DZVP-MOLOPT-PBE-GTH-q1;POTENTIAL GTH-PBE-q1;&END;"
    "&KIND Si;BASIS_SET SZV-GTH-q4;POTENTIAL GTH-SCAN-q4;&END"
)
# CP2K's exact exchange needs a compact basis to be affordable.
WATER = (
    "&COORD;O 0 0 0;H 0.8 0.6 0.1;H -0.7 0.6 0.2;&END;&KIND H;BASIS_SET SZV-GTH-q1;POTENTIAL GTH-PBE-q1;&END;"
    "&KIND O;BASIS_SET SZV-GTH-q6;POTENTIAL GTH-PBE-q6;&END"
)
TRIPLET = "UKS;MULTIPLICITY 3"
EXCHANGE = "&END;&HF;&SCREENING;EPS_SCHWARZ 1e-8;&END;&INTERACTION_POTENTIAL;POTENTIAL_TYPE "
CASES = [
    ("BP", ""),
    ("OLYP", TRIPLET),
    ("TPSS", ""),
    (";&MGGA_X_R2SCAN;&END;&MGGA_C_R2SCAN;&END", TRIPLET),
    ("PBE;&PBE;PARAMETRIZATION PBESOL;&END", ""),
    (";&XALPHA;XA 0.7;&END;&PW92;SCALE 0.5;&END", ""),
    (";&XALPHA;&END;&LDA_C_PZ;SCALE 0.5;&END;&VWN;FUNCTIONAL_TYPE VWN3;SCALE_C 0.4;&END", TRIPLET),
    (";&HCTH;PARAMETER_SET 407;&END", ""),
    (";&XWPBE;SCALE_X -0.5;SCALE_X0 1.2;OMEGA 0.2;&END", TRIPLET),
    (";&BECKE88_LR;OMEGA 0.33;SCALE_X 0.5;&END;&BECKE88;SCALE_X 0.5;&END", TRIPLET),
    (";&PBE;SCALE_X 0.75;&END;&PBE_HOLE_T_C_LR;CUTOFF_RADIUS 1.5;&END", TRIPLET),
    (
        ";&HYB_GGA_XC_CAM_B3LYP;&END;" + EXCHANGE + "MIX_CL_TRUNC;OMEGA 0.33;SCALE_COULOMB 0.19;"
        "SCALE_LONGRANGE 0.46;CUTOFF_RADIUS 2.2;&END",
        "",
    ),
    (
        ";&PBE;SCALE_X 0;&END;&XWPBE;SCALE_X -0.25;SCALE_X0 1;OMEGA 0.11;&END;"
        + EXCHANGE
        + "SHORTRANGE;OMEGA 0.11;&END;FRACTION 0.25",
        "",
    ),
]


def run_cp2k(command: list[str], text: str) -> float:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "in.inp").write_text(text.replace(";", "\n"))
        output = subprocess.check_output([*command, "-i", "in.inp"], cwd=directory, text=True)
    return float(re.findall(r"ENERGY\| Total FORCE_EVAL.* (\S+)", output)[-1])


def main() -> None:
    cases = [{"functional": x, "spin": spin, "atoms": WATER if "&HF" in x else SILYLENE} for x, spin in CASES]
    records = []
    for case in cases:
        records.append(case | {"energy": run_cp2k(sys.argv[1:], TEMPLATE.format(**case))})
        print(records[-1], flush=True)
    OUTPUT_PATH.write_text(json.dumps({"template": TEMPLATE, "cases": records}, indent=1) + "\n")


if __name__ == "__main__":
    main()
