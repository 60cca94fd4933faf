"""Webcams, screens and network streams."""
