"""The commands: argument parsing, the detection job and progress reporting."""
