"""Decoding still images of every format to 8-bit BGR."""
