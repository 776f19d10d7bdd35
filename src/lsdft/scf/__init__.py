"""The self-consistent field iteration."""
