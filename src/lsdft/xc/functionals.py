"""Exchange-correlation functionals by name: weighted sums of semilocal components and exact exchange."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from blocksparse.backend import get_array_device
from lsdft.errors import InputError
from lsdft.xc.exchange_mixing import ExchangeMixing
from lsdft.xc.libxc import evaluate_libxc, find_libxc_functional, get_family
from lsdft.xc.native import NATIVE_NAMES, Components, build_program, split_parameter
from lsdft.xc.separated_exchange import DEFAULT_PARAMETERS, SEPARATED_FACTORS

type XCResult = tuple[Any, list[Any], list[Any], list[Any]]  # arrays of the arguments' type

MIN_DENSITY = 1e-10  # lower densities count as vacuum
MAX_WEIGHT = 100.0
MIN_PARAMETER, MAX_PARAMETER = 0.01, 100.0  # of a range parameter that is not zero
MAX_LONG_RANGE = 1.2  # rCAM-B3LYP has 1.13

DEFINITIONS = {
    "lda": "lda_xc_teter93",
    "svwn5": "lda_x+lda_c_vwn",
    "pw92": "lda_x+lda_c_pw",
    "pz81": "lda_x+lda_c_pz",
    "pbe": "gga_x_pbe+gga_c_pbe",
    "pbesol": "gga_x_pbe_sol+gga_c_pbe_sol",
    "revpbe": "gga_x_pbe_r+gga_c_pbe",
    "rpbe": "gga_x_rpbe+gga_c_pbe",
    "pw91": "gga_x_pw91+gga_c_pw91",
    "blyp": "gga_x_b88+gga_c_lyp",
    "olyp": "gga_x_optx+gga_c_lyp",
    "bp86": "gga_x_b88+gga_c_p86",
    "bp": "gga_x_b88+gga_c_p86_ft",  # CP2K's BP86, in which one constant is not rounded
    "tpss": "mgga_x_tpss+mgga_c_tpss",
    "revtpss": "mgga_x_revtpss+mgga_c_revtpss",
    "scan": "mgga_x_scan+mgga_c_scan",
    "rscan": "mgga_x_rscan+mgga_c_rscan",
    "r2scan": "mgga_x_r2scan+mgga_c_r2scan",
    "m06l": "mgga_x_m06_l+mgga_c_m06_l",
    "hf": "hf",
    # Adamo and Barone, J. Chem. Phys. 110, 6158 (1999)
    "pbe0": "0.25*hf+0.75*gga_x_pbe+gga_c_pbe",
    # Stephens, Devlin, Chabalowski and Frisch, J. Phys. Chem. 98, 11623 (1994)
    "b3lyp": "0.2*hf+0.08*lda_x+0.72*gga_x_b88+0.19*lda_c_vwn_rpa+0.81*gga_c_lyp",
    "b3lyp5": "0.2*hf+0.08*lda_x+0.72*gga_x_b88+0.19*lda_c_vwn+0.81*gga_c_lyp",
    "tpssh": "0.1*hf+0.9*mgga_x_tpss+mgga_c_tpss",
    "r2scan0": "0.25*hf+0.75*mgga_x_r2scan+mgga_c_r2scan",
    "m06": "hyb_mgga_x_m06+mgga_c_m06",
    "m062x": "hyb_mgga_x_m06_2x+mgga_c_m06_2x",
    # Krukau, Vydrov, Izmaylov and Scuseria, J. Chem. Phys. 125, 224106 (2006)
    "hse06": "0.25*sr_hf(0.11)+gga_x_wpbeh(0.0)+-0.25*gga_x_wpbeh(0.11)+gga_c_pbe",
    "hse06cp2k": "0.25*sr_hf(0.11)+gga_x_xwpbe(0.0)+-0.25*gga_x_xwpbe(0.11)+gga_c_pbe",
    "hse03": "hyb_gga_xc_hse03",
    "hsesol": "hyb_gga_xc_hse_sol",
    # Yanai, Tew and Handy, Chem. Phys. Lett. 393, 51 (2004)
    "camb3lyp": "0.65*hf+-0.46*sr_hf(0.33)+0.35*gga_x_b88+0.46*gga_x_ityh(0.33)"
    "+0.19*lda_c_vwn+0.81*gga_c_lyp",
    "wb97x": "hf+-0.842294*sr_hf(0.3)+gga_x_wb97x(0.3)+gga_c_wb97x",
    "wb97": "hyb_gga_xc_wb97",
    "lcwpbe": "hyb_gga_xc_lc_wpbe",
}
# Common names of functionals that need more than semilocal and exact exchange terms
UNSUPPORTED_NAMES = {
    r"w?b97[xm]v|r?vv10|\w+vv10": "non-local VV10 correlation",
    r"\w*2g?p?plyp\w*|(rev)?d[os]d\w+|xyg\w+|pwpb95|pbe(02|0dh|qidh)|wb97[xm]2": "MP2 correlation",
    r"wb97xd": "the dispersion correction of Chai and Head-Gordon",
}
# libxc's names for sums of built-in components
LIBXC_SUMS = {
    "hyb_gga_xc_pbeh": "pbe0",
    "hyb_gga_xc_b3lyp": "b3lyp",
    "hyb_gga_xc_b3lyp5": "b3lyp5",
    "hyb_mgga_xc_tpssh": "tpssh",
    "hyb_mgga_xc_r2scan0": "r2scan0",
    "hyb_gga_xc_hse06": "hse06",
    "hyb_gga_xc_cam_b3lyp": "camb3lyp",
    "hyb_gga_xc_wb97x": "wb97x",
}
# The grid errors of these in a bond are those of the free atom.
SMOOTH_COMPONENTS = re.compile(
    r"(lda_\w+|gga_[xc]_(r?pbe(_r|_sol|_tail)?|pw91|wpbeh|xwpbe)|mgga_[xc]_(tpss|r2scan))(\(.*)?"
)
NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?"
TERM = re.compile(
    rf"(?:(-?{NUMBER})\*)?((?:[sl]r_)?hf|(?:hyb_)?(?:lda|gga|mgga)_\w+)(?:\(({NUMBER})\))?", re.ASCII
)


@dataclass(frozen=True)
class Functional:
    """The sum of semilocal `components` and the Fock exchange of `exchange_mixing`.

    `name` is canonical: all spellings of a functional have the same one, and `get_functional` accepts it.
    """

    name: str
    components: Components
    exchange_mixing: ExchangeMixing

    @property
    def exact_exchange(self) -> float:
        """The largest fraction of exact exchange at any distance."""
        return max(self.exchange_mixing.short_range, self.exchange_mixing.long_range)

    @property
    def has_semilocal_part(self) -> bool:
        return bool(self.components)

    @property
    def uses_gradient(self) -> bool:
        return any(get_family(name) != "lda" for name, _ in self.components)

    @property
    def uses_tau(self) -> bool:
        return any(get_family(name) == "mgga" for name, _ in self.components)

    @property
    def grid_error_factor(self) -> float:
        """The ratio of its grid error in a bond to that in the free atom."""
        return 1.0 if all(SMOOTH_COMPONENTS.fullmatch(name) for name, _ in self.components) else 10.0

    def evaluate_xc(
        self, xp: Any, densities: Sequence[Any], sigmas: Sequence[Any], taus: Sequence[Any]
    ) -> XCResult:
        """Return the semilocal energy per volume, and its derivatives `vrho`, `vsigma` and `vtau`.

        All are arrays of `xp` with one shape. `densities` are those of the spin channels, and positive.
        `sigmas` are |grad density|^2 of each channel and, with two channels, of their sum. `taus` are
        1/2 sum_i f_i |grad psi_i|^2 of each channel, and may have any value. Each list of derivatives
        matches its argument, and is empty if the functional does not use that.
        """
        sigmas, taus = sigmas if self.uses_gradient else (), taus if self.uses_tau else ()
        inputs, first_tau = [*densities, *sigmas, *taus], len(densities) + len(sigmas)
        native = tuple(x for x in self.components if split_parameter(x[0])[0] in NATIVE_NAMES)
        results = build_program(native, len(densities), len(sigmas), len(taus)).evaluate(xp, inputs)
        if others := [component for component in self.components if component not in native]:
            device = get_array_device(inputs[0])
            rows = device.to_host(xp.stack(inputs)).reshape(len(inputs), -1)
            total = device.asarray(
                sum(weight * evaluate_libxc(x, len(densities), rows) for x, weight in others)
            )
            for result, row in zip(results, total, strict=True):
                result += row.reshape(result.shape)
        energy, *derivatives = results
        return (
            energy,
            derivatives[: len(densities)],
            derivatives[len(densities) : first_tau],
            derivatives[first_tau:],
        )


def _resolve_component(name: str, parameter: float | None) -> str:
    """Return the canonical spelling of a component with a range `parameter`."""
    if parameter and not MIN_PARAMETER <= parameter <= MAX_PARAMETER:
        raise InputError(
            f"The range parameter of {name} in xc is {parameter:g}, and must be from {MIN_PARAMETER:g} to "
            f"{MAX_PARAMETER:g}."
        )
    if name in SEPARATED_FACTORS or name in ("sr_hf", "lr_hf"):
        parameter = DEFAULT_PARAMETERS.get(name) if parameter is None else parameter
        if parameter is None or (parameter == 0 and name == "gga_x_pbe_tail"):
            raise InputError(f"{name} in xc needs a range parameter, as in {name}(0.3).")
        return f"{name}({parameter!r})"
    if parameter is None and name in {"hf", *NATIVE_NAMES, *LIBXC_SUMS}:
        return name
    if name == "hf" or name in NATIVE_NAMES:
        raise InputError(f"{name} in xc has no range parameter. Remove ({parameter:g}).")
    return find_libxc_functional(name if parameter is None else f"{name}({parameter!r})").name


def _iterate_terms(text: str) -> Iterator[tuple[str, float]]:
    """Yield the components and weights in `text`, with synonyms, `LIBXC_SUMS` and lr_hf resolved."""
    for term in text.split("+"):
        if not (match := TERM.fullmatch(term)):
            suggestions = difflib.get_close_matches(text, DEFINITIONS, n=1, cutoff=0.75)
            raise InputError(
                f"Unknown xc '{text[:80]}'. Choose from: {', '.join(DEFINITIONS)}, or libxc's names."
                + "".join(f" Did you mean {x}?" for x in suggestions)
            )
        if abs(weight := float(match[1] or 1)) > MAX_WEIGHT:
            raise InputError(
                f"The weight of {match[2]} in xc is {weight:g}, and the limit is {MAX_WEIGHT:g}."
            )
        name = _resolve_component(match[2], round(float(match[3]), 12) if match[3] else None)
        if name in LIBXC_SUMS:
            yield from ((x, weight * factor) for x, factor in _iterate_terms(DEFINITIONS[LIBXC_SUMS[name]]))
        elif name.startswith("lr_hf"):
            yield from [("hf", weight), *_iterate_terms(f"{-weight!r}*s{name[1:]}")]
        else:
            yield "hf" if name == "sr_hf(0.0)" else name, weight


def _sum_exact_exchange(weights: dict[str, float], name: str) -> ExchangeMixing:
    short_range, long_range, omegas = 0.0, 0.0, set()
    for component, weight in weights.items():
        base, omega = split_parameter(component)
        if base in NATIVE_NAMES:
            continue
        if base in ("hf", "sr_hf"):
            part = ExchangeMixing(1.0, float(not omega), omega or 0.0)
        else:
            part = find_libxc_functional(component).exchange_mixing
        short_range += weight * part.short_range
        long_range += weight * (part.long_range if part.omega else part.short_range)
        omegas |= {part.omega} if part.omega and part.short_range != part.long_range else set()
    if len(omegas) > 1:
        raise InputError(
            f"The functional {name} has exact exchange with omega {min(omegas):g} and {max(omegas):g}, and "
            "only one value is supported."
        )
    short_range, long_range = round(short_range, 12) + 0.0, round(long_range, 12) + 0.0
    for fraction, limit in (short_range, 1.0), (long_range, MAX_LONG_RANGE):
        if not 0 <= fraction <= limit:
            raise InputError(
                f"The functional {name} has the fraction {fraction:g} of exact exchange. Check its weights."
            )
    return ExchangeMixing(short_range, long_range, omegas.pop() if short_range != long_range else 0.0)


@cache
def get_functional(name: str) -> Functional:
    """Return the functional of a short `name`, or of a sum such as 0.25*hf+0.75*gga_x_pbe+gga_c_pbe."""
    name = "".join(name.lower().split())
    short_name = name.replace("-", "").replace("ω", "w")
    for pattern, need in UNSUPPORTED_NAMES.items():
        if "_" not in name and re.fullmatch(pattern, short_name[:80]):
            raise InputError(f"The functional {name[:80]} needs {need}, which is not supported.")
    sums: dict[str, float] = defaultdict(float)
    for component, weight in _iterate_terms(DEFINITIONS.get(short_name, name)):
        sums[component] += weight
    weights = {x: round(weight, 12) for x, weight in sorted(sums.items()) if round(weight, 12)}
    terms = [x if weight == 1 else f"{weight!r}*{x}" for x, weight in weights.items()]
    if not terms:
        raise InputError(f"The functional {name[:80]} is zero. Check its weights.")
    short_names = [x for x, text in DEFINITIONS.items() if sorted(text.split("+")) == sorted(terms)]
    return Functional(
        short_names[0] if short_names else "+".join(terms),
        tuple((x, weight) for x, weight in weights.items() if not x.startswith(("hf", "sr_hf"))),
        _sum_exact_exchange(weights, name[:80]),
    )
