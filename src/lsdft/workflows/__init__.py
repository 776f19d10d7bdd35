"""The tasks of a job (single point, relaxation, dynamics), with checkpoints and result files."""
