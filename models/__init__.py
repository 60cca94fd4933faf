"""Model loading and inference. This package does not depend on image files, frames or NMS."""
