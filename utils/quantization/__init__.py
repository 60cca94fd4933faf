"""Calibrating a model for `--int8`, and validating it against fp32."""
