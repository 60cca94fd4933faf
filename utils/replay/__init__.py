"""`--save-candidates` and `--replay`: storing the input of NMS, and reading it back."""
