"""Integrals over products of Gaussians on pairs of atoms."""
