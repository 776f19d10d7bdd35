"""Quantities computed from a converged state."""
