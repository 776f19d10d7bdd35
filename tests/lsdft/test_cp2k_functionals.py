"""CP2K's &XC_FUNCTIONAL sections. scripts/make_functional_reference.py stores CP2K's energies."""

import json
from pathlib import Path

import pytest

from lsdft.calculation import Calculation
from lsdft.errors import InputError
from lsdft.io.inputs import read_job

REFERENCE = json.loads((Path(__file__).parent / "data" / "cp2k-functionals.json").read_text())
TRUNCATED = "&INTERACTION_POTENTIAL;POTENTIAL_TYPE TRUNCATED;CUTOFF_RADIUS 1.9;&END"


@pytest.fixture
def read_input(tmp_path, monkeypatch):
    def read_functional(
        functional, spin="", fraction=None, device="cpu", atoms=REFERENCE["cases"][0]["atoms"]
    ):
        if fraction is not None:
            functional += f";&END;&HF;FRACTION {fraction};{TRUNCATED}"
        text = REFERENCE["template"].format(functional=functional, spin=spin, atoms=atoms)
        (tmp_path / "in.inp").write_text(text.replace(";", "\n"))
        return read_job(tmp_path / "in.inp", None, "run", {"settings": {"device": device}})

    monkeypatch.delenv("CP2K_DATA_DIR", raising=False)
    return read_functional


@pytest.mark.parametrize(
    "functional, fraction, xc",
    [
        ("BP", None, "bp"),
        ("OLYP", None, "olyp"),
        ("TPSS;&TPSS;&END", None, "tpss"),
        ("PBE;&PBE;PARAMETRIZATION REVPBE;&END", None, "revpbe"),
        ("NO_SHORTCUT;&BECKE88;&END;&LYP T;&END;&PBE OFF;&END", None, "blyp"),
        (";&XALPHA;&END;&VWN;&END", None, "svwn5"),
        (";&MGGA_C_R2SCAN;&END;&MGGA_X_R2SCAN;&END", None, "r2scan"),
        (";&GGA_X_RPBE;&END;&PBE;SCALE_X 0;&END", None, "rpbe"),
        (";&OPTX;A1 1.05151;SCALE_X 0.5;&END", None, "0.5*gga_x_optx"),
        ("B3LYP", 0.2, "b3lyp5"),
        (";&HYB_MGGA_XC_TPSSH;&END", 0.1, "tpssh"),
        ("PBE;&PBE;SCALE_X 0.6;&END", 0.4, "gga_c_pbe+0.6*gga_x_pbe+0.4*hf"),
    ],
)
def test_sections_are_read(read_input, functional, fraction, xc):
    assert read_input(functional, fraction=fraction).settings.xc == xc


@pytest.mark.parametrize(
    "functional, fraction, message",
    [
        ("BEEFVDW", None, "BEEFVDW is not supported"),
        (";&BECKE88_LR_ADIABATIC;&END", None, "&BECKE88_LR_ADIABATIC is not supported"),
        ("PBE;&LYP;&END", None, "&LYP in"),
        ("BLYP;&LYP OFF;&END", None, "turning &LYP off"),
        (";&PZ81;PARAMETRIZATION DMC;&END", None, "DMC is not supported"),
        (";&GGA_X_PBE;_KAPPA 0.9;&END", None, "_KAPPA"),
        (";&OPTX;A1 1.0;&END", None, "A1"),
        (";&LYP;SCALE_X 0.5;&END", None, "SCALE_X"),
        (";&GGA_X_NOTHING;&END", None, r"in\.inp.*gga_x_nothing"),
        (";&HYB_GGA_XC_B3LYP;&END", None, "FRACTION 0.2 of exact exchange in &HF, and 0 is"),
        ("PBE0;&PBE;SCALE_X 0.6;&END", 0.25, "sets SCALE_X to 0.75"),
        ("PBE", 1.5, "fraction 1.5"),
    ],
)
def test_other_sections_are_rejected(read_input, functional, fraction, message):
    with pytest.raises(InputError, match=message):
        read_input(functional, fraction=fraction)


