"""`--save-report`: a self-contained page for reviewing a run."""
