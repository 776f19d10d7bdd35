"""Functions of matrices, built from filtered products."""