HSE06 = ";&PBE;SCALE_X 0;&END;&XWPBE;SCALE_X -0.25;SCALE_X0 1;OMEGA 0.11;&END"
SHORT_RANGE = "FRACTION 0.25;&INTERACTION_POTENTIAL;POTENTIAL_TYPE SHORTRANGE;OMEGA 0.11"
MIXED = "&INTERACTION_POTENTIAL;POTENTIAL_TYPE MIX_CL{};OMEGA {};SCALE_COULOMB {};SCALE_LONGRANGE {}"
CAM, RADIUS = MIXED.format("_TRUNC", 0.33, 0.19, 0.46), ";CUTOFF_RADIUS 2.1"


@pytest.mark.parametrize(
    "functional, exchange, xc, radius",
    [
        (HSE06, SHORT_RANGE, "hse06cp2k", None),
        (";&HYB_GGA_XC_HSE06;&END", SHORT_RANGE, "hse06", None),
        (";&HYB_GGA_XC_HSE06;&END", MIXED.format("", 0.11, 0.25, -0.25), "hse06", None),
        (";&HYB_GGA_XC_CAM_B3LYP;&END", CAM + RADIUS, "camb3lyp", 2.1),
        (";&HYB_GGA_XC_CAM_B3LYP;_OMEGA 0.33;_ALPHA 0.65;&END", CAM + RADIUS, "camb3lyp", 2.1),
        (
            ";&BECKE88;SCALE_X 0.81;&END;&BECKE88_LR;SCALE_X -0.46;OMEGA 0.33;&END;&LYP;SCALE_C 0.81;&END;"
            "&VWN;SCALE_C 0.19;&END",
            *(CAM + RADIUS, "camb3lyp", 2.1),
        ),
        (";&HYB_GGA_XC_WB97X;&END", MIXED.format("_TRUNC", 0.3, 0.157706, 0.842294) + RADIUS, "wb97x", 2.1),
        (
            ";&HYB_GGA_XC_LC_WPBE;_OMEGA 0.25;&END",
            *(MIXED.format("_TRUNC", 0.25, 0, 1) + RADIUS, "hyb_gga_xc_lc_wpbe(0.25)", 2.1),
        ),
        (
            ";&PBE;SCALE_X 0.75;&END;&PBE_HOLE_T_C_LR;SCALE_X 0.25;CUTOFF_RADIUS 2.1;&END",
            "FRACTION 0.25;&INTERACTION_POTENTIAL;POTENTIAL_TYPE TRUNCATED" + RADIUS,
            *("gga_c_pbe+0.75*gga_x_pbe+0.25*gga_x_pbe_tail(2.1)+0.25*hf", 2.1),
        ),
    ],
)
def test_range_separated_hybrids_are_read(read_input, functional, exchange, xc, radius):
    if "_OMEGA" in functional:
        pytest.importorskip("pyscf")
    settings = read_input(f"{functional};&END;&HF;{exchange};&END").settings
    assert (settings.xc, settings.truncation_radius) == (xc, radius)


@pytest.mark.parametrize(
    "functional, exchange, message",
    [
        (
            ";&HYB_GGA_XC_HSE06;&END",
            SHORT_RANGE.replace("0.11", "0.2"),
            r"OMEGA 0\.11 in &HF, and .* 0\.2 is",
        ),
        ("PBE0", SHORT_RANGE, "has the FRACTION 0.25 of exact exchange"),
        (";&HYB_GGA_XC_CAM_B3LYP;&END", CAM.replace("_TRUNC", ""), "needs POTENTIAL_TYPE MIX_CL_TRUNC"),
        ("NONE", SHORT_RANGE.replace("SHORT", "LONG"), "needs POTENTIAL_TYPE MIX_CL_TRUNC"),
        (HSE06, SHORT_RANGE.replace("SHORTRANGE", "MIX_LG"), "MIX_LG is not supported"),
        (HSE06, SHORT_RANGE.removesuffix(";OMEGA 0.11"), "needs a positive OMEGA"),
    ],
)
def test_inconsistent_operators_are_rejected(read_input, functional, exchange, message):
    with pytest.raises(InputError, match=message):
        read_input(f"{functional};&END;&HF;{exchange};&END")


@pytest.mark.slow
@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["functional"])
def test_energies_match_cp2k(read_input, device, case):
    if "HCTH" in case["functional"]:
        pytest.importorskip("pyscf")
    job = read_input(case["functional"], case["spin"], device=device.name, atoms=case["atoms"])
    tolerance = 1e-5 if "&HF" in case["functional"] else 3e-6
    assert Calculation(job.atoms, job.settings).run().energy == pytest.approx(case["energy"], abs=tolerance)
