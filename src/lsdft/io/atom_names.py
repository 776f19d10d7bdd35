"""Elements from the atom names of PDB, GRO and CIF files, where CL is either chlorine or a carbon atom."""

import re

from ase.data import atomic_numbers

# In these residues, the first letter of an atom's name is its element.
ORGANIC_RESIDUES = re.compile(
    "[NC]?(ALA|ARG|AS[NPH]|CY[SXM]|GL[NUYH]|HI[SDEP]|HS[DEP]|ILE|LEU|LY[SN]|MET|PHE|PRO|SER|THR|TRP|TYR|VAL)"
    "|ACE|NME|HOH|WAT|SOL|TIP3?|[DR]?[ACGTU][35]?"
)


def infer_element(name: str, residue: str = "") -> str:
    """Return the element of the atom `name` in `residue`. Raise `ValueError` if unknown or ambiguous."""
    letters, residue_letters = (re.split("[^A-Za-z]", x.lstrip("0123456789"))[0] for x in (name, residue))
    if letters.upper() == "WAT":  # a water site in mineral databases, not tungsten
        candidates = set()
    elif ORGANIC_RESIDUES.fullmatch(residue.upper()):
        candidates = {letters[:1].upper()}
    elif letters.upper() == residue_letters.upper() or (letters.istitle() and letters in atomic_numbers):
        candidates = {letters.capitalize()}  # an ion is its own residue
    else:
        candidates = {letters[:1].upper(), letters[:2].capitalize()}
    elements = sorted(filter(atomic_numbers.get, candidates))
    if len(elements) != 1:
        reason = f"may be {' or '.join(elements)}" if elements else "is of no known element"
        raise ValueError(
            f"the atom '{name[:20]}' {reason}. Give the elements in a separate column, or spell them as in Cl"
        )
    return elements[0]
