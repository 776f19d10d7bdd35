"""Exchange-correlation functionals."""
