"""Scoring models against ground truth, for val.py."""
