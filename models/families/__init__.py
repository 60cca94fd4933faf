"""Network architectures, and the decoding of their outputs."""
