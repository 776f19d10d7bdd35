"""Matrix file formats."""
