"""The Fermi level."""

from math import isfinite

from lsdft.state import ElectronicState


def get_fermi_level(state: ElectronicState) -> float:
    """Return the middle of the gap of both spin channels or, with smearing, the chemical potential.

    If the basis has no empty state, it is the highest occupied eigenvalue. The unit is Hartree.
    """
    edges = [x for x in state.gap_edges if x]
    if state.discretization.system.is_smeared or len(edges) < state.spin_count:
        return state.mu
    homo, lumo = max(low for low, _ in edges), min(high for _, high in edges)
    return (homo + lumo) / 2 if isfinite(lumo) else homo
