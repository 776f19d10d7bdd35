"""The optional terms that localise charges."""

from lsdft.discretization.base import Discretization
from lsdft.settings.options import Settings
from lsdft.system.localisation import select_hubbard_shells
from lsdft.terms.constraints import Constraints
from lsdft.terms.hubbard import Hubbard
from lsdft.terms.term import Term


def make_localisation_terms(discretization: Discretization, settings: Settings) -> list[Term]:
    terms: list[Term] = []
    if shells := select_hubbard_shells(discretization.system, settings.hubbard_u):
        terms.append(Hubbard(discretization, shells, settings.hubbard_occupations == "elementwise"))
    if settings.cdft:
        terms.append(Constraints(discretization, settings.cdft, settings.cdft_radii))
    return terms
