"""Locating, downloading and reading weight files as inert data."""
