"""Process-wide suppression of the image libraries' own warnings."""

import warnings

import cv2


def disable_decoder_warnings() -> None:
    """Disable PIL's and OpenCV's warnings, which do not name the file. Failures are also raised as errors, which do."""
    warnings.filterwarnings("ignore", module="PIL")
    getattr(cv2.utils, "logging", cv2).setLogLevel(0)  # it has moved between OpenCV 4.10 and 5
