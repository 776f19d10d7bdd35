"""The options of a calculation and of a job."""
