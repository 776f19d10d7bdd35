"""Coulomb integrals between pairs of Gaussians, by the scheme of McMurchie and Davidson."""
