"""Molecular quadrature on atom-centered grids."""
