"""Types, errors, logging and redaction, which every other package uses."""
