"""Analytic one-electron integrals and their derivatives."""
