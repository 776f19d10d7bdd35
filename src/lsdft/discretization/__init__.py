"""Orbital bases, and the auxiliary grids that represent densities and potentials."""
