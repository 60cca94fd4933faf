"""Fitting images to a model's input, and the interface of a model."""
