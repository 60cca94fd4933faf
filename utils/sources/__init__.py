"""Discovering and decoding files, videos, URLs and live streams into frames."""
