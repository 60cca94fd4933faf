"""`--save-events` and `--webhook`."""
