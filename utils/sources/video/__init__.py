"""Video decoding with FFmpeg."""
