"""Reading structures and parameter files, and writing reports."""
