"""Store CP2K's energies and forces for the variants of ADMM: make_admm_reference.py CP2K_COMMAND"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

DATA_DIRECTORY = Path(__file__).parents[1] / "tests" / "lsdft" / "data"
CONSTRAINED = {"METHOD": "CHARGE_CONSTRAINED_PROJECTION"}
# The variables of admm.inp.
CASES = {
    "admm2": {},
    "admm1 with CP2K's defaults": {"PURIFICATION": "MO_DIAG", "CORRECTION": "DEFAULT"},
    "admmq with B88": CONSTRAINED | {"CORRECTION": "BECKE88X"},
    "admmp with OPTX": {"SCALING": "MERLOT", "CORRECTION": "OPTX"},
    "no correction": {"CORRECTION": "NONE", "OXYGEN_BASIS": "admm-dzp-q6"},
    "hse06": {"HSE": 1, "PBE_EXCHANGE": 0, "CORRECTION": "DEFAULT"},
    "admms of a cation": CONSTRAINED | {"SCALING": "MERLOT", "CHARGE": 1},
}


def run_case(command: str, variables: dict[str, object], directory: str) -> dict[str, object]:
    header = "".join(f"@SET {name} {value}\n" for name, value in variables.items())
    Path(directory, "input.inp").write_text(header + (DATA_DIRECTORY / "admm.inp").read_text())
    log = subprocess.check_output([command, "-i", "input.inp"], cwd=directory, text=True)
    forces = re.findall(r"(?m)^ FORCES\| +\d+ +(\S+) +(\S+) +(\S+) +\S+$", log)
    return {
        "source": re.findall(r"CP2K version [0-9.]+", log)[0],
        "header": header,
        "energy": round(float(re.findall(r"(?m)ENERGY\| Total FORCE_EVAL.* (\S+)$", log)[-1]), 8),
        "forces": [[round(float(x), 7) for x in row] for row in forces],
    }


if __name__ == "__main__":
    lines = []
    for case, case_variables in CASES.items():
        with tempfile.TemporaryDirectory() as temporary:
            lines.append(
                f"{json.dumps(case)}: {json.dumps(run_case(sys.argv[1], case_variables, temporary))}"
            )
        print(lines[-1], flush=True)
    (DATA_DIRECTORY / "admm-cp2k.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
