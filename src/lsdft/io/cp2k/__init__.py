"""The reader of CP2K inputs and data files."""
