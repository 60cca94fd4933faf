"""The release version, which pyproject.toml reads."""

VERSION = "0.5.0"
