"""The semilocal exchange that estimates what the auxiliary basis of ADMM misses."""

from collections import defaultdict
from dataclasses import replace

from lsdft.xc.functionals import ExchangeMixing, Functional, get_functional

CORRECTION_KEYWORDS = ("auto", "hole", "none")


def get_admm_correction(functional: Functional, name: str, truncation_radius: float | None) -> Functional:
    """Return the correction `name` of `Settings`, scaled like the exact exchange of `functional`.

    `truncation_radius` is in Angstrom.
    """
    mixing = functional.exchange_mixing
    if name == "none":
        return Functional(name, (), ExchangeMixing())
    if name not in CORRECTION_KEYWORDS:
        terms = [(x, functional.exact_exchange * weight) for x, weight in get_functional(name).components]
    elif name == "auto" and mixing.short_range == mixing.long_range:
        terms = [("gga_x_pbe", mixing.long_range)]
    else:
        terms = [
            ("gga_x_xwpbe(0.0)", mixing.long_range),
            (f"gga_x_xwpbe({mixing.omega!r})", mixing.short_range - mixing.long_range),
        ]
        if name == "hole" and truncation_radius:
            terms.append((f"gga_x_pbe_tail({truncation_radius:.12f})", -mixing.long_range))
    return get_functional("+".join(f"{weight:.15f}*{component}" for component, weight in terms if weight))


def add_correction(functional: Functional, correction: Functional) -> Functional:
    """Return their sum, which takes one pass over the grid."""
    weights: dict[str, float] = defaultdict(float)
    for name, weight in (*functional.components, *correction.components):
        weights[name] += weight
    return replace(functional, components=tuple(x for x in sorted(weights.items()) if round(x[1], 12)))
