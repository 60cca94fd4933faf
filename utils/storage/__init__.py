"""The run directory: output paths, atomic writes, and ownership of the files in it."""
