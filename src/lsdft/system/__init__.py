"""Atoms, cell, basis sets and pseudopotentials."""
