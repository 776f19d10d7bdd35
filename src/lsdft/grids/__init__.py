"""Uniform and atom-centered integration grids."""
