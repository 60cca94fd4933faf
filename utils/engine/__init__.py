"""Scheduling frames through decoding, inference and postprocessing."""
