"""The terms of the Kohn-Sham energy, one per file."""
