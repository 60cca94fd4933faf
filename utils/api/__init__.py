"""The Python API: `Detector`, its results, and the torch.hub model."""
